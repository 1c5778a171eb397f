//! Functions that search, reorder and build arrays. Two arrays, or an array and a value, have one type of item.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{SortOptions, cast, concat, take};
use arrow::datatypes::DataType::{self, Boolean, Int64, Utf8View};
use arrow::datatypes::{Decimal128Type, Field, Float64Type, Int64Type, UInt64Type};
use arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, exec_err};
use foldhash::HashSet;
use rand::seq::SliceRandom;

use super::collection::{NO_ITEM, Rows, check_items, collection, gather, items_at, positions};
use super::kernel::Arguments;
use super::string::check_length;
use crate::types::{MAX_PRECISION, child_type, children, overflow, power_of_ten};

fn same_list(types: &[DataType]) -> DataType {
    DataType::new_list(child_type(&types[0], 0), true)
}

pub(super) fn is_null(nulls: &Option<NullBuffer>, position: usize) -> bool {
    nulls.as_ref().is_some_and(|nulls| nulls.is_null(position))
}

/// Each value as bytes that are equal if the values are. NULL equals NULL.
pub(super) fn comparable(items: &dyn Array) -> Result<arrow::row::Rows> {
    let converter = RowConverter::new(vec![SortField::new(items.data_type().clone())])?;
    let with_one_zero = |doubles: &Float64Array| Arc::new(doubles.unary::<_, Float64Type>(|double| double + 0.0)) as _;
    let items = items.as_primitive_opt().map_or_else(|| make_array(items.to_data()), with_one_zero);
    Ok(converter.convert_columns(&[items])?)
}

// (array, value): the position of its first occurrence, or 0. NULL can be searched for.
function!(array_position, strict_in = 1, |_| Int64, |args| {
    let (rows, equals) = (Rows::of(args, 0), equals_value(args)?);
    args.map_all::<Int64Type>(|row| rows.range(row).position(|item| equals(item, row)).map_or(0, |at| at as i64 + 1))
});

// (array, value): as `value IN (items)`.
function!(array_includes, |_| Boolean, |args| {
    let (rows, equals) = (Rows::of(args, 0), equals_value(args)?);
    let nulls = rows.items.logical_nulls();
    args.map_optional_booleans(|row| match rows.range(row).any(|item| equals(item, row)) {
        true => Ok(Some(true)),
        false => Ok((!rows.range(row).any(|item| is_null(&nulls, item))).then_some(false)),
    })
});

// (array, value): NULL can be removed.
function!(array_remove, strict_in = 1, same_list, |args| {
    let equals = equals_value(args)?;
    keep(args, |row, item| !equals(item, row))
});

fn equals_value(args: &Arguments) -> Result<impl Fn(usize, usize) -> bool> {
    let compare = make_comparator(Rows::of(args, 0).items, &args.arrays[1], SortOptions::default())?;
    let mask = args.row_mask(1);
    let floats =
        |array: &dyn Array| cast(array, &DataType::Float64).map(|all| all.as_primitive::<Float64Type>().clone());
    let are_floats = args.arrays[1].data_type().is_floating();
    let floats = if are_floats { Some((floats(Rows::of(args, 0).items)?, floats(&args.arrays[1])?)) } else { None };
    Ok(move |item, row: usize| match &floats {
        // By their bits, the two zeros would differ, and NaN would equal itself.
        Some((items, values)) if items.is_valid(item) && values.is_valid(row & mask) => {
            items.value(item) == values.value(row & mask)
        }
        _ => compare(item, row & mask).is_eq(),
    })
}

fn keep(args: &Arguments, is_kept: impl Fn(usize, usize) -> bool) -> Result<ArrayRef> {
    let rows = Rows::of(args, 0);
    gather(args, rows.items, |row, chosen| {
        chosen.extend(rows.range(row).filter(|&item| is_kept(row, item)));
        Ok(())
    })
}

// Keeps the first of equal items.
function!(array_distinct, same_list, |args| {
    let rows = Rows::of(args, 0);
    let (keys, mut seen) = (comparable(rows.items)?, HashSet::default());
    gather(args, rows.items, |row, chosen| {
        seen.clear();
        chosen.extend(rows.range(row).filter(|&item| seen.insert(keys.row(item))));
        Ok(())
    })
});

