//! Rows as CSV.

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Schema};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::text;

/// With these a spreadsheet takes a cell for a formula. Some turn the full-width ones into the others.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

pub struct CsvWriter {
    separator: Vec<u8>,
    quote: Option<u8>,
    null: &'static [u8],
    row_end: &'static [u8],
    is_for_spreadsheets: bool,
    /// For each byte, whether a field that holds it needs a closer look.
    is_special: [bool; 256],
}

impl CsvWriter {
    /// RFC 4180, with an apostrophe before text that a spreadsheet would run.
    pub fn for_download() -> Self {
        // Where a spreadsheet splits at these too, quotes keep the field whole.
        let is_special = byte_set(b",\"\r\n;\t".iter().copied());
        Self {
            separator: b",".into(),
            quote: Some(b'"'),
            null: b"",
            row_end: b"\r\n",
            is_for_spreadsheets: true,
            is_special,
        }
    }

    /// As `FILES()` reads it with the same separator and quote.
    pub(super) fn for_files(separator: &str, quote: Option<u8>) -> Self {
        let is_special = byte_set(separator.bytes().chain(quote).chain(*b"\r\n"));
        Self {
            separator: separator.into(),
            quote,
            null: b"\\N",
            row_end: b"\n",
            is_for_spreadsheets: false,
            is_special,
        }
    }

    pub fn write_header(&self, columns: &Schema, out: &mut Vec<u8>) -> Result<()> {
        for (index, field) in columns.fields().iter().enumerate() {
            out.extend_from_slice(if index > 0 { &self.separator } else { &[] });
            let start = out.len();
            out.extend_from_slice(field.name().as_bytes());
            self.finish_field(start, true, columns.fields().len(), out)?;
        }
        out.extend_from_slice(self.row_end);
        Ok(())
    }

    pub fn write_rows(&self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        let columns: Vec<_> =
            batch.columns().iter().map(|array| (array, array.logical_nulls(), array.data_type())).collect();
        for row in 0..batch.num_rows() {
            for (index, (array, nulls, data_type)) in columns.iter().enumerate() {
                out.extend_from_slice(if index > 0 { &self.separator } else { &[] });
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    // Readers skip an empty line.
                    out.extend_from_slice(if self.null.is_empty() && columns.len() == 1 { b"\"\"" } else { self.null });
                    continue;
                }
                let start = out.len();
                text::write_value(array.as_ref(), row, out);
                if data_type.is_binary() {
                    let digits = hex::encode(out.split_off(start));
                    out.extend(b"0x".iter().chain(digits.as_bytes()));
                }
                let is_text = data_type.is_string() || matches!(data_type, DataType::Dictionary(..));
                self.finish_field(start, is_text, columns.len(), out)?;
            }
            out.extend_from_slice(self.row_end);
        }
        Ok(())
    }

    /// Protects the field that runs from `start` to the end of `out`.
    fn finish_field(&self, start: usize, is_text: bool, column_count: usize, out: &mut Vec<u8>) -> Result<()> {
        if is_text && self.is_for_spreadsheets {
            defuse(start, out);
        }
        let field = &out[start..];
        let is_mistakable = field == self.null || field.is_empty() && column_count == 1;
        if !is_mistakable && !field.iter().any(|byte| self.is_special[usize::from(*byte)]) {
            return Ok(());
        }
        let Some(quote) = self.quote else {
            // Its end may also run into the separator that follows.
            let followed = [field, &self.separator].concat();
            let first_separator = followed.windows(self.separator.len()).position(|part| part == self.separator);
            if is_mistakable || first_separator != Some(field.len()) || field.iter().any(|byte| b"\r\n".contains(byte))
            {
                return Err(Error::invalid(
                    "a value has the separator or a line break in it, or would read as NULL or a blank line; add \
                     'csv.enclose' = '\"'",
                ));
            }
            return Ok(());
        };
        let end = out.len();
        out.push(quote);
        for index in start..end {
            let byte = out[index];
            out.resize(out.len() + 1 + usize::from(byte == quote), byte);
        }
        out.push(quote);
        out.drain(start..end);
        Ok(())
    }
}

fn byte_set(bytes: impl Iterator<Item = u8>) -> [bool; 256] {
    let mut set = [false; 256];
    bytes.for_each(|byte| set[usize::from(byte)] = true);
    set
}

fn is_formula(text: &[u8]) -> bool {
    if text.first().is_none_or(u8::is_ascii_alphanumeric) {
        return false;
    }
    let is_skipped = |character: char| character.is_whitespace() || character.is_control() || character == '\u{feff}';
    let text = String::from_utf8_lossy(text);
    text.starts_with(['\t', '\r']) || text.trim_start_matches(is_skipped).starts_with(FORMULA_STARTS)
}

/// A spreadsheet that splits at semicolons sees no quotes around the field, so a cell may also start inside it.
fn defuse(start: usize, out: &mut Vec<u8>) {
    let ends_cell = |byte: &u8| b";\r\n".contains(byte);
    if is_formula(&out[start..]) {
        out.insert(start, b'\'');
    }
    let Some(first_end) = out[start..].iter().position(ends_cell) else { return };
    for cell in out.split_off(start + first_end + 1).split_inclusive(ends_cell) {
        let text = if cell.last().is_some_and(ends_cell) { &cell[..cell.len() - 1] } else { cell };
        out.extend(is_formula(text).then_some(b'\''));
        out.extend_from_slice(cell);
    }
}
