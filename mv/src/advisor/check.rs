//! Runs a rewritten query again on the base tables, and compares that answer with the rows that were sent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use futures::TryStreamExt;
use hydrofoil_conf::{Error, ErrorKind, Result, TableName};
use hydrofoil_engine::Pins;
use tokio::sync::OwnedSemaphorePermit;

use super::Watch;
use super::comparison::{Question, rows_of};
use crate::{Resolved, Views};

/// Of an answer, and of the rows that tie with the last one under its LIMIT.
const MAX_ROWS: usize = 10_000;
const MAX_BYTES: usize = 64 << 20;
const MAX_TIME: Duration = Duration::from_secs(300);

pub(super) struct Check {
    views: Arc<Views>,
    watch: Arc<Watch>,
    arrival: Instant,
    arguments: Vec<ScalarValue>,
    pins: Pins,
    sent: Answer,
    _slot: OwnedSemaphorePermit,
}

#[derive(Default)]
struct Answer {
    batches: Vec<RecordBatch>,
    rows: usize,
    bytes: usize,
}

impl Answer {
    /// False once it has more than `most_rows`, or too many bytes. It then keeps no more.
    fn add(&mut self, batch: &RecordBatch, most_rows: usize) -> bool {
        (self.rows, self.bytes) = (self.rows + batch.num_rows(), self.bytes + batch.get_array_memory_size());
        let fits = self.rows <= most_rows && self.bytes <= MAX_BYTES;
        self.batches.extend(fits.then(|| batch.clone()));
        fits
    }

    fn is_whole(&self) -> bool {
        self.batches.iter().map(RecordBatch::num_rows).sum::<usize>() == self.rows
    }
}

impl Check {
    /// A hit whose turn comes while another check runs is not checked.
    pub fn if_due(
        views: &Arc<Views>,
        watch: &Arc<Watch>,
        (arrival, arguments): (Instant, Vec<ScalarValue>),
        resolved: &Resolved,
    ) -> Option<Box<Self>> {
        watch.used.iter().find(|(account, every)| *every > 0 && account.lock().hits % every == 0)?;
        let _slot = Arc::clone(&views.advisor.check_slot).try_acquire_owned().ok()?;
        let (views, watch, pins) = (Arc::clone(views), Arc::clone(watch), resolved.pins.clone());
        Some(Box::new(Self { views, watch, arrival, arguments, pins, sent: Answer::default(), _slot }))
    }

    pub fn keep(&mut self, batch: &RecordBatch) {
        self.sent.add(batch, MAX_ROWS);
    }

    pub fn start(mut self: Box<Self>) {
        let stopping = self.views.runs.stopping.clone();
        tokio::spawn(stopping.run_until_cancelled_owned(async move {
            let outcome = tokio::time::timeout(MAX_TIME, self.run()).await.ok().and_then(Result::ok).flatten();
            if outcome == Some(false) {
                tracing::warn!(
                    "a view's answer differed from its tables'; see information_schema.materialized_view_usage"
                );
            }
            let watch = Arc::clone(&self.watch);
            // Whoever sees this check counted finds the slot free.
            drop(self);
            for (account, _) in &watch.used {
                let mut usage = account.lock();
                match outcome {
                    Some(true) => usage.consistent_checks += 1,
                    Some(false) => usage.inconsistent_checks += 1,
                    None => usage.undecided_checks += 1,
                }
            }
        }));
    }

    /// Whether the answers agree, if that can be told.
    async fn run(&mut self) -> Result<Option<bool>> {
        let watch = Arc::clone(&self.watch);
        let Some(plan) = watch.on_tables.as_ref().filter(|_| self.sent.is_whole()) else { return Ok(None) };
        self.pin_missing(plan).await?;
        let question = Question::new(plan, MAX_ROWS)?;
        let start = Instant::now();
        let mut batches = self.views.engine.plan(&question.plan, &self.pins, &self.arguments).await?.execute()?;
        let mut expected = Answer::default();
        while let Some(batch) = batches.try_next().await? {
            if !expected.add(&batch, 3 * MAX_ROWS) {
                return Err(Error::new(ErrorKind::ResourceLimit, "the answer is too large to compare"));
            }
        }
        watch.shape.note_baseline(start.elapsed());
        let sent = std::mem::take(&mut self.sent);
        let judge = move || Ok(question.judge(rows_of(&sent.batches)?, rows_of(&expected.batches)?));
        tokio::task::spawn_blocking(judge).await.map_err(Error::internal)?
    }

    /// A view's staleness property lets a cached plan pin none of its tables.
    async fn pin_missing(&mut self, plan: &LogicalPlan) -> Result<()> {
        let mut missing = Vec::new();
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                missing.extend(
                    Some(TableName::from_reference(&scan.table_name)).filter(|table| !self.pins.contains_key(table)),
                );
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let snapshot = self.views.storage.metadata().snapshot();
        self.pins.extend(self.views.resolve(snapshot, missing, self.arrival, Some(Duration::ZERO)).await?.pins);
        Ok(())
    }
}
