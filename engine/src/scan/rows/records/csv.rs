//! The CSV rows of `FILES()`, as the columns that were sampled.

use datafusion::arrow::datatypes::Field;
use hydrofoil_catalog::CsvDialect;
use hydrofoil_conf::Result;

use super::shape::Shape;
use super::{CsvParser, CsvRow, CsvRows, SAMPLING_ADVICE, Window, at_line};
use crate::scan::parquet_file::BATCH_ROWS;
use crate::scan::rows::columns::Columns;
use crate::scan::rows::json::excerpt;
use crate::scan::rows::scalars;

pub(in crate::scan::rows) struct CsvGroup {
    pub(super) dialect: CsvDialect,
    pub(super) text: CsvRows,
}

impl CsvGroup {
    /// With the length of the text that it takes up.
    pub(super) fn parse(parser: &mut CsvParser, window: &Window) -> Result<(Self, usize)> {
        let mut text = CsvRows::default();
        let (length, _) = parser.parse(window, &mut text)?;
        if let Some(row) = text.header.iter().chain(&text.rows).find(|row| row.is_flawed) {
            let cause = "text follows a closing quote; check \"csv.column_separator\" and \"csv.escape\"";
            return Err(at_line(row.line, cause));
        }
        Ok((Self { dialect: parser.dialect.clone(), text }, length))
    }

    pub(super) fn decode(&self, columns: &mut Columns) -> Result<()> {
        let width = columns.declared().count();
        for rows in self.text.rows.chunks(BATCH_ROWS) {
            rows.iter().try_for_each(|row| self.require_width(row, width))?;
            let array = |(position, field): &(usize, Field)| {
                let mut shape = Shape::of_type(field.data_type());
                if shape == Shape::Text {
                    return scalars::array(rows.iter().map(|row| self.text.field(row, *position)), field.data_type());
                }
                let word = |row| self.text.field(row, *position).unwrap_or_default().trim_ascii();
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

    pub(super) fn require_width(&self, row: &CsvRow, width: usize) -> Result<()> {
        let count = row.width();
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
}
