//! Casts as Trino has them: fractions are rounded, text is read strictly, and what is no value of the type is an error.

use std::io::Write;
use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Date32Type, Decimal128Type, Float32Type, Float64Type, Int64Type};
use arrow::datatypes::{Time64MicrosecondType, TimestampMicrosecondType};
use chrono::{NaiveDate, NaiveTime};
use datafusion::common::{Result, exec_err, not_impl_err};

use super::arithmetic::quotient;
use super::calendar::{MICROS_PER_DAY, MICROS_PER_SECOND, instant, midnight, wall_clock};
use super::kernel::Arguments;
use super::time::{in_range, zone};
use crate::cast::cast_array;
use crate::parse::{Digits, take_number};
use crate::text::{write_date, write_integer, write_plain_float, write_significand, write_time, write_value};
use crate::types::{DATETIME, TIME, decimal_shape, power_of_ten, type_name};

// (value [, digits after the second [, zone]]). From text to any plain type, and from a number to another.
// With a zone the result is an instant, and the text must not name another zone.
function_to!(rounding_cast_or_null, convert);
function_to!(rounding_cast, |args| {
    let results = convert(args)?;
    let has_failed = results.null_count() > args.nulls.as_ref().map_or(0, |nulls| nulls.null_count());
    let Some(row) = (0..args.rows).take_while(|_| has_failed).find(|&row| args.is_valid(row) && results.is_null(row))
    else {
        return Ok(results);
    };
    let mut value = Vec::new();
    write_value(&args.arrays[0], row, &mut value);
    let (value, to) = (String::from_utf8_lossy(&value), type_name(&args.result_type));
    exec_err!("cannot cast '{value:.40}' to {to}: it overflows, or is no such value; TRY_CAST gives NULL instead")
});

fn convert(args: &Arguments) -> Result<ArrayRef> {
    let (from, to) = (args.arrays[0].data_type(), &args.result_type);
    let narrowed = |numbers: ArrayRef| Ok(arrow::compute::cast(&numbers, to)?);
    match (from, to) {
        (Utf8View, _) if to.is_integer() => narrowed(read::<Int64Type>(args, |text| text.parse().ok())?),
        (Utf8View, Float64) => read::<Float64Type>(args, |text| java_float(text)?.parse().ok()),
        (Utf8View, Float32) => read::<Float32Type>(args, |text| java_float(text)?.parse().ok()),
        (Utf8View, Decimal128(..)) => {
            read::<Decimal128Type>(args, |text| unscaled(text, to).filter(|_| text.len() == text.trim_ascii().len()))
        }
        (Utf8View, Boolean) => {
            let texts = args.text(0)?;
            let is = |row, words: [&str; 3]| words.iter().any(|word| word.eq_ignore_ascii_case(texts.at(row)));
            let truth = |row| is(row, ["true", "t", "1"]).then_some(true);
            args.map_optional_booleans(|row| Ok(truth(row).or_else(|| is(row, ["false", "f", "0"]).then_some(false))))
        }
        (Utf8View, Date32) => read::<Date32Type>(args, |text| {
            let mut rest = text.trim_ascii();
            take_date(&mut rest).filter(|_| rest.is_empty()).map(|date| date.to_epoch_days())
        }),
        (Utf8View, Time64(_)) => {
            let digits = args.integers(1)?.at(0);
            read::<Time64MicrosecondType>(args, |text| {
                let time = WrittenTime::of_day(text).filter(|time| time.zone.is_empty())?;
                Some(time.rounded(digits) % MICROS_PER_DAY)
            })
        }
        (Utf8View, _) => read_timestamps(args),
        // Dividing by a power of ten is exact while a double holds both numbers.
        (Decimal128(_, ..=22), Float64)
            if args
                .values::<Decimal128Type>(0, from)?
                .as_slice()
                .iter()
                .all(|value| value.unsigned_abs() < 1 << 53) =>
        {
            narrowed(Arc::clone(&args.arrays[0]))
        }
        (Float64, Decimal128(precision, scale @ ..=22)) => {
            let (values, factor, bound) =
                (args.doubles(0)?, power_of_ten(*scale as u8) as f64, power_of_ten(*precision));
            args.map::<Decimal128Type>(|row| match shortest_digits_rounded(values.at(row), factor) {
                Some(rounded) => Ok(Some(rounded.into()).filter(|rounded: &i128| rounded.abs() < bound)),
                None if !values.at(row).is_finite() => Ok(None),
                None => {
                    let mut digits = Vec::new();
                    let exponent = write_significand(values.at(row), &mut digits);
                    Ok(unscaled(&format!("{}e{exponent}", digits.escape_ascii()), to))
                }
            })
        }
        (Float32 | Float64, Decimal128(..)) | (Decimal128(..), Float32 | Float64) => {
            let texts = cast_array(&args.arrays[0], &Utf8View)?;
            convert(&Arguments { arrays: vec![texts], nulls: args.nulls.clone(), result_type: to.clone(), ..*args })
        }
        (Float32 | Float64, _) => {
            let (values, bound) = (args.doubles(0)?, -(i64::MIN as f64));
            let whole = |row| Some(values.at(row).round()).filter(|whole| (-bound..bound).contains(whole));
            narrowed(args.map::<Int64Type>(|row| Ok(whole(row).map(|whole| whole as i64)))?)
        }
        (Decimal128(_, scale), _) if to.is_integer() => {
            let (values, unit) = (args.values::<Decimal128Type>(0, from)?, power_of_ten(*scale as u8));
            let whole = |value: i128| quotient(value + unit / 2 * value.signum(), unit);
            narrowed(args.map::<Int64Type>(|row| Ok(whole(values.at(row)).try_into().ok()))?)
        }
        _ => narrowed(Arc::clone(&args.arrays[0])),
    }
}

