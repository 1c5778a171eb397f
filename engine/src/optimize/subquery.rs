//! Subqueries in expressions, as joins to the rows that the expression is over.
//!
//! The binder has dealt with the NULLs of IN, and made each correlated value an aggregate of one group.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::logical_expr::expr::InSubquery;
use datafusion::logical_expr::{Expr, ExprSchemable, Subquery};
use hydrofoil_conf::{Error, ErrorKind};

use super::expression::{column, inlined, scalar};
use super::import::Importer;
use super::tree::{Kind, Node, Op};

/// Each is one more join on top of the last, and planning recurses through them.
const MOST_STACKED_JOINS: usize = 500;

pub fn has_subquery(expression: &Expr) -> bool {
    let is_subquery = |part: &Expr| Ok(matches!(part, Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_)));
    expression.exists(is_subquery).unwrap_or(true)
}

impl Importer {
    pub fn filter(&mut self, written: Vec<&Expr>, mut rows: Node) -> Result<Node> {
        let (with_subqueries, plain): (Vec<_>, Vec<_>) = written.into_iter().partition(|test| has_subquery(test));
        let mut tests = Vec::new();
        for test in plain {
            let numbered = self.expression(test, &mut rows)?;
            tests.extend(self.query.columns.tests(numbered)?);
        }
        rows = rows.filtered(std::mem::take(&mut tests));
        for test in with_subqueries {
            match test {
                Expr::Exists(exists) => {
                    let kind = if exists.negated { Kind::Anti } else { Kind::Semi };
                    self.match_rows(&mut rows, kind, &exists.subquery, None)?
                }
                Expr::InSubquery(test) => {
                    let value = self.expression(&test.expr, &mut rows)?;
                    self.match_rows(&mut rows, self.kind_of(test), &test.subquery, Some(value))?
                }
                _ => {
                    let numbered = self.expression(test, &mut rows)?;
                    tests.extend(self.query.columns.tests(numbered)?);
                }
            }
        }
        Ok(rows.filtered(tests))
    }

    /// EXISTS, or IN where NULL counts as false. The value that IN looks for is numbered already.
    pub fn marked(&mut self, test: Expr, rows: &mut Node) -> Result<Expr> {
        let (subquery, value, is_negated) = match test {
            Expr::Exists(exists) => (exists.subquery, None, exists.negated),
            Expr::InSubquery(test) if !test.negated => (test.subquery, Some(*test.expr), false),
            other => return internal_err!("{other} is not a condition of its own"),
        };
        let mark = self.query.columns.add(Arc::new(Field::new("mark", DataType::Boolean, false)));
        self.match_rows(rows, Kind::Mark(mark), &subquery, value)?;
        Ok(if is_negated { !column(mark) } else { column(mark) })
    }

    pub fn scalar_subquery(&mut self, subquery: &Subquery, rows: &mut Node) -> Result<Expr> {
        let (mut inner, ids) = self.plan(&subquery.subquery)?;
        if inner.outer_columns().is_empty() {
            return Ok(scalar(self.query.add_part(inner), ids[0], &self.query.columns));
        }
        check_height(rows)?;
        // What is computed from the aggregates must also be computed for a row that has no group.
        let mut value = column(ids[0]);
        while let Op::Compute(values) = &inner.op {
            value = inlined(value, values);
            inner = inner.inputs.remove(0);
        }
        let (joined, defaults) = self.query.join_one_row(rows.take(), inner)?;
        *rows = joined;
        Ok(inlined(value, &defaults))
    }

    fn kind_of(&self, test: &InSubquery) -> Kind {
        let value_is_known =
            self.current_schemas().any(|schema| test.expr.nullable(schema.as_ref()).is_ok_and(|may| !may));
        match test.negated {
            false => Kind::Semi,
            true if value_is_known && !test.subquery.subquery.schema().field(0).is_nullable() => Kind::Anti,
            true => Kind::NotIn,
        }
    }

    fn match_rows(&mut self, rows: &mut Node, kind: Kind, subquery: &Subquery, value: Option<Expr>) -> Result<()> {
        check_height(rows)?;
        let (inner, ids) = self.plan(&subquery.subquery)?;
        let value = value.map(|value| self.settled(value, rows)).transpose()?;
        let tests = Vec::from_iter(value.map(|value| value.eq(column(ids[0]))));
        *rows = self.query.join_dependent(rows.take(), kind, inner, tests)?;
        Ok(())
    }
}

fn check_height(rows: &Node) -> Result<()> {
    let stacked = std::iter::successors(Some(rows), |node| node.inputs.first());
    if stacked.filter(|node| matches!(node.op, Op::Join(_))).count() >= MOST_STACKED_JOINS {
        return Err(too_large(&format!("more than {MOST_STACKED_JOINS} joins and subqueries on top of one another")));
    }
    Ok(())
}

pub fn too_large(what: &str) -> DataFusionError {
    Error::new(ErrorKind::ResourceLimit, format!("the query has {what}; split it up")).into()
}
