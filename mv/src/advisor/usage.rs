//! Counts, for each view, the queries that it answered and the time that this saved, since the server started.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use futures::StreamExt;
use hydrofoil_conf::{DEFAULT_CATALOG, Result, Variables};
use hydrofoil_engine::BatchStream;
use hydrofoil_sql::{Query, Scope, StoredQuery};
use hydrofoil_storage::Snapshot;
use parking_lot::Mutex;

use super::check::Check;
use super::history::Shape;
use crate::{MaterializedView, RefreshMode, Resolved, Selection, Verdict, ViewOptions, Views};

/// By view id.
#[derive(Default)]
pub(super) struct Ledger(Mutex<HashMap<u64, Account>>);

pub(super) type Account = Arc<Mutex<Usage>>;

#[derive(Debug, Clone, Default)]
pub struct Usage {
    pub hits: u64,
    /// Those whose query has also been timed on the base tables.
    pub measured_hits: u64,
    pub reads_by_name: u64,
    pub last_used: Option<Instant>,
    /// Negative if the view was slower.
    pub seconds_saved: f64,
    unmeasured_time: Duration,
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

    /// A hit whose query never ran on the base tables is taken to have saved the time of the view's last full refresh.
    pub fn usage_of(&self, view: &MaterializedView, snapshot: &Snapshot) -> Result<Usage> {
        let account = self.advisor.usage.0.lock().get(&view.id).cloned();
        let mut usage = account.map(|account| account.lock().clone()).unwrap_or_default();
        let runs = view.runs(snapshot)?;
        let full = runs.iter().rfind(|run| run.mode == Some(RefreshMode::Full));
        if let Some(time) = full.and_then(|run| (run.finished? - run.started?).to_std().ok()) {
            let unmeasured = (usage.hits - usage.measured_hits) as f64;
            usage.seconds_saved += unmeasured * time.as_secs_f64() - usage.unmeasured_time.as_secs_f64();
        }
        Ok(usage)
    }

    pub(crate) fn forget_usage(&self, id: u64) {
        self.advisor.usage.0.lock().remove(&id);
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
        let time = now - arrival;
        for account in &self.read_by_name {
            let mut usage = account.lock();
            (usage.reads_by_name, usage.last_used) = (usage.reads_by_name + 1, Some(now));
        }
        if self.used.is_empty() {
            return self.shape.note_unserved(time);
        }
        let baseline = self.shape.note_served(now);
        for (account, _) in &self.used {
            let mut usage = account.lock();
            (usage.hits, usage.last_used) = (usage.hits + 1, Some(now));
            match baseline {
                Some(baseline) => {
                    usage.measured_hits += 1;
                    usage.seconds_saved += (baseline.as_secs_f64() - time.as_secs_f64()) / self.used.len() as f64;
                }
                None => usage.unmeasured_time += time,
            }
        }
    }
}
