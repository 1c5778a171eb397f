//! Exact division in which a zero divisor is an error, bases, and checks of arguments.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType::{Int64, Utf8View};
use arrow::datatypes::{Decimal128Type, Int64Type};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};

use super::division::RoundedDivision;
use super::kernel::Arguments;
use crate::types::{decimal, decimal_shape, overflow, power_of_ten};

function!(strict_quotient, |_| Int64, |args| divide_integers(args, i64::checked_div));
function!(strict_remainder, |_| Int64, |args| divide_integers(args, |a, b| Some(a.wrapping_rem(b))));

// The number, or NULL for zero.
function!(unless_zero, |types| types[0].clone(), |args| {
    let zero = datafusion::common::ScalarValue::new_zero(&args.result_type)?.to_scalar()?;
    Ok(arrow::compute::nullif(&args.arrays[0], &arrow::compute::kernels::cmp::eq(&args.arrays[0], &zero)?)?)
});

fn by_zero() -> DataFusionError {
    exec_datafusion_err!("division by zero; write nullif(divisor, 0) to get NULL")
}

fn divide_integers(args: &Arguments, divide: impl Fn(i64, i64) -> Option<i64>) -> Result<ArrayRef> {
    let (dividends, divisors) = (args.integers(0)?, args.integers(1)?);
    args.map::<Int64Type>(|row| match divisors.at(row) {
        0 => Err(by_zero()),
        divisor => divide(dividends.at(row), divisor).map(Some).ok_or_else(|| overflow("division", &Int64)),
    })
}

// Of exact numbers, rounded half away from zero to a decimal with at least the dividend's scale.
function_to!(strict_decimal_quotient, |args| {
    let shape = |index: usize| decimal_shape(args.arrays[index].data_type()).unwrap_or_default();
    let ((p, s), (q, t), (precision, scale)) =
        (shape(0), shape(1), decimal_shape(&args.result_type).unwrap_or_default());
    let dividends = args.values::<Decimal128Type>(0, &decimal(p - s, s))?;
    let divisors = args.values::<Decimal128Type>(1, &decimal(q - t, t))?;
    let (division, bound) = (RoundedDivision::new((p, q), scale - s + t), power_of_ten(precision));
    if let Some(quotients) = division.of_small(args, (&dividends, &divisors)) {
        return Ok(quotients);
    }
    args.map::<Decimal128Type>(|row| {
        let divisor = Some(divisors.at(row)).filter(|divisor| *divisor != 0).ok_or_else(by_zero)?;
        let quotient = division.of(dividends.at(row), divisor).filter(|quotient| quotient.abs() < bound);
        quotient.map(Some).ok_or_else(|| overflow("division", &args.result_type))
    })
});

// (message, whether it is wrong, value): the value, and an error for a row in which it is wrong.
function!(unless, strict_in = 1, |types| types[2].clone(), |args| {
    let is_wrong = args.arrays[1].as_boolean();
    match (0..is_wrong.len()).any(|row| is_wrong.is_valid(row) && is_wrong.value(row)) {
        true => exec_err!("{}", args.text(0)?.at(0)),
        false => args.column(2),
    }
});

// (message, whether there is to be a value, value): the value, and an error for a row that lacks one.
function!(unless_lost, strict_in = 1, |types| types[2].clone(), |args| {
    let (is_needed, values) = (args.column(1)?, args.column(2)?);
    match (0..args.rows).any(|row| values.is_null(row) && is_needed.as_boolean().value(row)) {
        true => exec_err!("{}", args.text(0)?.at(0)),
        false => Ok(values),
    }
});

// (integer, base from 2 to 36): in lower case, with a sign.
function!(to_base, |_| Utf8View, |args| {
    let (numbers, bases) = (args.integers(0)?, args.integers(1)?);
    args.map_texts(|row, out| {
        out.extend((numbers.at(row) < 0).then_some('-'));
        write_digits(numbers.at(row).unsigned_abs(), base(bases.at(row))?, out);
        Ok(true)
    })
});

function!(from_base, |_| Int64, |args| {
    let (texts, bases) = (args.text(0)?, args.integers(1)?);
    args.map::<Int64Type>(|row| match i64::from_str_radix(texts.at(row), base(bases.at(row))?) {
        Ok(number) => Ok(Some(number)),
        Err(_) => exec_err!("'{:.40}' is not a BIGINT in base {}", texts.at(row), bases.at(row)),
    })
});

// (text, base, base): as MySQL's CONV. It reads the leading digits, and a negative base means a signed number.
function!(convert_base, |_| Utf8View, |args| {
    let (texts, sources, targets) = (args.text(0)?, args.integers(1)?, args.integers(2)?);
    args.map_texts(|row, out| {
        let [source, target] = [&sources, &targets].map(|bases| base(bases.at(row).saturating_abs()).ok());
        let (Some(source), Some(target), text) = (source, target, texts.at(row).trim_ascii()) else { return Ok(false) };
        let digits = text.strip_prefix(['-', '+']).unwrap_or(text).chars().map_while(|digit| digit.to_digit(source));
        let size = digits.fold(0_u64, |size, digit| size.saturating_mul(source.into()).saturating_add(digit.into()));
        let size =
            if sources.at(row) < 0 { size.min(i64::MAX as u64 + u64::from(text.starts_with('-'))) } else { size };
        let bits = if text.starts_with('-') { size.wrapping_neg() } else { size };
        let is_negative = targets.at(row) < 0 && (bits as i64) < 0;
        out.extend(is_negative.then_some('-'));
        write_digits(if is_negative { bits.wrapping_neg() } else { bits }, target, out);
        out.make_ascii_uppercase();
        Ok(true)
    })
});

fn base(base: i64) -> Result<u32> {
    if (2..=36).contains(&base) { Ok(base as u32) } else { exec_err!("a base must be from 2 to 36, not {base}") }
}

fn write_digits(mut number: u64, base: u32, out: &mut String) {
    let (mut digits, base) = ([0; u64::BITS as usize], u64::from(base));
    let mut start = digits.len();
    while number > 0 || start == digits.len() {
        let rest = if base.is_power_of_two() { number >> base.trailing_zeros() } else { number / base };
        start -= 1;
        (digits[start], number) = (b"0123456789abcdefghijklmnopqrstuvwxyz"[(number - rest * base) as usize], rest);
    }
    digits[start..].iter().for_each(|digit| out.push(char::from(digit & 0x7F)));
}

// The microseconds of a timestamp or a time, or the days of a date, and back.
function_to!(reinterpret, |args| {
    let data = args.arrays[0].to_data().into_builder().data_type(args.result_type.clone()).build()?;
    Ok(arrow::array::make_array(data))
});
