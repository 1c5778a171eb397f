//! What a join's build side says of one key column, so that scans can drop rows that will find no match.

use std::ops::Bound::Included;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef};
use hydrofoil_catalog::{Datum, Predicate};
use hydrofoil_functions::vectorised;

use super::key::{Key, hashes, is_ordered_word};

/// Set when the build side is complete, which is before the probe side starts. A join that spills leaves it empty.
pub(crate) type KeyFilterSlot = Arc<OnceLock<Arc<KeyFilter>>>;

#[derive(Debug)]
pub(crate) struct KeyFilter {
    pub members: Members,
    pub passes_null: bool,
    /// Of keys that are ordered words.
    pub extremes: Option<(i64, i64)>,
    /// All keys but NULL, in order, if they are few.
    few: Option<Vec<Datum>>,
}

#[derive(Debug)]
pub(crate) enum Members {
    Exact(Arc<Bitmap>),
    Likely(Bloom),
    Unknown,
}

/// One bit for each word from `min` on. The bit at `end`, after the last, is clear.
#[derive(Debug)]
pub(crate) struct Bitmap {
    min: i64,
    end: u64,
    pub(super) bits: Vec<u64>,
    pub(super) count: usize,
    pub is_full: bool,
}

/// Each key sets three bits of one word.
#[derive(Debug)]
pub(crate) struct Bloom(Vec<u64>);

impl KeyFilter {
    /// `bitmap` is that of these keys, if the join has made it already.
    pub(super) fn new(keys: &ArrayRef, bitmap: Option<Arc<Bitmap>>, null_matches: bool) -> Self {
        const FEW_KEYS: usize = 1024;
        // A larger filter is no faster to test than the join's own table.
        const MOST_BLOOM_KEYS: usize = 8 << 20;
        let key = Key::of(keys);
        let extremes = key.extremes().filter(|_| is_ordered_word(keys.data_type()));
        let members = match bitmap.or_else(|| Bitmap::new(&key, extremes?).map(Arc::new)) {
            Some(bitmap) => Members::Exact(bitmap),
            None if keys.len() <= MOST_BLOOM_KEYS => Members::Likely(Bloom::new(&hashes(&[key], keys.len()))),
            None => Members::Unknown,
        };
        let list = || {
            let valid = (0..keys.len()).filter(|&row| keys.is_valid(row));
            let mut values = valid.map(|row| Datum::from_array(keys, row)).collect::<Option<Vec<_>>>()?;
            values.sort();
            values.dedup();
            Some(values)
        };
        // Floats that differ in bits can be equal, as 0 and -0 are.
        let few = (keys.len() <= FEW_KEYS && !keys.data_type().is_floating()).then(list).flatten();
        Self { members, passes_null: null_matches && keys.null_count() > 0, extremes, few }
    }

    /// For pruning by the table's column number `column`.
    pub fn predicate(&self, column: usize) -> Predicate {
        let bound = |word: i64| Included(Datum::Int(word.into()));
        let values = match (&self.few, self.extremes) {
            (Some(values), _) => Predicate::In { column, values: values.clone() },
            (None, Some((min, max))) => Predicate::Range { column, low: bound(min), high: bound(max) },
            (None, None) => Predicate::Always,
        };
        if self.passes_null { Predicate::Or(vec![values, Predicate::IsNull(column)]) } else { values }
    }

    /// Whether a key may lie between two words, or be one of them.
    pub fn may_meet(&self, least: i64, greatest: i64) -> bool {
        let Some(values) = &self.few else {
            return self.extremes.is_none_or(|(min, max)| min <= greatest && least <= max);
        };
        let first = values.partition_point(|value| *value < Datum::Int(least.into()));
        values.get(first).is_some_and(|value| *value <= Datum::Int(greatest.into()))
    }

    /// A verdict for each of `values`. That of a NULL means nothing.
    pub fn test(&self, values: &ArrayRef) -> Vec<bool> {
        let key = Key::of(values);
        match (&self.members, key.words()) {
            (Members::Exact(bitmap), Some(words)) => words.iter().copied().map(bitmap.test()).collect(),
            (Members::Likely(bloom), _) => hashes(&[key], values.len()).into_iter().map(bloom.test()).collect(),
            _ => vec![true; values.len()],
        }
    }
}

impl Bitmap {
    /// `None` if the keys are too far apart.
    pub(super) fn new(key: &Key, (min, max): (i64, i64)) -> Option<Self> {
        const FREE_BITS: u64 = 1 << 20;
        const BITS_FOR_A_KEY: u64 = 512;
        const MOST_BITS: u64 = 1 << 30;
        let words = key.words()?;
        let end = if min > max { 0 } else { max.abs_diff(min).checked_add(1)? };
        if end > (FREE_BITS + BITS_FOR_A_KEY * words.len() as u64).min(MOST_BITS) {
            return None;
        }
        let mut bits = vec![0u64; end as usize / 64 + 1];
        let mut set = |word: i64| bits[word.abs_diff(min) as usize / 64] |= 1 << (word.abs_diff(min) % 64);
        match &key.nulls {
            None => words.iter().for_each(|&word| set(word)),
            Some(nulls) => nulls.valid_indices().for_each(|row| set(words[row])),
        }
        let all = bits.as_slice();
        let count = vectorised!(all.iter().map(|bits| bits.count_ones() as usize).sum());
        Some(Self { min, end, bits, count, is_full: count as u64 == end })
    }

    /// Of a word's bit.
    #[inline(always)]
    pub(super) fn position(&self) -> impl Fn(i64) -> usize {
        let (min, end) = (self.min, self.end);
        move |word| (word.wrapping_sub(min) as u64).min(end) as usize
    }

    /// It holds its own copy of the fields, so that a loop keeps them in registers.
    #[inline(always)]
    pub fn test(&self) -> impl Fn(i64) -> bool {
        let (position, bits) = (self.position(), self.bits.as_slice());
        move |word| {
            let position = position(word);
            bits[position / 64] >> (position % 64) & 1 == 1
        }
    }
}

impl Bloom {
    fn new(hashes: &[u64]) -> Self {
        const KEYS_FOR_A_WORD: usize = 4;
        let mut words = vec![0; (hashes.len() / KEYS_FOR_A_WORD).next_power_of_two().max(512)];
        for &hash in hashes {
            let (position, mask) = Self::place(&words, hash);
            words[position] |= mask;
        }
        Self(words)
    }

    /// Of a key's hash.
    #[inline(always)]
    pub fn test(&self) -> impl Fn(u64) -> bool {
        let words = self.0.as_slice();
        move |hash| {
            let (position, mask) = Self::place(words, hash);
            words[position] & mask == mask
        }
    }

    #[inline(always)]
    fn place(words: &[u64], hash: u64) -> (usize, u64) {
        let bit = |shift: u32| 1u64 << ((hash >> shift) % 64);
        ((hash >> (64 - words.len().trailing_zeros())) as usize, bit(0) | bit(12) | bit(24))
    }
}
