//! Dates, times and intervals: their arithmetic and their functions.

use std::sync::Arc;

use arrow::datatypes::DataType::{Date32, Float64, Int64};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ScalarUDF, lit};
use hydrofoil_conf::{Error, Result, TimeZone};
use hydrofoil_functions::scalar::{self, Arithmetic, MICROS_PER_DAY, Unit};
use hydrofoil_functions::types::{DATETIME, TIME};

use super::Type::{self, *};
use super::casts::{mixed_zones, rounded, text};
use super::functions::Function;
use super::{Trino, call, integer, refusal, unless};
use crate::call::Call;
use crate::starrocks::operators::arithmetic;
use crate::typed::Typed;

const MILLIS_PER_DAY: i64 = MICROS_PER_DAY / 1000;

pub const FUNCTIONS: &[Function] = &[
    ("now", "", now),
    ("current_timestamp", "constant bigint?", now),
    ("localtimestamp", "constant bigint?", |call| local(now(call)?)),
    ("localtime", "constant bigint?", |call| {
        let (rules, now) = (call.rules(), now(call)?);
        rules.convert(now.clone(), &Time(now.sql_type().digits()))
    }),
    ("current_date", "", |call| local(now(call)?)?.held_as(&Date)),
    ("current_timezone", "", |call| Ok(Typed::text(call.rules().zone))),
    ("date", "moment", |mut call| call.rules().convert(call.take(), &Date)),
    ("date", "varchar", |mut call| call.rules().convert(call.take(), &Date)),
    ("year", "moment", |call| part(scalar::year(), call)),
    ("quarter", "moment", |call| part(scalar::quarter(), call)),
    ("month", "moment", |call| part(scalar::month(), call)),
    ("week week_of_year", "moment", |call| part(scalar::week(), call.or_last(1, integer(3)))),
    ("year_of_week yow", "moment", |call| quotient(part(scalar::year_week(), call.or_last(1, integer(3)))?, 100)),
    ("day day_of_month", "moment", |call| part(scalar::day(), call)),
    ("day_of_week dow", "moment", |call| part(scalar::day_from_monday(), call)),
    ("day_of_year doy", "moment", |call| part(scalar::day_of_year(), call)),
    ("hour minute second millisecond", "moment", clock_part),
    ("hour minute second millisecond", "time", clock_part),
    ("day hour minute second millisecond to_milliseconds", "interval day to second", interval_part),
    ("year month", "interval year to month", interval_part),
    ("timezone_hour", "timestamp with time zone", |mut call| quotient(offset_minutes(call.take())?, 60)),
    ("timezone_minute", "timestamp with time zone", |mut call| remainder(offset_minutes(call.take())?, 60)),
    ("last_day_of_month", "moment", |mut args| call(scalar::last_day(), [local(args.take())?, Typed::text("month")])),
    ("date_trunc", "constant varchar, moment", truncate),
    ("date_add", "constant varchar, bigint, moment", |call| {
        let (own, unit) = (call.args[2].sql_type(), unit(&call, &call.args[2].sql_type())?);
        let shifted = shift(call.args[2].clone(), call.args[1].clone(), &unit)?;
        if unit == "millisecond" {
            rounded(shifted.declared_as(Timestamp(6)), own.digits())?.held_as(&own)
        } else {
            Ok(shifted)
        }
    }),
    ("date_diff", "constant varchar, moment, moment", difference),
    ("date_format", "moment, constant varchar", date_format),
    ("format_datetime", "timestamp with time zone, constant varchar", |call| {
        let zone = Typed::text(zone_of(&call.first_type())?);
        call.or_last(2, zone).to(scalar::format_joda())
    }),
    ("date_parse", "varchar, constant varchar", |call| {
        call.or_last(2, Typed::text("UTC")).giving(scalar::parse_joda_percent(), &Timestamp(3))
    }),
    ("parse_datetime", "varchar, constant varchar", parse_datetime),
    ("from_iso8601_date", "varchar", |mut args| {
        call(scalar::parse_iso8601(), [args.take(), Typed::literal(false), Typed::text("UTC")])?.held_as(&Date)
    }),
    ("from_iso8601_timestamp", "varchar", from_iso8601),
    ("to_iso8601", "moment", to_iso8601),
    ("from_unixtime", "double, constant varchar?", from_unix_time),
    ("to_unixtime", "timestamp with time zone", |mut args| {
        call(scalar::ieee_divide(), [micros(args.take())?.cast(&Float64), Typed::literal(1e6)])
    }),
    ("at_timezone", "timestamp with time zone, constant varchar", |mut call| {
        let to = Zoned(call.first_type().digits(), zone_named(call.constant(1))?);
        Ok(call.take().declared_as(to))
    }),
    ("with_timezone", "timestamp, constant varchar", |mut call| {
        let (digits, zone) = (call.first_type().digits(), zone_named(call.constant(1))?);
        Ok(instant(call.take(), &zone)?.declared_as(Zoned(digits, zone)))
    }),
];

