//! Sorts rows in memory by turning all their keys into one integer.

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::{SortOptions, sort_to_indices};
use datafusion::common::Result;

use super::key::{Key, is_ordered_word};
use super::key_table::KeyTable;
use super::mapped;

/// Few enough to sort in a fraction of a second, in which nothing can cancel the query.
pub(super) const MOST_SORTED_ROWS: usize = 1 << 21;

/// For each row a number, which compares with the others as the rows' keys do.
#[derive(Clone)]
pub(crate) struct SortCodes {
    pub codes: Vec<u64>,
    bits: u32,
}

impl SortCodes {
    /// Of no keys.
    pub fn equal(rows: usize) -> Self {
        Self { codes: vec![0; rows], bits: 0 }
    }

    /// `key` decides among rows that are equal so far. Its type is one that [`Key`] supports.
    pub fn then_by(mut self, key: &ArrayRef, options: SortOptions) -> Result<Self> {
        let next = Self::of(key, options)?;
        if self.bits + next.bits > u64::BITS {
            self = self.ranked();
        }
        self.codes.iter_mut().zip(next.codes).for_each(|(code, low)| *code = *code << next.bits | low);
        Ok(Self { codes: self.codes, bits: self.bits + next.bits })
    }

    /// Equal rows keep their order.
    pub fn sorted_rows(&self) -> Vec<u32> {
        self.rows_by(<[u64]>::sort_unstable, <[u128]>::sort_unstable)
    }

    /// The same, and quicker if long stretches are in order already.
    pub fn merged_rows(&self) -> Vec<u32> {
        self.rows_by(<[u64]>::sort, <[u128]>::sort)
    }

    fn rows_by(&self, sort_narrow: fn(&mut [u64]), sort_wide: fn(&mut [u128])) -> Vec<u32> {
        let row_bits = bits_for(self.codes.len() as u64);
        if self.bits + row_bits <= u64::BITS {
            let mut pairs: Vec<u64> = self.codes.iter().zip(0..).map(|(&code, row)| code << row_bits | row).collect();
            sort_narrow(&mut pairs);
            return mapped(&pairs, |pair| (pair & ((1 << row_bits) - 1)) as u32);
        }
        let mut pairs: Vec<u128> =
            self.codes.iter().zip(0..).map(|(&code, row)| u128::from(code) << 32 | row).collect();
        sort_wide(&mut pairs);
        mapped(&pairs, |pair| pair as u32)
    }

    /// It takes at most 40 bits, so that it fits beside a rank.
    fn of(array: &ArrayRef, options: SortOptions) -> Result<Self> {
        const MOST_SPAN: u64 = (1 << 40) - 2;
        let key = Key::of(array);
        let extremes =
            key.extremes().filter(|(min, max)| is_ordered_word(array.data_type()) && max.abs_diff(*min) <= MOST_SPAN);
        let (mut codes, span) = match (key.words(), extremes) {
            (Some(words), Some((min, max))) => (mapped(words, |word| word.wrapping_sub(min) as u64), max.abs_diff(min)),
            _ => ranks(key, array)?,
        };
        let room_for_null = u64::from(array.null_count() > 0);
        let first = if options.nulls_first { room_for_null } else { 0 };
        codes.iter_mut().for_each(|code| {
            *code = first.wrapping_add(if options.descending { span.wrapping_sub(*code) } else { *code })
        });
        if let Some(nulls) = array.nulls() {
            (!nulls.inner()).set_indices().for_each(|row| codes[row] = if options.nulls_first { 0 } else { span + 1 });
        }
        Ok(Self { codes, bits: bits_for(span + room_for_null) })
    }

    fn ranked(mut self) -> Self {
        let (mut rank, mut previous) = (0, None);
        for row in self.sorted_rows() {
            let code = &mut self.codes[row as usize];
            rank += u64::from(previous.replace(*code).is_some_and(|previous| previous != *code));
            *code = rank;
        }
        Self { codes: self.codes, bits: bits_for(rank) }
    }
}

/// Only the distinct values are compared. Also gives the greatest rank.
fn ranks(key: Key, array: &ArrayRef) -> Result<(Vec<u64>, u64)> {
    let mut table = KeyTable::new(1);
    let ids = table.intern(&[key], array.len());
    let distinct = table.columns.swap_remove(0).finish(array.data_type())?;
    let mut ranks = vec![0; distinct.len()];
    for (rank, &id) in sort_to_indices(&distinct, None, None)?.values().iter().enumerate() {
        ranks[id as usize] = rank as u64;
    }
    Ok((mapped(&ids, |id| ranks[id as usize]), (distinct.len() as u64).saturating_sub(1)))
}

fn bits_for(greatest: u64) -> u32 {
    u64::BITS - greatest.leading_zeros()
}
