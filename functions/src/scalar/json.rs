//! Finds values in JSON, which is held as text. Text that is not JSON gives NULL.

use arrow::array::{ArrayRef, StringViewArray, StringViewBuilder};
use arrow::datatypes::DataType::{self, Boolean, Int32, Int64, Utf8View};
use arrow::datatypes::{Int32Type, Int64Type};
use datafusion::common::{Result, exec_datafusion_err};

use super::json_document::{Document, Value, unquoted};
use super::json_text::{JsonStyle, write_string};
use super::kernel::{Arguments, Values};

function!(parse_json, |_| Utf8View, |args| {
    let (texts, mut document) = (args.text(0)?, Document::default());
    args.map_slices(|row| document.read(texts.at(row)).map(Value::text))
});

// (json, path like `$.a[0]."b.c"`): a string without its quotes, and any other value as written. JSON's null is NULL.
function!(json_text, |_| Utf8View, |args| {
    let mut finder = Finder::new(args, false)?;
    args.map_texts(|row, out| {
        Ok(finder
            .find(row)?
            .filter(|value| value.first_byte() != b'n')
            .map(|value| out.push_str(&value.unquoted()))
            .is_some())
    })
});

// (json, path): the value as it is written.
function!(json_at, |_| Utf8View, |args| value_at(args, false));

// The same for a path like `$.a[0]["b.c"]`, whose steps are names or positions, as suits. What follows need not be JSON.
function!(json_streamed_to, |_| Utf8View, |args| value_at(args, true));

fn value_at(args: &Arguments, is_streamed: bool) -> Result<ArrayRef> {
    let mut finder = Finder::new(args, is_streamed)?;
    args.map_texts(|row, out| Ok(finder.find(row)?.map(|value| out.push_str(value.text())).is_some()))
}

function!(json_exists, |_| Boolean, |args| {
    let mut finder = Finder::new(args, false)?;
    args.map_booleans(|row| Ok(finder.find(row)?.is_some()))
});

// (json, path): the items of an array or the members of an object, 1 for a scalar, and 0 if there is nothing.
function!(json_length, |_| Int32, |args| {
    let (mut finder, length) = (Finder::new(args, false)?, |value: Value| value.children().map_or(1, Iterator::count));
    args.map::<Int32Type>(|row| Ok(Some(finder.find(row)?.map_or(0, length) as i32)))
});

// (json, path as for `json_streamed_to`): the same, but 0 for a scalar and NULL if there is nothing.
function!(json_size, |_| Int64, |args| {
    let mut finder = Finder::new(args, true)?;
    args.map::<Int64Type>(|row| Ok(finder.find(row)?.map(|value| value.children().map_or(0, Iterator::count) as i64)))
});

// (json, path): a JSON array of an object's names, in order.
function!(json_keys, |_| Utf8View, |args| {
    let (mut finder, mut names) = (Finder::new(args, false)?, Vec::new());
    args.map_texts(|row, out| {
        let object = finder.find(row)?.filter(|value| value.first_byte() == b'{');
        let Some(members) = object.and_then(Value::children) else { return Ok(false) };
        names.extend(members.filter_map(|(name, _)| name).map(Value::unquoted));
        names.sort_unstable();
        out.push('[');
        for (index, name) in names.drain(..).enumerate() {
            if index > 0 {
                out.push_str(", ");
            }
            write_string(&name, JsonStyle::Spaced, out);
        }
        out.push(']');
        Ok(true)
    })
});

// The functions from here on take one value, with no space around it.
// A string without its quotes, a number or a boolean as it is written, and otherwise NULL.
function!(json_scalar, |_| Utf8View, |args| {
    let values = args.text(0)?;
    args.map_texts(|row, out| {
        let scalar = Some(values.at(row)).filter(|value| !value.starts_with(['[', '{', 'n']));
        Ok(scalar.map(|scalar| out.push_str(&unquoted(scalar))).is_some())
    })
});

// NULL for anything but an array, or for the other two an object.
function!(json_items, text_list, |args| list_inside(args, b'[', |(_, value), out| out.append_value(value.text())));
function!(json_member_values, text_list, |args| list_inside(args, b'{', |(_, value), out| out
    .append_value(value.text())));
function!(json_member_names, text_list, |args| list_inside(args, b'{', |(name, _), out| out
    .append_option(name.map(Value::unquoted))));

fn text_list(_: &[DataType]) -> DataType {
    DataType::new_list(Utf8View, true)
}

fn list_inside(
    args: &Arguments,
    open: u8,
    add: fn((Option<Value>, Value), &mut StringViewBuilder),
) -> Result<ArrayRef> {
    let (values, mut document) = (args.text(0)?, Document::default());
    args.map_text_lists(|row, out| {
        let inside = document.read(values.at(row)).filter(|value| value.first_byte() == open).and_then(Value::children);
        Ok(inside.map(|inside| inside.for_each(|child| add(child, out))).is_some())
    })
}

struct Step<'a> {
    name: Option<&'a str>,
    position: Option<usize>,
}

/// Remembers the last path, as it is nearly always a constant.
struct Finder<'a> {
    texts: Values<&'a StringViewArray>,
    paths: Values<&'a StringViewArray>,
    is_streamed: bool,
    path: Option<&'a str>,
    steps: Vec<Step<'a>>,
    document: Document<'a>,
}

impl<'a> Finder<'a> {
    fn new(args: &'a Arguments, is_streamed: bool) -> Result<Self> {
        let (texts, paths) = (args.text(0)?, args.text(1)?);
        Ok(Self { texts, paths, is_streamed, path: None, steps: Vec::new(), document: Document::default() })
    }

    fn find(&mut self, row: usize) -> Result<Option<Value<'_, 'a>>> {
        let (text, path) = (self.texts.at(row), self.paths.at(row));
        if self.path.replace(path).is_none_or(|last| !std::ptr::eq(last, path) && last != path) {
            self.steps = if self.is_streamed { streamed_steps(path) } else { steps(path) }.ok_or_else(|| {
                exec_datafusion_err!(
                    "the JSON path '{path}' is not supported; use names and positions, as in '$.a[0].b'"
                )
            })?;
        }
        let root = if self.is_streamed { self.document.read_start(text) } else { self.document.read(text) };
        let found = self.steps.iter().fold(root, |value, step| {
            let is_wanted = |(position, (name, _)): &(usize, (Option<Value>, Value))| match name {
                Some(name) => step.name == Some(&name.unquoted()),
                None => step.position == Some(*position),
            };
            value?.children()?.enumerate().find(is_wanted).map(|(_, (_, value))| value)
        });
        Ok(found.filter(|value| !value.text().is_empty()))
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
