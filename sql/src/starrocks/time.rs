//! The functions of dates and times. `INTERVAL n unit` arrives as two arguments: the count, and the unit's name.

use arrow::datatypes::DataType::{self, Date32, Int32};
use chrono::{NaiveDateTime, SubsecRound};
use datafusion::common::ScalarValue;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar::{self, Arithmetic, Unit};
use hydrofoil_functions::types::{DATETIME, TIME};

use super::functions::Kind::*;
use super::functions::Meaning::*;
use super::functions::{Call, Function, takes};
use super::operators::{arithmetic, case, text};
use crate::typed::Typed;

pub const FUNCTIONS: &[Function] = &[
    ("now current_timestamp localtime localtimestamp", takes(&[Integer]).optional(1), Built(now)),
    ("curdate current_date", takes(&[]), Built(|call| Ok(now(call)?.cast(&Date32)))),
    ("curtime current_time", takes(&[]), Built(|call| Ok(now(call)?.cast(&TIME)))),
    ("utc_timestamp", takes(&[]), Built(|call| Ok(datetime(call.session().now.naive_utc().trunc_subsecs(0))))),
    ("date to_date", takes(&[Moment]), Built(|mut call| Ok(call.take().cast(&Date32)))),
    ("timestamp", takes(&[Moment]), Built(|mut call| Ok(call.take().cast(&DATETIME)))),
    ("year", takes(&[Moment]), Same(scalar::year)),
    ("quarter", takes(&[Moment]), Same(scalar::quarter)),
    ("month", takes(&[Moment]), Same(scalar::month)),
    ("day dayofmonth", takes(&[Moment]), Same(scalar::day)),
    ("dayofyear", takes(&[Moment]), Same(scalar::day_of_year)),
    ("dayofweek", takes(&[Moment]), Same(scalar::day_from_sunday)),
    ("dayofweek_iso", takes(&[Moment]), Same(scalar::day_from_monday)),
    ("weekday", takes(&[Moment]), Built(weekday)),
    ("hour", takes(&[Moment]), Same(scalar::hour)),
    ("minute", takes(&[Moment]), Same(scalar::minute)),
    ("second", takes(&[Moment]), Same(scalar::second)),
    ("microsecond", takes(&[Moment]), Same(scalar::microsecond)),
    (
        "week",
        takes(&[Moment, Integer]).optional(1),
        Built(|mut call| Typed::call(scalar::week(), vec![call.take(), call.take_or(Typed::literal(0_i64))])),
    ),
    (
        "weekofyear week_iso",
        takes(&[Moment]),
        Built(|mut call| Typed::call(scalar::week(), vec![call.take(), Typed::literal(3_i64)])),
    ),
    (
        "yearweek",
        takes(&[Moment, Integer]).optional(1),
        Built(|mut call| Typed::call(scalar::year_week(), vec![call.take(), call.take_or(Typed::literal(0_i64))])),
    ),
    ("dayname", takes(&[Moment]), Built(|mut call| format(call.take(), Typed::text("%W")))),
    ("monthname", takes(&[Moment]), Built(|mut call| format(call.take(), Typed::text("%M")))),
    (
        "date_trunc",
        takes(&[Text, Moment]),
        Built(|mut call| Typed::call(scalar::date_trunc(), vec![unit(&mut call)?, call.take()])),
    ),
    ("time_slice", takes(&[Moment, Integer, Text, Text]).optional(1), Built(time_slice)),
    ("last_day", takes(&[Moment, Text]).optional(1), Built(last_day)),
    ("date_add adddate", takes(&[Moment, Integer, Text]).optional(1), Built(|call| shift(call, false))),
    ("date_sub subdate", takes(&[Moment, Integer, Text]).optional(1), Built(|call| shift(call, true))),
    (
        "years_add quarters_add months_add weeks_add days_add hours_add minutes_add seconds_add milliseconds_add microseconds_add",
        takes(&[Moment, Integer]),
        Built(|call| shift(with_named_unit(call), false)),
    ),
    (
        "years_sub quarters_sub months_sub weeks_sub days_sub hours_sub minutes_sub seconds_sub milliseconds_sub microseconds_sub",
        takes(&[Moment, Integer]),
        Built(|call| shift(with_named_unit(call), true)),
    ),
    ("timestampadd", takes(&[Text, Integer, Moment]), Built(|call| shift(reversed(call), false))),
    (
        "timestampdiff",
        takes(&[Text, Moment, Moment]),
        Built(|mut call| between(unit(&mut call)?, call.take(), call.take())),
    ),
    (
        "date_diff",
        takes(&[Text, Moment, Moment]),
        Built(|mut call| difference(unit(&mut call)?, call.take(), call.take())),
    ),
    ("datediff", takes(&[Moment, Moment]), Built(|mut call| days_between(call.take(), call.take()))),
    ("timediff", takes(&[Any, Any]), Built(time_difference)),
    ("time_format", takes(&[Any, Text]), Built(format_span)),
    ("to_days", takes(&[Moment]), Built(|mut call| days_between(call.take(), day_zero()))),
    (
        "from_days",
        takes(&[Integer]),
        Built(|mut call| Ok(add(day_zero(), call.take(), Typed::text("day"))?.cast(&Date32))),
    ),
    ("makedate", takes(&[Integer, Integer]), Same(scalar::date_of_year_day)),
    ("date_format", takes(&[Moment, Text]), Built(|mut call| format(call.take(), call.take()))),
    ("str_to_date", takes(&[Text, Text]), Built(string_to_date)),
    ("str2date", takes(&[Text, Text]), Built(|call| Ok(string_to_date(call)?.cast(&Date32)))),
    ("unix_timestamp", takes(&[Any, Text]).optional(2), Built(unix_timestamp)),
    ("from_unixtime", takes(&[Integer, Text]).optional(1), Built(from_unix_time)),
    ("convert_tz", takes(&[Any, Text, Text]), Built(convert_zone)),
];

