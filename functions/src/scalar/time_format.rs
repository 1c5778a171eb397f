//! Writes and reads times by MySQL's `%` patterns.

use std::fmt::Write;

use arrow::array::StringViewArray;
use arrow::compute::take;
use arrow::datatypes::DataType::Utf8View;
use arrow::datatypes::{TimestampMicrosecondType, UInt32Type};
use chrono::{Datelike, NaiveDate, NaiveDateTime, Timelike, Weekday};

use super::calendar::{MICROS_PER_DAY, MOMENTS, Unit, WeekMode, date_of, day_of, from_micros, to_micros};
use super::string::check_length;
use crate::parse::{full_year, take_micros, take_number};
use crate::types::DATETIME;

pub(super) const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub(super) const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

// (moment, pattern)
function!(format_time, |_| Utf8View, |args| {
    let (moments, patterns) = (args.moments(0)?, args.text(1)?);
    let names = |names: &[&str], number: fn(NaiveDate) -> u32| {
        let numbers = args.map::<UInt32Type>(|row| Ok(date_of(day_of(moments.at(row))).map(number)))?;
        Ok(take(&StringViewArray::from_iter_values(names), &numbers, None)?)
    };
    match (args.arrays[1].len(), patterns.at(0)) {
        (1, "%W") => return names(&DAYS, |date| date.weekday().num_days_from_monday()),
        (1, "%M") => return names(&MONTHS, |date| date.month0()),
        _ => {}
    }
    args.map_texts(|row, out| {
        let is_written = from_micros(moments.at(row)).and_then(|at| write(at, patterns.at(row), out)).is_some();
        Ok(is_written && check_length("date_format", out.len())?)
    })
});

// (text, pattern): NULL unless the text names a real day. What follows the pattern is ignored.
function!(parse_time, |_| DATETIME, |args| {
    let (texts, patterns) = (args.text(0)?, args.text(1)?);
    args.map::<TimestampMicrosecondType>(|row| {
        let mut parts = Parts::default();
        let at = parts.read(&mut texts.at(row), patterns.at(row)).and_then(|()| parts.finish());
        Ok(at.map(to_micros).filter(|at| MOMENTS.contains(at)))
    })
});

/// Whether a pattern has hours or anything finer.
pub fn has_time_of_day(pattern: &str) -> bool {
    pieces(pattern).any(|(is_field, letter)| is_field && "fHhIiklprSsT".contains(letter))
}

/// A unit within each of which the pattern writes one text.
pub fn finest_unit(pattern: &str) -> Unit {
    let has_only = |letters: &str| pieces(pattern).all(|(is_field, letter)| !is_field || letters.contains(letter));
    match has_time_of_day(pattern) {
        false if has_only("Yy") => Unit::Months(12),
        false if has_only("YyMbmc") => Unit::Months(1),
        false => Unit::Micros(MICROS_PER_DAY),
        true => Unit::Micros(1),
    }
}

/// Each character, and whether a `%` stands before it.
pub(super) fn pieces(pattern: &str) -> impl Iterator<Item = (bool, char)> {
    let mut characters = pattern.chars();
    std::iter::from_fn(move || match characters.next()? {
        '%' => Some(characters.next().map_or((false, '%'), |letter| (letter != '%', letter))),
        other => Some((false, other)),
    })
}

fn week_mode(letter: char) -> WeekMode {
    WeekMode(match letter {
        'U' => 0,
        'u' => 1,
        'V' | 'X' => 2,
        _ => 3,
    })
}

fn write(at: NaiveDateTime, pattern: &str, out: &mut String) -> Option<()> {
    let (month, day) = (MONTHS[at.month0() as usize], DAYS[at.weekday().num_days_from_monday() as usize]);
    for (is_field, letter) in pieces(pattern) {
        match letter {
            _ if !is_field => out.write_char(letter),
            'Y' => write_padded(at.year(), 4, out),
            'y' => write!(out, "{:02}", at.year() % 100),
            'M' => out.write_str(month),
            'b' => out.write_str(&month[..3]),
            'm' => write_padded(at.month(), 2, out),
            'c' => write!(out, "{}", at.month()),
            'D' => write!(out, "{}{}", at.day(), ordinal_suffix(at.day())),
            'd' => write_padded(at.day(), 2, out),
            'e' => write!(out, "{}", at.day()),
            'j' => write_padded(at.ordinal(), 3, out),
            'W' => out.write_str(day),
            'a' => out.write_str(&day[..3]),
            'w' => write!(out, "{}", at.weekday().num_days_from_sunday()),
            'U' | 'u' | 'V' | 'v' => {
                write!(out, "{:02}", week_mode(letter).year_and_week(at.date().to_epoch_days())?.1)
            }
            'X' | 'x' => write!(out, "{:04}", week_mode(letter).year_and_week(at.date().to_epoch_days())?.0),
            'H' => write_padded(at.hour(), 2, out),
            'k' => write!(out, "{}", at.hour()),
            'h' | 'I' => write_padded(at.hour12().1, 2, out),
            'l' => write!(out, "{}", at.hour12().1),
            'p' => out.write_str(if at.hour12().0 { "PM" } else { "AM" }),
            'i' => write_padded(at.minute(), 2, out),
            'S' | 's' => write_padded(at.second(), 2, out),
            'f' => write_padded(at.nanosecond() / 1000, 6, out),
            'T' => Ok(write(at, "%H:%i:%s", out)?),
            'r' => Ok(write(at, "%I:%i:%s %p", out)?),
            other => out.write_char(other),
        }
        .ok()?;
    }
    Some(())
}

