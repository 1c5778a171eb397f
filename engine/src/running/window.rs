//! Puts DataFusion's window operators, which reserve no memory, within the budget.
//!
//! The one for frames that reach a partition's end would hold its whole input, and compute it without a pause. It is
//! run on a few whole partitions at a time instead. The other streams, and is charged for the rows that it holds back.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::{concat, partition};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use crate::operators::StartedExec;

/// For each function and row: a value as an object, before it goes into a column.
const RESULT_BYTES: usize = 80;

#[derive(Debug)]
pub(super) struct BudgetedWindowExec(Arc<dyn ExecutionPlan>);

/// Cuts rows that are sorted by `keys` between partitions.
struct Chunks {
    input: SendableRecordBatchStream,
    keys: Vec<PhysicalSortExpr>,
    functions: usize,
    /// The rows since the last cut, all of one partition but for those of the first batch.
    held: Vec<RecordBatch>,
    last_key: Option<Vec<ArrayRef>>,
    memory: MemoryReservation,
}

impl BudgetedWindowExec {
    /// Any other operator is returned as it is.
    pub fn around(node: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        if node.is::<WindowAggExec>() || node.is::<BoundedWindowAggExec>() { Arc::new(Self(node)) } else { node }
    }
}

fn run_on(
    window: &Arc<dyn ExecutionPlan>,
    batches: BoxStream<'static, Result<RecordBatch>>,
    partition: usize,
    context: &Arc<TaskContext>,
) -> Result<SendableRecordBatchStream> {
    let input = StartedExec::of(Arc::clone(window.children()[0].properties()), batches);
    replace_children_if_necessary(Arc::clone(window), vec![input])?.execute(partition, Arc::clone(context))
}

/// The operator copies the rows once. A slice counts without the rest of its batch, and long strings by their length.
fn bytes_to_compute(batch: &RecordBatch, functions: usize) -> Result<usize> {
    let bytes = |column: &ArrayRef| -> Result<usize> {
        Ok(match column.as_string_view_opt() {
            Some(strings) => 16 * column.len() + strings.total_buffer_bytes_used(),
            None => column.to_data().get_slice_memory_size()?,
        })
    };
    Ok(2 * batch.columns().iter().map(bytes).sum::<Result<usize>>()? + RESULT_BYTES * functions * batch.num_rows())
}

/// The least that it can work with is always granted, since the sort below may have taken all that there is.
fn reserve(memory: &MemoryReservation, bytes: usize, is_least: bool) -> Result<()> {
    if is_least {
        memory.grow(bytes);
        return Ok(());
    }
    memory.try_grow(bytes)
}

impl Chunks {
    /// With the memory for computing them.
    async fn next(&mut self) -> Result<Option<(Vec<RecordBatch>, MemoryReservation)>> {
        while let Some(batch) = self.input.try_next().await? {
            let Some(cut) = self.start_of_last_partition(&batch)? else {
                self.hold(batch)?;
                continue;
            };
            self.hold(batch.slice(0, cut))?;
            let chunk = self.take();
            self.hold(batch.slice(cut, batch.num_rows() - cut))?;
            if chunk.is_some() {
                return Ok(chunk);
            }
        }
        Ok(self.take())
    }

    /// `None` if the batch only continues the partition before it.
    fn start_of_last_partition(&mut self, batch: &RecordBatch) -> Result<Option<usize>> {
        let Some(last_row) = batch.num_rows().checked_sub(1).filter(|_| !self.keys.is_empty()) else { return Ok(None) };
        let key = |key: &PhysicalSortExpr| Ok(key.evaluate_to_sort_column(batch)?.values);
        let keys: Vec<ArrayRef> = self.keys.iter().map(key).collect::<Result<_>>()?;
        let first_key = || keys.iter().map(|key| key.slice(0, 1)).collect();
        let before = self.last_key.replace(keys.iter().map(|key| key.slice(last_row, 1)).collect());
        let joined = |(before, key): (ArrayRef, &ArrayRef)| concat(&[&before, key]);
        let joined: Vec<_> =
            before.unwrap_or_else(first_key).into_iter().zip(&keys).map(joined).collect::<Result<_, _>>()?;
        Ok(partition(&joined)?.ranges().last().and_then(|rows| rows.start.checked_sub(1)))
    }

    fn hold(&mut self, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() > 0 {
            reserve(&self.memory, bytes_to_compute(&batch, self.functions)?, self.held.len() < 2)?;
            self.held.push(batch);
        }
        Ok(())
    }

    fn take(&mut self) -> Option<(Vec<RecordBatch>, MemoryReservation)> {
        (!self.held.is_empty()).then(|| (std::mem::take(&mut self.held), self.memory.take()))
    }
}

impl ExecutionPlan for BudgetedWindowExec {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.0.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::around(replace_children_if_necessary(Arc::clone(&self.0), children)?))
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(visit)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (window, input) = (Arc::clone(&self.0), self.children()[0].execute(partition, Arc::clone(&context))?);
        let functions = self.schema().fields().len() - input.schema().fields().len();
        let memory = MemoryConsumer::new("a partition of a window function").register(context.memory_pool());
        let step = context.session_config().batch_size();
        let batches = if let Some(whole) = self.0.downcast_ref::<WindowAggExec>() {
            let keys = whole.partition_by_sort_keys()?;
            let chunks = Chunks { input, keys, functions, held: Vec::new(), last_key: None, memory };
            let next = |mut chunks: Chunks| async { Ok(chunks.next().await?.map(|chunk| (chunk, chunks))) };
            let compute = move |(chunk, memory): (Vec<RecordBatch>, MemoryReservation)| {
                let computed = run_on(&window, stream::iter(chunk).map(Ok).boxed(), partition, &context);
                let slices = move |all: RecordBatch| {
                    let starts = (0..all.num_rows()).step_by(step);
                    stream::iter(
                        starts.map(move |start| Result::<_>::Ok(all.slice(start, step.min(all.num_rows() - start)))),
                    )
                };
                std::future::ready(computed.map(|all| all.map_ok(slices).try_flatten().inspect(move |_| _ = &memory)))
            };
            stream::try_unfold(chunks, next).and_then(compute).try_flatten().boxed()
        } else {
            let waiting = Arc::new((AtomicUsize::new(0), memory));
            let entering = Arc::clone(&waiting);
            let enter = move |batch: Result<RecordBatch>| {
                let (batch, (rows, memory)) = (batch?, &*entering);
                let is_least = rows.fetch_add(batch.num_rows(), Relaxed) <= step;
                reserve(memory, bytes_to_compute(&batch, functions)?, is_least)?;
                Ok(batch)
            };
            let leave = move |batch: &RecordBatch| {
                let (rows, memory) = &*waiting;
                let share = batch.num_rows() as f64 / rows.fetch_sub(batch.num_rows(), Relaxed).max(1) as f64;
                memory.shrink(((memory.size() as f64 * share) as usize).min(memory.size()));
            };
            run_on(&window, input.map(enter).boxed(), partition, &context)?.inspect_ok(leave).boxed()
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

impl DisplayAs for BudgetedWindowExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt_as(format, f)
    }
}
