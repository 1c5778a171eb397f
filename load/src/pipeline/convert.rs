//! Makes the rows to write of one piece, and says what became of the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::kernels::{numeric, zip::zip};
use datafusion::arrow::compute::{cast, filter_record_batch, nullif};
use datafusion::arrow::datatypes::{DataType, Field, Float64Type, Schema};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::Result;
use hydrofoil_engine::text::{CsvParser, CsvRows, JsonParser, Window, excerpt};
use hydrofoil_functions::text::write_value;
use hydrofoil_storage::Column;
use hydrofoil_tables::{Fitted, Fitting, Loss, Misfit};

use super::mapping::{Feed, Mapping, OPERATION};
use super::tally::{LISTED_REJECTIONS, Rejection};
use super::{Content, Counts, Piece, Source, csv, json};
use crate::options::Format;

const SHOWN_ROW_BYTES: usize = 1000;

pub struct Converted {
    pub rows: RecordBatch,
    pub counts: Counts,
    pub rejections: Vec<Rejection>,
}

/// The first reason for each rejected row.
type Reasons = BTreeMap<usize, String>;

impl Mapping {
    pub(super) fn convert(&self, piece: &Piece) -> Result<Converted> {
        let (mut parser, mut rows) = (CsvParser::new(&self.options.csv), CsvRows::default());
        parser.width = Some(self.record_fields().len());
        let (mut documents, mut unreadable) = (Vec::new(), Vec::new());
        let mut source = match &piece.content {
            Content::CsvText(text, first_line) => {
                parser.header_rows_left = 0;
                parser.parse(&Window { text, is_last: true, first_line: *first_line }, &mut rows)?;
                csv::source(self, &rows)
            }
            Content::CsvRows(rows, is_first) => {
                is_first.then(|| csv::check_start(self, rows)).transpose()?;
                csv::source(self, rows)
            }
            Content::Json(objects) => json::source(self, objects.iter(), self.options.json.root.as_deref())?,
            Content::JsonRows(rows) => json::source(self, rows.iter().map(|(line, row)| (*line, row.as_str())), None)?,
            Content::Typed(rows) => {
                Source { rows: rows.num_rows(), columns: rows.columns().to_vec(), ..Source::default() }
            }
            Content::Messages(messages) => {
                let json = JsonParser::new(self.options.envelope().is_some());
                for (offset, message) in messages.iter().map(|(offset, message)| (*offset as usize, message)) {
                    let before = rows.rows.len();
                    let read = Window::new(&message[Window::mark_bytes(message)..], true, 1).and_then(|window| {
                        match self.options.format {
                            Format::Json => {
                                { json }.parse(&window).map(|(objects, _)| documents.push((offset, objects)))
                            }
                            _ => parser.parse(&window, &mut rows).map(drop),
                        }
                    });
                    rows.rows[before..].iter_mut().for_each(|row| row.line = offset);
                    if let Err(error) = read {
                        rows.rows.truncate(before);
                        unreadable.push((offset, String::from_utf8_lossy(message), error.message));
                    }
                }
                let objects =
                    documents.iter().flat_map(|(offset, objects)| objects.iter().map(|(_, text)| (*offset, text)));
                if self.options.format == Format::Json {
                    json::source(self, objects, self.options.json.root.as_deref())?
                } else {
                    csv::source(self, &rows)
                }
            }
        };
        source.refused.extend(unreadable.iter().map(|(offset, text, reason)| ((*offset, &**text), reason.clone())));

        let path_fields = self.fields.iter().rev().zip(piece.origin.path_values.iter().rev()).rev();
        for (_, value) in path_fields.filter(|(field, _)| field.is_used) {
            source
                .columns
                .push(Arc::new(std::iter::repeat_n(value.as_deref(), source.rows).collect::<StringViewArray>()));
        }
        let fields = batch(
            self.used.fields().iter().map(|field| field.name().as_str()).zip(source.columns.clone()),
            source.rows,
        )?;
        let (rows, reasons) = match source.rows {
            0 => (fields.clone(), Reasons::new()),
            _ => self.rows(&fields, &source.absent)?,
        };
        let counts = Counts {
            bytes: 0,
            loaded: rows.num_rows() as u64,
            rejected: (reasons.len() + source.refused.len()) as u64,
            unselected: (source.unselected + source.rows - rows.num_rows() - reasons.len()) as u64,
        };
        Ok(Converted { rows, counts, rejections: rejections(piece, source, &fields, reasons) })
    }

