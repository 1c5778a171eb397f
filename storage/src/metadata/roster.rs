//! What coordinators keep in PostgreSQL about each other: who is there, what each still reads, and who has the lease.
//!
//! Every time is the database's. The lease only decides when another may take over: the epoch is what fences a commit.

use std::time::Duration;

use hydrofoil_conf::{Error, Result};
use serde::{Deserialize, Serialize};

use super::sql::Value::{Number, Text};
use super::sql::{Failure, Sql};
use super::{changes, database};

pub(super) const LEASE: Duration = Duration::from_secs(5);
/// A coordinator that has been silent for this long is taken to read no file any more.
const REMEMBERED: Duration = Duration::from_secs(600);

const TABLES: [&str; 5] = [
    "CREATE TABLE lease (id BIGINT PRIMARY KEY, holder TEXT NOT NULL, expires TIMESTAMPTZ NOT NULL)",
    "INSERT INTO lease VALUES (1, '', '-infinity')",
    "CREATE TABLE coordinators (
        id TEXT PRIMARY KEY, address TEXT NOT NULL, oldest_revision BIGINT NOT NULL, heard TIMESTAMPTZ NOT NULL)",
    "CREATE TABLE owners (database TEXT PRIMARY KEY, owner TEXT NOT NULL)",
    changes::TABLE,
];

/// Where others reach a coordinator. It is stored, so it may only gain optional fields.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PeerAddress {
    /// As in a URL.
    pub host: String,
    pub mysql_port: u16,
    pub http_port: u16,
    pub cluster_port: u16,
}

pub struct Peer {
    pub id: String,
    /// `None` for a process that serves no port, such as a shell.
    pub address: Option<PeerAddress>,
    pub is_leader: bool,
    pub is_alive: bool,
}

/// To be run in a transaction.
pub(super) async fn create_tables(sql: &mut Sql) -> Result<(), Failure> {
    // Coordinators that start together take turns.
    sql.run("SELECT pg_advisory_xact_lock(hashtext('hydrofoil'))", &[]).await?;
    let exists = "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'lease')";
    if let (false,) = sql.one(exists, &[]).await? {
        database::create_tables(sql).await?;
        for table in TABLES {
            sql.run(table, &[]).await?;
        }
    }
    let format = database::format(sql).await?;
    database::require_format(sql, format)?;
    if let (true,) = sql.one("SELECT to_regclass('records_by_digest') IS NULL", &[]).await? {
        for statement in database::FOR_LONG_KEYS {
            sql.run(statement, &[]).await?;
        }
    }
    Ok(())
}

/// What starts the names of this database's files; `new` if it has none yet. A restored dump shares the original's
/// volumes, and must not collect its files. So the owner goes by what a dump does not keep.
pub(super) async fn owner(sql: &mut Sql, new: &str) -> sqlx::Result<String> {
    let owner = "INSERT INTO owners
        SELECT concat_ws(' ', system_identifier, pg_database.oid, 'store'::regclass::oid), $1
        FROM pg_control_system(), pg_database WHERE datname = current_database()
        ON CONFLICT (database) DO UPDATE SET owner = owners.owner RETURNING owner";
    sql.one(owner, &[Text(new)]).await.map(|(owner,)| owner)
}

/// Says that the coordinator is there, and reads no revision before `oldest`.
pub(super) async fn report(sql: &mut Sql, id: &str, address: Option<&PeerAddress>, oldest: i64) -> Result<()> {
    let address = serde_json::to_string(&address).map_err(Error::internal)?;
    let report = "INSERT INTO coordinators VALUES ($1, $2, $3, clock_timestamp())
        ON CONFLICT (id) DO UPDATE SET address = $2, oldest_revision = $3, heard = clock_timestamp()";
    sql.run(report, &[Text(id), Text(&address), Number(oldest)]).await.map_err(|cause| sql.explain(cause))
}

/// Of one that has ended, and of those that are no longer remembered.
pub(super) async fn forget(sql: &mut Sql, id: &str) -> sqlx::Result<()> {
    let forget = "DELETE FROM coordinators WHERE id = $1 OR heard < clock_timestamp() - $2 * interval '1 second'";
    sql.run(forget, &[Text(id), seconds(REMEMBERED)]).await
}

/// Gives the next epoch if the lease was free. It is also had again if the answer to an earlier call was lost.
pub(super) async fn take_lease(sql: &mut Sql, id: &str) -> Result<Option<i64>> {
    let take = "WITH taken AS (
            UPDATE lease SET holder = $1, expires = clock_timestamp() + $2 * interval '1 second'
            WHERE holder = $1 OR expires < clock_timestamp() RETURNING 1
        )
        UPDATE store SET epoch = epoch + 1 WHERE EXISTS (SELECT FROM taken) RETURNING epoch";
    let taken = sql.row(take, &[Text(id), seconds(LEASE)]).await.map_err(|cause| sql.explain(cause))?;
    Ok(taken.map(|(epoch,)| epoch))
}

/// False if another has taken it.
pub(super) async fn renew_lease(sql: &mut Sql, id: &str) -> Result<bool> {
    let renew = "UPDATE lease SET expires = clock_timestamp() + $2 * interval '1 second' WHERE holder = $1 RETURNING 1";
    let renewed = sql.row::<()>(renew, &[Text(id), seconds(LEASE)]).await;
    Ok(renewed.map_err(|cause| sql.explain(cause))?.is_some())
}

pub(super) async fn release_lease(sql: &mut Sql, id: &str) -> sqlx::Result<()> {
    sql.run("UPDATE lease SET holder = '', expires = '-infinity' WHERE holder = $1", &[Text(id)]).await
}

/// The oldest revision that any other coordinator may still read. `None` unless `epoch` is the newest.
pub(super) async fn oldest_read_by_others(sql: &mut Sql, id: &str, epoch: i64) -> Result<Option<i64>> {
    let oldest = "SELECT least(revision, (
            SELECT min(oldest_revision) FROM coordinators
            WHERE id <> $1 AND heard >= clock_timestamp() - $2 * interval '1 second'
        )) FROM store WHERE epoch = $3";
    let oldest = sql.row(oldest, &[Text(id), seconds(REMEMBERED), Number(epoch)]).await;
    Ok(oldest.map_err(|cause| sql.explain(cause))?.map(|(revision,)| revision))
}

pub(super) async fn peers(sql: &mut Sql) -> Result<Vec<Peer>> {
    let peers = "SELECT coordinators.id, address, coordinators.id = holder AND expires >= clock_timestamp(),
            heard >= clock_timestamp() - $1 * interval '1 second'
        FROM coordinators, lease WHERE heard >= clock_timestamp() - $2 * interval '1 second' ORDER BY address";
    let rows = sql.rows(peers, &[seconds(LEASE), seconds(REMEMBERED)]).await.map_err(|cause| sql.explain(cause))?;
    let peer = |(id, address, is_leader, is_alive): (String, String, bool, bool)| {
        Ok(Peer { id, address: serde_json::from_str(&address).map_err(Error::internal)?, is_leader, is_alive })
    };
    rows.into_iter().map(peer).collect()
}

fn seconds(time: Duration) -> super::sql::Value<'static> {
    Number(time.as_secs() as i64)
}
