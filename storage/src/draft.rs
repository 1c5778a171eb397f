//! The next version of a table, before it is committed: segments come and go, and rows are marked as deleted.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use hydrofoil_catalog::{Datum, TableVersion};
use hydrofoil_conf::{Error, Result, TableName};
use roaring::RoaringBitmap;

use crate::data_dir::{sync_folder, write_synced};
use crate::delete_vector::{self, decode_delete_vector};
use crate::garbage::WriteLease;
use crate::segment_writer::SEGMENT_BYTES;
use crate::version::{NativeVersion, TableFiles};
use crate::{NativeTable, Partition, Segment, Snapshot, Transaction, Written, partition_key};

/// Fewer small segments than this are never merged.
const SEGMENTS_PER_MERGE: usize = 4;

/// Its new files are durable, and are collected if it is dropped. The caller holds the snapshot that keeps the others.
pub struct Draft {
    table: NativeTable,
    volume: PathBuf,
    /// By key. One that has been emptied stays, with no segments.
    partitions: BTreeMap<String, Arc<Partition>>,
    /// The first is for delete vectors.
    leases: Vec<WriteLease>,
    vector_count: usize,
}

impl Draft {
    pub(crate) fn new(snapshot: &Snapshot, mut table: NativeTable, volume: PathBuf, lease: WriteLease) -> Result<Self> {
        let partitions = table.partitions(snapshot)?.into_iter().map(|(key, partition)| (key.to_owned(), partition));
        let partitions = partitions.collect();
        table.version = snapshot.get::<NativeTable>(&table.id.to_string())?.map_or(0, |stored| stored.version) + 1;
        Ok(Self { table, volume, partitions, leases: vec![lease], vector_count: 0 })
    }

    /// The version that it will be.
    pub fn version(&self) -> u64 {
        self.table.version
    }

    /// The values of each partition whose rows it changes.
    pub fn changed_partitions(&self) -> impl Iterator<Item = &[Datum]> {
        let changed = self.partitions.values().filter(|partition| partition.version == self.table.version);
        changed.map(|partition| partition.values.as_slice())
    }

    /// The partitions whose keys `is_replaced` names go, and the written ones come.
    pub fn replace(&mut self, is_replaced: impl Fn(&str) -> bool, written: Written) -> Result<()> {
        if let Some((values, _)) = written.partitions.iter().find(|(values, _)| !is_replaced(&partition_key(values))) {
            return Err(Error::internal(format!("rows were written to partition {values:?}, which is to be kept")));
        }
        self.remove(is_replaced);
        self.add(written);
        Ok(())
    }

    /// Empties the partitions whose keys it names.
    pub fn remove(&mut self, is_removed: impl Fn(&str) -> bool) {
        for (_, partition) in self.partitions.iter_mut().filter(|(key, _)| is_removed(key)) {
            segments_to_change(partition, &self.table).clear();
        }
    }

    pub fn add(&mut self, written: Written) {
        for (values, segments) in written.partitions {
            let partition = self.partitions.entry(partition_key(&values));
            let partition =
                partition.or_insert_with(|| Arc::new(Partition { values, version: 0, segments: Vec::new() }));
            segments_to_change(partition, &self.table).extend(segments);
        }
        self.leases.push(written.lease);
    }

