//! Makes one integer of several keys whose values combine in few ways, so that a bitmap can index them.
//!
//! A large hash table of several keys misses the processor's cache once for its slot and once for each key.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array};
use datafusion::arrow::buffer::NullBuffer;

use crate::operators::columns::sliced;
use crate::operators::key::{Key, is_ordered_word};
use crate::operators::key_table::{ABSENT, KeyTable};
use crate::operators::{BATCH_ROWS, mapped};

const COMBINATIONS_FOR_A_ROW: u64 = 64;
const MOST_COMBINATIONS: u64 = 1 << 30;
const MOST_LISTED_VALUES: usize = 4096;

/// One digit for each key, with its base.
pub(super) struct Packing(Vec<(Digit, u32)>);

enum Digit {
    /// From this word. The build side has no NULL.
    Offset(i64),
    Listed(KeyTable),
}

impl Packing {
    /// `None` for one key, or for too many combinations.
    pub fn new(keys: &[ArrayRef]) -> Option<Self> {
        let [first, _, ..] = keys else { return None };
        let mut room = (COMBINATIONS_FOR_A_ROW * first.len() as u64).min(MOST_COMBINATIONS);
        let mut digits = Vec::new();
        for array in keys {
            let (digit, base) = Digit::of(array)?;
            room = room.checked_div(base).filter(|room| *room > 0)?;
            digits.push((digit, base as u32));
        }
        Some(Self(digits))
    }

    /// A row that can match none of the build side's is negative or NULL.
    pub fn pack(&self, arrays: &[ArrayRef], null_matches: bool) -> ArrayRef {
        let (mut words, mut nulls) = (vec![0_i64; arrays[0].len()], None);
        for ((digit, base), array) in self.0.iter().zip(arrays) {
            let (key, base) = (Key::of(array), *base);
            if !null_matches || matches!(digit, Digit::Offset(_)) {
                nulls = NullBuffer::union(nulls.as_ref(), key.nulls.as_ref());
            }
            let values = match digit {
                &Digit::Offset(least) => mapped(key.words().unwrap_or_default(), move |word| {
                    let offset = word.wrapping_sub(least) as u64;
                    if offset < u64::from(base) { offset as u32 } else { ABSENT }
                }),
                Digit::Listed(table) => table.find(&[key], array.len()),
            };
            // A negative word stays so, since a digit is less than its base.
            for (word, value) in words.iter_mut().zip(values) {
                *word = if value == ABSENT { -1 } else { *word * i64::from(base) + i64::from(value) };
            }
        }
        Arc::new(Int64Array::new(words.into(), nulls))
    }
}

impl Digit {
    fn of(array: &ArrayRef) -> Option<(Self, u64)> {
        if is_ordered_word(array.data_type()) && array.null_count() == 0 {
            let (least, greatest) = Key::of(array).extremes().filter(|(least, greatest)| least <= greatest)?;
            return Some((Self::Offset(least), greatest.abs_diff(least).checked_add(1)?));
        }
        let mut table = KeyTable::new(1);
        for start in (0..array.len()).step_by(BATCH_ROWS) {
            let rows = BATCH_ROWS.min(array.len() - start);
            table.intern(&Key::all(&sliced(std::slice::from_ref(array), start, rows)), rows);
            if table.len() > MOST_LISTED_VALUES {
                return None;
            }
        }
        let base = table.len() as u64;
        Some((Self::Listed(table), base))
    }
}
