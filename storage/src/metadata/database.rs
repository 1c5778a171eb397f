//! The SQL behind the metadata: SQLite in WAL mode, synced at every commit.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hydrofoil_conf::{Error, ErrorKind, Result};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, SqliteConnection, query, query_as, query_scalar};

use super::transaction::DocumentWrite;
use super::{EndedWrite, Snapshot, Transaction, labels};
use crate::{FORMAT_VERSION, NewFiles, StorageVolume};

const TABLES: [&str; 3] = [
    "CREATE TABLE IF NOT EXISTS store (
        id BIGINT PRIMARY KEY, format_version BIGINT NOT NULL, epoch BIGINT NOT NULL, revision BIGINT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS records (
        kind TEXT NOT NULL, key TEXT NOT NULL, revision BIGINT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (kind, key))",
    "CREATE TABLE IF NOT EXISTS documents (
        owner BIGINT NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (owner, key))",
];

/// Before format 3 the property had no effect, and could name anything.
const NAME_THE_BUILTIN_VOLUME: &str = "UPDATE records SET body = json_replace(body, '$.properties.storage_volume', $1)
    WHERE kind IN ('table', 'materialized_view')
    AND CASE WHEN json_valid(body) THEN json_type(body, '$.properties.storage_volume') END IS NOT NULL";

pub(super) struct Database {
    connection: SqliteConnection,
    path: PathBuf,
    epoch: i64,
    /// Of commits that failed in their sync. A crash can still bring one back, until the next overwrites it in the log.
    unsettled: Vec<Arc<NewFiles>>,
}

pub(super) enum Failure {
    Sql(sqlx::Error),
    Refused(Error),
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl Failure {
    fn at(self, path: &Path) -> Error {
        match self {
            Self::Refused(error) => error,
            Self::Sql(cause) => Error::external(format!(
                "metadata database {} failed: {cause}; check the disk's free space and the file's permissions",
                path.display()
            )),
        }
    }
}

impl Database {
    /// Takes the next epoch, which fences whoever held the last one.
    pub async fn open(path: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .disable_statement_logging();
        let opened = async {
            let mut connection = options.connect().await?;
            let mut sql = connection.begin().await?;
            for table in TABLES.into_iter().chain(labels::TABLES) {
                query(table).execute(&mut *sql).await?;
            }
            let (format, epoch): (i64, i64) = query_as(
                "INSERT INTO store VALUES (1, $1, 1, 0) ON CONFLICT (id) DO UPDATE SET epoch = store.epoch + 1
                 RETURNING format_version, epoch",
            )
            .bind(FORMAT_VERSION)
            .fetch_one(&mut *sql)
            .await?;
            if (1..FORMAT_VERSION).contains(&format) {
                query(NAME_THE_BUILTIN_VOLUME).bind(StorageVolume::BUILTIN).execute(&mut *sql).await?;
                // Later formats only add to it. An older release would delete the files that it does not know.
                query("UPDATE store SET format_version = $1").bind(FORMAT_VERSION).execute(&mut *sql).await?;
            } else if format != FORMAT_VERSION {
                return Err(Failure::Refused(Error::unsupported(format!(
                    "{} has storage format {format}, and this release reads format {FORMAT_VERSION}; upgrade Hydrofoil",
                    path.display()
                ))));
            }
            sql.commit().await?;
            Ok(Self { connection, path: path.to_owned(), epoch, unsettled: Vec::new() })
        };
        opened.await.map_err(|failure| failure.at(path))
    }

    pub async fn load(&mut self) -> Result<Snapshot> {
        let loaded = async {
            let mut sql = self.connection.begin().await?;
            let revision = query_scalar("SELECT revision FROM store").fetch_one(&mut *sql).await?;
            let rows = query_as("SELECT kind, key, revision, body FROM records").fetch_all(&mut *sql).await?;
            sql.commit().await?;
            Ok(Snapshot::new(revision, rows))
        };
        loaded.await.map_err(|failure: Failure| failure.at(&self.path))
    }

