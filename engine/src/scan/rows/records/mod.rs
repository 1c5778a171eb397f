//! The CSV and JSON of `FILES()`. A record may span lines, so a file is read from its start, one group at a time.

mod csv;
mod csv_sample;
mod csv_text;
mod json;
mod shape;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::sync::Arc;

use datafusion::arrow::datatypes::Field;
use hydrofoil_cache::FileKey;
use hydrofoil_catalog::{FileSet, RecordSyntax, TableVersion, TextCodec, TextSample};
use hydrofoil_conf::{Error, Result, TableName};

use self::csv::CsvGroup;
use self::csv_sample::CsvSample;
pub use self::csv_sample::USUAL_SEPARATORS;
pub use self::csv_text::{CsvParser, CsvRow, CsvRows};
pub use self::json::{JsonObjects, JsonParser};
use self::shape::Shape;
use super::GROUP_BYTES;
use super::columns::Columns;
use super::compressed::CompressedText;
use super::framing::{LONGEST_RECORD_BYTES, Source};

const SAMPLING_ADVICE: &str = "raise \"auto_detect_sample_rows\" or \"auto_detect_sample_files\"";

pub(super) struct Records {
    text: CompressedText,
    parser: Parser,
    group_bytes: usize,
    /// Where the unread text starts.
    line: usize,
    next_group: u64,
}

enum Parser {
    Csv(CsvParser),
    Json(JsonParser),
}

pub(super) enum RecordGroup {
    Csv(CsvGroup),
    Json(JsonObjects),
}

/// Text that starts with a record, and may end within one.
pub struct Window<'a> {
    pub text: &'a str,
    pub is_last: bool,
    pub first_line: usize,
}

/// The table that a call of `FILES()` stands for.
pub async fn pin_files(files: &FileSet, name: &TableName) -> Result<Arc<dyn TableVersion>> {
    files.pin(name, sampled_columns).await
}

async fn sampled_columns(sample: TextSample<'_>) -> Result<Vec<Field>> {
    const SAMPLED_GROUP_BYTES: usize = 1 << 20;
    let (mut csv, mut json) = (CsvSample::default(), Shape::Unknown);
    for &file in &sample.files {
        let (mut records, mut left) = (Records::new(sample.syntax, file, SAMPLED_GROUP_BYTES)?, sample.rows);
        while left > 0 && !records.text.is_finished() {
            let seen = match records.next(Source { file, files: sample.access }).await? {
                RecordGroup::Csv(rows) => csv.add(&rows, left, file),
                RecordGroup::Json(objects) => objects.sample(&mut json, left),
            };
            left -= seen.map_err(|error| blame(error, file))?;
            tokio::task::yield_now().await;
        }
    }
    let columns = match sample.syntax {
        RecordSyntax::Csv(dialect) => csv.columns(dialect, sample.files[0])?,
        RecordSyntax::Json => json.fields(),
    };
    if columns.is_empty() {
        let error = Error::invalid("it has no row to take the columns from; check that it was written in full");
        return Err(blame(error, sample.files[0]));
    }
    Ok(columns)
}

impl Records {
    pub fn of_scan(syntax: &RecordSyntax, file: &FileKey) -> Result<Self> {
        Self::new(syntax, file, GROUP_BYTES as usize)
    }

    fn new(syntax: &RecordSyntax, file: &FileKey, group_bytes: usize) -> Result<Self> {
        let codec = TextCodec::of(&file.path).map_err(|error| blame(error, file))?;
        let parser = match syntax {
            RecordSyntax::Csv(dialect) => Parser::Csv(CsvParser::new(dialect)),
            RecordSyntax::Json => Parser::Json(JsonParser::default()),
        };
        Ok(Self { text: CompressedText::new(codec, 0, 0, group_bytes)?, parser, group_bytes, line: 1, next_group: 0 })
    }

