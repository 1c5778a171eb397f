//! Scans of a table that another database holds. Nothing of such a table is cached or sampled.
//!
//! The database is sent a weaker condition, and an ordinary filter above the scan decides on each row.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Projection, TableScan, TableScanBuilder, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, SpillManager,
};
use futures::TryStreamExt;
use hydrofoil_catalog::{Predicate, RemoteQuery, RemoteSnapshot, RemoteTable, TableVersion};
use hydrofoil_conf::{Error, TableName};
use hydrofoil_functions::parameters;
use tokio::sync::Mutex;
use tokio::sync::mpsc::Sender;

use super::ScanRequest;
use super::pruning::Weakening;
use crate::Pins;
use crate::expressions::compile;

const BATCHES_AHEAD: usize = 2;

/// `plans` are one statement's, optimised. Their scans of remote tables get a source of their own, so they are never reused.
pub(crate) fn with_remote_scans(
    plans: Vec<LogicalPlan>,
    pins: &Pins,
    arguments: &[ScalarValue],
) -> Result<Vec<LogicalPlan>> {
    if pins.values().all(|version| version.remote().is_none()) {
        return Ok(plans);
    }
    let mut readings: HashMap<TableName, Arc<Reading>> = HashMap::new();
    let mut replace = |node: LogicalPlan| {
        let LogicalPlan::TableScan(scan) = &node else { return Ok(Transformed::no(node)) };
        let Some(request) = ScanRequest::new(scan)? else { return Ok(Transformed::no(node)) };
        let Some(table) = pins.get(&request.table).and_then(|version| version.remote()) else {
            return Ok(Transformed::no(node));
        };
        let reading = readings.entry(request.table.clone()).or_insert_with(|| {
            Arc::new(Reading { table: table.clone(), scans_left: AtomicUsize::new(0), snapshot: Mutex::default() })
        });
        reading.scans_left.fetch_add(1, Ordering::Relaxed);
        filtered_scan(scan, &request, Arc::clone(reading), arguments).map(Transformed::yes)
    };
    plans.into_iter().map(|plan| Ok(plan.transform_up_with_subqueries(&mut replace)?.data)).collect()
}

fn filtered_scan(
    scan: &TableScan,
    request: &ScanRequest,
    reading: Arc<Reading>,
    arguments: &[ScalarValue],
) -> Result<LogicalPlan> {
    let (mut columns, mut predicates) = (request.projection.clone(), Vec::new());
    for filter in &request.filters {
        let expression = compile(&parameters::substitute(filter.expression.clone(), arguments)?, &filter.schema)?;
        predicates.push(Weakening { schema: filter.schema.inner(), columns: &filter.columns }.predicate(&expression));
        columns.extend(filter.columns.iter());
    }
    columns.sort_unstable();
    columns.dedup();
    let source = provider_as_source(Arc::new(RemoteSource { reading, predicate: Predicate::And(predicates) }));
    // Rows that the filters here would reject must not count towards a limit.
    let limit = scan.fetch.filter(|_| scan.filters.is_empty());
    let remote = TableScanBuilder::new(scan.table_name.clone(), source)
        .with_projection(Some(columns))
        .with_fetch(limit)
        .build()?;
    let mut rows = LogicalPlan::TableScan(remote);
    if let Some(test) = conjunction(scan.filters.clone()) {
        rows = LogicalPlan::Filter(Filter::try_new(test, Arc::new(rows))?);
    }
    let outputs = scan.projected_schema.columns().into_iter().map(Expr::Column).collect();
    Ok(LogicalPlan::Projection(Projection::try_new(outputs, Arc::new(rows))?))
}

/// What one statement's scans of a table share. They take turns in one snapshot, so that they see the same rows.
struct Reading {
    table: RemoteTable,
    scans_left: AtomicUsize,
    snapshot: Mutex<Option<RemoteSnapshot>>,
}

