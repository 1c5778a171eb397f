//! Moves a data directory's metadata to PostgreSQL, once every table is where all coordinators can read it.

use std::collections::BTreeSet;
use std::path::Path;

use hydrofoil_conf::{Error, Result};
use hydrofoil_mv::MaterializedView;
use hydrofoil_storage::{Migration, NativeTable, PostgresUrl, Snapshot, StorageVolume, VolumeId};

use crate::volumes::{DROPPED_TABLE_ADVICE, name_of_table};

const MOST_TABLES_NAMED: usize = 20;

/// Gives the number of records. The data directory can then be served only with that URL.
pub async fn migrate_metadata(data_dir: &Path, url: &str) -> Result<usize> {
    let moved = async {
        let url = PostgresUrl::parse(url)?;
        let migration = Migration::open(data_dir).await?;
        require_no_local_tables(migration.snapshot())?;
        migration.finish(&url).await
    };
    moved.await.map_err(|error| error.context("cannot move the metadata"))
}

fn require_no_local_tables(snapshot: &Snapshot) -> Result<()> {
    let created = StorageVolume::all(snapshot)?.into_iter().filter(|volume| volume.is_local());
    let local = Vec::from_iter(created.map(|volume| volume.id).chain([VolumeId::BUILTIN]));
    let tables = snapshot.list::<NativeTable>("")?.into_iter().map(|(_, table)| table);
    let placed_there = tables.filter(|table| table.tiers.volumes().any(|volume| local.contains(&volume)));
    let mut ids = BTreeSet::from_iter(placed_there.map(|table| table.id));
    for volume in &local {
        ids.extend(volume.table_with_files(snapshot)?);
    }
    if ids.is_empty() {
        return Ok(());
    }
    let shown = |&id: &u64| {
        let view = MaterializedView::get(snapshot, id).ok();
        Ok(match (view, name_of_table(snapshot, id)?) {
            (Some(view), _) if view.rollup.is_some() => format!("rollup `{}` (drop it, and add it again)", view.name),
            (_, Some(name)) => format!("`{name}`"),
            _ => format!("a table of a dropped database ({DROPPED_TABLE_ADVICE})"),
        })
    };
    let names = ids.iter().take(MOST_TABLES_NAMED).map(shown).collect::<Result<Vec<_>>>()?.join(", ");
    let more = if ids.len() > MOST_TABLES_NAMED { " and more" } else { "" };
    Err(Error::invalid(format!(
        "other coordinators could not read {names}{more} on this machine's disks; start the server, CREATE STORAGE \
         VOLUME v of TYPE = S3, HDFS or WORKERS, run ALTER TABLE t SET (\"storage_volume\" = \"v\") and ALTER TABLE t COMPACT \
         for each table, then ALTER MATERIALIZED VIEW m SET (\"storage_volume\" = \"v\") and REFRESH MATERIALIZED VIEW \
         m WITH SYNC MODE for each view"
    )))
}
