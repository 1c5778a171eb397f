//! A segment's sidecar: a checksum for each block of the file, and the sort key of every 1,024th row.
//!
//! The file is `HFSI`, then sections, then a CRC-32 of all before it. A section is a tag, a length and a payload;
//! readers skip tags that they do not know. Numbers are little-endian.

use std::ops::Range;

use bytes::{Buf, BufMut};
use hydrofoil_catalog::{Datum, Predicate};

use crate::{IndexKind, IndexPlace};

const MAGIC: &[u8] = b"HFSI";
const CHECKSUMS: u32 = 1;
const SORT_KEYS: u32 = 2;
const INDEX_PLACES: u32 = 3;
pub(crate) const ROWS_PER_KEY: usize = 1024;
/// More combinations of listed key values than this are searched by the columns before them.
const MAX_KEY_RANGES: usize = 1024;

#[derive(Debug, Default, PartialEq)]
pub struct SegmentIndex {
    /// Each column chunk, then the footer, with its CRC-32.
    pub(crate) blocks: Vec<(Range<u64>, u32)>,
    pub(crate) rows: usize,
    pub(crate) keys: Vec<Vec<u8>>,
    /// Of its Bloom filters and bitmap indexes.
    pub places: Vec<IndexPlace>,
}

impl SegmentIndex {
    /// `None` if the bytes are damaged.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (content, checksum) = bytes.split_last_chunk()?;
        let mut sections =
            content.strip_prefix(MAGIC).filter(|_| crc32fast::hash(content).to_le_bytes() == *checksum)?;
        let mut index = Self::default();
        while !sections.is_empty() {
            let tag = sections.try_get_u32_le().ok()?;
            let mut payload = take_prefixed(&mut sections)?;
            match tag {
                CHECKSUMS => {
                    while !payload.is_empty() {
                        let range = payload.try_get_u64_le().ok()?..payload.try_get_u64_le().ok()?;
                        index.blocks.push((range, payload.try_get_u32_le().ok()?));
                    }
                }
                SORT_KEYS => {
                    index.rows = payload.try_get_u64_le().ok()? as usize;
                    while !payload.is_empty() {
                        index.keys.push(take_prefixed(&mut payload)?.to_vec());
                    }
                }
                INDEX_PLACES => {
                    while !payload.is_empty() {
                        let (kind, column) = (payload.try_get_u32_le().ok()?, payload.try_get_i32_le().ok()?);
                        let kind = [IndexKind::Bloom, IndexKind::Bitmap].into_iter().find(|own| *own as u32 == kind);
                        let (row_group, checksum) = (payload.try_get_u32_le().ok()?, payload.try_get_u32_le().ok()?);
                        let bytes = payload.try_get_u64_le().ok()?..payload.try_get_u64_le().ok()?;
                        index.places.extend(kind.map(|kind| IndexPlace { kind, column, row_group, bytes, checksum }));
                    }
                }
                _ => {}
            }
        }
        (!index.blocks.is_empty() && index.keys.len() == index.rows.div_ceil(ROWS_PER_KEY)).then_some(index)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut checksums = Vec::new();
        for (range, checksum) in &self.blocks {
            checksums.put_u64_le(range.start);
            checksums.put_u64_le(range.end);
            checksums.put_u32_le(*checksum);
        }
        let mut keys = (self.rows as u64).to_le_bytes().to_vec();
        self.keys.iter().for_each(|key| put_prefixed(&mut keys, key));
        let mut places = Vec::new();
        for IndexPlace { kind, column, row_group, bytes, checksum } in &self.places {
            [*kind as u32, *column as u32, *row_group, *checksum].into_iter().for_each(|part| places.put_u32_le(part));
            [bytes.start, bytes.end].into_iter().for_each(|offset| places.put_u64_le(offset));
        }

        let mut bytes = MAGIC.to_vec();
        let places = (!places.is_empty()).then_some((INDEX_PLACES, places));
        for (tag, payload) in [(CHECKSUMS, checksums), (SORT_KEYS, keys)].into_iter().chain(places) {
            bytes.put_u32_le(tag);
            put_prefixed(&mut bytes, &payload);
        }
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    /// The Parquet metadata and the eight bytes after it.
    pub fn footer(&self) -> Range<u64> {
        self.blocks.last().map_or(0..0, |(range, _)| range.clone())
    }

    /// Whether `bytes` are what was written at `range`, which is a column chunk or the footer.
    pub fn is_intact(&self, range: &Range<u64>, bytes: &[u8]) -> bool {
        let block = self.blocks.binary_search_by_key(&range.start, |(block, _)| block.start);
        block.is_ok_and(|block| self.blocks[block] == (range.clone(), crc32fast::hash(bytes)))
    }

    /// Ordered, disjoint row ranges that hold every row matching `predicate`.
    pub fn matching_rows(&self, sort_key: &[usize], predicate: &Predicate) -> Vec<Range<usize>> {
        let mut prefixes = vec![Vec::new()];
        let mut last_column = (None, None);
        for &column in sort_key {
            let Some(values) =
                predicate.values_of(column).filter(|values| values.len() * prefixes.len() <= MAX_KEY_RANGES)
            else {
                last_column = predicate.range_of(column);
                break;
            };
            prefixes =
                prefixes.iter().flat_map(|prefix| values.iter().map(|value| extended(prefix, Some(value)))).collect();
        }

        let mut ranges: Vec<Range<usize>> = Vec::new();
        for prefix in &prefixes {
            let (low, high) = (extended(prefix, last_column.0), extended(prefix, last_column.1));
            // Rows at `low` may begin inside the last stretch whose first key is below it.
            let first = self.keys.partition_point(|key| *key < low).saturating_sub(1);
            let end = self.keys.partition_point(|key| *key < high || key.starts_with(&high));
            let rows = first * ROWS_PER_KEY..(end * ROWS_PER_KEY).min(self.rows);
            match ranges.last_mut() {
                _ if rows.is_empty() => {}
                Some(previous) if previous.end >= rows.start => previous.end = previous.end.max(rows.end),
                _ => ranges.push(rows),
            }
        }
        ranges
    }

    pub fn memory_bytes(&self) -> usize {
        size_of_val(self.blocks.as_slice())
            + size_of_val(self.places.as_slice())
            + self.keys.iter().map(|key| size_of_val(key) + key.len()).sum::<usize>()
    }
}

fn extended(prefix: &[u8], value: Option<&Datum>) -> Vec<u8> {
    let mut key = prefix.to_vec();
    value.inspect(|value| value.write_key(&mut key));
    key
}

fn put_prefixed(bytes: &mut Vec<u8>, payload: &[u8]) {
    bytes.put_u32_le(payload.len() as u32);
    bytes.put_slice(payload);
}

fn take_prefixed<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = bytes.try_get_u32_le().ok()? as usize;
    bytes.split_off(..length)
}
