//! Bloom filters and bitmap indexes. Each column has one block for each row group, which lies in the segment's own file
//! and is listed in its sidecar. A block is used as it is stored. Numbers are little-endian, and NULL is a value.
//!
//! Both kinds are a count of entries, the offset at which each ends, and the entries.
//! - A Bloom entry is the filter of 8,192 rows. It has 16 bits for each distinct value, which sets 8 of them.
//! - A bitmap entry is a value's key bytes after their length, and its rows: one bit for each row of the group, or
//!   their numbers if those are shorter. Entries are in the order of their values.

use std::collections::HashMap;
use std::ops::{Bound, Range};

use arrow::array::{ArrayRef, BooleanBufferBuilder, RecordBatch};
use arrow::buffer::BooleanBuffer;
use bytes::{BufMut, Bytes};
use hydrofoil_catalog::{Datum, Predicate};
use hydrofoil_conf::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::NativeTable;
use crate::encoder::ROW_GROUP_ROWS;

const ROWS_PER_FILTER: usize = 8192;
const FILTER_BYTES_PER_VALUE: usize = 2;
const BITS_SET_PER_VALUE: u32 = 8;
/// For more values than this, testing the column itself is quicker.
const MAX_VALUES: usize = 1024;
/// And so it is if the rows that a bitmap index lists by number are more than one in this many.
const LEAST_SELECTIVITY: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum IndexKind {
    Bloom = 1,
    Bitmap = 2,
}

/// Where a block lies.
#[derive(Debug, Clone, PartialEq)]
pub struct IndexPlace {
    pub kind: IndexKind,
    /// Its id.
    pub column: i32,
    pub row_group: u32,
    pub bytes: Range<u64>,
    pub(crate) checksum: u32,
}

pub struct IndexBlock {
    kind: IndexKind,
    /// Of its row group.
    rows: usize,
    entries: usize,
    bytes: Bytes,
}

/// Of one segment.
pub(crate) struct IndexBuilder {
    /// With the column's id and position.
    indexes: Vec<(IndexKind, i32, usize)>,
    /// The indexed columns of the open row group.
    pending: Vec<Vec<ArrayRef>>,
    pending_rows: usize,
    /// Their ranges are within `bytes`.
    places: Vec<IndexPlace>,
    bytes: Vec<u8>,
}

impl IndexBuilder {
    pub fn new(table: &NativeTable) -> Self {
        let blooms = table.bloom_filter_columns.iter().map(|id| (IndexKind::Bloom, *id));
        let bitmaps = table.bitmap_indexes.iter().map(|index| (IndexKind::Bitmap, index.column));
        let placed = |(kind, id): (IndexKind, i32)| {
            let position = *table.positions(&[id]).first()?;
            table.columns[position].column_type.can_be_key().then_some((kind, id, position))
        };
        let indexes: Vec<_> = blooms.chain(bitmaps).filter_map(placed).collect();
        let pending = vec![Vec::new(); indexes.len()];
        Self { indexes, pending, pending_rows: 0, places: Vec::new(), bytes: Vec::new() }
    }

    pub fn add(&mut self, rows: &RecordBatch) -> Result<()> {
        let mut taken = 0;
        while taken < rows.num_rows() && !self.indexes.is_empty() {
            let count = (rows.num_rows() - taken).min(ROW_GROUP_ROWS - self.pending_rows);
            for ((.., position), pending) in self.indexes.iter().zip(&mut self.pending) {
                pending.push(rows.column(*position).slice(taken, count));
            }
            (taken, self.pending_rows) = (taken + count, self.pending_rows + count);
            if self.pending_rows == ROW_GROUP_ROWS {
                self.close_group()?;
            }
        }
        Ok(())
    }

    /// `append` puts bytes in the file, and says where they start.
    pub fn finish(mut self, append: impl FnOnce(&[u8]) -> Result<u64>) -> Result<Vec<IndexPlace>> {
        if self.pending_rows > 0 {
            self.close_group()?;
        }
        let start = append(&self.bytes)?;
        self.places.iter_mut().for_each(|place| place.bytes = start + place.bytes.start..start + place.bytes.end);
        Ok(self.places)
    }

