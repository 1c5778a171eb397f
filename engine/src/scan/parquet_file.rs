//! One Parquet file behind the decoded cache. Columns are cached whole, before deletes and filters.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayData};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, TimeUnit};
use datafusion::datasource::physical_plan::parquet::Int96Coercer;
use hydrofoil_cache::{DecodedCache, DecodedKey, FileKey, FileTag};
use hydrofoil_catalog::{ColumnBinding, ColumnBounds, FileAccess, Predicate, Split, WriterClock, field_id};
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::{IndexBlock, IndexKind, SegmentIndex, row_group_bounds};
use parquet::DecodeResult;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::push_decoder::ParquetPushDecoderBuilder;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{FileMetaData, FooterTail, ParquetMetaData, ParquetMetaDataReader};

use super::conform::conform;
use super::legacy_time::{correct_bounds, corrected_parquet};
use super::nanoseconds;
use super::packed::Packed;
use super::parquet_pages::{decode_flat, is_stored_as};

/// Cached columns are cut into arrays of this many rows.
pub(crate) const BATCH_ROWS: usize = 8192;

pub(super) type Chunk = Arc<Vec<Packed>>;

#[derive(Clone)]
pub(super) struct ParquetFile {
    pub split: Arc<Split>,
    key: DecodedKey,
    footer: Arc<Footer>,
    files: Arc<dyn FileAccess>,
    cache: Arc<DecodedCache>,
}

struct Footer {
    /// With the size that it really has.
    file: FileKey,
    metadata: ArrowReaderMetadata,
    /// The Parquet columns under each top-level field.
    leaves: Vec<Range<usize>>,
    /// Of each top-level field. A native segment's columns are found by these alone.
    field_ids: Vec<Option<i32>>,
    row_groups: Vec<RowGroup>,
    index: Option<SegmentIndex>,
    clock: WriterClock,
}

pub(super) struct RowGroup {
    pub first_byte: u64,
    pub rows: Range<usize>,
}

impl ParquetFile {
    pub async fn open(split: &Arc<Split>, files: &Arc<dyn FileAccess>, cache: &Arc<DecodedCache>) -> Result<Self> {
        let key = DecodedKey::new(&split.file);
        let footer = match cache.get(key) {
            Some(footer) => footer,
            None => {
                let footer =
                    Box::pin(with_real_size(&split.file, &**files, |file| Footer::read(file, split, &**files))).await?;
                let bytes = footer.metadata.metadata().memory_size()
                    + footer.index.as_ref().map_or(0, SegmentIndex::memory_bytes);
                cache.insert(key, footer, bytes)
            }
        };
        Ok(Self { split: Arc::clone(split), key, footer, files: Arc::clone(files), cache: Arc::clone(cache) })
    }

    pub fn row_groups(&self) -> &[RowGroup] {
        &self.footer.row_groups
    }

    pub fn row_count(&self) -> usize {
        self.row_groups().last().map_or(0, |group| group.rows.end)
    }

    /// Ordered ranges that hold every row matching `predicate`: all rows, unless the file has a sort-key index.
    pub fn matching_rows(&self, predicate: &Predicate) -> Vec<Range<usize>> {
        match self.footer.index.as_ref().zip(self.split.index.as_ref()) {
            Some((index, sidecar)) => index.matching_rows(&sidecar.sort_key, predicate),
            None => std::iter::once(0..self.row_count()).collect(),
        }
    }

    pub fn has_index_blocks(&self) -> bool {
        self.footer.index.as_ref().is_some_and(|index| !index.places.is_empty())
    }

    /// `None` if the segment has no such index on the column with that id.
    pub async fn index_block(&self, kind: IndexKind, column: i32, group: usize) -> Result<Option<Arc<IndexBlock>>> {
        let mut places = self.footer.index.iter().flat_map(|index| &index.places);
        let wanted = (kind, column, group as u32);
        let Some(place) = places.find(|place| (place.kind, place.column, place.row_group) == wanted) else {
            return Ok(None);
        };
        let key = DecodedKey::new((self.key, wanted));
        if let Some(block) = self.cache.get(key) {
            return Ok(Some(block));
        }
        let bytes = read_one(&*self.files, &self.footer.file, place.bytes.clone()).await?;
        let (size, block) = (bytes.len(), IndexBlock::new(place, bytes, self.row_groups()[group].rows.len()));
        Ok(Some(self.cache.insert(key, block.ok_or_else(|| damaged_segment(&self.split.file))?, size)))
    }

