//! The open sessions, so that one can list, cancel or kill another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use futures::StreamExt;
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_engine::{BatchStream, Meter, Progress};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

/// Of a statement's text, `SHOW PROCESSLIST` shows this many characters.
const SHOWN_CHARACTERS: usize = 100;

#[derive(Default)]
pub(crate) struct Connections {
    last_id: AtomicU32,
    open: Mutex<BTreeMap<u32, Control>>,
}

/// Reaches a session from another task.
#[derive(Clone)]
pub struct Control(pub(crate) Arc<Connection>);

pub(crate) struct Connection {
    pub id: u32,
    pub user: String,
    pub peer: String,
    killed: CancellationToken,
    /// Its statements' ids count up from this.
    first_query_id: Uuid,
    pub activity: Mutex<Activity>,
}

pub(crate) struct Activity {
    pub database: Option<String>,
    pub since: Instant,
    statements_begun: u64,
    /// The running statement, without its literals, since those may be secrets.
    pub statement: Option<(String, CancellationToken)>,
    /// Of the last query that started.
    meter: Meter,
}

/// A statement from its arrival until its last row.
pub(crate) struct Running {
    control: Control,
    cancel: CancellationToken,
    pub arrival: Instant,
}

impl Connections {
    pub fn next_id(&self) -> u32 {
        self.last_id.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
    }

    pub fn register(&self, id: u32, user: &str, peer: &str) -> Control {
        let activity = Activity {
            database: None,
            since: Instant::now(),
            statements_begun: 0,
            statement: None,
            meter: Meter::default(),
        };
        let (user, peer) = (user.to_owned(), peer.to_owned());
        let control = Control(Arc::new(Connection {
            id,
            user,
            peer,
            killed: CancellationToken::new(),
            first_query_id: Uuid::new_v4(),
            activity: activity.into(),
        }));
        self.open.lock().insert(id, control.clone());
        control
    }

    /// After a change of user, the id belongs to the newer session.
    pub fn unregister(&self, control: &Control) {
        let mut open = self.open.lock();
        if open.get(&control.0.id).is_some_and(|listed| Arc::ptr_eq(&listed.0, &control.0)) {
            open.remove(&control.0.id);
        }
    }

    pub fn all(&self) -> Vec<Control> {
        self.open.lock().values().cloned().collect()
    }

    pub fn kill(&self, id: u64, query_only: bool) -> Result<()> {
        let control = u32::try_from(id).ok().and_then(|id| self.open.lock().get(&id).cloned());
        let unknown = || {
            Error::new(ErrorKind::UnknownConnection, format!("unknown connection {id}; SHOW PROCESSLIST lists them"))
        };
        let control = control.ok_or_else(unknown)?;
        control.cancel_statement();
        if !query_only {
            control.0.killed.cancel();
        }
        Ok(())
    }
}

impl Control {
    pub fn cancel_statement(&self) {
        self.0.activity.lock().statement.as_ref().inspect(|(_, cancel)| cancel.cancel());
    }

    pub fn progress(&self) -> Progress {
        self.0.activity.lock().meter.read()
    }

    /// Resolves after `KILL CONNECTION`.
    pub async fn killed(&self) {
        self.0.killed.cancelled().await;
    }

    /// Of the statement before the one that is running.
    pub(crate) fn last_query_id(&self) -> Option<Uuid> {
        let earlier = self.0.activity.lock().statements_begun.checked_sub(2)?;
        Some(Uuid::from_u128(self.0.first_query_id.as_u128().wrapping_add(earlier.into())))
    }

    pub(crate) fn begin(&self, shape: &str, arrival: Instant) -> Running {
        let cancel = CancellationToken::new();
        let mut activity = self.0.activity.lock();
        activity.statements_begun += 1;
        (activity.since, activity.statement) =
            (arrival, Some((shape.chars().take(SHOWN_CHARACTERS).collect(), cancel.clone())));
        Running { control: self.clone(), cancel, arrival }
    }
}

impl Running {
    pub fn measure(&self, meter: Meter) {
        self.control.0.activity.lock().meter = meter;
    }

    /// Ends `work` early if the statement is cancelled, or has run for `timeout`. Zero is no timeout.
    pub async fn guard<T>(&self, timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let cancelled = || Error::new(ErrorKind::Cancelled, "the statement was cancelled");
        let timed_out = || {
            let message = format!(
                "the statement ran for over {} seconds; raise the limit with SET query_timeout",
                timeout.as_secs()
            );
            Error::new(ErrorKind::TimedOut, message)
        };
        let left = if timeout.is_zero() { Duration::MAX } else { timeout.saturating_sub(self.arrival.elapsed()) };
        // Work that is always ready would never let the two below be polled.
        if self.cancel.is_cancelled() || left.is_zero() {
            return Err(if left.is_zero() { timed_out() } else { cancelled() });
        }
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.cancel.cancelled() => Err(cancelled()),
            // Busy work spends the task's whole budget, which would keep a plain timer from ever firing.
            () = tokio::task::unconstrained(async { tokio::time::sleep(left).await }) => Err(timed_out()),
        }
    }

    /// The stream ends at its first error. `held` is dropped with it.
    pub fn stream(self, timeout: Duration, batches: BatchStream, held: impl Send + 'static) -> BatchStream {
        let next = move |(running, mut batches, held): (Self, BatchStream, _)| async move {
            let batch = running.guard(timeout, async { batches.next().await.transpose() }).await?;
            Ok(batch.map(|batch| (batch, (running, batches, held))))
        };
        futures::stream::try_unfold((self, batches, held), next).boxed()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut activity = self.control.0.activity.lock();
        if activity.since == self.arrival {
            (activity.since, activity.statement) = (Instant::now(), None);
        }
    }
}
