//! Mathematics. An argument outside a function's domain gives NULL.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::datatypes::DataType::{self, Float64, Int8, Int64};
use arrow::datatypes::{Decimal128Type, Float64Type, Int8Type, Int64Type};
use datafusion::common::Result;

use super::arithmetic::{product, quotient};
use super::division::by_units;
use super::kernel::Arguments;
use crate::cast::cast_array;
use crate::types::{MAX_PRECISION, decimal, decimal_shape, overflow, power_of_ten};

// Of a BIGINT, a decimal or a double.
function!(abs, |types| types[0].clone(), |args| change_sign(args, |is_negative| is_negative));
function!(negate, |types| types[0].clone(), |args| change_sign(args, |_| true));

function!(sign, |_| Int8, |args| {
    if let Some(numbers) = args.arrays[0].as_primitive_opt::<Int64Type>() {
        return Ok(Arc::new(crate::vectorised!(numbers.unary::<_, Int8Type>(|number| number.signum() as i8))));
    }
    let values = args.doubles(0)?;
    args.map::<Int8Type>(|row| Ok(values.at(row).partial_cmp(&0.0).map(|order| order as i8)))
});

// (decimal or double, places): the result keeps the scale. Halves round away from zero.
function!(round, rounded_type, |args| to_places(args, f64::round, |sign, is_half| sign * i8::from(is_half)));
function!(truncate, rounded_type, |args| to_places(args, f64::trunc, |_, _| 0));
function!(floor, rounded_type, |args| to_places(args, f64::floor, |sign, _| sign.min(0)));
function!(ceil, rounded_type, |args| to_places(args, f64::ceil, |sign, _| sign.max(0)));

function!(sqrt, |_| Float64, |args| of_one(args, f64::sqrt));
function!(cbrt, |_| Float64, |args| of_one(args, f64::cbrt));
function!(exp, |_| Float64, |args| of_one(args, f64::exp));
function!(ln, |_| Float64, |args| of_one(args, |x| positive(x).ln()));
function!(log2, |_| Float64, |args| of_one(args, |x| positive(x).log2()));
function!(log10, |_| Float64, |args| of_one(args, |x| positive(x).log10()));
function!(sin, |_| Float64, |args| of_one(args, f64::sin));
function!(cos, |_| Float64, |args| of_one(args, f64::cos));
function!(tan, |_| Float64, |args| of_one(args, f64::tan));
function!(asin, |_| Float64, |args| of_one(args, f64::asin));
function!(acos, |_| Float64, |args| of_one(args, f64::acos));
function!(atan, |_| Float64, |args| of_one(args, f64::atan));
function!(degrees, |_| Float64, |args| of_one(args, f64::to_degrees));
function!(radians, |_| Float64, |args| of_one(args, f64::to_radians));
function!(atan2, |_| Float64, |args| of_two(args, f64::atan2));
function!(power, |_| Float64, |args| of_two(args, |x, y| if x == 0.0 && y < 0.0 { f64::NAN } else { x.powf(y) }));

// (base, value)
function!(logarithm, |_| Float64, |args| {
    of_two(args, |base, x| if base == 1.0 { f64::NAN } else { positive(x).log(positive(base)) })
});

fn positive(x: f64) -> f64 {
    if x > 0.0 { x } else { f64::NAN }
}

fn of_one(args: &Arguments, compute: impl Fn(f64) -> f64) -> Result<ArrayRef> {
    let values = args.doubles(0)?;
    args.map::<Float64Type>(|row| finite(compute(values.at(row))))
}

fn of_two(args: &Arguments, compute: impl Fn(f64, f64) -> f64) -> Result<ArrayRef> {
    let (first, second) = (args.doubles(0)?, args.doubles(1)?);
    args.map::<Float64Type>(|row| finite(compute(first.at(row), second.at(row))))
}

fn finite(result: f64) -> Result<Option<f64>> {
    if result.is_infinite() {
        Err(overflow("a function's result", &Float64))
    } else {
        Ok((!result.is_nan()).then_some(result + 0.0))
    }
}

