//! Plans one scan against a pinned version: which splits, and about how many rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, ScalarValue, Statistics};
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::logical_expr::TableSource;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use hydrofoil_cache::DecodedCache;
use hydrofoil_catalog::{Datum, FileAccess, FileFormat, Predicate, Split};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::parameters;

use super::caching::{CacheReport, MeteredFiles};
use super::clustering::Clustering;
use super::description::{Morsel, Share};
use super::filter::Filter;
use super::indexes::Tablets;
use super::open_file::OpenFile;
use super::sampling::Estimate;
use super::{Analysis, ScanDescription, ScanRequest};
use crate::expressions::compile;
use crate::planner::SMALL_INPUT_ROWS;
use crate::{Engine, Pins};

#[derive(Debug, Clone)]
pub(crate) struct Scan {
    pub request: Arc<ScanRequest>,
    pub(super) description: Arc<ScanDescription>,
    pub(super) filters: Arc<[Filter]>,
    pub(super) files: Arc<dyn FileAccess>,
    pub(super) cache: Arc<DecodedCache>,
    pub(super) memory: Arc<dyn MemoryPool>,
    /// The same as `files`.
    pub(super) meter: Arc<MeteredFiles>,
    pub(super) rows_to_read: u64,
    /// Of the table, before pruning.
    pub(super) split_count: Option<usize>,
    pub(super) tablets: Option<Arc<Tablets>>,
    /// The plan around it may run again on other rows, so it must not be told anything for certain.
    pub may_be_replanned: bool,
    /// It is large enough to be read by workers, and there are some.
    pub is_for_workers: bool,
    pub(super) clustering: Option<Arc<Clustering>>,
    /// Set if it is divided among them.
    pub(super) shares: Option<Arc<[Share]>>,
    pub(super) analysis: Option<Arc<Analysis>>,
    /// Set by sampling.
    pub estimate: Option<Estimate>,
}

impl Scan {
    pub async fn plan(
        request: &Arc<ScanRequest>,
        pins: &Pins,
        arguments: &[ScalarValue],
        engine: &Engine,
    ) -> Result<Self> {
        let version =
            pins.get(&request.table).ok_or_else(|| Error::internal(format!("{} is not pinned", request.table)))?;
        let mut filters = Vec::with_capacity(request.filters.len());
        for filter in &request.filters {
            let expression = compile(&parameters::substitute(filter.expression.clone(), arguments)?, &filter.schema)?;
            filters.push(Filter::new(expression, Arc::clone(&filter.columns), Arc::clone(filter.schema.inner())));
        }
        let predicate = Predicate::And(filters.iter().map(Filter::predicate).collect());

        let (mut splits, mut tablets) = (Vec::new(), None);
        if let Some(mut pruned) = version.pruned(&predicate, request.enabled) {
            // A native table has no partition values, so only a filter on no column can be decided here.
            if pruned.splits.first().map_or(Ok(true), |split| Filter::admit_partition(&filters, split))? {
                splits = std::mem::take(&mut pruned.splits);
            }
            tablets = Some(Arc::new(Tablets::of(&mut pruned)));
        } else {
            for split in version.splits(&predicate).await? {
                if Filter::admit_partition(&filters, &split)? {
                    splits.push(split);
                }
            }
        }
        let description = ScanDescription {
            table: request.table.clone(),
            table_schema: Arc::clone(&request.table_schema),
            projection: request.projection.clone(),
            predicate,
            splits,
            share: None,
        };
        let caches = (&*engine.cache, engine.inline.task.memory_pool());
        let scan = Self::new(Arc::clone(request), Arc::new(description), filters, version.files(), caches);
        let analysis = engine.analyses.read().get(&request.table).cloned();
        let mut scan = Self { split_count: version.split_count(), tablets, analysis, ..scan };
        scan.rows_to_read = scan.count_rows().await.map_err(|error| scan.failure(error))?;
        Ok(scan)
    }

    pub(super) fn new(
        request: Arc<ScanRequest>,
        description: Arc<ScanDescription>,
        filters: Vec<Filter>,
        files: Arc<dyn FileAccess>,
        (cache, memory): (&DecodedCache, &Arc<dyn MemoryPool>),
    ) -> Self {
        let meter = MeteredFiles::new(files);
        Self {
            request,
            description,
            filters: filters.into(),
            files: Arc::clone(&meter) as _,
            cache: meter.decoded_cache(cache),
            memory: Arc::clone(memory),
            meter,
            rows_to_read: 0,
            split_count: None,
            tablets: None,
            may_be_replanned: false,
            is_for_workers: false,
            clustering: None,
            shares: None,
            analysis: None,
            estimate: None,
        }
    }

    /// An estimate, after pruning and before filters.
    pub fn rows_to_read(&self) -> u64 {
        self.rows_to_read
    }

