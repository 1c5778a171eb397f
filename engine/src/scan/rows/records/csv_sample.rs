//! The columns of CSV files, from their first rows. What looks like a mistake in the options is an error, not text.

use datafusion::arrow::datatypes::Field;
use hydrofoil_cache::FileKey;
use hydrofoil_catalog::CsvDialect;
use hydrofoil_conf::{Error, Result};

use super::csv::CsvGroup;
use super::shape::{MOST_MEMBERS, Shape};
use super::{CsvRow, at_line, blame};
use crate::scan::rows::json::excerpt;

pub const USUAL_SEPARATORS: [&str; 4] = [",", ";", "\t", "|"];

#[derive(Default)]
pub(super) struct CsvSample {
    columns: Vec<Column>,
    /// Those of `USUAL_SEPARATORS` that some row's first field lacks.
    is_ruled_out: [bool; USUAL_SEPARATORS.len()],
}

#[derive(Clone)]
struct Column {
    shape: Shape,
    /// How many more numbers than words it has.
    lead_of_numbers: i64,
    /// What to say of its first word, should it prove to be a column of numbers.
    first_word: Option<Error>,
}

impl CsvSample {
    /// Says how many rows it looked at.
    pub fn add(&mut self, rows: &CsvGroup, most: usize, file: &FileKey) -> Result<usize> {
        rows.text.rows.iter().take(most).try_for_each(|row| self.add_row(rows, row, file))?;
        Ok(rows.text.rows.len().min(most))
    }

    pub fn columns(&self, dialect: &CsvDialect, first_file: &FileKey) -> Result<Vec<Field>> {
        self.require_separator(dialect).map_err(|error| blame(error, first_file))?;
        let field = |(column, number): (&Column, usize)| match &column.first_word {
            Some(error) if column.lead_of_numbers > 0 => Err(error.clone()),
            _ => Ok(column.shape.field(&format!("${number}"))),
        };
        self.columns.iter().zip(1..).map(field).collect()
    }

    fn add_row(&mut self, rows: &CsvGroup, row: &CsvRow, file: &FileKey) -> Result<()> {
        let (dialect, width) = (&rows.dialect, row.width());
        if width > MOST_MEMBERS {
            return Err(at_line(
                row.line,
                format!("it has over {MOST_MEMBERS} fields; check \"csv.column_separator\""),
            ));
        }
        if self.columns.is_empty() || (dialect.fills_short_rows && width > self.columns.len()) {
            self.columns.resize(width, Column { shape: Shape::Unknown, lead_of_numbers: 0, first_word: None });
        }
        let first = rows.text.field(row, 0).unwrap_or_default();
        for (is_ruled_out, separator) in self.is_ruled_out.iter_mut().zip(USUAL_SEPARATORS) {
            *is_ruled_out |= !first.contains(separator) || separator == dialect.separator;
        }
        rows.require_width(row, self.columns.len()).or_else(|error| self.require_separator(dialect).and(Err(error)))?;

        for (position, column) in self.columns.iter_mut().enumerate() {
            let word = rows.text.field(row, position).unwrap_or_default().trim_ascii();
            if !dialect.is_enclose_chosen && word.len() > 1 && word.starts_with('"') && word.ends_with('"') {
                let advice = "add \"csv.enclose\" = '\"', or to keep the quotes \"csv.enclose\" = ''";
                return Err(at_line(row.line, format!("the field `{}` is in quotes; {advice}", excerpt(word))));
            }
            let shape = if dialect.detects_types { Shape::of_word(word) } else { Shape::Text };
            if matches!(shape, Shape::Integer | Shape::Float) {
                column.lead_of_numbers += 1;
            } else if !word.bytes().all(|byte| byte.is_ascii_digit()) {
                column.lead_of_numbers -= 1;
                column.first_word.get_or_insert_with(|| blame(stray_word(row.line, position, word), file));
            }
            column.shape.widen(shape);
        }
        Ok(())
    }

    fn require_separator(&self, dialect: &CsvDialect) -> Result<()> {
        match USUAL_SEPARATORS.iter().zip(self.is_ruled_out).find(|(_, is_ruled_out)| !is_ruled_out) {
            Some((likely, _)) if self.columns.len() == 1 && dialect.detects_types => Err(Error::invalid(format!(
                "its separator seems to be {likely:?} and not {:?}; set \"csv.column_separator\" = {likely:?}, or to \
                 read whole lines turn off \"auto_detect_types\"",
                dialect.separator
            ))),
            _ => Ok(()),
        }
    }
}

fn stray_word(line: usize, position: usize, word: &str) -> Error {
    let advice = "skip a header with \"csv.skip_header\", correct the value, or turn off \"auto_detect_types\"";
    at_line(line, format!("`{}` is not a number, as most values of ${} are; {advice}", excerpt(word), position + 1))
}
