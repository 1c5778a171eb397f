//! Runs refreshes in the background, one at a time for each view, and keeps their history.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use chrono::Utc;
use futures::FutureExt;
use hydrofoil_conf::{Error, ErrorKind, Result, TableName};
use hydrofoil_engine::aside;
use hydrofoil_sql::PartitionChoice;
use hydrofoil_storage::{NativeTable, Transaction};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::partitions::chosen;
use crate::refresh::Report;
use crate::{MaterializedView, RefreshRequest, RunState, TaskRun, ViewOptions, Views};

const CONCURRENT_REFRESHES: usize = 2;
const RUNS_KEPT_PER_VIEW: usize = 100;
const MAX_WAITING_PER_VIEW: usize = 32;
const MAX_PARTITIONS_REPORTED: usize = 1000;

pub(crate) struct Runs {
    /// By view id. The first has started or is about to, and each of the others waits for the one before it.
    queues: Mutex<HashMap<u64, Vec<(RefreshRequest, RunHandle)>>>,
    /// Held while a run is recorded and queued, so that the two orders agree.
    submitting: tokio::sync::Mutex<()>,
    slots: Semaphore,
    pub tasks: TaskTracker,
    pub stopping: CancellationToken,
}

#[derive(Clone)]
pub struct RunHandle {
    pub query_id: String,
    cancel: CancellationToken,
    outcome: watch::Receiver<Option<Result<()>>>,
}

impl Default for Runs {
    fn default() -> Self {
        Self {
            queues: Mutex::default(),
            submitting: Default::default(),
            slots: Semaphore::new(CONCURRENT_REFRESHES),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        }
    }
}

impl Runs {
    /// Of the runs that the view has under way or waiting.
    pub fn last_of(&self, id: u64) -> Option<RunHandle> {
        Some(self.queues.lock().get(&id)?.last()?.1.clone())
    }
}

impl RunHandle {
    pub async fn finished(mut self) -> Result<()> {
        let outcome =
            self.outcome.wait_for(Option::is_some).await.map_err(|_| Error::internal("a refresh vanished"))?;
        outcome.clone().unwrap_or(Ok(()))
    }
}

impl Views {
    /// A request equal to one that is still waiting joins that one.
    pub async fn start_refresh(self: &Arc<Self>, name: &TableName, request: RefreshRequest) -> Result<RunHandle> {
        let snapshot = self.storage.metadata().snapshot();
        let view = MaterializedView::named(&snapshot, name)?;
        let refused = |error: Error| error.context(format_args!("cannot refresh materialized view `{name}`"));
        if let Some(reason) = &view.inactive_reason {
            return Err(refused(Error::invalid(format!(
                "it is inactive ({reason}); use ALTER MATERIALIZED VIEW ... ACTIVE"
            ))));
        }
        drop(chosen(&request.partitions, &*NativeTable::get(&snapshot, view.id)?).map_err(refused)?);
        // In a task of its own, so that a cancelled statement cannot leave a run recorded and never started.
        let submitted = self.runs.tasks.spawn(Arc::clone(self).submit(view, request));
        submitted.await.map_err(Error::internal)?.map_err(refused)
    }

    /// Returns once the view's refreshes have stopped.
    pub async fn cancel_refresh(&self, view: &MaterializedView) {
        let runs = self.runs.queues.lock().get(&view.id).cloned().unwrap_or_default();
        runs.iter().for_each(|(_, run)| run.cancel.cancel());
        for (_, run) in runs {
            _ = run.finished().await;
        }
    }

    /// Ends schedules, and cancels running refreshes.
    pub fn stop(&self) {
        self.runs.stopping.cancel();
    }

    pub async fn wait_for_refreshes(&self) {
        self.runs.tasks.close();
        self.runs.tasks.wait().await;
    }

    pub(crate) async fn fail_interrupted_runs(&self) -> Result<()> {
        let fail = |transaction: &mut Transaction| {
            for (key, run) in
                transaction.snapshot().list::<TaskRun>("")?.into_iter().filter(|(_, run)| !run.is_finished())
            {
                let error = Some("the server stopped during the refresh; run REFRESH MATERIALIZED VIEW".to_owned());
                transaction.put(
                    key,
                    &TaskRun { state: RunState::Failed, finished: Some(Utc::now()), error, ..TaskRun::clone(&run) },
                )?;
            }
            Ok(())
        };
        self.storage.metadata().update(fail).await
    }

