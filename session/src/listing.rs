//! Builds the small tables that SHOW statements and system tables return.

use std::sync::Arc;

use chrono::NaiveDateTime;
use datafusion::arrow::array::{RecordBatch, new_empty_array};
use datafusion::arrow::compute::{SortColumn, SortOptions, lexsort_to_indices, take_record_batch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use datafusion::common::ScalarValue;
use hydrofoil_conf::{Error, ErrorKind, Result};

pub(crate) const TEXT: DataType = DataType::Utf8View;
pub(crate) const NUMBER: DataType = DataType::Int64;
pub(crate) const FLOAT: DataType = DataType::Float64;
pub(crate) const TIME: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);

/// It may leave out trailing NULLs.
pub(crate) type Row = Vec<ScalarValue>;

/// A value of a listing; `None` is NULL.
pub(crate) trait Cell {
    fn cell(self) -> ScalarValue;
}

macro_rules! row {
    ($($value:expr),* $(,)?) => { vec![$($crate::listing::Cell::cell($value)),*] };
}
pub(crate) use row;

pub(crate) fn schema(columns: &[(&str, DataType)]) -> SchemaRef {
    Arc::new(Schema::new(
        columns.iter().map(|(name, data_type)| Field::new(*name, data_type.clone(), true)).collect::<Vec<_>>(),
    ))
}

pub(crate) fn table(schema: SchemaRef, rows: &[Row]) -> Result<RecordBatch> {
    let column = |(index, field): (usize, &Arc<Field>)| {
        if rows.is_empty() {
            return Ok(new_empty_array(field.data_type()));
        }
        let null = ScalarValue::try_from(field.data_type())?;
        ScalarValue::iter_to_array(
            rows.iter().map(|row| row.get(index).filter(|value| !value.is_null()).unwrap_or(&null).clone()),
        )
    };
    let columns = schema.fields().iter().enumerate().map(column).collect::<Result<_, _>>()?;
    Ok(RecordBatch::try_new(schema, columns)?)
}

pub(crate) fn text_table(columns: &[&str], rows: &[Row]) -> Result<RecordBatch> {
    table(schema(&columns.iter().map(|name| (*name, TEXT)).collect::<Vec<_>>()), rows)
}

pub(crate) fn lines(column: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<RecordBatch> {
    text_table(&[column], &lines.into_iter().map(|line| row![line.as_ref()]).collect::<Vec<_>>())
}

/// By named columns, each with whether it is descending.
pub(crate) fn sorted(listing: RecordBatch, order: &[(String, bool)]) -> Result<RecordBatch> {
    let key = |(name, descending): &(String, bool)| {
        let position = listing.schema_ref().fields().iter().position(|field| field.name().eq_ignore_ascii_case(name));
        let unknown = || Error::new(ErrorKind::UnknownColumn, format!("ORDER BY names `{name}`, which is not listed"));
        let options = Some(SortOptions { descending: *descending, nulls_first: !descending });
        Ok(SortColumn { values: Arc::clone(listing.column(position.ok_or_else(unknown)?)), options })
    };
    match order.iter().map(key).collect::<Result<Vec<_>>>()?.as_slice() {
        [] => Ok(listing),
        keys => Ok(take_record_batch(&listing, &lexsort_to_indices(keys, None)?)?),
    }
}

impl Cell for &str {
    fn cell(self) -> ScalarValue {
        self.to_owned().cell()
    }
}

impl Cell for &String {
    fn cell(self) -> ScalarValue {
        self.clone().cell()
    }
}

impl Cell for String {
    fn cell(self) -> ScalarValue {
        ScalarValue::Utf8View(Some(self))
    }
}

impl Cell for u64 {
    fn cell(self) -> ScalarValue {
        ScalarValue::Int64(self.try_into().ok())
    }
}

impl Cell for f64 {
    fn cell(self) -> ScalarValue {
        self.into()
    }
}

impl Cell for NaiveDateTime {
    fn cell(self) -> ScalarValue {
        ScalarValue::TimestampMicrosecond(Some(self.and_utc().timestamp_micros()), None)
    }
}

impl<T: Cell> Cell for Option<T> {
    fn cell(self) -> ScalarValue {
        self.map_or(ScalarValue::Null, Cell::cell)
    }
}
