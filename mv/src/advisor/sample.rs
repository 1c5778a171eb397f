//! A uniform sample of a join's rows, from which the size of any grouping of them is estimated.
//!
//! It costs one pass over the join, however many groupings are then weighed.

use std::collections::HashMap;

use datafusion::arrow::array::{Array, AsArray, RecordBatch, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use futures::TryStreamExt;
use hydrofoil_conf::Result;
use hydrofoil_engine::BatchStream;
use xxhash_rust::xxh3::xxh3_64;

/// When it has more, half are dropped.
const MAX_SAMPLED_ROWS: usize = 1 << 18;
/// Of a stored aggregate, after compression.
const AGGREGATE_BYTES: f64 = 4.0;
const MAX_SKETCH_BYTES: f64 = 16_384.0;
/// Footers and indexes.
const FIXED_BYTES: f64 = 2000.0;

pub(super) struct Sample {
    /// Of the join.
    pub rows: u64,
    /// Each sampled row's lot. A row stays while its lot is below a falling limit.
    lots: Vec<u64>,
    columns: HashMap<String, Column>,
}

#[derive(Default)]
struct Column {
    hashes: Vec<u64>,
    /// The bytes and the count of the values that were ever sampled.
    seen: (usize, usize),
    distinct: f64,
}

impl Sample {
    /// `texts` name the leading columns of `batches`.
    pub async fn draw(texts: Vec<String>, mut batches: BatchStream) -> Result<Self> {
        let columns = texts.iter().map(|text| (text.clone(), Column::default())).collect();
        let (mut sample, mut limit) = (Self { rows: 0, lots: Vec::new(), columns }, u64::MAX);
        while let Some(batch) = batches.try_next().await? {
            sample.add(&texts, &batch, limit)?;
            while sample.lots.len() > MAX_SAMPLED_ROWS {
                limit /= 2;
                for column in sample.columns.values_mut() {
                    let mut lots = sample.lots.iter();
                    column.hashes.retain(|_| lots.next().is_some_and(|lot| *lot <= limit));
                }
                sample.lots.retain(|lot| *lot <= limit);
            }
        }
        for column in sample.columns.values_mut() {
            column.distinct = distinct_values(column.hashes.clone(), sample.rows);
        }
        Ok(sample)
    }

    fn add(&mut self, texts: &[String], batch: &RecordBatch, limit: u64) -> Result<()> {
        let lots = (0..batch.num_rows() as u32).map(|row| (row, xxh3_64(&(self.rows + u64::from(row)).to_le_bytes())));
        let (rows, lots): (Vec<u32>, Vec<u64>) = lots.filter(|(_, lot)| *lot <= limit).unzip();
        let rows = UInt32Array::from(rows);
        self.rows += batch.num_rows() as u64;
        self.lots.extend(lots);
        for (text, values) in texts.iter().zip(batch.columns()) {
            let (values, column) = (take(values, &rows, None)?, self.columns.entry(text.clone()).or_default());
            let mut hashes = vec![0; values.len()];
            create_hashes([&values], &RandomState::default(), &mut hashes)?;
            column.hashes.extend(hashes);
            let bytes = match values.as_string_view_opt() {
                Some(texts) => texts.iter().flatten().map(str::len).sum(),
                None => values.len() * values.data_type().primitive_width().unwrap_or(8).min(8),
            };
            column.seen = (column.seen.0 + bytes, column.seen.1 + values.len());
        }
        Ok(())
    }

    pub fn distinct(&self, text: &str) -> f64 {
        self.columns.get(text).map_or(1.0, |column| column.distinct)
    }

    pub fn groups<'a>(&self, keys: impl Iterator<Item = &'a String>) -> f64 {
        let mut combined = vec![0_u64; self.lots.len()];
        for column in keys.filter_map(|key| self.columns.get(key)) {
            for (all, hash) in combined.iter_mut().zip(&column.hashes) {
                *all = (all.rotate_left(23) ^ hash).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            }
        }
        distinct_values(combined, self.rows)
    }

    /// A key takes a code in each row and each of its values once, unless its plain values take less.
    pub fn bytes<'a>(&self, rows: f64, keys: impl Iterator<Item = &'a String>, aggregates: usize) -> f64 {
        let key_bytes = |column: &Column| {
            let width = column.seen.0 as f64 / column.seen.1.max(1) as f64;
            (rows * column.distinct.max(1.0).log2() / 8.0 + column.distinct * width).min(rows * width)
        };
        let keys: f64 = keys.filter_map(|key| self.columns.get(key)).map(key_bytes).sum();
        FIXED_BYTES + keys + rows * aggregates as f64 * AGGREGATE_BYTES
    }

    /// The state of a distinct count or a percentile grows with its group, up to a limit.
    pub fn sketch_bytes(&self, rows: f64, sketches: usize) -> f64 {
        sketches as f64 * (self.rows as f64 * AGGREGATE_BYTES).min(rows * MAX_SKETCH_BYTES)
    }
}

/// Chao's estimate of the values that the sample missed, from those that it has once and twice; and Shen, Chao and
/// Lin's of how many of them the other rows hold.
fn distinct_values(mut hashes: Vec<u64>, rows: u64) -> f64 {
    hashes.sort_unstable();
    let (mut seen, mut once, mut twice) = (0.0, 0.0_f64, 0.0);
    for run in hashes.chunk_by(|left, right| left == right) {
        seen += 1.0;
        once += f64::from(run.len() == 1);
        twice += f64::from(run.len() == 2);
    }
    if once < 2.0 {
        return seen;
    }
    let (sampled, missed) = (hashes.len() as f64, once * (once - 1.0) / (2.0 * (twice + 1.0)));
    seen - missed * ((rows as f64 - sampled) * (-once / (sampled * missed + once)).ln_1p()).exp_m1()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_tells_how_many_groups_the_rows_have() {
        // Ten million draws from `domain` values leave domain * (1 - e^(-draws / domain)) distinct ones.
        for domain in [7_u64, 30_000, 2_000_000, 20_000_000] {
            let sampled = (0..100_000_u64).map(|row| xxh3_64(&row.to_le_bytes()) % domain).collect();
            let expected = domain as f64 * -(-1e7 / domain as f64).exp_m1();
            let estimate = distinct_values(sampled, 10_000_000);
            assert!((estimate / expected - 1.0).abs() < 0.1, "{estimate} for {expected}");
        }
        assert_eq!(distinct_values(vec![1, 2, 3, 3], 4), 3.0);
        assert_eq!(distinct_values(Vec::new(), 0), 0.0);
    }
}
