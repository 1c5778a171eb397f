//! A join's build side, indexed by its keys.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::buffer::NullBuffer;
use hydrofoil_functions::vectorised;

use super::Join;
use super::packing::Packing;
use crate::operators::budget::Budget;
use crate::operators::columns::{Columns, bytes_of, sliced};
use crate::operators::key::{Key, is_ordered_word};
use crate::operators::key_filter::Bitmap;
use crate::operators::key_table::{ABSENT, KeyTable};
use crate::operators::{BATCH_ROWS, mapped, rows_where, sorted_by_id};

pub(super) struct Table {
    pub columns: Columns,
    /// If set, the index is of the packed keys.
    packing: Option<Packing>,
    index: Index,
    pub rows: KeyRows,
    /// By row, for the join types that ask.
    pub is_matched: Vec<AtomicBool>,
    /// By position among the rows of repeated keys: how many after it are known to be matched.
    skips: Vec<AtomicU32>,
    /// How many partitions have yet to end. The last gives the rows that depend on them all.
    pub probing: AtomicUsize,
    _budget: Budget,
}

enum Index {
    /// A key's number is that of the keys below it. `before` counts those for each word of the bitmap.
    Dense {
        bitmap: Arc<Bitmap>,
        before: Vec<u32>,
    },
    Hashed(KeyTable),
}

/// The rows of each key, by its number.
pub(super) enum KeyRows {
    /// The number is the row, or no row is asked for.
    Same,
    One(Vec<u32>),
    Many {
        starts: Vec<u32>,
        rows: Vec<u32>,
    },
}

/// The rows whose key the table has, in order, and the numbers of those keys.
pub(super) struct Found {
    pub rows: Vec<u32>,
    pub ids: Vec<u32>,
}

impl Table {
    pub fn new(join: &Join, columns: Columns, probing: usize, budget: Budget) -> Self {
        let (keys, count) = (&columns[..join.keys], columns[0].len());
        let packing = Packing::new(keys);
        let packed = packing.as_ref().map(|packing| [packing.pack(keys, join.null_matches)]);
        let (keys, null_matches) = packed.as_ref().map_or((keys, join.null_matches), |packed| (packed, false));
        let (index, distinct, found) = match Index::dense(keys, null_matches) {
            Some((index, distinct)) => {
                let found = join.needs_build_rows().then(|| index.find(keys, null_matches));
                (index, distinct, found)
            }
            None => {
                let mut table = KeyTable::new(keys.len());
                table.reserve(count);
                let mut ids = Vec::with_capacity(count);
                for start in (0..count).step_by(BATCH_ROWS) {
                    let rows = BATCH_ROWS.min(count - start);
                    ids.extend(table.intern(&Key::all(&sliced(keys, start, rows)), rows));
                }
                let (distinct, found) = (table.len(), Found { rows: (0..count as u32).collect(), ids });
                (Index::Hashed(table), distinct, Some(found).filter(|_| join.needs_build_rows()))
            }
        };
        let rows = found.map_or(KeyRows::Same, |found| KeyRows::new(found, distinct));
        let is_matched = (0..if join.marks_build_rows() { count } else { 0 }).map(|_| AtomicBool::new(false)).collect();
        let has_skips = join.asks_only_of_build_rows() && matches!(rows, KeyRows::Many { .. });
        let skips: Vec<_> = (0..if has_skips { count } else { 0 }).map(|_| AtomicU32::new(0)).collect();
        budget.hold(bytes_of(&columns) + index.bytes() + (2 * count + skips.len()) * size_of::<u32>());
        Self { columns, packing, index, rows, is_matched, skips, probing: probing.into(), _budget: budget }
    }

    pub fn len(&self) -> usize {
        self.columns[0].len()
    }

    /// The first of some positions in `rows` whose row has no match yet, or their end, which is that of a key.
    #[inline]
    pub fn next_unmatched(&self, rows: &[u32], Range { start, end }: Range<usize>) -> usize {
        let (mut position, mut hops) = (start, 0);
        while position < end && self.is_matched[rows[position] as usize].load(Relaxed) {
            position += 1 + self.skips[position].load(Relaxed) as usize;
            hops += 1;
        }
        if hops > 1 {
            self.skips[start].store((position - start - 1) as u32, Relaxed);
        }
        position
    }

