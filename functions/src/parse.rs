//! Reads values from text. Surrounding white space is allowed; anything else that is left over gives `None`.

use chrono::{Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, TimeZone};

use crate::types::{MAX_PRECISION, power_of_ten};

/// A number in decimal notation, with an optional sign, point and exponent.
pub struct Digits<'a> {
    negative: bool,
    whole: &'a str,
    fraction: &'a str,
    exponent: i64,
}

impl<'a> Digits<'a> {
    pub fn read(text: &'a str) -> Option<Self> {
        let text = text.trim_ascii();
        let (mantissa, exponent) = match text.split_once(['e', 'E']) {
            Some((mantissa, exponent)) => (mantissa, exponent.parse::<i32>().ok()?),
            None => (text, 0),
        };
        let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let digits = Self { negative: mantissa.starts_with('-'), whole, fraction, exponent: exponent.into() };
        (whole.len() + fraction.len() > 0 && digits.all().all(|digit| digit.is_ascii_digit())).then_some(digits)
    }

    fn all(&self) -> impl Iterator<Item = u8> {
        self.whole.bytes().chain(self.fraction.bytes())
    }

    /// The number times 10^`scale`, rounded half away from zero, and whether that is exact. `None` past 38 digits.
    pub fn unscaled(&self, scale: u8) -> Option<(i128, bool)> {
        let mut wanted = self.whole.len() as i64 + self.exponent + i64::from(scale);
        let (mut value, mut is_exact) = (0_i128, true);
        for digit in self.all().map(|digit| i128::from(digit - b'0')) {
            match wanted {
                1.. => value = value.checked_mul(10)?.checked_add(digit)?,
                0 => value = value.checked_add(i128::from(digit >= 5))?,
                _ => {}
            }
            is_exact &= wanted > 0 || digit == 0;
            wanted -= 1;
        }
        if wanted > 0 && value != 0 {
            value = value.checked_mul(10_i128.checked_pow(wanted.try_into().ok()?)?)?;
        }
        (value < power_of_ten(MAX_PRECISION)).then_some((if self.negative { -value } else { value }, is_exact))
    }
}

/// As numbers, so `1.50` equals `15e-1`.
impl PartialEq for Digits<'_> {
    fn eq(&self, other: &Self) -> bool {
        let normal = |digits: &Self| {
            let mut significant = Vec::from_iter(digits.all().skip_while(|digit| *digit == b'0'));
            let magnitude = significant.len() as i64 - digits.fraction.len() as i64 + digits.exponent;
            significant.truncate(significant.iter().rposition(|digit| *digit != b'0')? + 1);
            Some((digits.negative, magnitude, significant))
        };
        normal(self) == normal(other)
    }
}

pub fn boolean(text: &str) -> Option<bool> {
    let text = text.trim_ascii();
    let word = [("true", true), ("false", false)].into_iter().find(|(word, _)| text.eq_ignore_ascii_case(word));
    word.map(|(_, value)| value).or_else(|| text.parse::<i64>().ok().map(|number| number != 0))
}

/// A date and a time of day, as some text has them.
pub struct WrittenTime {
    pub wall_clock: NaiveDateTime,
    /// How far the zone that follows them is ahead of UTC.
    pub offset: Option<TimeDelta>,
    /// Whether a digit past the microsecond, other than 0, was dropped.
    pub is_cut: bool,
}

impl WrittenTime {
    /// Without an offset, it is taken to be in that zone already.
    pub fn in_zone(&self, zone: &impl TimeZone) -> Option<NaiveDateTime> {
        let Some(offset) = self.offset else { return Some(self.wall_clock) };
        let local = zone.from_utc_datetime(&(self.wall_clock - offset)).naive_local();
        (0..=9999).contains(&local.year()).then_some(local)
    }
}

/// A [`written_time`] that names no zone.
pub fn datetime(text: &str) -> Option<NaiveDateTime> {
    written_time(text).filter(|written| written.offset.is_none()).map(|written| written.wall_clock)
}

/// Whether it is a [`written_time`] whose meaning on a wall clock depends on that clock's zone.
pub fn is_instant(text: &str) -> bool {
    written_time(text).is_some_and(|written| written.offset.is_some())
}

