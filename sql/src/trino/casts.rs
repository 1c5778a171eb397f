//! Casts, both those that are written and those that give values a common type.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::{string, unicode};
use datafusion::logical_expr::lit;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar::{self, JsonStyle, WrittenTime};
use hydrofoil_functions::types::{DATETIME, TIME, is_lossless};

use super::Type::{self, *};
use super::time::{instant, local, zone_named, zone_of};
use super::types::{LONGEST_CHAR, VARCHAR};
use super::{Trino, call, integer, json, refusal, unless};
use crate::nested;
use crate::starrocks::operators::case;
use crate::typed::Typed;

impl Trino<'_> {
    pub fn unify(self, values: Vec<Typed>) -> Result<Vec<Typed>> {
        let common = self.common_type_of(values.iter().map(Typed::sql_type))?;
        values.into_iter().map(|value| self.convert(value, &common)).collect()
    }

    /// `CAST`, or with `or_null` `TRY_CAST`.
    pub fn cast(self, value: Typed, to: &Type, or_null: bool) -> Result<Typed> {
        let written_zone = value.constant_text().and_then(WrittenTime::read).map(|time| time.zone);
        let to = match (value.sql_type(), to, written_zone.filter(|zone| !zone.is_empty())) {
            (Zoned(_, zone), Zoned(digits, _), _) => Zoned(*digits, zone),
            (_, Zoned(digits, _), Some(zone)) => Zoned(*digits, zone_named(zone)?),
            (_, Zoned(digits, _), None) => Zoned(*digits, self.zone.to_owned()),
            _ => to.clone(),
        };
        let is_read = matches!(value.sql_type(), Varchar(_)) && (to.is_number() || matches!(to, Boolean | Date));
        match or_null {
            true if is_read => call(scalar::rounding_cast_or_null(&to.arrow()), [value])?.held_as(&to),
            // What fails in the operand is still an error.
            true => nested::with_value(value, |value| nested::attempt(self.convert(value, &to)?)),
            false => self.convert(value, &to),
        }
    }

    pub fn convert(self, value: Typed, to: &Type) -> Result<Typed> {
        let from = value.sql_type();
        let checked = |args| Typed::call(scalar::rounding_cast(&to.arrow()), args);
        let converted = match (&from, to) {
            _ if from == *to => value,
            (Unknown, _) => value.cast(&to.arrow()),
            (_, Json) => json::to_json(value, JsonStyle::Sorted)?,
            (Json, _) => nested::with_value(value, |value| json::from_json(self, value, to))?,
            (Row(_), _) if !self.only_relabels(&from, to) => {
                nested::with_value(value, |value| self.convert_nested(value, to))?
            }
            (Array(_) | Map(..) | Row(_), _) => self.convert_nested(value, to)?,
            (Varchar(None), Char(LONGEST_CHAR)) => {
                return Err(refusal("mixing a char with a varchar that has no length (cast the char to varchar)"));
            }
            (Varchar(_) | Char(_), Char(length)) => {
                call(scalar::pad_right(), [value, integer((*length).into()), Typed::text(" ")])?
            }
            (Varchar(_) | Char(_), Varchar(Some(most)))
                if from.length().is_none_or(|length| length > u64::from(*most)) =>
            {
                call(scalar::substring(), [value, integer(1), integer((*most).into())])?
            }
            (Varchar(_), Varchar(_) | Varbinary) | (Char(_), Varchar(_)) => value,
            (_, Varchar(None)) => text(value)?,
            (_, Varchar(Some(most))) => {
                let text = text(value)?;
                let is_long = call(unicode::character_length(), [text.clone()])?
                    .cast(&DataType::Int64)
                    .expr
                    .gt(lit(i64::from(*most)));
                unless(is_long, &format!("cannot cast a {from} to {to}: its text is longer"), text)?
            }
            (Varchar(_), Boolean | Date) => checked(vec![value])?,
            (Varchar(_), Time(digits) | Timestamp(digits)) => checked(vec![value, integer((*digits).into())])?,
            (Varchar(_), Zoned(digits, zone)) => {
                let zone = if zone.is_empty() { self.zone } else { zone };
                checked(vec![value, integer((*digits).into()), Typed::text(zone)])?
            }
            (Varchar(_), Uuid) => required(scalar::canonical_uuid(), value, "cannot cast this text to uuid")?,
            (Varchar(_), _) if to.is_number() => checked(vec![value])?,
            (Boolean, _) if to.is_number() => value,
            (_, Boolean) if from.is_number() => value,
            (Double, Real) => call(scalar::ieee_narrow(), [value])?,
            // Trino too just divides a short decimal by a power of ten.
            (Decimal(..=18, _), Double) => value,
            (Decimal(..), Real | Double) => checked(vec![value])?,
            (_, Real | Double) if from.is_number() => value,
            _ if from.is_number() && to.is_number() => {
                let drops_digits = from.is_float() || to.is_integer() && !from.is_integer();
                if drops_digits && !is_lossless(&value.data_type, &to.arrow()) { checked(vec![value])? } else { value }
            }
            (Time(_), Time(digits)) => rounded(value, *digits)?,
            (_, Date | Time(_) | Timestamp(_) | Zoned(..)) if from.is_moment() => self.convert_moment(value, to)?,
            _ => return Err(cannot_cast(&from, to)),
        };
        converted.held_as(to)
    }

    fn convert_moment(self, value: Typed, to: &Type) -> Result<Typed> {
        match (value.sql_type(), to) {
            (Date, Time(_)) => Err(cannot_cast(&Date, to)),
            (Zoned(..), Zoned(digits, _)) => rounded(value, *digits),
            (_, Zoned(digits, _)) => instant(rounded(value, *digits)?, self.zone),
            (_, Time(digits)) => Ok(rounded(local(value)?, *digits)?.cast(&TIME)),
            (_, Date) => local(value),
            _ => rounded(local(value)?, to.digits()),
        }
    }

    fn only_relabels(self, from: &Type, to: &Type) -> bool {
        let is_widening = self.common_type(from, to).as_ref() == Some(to);
        is_widening && from.arrow() == to.arrow() && !to.has(|inner| matches!(inner, Zoned(..) | Char(_)))
    }

    fn convert_nested(self, value: Typed, to: &Type) -> Result<Typed> {
        let from = value.sql_type();
        let parts: Vec<&Type> = match (&from, to) {
            _ if self.only_relabels(&from, to) => return Ok(value),
            (Array(_), Array(item)) => vec![item],
            (Map(..), Map(key, item)) => vec![key, item],
            (Row(own), Row(fields)) if own.len() == fields.len() => fields.iter().map(|field| &field.1).collect(),
            _ => return Err(cannot_cast(&from, to)),
        };
        with_parts(value, |position, part| self.convert(part, parts[position]))
    }

    /// A column of a result: an interval as its text, and an instant with its zone in its type.
    pub fn result(self, value: Typed) -> Result<Typed> {
        let own = value.sql_type();
        if own.has(|inner| matches!(inner, Zoned(_, zone) if zone.is_empty())) {
            return Err(mixed_zones());
        }
        let shown =
            own.with_leaves(&|leaf| if matches!(leaf, DayInterval | MonthInterval) { VARCHAR } else { leaf.clone() });
        let value = if shown == own && !own.has(|inner| matches!(inner, Decimal(..))) {
            value
        } else {
            self.convert(value, &shown)?
        };
        if !shown.has(|inner| matches!(inner, Zoned(..))) {
            return Ok(value);
        }
        let data_type = shown.to_arrow(true);
        Ok(Typed::new(scalar::relabel(&data_type).call(vec![value.expr]), data_type))
    }

    /// A column of a view, for a reader in another dialect, whose zone is this one.
    pub fn exported(self, value: Typed) -> Result<Typed> {
        let value = with_chars_unpadded(value)?;
        let own = value.sql_type();
        if !own.has(|inner| matches!(inner, Zoned(..) | DayInterval | MonthInterval)) {
            return Ok(value);
        }
        let in_zone = own.with_leaves(&|leaf| match leaf {
            Zoned(digits, _) => Zoned(*digits, self.zone.to_owned()),
            other => other.clone(),
        });
        let plain = own.with_leaves(&|leaf| match leaf {
            Zoned(digits, _) => Timestamp(*digits),
            DayInterval | MonthInterval => VARCHAR,
            other => other.clone(),
        });
        self.convert(value.declared_as(in_zone), &plain)
    }
}

