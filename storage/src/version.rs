//! A native table behind the table trait.

use std::sync::Arc;

use async_trait::async_trait;
use hydrofoil_catalog::{
    Changes, Colocation, ColumnBinding, Compaction, Deletes, FileAccess, FileFormat, HistoryMark, Move, Predicate,
    Pruned, SegmentIndexFile, Split, TableFormat, TableInfo, TableVersion, VersionId,
};
use hydrofoil_conf::{Optimizations, Result, TableName};

use crate::pruning::Tablets;
use crate::volumes::Opened;
use crate::{Merge, Merges, NativeTable, NewFiles, Partition, Segment, Snapshot, Volumes};

#[derive(Debug)]
pub(crate) struct NativeVersion {
    files: Arc<TableFiles>,
    id: VersionId,
    /// These two keep its files.
    snapshot: Option<Arc<Snapshot>>,
    _new_files: Vec<Arc<NewFiles>>,
}

/// The splits of one version. Unlike the version, holding them keeps no file.
#[derive(Debug)]
pub(crate) struct TableFiles {
    info: Arc<TableInfo>,
    table: Arc<NativeTable>,
    revision: Option<i64>,
    volumes: Arc<Volumes>,
    tablets: Tablets,
}

impl NativeVersion {
    pub fn new(files: Arc<TableFiles>, snapshot: Arc<Snapshot>) -> Self {
        let id = VersionId(u128::from(files.table.id) << 64 | u128::from(files.table.version));
        Self { files, id, snapshot: Some(snapshot), _new_files: Vec::new() }
    }

    /// One that no commit names. It keeps only the new files.
    pub fn uncommitted(files: TableFiles, new_files: Vec<Arc<NewFiles>>) -> Self {
        Self {
            files: Arc::new(files),
            id: VersionId(uuid::Uuid::new_v4().as_u128()),
            snapshot: None,
            _new_files: new_files,
        }
    }
}

#[async_trait]
impl TableVersion for NativeVersion {
    fn info(&self) -> &Arc<TableInfo> {
        &self.files.info
    }

    async fn id(&self) -> Result<VersionId> {
        Ok(self.id)
    }

    async fn splits(&self, predicate: &Predicate) -> Result<Vec<Arc<Split>>> {
        Ok(self.files.tablets.prune(predicate, Optimizations::default()).splits)
    }

    fn pruned(&self, predicate: &Predicate, enabled: Optimizations) -> Option<Pruned> {
        Some(self.files.tablets.prune(predicate, enabled))
    }

    fn colocation(&self) -> Option<Colocation> {
        self.files.table.colocation()
    }

    fn files(&self) -> Arc<dyn FileAccess> {
        self.files.volumes.files()
    }

    /// A merge counts only if it took one of the earlier splits, so no mark is needed.
    async fn changes_since(&self, earlier: &[Arc<Split>], _: Option<&HistoryMark>) -> Result<Changes> {
        let changes = Changes::between(earlier, &self.splits(&Predicate::Always).await?);
        Ok(match self.snapshot.as_ref().filter(|_| !changes.removed.is_empty()) {
            Some(snapshot) => changes.without(self.files.compactions(snapshot)),
            None => changes,
        })
    }
}

impl TableFiles {
    pub fn new(
        snapshot: &Snapshot,
        id: u64,
        name: &TableName,
        revision: Option<i64>,
        volumes: &Arc<Volumes>,
    ) -> Result<Self> {
        let table = NativeTable::get(snapshot, id)?;
        let partitions = table.partitions(snapshot)?;
        Ok(Self { revision, ..Self::of(table, partitions.iter().map(|(_, partition)| &**partition), name, volumes)? })
    }

    pub fn of<'a>(
        table: Arc<NativeTable>,
        partitions: impl Iterator<Item = &'a Partition>,
        name: &TableName,
        volumes: &Arc<Volumes>,
    ) -> Result<Self> {
        let opened = volumes.opened()?;
        let (mut tablets, binding) = (Tablets::new(&table), table.binding());
        for partition in partitions {
            let label: Arc<str> = table.partition_name(&partition.values).into();
            let is_cached = table.tier_of(&partition.values).is_cached;
            let split = |segment| split(&table, &binding, (&opened, is_cached), &label, segment).map(Arc::new);
            tablets.add(partition, partition.segments.iter().map(split).collect::<Result<Vec<_>>>()?.into_iter());
        }
        let info = TableInfo {
            name: name.clone(),
            format: TableFormat::Native,
            schema: table.schema(),
            partitioning: Vec::new(),
            location: volumes.location_of(table.id),
        };
        Ok(Self { info: Arc::new(info), table, revision: None, volumes: Arc::clone(volumes), tablets })
    }

    fn compactions(&self, snapshot: &Snapshot) -> Result<Vec<Compaction>> {
        let splits = |merge: &Merge, segments: &[Segment]| -> Result<Vec<_>> {
            let partition = Partition { values: merge.partition.clone(), version: 0, segments: segments.to_vec() };
            let files = Self::of(Arc::clone(&self.table), [&partition].into_iter(), &self.info.name, &self.volumes)?;
            Ok(files.tablets.prune(&Predicate::Always, Optimizations::default()).splits)
        };
        let moved = |merge: &Merge| Ok(Move::new(&splits(merge, &merge.before)?, &splits(merge, &merge.after)?));
        Merges::of_table(snapshot, self.table.id)?
            .iter()
            .map(|(_, merges)| merges.0.iter().map(moved).collect())
            .collect()
    }

    pub fn describes(&self, name: &TableName, revision: Option<i64>) -> bool {
        self.revision == revision && self.info.name == *name
    }
}

/// The small files beside a segment are cached in any case.
fn split(
    table: &NativeTable,
    binding: &ColumnBinding,
    (volumes, is_cached): (&Opened, bool),
    partition: &Arc<str>,
    segment: &Segment,
) -> Result<Split> {
    let vector = segment.delete_vector.as_ref().map(|(path, size)| volumes.key(path, *size, true));
    let bounds = |id| segment.bounds.iter().find(|(column, _)| *column == id).map(|(_, bounds)| bounds.clone());
    Ok(Split {
        file: volumes.key(&segment.path, segment.bytes, is_cached)?,
        format: FileFormat::Parquet,
        partition: Arc::clone(partition),
        constants: Vec::new(),
        row_count: Some(segment.rows),
        bounds: table.columns.iter().map(|column| bounds(column.id).unwrap_or_default()).collect(),
        binding: binding.clone(),
        deletes: Vec::from_iter(vector.transpose()?.map(Deletes::Bitmap)),
        index: Some(SegmentIndexFile {
            file: volumes.key(&segment.index_path(), segment.index_bytes, true)?,
            sort_key: table.positions(&segment.sort_key).into(),
        }),
    })
}