// (array, array): the distinct items of the first that are in the second, or are not.
function!(array_intersect, same_list, |args| distinct_among(args, true));
function!(array_except, same_list, |args| distinct_among(args, false));

fn distinct_among(args: &Arguments, is_among: bool) -> Result<ArrayRef> {
    let (rows, others) = (Rows::of(args, 0), Rows::of(args, 1));
    let (keys, mut set) = (comparable(&concat(&[rows.items, others.items])?)?, HashSet::default());
    gather(args, rows.items, |row, chosen| {
        set.clear();
        set.extend(others.range(row).map(|item| keys.row(rows.items.len() + item)));
        let is_kept = |&item: &usize| if is_among { set.remove(&keys.row(item)) } else { set.insert(keys.row(item)) };
        chosen.extend(rows.range(row).filter(is_kept));
        Ok(())
    })
}

// (array, array): unknown if they share no value, but either holds NULL and neither is empty.
function!(arrays_overlap, |_| Boolean, |args| {
    let (rows, others) = (Rows::of(args, 0), Rows::of(args, 1));
    let (all, shift) = (concat(&[rows.items, others.items])?, rows.items.len());
    let (keys, nulls, mut set) = (comparable(&all)?, all.logical_nulls(), HashSet::default());
    args.map_optional_booleans(|row| {
        let (own, other) = (rows.range(row), others.range(row).map(|item| item + shift));
        set.clear();
        set.extend(own.clone().filter(|&item| !is_null(&nulls, item)).map(|item| keys.row(item)));
        let overlaps = other.clone().any(|item| set.contains(&keys.row(item)));
        let is_known = overlaps || own.len().min(other.len()) == 0;
        Ok((is_known || !own.chain(other).any(|item| is_null(&nulls, item))).then_some(overlaps))
    })
});

function!(array_sort_nulls_first, same_list, |args| sort(args, true));
function!(array_sort_nulls_last, same_list, |args| sort(args, false));

fn sort(args: &Arguments, nulls_first: bool) -> Result<ArrayRef> {
    let items = Rows::of(args, 0).items;
    let compare = make_comparator(items, items, SortOptions { descending: false, nulls_first })?;
    reorder(args, |positions| positions.sort_unstable_by(|first, second| compare(*first, *second)))
}

function!(array_reverse, same_list, |args| reorder(args, <[usize]>::reverse));

function!(array_shuffle, volatile, same_list, |args| reorder(args, |positions| positions.shuffle(&mut rand::rng())));

fn reorder(args: &Arguments, reorder: impl Fn(&mut [usize])) -> Result<ArrayRef> {
    let rows = Rows::of(args, 0);
    gather(args, rows.items, |row, chosen| {
        let first = chosen.len();
        chosen.extend(rows.range(row));
        reorder(&mut chosen[first..]);
        Ok(())
    })
}

// (array, whether a NULL item makes the result NULL)
function!(array_min, |types| child_type(&types[0], 0), |args| extreme(args, false));
function!(array_max, |types| child_type(&types[0], 0), |args| extreme(args, true));

fn extreme(args: &Arguments, descending: bool) -> Result<ArrayRef> {
    let (rows, nulls_first) = (Rows::of(args, 0), args.arrays[1].as_boolean().value(0));
    if let Some(numbers) = rows.items.as_primitive_opt::<Int64Type>().filter(|numbers| numbers.null_count() == 0) {
        let own = |row| numbers.values()[rows.range(row)].iter().copied();
        return args.map::<Int64Type>(|row| Ok(if descending { own(row).max() } else { own(row).min() }));
    }
    let compare = make_comparator(rows.items, rows.items, SortOptions { descending, nulls_first })?;
    let first = |row| rows.range(row).min_by(|first, second| compare(*first, *second));
    Ok(take(rows.items, &args.map::<UInt64Type>(|row| Ok(first(row).map(|item| item as u64)))?, None)?)
}

