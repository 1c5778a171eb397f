//! Values of the binary protocol as arrays. One that its column's type cannot hold is an error.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryViewArray, BooleanArray, PrimitiveArray, StringViewArray};
use arrow::compute::kernels::cast_utils::parse_decimal;
use arrow::datatypes::*;
use chrono::NaiveDate;
use hydrofoil_conf::{Error, Result};
use mysql_async::Value;

pub fn array(field: &Field, values: &[Value], reads_zero_dates_as_null: bool) -> Result<ArrayRef> {
    let column = Values { field, values, reads_zero_dates_as_null };
    match field.data_type() {
        DataType::Boolean => {
            Ok(Arc::new(column.read::<_, BooleanArray>(|value| bool::try_from(integer(value)?).ok())?))
        }
        DataType::Int8 => column.primitive::<Int8Type>(|value| integer(value)?.try_into().ok()),
        DataType::Int16 => column.primitive::<Int16Type>(|value| integer(value)?.try_into().ok()),
        DataType::Int32 => column.primitive::<Int32Type>(|value| integer(value)?.try_into().ok()),
        DataType::Int64 => column.primitive::<Int64Type>(|value| integer(value)?.try_into().ok()),
        DataType::Float32 => column.primitive::<Float32Type>(|value| match value {
            Value::Float(number) => Some(*number),
            _ => None,
        }),
        DataType::Float64 => column.primitive::<Float64Type>(|value| match value {
            Value::Double(number) => Some(*number),
            _ => None,
        }),
        DataType::Decimal128(precision, scale) => column.primitive::<Decimal128Type>(|value| {
            let Some(digits) = text(value) else { return integer(value).filter(|_| *scale == 0) };
            let places = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
            parse_decimal::<Decimal128Type>(digits, *precision, *scale).ok().filter(|_| places <= *scale as usize)
        }),
        DataType::Date32 => column.primitive::<Date32Type>(|value| Some(date(value)?.to_epoch_days())),
        DataType::Timestamp(..) => column.primitive::<TimestampMicrosecondType>(|value| {
            let Value::Date(.., hour, minute, second, micros) = *value else { return None };
            let at = date(value)?.and_hms_micro_opt(hour.into(), minute.into(), second.into(), micros)?;
            Some(at.and_utc().timestamp_micros())
        }),
        DataType::Time64(_) => column.primitive::<Time64MicrosecondType>(|value| {
            let Value::Time(false, 0, hours @ ..24, minutes, seconds, micros) = *value else { return None };
            Some(
                ((i64::from(hours) * 60 + i64::from(minutes)) * 60 + i64::from(seconds)) * 1_000_000
                    + i64::from(micros),
            )
        }),
        DataType::BinaryView => Ok(Arc::new(column.read::<_, BinaryViewArray>(bytes)?)),
        _ => Ok(Arc::new(column.read::<_, StringViewArray>(text)?)),
    }
}

struct Values<'a> {
    field: &'a Field,
    values: &'a [Value],
    reads_zero_dates_as_null: bool,
}

impl<'a> Values<'a> {
    fn primitive<T: ArrowPrimitiveType>(&self, convert: impl Fn(&'a Value) -> Option<T::Native>) -> Result<ArrayRef> {
        let array: PrimitiveArray<T> = self.read::<_, Vec<_>>(convert)?.into_iter().collect();
        Ok(Arc::new(array.with_data_type(self.field.data_type().clone())))
    }

    fn read<T, A: FromIterator<Option<T>>>(&self, convert: impl Fn(&'a Value) -> Option<T>) -> Result<A> {
        let read = |value: &'a Value| match value {
            Value::NULL if self.field.is_nullable() => Ok(None),
            Value::Date(..) if self.reads_zero_dates_as_null && date(value).is_none() => Ok(None),
            _ => convert(value).map(Some).ok_or_else(|| self.misfit(value)),
        };
        // Arrow's arrays want an iterator of known length.
        Ok(self.values.iter().map(read).collect::<Result<Vec<_>>>()?.into_iter().collect())
    }

    fn misfit(&self, value: &Value) -> Error {
        let cause = match value {
            Value::Date(year, month, day, ..) if date(value).is_none() => format!(
                "{year:04}-{month:02}-{day:02}, which is not a date; to read such values as NULL, add \
                 zeroDateTimeBehavior=CONVERT_TO_NULL to \"jdbc_uri\""
            ),
            Value::Time(..) if matches!(self.field.data_type(), DataType::Time64(_)) => {
                format!("{}, which is not a time of day; convert it in a MySQL view", value.as_sql(true))
            }
            _ => "a value that is not of its type; if the table was altered, run the statement again".to_owned(),
        };
        Error::invalid(format!("column `{}` holds {cause}", self.field.name()))
    }
}

fn integer(value: &Value) -> Option<i128> {
    match *value {
        Value::Int(number) => Some(number.into()),
        Value::UInt(number) => Some(number.into()),
        _ => None,
    }
}

fn date(value: &Value) -> Option<NaiveDate> {
    let Value::Date(year, month, day, ..) = *value else { return None };
    NaiveDate::from_ymd_opt(year.into(), month.into(), day.into())
}

fn bytes(value: &Value) -> Option<&[u8]> {
    if let Value::Bytes(bytes) = value { Some(bytes) } else { None }
}

fn text(value: &Value) -> Option<&str> {
    str::from_utf8(bytes(value)?).ok()
}
