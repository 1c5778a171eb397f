//! Dates and times as their writer meant them: Hive 2 and Spark 2 count Julian days, and Hive 3 means its own zone.

use std::sync::Arc;

use chrono::{DateTime, Datelike, NaiveDate};
use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Date32Type, Field, TimeUnit, TimestampMicrosecondType};
use hydrofoil_catalog::{ColumnBounds, Datum, EITHER_TIME_ZONE, WriterClock};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar::{instant_of, wall_clock_of};
use parquet::basic::Type;
use parquet::schema::types::ColumnDescPtr;

use super::leaves::map_leaves;

const DAY_MICROS: i64 = 86_400_000_000;
const YEAR_1900: i64 = WriterClock::YEAR_1900;
const YEAR_2037: i64 = 24_472 * DAY_MICROS;
const YEAR_2100: i64 = 47_482 * DAY_MICROS;

pub(super) fn is_either_time(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(_, Some(zone)) if **zone == *EITHER_TIME_ZONE)
}

/// `leaves` are the Parquet columns under `column`. Afterwards only wall-clock times are without a zone.
pub(super) fn corrected_parquet(
    column: &ArrayRef,
    leaves: &[ColumnDescPtr],
    clock: &WriterClock,
    wanted: &Field,
) -> Result<ArrayRef> {
    let mut leaves = leaves.iter();
    map_leaves(column, &mut |array| match leaves.next().map(|leaf| leaf.physical_type()) {
        Some(Type::INT96) => instants(array, clock, clock.julian_int96, takes_wall_clock(wanted.data_type())),
        _ => corrected(array, clock, false),
    })
}

/// For an array that is not nested. With `may_be_wall_clock`, instants that stand for wall-clock times become those.
pub(super) fn corrected(array: &ArrayRef, clock: &WriterClock, may_be_wall_clock: bool) -> Result<ArrayRef> {
    match array.data_type() {
        DataType::Date32 if clock.julian_dates => {
            let days = array.as_primitive::<Date32Type>();
            Ok(Arc::new(days.unary::<_, Date32Type>(|day| gregorian_day(day.into()) as i32)))
        }
        DataType::Timestamp(_, Some(_)) if clock.julian_instants || may_be_wall_clock => {
            instants(array, clock, clock.julian_instants, may_be_wall_clock)
        }
        _ => Ok(Arc::clone(array)),
    }
}

/// Bounds of stored values as bounds of corrected ones. INT96 has none.
pub(super) fn correct_bounds(bounds: &mut ColumnBounds, stored: &DataType, clock: &WriterClock) {
    for (bound, outwards) in [(&mut bounds.min, -1), (&mut bounds.max, 1)] {
        let Some(Datum::Int(value)) = bound else { continue };
        match stored {
            DataType::Date32 if clock.julian_dates => *value = gregorian_day(*value as i64).into(),
            // Two days cover a change of offset, and a leap day that falls together with the day after it.
            DataType::Timestamp(_, Some(_)) if clock.julian_instants && *value < (YEAR_1900 + DAY_MICROS).into() => {
                *value = i128::from(gregorian_time(*value as i64)) + outwards * 2 * i128::from(DAY_MICROS);
            }
            _ => {}
        }
    }
}

fn takes_wall_clock(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(child) | DataType::Map(child, _) => takes_wall_clock(child.data_type()),
        DataType::Struct(members) => members.iter().any(|member| takes_wall_clock(member.data_type())),
        other => is_either_time(other),
    }
}

fn instants(array: &ArrayRef, clock: &WriterClock, is_julian: bool, may_be_wall_clock: bool) -> Result<ArrayRef> {
    let DataType::Timestamp(_, label) = array.data_type() else { return Ok(Arc::clone(array)) };
    let exactly = CastOptions { safe: false, ..Default::default() };
    let micros = cast_with_options(array, &DataType::Timestamp(TimeUnit::Microsecond, label.clone()), &exactly)?;
    let micros = micros.as_primitive::<TimestampMicrosecondType>();
    let as_wall_clock = may_be_wall_clock && clock.means_wall_clock;
    if !(as_wall_clock || is_julian && micros.values().iter().any(|at| *at < YEAR_1900)) {
        return Ok(Arc::new(micros.clone().with_timezone("UTC")));
    }
    let zone = java_zone(clock.zone.as_deref().unwrap_or("UTC"))?;
    let standard_offset = offset(YEAR_2037, zone).min(offset(YEAR_2037 + 182 * DAY_MICROS, zone));
    let rebased = |time| if is_julian { gregorian_time(time) } else { time };
    let corrected = micros.unary::<_, TimestampMicrosecondType>(|at| {
        if clock.has_legacy_offsets && at < YEAR_1900 {
            let local = rebased(at.saturating_add(standard_offset));
            return if as_wall_clock { local } else { instant_of(local, zone).unwrap_or(local) };
        }
        let at = rebased(at);
        if as_wall_clock { at.saturating_add(offset(at, zone)) } else { at }
    });
    Ok(Arc::new(corrected.with_timezone_opt((!as_wall_clock).then_some("UTC"))))
}

