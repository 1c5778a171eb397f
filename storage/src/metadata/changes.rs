//! Which records each recent commit wrote, so that another coordinator reads only those.

use hydrofoil_conf::{Error, Result};

use super::Transaction;
use super::sql::Value::{Flag, Number, Text};
use super::sql::{Failure, Sql};

pub(super) const TABLE: &str = "CREATE TABLE changes (
    revision BIGINT PRIMARY KEY, written JSONB NOT NULL, changes_plans BOOLEAN NOT NULL, outdates_plans BOOLEAN NOT NULL)";

/// A coordinator that is further behind loads every record.
const COMMITS_KEPT: i64 = 1000;

/// What differs between an earlier revision and `revision`.
pub(super) struct Changes {
    pub epoch: i64,
    pub revision: i64,
    /// False if some are no longer known.
    pub is_whole: bool,
    pub records: Vec<Changed>,
}

pub(super) struct Changed {
    pub kind: String,
    pub key: String,
    /// Its revision and body, unless it was deleted.
    pub stored: Option<(i64, String)>,
    pub changes_plans: bool,
    pub outdates_plans: bool,
}

pub(super) async fn note(sql: &mut Sql, revision: i64, transaction: &Transaction) -> Result<(), Failure> {
    let written = serde_json::to_string(&Vec::from_iter(transaction.writes.keys()));
    let written = written.map_err(|cause| Failure::Refused(Error::internal(cause)))?;
    let note = "WITH forgotten AS (DELETE FROM changes WHERE revision = $1 - $5)
        INSERT INTO changes VALUES ($1, $2::jsonb, $3, $4)";
    let (changes_plans, outdates_plans) = (Flag(transaction.changes_plans), Flag(transaction.outdates_plans));
    Ok(sql.run(note, &[Number(revision), Text(&written), changes_plans, outdates_plans, Number(COMMITS_KEPT)]).await?)
}

/// In one statement, which sees one commit.
pub(super) async fn since(sql: &mut Sql, known: i64) -> Result<Changes> {
    type Row = (i64, i64, Option<String>, Option<String>, Option<i64>, Option<String>, Option<bool>, Option<bool>);
    let since = "SELECT epoch, store.revision, kind, key, stored.revision, body, changes_plans, outdates_plans
        FROM store
        LEFT JOIN (
            SELECT id->>0 AS kind, id->>1 AS key,
                bool_or(changes_plans) AS changes_plans, bool_or(outdates_plans) AS outdates_plans
            FROM changes, jsonb_array_elements(written) AS id WHERE revision > $1 GROUP BY 1, 2
        ) AS changed ON true
        LEFT JOIN LATERAL (
            SELECT revision, body FROM records WHERE kind = changed.kind AND key = changed.key LIMIT 1
        ) AS stored ON true";
    let rows: Vec<Row> = sql.rows(since, &[Number(known)]).await.map_err(|cause| sql.explain(cause))?;
    let &(epoch, revision, ..) = rows.first().ok_or_else(|| sql.explain(sqlx::Error::RowNotFound))?;
    let changed = |(_, _, kind, key, revision, body, changes_plans, outdates_plans): Row| {
        let (changes_plans, outdates_plans) = (changes_plans?, outdates_plans?);
        Some(Changed { kind: kind?, key: key?, stored: revision.zip(body), changes_plans, outdates_plans })
    };
    let records = rows.into_iter().filter_map(changed).collect();
    Ok(Changes { epoch, revision, is_whole: revision - known <= COMMITS_KEPT, records })
}