    /// The position in the file of a table's column; `None` if the file is older than the column.
    pub fn position_of(&self, field: &Field) -> Result<Option<usize>> {
        if let Some(id) = self.footer.index.as_ref().and_then(|_| field_id(field)) {
            return Ok(self.footer.field_ids.iter().position(|stored| *stored == Some(id)));
        }
        let found = self.split.binding.find(self.footer.metadata.schema().fields(), field);
        found.map_err(|error| error.context(format_args!("file {}", self.split.file)))
    }

    pub fn bounds(&self, group: usize, field: &Field) -> ColumnBounds {
        let Ok(Some(position)) = self.position_of(field) else { return ColumnBounds::default() };
        let stored = self.footer.metadata.schema().field(position);
        if stored.data_type().is_nested() {
            return ColumnBounds::default();
        }
        let key = DecodedKey::new((self.key, position, field.data_type()));
        let bounds = self.cache.get::<Vec<ColumnBounds>>(key).unwrap_or_else(|| {
            let leaf = self.footer.leaves[position].start;
            let mut bounds = row_group_bounds(self.footer.metadata.metadata(), leaf, stored, field.data_type());
            bounds.iter_mut().for_each(|bounds| correct_bounds(bounds, stored.data_type(), &self.footer.clock));
            let bytes = 2 * size_of_val(bounds.as_slice());
            self.cache.insert(key, bounds, bytes)
        });
        bounds[group].clone()
    }

    /// One chunk for each wanted file position, as that table field. All that are not cached come in one read.
    pub async fn columns(&self, group: usize, wanted: &[(usize, &FieldRef)]) -> Result<Vec<Chunk>> {
        let key = |(position, field): &(usize, &FieldRef)| {
            DecodedKey::new((self.key, group, position, field.data_type(), &self.split.binding))
        };
        let mut chunks: Vec<Option<Chunk>> = wanted.iter().map(|column| self.cache.get(key(column))).collect();
        let missing: Vec<usize> = (0..wanted.len()).filter(|&index| chunks[index].is_none()).collect();
        if !missing.is_empty() {
            let ranges: Vec<_> = missing.iter().flat_map(|&index| self.byte_ranges(group, wanted[index].0)).collect();
            let buffers = self.files.read(&self.footer.file, &ranges).await?;
            let mut fetched = ranges.into_iter().zip(buffers);
            for index in missing {
                let (position, field) = wanted[index];
                let parts = fetched.by_ref().take(self.footer.leaves[position].len()).collect();
                let arrays = self.decode(group, position, field, parts)?;
                let bytes = memory_bytes(&arrays);
                chunks[index] = Some(self.cache.offer(key(&wanted[index]), arrays, bytes));
            }
        }
        Ok(chunks.into_iter().flatten().collect())
    }

    /// Of a table's column, and 0 if the file lacks it.
    pub fn uncompressed_bytes(&self, group: usize, field: &Field) -> usize {
        let Ok(Some(position)) = self.position_of(field) else { return 0 };
        let chunks = &self.footer.metadata.metadata().row_group(group).columns()[self.footer.leaves[position].clone()];
        chunks.iter().map(|chunk| chunk.uncompressed_size().max(0) as usize).fold(0, usize::saturating_add)
    }

    fn byte_ranges(&self, group: usize, position: usize) -> impl Iterator<Item = Range<u64>> {
        let chunks = &self.footer.metadata.metadata().row_group(group).columns()[self.footer.leaves[position].clone()];
        chunks.iter().map(|chunk| chunk.byte_range()).map(|(start, length)| start..start + length)
    }

