//! Writes sorted rows as segments.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use hydrofoil_catalog::{ColumnBounds, Datum, Spot};
use hydrofoil_conf::{Error, Result};
use parquet::basic::Type;
use parquet::file::metadata::{FooterTail, ParquetMetaData};

use crate::encoder::{Encoder, ROW_GROUP_ROWS, narrowed, widened_for};
use crate::segment_index::ROWS_PER_KEY;
use crate::value_index::IndexBuilder;
use crate::volumes::Folder;
use crate::{
    KeyColumns, Keys, Model, NativeTable, NewFiles, Segment, SegmentIndex, Tier, VolumeId, key_file, row_group_bounds,
};

pub(crate) const SEGMENT_BYTES: usize = 128 << 20;

/// Each with the values of its partition.
pub type Segments = Vec<(Vec<Datum>, Vec<Segment>)>;

/// Where the files of one writer go.
pub trait SegmentFiles: Send + Sync {
    /// Whether another coordinator may have to finish the write, so that none of it may be in the data directory.
    fn is_shared(&self) -> bool;

    fn unused_path(&self, folder: Folder, spot: Option<Spot>, ending: &str) -> String;

    /// It blocks. Each is a path in `volume`, its bytes, and whether the byte cache is to keep them.
    fn write(&self, volume: VolumeId, files: &[(&str, &[u8], bool)]) -> Result<()>;
}

/// It blocks on the disk.
pub struct SegmentWriter {
    table: Arc<NativeTable>,
    /// Of its files. A wide decimal is narrow in them until a value needs the width.
    schema: SchemaRef,
    group_rows: usize,
    open: Option<OpenSegment>,
    files: Arc<dyn SegmentFiles>,
    written: Segments,
}

/// Segments that no version names yet. They are collected if this is dropped without a commit.
pub struct Written {
    pub partitions: Segments,
    pub files: Arc<NewFiles>,
}

struct OpenSegment {
    partition: Vec<Datum>,
    bucket: u32,
    parquet: Encoder,
    index: SegmentIndex,
    value_indexes: IndexBuilder,
    /// `None` in a table that keeps duplicates.
    keys: Option<Keys>,
}

impl SegmentWriter {
    pub fn new(table: Arc<NativeTable>, files: Arc<dyn SegmentFiles>) -> Self {
        let written = Vec::new();
        Self { schema: narrowed(&table.schema()), table, group_rows: ROW_GROUP_ROWS, open: None, files, written }
    }

    /// For segments that are read a little at a time. The table has no Bloom filter or bitmap index.
    pub fn with_group_rows(self, group_rows: usize) -> Self {
        Self { group_rows, ..self }
    }

    pub fn table(&self) -> &Arc<NativeTable> {
        &self.table
    }

    /// The rows of a tablet must come together, ordered by the sort key, and with the table's schema.
    pub fn write(&mut self, partition: &[Datum], bucket: u32, rows: &RecordBatch) -> Result<()> {
        if let Some(widened) = widened_for(&self.schema, rows) {
            self.schema = widened;
        }
        let is_done = |open: &mut OpenSegment| {
            open.partition != partition
                || open.bucket != bucket
                || open.parquet.estimated_bytes() >= SEGMENT_BYTES
                || *open.parquet.schema() != self.schema
        };
        if let Some(done) = self.open.take_if(is_done) {
            self.close(done)?;
        }
        let open = match &mut self.open {
            Some(open) => open,
            empty => empty.insert(OpenSegment {
                partition: partition.to_vec(),
                bucket,
                parquet: Encoder::new(self.schema.clone(), rows, self.group_rows).map_err(Error::internal)?,
                index: SegmentIndex::default(),
                value_indexes: IndexBuilder::new(&self.table),
                keys: (self.table.model != Model::Duplicate).then(Keys::default),
            }),
        };

        let sort_key = self.table.positions(&self.table.sort_key);
        let first_indexed = open.index.rows.next_multiple_of(ROWS_PER_KEY) - open.index.rows;
        for row in (first_indexed..rows.num_rows()).step_by(ROWS_PER_KEY) {
            let values: Option<Vec<_>> =
                sort_key.iter().map(|&column| Datum::from_array(rows.column(column), row)).collect();
            let key = Datum::key(&values.ok_or_else(|| Error::internal("a sort key has a type without key bytes"))?);
            if open.index.keys.last().is_some_and(|previous| *previous > key) {
                return Err(Error::internal("rows reached a segment out of order"));
            }
            open.index.keys.push(key);
        }
        if let Some(keys) = &mut open.keys {
            let key = self.table.positions(&self.table.key).into_iter().map(|column| rows.column(column));
            keys.extend(&KeyColumns::new(key)?, rows.num_rows());
        }
        open.value_indexes.add(rows)?;
        open.index.rows += rows.num_rows();
        open.parquet.write(rows).map_err(Error::internal)
    }