pub(super) fn canonical_zone(name: &str) -> &str {
    if ["Z", "+00:00", "-00:00", "GMT", "Etc/UTC", "Etc/GMT"].contains(&name) { "UTC" } else { name }
}

pub(super) fn zone_named(name: &str) -> Result<String> {
    Ok(canonical_zone(canonical_zone(name).parse::<TimeZone>()?.name()).to_owned())
}

pub(super) fn zone_of(zoned: &Type) -> Result<&str> {
    match zoned {
        Zoned(_, zone) if !zone.is_empty() => Ok(zone),
        _ => Err(mixed_zones()),
    }
}

/// An instant on its own clock. Any other value stays as it is.
pub(super) fn local(value: Typed) -> Result<Typed> {
    let own @ Zoned(digits, _) = &value.sql_type() else { return Ok(value) };
    let local = match zone_of(own)? {
        "UTC" => value,
        zone => call(scalar::local_time(), [value, Typed::text(zone)])?,
    };
    Ok(local.declared_as(Timestamp(*digits)))
}

pub(super) fn instant(local: Typed, zone: &str) -> Result<Typed> {
    if zone == "UTC" { Ok(local) } else { call(scalar::instant_at(), [local, Typed::text(zone)]) }
}

/// Since 1970, or since midnight.
pub(super) fn micros(value: Typed) -> Result<Typed> {
    call(scalar::reinterpret(&Int64), [if value.data_type == Date32 { value.cast(&DATETIME) } else { value }])
}

pub(super) fn quotient(value: Typed, divisor: i64) -> Result<Typed> {
    call(scalar::strict_quotient(), [value, integer(divisor)])
}

fn remainder(value: Typed, divisor: i64) -> Result<Typed> {
    call(scalar::strict_remainder(), [value, integer(divisor)])
}

fn add(moment: Typed, count: Typed, unit: &str) -> Result<Typed> {
    call(scalar::add_interval(), [moment, count, Typed::text(unit)])
}

fn between(unit: &str, start: Typed, end: Typed) -> Result<Typed> {
    call(scalar::units_between(), [Typed::text(unit), start, end])
}

fn is_of_calendar(unit: &str) -> bool {
    matches!(unit, "day" | "week" | "month" | "quarter" | "year")
}

/// Days and longer units go by the clock of the moment's zone.
pub(super) fn shift(moment: Typed, count: Typed, unit: &str) -> Result<Typed> {
    let own = moment.sql_type();
    match &own {
        Zoned(..) if is_of_calendar(unit) => instant(add(local(moment)?, count, unit)?, zone_of(&own)?),
        _ => add(moment, count, unit),
    }?
    .held_as(&own)
}

