//! Sorts the rows that are to be written: by [`SortCodes`] if they fit in memory, and else by DataFusion, which spills.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::compute::{SortOptions, cast, concat, take_arrays};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryReservation};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_conf::{Error, Result};

use crate::operators::{CompactExec, SortCodes, StartedExec, unordered};
use crate::running::with_checkpoints;
use crate::{BatchStream, Engine, Plan};

const SORTED_BATCH_ROWS: usize = 16 << 10;
/// Within it, neither a row's number nor a list's offsets can overflow.
const MAX_HELD_BYTES: usize = 2 << 30;
/// Of the budget, since the operators below still need theirs.
const MEMORY_SHARE: usize = 4;
/// The code of its key, its place in the order, and the ranks of strings that all differ.
const SORTING_BYTES_PER_ROW: usize = 64;

impl Engine {
    /// Ascending and with NULL first, by the columns at `keys`.
    pub(crate) async fn sorted(&self, plan: &Plan, keys: Vec<usize>) -> Result<BatchStream> {
        let limit = match plan.task.memory_pool().memory_limit() {
            MemoryLimit::Finite(bytes) => MAX_HELD_BYTES.min(bytes / MEMORY_SHARE),
            _ => MAX_HELD_BYTES,
        };
        let (memory, mut counter) = (self.reservation(), RecordBatchMemoryCounter::new());
        let (mut batches, mut held) = (plan.execute()?, Vec::new());
        while let Some(batch) = batches.try_next().await? {
            // Each column is copied once.
            let bytes = 2 * counter.count_batch(&batch) + SORTING_BYTES_PER_ROW * batch.num_rows();
            held.push(batch);
            if memory.size() + bytes > limit || memory.try_grow(bytes).is_err() {
                return self.spilling(plan, stream::iter(held).map(Ok).chain(batches).boxed(), &keys);
            }
        }
        let sorted = self.threads().spawn_blocking(move || in_memory(held, &keys, memory)).await;
        Ok(self.threads().compute(plan.root.schema(), sorted.map_err(Error::internal)??))
    }

    fn spilling(&self, plan: &Plan, batches: BatchStream, keys: &[usize]) -> Result<BatchStream> {
        let schema = plan.root.schema();
        let key = |&key: &usize| {
            PhysicalSortExpr::new(Arc::new(Column::new(schema.field(key).name(), key)), SortOptions::default())
        };
        let order = LexOrdering::new(keys.iter().map(key)).ok_or_else(|| Error::internal("rows have no sort key"))?;
        let started = StartedExec::of(unordered(&schema, 1), batches.map_err(Into::into).boxed());
        let input = CompactExec(started);
        let sort = with_checkpoints(Arc::new(SortExec::new(order, Arc::new(input))))?;
        self.runner.plan(sort, &plan.task, false)?.execute()
    }
}

fn in_memory(batches: Vec<RecordBatch>, keys: &[usize], memory: MemoryReservation) -> Result<BatchStream> {
    let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(stream::empty().boxed()) };
    let whole = |column: usize| concat(&Vec::from_iter(batches.iter().map(|batch| batch.column(column).as_ref())));
    let columns = (0..schema.fields().len()).map(whole).collect::<Result<Vec<ArrayRef>, _>>()?;
    drop(batches);
    let rows = columns[0].len();
    let mut codes = SortCodes::equal(rows);
    for &key in keys {
        let key = match columns[key].data_type() {
            DataType::Utf8 | DataType::Binary | DataType::Null => cast(&columns[key], &DataType::BinaryView)?,
            _ => Arc::clone(&columns[key]),
        };
        codes = codes.then_by(&key, SortOptions::default())?;
    }
    let order = UInt32Array::from(codes.sorted_rows());
    let batch = move |first: usize| {
        let _held_until_the_end = &memory;
        let taken = take_arrays(&columns, &order.slice(first, SORTED_BATCH_ROWS.min(rows - first)), None)?;
        Ok(RecordBatch::try_from_iter(schema.fields().iter().map(|field| field.name()).zip(taken))?)
    };
    Ok(stream::iter((0..rows).step_by(SORTED_BATCH_ROWS).map(batch)).boxed())
}
