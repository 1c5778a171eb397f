//! Arrays and maps. Positions count from 1.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, make_comparator};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::DataType::{self, Int32};
use arrow::datatypes::{Int32Type, UInt64Type};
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
