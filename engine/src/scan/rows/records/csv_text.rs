//! CSV as StarRocks reads it: RFC 4180, with separators of several bytes, an escape character, and `\N` for NULL.

use std::ops::Range;

use datafusion::arrow::array::{NullBufferBuilder, StringViewArray};
use datafusion::arrow::buffer::Buffer;
use hydrofoil_catalog::{CsvDialect, RowEnd};
use hydrofoil_conf::Result;

use super::{Window, at_line, line_breaks};

const NULL: &[u8] = b"\\N";

pub struct CsvParser {
    pub dialect: CsvDialect,
    pub header_rows_left: usize,
    /// How many fields a row should have; unless it is given, as many as the first. With one, spaces are a value.
    pub width: Option<usize>,
}

#[derive(Default)]
pub struct CsvRows {
    text: String,
    /// The fields that had escapes, without them.
    unescaped: String,
    fields: Vec<Span>,
    pub rows: Vec<CsvRow>,
    /// The last skipped row that is not blank.
    pub header: Option<CsvRow>,
}

pub struct CsvRow {
    pub line: usize,
    /// Text follows a closing quote, so the fields mean nothing.
    pub is_flawed: bool,
    fields: Range<usize>,
    written: Range<usize>,
}

/// Both ends are between characters.
#[derive(Clone, Copy)]
struct Span {
    start: u32,
    length: u32,
}

const IS_NULL: u32 = u32::MAX;
const IS_UNESCAPED: u32 = 1 << 31;

impl CsvParser {
    pub fn new(dialect: &CsvDialect) -> Self {
        Self { dialect: dialect.clone(), header_rows_left: dialect.header_rows, width: None }
    }

    /// Adds the window's whole rows. Gives the length of their text, and the line that follows it.
    pub fn parse(&mut self, window: &Window, rows: &mut CsvRows) -> Result<(usize, usize)> {
        let (text, base, first_row) = (window.text, rows.text.len(), rows.rows.len());
        // Rows of spaces that came while the width was unknown.
        let mut doubtful = 0;
        rows.fields.reserve(text.len() / 6);
        let stops = Stops::new(text.as_bytes(), &self.dialect);
        let mut reader = Reader { dialect: &self.dialect, text, base, stops, rows, breaks: 0, is_flawed: false };
        let (mut at, mut line) = (0, window.first_line);
        while at < text.len() {
            let first_field = reader.rows.fields.len();
            (reader.breaks, reader.is_flawed) = (0, false);
            let (end, next) = match reader.add_row(at) {
                Some((end, next)) if next > end || window.is_last => (end, next),
                None if window.is_last => {
                    return Err(at_line(line, "a quote is never closed, or an escape ends the file; correct it"));
                }
                _ => break,
            };
            let (fields, written) = (first_field..reader.rows.fields.len(), base + at..base + end);
            let is_blank = fields.len() == 1 && text[at..end].trim_ascii().is_empty();
            let row = CsvRow { line, is_flawed: reader.is_flawed, fields, written };
            if self.header_rows_left > 0 {
                self.header_rows_left -= 1;
                reader.rows.header = (!is_blank).then_some(row).or(reader.rows.header.take());
            } else if !is_blank {
                self.width.get_or_insert(row.width());
                reader.rows.rows.push(row);
            } else if at < end && !self.dialect.trims_spaces && self.width.is_none_or(|width| width == 1) {
                doubtful += usize::from(self.width.is_none());
                reader.rows.rows.push(row);
            }
            let inner_breaks = if matches!(self.dialect.row_end, RowEnd::Text(_)) { 0 } else { reader.breaks };
            (at, line) = (next, line + 1 + inner_breaks);
        }
        if self.width != Some(1) {
            rows.rows.drain(first_row..first_row + doubtful);
        }
        rows.text.push_str(&text[..at]);
        Ok((at, line))
    }

    /// As much as `parse` gives, without parsing. `None` unless every row end in the text is sure to be one.
    pub fn skip(&self, window: &Window) -> Option<(usize, usize)> {
        let row_end = match &self.dialect.row_end {
            RowEnd::LineFeed => b'\n',
            RowEnd::Text(text) if text.len() == 1 => text.as_bytes()[0],
            _ => return None,
        };
        let bytes = window.text.as_bytes();
        let mut marks = self.dialect.enclose.into_iter().chain(self.dialect.escape);
        if self.header_rows_left > 0 || marks.any(|mark| memchr::memchr(mark, bytes).is_some()) {
            return None;
        }
        let length = if window.is_last { bytes.len() } else { memchr::memrchr(row_end, bytes).map_or(0, |at| at + 1) };
        Some((length, window.first_line + memchr::memchr_iter(row_end, bytes).count()))
    }
}

impl CsvRow {
    pub fn width(&self) -> usize {
        self.fields.len()
    }
}

