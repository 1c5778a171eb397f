//! The tables of the metadata, and the statements that read and write them in either database.

use std::path::Path;
use std::sync::Arc;

use hydrofoil_conf::{Error, ErrorKind, Result};

use super::sql::Value::{Number, Text};
use super::sql::{Failure, Sql};
use super::transaction::DocumentWrite;
use super::{Snapshot, Transaction, changes, labels};
use crate::{FORMAT_VERSION, NewFiles, StorageVolume};

const TABLES: [&str; 3] = [
    "CREATE TABLE IF NOT EXISTS store (
        id BIGINT PRIMARY KEY, format_version BIGINT NOT NULL, epoch BIGINT NOT NULL, revision BIGINT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS records (
        kind TEXT NOT NULL, key TEXT NOT NULL, revision BIGINT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (kind, key))",
    "CREATE TABLE IF NOT EXISTS documents (
        owner BIGINT NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (owner, key))",
];

/// PostgreSQL's B-trees refuse a key over about 2,700 bytes, which that of a partition can be. So there, a key is found
/// by a hash index and is unique by its digest.
pub(super) const FOR_LONG_KEYS: [&str; 7] = [
    "CREATE FUNCTION key_digest(text) RETURNS bytea LANGUAGE sql IMMUTABLE
        AS $$ SELECT sha256(decode(replace($1, chr(92), chr(92) || chr(92)), 'escape')) $$",
    "ALTER TABLE records DROP CONSTRAINT records_pkey, REPLICA IDENTITY FULL",
    "CREATE UNIQUE INDEX records_by_digest ON records (key_digest(key), kind)",
    "CREATE INDEX records_by_key ON records USING hash (key)",
    "ALTER TABLE documents DROP CONSTRAINT documents_pkey, REPLICA IDENTITY FULL",
    "CREATE UNIQUE INDEX documents_by_digest ON documents (owner, key_digest(key))",
    "CREATE INDEX documents_by_key ON documents USING hash (key)",
];

/// The format of an SQLite database whose records are now in PostgreSQL. No release serves it.
pub(super) const MOVED: i64 = -FORMAT_VERSION;

/// Before format 3 the property had no effect, and could name anything.
const NAME_THE_BUILTIN_VOLUME: &str = "UPDATE records SET body = json_replace(body, '$.properties.storage_volume', $1)
    WHERE kind IN ('table', 'materialized_view')
    AND CASE WHEN json_valid(body) THEN json_type(body, '$.properties.storage_volume') END IS NOT NULL";

pub(super) struct Database {
    pub sql: Sql,
    /// What its commits carry. 0, which no store has, until it takes one.
    pub epoch: i64,
    /// Of commits that failed in their sync. A crash can still bring one back, until the next overwrites it in the log.
    unsettled: Vec<Arc<NewFiles>>,
}

impl Database {
    pub fn new(sql: Sql) -> Self {
        Self { sql, epoch: 0, unsettled: Vec::new() }
    }

    /// Takes the next epoch, which fences whoever held the last one.
    pub async fn open(path: &Path) -> Result<Self> {
        let mut sql = Sql::sqlite(path).await?;
        let opened = async {
            sql.begin().await?;
            let epoch = upgrade_and_take_epoch(&mut sql).await;
            sql.end(epoch).await
        };
        let epoch = opened.await.map_err(|failure| sql.explain(failure))?;
        Ok(Self { epoch, ..Self::new(sql) })
    }

    pub async fn document(&mut self, owner: u64, key: &str) -> Result<Option<String>> {
        let values = [Number(owner as i64), Text(key)];
        let found = self.sql.row("SELECT body FROM documents WHERE owner = $1 AND key = $2", &values).await;
        Ok(found.map_err(|cause| self.sql.explain(cause))?.map(|(body,)| body))
    }

