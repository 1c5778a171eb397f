//! `SUBMIT TASK`: a statement that runs in the background, once or on a schedule, in a session like its creator's.

mod records;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_mv::RunState;
use hydrofoil_sql::{Schedule, SubmitTask, TaskStatement};
use hydrofoil_storage::Transaction;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::records::{Run, Task};
use crate::listing::{row, text_table};
use crate::{Instance, Outcome, Session};

const RUNNING_TASKS: usize = 4;
/// A task is for work that is too long to wait for.
const DEFAULT_TIMEOUT_SECONDS: &str = "14400";
/// Bounds the delay after the system clock is set.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const INTERRUPTED: &str =
    "the server stopped during the run; see whether its statement took effect, and run it again if not";

pub(crate) struct Tasks {
    slots: Semaphore,
    /// What cancels each run that has not ended, by its query id.
    runs: Mutex<HashMap<String, CancellationToken>>,
    changed: Notify,
    pub stopping: CancellationToken,
    background: TaskTracker,
}

impl Tasks {
    pub fn new() -> Self {
        let (runs, changed, stopping, background) = Default::default();
        Self { slots: Semaphore::new(RUNNING_TASKS), runs, changed, stopping, background }
    }

    pub fn end_interrupted(transaction: &mut Transaction) -> Result<()> {
        for (_, task) in transaction.snapshot().list::<Task>("")? {
            if task.runs.last().is_some_and(|run| run.finished.is_none()) {
                task.change_run(transaction, |run| run.end(Some(INTERRUPTED.to_owned())))?;
            }
        }
        Ok(())
    }

    pub async fn wait(&self) {
        self.background.close();
        self.background.wait().await;
    }
}

impl Session {
    pub(crate) async fn run_task_statement(&self, statement: TaskStatement) -> Result<Outcome> {
        match statement {
            TaskStatement::Submit(submit) => {
                let task = self.new_task(submit)?;
                let reply = text_table(&["TaskName", "Status"], &[row![&task.name, "SUBMITTED"]])?;
                self.instance.store_task(task, None).await.map(|()| reply.into())
            }
            TaskStatement::Drop { name, if_exists } => {
                let remove = |transaction: &mut Transaction| {
                    let task = transaction.snapshot().get::<Task>(&name)?;
                    match task {
                        Some(_) => transaction.delete::<Task>(&name),
                        None if if_exists => {}
                        None => {
                            return Err(Error::invalid(format!(
                                "unknown task `{name}`; information_schema.tasks lists them"
                            )));
                        }
                    }
                    Ok(task)
                };
                let task = self.instance.storage.metadata().update(remove).await?;
                task.and_then(|task| self.instance.tasks.runs.lock().remove(task.last_query_id()?))
                    .inspect(|run| run.cancel());
                Ok(Outcome::Done)
            }
        }
    }

    fn new_task(&self, submit: SubmitTask) -> Result<Task> {
        let (scope, mut variables) = (self.scope_for_task(&submit.statement)?, self.variables.clone());
        if !variables.changed().contains_key("query_timeout") {
            variables.set("query_timeout", Some(DEFAULT_TIMEOUT_SECONDS))?;
        }
        submit.settings.iter().try_for_each(|(name, value)| variables.set(name, Some(value)))?;
        let mut task = Task {
            name: submit.name.unwrap_or_else(|| format!("task-{}", uuid::Uuid::new_v4())),
            statement: submit.statement,
            shown: submit.shown,
            schedule: submit.schedule,
            user: self.control.0.user.clone(),
            scope,
            time_zone: variables.time_zone().clone(),
            settings: variables.changed().iter().map(|(name, value)| ((*name).to_owned(), value.clone())).collect(),
            created: Utc::now(),
            runs: Vec::new(),
        };
        task.due()?;
        if task.schedule == Schedule::Manual {
            task.add_run();
        }
        Ok(task)
    }
}

impl Instance {
    /// Until the tasks are stopped.
    pub(crate) async fn follow_tasks(self: Arc<Self>) {
        while !self.tasks.stopping.is_cancelled() {
            let pause = self.start_due_tasks().await.unwrap_or_else(|error| {
                tracing::error!("cannot follow task schedules: {error}");
                LONGEST_SLEEP
            });
            self.tasks.stopping.run_until_cancelled(tokio::time::timeout(pause, self.tasks.changed.notified())).await;
        }
    }

