//! Checked arithmetic on integers, decimals and floats. A zero divisor gives NULL.
//!
//! Operands keep their own types, so that a plan needs no casts, and the types can prove that a check is needless.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, ArrowPrimitiveType, PrimitiveArray};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::*;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::*;

use super::division::RoundedDivision;
use super::kernel::{Arguments, Values, invoke};
use crate::cast::cast_array;
use crate::types::{MAX_PRECISION, decimal, decimal_shape, overflow, power_of_ten, type_name};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    /// Integers give a double. Decimals gain up to six digits, and round half away from zero.
    Divide,
    /// Division that drops the fraction.
    Quotient,
    /// Has the sign of the dividend.
    Remainder,
}

use Arithmetic::*;

pub fn multiply(left: Expr, right: Expr, schema: &DFSchema) -> Result<Expr> {
    Multiply.result_type(&left.get_type(schema)?, &right.get_type(schema)?)?;
    Ok(Multiply.function().call(vec![left, right]))
}

impl Arithmetic {
    pub(crate) const ALL: [Self; 6] = [Add, Subtract, Multiply, Divide, Quotient, Remainder];

    pub fn function(self) -> Arc<ScalarUDF> {
        static FUNCTIONS: LazyLock<[Arc<ScalarUDF>; 6]> = LazyLock::new(|| {
            Arithmetic::ALL.map(|operation| {
                Arc::new(ArithmeticFunction { operation, signature: Signature::any(2, Volatility::Immutable) }.into())
            })
        });
        FUNCTIONS[self as usize].clone()
    }

