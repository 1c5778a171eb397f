//! One user's connection: its settings, and the entry for its statements.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use futures::StreamExt;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, Variables};
use hydrofoil_engine::{BatchStream, aside};
use hydrofoil_sql::{Context, Lexed, Literal, Scope, Statement, lex};

use crate::connections::Running;
use crate::forwarding::needs_leader;
use crate::{Control, Instance};

pub struct Session {
    pub(crate) instance: Arc<Instance>,
    pub(crate) control: Control,
    pub(crate) scope: Scope,
    pub(crate) variables: Variables,
    pub(crate) user_variables: HashMap<String, ScalarValue>,
    pub(crate) transaction: crate::transaction::ClientTransaction,
    /// Such a client sees Trino's system tables.
    pub(crate) is_trino_client: bool,
    /// Set if it stands for a session on another coordinator.
    pub(crate) sender: Option<ConnectionIds>,
    /// All of the above that can change a plan, as part of its key in the plan cache.
    pub(crate) plan_context: Arc<str>,
    pub encryption: Encryption,
}

/// The connection's own, and that of its last statement.
pub(crate) type ConnectionIds = (u32, Option<uuid::Uuid>);

/// What `SHOW STATUS` says of the client's connection. Both are empty without TLS.
#[derive(Clone, Default)]
pub struct Encryption {
    pub version: String,
    pub cipher: String,
}

pub enum Outcome {
    Rows(Rows),
    /// How many rows a statement wrote or deleted.
    Changed(u64),
    Done,
}

/// Dropping it cancels the query.
pub struct Rows {
    /// With the names that the user gave, which may repeat.
    pub columns: SchemaRef,
    /// Their columns go by position.
    pub batches: BatchStream,
}

impl Rows {
    /// For a reader that encodes a whole batch at once.
    pub fn in_pieces(self) -> Self {
        Self { batches: hydrofoil_engine::in_pieces(self.batches), ..self }
    }
}

pub struct Prepared {
    lexed: Lexed,
    columns: Option<SchemaRef>,
}

impl Session {
    pub(crate) fn new(instance: Arc<Instance>, connection_id: u32, user: &str, peer: &str) -> Self {
        let mut session = Self {
            control: instance.connections.register(connection_id, user, peer),
            scope: Scope::new(DEFAULT_CATALOG, None),
            variables: Variables::of_server(&instance.config),
            user_variables: HashMap::new(),
            transaction: Default::default(),
            is_trino_client: false,
            sender: None,
            plan_context: "".into(),
            encryption: Encryption::default(),
            instance,
        };
        session.settings_changed();
        session
    }