// Of BIGINTs, decimals of 38 digits or doubles. NULL if no item is a number.
function!(array_sum, |types| child_type(&types[0], 0), |args| match args.result_type {
    Int64 => total::<Int64Type>(args, i64::checked_add),
    DataType::Float64 => total::<Float64Type>(args, |a, b| Some(a + b + 0.0)
        .filter(|sum| !sum.is_infinite() || !a.is_finite() || !b.is_finite())),
    _ => total::<Decimal128Type>(args, |a, b| a
        .checked_add(b)
        .filter(|sum| sum.unsigned_abs() < power_of_ten(MAX_PRECISION) as u128)),
});

fn total<T: ArrowPrimitiveType>(
    args: &Arguments,
    add: impl Fn(T::Native, T::Native) -> Option<T::Native>,
) -> Result<ArrayRef> {
    let rows = Rows::of(args, 0);
    let items = rows.items.as_primitive::<T>();
    args.map::<T>(|row| {
        let mut numbers = rows.range(row).filter(|&item| items.is_valid(item)).map(|item| items.value(item));
        let sum = numbers.next().map(|first| numbers.try_fold(first, &add));
        sum.map(|sum| sum.ok_or_else(|| overflow("addition", &args.result_type))).transpose()
    })
}

// (array, position, length): a negative position counts from the end. Any outside the array gives no items.
function!(array_slice, same_list, |args| {
    let (rows, starts, lengths) = (Rows::of(args, 0), args.integers(1)?, args.integers(2)?);
    gather(args, rows.items, |row, chosen| {
        let (items, start) = (rows.range(row), starts.at(row));
        let skipped = usize::try_from(if start < 0 { items.len() as i64 + start } else { start - 1 });
        chosen.extend(items.skip(skipped.unwrap_or(usize::MAX)).take(lengths.at(row).max(0) as usize));
        Ok(())
    })
});

function!(array_concat, same_list, |args| {
    let lists: Vec<_> = (0..args.arrays.len()).map(|index| Rows::of(args, index)).collect();
    gather(args, &concat(&lists.iter().map(|rows| rows.items).collect::<Vec<_>>())?, |row, chosen| {
        let (mut shift, before) = (0, chosen.len());
        for rows in &lists {
            chosen.extend(rows.range(row).map(|item| item + shift));
            shift += rows.items.len();
        }
        check_items(chosen.len() - before, before)
    })
});

// Of an array of arrays, among which NULL is skipped.
function!(array_flatten, |types| same_list(&[child_type(&types[0], 0)]), |args| {
    let rows = Rows::of(args, 0);
    let (inner, offsets) = (rows.items.as_list::<i32>(), rows.items.as_list::<i32>().value_offsets());
    gather(args, inner.values(), |row, chosen| {
        let lists = rows.range(row).filter(|&list| inner.is_valid(list));
        chosen.extend(lists.flat_map(|list| offsets[list] as usize..offsets[list + 1] as usize));
        Ok(())
    })
});

// (count, value)
function!(array_repeat, strict_in = 1, |types| DataType::new_list(types[1].clone(), true), |args| {
    let counts = args.integers(0)?;
    gather(args, &args.arrays[1], |row, chosen| {
        let count = counts.at(row).max(0) as usize;
        check_items(count, chosen.len())?;
        chosen.extend(std::iter::repeat_n(row & args.row_mask(1), count));
        Ok(())
    })
});

// (first, last, step)
function!(integer_sequence, |_| DataType::new_list(Int64, true), |args| {
    let (firsts, lasts, steps) = (args.integers(0)?, args.integers(1)?, args.integers(2)?);
    let (mut items, mut lengths) = (Vec::new(), vec![0; args.rows]);
    for row in (0..args.rows).filter(|row| args.is_valid(*row)) {
        let [first, last, step] = [&firsts, &lasts, &steps].map(|values| i128::from(values.at(row)));
        if step == 0 || (last - first).signum() == -step.signum() {
            return exec_err!("a sequence never gets from {first} to {last} in steps of {step}; change the step");
        }
        lengths[row] = usize::try_from((last - first) / step + 1).unwrap_or(usize::MAX);
        check_items(lengths[row], items.len())?;
        items.extend((0..lengths[row]).map(|count| (first + step * count as i128) as i64));
    }
    collection(args, OffsetBuffer::from_lengths(lengths), Arc::new(Int64Array::from(items)))
});