fn change_sign(args: &Arguments, flips: impl Fn(bool) -> bool) -> Result<ArrayRef> {
    let factor = |is_negative| if flips(is_negative) { -1_i8 } else { 1 };
    if args.result_type.is_decimal() {
        let values = args.values::<Decimal128Type>(0, &args.result_type)?;
        return args.map::<Decimal128Type>(|row| Ok(Some(values.at(row) * i128::from(factor(values.at(row) < 0)))));
    }
    let result = if args.result_type.is_floating() {
        let values = args.doubles(0)?;
        args.map::<Float64Type>(|row| Ok(Some(values.at(row) * f64::from(factor(values.at(row) < 0.0)) + 0.0)))?
    } else {
        let values = args.integers(0)?;
        let (values, flipped) =
            (values.as_slice(), |value: i64| if flips(value < 0) { value.wrapping_neg() } else { value });
        let has_least = crate::vectorised!(values.iter().fold(false, |found, value| found | (*value == i64::MIN)));
        if has_least && (0..args.rows).any(|row| args.is_valid(row) && values[row] == i64::MIN) {
            return Err(overflow("negation", &Int64));
        }
        Arc::new(Int64Array::new(
            crate::vectorised!(values.iter().map(|value| flipped(*value)).collect()),
            args.nulls.clone(),
        ))
    };
    cast_array(&result, &args.result_type)
}

fn rounded_type(types: &[DataType]) -> DataType {
    decimal_shape(&types[0]).map_or(Float64, |(precision, scale)| decimal(precision - scale + 1, scale))
}

/// `step` takes the sign of what is cut off, and whether that is half a unit or more. It says how many units to add.
fn to_places(args: &Arguments, to_whole: impl Fn(f64) -> f64, step: impl Fn(i8, bool) -> i8) -> Result<ArrayRef> {
    let places = args.integers(1)?;
    let Some((precision, scale)) = decimal_shape(&args.result_type) else {
        let values = args.doubles(0)?;
        return args.map::<Float64Type>(|row| {
            let (value, places) = (values.at(row), places.at(row).clamp(-308, 308) as i32);
            let factor = 10_f64.powi(places.abs());
            match places {
                ..0 => finite(to_whole(value / factor) * factor),
                _ if (value * factor).is_finite() => finite(to_whole(value * factor) / factor),
                _ => Ok(Some(value)),
            }
        });
    };
    if let (Some(decimals), &[places @ (0..)]) =
        (args.arrays[0].as_primitive_opt::<Decimal128Type>(), places.as_slice())
        && precision <= 18
        && places < scale.into()
    {
        let unit = power_of_ten(scale - places as u8) as i64;
        let rounded = by_units(decimals, unit, move |units, rest| {
            units.wrapping_add(step(rest.signum() as i8, rest.wrapping_abs() >= unit / 2).into()).wrapping_mul(unit)
        });
        return Ok(Arc::new(rounded.with_data_type(args.result_type.clone())));
    }
    let values = args.values::<Decimal128Type>(0, &args.result_type)?;
    args.map::<Decimal128Type>(|row| {
        let value = values.at(row);
        let unit = match i64::from(scale).saturating_sub(places.at(row)) {
            ..=0 => return Ok(Some(value)),
            dropped if dropped > MAX_PRECISION.into() => return Ok(Some(0)),
            dropped => power_of_ten(dropped as u8),
        };
        let units = quotient(value, unit);
        let rest = value - units * unit;
        let rounded = product(units + i128::from(step(rest.signum() as i8, rest.abs() >= unit / 2)), unit);
        let rounded = rounded.filter(|rounded| rounded.abs() < power_of_ten(precision));
        rounded.map(Some).ok_or_else(|| overflow("rounding", &args.result_type))
    })
}

// (integer, integer). DataFusion's operator is simplified as if `x ^ x` were 0 for NULL too.
function!(bit_xor, |_| Int64, |args| {
    let (left, right) = (args.integers(0)?, args.integers(1)?);
    args.map::<Int64Type>(|row| Ok(Some(left.at(row) ^ right.at(row))))
});