    fn name(self) -> &'static str {
        ["add", "subtract", "multiply", "divide", "quotient", "remainder"][self as usize]
    }

    fn result_type(self, left: &DataType, right: &DataType) -> Result<DataType> {
        let is_number = |operand: &DataType| operand.is_floating() || decimal_shape(operand).is_some();
        if !is_number(left) || !is_number(right) {
            return plan_err!(
                "cannot {} {} and {}; cast them to numbers",
                self.name(),
                type_name(left),
                type_name(right)
            );
        }
        let (Some((p, s)), Some((q, t))) = (decimal_shape(left), decimal_shape(right)) else {
            return Ok(if self == Quotient { DataType::Int64 } else { DataType::Float64 });
        };
        let wider = if p >= q { left } else { right };
        Ok(match (self, left.is_integer() && right.is_integer()) {
            (Quotient, _) => DataType::Int64,
            (Divide, true) => DataType::Float64,
            (Remainder, true) => wider.clone(),
            (_, true) => match wider {
                DataType::Int8 => DataType::Int16,
                DataType::Int16 => DataType::Int32,
                _ => DataType::Int64,
            },
            (Add | Subtract, _) => decimal((p - s).max(q - t) + 1, s.max(t)),
            (Multiply, _) if s + t > MAX_PRECISION => {
                return plan_err!("a product needs {} decimal places, and the limit is 38; round an operand", s + t);
            }
            (Multiply, _) => decimal(p - s + q - t, s + t),
            (Divide, _) => decimal(MAX_PRECISION, (s + 6).min(12).max(s)),
            (Remainder, _) => decimal((p - s).max(q - t), s.max(t)),
        })
    }

    fn run(self, args: &Arguments) -> Result<ArrayRef> {
        let (left, right) = (args.arrays[0].data_type(), args.arrays[1].data_type());
        match (decimal_shape(left), decimal_shape(right), &args.result_type) {
            (None, ..) | (_, None, _) | (.., DataType::Float64) => self.on_doubles(args),
            (Some(first), Some(second), _) if left.is_decimal() || right.is_decimal() => {
                self.on_decimals(args, first, second)
            }
            _ => cast_array(&self.on_integers(args)?, &args.result_type),
        }
    }

    fn on_integers(self, args: &Arguments) -> Result<ArrayRef> {
        let (left, right) = (args.integers(0)?, args.integers(1)?);
        let may_overflow = args.arrays.iter().any(|operand| *operand.data_type() == DataType::Int64);
        let batch = Batch::<Int64Type> { operation: self, args, left: &left, right: &right };
        match self {
            // The signs show an overflow, in a form that vectorises.
            Add => batch.each(|a, b| (a.wrapping_add(b), (a ^ a.wrapping_add(b)) & (b ^ a.wrapping_add(b)) < 0)),
            Subtract => batch.each(|a, b| (a.wrapping_sub(b), (a ^ b) & (a ^ a.wrapping_sub(b)) < 0)),
            Multiply if may_overflow => batch.each(i64::overflowing_mul),
            Multiply => batch.each(|a, b| (a.wrapping_mul(b), false)),
            Remainder => batch.divide::<Int64Type>(|a, b| Some(a.wrapping_rem(b))),
            Divide | Quotient => batch.divide::<Int64Type>(i64::checked_div),
        }
    }

    fn on_doubles(self, args: &Arguments) -> Result<ArrayRef> {
        let (left, right) = (args.doubles(0)?, args.doubles(1)?);
        let batch = Batch::<Float64Type> { operation: self, args, left: &left, right: &right };
        // Adding zero turns -0 into 0, which compares and groups as users expect.
        let finish = |result: f64, a: f64, b: f64| (result + 0.0, result.is_infinite() & a.is_finite() & b.is_finite());
        match self {
            Add => batch.each(|a, b| finish(a + b, a, b)),
            Subtract => batch.each(|a, b| finish(a - b, a, b)),
            Multiply => batch.each(|a, b| finish(a * b, a, b)),
            Divide => batch.divide::<Float64Type>(|a, b| Some(finish(a / b, a, b)).filter(|q| !q.1).map(|q| q.0)),
            Remainder => batch.divide::<Float64Type>(|a, b| Some(a % b + 0.0)),
            Quotient => batch.divide::<Int64Type>(|a, b| arrow::compute::kernels::cast::num_cast(a / b)),
        }
    }

    fn on_decimals(self, args: &Arguments, (p, s): (u8, u8), (q, t): (u8, u8)) -> Result<ArrayRef> {
        let read = |index, whole_digits, scale| args.values::<Decimal128Type>(index, &decimal(whole_digits, scale));
        // A sum needs one scale. Where the types allow, the operands are brought to it first: a constant only once.
        let whole_digits = (p - s).max(q - t);
        let is_safe_sum = matches!(self, Add | Subtract) && whole_digits + s.max(t) < MAX_PRECISION;
        let (left, right) = match is_safe_sum {
            true => (read(0, p - s, s.max(t))?, read(1, q - t, s.max(t))?),
            false => (read(0, p - s, s)?, read(1, q - t, t)?),
        };
        let batch = Batch::<Decimal128Type> { operation: self, args, left: &left, right: &right };
        let (left_factor, right_factor) = (power_of_ten(s.max(t) - s), power_of_ten(s.max(t) - t));
        let align = |a: i128, b: i128| (widening_product(a, left_factor), widening_product(b, right_factor));
        let flag = |result: Option<i128>| (result.unwrap_or_default(), result.is_none());
        let sum = |a: i128, b: i128| match (product(a, left_factor), product(b, right_factor)) {
            (Some(a), Some(b)) => a.checked_add(b).filter(fits),
            _ => narrow(align(a, b).0.checked_add(align(a, b).1)?),
        };
        match self {
            Add if is_safe_sum => batch.each(|a, b| (a.wrapping_add(b), false)),
            Subtract if is_safe_sum => batch.each(|a, b| (a.wrapping_sub(b), false)),
            Add => batch.each(|a, b| flag(sum(a, b))),
            Subtract => batch.each(|a, b| flag(sum(a, b.wrapping_neg()))),
            Multiply if p.max(q) <= 18 => batch.each(|a, b| (i128::from(a as i64) * i128::from(b as i64), false)),
            Multiply if p + q <= MAX_PRECISION => batch.each(|a, b| (a.wrapping_mul(b), false)),
            Multiply => batch.each(|a, b| flag(product(a, b))),
            Divide => {
                let scale = decimal_shape(&args.result_type).map_or(s, |(_, scale)| scale);
                let division = RoundedDivision::new((p, q), scale - s + t);
                let quick = division.of_small(args, (&left, &right));
                quick.map_or_else(|| batch.divide::<Decimal128Type>(|a, b| division.of(a, b)), Ok)
            }
            Remainder => batch.divide::<Decimal128Type>(|a, b| narrow(align(a, b).0.checked_rem(align(a, b).1)?)),
            Quotient => {
                batch.divide::<Int64Type>(|a, b| narrow(align(a, b).0.checked_div(align(a, b).1)?)?.try_into().ok())
            }
        }
    }
}

fn fits(unscaled: &i128) -> bool {
    unscaled.unsigned_abs() < power_of_ten(MAX_PRECISION) as u128
}

pub(super) fn narrow(wide: i256) -> Option<i128> {
    wide.to_i128().filter(fits)
}

fn widening_product(a: i128, b: i128) -> i256 {
    i256::from_i128(a).wrapping_mul(i256::from_i128(b))
}

