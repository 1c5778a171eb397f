//! Turns written types and column definitions into stored ones.

use hydrofoil_conf::{Error, Result, TimeZone, did_you_mean};
use hydrofoil_sql::{ColumnDefinition, WrittenDefault, WrittenType};
use hydrofoil_storage::{Aggregation, Column, ColumnDefault, ColumnRole, ColumnType};

/// What STRING stands for.
const STRING_BYTES: u32 = 65_533;
pub(super) const MAX_VARCHAR_BYTES: u32 = 1 << 20;
const MAX_CHAR_BYTES: u32 = 255;
/// The metadata's JSON may be nested only so deep.
const MAX_TYPE_DEPTH: usize = 15;

const TYPE_NAMES: &str = "boolean tinyint smallint int bigint largeint float double decimal date datetime char varchar \
                          string varbinary json bitmap hll";

pub(super) fn column(id: i32, written: &ColumnDefinition, zone: &TimeZone) -> Result<Column> {
    let in_column = |error: Error| error.context(format_args!("column `{}`", written.name));
    let column_type = column_type(&written.written_type).map_err(in_column)?;
    let default = match &written.default {
        Some(WrittenDefault::Value(None)) if written.is_nullable == Some(false) => {
            return Err(in_column(Error::invalid("it is NOT NULL, so its default cannot be NULL")));
        }
        None => None,
        Some(WrittenDefault::Value(text)) => text.clone().map(ColumnDefault::Text),
        Some(WrittenDefault::CurrentTimestamp(digits)) => Some(ColumnDefault::CurrentTimestamp(*digits)),
        Some(WrittenDefault::Uuid) => Some(ColumnDefault::Uuid),
        Some(WrittenDefault::AutoIncrement) => Some(ColumnDefault::AutoIncrement),
        Some(WrittenDefault::Generated(expression)) => {
            Some(ColumnDefault::Generated { expression: expression.clone(), time_zone: zone.clone() })
        }
    };
    Ok(Column {
        is_not_null: !written.is_nullable.unwrap_or(default != Some(ColumnDefault::AutoIncrement)),
        default,
        aggregation: Aggregation::ALL.into_iter().find(|known| Some(known.name()) == written.aggregation),
        comment: written.comment.clone().filter(|comment| !comment.is_empty()),
        ..Column::new(id, written.name.clone(), column_type, ColumnRole::Visible)
    })
}

fn column_type(written: &WrittenType) -> Result<ColumnType> {
    use ColumnType::*;
    let (name, numbers) = match written {
        WrittenType::Plain(name, numbers) => (name.as_str(), numbers.as_slice()),
        WrittenType::Array(item) => return Ok(Array(column_type(item)?.into())),
        WrittenType::Map(key, value) => return Ok(Map(column_type(key)?.into(), column_type(value)?.into())),
        WrittenType::Struct(fields) => {
            let fields = fields.iter().map(|(name, field)| Ok((name.clone(), column_type(field)?)));
            return fields.collect::<Result<_>>().map(Struct);
        }
    };
    let length = |most: u32| match numbers {
        [bytes] if (1..=most).contains(bytes) => Ok(*bytes),
        _ => Err(Error::invalid(format!("{name} takes a length of 1 to {most} bytes"))),
    };
    // The number after an integer type is a width to show it in.
    Ok(match (name, numbers) {
        ("boolean" | "bool", []) => Boolean,
        ("tinyint", [] | [_]) => Tinyint,
        ("smallint", [] | [_]) => Smallint,
        ("int" | "integer", [] | [_]) => Int,
        ("bigint", [] | [_]) => Bigint,
        ("largeint", [] | [_]) => Largeint,
        ("float", []) => Float,
        ("double", []) => Double,
        ("decimal" | "numeric" | "number" | "decimalv2" | "decimal32" | "decimal64" | "decimal128", _) => {
            match *numbers {
                [] if matches!(name, "decimal" | "numeric" | "number") => Decimal(10, 0),
                [precision @ 1..=38] => Decimal(precision as u8, 0),
                [precision @ 1..=38, scale] if scale <= precision => Decimal(precision as u8, scale as i8),
                _ => return Err(Error::invalid(format!("{name} takes a precision of 1 to 38, and a scale within it"))),
            }
        }
        ("date", []) => Date,
        ("datetime", [] | [6]) => Datetime,
        ("time", []) => Time,
        ("string" | "text" | "varchar", []) => Varchar(STRING_BYTES),
        ("varchar", _) => Varchar(length(MAX_VARCHAR_BYTES)?),
        ("char", []) => Char(1),
        ("char", _) => Char(length(MAX_CHAR_BYTES)?),
        ("varbinary" | "binary", []) => Binary,
        ("varbinary" | "binary", _) => Varbinary(length(MAX_VARCHAR_BYTES)?),
        ("json", []) => Json,
        ("bitmap", []) => Bitmap,
        ("hll", []) => Hll,
        _ if TYPE_NAMES.split(' ').any(|known| known == name) => {
            return Err(Error::unsupported(format!("numbers after the type {name} are not supported; leave them out")));
        }
        _ => {
            let nearest = did_you_mean(name, TYPE_NAMES.split(' '));
            let advice = if nearest.is_empty() { "; docs/tables.md lists the types" } else { &nearest };
            return Err(Error::unsupported(format!("the type {name} is not supported{advice}")));
        }
    })
}

pub(super) fn check_type(column_type: &ColumnType, depth: usize) -> Result<()> {
    let members: Vec<&ColumnType> = match column_type {
        _ if depth > MAX_TYPE_DEPTH => {
            return Err(Error::invalid(format!("its type is nested over {MAX_TYPE_DEPTH} deep; flatten it")));
        }
        ColumnType::Bitmap | ColumnType::Hll if depth > 0 => {
            return Err(Error::unsupported(format!("{column_type} inside another type is not supported")));
        }
        ColumnType::Array(item) => vec![item],
        ColumnType::Map(key, _) if key.to_arrow().is_nested() || **key == ColumnType::Json => {
            return Err(Error::invalid(format!("a map's key cannot be {key}; use a scalar type")));
        }
        ColumnType::Map(key, value) => vec![key, value],
        ColumnType::Struct(fields) => {
            if let Some(name) = repeated(fields.iter().map(|(name, _)| name.as_str())) {
                return Err(Error::invalid(format!("its struct has the field `{name}` twice; rename one")));
            }
            fields.iter().map(|(_, field)| field).collect()
        }
        _ => Vec::new(),
    };
    members.into_iter().try_for_each(|member| check_type(member, depth + 1))
}

/// The first name that has come before, in any letter case.
pub(crate) fn repeated<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut seen = std::collections::HashSet::new();
    names.find(|name| !seen.insert(name.to_lowercase()))
}

/// The ids of the named columns. `clause` is where they are named.
pub(super) fn ids(clause: &str, names: &[String], columns: &[Column]) -> Result<Vec<i32>> {
    if let Some(name) = repeated(names.iter().map(String::as_str)) {
        return Err(Error::invalid(format!("{clause} has `{name}` twice; remove one")));
    }
    let id = |name: &String| crate::definition::position_of(columns, name).map(|position| columns[position].id);
    names.iter().map(id).collect::<Result<_>>().map_err(|error| error.context(format_args!("in {clause}")))
}