impl CsvRows {
    pub fn field(&self, row: &CsvRow, position: usize) -> Option<&str> {
        let (text, range) = self.locate(*self.fields[row.fields.clone()].get(position)?)?;
        Some(&text[range])
    }

    pub fn written(&self, row: &CsvRow) -> &str {
        &self.text[row.written.clone()]
    }

    /// It shares no memory with the text. Every row must have that field.
    #[allow(unsafe_code)]
    pub fn column(&self, rows: &[&CsvRow], position: usize, empty_is_null: bool) -> StringViewArray {
        const LONGEST_INLINE_BYTES: usize = 12;
        let (mut long_values, mut nulls) = (Vec::new(), NullBufferBuilder::new(rows.len()));
        let mut valid_run = 0;
        let view = |row: &&CsvRow| {
            let span = self.fields[row.fields.clone()][position];
            let Some((text, range)) = self.locate(span).filter(|_| span.length > 0 || !empty_is_null) else {
                nulls.append_n_non_nulls(std::mem::take(&mut valid_run));
                nulls.append_null();
                return 0;
            };
            valid_run += 1;
            let (bytes, length) = (&text.as_bytes()[range.start..], range.len());
            // Sixteen bytes are read at once, and those past the value are masked.
            let head = bytes.first_chunk().copied().unwrap_or_else(|| padded(bytes, 0));
            let head = u128::from_le_bytes(head);
            if length <= LONGEST_INLINE_BYTES {
                return (head & ((1 << (8 * length)) - 1)) << 32 | length as u128;
            }
            let offset = long_values.len() as u128;
            long_values.extend_from_slice(&bytes[..length]);
            offset << 96 | u128::from(head as u32) << 32 | length as u128
        };
        let views: Vec<u128> = rows.iter().map(view).collect();
        nulls.append_n_non_nulls(valid_run);
        long_values.shrink_to_fit();
        let buffers = if long_values.is_empty() { Vec::new() } else { vec![Buffer::from_vec(long_values)] };
        // SAFETY: each view is laid out as Arrow's, over whole characters of a `String` that were copied to buffer 0.
        unsafe { StringViewArray::new_unchecked(views.into(), buffers, nulls.finish()) }
    }

    fn locate(&self, Span { start, length }: Span) -> Option<(&str, Range<usize>)> {
        let (text, start) = match start {
            ..IS_UNESCAPED => (&self.text, start as usize),
            IS_NULL => return None,
            _ => (&self.unescaped, (start - IS_UNESCAPED) as usize),
        };
        Some((text, start..start + length as usize))
    }
}

struct Reader<'a> {
    dialect: &'a CsvDialect,
    text: &'a str,
    /// Where `text` will start in that of `rows`.
    base: usize,
    stops: Stops<'a>,
    rows: &'a mut CsvRows,
    /// These two describe the row that is being read.
    breaks: usize,
    is_flawed: bool,
}

/// What ends a field, with its length. The end of the text ends a row, and has none.
enum Ending {
    Separator(usize),
    Row(usize),
}