/// Rounds `value * factor` as its shortest decimal digits would be, if that has under 15 digits. A halfway point of
/// so few digits is the shortest form of the double nearest to it, so comparing the two doubles decides.
fn shortest_digits_rounded(value: f64, factor: f64) -> Option<i64> {
    let below = Some(value.abs() * factor).filter(|scaled| *scaled < 1e14)? as i64;
    let size = below + i64::from(value.abs() >= (below as f64 + 0.5) / factor);
    Some(if value < 0.0 { -size } else { size })
}

fn read<T: ArrowPrimitiveType>(args: &Arguments, parse: impl Fn(&str) -> Option<T::Native>) -> Result<ArrayRef> {
    let texts = args.text(0)?;
    args.map::<T>(|row| Ok(parse(texts.at(row))))
}

/// The part of the text that Rust reads as Java reads the whole.
fn java_float(text: &str) -> Option<&str> {
    let text = text.trim_ascii();
    match text.strip_prefix(['+', '-']).unwrap_or(text) {
        "NaN" => Some("NaN"),
        "Infinity" => Some(text),
        digits if digits.starts_with(char::is_alphabetic) => None,
        _ => Some(text.strip_suffix(['d', 'D', 'f', 'F']).unwrap_or(text)),
    }
}

fn unscaled(text: &str, to: &DataType) -> Option<i128> {
    let (precision, scale) = decimal_shape(to)?;
    Some(Digits::read(text)?.unscaled(scale)?.0).filter(|unscaled| unscaled.abs() < power_of_ten(precision))
}

fn read_timestamps(args: &Arguments) -> Result<ArrayRef> {
    let (texts, digits) = (args.text(0)?, args.integers(1)?.at(0));
    let zoned = (args.arrays.len() > 2).then(|| args.text(2).and_then(|name| Ok((name.at(0), zone(args, 2)?))));
    let zoned = zoned.transpose()?;
    args.map::<TimestampMicrosecondType>(|row| match (WrittenTime::read(texts.at(row)), zoned) {
        (Some(time), None) if time.zone.is_empty() || time.has_known_zone() => in_range(Some(time.rounded(digits))),
        (Some(time), Some((name, zone))) if time.zone.is_empty() || time.zone == name => {
            in_range(instant(time.rounded(digits), zone))
        }
        (Some(time), Some(_)) if time.has_known_zone() => {
            not_impl_err!("a column of text with its own time zones, as in '{:.50}'", texts.at(row))
        }
        _ => Ok(None),
    })
}

fn take_date(text: &mut &str) -> Option<NaiveDate> {
    let year = take_number(text, 4)?;
    let mut part = || {
        *text = text.strip_prefix('-')?;
        take_number(text, 2)
    };
    NaiveDate::from_ymd_opt(year as i32, part()?, part()?)
}

