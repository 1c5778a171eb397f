//! Labels. An open write holds its own in memory, a prepared one in its record, and an ended one in the database.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_mv::Database;
use parking_lot::Mutex;

use super::Write;
use super::prepared::PreparedWrite;
use crate::Tables;

const LONGEST_LABEL: usize = 128;
/// An open write that fails leaves nothing on disk, so only the latest of those are remembered.
const ABORTS_REMEMBERED: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Label {
    /// The write's.
    pub id: u64,
    pub state: LabelState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LabelState {
    Open,
    Prepared,
    Committed,
    /// It may be used again.
    Aborted,
}

#[derive(Default)]
pub(super) struct Labels(Mutex<InMemory>);

/// Labels go by [`key`].
#[derive(Default)]
struct InMemory {
    last_id: u64,
    /// With the id and deadline of each one's write.
    open: HashMap<String, (u64, Option<Instant>)>,
    aborted: VecDeque<(String, u64)>,
}

/// A write's identity, and while it is open, its hold on its label.
pub(super) struct Claim {
    pub id: u64,
    pub database: String,
    pub label: Option<String>,
    labels: Arc<Labels>,
    began: Instant,
    deadline: Option<Instant>,
    /// Whether its end is remembered as an abort.
    pub is_pending: bool,
}

impl Tables {
    /// Fails with `AlreadyExists` if the label is that of a write that is open, prepared or committed.
    pub async fn begin(self: &Arc<Self>, database: &str, label: Option<&str>) -> Result<Write> {
        Database::require(&self.storage.metadata().snapshot(), database)?;
        let id = self.writes.labels.next_id();
        let mut claim = Claim::new(&self.writes.labels, id, database, label);
        if let Some(label) = label {
            if label.is_empty() || label.chars().count() > LONGEST_LABEL || label.contains(char::is_control) {
                return Err(Error::invalid(format!(
                    "a label has 1 to {LONGEST_LABEL} printable characters; use another"
                )));
            }
            let state = match claim.take() {
                true => self.stored_label(database, label).await?.map(|label| label.state),
                false => Some(LabelState::Open),
            };
            let fate = match state {
                None | Some(LabelState::Aborted) => None,
                Some(LabelState::Open) => Some("is still running"),
                Some(LabelState::Prepared) => Some("is prepared"),
                Some(LabelState::Committed) => Some("has been committed"),
            };
            if let Some(fate) = fate {
                let message =
                    format!("a write with label `{label}` {fate} in database `{database}`; use another label");
                return Err(Error::new(ErrorKind::AlreadyExists, message));
            }
        }
        claim.is_pending = true;
        Ok(Write { tables: Arc::clone(self), claim, is_prepared: false, staged: Vec::new(), locked: None })
    }

    pub async fn label_state(&self, database: &str, label: &str) -> Result<Option<Label>> {
        // In the order in which a write passes them, so that it cannot be missed on its way.
        let in_memory = self.writes.labels.state(&key(database, label));
        let stored = self.stored_label(database, label).await?;
        Ok(stored.filter(|label| label.state != LabelState::Aborted).or(in_memory).or(stored))
    }

    async fn stored_label(&self, database: &str, label: &str) -> Result<Option<Label>> {
        let prepared = self.storage.metadata().snapshot().get::<PreparedWrite>(&key(database, label))?;
        if let Some(prepared) = prepared {
            let state = if prepared.has_lapsed() { LabelState::Aborted } else { LabelState::Prepared };
            return Ok(Some(Label { id: prepared.id, state }));
        }
        let ended = self.storage.metadata().label(database, label).await?;
        let state = |is_committed| if is_committed { LabelState::Committed } else { LabelState::Aborted };
        Ok(ended.map(|ended| Label { id: ended.id, state: state(ended.is_committed) }))
    }
}

pub(super) fn key(database: &str, label: &str) -> String {
    format!("{database}\u{1f}{label}")
}

impl Labels {
    /// Microseconds, so that ids grow across restarts with nothing stored.
    fn next_id(&self) -> u64 {
        let mut labels = self.0.lock();
        labels.last_id = (labels.last_id + 1).max(Utc::now().timestamp_micros() as u64);
        labels.last_id
    }

    fn state(&self, key: &str) -> Option<Label> {
        let labels = self.0.lock();
        if let Some(&(id, deadline)) = labels.open.get(key) {
            return Some(Label {
                id,
                state: if has_passed(deadline) { LabelState::Aborted } else { LabelState::Open },
            });
        }
        let (_, id) = labels.aborted.iter().rfind(|(aborted, _)| aborted == key)?;
        Some(Label { id: *id, state: LabelState::Aborted })
    }
}

impl Claim {
    pub fn new(labels: &Arc<Labels>, id: u64, database: &str, label: Option<&str>) -> Self {
        let (database, label, labels) = (database.to_owned(), label.map(str::to_owned), Arc::clone(labels));
        Self { id, database, label, labels, began: Instant::now(), deadline: None, is_pending: false }
    }

    pub fn key(&self) -> Option<String> {
        self.label.as_ref().map(|label| key(&self.database, label))
    }

    /// A write that has timed out stays so.
    pub fn set_timeout(&mut self, timeout: Duration) {
        _ = self.set_deadline(self.began.checked_add(timeout));
    }

    /// Fails if the present one has passed.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) -> Result<()> {
        let mut labels = self.labels.0.lock();
        self.require_time()?;
        self.deadline = deadline;
        if let Some(open) = self.key().and_then(|key| labels.open.get_mut(&key)).filter(|(id, _)| *id == self.id) {
            open.1 = deadline;
        }
        Ok(())
    }

    pub fn require_time(&self) -> Result<()> {
        if has_passed(self.deadline) { Err(self.timed_out()) } else { Ok(()) }
    }

    pub fn timed_out(&self) -> Error {
        Error::new(ErrorKind::TimedOut, format!("{self} timed out and was aborted; write again with a longer timeout"))
    }

    /// False if another write holds the label.
    fn take(&self) -> bool {
        let (Some(key), mut labels) = (self.key(), self.labels.0.lock()) else { return true };
        let is_free = labels.open.get(&key).is_none_or(|(_, deadline)| has_passed(*deadline));
        if is_free {
            labels.open.insert(key, (self.id, None));
        }
        is_free
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (Some(key), mut labels) = (self.key(), self.labels.0.lock()) else { return };
        if labels.open.get(&key).is_none_or(|(id, _)| *id != self.id) {
            return;
        }
        labels.open.remove(&key);
        if self.is_pending {
            if labels.aborted.len() == ABORTS_REMEMBERED {
                labels.aborted.pop_front();
            }
            labels.aborted.push_back((key, self.id));
        }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label {
            Some(label) => write!(f, "the write with label `{label}`"),
            None => f.write_str("the write"),
        }
    }
}

fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}
