//! Writes and reads times as Joda-Time does. Reading is strict, and what the pattern leaves out is that of 1970-01-01.

use std::fmt::Write;

use arrow::datatypes::DataType::Utf8View;
use arrow::datatypes::TimestampMicrosecondType;
use chrono::{Datelike, NaiveDate, NaiveDateTime, Timelike, Weekday};
use datafusion::common::{Result, exec_datafusion_err, not_impl_err};

use super::calendar::{MICROS_PER_SECOND, from_micros, instant, to_micros, wall_clock};
use super::kernel::Arguments;
use super::string::check_length;
use super::time::{in_range, zone};
use super::time_format::{DAYS, MONTHS, pieces, take_name, write_padded};
use crate::parse::{full_year, take_number};
use crate::types::DATETIME;

// (instant, constant pattern, zone)
function!(format_joda, |_| Utf8View, |args| {
    let (instants, parts, name, zone) =
        (args.moments(0)?, parts(args.text(1)?.at(0))?, args.text(2)?.at(0), zone(args, 2)?);
    args.map_texts(|row, out| {
        let local = wall_clock(instants.at(row), zone);
        let Some((local, at)) = local.zip(local.and_then(from_micros)) else { return Ok(false) };
        let offset_minutes = (local - instants.at(row)) / MICROS_PER_SECOND / 60;
        parts.iter().for_each(|part| write(*part, at, (offset_minutes, name), out));
        check_length("format_datetime", out.len())
    })
});

// (text, constant pattern, zone): an instant.
function!(parse_joda, |_| DATETIME, |args| parse(args, &[parts(args.text(1)?.at(0))?]));

// The same, for a pattern of MySQL's.
function!(parse_joda_percent, |_| DATETIME, |args| parse(args, &[percent_parts(args.text(1)?.at(0))?]));

// (text, whether it may have a time, zone): an instant. An offset must be that of the zone.
function!(parse_iso8601, |_| DATETIME, |args| {
    let dates = ["yyyy-MM-dd", "xxxx-'W'ww-e", "xxxx-'W'ww", "yyyy-MM", "yyyy-DDD", "yyyy"];
    let times = ["'T'HH:mm:ss.SSSSSSSSS", "'T'HH:mm:ss", "'T'HH:mm", "'T'HH"];
    let has_time = arrow::array::AsArray::as_boolean(&args.arrays[1]).value(0);
    let timed =
        times.iter().filter(|_| has_time).flat_map(|time| ["", "ZZ"].map(|zone| format!("yyyy-MM-dd{time}{zone}")));
    parse(args, &timed.chain(dates.map(String::from)).map(|pattern| parts(&pattern)).collect::<Result<Vec<_>>>()?)
});

#[derive(Clone, Copy)]
enum Part {
    Literal(char),
    /// A letter of the pattern, and how often it is repeated.
    Field(char, usize),
}

fn parts(pattern: &str) -> Result<Vec<Part>> {
    let (mut parts, mut characters, mut is_quoted) = (Vec::new(), pattern.chars().peekable(), false);
    while let Some(next) = characters.next() {
        match next {
            '\'' if characters.next_if_eq(&'\'').is_none() => is_quoted = !is_quoted,
            _ if is_quoted || !next.is_ascii_alphabetic() => parts.push(Part::Literal(next)),
            _ if "yYxwMdDEeaHhKkmsSZ".contains(next) => {
                parts.push(Part::Field(next, 1 + std::iter::from_fn(|| characters.next_if_eq(&next)).count()));
            }
            _ => return not_impl_err!("the letter {next} in the pattern of a time; put text in quotes"),
        }
    }
    Ok(parts)
}

