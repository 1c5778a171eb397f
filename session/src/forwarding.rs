//! A follower has the leader carry out each statement that writes, in a session like the client's.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::ScalarValue;
use futures::TryStreamExt;
use hydrofoil_cluster::Leader;
use hydrofoil_conf::{Error, Result, TableName, TimeZone, Variables};
use hydrofoil_sql::{Lexed, Scope, SentStatement, ShowSubject, Statement, TableStatement};
use hydrofoil_storage::PeerAddress;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::connections::Running;
use crate::session::ConnectionIds;
use crate::transaction::ClientTransaction;
use crate::{Instance, Outcome, Rows, Session};

pub(crate) struct ForFollowers(pub Arc<Instance>);

#[derive(Serialize, Deserialize)]
struct Request {
    /// Without one the session has ended, and its temporary tables go.
    statement: Option<SentStatement>,
    user: String,
    peer: String,
    scope: Scope,
    time_zone: TimeZone,
    settings: BTreeMap<String, String>,
    /// Each as a batch of one value.
    user_variables: HashMap<String, SentBatch>,
    is_trino_client: bool,
    ids: ConnectionIds,
    changeable: Changeable,
}

/// What a statement that writes can change in its session.
#[derive(Serialize, Deserialize)]
struct Changeable {
    temporary: Vec<TableName>,
    transaction: ClientTransaction,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    outcome: Result<SentOutcome>,
    changeable: Changeable,
}

#[derive(Serialize, Deserialize)]
enum SentOutcome {
    Rows(SentBatch),
    Changed(u64),
    Done,
}

/// Arrow's stream format, in hexadecimal.
#[derive(Serialize, Deserialize)]
struct SentBatch(String);

/// Whether it commits, or concerns work that only the leader does.
pub(crate) fn needs_leader(statement: &Statement) -> bool {
    match statement {
        Statement::Table(statement) => !matches!(**statement, TableStatement::Export { .. }),
        Statement::Show(show) => matches!(show.subject, ShowSubject::Loads { .. }),
        Statement::Query(_)
        | Statement::Explain { .. }
        | Statement::TraceRewrite(_)
        | Statement::ExplainRefresh(_)
        | Statement::CacheSelect(_)
        | Statement::Use(_)
        | Statement::SetCatalog(_)
        | Statement::Set(_)
        | Statement::TransactionControl(_)
        | Statement::Kill { .. } => false,
        _ => true,
    }
}

impl Session {
    pub(crate) async fn forward(&mut self, lexed: &Lexed, leader: &PeerAddress, running: &Running) -> Result<Outcome> {
        let request = self.request(Some(lexed.to_send()))?;
        // The leader keeps the statement's time limit.
        let answer = running.guard(Duration::ZERO, send(&self.instance, leader, &request)).await.map_err(|error| {
            let PeerAddress { host, cluster_port, .. } = leader;
            error.context(format_args!(
                "the leader at {host}:{cluster_port} has not answered, so see whether the statement took effect"
            ))
        })?;
        self.adopt(answer.changeable);
        Ok(match answer.outcome? {
            SentOutcome::Rows(batch) => batch.decode()?.into(),
            SentOutcome::Changed(rows) => Outcome::Changed(rows),
            SentOutcome::Done => Outcome::Done,
        })
    }

    /// Any that are missed go when the lease next changes hands.
    pub(crate) fn drop_temporary_tables_on_leader(&mut self) {
        let (instance, request) = (Arc::clone(&self.instance), self.request(None));
        self.scope.temporary.clear();
        tokio::spawn(async move {
            let dropped = async {
                let Some(leader) = instance.other_leader().await? else { return Ok(()) };
                send(&instance, &leader, &request?).await.map(drop)
            };
            dropped.await.unwrap_or_else(|error| tracing::warn!("cannot drop a session's temporary tables: {error}"));
        });
    }

    fn request(&self, statement: Option<SentStatement>) -> Result<Request> {
        let encode = |(name, value): (&String, &ScalarValue)| {
            Ok((name.clone(), SentBatch::encode(&RecordBatch::try_from_iter([("value", value.to_array()?)])?)?))
        };
        Ok(Request {
            statement,
            user: self.control.0.user.clone(),
            peer: self.control.0.peer.clone(),
            scope: self.scope.clone(),
            time_zone: self.variables.time_zone().clone(),
            settings: self
                .variables
                .changed()
                .iter()
                .map(|(name, value)| ((*name).to_owned(), value.clone()))
                .collect(),
            user_variables: self.user_variables.iter().map(encode).collect::<Result<_>>()?,
            is_trino_client: self.is_trino_client,
            ids: self.ids(),
            changeable: Changeable { temporary: self.scope.temporary.clone(), transaction: self.transaction.clone() },
        })
    }