/// Changes an array's items, a map's keys and values, or a row's fields.
fn with_parts(value: Typed, change: impl Fn(usize, Typed) -> Result<Typed>) -> Result<Typed> {
    let each =
        |parts: Vec<Typed>| parts.into_iter().enumerate().map(|(position, part)| change(position, part)).collect();
    match value.sql_type() {
        Array(_) => nested::transform(value, |item| change(0, item)),
        Map(..) => nested::transform_entries(value, each),
        _ => unless_null(&value, nested::row(each(nested::fields(&value)?)?)?),
    }
}

fn with_chars_unpadded(value: Typed) -> Result<Typed> {
    let own = value.sql_type();
    let plain = own.with_leaves(&|leaf| if let Char(length) = leaf { Varchar(Some(*length)) } else { leaf.clone() });
    match own {
        _ if own == plain => Ok(value),
        Char(_) => unpadded(value),
        _ => with_parts(value, |_, part| with_chars_unpadded(part))?.held_as(&plain),
    }
}

/// Text without the spaces at its end.
pub fn unpadded(value: Typed) -> Result<Typed> {
    let length = value.sql_type().length();
    call(string::rtrim(), [value.cast(&DataType::Utf8View), Typed::text(" ")])?.held_as(&Type::varchar(length))
}

