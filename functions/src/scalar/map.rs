//! Functions that build maps, and take them apart. An entry is a struct of a key and a value.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use datafusion::common::{Result, exec_err};
use foldhash::HashMap;

use super::array::{comparable, is_null};
use super::collection::{Rows, collection, gather, items_at, positions};
use super::kernel::Arguments;
use crate::types::{child_type, children, map_type};

fn entry_part(collection: &DataType, index: usize) -> DataType {
    child_type(&child_type(collection, 0), index)
}

function!(map_keys, |types| DataType::new_list(entry_part(&types[0], 0), true), |args| part(args, Some(0)));
function!(map_values, |types| DataType::new_list(entry_part(&types[0], 1), true), |args| part(args, Some(1)));
function!(map_entries, |types| entry_list(&types[0]), |args| part(args, None));

fn entry_list(map: &DataType) -> DataType {
    let fields = [0, 1].map(|index| Field::new(format!("field{index}"), entry_part(map, index), true));
    DataType::new_list(DataType::Struct(fields.into_iter().collect()), true)
}

fn part(args: &Arguments, index: Option<usize>) -> Result<ArrayRef> {
    let map = args.arrays[0].as_map();
    let items = index.map_or_else(|| Arc::new(map.entries().clone()) as _, |index| map.entries().column(index).clone());
    collection(args, map.offsets().clone(), items)
}

/// Which of two entries with equal keys is kept.
#[derive(Clone, Copy)]
enum Repeats {
    Refuse,
    KeepFirst,
    KeepLast,
}

fn map_of_arrays(types: &[DataType]) -> DataType {
    map_type(child_type(&types[0], 0), child_type(&types[1], 0))
}

fn map_of_entries(types: &[DataType]) -> DataType {
    map_type(entry_part(&types[0], 0), entry_part(&types[0], 1))
}

// (array of keys, array of values). Of equal keys, the last is kept.
function!(map_from_arrays, map_of_arrays, |args| from_arrays(args, Repeats::KeepLast));
function!(map_from_unique_keys, map_of_arrays, |args| from_arrays(args, Repeats::Refuse));

// (array of entries)
function!(map_from_unique_entries, map_of_entries, |args| from_entries(args, Repeats::Refuse));
function!(map_from_first_entries, map_of_entries, |args| from_entries(args, Repeats::KeepFirst));
function!(map_from_last_entries, map_of_entries, |args| from_entries(args, Repeats::KeepLast));

fn from_arrays(args: &Arguments, repeats: Repeats) -> Result<ArrayRef> {
    let (keys, values) = (Rows::of(args, 0), Rows::of(args, 1));
    build(args, (&keys, keys.items), (&values, values.items), repeats)
}

fn from_entries(args: &Arguments, repeats: Repeats) -> Result<ArrayRef> {
    let rows = Rows::of(args, 0);
    let entries = rows.items.as_struct();
    if (0..args.rows).any(|row| args.is_valid(row) && rows.range(row).any(|entry| entries.is_null(entry))) {
        return exec_err!("an entry of a map cannot be NULL");
    }
    build(args, (&rows, entries.column(0).as_ref()), (&rows, entries.column(1).as_ref()), repeats)
}

type Side<'a> = (&'a Rows<'a>, &'a dyn Array);

fn build(args: &Arguments, (key_rows, keys): Side, (value_rows, values): Side, repeats: Repeats) -> Result<ArrayRef> {
    let (comparable, nulls, mut seen) = (comparable(keys)?, keys.logical_nulls(), HashMap::default());
    let mut kept_values = Vec::new();
    let (kept_keys, offsets) = positions(args, |row, kept_keys| {
        let (keys, values) = (key_rows.range(row), value_rows.range(row));
        if keys.len() != values.len() || keys.clone().any(|key| is_null(&nulls, key)) {
            return exec_err!("a map needs one value for each key, and no key that is NULL");
        }
        seen.clear();
        for (key, value) in keys.zip(values) {
            match (seen.entry(comparable.row(key)), repeats) {
                (Entry::Vacant(place), _) => {
                    place.insert(kept_values.len());
                    kept_keys.push(key);
                    kept_values.push(value);
                }
                (_, Repeats::Refuse) => return exec_err!("a map has the same key twice; make the keys distinct"),
                (_, Repeats::KeepFirst) => {}
                (Entry::Occupied(place), Repeats::KeepLast) => kept_values[*place.get()] = value,
            }
        }
        Ok(())
    })?;
    entries(args, offsets, items_at(keys, &kept_keys)?, items_at(values, &kept_values)?)
}

fn entries(args: &Arguments, offsets: OffsetBuffer<i32>, keys: ArrayRef, values: ArrayRef) -> Result<ArrayRef> {
    let fields = children(&child_type(&args.result_type, 0)).into();
    collection(args, offsets, Arc::new(StructArray::try_new(fields, vec![keys, values], None)?))
}

// (array of entries without NULL keys): from each key to the array of its values.
function!(
    map_of_groups,
    |types| map_type(entry_part(&types[0], 0), DataType::new_list(entry_part(&types[0], 1), true)),
    |args| {
        let rows = Rows::of(args, 0);
        let [keys, values] = [0, 1].map(|index| rows.items.as_struct().column(index));
        let (comparable, mut sorted, mut lengths) = (comparable(keys)?, Vec::new(), Vec::new());
        let (firsts, offsets) = positions(args, |row, firsts| {
            let start = sorted.len();
            sorted.extend(rows.range(row));
            sorted[start..].sort_by_key(|&entry| comparable.row(entry));
            for group in sorted[start..].chunk_by(|first, second| comparable.row(*first) == comparable.row(*second)) {
                firsts.push(group[0]);
                lengths.push(group.len());
            }
            Ok(())
        })?;
        let field = Arc::new(Field::new_list_field(values.data_type().clone(), true));
        let groups = ListArray::try_new(field, OffsetBuffer::from_lengths(lengths), items_at(values, &sorted)?, None)?;
        entries(args, offsets, items_at(keys, &firsts)?, Arc::new(groups))
    }
);

// The same map, with its entries in the order of their keys.
function!(map_sorted, map_of_entries, |args| {
    let rows = Rows::of(args, 0);
    let keys = comparable(rows.items.as_struct().column(0))?;
    gather(args, rows.items, |row, chosen| {
        let first = chosen.len();
        chosen.extend(rows.range(row));
        chosen[first..].sort_unstable_by_key(|&entry| keys.row(entry));
        Ok(())
    })
});
