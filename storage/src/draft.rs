//! The next version of a table, before it is committed: segments come and go, and rows are marked as deleted.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use hydrofoil_catalog::{Datum, TableVersion};
use hydrofoil_conf::{Error, Result, TableName};
use roaring::RoaringBitmap;

use crate::version::{NativeVersion, TableFiles};
use crate::{
    NativeTable, NewFiles, Partition, Segment, Snapshot, Transaction, Volumes, Written, due_for_merge, partition_key,
};

/// Its new files are collected if it is dropped. The caller holds the snapshot that keeps the others.
pub struct Draft {
    table: NativeTable,
    volumes: Arc<Volumes>,
    /// By key. One that has been emptied stays, with no segments.
    partitions: BTreeMap<String, Arc<Partition>>,
    /// The first is for delete vectors.
    files: Vec<Arc<NewFiles>>,
}

impl Draft {
    pub(crate) fn new(
        snapshot: &Snapshot,
        mut table: NativeTable,
        volumes: Arc<Volumes>,
        files: Arc<NewFiles>,
    ) -> Result<Self> {
        let partitions =
            table.all_partitions(snapshot)?.into_iter().map(|(key, partition)| (key.to_owned(), partition));
        let partitions = partitions.collect();
        table.version = snapshot.get::<NativeTable>(&table.id.to_string())?.map_or(0, |stored| stored.version) + 1;
        Ok(Self { table, volumes, partitions, files: vec![files] })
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

    /// Empties all partitions but the temporary ones.
    pub fn clear(&mut self) {
        for partition in self.partitions.values_mut().filter(|partition| !self.table.is_set_aside(&partition.values)) {
            segments_to_change(partition, &self.table).clear();
        }
    }

    pub fn add(&mut self, written: Written) {
        for (values, segments) in written.partitions {
            self.segments_mut(&values).extend(segments);
        }
        self.files.push(written.files);
    }

    /// Where its own new files go.
    pub fn files(&self) -> &Arc<NewFiles> {
        &self.files[0]
    }

    pub fn segments(&self, partition: &[Datum]) -> &[Segment] {
        self.partitions.get(&partition_key(partition)).map_or(&[], |partition| &partition.segments)
    }

    /// The caller has the transaction keep the files of any that it adds.
    pub fn segments_mut(&mut self, partition: &[Datum]) -> &mut Vec<Segment> {
        let empty = || Arc::new(Partition { values: partition.to_vec(), version: 0, segments: Vec::new() });
        segments_to_change(self.partitions.entry(partition_key(partition)).or_insert_with(empty), &self.table)
    }

    /// Segments go by their position among the table's splits. It blocks on the disk.
    pub fn delete_rows(&mut self, mut rows: BTreeMap<usize, RoaringBitmap>) -> Result<()> {
        let (mut first, files) = (0, &self.files[0]);
        for partition in self.partitions.values_mut().filter(|partition| !self.table.is_set_aside(&partition.values)) {
            let positions = first..first + partition.segments.len();
            first = positions.end;
            if rows.range(positions.clone()).next().is_none() {
                continue;
            }
            let segments = segments_to_change(partition, &self.table);
            for (position, segment) in positions.zip(segments.iter_mut()) {
                let Some(deleted) = rows.remove(&position) else { continue };
                files.set_deleted_rows(segment, &(deleted | files.deleted_rows(segment)?))?;
            }
            segments.retain(|segment| segment.live_rows() > 0);
        }
        Ok(())
    }

    /// Takes out the segments of changed partitions that are due to be merged, whose rows the caller must add again.
    pub fn take_crowded(&mut self, name: &TableName) -> Result<Option<Arc<dyn TableVersion>>> {
        let mut taken = Vec::new();
        for partition in self.partitions.values_mut().filter(|partition| partition.version == self.table.version) {
            let due = crowded(&partition.segments);
            let segments = segments_to_change(partition, &self.table);
            let segments: Vec<Segment> = segments.extract_if(.., |segment| due.contains(&segment.path)).collect();
            if !segments.is_empty() {
                taken.push(Partition { values: partition.values.clone(), version: partition.version, segments });
            }
        }
        if taken.is_empty() {
            return Ok(None);
        }
        let files = TableFiles::of(Arc::new(self.table.clone()), taken.iter(), name, &self.volumes)?;
        Ok(Some(Arc::new(NativeVersion::uncommitted(files, Vec::new()))))
    }

    /// For reading without a commit. Its new files stay while the result is held.
    pub fn into_version(self, name: &TableName) -> Result<Arc<dyn TableVersion>> {
        let partitions = self.partitions.values().map(Arc::as_ref);
        let files = TableFiles::of(Arc::new(self.table), partitions, name, &self.volumes)?;
        Ok(Arc::new(NativeVersion::uncommitted(files, self.files)))
    }

    pub fn commit(self, transaction: &mut Transaction) -> Result<()> {
        for (key, partition) in self.partitions.iter().filter(|(_, partition)| partition.version == self.table.version)
        {
            match partition.segments.is_empty() {
                true => transaction.delete::<Partition>(&self.table.record_key(key)),
                false => transaction.put(&self.table.record_key(key), &**partition)?,
            }
        }
        self.files.into_iter().for_each(|files| transaction.keep(files));
        self.table.save(transaction)
    }
}

fn segments_to_change<'a>(partition: &'a mut Arc<Partition>, table: &NativeTable) -> &'a mut Vec<Segment> {
    let partition = Arc::make_mut(partition);
    partition.version = table.version;
    &mut partition.segments
}

fn crowded(segments: &[Segment]) -> HashSet<String> {
    let mut segments = Vec::from_iter(segments);
    segments.sort_by_key(|segment| segment.bucket);
    let tablets = segments.chunk_by(|left, right| left.bucket == right.bucket);
    tablets.flat_map(|tablet| due_for_merge(tablet, u64::MAX, false)).map(|segment| segment.path.clone()).collect()
}