    fn decode(
        &self,
        group: usize,
        position: usize,
        field: &Field,
        parts: Vec<(Range<u64>, Bytes)>,
    ) -> Result<Vec<Packed>> {
        let file = &self.split.file;
        if let Some(index) = &self.footer.index
            && !parts.iter().all(|(range, bytes)| index.is_intact(range, bytes))
        {
            return Err(damaged_segment(file));
        }
        let (stored, rows) = (self.footer.metadata.schema().field(position), self.row_groups()[group].rows.len());
        let chunks = &self.footer.metadata.metadata().row_group(group).columns()[self.footer.leaves[position].clone()];
        for (chunk, (_, bytes)) in chunks.iter().zip(&parts).filter(|_| self.split.binding == ColumnBinding::NameUncut)
        {
            if nanoseconds::are_in_parquet(chunk, bytes, rows).map_err(|cause| damaged(file, cause))? {
                return Err(nanoseconds::refusal().context(format_args!("file {file}: column `{}`", field.name())));
            }
        }
        if let ([chunk], [(_, bytes)]) = (chunks, parts.as_slice())
            && is_stored_as(stored.data_type(), field.data_type(), &self.footer.clock)
            && let Some(arrays) = decode_flat(chunk, bytes, rows, field.data_type())
        {
            return Ok(arrays);
        }
        let failed = |cause| damaged(file, cause);
        let mut decoder = ParquetPushDecoderBuilder::new_with_metadata(self.footer.metadata.clone())
            .with_row_groups(vec![group])
            .with_projection(ProjectionMask::roots(self.footer.metadata.parquet_schema(), [position]))
            .with_batch_size(BATCH_ROWS)
            .build()
            .map_err(failed)?;
        let (ranges, buffers) = parts.into_iter().unzip();
        decoder.push_ranges(ranges, buffers).map_err(failed)?;

        let leaves = &self.footer.metadata.parquet_schema().columns()[self.footer.leaves[position].clone()];
        let mut arrays = Vec::new();
        while let DecodeResult::Data(batch) = decoder.try_decode().map_err(failed)? {
            let array = corrected_parquet(batch.column(0), leaves, &self.footer.clock, field)
                .and_then(|array| conform(&array, field, &self.split.binding));
            arrays.push(Packed::new(array.map_err(|error| error.context(format_args!("file {file}")))?));
        }
        let expected_lengths = (0..rows).step_by(BATCH_ROWS).map(|start| BATCH_ROWS.min(rows - start));
        if !arrays.iter().map(|array| array.stored.len()).eq(expected_lengths) {
            return Err(damaged(
                file,
                format_args!("column `{}` does not have the rows that the footer counts", field.name()),
            ));
        }
        Ok(arrays)
    }
}

impl Footer {
    async fn read(file: FileKey, split: &Split, files: &dyn FileAccess) -> Result<Self> {
        let file = &file;
        let (bytes, index) = match &split.index {
            None => (read_footer(file, files).await?, None),
            Some(sidecar) => {
                let index = SegmentIndex::decode(&read_one(files, &sidecar.file, 0..sidecar.file.size).await?);
                let index = index.ok_or_else(|| damaged_segment(&sidecar.file))?;
                let bytes = read_one(files, file, index.footer()).await?;
                if !index.is_intact(&index.footer(), &bytes) {
                    return Err(damaged_segment(file));
                }
                (bytes, Some(index))
            }
        };
        let failed = |cause| damaged(file, cause);
        let parquet = ParquetMetaDataReader::decode_metadata(&bytes[..bytes.len() - FOOTER_SIZE]).map_err(failed)?;

        let mut row_groups: Vec<RowGroup> = Vec::new();
        for group in parquet.row_groups() {
            let is_inside = |chunk: &parquet::file::metadata::ColumnChunkMetaData| {
                let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
                start >= 0 && chunk.compressed_size() >= 0 && start as u64 + chunk.compressed_size() as u64 <= file.size
            };
            if group.num_rows() < 0 || !group.columns().iter().all(is_inside) {
                return Err(damaged(file, "its footer points outside the file"));
            }
            let first_row = row_groups.last().map_or(0, |previous| previous.rows.end);
            let first_byte = group.columns().first().map_or(0, |chunk| chunk.byte_range().0);
            row_groups.push(RowGroup { first_byte, rows: first_row..first_row + group.num_rows() as usize });
        }
        let rows = row_groups.last().map_or(0, |group| group.rows.end as u64);
        if file.size != split.file.size && split.row_count.is_some_and(|recorded| recorded != rows) {
            return Err(damaged(file, "it has neither the size nor the rows that its table's metadata records"));
        }
        let parquet = Arc::new(with_row_count(parquet, rows as i64));

        // The writer's Arrow types are skipped, so that equal Parquet types always decode alike.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let plain = ArrowReaderMetadata::try_new(Arc::clone(&parquet), options.clone()).map_err(failed)?;
        // Nanoseconds, the default for INT96, end in the year 2262.
        let coerced = Int96Coercer::new(plain.parquet_schema(), plain.schema(), &TimeUnit::Microsecond).coerce();
        let fields = coerced.as_ref().unwrap_or(plain.schema()).fields().iter().map(as_view);
        let options = options.with_schema(Arc::new(Schema::new(fields.collect::<Vec<_>>())));
        let metadata = ArrowReaderMetadata::try_new(parquet, options).map_err(failed)?;

        let descriptor = metadata.parquet_schema();
        let roots: Vec<usize> =
            (0..descriptor.num_columns()).map(|leaf| descriptor.get_column_root_idx(leaf)).collect();
        let first_leaf = |root| roots.partition_point(|&other| other < root);
        let leaves = (0..metadata.schema().fields().len()).map(|root| first_leaf(root)..first_leaf(root + 1)).collect();
        let clock = WriterClock::of_parquet(metadata.metadata().file_metadata());
        let field_ids = metadata.schema().fields().iter().map(|field| field_id(field)).collect();
        Ok(Self { file: file.clone(), metadata, leaves, field_ids, row_groups, index, clock })
    }
}

