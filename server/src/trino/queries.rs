//! All queries from their start until their last page can no longer be asked for again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hydrofoil_session::{Session, TrinoSession};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::error::Failure;
use super::headers::Client;
use super::query::Query;
use super::run::Run;

/// Each holds up to three pages.
const MOST_OPEN: usize = 1000;
const ENDED_LIFETIME: Duration = Duration::from_secs(60);
const ENDED_CAPACITY_BYTES: usize = 64 << 20;
/// About what a query takes besides its last page.
const ENTRY_BYTES: usize = 4 << 10;
/// A client waits a second for a page, and is not idle meanwhile.
const LEAST_PATIENCE_SECONDS: u64 = 2;

pub(crate) struct Queries {
    started: Instant,
    /// Tells this run of the server from others.
    tag: u32,
    count: AtomicU64,
    places: Arc<Semaphore>,
    known: Mutex<Known>,
    tasks: TaskTracker,
    shutdown: CancellationToken,
}

#[derive(Default)]
struct Known {
    by_id: HashMap<String, Arc<Query>>,
    /// The oldest first, each with its size.
    ended: VecDeque<(Instant, String, usize)>,
    ended_bytes: usize,
}

impl Queries {
    pub fn new(tasks: TaskTracker, shutdown: CancellationToken) -> Arc<Self> {
        let (tag, places) = (rand::random_range(0..1 << 20), Arc::new(Semaphore::new(MOST_OPEN)));
        Arc::new(Self {
            started: Instant::now(),
            tag,
            count: 0.into(),
            places,
            known: Mutex::default(),
            tasks,
            shutdown,
        })
    }

    pub(super) fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// The statement runs on a task of its own, so it outlives the request that brought it.
    pub(super) fn start(
        self: &Arc<Self>,
        mut session: Session,
        client: Client,
        state: TrinoSession,
        sql: String,
    ) -> Arc<Query> {
        let (now, number) = (chrono::Utc::now().format("%Y%m%d_%H%M%S"), self.count.fetch_add(1, Ordering::Relaxed));
        let (parts, receiver) = mpsc::channel(1);
        let id = format!("{now}_{number:05}_{:05x}", self.tag);
        let query = Arc::new(Query::new(id, &session, client.clone(), receiver));
        self.known.lock().by_id.insert(query.id.clone(), Arc::clone(&query));

        let place = Arc::clone(&self.places).try_acquire_owned().map_err(|_| Failure::too_many(MOST_OPEN));
        let place = session.restore_trino_session(&state).map_err(Failure::from).and(place);
        let patience = session.variables().number("net_write_timeout").unsigned_abs().max(LEAST_PATIENCE_SECONDS);
        let (queries, watched) = (Arc::clone(self), Arc::clone(&query));
        let work = place.map_err(|failure| query.stop(failure)).ok().map(|place| {
            let run = Run { session, state, client, sql, queries: Arc::clone(self), parts };
            (tokio::spawn(run.finish()), place)
        });
        self.tasks.spawn(async move {
            let (work, _place) = work.unzip();
            queries.watch(&watched, work, patience).await;
        });
        query
    }

    pub(super) fn find(&self, id: &str, user: &str) -> Option<Arc<Query>> {
        let mut known = self.known.lock();
        known.expire();
        known.by_id.get(id).filter(|query| query.user == user).cloned()
    }

    pub(super) fn forget(&self, query: &Query) {
        query.stop(Failure::cancelled());
        self.known.lock().by_id.remove(&query.id);
    }

    async fn watch(&self, query: &Query, work: Option<JoinHandle<()>>, patience_seconds: u64) {
        tokio::select! {
            biased;
            () = query.over.cancelled() => {}
            () = self.shutdown.cancelled() => query.stop(Failure::shutting_down()),
            () = query.abandoned(Duration::from_secs(patience_seconds)) => query.stop(Failure::abandoned(patience_seconds)),
        }
        let bytes = query.release().await + ENTRY_BYTES;
        // It is asked to end and not dropped, as a write may be committing. It may not have begun when first asked.
        if let Some(mut work) = work {
            while tokio::time::timeout(Duration::from_millis(50), &mut work).await.is_err() {
                query.control.cancel_statement();
            }
        }
        let mut known = self.known.lock();
        if known.by_id.contains_key(&query.id) {
            known.ended.push_back((Instant::now(), query.id.clone(), bytes));
            known.ended_bytes += bytes;
            known.expire();
        }
    }
}

impl Known {
    fn expire(&mut self) {
        while let Some((at, id, bytes)) = self.ended.front()
            && (at.elapsed() > ENDED_LIFETIME || self.ended_bytes > ENDED_CAPACITY_BYTES && self.ended.len() > 1)
        {
            self.by_id.remove(id);
            self.ended_bytes -= bytes;
            self.ended.pop_front();
        }
    }
}
