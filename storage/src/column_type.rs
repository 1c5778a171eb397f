//! Column types as they are stored, apart from Arrow's, whose spelling may change.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, TimeUnit};
use hydrofoil_conf::quote_identifier;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    Boolean,
    Tinyint,
    Smallint,
    Int,
    Bigint,
    Float,
    Double,
    Decimal(u8, i8),
    String,
    Binary,
    Date,
    Time,
    Datetime,
    Array(Box<ColumnType>),
    Map(Box<ColumnType>, Box<ColumnType>),
    Struct(Vec<(String, ColumnType)>),
    /// Held as a decimal of 38 digits.
    Largeint,
    /// These three have at most so many bytes.
    Char(u32),
    Varchar(u32),
    Varbinary(u32),
    /// Text that is valid JSON.
    Json,
    Bitmap,
    Hll,
}

impl ColumnType {
    pub fn from_arrow(data_type: &DataType) -> Option<Self> {
        let inner = |field: &Field| Self::from_arrow(field.data_type());
        Some(match data_type {
            DataType::Boolean => Self::Boolean,
            DataType::Int8 => Self::Tinyint,
            DataType::Int16 => Self::Smallint,
            DataType::Int32 => Self::Int,
            DataType::Int64 => Self::Bigint,
            DataType::Float32 => Self::Float,
            DataType::Float64 => Self::Double,
            DataType::Decimal128(precision, scale) => Self::Decimal(*precision, *scale),
            DataType::Utf8View | DataType::Utf8 => Self::String,
            DataType::BinaryView | DataType::Binary => Self::Binary,
            DataType::Date32 => Self::Date,
            DataType::Time64(TimeUnit::Microsecond) => Self::Time,
            DataType::Timestamp(TimeUnit::Microsecond, None) => Self::Datetime,
            DataType::List(item) => Self::Array(inner(item)?.into()),
            DataType::Map(entries, _) => match entries.data_type() {
                DataType::Struct(pair) => Self::Map(inner(pair.first()?)?.into(), inner(pair.get(1)?)?.into()),
                _ => return None,
            },
            DataType::Struct(fields) => Self::Struct(
                fields.iter().map(|field| Some((field.name().clone(), inner(field)?))).collect::<Option<_>>()?,
            ),
            _ => return None,
        })
    }

    /// One of those that [`hydrofoil_functions::origin::special_type`] names.
    pub fn special(name: &str) -> Option<Self> {
        [Self::Json, Self::Bitmap, Self::Hll].into_iter().find(|special| special.to_string() == name)
    }

    pub fn to_arrow(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Tinyint => DataType::Int8,
            Self::Smallint => DataType::Int16,
            Self::Int => DataType::Int32,
            Self::Bigint => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal(precision, scale) => DataType::Decimal128(*precision, *scale),
            Self::Largeint => DataType::Decimal128(38, 0),
            Self::String | Self::Char(_) | Self::Varchar(_) | Self::Json => DataType::Utf8View,
            Self::Binary | Self::Varbinary(_) | Self::Bitmap | Self::Hll => DataType::BinaryView,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Datetime => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Array(item) => DataType::new_list(item.to_arrow(), true),
            Self::Map(key, value) => {
                let pair = vec![Field::new("key", key.to_arrow(), false), Field::new("value", value.to_arrow(), true)];
                DataType::Map(Arc::new(Field::new_struct("entries", pair, false)), false)
            }
            Self::Struct(fields) => {
                DataType::Struct(fields.iter().map(|(name, field)| Field::new(name, field.to_arrow(), true)).collect())
            }
        }
    }

    /// Whether it can sort, bucket or partition a table. Floats cannot: values that differ in bits compare equal.
    pub fn can_be_key(&self) -> bool {
        use ColumnType::*;
        !matches!(self, Float | Double | Array(_) | Map(..) | Struct(_) | Json | Bitmap | Hll)
    }
}

/// As CREATE TABLE takes it.
impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Boolean => "boolean",
            Self::Tinyint => "tinyint",
            Self::Smallint => "smallint",
            Self::Int => "int",
            Self::Bigint => "bigint",
            Self::Largeint => "largeint",
            Self::Float => "float",
            Self::Double => "double",
            Self::String => "varchar",
            Self::Binary => "varbinary",
            Self::Date => "date",
            Self::Time => "time",
            Self::Datetime => "datetime",
            Self::Json => "json",
            Self::Bitmap => "bitmap",
            Self::Hll => "hll",
            Self::Decimal(precision, scale) => return write!(f, "decimal({precision},{scale})"),
            Self::Char(bytes) => return write!(f, "char({bytes})"),
            Self::Varchar(bytes) => return write!(f, "varchar({bytes})"),
            Self::Varbinary(bytes) => return write!(f, "varbinary({bytes})"),
            Self::Array(item) => return write!(f, "array<{item}>"),
            Self::Map(key, value) => return write!(f, "map<{key},{value}>"),
            Self::Struct(fields) => {
                let fields = fields.iter().map(|(name, field)| format!("{} {field}", field_name(name)));
                return write!(f, "struct<{}>", fields.collect::<Vec<_>>().join(", "));
            }
        })
    }
}

/// In backticks only if it needs them, since some clients cannot read those in a type. DIV is an operator.
fn field_name(name: &str) -> String {
    let is_word = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
    if is_word && !name.eq_ignore_ascii_case("div") { name.to_owned() } else { quote_identifier(name) }
}
