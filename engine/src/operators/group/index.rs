//! Gives each distinct key the number of its group: by position while one integer key stays in a narrow range, and
//! otherwise by hash.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;

use super::evicted::ascending_runs;
use crate::operators::columns::Columns;
use crate::operators::key::{Key, KeyValues, is_ordered_word};
use crate::operators::key_table::KeyTable;
use crate::operators::stored_key::StoredKey;
use crate::operators::{mapped, rows_where};

pub(super) enum GroupIndex {
    Direct(Direct),
    Hashed(KeyTable),
}

pub(super) struct Direct {
    /// A group's number plus one. The first is that of NULL, and the others are those of the words from `min` on.
    slots: Vec<u32>,
    min: i64,
    /// Of the keys so far.
    extremes: (i64, i64),
    rows_seen: usize,
    stored: StoredKey,
}

impl GroupIndex {
    pub fn new(types: &[DataType]) -> Self {
        match types {
            [only] if is_ordered_word(only) => Self::Direct(Direct {
                slots: vec![0],
                min: 0,
                extremes: (i64::MAX, i64::MIN),
                rows_seen: 0,
                stored: StoredKey::new(),
            }),
            _ => Self::Hashed(KeyTable::new(types.len())),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Direct(direct) => direct.stored.words.len(),
            Self::Hashed(table) => table.len(),
        }
    }

    /// Whether the keys came in order, but for a few jumps.
    pub fn is_ascending(&self) -> bool {
        matches!(self, Self::Direct(direct) if ascending_runs(&direct.stored.words).is_some())
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Direct(direct) => size_of_val(direct.slots.as_slice()) + direct.stored.bytes(),
            Self::Hashed(table) => table.bytes(),
        }
    }

    /// Whether these keys can be numbered by position.
    pub fn has_room_for(&self, keys: &[Key], rows: usize) -> bool {
        matches!(self, Self::Direct(direct) if direct.widest_with(&keys[0], rows).is_some())
    }

    pub fn intern(&mut self, keys: &[Key], rows: usize) -> Vec<u32> {
        match self {
            Self::Hashed(table) => table.intern(keys, rows),
            Self::Direct(direct) => match direct.widest_with(&keys[0], rows) {
                Some(extremes) => direct.intern(&keys[0], extremes),
                None => {
                    *self = Self::Hashed(direct.to_hashed());
                    self.intern(keys, rows)
                }
            },
        }
    }

    pub fn finish(self, types: &[DataType]) -> Result<Columns> {
        let stored = match self {
            Self::Direct(direct) => vec![direct.stored],
            Self::Hashed(table) => table.columns,
        };
        stored.into_iter().zip(types).map(|(stored, data_type)| stored.finish(data_type)).collect()
    }
}

impl Direct {
    /// The extremes with these keys too, unless they are too far apart.
    fn widest_with(&self, key: &Key, rows: usize) -> Option<(i64, i64)> {
        const SLOTS_FOR_A_ROW: usize = 512;
        const MOST_SLOTS: usize = 1 << 22;
        let (min, max) = key.extremes()?;
        let (min, max) = (min.min(self.extremes.0), max.max(self.extremes.1));
        let most = (SLOTS_FOR_A_ROW * (self.rows_seen + rows)).min(MOST_SLOTS) as u64;
        (min > max || max.abs_diff(min) < most).then_some((min, max))
    }

    fn intern(&mut self, key: &Key, extremes: (i64, i64)) -> Vec<u32> {
        let words = key.words().unwrap_or_default();
        self.cover(extremes);
        self.rows_seen += words.len();
        let min = self.min;
        let mut positions = mapped(words, move |word| (word.wrapping_sub(min) as u32).wrapping_add(1));
        if let Some(nulls) = &key.nulls {
            (!nulls.inner()).set_indices().for_each(|row| positions[row] = 0);
        }
        // Passes without branches, in which no row waits for the one before.
        let (slots, positions) = (self.slots.as_mut_slice(), positions.as_slice());
        let is_first = |row: usize| row == 0 || positions[row] != positions[row - 1];
        let mut new_rows =
            rows_where(0..positions.len() as u32, |row| is_first(row) & (slots[positions[row] as usize] == 0));
        let mut count = self.stored.words.len() as u32;
        new_rows.retain(|&row| {
            let slot = &mut slots[positions[row as usize] as usize];
            let is_new = *slot == 0;
            if is_new {
                count += 1;
                *slot = count;
            }
            is_new
        });
        self.stored.append(key, &new_rows);
        let slots = &*slots;
        mapped(positions, move |position| slots[position as usize] - 1)
    }

    fn cover(&mut self, (min, max): (i64, i64)) {
        let (old_min, old_max) = std::mem::replace(&mut self.extremes, (min, max));
        if min > max || min >= self.min && max.abs_diff(self.min) < self.slots.len() as u64 - 1 {
            return;
        }
        // With room on the side that grew, so that keys that come in order are not copied for every batch.
        let spare = if old_min > old_max { 0 } else { max.abs_diff(min) as usize };
        let new_min = if min < old_min { min.saturating_sub(spare as i64) } else { min };
        let mut slots = vec![0; max.abs_diff(new_min) as usize + 2 + if max > old_max { spare } else { 0 }];
        slots[0] = self.slots[0];
        if old_min <= old_max {
            let used = &self.slots[old_min.abs_diff(self.min) as usize + 1..=old_max.abs_diff(self.min) as usize + 1];
            slots[old_min.abs_diff(new_min) as usize + 1..][..used.len()].copy_from_slice(used);
        }
        (self.slots, self.min) = (slots, new_min);
    }

    /// With the same numbers.
    fn to_hashed(&self) -> KeyTable {
        let words = &self.stored.words;
        let nulls = (self.slots[0] != 0).then(|| (1..=words.len() as u32).map(|id| id != self.slots[0]).collect());
        KeyTable::of_distinct(&[Key { values: KeyValues::Words(words.clone().into()), nulls }], words.len())
    }
}