    fn rows(&self, fields: &RecordBatch, absent: &[BooleanArray]) -> Result<(RecordBatch, Reasons)> {
        let (count, mut reasons) = (fields.num_rows(), Reasons::new());
        let deletes =
            self.operation.as_ref().map(|feed| self.deletes(feed, fields, &mut reasons)).transpose()?.flatten();
        let (mut columns, mut unread) = (Vec::new(), Reasons::new());
        for (position, feed) in &self.outputs {
            let name = self.table.columns()[*position].name.as_str();
            let (Fitted { values, mut misfits }, source) = self.column(*position, feed, fields, absent)?;
            if let Some(deletes) = deletes.as_ref().filter(|_| !self.is_key(*position)) {
                misfits.retain(|misfit| !deletes.value(misfit.row));
            }
            // WHERE may drop a row that does not fit, but cannot judge by a value that was not read.
            if self.is_tested(name) {
                let is_unread = |misfit: &&Misfit| matches!(feed, Feed::Computed(_)) || source.is_valid(misfit.row);
                note(&mut unread, misfits.iter().filter(is_unread).cloned());
            }
            note(&mut reasons, misfits);
            columns.push((name, values));
        }
        let is_upsert = |misfit: &Misfit| deletes.as_ref().is_none_or(|deletes| !deletes.value(misfit.row));
        for (expression, column) in &self.generated {
            let name = self.table.columns()[column.position].name.as_str();
            let computed = expression.evaluate(&batch(columns.clone(), count)?, false)?;
            let Fitted { values, misfits } = column.fit(&self.table, &computed.values)?;
            let place = format!("column `{name}`");
            let misfits = within(&place, computed.misfits).chain(misfits).filter(is_upsert);
            note(if self.is_tested(name) { &mut unread } else { &mut reasons }, misfits);
            columns[column.position].1 = values;
        }
        note(&mut reasons, self.homeless(&batch(columns.clone(), count)?)?);

        let mut kept = BooleanBufferBuilder::new(count);
        kept.append_n(count, true);
        if let Some(condition) = &self.condition {
            let others = fields.schema_ref().fields().iter().map(|field| field.name().as_str());
            let visible = batch(columns.iter().cloned().chain(others.zip(fields.columns().iter().cloned())), count)?;
            let Fitted { values, misfits } = condition.evaluate(&visible, self.options.is_strict)?;
            note(&mut unread, within("\"where\"", misfits));
            for (row, _) in values.as_boolean().iter().enumerate().filter(|(_, holds)| *holds != Some(true)) {
                kept.set_bit(row, false);
                reasons.remove(&row);
            }
            reasons.extend(unread);
        }
        reasons.keys().for_each(|row| kept.set_bit(*row, false));
        columns.extend(deletes.map(|deletes| (OPERATION, Arc::new(deletes) as ArrayRef)));
        Ok((filter_record_batch(&batch(columns, count)?, &BooleanArray::new(kept.finish(), None))?, reasons))
    }

    fn is_tested(&self, column: &str) -> bool {
        self.condition.as_ref().is_some_and(|test| test.columns.iter().any(|read| read == column))
    }

