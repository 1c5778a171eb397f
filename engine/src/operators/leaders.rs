//! Drops rows that cannot rank among the first few of their window partition, before they are gathered and sorted.

use std::collections::BinaryHeap;

use datafusion::arrow::array::UInt32Array;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use serde::{Deserialize, Serialize};

use super::columns::{Columns, taken};
use super::key::{Key, KeyValues, is_ordered_word};
use super::key_table::KeyTable;

/// With more partitions than this holds the leaders of, too few rows would be dropped.
const MOST_KEPT: usize = 1 << 17;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct RankLimit {
    pub ranks: usize,
    /// Of the first order key.
    pub is_descending: bool,
}

/// Of one thread's rows. Their first columns are the partition keys, and the next is the first order key.
pub(super) struct Leaders {
    limit: RankLimit,
    keys: usize,
    partitions: KeyTable,
    /// For each partition, the least values so far, counted so that less is earlier.
    best: Vec<BinaryHeap<i128>>,
}

impl Leaders {
    pub fn supports(ranks: usize, order: &DataType) -> bool {
        (1..MOST_KEPT).contains(&ranks)
            && (is_ordered_word(order) || matches!(order, DataType::Decimal128(..) | DataType::Float64))
    }

    pub fn new(limit: RankLimit, keys: usize) -> Self {
        Self { limit, keys, partitions: KeyTable::new(keys), best: Vec::new() }
    }

    /// A row goes if enough others come before it by the first order key alone. NULL and NaN always stay.
    pub fn sift(&mut self, columns: Columns) -> Result<Columns> {
        let (RankLimit { ranks, is_descending }, order) = (self.limit, &columns[self.keys]);
        if self.best.len() * ranks > MOST_KEPT {
            return Ok(columns);
        }
        let ids = match self.keys {
            0 => vec![0; order.len()],
            keys => self.partitions.intern(&Key::all(&columns[..keys]), order.len()),
        };
        self.best.resize_with(self.partitions.len().max(1), BinaryHeap::new);
        let (key, is_float) = (Key::of(order), order.data_type().is_floating());
        let value = |row: usize| match &key.values {
            KeyValues::Words(words) if is_float => {
                let (bits, is_number) = (words[row], !f64::from_bits(words[row] as u64).is_nan());
                is_number.then_some(i128::from(if bits < 0 { bits ^ i64::MAX } else { bits }))
            }
            KeyValues::Words(words) => Some(words[row].into()),
            KeyValues::Wide(values) => Some(values[row] as i128),
            KeyValues::Text { .. } => None,
        };
        let mut stays = |row: usize| {
            let Some(value) = value(row).filter(|_| key.is_valid(row)) else { return true };
            let (value, best) = (if is_descending { !value } else { value }, &mut self.best[ids[row] as usize]);
            if best.len() < ranks {
                best.push(value);
                return true;
            }
            let is_behind = best.peek().is_some_and(|last| value > *last);
            if !is_behind && let Some(mut last) = best.peek_mut() {
                *last = value;
            }
            !is_behind
        };
        let kept =
            UInt32Array::from_iter_values(Vec::from_iter((0..order.len() as u32).filter(|row| stays(*row as usize))));
        if kept.len() == order.len() { Ok(columns) } else { taken(&columns, &kept) }
    }
}
