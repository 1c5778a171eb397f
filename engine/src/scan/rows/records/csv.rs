//! CSV as StarRocks reads it: RFC 4180, with separators of several bytes, an escape character, and `\N` for NULL.

use std::ops::Range;

use datafusion::arrow::datatypes::Field;
use hydrofoil_catalog::CsvDialect;
use hydrofoil_conf::Result;

use super::shape::Shape;
use super::{SAMPLING_ADVICE, Window, at_line, line_breaks};
use crate::scan::parquet_file::BATCH_ROWS;
use crate::scan::rows::columns::Columns;
use crate::scan::rows::json::excerpt;
use crate::scan::rows::scalars;

const NULL: &str = "\\N";

pub(super) struct CsvParser {
    dialect: CsvDialect,
    header_rows_left: usize,
}

pub(in crate::scan::rows) struct CsvRows {
    pub(super) dialect: CsvDialect,
    /// Every field, without its quotes and escapes.
    text: String,
    fields: Vec<Option<Range<usize>>>,
    pub(super) rows: Vec<Row>,
}

pub(super) struct Row {
    pub line: usize,
    pub fields: Range<usize>,
}

impl CsvParser {
    pub fn new(dialect: &CsvDialect) -> Self {
        Self { dialect: dialect.clone(), header_rows_left: dialect.header_rows }
    }

    /// With the length of the text that they take up.
    pub fn parse(&mut self, window: &Window) -> Result<(CsvRows, usize)> {
        let mut rows =
            CsvRows { dialect: self.dialect.clone(), text: String::new(), fields: Vec::new(), rows: Vec::new() };
        let (mut rest, mut line) = (window.text, window.first_line);
        while !rest.is_empty() {
            let first_field = rows.fields.len();
            let Some(after) = rows.add_fields(rest, window.is_last).map_err(|cause| at_line(line, cause))? else {
                break;
            };
            let written = &rest[..rest.len() - after.len()];
            let is_blank = rows.fields.len() == first_field + 1 && written.trim_ascii().is_empty();
            if self.header_rows_left > 0 {
                self.header_rows_left -= 1;
            } else if !is_blank {
                rows.rows.push(Row { line, fields: first_field..rows.fields.len() });
            }
            (rest, line) = (after, line + line_breaks(written.as_bytes()));
        }
        Ok((rows, window.text.len() - rest.len()))
    }
}

impl CsvRows {
    pub(super) fn decode(&self, columns: &mut Columns) -> Result<()> {
        let width = columns.declared().count();
        for rows in self.rows.chunks(BATCH_ROWS) {
            rows.iter().try_for_each(|row| self.require_width(row, width))?;
            let array = |(position, field): &(usize, Field)| {
                let mut shape = Shape::of_type(field.data_type());
                if shape == Shape::Text {
                    return scalars::array(rows.iter().map(|row| self.field(row, *position)), field.data_type());
                }
                let word = |row| self.field(row, *position).unwrap_or_default().trim_ascii();
                if let Some(row) = rows.iter().find(|row| shape.widen(Shape::of_word(word(row)))) {
                    let (value, type_name) = (excerpt(word(row)), hydrofoil_functions::type_name(field.data_type()));
                    let cause = format!("`{value}` in {} is not a {type_name} as the sampled rows are", field.name());
                    return Err(at_line(
                        row.line,
                        format!("{cause}; {SAMPLING_ADVICE}, or turn off \"auto_detect_types\""),
                    ));
                }
                scalars::array(rows.iter().map(|row| Some(word(row))), field.data_type())
            };
            columns.add(columns.wanted.iter().map(array).collect::<Result<_>>()?, rows.len())?;
        }
        Ok(())
    }

    pub(super) fn field(&self, row: &Row, position: usize) -> Option<&str> {
        Some(&self.text[self.fields[row.fields.clone()].get(position)?.clone()?])
    }

    pub(super) fn require_width(&self, row: &Row, width: usize) -> Result<()> {
        let count = row.fields.len();
        if count == width || (count < width && self.dialect.fills_short_rows) {
            return Ok(());
        }
        let advice = match count < width {
            true => "to read the missing ones as NULL, add \"fill_mismatch_column_with\" = \"null\"",
            false if self.dialect.fills_short_rows => SAMPLING_ADVICE,
            false => "for rows that differ on purpose, add \"fill_mismatch_column_with\" = \"null\"",
        };
        Err(at_line(
            row.line,
            format!(
                "the number of fields is {count} here and {width} in the rows before; check \"csv.column_separator\", \
                 \"csv.enclose\" and \"csv.skip_header\", or {advice}"
            ),
        ))
    }

    /// Takes one row off `rest`, and gives what follows it. `None` if more text is needed to find its end.
    fn add_fields<'t>(&mut self, mut rest: &'t str, is_last: bool) -> Result<Option<&'t str>, &'static str> {
        loop {
            let Some(after) = self.add_field(rest) else {
                return if is_last {
                    Err("a quote is never closed, or an escape ends the file; correct it")
                } else {
                    Ok(None)
                };
            };
            let separator = self.dialect.separator.as_str();
            rest = match after.as_bytes() {
                _ if after.starts_with(separator) => &after[separator.len()..],
                [b'\r', b'\n', ..] => return Ok(Some(&after[2..])),
                [b'\r' | b'\n', ..] => return Ok(Some(&after[1..])),
                [] if is_last => return Ok(Some(after)),
                _ if !is_last && separator.starts_with(after) => return Ok(None),
                _ => return Err("text follows a closing quote; check \"csv.column_separator\" and \"csv.escape\""),
            };
        }
    }

    /// `None` if the text ends within quotes or after an escape.
    fn add_field<'t>(&mut self, text: &'t str) -> Option<&'t str> {
        let CsvDialect { separator, enclose, escape, trims_spaces, .. } = &self.dialect;
        let trimmed = |text: &'t str| {
            if *trims_spaces && !separator.starts_with(' ') { text.trim_start_matches(' ') } else { text }
        };
        let (written, start) = (trimmed(text), self.text.len());
        let quote = enclose.filter(|quote| written.as_bytes().first() == Some(quote));
        let mut rest = &written[usize::from(quote.is_some())..];
        loop {
            let bytes = rest.as_bytes();
            let is_stop = |(at, byte): (usize, &u8)| match quote {
                _ if Some(*byte) == *escape => true,
                Some(quote) => *byte == quote,
                None if *byte == separator.as_bytes()[0] => bytes[at..].starts_with(separator.as_bytes()),
                None => matches!(byte, b'\r' | b'\n'),
            };
            let stop = bytes.iter().enumerate().position(is_stop).unwrap_or(bytes.len());
            self.text.push_str(&rest[..stop]);
            rest = &rest[stop..];
            match bytes[stop..] {
                [first, ..] if Some(first) == *escape => {}
                [first, second, ..] if quote.is_some() && first == second => {}
                [] if quote.is_some() => return None,
                _ => break,
            }
            let escaped = rest[1..].chars().next()?;
            self.text.push(escaped);
            rest = &rest[1 + escaped.len_utf8()..];
        }
        if quote.is_some() {
            self.fields.push(Some(start..self.text.len()));
            return Some(trimmed(&rest[1..]));
        }
        let (mut written, mut value) = (&written[..written.len() - rest.len()], &self.text[start..]);
        if *trims_spaces {
            (written, value) = (written.trim_end_matches(' '), value.trim_end_matches(' '));
        }
        self.fields.push((written != NULL).then_some(start..start + value.len()));
        Some(rest)
    }
}
