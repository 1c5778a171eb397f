//! What is stored of tasks and their runs.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use hydrofoil_conf::{Result, TimeZone, Variables};
use hydrofoil_mv::{RunState, next_time};
use hydrofoil_sql::{Schedule, Scope};
use hydrofoil_storage::{Record, Transaction};
use serde::{Deserialize, Serialize};

/// For a task without a schedule, from the end of its run.
pub(crate) const KEPT_FOR: TimeDelta = TimeDelta::days(1);
const KEPT_RUNS: usize = 100;

/// Keyed by its name. Its statement may hold credentials, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Task {
    pub name: String,
    pub statement: String,
    /// As much of the statement as holds no credentials.
    pub shown: String,
    pub schedule: Schedule,
    pub user: String,
    pub scope: Scope,
    pub time_zone: TimeZone,
    /// The session's variables that differ from their defaults.
    pub settings: BTreeMap<String, String>,
    pub created: DateTime<Utc>,
    /// The latest, oldest first.
    pub runs: Vec<Run>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Run {
    pub query_id: String,
    pub state: RunState,
    pub created: DateTime<Utc>,
    pub started: Option<DateTime<Utc>>,
    pub finished: Option<DateTime<Utc>>,
    pub error: Option<String>,
}

impl Record for Task {
    const KIND: &'static str = "task";
    const IS_HISTORY: bool = true;
}

impl Task {
    pub fn variables(&self) -> Result<Variables> {
        let mut variables = Variables::new(self.time_zone.clone());
        self.settings.iter().try_for_each(|(name, value)| variables.set(name, Some(value)))?;
        Ok(variables)
    }

    /// `None` while it runs, so its runs never overlap, and those that it missed become one.
    pub fn due(&self) -> Result<Option<DateTime<Utc>>> {
        match self.runs.last() {
            Some(last) if last.finished.is_none() => Ok(None),
            last => {
                next_time(&self.schedule, &self.time_zone, self.created, last.map_or(self.created, |last| last.created))
            }
        }
    }

    pub fn expires(&self) -> Option<DateTime<Utc>> {
        Some(self.runs.last()?.finished? + KEPT_FOR).filter(|_| self.schedule == Schedule::Manual)
    }

    pub fn add_run(&mut self) {
        let query_id = uuid::Uuid::new_v4().to_string();
        self.runs.drain(..(self.runs.len() + 1).saturating_sub(KEPT_RUNS));
        self.runs.push(Run {
            query_id,
            state: RunState::Pending,
            created: Utc::now(),
            started: None,
            finished: None,
            error: None,
        });
    }

    /// Changes the last run of the stored task, if that is still the last run of this one. Says whether it is.
    pub fn change_run(&self, transaction: &mut Transaction, change: impl FnOnce(&mut Run)) -> Result<bool> {
        let Some(stored) = transaction.snapshot().get::<Self>(&self.name)? else { return Ok(false) };
        let mut stored = Self::clone(&stored);
        let Some(run) = stored.runs.last_mut().filter(|run| Some(run.query_id.as_str()) == self.last_query_id()) else {
            return Ok(false);
        };
        change(run);
        transaction.put(&self.name, &stored).map(|()| true)
    }

    pub fn last_query_id(&self) -> Option<&str> {
        self.runs.last().map(|run| run.query_id.as_str())
    }
}

impl Run {
    pub fn end(&mut self, error: Option<String>) {
        self.state = if error.is_some() { RunState::Failed } else { RunState::Success };
        (self.finished, self.error) = (Some(Utc::now()), error);
    }
}
