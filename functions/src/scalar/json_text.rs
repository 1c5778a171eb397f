//! Writes JSON in each dialect's form.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType::Utf8View;
use datafusion::common::Result;
use datafusion::logical_expr::ScalarUDF;

use super::json::{Inside, unquoted, whole};
use super::kernel::Arguments;
use super::strict_cast::write_java_float;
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

fn rewrite(args: &Arguments, style: JsonStyle) -> Result<ArrayRef> {
    let texts = args.text(0)?;
    args.map_texts(|row, out| {
        whole(texts.at(row)).map_or(Ok(false), |value| write(value, style, 0, out).map(|()| true))
    })
}

fn quote(args: &Arguments, style: JsonStyle) -> Result<ArrayRef> {
    let texts = args.text(0)?;
    args.map_texts(|row, out| {
        write_string(texts.at(row), style, out);
        Ok(true)
    })
}

fn write(value: &str, style: JsonStyle, depth: usize, out: &mut String) -> Result<()> {
    let Some(inside) = Inside::of(value) else {
        match value.parse::<f64>() {
            _ if value.starts_with('"') => write_string(&unquoted(value), style, out),
            Ok(number) if style != JsonStyle::Spaced && value.contains(['.', 'e', 'E']) => {
                let mut digits = Vec::new();
                write_java_float(number, false, true, &mut digits);
                out.extend(digits.into_iter().map(char::from));
            }
            _ => out.push_str(if value == "-0" { "0" } else { value }),
        }
        return Ok(());
    };
    if depth == MAX_DEPTH {
        return Err(past_limit(format!("JSON is nested deeper than the limit of {MAX_DEPTH} levels; flatten it")));
    }
    let (is_object, space) = (value.starts_with('{'), if style == JsonStyle::Spaced { " " } else { "" });
    let mut children: Vec<_> = inside.map(|(name, child)| (unquoted(name), child)).collect();
    if is_object && style != JsonStyle::Compact {
        // Of members with one name, the last is kept.
        children.reverse();
        children.sort_by(|first, second| first.0.encode_utf16().cmp(second.0.encode_utf16()));
        children.dedup_by(|first, second| first.0 == second.0);
    }
    out.push_str(&value[..1]);
    for (index, (name, child)) in children.into_iter().enumerate() {
        out.extend(if index > 0 { [",", space] } else { [""; 2] });
        if is_object {
            write_string(&name, style, out);
            out.extend([":", space]);
        }
        write(child, style, depth + 1, out)?;
    }
    out.push(if is_object { '}' } else { ']' });
    Ok(())
}

fn write_string(text: &str, style: JsonStyle, out: &mut String) {
    out.push('"');
    for character in text.chars() {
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
