//! Counts, for each view, the queries that it answered and the time that this saved.
//!
//! The counts are in memory, and are stored from time to time, so that a query waits for no disk.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use futures::StreamExt;
use hydrofoil_conf::{DEFAULT_CATALOG, Result, Variables};
use hydrofoil_engine::BatchStream;
use hydrofoil_sql::{Query, Scope, StoredQuery};
use hydrofoil_storage::{Record, Transaction};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::check::Check;
use super::history::Shape;
use crate::{MaterializedView, Resolved, Selection, Verdict, ViewOptions, Views};

const SAVE_INTERVAL: Duration = Duration::from_secs(10);

/// By view id.
#[derive(Default)]
pub(super) struct Ledger(Mutex<HashMap<u64, Account>>);

pub(super) type Account = Arc<Mutex<Usage>>;

/// Keyed by the view's id. It is stored, so it may only gain optional fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub hits: u64,
    /// Those whose query has also been timed on the base tables.
    pub measured_hits: u64,
    pub reads_by_name: u64,
    pub last_used: Option<DateTime<Utc>>,
    /// The view's share of what the measured hits would have taken on the base tables.
    measured_baseline: Duration,
    /// Its share of what all hits took.
    time_taken: Duration,
    last_full_refresh: Duration,
    pub consistent_checks: u64,
    pub inconsistent_checks: u64,
    /// Those that failed, were too large, or met an answer that SQL leaves open.
    pub undecided_checks: u64,
}

/// What to note about each run of a plan. A cached plan keeps it, so that a run looks nothing up.
pub struct Watch {
    pub(super) shape: Arc<Shape>,
    /// Each with the number of hits from one check to the next, or 0.
    pub(super) used: Vec<(Account, u64)>,
    read_by_name: Vec<Account>,
    /// The query as it was bound, if a view asks for checks.
    pub(super) on_tables: Option<LogicalPlan>,
}

impl Views {
    /// `None` for a query that no view could concern. `on_tables` gives its plan without views.
    pub fn watch(
        &self,
        (query, scope, variables): (&Query, &Scope, &Variables),
        selection: &Selection,
        resolved: &Resolved,
        on_tables: impl FnOnce() -> Result<LogicalPlan>,
    ) -> Result<Option<Arc<Watch>>> {
        if resolved.pins.is_empty() {
            return Ok(None);
        }
        let mut used = Vec::new();
        for (name, _) in selection.verdicts.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Used)) {
            let view = MaterializedView::named(&resolved.snapshot, name)?;
            used.push((self.advisor.usage.account(view.id), ViewOptions::new(&view.properties)?.hits_per_check));
        }
        let named = resolved.names.iter().filter(|name| name.catalog == DEFAULT_CATALOG);
        let named = named.filter_map(|name| MaterializedView::named(&resolved.snapshot, name).ok());
        let read_by_name = named.map(|view| self.advisor.usage.account(view.id)).collect();

        let example = StoredQuery::new(query, scope, variables, Vec::new());
        let shape = self.advisor.history.shape(query, &example);
        if used.is_empty() && resolved.system_tables.is_empty() {
            shape.add_example(query, example, variables, resolved);
        }
        let on_tables = used.iter().any(|(_, hits_per_check)| *hits_per_check > 0).then(on_tables).transpose()?;
        Ok(Some(Arc::new(Watch { shape, used, read_by_name, on_tables })))
    }

    /// The same batches. The run is noted when they end, so one that fails or is abandoned does not count.
    pub fn observe(
        self: &Arc<Self>,
        watch: Arc<Watch>,
        (arrival, arguments): (Instant, Vec<ScalarValue>),
        resolved: &Resolved,
        mut batches: BatchStream,
    ) -> BatchStream {
        let mut check = Check::if_due(self, &watch, (arrival, arguments), resolved);
        let observed = futures::stream::poll_fn(move |context| {
            let next = batches.poll_next_unpin(context);
            match (&next, &mut check) {
                (Poll::Ready(Some(Ok(batch))), Some(check)) => check.keep(batch),
                (Poll::Ready(None), _) => {
                    watch.note_run(arrival);
                    if let Some(check) = check.take() {
                        check.start();
                    }
                }
                _ => {}
            }
            next
        });
        observed.boxed()
    }

    pub fn usage_of(&self, view: &MaterializedView) -> Usage {
        self.advisor.usage.0.lock().get(&view.id).map(|account| account.lock().clone()).unwrap_or_default()
    }

    /// Stores the counts that have changed.
    pub async fn save_usage(&self) {
        let save = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            for view in MaterializedView::all(&snapshot)? {
                let usage = self.usage_of(&view);
                if usage != *snapshot.get::<Usage>(&view.key())?.unwrap_or_default() {
                    transaction.require_unchanged::<MaterializedView>(&view.key());
                    transaction.put(&view.key(), &usage)?;
                }
            }
            Ok(())
        };
        if let Err(error) = self.storage.metadata().update(save).await {
            tracing::warn!("cannot store the usage of views: {error}");
        }
    }

    /// Until [`Views::stop`].
    pub(crate) async fn keep_saving_usage(self: Arc<Self>) {
        while self.runs.stopping.run_until_cancelled(tokio::time::sleep(SAVE_INTERVAL)).await.is_some() {
            self.save_usage().await;
        }
    }

    pub(crate) fn load_usage(&self) -> Result<()> {
        let snapshot = self.storage.metadata().snapshot();
        for view in MaterializedView::all(&snapshot)? {
            *self.advisor.usage.account(view.id).lock() =
                Arc::unwrap_or_clone(snapshot.get::<Usage>(&view.key())?.unwrap_or_default());
        }
        Ok(())
    }

    pub(crate) fn note_full_refresh(&self, id: u64, time: Duration) {
        self.advisor.usage.account(id).lock().last_full_refresh = time;
    }

    pub(crate) fn forget_usage(&self, id: u64) {
        self.advisor.usage.0.lock().remove(&id);
    }
}

impl Record for Usage {
    const KIND: &'static str = "usage";
    const IS_HISTORY: bool = true;
}

impl Usage {
    /// Negative if the view was slower. A hit that is not measured counts as the mean of those that are, or failing
    /// those as a full refresh.
    pub fn seconds_saved(&self) -> f64 {
        let baseline = match self.measured_hits {
            0 => self.last_full_refresh.as_secs_f64(),
            measured => self.measured_baseline.as_secs_f64() / measured as f64,
        };
        self.hits as f64 * baseline - self.time_taken.as_secs_f64()
    }
}

impl Ledger {
    fn account(&self, id: u64) -> Account {
        Arc::clone(self.0.lock().entry(id).or_default())
    }
}

impl Watch {
    fn note_run(&self, arrival: Instant) {
        let now = Instant::now();
        let (time, last_used) = (now - arrival, Some(Utc::now()));
        for account in &self.read_by_name {
            let mut usage = account.lock();
            (usage.reads_by_name, usage.last_used) = (usage.reads_by_name + 1, last_used);
        }
        if self.used.is_empty() {
            return self.shape.note_unserved(time);
        }
        let baseline = self.shape.note_served(now);
        for (account, _) in &self.used {
            let mut usage = account.lock();
            (usage.hits, usage.last_used) = (usage.hits + 1, last_used);
            usage.time_taken += time / self.used.len() as u32;
            if let Some(baseline) = baseline {
                usage.measured_hits += 1;
                usage.measured_baseline += baseline / self.used.len() as u32;
            }
        }
    }
}