    async fn submit(self: Arc<Self>, view: Arc<MaterializedView>, request: RefreshRequest) -> Result<RunHandle> {
        let _submitting = self.runs.submitting.lock().await;
        let queue = self.runs.queues.lock().get(&view.id).cloned().unwrap_or_default();
        if let Some((_, same)) =
            queue.iter().skip(1).find(|(waiting, run)| *waiting == request && !run.cancel.is_cancelled())
        {
            return Ok(same.clone());
        }
        if queue.len() > MAX_WAITING_PER_VIEW {
            let message =
                format!("{MAX_WAITING_PER_VIEW} refreshes are waiting; let them finish, or use CANCEL REFRESH");
            return Err(Error::new(ErrorKind::ResourceLimit, message));
        }
        // Only runs that are queued already are waited for, so no two can wait for each other.
        let inputs = view.inputs(&self.storage.metadata().snapshot())?;
        let input_runs: Vec<RunHandle> = inputs.iter().filter_map(|input| self.runs.last_of(input.id)).collect();
        let query_id = uuid::Uuid::new_v4().to_string();
        let key = self.record_pending(&view, &request, &query_id).await?;
        let (sender, outcome) = watch::channel(None);
        let handle = RunHandle { query_id, cancel: self.runs.stopping.child_token(), outcome };
        self.runs.queues.lock().entry(view.id).or_default().push((request.clone(), handle.clone()));

        let (views, run) = (Arc::clone(&self), handle.clone());
        self.runs.tasks.spawn(async move {
            if let Some((_, earlier)) = queue.last() {
                _ = earlier.clone().finished().await;
            }
            let outcome = tokio::select! {
                biased;
                () = run.cancel.cancelled() => Err(Error::new(ErrorKind::Cancelled, "the refresh was cancelled")),
                outcome = views.run(&view, &request, &key, input_runs) => outcome,
            };
            let outcome = outcome
                .map_err(|error| error.context(format_args!("cannot refresh materialized view `{}`", view.name)));
            let outcome = views.record_outcome(&key, outcome).await;
            views.runs.queues.lock().retain(|_, queue| {
                queue.retain(|(_, queued)| queued.query_id != run.query_id);
                !queue.is_empty()
            });
            sender.send_replace(Some(outcome));
        });
        Ok(handle)
    }

    async fn run(
        &self,
        view: &MaterializedView,
        request: &RefreshRequest,
        key: &str,
        after: Vec<RunHandle>,
    ) -> Result<Report> {
        for input in after {
            _ = input.finished().await;
        }
        let _slot = self.runs.slots.acquire().await;
        self.record(key, |run| (run.state, run.started) = (RunState::Running, Some(Utc::now()))).await?;
        if view.rollup.is_none() {
            return self.refresh_in_time(view, request).await;
        }
        let lane = self.lane(view.id);
        let _turn = lane.turn.lock().await;
        self.realign_rollup(view.id).await?;
        self.refresh_in_time(view, request).await
    }

    pub(crate) async fn refresh_in_time(&self, view: &MaterializedView, request: &RefreshRequest) -> Result<Report> {
        let timeout = ViewOptions::new(&view.properties)?.refresh_timeout;
        // The timer goes first: the runtime can shut down during `aside`, and a timer that is polled then panics.
        tokio::select! {
            biased;
            () = tokio::time::sleep(timeout) => Err(Error::new(
                ErrorKind::TimedOut,
                format!("it took over {timeout:?}; raise its property \"session.query_timeout\""),
            )),
            outcome = aside(AssertUnwindSafe(self.refresh(view.id, request)).catch_unwind()) => {
                outcome.unwrap_or_else(|_| Err(Error::internal("the refresh panicked")))
            }
        }
    }

    async fn record_pending(
        &self,
        view: &MaterializedView,
        request: &RefreshRequest,
        query_id: &str,
    ) -> Result<String> {
        let run = TaskRun {
            query_id: query_id.to_owned(),
            view_id: view.id,
            is_scheduled: request.is_scheduled,
            force: request.force,
            range: match &request.partitions {
                PartitionChoice::Range { start, end } => Some((start.clone(), end.clone())),
                _ => None,
            },
            state: RunState::Pending,
            created: Utc::now(),
            started: None,
            finished: None,
            error: None,
            may_be_retried: false,
            mode: None,
            reason: None,
            view_partitions: Vec::new(),
            base_partitions: Default::default(),
        };
        let prefix = TaskRun::key_prefix(view.id);
        let record = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            MaterializedView::get(&snapshot, view.id)?;
            transaction.require_unchanged::<MaterializedView>(&view.key());
            for (old, _) in snapshot.list::<TaskRun>(&prefix)?.into_iter().rev().skip(RUNS_KEPT_PER_VIEW - 1) {
                transaction.delete::<TaskRun>(old);
            }
            let key = format!("{prefix}{:020}", snapshot.unused_id());
            transaction.put(&key, &run).map(|()| key)
        };
        self.storage.metadata().update(record).await
    }

    async fn record_outcome(&self, key: &str, outcome: Result<Report>) -> Result<()> {
        let reported = |names: &Vec<String>| names.iter().take(MAX_PARTITIONS_REPORTED).cloned().collect();
        let recorded = self.record(key, |run| {
            run.finished = Some(Utc::now());
            match &outcome {
                Ok(report) => {
                    (run.state, run.mode, run.view_partitions) =
                        (RunState::Success, report.mode, reported(&report.view_partitions));
                    run.reason.clone_from(&report.reason);
                    run.base_partitions =
                        report.base_partitions.iter().map(|(table, names)| (table.clone(), reported(names))).collect();
                }
                Err(error) => {
                    (run.state, run.error) = (RunState::Failed, Some(error.message.clone()));
                    run.may_be_retried = error.kind != ErrorKind::Cancelled;
                }
            }
        });
        let recorded = recorded.await;
        outcome.and(recorded).inspect_err(|error| tracing::warn!("{error}"))
    }

    /// Does nothing if the view, and so its history, was dropped.
    async fn record(&self, key: &str, change: impl Fn(&mut TaskRun)) -> Result<()> {
        let update = |transaction: &mut Transaction| {
            let Some(mut run) = transaction.snapshot().get::<TaskRun>(key)?.map(Arc::unwrap_or_clone) else {
                return Ok(());
            };
            change(&mut run);
            transaction.put(key, &run)
        };
        self.storage.metadata().update(update).await
    }
}
