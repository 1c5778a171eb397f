//! The type of a column of text, which widens as values are seen. Text holds any value, as it was written.

use datafusion::arrow::datatypes::{DataType, Field};
use hydrofoil_conf::{Error, Result};
use serde_json::value::RawValue;

use crate::scan::rows::json::Object;

/// An object with more keys is a map in all but name, and one that lies deeper is rare. Both stay text.
pub(super) const MOST_MEMBERS: usize = 4096;
const DEEPEST_NESTING: usize = 16;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Shape {
    /// Only NULLs so far.
    Unknown,
    Boolean,
    Integer,
    Float,
    Text,
    List(Box<Shape>),
    Struct(Vec<(String, Shape)>),
}

impl Shape {
    /// Of a CSV field, or of JSON that is neither a string nor nested. `007` and very long integers are codes.
    pub fn of_word(word: &str) -> Self {
        let unsigned = word.strip_prefix('-').unwrap_or(word);
        match unsigned.as_bytes() {
            _ if word.is_empty() => Self::Unknown,
            [b'0', b'0'..=b'9', ..] => Self::Text,
            digits if digits.iter().all(u8::is_ascii_digit) => {
                word.parse::<i64>().map_or(Self::Text, |_| Self::Integer)
            }
            [b'0'..=b'9' | b'.', ..] if word.parse().is_ok_and(f64::is_finite) => Self::Float,
            b"NaN" | b"Infinity" => Self::Float,
            _ if word.eq_ignore_ascii_case("true") || word.eq_ignore_ascii_case("false") => Self::Boolean,
            _ => Self::Text,
        }
    }

    pub fn of_type(data_type: &DataType) -> Self {
        match data_type {
            DataType::Boolean => Self::Boolean,
            DataType::Int64 => Self::Integer,
            DataType::Float64 => Self::Float,
            DataType::List(item) => Self::List(Box::new(Self::of_type(item.data_type()))),
            DataType::Struct(members) => Self::of_fields(members.iter().map(|member| &**member)),
            _ => Self::Text,
        }
    }

    pub fn of_fields<'a>(fields: impl Iterator<Item = &'a Field>) -> Self {
        Self::Struct(fields.map(|field| (field.name().clone(), Self::of_type(field.data_type()))).collect())
    }

    pub fn field(&self, name: &str) -> Field {
        let data_type = match self {
            Self::Boolean => DataType::Boolean,
            Self::Integer => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::List(item) => DataType::List(item.field("item").into()),
            Self::Struct(members) if !members.is_empty() => DataType::Struct(self.fields().into()),
            _ => DataType::Utf8View,
        };
        Field::new(name, data_type, true)
    }

    pub fn fields(&self) -> Vec<Field> {
        let Self::Struct(members) = self else { return Vec::new() };
        members.iter().map(|(name, member)| member.field(name)).collect()
    }

    /// `other` is not nested. Says whether anything changed.
    pub fn widen(&mut self, other: Self) -> bool {
        *self = match (&*self, other) {
            (Self::Text, _) | (_, Self::Unknown) | (Self::Float, Self::Integer) => return false,
            (own, other) if *own == other => return false,
            (Self::Unknown, other) | (Self::Integer, other @ Self::Float) => other,
            _ => Self::Text,
        };
        true
    }

    /// Gives the path to the first value that changed anything, such as `.address.zip`.
    pub fn widen_by_json(&mut self, json: &str, depth: usize) -> Result<Option<String>> {
        let malformed = |cause| Error::invalid(format!("it is not valid JSON: {cause}; correct it"));
        let first = json.as_bytes().first().filter(|_| depth < DEEPEST_NESTING || !json.starts_with(['[', '{']));
        match (first, &*self) {
            (Some(b'['), Self::Unknown) => *self = Self::List(Box::new(Self::Unknown)),
            (Some(b'{'), Self::Unknown) => *self = Self::Struct(Vec::new()),
            _ => {}
        }
        let mut changed = None;
        match (first, &mut *self) {
            (Some(b'['), Self::List(item)) => {
                for value in serde_json::from_str::<Vec<&RawValue>>(json).map_err(malformed)? {
                    changed = changed.or(item.widen_by_json(value.get(), depth + 1)?);
                }
            }
            (Some(b'{'), Self::Struct(members)) => {
                for (place, (key, value)) in
                    serde_json::from_str::<Object>(json).map_err(malformed)?.0.iter().enumerate()
                {
                    let known = members.len();
                    let position = position_of(members, key, place)?;
                    let below = members[position].1.widen_by_json(value.get(), depth + 1)?;
                    let below = below.or((position == known).then(String::new));
                    changed = changed.or(below.map(|below| format!(".{key}{below}")));
                    if members.len() > MOST_MEMBERS {
                        *self = Self::Text;
                        break;
                    }
                }
            }
            (Some(b'n'), _) => {}
            (None | Some(b'[' | b'{' | b'"'), own) => changed = own.widen(Self::Text).then(String::new),
            (_, own) => changed = own.widen(Self::of_word(json)).then(String::new),
        }
        Ok(changed)
    }
}

/// A new key is added. Most objects have theirs in one order, so `guess` is tried first.
fn position_of(members: &mut Vec<(String, Shape)>, key: &str, guess: usize) -> Result<usize> {
    let is_key = |position: &usize| members.get(*position).is_some_and(|(name, _)| name == key);
    if let Some(position) = std::iter::once(guess).chain(0..members.len()).find(is_key) {
        return Ok(position);
    }
    let folded = key.to_lowercase();
    if let Some((twin, _)) = members.iter().find(|(name, _)| name.to_lowercase() == folded) {
        return Err(Error::invalid(format!("the keys `{twin}` and `{key}` differ only in case; rename one")));
    }
    members.push((key.to_owned(), Shape::Unknown));
    Ok(members.len() - 1)
}