fn percent_parts(pattern: &str) -> Result<Vec<Part>> {
    let mut all = Vec::new();
    for (is_field, letter) in pieces(pattern) {
        let same = match letter {
            _ if !is_field => None,
            'D' | 'U' | 'u' | 'V' | 'w' | 'X' => return not_impl_err!("%{letter} in the pattern of a time"),
            _ => {
                "aEEE bMMM cM ddd ed fSSSSSSSSS HHH hhh Ihh imm jDDD kH lh MMMMM mMM pa rhh:mm:ss_a Sss sss THH:mm:ss \
                  vww WEEEE xxxxx Yyyyy yyy"
                    .split(' ')
                    .find_map(|pair| pair.strip_prefix(letter))
            }
        };
        all.extend(same.map_or(Ok(vec![Part::Literal(letter)]), |same| parts(&same.replace('_', " ")))?);
    }
    Ok(all)
}

fn write(part: Part, at: NaiveDateTime, (offset_minutes, zone): (i64, &str), out: &mut String) {
    let (letter, count) = match part {
        Part::Literal(character) => return out.push(character),
        Part::Field(letter, count) => (letter, count),
    };
    let name = |name: &'static str| if count > 3 { name } else { &name[..3] };
    let year = |year: i32| if count == 2 { year.unsigned_abs() % 100 } else { year.unsigned_abs() };
    let number = match letter {
        'M' if count > 2 => return out.push_str(name(MONTHS[at.month0() as usize])),
        'E' => return out.push_str(name(DAYS[at.weekday().num_days_from_monday() as usize])),
        'a' => return out.push_str(if at.hour12().0 { "PM" } else { "AM" }),
        'Z' if count > 2 => return out.push_str(zone),
        'Z' => {
            let (sign, minutes) = (if offset_minutes < 0 { '-' } else { '+' }, offset_minutes.abs());
            _ = write!(out, "{sign}{:02}{}{:02}", minutes / 60, &":"[..count - 1], minutes % 60);
            return;
        }
        'S' => {
            let millis = [100_000_000, 10_000_000, 1_000_000].map(|unit| at.nanosecond() / unit % 10);
            let digits = millis.into_iter().chain(std::iter::repeat(0)).take(count);
            return out.extend(digits.filter_map(|digit| char::from_digit(digit, 10)));
        }
        'y' | 'Y' => year(at.year()),
        'x' => year(at.iso_week().year()),
        'w' => at.iso_week().week(),
        'M' => at.month(),
        'd' => at.day(),
        'D' => at.ordinal(),
        'e' => at.weekday().number_from_monday(),
        'H' => at.hour(),
        'h' => at.hour12().1,
        'K' => at.hour() % 12,
        'k' => (at.hour() + 23) % 24 + 1,
        'm' => at.minute(),
        _ => at.second(),
    };
    _ = write_padded(number, count, out);
}

/// By the first of the patterns that fits.
fn parse(args: &Arguments, patterns: &[Vec<Part>]) -> Result<arrow::array::ArrayRef> {
    let (texts, zone) = (args.text(0)?, zone(args, 2)?);
    args.map::<TimestampMicrosecondType>(|row| {
        let text = texts.at(row);
        let read =
            patterns.iter().find_map(|parts| Fields::read(text, parts)).and_then(|all| Some((all.local()?, all)));
        let (local, fields) = read.ok_or_else(|| exec_datafusion_err!("'{text:.60}' is not a time in that format"))?;
        let Some(offset) = fields.offset_minutes.map(|minutes| minutes * 60 * MICROS_PER_SECOND) else {
            let at = instant(local, zone).filter(|at| wall_clock(*at, zone) == Some(local));
            return in_range(Some(at.ok_or_else(|| exec_datafusion_err!("the clocks skip the time '{text:.60}'"))?));
        };
        match wall_clock(local - offset, zone) == Some(local) {
            true => in_range(Some(local - offset)),
            false => not_impl_err!("a column of text with its own time zones, as in '{text:.60}'"),
        }
    })
}

