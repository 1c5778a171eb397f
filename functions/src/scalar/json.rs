//! Finds values in JSON, which is held as text. Text that is not JSON gives NULL.

use std::borrow::Cow;

use arrow::array::{ArrayRef, StringViewBuilder};
use arrow::datatypes::DataType::{self, Boolean, Int32, Int64, Utf8View};
use arrow::datatypes::{Int32Type, Int64Type};
use datafusion::common::{Result, exec_datafusion_err};
use serde_json::value::RawValue;

use super::kernel::Arguments;

function!(parse_json, |_| Utf8View, |args| {
    let texts = args.text(0)?;
    args.map_slices(|row| whole(texts.at(row)))
});

// (json, path like `$.a[0]."b.c"`): a string without its quotes, and any other value as written. JSON's null is NULL.
function!(json_text, |_| Utf8View, |args| {
    let mut finder = Finder::new(args, false);
    args.map_texts(|row, out| {
        Ok(finder.find(row)?.filter(|value| *value != "null").map(|value| out.push_str(&unquoted(value))).is_some())
    })
});

// (json, path): the value as it is written.
function!(json_at, |_| Utf8View, |args| value_at(args, false));

// The same for a path like `$.a[0]["b.c"]`, whose steps are names or positions, as suits. It reads no further.
function!(json_streamed_to, |_| Utf8View, |args| value_at(args, true));

fn value_at(args: &Arguments, is_streamed: bool) -> Result<ArrayRef> {
    let mut finder = Finder::new(args, is_streamed);
    args.map_texts(|row, out| Ok(finder.find(row)?.map(|value| out.push_str(value)).is_some()))
}

function!(json_exists, |_| Boolean, |args| {
    let mut finder = Finder::new(args, false);
    args.map_booleans(|row| Ok(finder.find(row)?.is_some()))
});

// (json, path): the items of an array or the members of an object, 1 for a scalar, and 0 if there is nothing.
function!(json_length, |_| Int32, |args| {
    let (mut finder, length) = (Finder::new(args, false), |value| Inside::of(value).map_or(1, Iterator::count));
    args.map::<Int32Type>(|row| Ok(Some(finder.find(row)?.map_or(0, length) as i32)))
});

// The functions from here on take one value, with no space around it. This one gives 0 for a scalar.
function!(json_size, |_| Int64, |args| {
    let values = args.text(0)?;
    args.map::<Int64Type>(|row| Ok(Some(Inside::of(values.at(row)).map_or(0, Iterator::count) as i64)))
});

// A string without its quotes, a number or a boolean as it is written, and otherwise NULL.
function!(json_scalar, |_| Utf8View, |args| {
    let values = args.text(0)?;
    args.map_texts(|row, out| {
        let scalar = Some(values.at(row)).filter(|value| !value.starts_with(['[', '{', 'n']));
        Ok(scalar.map(|scalar| out.push_str(&unquoted(scalar))).is_some())
    })
});

// NULL for anything but an array, or for the other two an object.
function!(json_items, text_list, |args| list_inside(args, '[', |(_, value), out| out.append_value(value)));
function!(json_member_values, text_list, |args| list_inside(args, '{', |(_, value), out| out.append_value(value)));
function!(json_member_names, text_list, |args| list_inside(args, '{', |(name, _), out| out
    .append_value(unquoted(name))));

fn text_list(_: &[DataType]) -> DataType {
    DataType::new_list(Utf8View, true)
}

fn list_inside(args: &Arguments, open: char, add: fn((&str, &str), &mut StringViewBuilder)) -> Result<ArrayRef> {
    let values = args.text(0)?;
    args.map_text_lists(|row, out| {
        let inside = Inside::of(values.at(row)).filter(|_| values.at(row).starts_with(open));
        Ok(inside.map(|inside| inside.for_each(|child| add(child, out))).is_some())
    })
}

pub(super) fn whole(text: &str) -> Option<&str> {
    serde_json::from_str::<&RawValue>(text).ok().map(RawValue::get)
}

/// The value that the text starts with, and what follows.
fn split_value(text: &str) -> Option<(&str, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    Some((values.next()?.ok()?.get(), text[values.byte_offset()..].trim_ascii_start()))
}

/// What is not a string stays as it is.
pub(super) fn unquoted(value: &str) -> Cow<'_, str> {
    match value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(plain) if !plain.contains('\\') => plain.into(),
        Some(_) => serde_json::from_str(value).map_or(value.into(), Cow::Owned),
        None => value.into(),
    }
}

/// The members of an object, with their names in quotes, or the items of an array, with empty names.
pub(super) struct Inside<'a> {
    rest: &'a str,
    is_object: bool,
}

