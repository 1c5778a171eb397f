//! Makes a table's rows of a query's.

use std::sync::Arc;

use chrono::{NaiveDateTime, Utc};
use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, LogicalPlan};
use futures::StreamExt;
use hydrofoil_conf::{Error, Result, TimeZone};
use hydrofoil_engine::BatchStream;
use hydrofoil_functions::cast_array;
use hydrofoil_functions::origin::{Origin, origins};
use hydrofoil_functions::types::MAX_PRECISION;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Fitted, Fitting, Table};

/// The session's wall clock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WriteTime {
    pub now: NaiveDateTime,
    #[serde(serialize_with = "write_zone", deserialize_with = "read_zone")]
    pub zone: Tz,
}

fn write_zone<S: Serializer>(zone: &Tz, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(zone)
}

fn read_zone<'a, D: Deserializer<'a>>(from: D) -> Result<Tz, D::Error> {
    String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
}

impl WriteTime {
    pub fn now(zone: &TimeZone) -> Self {
        Self { now: zone.wall_clock(Utc::now()), zone: zone.zone() }
    }
}

/// Where a column of the rows comes from. The first number is the table's column, and the other the query's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Assigned {
    Given { column: usize, source: usize, is_computed: bool },
    Default { column: usize },
    Unchanged { source: usize },
}

impl Assigned {
    pub fn of(plan: &LogicalPlan, source: usize, column: usize) -> Self {
        Self::Given { column, source, is_computed: is_computed(plan, source) }
    }
}

/// It ends with an error at the first value that does not fit.
pub(super) fn assigned(table: &Table, columns: Vec<Assigned>, batches: BatchStream, time: WriteTime) -> BatchStream {
    let (table, mut rows) = (table.clone(), 0);
    let convert = move |batch: Result<RecordBatch>| {
        let (batch, rows_before) = (batch?, rows);
        rows += batch.num_rows();
        assign_batch(&table, &columns, &batch, rows_before, time)
    };
    batches.map(convert).boxed()
}

pub(super) fn assign_batch(
    table: &Table,
    columns: &[Assigned],
    batch: &RecordBatch,
    rows_before: usize,
    time: WriteTime,
) -> Result<RecordBatch> {
    let values = columns.iter().map(|assigned| match *assigned {
        Assigned::Given { column, source, is_computed } => {
            whole(table.assign(column, batch.column(source), is_computed, time.zone)?, |row| rows_before + row)
        }
        Assigned::Default { column } => table.omitted(column, batch.num_rows(), time.now),
        Assigned::Unchanged { source } => Ok(Arc::clone(batch.column(source))),
    });
    batch_of(values.collect::<Result<_>>()?)
}

pub(crate) fn batch_of(columns: Vec<ArrayRef>) -> Result<RecordBatch> {
    let fields = columns.into_iter().enumerate().map(|(position, values)| (position.to_string(), values, true));
    Ok(RecordBatch::try_from_iter_with_nullable(fields)?)
}

/// `row_of` gives a value's row in the statement, from 0.
pub(super) fn whole(fitted: Fitted, row_of: impl Fn(usize) -> usize) -> Result<ArrayRef> {
    match fitted.misfits.first() {
        Some(misfit) => Err(Error::invalid(format!("row {}, {}", row_of(misfit.row) + 1, misfit.reason))),
        None => Ok(fitted.values),
    }
}

impl Table {
    /// As [`Table::fit`], except that nobody chose the last digits of a computed number, or the time of day of
    /// `now()`. So those are rounded to a decimal's scale, and cut to a date.
    pub(crate) fn assign(&self, column: usize, values: &ArrayRef, is_computed: bool, zone: Tz) -> Result<Fitted> {
        let how = Fitting { zone: Some(zone), ..Fitting::default() };
        let shortened = match (values.data_type(), self.columns()[column].column_type.to_arrow()) {
            (DataType::Decimal128(_, from), DataType::Decimal128(_, to)) if is_computed && *from > to => {
                DataType::Decimal128(MAX_PRECISION, to)
            }
            (DataType::Timestamp(..), DataType::Date32) if is_computed => DataType::Date32,
            _ => return self.fit(column, values, how),
        };
        self.fit(column, &cast_array(values, &shortened)?, how)
    }
}

/// False for a column that hands on stored or written values.
fn is_computed(plan: &LogicalPlan, column: usize) -> bool {
    origins(plan, column).iter().any(|origin| match origin {
        Origin::Stored(_) => false,
        // The time has become a literal by now.
        Origin::Made(Expr::Literal(value, _)) => matches!(value.data_type(), DataType::Timestamp(..)),
        Origin::Made(_) | Origin::Other => true,
    })
}