    /// Returns the new revision.
    pub async fn write(&mut self, transaction: &Transaction) -> Result<i64> {
        let (sql, mut is_sent) = (&mut self.sql, false);
        let written = async {
            sql.begin().await?;
            let revision = compare_and_swap(sql, self.epoch, transaction).await;
            is_sent = revision.is_ok();
            sql.end(revision).await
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
        written.map_err(|failure| match (self.sql.explain(failure), &self.sql) {
            (error, Sql::Postgres { .. }) if is_sent => error.context("the commit may or may not have taken effect"),
            (error, _) => error,
        })
    }
}

pub(super) async fn put_record(
    sql: &mut Sql,
    (kind, key): (&str, &str),
    revision: i64,
    body: &str,
) -> sqlx::Result<()> {
    let statement = match sql {
        Sql::Sqlite { .. } => {
            "INSERT INTO records VALUES ($1, $2, $3, $4) ON CONFLICT (kind, key) DO UPDATE SET revision = $3, body = $4"
        }
        Sql::Postgres { .. } => {
            "INSERT INTO records VALUES ($1, $2, $3, $4)
            ON CONFLICT (kind, key_digest(key)) DO UPDATE SET revision = $3, body = $4"
        }
    };
    sql.run(statement, &[Text(kind), Text(key), Number(revision), Text(body)]).await
}

pub(super) async fn put_document(sql: &mut Sql, owner: i64, key: &str, body: &str) -> sqlx::Result<()> {
    let statement = match sql {
        Sql::Sqlite { .. } => {
            "INSERT INTO documents VALUES ($1, $2, $3) ON CONFLICT (owner, key) DO UPDATE SET body = $3"
        }
        Sql::Postgres { .. } => {
            "INSERT INTO documents VALUES ($1, $2, $3) ON CONFLICT (owner, key_digest(key)) DO UPDATE SET body = $3"
        }
    };
    sql.run(statement, &[Number(owner), Text(key), Text(body)]).await
}

/// An empty store gets its one row. Gives the format of the store.
pub(super) async fn create_tables(sql: &mut Sql) -> sqlx::Result<i64> {
    for table in TABLES.into_iter().chain(labels::TABLES) {
        sql.run(table, &[]).await?;
    }
    sql.run("INSERT INTO store VALUES (1, $1, 1, 0) ON CONFLICT (id) DO NOTHING", &[Number(FORMAT_VERSION)]).await?;
    format(sql).await
}

pub(super) async fn format(sql: &mut Sql) -> sqlx::Result<i64> {
    sql.one("SELECT format_version FROM store", &[]).await.map(|(format,)| format)
}

pub(super) async fn set_format(sql: &mut Sql, format: i64) -> sqlx::Result<()> {
    sql.run("UPDATE store SET format_version = $1", &[Number(format)]).await
}

pub(super) fn require_format(sql: &Sql, format: i64) -> Result<(), Failure> {
    Err(Failure::Refused(match format {
        FORMAT_VERSION => return Ok(()),
        MOVED => Error::invalid(format!("the metadata in {sql} has been moved to PostgreSQL; pass its --metadata-url")),
        _ => Error::unsupported(format!(
            "{sql} has storage format {format}, and this release reads format {FORMAT_VERSION}; upgrade Hydrofoil"
        )),
    }))
}

/// In one statement, which sees one commit.
pub(super) async fn load(sql: &mut Sql) -> Result<Snapshot> {
    let all = "SELECT kind, key, revision, body FROM records UNION ALL SELECT '', '', revision, '' FROM store";
    let mut rows: Vec<(String, String, i64, String)> = sql.rows(all, &[]).await.map_err(|cause| sql.explain(cause))?;
    let store = rows.extract_if(.., |(kind, ..)| kind.is_empty()).last();
    let (_, _, revision, _) = store.ok_or_else(|| sql.explain(sqlx::Error::RowNotFound))?;
    Ok(Snapshot::new(revision, rows, matches!(sql, Sql::Postgres { .. })))
}

async fn upgrade_and_take_epoch(sql: &mut Sql) -> Result<i64, Failure> {
    match create_tables(sql).await? {
        1..FORMAT_VERSION => {
            sql.run(NAME_THE_BUILTIN_VOLUME, &[Text(StorageVolume::BUILTIN)]).await?;
            // Later formats only add to it. An older release would delete the files that it does not know.
            set_format(sql, FORMAT_VERSION).await?;
        }
        format => require_format(sql, format)?,
    }
    Ok(sql.one("UPDATE store SET epoch = epoch + 1 RETURNING epoch", &[]).await.map(|(epoch,)| epoch)?)
}

async fn compare_and_swap(sql: &mut Sql, epoch: i64, transaction: &Transaction) -> Result<i64, Failure> {
    let revision = compare(sql, epoch, transaction).await?;
    swap(sql, revision, transaction).await?;
    if let Sql::Postgres { .. } = sql {
        changes::note(sql, revision, transaction).await?;
    }
    Ok(revision)
}

async fn compare(sql: &mut Sql, epoch: i64, transaction: &Transaction) -> Result<i64, Failure> {
    let advance = "UPDATE store SET revision = revision + 1 WHERE epoch = $1 RETURNING revision";
    let Some((revision,)) = sql.row(advance, &[Number(epoch)]).await? else {
        let advice = if let Sql::Postgres { .. } = sql { "run the statement again" } else { "stop this one" };
        return Err(Failure::Refused(Error::external(format!(
            "another Hydrofoil process has taken over the metadata, so this one cannot write; {advice}"
        ))));
    };
    for ((kind, key), expected) in &transaction.expected {
        let values = [Text(kind), Text(key)];
        let found = sql.row("SELECT revision FROM records WHERE kind = $1 AND key = $2", &values).await?;
        if found.map(|(revision,): (i64,)| revision) != *expected {
            let changed = format!("another statement changed {kind} {key:?} meanwhile; run this one again");
            return Err(Failure::Refused(Error::new(ErrorKind::Conflict, changed)));
        }
    }
    Ok(revision)
}

async fn swap(sql: &mut Sql, revision: i64, transaction: &Transaction) -> Result<(), Failure> {
    for ((kind, key), body) in &transaction.writes {
        match body {
            Some(body) => put_record(sql, (kind, key), revision, body).await?,
            None => sql.run("DELETE FROM records WHERE kind = $1 AND key = $2", &[Text(kind), Text(key)]).await?,
        }
    }
    for write in &transaction.labels {
        write.apply(sql).await?;
    }
    for write in &transaction.documents {
        let (statement, values) = match write {
            DocumentWrite::Put { owner, key, body } => {
                put_document(sql, *owner as i64, key, body).await?;
                continue;
            }
            DocumentWrite::Delete { owner, key } => {
                ("DELETE FROM documents WHERE owner = $1 AND key = $2", vec![Number(*owner as i64), Text(key)])
            }
            DocumentWrite::DeleteAll { owner } => {
                ("DELETE FROM documents WHERE owner = $1", vec![Number(*owner as i64)])
            }
        };
        sql.run(statement, &values).await?;
    }
    Ok(())
}
