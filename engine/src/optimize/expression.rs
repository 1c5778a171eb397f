//! Expressions over numbered columns. They are DataFusion's, with the number as a column's name.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, ExprSchema, Result, ScalarValue, internal_datafusion_err};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, ExprSchemable, Operator, binary_expr, lit};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercionRewriter;
use hydrofoil_functions::rules::simplified;

use super::tree::{Id, Ids, Value};

/// The name and type of each column. Any may hold NULL, whatever its field says.
#[derive(Debug, Clone, Default)]
pub struct Columns(Vec<FieldRef>);

impl Columns {
    pub fn add(&mut self, field: FieldRef) -> Id {
        self.0.push(field);
        self.0.len() - 1
    }

    /// Returns the first number.
    pub fn add_all(&mut self, schema: &Schema) -> Id {
        self.0.extend(schema.fields().iter().cloned());
        self.0.len() - schema.fields().len()
    }

    pub fn like(&mut self, id: Id) -> Id {
        self.add(Arc::clone(&self.0[id]))
    }

    pub fn define(&mut self, name: &str, expression: Expr) -> Result<Value> {
        let id = match as_column(&expression) {
            Some(id) => self.like(id),
            None => self.add(Arc::new(Field::new(name, self.type_of(&expression)?, true))),
        };
        Ok((id, expression))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn field(&self, id: Id) -> &FieldRef {
        &self.0[id]
    }

    /// Whether its equal values are the same in every respect, which 0 and -0 are not.
    pub fn is_exact(&self, id: Id) -> bool {
        !self.0[id].data_type().is_floating() && !self.0[id].data_type().is_nested()
    }

    pub fn type_of(&self, expression: &Expr) -> Result<DataType> {
        expression.get_type(self)
    }

    pub fn null(&self, id: Id) -> Result<Expr> {
        Ok(lit(ScalarValue::try_new_null(self.0[id].data_type())?))
    }

    /// With the casts that its operators need, and with constants folded.
    pub fn simplify(&self, expression: Expr) -> Result<Expr> {
        if self.is_simplest(&expression) {
            return Ok(expression);
        }
        let field = |id| Field::new(name_of(id), self.0[id].data_type().clone(), true);
        let fields: Vec<Field> = ids_of(&expression).into_iter().map(field).collect();
        let schema = Arc::new(DFSchema::try_from(Schema::new(fields))?);
        match expression.rewrite(&mut TypeCoercionRewriter::new(&schema))?.data {
            call @ (Expr::AggregateFunction(_) | Expr::WindowFunction(_)) => {
                Ok(call.map_children(|part| self.simplify(part).map(Transformed::yes))?.data)
            }
            other => simplified(other, schema),
        }
    }

    /// Simplified, and cut at each AND.
    pub fn tests(&self, condition: Expr) -> Result<Vec<Expr>> {
        let mut tests = Vec::new();
        for test in split_conjunction_owned(condition) {
            tests.extend(split_conjunction_owned(self.simplify(test)?));
        }
        Ok(tests)
    }

    fn is_simplest(&self, expression: &Expr) -> bool {
        let plain_type = |side: &Expr| match side {
            Expr::Literal(value, _) if !value.is_null() => Some(value.data_type()),
            _ => as_column(side).map(|id| self.0[id].data_type().clone()),
        };
        match expression {
            Expr::Column(_) | Expr::Literal(..) => true,
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.negate().is_some() && left != right => {
                as_column(left).is_some() && plain_type(left) == plain_type(right)
            }
            _ => false,
        }
    }
}

impl ExprSchema for Columns {
    fn field_from_column(&self, column: &Column) -> Result<&FieldRef> {
        let field = column.name.parse().ok().and_then(|id: Id| self.0.get(id));
        field.ok_or_else(|| internal_datafusion_err!("{column} has no number"))
    }
}

/// Padded, as the simplifier orders operands by name, and two copies of an expression should come out alike.
fn name_of(id: Id) -> String {
    format!("{id:07}")
}

pub fn column(id: Id) -> Expr {
    Expr::Column(Column::new_unqualified(name_of(id)))
}

pub fn as_column(expression: &Expr) -> Option<Id> {
    expression.try_as_col()?.name.parse().ok()
}

/// The column `id` of a part that has at most one row.
pub fn scalar(part: usize, id: Id, columns: &Columns) -> Expr {
    let field = Field::new("subquery", columns.field(id).data_type().clone(), true);
    Expr::ScalarVariable(Arc::new(field), vec![part.to_string(), id.to_string()])
}

pub fn as_scalar(expression: &Expr) -> Option<(usize, Id)> {
    let Expr::ScalarVariable(_, path) = expression else { return None };
    Some((path.first()?.parse().ok()?, path.get(1)?.parse().ok()?))
}

/// What `pick` gives for each part of the expression.
pub fn collect<'a, T>(expression: &'a Expr, pick: impl Fn(&'a Expr) -> Option<T>) -> Vec<T> {
    let mut found = Vec::new();
    _ = expression.apply(|part| {
        found.extend(pick(part));
        Ok(TreeNodeRecursion::Continue)
    });
    found
}

pub fn ids_of(expression: &Expr) -> Ids {
    collect(expression, as_column).into_iter().collect()
}

pub fn scalars_of(expression: &Expr) -> Vec<(usize, Id)> {
    collect(expression, as_scalar)
}

pub fn replaced(expression: Expr, by: impl Fn(Id) -> Option<Expr>) -> Expr {
    let replace = |part: Expr| Ok(as_column(&part).and_then(&by).map_or(Transformed::no(part), Transformed::yes));
    expression.transform_up(replace).expect("replacing a column cannot fail").data
}

pub fn renamed(expression: &Expr, ids: &HashMap<Id, Id>) -> Expr {
    replaced(expression.clone(), |id| ids.get(&id).copied().map(column))
}

pub fn value_of(values: &[Value], id: Id) -> Option<&Expr> {
    values.iter().find(|value| value.0 == id).map(|value| &value.1)
}

pub fn inlined(expression: Expr, values: &[Value]) -> Expr {
    replaced(expression, |id| value_of(values, id).cloned())
}

/// An AND as a balanced tree, since rules recurse through it.
pub fn all_of(mut tests: Vec<Expr>) -> Expr {
    match tests.len() {
        0 | 1 => tests.pop().unwrap_or(lit(true)),
        count => {
            let later = tests.split_off(count / 2);
            all_of(tests).and(all_of(later))
        }
    }
}

pub fn is_same(left: Id, right: Id) -> Expr {
    binary_expr(column(left), Operator::IsNotDistinctFrom, column(right))
}

pub fn or_else(id: Id, otherwise: Expr) -> Expr {
    let known = (Box::new(column(id).is_not_null()), Box::new(column(id)));
    Expr::Case(Case::new(None, vec![known], Some(Box::new(otherwise))))
}

/// The sides of `=` or `<=>`, if each uses columns.
pub fn as_equality(test: &Expr) -> Option<(&Expr, Operator, &Expr)> {
    let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Eq | Operator::IsNotDistinctFrom), right }) = test
    else {
        return None;
    };
    (left.any_column_refs() && right.any_column_refs() && !test.is_volatile()).then_some((left, *op, right))
}

/// The same, if one side is over `left` and the other has none of those columns, in that order.
pub fn as_key<'a>(test: &'a Expr, left: &Ids) -> Option<(&'a Expr, Operator, &'a Expr)> {
    let (first, operator, second) = as_equality(test)?;
    let fits =
        |(own, _, other): &(&Expr, Operator, &Expr)| ids_of(own).is_subset(left) && ids_of(other).is_disjoint(left);
    [(first, operator, second), (second, operator, first)].into_iter().find(fits)
}