    /// Groups are asked for in order. The ones between are parsed and dropped.
    pub async fn group(&mut self, source: Source<'_>, number: u64) -> Result<RecordGroup> {
        loop {
            let group = self.next(source).await?;
            if self.next_group > number {
                return Ok(group);
            }
            tokio::task::yield_now().await;
        }
    }

    pub fn text(&mut self) -> &mut CompressedText {
        &mut self.text
    }

    async fn next(&mut self, source: Source<'_>) -> Result<RecordGroup> {
        let mut wanted = self.group_bytes;
        loop {
            let (bytes, is_last) = self.text.peek(source, wanted).await?;
            let mut parse = || {
                let mark = if self.next_group == 0 { Window::mark_bytes(bytes) } else { 0 };
                let window = Window::new(&bytes[mark..], is_last, self.line)?;
                let (group, length) = match &mut self.parser {
                    Parser::Csv(parser) => {
                        CsvGroup::parse(parser, &window).map(|(rows, end)| (RecordGroup::Csv(rows), end))?
                    }
                    Parser::Json(parser) => parser.parse(&window).map(|(rows, end)| (RecordGroup::Json(rows), end))?,
                };
                Ok((length > 0 || is_last).then(|| (group, mark + length, window.line_at(length))))
            };
            if let Some((group, length, line)) = parse().map_err(|error| blame(error, source.file))? {
                self.text.consume(length);
                (self.line, self.next_group) = (line, self.next_group + 1);
                return Ok(group);
            }
            wanted = Window::widened(bytes.len(), self.line).map_err(|error| blame(error, source.file))?;
        }
    }
}

impl RecordGroup {
    pub fn decode(&self, columns: &mut Columns) -> Result<()> {
        match self {
            Self::Csv(rows) => rows.decode(columns),
            Self::Json(objects) => objects.decode(columns),
        }
    }
}

impl<'a> Window<'a> {
    pub fn new(bytes: &'a [u8], is_last: bool, first_line: usize) -> Result<Self> {
        let text = in_utf8(bytes, is_last, first_line)?;
        // A CR may be the first half of a line break.
        let text = if is_last { text } else { text.strip_suffix('\r').unwrap_or(text) };
        Ok(Self { text, is_last, first_line })
    }

    /// The length of the byte-order mark that a file starts with, if any.
    pub fn mark_bytes(start: &[u8]) -> usize {
        if start.starts_with("\u{feff}".as_bytes()) { '\u{feff}'.len_utf8() } else { 0 }
    }

    /// The length to try next, after one that held no whole record.
    pub fn widened(length: usize, line: usize) -> Result<usize> {
        if length >= LONGEST_RECORD_BYTES {
            let cause = format!("a record is over {} MiB; look for an open quote", LONGEST_RECORD_BYTES >> 20);
            return Err(at_line(line, cause));
        }
        Ok(2 * length)
    }

    pub fn line_at(&self, offset: usize) -> usize {
        self.first_line + line_breaks(&self.text.as_bytes()[..offset])
    }
}

fn line_breaks(text: &[u8]) -> usize {
    memchr::memchr2_iter(b'\n', b'\r', text).filter(|at| !text[*at..].starts_with(b"\r\n")).count()
}

/// Without a character that the end of `bytes` cuts.
fn in_utf8(bytes: &[u8], is_last: bool, first_line: usize) -> Result<&str> {
    str::from_utf8(bytes).or_else(|cause| match &bytes[..cause.valid_up_to()] {
        valid if cause.error_len().is_none() && !is_last => str::from_utf8(valid).map_err(Error::internal),
        valid => Err(at_line(
            first_line + line_breaks(valid),
            "it is not UTF-8 text; save it as UTF-8, or correct \"format\"",
        )),
    })
}

pub fn at_line(line: usize, cause: impl Display) -> Error {
    Error::invalid(format!("line {line}: {cause}"))
}

fn blame(error: Error, file: &FileKey) -> Error {
    error.context(format_args!("file {file}"))
}
