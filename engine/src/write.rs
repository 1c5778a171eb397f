//! Stores a plan's rows in a native table's segments: place each row, sort, write.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use datafusion::arrow::compute::partition;
use datafusion::arrow::datatypes::{DataType, Int64Type, SchemaRef};
use datafusion::logical_expr::{ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, Volatility, create_udf, lit};
use futures::StreamExt;
use hydrofoil_catalog::{ColumnBinding, Datum};
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::{NativeTable, SegmentWriter, Storage, Written, bucket_of};
use tokio::sync::mpsc;

use crate::scan::conform;
use crate::{Engine, Pins};

impl Engine {
    /// `rows` has the table's columns in order, and `partition_by` is over those. Nothing is committed.
    pub async fn write(
        &self,
        rows: LogicalPlan,
        partition_by: Vec<Expr>,
        pins: &Pins,
        storage: &Storage,
        table: &NativeTable,
    ) -> Result<Written> {
        const QUEUED_BATCHES: usize = 8;
        let placement = table.columns.len()..=table.columns.len() + partition_by.len();
        let order = placement.chain(table.positions(&table.sort_key)).collect();
        let mut batches = self.sorted(&self.plan(&placed(rows, partition_by, table)?, pins, &[]).await?, order).await?;

        // `None` says that the rows are complete. A channel that closes without it means failure or cancellation.
        let (sender, mut receiver) = mpsc::channel::<Option<RecordBatch>>(QUEUED_BATCHES);
        let (mut writer, schema) = (storage.writer(table.clone()), table.schema());
        let writing = self.threads().spawn_blocking(move || {
            while let Some(batch) = receiver.blocking_recv() {
                let Some(batch) = batch else { return writer.finish() };
                write_batch(&mut writer, &schema, &batch)?;
            }
            Err(Error::internal("a write was abandoned"))
        });
        loop {
            let batch = batches.next().await.transpose()?;
            let is_last = batch.is_none();
            if sender.send(batch).await.is_err() || is_last {
                return writing.await.map_err(Error::internal)?;
            }
        }
    }
}

/// The table's columns, then the partition values, then the bucket.
fn placed(rows: LogicalPlan, partition_by: Vec<Expr>, table: &NativeTable) -> Result<LogicalPlan> {
    let columns: Vec<Expr> = rows.schema().columns().into_iter().map(Expr::Column).collect();
    let hash_key = table.positions(&table.distribution.hash_key);
    let bucket = if hash_key.is_empty() {
        lit(0i64)
    } else {
        let types = hash_key.iter().map(|&column| rows.schema().field(column).data_type().clone()).collect();
        let buckets = table.distribution.buckets;
        let function = Arc::new(move |key: &[ColumnarValue]| hash_buckets(key, buckets));
        create_udf("bucket", types, DataType::Int64, Volatility::Immutable, function)
            .call(hash_key.iter().map(|&column| columns[column].clone()).collect())
    };

    let stored = columns.into_iter().chain(partition_by).chain([bucket]).enumerate();
    let stored = stored.map(|(position, expression)| expression.alias(format!("stored_{position}")));
    Ok(LogicalPlanBuilder::from(rows).project(stored)?.build()?)
}

fn hash_buckets(key: &[ColumnarValue], buckets: u32) -> datafusion::common::Result<ColumnarValue> {
    let columns = ColumnarValue::values_to_arrays(key)?;
    let bucket = |row| Ok(i64::from(bucket_of(&Datum::key(&values_at(&columns, row)?), buckets)));
    let placed: Vec<i64> = (0..columns[0].len()).map(bucket).collect::<Result<_>>()?;
    Ok(ColumnarValue::Array(Arc::new(Int64Array::from(placed))))
}

fn write_batch(writer: &mut SegmentWriter, schema: &SchemaRef, batch: &RecordBatch) -> Result<()> {
    let (columns, placement) = batch.columns().split_at(schema.fields().len());
    let rows = as_stored(schema, columns)?;
    let (buckets, partition_values) = placement.split_last().ok_or_else(|| Error::internal("rows have no bucket"))?;
    for tablet in partition(placement)?.ranges() {
        let bucket = buckets.as_primitive::<Int64Type>().value(tablet.start) as u32;
        writer.write(&values_at(partition_values, tablet.start)?, bucket, &rows.slice(tablet.start, tablet.len()))?;
    }
    Ok(())
}

/// The columns, with exactly the types of a table's `schema`.
pub(crate) fn as_stored(schema: &SchemaRef, columns: &[ArrayRef]) -> Result<RecordBatch> {
    let stored = |(column, field): (_, &Arc<_>)| conform(column, field, &ColumnBinding::Name);
    Ok(RecordBatch::try_new(schema.clone(), columns.iter().zip(schema.fields()).map(stored).collect::<Result<_>>()?)?)
}

fn values_at(columns: &[ArrayRef], row: usize) -> Result<Vec<Datum>> {
    let value = |column: &ArrayRef| Datum::from_array(column, row);
    columns
        .iter()
        .map(value)
        .collect::<Option<_>>()
        .ok_or_else(|| Error::internal("a key has a type without key bytes"))
}