impl Reading {
    /// The last scan streams. The others go through a file, as their reader may be waiting for a later scan.
    async fn run(&self, query: &RemoteQuery, spills: SpillManager, output: Output) -> Result<()> {
        let mut turn = self.snapshot.lock().await;
        let is_last = self.scans_left.fetch_sub(1, Ordering::Relaxed) == 1;
        let mut snapshot = match turn.take() {
            Some(snapshot) => snapshot,
            None => self.table.snapshot().await?,
        };
        let mut rows = snapshot.query(query).await?;
        if is_last {
            while let Some(batch) = rows.next_batch().await? {
                output.send(batch).await?;
            }
            return Ok(());
        }
        let mut file = spills.create_in_progress_file("a remote table that is read twice")?;
        while let Some(batch) = rows.next_batch().await? {
            file.append_batch(&batch)?;
        }
        drop(rows);
        *turn = Some(snapshot);
        drop(turn);
        let Some(file) = file.finish()? else { return Ok(()) };
        let mut batches = spills.read_spill_as_stream(file, None)?;
        while let Some(batch) = batches.try_next().await? {
            output.send(batch).await?;
        }
        Ok(())
    }
}

impl fmt::Debug for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reading({})", self.table.info().name)
    }
}

struct Output {
    batches: Sender<Result<RecordBatch>>,
    rows_read: Count,
}

impl Output {
    async fn send(&self, batch: RecordBatch) -> Result<()> {
        self.rows_read.add(batch.num_rows());
        Ok(self.batches.send(Ok(batch)).await.map_err(|_| Error::internal("a scan outlived its reader"))?)
    }
}

#[derive(Debug)]
struct RemoteSource {
    reading: Arc<Reading>,
    predicate: Predicate,
}

#[async_trait]
impl TableProvider for RemoteSource {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.reading.table.info().schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let projection = projection.cloned().unwrap_or_else(|| (0..self.schema().fields().len()).collect());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(self.schema().project(&projection)?)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let (reading, query) =
            (Arc::clone(&self.reading), RemoteQuery { projection, predicate: self.predicate.clone(), limit });
        let text = reading.table.query_text(&query).map_err(|error| failure(&reading.table, error))?;
        Ok(Arc::new(RemoteScanExec {
            reading,
            query,
            text,
            properties: Arc::new(properties),
            rows_read: Count::new(),
            metrics: Default::default(),
        }))
    }
}

#[derive(Debug)]
struct RemoteScanExec {
    reading: Arc<Reading>,
    query: RemoteQuery,
    text: String,
    properties: Arc<PlanProperties>,
    /// Not among the metrics, which are printed rounded to thousands.
    rows_read: Count,
    metrics: ExecutionPlanMetricsSet,
}

impl ExecutionPlan for RemoteScanExec {
    fn name(&self) -> &str {
        "RemoteScanExec"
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
        let spills =
            SpillManager::new(context.runtime_env(), SpillMetrics::new(&self.metrics, partition), self.schema());
        let mut stream = RecordBatchReceiverStreamBuilder::new(self.schema(), BATCHES_AHEAD);
        let output = Output { batches: stream.tx(), rows_read: self.rows_read.clone() };
        let (reading, query) = (Arc::clone(&self.reading), self.query.clone());
        // A task of its own, so that it gives up its turn whether or not its stream is polled.
        stream.spawn(async move {
            reading.run(&query, spills, output).await.map_err(|error| failure(&reading.table, error.into()).into())
        });
        Ok(stream.build())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl DisplayAs for RemoteScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let TableName { catalog, database, table } = &self.reading.table.info().name;
        write!(f, "Scan: TABLE: {table} ({catalog}.{database}), QUERY: {}", self.text)?;
        if self.metrics.clone_inner().iter().next().is_some() {
            write!(f, ", rows_read={}", self.rows_read.value())?;
        }
        Ok(())
    }
}

fn failure(table: &RemoteTable, error: Error) -> Error {
    error.context(format_args!("cannot read table {}", table.info().name))
}
