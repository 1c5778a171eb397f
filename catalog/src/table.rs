//! Every table is a versioned set of immutable files.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Field, SchemaRef};
use async_trait::async_trait;
use bytes::Bytes;
use hydrofoil_cache::{CacheUsage, FileKey};
use hydrofoil_conf::{AsOf, Error, ForeignView, Optimizations, Result, TableName};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use crate::{Changes, Colocation, HUDI_RECORD_KEY, HistoryMark, Predicate, Pruned, RemoteTable, Split, StoreRecipe};

/// The zone in the type of a column whose files each hold either instants or wall-clock times, as those under Hive's
/// `timestamp` do. It is read as a column of instants, in which the scan marks the wall-clock times.
pub const EITHER_TIME_ZONE: &str = "+00:00";

#[async_trait]
pub trait Table: Debug + Send + Sync {
    /// Asks the source of truth for the current version. When nothing has changed, this is one cheap probe.
    async fn current_version(&self) -> Result<Arc<dyn TableVersion>>;
}

/// One version of a table. Its answers never change, so holding it pins the table for a statement.
#[async_trait]
pub trait TableVersion: Debug + Send + Sync {
    fn info(&self) -> &Arc<TableInfo>;

    /// Async because a Hive table in a metastore is pinned partition by partition, and this lists them all.
    async fn id(&self) -> Result<VersionId>;

    /// The splits that may hold a row matching `predicate`, in a stable order.
    async fn splits(&self, predicate: &Predicate) -> Result<Vec<Arc<Split>>>;

    /// In place of `splits`, for a native table.
    fn pruned(&self, _: &Predicate, _: Optimizations) -> Option<Pruned> {
        None
    }

    /// Set only if it can be [`pruned`](Self::pruned).
    fn colocation(&self) -> Option<Colocation> {
        None
    }

    /// How many splits there are in all, if that is known without listing them.
    fn split_count(&self) -> Option<usize> {
        None
    }

    /// Reads the files that this version's splits name.
    fn files(&self) -> Arc<dyn FileAccess>;

    /// Set for a table whose rows another database returns. It has no splits.
    fn remote(&self) -> Option<&RemoteTable> {
        None
    }

    /// Set for a view in a metastore. It has no splits.
    fn view(&self) -> Option<&Arc<ForeignView>> {
        None
    }

    /// Another version of the table, as this one's history has it.
    async fn past(&self, _: &AsOf) -> Result<Arc<dyn TableVersion>> {
        let format = self.info().format;
        Err(Error::unsupported(format!("past versions of {format:?} tables are not supported; leave out AS OF")))
    }

    /// `None` for a table without a history.
    fn history_mark(&self) -> Option<HistoryMark> {
        None
    }

    /// `earlier` is every split of an earlier version of the same table and schema, and `mark` is its place.
    ///
    /// Commits that only moved rows are left out while the history shows them. Without a mark, this is the plain
    /// difference: a caller passes none if it reads a column that [`TableInfo::is_changed_by_compaction`].
    async fn changes_since(&self, earlier: &[Arc<Split>], _mark: Option<&HistoryMark>) -> Result<Changes> {
        Ok(Changes::between(earlier, &self.splits(&Predicate::Always).await?))
    }
}

#[async_trait]
pub trait FileAccess: Debug + Send + Sync {
    /// One buffer for each range. Errors name the file.
    async fn read(&self, file: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>>;

    /// As `read`, noting how many bytes the byte cache held and how many came from the store.
    async fn read_metered(&self, file: &FileKey, ranges: &[Range<u64>], usage: &CacheUsage) -> Result<Vec<Bytes>> {
        let buffers = self.read(file, ranges).await?;
        usage.note_miss(buffers.iter().map(|buffer| buffer.len() as u64).sum());
        Ok(buffers)
    }

    /// Whether what is read may be kept for later statements.
    fn may_be_cached(&self) -> bool {
        true
    }

    /// How another process can read the same remote files by itself, if it can.
    fn recipe(&self) -> Option<&StoreRecipe> {
        None
    }

    /// The ids of the workers whose disks should have the file, of which there are so many `copies`.
    fn holders(&self, _: &FileKey, _copies: usize) -> Vec<u64> {
        Vec::new()
    }

    /// The size that the file has, where a table's metadata may record another or none.
    async fn size(&self, file: &FileKey) -> Result<u64> {
        Ok(file.size)
    }
}

/// `bytes` are the ranges end to end. `None` if they are more or fewer.
pub fn cut_into_ranges(mut bytes: Bytes, ranges: &[Range<u64>]) -> Option<Vec<Bytes>> {
    let lengths = ranges.iter().map(|range| range.end.saturating_sub(range.start) as usize);
    (lengths.clone().sum::<usize>() == bytes.len()).then(|| lengths.map(|length| bytes.split_to(length)).collect())
}

/// Of a remote table or a view.
#[derive(Debug)]
pub(crate) struct NoFiles;

#[async_trait]
impl FileAccess for NoFiles {
    async fn read(&self, file: &FileKey, _: &[Range<u64>]) -> Result<Vec<Bytes>> {
        Err(Error::internal(format!("{file} was read through a table that has no files")))
    }

    fn may_be_cached(&self) -> bool {
        false
    }
}

/// Equal ids mean the same table with the same schema and rows. Ids have no order: a rollback moves time backwards.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct VersionId(pub u128);

#[derive(Debug, Clone, PartialEq)]
pub struct TableInfo {
    pub name: TableName,
    pub format: TableFormat,
    /// Uses only these types: `Boolean`, `Int8` to `Int64`, `Float32`, `Float64`, `Decimal128`, `Utf8View`,
    /// `BinaryView`, `Date32`, `Time64(µs)`, `Timestamp(µs, None)` for a wall-clock time, `Timestamp(µs, "UTC")`
    /// for an instant (or [`EITHER_TIME_ZONE`]), and `List`, `Map` and `Struct` of them. Fields carry a [`field_id`] where the format has one.
    pub schema: SchemaRef,
    /// As `SHOW CREATE TABLE` lists them, such as `region` or `month(ts)`.
    pub partitioning: Vec<String>,
    pub location: String,
}

impl TableInfo {
    /// False if nothing shows whether its rows have changed. What is built from such a table is never known to be fresh.
    pub fn has_versions(&self) -> bool {
        self.format != TableFormat::Mysql
    }

    /// Whether the column says where or when a row was written, so that moving the row can change it.
    pub fn is_changed_by_compaction(&self, column: &str) -> bool {
        self.format == TableFormat::Hudi && column.starts_with("_hoodie_") && column != HUDI_RECORD_KEY
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TableFormat {
    Hive,
    Iceberg,
    Delta,
    Hudi,
    Mysql,
    Native,
}

pub fn field_id(field: &Field) -> Option<i32> {
    field.metadata().get(PARQUET_FIELD_ID_META_KEY)?.parse().ok()
}

pub fn with_field_id(mut field: Field, id: i32) -> Field {
    field.metadata_mut().insert(PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string());
    field
}
