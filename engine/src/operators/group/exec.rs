//! Grouping as a DataFusion operator.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::merging::{Merger, Work, combine};
use super::streaming::Streaming;
use super::table::GroupTable;
use super::{Grouping, Phase};
use crate::operators::budget::Resources;
use crate::operators::shared::{Once, in_parallel};
use crate::operators::unordered;
use crate::running::pausing;
use crate::scan::{Packed, PackedRows, ScanExec};

#[derive(Debug)]
pub(crate) struct GroupExec {
    pub(in crate::operators) grouping: Arc<Grouping>,
    pub(in crate::operators) phase: Phase,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    start: Once<Start>,
    streamed: Count,
    metrics: ExecutionPlanMetricsSet,
}

enum Start {
    /// All the input is read.
    Grouped(Arc<Mutex<VecDeque<Work>>>),
    Streaming(Arc<Streaming>),
}

impl GroupExec {
    pub(in crate::operators) fn new(grouping: Arc<Grouping>, phase: Phase, input: Arc<dyn ExecutionPlan>) -> Self {
        let partitions = if grouping.key_types.is_empty() { 1 } else { input.output_partitioning().partition_count() };
        let properties = unordered(&grouping.schema_of(phase), partitions);
        Self {
            grouping,
            phase,
            input,
            properties,
            start: Once::new(),
            streamed: Count::new(),
            metrics: Default::default(),
        }
    }

    pub fn counters(&self) -> Vec<(String, u64)> {
        Vec::from_iter((self.streamed.value() > 0).then(|| ("streamed_rows".to_owned(), self.streamed.value() as u64)))
    }

    /// The keys are the first columns of the output, in either half.
    pub fn key_count(&self) -> usize {
        self.grouping.key_types.len()
    }

    pub fn first_half(&self, rows: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self::new(Arc::clone(&self.grouping), Phase::Partial, rows))
    }

    pub fn second_half(&self, states: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self::new(Arc::clone(&self.grouping), Phase::Final, states))
    }
}

impl ExecutionPlan for GroupExec {
    fn name(&self) -> &str {
        "GroupExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![!self.input.is::<ScanExec>()]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(Arc::clone(&self.grouping), self.phase, children.swap_remove(0))))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(self.grouping.formulas.iter().map(|formula| &formula.expression), f)
    }

    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (grouping, phase, input) = (Arc::clone(&self.grouping), self.phase, Arc::clone(&self.input));
        let streamed = self.streamed.clone();
        let (resources, start) = self.start.get(
            self.properties.partitioning.partition_count(),
            Resources::new("aggregation", task, &self.metrics),
            move |resources| async move {
                match Streaming::of(&grouping, &input, streamed).await? {
                    Some(streaming) => Ok(Start::Streaming(Arc::new(streaming))),
                    None => Ok(Start::Grouped(Arc::new(Mutex::new(group(grouping, phase, input, resources).await?)))),
                }
            },
        );
        let mut merger = Merger::new(Arc::clone(&self.grouping), phase, resources.clone());
        let steps = start.map_ok(move |start| match &*start {
            Start::Streaming(streaming) => Arc::clone(streaming).steps(partition, merger),
            Start::Grouped(work) => {
                merger.shared = Arc::clone(work);
                stream::iter(std::iter::from_fn(move || merger.step())).boxed()
            }
        });
        Ok(resources.output(self.schema(), steps.try_flatten_stream()))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

async fn group(
    grouping: Arc<Grouping>,
    phase: Phase,
    input: Arc<dyn ExecutionPlan>,
    resources: Resources,
) -> Result<VecDeque<Work>> {
    let job = |partition| {
        let batches = match input.downcast_ref::<ScanExec>() {
            Some(scan) => Ok(pausing(scan.execute_packed(partition)).boxed()),
            None => {
                input.execute(partition, Arc::clone(&resources.task)).map(|all| all.map_ok(PackedRows::from).boxed())
            }
        };
        let (table, time) = (GroupTable::new(&grouping, 0, &resources), resources.time.clone());
        async move {
            let (mut batches, mut table) = (batches?, table?);
            while let Some(rows) = batches.try_next().await? {
                let _timer = time.timer();
                match phase {
                    _ if rows.count == 0 => {}
                    Phase::Final => {
                        table.merge(&rows.columns.into_iter().map(Packed::unpack).collect::<Result<_, _>>()?)?
                    }
                    _ => table.add_rows(&rows)?,
                }
            }
            Ok(table)
        }
    };
    let tables = in_parallel((0..input.output_partitioning().partition_count()).map(job).collect()).await?;
    combine((&grouping, phase), tables, &resources).await
}

impl DisplayAs for GroupExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let Grouping { sets, key_types, aggregates, schema, .. } = &*self.grouping;
        let keys: Vec<_> = schema.fields()[..key_types.len()].iter().map(|key| key.name().as_str()).collect();
        let aggregates: Vec<_> = aggregates.iter().map(|aggregate| aggregate.function.name()).collect();
        write!(f, "Group: keys=[{}], aggregates=[{}]", keys.join(", "), aggregates.join(", "))?;
        if sets.len() > 1 {
            write!(f, ", sets={}", sets.len())?;
        }
        if self.phase != Phase::Whole {
            write!(f, ", phase={:?}", self.phase)?;
        }
        Ok(())
    }
}