    pub fn bitmap(&self) -> Option<Arc<Bitmap>> {
        if let (Index::Dense { bitmap, .. }, None) = (&self.index, &self.packing) {
            Some(Arc::clone(bitmap))
        } else {
            None
        }
    }

    pub fn find(&self, keys: &[ArrayRef], null_matches: bool) -> Found {
        match &self.packing {
            Some(packing) => self.index.find(&[packing.pack(keys, null_matches)], false),
            None => self.index.find(keys, null_matches),
        }
    }
}

impl Index {
    /// With the count of distinct keys.
    fn dense(keys: &[ArrayRef], null_matches: bool) -> Option<(Self, usize)> {
        let [array] = keys else { return None };
        if !is_ordered_word(array.data_type()) || null_matches && array.null_count() > 0 {
            return None;
        }
        let key = Key::of(array);
        let bitmap = Bitmap::new(&key, key.extremes()?)?;
        let (mut before, count) = (vec![0; if bitmap.is_full { 0 } else { bitmap.bits.len() }], bitmap.count);
        let words = before.iter_mut().zip(&bitmap.bits);
        vectorised!(words.fold(0, |count, (before, bits)| {
            *before = count;
            count + bits.count_ones()
        }));
        Some((Self::Dense { bitmap: Arc::new(bitmap), before }, count))
    }

    fn find(&self, arrays: &[ArrayRef], null_matches: bool) -> Found {
        let (keys, count) = (Key::all(arrays), arrays[0].len());
        let mut ids = match (self, keys[0].words()) {
            (Self::Dense { bitmap, .. }, Some(words)) if bitmap.is_full => {
                let (position, count) = (bitmap.position(), bitmap.count);
                mapped(words, move |word| if position(word) < count { position(word) as u32 } else { ABSENT })
            }
            (Self::Dense { bitmap, before }, Some(words)) => {
                let (position, bits, before) = (bitmap.position(), bitmap.bits.as_slice(), before.as_slice());
                mapped(words, move |word| {
                    let position = position(word);
                    // The key's own bit becomes the highest, and those after it are lost.
                    let bits = bits[position / 64] << (63 - position % 64);
                    let id = (before[position / 64] + bits.count_ones()).wrapping_sub(1);
                    std::hint::select_unpredictable(bits >> 63 == 1, id, ABSENT)
                })
            }
            (Self::Hashed(table), _) => table.find(&keys, count),
            (Self::Dense { .. }, None) => unreachable!("both sides have keys of one type"),
        };
        let nulls = keys.iter().fold(None, |nulls, key| NullBuffer::union(nulls.as_ref(), key.nulls.as_ref()));
        if let Some(nulls) = nulls.filter(|_| !null_matches || matches!(self, Self::Dense { .. })) {
            (!nulls.inner()).set_indices().for_each(|row| ids[row] = ABSENT);
        }
        let all = ids.as_slice();
        if !vectorised!(all.iter().fold(false, |any, &id| any | (id == ABSENT))) {
            return Found { rows: (0..count as u32).collect(), ids };
        }
        let rows = rows_where(0..count as u32, move |row| all[row] != ABSENT);
        Found { ids: mapped(&rows, move |row| all[row as usize]), rows }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Dense { bitmap, before } => size_of_val(&bitmap.bits[..]) + size_of_val(&before[..]),
            Self::Hashed(table) => table.bytes(),
        }
    }
}

impl KeyRows {
    fn new(Found { rows, ids }: Found, distinct: usize) -> Self {
        if rows == ids {
            Self::Same
        } else if rows.len() == distinct {
            let mut by_id = vec![0; distinct];
            rows.iter().zip(&ids).for_each(|(&row, &id)| by_id[id as usize] = row);
            Self::One(by_id)
        } else {
            let (starts, rows) = sorted_by_id(&ids, distinct, rows.into_iter());
            Self::Many { starts, rows }
        }
    }
}