    fn close_group(&mut self) -> Result<()> {
        let row_group = (self.places.len() / self.indexes.len()) as u32;
        for (&(kind, column, _), pending) in self.indexes.iter().zip(&mut self.pending) {
            let values =
                pending.iter().flat_map(|array| (0..array.len()).map(move |row| Datum::from_array(array, row)));
            let values: Option<Vec<Datum>> = values.collect();
            let values = values.ok_or_else(|| Error::internal("an indexed column has a type without key bytes"))?;
            pending.clear();
            let start = self.bytes.len();
            let entries = match kind {
                IndexKind::Bloom => values.chunks(ROWS_PER_FILTER).map(filter_of).collect(),
                IndexKind::Bitmap => bitmaps_of(&values),
            };
            self.bytes.put_u32_le(entries.len() as u32);
            let mut end = 0;
            for entry in &entries {
                end += entry.len();
                self.bytes.put_u32_le(u32::try_from(end).map_err(|_| too_long())?);
            }
            entries.iter().for_each(|entry| self.bytes.put_slice(entry));
            let (bytes, checksum) = (start as u64..self.bytes.len() as u64, crc32fast::hash(&self.bytes[start..]));
            self.places.push(IndexPlace { kind, column, row_group, bytes, checksum });
        }
        self.pending_rows = 0;
        Ok(())
    }
}

fn too_long() -> Error {
    Error::invalid("the values of a column with a bitmap index take over 4 GiB in one row group; drop that index")
}

fn filter_of(values: &[Datum]) -> Vec<u8> {
    let mut key = Vec::new();
    let mut hashes: Vec<u64> = values.iter().map(|value| hash(value, &mut key)).collect();
    hashes.sort_unstable();
    hashes.dedup();
    let mut filter = vec![0; (hashes.len() * FILTER_BYTES_PER_VALUE).next_multiple_of(8)];
    for hash in hashes {
        bits_of(hash, filter.len()).for_each(|bit| filter[bit / 8] |= 1 << (bit % 8));
    }
    filter
}

fn hash(value: &Datum, key: &mut Vec<u8>) -> u64 {
    key.clear();
    value.write_key(key);
    xxh3_64(key)
}

/// Filters are stored, so this must not change.
fn bits_of(hash: u64, filter_bytes: usize) -> impl Iterator<Item = usize> {
    let draw = move |turn: u32| (hash as u32).wrapping_add(turn.wrapping_mul((hash >> 32) as u32));
    (0..BITS_SET_PER_VALUE).map(move |turn| ((u64::from(draw(turn)) * 8 * filter_bytes as u64) >> 32) as usize)
}

fn bitmaps_of(values: &[Datum]) -> Vec<Vec<u8>> {
    let mut rows: HashMap<&Datum, Vec<u32>> = HashMap::new();
    values.iter().zip(0..).for_each(|(value, row)| rows.entry(value).or_default().push(row));
    let mut rows = Vec::from_iter(rows);
    rows.sort_unstable_by_key(|(value, _)| *value);
    let entry = |(value, rows): (&Datum, Vec<u32>)| {
        let key = Datum::key([value]);
        let mut entry = [&(key.len() as u32).to_le_bytes()[..], &key].concat();
        let (start, bitmap_bytes) = (entry.len(), values.len().div_ceil(8));
        if size_of_val(rows.as_slice()) < bitmap_bytes {
            rows.into_iter().for_each(|row| entry.put_u32_le(row));
        } else {
            entry.resize(start + bitmap_bytes, 0);
            rows.into_iter().for_each(|row| entry[start + row as usize / 8] |= 1 << (row % 8));
        }
        entry
    };
    rows.into_iter().map(entry).collect()
}

