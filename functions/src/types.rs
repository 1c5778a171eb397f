//! The SQL types, as Arrow types.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::error::DataFusionError;

pub const DATETIME: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
pub const TIME: DataType = DataType::Time64(TimeUnit::Microsecond);
pub const MAX_PRECISION: u8 = 38;

/// The type as `DESC` shows it.
pub fn type_name(data_type: &DataType) -> String {
    use DataType::*;
    match data_type {
        Null => "null".into(),
        Boolean => "boolean".into(),
        Int8 => "tinyint".into(),
        Int16 | UInt8 => "smallint".into(),
        Int32 | UInt16 => "int".into(),
        Int64 | UInt32 | UInt64 => "bigint".into(),
        Float32 => "float".into(),
        Float64 => "double".into(),
        Decimal128(precision, scale) => format!("decimal({precision},{scale})"),
        Utf8View | Utf8 | LargeUtf8 => "varchar".into(),
        BinaryView | Binary | LargeBinary | FixedSizeBinary(_) => "varbinary".into(),
        Date32 => "date".into(),
        Time64(_) => "time".into(),
        Timestamp(..) => "datetime".into(),
        List(item) => format!("array<{}>", type_name(item.data_type())),
        Map(entries, _) => {
            let parts = children(entries.data_type()).iter().map(|part| type_name(part.data_type()));
            format!("map<{}>", parts.collect::<Vec<_>>().join(","))
        }
        Struct(fields) => {
            let fields = fields.iter().map(|field| format!("{} {}", field.name(), type_name(field.data_type())));
            format!("struct<{}>", fields.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string().to_lowercase(),
    }
}

/// The precision and scale of the smallest decimal that holds every value of an exact numeric type.
pub fn decimal_shape(data_type: &DataType) -> Option<(u8, u8)> {
    match data_type {
        DataType::Int8 => Some((3, 0)),
        DataType::Int16 => Some((5, 0)),
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((19, 0)),
        DataType::Decimal128(precision, scale) => Some((*precision, u8::try_from(*scale).ok()?)),
        _ => None,
    }
}

/// A decimal with room for `whole_digits` before the point, as far as 38 digits allow.
pub fn decimal(whole_digits: u8, scale: u8) -> DataType {
    DataType::Decimal128((whole_digits + scale).clamp(1, MAX_PRECISION), scale as i8)
}

/// Whether every value of `from` has its own value in `to`, in the same order.
pub fn is_lossless(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    match (from, to) {
        (Null, _) | (Int8 | Int16 | Int32 | Float32, Float64) => true,
        (Utf8 | LargeUtf8, Utf8View) | (Binary | LargeBinary, BinaryView) => true,
        (Date32, _) => matches!(to, Date32 | Timestamp(TimeUnit::Microsecond, None)),
        (Boolean, Int8 | Int16 | Int32 | Int64) => true,
        (Decimal128(..), Int8 | Int16 | Int32 | Int64) => false,
        (Decimal128(..), Decimal128(..)) | (Int8 | Int16 | Int32 | Int64, _) => {
            matches!((decimal_shape(from), decimal_shape(to)), (Some((p, s)), Some((q, t))) if t >= s && q - t >= p - s)
        }
        _ => from == to,
    }
}

/// The fields directly inside a nested type.
pub fn children(data_type: &DataType) -> &[FieldRef] {
    match data_type {
        DataType::List(field) | DataType::Map(field, _) => std::slice::from_ref(field),
        DataType::Struct(fields) => fields,
        _ => &[],
    }
}

/// The same nested type over other fields.
pub fn map_children(data_type: &DataType, mut change: impl FnMut(&Field) -> Field) -> DataType {
    match data_type {
        DataType::List(item) => DataType::List(Arc::new(change(item))),
        DataType::Map(entries, sorted) => DataType::Map(Arc::new(change(entries)), *sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| change(field)).collect()),
        other => other.clone(),
    }
}

/// The type with every instant in it, however deep, as a wall-clock time.
pub fn without_instants(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => DATETIME,
        other => map_children(other, |field| field.clone().with_data_type(without_instants(field.data_type()))),
    }
}

const POWERS_OF_TEN: [i128; 39] = {
    let mut powers = [1; 39];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// `exponent` is at most 38.
pub fn power_of_ten(exponent: u8) -> i128 {
    POWERS_OF_TEN[usize::from(exponent)]
}

pub(crate) fn overflow(operation: &str, data_type: &DataType) -> DataFusionError {
    let advice = match data_type {
        DataType::Date32 | DataType::Timestamp(..) => "years run from 0000 to 9999",
        DataType::Float32 | DataType::Float64 => "scale the values down",
        DataType::Decimal128(..) => "use a DECIMAL with more whole digits, or DOUBLE",
        _ => "cast to a wider type, such as DECIMAL(38, 0)",
    };
    let message = format!("{operation} overflows {}; {advice}", type_name(data_type));
    if data_type.is_temporal() { past_limit(message) } else { DataFusionError::Execution(message) }
}

/// For a value that another engine could compute. `TRY` does not turn this error into NULL.
pub(crate) fn past_limit(message: String) -> DataFusionError {
    DataFusionError::Plan(message)
}

pub fn map_type(key: DataType, value: DataType) -> DataType {
    let pair = vec![Field::new("key", key, false), Field::new("value", value, true)];
    DataType::Map(Arc::new(Field::new_struct("entries", pair, false)), false)
}

/// The type of a field directly inside a nested type.
pub fn child_type(parent: &DataType, index: usize) -> DataType {
    children(parent).get(index).map_or(DataType::Null, |child| child.data_type().clone())
}