/// `2024-01-02 03:04:05.678 zone`, of which all after the date is optional.
pub struct WrittenTime<'a> {
    /// In whole seconds.
    micros: i64,
    pub fraction: &'a str,
    pub zone: &'a str,
}

impl<'a> WrittenTime<'a> {
    pub fn read(text: &'a str) -> Option<Self> {
        let mut rest = text.trim_ascii();
        let day = midnight(take_date(&mut rest)?);
        match rest.strip_prefix(' ').filter(|time| time.starts_with(|first: char| first.is_ascii_digit())) {
            Some(time) => Self::of_day(time).map(|time| Self { micros: day + time.micros, ..time }),
            None => Some(Self { micros: day, fraction: "", zone: rest.trim_ascii() }),
        }
    }

    pub fn of_day(text: &'a str) -> Option<Self> {
        let (mut rest, mut parts, mut fraction) = (text.trim_ascii(), [0; 3], "");
        parts[0] = take_number(&mut rest, 2)?;
        for part in &mut parts[1..] {
            if let Some(after) = rest.strip_prefix(':') {
                rest = after;
                *part = take_number(&mut rest, 2)?;
            }
        }
        if let Some(after) = rest.strip_prefix('.') {
            (fraction, rest) = after.split_at(after.bytes().take_while(u8::is_ascii_digit).count());
        }
        let time = NaiveTime::from_hms_opt(parts[0], parts[1], parts[2])?;
        Some(Self { micros: (time - NaiveTime::MIN).num_microseconds()?, fraction, zone: rest.trim_ascii() })
    }

    fn has_known_zone(&self) -> bool {
        self.zone == "Z" || self.zone.parse::<timezone::Tz>().is_ok()
    }

    /// In microseconds, with at most six `digits` after the second.
    pub fn rounded(&self, digits: i64) -> i64 {
        let written = self.fraction.bytes().chain(std::iter::repeat(b'0')).take(digits as usize + 1);
        let tenths = written.fold(0, |number, digit| number * 10 + i64::from(digit - b'0'));
        self.micros + (tenths + 5) / 10 * 10_i64.pow(6 - digits as u32)
    }
}

// (timestamp or time, digits after the second): halves are rounded up.
function!(round_time, |types| types[0].clone(), |args| {
    let unit = 10_i64.pow(6 - args.integers(1)?.at(0) as u32);
    let round = |micros: i64| micros.wrapping_add(unit / 2).div_euclid(unit).wrapping_mul(unit);
    Ok(match args.arrays[0].as_primitive_opt::<Time64MicrosecondType>() {
        Some(times) => Arc::new(times.unary::<_, Time64MicrosecondType>(|time| round(time) % MICROS_PER_DAY)),
        None => args.moments(0).and_then(|at| args.map_all::<TimestampMicrosecondType>(|row| round(at.at(row))))?,
    })
});

// (instant, zone), and the reverse.
function!(local_time, |_| DATETIME, |args| {
    let (instants, zone) = (args.moments(0)?, zone(args, 1)?);
    args.map::<TimestampMicrosecondType>(|row| in_range(wall_clock(instants.at(row), zone)))
});
function!(instant_at, |_| DATETIME, |args| {
    let (moments, zone) = (args.moments(0)?, zone(args, 1)?);
    args.map::<TimestampMicrosecondType>(|row| in_range(instant(moments.at(row), zone)))
});

// (timestamp or time, digits after the second)
function!(time_text, |_| Utf8View, |args| {
    let (is_time, digits) = (*args.arrays[0].data_type() == TIME, args.integers(1)?.at(0) as usize);
    let micros = if is_time { args.values::<Time64MicrosecondType>(0, &TIME)? } else { args.moments(0)? };
    ascii_texts(args, |row, out| {
        let (micros, fraction) = (micros.at(row), micros.at(row).rem_euclid(MICROS_PER_SECOND));
        if !is_time {
            write_date(micros.div_euclid(MICROS_PER_DAY) as i32, out);
            out.push(b' ');
        }
        write_time(micros.rem_euclid(MICROS_PER_DAY) - fraction, out);
        out.extend((digits > 0).then_some(b'.'));
        out.extend(&itoa::Buffer::new().format(MICROS_PER_SECOND + fraction).as_bytes()[1..=digits]);
    })
});