pub fn mixed_zones() -> Error {
    refusal("a timestamp whose time zone differs from row to row (give it one with AT TIME ZONE)")
}

pub fn cannot_cast(from: &Type, to: &Type) -> Error {
    Error::invalid(format!("cannot cast {from} to {to}"))
}

/// `result`, and NULL where `source` is.
pub fn unless_null(source: &Typed, result: Typed) -> Result<Typed> {
    let declared = result.sql_type();
    match source.value().map(ScalarValue::is_null) {
        Some(false) => Ok(result),
        _ => Ok(case(vec![(source.expr.clone().is_not_null(), result)], None)?.declared_as(declared)),
    }
}

/// Calls a function that gives NULL for what it cannot read, and makes that an error.
pub fn required(
    function: std::sync::Arc<datafusion::logical_expr::ScalarUDF>,
    value: Typed,
    message: &str,
) -> Result<Typed> {
    let result = call(function, [value.clone()])?;
    if result.value().is_some_and(|result| !result.is_null()) {
        return Ok(result);
    }
    call(scalar::unless_lost(), [Typed::text(message), Typed::boolean(value.expr.is_not_null()), result])
}

/// With at most that many digits after the second.
pub fn rounded(value: Typed, digits: u8) -> Result<Typed> {
    match value.sql_type() {
        Date => Ok(value.cast(&DATETIME)),
        own if own.digits() <= digits => Ok(value),
        _ => call(scalar::round_time(), [value, integer(digits.into())]),
    }
}

/// As a cast to VARCHAR gives it.
pub fn text(value: Typed) -> Result<Typed> {
    let own = value.sql_type();
    let digits = integer(own.digits().into());
    let text = match &own {
        Boolean => {
            let word = |truth: bool| (value.expr.clone().eq(lit(truth)), Typed::text(truth.to_string()));
            case(vec![word(true), word(false)], None)?
        }
        Real | Double => call(scalar::java_float_text(), [value, Typed::literal(false)])?,
        Time(_) | Timestamp(_) => call(scalar::time_text(), [value, digits])?,
        Zoned(..) => {
            let zone = Typed::text(format!(" {}", zone_of(&own)?));
            call(scalar::concat(), [call(scalar::time_text(), [local(value)?, digits])?, zone])?
        }
        DayInterval => call(scalar::day_interval_text(), [value])?,
        MonthInterval => call(scalar::month_interval_text(), [value])?,
        Unknown | Varchar(_) | Char(_) | Date | Uuid => value,
        number if number.is_number() => value,
        _ => return Err(cannot_cast(&own, &VARCHAR)),
    };
    text.held_as(&VARCHAR)
}

/// As Java writes it, which for a float is not as a cast does.
pub fn java_text(value: Typed) -> Result<Typed> {
    match value.sql_type().is_float() {
        true => call(scalar::java_float_text(), [value, Typed::literal(true)]),
        false => text(value),
    }
}
