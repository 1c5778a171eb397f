//! DROP DATABASE does not name the tables that it takes, so they can be had back for a day.

use chrono::{DateTime, TimeDelta, Utc};
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Result, TableName};
use hydrofoil_mv::{Database, Object};
use hydrofoil_storage::{Record, StorageVolume, Transaction};
use serde::{Deserialize, Serialize};

use crate::Tables;

const KEPT_FOR: TimeDelta = TimeDelta::days(1);

/// Keyed by the table's id. The table's own records stay as they were.
#[derive(Serialize, Deserialize)]
struct DroppedTable {
    id: u64,
    name: TableName,
    dropped: DateTime<Utc>,
    /// The `storage_volume` of its database.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    database_volume: Option<String>,
}

impl Record for DroppedTable {
    const KIND: &'static str = "dropped_table";
}

impl Tables {
    /// With `force`, its tables go at once.
    pub async fn drop_database(&self, database: &str, if_exists: bool, force: bool) -> Result<()> {
        let dropped = Utc::now();
        let dispose = |transaction: &mut Transaction, table: &str, id: u64| {
            let name = TableName::new(DEFAULT_CATALOG, database, table);
            let database_volume =
                transaction.snapshot().get::<Database>(database)?.and_then(|own| own.storage_volume.clone());
            match force {
                true => super::delete(transaction, id),
                false => transaction.put(&id.to_string(), &DroppedTable { id, name, dropped, database_volume }),
            }
        };
        self.views.drop_database(database, if_exists, &dispose).await
    }

    /// Brings back the tables that the last DROP DATABASE of that name took.
    pub async fn recover_database(&self, database: &str) -> Result<()> {
        let recover = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            if snapshot.get::<Database>(database)?.is_some() {
                return Err(Error::new(
                    ErrorKind::AlreadyExists,
                    "a database of that name exists; drop it with FORCE first",
                ));
            }
            let mut tables = snapshot.list::<DroppedTable>("")?;
            tables.retain(|(_, table)| table.name.database == database);
            let last = tables.iter().map(|(_, table)| table.dropped).max();
            let last =
                last.ok_or_else(|| Error::invalid("none of its tables was dropped in the last day without FORCE"))?;
            tables.retain(|(_, table)| table.dropped == last);
            for (key, table) in &tables {
                transaction.put(&Object::key(database, &table.name.table), &Object::Table(table.id))?;
                transaction.delete::<DroppedTable>(key);
            }
            let is_usable = |volume: &String| StorageVolume::usable(&snapshot, volume, &[]).is_ok();
            Database { storage_volume: tables[0].1.database_volume.clone().filter(is_usable) }
                .save(transaction, database)
        };
        let recovered = self.storage.metadata().update(recover).await;
        recovered.map_err(|error| error.context(format_args!("cannot recover database `{database}`")))
    }

    pub(crate) async fn purge_dropped(&self, now: DateTime<Utc>) -> Result<()> {
        let purge = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            for (key, table) in snapshot.list::<DroppedTable>("")? {
                if now - table.dropped >= KEPT_FOR {
                    super::delete(transaction, table.id)?;
                    transaction.delete::<DroppedTable>(key);
                }
            }
            Ok(())
        };
        self.storage.metadata().update(purge).await
    }
}
