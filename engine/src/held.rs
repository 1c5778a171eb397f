//! A plan's result, kept in memory within the query budget so that later plans can read it.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::{DefaultTableSource, provider_as_source};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;
use hydrofoil_conf::Result;

use crate::{Engine, Pins};

#[derive(Debug)]
pub struct Held {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
    _memory: MemoryReservation,
}

impl Engine {
    /// Fails if the rows do not fit.
    pub async fn hold(&self, rows: &LogicalPlan, pins: &Pins) -> Result<Arc<Held>> {
        let plan = self.plan(rows, pins, &[]).await?;
        let plain = |field: &Arc<Field>| Field::new(field.name(), field.data_type().clone(), true);
        let schema = Arc::new(Schema::new(plan.root.schema().fields().iter().map(plain).collect::<Vec<_>>()));
        let (memory, mut counter) = (self.reservation(), RecordBatchMemoryCounter::new());
        let (mut stream, mut batches) = (plan.execute()?, Vec::new());
        while let Some(batch) = stream.try_next().await? {
            memory.try_grow(counter.count_batch(&batch))?;
            batches.push(RecordBatch::try_new(Arc::clone(&schema), batch.columns().to_vec())?);
        }
        Ok(Held::new(schema, batches, memory))
    }

    pub(crate) fn reservation(&self) -> MemoryReservation {
        MemoryConsumer::new("the changed rows of a view").register(self.inline.task.memory_pool())
    }
}

impl Held {
    pub(crate) fn new(schema: SchemaRef, mut batches: Vec<RecordBatch>, memory: MemoryReservation) -> Arc<Self> {
        batches.retain(|batch| batch.num_rows() > 0);
        Arc::new(Self { schema, batches, _memory: memory })
    }

    /// None of them is empty.
    pub fn batches(&self) -> &[RecordBatch] {
        &self.batches
    }

    pub fn reader(self: &Arc<Self>) -> Result<LogicalPlan> {
        Ok(LogicalPlanBuilder::scan("held", provider_as_source(Arc::clone(self) as _), None)?.build()?)
    }

    /// `None` for a scan of anything else.
    pub(crate) fn rows_behind(scan: &TableScan) -> Option<u64> {
        let provider: &dyn Any = &*scan.source.downcast_ref::<DefaultTableSource>()?.table_provider;
        Some(provider.downcast_ref::<Self>()?.batches.iter().map(|batch| batch.num_rows() as u64).sum())
    }
}

#[async_trait]
impl TableProvider for Held {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let count = session.config().target_partitions();
        let share = |first| self.batches.iter().skip(first).step_by(count).cloned().collect();
        let partitions: Vec<Vec<RecordBatch>> = (0..count).map(share).collect();
        Ok(MemorySourceConfig::try_new_exec(&partitions, self.schema(), projection.cloned())?)
    }
}
