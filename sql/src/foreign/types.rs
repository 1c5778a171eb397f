//! Which types may meet, and which casts agree. Every engine has its own implicit casts, so few are admitted.

use arrow::datatypes::DataType::{self, *};
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast;
use hydrofoil_conf::ViewEngine::{Hive, Spark};
use hydrofoil_conf::{Error, Result, ViewColumn};
use hydrofoil_functions::scalar;
use hydrofoil_functions::type_name;
use hydrofoil_functions::types::{DATETIME, MAX_PRECISION, decimal_shape};

use super::Rules;
use crate::starrocks::coercion::common_type;
use crate::starrocks::{parse_value, types};
use crate::typed::{Typed, normal_type};

pub fn is_exact(data_type: &DataType) -> bool {
    decimal_shape(data_type).is_some()
}

impl Rules<'_> {
    /// The type that holds them all, as in a CASE or a UNION.
    pub fn alike<'t>(&self, types: impl IntoIterator<Item = &'t DataType>) -> Result<DataType> {
        types.into_iter().try_fold(Null, |common, next| {
            let agree = match (&common, next, decimal_shape(&common).zip(decimal_shape(next))) {
                (Null, ..) | (_, Null, _) => true,
                // Past 38 digits, the engines round.
                (.., Some(((p, s), (q, t)))) => (p - s).max(q - t) + s.max(t) <= MAX_PRECISION,
                // Hive rounds a constant to the FLOAT that it is compared with.
                (Float64, Float32, _) | (Float32, Float64, _) if self.is(Hive) => false,
                (Float64, other, _) | (other, Float64, _) => other.is_numeric(),
                _ => type_name(&common) == type_name(next),
            };
            match agree {
                true => common_type(&common, next),
                false => self.refuse(format_args!("mixing {} and {}", type_name(&common), type_name(next))),
            }
        })
    }

    /// Converts the operands of a comparison, so that it needs no implicit cast that might differ.
    pub fn comparable(&self, values: Vec<Typed>) -> Result<Vec<Typed>> {
        let widest =
            [DATETIME, Date32, Float64].into_iter().find(|to| values.iter().any(|value| value.data_type == *to));
        let convert = |value: Typed| match (&widest, &value.data_type, value.constant_text()) {
            (Some(to @ (Date32 | Timestamp(..))), _, Some(text)) => self.moment(text, to),
            (Some(to @ Timestamp(..)), Date32, _) => self.convert(value, to),
            (Some(Float64), Float32, _) if self.is(Hive) => Ok(value),
            (Some(Float64), number, _) if number.is_numeric() => Ok(value.cast(&Float64)),
            _ => Ok(value),
        };
        let values = values.into_iter().map(convert).collect::<Result<Vec<_>>>()?;
        match self.alike(values.iter().map(|value| &value.data_type))? {
            nested if nested.is_nested() => self.refuse(format_args!("a comparison of {}", type_name(&nested))),
            _ => Ok(values),
        }
    }

    /// A constant date or timestamp, in the one spelling that every release reads alike.
    pub fn moment(&self, text: &str, to: &DataType) -> Result<Typed> {
        const SHAPE: &str = "0000-00-00 00:00:00.000000";
        let fits = |(byte, wanted): (u8, u8)| if wanted == b'0' { byte.is_ascii_digit() } else { byte == wanted };
        let is_whole = match text.len() {
            10 => *to == Date32 || self.is(Spark),
            19 | 21..=26 => *to != Date32,
            _ => false,
        };
        let construct = format!("'{text}' as a {}", type_name(to));
        match parse_value(text, to).filter(|_| is_whole && text.bytes().zip(SHAPE.bytes()).all(fits)) {
            Some(value) if *to == Date32 => Ok(Typed::literal(value)),
            Some(value) => self.require_own_zone(construct).map(|()| Typed::literal(value)),
            None => self.refuse(construct),
        }
    }

    pub fn cast(&self, value: Typed, written: &ast::DataType) -> Result<Typed> {
        use ast::{DataType as Written, ExactNumberInfo, TimezoneInfo};
        let is_shared = match written {
            // With a length, some engines cut or pad the text.
            Written::Varchar(None) | Written::String(None) | Written::Boolean | Written::Date => true,
            Written::TinyInt(None) | Written::SmallInt(None) | Written::Int(None) | Written::Integer(None) => true,
            Written::BigInt(None) | Written::Double(ExactNumberInfo::None) => true,
            Written::Decimal(_) | Written::Timestamp(None, TimezoneInfo::None) => true,
            _ => false,
        };
        if is_shared {
            self.convert(value, &types::data_type(written)?)
        } else {
            self.refuse(format_args!("CAST AS {written}"))
        }
    }

    pub fn convert(&self, value: Typed, to: &DataType) -> Result<Typed> {
        let from = value.data_type.clone();
        let construct = format!("a cast of {} to {}", type_name(&from), type_name(to));
        let checked = |value, kind| Typed::call(scalar::plainly_spelt(), vec![value, Typed::text(kind)]);
        let value = match (&from, to, value.constant_text()) {
            _ if from == *to => value,
            (Null, ..) | (Date32, Utf8View, _) => value,
            (_, Date32 | Timestamp(..), Some(text)) => self.moment(text, to)?,
            (Utf8View, Date32, _) => checked(value, "date")?,
            (Utf8View, ..) if to.is_integer() => checked(value, "integer")?,
            (Date32 | Timestamp(..), Date32 | Timestamp(..), _) => self.require_own_zone(construct).map(|()| value)?,
            (_, Utf8View, _) if from.is_integer() => value,
            (_, Float64, _) if from.is_numeric() => value,
            (_, Decimal128(..), _) if is_exact(&from) => value,
            (Boolean | Decimal128(..) | Float64, ..) if to.is_integer() => value,
            _ if from.is_integer() && to.is_integer() => value,
            _ => return self.refuse(construct),
        };
        Ok(value.cast(to))
    }

    /// A result column, in the type that the view declares for it.
    pub fn declared(&self, value: Typed, column: &ViewColumn) -> Result<Typed> {
        let (from, to) = (&value.data_type, normal_type(&column.data_type));
        let value = match (from, &to) {
            // The fields of a nested type keep their table's ids and letter case.
            _ if type_name(from).eq_ignore_ascii_case(&type_name(&to)) => value,
            (Null, _) => value.cast(&to),
            (_, Float64) if from.is_numeric() => value.cast(&to),
            (_, Decimal128(..)) if is_exact(from) => value.cast(&to),
            _ if from.is_integer() && to.is_integer() => value.cast(&to),
            _ => {
                let (name, declared, found) = (&column.name, type_name(&to), type_name(from));
                return Err(Error::unsupported(format!(
                    "column `{name}` is declared as {declared}, and is now {found}; create the view again in {:?}",
                    self.view.engine
                )));
            }
        };
        if !column.is_in_milliseconds {
            return Ok(value);
        }
        let declared = value.sql_type().with_digits(3);
        Ok(crate::trino::casts::rounded(value, 3)?.declared_as(declared))
    }

    /// A whole number is at least an INT there, which decides where arithmetic on it overflows.
    pub fn literal(&self, value: Typed) -> Typed {
        if matches!(value.data_type, Int8 | Int16) { value.cast(&Int32) } else { value }
    }
}

pub fn constant_integer(value: &Typed) -> Option<i64> {
    match value.value()? {
        ScalarValue::Int32(number) => number.map(i64::from),
        ScalarValue::Int64(number) => *number,
        _ => None,
    }
}
