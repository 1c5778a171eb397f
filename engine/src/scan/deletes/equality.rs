//! Iceberg's equality delete files.

use std::pin::pin;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanBufferBuilder, UInt32Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::take_arrays;
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::hash_utils::{RandomState, create_hashes};
use futures::TryStreamExt;
use hydrofoil_catalog::{ColumnBinding, Datum, DeleteFiles};
use hydrofoil_conf::Result;
use roaring::RoaringBitmap;

use super::Source;
use crate::scan::conform::absent;
use crate::scan::filter::repeated;
use crate::scan::open_file::OpenFile;
use crate::scan::parquet_file::BATCH_ROWS;

/// An entry of a half-empty hash table, and the allocator's rounding.
const BYTES_BESIDE_A_KEY: usize = 60;
const BITS_FOR_A_KEY: usize = 16;

/// All that a list of files deletes, so that a row costs one look-up however long the list is.
pub struct DeletedKeys {
    fields: Arc<[FieldRef]>,
    /// In its row format, NULL equals NULL.
    converter: RowConverter,
    /// The number of the last file that holds each key.
    last_file: foldhash::HashMap<Box<[u8]>, usize>,
    /// A bit for each key's hash, so that most rows cost no look-up. Its length is a power of two.
    hashed: BooleanBuffer,
}

impl DeletedKeys {
    pub async fn read(
        source: Source,
        files: DeleteFiles,
        fields: Arc<[FieldRef]>,
        binding: ColumnBinding,
    ) -> Result<(Self, usize)> {
        let converter = RowConverter::new(fields.iter().map(|field| SortField::new(leaf_type(field))).collect())?;
        let (mut last_file, mut all_hashes, mut bytes) = (foldhash::HashMap::default(), Vec::new(), 0);
        let mut row_groups = pin!(source.row_groups(&files, &fields, &binding));
        while let Some((number, batches)) = row_groups.try_next().await? {
            for batch in batches {
                let columns: Vec<_> = batch.into_iter().map(leaf).collect();
                for (key, hash) in converter.convert_columns(&columns)?.iter().zip(hashes(&columns)?) {
                    if last_file.insert(Box::from(key.data()), number).is_none() {
                        all_hashes.push(hash);
                        bytes += key.data().len() + BYTES_BESIDE_A_KEY;
                    }
                }
                source.require_room_for(bytes)?;
            }
        }
        let bits = (all_hashes.len() * BITS_FOR_A_KEY).next_power_of_two();
        let mut hashed = BooleanBufferBuilder::new(bits);
        hashed.append_n(bits, false);
        all_hashes.into_iter().for_each(|hash| hashed.set_bit(hash as usize & (bits - 1), true));
        Ok((Self { fields: Arc::clone(&fields), converter, last_file, hashed: hashed.finish() }, bytes))
    }

    /// The rows of a data file's row group that the files from number `first` on delete.
    pub async fn rows_of(
        &self,
        file: &OpenFile,
        group: usize,
        constants: &[(usize, Datum)],
        first: usize,
    ) -> Result<RoaringBitmap> {
        let rows = file.row_groups()[group].rows.clone();
        let longest_batch = rows.len().min(BATCH_ROWS);
        // For each key, its values if they are the same in every row.
        let (mut fixed, mut wanted) = (Vec::new(), Vec::new());
        for (key, field) in self.fields.iter().enumerate() {
            fixed.push(if let Some((_, value)) = constants.iter().find(|(constant, _)| *constant == key) {
                Some(repeated(value, field, longest_batch)?)
            } else if let Some(position) = file.position_of_field(field)? {
                wanted.push((position, field));
                None
            } else {
                Some(absent(field, &file.split().binding, longest_batch)?)
            });
        }
        let chunks = file.columns(group, &wanted).await?;

        let mut deleted = RoaringBitmap::new();
        for (batch, start) in rows.clone().step_by(BATCH_ROWS).enumerate() {
            let mut stored = chunks.iter().map(|chunk| chunk[batch].clone().unpack());
            let columns = fixed.iter().filter_map(|fixed| match fixed {
                Some(values) => Some(Ok(values.slice(0, longest_batch.min(rows.end - start)))),
                None => stored.next(),
            });
            let columns: Vec<_> = columns.map(|column| column.map(leaf)).collect::<Result<_>>()?;
            deleted.extend(self.rows_in(&columns, first)?.into_iter().map(|row| start as u32 + row));
        }
        Ok(deleted)
    }

    fn rows_in(&self, columns: &[ArrayRef], first: usize) -> Result<Vec<u32>> {
        let (hashes, mask) = (hashes(columns)?, self.hashed.len() - 1);
        let is_suspect =
            BooleanBuffer::collect_bool(hashes.len(), |row| self.hashed.value(hashes[row] as usize & mask));
        let suspects = UInt32Array::from_iter_values(is_suspect.set_indices_u32());
        let keys = self.converter.convert_columns(&take_arrays(columns, &suspects, None)?)?;
        let is_deleted = |key: &[u8]| self.last_file.get(key).is_some_and(|last| *last >= first);
        Ok(keys.iter().zip(suspects.values()).filter(|(key, _)| is_deleted(key.data())).map(|(_, row)| *row).collect())
    }
}

fn hashes(columns: &[ArrayRef]) -> Result<Vec<u64>> {
    let mut hashes = vec![0; columns.first().map_or(0, |column| column.len())];
    create_hashes(columns, &RandomState::default(), &mut hashes)?;
    Ok(hashes)
}

fn leaf_type(field: &FieldRef) -> DataType {
    match field.data_type() {
        DataType::Struct(members) => leaf_type(&members[0]),
        other => other.clone(),
    }
}

fn leaf(column: ArrayRef) -> ArrayRef {
    column.as_struct_opt().map_or(Arc::clone(&column), |parent| leaf(Arc::clone(parent.column(0))))
}