fn datetime(at: NaiveDateTime) -> Typed {
    Typed::literal(ScalarValue::TimestampMicrosecond(Some(at.and_utc().timestamp_micros()), None))
}

/// 0000-01-01
fn day_zero() -> Typed {
    Typed::literal(ScalarValue::Date32(Some(-719_528)))
}

fn now(mut call: Call) -> Result<Typed> {
    let Some(&ScalarValue::Int64(Some(digits @ 0..=6))) = call.take_or(Typed::literal(0_i64)).value() else {
        return Err(Error::invalid(format!("{} takes a constant from 0 to 6: the digits after the second", call.name)));
    };
    let session = call.session();
    Ok(datetime(session.variables.time_zone().wall_clock(session.now).trunc_subsecs(digits as u16)))
}

/// Takes the name of a unit, and gives it in lower case.
fn unit(call: &mut Call) -> Result<Typed> {
    let name = call.take().constant_text().map(str::to_lowercase).filter(|name| Unit::named(name).is_some());
    name.map(Typed::text)
        .ok_or_else(|| Error::invalid(format!("the unit of {} must be a constant: {}", call.name, Unit::NAMES)))
}

fn with_named_unit(mut call: Call) -> Call {
    call.args.extend(call.name.split("s_").next().map(Typed::text));
    call
}

fn reversed(mut call: Call) -> Call {
    call.args.reverse();
    call
}

fn add(moment: Typed, count: Typed, unit: Typed) -> Result<Typed> {
    Typed::call(scalar::add_interval(), vec![moment, count, unit])
}

fn shift(mut call: Call, backwards: bool) -> Result<Typed> {
    let (moment, count) = (call.take(), call.take());
    let unit = if call.args.is_empty() { Typed::text("day") } else { unit(&mut call)? };
    add(moment, if backwards { Typed::call(scalar::negate(), vec![count])? } else { count }, unit)
}

fn time_slice(mut call: Call) -> Result<Typed> {
    let (moment, count, unit) = (call.take(), call.take(), unit(&mut call)?);
    let start = Typed::call(scalar::time_slice(), vec![moment, count.clone(), unit.clone()])?;
    match call.take_or(Typed::text("floor")).constant_text().map(str::to_lowercase).as_deref() {
        Some("floor") => Ok(start),
        Some("ceil") => add(start, count, unit),
        _ => Err(Error::invalid("the last argument of time_slice must be FLOOR or CEIL")),
    }
}

fn last_day(mut call: Call) -> Result<Typed> {
    let moment = call.take();
    let unit = if call.args.is_empty() { Typed::text("month") } else { unit(&mut call)? };
    match unit.constant_text().and_then(Unit::named) {
        Some(Unit::Months(_)) => Typed::call(scalar::last_day(), vec![moment, unit]),
        _ => Err(Error::invalid("the unit of last_day must be month, quarter or year")),
    }
}

fn weekday(call: Call) -> Result<Typed> {
    let from_monday = Typed::call(scalar::day_from_monday(), call.args)?;
    Ok(arithmetic(Arithmetic::Subtract, from_monday, Typed::literal(1_i8))?.cast(&Int32))
}

fn between(unit: Typed, start: Typed, end: Typed) -> Result<Typed> {
    Typed::call(scalar::units_between(), vec![unit, start, end])
}

fn difference(unit: Typed, end: Typed, start: Typed) -> Result<Typed> {
    between(unit, start, end)
}

fn days_between(end: Typed, start: Typed) -> Result<Typed> {
    Ok(between(Typed::text("day"), start.cast(&Date32), end.cast(&Date32))?.cast(&Int32))
}

/// The microseconds of a TIME, or of anything else as a DATETIME.
fn micros(value: Typed) -> Result<Typed> {
    let value = if value.data_type == TIME { value } else { super::types::cast(value, &DATETIME)? };
    Typed::call(scalar::reinterpret(&DataType::Int64), vec![value])
}