pub(super) fn java_zone(name: &str) -> Result<Tz> {
    let fixed = ["GMT", "UTC"].iter().find_map(|prefix| name.strip_prefix(prefix).filter(|rest| rest.contains(':')));
    fixed.unwrap_or(if name == "Z" { "UTC" } else { name }).parse().map_err(|_| {
        Error::unsupported(format!("its writer's time zone \"{name}\" is not known; rewrite the file in another zone"))
    })
}

/// Our zone tables end with 2099, while Java's rules go on, so a later year is taken for one with its calendar.
fn offset(instant: i64, zone: Tz) -> i64 {
    let twin = || {
        let time = DateTime::from_timestamp_micros(instant)?;
        let mut twins = (2060..2100).filter_map(|year| time.with_year(year));
        Some(twins.find(|twin| twin.weekday() == time.weekday())?.timestamp_micros())
    };
    let instant = if instant < YEAR_2100 { instant } else { twin().unwrap_or(instant) };
    wall_clock_of(instant, zone).map_or(0, |local| local - instant)
}

fn gregorian_time(time: i64) -> i64 {
    let day = time.div_euclid(DAY_MICROS);
    time.saturating_add((gregorian_day(day) - day) * DAY_MICROS)
}

/// The day that has, in the Gregorian calendar, the date that `day` has in the Julian one.
/// A 29 February that only the Julian calendar has becomes 1 March.
fn gregorian_day(day: i64) -> i64 {
    /// From the Julian 1 March of the year 0 to 1970.
    const DAYS_TO_EPOCH: i64 = 719_470;
    const DAYS_IN_FOUR_YEARS: i64 = 1461;
    if day >= WriterClock::FIRST_GREGORIAN_DAY {
        return day;
    }
    // In years that start in March, the calendars differ only in the last day.
    let count = day + DAYS_TO_EPOCH;
    let year = (4 * count + 3).div_euclid(DAYS_IN_FOUR_YEARS);
    let day_of_year = count - (year * DAYS_IN_FOUR_YEARS).div_euclid(4);
    let march = i32::try_from(year).ok().and_then(|year| NaiveDate::from_ymd_opt(year, 3, 1));
    march.map_or(day, |march| i64::from(march.to_epoch_days()) + day_of_year)
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::TimestampMicrosecondArray;

    use super::*;

    fn micros(text: &str) -> i64 {
        text.parse::<chrono::NaiveDateTime>().unwrap().and_utc().timestamp_micros()
    }

    /// Pairs from the calendars' conversion tables: a Gregorian date, and what the Julian calendar calls that day.
    #[test]
    fn a_julian_day_keeps_its_date() {
        let day = |text: &str| i64::from(text.parse::<NaiveDate>().unwrap().to_epoch_days());
        for (stored, written) in [
            ("1582-10-15", "1582-10-15"),
            ("1582-10-14", "1582-10-04"),
            ("1500-03-11", "1500-03-01"),
            ("1500-03-10", "1500-03-01"),
            ("1500-03-09", "1500-02-28"),
            ("0250-06-01", "0250-06-01"),
            ("0000-12-30", "0001-01-01"),
        ] {
            assert_eq!(gregorian_day(day(stored)), day(written), "{stored}");
        }
    }

    #[test]
    fn summer_time_goes_on_after_2099() {
        let clock = WriterClock { zone: Some("Europe/Paris".into()), means_wall_clock: true, ..Default::default() };
        let stored = ["2300-07-01T10:00:00", "9999-12-31T11:00:00"].map(micros);
        let stored: ArrayRef = Arc::new(TimestampMicrosecondArray::from(stored.to_vec()).with_timezone("UTC"));
        let shown = corrected(&stored, &clock, true).unwrap();
        let expected = ["2300-07-01T12:00:00", "9999-12-31T12:00:00"].map(micros);
        assert_eq!(shown.as_primitive::<TimestampMicrosecondType>().values(), &expected);
    }
}