// (array of text, separator [, text for NULL]): NULL is otherwise left out.
function!(array_join, |_| Utf8View, |args| {
    let (rows, separators) = (Rows::of(args, 0), args.text(1)?);
    let (texts, stand_ins) = (rows.items.as_string_view(), (args.arrays.len() > 2).then(|| args.text(2)).transpose()?);
    args.map_texts(|row, out| {
        let stand_in = stand_ins.as_ref().map(|stand_ins| stand_ins.at(row));
        let parts = rows.range(row).filter_map(|item| texts.is_valid(item).then(|| texts.value(item)).or(stand_in));
        for (index, part) in parts.enumerate() {
            out.extend([if index > 0 { separators.at(row) } else { "" }, part]);
            check_length("array_join", out.len())?;
        }
        Ok(true)
    })
});

// Of an array of booleans: their OR.
function!(array_any, |_| Boolean, |args| {
    let rows = Rows::of(args, 0);
    let truths = rows.items.as_boolean();
    args.map_optional_booleans(|row| match rows.range(row).any(|item| truths.is_valid(item) && truths.value(item)) {
        true => Ok(Some(true)),
        false => Ok(rows.range(row).all(|item| truths.is_valid(item)).then_some(false)),
    })
});

fn zipped(items: impl Iterator<Item = DataType>) -> DataType {
    let fields = items.enumerate().map(|(index, item)| Field::new(format!("field{index}"), item, true));
    DataType::new_list(DataType::Struct(fields.collect()), true)
}

// (array, ...): an array of structs. The shorter arrays are filled up with NULL.
function!(array_zip, |types| zipped(types.iter().map(|list| child_type(list, 0))), |args| zip(args, 0, false));

// (the fewest rows, array, ...): the same, with a last field that counts from 1, and NULL taken for an empty array.
function!(
    numbered_rows,
    strict_in = 1,
    |types| zipped(types[1..].iter().map(|list| child_type(list, 0)).chain([Int64])),
    |args| zip(args, args.integers(0)?.at(0) as usize, true)
);

fn zip(args: &Arguments, fewest: usize, is_numbered: bool) -> Result<ArrayRef> {
    let list = |index| (Rows::of(args, index), args.arrays[index].nulls(), args.row_mask(index));
    let lists: Vec<_> = (usize::from(is_numbered)..args.arrays.len()).map(list).collect();
    let range = |list: usize, row: usize| match &lists[list] {
        (_, Some(nulls), row_mask) if nulls.is_null(row & row_mask) => 0..0,
        (rows, ..) => rows.range(row),
    };
    let longest = |row| (0..lists.len()).map(|list| range(list, row).len()).max().unwrap_or(0);
    let lengths: Vec<_> = (0..args.rows).map(longest).collect();
    let filled = |row: usize, items: std::ops::Range<usize>, chosen: &mut Vec<usize>| {
        let end = chosen.len() + lengths[row].max(fewest);
        chosen.extend(items);
        chosen.resize(end, NO_ITEM);
        Ok(())
    };
    let column = |list: usize| {
        items_at(lists[list].0.items, &positions(args, |row, chosen| filled(row, range(list, row), chosen))?.0)
    };
    let mut columns = (0..lists.len()).map(column).collect::<Result<Vec<_>>>()?;
    let (numbers, offsets) = positions(args, |row, chosen| filled(row, 1..lengths[row] + 1, chosen))?;
    if is_numbered {
        let numbers = numbers.into_iter().map(|number| (number != NO_ITEM).then_some(number as i64));
        columns.push(Arc::new(numbers.collect::<Int64Array>()));
    }
    let fields = children(&child_type(&args.result_type, 0)).into();
    collection(args, offsets, Arc::new(StructArray::try_new(fields, columns, None)?))
}