impl<'a> Inside<'a> {
    pub fn of(value: &'a str) -> Option<Self> {
        Some(Self { rest: value.strip_prefix(['[', '{'])?.trim_ascii_start(), is_object: value.starts_with('{') })
    }

    /// Moves on to the start of the next value.
    fn name(&mut self) -> Option<&'a str> {
        if !self.is_object {
            return Some("");
        }
        let (name, rest) = split_value(self.rest).filter(|(name, _)| name.starts_with('"'))?;
        self.rest = rest.strip_prefix(':')?.trim_ascii_start();
        Some(name)
    }

    fn value(&mut self) -> Option<&'a str> {
        let (value, rest) = Some(self.rest).filter(|rest| !rest.starts_with([']', '}'])).and_then(split_value)?;
        self.rest = rest.strip_prefix(',').map_or("]", str::trim_ascii_start);
        Some(value)
    }

    /// The text from the value that the step leads to.
    fn at(mut self, step: &Step) -> Option<&'a str> {
        let mut position = 0;
        loop {
            let name = Some(self.rest).filter(|rest| !rest.starts_with([']', '}'])).and_then(|_| self.name())?;
            if if self.is_object { step.name == Some(&unquoted(name)) } else { step.position == Some(position) } {
                return Some(self.rest);
            }
            self.value()?;
            position += 1;
        }
    }
}

impl<'a> Iterator for Inside<'a> {
    type Item = (&'a str, &'a str);

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.rest).filter(|rest| !rest.starts_with([']', '}'])).and_then(|_| self.name().zip(self.value()))
    }
}

struct Step<'a> {
    name: Option<&'a str>,
    position: Option<usize>,
}

/// Remembers the last path, as it is nearly always a constant.
struct Finder<'a> {
    args: &'a Arguments,
    is_streamed: bool,
    path: Option<&'a str>,
    steps: Vec<Step<'a>>,
}

impl<'a> Finder<'a> {
    fn new(args: &'a Arguments, is_streamed: bool) -> Self {
        Self { args, is_streamed, path: None, steps: Vec::new() }
    }

    fn find(&mut self, row: usize) -> Result<Option<&'a str>> {
        let (text, path) = (self.args.text(0)?.at(row), self.args.text(1)?.at(row));
        if self.path.replace(path) != Some(path) {
            self.steps = if self.is_streamed { streamed_steps(path) } else { steps(path) }.ok_or_else(|| {
                exec_datafusion_err!(
                    "the JSON path '{path}' is not supported; use names and positions, as in '$.a[0].b'"
                )
            })?;
        }
        let root = if self.is_streamed { Some(text.trim_ascii_start()) } else { whole(text) };
        let start = self.steps.iter().fold(root, |text, step| Inside::of(text?)?.at(step));
        Ok(start.and_then(split_value).map(|(value, _)| value))
    }
}

fn steps(path: &str) -> Option<Vec<Step<'_>>> {
    let (mut rest, mut steps) = (path.strip_prefix('$').unwrap_or(path), Vec::new());
    let member = |name| Step { name: Some(name), position: None };
    while !rest.is_empty() {
        rest = rest.strip_prefix('.').unwrap_or(rest);
        let (step, after) = if let Some(inside) = rest.strip_prefix('[') {
            let (position, after) = inside.split_once(']')?;
            (Step { name: None, position: Some(position.parse().ok()?) }, after)
        } else if let Some(inside) = rest.strip_prefix('"') {
            inside.split_once('"').map(|(name, after)| (member(name), after))?
        } else {
            let (name, after) = rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len()));
            (member(Some(name).filter(|name| !name.is_empty() && !name.contains('*'))?), after)
        };
        steps.push(step);
        rest = after;
    }
    Some(steps)
}

fn streamed_steps(path: &str) -> Option<Vec<Step<'_>>> {
    let (mut rest, mut steps) = (path.strip_prefix('$')?, Vec::new());
    let is_plain = |name: &str| !name.is_empty() && name.chars().all(|one| one.is_alphanumeric() || "_:".contains(one));
    while !rest.is_empty() {
        let (name, after) = match rest.split_at_checked(1)? {
            ("[", inside) if inside.starts_with('"') => {
                inside[1..].split_once("\"]").filter(|(name, _)| !name.contains(['\\', '"']))?
            }
            ("[", inside) => inside.split_once(']').filter(|(name, _)| is_plain(name))?,
            (".", rest) => {
                Some(rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len()))).filter(|cut| is_plain(cut.0))?
            }
            _ => return None,
        };
        steps.push(Step { name: Some(name), position: name.parse().ok() });
        rest = after;
    }
    Some(steps)
}
