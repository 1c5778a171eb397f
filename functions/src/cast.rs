//! Casts. Text that is not a value of the type gives NULL; a value that does not fit is an error.
//!
//! Fractions are cut off for an integer, and rounded half away from zero for a decimal.

use std::num::IntErrorKind;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::*;
use chrono::{Datelike, NaiveTime, Timelike};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::*;

use crate::parse::{self, Digits};
use crate::recipe::Recipe;
use crate::scalar::Holder;
use crate::scalar::calendar::{MICROS_PER_DAY, Zone, from_micros, to_micros, wall_clock};
use crate::text::write_value;
use crate::types::{DATETIME, TIME, is_lossless, overflow, power_of_ten, type_name};

/// Casts an expression whose type is known. Only a lossless cast becomes DataFusion's own `Cast`.
pub fn cast(expr: Expr, from: &DataType, to: &DataType) -> Expr {
    if from == to {
        expr
    } else if is_lossless(from, to) {
        datafusion::logical_expr::cast(expr, to.clone())
    } else {
        convert(expr, to, reads_times(from, to))
    }
}

/// Whether the cast is from text to dates or times, so that its result may depend on the session's zone.
pub fn reads_times(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::List(from), DataType::List(to)) => reads_times(from.data_type(), to.data_type()),
        _ => *from == DataType::Utf8View && matches!(to, DataType::Date32 | DataType::Timestamp(..)),
    }
}

/// Casts an expression of any type, and fails on overflow.
pub fn cast_exactly(expr: Expr, to: &DataType) -> Expr {
    convert(expr, to, false)
}

fn convert(expr: Expr, to: &DataType, may_read_instants: bool) -> Expr {
    ScalarUDF::from(Convert::new(to, may_read_instants)).call(vec![expr])
}

/// A [`cast`] of text that names a zone gives the time in UTC. This makes each one in `expr` give it in `zone`.
pub fn with_casts_in_zone(expr: Expr, zone: &str) -> Result<Expr> {
    if zone == "UTC" {
        return Ok(expr);
    }
    let in_zone = |part: Expr| {
        let Expr::ScalarFunction(call) = &part else { return Ok(Transformed::no(part)) };
        if let Some(Recipe::Holder(form, body, returns)) = call.func.inner().downcast_ref().map(Holder::recipe) {
            let holder = Holder::new(form, with_casts_in_zone(*body, zone)?, returns);
            return Ok(Transformed::yes(ScalarUDF::from(holder).call(call.args.clone())));
        }
        Ok(match call.func.inner().downcast_ref::<Convert>().filter(|cast| cast.may_read_instants) {
            Some(cast) => {
                let arguments = vec![call.args[0].clone(), lit(ScalarValue::Utf8View(Some(zone.to_owned())))];
                Transformed::yes(cast_exactly(crate::scalar::local_text().call(arguments), &cast.to))
            }
            None => Transformed::no(part),
        })
    };
    Ok(expr.transform_up(in_zone)?.data)
}

