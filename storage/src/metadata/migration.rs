//! Moves a data directory's metadata from SQLite to PostgreSQL.
//!
//! Invariant: the SQLite database is marked as moved before PostgreSQL commits, so the two are never both served.

use std::path::Path;

use hydrofoil_conf::{Error, Result};

use super::database::{self, MOVED, put_document, put_record};
use super::sql::Value::{Flag, Number, Text};
use super::sql::{Failure, Sql};
use super::{Metadata, PostgresUrl, Snapshot, roster};
use crate::garbage::{new_owner, owner_of};
use crate::tablets::METADATA_FILE;
use crate::{DataDir, Merges};

const ROWS_AT_A_TIME: i64 = 100;

pub struct Migration {
    source: Sql,
    snapshot: Snapshot,
    owner: String,
    was_moved: bool,
    _directory: DataDir,
}

impl Migration {
    /// Refuses a data directory that another process has open.
    pub async fn open(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join(METADATA_FILE);
        let file = path.metadata();
        let file =
            file.map_err(|cause| Error::invalid(format!("cannot read {}: {cause}; check --data-dir", path.display())))?;
        let _directory = DataDir::lock(data_dir)?;
        let was_moved = is_moved(&path).await?;
        if !was_moved {
            // A server that was stopped right after its tables moved has yet to let go of their old files.
            Metadata::open(&path).await?.update(Merges::forget_all_unneeded).await?;
        }
        let mut source = Sql::sqlite(&path).await?;
        // An earlier move may have succeeded, and then the files are that database's.
        let owner = if was_moved { new_owner() } else { owner_of(&file) };
        Ok(Self { snapshot: database::load(&mut source).await?, source, owner, was_moved, _directory })
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Gives the number of records.
    pub async fn finish(mut self, url: &PostgresUrl) -> Result<usize> {
        let (mut target, mut is_marked) = (Sql::postgres(url), false);
        let moved = async {
            target.begin().await?;
            let copied = self.copy_and_mark(&mut target).await;
            is_marked = copied.is_ok();
            target.end(copied).await
        };
        moved.await.map_err(|failure| match target.explain(failure) {
            error if is_marked => error.context("the move may be unfinished, so run this command again"),
            error => error,
        })
    }

    async fn copy_and_mark(&mut self, target: &mut Sql) -> Result<usize, Failure> {
        target.run("SET LOCAL idle_in_transaction_session_timeout = '1min'", &[]).await?;
        roster::create_tables(target).await?;
        // No coordinator can join until the commit.
        target.run("LOCK TABLE coordinators, store, owners", &[]).await?;
        let (revision,): (i64,) = target.one("SELECT revision FROM store", &[]).await?;
        let peers = roster::peers(target).await.map_err(Failure::Refused)?;
        if revision > 0 || peers.iter().any(|peer| peer.is_alive) {
            let advice = match self.was_moved {
                true => "this data directory has been moved already, so start the server with --metadata-url",
                false => "name an empty database",
            };
            return Err(Failure::Refused(Error::invalid(format!("{target} is in use by Hydrofoil; {advice}"))));
        }
        target.run("UPDATE store SET revision = $1", &[Number(self.snapshot.revision())]).await?;
        target.run("DELETE FROM owners", &[]).await?;
        roster::owner(target, &self.owner).await?;

        let mut records = 0;
        for (kind, key, revision, body) in self.snapshot.rows() {
            put_record(target, (kind, key), revision, body).await?;
            records += 1;
        }
        let (source, mut last) = (&mut self.source, 0);
        let documents = "SELECT rowid, owner, key, body FROM documents WHERE rowid > $1 ORDER BY rowid LIMIT $2";
        while let rows @ [.., _] = &page::<(i64, i64, String, String)>(source, documents, last).await?[..] {
            for (row, owner, key, body) in rows {
                put_document(target, *owner, key, body).await?;
                last = *row;
            }
        }
        let labels = "SELECT rowid, * FROM labels WHERE rowid > $1 ORDER BY rowid LIMIT $2";
        last = 0;
        while let rows @ [.., _] = &page::<(i64, String, String, i64, bool, i64)>(source, labels, last).await?[..] {
            for (row, database, label, id, is_committed, ended) in rows {
                let values = [Text(database), Text(label), Number(*id), Flag(*is_committed), Number(*ended)];
                target.run("INSERT INTO labels VALUES ($1, $2, $3, $4, $5)", &values).await?;
                last = *row;
            }
        }
        database::set_format(source, MOVED).await.map_err(|cause| Failure::Refused(source.explain(cause)))?;
        Ok(records)
    }
}

pub(crate) async fn is_moved(path: &Path) -> Result<bool> {
    let mut sql = Sql::sqlite(path).await?;
    Ok(database::format(&mut sql).await.map_err(|cause| sql.explain(cause))? == MOVED)
}

async fn page<R: super::sql::Row>(source: &mut Sql, statement: &'static str, after: i64) -> Result<Vec<R>, Failure> {
    let rows = source.rows(statement, &[Number(after), Number(ROWS_AT_A_TIME)]).await;
    rows.map_err(|cause| Failure::Refused(source.explain(cause)))
}
