//! One labelled load: its report, and what ends it early.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use chrono::{DateTime, Utc};
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_storage::{Record, Transaction};
use hydrofoil_tables::Write;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::pipeline::Tally;
use crate::{Counts, Loads};

/// Of those in memory, and of those that are stored.
const KEPT_REPORTS: usize = 1000;
const STOPPED: &str = "the server stopped before the load ended, so nothing was loaded; run it again";

/// That of a Broker Load is stored, under its id. It holds no path and no credentials.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoadReport {
    pub id: u64,
    pub kind: LoadKind,
    pub database: String,
    pub label: String,
    pub tables: Vec<String>,
    pub user: String,
    pub state: LoadState,
    pub counts: Counts,
    pub files: u64,
    pub file_bytes: u64,
    pub timeout_seconds: u64,
    pub max_filter_ratio: f64,
    pub created: DateTime<Utc>,
    pub started: Option<DateTime<Utc>>,
    pub finished: Option<DateTime<Utc>>,
    /// As StarRocks spells it: `type:TIMEOUT; msg:...`.
    pub error: Option<String>,
    /// The name of the list of rejected rows.
    pub rejected: Option<Uuid>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadKind {
    Broker,
    Insert,
    Stream,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadState {
    Pending,
    Loading,
    Prepared,
    Finished,
    Cancelled,
}

pub(crate) struct Job {
    /// Its counts lack those of `tally`.
    pub report: Mutex<LoadReport>,
    tally: Mutex<Option<Arc<Tally>>>,
    pub deadline: Instant,
    stopped: CancellationToken,
    why_stopped: OnceLock<Error>,
    /// Set once it is prepared, finished or cancelled.
    pub settled: CancellationToken,
}

impl Record for LoadReport {
    const KIND: &'static str = "load";
    const IS_HISTORY: bool = true;
}

impl LoadReport {
    pub fn percent(&self) -> u64 {
        match self.state {
            LoadState::Finished => 100,
            _ => (self.counts.bytes * 100).checked_div(self.file_bytes).unwrap_or(0).min(99),
        }
    }

    pub(crate) fn end(&mut self, outcome: &Result<()>) {
        self.finished = Some(Utc::now());
        self.state = if outcome.is_ok() { LoadState::Finished } else { LoadState::Cancelled };
        self.error = outcome.as_ref().err().map(|error| {
            let kind = match error.kind {
                ErrorKind::Cancelled => "USER_CANCEL",
                ErrorKind::TimedOut => "TIMEOUT",
                _ if Tally::is_too_many(error) => "ETL_QUALITY_UNSATISFIED",
                _ => "LOAD_RUN_FAIL",
            };
            format!("type:{kind}; msg:{error}")
        });
    }

    pub(crate) fn save(&self, transaction: &mut Transaction) -> Result<()> {
        transaction.put(&self.key(), self)
    }

    pub(crate) fn is_finished_in(&self, transaction: &Transaction) -> Result<bool> {
        Ok(transaction.snapshot().get::<Self>(&self.key())?.is_some_and(|stored| stored.state == LoadState::Finished))
    }

    fn key(&self) -> String {
        format!("{:020}", self.id)
    }

    pub(crate) fn forget_oldest(transaction: &mut Transaction) -> Result<()> {
        let snapshot = transaction.snapshot();
        let ended = snapshot.list::<Self>("")?.into_iter().rev().filter(|(_, report)| report.finished.is_some());
        ended.skip(KEPT_REPORTS).for_each(|(key, _)| transaction.delete::<Self>(key));
        Ok(())
    }

    /// A report is saved as finished with its rows, so any other loaded nothing.
    pub(crate) fn end_interrupted(transaction: &mut Transaction) -> Result<()> {
        for (_, report) in
            transaction.snapshot().list::<Self>("")?.iter().filter(|(_, report)| report.finished.is_none())
        {
            let mut report = Self::clone(report);
            report.end(&Err(Error::external(STOPPED)));
            report.save(transaction)?;
        }
        Ok(())
    }
}

impl Loads {
    /// By id.
    pub fn reports(&self) -> Result<Vec<LoadReport>> {
        let mut reports: Vec<_> = self.jobs.lock().values().map(|job| job.report()).collect();
        let (snapshot, in_memory) = (self.tables.storage.metadata().snapshot(), reports.len());
        for (_, stored) in snapshot.list::<LoadReport>("")? {
            if reports[..in_memory].binary_search_by_key(&stored.id, |report| report.id).is_err() {
                reports.push(LoadReport::clone(&stored));
            }
        }
        reports.sort_by_key(|report| report.id);
        Ok(reports)
    }

    pub(crate) fn new_job(
        &self,
        kind: LoadKind,
        write: &Write,
        database: &str,
        user: &str,
        timeout: Duration,
    ) -> Arc<Job> {
        let report = LoadReport {
            id: write.id(),
            kind,
            database: database.to_owned(),
            label: write.label().map_or_else(|| format!("insert_{}", write.id()), str::to_owned),
            tables: Vec::new(),
            user: user.to_owned(),
            state: LoadState::Pending,
            counts: Counts::default(),
            files: 0,
            file_bytes: 0,
            timeout_seconds: timeout.as_secs(),
            max_filter_ratio: 0.0,
            created: Utc::now(),
            started: None,
            finished: None,
            error: None,
            rejected: None,
        };
        let job = Arc::new(Job {
            report: report.into(),
            tally: None.into(),
            deadline: Instant::now() + timeout,
            stopped: self.stopping.child_token(),
            why_stopped: OnceLock::new(),
            settled: CancellationToken::new(),
        });
        let mut jobs = self.jobs.lock();
        let oldest = jobs.iter().find(|(_, job)| job.settled.is_cancelled()).map(|(id, _)| *id);
        oldest.filter(|_| jobs.len() >= KEPT_REPORTS).and_then(|id| jobs.remove(&id));
        jobs.insert(write.id(), Arc::clone(&job));
        job
    }

    /// Runs `work` with a tally of its own, and fails if that rejects too many rows. Gives the rows' counts and list.
    pub(crate) async fn tallied<F: Future<Output = Result<()>>>(
        &self,
        job: &Job,
        max_filter_ratio: f64,
        work: impl FnOnce(Arc<Tally>) -> F,
    ) -> (Result<()>, Counts, Option<Uuid>) {
        let tally = Arc::new(Tally::new(max_filter_ratio));
        {
            let mut report = job.report.lock();
            (report.state, report.max_filter_ratio) = (LoadState::Loading, max_filter_ratio);
            report.started.get_or_insert_with(Utc::now);
            *job.tally.lock() = Some(Arc::clone(&tally));
        }
        let outcome = job.guard(work(Arc::clone(&tally))).await.and_then(|()| tally.check());
        let (counts, rejected) = (tally.counts(), self.save_rejected(&tally).await);
        let mut report = job.report.lock();
        *job.tally.lock() = None;
        report.counts += counts;
        report.rejected = rejected.or(report.rejected);
        (outcome, counts, rejected)
    }
}

impl Job {
    pub fn report(&self) -> LoadReport {
        let report = self.report.lock();
        let mut report = report.clone();
        report.counts += self.tally.lock().as_ref().map(|tally| tally.counts()).unwrap_or_default();
        report
    }

    pub fn stop(&self, why: Error) {
        _ = self.why_stopped.set(why);
        self.stopped.cancel();
    }

    /// Ends `work` early if the job is stopped, or has run for too long.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.stopped.cancelled() => Err(self.why_stopped.get().cloned().unwrap_or_else(|| Error::external(STOPPED))),
            () = tokio::time::sleep_until(self.deadline) => {
                let seconds = self.report.lock().timeout_seconds;
                Err(Error::new(ErrorKind::TimedOut, format!("the load ran for over {seconds} seconds; raise \"timeout\"")))
            }
            outcome = work => outcome,
        }
    }

    pub fn end(&self, outcome: &Result<()>) {
        self.report.lock().end(outcome);
        self.settled.cancel();
    }
}

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the load was cancelled")
}
