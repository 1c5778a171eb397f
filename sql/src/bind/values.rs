//! The VALUES of an INSERT. Each keeps its own type, since a type common to its column could change it.

use std::collections::HashSet;

use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast;
use hydrofoil_conf::Result;

use super::names::{Block, Clause, Columns, Site};
use super::parameter::Lifter;
use super::{Binder, Context, Relations, Shared, contains, subquery_of};
use crate::Query;

pub enum InsertedValue {
    Default,
    Literal(Expr),
    Computed(Expr),
}

/// `None` unless the query is VALUES alone, without subqueries.
pub fn bind_values(
    query: &Query,
    context: &Context,
    relations: &dyn Relations,
) -> Result<Option<Vec<Vec<InsertedValue>>>> {
    let syntax = query.syntax();
    let ast::SetExpr::Values(values) = syntax.body.as_ref() else { return Ok(None) };
    if syntax.with.is_some() || syntax.order_by.is_some() || syntax.limit_clause.is_some() || syntax.fetch.is_some() {
        return Ok(None);
    }
    super::query::check_clauses(syntax)?;
    let (shared, kept_constant, columns) = (Shared::new(relations), HashSet::new(), Columns::default());
    let binder = Binder { shared: &shared, context, query, lifter: &Lifter::new(&kept_constant), foreign: None };
    let site = Site::new(Block { ctes: None, outer: None, lifts: false }, &columns, Clause::Standalone);
    let stored = |value| binder.trino().into_iter().try_fold(value, |value, rules| rules.exported(value));
    let value = |written: &ast::Expr| match written {
        ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("DEFAULT") => {
            Ok(Some(InsertedValue::Default))
        }
        _ => binder.expr(written, &site).and_then(stored).map(|value| match binder.written_literal(written) {
            Some(_) => Some(InsertedValue::Literal(value.expr)),
            None if contains(&value.expr, |part| subquery_of(part).is_some()) => None,
            None => Some(InsertedValue::Computed(value.expr)),
        }),
    };
    values.rows.iter().map(|row| row.content.iter().map(value).collect()).collect()
}
