//! CSV rows as source columns. What looks like a mistake in the options is refused with its likely cause.

use std::collections::HashSet;
use std::sync::Arc;

use hydrofoil_catalog::CsvDialect;
use hydrofoil_conf::{Error, Result, did_you_mean};
use hydrofoil_engine::text::{CsvRow, CsvRows, USUAL_SEPARATORS, at_line, excerpt};
use hydrofoil_storage::ColumnType;
use hydrofoil_tables::Table;

use super::mapping::{OPERATION, SourceField};
use super::{Mapping, Source};
use crate::options::{Format, Options};

const QUOTE_ADVICE: &str = "set \"enclose\" to \" to read quotes, or to none to keep them";

pub(super) fn source<'a>(mapping: &Mapping, rows: &'a CsvRows) -> Source<'a> {
    let (dialect, fields) = (&mapping.options.csv, mapping.record_fields());
    // Programs that write other separators rarely quote, and their values may hold quotes.
    let minds_quotes = !dialect.is_enclose_chosen && [",", ";"].contains(&dialect.separator.as_str());
    let (mut source, mut kept) = (Source::default(), Vec::with_capacity(rows.rows.len()));
    // The parser keeps a line of spaces where it may be the one field.
    let takes_spaces = matches!(fields, [only] if is_text(only));
    for row in &rows.rows {
        let record = (row.line, rows.written(row));
        if row.width() == 1 && !takes_spaces && record.1.trim_ascii().is_empty() {
            continue;
        }
        let values = || (0..row.width()).map(|position| rows.field(row, position));
        let flaw = if row.is_flawed {
            "text follows a closing quote; check \"column_separator\" and \"escape\"".to_owned()
        } else if minds_quotes && record.1.contains('"') && values().flatten().any(|value| value.starts_with('"')) {
            format!("a field is in quotes; {QUOTE_ADVICE}")
        } else if row.width() != fields.len() {
            let advice = width_advice(dialect, rows, row, fields.len());
            format!("the number of fields is {}, and should be {}; {advice}", row.width(), fields.len())
        } else if row.width() > 1 && record.1.len() == (row.width() - 1) * dialect.separator.len() {
            "every field is empty; remove the row, or write \\N for NULL".to_owned()
        } else {
            kept.push(row);
            source.records.push(record);
            continue;
        };
        source.refused.push((record, flaw));
    }
    for (position, field) in fields.iter().enumerate().filter(|(_, field)| field.is_used) {
        source.columns.push(Arc::new(rows.column(&kept, position, !is_text(field))));
    }
    Source { rows: kept.len(), ..source }
}

fn is_text(field: &SourceField) -> bool {
    use ColumnType::{Binary, Char, String, Varbinary, Varchar};
    matches!(field.target, None | Some(String | Char(_) | Varchar(_) | Binary | Varbinary(_)))
}

fn width_advice(dialect: &CsvDialect, rows: &CsvRows, row: &CsvRow, wanted: usize) -> String {
    let text = rows.written(row);
    let fits =
        |separator: &&str| *separator != dialect.separator && text.matches(separator).count() + 1 >= wanted.max(2);
    match USUAL_SEPARATORS.into_iter().find(fits) {
        Some(likely) if row.width() == 1 => {
            format!("its separator seems to be {likely:?}, so set \"column_separator\"")
        }
        _ if !dialect.is_enclose_chosen && text.contains('"') => QUOTE_ADVICE.to_owned(),
        _ if row.width() == wanted + 1 && rows.field(row, wanted) == Some("") => {
            "if every row ends with a separator, add a name for the empty field to \"columns\"".to_owned()
        }
        _ if row.line == 1 && row.width() == 1 => "skip a title with \"skip_header\"".to_owned(),
        _ => "check \"column_separator\", \"row_delimiter\" and \"columns\"".to_owned(),
    }
}

