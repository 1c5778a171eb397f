//! Dates and times. A unit is a constant, named as [`Unit::named`] reads it; so is a zone, except in `convert_zone`.

use std::cell::Cell;
use std::fmt::Write;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, Date32Array, ListArray, StringViewBuilder, make_array,
};
use arrow::datatypes::DataType::{self, Date32, Int32, Int64};
use arrow::datatypes::{Date32Type, Int32Type, Int64Type, TimestampMicrosecondType};
use chrono::{Datelike, NaiveDate};
use datafusion::common::{Result, exec_datafusion_err, exec_err};

use super::calendar::*;
use super::kernel::Arguments;
use crate::cast::cast_array;
use crate::parse;
use crate::types::{DATETIME, overflow, without_instants};

function!(year, |_| Int32, |args| date_part(args, |date| date.year()));
function!(quarter, |_| Int32, |args| date_part(args, |date| date.quarter() as i32));
function!(month, |_| Int32, |args| date_part(args, |date| date.month() as i32));
function!(day, |_| Int32, |args| date_part(args, |date| date.day() as i32));
function!(day_of_year, |_| Int32, |args| date_part(args, |date| date.ordinal() as i32));
function!(day_from_sunday, |_| Int32, |args| date_part(args, |date| date.weekday().number_from_sunday() as i32));
function!(day_from_monday, |_| Int32, |args| date_part(args, |date| date.weekday().number_from_monday() as i32));
function!(hour, |_| Int32, time_part::<{ 3600 * MICROS_PER_SECOND }, 24>);
function!(minute, |_| Int32, time_part::<{ 60 * MICROS_PER_SECOND }, 60>);
function!(second, |_| Int32, time_part::<MICROS_PER_SECOND, 60>);
function!(microsecond, |_| Int32, time_part::<1, MICROS_PER_SECOND>);

// (moment, MySQL's mode)
function!(week, |_| Int32, |args| week_part(args, |mode, day| Some(mode.year_and_week(day)?.1)));
function!(year_week, |_| Int32, |args| {
    week_part(args, |mode, day| mode.with_whole_weeks().year_and_week(day).map(|(year, week)| year * 100 + week))
});

// (unit, moment): keeps the moment's type. Weeks start on Monday.
function!(date_trunc, |types| types[1].clone(), |args| {
    let unit = unit(args, 0)?;
    if let Some(dates) = args.arrays[1].as_primitive_opt::<Date32Type>() {
        let start =
            |days| unit.floor(i64::from(days).checked_mul(MICROS_PER_DAY)?)?.div_euclid(MICROS_PER_DAY).try_into().ok();
        return Ok(each_day::<Date32Type>(dates, start));
    }
    let moments = args.moments(1)?;
    let starts = match unit {
        // Trino's dialect does this before most differences, and a constant divisor needs no division.
        Unit::Micros(1000) => args
            .map::<TimestampMicrosecondType>(|row| Ok(moments.at(row).checked_sub(moments.at(row).rem_euclid(1000)))),
        _ => args.map::<TimestampMicrosecondType>(|row| Ok(unit.floor(moments.at(row)))),
    };
    cast_array(&starts?, &args.result_type)
});

// (moment, count, unit)
function!(add_interval, |_| DATETIME, |args| {
    let (moments, counts, unit) = (args.moments(0)?, args.integers(1)?, unit(args, 2)?);
    args.map::<TimestampMicrosecondType>(|row| {
        in_range(unit.times(counts.at(row)).and_then(|span| span.after(moments.at(row))))
    })
});

// (moment, count, unit): the start of the period that holds the moment, where periods run from 0001-01-01.
function!(time_slice, |_| DATETIME, |args| {
    let (moments, counts, unit) = (args.moments(0)?, args.integers(1)?, unit(args, 2)?);
    args.map::<TimestampMicrosecondType>(|row| match counts.at(row) {
        ..=0 => exec_err!("the interval of time_slice is {}; use 1 or more", counts.at(row)),
        count => in_range(unit.times(count).and_then(|period| period.floor(moments.at(row)))),
    })
});

// (unit, start, end)
function!(units_between, |_| Int64, |args| {
    let (unit, starts, ends) = (unit(args, 0)?, args.moments(1)?, args.moments(2)?);
    args.map::<Int64Type>(|row| Ok(unit.between(starts.at(row), ends.at(row))))
});