    /// With the values as they were before they were fitted.
    fn column(
        &self,
        position: usize,
        feed: &Feed,
        fields: &RecordBatch,
        absent: &[BooleanArray],
    ) -> Result<(Fitted, ArrayRef)> {
        let (column, count) = (&self.table.columns()[position], fields.num_rows());
        let omitted = || self.table.omitted(position, count, self.now);
        let source = match feed {
            Feed::Omitted => Fitted {
                values: omitted().unwrap_or_else(|_| new_null_array(&DataType::Null, count)),
                misfits: Vec::new(),
            },
            _ => self.values(feed, fields)?,
        };
        let loss = if self.options.is_strict { Loss::Floats } else { Loss::FloatsAndTimes };
        let how = Fitting { zone: Some(self.options.variables.time_zone().zone()), loss };
        let mut fitted = self.table.fit(position, &source.values, how)?;
        if let Feed::Field(name) = feed
            && column.default.is_some()
            && let Some(absent) = absent.get(self.used.index_of(name)?).filter(|absent| absent.true_count() > 0)
        {
            fitted.values = zip(absent, &omitted()?, &fitted.values)?;
            fitted.misfits.retain(|misfit| !absent.value(misfit.row));
        }
        if matches!(feed, Feed::Computed(_)) {
            fitted.misfits.extend(inexact(column, &source.values));
        }
        // Text that is too long rejects its row in either mode.
        let is_text = matches!(fitted.values.data_type(), DataType::Utf8View | DataType::BinaryView);
        if !self.options.is_strict && !column.is_not_null && !is_text && !fitted.misfits.is_empty() {
            let mut is_lost = vec![false; count];
            fitted.misfits.drain(..).for_each(|misfit| is_lost[misfit.row] = true);
            fitted.values = nullif(&fitted.values, &is_lost.into())?;
        }
        if self.options.is_negative && column.aggregation.is_some() {
            fitted.values = numeric::neg(&fitted.values)?;
        }
        if !source.misfits.is_empty() {
            fitted.misfits.splice(..0, within(&format!("column `{}`", column.name), source.misfits));
        }
        Ok((fitted, source.values))
    }

    fn values(&self, feed: &Feed, fields: &RecordBatch) -> Result<Fitted> {
        let values = match feed {
            Feed::Computed(expression) => return expression.evaluate(fields, self.options.is_strict),
            Feed::Field(name) => Arc::clone(fields.column(self.used.index_of(name)?)),
            Feed::Omitted => new_null_array(&DataType::Null, fields.num_rows()),
        };
        Ok(Fitted { values, misfits: Vec::new() })
    }

    /// `None` for a table that takes none.
    fn deletes(&self, feed: &Feed, fields: &RecordBatch, reasons: &mut Reasons) -> Result<Option<BooleanArray>> {
        let Fitted { values, misfits } = self.values(feed, fields)?;
        note(reasons, within(OPERATION, misfits));
        let texts = cast(&values, &DataType::Utf8View)?;
        let is_delete = |(row, text): (usize, Option<&str>)| {
            let is_any =
                |words: [&str; 3]| words.iter().any(|word| text.is_some_and(|text| text.eq_ignore_ascii_case(word)));
            let reason = match text {
                _ if text.is_none() || is_any(["0", "upsert", "false"]) => return Some(false),
                _ if is_any(["1", "delete", "true"]) && self.takes_deletes() => return Some(true),
                _ if is_any(["1", "delete", "true"]) => "a delete needs a PRIMARY KEY or UNIQUE KEY table".to_owned(),
                _ => format!("{OPERATION} is '{}'; use 0 to upsert, or 1 to delete", excerpt(text.unwrap_or_default())),
            };
            reasons.entry(row).or_insert(reason);
            Some(false)
        };
        let deletes: BooleanArray = texts.as_string_view().iter().enumerate().map(is_delete).collect();
        Ok(self.takes_deletes().then_some(deletes))
    }

