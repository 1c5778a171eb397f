//! A Hudi file slice with logs: the row groups of the base file, and then those of each data block.
//!
//! A merge keeps one whole row of each key, so it only has to say which rows lost, and they count as deleted. Filters
//! and statistics therefore never change which row wins, and cached columns outlive the commits that follow. Only a
//! partial update that wins needs more: the rows that give it its other columns.

mod avro_block;
mod delete_block;
mod merge;
mod partial;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::arrow::array::new_null_array;
use datafusion::arrow::datatypes::{Field, FieldRef};
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::memory_pool::MemoryPool;
use hydrofoil_cache::{DecodedCache, DecodedKey, FileKey};
use hydrofoil_catalog::{BlockKind, ColumnBounds, FileAccess, FileSlice, LogBlock, Split, parquet_split};
use hydrofoil_conf::{Error, Result};
use roaring::RoaringBitmap;
use tokio::sync::OnceCell;

use self::avro_block::AvroBlock;
use self::merge::Outcome;
use super::Scan;
use super::open_file::RowGroups;
use super::packed::Packed;
use super::parquet_file::{BATCH_ROWS, Chunk, ParquetFile, RowGroup, memory_bytes};

pub(super) struct MergedSlice {
    split: Arc<Split>,
    parts: Arc<Parts>,
    outcome: OnceCell<Arc<Outcome>>,
}

/// The rows before the merge, numbered from the base file's first to the last block's last.
struct Parts {
    slice: Arc<FileSlice>,
    files: Arc<dyn FileAccess>,
    cache: Arc<DecodedCache>,
    memory: Arc<dyn MemoryPool>,
    row_groups: Vec<RowGroup>,
    /// One for each of `row_groups`.
    sources: Vec<Source>,
    base_groups: Range<usize>,
    /// One for each block of the slice. A delete block has no row groups.
    block_groups: Vec<Range<usize>>,
}

enum Source {
    Parquet { file: ParquetFile, group: usize },
    Avro(AvroBlock),
}

impl MergedSlice {
    pub async fn open(scan: &Scan, split: &Arc<Split>, slice: &Arc<FileSlice>) -> Result<Self> {
        let Scan { files, cache, memory, .. } = scan;
        let mut parts = Parts {
            slice: Arc::clone(slice),
            files: Arc::clone(files),
            cache: Arc::clone(cache),
            memory: Arc::clone(memory),
            row_groups: Vec::new(),
            sources: Vec::new(),
            base_groups: 0..0,
            block_groups: Vec::new(),
        };
        if slice.has_base {
            let base = ParquetFile::open(&Arc::new(parquet_split(split.file.clone())), files, cache).await?;
            parts.add_parquet(&base, true);
            parts.base_groups.end = parts.sources.len();
        }
        for block in &slice.blocks {
            let first = parts.sources.len();
            match &block.kind {
                BlockKind::Avro { schema, records } => {
                    let source = Source::Avro(AvroBlock::new(block, schema.clone(), *records as usize));
                    parts.add(source, 0, *records as usize);
                }
                BlockKind::Parquet => parts.add_parquet(&Embedded::open(block, files, cache).await?, false),
                BlockKind::Delete => {}
            }
            parts.block_groups.push(first..parts.sources.len());
        }
        if u32::try_from(parts.row_count()).is_err() {
            return Err(Error::unsupported(format!(
                "{} and its logs have over {} rows, which is not supported; compact the table",
                split.file,
                u32::MAX
            )));
        }
        Ok(Self { split: Arc::clone(split), parts: Arc::new(parts), outcome: OnceCell::new() })
    }

    async fn outcome(&self) -> Result<&Arc<Outcome>> {
        self.outcome.get_or_try_init(|| self.merge()).await
    }

    fn outcome_key(&self) -> DecodedKey {
        let ordering = self.parts.slice.event_time.as_ref().map(|time| time.column.data_type());
        DecodedKey::new((&self.split.file, self.split.identity(), ordering))
    }

    async fn merge(&self) -> Result<Arc<Outcome>> {
        let (parts, key) = (Arc::clone(&self.parts), self.outcome_key());
        if let Some(outcome) = parts.cache.get(key) {
            return Ok(outcome);
        }
        // A task of its own, because other morsels wait for this merge even while nobody reads this one.
        let task = SpawnedTask::spawn(async move {
            let load = async {
                let outcome = merge::outcome(&parts).await?;
                let bytes = outcome.bytes();
                Ok::<_, Error>((outcome, bytes))
            };
            parts.cache.get_or_load(key, load).await
        });
        task.await.map_err(Error::internal)?
    }

    /// A column that the row group's partial updates leave out.
    async fn filled(&self, group: usize, field: &FieldRef) -> Result<Chunk> {
        let has_default = self.parts.slice.defaulted.contains(field.name());
        let key = DecodedKey::new((self.outcome_key(), group, field.name(), field.data_type(), has_default));
        if let Some(chunk) = self.parts.cache.get(key) {
            return Ok(chunk);
        }
        let arrays = partial::fill(&self.parts, self.outcome().await?, group, field).await?;
        let bytes = memory_bytes(&arrays);
        Ok(self.parts.cache.insert(key, arrays, bytes))
    }
}