// (start, end): whole months, where the last day of a month counts as any later one that it lacks.
function!(clamped_months_between, |_| Int64, |args| {
    let (starts, ends) = (args.moments(0)?, args.moments(1)?);
    let months = |early, late| {
        let months = Unit::Months(1).between(early, late)?;
        Some(months + i64::from(Unit::Months(months + 1).after(early)? <= late))
    };
    args.map::<Int64Type>(|row| match (starts.at(row), ends.at(row)) {
        (start, end) if start <= end => Ok(months(start, end)),
        (start, end) => Ok(months(end, start).map(|months| -months)),
    })
});

// (moment, unit): the last day of its month, quarter or year.
function!(last_day, |_| Date32, |args| {
    let (moments, unit) = (args.moments(0)?, unit(args, 1)?);
    args.map::<Date32Type>(|row| Ok(unit.last_day(moments.at(row))))
});

// (year, day of the year): NULL if there is no such day.
function!(date_of_year_day, |_| Date32, |args| {
    let (years, days) = (args.integers(0)?, args.integers(1)?);
    let date = |year: i64, day: i64| {
        let year = i32::try_from(year).ok().filter(|year| (0..=9999).contains(year))?;
        NaiveDate::from_yo_opt(year, day.try_into().ok()?)
    };
    args.map::<Date32Type>(|row| Ok(date(years.at(row), days.at(row)).map(|date| date.to_epoch_days())))
});

// (instant, zone). Instants inside an array, a map or a struct are turned too. See [`mark_wall_clock`].
function!(to_wall_clock, |types| without_instants(&types[0]), |args| {
    wall_clocks(&args.arrays[0], (args.text(1)?.at(0) != "UTC").then(|| zone(args, 1)).transpose()?)
});

// (text or lists of it, zone): a time that names a zone of its own is written again for that one. Other text stays.
function!(local_text, |types| types[0].clone(), |args| local_texts(&args.arrays[0], zone(args, 1)?.rules));

fn local_texts(texts: &ArrayRef, zone: Tz) -> Result<ArrayRef> {
    if let Some(lists) = texts.as_list_opt::<i32>() {
        let (item, offsets, items, nulls) = lists.clone().into_parts();
        return Ok(Arc::new(ListArray::try_new(item, offsets, local_texts(&items, zone)?, nulls)?));
    }
    let texts = texts.as_string_view();
    let (mut local, mut written) = (StringViewBuilder::with_capacity(texts.len()), String::new());
    for text in texts {
        match text.and_then(parse::written_time).filter(|time| time.offset.is_some()) {
            Some(time) => {
                written.clear();
                local.append_option(time.in_zone(&zone).and_then(|at| write!(written, "{at}").ok()).map(|()| &written));
            }
            None => local.append_option(text),
        }
    }
    Ok(Arc::new(local.finish()))
}

// (moment, zone, zone): NULL for an unknown zone.
function!(convert_zone, |_| DATETIME, |args| {
    let (moments, sources, targets) = (args.moments(0)?, args.text(1)?, args.text(2)?);
    let (mut names, mut zones) = (("", ""), None);
    args.map::<TimestampMicrosecondType>(|row| {
        if names != (sources.at(row), targets.at(row)) {
            names = (sources.at(row), targets.at(row));
            zones = names.0.parse::<Tz>().ok().zip(names.1.parse::<Tz>().ok());
        }
        let Some((source, target)) = zones else { return Ok(None) };
        in_range(instant(moments.at(row), source).and_then(|at| wall_clock(at, target)))
    })
});

// (moment or text, zone): whole seconds, and 0 before 1970. Text may name a zone of its own.
function!(to_unix_seconds, |_| Int64, |args| {
    let (zone, seconds) = (zone(args, 1)?, |at: i64| at.max(0) / MICROS_PER_SECOND);
    if *args.arrays[0].data_type() == DataType::Utf8View {
        let texts = args.text(0)?;
        let read = |time: parse::WrittenTime| match time.offset {
            Some(_) => time.in_zone(&chrono::Utc).map(to_micros),
            None => instant(to_micros(time.wall_clock), zone),
        };
        return args.map::<Int64Type>(|row| Ok(parse::written_time(texts.at(row)).and_then(read).map(seconds)));
    }
    let moments = args.moments(0)?;
    if let (Some(offset), true) = (zone.fixed_offset, moments.as_slice().len() == args.rows) {
        let results = moments
            .as_slice()
            .iter()
            .map(|at| (at.wrapping_sub(offset).max(0) as u64 / MICROS_PER_SECOND as u64) as i64);
        return Ok(std::sync::Arc::new(arrow::array::Int64Array::new(results.collect(), args.nulls.clone())));
    }
    args.map::<Int64Type>(|row| Ok(instant(moments.at(row), zone).map(seconds)))
});