/// A TIME, which may be negative or over a day.
fn time_difference(mut call: Call) -> Result<Typed> {
    let span = arithmetic(Arithmetic::Subtract, micros(call.take())?, micros(call.take())?)?;
    Typed::call(scalar::reinterpret(&TIME), vec![span])
}

fn format_span(mut call: Call) -> Result<Typed> {
    let (span, pattern) = (micros(super::types::cast(call.take(), &TIME)?)?, call.take());
    let pattern =
        pattern.constant_text().ok_or_else(|| Error::invalid("the pattern of time_format must be a constant"))?;
    let size = Typed::call(scalar::abs(), vec![span.clone()])?;
    let hours = text(arithmetic(Arithmetic::Quotient, size.clone(), Typed::literal(3_600_000_000_i64))?);
    let clock = Typed::call(scalar::reinterpret(&DATETIME), vec![size])?;
    let is_negative = span.expr.lt(Typed::literal(0_i64).expr);
    let mut parts = vec![case(vec![(is_negative, Typed::text("-"))], Some(Typed::text("")))?];
    // The hours go on past 23.
    let pattern = pattern.replace("%%", "\0").replace("%T", "%H:%i:%s").replace("%k", "%H\u{1}");
    for (index, piece) in pattern.split("%H").enumerate() {
        let width = if piece.starts_with('\u{1}') { 1_i64 } else { 2 };
        if index > 0 {
            parts.push(Typed::call(scalar::justified(), vec![hours.clone(), Typed::text("0"), Typed::literal(width)])?);
        }
        parts.push(format(clock.clone(), Typed::text(piece.replace('\u{1}', "").replace('\0', "%%")))?);
    }
    Typed::call(scalar::concat(), parts)
}

/// Three of Java's patterns are understood too.
fn mysql_pattern(pattern: Typed) -> Typed {
    match pattern.constant_text() {
        Some("yyyyMMdd") => Typed::text("%Y%m%d"),
        Some("yyyy-MM-dd") => Typed::text("%Y-%m-%d"),
        Some("yyyy-MM-dd HH:mm:ss") => Typed::text("%Y-%m-%d %H:%i:%s"),
        _ => pattern,
    }
}

fn format(moment: Typed, pattern: Typed) -> Result<Typed> {
    Typed::call(scalar::format_time(), vec![moment, mysql_pattern(pattern)])
}

/// Gives a DATE if the pattern is a constant with no time of day.
fn string_to_date(mut call: Call) -> Result<Typed> {
    let (text, pattern) = (call.take(), mysql_pattern(call.take()));
    let is_date = pattern.constant_text().is_some_and(|pattern| !scalar::has_time_of_day(pattern));
    Ok(Typed::call(scalar::parse_time(), vec![text, pattern])?.cast(if is_date { &Date32 } else { &DATETIME }))
}

fn unix_timestamp(mut call: Call) -> Result<Typed> {
    let zone = call.zone();
    let moment = match call.args.len() {
        0 => return Ok(Typed::literal(call.session().now.timestamp())),
        // By way of the session's clock, an instant could fall in an hour that it shows twice.
        1 if call.args[0].data_type == DataType::Utf8View => call.take(),
        1 => super::coercion::moment(call.take())?,
        _ => Typed::call(scalar::parse_time(), vec![text(call.take()), mysql_pattern(call.take())])?,
    };
    Typed::call(scalar::to_unix_seconds(), vec![moment, zone])
}

/// Text that ends with `Z` is not moved to the session's zone first, as the call names the zone to move it from.
fn convert_zone(mut call: Call) -> Result<Typed> {
    let moment = match call.take() {
        text if text.data_type == DataType::Utf8View => {
            Typed::new(hydrofoil_functions::cast_exactly(text.expr, &DATETIME), DATETIME)
        }
        other => super::coercion::moment(other)?,
    };
    Typed::call(scalar::convert_zone(), vec![moment, call.take(), call.take()])
}

fn from_unix_time(mut call: Call) -> Result<Typed> {
    let moment = Typed::call(scalar::from_unix_seconds(), vec![call.take(), call.zone()])?;
    format(moment, call.take_or(Typed::text("%Y-%m-%d %H:%i:%s")))
}

/// A column of instants as the wall-clock times of a zone.
pub fn wall_clock(instants: Typed, zone: &str) -> Result<Typed> {
    // A column with any other zone in its type may hold marked wall-clock times.
    if zone == "UTC" && matches!(&instants.data_type, DataType::Timestamp(_, Some(stored)) if **stored == *"UTC") {
        let expr = datafusion::logical_expr::cast(instants.expr, DATETIME);
        return Ok(Typed::new(expr, DATETIME));
    }
    Typed::call(scalar::to_wall_clock(), vec![instants, Typed::text(zone)])
}
