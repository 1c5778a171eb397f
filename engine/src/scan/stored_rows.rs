//! Reads rows of a segment by their numbers, for writes that need what is stored.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::datatypes::SchemaRef;
use hydrofoil_cache::DecodedCache;
use hydrofoil_catalog::{FileAccess, Split};
use hydrofoil_conf::{Error, Result};

use super::conform::absent;
use super::parquet_file::ParquetFile;
use super::{BATCH_ROWS, Packed};
use crate::Engine;

impl Engine {
    /// `rows` ascend, and may be deleted ones. `schema` has at least one of the table's fields.
    pub async fn stored_rows(
        &self,
        files: &Arc<dyn FileAccess>,
        split: &Arc<Split>,
        schema: &SchemaRef,
        rows: &[u32],
    ) -> Result<Vec<RecordBatch>> {
        Self::rows_through(self.cache.metering::<Vec<Packed>>(), files, split, schema, rows).await
    }

    /// The same, for a segment that is about to go, and so should take no room in the cache.
    pub async fn rows_to_move(
        files: &Arc<dyn FileAccess>,
        split: &Arc<Split>,
        schema: &SchemaRef,
        rows: &[u32],
    ) -> Result<Vec<RecordBatch>> {
        Self::rows_through(DecodedCache::new(0), files, split, schema, rows).await
    }

    async fn rows_through(
        cache: DecodedCache,
        files: &Arc<dyn FileAccess>,
        split: &Arc<Split>,
        schema: &SchemaRef,
        rows: &[u32],
    ) -> Result<Vec<RecordBatch>> {
        let file = ParquetFile::open(split, files, &Arc::new(cache)).await?;
        let positions = schema.fields().iter().map(|field| file.position_of(field)).collect::<Result<Vec<_>>>()?;
        let wanted = positions.iter().zip(schema.fields()).filter_map(|(position, field)| Some(((*position)?, field)));
        let (wanted, mut batches, mut rest) = (Vec::from_iter(wanted), Vec::new(), rows);
        for (number, group) in file.row_groups().iter().enumerate() {
            let in_group;
            (in_group, rest) = rest.split_at(rest.partition_point(|&row| (row as usize) < group.rows.end));
            if in_group.is_empty() {
                continue;
            }
            let chunks = file.columns(number, &wanted).await?;
            let array_of = |row: &u32| (*row as usize - group.rows.start) / BATCH_ROWS;
            for rows in in_group.chunk_by(|left, right| array_of(left) == array_of(right)) {
                let (array, mut chunks) = (array_of(&rows[0]), chunks.iter());
                let first = (group.rows.start + array * BATCH_ROWS) as u32;
                let within = UInt32Array::from_iter_values(rows.iter().map(|row| row - first));
                let column = |(position, field): (&Option<usize>, &Arc<_>)| -> Result<ArrayRef> {
                    match position.and_then(|_| chunks.next()).map(|chunk| &chunk[array]) {
                        Some(packed) if packed.stored.len() == rows.len() => packed.clone().unpack(),
                        Some(packed) => packed.take(&within)?.unpack(),
                        None => absent(field, &split.binding, rows.len()),
                    }
                };
                let columns = positions.iter().zip(schema.fields()).map(column).collect::<Result<_>>()?;
                batches.push(RecordBatch::try_new(Arc::clone(schema), columns)?);
            }
        }
        if rest.is_empty() { Ok(batches) } else { Err(Error::internal(format!("{} lacks a row", split.file))) }
    }
}
