//! Numbers distinct keys from 0, a batch at a time.
//!
//! A slot holds 32 bits of a hash and a key's number. Rows are first matched by those bits alone, and their keys are
//! then compared a column at a time. The few that differ try again under a hash of their hash.

use super::key::{Key, hashes, mix};
use super::stored_key::StoredKey;
use super::{mapped, rows_where};

pub(super) const ABSENT: u32 = u32::MAX;
/// So that positions fit in the 32 bits of hash that a slot has.
pub(super) const MOST_KEYS: usize = 1 << 30;

pub(super) struct KeyTable {
    pub columns: Vec<StoredKey>,
    len: usize,
    /// The hash is the high half, and the number plus one the low. Linear probing, at most half full.
    slots: Vec<u64>,
}

impl KeyTable {
    pub fn new(columns: usize) -> Self {
        Self { columns: (0..columns).map(|_| StoredKey::new()).collect(), len: 0, slots: vec![0; 2] }
    }

    /// The keys are all different, and each gets its row's number.
    pub fn of_distinct(keys: &[Key], rows: usize) -> Self {
        let mut table = Self::new(keys.len());
        table.reserve(rows);
        for mut hash in hashes(keys, rows) {
            while table.slots[table.position_of(hash)] != 0 {
                hash = mix(hash, 1);
            }
            table.add(table.position_of(hash), hash);
        }
        let all: Vec<u32> = (0..rows as u32).collect();
        table.columns.iter_mut().zip(keys).for_each(|(stored, key)| stored.append(key, &all));
        table
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.slots.as_slice()) + self.columns.iter().map(StoredKey::bytes).sum::<usize>()
    }

    /// Makes room for this many keys in all.
    pub fn reserve(&mut self, keys: usize) {
        if 2 * keys <= self.slots.len() {
            return;
        }
        // While it is small, skipping a size saves more than the room costs.
        const SMALL_SLOTS: usize = 1 << 18;
        let slots = (2 * keys).next_power_of_two().max((4 * self.slots.len()).min(SMALL_SLOTS));
        let old = std::mem::replace(&mut self.slots, vec![0; slots]);
        for position in rows_where(0..old.len() as u32, |position| old[position] != 0) {
            let slot = old[position as usize];
            let position = self.position_of(slot);
            self.slots[position] = slot;
        }
    }

    /// The number of each row's key, which is new if the key is.
    pub fn intern(&mut self, keys: &[Key], rows: usize) -> Vec<u32> {
        self.reserve(self.len + rows);
        let mut hashes = hashes(keys, rows);
        let mut ids = self.first_guesses(&hashes);
        let mut unsettled = rows_where(0..rows as u32, |row| ids[row] == ABSENT);
        let mut unchecked: Vec<u32> = (0..rows as u32).collect();
        while !unchecked.is_empty() {
            let mut new_rows = Vec::with_capacity(unsettled.len());
            for &row in &unsettled {
                let hash = hashes[row as usize];
                let position = self.position_of(hash);
                if self.slots[position] == 0 {
                    self.add(position, hash);
                    new_rows.push(row);
                }
                ids[row as usize] = self.slots[position] as u32 - 1;
            }
            self.columns.iter_mut().zip(keys).for_each(|(stored, key)| stored.append(key, &new_rows));
            if new_rows.len() == unchecked.len() {
                break;
            }
            unchecked = self.rehash_differing(keys, &unchecked, &ids, &mut hashes);
            unsettled.clone_from(&unchecked);
        }
        ids
    }

    /// The number of each row's key, or [`ABSENT`].
    pub fn find(&self, keys: &[Key], rows: usize) -> Vec<u32> {
        let mut hashes = hashes(keys, rows);
        let mut ids = self.first_guesses(&hashes);
        let is_crowded = |row: usize| (ids[row] == ABSENT) & (self.slots[home_of(&self.slots, hashes[row])] != 0);
        let mut unsettled = rows_where(0..rows as u32, is_crowded);
        let mut unchecked: Vec<u32> = (0..rows as u32).collect();
        while !unchecked.is_empty() {
            for &row in &unsettled {
                ids[row as usize] = (self.slots[self.position_of(hashes[row as usize])] as u32).wrapping_sub(1);
            }
            let found = rows_where(unchecked.into_iter(), |row| ids[row] != ABSENT);
            unchecked = self.rehash_differing(keys, &found, &ids, &mut hashes);
            unsettled.clone_from(&unchecked);
        }
        ids
    }

    /// It has no branch, so the processor fetches many slots at once, and later passes find them in its cache.
    fn first_guesses(&self, hashes: &[u64]) -> Vec<u32> {
        let slots = self.slots.as_slice();
        mapped(hashes, move |hash| {
            let slot = slots[home_of(slots, hash)];
            std::hint::select_unpredictable((slot ^ hash) >> 32 == 0, (slot as u32).wrapping_sub(1), ABSENT)
        })
    }

    fn rehash_differing(&self, keys: &[Key], rows: &[u32], ids: &[u32], hashes: &mut [u64]) -> Vec<u32> {
        let mut differing = Vec::new();
        self.columns.iter().zip(keys).for_each(|(stored, key)| stored.compare(key, rows, ids, &mut differing));
        differing.sort_unstable();
        differing.dedup();
        differing.iter().for_each(|&row| hashes[row as usize] = mix(hashes[row as usize], 1));
        differing
    }

    #[inline(always)]
    fn add(&mut self, position: usize, hash: u64) {
        self.len += 1;
        self.slots[position] = hash >> 32 << 32 | self.len as u64;
    }

    /// Of the slot that has these 32 bits, or else of the empty one that would.
    #[inline(always)]
    fn position_of(&self, hash: u64) -> usize {
        let mut position = home_of(&self.slots, hash);
        while self.slots[position] != 0 && (self.slots[position] ^ hash) >> 32 != 0 {
            position = (position + 1) & (self.slots.len() - 1);
        }
        position
    }
}

