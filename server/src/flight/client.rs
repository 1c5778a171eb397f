//! One session, with the statements and results that it holds open.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use arrow_flight::FlightInfo;
use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use hydrofoil_conf::{Error, Result};
use hydrofoil_session::{Control, Literal, Outcome, Prepared, Session};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::result::{Answer, Results};
use super::status;
use crate::seconds;

const MAX_OPEN_STATEMENTS: usize = 4096;

pub(super) struct Client {
    session: tokio::sync::Mutex<Session>,
    control: Control,
    closed: CancellationToken,
    used: Notify,
    last_used: Mutex<Instant>,
    statements: Mutex<HashMap<Bytes, Statement>>,
    pub results: Results,
}

#[derive(Clone)]
pub(super) struct Statement {
    pub prepared: Arc<Prepared>,
    /// Those bound last.
    pub arguments: Vec<Literal>,
}

impl Client {
    pub fn new(session: Session, closed: CancellationToken) -> Self {
        Self {
            control: session.control(),
            session: session.into(),
            results: Results::new(closed.clone()),
            closed,
            used: Notify::new(),
            last_used: Instant::now().into(),
            statements: Mutex::default(),
        }
    }

    /// Resolves when the session is closed, killed, or idle for its `wait_timeout`.
    pub async fn live(&self) {
        let idle = async {
            loop {
                let limit = seconds(self.session.lock().await.variables(), "wait_timeout");
                if tokio::time::timeout(limit, self.used.notified()).await.is_err() {
                    return;
                }
            }
        };
        tokio::select! {
            () = idle => {}
            () = self.control.killed() => {}
            () = self.closed.cancelled() => {}
        }
        self.close();
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    pub fn last_used(&self) -> Instant {
        *self.last_used.lock()
    }

    /// Runs `work` on a task of its own. When the caller gives up, the statement is cancelled rather than dropped, so
    /// that one which is committing gets to finish. The token tells `work` not to begin another.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl for<'a> FnOnce(&'a mut Session, CancellationToken) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T, Status> {
        let (client, abandoned) = (Arc::clone(self), self.closed.child_token());
        let _abandon_on_drop = abandoned.clone().drop_guard();
        let task = tokio::spawn(async move {
            let mut session = client.session.lock().await;
            if abandoned.is_cancelled() {
                return Err(Status::unauthenticated("the session has ended; connect again"));
            }
            *client.last_used.lock() = Instant::now();
            client.used.notify_one();
            let mut working = work(&mut session, abandoned.clone());
            tokio::select! {
                biased;
                outcome = &mut working => return outcome.map_err(status),
                () = abandoned.cancelled() => client.control.cancel_statement(),
            }
            working.await.map_err(status)
        });
        task.await.map_err(|_| status(Error::internal("the statement panicked, and the server's log says where")))?
    }

    /// Starts to send the rows of what `work` gives, and tells the caller how to fetch them.
    pub async fn answer<A: Into<Answer>>(
        self: &Arc<Self>,
        work: impl for<'a> FnOnce(&'a mut Session) -> BoxFuture<'a, Result<A>> + Send + 'static,
    ) -> Result<FlightInfo, Status> {
        let (answer, patience) = self
            .run(|session, _| {
                Box::pin(async move {
                    let answer: Answer = work(session).await?.into();
                    Ok((answer, seconds(session.variables(), "net_write_timeout")))
                })
            })
            .await?;
        self.results.offer(answer, patience)
    }

    pub fn open_statement(&self, prepared: Prepared) -> Result<Bytes, Status> {
        let mut open = self.statements.lock();
        if open.len() >= MAX_OPEN_STATEMENTS {
            let message = format!("this session has {MAX_OPEN_STATEMENTS} prepared statements open; close some");
            return Err(Status::resource_exhausted(message));
        }
        let handle = Bytes::copy_from_slice(&rand::random::<[u8; 16]>());
        open.insert(handle.clone(), Statement { prepared: Arc::new(prepared), arguments: Vec::new() });
        Ok(handle)
    }

    pub fn statement(&self, handle: &Bytes) -> Result<Statement, Status> {
        self.statements.lock().get(handle).cloned().ok_or_else(unknown_statement)
    }

    pub fn bind(&self, handle: &Bytes, arguments: Vec<Literal>) -> Result<(), Status> {
        self.statements.lock().get_mut(handle).ok_or_else(unknown_statement)?.arguments = arguments;
        Ok(())
    }

    pub fn close_statement(&self, handle: &Bytes) {
        self.statements.lock().remove(handle);
    }
}

/// For a statement that is run as an update. A query is run to its end, for its errors.
pub(super) async fn changed_rows(outcome: Outcome) -> Result<i64> {
    match outcome {
        Outcome::Changed(rows) => Ok(rows as i64),
        Outcome::Done => Ok(0),
        Outcome::Rows(rows) => rows.batches.try_fold(0, async |none, _| Ok(none)).await,
    }
}

fn unknown_statement() -> Status {
    Status::not_found("the prepared statement is not open in this session; prepare it again")
}
