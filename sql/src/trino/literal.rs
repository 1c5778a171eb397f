//! Literals, with and without a type before them.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::{self, DateTimeField};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::parse::Digits;
use hydrofoil_functions::scalar::WrittenTime;

use super::Type::{self, *};
use super::{Trino, integer, json, refusal};
use crate::Literal;
use crate::starrocks::literal::{self as plain, Prefix, exactly_as};
use crate::typed::Typed;

/// Of a literal with at most a minus before it.
pub fn value(literal: &Literal, prefix: Prefix) -> Result<Typed> {
    let value =
        Typed::literal(plain::value(literal, prefix).ok_or_else(|| Error::invalid("this literal is not valid"))?);
    Ok(match (literal, &value.data_type) {
        (Literal::Text(text), _) => value.declared_as(Type::varchar(Some(text.chars().count() as u64))),
        (_, DataType::Int8 | DataType::Int16) => value.cast(&DataType::Int32),
        (Literal::Number(digits), DataType::Decimal128(..) | DataType::Float64) if !digits.contains(['e', 'E']) => {
            if !digits.contains('.') || value.data_type == DataType::Float64 {
                return Err(Error::invalid(format!("the number {digits:.50} is too long; write it with an exponent")));
            }
            value
        }
        _ if prefix == Prefix::Minus && value.value() == Some(&ScalarValue::from(0.0_f64)) => Typed::literal(-0.0_f64),
        _ => value,
    })
}

/// The literal as a value of the column that it is compared with, if Trino would compare them as that.
pub fn compared_as(literal: &Literal, prefix: Prefix, to: &DataType) -> Option<ScalarValue> {
    let rules = Trino { zone: "UTC" };
    let value = match prefix {
        Prefix::None | Prefix::Minus => value(literal, prefix),
        Prefix::Date => rules.typed_literal("date", value(literal, Prefix::None).ok()?),
        Prefix::DateTime => rules.typed_literal("timestamp", value(literal, Prefix::None).ok()?),
    };
    let value = value.ok()?;
    let common = rules.common_type(&value.sql_type(), &Type::of(to))?;
    let is_plain = !matches!(common, Zoned(..) | Real) && common.is_float() == to.is_floating();
    exactly_as(value.value().filter(|_| is_plain)?, to)
}

impl Trino<'_> {
    pub fn typed_literal(self, type_name: &str, written: Typed) -> Result<Typed> {
        let text = written.constant_text().unwrap_or_default().to_owned();
        let invalid = || Error::invalid(format!("'{text:.60}' is not a valid {type_name}"));
        let to = match type_name.parse()? {
            Json => return json::parse(written),
            to if written.constant_text().is_none() => return self.cast(written, &to, false),
            Char(_) => Char(text.chars().count() as u32),
            Decimal(..) => {
                let number = if text.contains('.') { text.clone() } else { format!("{text}.") };
                let number = plain::value(&Literal::Number(number), Prefix::None);
                return number.filter(|number| number.data_type().is_decimal()).map(Typed::literal).ok_or_else(invalid);
            }
            to @ (Time(_) | Timestamp(_)) => {
                let is_time = matches!(to, Time(_));
                let time =
                    if is_time { WrittenTime::of_day(&text) } else { WrittenTime::read(&text) }.ok_or_else(invalid)?;
                match (time.fraction.len(), is_time, time.zone) {
                    (7.., ..) => return Err(refusal(format_args!("a time finer than a microsecond, as '{text}',"))),
                    (digits, true, "") => Time(digits as u8),
                    (_, true, _) => return Err(refusal("the type time with time zone")),
                    (digits, false, "") => Timestamp(digits as u8),
                    (digits, false, _) => Zoned(digits as u8, String::new()),
                }
            }
            other => other,
        };
        // A zone has several spellings, and the cast knows only one.
        let zone = WrittenTime::read(&text).filter(|_| matches!(to, Zoned(..))).map(|time| time.zone);
        let value = match zone {
            Some(zone) => {
                let local = Typed::text(text.trim_ascii_end().trim_end_matches(zone));
                self.convert(local, &Zoned(to.digits(), super::time::zone_named(zone)?))?
            }
            None => self.convert(written, &to)?,
        };
        Some(value).filter(|value| value.value().is_some()).ok_or_else(invalid)
    }
}

pub fn interval(written: &ast::Interval, text: &str, is_negated: bool) -> Result<Typed> {
    use DateTimeField::{Day, Hour, Minute, Month, Second, Year};
    const UNITS: [(DateTimeField, i64); 6] =
        [(Year, 12), (Month, 1), (Day, 86_400_000), (Hour, 3_600_000), (Minute, 60_000), (Second, 1000)];
    let invalid = || Error::invalid(format!("{written} is not a valid interval"));
    let position = |field: &DateTimeField| UNITS.iter().position(|unit| unit.0 == *field);
    let first = written.leading_field.as_ref().and_then(position).ok_or_else(invalid)?;
    let last = written.last_field.as_ref().map_or(Some(first), position).ok_or_else(invalid)?;
    let units = UNITS.get(first..=last).filter(|_| (first < 2) == (last < 2)).ok_or_else(invalid)?;
    let parts: Vec<_> = text.strip_prefix(['-', '+']).unwrap_or(text).split([' ', ':', '-']).collect();
    let part = |(digits, (unit, size)): (&&str, &(DateTimeField, i64))| match unit {
        Second => i64::try_from(Digits::read(digits)?.unscaled(3)?.0).ok(),
        _ => digits.parse::<i64>().ok()?.checked_mul(*size),
    };
    let total = parts.iter().zip(units).try_fold(0_i64, |total, next| total.checked_add(part(next)?));
    let total = total.filter(|_| parts.len() <= units.len()).ok_or_else(invalid)?;
    let total = if text.starts_with('-') == is_negated { total } else { -total };
    Ok(integer(total).declared_as(if first < 2 { MonthInterval } else { DayInterval }))
}