    pub async fn document(&mut self, owner: u64, key: &str) -> Result<Option<String>> {
        let body =
            query_scalar("SELECT body FROM documents WHERE owner = $1 AND key = $2").bind(owner as i64).bind(key);
        body.fetch_optional(&mut self.connection).await.map_err(|cause| Failure::Sql(cause).at(&self.path))
    }

    pub async fn label(&mut self, database: &str, label: &str) -> Result<Option<EndedWrite>> {
        labels::find(&mut self.connection, database, label).await.map_err(|cause| Failure::Sql(cause).at(&self.path))
    }

    /// Returns the new revision.
    pub async fn write(&mut self, transaction: &Transaction) -> Result<i64> {
        let written = async {
            let mut sql = self.connection.begin().await?;
            let revision = compare(&mut sql, self.epoch, transaction).await?;
            swap(&mut sql, revision, transaction).await?;
            sql.commit().await?;
            Ok(revision)
        };
        const SQLITE_IOERR_FSYNC: &str = "1034";
        let written = written.await;
        match &written {
            Ok(_) => self.unsettled.clear(),
            Err(Failure::Sql(sqlx::Error::Database(cause))) if cause.code().as_deref() == Some(SQLITE_IOERR_FSYNC) => {
                self.unsettled.extend(transaction.files.iter().cloned());
            }
            Err(_) => {}
        }
        written.map_err(|failure| failure.at(&self.path))
    }
}

async fn compare(sql: &mut SqliteConnection, epoch: i64, transaction: &Transaction) -> Result<i64, Failure> {
    let advance = query_scalar("UPDATE store SET revision = revision + 1 WHERE epoch = $1 RETURNING revision");
    let Some(revision) = advance.bind(epoch).fetch_optional(&mut *sql).await? else {
        let fenced = "another Hydrofoil process has taken over the metadata, so this one cannot write; stop this one";
        return Err(Failure::Refused(Error::external(fenced)));
    };
    for ((kind, key), expected) in &transaction.expected {
        let found = query_scalar("SELECT revision FROM records WHERE kind = $1 AND key = $2").bind(kind).bind(key);
        if found.fetch_optional(&mut *sql).await? != *expected {
            let changed = format!("another statement changed {kind} {key:?} meanwhile; run this one again");
            return Err(Failure::Refused(Error::new(ErrorKind::Conflict, changed)));
        }
    }
    Ok(revision)
}

async fn swap(sql: &mut SqliteConnection, revision: i64, transaction: &Transaction) -> Result<(), Failure> {
    for ((kind, key), body) in &transaction.writes {
        query("DELETE FROM records WHERE kind = $1 AND key = $2").bind(kind).bind(key).execute(&mut *sql).await?;
        if let Some(body) = body {
            let insert = query("INSERT INTO records VALUES ($1, $2, $3, $4)");
            insert.bind(kind).bind(key).bind(revision).bind(body).execute(&mut *sql).await?;
        }
    }
    for write in &transaction.labels {
        write.apply(sql).await?;
    }
    for write in &transaction.documents {
        let statement = match write {
            DocumentWrite::Put { owner, key, body } => {
                query("INSERT INTO documents VALUES ($1, $2, $3) ON CONFLICT (owner, key) DO UPDATE SET body = $3")
                    .bind(*owner as i64)
                    .bind(key)
                    .bind(body)
            }
            DocumentWrite::Delete { owner, key } => {
                query("DELETE FROM documents WHERE owner = $1 AND key = $2").bind(*owner as i64).bind(key)
            }
            DocumentWrite::DeleteAll { owner } => query("DELETE FROM documents WHERE owner = $1").bind(*owner as i64),
        };
        statement.execute(&mut *sql).await?;
    }
    Ok(())
}
