//! MySQL's column types: what each is read as, and how the server can be asked to compare it.

use arrow::datatypes::{DataType, Field};

use crate::format::types;

pub const QUERY: &str = "SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, NUMERIC_PRECISION, NUMERIC_SCALE, \
    CHARACTER_SET_NAME, IS_NULLABLE = 'YES' FROM information_schema.COLUMNS \
    WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION";

/// A row of [`QUERY`].
pub type Description = (String, String, String, Option<i64>, Option<i64>, Option<String>, bool);

#[derive(Debug, PartialEq)]
pub struct Column {
    pub field: Field,
    pub kind: Kind,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Kind {
    Integer,
    /// `BIT` and `YEAR`, which are plain numbers only after a cast: `year = 24` holds for 2024.
    CastInteger,
    Decimal {
        scale: i8,
    },
    Date,
    DateTime,
    Timestamp,
    /// With its character set, unless it is an `ENUM` or a `SET`, which may take a string for a member's number.
    Text {
        character_set: Option<String>,
    },
    Bytes,
    /// It is read, and only compared here.
    Uncompared,
    /// With the name of its type. The table's other columns can still be read.
    Refused(String),
}

impl Column {
    pub fn new((name, type_name, declared, precision, scale, character_set, is_nullable): Description) -> Self {
        use DataType::*;
        const UNSIGNED_64_BITS: DataType = Decimal128(20, 0);
        let integer = |signed, unsigned| (if declared.contains("unsigned") { unsigned } else { signed }, Kind::Integer);
        let refused = || (Utf8View, Kind::Refused(declared.clone()));
        let (data_type, kind) = match type_name.as_str() {
            "tinyint" => integer(Int8, Int16),
            "smallint" => integer(Int16, Int32),
            "mediumint" => integer(Int32, Int32),
            "int" => integer(Int32, Int64),
            "bigint" => integer(Int64, UNSIGNED_64_BITS),
            "year" => (Int16, Kind::CastInteger),
            "bit" => match precision {
                Some(1) => (Boolean, Kind::CastInteger),
                Some(..64) => (Int64, Kind::CastInteger),
                _ => (UNSIGNED_64_BITS, Kind::CastInteger),
            },
            "decimal" => match types::decimal(precision.unwrap_or(0), scale.unwrap_or(0)) {
                Ok(decimal @ Decimal128(_, scale)) => (decimal, Kind::Decimal { scale }),
                _ => refused(),
            },
            "float" => (Float32, Kind::Uncompared),
            "double" => (Float64, Kind::Uncompared),
            "date" => (Date32, Kind::Date),
            "datetime" => (types::WALL_CLOCK, Kind::DateTime),
            "timestamp" => (types::instant(), Kind::Timestamp),
            "time" => (types::TIME, Kind::Uncompared),
            "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => {
                (Utf8View, Kind::Text { character_set })
            }
            "enum" | "set" => (Utf8View, Kind::Text { character_set: None }),
            "json" | "uuid" | "inet4" | "inet6" => (Utf8View, Kind::Uncompared),
            "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => (BinaryView, Kind::Bytes),
            _ => refused(),
        };
        // A zero date may be read as NULL. And were a refused column known not to be NULL, `count` would skip it.
        let is_nullable = is_nullable || kind.has_zero_dates() || matches!(kind, Kind::Refused(_));
        Self { field: Field::new(name, data_type, is_nullable), kind }
    }

    /// For a view's column, which may be computed. The server only infers that it has no NULLs, and it compares a
    /// quotient with more digits than it returns.
    pub fn distrust(&mut self) {
        self.field.set_nullable(true);
        if matches!(self.kind, Kind::Decimal { .. }) {
            self.kind = Kind::Uncompared;
        }
    }
}

impl Kind {
    pub fn has_zero_dates(&self) -> bool {
        matches!(self, Self::Date | Self::DateTime | Self::Timestamp)
    }
}
