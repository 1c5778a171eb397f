//! Sums, products and `CASE` of integers and decimals in 64 bits, for each batch whose bounds prove that safe.

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::datatypes::Schema;
use datafusion::physical_expr::expressions::{CaseExpr, CastExpr, Column, Literal};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use hydrofoil_catalog::Datum;
use hydrofoil_functions::scalar::Arithmetic;
use hydrofoil_functions::types::{decimal_shape, is_lossless};
use hydrofoil_functions::vectorised;

use super::formula::{Formula, Inputs};
use crate::operators::mapped;
use crate::scan::Numbers;

/// On unscaled numbers. The type of each result has room for any that fits 64 bits.
#[derive(Debug, Clone)]
pub(super) enum Term {
    Column(usize),
    Constant(i64),
    Null,
    Apply(Arithmetic, Box<[Term; 2]>),
    /// Both are computed for every row, since neither can fail.
    Choose(Box<Formula>, Box<[Term; 2]>),
}

enum Operand {
    Constant(i64),
    Numbers(Numbers),
}

impl Term {
    pub fn of(expression: &PhysicalExprRef, input: &Schema) -> Option<Self> {
        const MOST_BRANCHES: usize = 4;
        let scale_of = |part: &PhysicalExprRef| Some(decimal_shape(&part.data_type(input).ok()?)?.1);
        let scale = scale_of(expression)?;
        let rescaled = |part: &PhysicalExprRef| {
            let (term, factor) =
                (Self::of(part, input)?, 10i64.checked_pow(scale.checked_sub(scale_of(part)?)?.into())?);
            Some(if factor == 1 {
                term
            } else {
                Self::Apply(Arithmetic::Multiply, [term, Self::Constant(factor)].into())
            })
        };
        if let Some(column) = expression.downcast_ref::<Column>() {
            Some(Self::Column(column.index()))
        } else if let Some(literal) = expression.downcast_ref::<Literal>() {
            match Datum::from_scalar(literal.value())? {
                Datum::Int(value) => value.try_into().ok().map(Self::Constant),
                _ => Some(Self::Null),
            }
        } else if let Some(cast) = expression.downcast_ref::<CastExpr>() {
            is_lossless(&cast.expr().data_type(input).ok()?, cast.cast_type()).then(|| rescaled(cast.expr()))?
        } else if let Some(case) = expression.downcast_ref::<CaseExpr>() {
            (case.expr().is_none() && case.when_then_expr().len() <= MOST_BRANCHES).then_some(())?;
            let last = case.else_expr().map_or(Some(Self::Null), rescaled)?;
            case.when_then_expr().iter().try_rfold(last, |otherwise, (condition, value)| {
                let condition = Formula::new(condition.clone(), input, false).ok()?;
                Some(Self::Choose(condition.into(), [rescaled(value)?, otherwise].into()))
            })
        } else {
            let call = expression.downcast_ref::<ScalarFunctionExpr>()?;
            let operations = [Arithmetic::Add, Arithmetic::Subtract, Arithmetic::Multiply];
            let operation = operations.into_iter().find(|operation| *operation.function() == *call.fun())?;
            let operand = |part| if operation == Arithmetic::Multiply { Self::of(part, input) } else { rescaled(part) };
            Some(Self::Apply(operation, [operand(&call.args()[0])?, operand(&call.args()[1])?].into()))
        }
    }

    pub fn is_arithmetic(&self) -> bool {
        match self {
            Self::Apply(_, operands) => operands.iter().all(Self::is_arithmetic),
            other => !matches!(other, Self::Choose(..)),
        }
    }

    /// `None` if the bounds allow a result beyond 64 bits, or a condition fails, perhaps on a row that would not reach it.
    pub fn numbers(&self, inputs: &Inputs) -> Option<Numbers> {
        Some(match self.evaluate(inputs)? {
            Operand::Numbers(numbers) => numbers,
            Operand::Constant(value) => repeated(value, inputs.rows.count),
        })
    }

