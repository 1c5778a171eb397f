//! Expressions over packed columns. Sums and products of integers and decimals take 64 bits where bounds prove it safe.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, NullArray, RecordBatch};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::physical_expr::expressions::{CastExpr, Column, Literal};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use hydrofoil_catalog::Datum;
use hydrofoil_functions::scalar::Arithmetic;
use hydrofoil_functions::types::{decimal_shape, is_lossless};
use hydrofoil_functions::vectorised;

use crate::operators::{batch_of, mapped};
use crate::scan::{Numbers, Packed, PackedRows};

#[derive(Debug, Clone)]
pub(in crate::operators) struct Formula {
    pub expression: PhysicalExprRef,
    pub data_type: DataType,
    narrow: Option<Term>,
    /// The input's, in which the columns that it does not read have the null type.
    schema: SchemaRef,
}

/// On unscaled numbers.
#[derive(Debug, Clone)]
enum Term {
    Column(usize),
    Constant(i64),
    Apply(Arithmetic, Box<Term>, Box<Term>),
}

enum Operand {
    Constant(i64),
    Numbers(Numbers),
}

impl Formula {
    pub fn new(expression: PhysicalExprRef, input: &Schema, may_narrow: bool) -> Result<Self> {
        let used = collect_columns(&expression);
        let field = |(index, field): (usize, &Arc<Field>)| match used.iter().any(|column| column.index() == index) {
            true => Arc::clone(field),
            false => Arc::new(Field::new("", DataType::Null, true)),
        };
        Ok(Self {
            data_type: expression.data_type(input)?,
            narrow: Term::of(&expression, input).filter(|_| may_narrow).map(|(term, _)| term),
            schema: Arc::new(Schema::new(input.fields().iter().enumerate().map(field).collect::<Vec<_>>())),
            expression,
        })
    }

    /// Whether computing it twice costs little.
    pub fn is_cheap(expression: &PhysicalExprRef, input: &Schema) -> bool {
        expression.is::<Column>() || Term::of(expression, input).is_some()
    }

    pub fn evaluate(&self, rows: &PackedRows) -> Result<Packed> {
        if let Some(column) = self.expression.downcast_ref::<Column>() {
            return Ok(rows.columns[column.index()].clone());
        }
        if let Some(Operand::Numbers(numbers)) = self.narrow.as_ref().and_then(|term| term.evaluate(rows)) {
            return Ok(Packed::of_numbers(numbers, self.data_type.clone()));
        }
        Ok(Packed::plain(self.expression.evaluate(&self.batch(rows)?)?.into_array(rows.count)?))
    }

    fn batch(&self, rows: &PackedRows) -> Result<RecordBatch> {
        let unused: ArrayRef = Arc::new(NullArray::new(rows.count));
        let column = |(packed, field): (&Packed, &Arc<Field>)| match field.data_type() {
            DataType::Null => Ok(Arc::clone(&unused)),
            _ => packed.clone().unpack(),
        };
        let columns = rows.columns.iter().zip(self.schema.fields()).map(column);
        batch_of(&self.schema, columns.collect::<hydrofoil_conf::Result<_>>()?, rows.count)
    }
}

impl Term {
    /// With its scale. The type of each result has room for any that fits 64 bits.
    fn of(expression: &PhysicalExprRef, input: &Schema) -> Option<(Self, u8)> {
        let (_, scale) = decimal_shape(&expression.data_type(input).ok()?)?;
        let rescaled = |(term, from): (Self, u8)| {
            let factor = 10i64.checked_pow(scale.checked_sub(from)?.into())?;
            Some(if factor == 1 {
                term
            } else {
                Self::Apply(Arithmetic::Multiply, term.into(), Self::Constant(factor).into())
            })
        };
        let term = if let Some(column) = expression.downcast_ref::<Column>() {
            Self::Column(column.index())
        } else if let Some(literal) = expression.downcast_ref::<Literal>() {
            Self::Constant(unscaled(literal.value())?)
        } else if let Some(cast) = expression.downcast_ref::<CastExpr>() {
            is_lossless(&cast.expr().data_type(input).ok()?, cast.cast_type()).then_some(())?;
            rescaled(Self::of(cast.expr(), input)?)?
        } else {
            let call = expression.downcast_ref::<ScalarFunctionExpr>()?;
            let operations = [Arithmetic::Add, Arithmetic::Subtract, Arithmetic::Multiply];
            let operation = operations.into_iter().find(|operation| *operation.function() == *call.fun())?;
            let (left, right) = (Self::of(&call.args()[0], input)?, Self::of(&call.args()[1], input)?);
            match operation {
                Arithmetic::Multiply => Self::Apply(operation, left.0.into(), right.0.into()),
                _ => Self::Apply(operation, rescaled(left)?.into(), rescaled(right)?.into()),
            }
        };
        Some((term, scale))
    }

    /// `None` if a column has no bounds, or they allow a result beyond 64 bits.
    fn evaluate(&self, rows: &PackedRows) -> Option<Operand> {
        match self {
            Self::Column(index) => rows.columns[*index].numbers().map(Operand::Numbers),
            Self::Constant(value) => Some(Operand::Constant(*value)),
            Self::Apply(operation, left, right) => {
                let (left, right) = (left.evaluate(rows)?, right.evaluate(rows)?);
                match operation {
                    Arithmetic::Add => left.apply(right, i64::checked_add, i64::wrapping_add),
                    Arithmetic::Subtract => left.apply(right, i64::checked_sub, i64::wrapping_sub),
                    _ => left.apply(right, i64::checked_mul, i64::wrapping_mul),
                }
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

fn unscaled(value: &ScalarValue) -> Option<i64> {
    if let Datum::Int(value) = Datum::from_scalar(value)? { value.try_into().ok() } else { None }
}
