//! Hive's and OpenX's JsonSerDe: one object to a line.
//!
//! Their versions differ on a value of the wrong kind. It is read where all that accept it agree, and else is an error.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use chrono::DateTime;
use datafusion::arrow::array::{Array, ArrayRef, TimestampMicrosecondArray};
use datafusion::arrow::datatypes::{DataType, Field};
use hydrofoil_catalog::JsonSyntax;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar::mark_wall_clock;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::columns::STORED_NAME;
use super::nested::{self, Repeated};
use super::scalars;

/// For an object or array that is read as text.
const DEEPEST_NESTING: usize = 64;

/// The JSON text of a value. Numbers stay as written, so that a decimal loses no digit.
type Cell<'a> = Option<&'a str>;

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Default)]
pub struct Object<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

pub(super) fn columns(lines: &[&[u8]], syntax: &JsonSyntax, wanted: &[(usize, Field)]) -> Result<Vec<ArrayRef>> {
    let lines: Vec<_> = lines.iter().map(|line| String::from_utf8_lossy(line)).collect();
    let rows = lines.iter().map(|line| row(line, syntax)).collect::<Result<Vec<_>>>()?;
    let column = |(position, field): &(usize, Field)| {
        let array = member(&rows, *position, field, syntax);
        array.map_err(|error| error.context(format_args!("column `{}`", field.name())))
    };
    wanted.iter().map(column).collect()
}

/// Whatever follows the object on its line is ignored.
fn row<'a>(line: &'a str, syntax: &JsonSyntax) -> Result<Object<'a>> {
    match Object::deserialize(&mut serde_json::Deserializer::from_str(line)) {
        Ok(object) => Ok(object),
        Err(_) if syntax.is_openx && !line.trim_start().starts_with(['{', '[']) => Ok(Object::default()),
        // OpenX finds rows in much that is not JSON, so only a line that is cut short is sure to be malformed to it.
        Err(cause) if syntax.ignores_malformed && cause.is_eof() => Ok(Object::default()),
        Err(cause) => Err(Error::external(format!(
            "the line `{}` is not a JSON object: {}; write one object to each line",
            excerpt(line),
            cause.to_string().replace(" line 1 ", " ")
        ))),
    }
}

fn member(objects: &[Object], position: usize, field: &Field, syntax: &JsonSyntax) -> Result<ArrayRef> {
    let name = field.metadata().get(STORED_NAME).unwrap_or(field.name()).to_lowercase();
    let mapped = syntax.keys.get(&name).unwrap_or(&name);
    let (folded, by_position) = (mapped.to_lowercase(), format!("_col{position}"));
    let is_same = |key: &str| match syntax.is_case_sensitive {
        true => key == mapped,
        false => key.eq_ignore_ascii_case(&folded) || !key.is_ascii() && key.to_lowercase() == folded,
    };
    let is_wanted = |key: &str| {
        is_same(key)
            || !syntax.is_openx && key == by_position
            || syntax.dots_are_underscores && key.contains('.') && is_same(&key.replace('.', "_"))
    };
    let cells = objects.iter().map(|object| cell(object.0.iter().rfind(|(key, _)| is_wanted(key))?.1));
    array(&cells.collect::<Vec<_>>(), field, syntax)
}

fn cell(value: &RawValue) -> Cell<'_> {
    Some(value.get()).filter(|json| *json != "null")
}

fn array(cells: &[Cell], field: &Field, syntax: &JsonSyntax) -> Result<ArrayRef> {
    match field.data_type() {
        DataType::List(item) => {
            let lists: Vec<Option<Vec<&RawValue>>> = parsed(cells, field)?;
            let items: Vec<_> = lists.iter().flatten().flatten().map(|item| cell(item)).collect();
            let lengths: Vec<_> = lists.iter().map(|list| list.as_ref().map(Vec::len)).collect();
            nested::list(item, &lengths, array(&items, item, syntax)?)
        }
        DataType::Map(entry, _) => {
            let (objects, pair): (Vec<Option<Object>>, _) = (parsed(cells, field)?, nested::entry_fields(entry)?);
            let entries = || objects.iter().flatten().flat_map(|object| &object.0);
            let keys: Vec<_> = entries().map(|(key, _)| Some(Cow::Borrowed(&**key))).collect();
            let values: Vec<_> = entries().map(|(_, value)| cell(value)).collect();
            let lengths: Vec<_> = objects.iter().map(|object| object.as_ref().map(|object| object.0.len())).collect();
            nested::map(
                entry,
                &lengths,
                [typed(&keys, &pair[0], syntax)?, array(&values, &pair[1], syntax)?],
                Repeated::LastWins,
            )
        }
        DataType::Struct(members) => {
            let objects: Vec<Object> = parsed(cells, field)?.into_iter().map(Option::unwrap_or_default).collect();
            let arrays = members.iter().enumerate().map(|(position, field)| member(&objects, position, field, syntax));
            nested::structure(members, arrays.collect::<Result<_>>()?, cells)
        }
        _ => {
            let texts = cells.iter().map(|cell| cell.map(|json| text(json, field)).transpose());
            typed(&texts.collect::<Result<Vec<_>>>()?, field, syntax)
        }
    }
}

