//! The distinct keys of a hash table, a column at a time.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::{Buffer, ScalarBuffer};
use datafusion::arrow::datatypes::*;
use datafusion::common::Result;

use super::key::{Key, KeyValues, LONGEST_INLINE_TEXT, long_text};

/// One of `words` and `wide` is used. Long text lies in `blocks`, and its views in `wide`.
pub(super) struct StoredKey {
    pub words: Vec<i64>,
    wide: Vec<u128>,
    blocks: Vec<Vec<u8>>,
    nulls: NullBufferBuilder,
    may_have_filler: bool,
}

impl StoredKey {
    pub fn new() -> Self {
        Self {
            words: Vec::new(),
            wide: Vec::new(),
            blocks: Vec::new(),
            nulls: NullBufferBuilder::new(0),
            may_have_filler: false,
        }
    }

    pub fn append(&mut self, key: &Key, rows: &[u32]) {
        self.may_have_filler |= !rows.is_empty() && key.has_filler();
        let rows = rows.iter().map(|&row| row as usize);
        match &key.nulls {
            None => self.nulls.append_n_non_nulls(rows.len()),
            Some(nulls) => rows.clone().for_each(|row| self.nulls.append(nulls.is_valid(row))),
        }
        match &key.values {
            KeyValues::Words(words) => self.words.extend(rows.map(|row| words[row])),
            KeyValues::Wide(values) => self.wide.extend(rows.map(|row| values[row])),
            KeyValues::Text { views, buffers } => {
                let blocks = &mut self.blocks;
                self.wide.extend(rows.map(|row| match views[row] as u32 {
                    ..=LONGEST_INLINE_TEXT => views[row],
                    _ => store(views[row], long_text(views[row], buffers), blocks),
                }));
            }
        }
    }

    /// Adds to `differing` each of `rows` whose key is not the one stored under its id.
    pub fn compare(&self, key: &Key, rows: &[u32], ids: &[u32], differing: &mut Vec<u32>) {
        #[inline(always)]
        fn check(rows: &[u32], ids: &[u32], differing: &mut Vec<u32>, is_same: impl Fn(usize, usize) -> bool) {
            for &row in rows {
                if !is_same(row as usize, ids[row as usize] as usize) {
                    differing.push(row);
                }
            }
        }
        if (key.nulls.is_some() || self.nulls.as_slice().is_some()) && (self.may_have_filler || key.has_filler()) {
            check(rows, ids, differing, |row, id| key.is_valid(row) == self.nulls.is_valid(id));
        }
        match &key.values {
            KeyValues::Words(words) => check(rows, ids, differing, |row, id| words[row] == self.words[id]),
            KeyValues::Wide(values) => check(rows, ids, differing, |row, id| values[row] == self.wide[id]),
            KeyValues::Text { views, buffers } => check(rows, ids, differing, |row, id| match views[row] as u32 {
                ..=LONGEST_INLINE_TEXT => views[row] == self.wide[id],
                _ => {
                    views[row] as u64 == self.wide[id] as u64
                        && is_same_text(long_text(views[row], buffers), long_text(self.wide[id], &self.blocks))
                }
            }),
        }
    }

    pub fn bytes(&self) -> usize {
        let text: usize = self.blocks.iter().map(Vec::capacity).sum();
        self.words.capacity() * size_of::<i64>() + self.wide.capacity() * size_of::<u128>() + text
    }

    pub fn finish(self, data_type: &DataType) -> Result<ArrayRef> {
        let Self { words, mut wide, blocks, mut nulls, .. } = self;
        let nulls = nulls.finish();
        if let Some(nulls) = nulls.as_ref().filter(|_| !wide.is_empty()) {
            (!nulls.inner()).set_indices().for_each(|id| wide[id] = 0);
        }
        let buffers: Vec<Buffer> = blocks.into_iter().map(Buffer::from_vec).collect();
        let rows = words.len().max(wide.len());
        let values = match (data_type, data_type.primitive_width()) {
            (DataType::Utf8View, _) => return Ok(Arc::new(StringViewArray::try_new(wide.into(), buffers, nulls)?)),
            (DataType::BinaryView, _) => return Ok(Arc::new(BinaryViewArray::try_new(wide.into(), buffers, nulls)?)),
            (DataType::Boolean, _) => words.iter().map(|&word| word == 1).collect(),
            (_, Some(1)) => Buffer::from_vec(super::mapped(&words, |word| word as u8)),
            (_, Some(2)) => Buffer::from_vec(super::mapped(&words, |word| word as u16)),
            (_, Some(4)) => Buffer::from_vec(super::mapped(&words, |word| word as u32)),
            (_, Some(8)) => Buffer::from_vec(words),
            _ => ScalarBuffer::from(wide).into_inner(),
        };
        Ok(make_array(ArrayData::builder(data_type.clone()).len(rows).add_buffer(values).nulls(nulls).build()?))
    }
}

/// Of two long texts of one length. A call to `memcmp` costs more than comparing most keys.
#[inline(always)]
fn is_same_text(left: &[u8], right: &[u8]) -> bool {
    match left.len() {
        ..=16 => (left.first_chunk::<8>() == right.first_chunk()) & (left.last_chunk::<8>() == right.last_chunk()),
        17..=32 => (left.first_chunk::<16>() == right.first_chunk()) & (left.last_chunk::<16>() == right.last_chunk()),
        _ => left == right,
    }
}

/// Returns the view of the copy.
fn store(view: u128, text: &[u8], blocks: &mut Vec<Vec<u8>>) -> u128 {
    const LEAST_BLOCK_BYTES: usize = 4 << 10;
    const MOST_BLOCK_BYTES: usize = 8 << 20;
    if blocks.last().is_none_or(|block| block.capacity() - block.len() < text.len()) {
        let next = blocks.last().map_or(LEAST_BLOCK_BYTES, |block| (4 * block.capacity()).min(MOST_BLOCK_BYTES));
        blocks.push(Vec::with_capacity(next.max(text.len())));
    }
    let index = blocks.len() - 1;
    let stored = ByteView::from(view).with_buffer_index(index as u32).with_offset(blocks[index].len() as u32);
    blocks[index].extend_from_slice(text);
    stored.into()
}
