//! Arrays and maps. Positions count from 1.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::OffsetBuffer;
use arrow::compute::{SortOptions, take};
use arrow::datatypes::DataType::{self, Int32};
use arrow::datatypes::{Int32Type, UInt64Type};
use datafusion::common::{Result, exec_err};

use super::kernel::Arguments;
use crate::cast::cast_array;
use crate::types::{child_type, children, past_limit};

/// No function makes an array with more items than this out of shorter ones.
const MAX_ITEMS: usize = 1 << 20;
/// Nor more for one batch of rows than this.
const MAX_BATCH_ITEMS: usize = 1 << 26;

pub(super) fn check_items(in_row: usize, in_batch: usize) -> Result<()> {
    if in_row > MAX_ITEMS || in_batch.saturating_add(in_row) > MAX_BATCH_ITEMS {
        let limits = format!("{MAX_ITEMS} items, or {MAX_BATCH_ITEMS} in a batch of rows");
        return Err(past_limit(format!("an array is longer than the limit of {limits}; make shorter ones")));
    }
    Ok(())
}

// The number of items or entries, not counting those nested deeper.
function!(collection_size, |_| Int32, |args| {
    let rows = Rows::of(args, 0);
    args.map::<Int32Type>(|row| Ok(Some(rows.range(row).len() as i32)))
});

// (array, position): NULL outside the array.
function!(array_item, |types| child_type(&types[0], 0), |args| item(args, false));

// (map, key): NULL if the key is absent.
function!(map_value, |types| child_type(&child_type(&types[0], 0), 1), |args| value(args, false));

// In these, those cases are errors.
function!(strict_array_item, |types| child_type(&types[0], 0), |args| item(args, true));
function!(strict_map_value, |types| child_type(&child_type(&types[0], 0), 1), |args| value(args, true));

// (array, position): a negative position counts from the end, and 0 is an error.
function!(array_item_from_either_end, |types| child_type(&types[0], 0), |args| {
    let (rows, positions) = (Rows::of(args, 0), args.integers(1)?);
    let indices = args.map::<UInt64Type>(|row| {
        let (position, mut range) = (positions.at(row), rows.range(row));
        let Some(skipped) = (position.unsigned_abs() as usize).checked_sub(1) else {
            return exec_err!("positions in an array count from 1, not 0");
        };
        Ok(if position > 0 { range.nth(skipped) } else { range.nth_back(skipped) }.map(|index| index as u64))
    })?;
    Ok(take(rows.items, &indices, None)?)
});

fn item(args: &Arguments, is_strict: bool) -> Result<ArrayRef> {
    let (rows, positions) = (Rows::of(args, 0), args.integers(1)?);
    let item = |row| rows.range(row).nth(usize::try_from(positions.at(row)).ok()?.checked_sub(1)?);
    pick(args, args.arrays[0].as_list::<i32>().values(), is_strict, item)
}

fn value(args: &Arguments, is_strict: bool) -> Result<ArrayRef> {
    let (rows, map, key_mask) = (Rows::of(args, 0), args.arrays[0].as_map(), args.row_mask(1));
    let keys = cast_array(map.keys(), args.arrays[1].data_type())?;
    let compare = make_comparator(&keys, &args.arrays[1], SortOptions::default())?;
    pick(args, map.values(), is_strict, |row| rows.range(row).find(|&entry| compare(entry, row & key_mask).is_eq()))
}

fn pick(
    args: &Arguments,
    values: &dyn Array,
    is_strict: bool,
    choose: impl Fn(usize) -> Option<usize>,
) -> Result<ArrayRef> {
    let indices = args.map::<UInt64Type>(|row| match choose(row) {
        None if is_strict => exec_err!(
            "a subscript is past the end of an array or before its start, or is a key that a map lacks; element_at \
             gives NULL instead"
        ),
        index => Ok(index.map(|index| index as u64)),
    })?;
    Ok(take(values, &indices, None)?)
}

/// Where each row of an array or a map lies among its items.
pub(super) struct Rows<'a> {
    offsets: &'a [i32],
    row_mask: usize,
    /// A map's are its entries.
    pub items: &'a dyn Array,
}

impl<'a> Rows<'a> {
    pub fn of(args: &'a Arguments, index: usize) -> Self {
        let (offsets, items): (_, &dyn Array) = match args.arrays[index].as_map_opt() {
            Some(map) => (map.value_offsets(), map.entries()),
            None => {
                let lists = args.arrays[index].as_list::<i32>();
                (lists.value_offsets(), lists.values().as_ref())
            }
        };
        Self { offsets, row_mask: args.row_mask(index), items }
    }