pub fn cast_value(value: &ScalarValue, to: &DataType) -> Result<ScalarValue> {
    ScalarValue::try_from_array(&cast_array(&value.to_array()?, to)?, 0)
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convert {
    name: String,
    pub to: DataType,
    signature: Signature,
    /// It is from text to a date or a time, or from lists of the one to lists of the other.
    may_read_instants: bool,
}

/// The type that the function casts to, if it is one of our casts.
pub fn cast_target(function: &ScalarUDF) -> Option<&DataType> {
    function.inner().downcast_ref::<Convert>().map(|cast| &cast.to)
}

impl Convert {
    pub fn new(to: &DataType, may_read_instants: bool) -> Self {
        let (name, signature) = (format!("cast_to_{}", type_name(to)), Signature::any(1, Volatility::Immutable));
        Self { name, to: to.clone(), signature, may_read_instants }
    }
}

impl ScalarUDFImpl for Convert {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.to.clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let from = &args.arg_fields[0];
        let keeps_values = from.data_type().is_numeric() && self.to.is_numeric() || *from.data_type() == self.to;
        Ok(Field::new(&self.name, self.to.clone(), from.is_nullable() || !keeps_values).into())
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn simplify(&self, mut args: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        let from = context.get_data_type(&args[0])?;
        Ok(match is_lossless(&from, &self.to) {
            true => ExprSimplifyResult::Simplified(cast(args.remove(0), &from, &self.to)),
            false => ExprSimplifyResult::Original(args),
        })
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        match args.args.as_slice() {
            [ColumnarValue::Array(array)] => cast_array(array, &self.to).map(ColumnarValue::Array),
            [ColumnarValue::Scalar(value)] => cast_value(value, &self.to).map(ColumnarValue::Scalar),
            _ => internal_err!("a cast takes one argument"),
        }
    }
}

pub fn cast_array(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    use DataType::*;
    match (array.data_type(), to) {
        (from, _) if from == to => Ok(array.clone()),
        (Null, _) => Ok(new_null_array(to, array.len())),
        (Utf8 | LargeUtf8, _) => cast_array(&checked(array, &Utf8View)?, to),
        (Utf8View, BinaryView) => checked(array, to),
        (Utf8View, _) => from_text(array.as_string_view(), to),
        (_, Utf8View) => Ok(to_text(array)),
        (Timestamp(TimeUnit::Microsecond, Some(zone)), Date32 | Timestamp(_, None)) => {
            let (instants, zone) = (array.as_primitive::<TimestampMicrosecondType>(), Zone::named(zone)?);
            let local: TimestampMicrosecondArray = instants.unary(|at| wall_clock(at, zone).unwrap_or(at));
            cast_array(&(Arc::new(local) as ArrayRef), to)
        }
        (List(_), List(item)) => {
            let (_, offsets, values, nulls) = array.as_list::<i32>().clone().into_parts();
            Ok(Arc::new(ListArray::try_new(item.clone(), offsets, cast_array(&values, item.data_type())?, nulls)?))
        }
        (Date32, Timestamp(TimeUnit::Microsecond, None)) if are_near_1970(array.as_primitive()) => {
            let days = array.as_primitive::<Date32Type>();
            Ok(Arc::new(days.unary::<_, TimestampMicrosecondType>(|days| i64::from(days) * MICROS_PER_DAY)))
        }
        // Arrow takes these through 128 bits, and checks each value.
        (from @ (Int8 | Int16 | Int32 | Int64), Decimal128(_, 0)) if is_lossless(from, to) => {
            let wide = checked(array, &Int64)?.as_primitive::<Int64Type>().unary::<_, Decimal128Type>(i128::from);
            Ok(Arc::new(wide.with_data_type(to.clone())))
        }
        (&Decimal128(precision @ ..=18, scale), &Decimal128(digits, places @ 0..))
            if places < scale && precision as i8 >= scale =>
        {
            let unit = power_of_ten((scale - places) as u8) as i64;
            let rounded = crate::scalar::by_units(array.as_primitive(), unit, move |units, rest| {
                units.wrapping_add(i64::from(rest >= unit / 2) - i64::from(rest <= -unit / 2))
            });
            let sizes = rounded.values().iter().map(|value| (*value as i64).unsigned_abs());
            match i128::from(crate::vectorised!(sizes.fold(0, u64::max))) < power_of_ten(digits) {
                true => Ok(Arc::new(rounded.with_data_type(to.clone()))),
                false => checked(array, to),
            }
        }
        // The processor converts 64 bits in one instruction, and 128 only by a call.
        (&Decimal128(..=18, scale @ 0..), Float64) => {
            let (decimals, unit) = (array.as_primitive::<Decimal128Type>(), 10_f64.powi(scale.into()));
            Ok(Arc::new(decimals.unary::<_, Float64Type>(|value| value as i64 as f64 / unit)))
        }
        (Boolean, Decimal128(..)) => checked(&checked(array, &Int8)?, to),
        (Decimal128(..), Boolean) => checked(&checked(array, &Float64)?, to),
        (Float64, Float32) => {
            let narrow = |value: f64| Some(value as f32).filter(|narrow| narrow.is_finite() || !value.is_finite());
            let values = array.as_primitive::<Float64Type>();
            Ok(Arc::new(values.try_unary::<_, Float32Type, _>(|value| narrow(value).ok_or_else(|| too_big(to)))?))
        }
        (Timestamp(TimeUnit::Microsecond, None), Date32) => {
            let micros = array.as_primitive::<TimestampMicrosecondType>();
            Ok(Arc::new(micros.unary::<_, Date32Type>(|micros| micros.div_euclid(MICROS_PER_DAY) as i32)))
        }
        (from, Date32 | Timestamp(..)) if from.is_numeric() => cast_array(&to_text(&checked(array, &Int64)?), to),
        (Date32 | Timestamp(..), _) if to.is_numeric() || *to == Boolean => cast_array(&date_digits(array)?, to),
        _ => checked(array, to),
    }
}

/// Near enough to be counted in microseconds, under NULLs too.
fn are_near_1970(days: &Date32Array) -> bool {
    days.values().iter().fold(0, |all, days| all | days.unsigned_abs()) < 1 << 26
}

fn too_big(to: &DataType) -> datafusion::error::DataFusionError {
    overflow("a cast", to)
}

fn checked(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() })
        .map_err(|error| if array.data_type().is_numeric() && to.is_numeric() { too_big(to) } else { error.into() })
}

