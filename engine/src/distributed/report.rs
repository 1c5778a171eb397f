//! What workers did for a query.

use std::collections::BTreeMap;

use datafusion::physical_plan::metrics::{Count, Metric, MetricValue, MetricsSet};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::CacheReport;
use crate::running::Line;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Work {
    pub tasks: u64,
    pub rows_read: u64,
    /// From other workers.
    pub bytes_received: u64,
    pub cache: CacheReport,
    pub rows_written: u64,
    pub bytes_written: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct TaskReport {
    pub worker: Url,
    pub stage: usize,
    pub work: Work,
    /// Only under `EXPLAIN ANALYZE`.
    pub lines: Vec<Line>,
}

impl TaskReport {
    /// Metrics are all that the library carries back, so the report is the name of one.
    pub(super) fn as_metrics(&self) -> Option<MetricsSet> {
        let value = MetricValue::Count { name: serde_json::to_string(self).ok()?.into(), count: Count::new() };
        let mut metrics = MetricsSet::new();
        metrics.push(Metric::new(value, None).into());
        Some(metrics)
    }

    pub(super) fn among(metrics: &MetricsSet) -> Option<Self> {
        metrics.iter().find_map(|metric| serde_json::from_str(metric.value().name()).ok())
    }

    /// One line for each worker.
    pub fn by_worker(reports: &[Self]) -> impl Iterator<Item = String> + use<> {
        let mut totals = BTreeMap::<String, Work>::new();
        reports.iter().for_each(|report| *totals.entry(report.worker.authority().into()).or_default() += report.work);
        totals.into_iter().map(|(worker, Work { tasks, rows_read, bytes_received, cache, .. })| {
            let cache: String = cache.counters().map(|(name, bytes)| format!(", {name}={bytes}")).concat();
            format!("Worker {worker}: tasks={tasks}, rows_read={rows_read}, bytes_received={bytes_received}{cache}")
        })
    }
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, more: Self) {
        self.tasks += more.tasks;
        self.rows_read += more.rows_read;
        self.bytes_received += more.bytes_received;
        self.cache += more.cache;
        self.rows_written += more.rows_written;
        self.bytes_written += more.bytes_written;
    }
}