impl Reader<'_> {
    /// Gives where the row ends and where the next starts. `None` if the text ends within quotes or after an escape.
    fn add_row(&mut self, mut at: usize) -> Option<(usize, usize)> {
        let CsvDialect { separator, row_end, enclose, trims_spaces, .. } = self.dialect;
        let bytes = self.text.as_bytes();
        let starts_row_end = matches!(row_end, RowEnd::Text(text) if text.starts_with(separator));
        let is_simple = separator.len() == 1 && !trims_spaces && !starts_row_end;
        let separator = separator.as_bytes()[0];
        loop {
            // Most fields need no more than this.
            while is_simple && bytes.get(at) != enclose.as_ref() {
                let stop = self.stops.next(at);
                if bytes.get(stop) != Some(&separator) {
                    break;
                }
                let start = if &bytes[at..stop] == NULL { IS_NULL } else { (self.base + at) as u32 };
                self.rows.fields.push(Span { start, length: (stop - at) as u32 });
                at = stop + 1;
            }
            match self.add_field(at)? {
                (end, Ending::Separator(length)) => at = end + length,
                (end, Ending::Row(length)) => return Some((end, end + length)),
            }
        }
    }

    fn add_field(&mut self, at: usize) -> Option<(usize, Ending)> {
        let (bytes, escape) = (self.text.as_bytes(), self.dialect.escape);
        let opening = self.after_spaces(at);
        let quote = self.dialect.enclose.filter(|quote| bytes.get(opening) == Some(quote));
        let first = opening + usize::from(quote.is_some());
        let (mut uncopied, mut at, copy_start) = (first, first, self.rows.unescaped.len());
        let stop = loop {
            let stop = match quote {
                Some(quote) => at + memchr::memchr2(quote, escape.unwrap_or(quote), &bytes[at..])?,
                None => self.stops.next(at),
            };
            match bytes[stop..] {
                [mark, ..] if Some(mark) == escape => {}
                [mark, again, ..] if quote.is_some() && mark == again => {}
                _ if quote.is_some() || self.ending(stop).is_some() => break stop,
                _ => {
                    at = stop + 1;
                    continue;
                }
            }
            self.rows.unescaped.push_str(&self.text[uncopied..stop]);
            uncopied = stop + 1;
            at = uncopied + self.text[uncopied..].chars().next()?.len_utf8();
        };

        let trims_spaces = self.dialect.trims_spaces && quote.is_none();
        let trimmed = |text: &str| if trims_spaces { text.trim_end_matches(' ').len() } else { text.len() };
        let written = &bytes[first..first + trimmed(&self.text[first..stop])];
        if quote.is_some() || uncopied > first {
            self.breaks += line_breaks(written);
        }
        let (start, length) = if quote.is_none() && written == NULL {
            (IS_NULL, 0)
        } else if uncopied == first {
            ((self.base + first) as u32, written.len())
        } else {
            self.rows.unescaped.push_str(&self.text[uncopied..stop]);
            (IS_UNESCAPED + copy_start as u32, trimmed(&self.rows.unescaped[copy_start..]))
        };
        self.rows.fields.push(Span { start, length: length as u32 });

        let mut end = if quote.is_some() { self.after_spaces(stop + 1) } else { stop };
        loop {
            if let Some(ending) = self.ending(end) {
                return Some((end, ending));
            }
            (end, self.is_flawed) = (self.stops.next(end + 1), true);
        }
    }

    fn ending(&self, at: usize) -> Option<Ending> {
        let (rest, separator) = (&self.text.as_bytes()[at..], self.dialect.separator.as_bytes());
        Some(match (&self.dialect.row_end, rest) {
            (_, []) => Ending::Row(0),
            (RowEnd::AnyBreak | RowEnd::LineFeed, [b'\r', b'\n', ..]) => Ending::Row(2),
            (RowEnd::AnyBreak, [b'\r' | b'\n', ..]) | (RowEnd::LineFeed, [b'\n', ..]) => Ending::Row(1),
            (RowEnd::Text(text), _) if rest.starts_with(text.as_bytes()) => Ending::Row(text.len()),
            _ if rest.starts_with(separator) => Ending::Separator(separator.len()),
            _ => return None,
        })
    }

    fn after_spaces(&self, at: usize) -> usize {
        match self.dialect.trims_spaces && !self.dialect.separator.starts_with(' ') {
            true => self.text.len() - self.text[at..].trim_start_matches(' ').len(),
            false => at,
        }
    }
}

/// Finds the bytes that may start a separator, a row's end or an escape, 64 bytes at a time.
struct Stops<'a> {
    text: &'a [u8],
    marks: [u8; 4],
    block: usize,
    /// A bit for each byte from `block` on.
    found: u64,
}

impl<'a> Stops<'a> {
    fn new(text: &'a [u8], dialect: &CsvDialect) -> Self {
        let separator = dialect.separator.as_bytes()[0];
        let (first, second) = match &dialect.row_end {
            RowEnd::Text(text) => (text.as_bytes()[0], separator),
            _ => (b'\r', b'\n'),
        };
        let marks = [separator, first, second, dialect.escape.unwrap_or(separator)];
        let mut stops = Self { text, marks, block: 0, found: 0 };
        stops.load(0);
        stops
    }

    /// The first at or after `from`, or the end of the text.
    #[inline(always)]
    fn next(&mut self, mut from: usize) -> usize {
        loop {
            if let offset @ ..64 = from.wrapping_sub(self.block) {
                let ahead = self.found >> offset;
                if ahead != 0 {
                    return from + ahead.trailing_zeros() as usize;
                }
                from = self.block + 64;
            }
            self.load(from);
        }
    }

    fn load(&mut self, from: usize) {
        // Moves the lowest bit of each of eight bytes into the highest byte.
        const GATHER: u64 = 0x0102_0408_1020_4080;
        let ([a, b, c, d], rest) = (self.marks, &self.text[from..]);
        // Padded with marks, so that the end of the text is a stop.
        let bytes: [u8; 64] = rest.first_chunk().copied().unwrap_or_else(|| padded(rest, a));
        let mut flags = [0; 64];
        for (flag, byte) in flags.iter_mut().zip(bytes) {
            *flag = u8::from((byte == a) | (byte == b) | (byte == c) | (byte == d));
        }
        let eights = flags.as_chunks().0.iter().map(|eight| u64::from_le_bytes(*eight).wrapping_mul(GATHER) >> 56);
        (self.block, self.found) = (from, eights.rev().fold(0, |found, eight| found << 8 | eight));
    }
}

#[cold]
fn padded<const LENGTH: usize>(bytes: &[u8], filler: u8) -> [u8; LENGTH] {
    let mut padded = [filler; LENGTH];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}
