//! The proleptic Gregorian calendar, on microseconds since 1970.

use std::ops::Range;

use arrow::array::timezone::Tz;
use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveDateTime, NaiveTime, Offset, TimeDelta, TimeZone};

pub const MICROS_PER_SECOND: i64 = 1_000_000;
pub const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;

/// Years 0000 to 9999.
pub const MOMENTS: Range<i64> = -719_528 * MICROS_PER_DAY..2_932_897 * MICROS_PER_DAY;

/// 0001-01-01, a Monday.
const FIRST_DAY: i64 = -719_162 * MICROS_PER_DAY;

pub fn from_micros(micros: i64) -> Option<NaiveDateTime> {
    DateTime::from_timestamp_micros(micros).map(|at| at.naive_utc())
}

pub fn to_micros(at: NaiveDateTime) -> i64 {
    at.and_utc().timestamp_micros()
}

pub fn midnight(date: NaiveDate) -> i64 {
    to_micros(date.and_time(NaiveTime::MIN))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Months(i64),
    Micros(i64),
}

impl Unit {
    pub const NAMES: &str = "year, quarter, month, week, day, hour, minute, second, millisecond or microsecond";

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "year" => Self::Months(12),
            "quarter" => Self::Months(3),
            "month" => Self::Months(1),
            "week" => Self::Micros(7 * MICROS_PER_DAY),
            "day" => Self::Micros(MICROS_PER_DAY),
            "hour" => Self::Micros(3600 * MICROS_PER_SECOND),
            "minute" => Self::Micros(60 * MICROS_PER_SECOND),
            "second" => Self::Micros(MICROS_PER_SECOND),
            "millisecond" => Self::Micros(1000),
            "microsecond" => Self::Micros(1),
            _ => return None,
        })
    }

    pub fn times(self, count: i64) -> Option<Self> {
        match self {
            Self::Months(months) => months.checked_mul(count).map(Self::Months),
            Self::Micros(micros) => micros.checked_mul(count).map(Self::Micros),
        }
    }

    /// A day that the month lacks becomes its last.
    pub fn after(self, moment: i64) -> Option<i64> {
        match self {
            Self::Micros(micros) => moment.checked_add(micros),
            Self::Months(months) => {
                let (at, size) = (from_micros(moment)?, Months::new(months.unsigned_abs().try_into().ok()?));
                if months < 0 { at.checked_sub_months(size) } else { at.checked_add_months(size) }.map(to_micros)
            }
        }
    }

    /// The start of the period that holds `moment`, where periods of this length run from 0001-01-01.
    pub fn floor(self, moment: i64) -> Option<i64> {
        match self {
            Self::Micros(micros) => moment.checked_sub(moment.checked_sub(FIRST_DAY)?.rem_euclid(micros)),
            Self::Months(months) => {
                let month = month_number(from_micros(moment)?);
                let first = month - month.rem_euclid(months);
                let year = (first.div_euclid(12) + 1).try_into().ok()?;
                NaiveDate::from_ymd_opt(year, first.rem_euclid(12) as u32 + 1, 1).map(midnight)
            }
        }
    }

    /// How many whole units pass from `start` to `end`.
    pub(crate) fn between(self, start: i64, end: i64) -> Option<i64> {
        match self {
            Self::Micros(micros) => Some(end.checked_sub(start)? / micros),
            Self::Months(months) => {
                let (early, late) = (from_micros(start.min(end))?, from_micros(start.max(end))?);
                let is_short = (late.day(), late.time()) < (early.day(), early.time());
                let whole = (month_number(late) - month_number(early) - i64::from(is_short)) / months;
                Some(if end < start { -whole } else { whole })
            }
        }
    }
}

fn month_number(at: NaiveDateTime) -> i64 {
    i64::from(at.year() - 1) * 12 + i64::from(at.month0())
}

/// One of MySQL's eight ways to number weeks.
#[derive(Clone, Copy)]
pub struct WeekMode(pub i64);

impl WeekMode {
    fn starts_on_monday(self) -> bool {
        self.0 & 1 != 0
    }

    /// Otherwise week 1 is the first that starts in the year.
    fn first_week_has_four_days(self) -> bool {
        self.starts_on_monday() != (self.0 & 4 != 0)
    }

    /// The mode in which every week belongs to one year, and none is numbered 0.
    pub fn with_whole_weeks(self) -> Self {
        Self(self.0 | 2)
    }

    pub fn days_into_week(self, day: chrono::Weekday) -> u64 {
        if self.starts_on_monday() { day.num_days_from_monday() } else { day.num_days_from_sunday() }.into()
    }

    fn week_start(self, date: NaiveDate) -> Option<NaiveDate> {
        date.checked_sub_days(Days::new(self.days_into_week(date.weekday())))
    }

    pub fn first_week_start(self, year: i32) -> Option<NaiveDate> {
        self.week_start(NaiveDate::from_ymd_opt(year, 1, if self.first_week_has_four_days() { 4 } else { 7 })?)
    }

    pub fn year_and_week(self, date: NaiveDate) -> Option<(i32, i32)> {
        let start = self.week_start(date)?;
        let deciding_day = match (self.0 & 2 != 0, self.first_week_has_four_days()) {
            (false, _) => date,
            (true, true) => start.checked_add_days(Days::new(3))?,
            (true, false) => start,
        };
        let year = deciding_day.year();
        Some((year, (start - self.first_week_start(year)?).num_weeks() as i32 + 1))
    }
}

pub fn wall_clock(instant: i64, zone: Tz) -> Option<i64> {
    let offset = zone.offset_from_utc_datetime(&from_micros(instant)?).fix().local_minus_utc();
    Some(instant + i64::from(offset) * MICROS_PER_SECOND)
}

/// A time that a change of clocks skips or repeats is read with the offset from before the change.
pub fn instant(wall_clock: i64, zone: Tz) -> Option<i64> {
    let local = from_micros(wall_clock)?;
    let offset = match zone.offset_from_local_datetime(&local).earliest() {
        Some(offset) => offset,
        None => zone.offset_from_utc_datetime(&local.checked_sub_signed(TimeDelta::days(1))?),
    };
    Some(wall_clock - i64::from(offset.fix().local_minus_utc()) * MICROS_PER_SECOND)
}
