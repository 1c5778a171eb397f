//! The scan as a DataFusion operator. Its partitions take morsels from one shared list.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, Statistics};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{DynamicFilterTracking, PhysicalExpr};
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::filter_pushdown::{ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::Scan;
use super::description::Morsel;
use super::join_filters::JoinFilters;
use super::packed::PackedRows;
use super::progress::ScanMeter;
use super::read_ahead::{morsels_to_open_ahead, read_ahead, read_locally};
use super::reader::{Counters, Reader};
use crate::operators::{KeyFilterSlot, unordered};

#[derive(Debug)]
pub(crate) struct ScanExec {
    scan: Scan,
    /// From a top-N.
    runtime_filters: Vec<Arc<dyn PhysicalExpr>>,
    /// From joins, each with a column of the output.
    key_filters: Vec<(usize, KeyFilterSlot)>,
    properties: Arc<PlanProperties>,
    morsels: Arc<[Morsel]>,
    next_morsel: Arc<AtomicUsize>,
    counters: Counters,
    metrics: ExecutionPlanMetricsSet,
}

impl ScanExec {
    pub fn new(scan: Scan, target_partitions: usize) -> Self {
        // An operator over a single partition would take it for all the rows, and not for one worker's.
        let least = if scan.is_for_workers { target_partitions } else { 1 };
        let partitions = scan.description.morsels().len().clamp(least, target_partitions);
        let properties = unordered(&scan.request.output_schema, partitions);
        Self::unstarted(scan, Vec::new(), properties)
    }

    pub fn scan(&self) -> &Scan {
        &self.scan
    }

    pub fn rows_read(&self) -> u64 {
        self.counters.rows_read.value() as u64
    }

    /// What it has done so far, by name.
    pub fn counters(&self) -> Vec<(String, u64)> {
        let mut counters = Vec::new();
        if self.metrics.clone_inner().iter().next().is_some() {
            let Counters { files_read, row_groups_read, rows_read, skipped } = &self.counters;
            let read = [("files_read", files_read), ("row_groups_read", row_groups_read), ("rows_read", rows_read)];
            counters.extend(read.map(|(name, count)| (name.to_owned(), count.value() as u64)));
            counters.extend(self.scan.tablets.iter().flat_map(|tablets| tablets.counters(skipped)));
        }
        if self.next_morsel.load(Ordering::Relaxed) > 0 {
            counters.extend(self.scan.cache_report().counters().map(|(name, bytes)| (name.to_owned(), bytes)));
        }
        counters
    }

    pub(super) fn meter(&self) -> ScanMeter {
        let (next_morsel, rows_read) = (Arc::clone(&self.next_morsel), self.counters.rows_read.clone());
        ScanMeter { morsels: self.morsels.len(), next_morsel, rows_read }
    }

    /// A copy that has not started, reading `scan`, which has the same columns.
    pub fn with_scan(&self, scan: Scan) -> Self {
        let copy = Self::unstarted(scan, self.runtime_filters.clone(), Arc::clone(&self.properties));
        Self { key_filters: self.key_filters.clone(), ..copy }
    }

    pub fn with_key_filters(&self, key_filters: Vec<(usize, KeyFilterSlot)>) -> Self {
        Self { key_filters, ..self.with_scan(self.scan.clone()) }
    }

    /// A copy with one partition, for one bucket of a native table. It adds to this one's figures.
    pub fn of_bucket(&self, bucket: u32, own_slot: impl Fn(&KeyFilterSlot) -> KeyFilterSlot) -> Self {
        let buckets = self.scan.tablets.iter().flat_map(|tablets| &tablets.buckets);
        let splits = self.scan.description.splits.iter().zip(buckets).filter(|(_, own)| **own == bucket);
        Self {
            scan: self.scan.clone(),
            runtime_filters: self.runtime_filters.clone(),
            key_filters: self.key_filters.iter().map(|(column, slot)| (*column, own_slot(slot))).collect(),
            properties: unordered(&self.scan.request.output_schema, 1),
            morsels: splits.map(|(split, _)| Morsel { split: Arc::clone(split), bytes: 0..u64::MAX }).collect(),
            next_morsel: Arc::default(),
            counters: self.counters.clone(),
            metrics: self.metrics.clone(),
        }
    }

    pub fn execute_packed(&self, partition: usize) -> BoxStream<'static, Result<PackedRows>> {
        if partition >= self.scan.busy_partitions {
            return futures::stream::empty().boxed();
        }
        let output_rows = MetricBuilder::new(&self.metrics).output_rows(partition);
        let reader = Reader::new(self.scan.clone(), self.runtime_filters.clone(), &self.counters);
        let reader = Arc::new(reader.with_join_filters(JoinFilters::new(&self.key_filters, &self.scan.request)));
        let (morsels, next) = (Arc::clone(&self.morsels), Arc::clone(&self.next_morsel));
        let morsels = std::iter::from_fn(move || morsels.get(next.fetch_add(1, Ordering::Relaxed)).cloned());
        let batches = match self.morsels.first() {
            Some(first) if !first.split.file.scope.is_empty() => {
                let partitions = self.properties.partitioning.partition_count();
                read_ahead(Arc::clone(&reader), morsels, morsels_to_open_ahead(&self.morsels, partitions))
            }
            _ => read_locally(Arc::clone(&reader), morsels),
        };
        let batches = batches.inspect_ok(move |rows| output_rows.add(rows.count));
        let batches = batches.and_then(|rows| tokio::task::coop::consume_budget().map(|()| Ok(rows)));
        batches.map_err(move |error| DataFusionError::from(reader.scan().failure(error))).boxed()
    }

    fn unstarted(scan: Scan, runtime_filters: Vec<Arc<dyn PhysicalExpr>>, properties: Arc<PlanProperties>) -> Self {
        let morsels = scan.description.morsels().into();
        Self {
            scan,
            runtime_filters,
            key_filters: Vec::new(),
            properties,
            morsels,
            next_morsel: Arc::default(),
            counters: Counters::default(),
            metrics: Default::default(),
        }
    }
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        "ScanExec"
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

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(self.with_scan(self.scan.clone())))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(&self.runtime_filters, f)
    }

    fn handle_child_pushdown_result(
        &self,
        _: FilterPushdownPhase,
        offered: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let dynamic = offered
            .parent_filters
            .iter()
            .map(|offer| &offer.filter)
            .filter(|filter| DynamicFilterTracking::classify(filter).contains_dynamic_filter());
        let filters: Vec<_> = self.runtime_filters.iter().chain(dynamic).cloned().collect();
        // They may be skipped, so the operators above must still apply them.
        let outcome = FilterPushdownPropagation::all_unsupported(offered);
        Ok(if filters.len() == self.runtime_filters.len() {
            outcome
        } else {
            outcome.with_updated_node(Arc::new(Self::unstarted(
                self.scan.clone(),
                filters,
                Arc::clone(&self.properties),
            )))
        })
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let schema = self.schema();
        let batches = self.execute_packed(partition).map(move |rows| Ok(rows?.unpack(&schema)?));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(Arc::new(match args.partition() {
            None => self.scan.statistics(),
            Some(_) => Statistics::new_unknown(&self.schema()),
        }))
    }
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let request = &self.scan.request;
        write!(f, "Scan: TABLE: {} ({}.{})", request.table.shown(), request.table.catalog, request.table.database)?;
        if request.is_materialized_view {
            write!(f, ", MaterializedView: true")?;
        }
        if let Some(rollup) = &request.rollup {
            write!(f, ", rollup: {rollup}")?;
        }
        let columns: Vec<_> = request.output_schema.fields().iter().map(|field| field.name().as_str()).collect();
        let description = &self.scan.description;
        let files = description.share.as_ref().map_or(description.splits.len(), |share| share.files_of_all_shares);
        write!(f, ", files={files}, columns=[{}]", columns.join(", "))?;
        let filters: Vec<_> = self.scan.filters.iter().map(|filter| filter.expression.to_string()).collect();
        if !filters.is_empty() {
            write!(f, ", filters=[{}]", filters.join(", "))?;
        }
        if let count @ 1.. = self.runtime_filters.len() + self.key_filters.len() {
            write!(f, ", runtime_filters={count}")?;
        }
        Ok(())
    }
}
