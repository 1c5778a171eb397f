//! The order of rows by some key columns, ascending and with NULL first.
//!
//! Each column becomes small numbers that compare as its values do, and those are packed into 32-bit words for a radix
//! sort. The keys of a view mostly fit one word, so no two rows are ever compared.

use std::hash::Hash;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use foldhash::HashMap;
use hydrofoil_conf::Result;

const RADIX_BITS: u32 = 11;
/// A view of a string this short holds all of it.
const INLINE_BYTES: u32 = 12;

/// A number for each row.
struct Word {
    values: Vec<u32>,
    bits: u32,
}

/// The numbers of the rows, in order. Rows with equal keys keep theirs.
pub(crate) fn order_of(keys: &[ArrayRef], rows: u32) -> Result<Vec<u32>> {
    let mut order: Vec<u32> = (0..rows).collect();
    let mut packed = Word { values: vec![0; rows as usize], bits: 0 };
    for key in keys.iter().rev() {
        for word in words(key)?.into_iter().filter(|word| word.bits > 0) {
            if packed.bits + word.bits > u32::BITS {
                sort_by(&mut order, &std::mem::replace(&mut packed, word));
                continue;
            }
            packed.values.iter_mut().zip(&word.values).for_each(|(lower, upper)| *lower |= upper << packed.bits);
            packed.bits += word.bits;
        }
    }
    sort_by(&mut order, &packed);
    Ok(order)
}

/// It is stable.
fn sort_by(order: &mut [u32], word: &Word) {
    let mut items: Vec<(u32, u32)> = order.iter().map(|&row| (word.values[row as usize], row)).collect();
    let mut moved = vec![(0, 0); items.len()];
    for shift in (0..word.bits).step_by(RADIX_BITS as usize) {
        let digit = |value: u32| (value >> shift) as usize % (1 << RADIX_BITS);
        let mut places = [0; 1 << RADIX_BITS];
        items.iter().for_each(|item| places[digit(item.0)] += 1);
        places.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for item in &items {
            let place = &mut places[digit(item.0)];
            moved[*place] = *item;
            *place += 1;
        }
        std::mem::swap(&mut items, &mut moved);
    }
    order.iter_mut().zip(items).for_each(|(place, (_, row))| *place = row);
}

/// The least significant comes first.
fn words(key: &ArrayRef) -> Result<Vec<Word>> {
    let nulls = key.logical_nulls().filter(|nulls| nulls.null_count() > 0);
    let mut words = match key.data_type() {
        DataType::Decimal128(..) => offsets(key.as_primitive::<Decimal128Type>().values()),
        DataType::Utf8 | DataType::Utf8View | DataType::Binary | DataType::BinaryView => {
            vec![string_ranks(cast(key, &DataType::BinaryView)?.as_binary_view())]
        }
        _ => offsets(cast(key, &DataType::Int64)?.as_primitive::<Int64Type>().values()),
    };
    if let Some(nulls) = nulls {
        // What lies under a NULL is arbitrary.
        words.iter_mut().for_each(|word| clear_nulls(word, &nulls));
        words.push(Word { values: nulls.iter().map(u32::from).collect(), bits: 1 });
    }
    Ok(words)
}

fn clear_nulls(word: &mut Word, nulls: &NullBuffer) {
    word.values.iter_mut().zip(nulls).for_each(|(value, is_valid)| *value *= u32::from(is_valid));
}

/// From the least value.
fn offsets<T: Copy + Ord + Into<i128>>(values: &[T]) -> Vec<Word> {
    let (Some(&least), Some(&greatest)) = (values.iter().min(), values.iter().max()) else { return Vec::new() };
    let offset = |value: T| value.into().wrapping_sub(least.into()) as u128;
    let bits = u128::BITS - offset(greatest).leading_zeros();
    let word = |shift: u32| Word {
        values: values.iter().map(|&value| (offset(value) >> shift) as u32).collect(),
        bits: (bits - shift).min(u32::BITS),
    };
    (0..bits).step_by(u32::BITS as usize).map(word).collect()
}

fn string_ranks(strings: &BinaryViewArray) -> Word {
    match strings.lengths().all(|length| length <= INLINE_BYTES) {
        true => ranks(strings.views().iter().copied(), |view| BinaryViewArray::inline_key_fast(*view)),
        false => ranks(strings.iter(), |text| *text),
    }
}

fn ranks<T: Copy + Eq + Hash, K: Ord>(values: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> Word {
    let mut codes: HashMap<T, u32> = HashMap::default();
    let code = |value| {
        let next = codes.len() as u32;
        *codes.entry(value).or_insert(next)
    };
    let mut values: Vec<u32> = values.map(code).collect();
    let mut distinct = Vec::from_iter(codes);
    distinct.sort_unstable_by_key(|(value, _)| key(value));
    let mut ranks = vec![0; distinct.len()];
    (0..).zip(distinct).for_each(|(rank, (_, code))| ranks[code as usize] = rank);
    values.iter_mut().for_each(|code| *code = ranks[*code as usize]);
    Word { values, bits: u32::BITS - (ranks.len() as u32).saturating_sub(1).leading_zeros() }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{
        BooleanArray, Date32Array, Decimal128Array, Int64Array, NullArray, StringArray, StringViewArray,
    };
    use datafusion::arrow::row::{RowConverter, SortField};

    use super::*;

    #[test]
    fn every_pair_of_key_types_sorts_as_arrows_row_format_does() {
        const ROWS: usize = 3000;
        fn drawn<T: Copy>(step: usize, choices: &[T]) -> Vec<Option<T>> {
            (0..ROWS).map(|row| choices.get((row * row / step + row) % (choices.len() + 1)).copied()).collect()
        }
        let widest = 10_i128.pow(38) - 1;
        let columns: [ArrayRef; 9] = [
            Arc::new(Int64Array::from(drawn(3, &[i64::MIN, -1, 0, 1 << 32, i64::MAX]))),
            Arc::new(Int64Array::from_iter_values((0..ROWS as i64).map(|row| row * 7919 % 5000 - 99))),
            Arc::new(Int64Array::from(vec![7; ROWS])),
            Arc::new(Decimal128Array::from(drawn(5, &[widest, 1 << 64, 0, -widest]))),
            Arc::new(Date32Array::from(drawn(7, &[-400, 19_000, 3]))),
            Arc::new(BooleanArray::from(drawn(11, &[true, false]))),
            Arc::new(StringViewArray::from(drawn(13, &["b", "", "a\0", "é", "a", "ab", "twelve bytes"]))),
            Arc::new(StringArray::from(drawn(17, &["over twelve bytes!", "z", "over twelve bytes", ""]))),
            Arc::new(NullArray::new(ROWS)),
        ];
        for keys in columns.iter().flat_map(|first| columns.iter().map(|second| [first.clone(), second.clone()])) {
            let fields = keys.iter().map(|key| SortField::new(key.data_type().clone())).collect();
            let rows = RowConverter::new(fields).unwrap().convert_columns(&keys).unwrap();
            let mut expected = Vec::from_iter(0..ROWS as u32);
            expected.sort_by_key(|&row| rows.row(row as usize));
            assert!(order_of(&keys, ROWS as u32).unwrap() == expected, "{:?}", keys.map(|key| key.data_type().clone()));
        }
    }
}
