//! `ORDER BY` for rows that one thread can sort at once. More are handed to DataFusion's sort, which spills.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::{concat_batches, lexsort_to_indices, take_record_batch};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};

use super::budget::{Budget, Resources};
use super::columns::{Columns, compacted, with_few_buffers};
use super::gather::peak_bytes;
use super::key::Key;
use super::order::MOST_SORTED_ROWS;
use super::shared::in_parallel;
use super::{BATCH_ROWS, CompactExec, SortCodes, StartedExec, batch_of, unordered};
use crate::running::with_checkpoints;

/// A heap of more rows is slower than a sort, and cannot spill.
const MOST_HEAP_ROWS: usize = 1 << 16;

type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Debug)]
pub(crate) struct OrderExec {
    pub order: LexOrdering,
    fetch: Option<usize>,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

/// The start of one partition of the input.
struct Start {
    batches: Vec<RecordBatch>,
    /// Unless it has ended.
    rest: Option<SendableRecordBatchStream>,
    budget: Budget,
}

/// Runs after DataFusion has settled orders. A top-N that `sends_filters` to its scans stays.
pub(crate) fn with_own_sorts(plan: Arc<dyn ExecutionPlan>, sends_filters: bool) -> Result<Arc<dyn ExecutionPlan>> {
    let own = |node: &Arc<dyn ExecutionPlan>| {
        let merge = node.downcast_ref::<SortPreservingMergeExec>();
        let sort = merge.map_or(node, SortPreservingMergeExec::input).downcast_ref::<SortExec>()?;
        let (order, input, schema) = (sort.expr().clone(), Arc::clone(sort.input()), sort.schema());
        let fetch = node.fetch().into_iter().chain(sort.fetch()).min();
        let is_whole = merge.map_or(input.output_partitioning().partition_count() == 1, |merge| {
            *merge.expr() == order && sort.fetch().is_none_or(|each| node.fetch().is_some_and(|all| all <= each))
        });
        let has_keys = order.iter().all(|key| key.expr.data_type(&schema).is_ok_and(|each| Key::supports(&each)));
        let stays = sends_filters && heap_rows(fetch).is_some() || schema.fields().is_empty();
        let properties = Arc::clone(node.properties());
        (is_whole && has_keys && !stays).then(|| OrderExec {
            order,
            fetch,
            input,
            properties,
            metrics: Default::default(),
        })
    };
    let replace =
        |node| Ok(own(&node).map_or_else(|| Transformed::no(node), |own| Transformed::yes(Arc::new(own) as _)));
    Ok(plan.transform_down(replace)?.data)
}

fn heap_rows(fetch: Option<usize>) -> Option<usize> {
    fetch.filter(|rows| *rows <= MOST_HEAP_ROWS)
}

impl OrderExec {
    pub fn new(order: LexOrdering, fetch: Option<usize>, input: Arc<dyn ExecutionPlan>) -> Self {
        let sorted = EquivalenceProperties::new_with_orderings(input.schema(), [order.clone()]);
        let properties = PlanProperties::clone(&unordered(&input.schema(), 1)).with_eq_properties(sorted);
        Self { order, fetch, input, properties: Arc::new(properties), metrics: Default::default() }
    }
}

impl ExecutionPlan for OrderExec {
    fn name(&self) -> &str {
        "OrderExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn fetch(&self) -> Option<usize> {
        self.fetch
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        let (order, input, properties) = (self.order.clone(), children.swap_remove(0), Arc::clone(&self.properties));
        Ok(Arc::new(Self { order, fetch: self.fetch, input, properties, metrics: Default::default() }))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(self.order.iter().map(|key| &key.expr), f)
    }

