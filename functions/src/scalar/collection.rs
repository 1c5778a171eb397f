//! Arrays and maps. Positions count from 1.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, MapArray, StructArray, UInt32Array, make_comparator};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{SortOptions, take};
use arrow::datatypes::DataType::{self, Int32};
use arrow::datatypes::{Field, Int32Type, UInt64Type};
use arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, exec_err};

use super::kernel::Arguments;
use crate::cast::cast_array;
use crate::types::children;

// The number of items or entries, not counting those nested deeper.
function!(collection_size, |_| Int32, |args| {
    let rows = Rows::of(args);
    args.map::<Int32Type>(|row| Ok(Some(rows.range(row).len() as i32)))
});

// (array, position): NULL outside the array.
function!(array_item, |types| child_type(&types[0], 0), |args| item(args, false));

// (map, key): NULL if the key is absent.
function!(map_value, |types| child_type(&child_type(&types[0], 0), 1), |args| value(args, false));

// For other engines' views, in which those cases are errors.
function!(strict_array_item, |types| child_type(&types[0], 0), |args| item(args, true));
function!(strict_map_value, |types| child_type(&child_type(&types[0], 0), 1), |args| value(args, true));

fn item(args: &Arguments, is_strict: bool) -> Result<ArrayRef> {
    let (rows, positions) = (Rows::of(args), args.integers(1)?);
    let item = |row| rows.range(row).nth(usize::try_from(positions.at(row)).ok()?.checked_sub(1)?);
    pick(args, args.arrays[0].as_list::<i32>().values(), is_strict, item)
}

fn value(args: &Arguments, is_strict: bool) -> Result<ArrayRef> {
    let (rows, map, key_mask) = (Rows::of(args), args.arrays[0].as_map(), args.row_mask(1));
    let keys = cast_array(map.keys(), args.arrays[1].data_type())?;
    let compare = make_comparator(&keys, &args.arrays[1], SortOptions::default())?;
    pick(args, map.values(), is_strict, |row| rows.range(row).find(|&entry| compare(entry, row & key_mask).is_eq()))
}

fn child_type(parent: &DataType, index: usize) -> DataType {
    children(parent).get(index).map_or(DataType::Null, |child| child.data_type().clone())
}

fn pick(
    args: &Arguments,
    values: &dyn Array,
    is_strict: bool,
    choose: impl Fn(usize) -> Option<usize>,
) -> Result<ArrayRef> {
    let indices = args.map::<UInt64Type>(|row| match choose(row) {
        None if is_strict => exec_err!(
            "a view's subscript is past the end of an array, or is a key that a map lacks, which is an error in the \
             view's engine; to get NULL, define the view again with CREATE VIEW"
        ),
        index => Ok(index.map(|index| index as u64)),
    })?;
    Ok(take(values, &indices, None)?)
}

/// Where each row of the first argument lies among its items.
struct Rows<'a> {
    offsets: &'a [i32],
    row_mask: usize,
}

impl<'a> Rows<'a> {
    fn of(args: &'a Arguments) -> Self {
        let array = &args.arrays[0];
        let offsets =
            array.as_map_opt().map_or_else(|| array.as_list::<i32>().value_offsets(), |map| map.value_offsets());
        Self { offsets, row_mask: args.row_mask(0) }
    }

    fn range(&self, row: usize) -> Range<usize> {
        let row = row & self.row_mask;
        self.offsets[row] as usize..self.offsets[row + 1] as usize
    }
}

// (array of keys, array of values). Of equal keys, the last is kept.
function!(map_from_arrays, |types| map_type(child_type(&types[0], 0), child_type(&types[1], 0)), |args| {
    let [keys, values] = [0, 1].map(|index| args.arrays[index].as_list::<i32>());
    let span = |index: usize, offsets: &[i32], row: usize| {
        let row = row & args.row_mask(index);
        offsets[row] as u32..offsets[row + 1] as u32
    };
    let converter = RowConverter::new(vec![SortField::new(keys.value_type())])?;
    let (comparable, nulls) = (converter.convert_columns(&[keys.values().clone()])?, keys.values().logical_nulls());
    let (mut kept, mut lengths) = (Vec::new(), vec![0; args.rows]);
    for row in (0..args.rows).filter(|row| args.is_valid(*row)) {
        let (keys, values) = (span(0, keys.value_offsets(), row), span(1, values.value_offsets(), row));
        if keys.len() != values.len()
            || keys.clone().any(|key| nulls.as_ref().is_some_and(|nulls| nulls.is_null(key as usize)))
        {
            return exec_err!("a map needs one value for each key, and no key that is NULL");
        }
        let (mut seen, first) = (HashSet::new(), kept.len());
        kept.extend(keys.zip(values).rev().filter(|(key, _)| seen.insert(comparable.row(*key as usize))));
        kept[first..].reverse();
        lengths[row] = kept.len() - first;
    }
    let (key_rows, value_rows): (Vec<u32>, Vec<u32>) = kept.into_iter().unzip();
    let parts = [(keys, key_rows), (values, value_rows)]
        .map(|(list, rows)| take(list.values(), &UInt32Array::from(rows), None));
    let entry = children(&args.result_type)[0].clone();
    let entries =
        StructArray::try_new(children(entry.data_type()).into(), parts.into_iter().collect::<Result<_, _>>()?, None)?;
    Ok(Arc::new(MapArray::try_new(entry, OffsetBuffer::from_lengths(lengths), entries, args.nulls.clone(), false)?))
});

fn map_type(key: DataType, value: DataType) -> DataType {
    let pair = vec![Field::new("key", key, false), Field::new("value", value, true)];
    DataType::Map(Arc::new(Field::new_struct("entries", pair, false)), false)
}
