//! JSON, held as text. A path is like `$.a[0]."b.c"`. Text that is not JSON gives NULL.

use std::collections::HashMap;

use arrow::datatypes::DataType::{Boolean, Int32, Utf8View};
use arrow::datatypes::Int32Type;
use datafusion::common::{Result, exec_datafusion_err};
use serde_json::value::RawValue;

use super::kernel::Arguments;

function!(parse_json, |_| Utf8View, |args| {
    let texts = args.text(0)?;
    args.map_slices(|row| serde_json::from_str::<&RawValue>(texts.at(row)).ok().map(RawValue::get))
});

// (json, path): a string without its quotes, and any other value as it is written. JSON's null is NULL.
function!(json_text, |_| Utf8View, |args| {
    args.map_texts(|row, text| {
        let Some(value) = find(args, row)?.filter(|value| *value != "null") else { return Ok(false) };
        *text = serde_json::from_str(value).unwrap_or_else(|_| value.to_owned());
        Ok(true)
    })
});

function!(json_exists, |_| Boolean, |args| args.map_booleans(|row| Ok(find(args, row)?.is_some())));

// (json, path): the items of an array or the members of an object, 1 for a scalar, and 0 if there is nothing.
function!(json_length, |_| Int32, |args| {
    let length = |value| items(value).map(|items| items.len()).or_else(|| Some(members(value)?.len())).unwrap_or(1);
    args.map::<Int32Type>(|row| Ok(Some(find(args, row)?.map_or(0, length) as i32)))
});

enum Step<'a> {
    Member(&'a str),
    Item(usize),
}

fn find(args: &Arguments, row: usize) -> Result<Option<&str>> {
    let path = args.text(1)?.at(row);
    let steps = steps(path).ok_or_else(|| {
        exec_datafusion_err!("the JSON path '{path}' is not supported; use names and positions, as in '$.a[0].b'")
    })?;
    let root = serde_json::from_str::<&RawValue>(args.text(0)?.at(row)).ok().map(RawValue::get);
    Ok(steps.into_iter().fold(root, |value, step| match step {
        Step::Member(name) => members(value?)?.remove(name).map(RawValue::get),
        Step::Item(position) => items(value?)?.get(position).copied().map(RawValue::get),
    }))
}

fn items(value: &str) -> Option<Vec<&RawValue>> {
    serde_json::from_str(value).ok()
}

fn members(value: &str) -> Option<HashMap<String, &RawValue>> {
    serde_json::from_str(value).ok()
}

fn steps(path: &str) -> Option<Vec<Step<'_>>> {
    let (mut rest, mut steps) = (path.strip_prefix('$').unwrap_or(path), Vec::new());
    while !rest.is_empty() {
        rest = rest.strip_prefix('.').unwrap_or(rest);
        let (step, after) = if let Some(inside) = rest.strip_prefix('[') {
            let (position, after) = inside.split_once(']')?;
            (Step::Item(position.parse().ok()?), after)
        } else if let Some(inside) = rest.strip_prefix('"') {
            inside.split_once('"').map(|(name, after)| (Step::Member(name), after))?
        } else {
            let (name, after) = rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len()));
            (Step::Member(Some(name).filter(|name| !name.is_empty() && !name.contains('*'))?), after)
        };
        steps.push(step);
        rest = after;
    }
    Some(steps)
}