    /// Segments go by their position among the table's splits. It blocks on the disk.
    pub fn delete_rows(&mut self, mut rows: BTreeMap<usize, RoaringBitmap>) -> Result<()> {
        let folder = self.volume.join(self.table.id.to_string());
        let failed = |cause| {
            let folder = folder.display();
            Error::external(format!("cannot update a delete vector in {folder}: {cause}; check the disk's free space"))
        };
        let (mut first, vectors_before) = (0, self.vector_count);
        for partition in self.partitions.values_mut() {
            let positions = first..first + partition.segments.len();
            first = positions.end;
            if rows.range(positions.clone()).next().is_none() {
                continue;
            }
            let segments = segments_to_change(partition, &self.table);
            for (position, segment) in positions.zip(segments.iter_mut()) {
                let Some(mut deleted) = rows.remove(&position) else { continue };
                if let Some((path, _)) = &segment.delete_vector {
                    deleted |= decode_delete_vector(path, &std::fs::read(self.volume.join(path)).map_err(failed)?)?;
                }
                segment.deleted_rows = deleted.len();
                if segment.live_rows() > 0 {
                    self.vector_count += 1;
                    let (ending, bytes) = delete_vector::encode(&deleted)?;
                    let path = format!("{}/{}.{}.{ending}", self.table.id, self.leases[0].id(), self.vector_count);
                    write_synced(&self.volume.join(&path), &bytes).map_err(failed)?;
                    segment.delete_vector = Some((path, bytes.len() as u64));
                }
            }
            segments.retain(|segment| segment.live_rows() > 0);
        }
        if self.vector_count > vectors_before { sync_folder(&folder).map_err(failed) } else { Ok(()) }
    }

    /// Takes out the segments of changed partitions that are due to be merged, whose rows the caller must add again.
    pub fn take_crowded(&mut self, name: &TableName) -> Option<Arc<dyn TableVersion>> {
        let mut taken = Vec::new();
        for partition in self.partitions.values_mut().filter(|partition| partition.version == self.table.version) {
            let due = crowded(&partition.segments);
            let segments = segments_to_change(partition, &self.table);
            let segments: Vec<Segment> = segments.extract_if(.., |segment| due.contains(&segment.path)).collect();
            if !segments.is_empty() {
                taken.push(Partition { values: partition.values.clone(), version: partition.version, segments });
            }
        }
        taken.first()?;
        let files = TableFiles::of(Arc::new(self.table.clone()), taken.iter(), name, &self.volume);
        Some(Arc::new(NativeVersion::uncommitted(files, Vec::new())))
    }

    /// For reading without a commit. Its new files stay while the result is held.
    pub fn into_version(self, name: &TableName) -> Arc<dyn TableVersion> {
        let partitions = self.partitions.values().map(Arc::as_ref);
        let files = TableFiles::of(Arc::new(self.table), partitions, name, &self.volume);
        Arc::new(NativeVersion::uncommitted(files, self.leases))
    }

    pub fn commit(self, transaction: &mut Transaction) -> Result<()> {
        for (key, partition) in self.partitions.iter().filter(|(_, partition)| partition.version == self.table.version)
        {
            match partition.segments.is_empty() {
                true => transaction.delete::<Partition>(&self.table.record_key(key)),
                false => transaction.put(&self.table.record_key(key), &**partition)?,
            }
        }
        transaction.leases.extend(self.leases);
        self.table.save(transaction)
    }
}

fn segments_to_change<'a>(partition: &'a mut Arc<Partition>, table: &NativeTable) -> &'a mut Vec<Segment> {
    let partition = Arc::make_mut(partition);
    partition.version = table.version;
    &mut partition.segments
}

/// The paths of the segments that are mostly deleted, and in each bucket of the small ones from the largest that the
/// smaller outweigh. So a tablet has a logarithmic number of small segments, and a row is rewritten as rarely.
fn crowded(segments: &[Segment]) -> HashSet<String> {
    let (mut due, mut small): (Vec<_>, Vec<_>) =
        segments.iter().partition(|segment| segment.deleted_rows > segment.live_rows());
    small.retain(|segment| segment.bytes < SEGMENT_BYTES as u64 / 2);
    small.sort_by_key(|segment| (segment.bucket, segment.live_rows()));
    for tablet in small.chunk_by(|left, right| left.bucket == right.bucket) {
        let (mut smaller_rows, mut merged) = (0, 0);
        for (count, segment) in (1..).zip(tablet) {
            if count >= SEGMENTS_PER_MERGE && segment.live_rows() <= smaller_rows {
                merged = count;
            }
            smaller_rows += segment.live_rows();
        }
        due.extend(&tablet[..merged]);
    }
    due.into_iter().map(|segment| segment.path.clone()).collect()
}