pub(super) fn write_padded(number: impl itoa::Integer, width: usize, out: &mut String) -> std::fmt::Result {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number);
    (digits.len()..width).for_each(|_| out.push('0'));
    // For so few, this is faster than a call to copy them.
    digits.bytes().for_each(|digit| out.push(char::from(digit & 0x7F)));
    Ok(())
}

fn ordinal_suffix(day: u32) -> &'static str {
    match day {
        1 | 21 | 31 => "st",
        2 | 22 => "nd",
        3 | 23 => "rd",
        _ => "th",
    }
}

#[derive(Default)]
struct Parts {
    year: Option<u32>,
    month: u32,
    day: u32,
    day_of_year: Option<u32>,
    week: Option<(WeekMode, u32)>,
    weekday: Option<Weekday>,
    hour: u32,
    is_afternoon: bool,
    minute: u32,
    second: u32,
    micros: u32,
}

impl Parts {
    fn read(&mut self, text: &mut &str, pattern: &str) -> Option<()> {
        for (is_field, letter) in pieces(pattern) {
            *text = text.trim_ascii_start();
            match letter {
                _ if text.is_empty() => break,
                _ if letter.is_ascii_whitespace() => {}
                _ if !is_field => *text = text.strip_prefix(letter)?,
                'Y' | 'X' | 'x' => {
                    let length = text.len();
                    let year = take_number(text, 4)?;
                    self.year = Some(if length - text.len() <= 2 { full_year(year) } else { year });
                }
                'y' => self.year = Some(full_year(take_number(text, 2)?)),
                'M' | 'b' => self.month = take_name(text, &MONTHS, letter == 'b')? + 1,
                'm' | 'c' => self.month = take_number(text, 2)?,
                'd' | 'e' => self.day = take_number(text, 2)?,
                'D' => {
                    self.day = take_number(text, 2)?;
                    *text = text.get(2..)?;
                }
                'j' => self.day_of_year = Some(take_number(text, 3)?),
                'W' | 'a' => self.weekday = Weekday::try_from(take_name(text, &DAYS, letter == 'a')? as u8).ok(),
                'w' => self.weekday = Some(Weekday::try_from(take_number(text, 1)? as u8).ok()?.pred()),
                'U' | 'u' | 'V' | 'v' => {
                    self.week = Some((week_mode(letter), take_number(text, 2).filter(|week| *week <= 53)?))
                }
                'H' | 'k' => self.hour = take_number(text, 2)?,
                'h' | 'I' | 'l' => self.hour = take_number(text, 2).filter(|hour| (1..=12).contains(hour))? % 12,
                'p' => self.is_afternoon = take_name(text, &["AM", "PM"], false)? == 1,
                'i' => self.minute = take_number(text, 2)?,
                'S' | 's' => self.second = take_number(text, 2)?,
                'f' => self.micros = take_micros(text)?,
                'T' => self.read(text, "%H:%i:%s")?,
                'r' => self.read(text, "%I:%i:%s %p")?,
                _ => return None,
            }
        }
        Some(())
    }

    fn finish(&self) -> Option<NaiveDateTime> {
        let year = self.year? as i32;
        let date = match (self.week, self.weekday, self.day_of_year) {
            (Some((mode, week)), Some(weekday), _) => {
                date_of(mode.first_week_start(year)? + (week as i32 - 1) * 7 + mode.days_into_week(weekday) as i32)?
            }
            (.., Some(day)) => NaiveDate::from_yo_opt(year, day)?,
            _ => NaiveDate::from_ymd_opt(year, self.month, self.day)?,
        };
        date.and_hms_micro_opt(self.hour + 12 * u32::from(self.is_afternoon), self.minute, self.second, self.micros)
    }
}

/// Takes one of `names` off the front, in any case, and gives its index.
pub(super) fn take_name(text: &mut &str, names: &[&str], is_short: bool) -> Option<u32> {
    names.iter().zip(0..).find_map(|(name, index)| {
        let name = if is_short { &name[..3] } else { name };
        let (_, rest) = text.split_at_checked(name.len()).filter(|(start, _)| start.eq_ignore_ascii_case(name))?;
        *text = rest;
        Some(index)
    })
}
