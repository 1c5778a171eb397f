//! Counts of doubles in buckets with fixed edges, so that neither the order of values nor of merges matters.
//!
//! A bucket is written as twice its count, plus one if its least and greatest values differ; and then those values.

use std::collections::BTreeMap;

use super::{Summarizer, Value, read_float, read_number, write_number};

pub(super) type ExactBuckets = Buckets<0>;
/// Keeps 8 bits of a double's 52.
pub(super) type RoundedBuckets = Buckets<44>;

#[derive(Default)]
pub(super) struct Buckets<const DROPPED_BITS: u32>(BTreeMap<i64, Bucket>);

#[derive(Clone, Copy)]
struct Bucket {
    count: u64,
    least: f64,
    greatest: f64,
}

/// Interpolates between the two nearest ranks. The values in a bucket are taken to be evenly spread.
/// `rank` takes the number of values, and counts from 0.
pub(crate) fn quantile(bytes: &[u8], rank: impl Fn(f64) -> f64) -> Option<f64> {
    let buckets = read(bytes)?;
    let last = buckets.iter().map(|bucket| bucket.count).sum::<u64>().checked_sub(1)? as f64;
    let rank = rank(last + 1.0).min(last);
    let value_at = |mut rank: u64| {
        for bucket in &buckets {
            if rank < bucket.count {
                return Some(between(bucket.least, bucket.greatest, rank as f64 / (bucket.count - 1).max(1) as f64));
            }
            rank -= bucket.count;
        }
        None
    };
    Some(between(value_at(rank.floor() as u64)?, value_at(rank.ceil() as u64)?, rank.fract()))
}

fn between(low: f64, high: f64, share: f64) -> f64 {
    if low == high { low } else { low * (1.0 - share) + high * share }
}

fn read(mut bytes: &[u8]) -> Option<Vec<Bucket>> {
    let mut buckets = Vec::new();
    while !bytes.is_empty() {
        let (header, least) = (u64::try_from(read_number(&mut bytes)?).ok()?, read_float(&mut bytes)?);
        let greatest = if header % 2 == 1 { read_float(&mut bytes)? } else { least };
        buckets.push(Bucket { count: header / 2, least, greatest });
    }
    Some(buckets)
}

impl<const DROPPED_BITS: u32> Buckets<DROPPED_BITS> {
    fn absorb(&mut self, other: Bucket) {
        // As integers, these sort as the doubles do.
        let bits = other.least.to_bits() as i64;
        let key = (if bits < 0 { bits ^ i64::MAX } else { bits }) >> DROPPED_BITS;
        let own = self.0.entry(key).or_insert(Bucket { count: 0, ..other });
        *own = Bucket {
            count: own.count + other.count,
            least: own.least.min(other.least),
            greatest: own.greatest.max(other.greatest),
        };
    }
}

impl<const DROPPED_BITS: u32> Summarizer for Buckets<DROPPED_BITS> {
    fn add(&mut self, value: Value) {
        if let Value::Float(value) = value {
            // There is one zero, and one NaN, which is the greatest value.
            let value = if value.is_nan() { f64::NAN.abs() } else { value + 0.0 };
            self.absorb(Bucket { count: 1, least: value, greatest: value });
        }
    }

    fn merge(&mut self, bytes: &[u8]) -> Option<()> {
        read(bytes).map(|buckets| buckets.into_iter().for_each(|bucket| self.absorb(bucket)))
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        for Bucket { count, least, greatest } in self.0.values() {
            write_number(2 * u128::from(*count) + u128::from(least < greatest), bytes);
            bytes.extend(least.to_le_bytes());
            bytes.extend((least < greatest).then(|| greatest.to_le_bytes()).into_iter().flatten());
        }
    }

    fn weight(&self) -> usize {
        16 * self.0.len()
    }
}
