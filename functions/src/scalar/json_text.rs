//! Writes JSON in each dialect's form.

use std::cmp::Ordering;
use std::fmt::Write;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType::Utf8View;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::logical_expr::ScalarUDF;

use super::json_document::{Document, Value};
use super::kernel::Arguments;
use super::strict_cast::write_java_float;
use super::string::check_length;
use crate::types::past_limit;

const MAX_DEPTH: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub enum JsonStyle {
    /// No spaces, with numbers and escapes as Java writes them.
    Compact,
    /// The same, with members in the order of their names.
    Sorted,
    /// Sorted, with a space after each comma and colon.
    Spaced,
}

impl JsonStyle {
    /// Of text: the same JSON in this style, or NULL if it is not JSON.
    pub fn rewriter(self) -> Arc<ScalarUDF> {
        match self {
            Self::Compact => compact_json(),
            Self::Sorted => sorted_json(),
            Self::Spaced => spaced_json(),
        }
    }

    /// Of text: a JSON string.
    pub fn quoter(self) -> Arc<ScalarUDF> {
        if self == Self::Spaced { json_string() } else { java_json_string() }
    }
}

function!(compact_json, |_| Utf8View, |args| rewrite(args, JsonStyle::Compact));
function!(sorted_json, |_| Utf8View, |args| rewrite(args, JsonStyle::Sorted));
function!(spaced_json, |_| Utf8View, |args| rewrite(args, JsonStyle::Spaced));
function!(json_string, |_| Utf8View, |args| quote(args, JsonStyle::Spaced));
function!(java_json_string, |_| Utf8View, |args| quote(args, JsonStyle::Compact));

// (name, JSON or NULL, ...): an object in the spaced style. Of members with one name, the last is kept.
function!(json_object, strict_in = 0, |_| Utf8View, |args| {
    let texts = (0..args.arrays.len()).map(|index| args.text(index)).collect::<Result<Vec<_>>>()?;
    let mut members = Vec::new();
    args.map_texts(|row, out| {
        members.clear();
        for pair in texts.chunks(2).rev() {
            let name =
                pair[0].get(row).ok_or_else(|| exec_datafusion_err!("json_object takes no name that is NULL"))?;
            members.push((name, pair[1].get(row).unwrap_or("null")));
        }
        members.sort_by_key(|(name, _)| *name);
        members.dedup_by_key(|(name, _)| *name);
        out.push('{');
        for (index, (name, value)) in members.iter().enumerate() {
            out.push_str(if index > 0 { ", " } else { "" });
            write_string(name, JsonStyle::Spaced, out);
            out.extend([": ", value]);
        }
        out.push('}');
        check_length("json_object", out.len())
    })
});

fn rewrite(args: &Arguments, style: JsonStyle) -> Result<ArrayRef> {
    let (texts, mut document) = (args.text(0)?, Document::default());
    args.map_texts(|row, out| {
        document.read(texts.at(row)).map_or(Ok(false), |value| write(value, style, 0, out).map(|()| true))
    })
}

fn quote(args: &Arguments, style: JsonStyle) -> Result<ArrayRef> {
    let texts = args.text(0)?;
    args.map_texts(|row, out| {
        write_string(texts.at(row), style, out);
        Ok(true)
    })
}

fn write(value: Value, style: JsonStyle, depth: usize, out: &mut String) -> Result<()> {
    let Some(children) = value.children() else {
        write_scalar(value, style, out);
        return Ok(());
    };
    if depth == MAX_DEPTH {
        return Err(past_limit(format!("JSON is nested deeper than the limit of {MAX_DEPTH} levels; flatten it")));
    }
    let is_object = value.first_byte() == b'{';
    let mark = |mark: char, out: &mut String| {
        out.push(mark);
        if style == JsonStyle::Spaced {
            out.push(' ');
        }
    };
    out.push(if is_object { '{' } else { '[' });
    let write_child = |(index, (name, child)): (usize, (Option<Value>, Value))| {
        if index > 0 {
            mark(',', out);
        }
        if let Some(name) = name {
            write_scalar(name, style, out);
            mark(':', out);
        }
        write(child, style, depth + 1, out)
    };
    if is_object && style != JsonStyle::Compact && !is_in_order(value) {
        let mut members: Vec<_> = children.collect();
        // Of members with one name, the last is kept.
        members.reverse();
        members.sort_by(|first, second| order_of_names(first.0, second.0));
        members.dedup_by(|first, second| order_of_names(first.0, second.0).is_eq());
        members.into_iter().enumerate().try_for_each(write_child)?;
    } else {
        children.enumerate().try_for_each(write_child)?;
    }
    out.push(if is_object { '}' } else { ']' });
    Ok(())
}

/// Whether an object's names ascend, so that none is repeated.
fn is_in_order(object: Value) -> bool {
    let names = object.children().into_iter().flatten().map(|(name, _)| name);
    names.is_sorted_by(|first, second| order_of_names(*first, *second).is_lt())
}

/// Java's.
#[inline]
fn order_of_names(first: Option<Value>, second: Option<Value>) -> Ordering {
    let Some((first, second)) = first.zip(second) else { return Ordering::Equal };
    match first.is_plain_string() && second.is_plain_string() {
        true => first.unquoted().bytes().cmp(second.unquoted().bytes()),
        false => first.unquoted().encode_utf16().cmp(second.unquoted().encode_utf16()),
    }
}

#[inline(always)]
fn write_scalar(value: Value, style: JsonStyle, out: &mut String) {
    let is_fraction = |text: &str| text.bytes().any(|byte| matches!(byte, b'.' | b'e' | b'E'));
    match (value.first_byte(), value.text()) {
        (b'"', _) if !value.is_plain_string() => write_string(&value.unquoted(), style, out),
        (b'-', "-0") => out.push('0'),
        (b'-' | b'0'..=b'9', text) if style != JsonStyle::Spaced && is_fraction(text) => {
            let mut digits = Vec::new();
            write_java_float(text.parse().unwrap_or_default(), false, true, &mut digits);
            out.extend(digits.into_iter().map(char::from));
        }
        (_, text) => out.push_str(text),
    }
}

pub(super) fn write_string(text: &str, style: JsonStyle, out: &mut String) {
    out.push('"');
    let plain = text.bytes().position(|byte| matches!(byte, ..b' ' | b'"' | b'\\' | 0x80..)).unwrap_or(text.len());
    out.push_str(&text[..plain]);
    for character in text[plain..].chars() {
        match character {
            '"' | '\\' => out.extend(['\\', character]),
            '\u{8}' | '\t' | '\n' | '\u{c}' | '\r' => out.extend(['\\', char::from(b"btn fr"[character as usize - 8])]),
            _ if character < ' ' || character.len_utf16() > 1 && style != JsonStyle::Spaced => {
                character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04X}"));
            }
            _ => out.push(character),
        }
    }
    out.push('"');
}
