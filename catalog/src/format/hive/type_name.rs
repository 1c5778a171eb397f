//! Hive's type names, such as `map<string,array<decimal(10,2)>>`.

use arrow::datatypes::{DataType, Field};
use hydrofoil_conf::Result;

use crate::format::types::{self, unnamed};
use crate::{RowColumn, TextLimit};

pub const DEEPEST_NESTING: usize = 32;

pub fn parse(text: &str) -> Result<DataType> {
    parse_within(text, DEEPEST_NESTING, &mut Vec::new()).ok_or_else(|| types::unknown(text))
}

pub fn column(name: &str, text: &str) -> Result<RowColumn> {
    let mut limits = Vec::new();
    let data_type = parse_within(text, DEEPEST_NESTING, &mut limits).ok_or_else(|| types::unknown(text));
    Ok(RowColumn { field: types::field(name, data_type)?, limits })
}

/// The value for `PADDED_COLUMN`, if it has a `char` at any depth.
pub fn char_lengths(text: &str) -> Option<String> {
    let mut limits = Vec::new();
    parse_within(text, DEEPEST_NESTING, &mut limits);
    let length =
        |limit: &TextLimit| if let TextLimit::Char(length) = limit { length.to_string() } else { String::new() };
    let lengths: Vec<_> = limits.iter().map(length).collect();
    lengths.iter().any(|length| !length.is_empty()).then(|| lengths.join(","))
}

fn parse_within(text: &str, depth: usize, limits: &mut Vec<TextLimit>) -> Option<DataType> {
    let text = text.trim();
    let (name, arguments) = match text.split_once(['<', '(']) {
        Some((name, rest)) => (name.trim_end(), split_arguments(rest.strip_suffix(['>', ')'])?)),
        None => (text, Vec::new()),
    };
    let name = name.to_ascii_lowercase();
    match (name.as_str(), arguments.as_slice()) {
        ("array" | "map" | "struct", _) => {}
        ("varchar", [length]) => limits.push(TextLimit::Varchar(length.trim().parse().ok()?)),
        ("char", [length]) => limits.push(TextLimit::Char(length.trim().parse().ok()?)),
        _ => limits.push(TextLimit::None),
    }
    let mut nested = |text: &str| parse_within(text, depth.checked_sub(1)?, limits);
    let number = |text: &str| text.trim().parse::<u8>().ok();
    Some(match (name.as_str(), arguments.as_slice()) {
        ("boolean", []) => DataType::Boolean,
        ("tinyint", []) => DataType::Int8,
        ("smallint", []) => DataType::Int16,
        ("int" | "integer", []) => DataType::Int32,
        ("bigint", []) => DataType::Int64,
        ("float", []) => DataType::Float32,
        ("double", []) => DataType::Float64,
        ("decimal", []) => DataType::Decimal128(10, 0),
        ("decimal", [precision]) => types::decimal(number(precision)?, 0).ok()?,
        ("decimal", [precision, scale]) => types::decimal(number(precision)?, number(scale)?).ok()?,
        ("string", []) | ("varchar" | "char", [_]) => DataType::Utf8View,
        ("binary", []) => DataType::BinaryView,
        ("date", []) => DataType::Date32,
        ("timestamp", []) => types::either_time(),
        ("timestamp with local time zone", []) => types::instant(),
        ("timestamp_ntz", []) => types::WALL_CLOCK,
        ("array", [item]) => types::list(unnamed(nested(item)?)),
        ("map", [key, value]) => types::map(unnamed(nested(key)?), unnamed(nested(value)?)),
        ("struct", members @ [_, ..]) => {
            let field = |member: &&str| {
                let (name, type_name) = member.split_once(':')?;
                Some(Field::new(name.trim().trim_matches('`'), nested(type_name)?, true))
            };
            DataType::Struct(members.iter().map(field).collect::<Option<_>>()?)
        }
        _ => return None,
    })
}

pub fn split_arguments(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_separator = |character| {
        depth += i64::from(matches!(character, '<' | '(')) - i64::from(matches!(character, '>' | ')'));
        character == ',' && depth == 0
    };
    text.split(is_separator).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_types_parse() {
        let members = vec![
            Field::new("Price", DataType::Decimal128(10, 2), true),
            Field::new("tags", types::list(unnamed(DataType::Utf8View)), true),
        ];
        let expected = types::map(unnamed(DataType::Int32), unnamed(DataType::Struct(members.into())));
        assert_eq!(parse("MAP<int, struct<`Price`:decimal(10, 2),tags:array<varchar(5)>>>").unwrap(), expected);
    }

    #[test]
    fn other_types_are_refused_by_name() {
        for text in ["uniontype<int,string>", "decimal(39,0)", "array<int", "map<int>", &"array<".repeat(100)] {
            assert!(parse(text).unwrap_err().message.contains(text));
        }
    }
}
