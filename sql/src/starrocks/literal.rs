//! The types of literals, and when one is exactly a value of another type.

use arrow::datatypes::DataType;
use chrono::NaiveTime;
use datafusion::common::ScalarValue;
use hydrofoil_functions::cast_value;
use hydrofoil_functions::parse::{self, Digits};
use hydrofoil_functions::types::{DATETIME, MAX_PRECISION, TIME, decimal_shape, power_of_ten};

use crate::Literal;

/// A string as a cast reads it, or `None` if it is no value of the type.
pub fn parse_value(text: &str, data_type: &DataType) -> Option<ScalarValue> {
    cast_value(&ScalarValue::Utf8View(Some(text.to_owned())), data_type).ok().filter(|value| !value.is_null())
}

/// What is written before a literal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Prefix {
    None,
    Minus,
    Date,
    DateTime,
}

/// `None` if the prefix does not suit the literal, or a number is too large for any type.
pub fn value(literal: &Literal, prefix: Prefix) -> Option<ScalarValue> {
    Some(match (literal, prefix) {
        (Literal::Number(digits), Prefix::None | Prefix::Minus) => number(digits, prefix == Prefix::Minus)?,
        (Literal::Float(number), Prefix::None) => (number + 0.0).into(),
        (Literal::Float(number), Prefix::Minus) => (0.0 - number).into(),
        (_, Prefix::Minus) | (Literal::Number(_) | Literal::Float(_), _) => return None,
        (Literal::Null, Prefix::Date) => ScalarValue::Date32(None),
        (Literal::Null, Prefix::DateTime) => ScalarValue::TimestampMicrosecond(None, None),
        (_, Prefix::Date) => exactly_as(&value(literal, Prefix::None)?, &DataType::Date32)?,
        (_, Prefix::DateTime) => exactly_as(&value(literal, Prefix::None)?, &DATETIME)?,
        (Literal::Null, _) => ScalarValue::Null,
        (Literal::Bool(truth), _) => (*truth).into(),
        (Literal::Text(text), _) => ScalarValue::Utf8View(Some(text.clone())),
        (Literal::Bytes(bytes), _) => ScalarValue::BinaryView(Some(bytes.clone())),
        (Literal::Date(date), _) => ScalarValue::Date32(Some(date.to_epoch_days())),
        (Literal::DateTime(at), _) => ScalarValue::TimestampMicrosecond(Some(at.and_utc().timestamp_micros()), None),
    })
}

/// The narrowest integer, else a decimal with the digits as written. An exponent, or over 38 digits, makes a double.
fn number(text: &str, is_negated: bool) -> Option<ScalarValue> {
    let scale = text.split_once('.').map(|(_, fraction)| fraction.len());
    let digits = Digits::read(text)?;
    let is_exact = !text.contains(['e', 'E']) && scale.unwrap_or(0) <= MAX_PRECISION.into();
    let Some((unscaled, _)) = is_exact.then(|| digits.unscaled(scale.unwrap_or(0) as u8)).flatten() else {
        let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
        return Some(if is_negated { 0.0 - number } else { number + 0.0 }.into());
    };
    let unscaled = if is_negated { -unscaled } else { unscaled };
    let integers = [DataType::Int8, DataType::Int16, DataType::Int32, DataType::Int64];
    let integer = integers.iter().filter(|_| scale.is_none()).find_map(|integer| exact_number(unscaled, integer));
    let scale = scale.unwrap_or(0) as u8;
    let precision = (unscaled.unsigned_abs().checked_ilog10().unwrap_or(0) as u8 + 1).max(scale);
    Some(integer.unwrap_or(ScalarValue::Decimal128(Some(unscaled), precision, scale as i8)))
}

fn exact_number(unscaled: i128, to: &DataType) -> Option<ScalarValue> {
    match to {
        DataType::Boolean => matches!(unscaled, 0 | 1).then(|| (unscaled == 1).into()),
        DataType::Int8 => i8::try_from(unscaled).ok().map(Into::into),
        DataType::Int16 => i16::try_from(unscaled).ok().map(Into::into),
        DataType::Int32 => i32::try_from(unscaled).ok().map(Into::into),
        DataType::Int64 => i64::try_from(unscaled).ok().map(Into::into),
        DataType::Decimal128(precision, scale) => (unscaled.abs() < power_of_ten(*precision))
            .then_some(ScalarValue::Decimal128(Some(unscaled), *precision, *scale)),
        _ => None,
    }
}

/// The value in the type of what it is compared with, if that loses nothing. Never NULL.
pub fn exactly_as(value: &ScalarValue, to: &DataType) -> Option<ScalarValue> {
    let from = value.data_type();
    if value.is_null() || from == *to {
        return Some(value.clone()).filter(|value| !value.is_null());
    }
    let text = value.try_as_str().flatten();
    let is_number = from.is_numeric() || text.is_some();
    let cast = |value: &ScalarValue, to: &DataType| cast_value(value, to).ok().filter(|value| !value.is_null());
    match to {
        DataType::Date32 => match text {
            Some(text) => {
                let at = parse::datetime(text).filter(|at| at.time() == NaiveTime::MIN)?;
                Some(ScalarValue::Date32(Some(at.date().to_epoch_days())))
            }
            None => {
                let at = exactly_as(value, &DATETIME)?;
                cast(&at, to).filter(|date| cast(date, &DATETIME) == Some(at))
            }
        },
        _ if *to == DATETIME && text.is_some_and(parse::is_instant) => None,
        _ if *to == DATETIME && (text.is_some() || from.is_integer() || from == DataType::Date32) => cast(value, to),
        _ if (*to == TIME || *to == DataType::BinaryView) && text.is_some() => cast(value, to),
        DataType::Float64 if is_number => cast(value, to),
        DataType::Float32 if is_number => {
            let double = cast(value, &DataType::Float64)?;
            cast(&double, to).filter(|float| cast(float, &DataType::Float64) == Some(double))
        }
        DataType::Boolean if text.is_some_and(|text| Digits::read(text).is_none()) => cast(value, to),
        _ if from == DataType::Boolean && to.is_numeric() => cast(value, to),
        _ if is_number => exact_digits(cast(value, &DataType::Utf8View)?.try_as_str()??, to),
        _ => None,
    }
}

fn exact_digits(text: &str, to: &DataType) -> Option<ScalarValue> {
    let scale = decimal_shape(to).map_or(0, |(_, scale)| scale);
    let (unscaled, is_exact) = Digits::read(text)?.unscaled(scale)?;
    exact_number(unscaled, to).filter(|_| is_exact)
}
