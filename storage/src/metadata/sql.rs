//! One connection to SQLite or PostgreSQL, so that each statement is written once for both.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::TryStreamExt;
use hydrofoil_conf::{Error, Result};
use sqlx::postgres::PgRow;
use sqlx::query::QueryAs;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteRow, SqliteSynchronous};
use sqlx::{ConnectOptions, Encode, FromRow, PgConnection, SqliteConnection, Type, query_as};

use super::postgres::{PATIENCE, PostgresUrl, patiently};

/// A statement with large values gets time to send them at this rate.
const LEAST_BYTES_PER_SECOND: usize = 1 << 20;

pub(super) enum Sql {
    Sqlite {
        connection: SqliteConnection,
        path: PathBuf,
    },
    Postgres {
        url: Box<PostgresUrl>,
        /// Taken out while a statement runs, so one that fails or is abandoned closes it.
        connection: Option<PgConnection>,
        is_in_transaction: bool,
    },
}

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Number(i64),
    Flag(bool),
    Text(&'a str),
}

pub(super) trait Row: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin {}

impl<T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin> Row for T {}

pub(super) enum Failure {
    Sql(sqlx::Error),
    Refused(Error),
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl Sql {
    /// In WAL mode, synced at every commit.
    pub async fn sqlite(path: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .disable_statement_logging();
        let connection = options.connect().await.map_err(|cause| sqlite_failed(path, &cause))?;
        Ok(Self::Sqlite { connection, path: path.to_owned() })
    }

    /// It connects when it is first used, and again after a failure.
    pub fn postgres(url: &PostgresUrl) -> Self {
        Self::Postgres { url: url.clone().into(), connection: None, is_in_transaction: false }
    }

    /// Outside a transaction, the statement must be one that can be run twice.
    pub async fn rows<R: Row>(&mut self, statement: &'static str, values: &[Value<'_>]) -> sqlx::Result<Vec<R>> {
        let (url, connection, is_in_transaction) = match self {
            Self::Sqlite { connection, .. } => return bound(statement, values).fetch_all(connection).await,
            Self::Postgres { url, connection, is_in_transaction } => (url, connection, *is_in_transaction),
        };
        loop {
            let was_idle = connection.is_some() && !is_in_transaction;
            let mut open = match connection.take() {
                Some(open) => open,
                None if is_in_transaction => return Err(std::io::Error::from(std::io::ErrorKind::NotConnected).into()),
                None => url.connect().await?,
            };
            match fetch(&mut open, statement, values).await {
                Ok(rows) => {
                    *connection = Some(open);
                    return Ok(rows);
                }
                Err(cause) if was_idle && was_closed(&cause) => {}
                Err(cause) => return Err(cause),
            }
        }
    }

    pub async fn row<R: Row>(&mut self, statement: &'static str, values: &[Value<'_>]) -> sqlx::Result<Option<R>> {
        Ok(self.rows(statement, values).await?.pop())
    }

    /// Of a statement that always gives a row.
    pub async fn one<R: Row>(&mut self, statement: &'static str, values: &[Value<'_>]) -> sqlx::Result<R> {
        self.row(statement, values).await?.ok_or(sqlx::Error::RowNotFound)
    }

    pub async fn run(&mut self, statement: &'static str, values: &[Value<'_>]) -> sqlx::Result<()> {
        self.rows::<()>(statement, values).await.map(drop)
    }

    /// [`Self::end`] must follow, so the caller must not be cancelled.
    pub async fn begin(&mut self) -> sqlx::Result<()> {
        self.run("BEGIN", &[]).await?;
        self.set_in_transaction(true);
        Ok(())
    }

    /// Commits if `outcome` is a success, and otherwise rolls back.
    pub async fn end<T>(&mut self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        let outcome = match outcome {
            Ok(value) => self.run("COMMIT", &[]).await.map(|()| value).map_err(Failure::Sql),
            failed => failed,
        };
        if outcome.is_err() {
            // It fails if the database has rolled back by itself.
            _ = self.run("ROLLBACK", &[]).await;
        }
        self.set_in_transaction(false);
        outcome
    }

    pub fn explain(&self, failure: impl Into<Failure>) -> Error {
        match (failure.into(), self) {
            (Failure::Refused(error), _) => error,
            (Failure::Sql(cause), Self::Sqlite { path, .. }) => sqlite_failed(path, &cause),
            (Failure::Sql(cause), Self::Postgres { url, .. }) => url.failed(&cause),
        }
    }

    fn set_in_transaction(&mut self, value: bool) {
        if let Self::Postgres { is_in_transaction, .. } = self {
            *is_in_transaction = value;
        }
    }
}

impl std::fmt::Display for Sql {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Sqlite { path, .. } => path.display().fmt(f),
            Self::Postgres { url, .. } => url.fmt(f),
        }
    }
}

/// Only silence is timed, so a long answer may take as long as it needs.
async fn fetch<R: Row>(open: &mut PgConnection, statement: &'static str, values: &[Value<'_>]) -> sqlx::Result<Vec<R>> {
    let bytes: usize = values.iter().map(|value| if let Value::Text(text) = value { text.len() } else { 0 }).sum();
    let patience = PATIENCE + Duration::from_secs((bytes / LEAST_BYTES_PER_SECOND) as u64);
    let (mut answer, mut rows) = (bound(statement, values).fetch(open), Vec::new());
    while let Some(row) = patiently(patience, answer.try_next()).await? {
        rows.push(row);
    }
    Ok(rows)
}

fn bound<'q, D, R>(statement: &'static str, values: &[Value<'q>]) -> QueryAs<'q, D, R, D::Arguments>
where
    D: sqlx::Database,
    R: for<'r> FromRow<'r, D::Row>,
    i64: Encode<'q, D> + Type<D>,
    bool: Encode<'q, D> + Type<D>,
    &'q str: Encode<'q, D> + Type<D>,
{
    values.iter().fold(query_as(statement), |query, value| match *value {
        Value::Number(number) => query.bind(number),
        Value::Flag(flag) => query.bind(flag),
        Value::Text(text) => query.bind(text),
    })
}

/// As when PostgreSQL has been restarted.
fn was_closed(cause: &sqlx::Error) -> bool {
    match cause {
        sqlx::Error::Io(cause) => cause.kind() != std::io::ErrorKind::TimedOut,
        sqlx::Error::Database(cause) => cause.code().is_some_and(|code| code.starts_with("57P")),
        _ => false,
    }
}

fn sqlite_failed(path: &Path, cause: &sqlx::Error) -> Error {
    Error::external(format!(
        "metadata database {} failed: {cause}; check the disk's free space and the file's permissions",
        path.display()
    ))
}