    pub fn finish(mut self) -> Result<Segments> {
        if let Some(open) = self.open.take() {
            self.close(open)?;
        }
        Ok(self.written)
    }

    fn close(&mut self, mut open: OpenSegment) -> Result<()> {
        let schema = open.parquet.schema().clone();
        open.index.places = open.value_indexes.finish(|bytes| open.parquet.append(bytes).map_err(Error::internal))?;
        let (file, footer) = open.parquet.finish().map_err(Error::internal)?;
        open.index.blocks = checksums(file, &footer)?;
        let index = open.index.encode();
        let (files, keys) = (&self.files, open.keys.as_ref().map(key_file::encode).transpose()?);
        let Tier { volume, is_cached } = self.table.tier_of(&open.partition);
        let spot = self.table.spot_of(&open.partition, open.bucket);
        let segment = Segment {
            path: files.unused_path(Folder { table: self.table.id, volume }, spot, "parquet"),
            bucket: open.bucket,
            rows: open.index.rows as u64,
            bytes: file.len() as u64,
            index_bytes: index.len() as u64,
            sort_key: self.table.sort_key.clone(),
            bounds: self.bounds(&footer, &schema),
            delete_vector: None,
            deleted_rows: 0,
            key_file: keys.as_ref().map(|keys| (self.table.key.clone(), keys.len() as u64)),
            decoded_bytes: decoded_bytes(&footer),
        };
        let (index_path, key_path) = (segment.index_path(), segment.key_path());
        let mut contents = vec![(segment.path.as_str(), file, is_cached), (&index_path, &index, true)];
        contents.extend(keys.as_deref().map(|keys| (key_path.as_str(), keys, true)));
        files.write(volume, &contents)?;
        match self.written.last_mut() {
            Some((values, segments)) if *values == open.partition => segments.push(segment),
            _ => self.written.push((open.partition, vec![segment])),
        }
        Ok(())
    }

    fn bounds(&self, footer: &ParquetMetaData, schema: &SchemaRef) -> Vec<(i32, ColumnBounds)> {
        let leaves = footer.file_metadata().schema_descr();
        let of_leaf = |leaf| {
            let position = leaves.get_column_root_idx(leaf);
            let (column, field) = (&self.table.columns[position], schema.field(position));
            let groups =
                column.column_type.can_be_key().then(|| row_group_bounds(footer, leaf, field, field.data_type()));
            Some((column.id, groups?.into_iter().reduce(union)?))
        };
        (0..leaves.num_columns()).filter_map(of_leaf).collect()
    }
}

fn decoded_bytes(footer: &ParquetMetaData) -> u64 {
    let chunks = footer.row_groups().iter().flat_map(|group| group.columns()).map(|chunk| {
        let width = match chunk.column_type() {
            _ if chunk.column_descr().type_precision() > 0 => 16,
            Type::BOOLEAN => 1,
            Type::INT32 | Type::FLOAT => 4,
            Type::INT64 | Type::DOUBLE => 8,
            _ => 16,
        };
        width * chunk.num_values() + chunk.unencoded_byte_array_data_bytes().unwrap_or(0)
    });
    chunks.sum::<i64>() as u64
}

fn checksums(file: &[u8], footer: &ParquetMetaData) -> Result<Vec<(std::ops::Range<u64>, u32)>> {
    let tail = file.last_chunk().ok_or_else(|| Error::internal("a segment has no footer"))?;
    let footer_bytes = FooterTail::try_new(tail).map_err(Error::internal)?.metadata_length() + tail.len();
    let chunks = footer.row_groups().iter().flat_map(|group| group.columns()).map(|chunk| chunk.byte_range());
    let blocks = chunks.chain([((file.len() - footer_bytes) as u64, footer_bytes as u64)]);
    Ok(blocks
        .map(|(start, length)| (start..start + length, crc32fast::hash(&file[start as usize..][..length as usize])))
        .collect())
}

pub(crate) fn union(left: ColumnBounds, right: ColumnBounds) -> ColumnBounds {
    match (left.only_nulls, right.only_nulls) {
        (true, _) => ColumnBounds { no_nulls: false, ..right },
        (_, true) => ColumnBounds { no_nulls: false, ..left },
        _ => ColumnBounds {
            min: left.min.zip(right.min).map(|(left, right)| left.min(right)),
            max: left.max.zip(right.max).map(|(left, right)| left.max(right)),
            no_nulls: left.no_nulls && right.no_nulls,
            only_nulls: false,
        },
    }
}