    /// Returns the time until the next is due.
    async fn start_due_tasks(self: &Arc<Self>) -> Result<Duration> {
        let (snapshot, mut pause) = (self.storage.metadata().snapshot(), LONGEST_SLEEP);
        for (name, task) in snapshot.list::<Task>("")? {
            let Some(due) = task.due()?.or(task.expires()) else { continue };
            let done = match (due - Utc::now()).to_std() {
                Ok(wait) => {
                    pause = pause.min(wait);
                    continue;
                }
                Err(_) if task.schedule == Schedule::Manual => {
                    let mut transaction = Transaction::new(Arc::clone(&snapshot));
                    transaction.delete::<Task>(name);
                    self.storage.metadata().commit(transaction).await
                }
                Err(_) => {
                    let mut next = Task::clone(&task);
                    next.add_run();
                    self.store_task(next, snapshot.revision_of::<Task>(name)).await
                }
            };
            // Otherwise it was dropped meanwhile.
            done.or_else(|error| {
                if matches!(error.kind, ErrorKind::AlreadyExists | ErrorKind::Conflict) { Ok(()) } else { Err(error) }
            })?;
        }
        Ok(pause)
    }

    /// Stores it in place of that revision, and starts its last run if it has one.
    async fn store_task(self: &Arc<Self>, task: Task, revision: Option<i64>) -> Result<()> {
        let instance = Arc::clone(self);
        // In a task of its own, so that a cancelled caller cannot leave a run that never starts.
        let stored = self.tasks.background.spawn(async move {
            let store = |transaction: &mut Transaction| match transaction.snapshot().revision_of::<Task>(&task.name)
                == revision
            {
                true => transaction.put(&task.name, &task),
                false => Err(Error::new(
                    ErrorKind::AlreadyExists,
                    format!("task `{}` exists already; DROP TASK first", task.name),
                )),
            };
            instance.storage.metadata().update(store).await?;
            instance.tasks.changed.notify_one();
            if let Some(query_id) = task.last_query_id() {
                let cancel = instance.tasks.stopping.child_token();
                instance.tasks.runs.lock().insert(query_id.to_owned(), cancel.clone());
                instance.tasks.background.spawn(Arc::clone(&instance).run_task(task, cancel));
            }
            Ok(())
        });
        stored.await.map_err(Error::internal)?
    }

    /// Boxed, since a statement can start a task.
    fn run_task(self: Arc<Self>, task: Task, cancel: CancellationToken) -> BoxFuture<'static, ()> {
        async move {
            let outcome = cancel.run_until_cancelled(self.execute_task(&task)).await;
            let error =
                outcome.map_or(Some(INTERRUPTED.to_owned()), |outcome| outcome.err().map(|error| error.message));
            self.tasks.runs.lock().remove(task.last_query_id().unwrap_or_default());
            // Until its end is stored, the task cannot run again.
            let end = |transaction: &mut Transaction| task.change_run(transaction, |run| run.end(error.clone()));
            while let Err(unsaved) = self.storage.metadata().update(end).await {
                tracing::warn!("cannot record the end of task `{}`: {unsaved}", task.name);
                if self.tasks.stopping.run_until_cancelled(tokio::time::sleep(LONGEST_SLEEP)).await.is_none() {
                    break;
                }
            }
            self.tasks.changed.notify_one();
        }
        .boxed()
    }

    async fn execute_task(self: &Arc<Self>, task: &Task) -> Result<()> {
        let _slot = self.tasks.slots.acquire().await.map_err(Error::internal)?;
        let start = |run: &mut Run| (run.state, run.started) = (RunState::Running, Some(Utc::now()));
        if !self.storage.metadata().update(|transaction| task.change_run(transaction, start)).await? {
            return Ok(());
        }
        let mut session = Session::new(Arc::clone(self), self.next_connection_id(), &task.user, "task");
        (session.scope, session.variables) = (task.scope.clone(), task.variables()?);
        session.settings_changed();
        match session.execute(&task.statement).await? {
            Outcome::Rows(rows) => rows.batches.try_for_each(|_| async { Ok(()) }).await,
            _ => Ok(()),
        }
    }
}