    fn execute(&self, _: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        const FEW_ROWS: usize = 1024;
        let (resources, partitions) =
            (Resources::new("sort", task, &self.metrics), self.input.output_partitioning().partition_count());
        let most_rows =
            heap_rows(self.fetch).map_or(MOST_SORTED_ROWS, |rows| FEW_ROWS.max(4 * rows)) / partitions.max(1);
        let job = |partition| {
            Ok(Start::read(self.input.execute(partition, Arc::clone(&resources.task))?, most_rows, resources.budget()))
        };
        let jobs = (0..partitions).map(job).collect::<Result<_>>()?;
        let (order, fetch, own) = (self.order.clone(), self.fetch, resources.clone());
        let batches = async move {
            let starts = in_parallel(jobs).await?;
            let _timer = own.time.timer();
            match starts.iter().all(|start| start.rest.is_none()) {
                true => sort_at_once(starts, &order, fetch),
                false => hand_over(starts, order, fetch, &own),
            }
        };
        Ok(resources.output(self.schema(), batches.try_flatten_stream().map_ok(Some)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl Start {
    async fn read(mut input: SendableRecordBatchStream, most_rows: usize, budget: Budget) -> Result<Self> {
        let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while let Some(batch) = input.try_next().await? {
            // A lone batch is not worth a copy.
            let tight = |column| if batches.is_empty() { Ok(Arc::clone(column)) } else { compacted(column) };
            let columns: Columns = batch.columns().iter().map(tight).collect::<Result<_>>()?;
            (rows, bytes) = (rows + batch.num_rows(), bytes + peak_bytes(&columns));
            batches.push(batch_of(batch.schema_ref(), columns, batch.num_rows())?);
            if rows > most_rows || !budget.try_hold(bytes) {
                return Ok(Self { batches, rest: Some(input), budget });
            }
        }
        Ok(Self { batches, rest: None, budget })
    }
}

fn sort_at_once(starts: Vec<Start>, order: &LexOrdering, fetch: Option<usize>) -> Result<Batches> {
    /// Below this, comparing rows is faster than coding them.
    const LEAST_CODED_ROWS: usize = 64;
    // Every batch that is taken copies the list of a column's buffers.
    const MOST_BUFFERS: usize = 256;
    let (batches, budgets): (Vec<_>, Vec<_>) = starts.into_iter().map(|start| (start.batches, start.budget)).unzip();
    let rows = match batches.concat().as_slice() {
        [] => return Ok(stream::empty().boxed()),
        [only] => only.clone(),
        all @ [first, ..] => {
            let all = concat_batches(first.schema_ref(), all)?;
            let columns = all.columns().iter().map(|column| with_few_buffers(column, MOST_BUFFERS));
            batch_of(first.schema_ref(), columns.collect::<Result<_>>()?, all.num_rows())?
        }
    };
    drop(batches);
    let keys = order.iter().map(|key| key.evaluate_to_sort_column(&rows)).collect::<Result<Vec<_>>>()?;
    let positions = match rows.num_rows() {
        ..LEAST_CODED_ROWS => lexsort_to_indices(&keys, None)?,
        count => {
            let mut keys = keys.iter().zip(order);
            let codes =
                keys.try_fold(SortCodes::equal(count), |codes, (key, by)| codes.then_by(&key.values, by.options))?;
            UInt32Array::from(codes.sorted_rows())
        }
    };
    let count = positions.len().min(fetch.unwrap_or(usize::MAX));
    let batch = move |start| {
        _ = &budgets;
        Ok(take_record_batch(&rows, &positions.slice(start, BATCH_ROWS.min(count - start)))?)
    };
    Ok(stream::iter((0..count).step_by(BATCH_ROWS).map(batch)).boxed())
}

fn hand_over(starts: Vec<Start>, order: LexOrdering, fetch: Option<usize>, resources: &Resources) -> Result<Batches> {
    let schemas = starts.iter().flat_map(|start| &start.rest).map(|rest| unordered(&rest.schema(), 1));
    let Some(properties) = schemas.last() else { return Ok(stream::empty().boxed()) };
    let input = |Start { batches, rest, .. }| {
        let batches = stream::iter(batches).map(Ok).chain(stream::iter(rest).flatten());
        StartedExec::of(Arc::clone(&properties), batches.boxed())
    };
    let rows = Arc::new(CompactExec(UnionExec::try_new(starts.into_iter().map(input).collect())?));
    let sort = SortExec::new(order.clone(), rows).with_preserve_partitioning(true).with_fetch(heap_rows(fetch));
    let sort: Arc<dyn ExecutionPlan> = Arc::new(sort);
    let merge = with_checkpoints(Arc::new(SortPreservingMergeExec::new(order, Arc::clone(&sort)).with_fetch(fetch)))?;
    let spilled = resources.spilled_bytes.clone();
    let note_spills = stream::poll_fn(move |_| {
        spilled.add(sort.metrics().and_then(|metrics| metrics.spilled_bytes()).unwrap_or(0));
        Poll::Ready(None)
    });
    Ok(merge.execute(0, Arc::clone(&resources.task))?.chain(note_spills).fuse().boxed())
}

impl DisplayAs for OrderExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Sort: keys=[{}]", self.order)?;
        self.fetch.map_or(Ok(()), |rows| write!(f, ", fetch={rows}"))
    }
}