    /// The rows that no partition holds, or none of those that the load names.
    fn homeless(&self, rows: &RecordBatch) -> Result<Vec<Misfit>> {
        if self.partitions.is_none() && self.table.definition.partitioning.declared().is_none() {
            return Ok(Vec::new());
        }
        let mut placed = self.table.place(rows)?;
        if let Some(allowed) = &self.partitions {
            let values =
                |row| placed.values.iter().map(|array| Datum::from_array(array, row)).collect::<Option<Vec<_>>>();
            let outside =
                (0..rows.num_rows()).filter(|row| !values(*row).is_some_and(|values| allowed.contains(&values)));
            let reason = "its partition is not among the load's \"partitions\"";
            placed.misfits.extend(outside.map(|row| Misfit { row, reason: reason.to_owned() }));
        }
        Ok(placed.misfits)
    }
}

/// The doubles that are too large to have all their whole digits, if the column is for exact numbers.
fn inexact(column: &Column, values: &ArrayRef) -> Vec<Misfit> {
    const FIRST_AMBIGUOUS: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    let target = column.column_type.to_arrow();
    let doubles = values.as_primitive_opt::<Float64Type>().filter(|_| target.is_numeric() && !target.is_floating());
    let misfit = |(row, number): (usize, Option<f64>)| {
        let number = number.filter(|number| number.abs() >= FIRST_AMBIGUOUS)?;
        let advice = "cast the fields to BIGINT or DECIMAL first";
        Some(Misfit {
            row,
            reason: format!("column `{}`: the DOUBLE {number:e} has lost digits; {advice}", column.name),
        })
    };
    doubles.into_iter().flatten().enumerate().filter_map(misfit).collect()
}

fn batch<'a>(columns: impl IntoIterator<Item = (&'a str, ArrayRef)>, rows: usize) -> Result<RecordBatch> {
    let named = columns.into_iter().map(|(name, array)| (Field::new(name, array.data_type().clone(), true), array));
    let (fields, arrays): (Vec<_>, Vec<_>) = named.unzip();
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options)?)
}

fn note(reasons: &mut Reasons, misfits: impl IntoIterator<Item = Misfit>) {
    for Misfit { row, reason } in misfits {
        reasons.entry(row).or_insert(reason);
    }
}

fn within(place: &str, misfits: Vec<Misfit>) -> impl Iterator<Item = Misfit> {
    misfits.into_iter().map(move |Misfit { row, reason }| Misfit { row, reason: format!("{place}: {reason}") })
}

/// The first of them, in the order of the source.
fn rejections(piece: &Piece, source: Source, fields: &RecordBatch, reasons: Reasons) -> Vec<Rejection> {
    let cut = |text: &str| text[..text.floor_char_boundary(SHOWN_ROW_BYTES)].to_owned();
    let spelt = |row| {
        let mut text = Vec::new();
        for column in fields.columns() {
            if column.logical_nulls().is_some_and(|nulls| nulls.is_null(row)) {
                text.extend(b"\\N")
            } else {
                write_value(column, row, &mut text)
            }
            text.push(b'\t');
        }
        cut(String::from_utf8_lossy(&text).trim_end_matches('\t'))
    };
    let unfit = reasons.into_iter().take(LISTED_REJECTIONS).map(|(row, reason)| match source.records.get(row) {
        Some((line, text)) => (Some(*line), cut(text), reason),
        None => (None, spelt(row), reason),
    });
    let refused = source.refused.into_iter().map(|((line, text), reason)| (Some(line), cut(text), reason));
    let mut all: Vec<_> = refused.chain(unfit).collect();
    all.sort_by_key(|(line, ..)| *line);
    let unit = if matches!(piece.content, Content::Messages(_)) { "offset" } else { "line" };
    let rejection = |(line, row, reason): (Option<usize>, String, String)| {
        let place: Vec<_> =
            piece.origin.name.clone().into_iter().chain(line.map(|line| format!("{unit} {line}"))).collect();
        Rejection { place: place.join(", "), reason, row }
    };
    all.into_iter().take(LISTED_REJECTIONS).map(rejection).collect()
}
