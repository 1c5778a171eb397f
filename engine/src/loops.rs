//! The loops that hot paths are made of.

use datafusion::arrow::buffer::{BooleanBuffer, Buffer};
use hydrofoil_functions::vectorised;

// `collect` is not always inlined, and so vectorised, and zeroing the results first costs as much as most loops.
#[allow(unsafe_code)]
#[inline(always)]
pub(crate) fn mapped<A: Copy, B>(values: &[A], map: impl Fn(A) -> B) -> Vec<B> {
    let mut results = Vec::with_capacity(values.len());
    let room = &mut results.spare_capacity_mut()[..values.len()];
    vectorised!(for (result, &value) in room.iter_mut().zip(values) {
        result.write(map(value));
    });
    // SAFETY: the loop has written one result for each value.
    unsafe { results.set_len(values.len()) };
    results
}

/// It has no branch to mispredict.
#[inline(always)]
pub(crate) fn rows_where(rows: impl ExactSizeIterator<Item = u32>, passes: impl Fn(usize) -> bool) -> Vec<u32> {
    let mut passed = vec![0; rows.len()];
    let room = passed.as_mut_slice();
    let count = vectorised!({
        let mut count = 0;
        for row in rows {
            room[count] = row;
            count += usize::from(passes(row as usize));
        }
        count
    });
    passed.truncate(count);
    passed
}

#[inline(always)]
pub(crate) fn mask_where<A: Copy>(values: &[A], passes: impl Fn(A) -> bool + Copy) -> BooleanBuffer {
    let mut words = vec![0u64; values.len().div_ceil(64)];
    let (whole, rest) = values.as_chunks::<64>();
    let (room, test) = (words.as_mut_slice(), passes);
    vectorised!(for (word, values) in room.iter_mut().zip(whole) {
        let mut bits = 0;
        for (bit, &value) in values.iter().enumerate() {
            bits |= u64::from(test(value)) << bit;
        }
        *word = bits;
    });
    for (bit, &value) in rest.iter().enumerate() {
        words[whole.len()] |= u64::from(passes(value)) << bit;
    }
    BooleanBuffer::new(Buffer::from_vec(words), 0, values.len())
}

/// A counting sort of `items`, one for each of `ids`, which are below `id_count`. Also gives where each id starts, and the end.
pub(crate) fn sorted_by_id(ids: &[u32], id_count: usize, items: impl Iterator<Item = u32>) -> (Vec<u32>, Vec<u32>) {
    let mut starts = vec![0; id_count + 2];
    ids.iter().for_each(|&id| starts[id as usize + 2] += 1);
    (2..starts.len()).for_each(|id| starts[id] += starts[id - 1]);
    let mut sorted = vec![0; ids.len()];
    for (&id, item) in ids.iter().zip(items) {
        sorted[starts[id as usize + 1] as usize] = item;
        starts[id as usize + 1] += 1;
    }
    starts.pop();
    (starts, sorted)
}

pub(crate) fn set_rows(mask: &BooleanBuffer) -> Vec<u32> {
    // Writing this many whether or not they are set spares most branches.
    const AT_ONCE: usize = 8;
    vectorised!({
        let words = mask.bit_chunks();
        let count = words.iter_padded().map(|word| word.count_ones() as usize).sum();
        let (mut rows, mut filled) = (vec![0; count + AT_ONCE], 0);
        for (first, mut word) in (0u32..).step_by(64).zip(words.iter_padded()) {
            let end = filled + word.count_ones() as usize;
            while filled < end {
                for row in &mut rows[filled..filled + AT_ONCE] {
                    *row = first + word.trailing_zeros();
                    word &= word.wrapping_sub(1);
                }
                filled += AT_ONCE;
            }
            filled = end;
        }
        rows.truncate(count);
        rows
    })
}