fn parsed<'a, T: Deserialize<'a>>(cells: &[Cell<'a>], field: &Field) -> Result<Vec<Option<T>>> {
    let parse = |json| serde_json::from_str(json).map_err(|_| misfit(json, field));
    cells.iter().map(|cell| cell.map(parse).transpose()).collect()
}

fn text<'a>(json: &'a str, field: &Field) -> Result<Cow<'a, str>> {
    let text = match (json.as_bytes().first(), field.data_type()) {
        (Some(b'"'), _) => serde_json::from_str::<Text>(json).ok().map(|text| text.0),
        (Some(b'{' | b'['), DataType::Utf8View) => compact(json, DEEPEST_NESTING).map(Cow::Owned),
        (Some(b'{' | b'['), _) => None,
        _ => Some(json.into()),
    };
    text.ok_or_else(|| misfit(json, field))
}

fn compact(json: &str, depth: usize) -> Option<String> {
    let inner = |value: &RawValue| compact(value.get(), depth.checked_sub(1)?);
    Some(match json.as_bytes().first()? {
        b'[' => {
            let items = serde_json::from_str::<Vec<&RawValue>>(json).ok()?.into_iter().map(inner);
            format!("[{}]", items.collect::<Option<Vec<_>>>()?.join(","))
        }
        b'{' => {
            let entries = serde_json::from_str::<Object>(json)
                .ok()?
                .0
                .into_iter()
                .map(|(key, value)| Some(format!("{}:{}", serde_json::to_string(&key).ok()?, inner(value)?)));
            format!("{{{}}}", entries.collect::<Option<Vec<_>>>()?.join(","))
        }
        _ => json.to_owned(),
    })
}

fn typed(texts: &[Option<Cow<str>>], field: &Field, syntax: &JsonSyntax) -> Result<ArrayRef> {
    let array = match field.data_type() {
        DataType::Timestamp(_, Some(zone)) => {
            let times: TimestampMicrosecondArray = texts.iter().map(|text| time(text.as_deref()?, syntax)).collect();
            Arc::new(times.with_timezone(Arc::clone(zone)))
        }
        other => scalars::array(texts.iter().map(|text| text.as_deref()), other)?,
    };
    // A decimal alone is NULL to all of them when it does not parse or fit.
    let unread = (0..texts.len()).filter(|row| array.is_null(*row)).find_map(|row| texts[row].as_deref());
    match unread {
        Some(text) if !matches!(field.data_type(), DataType::Decimal128(..)) => Err(misfit(text, field)),
        _ => Ok(array),
    }
}

/// Hive 3 takes a `T` for the space, where Hive 2 fails.
fn time(text: &str, syntax: &JsonSyntax) -> Option<i64> {
    match scalars::timestamp(text.replacen('T', " ", 1).as_bytes()) {
        Some(time) => mark_wall_clock(time),
        None => openx_instant(text).filter(|_| syntax.is_openx),
    }
}

/// ISO 8601 with an offset, or seconds since 1970, or milliseconds if there are 13 digits.
fn openx_instant(text: &str) -> Option<i64> {
    let millis = match text.split_once('.') {
        _ if text.contains(':') => {
            let time = DateTime::parse_from_rfc3339(text).or_else(|_| DateTime::parse_from_str(text, "%FT%T%.f%z"));
            return Some(time.ok()?.timestamp_micros());
        }
        Some((seconds, fraction)) if fraction.bytes().all(|byte| byte.is_ascii_digit()) => {
            format!("{seconds}{fraction:0<3.3}").parse().ok()?
        }
        _ => text.parse::<i64>().ok()?.checked_mul(if text.len() < 13 { 1000 } else { 1 })?,
    };
    i64::checked_mul(millis, 1000)
}

fn misfit(json: &str, field: &Field) -> Error {
    Error::external(format!(
        "`{}` cannot be read as {}; correct the table's schema or rewrite the file",
        excerpt(json),
        hydrofoil_functions::type_name(field.data_type())
    ))
}

pub fn excerpt(text: &str) -> String {
    const LONGEST: usize = 60;
    text.char_indices().nth(LONGEST).map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(key), value)) = map.next_entry()? {
            self.0.push((key, value));
        }
        Ok(self)
    }
}