/// Some writers leave the file's own count at 0, and the decoder makes no batch longer than that.
fn with_row_count(parquet: ParquetMetaData, rows: i64) -> ParquetMetaData {
    let file = parquet.file_metadata();
    if file.num_rows() == rows {
        return parquet;
    }
    let (writer, properties) = (file.created_by().map(str::to_owned), file.key_value_metadata().cloned());
    let (schema, orders) = (file.schema_descr_ptr(), file.column_orders().cloned());
    let file = FileMetaData::new(file.version(), rows, writer, properties, schema, orders);
    ParquetMetaData::new(file, parquet.row_groups().to_vec())
}

/// Some writers record a wrong size for a file, and 0 stands for none. `read` is given the file with its real size.
pub(super) async fn with_real_size<T, F: Future<Output = Result<T>>>(
    file: &FileKey,
    files: &dyn FileAccess,
    read: impl Fn(FileKey) -> F,
) -> Result<T> {
    if file.size == 0 {
        return read(FileKey { size: files.size(file).await?, ..file.clone() }).await;
    }
    let error = match read(file.clone()).await {
        Err(error) if matches!(file.tag, FileTag::Immutable(_)) => error,
        outcome => return outcome,
    };
    match files.size(file).await {
        Ok(size) if size != file.size => read(FileKey { size, ..file.clone() }).await,
        _ => Err(error),
    }
}

/// The Parquet metadata and the eight bytes after it.
async fn read_footer(file: &FileKey, files: &dyn FileAccess) -> Result<Bytes> {
    const FIRST_GUESS_BYTES: u64 = 64 << 10;
    let tail = read_one(files, file, file.size.saturating_sub(FIRST_GUESS_BYTES)..file.size).await?;
    let end = tail.last_chunk().and_then(|end| FooterTail::try_new(end).ok());
    let end = end.ok_or_else(|| damaged(file, "it does not end as a Parquet file does"))?;
    if end.is_encrypted_footer() {
        return Err(Error::unsupported(format!("file {file} uses Parquet encryption, which is not supported")));
    }
    let length = end.metadata_length() + FOOTER_SIZE;
    match (tail.len().checked_sub(length), file.size.checked_sub(length as u64)) {
        (Some(start), _) => Ok(tail.slice(start..)),
        (None, Some(start)) => read_one(files, file, start..file.size).await,
        (None, None) => Err(damaged(file, "its footer is longer than the file")),
    }
}

pub(super) async fn read_one(files: &dyn FileAccess, file: &FileKey, range: Range<u64>) -> Result<Bytes> {
    files.read(file, &[range]).await?.pop().ok_or_else(|| Error::internal("a read returned no buffer"))
}

fn as_view(field: &FieldRef) -> Field {
    field.as_ref().clone().with_data_type(match field.data_type() {
        DataType::Utf8 => DataType::Utf8View,
        DataType::Binary => DataType::BinaryView,
        other => other.clone(),
    })
}

/// Counts once each buffer that several arrays share, as string views share pages.
pub(super) fn memory_bytes(arrays: &[Packed]) -> usize {
    fn add(data: &ArrayData, seen: &mut HashSet<usize>) -> usize {
        let buffers = data.buffers().iter().chain(data.nulls().map(|nulls| nulls.buffer()));
        let unseen = buffers.filter(|buffer| seen.insert(buffer.data_ptr().as_ptr() as usize));
        let own: usize = unseen.map(|buffer| buffer.capacity().max(buffer.len())).sum();
        own + data.child_data().iter().map(|child| add(child, seen)).sum::<usize>()
    }
    let mut seen = HashSet::new();
    let parts = arrays.iter().flat_map(|array| array.dictionary().into_iter().chain([&array.stored]));
    parts.map(|part| add(&part.to_data(), &mut seen)).sum()
}

fn damaged(file: &FileKey, cause: impl std::fmt::Display) -> Error {
    Error::external(format!(
        "file {file} is damaged or is not Parquet: {cause}; restore it, or remove it from the table"
    ))
}

fn damaged_segment(file: &FileKey) -> Error {
    Error::external(format!("segment {file} is damaged: its checksum differs; {}", hydrofoil_catalog::REPAIR_SEGMENT))
}