impl Trino<'_> {
    /// `None` if the operation does not take these types.
    pub(super) fn time_arithmetic(self, operation: Arithmetic, left: Typed, right: Typed) -> Result<Option<Typed>> {
        use Arithmetic::*;
        let (first, second) = (left.sql_type(), right.sql_type());
        let is_span = |own: &Type| matches!(own, DayInterval | MonthInterval);
        let is_point = |own: &Type| own.is_moment() || matches!(own, Time(_));
        Ok(Some(match operation {
            Add | Subtract if is_span(&first) && first == second => {
                arithmetic(operation, left, right)?.held_as(&first)?
            }
            Add if is_span(&first) && is_point(&second) => return self.time_arithmetic(Add, right, left),
            Add if is_point(&first) && is_span(&second) => self.add_span(left, right)?,
            Subtract if is_point(&first) && is_span(&second) => self.add_span(left, self.negate(right)?)?,
            Subtract if is_point(&first) && is_point(&second) => {
                let mut both = self.unify(vec![left, right])?;
                let (end, start) = (micros(both.remove(0))?, micros(both.remove(0))?);
                let span = call(scalar::reinterpret(&DATETIME), [arithmetic(Subtract, end, start)?])?;
                quotient(micros(rounded(span, 3)?)?, 1000)?.held_as(&DayInterval)?
            }
            Multiply if first.is_number() && is_span(&second) => return self.time_arithmetic(Multiply, right, left),
            Multiply if is_span(&first) && second.is_integer() => arithmetic(Multiply, left, right)?.held_as(&first)?,
            Multiply | Divide if is_span(&first) && second.is_number() => {
                let function = if operation == Divide { scalar::ieee_divide() } else { scalar::ieee_multiply() };
                call(function, [left.cast(&Float64), self.convert(right, &Double)?])?.held_as(&first)?
            }
            _ => return Ok(None),
        }))
    }

    fn add_span(self, point: Typed, span: Typed) -> Result<Typed> {
        let own = point.sql_type();
        match (&own, span.sql_type()) {
            (Time(_), MonthInterval) => Err(super::operators::mismatch(&own, "+", &MonthInterval)),
            (_, MonthInterval) => shift(point, span, "month"),
            (Date, _) => {
                let (rest, days) = (remainder(span.clone(), MILLIS_PER_DAY)?, quotient(span, MILLIS_PER_DAY)?);
                let is_wrong = rest.expr.clone().not_eq(lit(0_i64)).and(point.expr.clone().is_not_null());
                let shifted = shift(point, days, "day")?;
                match rest.value() {
                    Some(ScalarValue::Int64(Some(0))) => Ok(shifted),
                    _ => unless(
                        is_wrong,
                        "cannot add hours, minutes or seconds to a date; cast it to timestamp",
                        shifted,
                    ),
                }
            }
            (Time(digits), _) => {
                let shifted = add(on_first_day(point)?, remainder(span, MILLIS_PER_DAY)?, "millisecond")?;
                Ok(shifted.cast(&TIME).declared_as(Time(3.max(*digits))))
            }
            _ => self.convert(shift(point, span, "millisecond")?, &own.with_digits(own.digits().max(3))),
        }
    }
}

fn on_first_day(time: Typed) -> Result<Typed> {
    call(scalar::reinterpret(&DATETIME), [time])
}

fn now(mut call: Call) -> Result<Typed> {
    let Some(&ScalarValue::Int64(Some(digits @ 0..=6))) = call.take_or(integer(3)).value() else {
        return Err(refusal("a time finer than a microsecond"));
    };
    let now = Typed::literal(ScalarValue::TimestampMicrosecond(Some(call.session().now.timestamp_micros()), None));
    Ok(rounded(now, digits as u8)?.declared_as(Zoned(digits as u8, call.rules().zone.to_owned())))
}

fn part(function: Arc<ScalarUDF>, mut call: Call) -> Result<Typed> {
    call.args[0] = local(call.args[0].clone())?;
    call.giving(function, &Bigint)
}

fn clock_part(mut call: Call) -> Result<Typed> {
    if let Time(_) = call.first_type() {
        call.args[0] = on_first_day(call.args[0].clone())?;
    }
    match call.name {
        "hour" => part(scalar::hour(), call),
        "minute" => part(scalar::minute(), call),
        "second" => part(scalar::second(), call),
        _ => quotient(part(scalar::microsecond(), call)?, 1000),
    }
}

fn interval_part(mut call: Call) -> Result<Typed> {
    let (size, count) = match call.name {
        "year" => (12, i64::MAX),
        "month" => (1, 12),
        "day" => (MILLIS_PER_DAY, i64::MAX),
        "hour" => (3_600_000, 24),
        "minute" => (60_000, 60),
        "second" => (1000, 60),
        "millisecond" => (1, 1000),
        _ => (1, i64::MAX),
    };
    remainder(quotient(call.take(), size)?, count)
}

fn offset_minutes(zoned: Typed) -> Result<Typed> {
    between("minute", zoned.clone(), local(zoned)?)
}

fn unit(call: &Call, of: &Type) -> Result<String> {
    let unit = call.constant(0).to_lowercase();
    match is_of_calendar(&unit) || *of != Date && unit != "microsecond" && Unit::named(&unit).is_some() {
        true => Ok(unit),
        false => Err(Error::invalid(format!("'{unit:.40}' is not a unit that {} takes for a {of}", call.name))),
    }
}

