//! An INSERT that is listed among the loads, and that CANCEL LOAD can end.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use futures::{StreamExt, stream};
use hydrofoil_conf::Result;
use hydrofoil_engine::BatchStream;
use hydrofoil_tables::{QueryRows, Table, Write};

use crate::job::{Job, cancelled};
use crate::{LoadKind, LoadState, Loads};

/// Dropping it before its end reports the INSERT as cancelled.
pub struct InsertReport(Arc<Job>);

impl Loads {
    /// The statement keeps its own timeout.
    pub fn report_insert(&self, write: &Write, table: &Table, user: &str, timeout: Duration) -> InsertReport {
        let job =
            self.new_job(LoadKind::Insert, write, &table.name.database, user, Duration::from_secs(u32::MAX.into()));
        let mut report = job.report.lock();
        (report.state, report.started) = (LoadState::Loading, Some(Utc::now()));
        (report.tables, report.timeout_seconds) = (vec![table.name.shown().to_owned()], timeout.as_secs());
        InsertReport(Arc::clone(&job))
    }
}

impl InsertReport {
    /// Ends `work` early if the load is cancelled.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.0.guard(work).await
    }

    /// Those that workers write are counted only at the end.
    pub fn counted(&self, rows: QueryRows) -> QueryRows {
        let QueryRows::Here(batches) = rows else { return rows };
        let next = |(job, mut batches): (Arc<Job>, BatchStream)| async move {
            let Some(batch) = batches.next().await.transpose()? else { return Ok(None) };
            job.report.lock().counts.loaded += batch.num_rows() as u64;
            Ok(Some((batch, (job, batches))))
        };
        QueryRows::Here(stream::try_unfold((Arc::clone(&self.0), batches), next).boxed())
    }

    /// With the number of rows.
    pub fn end(self, outcome: &Result<u64>) {
        self.0.report.lock().counts.loaded = outcome.as_ref().map_or(0, |rows| *rows);
        self.0.end(&outcome.clone().map(drop));
    }
}

impl Drop for InsertReport {
    fn drop(&mut self) {
        if !self.0.settled.is_cancelled() {
            self.0.end(&Err(cancelled()));
        }
    }
}