#[inline(always)]
fn home_of(slots: &[u64], hash: u64) -> usize {
    (hash >> (64 - slots.len().trailing_zeros())) as usize
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, Int64Array};

    use super::*;

    #[test]
    fn null_differs_from_the_value_that_lies_under_it() {
        let keys = |words: Vec<Option<i64>>| [Key::of(&(Arc::new(Int64Array::from(words)) as ArrayRef))];
        let filler = Some(keys(vec![None])[0].words().unwrap()[0]);
        for (first, second) in [(None, filler), (filler, None)] {
            let mut table = KeyTable::new(1);
            table.intern(&keys(vec![first]), 1);
            assert_eq!(table.find(&keys(vec![second]), 1), [ABSENT]);
            assert_eq!(table.intern(&keys(vec![second, first]), 2), [1, 0]);
        }
    }

    #[test]
    fn keys_whose_hashes_share_a_slot_get_their_own_numbers() {
        let mut seen = HashMap::new();
        let scattered = (1..).map(|number| mix(number, 7) as i64);
        let pair = scattered.filter_map(|word| Some((seen.insert(mix(0, word as u64) >> 32, word)?, word))).next();
        let (first, second) = pair.unwrap();
        let keys = |words: Vec<i64>| [Key::of(&(Arc::new(Int64Array::from(words)) as ArrayRef))];

        let mut table = KeyTable::new(1);
        assert_eq!(table.intern(&keys(vec![first]), 1), [0]);
        assert_eq!(table.find(&keys(vec![second, first]), 2), [ABSENT, 0]);
        assert_eq!(table.intern(&keys(vec![second, first, second]), 3), [1, 0, 1]);
        table.reserve(1000);
        assert_eq!(table.find(&keys(vec![second, first]), 2), [1, 0]);
    }
}
