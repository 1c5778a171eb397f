//! The proleptic Gregorian calendar, on microseconds since 1970.

use std::ops::Range;
use std::sync::LazyLock;

use arrow::array::timezone::Tz;
use arrow::error::ArrowError;
use chrono::{Datelike, Months, NaiveDate, NaiveDateTime, NaiveTime, Offset, TimeDelta, TimeZone};

pub const MICROS_PER_SECOND: i64 = 1_000_000;
pub const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;

/// Years 0000 to 9999.
pub const MOMENTS: Range<i64> = -719_528 * MICROS_PER_DAY..2_932_897 * MICROS_PER_DAY;

/// 0001-01-01, a Monday.
const FIRST_DAY: i64 = -719_162 * MICROS_PER_DAY;

/// Of days since 1970. Those from 1900 to 2100 are looked up, which is several times as fast.
#[inline]
pub fn date_of(days: i32) -> Option<NaiveDate> {
    const COMMON: Range<i32> = -25_567..47_482;
    static DATES: LazyLock<Vec<NaiveDate>> = LazyLock::new(|| COMMON.filter_map(NaiveDate::from_epoch_days).collect());
    DATES.get(days.wrapping_sub(COMMON.start) as usize).copied().or_else(|| NaiveDate::from_epoch_days(days))
}

#[inline]
pub fn day_of(micros: i64) -> i32 {
    micros.div_euclid(MICROS_PER_DAY) as i32
}

#[inline]
pub fn from_micros(micros: i64) -> Option<NaiveDateTime> {
    let time = micros.rem_euclid(MICROS_PER_DAY);
    let (seconds, nanos) = ((time / MICROS_PER_SECOND) as u32, (time % MICROS_PER_SECOND) as u32 * 1000);
    Some(date_of(day_of(micros))?.and_time(NaiveTime::from_num_seconds_from_midnight_opt(seconds, nanos)?))
}

#[inline]
pub fn to_micros(at: NaiveDateTime) -> i64 {
    at.and_utc().timestamp_micros()
}

#[inline]
pub fn midnight(date: NaiveDate) -> i64 {
    i64::from(date.to_epoch_days()) * MICROS_PER_DAY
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
    #[inline]
    pub fn floor(self, moment: i64) -> Option<i64> {
        match self {
            Self::Months(1) => {
                Some(i64::from(day_of(moment) - date_of(day_of(moment))?.day0() as i32) * MICROS_PER_DAY)
            }
            Self::Micros(micros) => moment.checked_sub(moment.checked_sub(FIRST_DAY)?.rem_euclid(micros)),
            Self::Months(months) => {
                let month = month_number(from_micros(moment)?);
                let first = month - month.rem_euclid(months);
                let year = (first.div_euclid(12) + 1).try_into().ok()?;
                NaiveDate::from_ymd_opt(year, first.rem_euclid(12) as u32 + 1, 1).map(midnight)
            }
        }
    }

    /// The last day of the period that `floor` starts.
    #[inline]
    pub fn last_day(self, moment: i64) -> Option<i32> {
        if self == Self::Months(1) {
            let date = date_of(day_of(moment))?;
            return Some(day_of(moment) + i32::from(date.num_days_in_month()) - date.day() as i32);
        }
        Some((self.after(self.floor(moment)?)? / MICROS_PER_DAY - 1) as i32)
    }

    /// How many whole units pass from `start` to `end`.
    #[inline]
    pub(crate) fn between(self, start: i64, end: i64) -> Option<i64> {
        match self {
            // A constant divisor needs no division.
            Self::Micros(MICROS_PER_DAY) => Some(end.checked_sub(start)? / MICROS_PER_DAY),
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

    /// Days count from 1970-01-01, a Thursday.
    fn week_start(self, day: i32) -> i32 {
        day - (day + if self.starts_on_monday() { 3 } else { 4 }).rem_euclid(7)
    }

    pub fn first_week_start(self, year: i32) -> Option<i32> {
        let day = NaiveDate::from_ymd_opt(year, 1, if self.first_week_has_four_days() { 4 } else { 7 })?;
        Some(self.week_start(day.to_epoch_days()))
    }

    #[inline]
    pub fn year_and_week(self, day: i32) -> Option<(i32, i32)> {
        let start = self.week_start(day);
        let deciding_day = match (self.0 & 2 != 0, self.first_week_has_four_days()) {
            (false, _) => day,
            (true, true) => start + 3,
            (true, false) => start,
        };
        let date = date_of(deciding_day)?;
        let in_first_week = deciding_day - date.ordinal0() as i32 + if self.first_week_has_four_days() { 3 } else { 6 };
        Some((date.year(), (start - self.week_start(in_first_week)) / 7 + 1))
    }
}

#[derive(Clone, Copy)]
pub struct Zone {
    pub rules: Tz,
    /// In microseconds, if it is known never to change.
    pub fixed_offset: Option<i64>,
}

impl Zone {
    pub fn named(name: &str) -> Result<Self, ArrowError> {
        let zone = Self::from(name.parse::<Tz>()?);
        let is_fixed = name == "UTC" || name.starts_with(['+', '-']);
        Ok(Self { fixed_offset: wall_clock(0, zone).filter(|_| is_fixed), ..zone })
    }
}

impl From<Tz> for Zone {
    fn from(rules: Tz) -> Self {
        Self { rules, fixed_offset: None }
    }
}

#[inline]
pub fn wall_clock(instant: i64, zone: impl Into<Zone>) -> Option<i64> {
    let Zone { rules, fixed_offset } = zone.into();
    let offset = fixed_offset.or_else(|| Some(micros_ahead(rules.offset_from_utc_datetime(&from_micros(instant)?))));
    instant.checked_add(offset?)
}

/// A time that a change of clocks skips or repeats is read with the offset from before the change.
#[inline]
pub fn instant(wall_clock: i64, zone: impl Into<Zone>) -> Option<i64> {
    let Zone { rules, fixed_offset } = zone.into();
    let offset = fixed_offset.or_else(|| {
        let local = from_micros(wall_clock)?;
        Some(micros_ahead(match rules.offset_from_local_datetime(&local).earliest() {
            Some(offset) => offset,
            None => rules.offset_from_utc_datetime(&local.checked_sub_signed(TimeDelta::days(1))?),
        }))
    });
    wall_clock.checked_sub(offset?)
}

fn micros_ahead(offset: impl Offset) -> i64 {
    i64::from(offset.fix().local_minus_utc()) * MICROS_PER_SECOND
}
