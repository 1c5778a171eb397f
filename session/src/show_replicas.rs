//! The copies of tables on workers' disks. Each listing asks the workers, so it is never behind.

use std::collections::{BTreeMap, BTreeSet};

use datafusion::arrow::array::RecordBatch;
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_mv::Object;
use hydrofoil_storage::{FileCopies, NativeTable};

use crate::Instance;
use crate::listing::{NUMBER, row, schema, table};
use crate::system::columns;
use crate::volumes::name_of_table;

impl Instance {
    /// A row for each table or view that has files in a volume.
    pub(crate) async fn show_replica_health(&self) -> Result<RecordBatch> {
        let (snapshot, mut rows) = (self.storage.metadata().snapshot(), Vec::new());
        for volume in self.storage.volumes().copies(&snapshot).await? {
            let mut tables = BTreeMap::<u64, Vec<&FileCopies>>::new();
            volume.files.values().for_each(|file| tables.entry(file.table).or_default().push(file));
            for (id, files) in tables {
                let count = |is_so: fn(&FileCopies) -> bool| files.iter().filter(|file| is_so(file)).count() as u64;
                let unavailable = count(|file| file.found.sound.is_empty());
                let short = count(|file| file.found.sound.len() < file.copies);
                let misplaced = count(|file| file.found.all().any(|id| !file.belongs_on.contains(&id)));
                let state = match (unavailable, short, misplaced) {
                    (1.., ..) => "UNAVAILABLE",
                    (_, 1.., _) => "DEGRADED",
                    (.., 1..) => "REBALANCING",
                    _ => "HEALTHY",
                };
                let name = name_of_table(&snapshot, id)?;
                rows.push(row![
                    name.as_ref().map(|name| name.database.clone()),
                    name.as_ref().map(|name| name.shown().to_owned()),
                    &volume.name,
                    state,
                    files[0].copies as u64,
                    files.iter().map(|file| file.found.sound.len() as u64).min(),
                    files.len() as u64,
                    unavailable,
                    short,
                    misplaced,
                ]);
            }
        }
        let columns = columns! {
            DbName TableName StorageVolume State ReplicationNum:NUMBER LeastCopies:NUMBER Files:NUMBER
            UnavailableFiles:NUMBER DegradedFiles:NUMBER MisplacedFiles:NUMBER
        };
        table(schema(columns), &rows)
    }

    /// A row for each tablet and each live worker that has some of it, or should.
    pub(crate) async fn show_replica_status(&self, name: &TableName) -> Result<RecordBatch> {
        let (snapshot, mut rows) = (self.storage.metadata().snapshot(), Vec::new());
        let definition = match *Object::require(&snapshot, name)? {
            Object::Table(id) | Object::Materialized(id) => NativeTable::get(&snapshot, id)?,
            Object::View(_) => return Err(Error::invalid(format!("`{name}` is a view; name a table"))),
        };
        for volume in self.storage.volumes().copies(&snapshot).await? {
            for (_, partition) in definition.all_partitions(&snapshot)? {
                let mut buckets = BTreeMap::<u32, Vec<&FileCopies>>::new();
                for segment in &partition.segments {
                    buckets
                        .entry(segment.bucket)
                        .or_default()
                        .extend(segment.paths().filter_map(|it| volume.files.get(&it)));
                }
                let partition = if partition.values.is_empty() {
                    name.shown().to_owned()
                } else {
                    definition.partition_name(&partition.values)
                };
                for (bucket, files) in buckets {
                    let ids = files.iter().flat_map(|file| file.found.all().chain(file.belongs_on.iter().copied()));
                    let ids = BTreeSet::from_iter(ids);
                    for keeper in volume.keepers.iter().filter(|keeper| ids.contains(&keeper.id)) {
                        let (status, held, missing) = status_on(keeper.id, &files);
                        let (host, port) = (keeper.url.host_str(), keeper.url.port_or_known_default().map(u64::from));
                        rows.push(row![&partition, u64::from(bucket), keeper.id, host, port, status, held, missing]);
                    }
                }
            }
        }
        let columns = columns! {
            PartitionName Bucket:NUMBER ComputeNodeId:NUMBER IP HeartbeatPort:NUMBER Status Files:NUMBER MissingFiles:NUMBER
        };
        table(schema(columns), &rows)
    }
}

/// With how many of a tablet's files the worker has, and how many it lacks.
fn status_on(worker: u64, files: &[&FileCopies]) -> (&'static str, u64, u64) {
    let count = |is_so: &dyn Fn(&FileCopies) -> bool| files.iter().filter(|file| is_so(file)).count() as u64;
    let missing = count(&|file| file.belongs_on.contains(&worker) && !file.found.sound.contains(&worker));
    let status = match missing {
        _ if count(&|file| file.found.damaged.contains(&worker)) > 0 => "DAMAGED",
        1.. => "MISSING",
        0 if count(&|file| file.belongs_on.contains(&worker)) == 0 => "SURPLUS",
        0 => "OK",
    };
    (status, count(&|file| file.found.sound.contains(&worker)), missing)
}