/// The product of two 64-bit numbers is one instruction, and always has fewer than 39 digits.
#[inline(always)]
pub(super) fn product(a: i128, b: i128) -> Option<i128> {
    match (i64::try_from(a), i64::try_from(b)) {
        (Ok(a), Ok(b)) => Some(i128::from(a) * i128::from(b)),
        _ => a.checked_mul(b).filter(fits),
    }
}

/// The processor divides 64 bits in one instruction, and 128 only by a call.
#[inline(always)]
pub(super) fn quotient(dividend: i128, divisor: i128) -> i128 {
    let narrow = || i64::try_from(dividend).ok()?.checked_div(divisor.try_into().ok()?);
    narrow().map_or_else(|| dividend / divisor, i128::from)
}

struct Batch<'a, T: ArrowPrimitiveType> {
    operation: Arithmetic,
    args: &'a Arguments,
    left: &'a Values<ScalarBuffer<T::Native>>,
    right: &'a Values<ScalarBuffer<T::Native>>,
}

impl<T: ArrowPrimitiveType> Batch<'_, T> {
    /// `compute` also says whether it overflowed. It runs on the garbage under NULLs too, which keeps the loop free
    /// of branches; only after an overflow does a second pass look for one in a real row.
    fn each(&self, compute: impl Fn(T::Native, T::Native) -> (T::Native, bool)) -> Result<ArrayRef> {
        let mut overflowed = false;
        let mut note = |a, b| {
            let (result, overflows) = compute(a, b);
            overflowed |= overflows;
            result
        };
        let values: Vec<T::Native> = match (self.left.as_slice(), self.right.as_slice()) {
            (&[a], right) => right.iter().map(|&b| note(a, b)).collect(),
            (left, &[b]) => left.iter().map(|&a| note(a, b)).collect(),
            (left, right) => left.iter().zip(right).map(|(&a, &b)| note(a, b)).collect(),
        };
        let overflows_at = |row| self.args.is_valid(row) && compute(self.left.at(row), self.right.at(row)).1;
        if overflowed && (0..self.args.rows).any(overflows_at) {
            return Err(self.overflow());
        }
        let values = PrimitiveArray::<T>::new(values.into(), self.args.nulls.clone());
        let result_type = &self.args.result_type;
        Ok(Arc::new(if result_type.is_decimal() { values.with_data_type(result_type.clone()) } else { values }))
    }

    /// `compute` never sees a zero divisor, and returns `None` on overflow.
    fn divide<R: ArrowPrimitiveType>(
        &self,
        compute: impl Fn(T::Native, T::Native) -> Option<R::Native>,
    ) -> Result<ArrayRef> {
        self.args.map::<R>(|row| match self.right.at(row) {
            divisor if divisor.is_zero() => Ok(None),
            divisor => compute(self.left.at(row), divisor).map(Some).ok_or_else(|| self.overflow()),
        })
    }

    fn overflow(&self) -> datafusion::error::DataFusionError {
        let noun = ["addition", "subtraction", "multiplication", "division", "division", "division"];
        overflow(noun[self.operation as usize], &self.args.result_type)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ArithmeticFunction {
    operation: Arithmetic,
    signature: Signature,
}

impl ScalarUDFImpl for ArithmeticFunction {
    fn name(&self) -> &str {
        self.operation.name()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.operation.result_type(&types[0], &types[1])
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let (left, right) = (&args.arg_fields[0], &args.arg_fields[1]);
        let divides = matches!(self.operation, Divide | Quotient | Remainder);
        let data_type = self.operation.result_type(left.data_type(), right.data_type())?;
        Ok(Field::new(self.name(), data_type, divides || left.is_nullable() || right.is_nullable()).into())
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        invoke(call, |args| self.operation.run(args))
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{AsArray, Int64Array};

    use super::*;

    #[test]
    fn the_garbage_under_a_null_cannot_overflow() {
        let run = |valid: Vec<bool>| {
            let values: ArrayRef = Arc::new(Int64Array::new(vec![i64::MAX, 2].into(), Some(valid.into())));
            let nulls = values.nulls().cloned();
            Add.run(&Arguments { arrays: vec![values.clone(), values], rows: 2, nulls, result_type: DataType::Int64 })
        };
        assert_eq!(run(vec![false, true]).unwrap().as_primitive(), &Int64Array::from(vec![None, Some(4)]));
        assert!(run(vec![true, false]).unwrap_err().to_string().contains("addition overflows bigint"));
    }
}
