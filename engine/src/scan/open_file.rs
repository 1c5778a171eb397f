//! A split, opened: row groups with bounds and packed columns, whatever the file's format.
//!
//! Pruning, filters, deletes and sampling are the reader's. A format only says where rows are, and decodes them.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Field, FieldRef};
use futures::stream::BoxStream;
use hydrofoil_cache::DecodedCache;
use hydrofoil_catalog::{ColumnBounds, FileAccess, FileFormat, Predicate, Split};
use hydrofoil_conf::Result;
use roaring::RoaringBitmap;

use super::Scan;
use super::deletes::DeleteReader;
use super::description::Morsel;
use super::hudi::MergedSlice;
use super::orc::OrcFile;
use super::parquet_file::{Chunk, ParquetFile, RowGroup};

/// Parquet is named, and not one more [`RowGroups`], so that reading it boxes no future.
#[derive(Clone)]
pub(super) enum OpenFile {
    Parquet(ParquetFile),
    Other(Arc<dyn RowGroups>),
}

/// A split that is not simply one Parquet file. It may hold only the row groups of the morsel that it was opened for.
#[async_trait]
pub(super) trait RowGroups: Send + Sync {
    fn split(&self) -> &Arc<Split>;

    /// In order. A morsel reads those whose `first_byte` it contains.
    fn row_groups(&self) -> &[RowGroup];

    /// What `columns` calls the table's column number `column`; `None` if no row has it.
    fn position_of(&self, column: usize, _field: &Field) -> Result<Option<usize>> {
        Ok(Some(column))
    }

    fn bounds(&self, _group: usize, _field: &Field) -> ColumnBounds {
        ColumnBounds::default()
    }

    /// Numbered as `row_groups` numbers rows.
    async fn deleted_rows(&self) -> Result<Vec<Arc<RoaringBitmap>>> {
        Ok(Vec::new())
    }

    /// One chunk for each wanted position, of that field's type, cut into arrays of `BATCH_ROWS`.
    async fn columns(&self, group: usize, wanted: &[(usize, &FieldRef)]) -> Result<Vec<Chunk>>;

    /// Of the whole split, and before deletes. It is exact for a columnar file.
    fn estimated_rows(&self) -> usize {
        self.row_groups().last().map_or(0, |group| group.rows.end)
    }

    /// The rest of the morsel, if it is too large to hold at once. Each part has one row group, and all of it is read.
    fn later_parts(&self) -> Option<BoxStream<'static, Result<Arc<dyn RowGroups>>>> {
        None
    }
}

impl OpenFile {
    pub async fn open(scan: &Scan, morsel: &Morsel) -> Result<Self> {
        if let FileFormat::Rows(format) = &morsel.split.format {
            return Box::pin(super::rows::open(scan, morsel, format)).await.map(Self::Other);
        }
        if let FileFormat::HudiSlice(slice) = &morsel.split.format {
            let slice = Box::pin(MergedSlice::open(scan, &morsel.split, slice)).await?;
            return Ok(Self::Other(Arc::new(slice)));
        }
        Self::columnar(&morsel.split, &scan.files, &scan.cache).await
    }

    /// A whole Parquet or ORC file. Only these have deletes, or hold them.
    pub async fn columnar(split: &Arc<Split>, files: &Arc<dyn FileAccess>, cache: &Arc<DecodedCache>) -> Result<Self> {
        if let FileFormat::Orc(_) = split.format {
            return Ok(Self::Other(Arc::new(Box::pin(OrcFile::open(split, files, cache)).await?)));
        }
        Ok(Self::Parquet(ParquetFile::open(split, files, cache).await?))
    }

    pub fn split(&self) -> &Arc<Split> {
        match self {
            Self::Parquet(file) => &file.split,
            Self::Other(file) => file.split(),
        }
    }

    pub fn row_groups(&self) -> &[RowGroup] {
        match self {
            Self::Parquet(file) => file.row_groups(),
            Self::Other(file) => file.row_groups(),
        }
    }

    pub fn estimated_rows(&self) -> usize {
        match self {
            Self::Parquet(file) => file.row_count(),
            Self::Other(file) => file.estimated_rows(),
        }
    }

    /// Ordered ranges that hold every row matching `predicate`.
    pub fn matching_rows(&self, predicate: &Predicate) -> Vec<Range<usize>> {
        match self {
            Self::Parquet(file) => file.matching_rows(predicate),
            Self::Other(_) => std::iter::once(0..usize::MAX).collect(),
        }
    }

    pub fn position_of(&self, column: usize, field: &Field) -> Result<Option<usize>> {
        match self {
            Self::Parquet(file) => file.position_of(field),
            Self::Other(file) => file.position_of(column, field),
        }
    }

    /// In a [`Self::columnar`] file, which also has fields that are no column of the table.
    pub fn position_of_field(&self, field: &Field) -> Result<Option<usize>> {
        self.position_of(usize::MAX, field)
    }

    pub fn bounds(&self, group: usize, field: &Field) -> ColumnBounds {
        match self {
            Self::Parquet(file) => file.bounds(group, field),
            Self::Other(file) => file.bounds(group, field),
        }
    }

    pub async fn deleted_rows(&self, group: usize, deletes: &DeleteReader) -> Result<Vec<Arc<RoaringBitmap>>> {
        match self {
            Self::Other(file) if file.split().deletes.is_empty() => file.deleted_rows().await,
            _ => deletes.rows(self, group).await,
        }
    }

    pub async fn columns(&self, group: usize, wanted: &[(usize, &FieldRef)]) -> Result<Vec<Chunk>> {
        match self {
            Self::Parquet(file) => file.columns(group, wanted).await,
            Self::Other(file) => file.columns(group, wanted).await,
        }
    }
}