#[derive(Default, Clone, Copy)]
struct Fields {
    year: Option<u32>,
    month: Option<u32>,
    day: Option<u32>,
    day_of_year: Option<u32>,
    week: Option<u32>,
    weekday: Option<u32>,
    hour: u32,
    is_afternoon: bool,
    minute: u32,
    second: u32,
    millis: u32,
    offset_minutes: Option<i64>,
}

impl Fields {
    fn read(mut text: &str, parts: &[Part]) -> Option<Self> {
        let (mut fields, text) = (Self::default(), &mut text);
        for part in parts {
            match *part {
                Part::Literal(wanted) => {
                    *text = text.strip_prefix(|found: char| found.eq_ignore_ascii_case(&wanted))?
                }
                Part::Field(letter, count) => fields.read_field(text, letter, count)?,
            }
        }
        text.is_empty().then_some(fields)
    }

    fn read_field(&mut self, text: &mut &str, letter: char, count: usize) -> Option<()> {
        let name = |text: &mut &str, names| take_name(text, names, false).or_else(|| take_name(text, names, true));
        let length = text.len();
        match letter {
            'y' | 'Y' | 'x' if count == 2 => self.year = Some(full_year(take_number(text, 2)?)),
            'y' | 'Y' | 'x' => self.year = Some(take_number(text, 4)?),
            'M' if count > 2 => self.month = Some(name(text, &MONTHS[..])? + 1),
            'M' => self.month = Some(take_number(text, 2)?),
            'd' => self.day = Some(take_number(text, 2)?),
            'D' => self.day_of_year = Some(take_number(text, 3)?),
            'w' => self.week = Some(take_number(text, 2)?),
            'E' => self.weekday = Some(name(text, &DAYS[..])?),
            'e' => self.weekday = Some(take_number(text, 1)?.checked_sub(1)?),
            'a' => self.is_afternoon = take_name(text, &["AM", "PM"], false)? == 1,
            'H' => self.hour = take_number(text, 2)?,
            'h' => self.hour = take_number(text, 2).filter(|hour| (1..=12).contains(hour))? % 12,
            'K' => self.hour = take_number(text, 2).filter(|hour| *hour < 12)?,
            'k' => self.hour = take_number(text, 2).filter(|hour| (1..=24).contains(hour))? % 24,
            'm' => self.minute = take_number(text, 2)?,
            's' => self.second = take_number(text, 2)?,
            'S' => {
                self.millis =
                    take_number(text, count.min(9))? * 10_u32.pow(9 - (length - text.len()) as u32) / 1_000_000
            }
            _ => {
                let (sign, rest) = text.split_at_checked(1)?;
                *text = rest;
                let sign = [("Z", 0), ("+", 1), ("-", -1)].into_iter().find(|known| known.0 == sign)?.1;
                let hours = if sign == 0 { 0 } else { take_number(text, 2)? };
                *text = text.strip_prefix(':').unwrap_or(text);
                self.offset_minutes = Some(sign * i64::from(hours * 60 + take_number(text, 2).unwrap_or(0)));
            }
        }
        Some(())
    }

    fn local(&self) -> Option<i64> {
        let year = self.year.unwrap_or(1970) as i32;
        let weekday = |days: u32| Weekday::try_from(days as u8).ok();
        let date = match (self.week, self.day_of_year) {
            (Some(week), _) => NaiveDate::from_isoywd_opt(year, week, weekday(self.weekday.unwrap_or(0))?)?,
            (_, Some(day)) => NaiveDate::from_yo_opt(year, day)?,
            _ => NaiveDate::from_ymd_opt(year, self.month.unwrap_or(1), self.day.unwrap_or(1))?,
        };
        // The name of a day moves the date within its week.
        let in_week = |day| NaiveDate::from_isoywd_opt(date.iso_week().year(), date.iso_week().week(), weekday(day)?);
        let date = self.weekday.map_or(Some(date), in_week)?;
        let hour = self.hour + if self.is_afternoon && self.hour < 12 { 12 } else { 0 };
        date.and_hms_milli_opt(hour, self.minute, self.second, self.millis).map(to_micros)
    }
}