#[async_trait]
impl RowGroups for MergedSlice {
    fn split(&self) -> &Arc<Split> {
        &self.split
    }

    fn row_groups(&self) -> &[RowGroup] {
        &self.parts.row_groups
    }

    fn bounds(&self, group: usize, field: &Field) -> ColumnBounds {
        match &self.parts.sources[group] {
            Source::Parquet { file, group: own } if !self.parts.omits(group, field) => file.bounds(*own, field),
            _ => ColumnBounds::default(),
        }
    }

    async fn deleted_rows(&self) -> Result<Vec<Arc<RoaringBitmap>>> {
        Ok(vec![Arc::clone(&self.outcome().await?.losers)])
    }

    async fn columns(&self, group: usize, wanted: &[(usize, &FieldRef)]) -> Result<Vec<Chunk>> {
        let fields: Vec<&FieldRef> = wanted.iter().map(|(_, field)| *field).collect();
        let mut chunks = self.parts.columns(group, &fields).await?;
        for (chunk, field) in chunks.iter_mut().zip(fields) {
            if self.parts.omits(group, field) {
                *chunk = self.filled(group, field).await?;
            }
        }
        Ok(chunks)
    }
}

impl Parts {
    fn row_count(&self) -> usize {
        self.row_groups.last().map_or(0, |group| group.rows.end)
    }

    fn add(&mut self, source: Source, first_byte: u64, rows: usize) {
        let first_row = self.row_count();
        self.row_groups.push(RowGroup { first_byte, rows: first_row..first_row.saturating_add(rows) });
        self.sources.push(source);
    }

    /// Morsels divide the base file's bytes, and the first of them takes the logs.
    fn add_parquet(&mut self, file: &ParquetFile, is_base: bool) {
        for (group, place) in file.row_groups().iter().enumerate() {
            let first_byte = if is_base { place.first_byte } else { 0 };
            self.add(Source::Parquet { file: file.clone(), group }, first_byte, place.rows.len());
        }
    }

    fn omits(&self, group: usize, field: &Field) -> bool {
        let block = self.block_groups.partition_point(|groups| groups.end <= group);
        !self.base_groups.contains(&group) && self.slice.blocks[block].omits(field.name())
    }

    /// As they are stored. One that the rows lack is NULL.
    async fn columns(&self, group: usize, fields: &[&FieldRef]) -> Result<Vec<Chunk>> {
        let rows = self.row_groups[group].rows.len();
        let (file, group) = match &self.sources[group] {
            Source::Avro(block) => return block.columns(fields, self).await,
            Source::Parquet { file, group } => (file, *group),
        };
        let positions = fields.iter().map(|field| file.position_of(field)).collect::<Result<Vec<_>>>()?;
        let stored: Vec<_> = positions.iter().zip(fields).filter_map(|(at, field)| Some(((*at)?, *field))).collect();
        let mut stored = file.columns(group, &stored).await?.into_iter();
        let chunk = |(position, field): (&Option<usize>, &&FieldRef)| {
            position.and_then(|_| stored.next()).unwrap_or_else(|| nulls(field, rows))
        };
        Ok(positions.iter().zip(fields).map(chunk).collect())
    }
}

fn nulls(field: &Field, rows: usize) -> Chunk {
    let longest = new_null_array(field.data_type(), rows.min(BATCH_ROWS));
    let array = |first: usize| Packed::plain(longest.slice(0, BATCH_ROWS.min(rows - first)));
    Arc::new((0..rows).step_by(BATCH_ROWS).map(array).collect())
}

/// Shows a Parquet block as a file.
#[derive(Debug)]
struct Embedded {
    block: LogBlock,
    files: Arc<dyn FileAccess>,
}

impl Embedded {
    async fn open(block: &LogBlock, files: &Arc<dyn FileAccess>, cache: &Arc<DecodedCache>) -> Result<ParquetFile> {
        let LogBlock { file, content, .. } = block;
        let path = format!("{} (from byte {})", file.path, content.start).into();
        let file = FileKey { path, size: content.end - content.start, ..file.clone() };
        let files: Arc<dyn FileAccess> = Arc::new(Self { block: block.clone(), files: Arc::clone(files) });
        ParquetFile::open(&Arc::new(parquet_split(file)), &files, cache).await
    }
}

#[async_trait]
impl FileAccess for Embedded {
    async fn read(&self, _: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let offset = self.block.content.start;
        let ranges: Vec<_> = ranges.iter().map(|range| offset + range.start..offset + range.end).collect();
        self.files.read(&self.block.file, &ranges).await
    }
}

fn damaged(file: &FileKey, cause: impl std::fmt::Display) -> Error {
    Error::external(format!("the Hudi log {file} is damaged: {cause}; restore it, or roll its commit back"))
}