/// `2024-01-02`, with an optional time after a space or `T`, or the digits alone as in `20240102030405`.
/// Any punctuation may separate the parts. A time may end with `Z`, `UTC` or an offset.
pub fn written_time(text: &str) -> Option<WrittenTime> {
    let mut rest = text.trim_ascii();
    let leading_digits = rest.bytes().take_while(u8::is_ascii_digit).count();
    let (year_digits, is_compact) = match leading_digits {
        8 | 14 => (4, true),
        6 | 12 => (2, true),
        2 | 4 => (leading_digits, false),
        _ => return None,
    };
    let year = take_number(&mut rest, year_digits)?;
    let year = if year_digits == 2 { full_year(year) } else { year };
    let mut parts = [0; 5];
    for (index, part) in parts.iter_mut().enumerate() {
        match index {
            // A date alone is no instant.
            2 if rest == "Z" => {
                rest = "";
                break;
            }
            2.. if rest.is_empty() => break,
            3.. if rest.starts_with(['Z', 'z', '+', '-', ' ']) => break,
            2 if is_compact => rest = rest.strip_prefix(['T', ' ']).unwrap_or(rest),
            2 => rest = rest.strip_prefix(['T', ' '])?.trim_ascii_start(),
            3.. if is_compact => rest = rest.strip_prefix(':').unwrap_or(rest),
            3.. => rest = rest.strip_prefix([':', '.'])?,
            _ if is_compact => {}
            _ => rest = rest.strip_prefix(|separator: char| separator.is_ascii_punctuation())?,
        }
        *part = take_number(&mut rest, 2)?;
    }
    let (mut micros, mut is_cut) = (0, false);
    if let Some(fraction) = rest.strip_prefix('.') {
        rest = fraction;
        micros = take_micros(&mut rest)?;
        rest = rest.trim_start_matches('0');
        is_cut = rest.starts_with(|digit: char| digit.is_ascii_digit());
        rest = rest.trim_start_matches(|digit: char| digit.is_ascii_digit());
    }
    let [month, day, hour, minute, second] = parts;
    let wall_clock =
        NaiveDate::from_ymd_opt(year as i32, month, day)?.and_hms_micro_opt(hour, minute, second, micros)?;
    let offset = if rest.is_empty() { None } else { Some(offset(rest.trim_ascii_start())?) };
    Some(WrittenTime { wall_clock, offset, is_cut })
}

/// `Z`, `UTC`, `+08`, `+0800` or `+08:00`.
fn offset(text: &str) -> Option<TimeDelta> {
    const MOST_MINUTES: u32 = 18 * 60;
    if matches!(text, "Z" | "z" | "UTC") {
        return Some(TimeDelta::zero());
    }
    let mut rest = text.strip_prefix(['+', '-'])?;
    let hours = take_number(&mut rest, 2)?;
    let minutes = match rest {
        "" => 0,
        _ => {
            rest = Some(rest.strip_prefix(':').unwrap_or(rest)).filter(|digits| digits.len() == 2)?;
            take_number(&mut rest, 2).filter(|minutes| *minutes < 60 && rest.is_empty())?
        }
    };
    let ahead = TimeDelta::minutes(Some(hours * 60 + minutes).filter(|all| *all <= MOST_MINUTES)?.into());
    Some(if text.starts_with('-') { -ahead } else { ahead })
}

/// `03:04`, `03:04:05` or `03:04:05.678`.
pub fn time(text: &str) -> Option<NaiveTime> {
    ["%H:%M:%S%.f", "%H:%M"].iter().find_map(|format| NaiveTime::parse_from_str(text.trim_ascii(), format).ok())
}

/// Two-digit years mean 1970 to 2069.
pub(crate) fn full_year(year: u32) -> u32 {
    year + if year < 70 { 2000 } else { 1900 }
}

/// Takes from one to `most_digits` digits off the front.
pub(crate) fn take_number(text: &mut &str, most_digits: usize) -> Option<u32> {
    let (digits, rest) = text.split_at(text.bytes().take(most_digits).take_while(u8::is_ascii_digit).count());
    *text = rest;
    digits.parse().ok()
}

/// Takes up to six digits that follow a decimal point.
pub(crate) fn take_micros(text: &mut &str) -> Option<u32> {
    let length = text.len();
    Some(take_number(text, 6)? * 10_u32.pow(6 - (length - text.len()) as u32))
}