    /// The output's and the filters', counting twice those that are both.
    pub(super) fn columns_read(&self) -> Vec<FieldRef> {
        let columns = self.description.projection.iter().chain(self.filters.iter().flat_map(|filter| &*filter.columns));
        columns.map(|&column| Arc::clone(&self.description.table_schema.fields()[column])).collect()
    }

    /// None, unless they are too large for the cache.
    pub fn columns_decoded_each_time(&self) -> usize {
        const PACKED_BYTES: u64 = 3;
        let filtered = self.filters.iter().flat_map(|filter| &*filter.columns);
        let count = BTreeSet::from_iter(self.description.projection.iter().chain(filtered)).len();
        if self.rows_to_read * count as u64 * PACKED_BYTES > self.cache.capacity_bytes() { count } else { 0 }
    }

    /// Whether it gives the same rows each time.
    pub fn is_repeatable(&self) -> bool {
        !self.filters.iter().any(|filter| is_volatile(&filter.expression))
    }

    pub fn cache_all(&self) {
        self.cache.keep_all();
    }

    /// Since planning began.
    pub fn cache_report(&self) -> CacheReport {
        CacheReport::new(self.cache.usage(), &self.meter.usage)
    }

    pub(super) fn failure(&self, error: Error) -> Error {
        error.context(format_args!("cannot read table {}", self.request.table))
    }

    pub(super) async fn open(&self, split: &Arc<Split>) -> Result<OpenFile> {
        OpenFile::open(self, &Morsel { split: Arc::clone(split), bytes: 0..u64::MAX }).await
    }

    pub(super) fn statistics(&self) -> Statistics {
        const VARIABLE_WIDTH_BYTES: usize = 24;
        let splits = &self.description.splits;
        let rows = match &self.estimate {
            Some(estimate) if !self.filters.is_empty() => estimate.rows as usize,
            _ => self.rows_to_read as usize,
        };
        let is_counted = |split: &Arc<Split>| split.row_count.is_some() && split.deletes.is_empty();
        // An exact count answers `count(*)` without a scan.
        let is_exact = !self.may_be_replanned && self.filters.is_empty() && splits.iter().all(is_counted);
        let fields = self.request.output_schema.fields();
        let row_bytes: usize =
            fields.iter().map(|field| field.data_type().primitive_width().unwrap_or(VARIABLE_WIDTH_BYTES)).sum();

        // No bounds are given: DataFusion takes a column whose bounds meet for a constant, NULLs or not.
        let column = |position: usize| {
            let mut known = self.estimate.iter().flat_map(|estimate| &estimate.distinct);
            let distinct = known.find(|known| known.0 == self.request.projection[position]);
            let distinct = distinct.map(|known| (known.1 as usize).max(2));
            ColumnStatistics::new_unknown().with_distinct_count(distinct.map_or(Precision::Absent, Precision::Inexact))
        };
        Statistics {
            num_rows: if is_exact { Precision::Exact(rows) } else { Precision::Inexact(rows) },
            total_byte_size: Precision::Inexact(rows.saturating_mul(row_bytes)),
            column_statistics: (0..fields.len()).map(column).collect(),
        }
    }

    pub(super) fn extremes(&self, column: usize) -> (Option<Datum>, Option<Datum>) {
        let bounds = self.description.splits.iter().map(|split| split.column_bounds(column));
        let (mins, maxes): (Vec<_>, Vec<_>) = bounds.map(|bounds| (bounds.min, bounds.max)).unzip();
        let known = |values: Vec<Option<Datum>>| values.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
        (known(mins).into_iter().min(), known(maxes).into_iter().max())
    }

    async fn count_rows(&self) -> Result<u64> {
        let splits = &self.description.splits;
        let mut rows = 0;
        let mut rows_per_byte = None;
        for split in splits {
            rows += match (split.row_count, rows_per_byte) {
                // Indexes are opened only while the answer can still make the plan a small one.
                (Some(_), _) if split.index.is_some() && rows <= SMALL_INPUT_ROWS => {
                    self.sorted_rows(&self.open(split).await?).iter().map(|range| range.len() as u64).sum()
                }
                (Some(count), _) => count,
                // The size of its first log says nothing of the others.
                (None, _) if matches!(&split.format, FileFormat::HudiSlice(slice) if !slice.has_base) => {
                    self.open(split).await?.estimated_rows() as u64
                }
                (None, Some(rows_per_byte)) => (split.file.size as f64 * rows_per_byte) as u64,
                (None, None) => {
                    let count = self.open(split).await?.estimated_rows() as u64;
                    rows_per_byte = (count > 0).then(|| count as f64 / split.file.size as f64);
                    count
                }
            };
        }
        Ok(rows)
    }
}

/// A planned scan stands in the logical plan while the physical one is made.
impl TableSource for Scan {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.request.table_schema)
    }
}
