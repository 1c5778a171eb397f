//! Rows that a query computes once and reads several times.
//!
//! [`WithSharedExec`] is the root of such a plan, and holds the plans of those rows. A [`SharedScanExec`] names one by
//! its number, and the first that is read runs it. Rows stay in memory while half of the budget is free, and the rest
//! go to a file.

use std::fmt;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::datasource::provider_as_source;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, SpillFile, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, SpillManager, execute_stream,
};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SharedRows {
    pub slot: usize,
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
}

#[derive(Debug)]
pub(crate) struct SharedScanExec {
    pub rows: SharedRows,
    properties: Arc<PlanProperties>,
}

#[derive(Debug)]
pub(crate) struct WithSharedExec {
    /// The result's, and then one for each slot.
    plans: Vec<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

/// Of one run. The result's stream owns them, so that dropping it stops the work.
struct Slots(Vec<Mutex<Slot>>);

struct Slot {
    plan: Arc<dyn ExecutionPlan>,
    spills: SpillManager,
    outcome: Option<Outcome>,
}

type Outcome = Shared<BoxFuture<'static, Result<Arc<Stored>, Arc<DataFusionError>>>>;

struct Stored {
    batches: Vec<RecordBatch>,
    spilled: Option<(SpillManager, Arc<dyn SpillFile>)>,
    _memory: MemoryReservation,
}

impl SharedRows {
    pub fn into_plan(self) -> Result<LogicalPlan> {
        LogicalPlanBuilder::scan("shared", provider_as_source(Arc::new(self)), None)?.build()
    }

    fn select(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let columns = self.columns.iter().map(|at| Arc::clone(batch.column(*at))).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options)?)
    }
}

#[async_trait]
impl TableProvider for SharedRows {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(SharedScanExec::new(self.clone(), session.config().target_partitions())))
    }
}

impl SharedScanExec {
    pub fn new(rows: SharedRows, partitions: usize) -> Self {
        Self { properties: properties(Arc::clone(&rows.schema), partitions), rows }
    }
}

fn properties(schema: SchemaRef, partitions: usize) -> Arc<PlanProperties> {
    let (columns, partitions) = (EquivalenceProperties::new(schema), Partitioning::UnknownPartitioning(partitions));
    let properties = PlanProperties::new(columns, partitions, EmissionType::Incremental, Boundedness::Bounded);
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

async fn store(plan: Arc<dyn ExecutionPlan>, spills: SpillManager, context: Arc<TaskContext>) -> Result<Arc<Stored>> {
    let pool = Arc::clone(context.memory_pool());
    let room = if let MemoryLimit::Finite(limit) = pool.memory_limit() { limit / 2 } else { usize::MAX };
    let (memory, mut counter) = (MemoryConsumer::new("shared rows").register(&pool), RecordBatchMemoryCounter::new());
    let (mut input, mut batches, mut file) = (execute_stream(plan, context)?, Vec::new(), None);
    while let Some(batch) = input.try_next().await? {
        let mut keep = || {
            let bytes = counter.count_batch(&batch);
            bytes == 0 || pool.reserved() + bytes <= room && memory.try_grow(bytes).is_ok()
        };
        match &mut file {
            None if keep() => batches.push(batch),
            None => _ = file.insert(spills.create_in_progress_file("shared rows")?).append_batch(&batch)?,
            Some(file) => _ = file.append_batch(&batch)?,
        }
    }
    let spilled = file.map(|mut file| file.finish()).transpose()?.flatten().map(|file| (spills, file));
    Ok(Arc::new(Stored { batches, spilled, _memory: memory }))
}

impl ExecutionPlan for SharedScanExec {
    fn name(&self) -> &str {
        "SharedScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let slots = context.session_config().get_extension::<Weak<Slots>>().and_then(|slots| slots.upgrade());
        let slots = slots.ok_or_else(|| internal_datafusion_err!("shared rows outlived their query"))?;
        let mut slot = slots.0[self.rows.slot].lock();
        let (plan, spills) = (Arc::clone(&slot.plan), slot.spills.clone());
        let start = || store(plan, spills, context).map(|stored| stored.map_err(Arc::new)).boxed().shared();
        let outcome = slot.outcome.get_or_insert_with(start).clone();

        let (rows, partitions) = (self.rows.clone(), self.properties.partitioning.partition_count());
        let batches = stream::once(async move {
            let stored = outcome.await.map_err(DataFusionError::Shared)?;
            let spilled = stored.spilled.as_ref().filter(|_| partition == 0);
            let spilled =
                spilled.map(|(spills, file)| spills.read_spill_as_stream(Arc::clone(file), None)).transpose()?;
            let own =
                (partition..stored.batches.len()).step_by(partitions).map(move |at| Ok(stored.batches[at].clone()));
            Ok::<_, DataFusionError>(stream::iter(own).chain(stream::iter(spilled).flatten()))
        });
        let batches = batches.try_flatten().map(move |batch| rows.select(&batch?));
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches))))
    }
}

impl DisplayAs for SharedScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "SharedScanExec: shared={}, columns={:?}", self.rows.slot + 1, self.rows.columns)
    }
}

impl WithSharedExec {
    /// `plans` are the result's, and then one for each slot.
    pub fn over(mut plans: Vec<Arc<dyn ExecutionPlan>>) -> Arc<dyn ExecutionPlan> {
        match plans.len() {
            1 => plans.remove(0),
            _ => Arc::new(Self { properties: properties(plans[0].schema(), 1), plans, metrics: Default::default() }),
        }
    }
}

impl ExecutionPlan for WithSharedExec {
    fn name(&self) -> &str {
        "WithSharedExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.plans.iter().collect()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(children))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let slot = |plan: &Arc<dyn ExecutionPlan>| {
            let metrics = SpillMetrics::new(&self.metrics, partition);
            let spills = SpillManager::new(context.runtime_env(), metrics, plan.schema());
            Mutex::new(Slot { plan: Arc::clone(plan), spills, outcome: None })
        };
        let slots = Arc::new(Slots(self.plans[1..].iter().map(slot).collect()));
        let settings = context.session_config().clone().with_extension(Arc::new(Arc::downgrade(&slots)));
        let context = TaskContext::new(
            context.task_id(),
            context.session_id(),
            settings,
            context.scalar_functions().clone(),
            context.higher_order_functions().clone(),
            context.aggregate_functions().clone(),
            context.window_functions().clone(),
            context.runtime_env(),
        );
        let batches = execute_stream(Arc::clone(&self.plans[0]), Arc::new(context))?;
        let batches = batches.inspect(move |_| {
            let _owned = &slots;
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl DisplayAs for WithSharedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "WithSharedExec: shared={}", self.plans.len() - 1)
    }
}
