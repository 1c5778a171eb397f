//! A native table behind the table trait.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_catalog::{
    Changes, Colocation, ColumnBinding, Compaction, Deletes, FileAccess, FileFormat, HistoryMark, LocalFiles, Move,
    Predicate, Pruned, SegmentIndexFile, Split, TableFormat, TableInfo, TableVersion, VersionId,
};
use hydrofoil_conf::{Optimizations, Result, TableName};

use crate::pruning::Tablets;
use crate::{Merge, Merges, NativeTable, NewFiles, Partition, Segment, Snapshot};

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
    volume: PathBuf,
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
        Arc::new(LocalFiles)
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
    pub fn new(snapshot: &Snapshot, id: u64, name: &TableName, revision: Option<i64>, volume: &Path) -> Result<Self> {
        let table = NativeTable::get(snapshot, id)?;
        let partitions = table.partitions(snapshot)?;
        Ok(Self { revision, ..Self::of(table, partitions.iter().map(|(_, partition)| &**partition), name, volume) })
    }

    pub fn of<'a>(
        table: Arc<NativeTable>,
        partitions: impl Iterator<Item = &'a Partition>,
        name: &TableName,
        volume: &Path,
    ) -> Self {
        let volume = volume.to_string_lossy();
        let (mut tablets, binding) = (Tablets::new(&table), table.binding());
        for partition in partitions {
            let label: Arc<str> = table.partition_name(&partition.values).into();
            let split = |segment: &Segment| Arc::new(split(&table, &binding, &volume, &label, segment));
            tablets.add(partition, partition.segments.iter().map(split));
        }
        let info = TableInfo {
            name: name.clone(),
            format: TableFormat::Native,
            schema: table.schema(),
            partitioning: Vec::new(),
            location: format!("{volume}/{}", table.id),
        };
        Self { info: Arc::new(info), table, revision: None, volume: volume.as_ref().into(), tablets }
    }

    fn compactions(&self, snapshot: &Snapshot) -> Result<Vec<Compaction>> {
        let splits = |merge: &Merge, segments: &[Segment]| -> Result<Vec<_>> {
            let partition = Partition { values: merge.partition.clone(), version: 0, segments: segments.to_vec() };
            let files = Self::of(Arc::clone(&self.table), [&partition].into_iter(), &self.info.name, &self.volume);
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

fn split(table: &NativeTable, binding: &ColumnBinding, volume: &str, partition: &Arc<str>, segment: &Segment) -> Split {
    let file = |path: &str, size| FileKey {
        scope: "".into(),
        store: "file://".into(),
        path: format!("{}/{path}", volume.trim_start_matches('/')).into(),
        size,
        tag: FileTag::Unique(path.into()),
    };
    let bounds = |id| segment.bounds.iter().find(|(column, _)| *column == id).map(|(_, bounds)| bounds.clone());
    Split {
        file: file(&segment.path, segment.bytes),
        format: FileFormat::Parquet,
        partition: Arc::clone(partition),
        constants: Vec::new(),
        row_count: Some(segment.rows),
        bounds: table.columns.iter().map(|column| bounds(column.id).unwrap_or_default()).collect(),
        binding: binding.clone(),
        deletes: segment.delete_vector.iter().map(|(path, size)| Deletes::Bitmap(file(path, *size))).collect(),
        index: Some(SegmentIndexFile {
            file: file(&segment.index_path(), segment.index_bytes),
            sort_key: table.positions(&segment.sort_key).into(),
        }),
    }
}
