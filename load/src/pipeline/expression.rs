//! A load's expression. Where a query would fail, or would make unreadable text NULL, it rejects that one row.

use datafusion::arrow::array::{ArrayRef, RecordBatch, new_null_array};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ExprSchemable};
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_engine::evaluate;
use hydrofoil_functions::cast;
use hydrofoil_sql::{Context, bind_expression};
use hydrofoil_tables::{Fitted, Misfit};

use super::unread;

pub struct Expression {
    expr: Expr,
    data_type: DataType,
    pub columns: Vec<String>,
}

impl Expression {
    pub fn bind(text: &str, schema: &Schema, context: &Context) -> Result<Self> {
        Self::new(bind_expression(text, schema, context)?, schema)
    }

    pub fn new(expr: Expr, schema: &Schema) -> Result<Self> {
        let columns: Vec<_> = expr.column_refs().into_iter().map(|column| column.name.clone()).collect();
        let read = columns.iter().map(|name| schema.field_with_name(name).cloned());
        let schema = DFSchema::try_from(Schema::new(read.collect::<Result<Vec<_>, _>>()?))?;
        Ok(Self { data_type: expr.get_type(&schema)?, expr, columns })
    }

    pub fn bind_condition(text: &str, schema: &Schema, context: &Context) -> Result<Self> {
        let bound = Self::bind(text, schema, context)?;
        if !(matches!(bound.data_type, DataType::Boolean | DataType::Null) || bound.data_type.is_integer()) {
            return Err(Error::invalid("it is not a condition; compare a column"));
        }
        Ok(Self { expr: cast(bound.expr, &bound.data_type, &DataType::Boolean), data_type: DataType::Boolean, ..bound })
    }

    /// The value in a row that does not fit is NULL.
    pub fn evaluate(&self, rows: &RecordBatch, is_strict: bool) -> Result<Fitted> {
        let read = self.columns.iter().map(|name| rows.schema_ref().index_of(name));
        let rows = rows.project(&read.collect::<Result<Vec<_>, _>>()?)?;
        let (mut parts, mut misfits) = (Vec::new(), Vec::new());
        // The range that fails is halved, until its failing rows are alone.
        let mut ranges = Vec::from([(0, rows.num_rows())]);
        while let Some((start, count)) = ranges.pop() {
            match self.evaluate_whole(&rows.slice(start, count), is_strict) {
                Ok(Fitted { values, misfits: found }) => {
                    parts.push(values);
                    misfits.extend(found.into_iter().map(|misfit| Misfit { row: start + misfit.row, ..misfit }));
                }
                Err(error) if error.kind != ErrorKind::Invalid || self.columns.is_empty() => return Err(error),
                Err(_) if count > 1 => ranges.extend([(start + count / 2, count - count / 2), (start, count / 2)]),
                Err(error) => {
                    parts.push(new_null_array(&self.data_type, count));
                    misfits.push(Misfit { row: start, reason: error.message });
                }
            }
        }
        Ok(Fitted { values: concat(&parts.iter().map(ArrayRef::as_ref).collect::<Vec<_>>())?, misfits })
    }

    fn evaluate_whole(&self, rows: &RecordBatch, is_strict: bool) -> Result<Fitted> {
        let values = evaluate(&self.expr, rows)?;
        let misfits = if is_strict { unread::find(&self.expr, rows, &values)? } else { Vec::new() };
        Ok(Fitted { values, misfits })
    }
}