// (double or float, whether numbers from 0.001 to ten million have no exponent): the shortest digits, as in `1.5E3`.
// A float that must have an exponent is being cast, for which Trino rounds those to seven.
function!(java_float_text, |_| Utf8View, |args| {
    let (values, is_float) = (args.doubles(0)?, *args.arrays[0].data_type() == Float32);
    let may_be_plain = args.arrays[1].as_boolean().value(0);
    ascii_texts(args, |row, out| {
        write_java_float(values.at(row), is_float, may_be_plain, out);
        if is_float && !may_be_plain && values.at(row).is_finite() {
            let shortest: f64 = String::from_utf8_lossy(out).parse().unwrap_or_default();
            out.clear();
            write_java_float(format!("{shortest:.6e}").parse().unwrap_or(shortest), false, false, out);
        }
    })
});

pub(super) fn write_java_float(value: f64, is_float: bool, may_be_plain: bool, out: &mut Vec<u8>) {
    let is_plain = may_be_plain && (value == 0.0 || (1e-3..1e7).contains(&value.abs()));
    match (is_plain, is_float) {
        _ if value.is_nan() => out.extend(b"NaN"),
        _ if value.is_infinite() => _ = write!(out, "{}Infinity", if value < 0.0 { "-" } else { "" }),
        (true, true) => write_plain_float(value as f32, out),
        (true, false) => write_plain_float(value, out),
        // Java writes two digits at least, and so near zero the second need not be 0.
        (false, true) if value != 0.0 && value.abs() < 1e-43 => _ = write!(out, "{value:.1E}"),
        (false, false) if value != 0.0 && value.abs() < 1e-322 => _ = write!(out, "{value:.1E}"),
        (false, _) => {
            let exponent = if is_float { write_significand(value as f32, out) } else { write_significand(value, out) };
            out.push(b'E');
            write_integer(exponent, out);
        }
    }
    if value.is_finite() && !out.contains(&b'.') && (is_plain || value != 0.0) {
        let end = out.iter().position(|byte| *byte == b'E').unwrap_or(out.len());
        out.splice(end..end, *b".0");
    }
}

// Of milliseconds: `1 02:03:04.000`.
function!(day_interval_text, |_| Utf8View, |args| {
    let spans = args.integers(0)?;
    ascii_texts(args, |row, out| {
        let (sign, millis) = (if spans.at(row) < 0 { "-" } else { "" }, spans.at(row).unsigned_abs());
        _ = write!(out, "{sign}{} ", millis / 86_400_000);
        write_time((millis / 1000 % 86_400) as i64 * MICROS_PER_SECOND, out);
        _ = write!(out, ".{:03}", millis % 1000);
    })
});

// Of months: `1-2`.
function!(month_interval_text, |_| Utf8View, |args| {
    let spans = args.integers(0)?;
    ascii_texts(args, |row, out| {
        let (sign, months) = (if spans.at(row) < 0 { "-" } else { "" }, spans.at(row).unsigned_abs());
        _ = write!(out, "{sign}{}-{}", months / 12, months % 12);
    })
});

/// Checks all the bytes for UTF-8 at once.
fn ascii_texts(args: &Arguments, write: impl Fn(usize, &mut Vec<u8>)) -> Result<ArrayRef> {
    let (mut all, mut bytes) = (BinaryBuilder::with_capacity(args.rows, 32 * args.rows), Vec::new());
    for row in 0..args.rows {
        bytes.clear();
        args.is_valid(row).then(|| write(row, &mut bytes));
        all.append_option(args.is_valid(row).then_some(&bytes));
    }
    Ok(Arc::new(StringViewArray::from(&StringArray::try_from_binary(all.finish())?)))
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_double_is_rounded_as_its_text_is() {
        let mut random = rand::rngs::StdRng::seed_from_u64(7);
        for _ in 0..20_000 {
            let (scale, digits) = (random.random_range(0..12), random.random_range(0..13));
            let halfway = format!("{}5e-{}", random.random_range(-(10_i64.pow(digits))..10_i64.pow(digits)), scale + 1);
            let halfway: f64 = halfway.parse().unwrap();
            for value in [halfway, halfway.next_up(), halfway.next_down(), halfway * 1.1] {
                let rounded = shortest_digits_rounded(value, power_of_ten(scale) as f64).map(i128::from);
                assert_eq!(rounded, unscaled(&value.to_string(), &Decimal128(38, scale as i8)), "{value} to {scale}");
            }
        }
    }
}
