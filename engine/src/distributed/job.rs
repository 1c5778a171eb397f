//! A query's attempts to run on workers.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use datafusion::common::DataFusionError;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use hydrofoil_conf::{DEFAULT_WAREHOUSE, Error, ErrorKind, Optimization, Optimizations, Result};
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use url::Url;

use super::failure::Failure;
use super::placing::Placer;
use super::writing::with_write;
use super::{Coordinator, Member, TaskReport};
use crate::operators::used_bytes;
use crate::optimize::{ExpectedRows, Query};
use crate::planner::Mode;
use crate::running::Runner;
use crate::write::Writing;
use crate::{BatchStream, CacheReport, Engine, Plan};

const MOST_LOST_WORKERS: usize = 3;
const HELD_BACK_BYTES: usize = 1 << 20;

/// What the attempts share.
pub(crate) struct Distribution {
    pub warehouse: String,
    pub(super) coordinator: Arc<Coordinator>,
    runner: Arc<Runner>,
    mode: Mode,
    plans: Vec<LogicalPlan>,
    /// What the plans were made of, with the estimates.
    query: Query,
    pub(super) is_profiled: AtomicBool,
    pub(super) caches_all: AtomicBool,
    /// Set if the rows are written, and not returned.
    pub(super) writing: OnceLock<Arc<Writing>>,
    reports: Mutex<Vec<TaskReport>>,
}

/// One attempt.
pub(crate) struct Job {
    pub distribution: Arc<Distribution>,
    /// The nth task of a stage runs on the nth.
    pub(super) workers: Vec<Arc<Member>>,
    pub(super) enabled: Optimizations,
    /// By earlier attempts.
    lost: Vec<Url>,
    /// The first, which any others follow from.
    pub(super) failure: SetOnce<Failure>,
}

impl Distribution {
    pub fn new(
        engine: &Engine,
        coordinator: &Arc<Coordinator>,
        warehouse: &str,
        (plans, query): (Vec<LogicalPlan>, Query),
    ) -> Arc<Self> {
        Arc::new(Self {
            warehouse: warehouse.to_owned(),
            coordinator: Arc::clone(coordinator),
            runner: Arc::clone(&engine.runner),
            mode: engine.parallel.clone(),
            plans,
            query,
            is_profiled: false.into(),
            caches_all: false.into(),
            writing: OnceLock::new(),
            reports: Mutex::default(),
        })
    }

    /// For the workers that there are now, less the `lost` ones. Boxed, as its callers' futures would nest too deeply.
    pub fn plan(self: Arc<Self>, enabled: Optimizations, lost: Vec<Url>) -> BoxFuture<'static, Result<Plan>> {
        Box::pin(async move {
            let mut workers = self.coordinator.cluster.members(&self.warehouse);
            workers.retain(|worker| !lost.contains(&worker.url));
            let mut mode = self.mode.clone();
            let partitions = &mut mode.state.config_mut().options_mut().execution.target_partitions;
            match workers.iter().map(|worker| worker.cores).max() {
                // With one, DataFusion would not split its aggregates, sorts and limits in two.
                Some(cores) => *partitions = cores.max(2),
                None if self.warehouse == DEFAULT_WAREHOUSE => {}
                None => return Err(self.no_workers()),
            }
            let (partitions, root) = (*partitions, mode.operators(&self.plans, enabled).await?);
            let expected = ExpectedRows::as_planned(&self.query, &root);
            let root = self.writing.get().into_iter().try_fold(root, with_write)?;
            let job =
                Arc::new(Job { distribution: Arc::clone(&self), workers, enabled, lost, failure: SetOnce::new() });
            let root = Placer::new(&job, partitions, expected).distribute(root)?;
            let mut plan = self.runner.plan(mode.ready_to_run(root, enabled)?, &mode.task, false)?;
            plan.run.job = Some(job);
            Ok(plan)
        })
    }

    pub fn profile(&self) {
        self.is_profiled.store(true, Relaxed);
    }

    pub fn cache_all(&self) {
        self.caches_all.store(true, Relaxed);
    }

    pub fn reports(&self) -> Vec<TaskReport> {
        self.reports.lock().clone()
    }

    pub fn cache_report(&self) -> CacheReport {
        let mut total = CacheReport::default();
        self.reports.lock().iter().for_each(|report| total += report.work.cache);
        total
    }

    fn no_workers(&self) -> Error {
        Error::external(format!(
            "warehouse `{0}` has no workers; start one with `hydrofoil worker --warehouse {0}`, or use another warehouse",
            self.warehouse
        ))
    }
}

impl Job {
    /// `batches` are those of this attempt. Until rows have been passed on, another attempt can take its place.
    pub fn with_retries(self: Arc<Self>, mut batches: BatchStream) -> BatchStream {
        // What a write gives are descriptions of files, which no client is waiting for.
        let most_bytes = if self.distribution.writing.get().is_some() { usize::MAX } else { HELD_BACK_BYTES };
        let mut job = self;
        let started = async move {
            loop {
                let error = match hold_back(batches, most_bytes).await {
                    Ok(batches) => return Ok::<_, Error>(batches),
                    Err(error) => error,
                };
                let plan = job.next_attempt(error).await?;
                batches = plan.execute_once()?;
                job = plan.run.job.unwrap_or(job);
            }
        };
        started.try_flatten_stream().boxed()
    }

    async fn next_attempt(&self, error: Error) -> Result<Plan> {
        let (mut enabled, mut lost) = (self.enabled, self.lost.clone());
        match self.failure.get() {
            Some(Failure { lost: Some(worker), .. }) if lost.len() < MOST_LOST_WORKERS => lost.push(worker.clone()),
            // Rows that were broadcast cannot spill, and may be far more than was estimated.
            Some(_) if error.kind == ErrorKind::ResourceLimit && enabled.has(Optimization::BroadcastJoins) => {
                enabled = enabled.without(Optimization::BroadcastJoins);
            }
            _ => return Err(error),
        }
        tracing::warn!("a query starts again, because {error}");
        Arc::clone(&self.distribution).plan(enabled, lost).await.map_err(|_| error)
    }

    /// Gives the error that the query fails with.
    pub(super) fn fail(&self, failure: Failure) -> DataFusionError {
        if let (Ok(()), Some(worker)) = (self.failure.set(failure.clone()), &failure.lost) {
            self.distribution.coordinator.cluster.suspect(worker);
        }
        self.failure.get().unwrap_or(&failure).error.clone().into()
    }

    pub(super) fn add(&self, report: TaskReport) {
        if let Some(worker) = self.workers.iter().find(|worker| worker.url == report.worker) {
            *worker.work.lock() += report.work;
        }
        self.distribution.reports.lock().push(report);
    }
}

/// Reads the start of the rows before it passes any on, so that a small result comes whole or not at all.
async fn hold_back(mut batches: BatchStream, most_bytes: usize) -> Result<BatchStream> {
    let (mut held, mut bytes) = (Vec::new(), 0);
    while bytes < most_bytes {
        let Some(batch) = batches.try_next().await? else { return Ok(stream::iter(held).boxed()) };
        bytes += batch.columns().iter().map(used_bytes).sum::<usize>() + batch.num_rows();
        held.push(Ok(batch));
    }
    Ok(stream::iter(held).chain(batches).boxed())
}