    fn evaluate(&self, inputs: &Inputs) -> Option<Operand> {
        let rows = inputs.rows.count;
        match self {
            Self::Column(index) => inputs.numbers(*index).map(Operand::Numbers),
            Self::Constant(value) => Some(Operand::Constant(*value)),
            Self::Null => {
                Some(Operand::Numbers(Numbers { nulls: Some(NullBuffer::new_null(rows)), ..repeated(0, rows) }))
            }
            Self::Apply(operation, operands) => {
                let (left, right) = (operands[0].evaluate(inputs)?, operands[1].evaluate(inputs)?);
                match operation {
                    Arithmetic::Add => left.apply(right, i64::checked_add, i64::wrapping_add),
                    Arithmetic::Subtract => left.apply(right, i64::checked_sub, i64::wrapping_sub),
                    _ => left.apply(right, i64::checked_mul, i64::wrapping_mul),
                }
            }
            Self::Choose(condition, values) => {
                let verdicts = condition.evaluate(inputs).ok()?.unpack().ok()?;
                let verdicts = verdicts.as_boolean_opt()?;
                let is_true = verdicts
                    .nulls()
                    .map_or_else(|| verdicts.values().clone(), |known| known.inner() & verdicts.values());
                Some(Operand::Numbers(choose(&is_true, values[0].numbers(inputs)?, values[1].numbers(inputs)?)))
            }
        }
    }
}

impl Operand {
    fn apply(self, other: Self, checked: fn(i64, i64) -> Option<i64>, each: impl Fn(i64, i64) -> i64) -> Option<Self> {
        let ((a, b), (c, d)) = (self.extremes(), other.extremes());
        let corners = [checked(a, c)?, checked(a, d)?, checked(b, c)?, checked(b, d)?];
        let (min, max) = (corners.into_iter().min()?, corners.into_iter().max()?);
        let (values, nulls) = match (self, other) {
            (Self::Constant(_), Self::Constant(_)) => return Some(Self::Constant(min)),
            (Self::Constant(left), Self::Numbers(right)) => {
                (mapped(&right.values, move |right| each(left, right)), right.nulls)
            }
            (Self::Numbers(left), Self::Constant(right)) => {
                (mapped(&left.values, move |left| each(left, right)), left.nulls)
            }
            (Self::Numbers(left), Self::Numbers(right)) => {
                let mut values = left.values.to_vec();
                let pairs = values.iter_mut().zip(&right.values);
                vectorised!(pairs.for_each(|(left, &right)| *left = each(*left, right)));
                (values, NullBuffer::union(left.nulls.as_ref(), right.nulls.as_ref()))
            }
        };
        Some(Self::Numbers(Numbers { values: values.into(), nulls, min, max }))
    }

    fn extremes(&self) -> (i64, i64) {
        match self {
            Self::Constant(value) => (*value, *value),
            Self::Numbers(numbers) => (numbers.min, numbers.max),
        }
    }
}

fn repeated(value: i64, rows: usize) -> Numbers {
    Numbers { values: vec![value; rows].into(), nulls: None, min: value, max: value }
}

fn choose(is_first: &BooleanBuffer, first: Numbers, second: Numbers) -> Numbers {
    let (mut values, bits) = (second.values.to_vec(), is_first.bit_chunks());
    let words = values.chunks_mut(64).zip(first.values.chunks(64)).zip(bits.iter_padded());
    vectorised!(for ((values, firsts), word) in words {
        for (bit, (value, &first)) in values.iter_mut().zip(firsts).enumerate() {
            *value = std::hint::select_unpredictable(word >> bit & 1 == 1, first, *value);
        }
    });
    let known = |numbers: &Numbers, is_taken: BooleanBuffer| {
        numbers.nulls.as_ref().map_or(is_taken.clone(), |nulls| nulls.inner() & &is_taken)
    };
    let has_nulls = first.nulls.is_some() || second.nulls.is_some();
    let nulls = has_nulls.then(|| (&known(&first, is_first.clone()) | &known(&second, !is_first)).into());
    Numbers { values: values.into(), nulls, min: first.min.min(second.min), max: first.max.max(second.max) }
}