    pub fn variables(&self) -> &Variables {
        &self.variables
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    pub fn user(&self) -> &str {
        &self.control.0.user
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    pub async fn execute(&mut self, sql: &str) -> Result<Outcome> {
        let arrival = Instant::now();
        self.run(&lex(sql, &self.variables)?, arrival).await
    }

    /// Refuses any other statement before it runs.
    pub async fn execute_query(&mut self, sql: &str) -> Result<Rows> {
        let (arrival, lexed) = (Instant::now(), lex(sql, &self.variables)?);
        if matches!(lexed.parse()?, Statement::Query(_) | Statement::Show(_))
            && let Outcome::Rows(rows) = self.run(&lexed, arrival).await?
        {
            return Ok(rows);
        }
        Err(Error::invalid("the statement returns no rows, and was not run; send a SELECT"))
    }

    pub fn set_variable(&mut self, name: &str, value: &str) -> Result<()> {
        self.variables.set(name, Some(value)).map(|()| self.settings_changed())
    }

    pub async fn prepare(&mut self, sql: &str) -> Result<Prepared> {
        let lexed = lex(sql, &self.variables)?;
        let running = self.control.begin(lexed.shape(), Instant::now());
        self.instance.catch_up(running.arrival).await?;
        let columns = match lexed.with_arguments(&vec![Literal::Null; lexed.placeholder_count()])?.parse()? {
            Statement::Query(query) => {
                Some(running.guard(timeout(&self.variables), aside(self.describe(&query, &running))).await?)
            }
            _ => None,
        };
        Ok(Prepared { lexed, columns })
    }

    pub async fn execute_prepared(&mut self, prepared: &Prepared, arguments: &[Literal]) -> Result<Outcome> {
        let arrival = Instant::now();
        self.run(&prepared.lexed.with_arguments(arguments)?, arrival).await
    }

    /// As clients name it when they connect: `database`, `catalog.database` or `catalog.`.
    pub async fn use_database(&mut self, name: &str) -> Result<()> {
        self.catch_up().await?;
        match name.split_once('.') {
            Some((catalog, database)) => {
                self.enter(catalog, Some(database).filter(|database| !database.is_empty())).await
            }
            None => self.enter(&self.scope.catalog.clone(), Some(name)).await,
        }
    }

    /// For a request that is no statement, so that it too sees what other coordinators have committed.
    pub async fn catch_up(&self) -> Result<()> {
        self.instance.catch_up(Instant::now()).await
    }

    /// Forgets variables and temporary tables, and keeps the catalog and database.
    pub fn reset(&mut self) {
        self.variables = Variables::of_server(&self.instance.config);
        self.user_variables.clear();
        self.drop_temporary_tables();
        self.transaction = Default::default();
        self.settings_changed();
    }

    pub(crate) async fn run(&mut self, lexed: &Lexed, arrival: Instant) -> Result<Outcome> {
        let running = self.control.begin(lexed.shape(), arrival);
        self.instance.catch_up(arrival).await?;
        let query = match running.guard(timeout(&self.variables), self.cached_query(lexed, &running)).await? {
            Some(query) => query,
            // Boxed, so that the path of a cached plan stays a small future.
            None => return Box::pin(aside(self.run_uncached(lexed, running))).await,
        };
        query.start(running, &self.instance.views).map(Outcome::Rows)
    }

    async fn run_uncached(&mut self, lexed: &Lexed, running: Running) -> Result<Outcome> {
        let statement = lexed.parse()?;
        if needs_leader(&statement)
            && let Some(leader) = running.guard(Duration::ZERO, self.instance.other_leader()).await?
        {
            let outcome = self.forward(lexed, &leader, &running).await?;
            // The leader reads the table for writes, and this coordinator for queries.
            if !matches!(statement, Statement::RefreshExternalTable(_)) {
                return Ok(outcome);
            }
        }
        match statement {
            Statement::Query(query) => {
                let query = self.plan_query(&query, Some(lexed), &running).await?;
                query.start(running, &self.instance.views).map(Outcome::Rows)
            }
            Statement::Table(statement) => self.table_statement(*statement, &running).await,
            other => self.run_statement(other, running).await,
        }
    }

    pub(crate) async fn enter(&mut self, catalog: &str, database: Option<&str>) -> Result<()> {
        self.instance.require_place(catalog, database).await?;
        (self.scope.catalog, self.scope.database) = (catalog.to_owned(), database.map(str::to_owned));
        self.settings_changed();
        Ok(())
    }

    pub(crate) fn settings_changed(&mut self) {
        let scope = &self.scope;
        let (user, variables) = (&self.control.0.user, &self.variables);
        self.plan_context = format!("{:?}", (user, scope, variables.time_zone().name(), variables.changed())).into();
        self.control.0.activity.lock().database.clone_from(&scope.database);
    }

    pub(crate) fn ids(&self) -> ConnectionIds {
        self.sender.unwrap_or_else(|| (self.control.0.id, self.control.last_query_id()))
    }

    pub(crate) fn context<'a>(&'a self, variables: &'a Variables, lift_literals: bool) -> Context<'a> {
        let (connection_id, last_query_id) = self.ids();
        Context {
            scope: &self.scope,
            variables,
            user_variables: &self.user_variables,
            user: &self.control.0.user,
            connection_id,
            last_query_id,
            now: Utc::now(),
            lift_literals,
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.drop_temporary_tables();
        self.instance.connections.unregister(&self.control);
    }
}

impl Prepared {
    pub fn parameter_count(&self) -> usize {
        self.lexed.placeholder_count()
    }

    /// `None` if it is not a query.
    pub fn columns(&self) -> Option<&SchemaRef> {
        self.columns.as_ref()
    }
}

impl From<RecordBatch> for Outcome {
    fn from(batch: RecordBatch) -> Self {
        Self::Rows(Rows { columns: batch.schema(), batches: futures::stream::iter([Ok(batch)]).boxed() })
    }
}

pub(crate) fn timeout(variables: &Variables) -> Duration {
    Duration::from_secs(variables.number("query_timeout") as u64)
}
