//! How `java.sql.DatabaseMetaData` describes types and columns.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use hydrofoil_conf::TableName;

use super::namespace::Column;
use crate::listing::{Row, row};

const NONE: Option<u64> = None;
const UNBOUNDED: u64 = i32::MAX as u64;
/// `java.sql.Types.JAVA_OBJECT`
const OTHER: i64 = 2000;

/// A type's name without its arguments, its number in `java.sql.Types`, its greatest size, and the radix of that.
const TYPES: &[(&str, i64, Option<u64>, Option<u64>)] = &[
    ("array", 2003, None, None),
    ("bigint", -5, Some(19), Some(10)),
    ("boolean", 16, None, None),
    ("char", 1, Some(65_536), None),
    ("date", 91, Some(14), None),
    ("decimal", 3, Some(38), Some(10)),
    ("double", 8, Some(53), Some(2)),
    ("integer", 4, Some(10), Some(10)),
    ("json", OTHER, None, None),
    ("map", OTHER, None, None),
    ("real", 7, Some(24), Some(2)),
    ("row", OTHER, None, None),
    ("smallint", 5, Some(5), Some(10)),
    ("time", 92, Some(15), None),
    ("timestamp", 93, Some(28), None),
    ("timestamp with time zone", 2014, Some(34), None),
    ("tinyint", -6, Some(3), Some(10)),
    ("uuid", OTHER, None, None),
    ("varbinary", -3, Some(UNBOUNDED), None),
    ("varchar", 12, Some(UNBOUNDED), None),
];

pub(super) fn types() -> Vec<Row> {
    const NULLABLE: u64 = 1;
    const SEARCHABLE: u64 = 3;
    let describe = |&(name, number, size, radix): &(&str, i64, _, _)| {
        let no = || vec![ScalarValue::Boolean(Some(false))];
        let start = [row![name], vec![number.into()], row![size, NONE, NONE, NONE, NULLABLE]].concat();
        [start, no(), row![SEARCHABLE, NONE], no(), row![NONE, NONE, 0_u64, 0_u64, NONE, NONE, radix]].concat()
    };
    TYPES.iter().map(describe).collect()
}

pub(super) fn column(table: &TableName, column: &Column, position: u64) -> Row {
    let name = column.type_name();
    let is_zoned = name.starts_with("timestamp") && name.ends_with("zone");
    let base = if is_zoned { "timestamp with time zone" } else { name.split('(').next().unwrap_or_default() };
    let (_, number, size, radix) =
        TYPES.iter().find(|known| known.0 == base).copied().unwrap_or(("", OTHER, None, None));
    let (size, digits) = match column.field.data_type() {
        DataType::Decimal128(precision, scale) => (Some(u64::from(*precision)), u64::try_from(*scale).ok()),
        DataType::Time64(_) | DataType::Timestamp(..) => (size, Some(6)),
        _ if base == "char" => (name.trim_matches(|letter: char| !letter.is_ascii_digit()).parse().ok(), None),
        _ => (size, None),
    };
    let bytes = size.filter(|size| *size == UNBOUNDED || base == "char");
    [
        row![&table.catalog, &table.database, &table.table, column.field.name()],
        vec![number.into()],
        row![&name, size, 0_u64, digits, radix, u64::from(column.is_nullable), column.comment.as_ref()],
        row![NONE, NONE, NONE, bytes, position, if column.is_nullable { "YES" } else { "NO" }],
        vec![ScalarValue::Null; 6],
    ]
    .concat()
}