    fn adopt(&mut self, Changeable { temporary, transaction }: Changeable) {
        (self.scope.temporary, self.transaction) = (temporary, transaction);
        self.settings_changed();
    }

    async fn run_sent(&mut self, statement: &SentStatement, abandoned: &CancellationToken) -> Result<SentOutcome> {
        let (control, lexed) = (self.control(), statement.lex()?);
        let mut running = Box::pin(self.run(&lexed, Instant::now()));
        // Cancelled and not dropped, so that one which is committing gets to finish.
        let outcome = tokio::select! {
            biased;
            outcome = &mut running => outcome,
            () = abandoned.cancelled() => {
                control.cancel_statement();
                running.await
            }
        };
        Ok(match outcome? {
            Outcome::Rows(Rows { columns, batches }) => {
                let batches: Vec<_> = batches.try_collect().await?;
                SentOutcome::Rows(SentBatch::encode(&concat_batches(&columns, &batches)?)?)
            }
            Outcome::Changed(rows) => SentOutcome::Changed(rows),
            Outcome::Done => SentOutcome::Done,
        })
    }
}

#[async_trait]
impl Leader for ForFollowers {
    async fn is_ready(&self) -> bool {
        let instance = &self.0;
        instance.catch_up(Instant::now()).await.is_ok() && instance.is_leading() && !instance.closing.is_cancelled()
    }

    async fn carry_out(&self, request: Bytes) -> Result<Vec<u8>> {
        let request: Request = serde_json::from_slice(&request).map_err(Error::internal)?;
        let (instance, abandoned) = (Arc::clone(&self.0), self.0.closing.child_token());
        let _abandon_on_drop = abandoned.clone().drop_guard();
        let answer = tokio::spawn(async move { request.answer(instance, &abandoned).await });
        serde_json::to_vec(&answer.await.map_err(Error::internal)??).map_err(Error::internal)
    }
}

impl Request {
    async fn answer(self, instance: Arc<Instance>, abandoned: &CancellationToken) -> Result<Answer> {
        let mut variables = Variables::of_server(&instance.config);
        variables.set("time_zone", Some(self.time_zone.name()))?;
        self.settings.iter().try_for_each(|(name, value)| variables.set(name, Some(value)))?;
        let decode =
            |(name, batch): (String, SentBatch)| Ok((name, ScalarValue::try_from_array(batch.decode()?.column(0), 0)?));
        let user_variables = self.user_variables.into_iter().map(decode).collect::<Result<_>>()?;

        let mut session = Session::new(Arc::clone(&instance), instance.next_connection_id(), &self.user, &self.peer);
        (session.scope, session.variables, session.user_variables) = (self.scope, variables, user_variables);
        (session.is_trino_client, session.sender) = (self.is_trino_client, Some(self.ids));
        session.adopt(self.changeable);
        let outcome = match &self.statement {
            Some(statement) => session.run_sent(statement, abandoned).await,
            None => {
                session.drop_temporary_tables();
                Ok(SentOutcome::Done)
            }
        };
        // Taken, or they would end with this session.
        let temporary = std::mem::take(&mut session.scope.temporary);
        Ok(Answer { outcome, changeable: Changeable { temporary, transaction: session.transaction.clone() } })
    }
}

impl SentBatch {
    fn encode(batch: &RecordBatch) -> Result<Self> {
        let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema())?;
        writer.write(batch)?;
        Ok(Self(hex::encode(writer.into_inner()?)))
    }

    fn decode(&self) -> Result<RecordBatch> {
        let bytes = hex::decode(&self.0).map_err(Error::internal)?;
        let batch = StreamReader::try_new(bytes.as_slice(), None)?.next();
        Ok(batch.ok_or_else(|| Error::internal("a coordinator sent no batch"))??)
    }
}

async fn send(instance: &Instance, leader: &PeerAddress, request: &Request) -> Result<Answer> {
    let coordinator = instance.coordinator.get().ok_or_else(|| Error::internal("there is no cluster port"))?;
    serde_json::from_slice(&coordinator.send_statement(leader, request).await?).map_err(Error::internal)
}