// (seconds, zone): NULL before 1970 and after 9999.
function!(from_unix_seconds, |_| DATETIME, |args| {
    let (seconds, zone) = (args.integers(0)?, zone(args, 1)?);
    args.map::<TimestampMicrosecondType>(|row| {
        let at = seconds.at(row).checked_mul(MICROS_PER_SECOND).filter(|at| *at >= 0);
        Ok(at.and_then(|at| wall_clock(at, zone)).filter(|at| MOMENTS.contains(at)))
    })
});

pub(super) fn unit(args: &Arguments, index: usize) -> Result<Unit> {
    let name = args.text(index)?.at(0);
    Unit::named(name).ok_or_else(|| exec_datafusion_err!("'{name}' is not a unit of time; use {}", Unit::NAMES))
}

pub(super) fn zone(args: &Arguments, index: usize) -> Result<Zone> {
    Ok(Zone::named(args.text(index)?.at(0))?)
}

pub(super) fn in_range(moment: Option<i64>) -> Result<Option<i64>> {
    moment.filter(|moment| MOMENTS.contains(moment)).map(Some).ok_or_else(|| overflow("date arithmetic", &DATETIME))
}

fn date_part(args: &Arguments, part: impl Fn(NaiveDate) -> i32) -> Result<ArrayRef> {
    let dates = cast_array(&args.arrays[0], &Date32)?;
    Ok(each_day::<Int32Type>(dates.as_primitive(), |days| date_of(days).map(&part)))
}

/// `value` runs on the garbage under NULLs too. It gives `None` only for a day that no calendar has.
fn each_day<T: ArrowPrimitiveType>(dates: &Date32Array, value: impl Fn(i32) -> Option<T::Native>) -> ArrayRef {
    let has_failed = Cell::new(false);
    let failed = || {
        has_failed.set(true);
        T::Native::default()
    };
    let values = dates.unary::<_, T>(|days| value(days).unwrap_or_else(failed));
    Arc::new(if has_failed.get() { dates.unary_opt::<_, T>(value) } else { values })
}

#[inline(always)]
/// Constant divisors need no division.
fn time_part<const UNIT: i64, const COUNT: i64>(args: &Arguments) -> Result<ArrayRef> {
    let moments = args.moments(0)?;
    args.map_all::<Int32Type>(|row| (moments.at(row).rem_euclid(UNIT * COUNT) / UNIT) as i32)
}

fn week_part(args: &Arguments, part: impl Fn(WeekMode, i32) -> Option<i32>) -> Result<ArrayRef> {
    let (moments, modes) = (args.moments(0)?, args.integers(1)?);
    args.map::<Int32Type>(|row| Ok(part(WeekMode(modes.at(row)), day_of(moments.at(row)))))
}

/// Marked times lie around this instant, which is 146,000 years ago.
const WALL_CLOCK_MARK: i64 = -(1 << 62);
const MARKABLE_TIMES: std::ops::Range<i64> = -(1 << 60)..1 << 60;

/// Lets a wall-clock time stand in a column of instants: `to_wall_clock` gives it back unchanged in every zone.
/// No instant could stand for it, since zones skip times. `None` for a time over 36,000 years away.
pub fn mark_wall_clock(time: i64) -> Option<i64> {
    MARKABLE_TIMES.contains(&time).then(|| time + WALL_CLOCK_MARK)
}

/// No `zone` is UTC.
fn wall_clocks(array: &ArrayRef, zone: Option<Zone>) -> Result<ArrayRef> {
    let data_type = without_instants(array.data_type());
    if data_type == *array.data_type() {
        return Ok(array.clone());
    }
    if let DataType::Timestamp(..) = data_type {
        let instants = array.as_primitive::<TimestampMicrosecondType>();
        let unmarked = |at: i64| Some(at.wrapping_sub(WALL_CLOCK_MARK)).filter(|time| MARKABLE_TIMES.contains(time));
        return Ok(Arc::new(match zone {
            None => instants.unary::<_, TimestampMicrosecondType>(|at| unmarked(at).unwrap_or(at)),
            Some(zone) => instants.unary(|at| unmarked(at).or_else(|| wall_clock(at, zone)).unwrap_or(at)),
        }));
    }
    let data = array.to_data();
    let children = data.child_data().iter().map(|child| Ok(wall_clocks(&make_array(child.clone()), zone)?.to_data()));
    let children = children.collect::<Result<_>>()?;
    Ok(make_array(data.into_builder().data_type(data_type).child_data(children).build()?))
}