fn truncate(mut args: Call) -> Result<Typed> {
    let own = args.args[1].sql_type();
    let (unit, moment) = (unit(&args, &own)?, args.args.remove(1));
    let on_clock = local(moment.clone())?;
    let start = call(scalar::date_trunc(), [Typed::text(&unit), on_clock.clone()])?;
    match &own {
        // In an hour that the clocks repeat, it keeps its offset.
        Zoned(_, zone) if zone != "UTC" && !is_of_calendar(&unit) => {
            add(moment, between("microsecond", on_clock, start)?, "microsecond")?
        }
        Zoned(_, zone) => instant(start, zone)?,
        _ => start,
    }
    .held_as(&own)
}

fn difference(args: Call) -> Result<Typed> {
    let (rules, first) = (args.rules(), args.args[1].sql_type());
    let both = rules.unify(args.args[1..].to_vec())?;
    let common = both[0].sql_type();
    let unit = unit(&args, &common)?;
    let measured = |position: usize| {
        let moment = &both[position];
        let moment = match &common {
            // Both are read on the clock of the first.
            Zoned(digits, _) if is_of_calendar(&unit) => {
                let zone = if matches!(first, Zoned(..)) { zone_of(&first)? } else { rules.zone };
                local(moment.clone().declared_as(Zoned(*digits, zone.to_owned())))?
            }
            _ => moment.clone(),
        };
        let is_finer = args.args[1 + position].sql_type().digits() > 3;
        if is_finer { call(scalar::date_trunc(), [Typed::text("millisecond"), moment]) } else { Ok(moment) }
    };
    let (start, end) = (measured(0)?, measured(1)?);
    match Unit::named(&unit) {
        Some(Unit::Months(months)) => quotient(call(scalar::clamped_months_between(), [start, end])?, months),
        _ => between(&unit, start, end),
    }
}

fn date_format(mut args: Call) -> Result<Typed> {
    let pattern = args.constant(1).replace("%%", "");
    if let Some(field) = ["%D", "%U", "%u", "%V", "%w", "%X"].into_iter().find(|field| pattern.contains(field)) {
        return Err(refusal(format_args!("{field} in date_format")));
    }
    let mut moment = local(args.take())?;
    if pattern.contains("%f") && moment.sql_type().digits() > 3 {
        moment = rounded(moment, 3)?;
    }
    call(scalar::format_time(), [moment, args.take()])
}

fn parse_datetime(call: Call) -> Result<Typed> {
    let zone = call.rules().zone;
    // Each value keeps the offset that it was written with.
    let own = if call.constant(1).contains('Z') && zone != "UTC" { return Err(mixed_zones()) } else { zone };
    call.or_last(2, Typed::text(zone)).giving(scalar::parse_joda(), &Zoned(3, own.to_owned()))
}

fn from_iso8601(mut args: Call) -> Result<Typed> {
    let time = args.constant(0).split_once('T').map_or("", |(_, time)| time);
    let zone = match time.find(['Z', '+', '-']) {
        Some(start) => zone_named(&time[start..])?,
        None => args.rules().zone.to_owned(),
    };
    call(scalar::parse_iso8601(), [args.take(), Typed::literal(true), Typed::text(&zone)])?.held_as(&Zoned(3, zone))
}

fn to_iso8601(mut args: Call) -> Result<Typed> {
    let (own, moment) = (args.first_type(), args.take());
    let written = call(scalar::replace(), [text(local(moment.clone())?)?, Typed::text(" "), Typed::text("T")])?;
    let length = 22 + u32::from(own.digits()) + u32::from(own.digits() > 0);
    match &own {
        Date => written.held_as(&Varchar(Some(16))),
        Zoned(_, zone) => {
            let offset = call(scalar::format_joda(), [moment, Typed::text("ZZ"), Typed::text(zone)])?;
            let offset = call(scalar::replace(), [offset, Typed::text("+00:00"), Typed::text("Z")])?;
            call(scalar::concat(), [written, offset])?.held_as(&Varchar(Some(length + 6)))
        }
        _ => written.held_as(&Varchar(Some(length))),
    }
}

fn from_unix_time(mut args: Call) -> Result<Typed> {
    let zone = if args.args.len() == 2 { zone_named(args.constant(1))? } else { args.rules().zone.to_owned() };
    let millis = call(scalar::ieee_multiply(), [args.take(), Typed::literal(1e3)])?;
    let millis = call(scalar::ieee_floor(), [call(scalar::ieee_add(), [millis, Typed::literal(0.5)])?])?;
    let epoch = Typed::literal(ScalarValue::TimestampMicrosecond(Some(0), None));
    add(epoch, millis.cast(&Int64), "millisecond")?.held_as(&Zoned(3, zone))
}
