//! The join as a DataFusion operator.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::Join;
use super::build::{Built, State, build};
use super::probe::{Probe, Step, leftovers};
use super::spilled::join_bucket;
use crate::operators::budget::Resources;
use crate::operators::gather::evaluated;
use crate::operators::key_filter::KeyFilterSlot;
use crate::operators::shared::Once;
use crate::operators::unordered;

#[derive(Debug)]
pub(crate) struct JoinExec {
    pub(in crate::operators) join: Arc<Join>,
    pub(in crate::operators) inputs: [Arc<dyn ExecutionPlan>; 2],
    /// For each key that some scan waits for.
    pub(in crate::operators) filters: Vec<Option<KeyFilterSlot>>,
    properties: Arc<PlanProperties>,
    built: Once<Built>,
    pub(super) metrics: ExecutionPlanMetricsSet,
}

impl JoinExec {
    pub(in crate::operators) fn new(
        join: Arc<Join>,
        inputs: [Arc<dyn ExecutionPlan>; 2],
        filters: Vec<Option<KeyFilterSlot>>,
    ) -> Self {
        let properties = unordered(&join.schema, inputs[1].output_partitioning().partition_count());
        Self { join, inputs, filters, properties, built: Once::new(), metrics: Default::default() }
    }
}

impl ExecutionPlan for JoinExec {
    fn name(&self) -> &str {
        "JoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.inputs.iter().collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false, true]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        let inputs = [Arc::clone(&children[0]), Arc::clone(&children[1])];
        Ok(Arc::new(Self::new(Arc::clone(&self.join), inputs, self.filters.clone())))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let Join { build, probe, filter, .. } = &*self.join;
        apply_expression_roots(build.iter().chain(probe).chain(filter.as_ref().map(|filter| &filter.expression)), f)
    }

    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (join, inputs, filters) = (Arc::clone(&self.join), self.inputs.clone(), self.filters.clone());
        let (resources, built) = self.built.get(
            self.properties.partitioning.partition_count(),
            Resources::new("join", task, &self.metrics),
            move |resources| build(join, inputs, filters, resources),
        );
        let (join, input, own) = (Arc::clone(&self.join), Arc::clone(&self.inputs[1]), resources.clone());
        let steps = async move { probe(join, built.await?, &input, partition, own) };
        Ok(resources.output(self.schema(), stream::once(steps).try_flatten()))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

fn probe(
    join: Arc<Join>,
    built: Arc<Built>,
    input: &Arc<dyn ExecutionPlan>,
    partition: usize,
    resources: Resources,
) -> Result<BoxStream<'static, Step>> {
    let skips_null_keys = join.is_not_in && built.rows > 0;
    Ok(match &built.state {
        State::Futile => stream::empty().boxed(),
        State::Held(table) => {
            let (table, time) = (Arc::clone(table), resources.time.clone());
            let last = (Arc::clone(&join), Arc::clone(&table), time.clone());
            let probes = input.execute(partition, resources.task)?.map(move |batch| {
                let probe = Probe::new(&join, &table, evaluated(&join.probe, &batch?)?, &time);
                Result::<_>::Ok(stream::iter(probe.skipping_null_keys(skips_null_keys)))
            });
            let last = stream::iter([last]).flat_map(|(join, table, time)| stream::iter(leftovers(join, table, time)));
            probes.try_flatten().chain(last).boxed()
        }
        State::Spilled(_) => {
            let next = move || if let State::Spilled(buckets) = &built.state { buckets.lock().pop() } else { None };
            let steps = move |bucket| join_bucket(Arc::clone(&join), bucket, skips_null_keys, resources.clone());
            stream::iter(std::iter::from_fn(next).flat_map(steps)).boxed()
        }
    })
}

impl DisplayAs for JoinExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let join = &*self.join;
        let equals = if join.null_matches { "<=>" } else { "=" };
        let keys = join.build.iter().zip(&join.probe).take(join.keys);
        let keys: Vec<_> = keys.map(|(build, probe)| format!("{build} {equals} {probe}")).collect();
        write!(f, "Join: type={}, on=[{}]", join.join_type, keys.join(", "))?;
        if let Some(filter) = &join.filter {
            write!(f, ", filter={}", filter.expression)?;
        }
        Ok(())
    }
}
