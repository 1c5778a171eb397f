//! Expressions over packed columns.

use std::cell::OnceCell;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, NullArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;

use super::narrow::Term;
use crate::operators::batch_of;
use crate::scan::{Numbers, Packed, PackedRows};

#[derive(Debug, Clone)]
pub(in crate::operators) struct Formula {
    pub expression: PhysicalExprRef,
    data_type: DataType,
    narrow: Option<Term>,
    /// The input's, in which the columns that it does not read have the null type.
    schema: SchemaRef,
}

/// A batch, each column of which is converted at most once to each form.
pub(super) struct Inputs<'a> {
    pub rows: &'a PackedRows,
    numbers: Vec<OnceCell<Option<Numbers>>>,
    arrays: Vec<OnceCell<ArrayRef>>,
}

impl Formula {
    pub fn new(expression: PhysicalExprRef, input: &Schema, may_narrow: bool) -> Result<Self> {
        let (used, unused) = (collect_columns(&expression), Arc::new(Field::new("", DataType::Null, true)));
        let field = |(index, field)| {
            Arc::clone(if used.iter().any(|column| column.index() == index) { field } else { &unused })
        };
        Ok(Self {
            data_type: expression.data_type(input)?,
            narrow: Term::of(&expression, input).filter(|_| may_narrow),
            schema: Arc::new(Schema::new(input.fields().iter().enumerate().map(field).collect::<Vec<_>>())),
            expression,
        })
    }

    pub fn is_narrow(&self) -> bool {
        self.narrow.is_some()
    }

    /// Whether computing it twice costs little.
    pub fn is_cheap(expression: &PhysicalExprRef, input: &Schema) -> bool {
        expression.is::<Column>() || Term::of(expression, input).is_some_and(|term| term.is_arithmetic())
    }

    pub(super) fn evaluate(&self, inputs: &Inputs) -> Result<Packed> {
        if let Some(column) = self.expression.downcast_ref::<Column>() {
            return Ok(inputs.rows.columns[column.index()].clone());
        }
        if let Some(numbers) = self.narrow.as_ref().and_then(|term| term.numbers(inputs)) {
            return Ok(Packed::of_numbers(numbers, self.data_type.clone()));
        }
        let rows = inputs.rows.count;
        let unused: ArrayRef = Arc::new(NullArray::new(rows));
        let column = |(index, field): (usize, &Arc<Field>)| match field.data_type() {
            DataType::Null => Ok(Arc::clone(&unused)),
            _ => inputs.array(index),
        };
        let columns = self.schema.fields().iter().enumerate().map(column).collect::<Result<_>>()?;
        Ok(Packed::plain(self.expression.evaluate(&batch_of(&self.schema, columns, rows)?)?.into_array(rows)?))
    }
}

impl<'a> Inputs<'a> {
    pub fn new(rows: &'a PackedRows) -> Self {
        let columns = rows.columns.len();
        Self { rows, numbers: vec![OnceCell::new(); columns], arrays: vec![OnceCell::new(); columns] }
    }

    pub fn numbers(&self, column: usize) -> Option<Numbers> {
        self.numbers[column].get_or_init(|| self.rows.columns[column].numbers()).clone()
    }

    pub fn array(&self, column: usize) -> Result<ArrayRef> {
        let array =
            self.arrays[column].get().cloned().map_or_else(|| self.rows.columns[column].clone().unpack(), Ok)?;
        Ok(Arc::clone(self.arrays[column].get_or_init(|| array)))
    }
}