impl IndexBlock {
    /// `None` if the bytes are damaged. `rows` are those of its row group.
    pub fn new(place: &IndexPlace, bytes: Bytes, rows: usize) -> Option<Self> {
        let is_intact = crc32fast::hash(&bytes) == place.checksum;
        is_intact.then(|| Self { kind: place.kind, rows, entries: number(&bytes, 0), bytes })
    }

    /// A bit for each row, set in at least those that pass `test`, which is on its column. `None` if it cannot help.
    pub fn rows(&self, test: &Predicate) -> Option<BooleanBuffer> {
        let values: &[Datum] = match test {
            Predicate::In { values, .. } if values.len() <= MAX_VALUES => values,
            Predicate::IsNull(_) => &[Datum::Null],
            Predicate::Range { low, high, .. } if self.kind == IndexKind::Bitmap => {
                let first = match low {
                    Bound::Included(value) => self.entries_of(value).start,
                    Bound::Excluded(value) => self.entries_of(value).end,
                    Bound::Unbounded => self.entries_of(&Datum::Null).end,
                };
                let end = match high {
                    Bound::Included(value) => self.entries_of(value).end,
                    Bound::Excluded(value) => self.entries_of(value).start,
                    Bound::Unbounded => self.entries,
                };
                return self.union((end <= first + MAX_VALUES).then_some(first..end)?);
            }
            _ => return None,
        };
        match self.kind {
            IndexKind::Bloom => Some(self.may_hold(values)),
            IndexKind::Bitmap => self.union(values.iter().flat_map(|value| self.entries_of(value))),
        }
    }

    fn entry(&self, position: usize) -> &[u8] {
        let start = if position == 0 { 0 } else { number(&self.bytes, position) };
        &self.bytes[4 + 4 * self.entries..][start..number(&self.bytes, position + 1)]
    }

    fn may_hold(&self, values: &[Datum]) -> BooleanBuffer {
        let mut key = Vec::new();
        let hashes: Vec<u64> = values.iter().map(|value| hash(value, &mut key)).collect();
        let mut rows = BooleanBufferBuilder::new(self.rows);
        for filter in (0..self.entries).map(|position| self.entry(position)) {
            let has = |hash: &u64| bits_of(*hash, filter.len()).all(|bit| filter[bit / 8] >> (bit % 8) & 1 == 1);
            rows.append_n(ROWS_PER_FILTER.min(self.rows - rows.len()), hashes.iter().any(has));
        }
        rows.finish()
    }

    fn key_and_rows(&self, position: usize) -> (&[u8], &[u8]) {
        let entry = self.entry(position);
        entry[4..].split_at(number(entry, 0))
    }

    /// One, or none at the place where it would be.
    fn entries_of(&self, value: &Datum) -> Range<usize> {
        let (key, mut low, mut high) = (Datum::key([value]), 0, self.entries);
        while low < high {
            let middle = low.midpoint(high);
            match self.key_and_rows(middle).0.cmp(&key) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Equal => return middle..middle + 1,
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        low..low
    }

    fn union(&self, entries: impl Iterator<Item = usize>) -> Option<BooleanBuffer> {
        let mut bits = vec![0u8; self.rows.div_ceil(8)];
        let members = entries.map(|position| self.key_and_rows(position).1);
        let (bitmaps, lists): (Vec<_>, Vec<_>) = members.partition(|rows| rows.len() == bits.len());
        if lists.iter().map(|list| list.len() / 4).sum::<usize>() > self.rows / LEAST_SELECTIVITY {
            return None;
        }
        for bitmap in bitmaps {
            bits.iter_mut().zip(bitmap).for_each(|(all, own)| *all |= own);
        }
        for row in lists.into_iter().flat_map(|list| list.chunks_exact(4)).map(|row| number(row, 0)) {
            bits[row / 8] |= 1 << (row % 8);
        }
        Some(BooleanBuffer::new(bits.into(), 0, self.rows))
    }
}

fn number(bytes: &[u8], position: usize) -> usize {
    u32::from_le_bytes(std::array::from_fn(|byte| bytes[4 * position + byte])) as usize
}