/// Refuses a file that its first rows show to be other than the options say.
pub(super) fn check_start(mapping: &Mapping, rows: &CsvRows) -> Result<()> {
    const ENOUGH_ROWS: usize = 3;
    let (options, fields) = (&mapping.options, mapping.record_fields());
    let expected: Vec<_> = fields.iter().map(|field| field.name.to_lowercase()).collect();
    let names = |row: &CsvRow| -> Vec<_> {
        let name = |position| rows.field(row, position).unwrap_or_default().trim().trim_matches('"').to_lowercase();
        (0..row.width()).map(name).collect()
    };
    let is_reordering = |names: &[String]| names.iter().collect::<HashSet<_>>() == expected.iter().collect();
    if let Some(header) = rows.header.as_ref().filter(|_| options.format == Format::Csv) {
        check_spacing(rows, header, options)?;
        let found = names(header);
        let has_mapping = options.columns.iter().any(|item| item.expression.is_none());
        if !has_mapping && found != expected && is_reordering(&found) {
            let advice = "list them in \"columns\", or use the \"format\" csv_with_names and no \"skip_header\"";
            return Err(at_line(
                header.line,
                format!("the header has the columns in another order than the table; {advice}"),
            ));
        }
    }
    // With a tolerance, a header that does not fit is a rejected row, as in StarRocks.
    let is_tolerant = options.max_filter_ratio.is_some_and(|ratio| ratio > 0.0);
    if let Some(first) =
        rows.rows.first().filter(|first| !is_tolerant && expected.len() > 1 && is_reordering(&names(first)))
    {
        return Err(at_line(
            first.line,
            "it is a header; skip it with \"skip_header\", or use the \"format\" csv_with_names",
        ));
    }
    let is_quoted = |value: &str| value.len() > 1 && value.starts_with('"') && value.ends_with('"');
    let is_all_quoted = |position: &usize| {
        fields[*position].target != Some(ColumnType::Json)
            && rows.rows.iter().all(|row| rows.field(row, *position).is_some_and(is_quoted))
    };
    match (0..fields.len()).find(is_all_quoted) {
        Some(position) if !options.csv.is_enclose_chosen && rows.rows.len() >= ENOUGH_ROWS => Err(at_line(
            rows.rows[0].line,
            format!("`{}` is in quotes in every row; {QUOTE_ADVICE}", fields[position].name),
        )),
        _ => Ok(()),
    }
}

fn check_spacing(rows: &CsvRows, header: &CsvRow, options: &Options) -> Result<()> {
    let is_spaced = |position| rows.field(header, position).is_some_and(|name| name.starts_with(' '));
    if !options.is_trimming_chosen && header.width() > 1 && (1..header.width()).all(is_spaced) {
        let advice = "set \"trim_space\" to true, or to false to keep such spaces in the values";
        return Err(at_line(header.line, format!("a space follows each separator; {advice}")));
    }
    Ok(())
}

/// Takes the first row off, as the names of the fields. Each must be a column, or be mentioned in the options.
pub(super) fn take_names(rows: &mut CsvRows, table: &Table, options: &Options) -> Result<Vec<String>> {
    let blank = rows.rows.iter().take_while(|row| rows.written(row).trim_ascii().is_empty()).count();
    let header = rows.rows.drain(..=blank).next_back().ok_or_else(|| Error::internal("a header is blank"))?;
    check_spacing(rows, &header, options)?;
    let name = |position| rows.field(&header, position).unwrap_or_default().trim().to_owned();
    let names: Vec<_> = (0..header.width()).map(name).collect();
    let is_column = |name: &String| table.column(name).is_ok() || name.eq_ignore_ascii_case(OPERATION);
    let is_listed = |name: &String| {
        options.columns.iter().any(|item| item.expression.is_none() && item.name.to_lowercase() == name.to_lowercase())
    };
    let Some(unknown) = names.iter().find(|name| !is_column(name) && !is_listed(name)) else { return Ok(names) };
    let nearest = did_you_mean(unknown, table.columns().iter().map(|column| &column.name));
    let splits =
        |separator: &&str| unknown.split(separator).any(|name| table.column(name.trim().trim_matches('"')).is_ok());
    let advice = match USUAL_SEPARATORS.into_iter().find(splits) {
        _ if unknown.starts_with('"') && !options.csv.is_enclose_chosen => format!("; {QUOTE_ADVICE}"),
        Some(likely) => format!("; its separator seems to be {likely:?}, so set \"column_separator\""),
        None if unknown.is_empty() => "; name every field, or remove the empty ones".to_owned(),
        None if !nearest.is_empty() => nearest,
        None if names.iter().any(is_column) => {
            "; to skip the field or compute from it, name it in \"columns\"".to_owned()
        }
        None => "; skip a title with \"skip_header\", or load by position with the \"format\" csv".to_owned(),
    };
    Err(at_line(
        header.line,
        format!("the header has `{}`, which is no column of `{}`{advice}", excerpt(unknown), table.name),
    ))
}
