//! Floating point as IEEE 754 has it: nothing is an error or NULL. Every NaN is the positive one, which sorts last.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::DataType::{Boolean, Float32, Float64, Int64};
use arrow::datatypes::{Float32Type, Float64Type, Int64Type};
use datafusion::common::{Result, exec_err};

use super::kernel::Arguments;

/// Each takes doubles or floats, and gives the type of the first.
macro_rules! functions {
    ($kernel:ident: $($name:ident = $compute:expr),* $(,)?) => {
        $(function!($name, |types| types[0].clone(), |args| $kernel(args, $compute));)*
    };
}

functions! { of_two:
    ieee_add = |a, b| a + b,
    ieee_subtract = |a, b| a - b,
    ieee_multiply = |a, b| a * b,
    ieee_divide = |a, b| a / b,
    ieee_remainder = |a, b| a % b,
    ieee_atan2 = f64::atan2,
    ieee_power = |a, b| if a.abs() == 1.0 && !b.is_finite() { f64::NAN } else { a.powf(b) },
    // (value, places)
    ieee_round = round,
}

functions! { of_one:
    ieee_negate = |x| -x,
    ieee_abs = f64::abs,
    ieee_sign = |x| if x == 0.0 { x } else { x.signum() },
    ieee_floor = f64::floor,
    ieee_ceil = f64::ceil,
    ieee_truncate = f64::trunc,
    ieee_sqrt = f64::sqrt,
    ieee_cbrt = f64::cbrt,
    ieee_exp = f64::exp,
    ieee_ln = f64::ln,
    ieee_log2 = |x| x.ln() / std::f64::consts::LN_2,
    ieee_log10 = f64::log10,
    ieee_sin = f64::sin,
    ieee_cos = f64::cos,
    ieee_tan = f64::tan,
    ieee_asin = f64::asin,
    ieee_acos = f64::acos,
    ieee_atan = f64::atan,
    ieee_sinh = f64::sinh,
    ieee_cosh = f64::cosh,
    ieee_tanh = f64::tanh,
    ieee_degrees = f64::to_degrees,
    ieee_radians = f64::to_radians,
}

function!(ieee_narrow, |_| Float32, |args| of_one(args, |x| x));
function!(is_nan, |_| Boolean, |args| test(args, f64::is_nan));
function!(is_finite, |_| Boolean, |args| test(args, f64::is_finite));
function!(is_infinite, |_| Boolean, |args| test(args, f64::is_infinite));
function!(ieee_equal, |_| Boolean, |args| compare(args, Ordering::is_eq));
function!(ieee_less, |_| Boolean, |args| compare(args, Ordering::is_lt));
function!(ieee_at_most, |_| Boolean, |args| compare(args, Ordering::is_le));

// (value, first bound, last bound, count): 0 before the first bucket, and count + 1 after the last.
function!(width_bucket, |_| Int64, |args| {
    let (values, firsts, lasts, counts) = (args.doubles(0)?, args.doubles(1)?, args.doubles(2)?, args.integers(3)?);
    args.map::<Int64Type>(|row| {
        let (value, first, last, count) = (values.at(row), firsts.at(row), lasts.at(row), counts.at(row));
        if !(1..i64::MAX).contains(&count) || value.is_nan() || !(first - last).is_finite() || first == last {
            return exec_err!("width_bucket takes a number, two different finite bounds, and a count of 1 or more");
        }
        let (low, high) = (first.min(last), first.max(last));
        let bucket = match value {
            _ if value < low => 0,
            _ if value >= high => count + 1,
            _ => (count as f64 * (value - low) / (high - low) + 1.0) as i64,
        };
        Ok(Some(if first > last { count - bucket + 1 } else { bucket }))
    })
});

fn round(value: f64, places: f64) -> f64 {
    let factor = 10_f64.powi(places as i32);
    let scaled = value * factor;
    if scaled.is_finite() && factor > 0.0 {
        scaled.round() / factor
    } else if factor > 0.0 {
        value
    } else {
        0.0
    }
}

fn of_one(args: &Arguments, compute: impl Fn(f64) -> f64) -> Result<ArrayRef> {
    finish(args, args.doubles(0)?.as_slice().iter().map(|&value| compute(value)))
}

/// The sum, product or quotient of two floats is the same whether or not it is rounded to a double first.
fn of_two(args: &Arguments, compute: impl Fn(f64, f64) -> f64) -> Result<ArrayRef> {
    match (args.doubles(0)?.as_slice(), args.doubles(1)?.as_slice()) {
        (&[a], right) => finish(args, right.iter().map(|&b| compute(a, b))),
        (left, &[b]) => finish(args, left.iter().map(|&a| compute(a, b))),
        (left, right) => finish(args, left.iter().zip(right).map(|(&a, &b)| compute(a, b))),
    }
}

fn finish(args: &Arguments, results: impl Iterator<Item = f64>) -> Result<ArrayRef> {
    let mut values = vec![0.0; args.rows];
    let places = values.as_mut_slice();
    vectorised!(for (place, result) in places.iter_mut().zip(results) {
        *place = if result.is_nan() { f64::NAN } else { result };
    });
    let doubles: ArrayRef = Arc::new(arrow::array::Float64Array::new(values.into(), args.nulls.clone()));
    Ok(match args.result_type {
        Float64 => doubles,
        _ => Arc::new(doubles.as_primitive::<Float64Type>().unary::<_, Float32Type>(|double| double as f32)),
    })
}

fn test(args: &Arguments, holds: impl Fn(f64) -> bool) -> Result<ArrayRef> {
    let values = args.doubles(0)?;
    let values = &values.as_slice()[..args.rows];
    let mut words = vec![0_u64; values.len().div_ceil(64)];
    let chunks = words.iter_mut().zip(values.chunks(64));
    vectorised!(for (word, values) in chunks {
        *word = values.iter().enumerate().fold(0, |word, (bit, value)| word | u64::from(holds(*value)) << bit);
    });
    Ok(Arc::new(BooleanArray::new(BooleanBuffer::new(words.into(), 0, args.rows), args.nulls.clone())))
}

fn compare(args: &Arguments, holds: impl Fn(Ordering) -> bool) -> Result<ArrayRef> {
    let (left, right) = (args.doubles(0)?, args.doubles(1)?);
    Ok(booleans(args, |row| left.at(row).partial_cmp(&right.at(row)).is_some_and(&holds)))
}

fn booleans(args: &Arguments, holds: impl Fn(usize) -> bool) -> ArrayRef {
    Arc::new(BooleanArray::new(BooleanBuffer::collect_bool(args.rows, holds), args.nulls.clone()))
}
