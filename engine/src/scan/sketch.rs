//! Counts distinct values by keeping the smallest of their hashes.

use datafusion::arrow::array::{ArrayRef, UInt32Array};
use datafusion::common::hash_utils::{RandomState, create_hashes};
use hydrofoil_conf::Result;

use super::packed::Packed;

/// The standard error is one over its square root.
const KEPT_HASHES: usize = 1024;

#[derive(Default)]
pub(super) struct Sketch {
    /// In order.
    hashes: Vec<u64>,
    rows: usize,
}

impl Sketch {
    pub fn add<'a>(&mut self, arrays: impl IntoIterator<Item = &'a Packed>) -> Result<()> {
        const RECENT: usize = 4096;
        let (mut hashes, mut recent, mut bound) = (Vec::new(), vec![u64::MAX; RECENT], self.bound());
        for packed in arrays {
            let values = without_most_repeats(packed)?;
            hashes.clear();
            hashes.resize(values.len(), 0);
            create_hashes([&values], &RandomState::default(), &mut hashes)?;
            // Sorting is the cost, so most repeats are dropped first. The loop has no branch to mispredict.
            let mut kept = 0;
            for row in 0..hashes.len() {
                let hash = (hashes[row] ^ hashes[row] >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
                let is_low = hash < bound;
                let place = &mut recent[(hash >> 20) as usize % RECENT];
                let is_new = is_low & (*place != hash);
                (*place, hashes[kept]) = (if is_low { hash } else { *place }, hash);
                kept += usize::from(is_new);
            }
            self.hashes.extend_from_slice(&hashes[..kept]);
            self.rows += packed.stored.len();
            if self.hashes.len() > 2 * KEPT_HASHES {
                self.keep_least();
                bound = self.bound();
            }
        }
        self.keep_least();
        self.hashes.shrink_to(KEPT_HASHES);
        Ok(())
    }

    fn keep_least(&mut self) {
        self.hashes.sort_unstable();
        self.hashes.dedup();
        self.hashes.truncate(KEPT_HASHES);
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.hashes[..])
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Every hash below this is kept.
    fn bound(&self) -> u64 {
        self.hashes.get(KEPT_HASHES - 1).copied().unwrap_or(u64::MAX)
    }
}

/// Where there are few codes, one row of each is far less to unpack and hash.
fn without_most_repeats(packed: &Packed) -> Result<ArrayRef> {
    let Some(count) = packed.code_count().filter(|count| *count < packed.stored.len() / 2) else {
        return packed.clone().unpack();
    };
    let mut last_rows = vec![u32::MAX; count];
    packed.codes().into_iter().zip(0..).for_each(|(code, row)| last_rows[usize::from(code)] = row);
    last_rows.retain(|row| *row != u32::MAX);
    packed.take(&UInt32Array::from(last_rows))?.unpack()
}

/// In a table of which these are some row groups. The less their values overlap, the more the other row groups add.
pub(super) fn distinct_values(sketches: &[&Sketch], table_rows: f64) -> f64 {
    let bound = sketches.iter().map(|sketch| sketch.bound()).min().unwrap_or(u64::MAX);
    let below = sketches.iter().flat_map(|sketch| sketch.hashes.iter().copied().take_while(|hash| *hash < bound));
    let (mut hashes, scale) = (Vec::from_iter(below), u64::MAX as f64 / bound as f64);
    let (sampled, rows) = (sketches.len() as f64, sketches.iter().map(|sketch| sketch.rows).sum::<usize>() as f64);
    if hashes.is_empty() {
        return table_rows;
    }
    let each = hashes.len() as f64 * scale / sampled;
    hashes.sort();
    hashes.dedup();
    let (together, groups) = (hashes.len() as f64 * scale, sampled * (table_rows / rows).max(1.0));
    if sketches.len() == 1 {
        return if together < rows / 10.0 { together } else { together * groups }.min(table_rows);
    }
    // Each row group is taken to hold the same share of all the values, which their overlap gives away.
    let in_groups = |share: f64, groups: f64| each * (1.0 - (1.0 - share).powf(groups)) / share;
    let (mut low, mut high) = (1e-9, 1.0);
    for _ in 0..30 {
        let share = (low + high) / 2.0;
        *(if in_groups(share, sampled) > together { &mut low } else { &mut high }) = share;
    }
    in_groups(high, groups).min(table_rows)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::Int64Array;

    use super::*;

    /// Of a table of 50 row groups of 100,000 rows, from three of them.
    fn estimated(value: impl Fn(i64) -> i64) -> f64 {
        let sketches = [8, 25, 41].map(|group| {
            let mut sketch = Sketch::default();
            let values = Int64Array::from_iter_values((group * 100_000..(group + 1) * 100_000).map(&value));
            sketch.add([&Packed::new(Arc::new(values))]).unwrap();
            sketch
        });
        distinct_values(&sketches.each_ref(), 5e6)
    }

    #[test]
    fn clustered_and_scattered_values_are_both_counted() {
        let scattered = |row: i64| (hashed(row) >> 1) as i64;
        let cases: [(&dyn Fn(i64) -> i64, f64); 5] = [
            (&|row| row, 5e6),
            (&|row| row / 4, 1.25e6),
            (&|row| row / 2500, 2000.0),
            (&|row| scattered(row) % 7, 7.0),
            (&|row| scattered(row) % 400_000, 400_000.0),
        ];
        for (value, expected) in cases {
            let ratio = estimated(value) / expected;
            assert!((0.8..1.25).contains(&ratio), "{ratio} times {expected}");
        }
    }

    fn hashed(row: i64) -> u64 {
        std::hash::BuildHasher::hash_one(&foldhash::quality::FixedState::with_seed(7), row)
    }
}
