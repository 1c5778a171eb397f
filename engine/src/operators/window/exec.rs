//! Windows as a DataFusion operator.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::SortOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{LexOrdering, PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, InputOrderMode, PlanProperties,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use parking_lot::Mutex;

use super::Windows;
use crate::joins::with_safeguards;
use crate::operators::buckets::{Buckets, Piece};
use crate::operators::budget::Resources;
use crate::operators::columns::{compacted, joined};
use crate::operators::gather::Gathering;
use crate::operators::order::MOST_SORTED_ROWS;
use crate::operators::shared::Once;
use crate::operators::{BATCH_ROWS, StartedExec, batch_of, unordered};
use crate::running::with_checkpoints;

#[derive(Debug)]
pub(crate) struct WindowExec {
    pub(in crate::operators) windows: Arc<Windows>,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    /// The buckets that no partition has taken yet.
    work: Once<Mutex<Vec<Vec<Piece>>>>,
    metrics: ExecutionPlanMetricsSet,
}

impl WindowExec {
    pub(in crate::operators) fn new(windows: Arc<Windows>, input: Arc<dyn ExecutionPlan>) -> Self {
        let partitions =
            if windows.partition_by.is_empty() { 1 } else { input.output_partitioning().partition_count() };
        let properties = unordered(&windows.schema, partitions);
        Self { windows, input, properties, work: Once::new(), metrics: Default::default() }
    }

    pub fn partition_by(&self) -> &[PhysicalExprRef] {
        &self.windows.partition_by
    }
}

impl ExecutionPlan for WindowExec {
    fn name(&self) -> &str {
        "WindowExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(Arc::clone(&self.windows), children.swap_remove(0))))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(&self.windows.expressions, f)
    }

    fn execute(&self, _: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (windows, input) = (Arc::clone(&self.windows), Arc::clone(&self.input));
        let (resources, work) = self.work.get(
            self.properties.partitioning.partition_count(),
            Resources::new("window", task, &self.metrics),
            move |resources| divide(windows, input, resources).map_ok(Mutex::new),
        );
        let (windows, own) = (Arc::clone(&self.windows), resources.clone());
        let steps = work.map_ok(|buckets| {
            let buckets = stream::iter(std::iter::from_fn(move || buckets.lock().pop()));
            buckets.map(move |pieces| evaluate(&windows, pieces, &own)).try_flatten().map_ok(Some)
        });
        Ok(resources.output(self.schema(), steps.try_flatten_stream()))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

async fn divide(windows: Arc<Windows>, input: Arc<dyn ExecutionPlan>, resources: Resources) -> Result<Vec<Vec<Piece>>> {
    let (expressions, keys) = (windows.expressions.clone(), windows.partition_by.len());
    let most_undivided_rows = if keys == 0 { MOST_SORTED_ROWS } else { BATCH_ROWS };
    let rank_limit = windows.rank_limit;
    let gathering =
        Gathering { expressions, keys, most_undivided_rows, most_divided_bytes: usize::MAX, rank_limit, resources };
    let mut parts = gathering.read(&input).await?;
    let _timer = gathering.resources.time.timer();
    if parts.iter().all(|part| part.buckets.is_none()) {
        return Ok(vec![parts.into_iter().flat_map(|part| part.into_pieces()).collect()]);
    }
    parts.iter_mut().try_for_each(|part| gathering.divide(part).map(drop))?;
    let mut buckets: Vec<Vec<Piece>> = Vec::new();
    for pieces in Buckets::merge(parts.into_iter().filter_map(|part| part.buckets))? {
        match buckets.last_mut().filter(|last| rows_in(last) + rows_in(&pieces) <= BATCH_ROWS) {
            Some(last) => last.extend(pieces),
            None => buckets.push(pieces),
        }
    }
    Ok(buckets)
}

fn rows_in(pieces: &[Piece]) -> usize {
    pieces.iter().map(Piece::rows).sum()
}

fn evaluate(
    windows: &Arc<Windows>,
    pieces: Vec<Piece>,
    resources: &Resources,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let (_timer, budget, rows) = (resources.time.timer(), resources.budget(), rows_in(&pieces));
    let (mut parts, mut bytes) = (Vec::new(), 0);
    for piece in &pieces {
        parts.push(piece.read()?);
        bytes += piece.bytes();
        if rows > BATCH_ROWS && (rows > MOST_SORTED_ROWS || !budget.try_hold(3 * bytes)) {
            return evaluate_by_spilling(windows, pieces, &resources.task);
        }
    }
    if rows == 0 {
        return Ok(stream::empty().boxed());
    }
    // The result for each partition may copy the list of a column's buffers.
    let results = windows.evaluate(&joined(&parts)?.iter().map(compacted).collect::<Result<_>>()?)?;
    let slice = move |start| {
        _ = &budget;
        Ok(results.slice(start, BATCH_ROWS.min(rows - start)))
    };
    Ok(stream::iter((0..rows).step_by(BATCH_ROWS).map(slice)).boxed())
}

fn evaluate_by_spilling(
    windows: &Arc<Windows>,
    pieces: Vec<Piece>,
    task: &Arc<TaskContext>,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let own = Arc::clone(windows);
    let batch = move |piece: Piece| batch_of(&own.input_schema, own.input_rows(&piece.read()?), piece.rows());
    let rows = StartedExec::of(unordered(&windows.input_schema, 1), stream::iter(pieces).map(batch).boxed());
    let by_partition =
        windows.partition_by.iter().map(|key| PhysicalSortExpr::new(Arc::clone(key), SortOptions::default()));
    let order = LexOrdering::new(by_partition.chain(windows.order_by.iter().cloned()));
    let sorted = Arc::new(SortExec::new(order.ok_or_else(|| internal_datafusion_err!("a window has no keys"))?, rows));
    let functions = windows.functions.clone();
    let stock: Arc<dyn ExecutionPlan> = match functions.iter().all(|function| function.uses_bounded_memory()) {
        true => Arc::new(BoundedWindowAggExec::try_new(functions, sorted, InputOrderMode::Sorted, false)?),
        false => Arc::new(WindowAggExec::try_new(functions, sorted, false)?),
    };
    Ok(with_checkpoints(with_safeguards(stock)?)?.execute(0, Arc::clone(task))?.boxed())
}

impl DisplayAs for WindowExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.windows.functions.iter().map(|function| function.name()).collect();
        write!(f, "Window: functions=[{}]", names.join(", "))?;
        self.windows.rank_limit.iter().try_for_each(|limit| write!(f, ", rank_limit={}", limit.ranks))
    }
}