    pub fn range(&self, row: usize) -> Range<usize> {
        let row = row & self.row_mask;
        self.offsets[row] as usize..self.offsets[row + 1] as usize
    }
}

/// Among the positions that [`gather`] takes, stands for NULL.
pub(super) const NO_ITEM: usize = usize::MAX;

/// The positions that `choose` adds for each row that is not NULL, and where each row's end.
pub(super) fn positions(
    args: &Arguments,
    mut choose: impl FnMut(usize, &mut Vec<usize>) -> Result<()>,
) -> Result<(Vec<usize>, OffsetBuffer<i32>)> {
    let (mut chosen, mut offsets) = (Vec::new(), Vec::with_capacity(args.rows + 1));
    offsets.push(0);
    for row in 0..args.rows {
        if args.is_valid(row) {
            choose(row, &mut chosen)?;
            check_items(0, chosen.len())?;
        }
        offsets.push(chosen.len() as i32);
    }
    Ok((chosen, OffsetBuffer::new(offsets.into())))
}

pub(super) fn items_at(items: &dyn Array, positions: &[usize]) -> Result<ArrayRef> {
    let indices = match positions.contains(&NO_ITEM) {
        true => positions.iter().map(|&position| (position != NO_ITEM).then_some(position as u32)).collect(),
        false => UInt32Array::from_iter_values(positions.iter().map(|&position| position as u32)),
    };
    Ok(take(items, &indices, None)?)
}

/// Makes each row's array of the `items` at the positions that `choose` adds.
pub(super) fn gather(
    args: &Arguments,
    items: &dyn Array,
    choose: impl FnMut(usize, &mut Vec<usize>) -> Result<()>,
) -> Result<ArrayRef> {
    let (chosen, offsets) = positions(args, choose)?;
    collection(args, offsets, items_at(items, &chosen)?)
}

/// An array or a map, as the result's type says.
pub(super) fn collection(args: &Arguments, offsets: OffsetBuffer<i32>, items: ArrayRef) -> Result<ArrayRef> {
    let field = Arc::clone(&children(&args.result_type)[0]);
    let (items, nulls) = (relabelled(&items, field.data_type())?, args.nulls.clone());
    Ok(match args.result_type {
        DataType::Map(..) => Arc::new(MapArray::try_new(field, offsets, items.as_struct().clone(), nulls, false)?),
        _ => Arc::new(ListArray::try_new(field, offsets, items, nulls)?),
    })
}

// The same values under other names of fields, which go by position, and under other zones.
function_to!(relabel, |args| relabelled(&args.arrays[0], &args.result_type));

fn relabelled(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    match (array.data_type(), to) {
        (from, _) if from == to => Ok(Arc::clone(array)),
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let structs = array.as_struct();
            let columns = structs.columns().iter().zip(fields).map(|(from, to)| relabelled(from, to.data_type()));
            Ok(Arc::new(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, array.nulls().cloned())?))
        }
        (DataType::Timestamp(..) | DataType::List(_) | DataType::Map(..), _) => {
            let data = array.to_data();
            let inside = data.child_data().iter().zip(children(to));
            let inside = inside.map(|(from, to)| Ok(relabelled(&make_array(from.clone()), to.data_type())?.to_data()));
            let inside = inside.collect::<Result<_>>()?;
            Ok(make_array(data.into_builder().data_type(to.clone()).child_data(inside).build()?))
        }
        _ => cast_array(array, to),
    }
}

// The value, if no NULL is inside it. A comparison could otherwise be unknown.
function!(without_inner_nulls, |types| types[0].clone(), |args| {
    fn has_null(array: &dyn Array, row: usize) -> bool {
        let any = |items: &dyn Array| (0..items.len()).any(|item| has_null(items, item));
        match array.data_type() {
            _ if array.is_null(row) => true,
            DataType::Null => true,
            DataType::List(_) => any(&array.as_list::<i32>().value(row)),
            DataType::Map(..) => any(&array.as_map().value(row)),
            DataType::Struct(_) => array.as_struct().columns().iter().any(|column| has_null(column, row)),
            _ => false,
        }
    }
    match (0..args.rows).any(|row| args.is_valid(row) && has_null(&args.arrays[0], row)) {
        true => datafusion::common::not_impl_err!("comparing an array or a row that holds NULL; compare its parts"),
        false => Ok(Arc::clone(&args.arrays[0])),
    }
});