fn to_text(array: &ArrayRef) -> ArrayRef {
    let mut texts = StringViewBuilder::with_capacity(array.len());
    if let Some(numbers) = array.as_primitive_opt::<Int64Type>() {
        let mut digits = itoa::Buffer::new();
        numbers.iter().for_each(|number| texts.append_option(number.map(|number| digits.format(number))));
        return Arc::new(texts.finish());
    }
    let mut text = Vec::new();
    for row in 0..array.len() {
        text.clear();
        write_value(array.as_ref(), row, &mut text);
        texts.append_option(str::from_utf8(&text).ok().filter(|_| array.is_valid(row)));
    }
    Arc::new(texts.finish())
}

/// A date as the number 20240102, and a time as 20240102030405.
fn date_digits(array: &ArrayRef) -> Result<ArrayRef> {
    let has_time = *array.data_type() != DataType::Date32;
    let moments = checked(array, &DATETIME)?;
    Ok(Arc::new(moments.as_primitive::<TimestampMicrosecondType>().unary_opt::<_, Int64Type>(|micros| {
        let at = from_micros(micros)?;
        let parts = [at.month(), at.day(), at.hour(), at.minute(), at.second()];
        let parts = &parts[..if has_time { 5 } else { 2 }];
        Some(parts.iter().fold(i64::from(at.year()), |number, part| number * 100 + i64::from(*part)))
    })))
}

fn from_text(texts: &StringViewArray, to: &DataType) -> Result<ArrayRef> {
    let moment = |text: &str| parse::written_time(text)?.in_zone(&chrono::Utc);
    match to {
        DataType::Boolean => Ok(Arc::new(texts.iter().map(|text| parse::boolean(text?)).collect::<BooleanArray>())),
        DataType::Int64 => read::<Int64Type>(texts, to, |text| match text.trim_ascii().parse() {
            Ok(number) => Ok(Some(number)),
            Err(error) => match error.kind() {
                IntErrorKind::PosOverflow | IntErrorKind::NegOverflow if is_integer(text) => Err(too_big(to)),
                _ => Ok(None),
            },
        }),
        DataType::Int8 | DataType::Int16 | DataType::Int32 => checked(&from_text(texts, &DataType::Int64)?, to),
        DataType::Float64 => read::<Float64Type>(texts, to, |text| match text.trim_ascii().parse::<f64>() {
            Ok(number) if number.is_finite() => Ok(Some(number)),
            Ok(_) if Digits::read(text).is_some() => Err(too_big(to)),
            _ => Ok(None),
        }),
        DataType::Float32 => cast_array(&from_text(texts, &DataType::Float64)?, to),
        DataType::Decimal128(precision, scale) => read::<Decimal128Type>(texts, to, |text| {
            let Some(digits) = Digits::read(text) else { return Ok(None) };
            let unscaled = digits.unscaled(*scale as u8).map(|(unscaled, _)| unscaled);
            unscaled.filter(|unscaled| unscaled.abs() < power_of_ten(*precision)).map(Some).ok_or_else(|| too_big(to))
        }),
        DataType::Date32 => read::<Date32Type>(texts, to, |text| Ok(moment(text).map(|at| at.date().to_epoch_days()))),
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            read::<TimestampMicrosecondType>(texts, to, |text| Ok(moment(text).map(to_micros)))
        }
        _ if *to == TIME => read::<Time64MicrosecondType>(texts, to, |text| {
            Ok(parse::time(text).and_then(|time| (time - NaiveTime::MIN).num_microseconds()))
        }),
        _ => checked(texts, to),
    }
}

fn is_integer(text: &str) -> bool {
    text.trim_ascii().bytes().skip(1).all(|digit| digit.is_ascii_digit())
}

fn read<T: ArrowPrimitiveType>(
    texts: &StringViewArray,
    to: &DataType,
    parse: impl Fn(&str) -> Result<Option<T::Native>>,
) -> Result<ArrayRef> {
    let mut values = PrimitiveBuilder::<T>::with_capacity(texts.len()).with_data_type(to.clone());
    for text in texts {
        values.append_option(text.map_or(Ok(None), &parse)?);
    }
    Ok(Arc::new(values.finish()))
}
