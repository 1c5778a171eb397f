//! Subqueries in expressions.
//!
//! DataFusion turns only some of them into joins, and its joins for IN cannot tell NULL from false.
//! So each is bound to a form that it gets right, or refused.

use std::sync::Arc;

use datafusion::common::{JoinType, ScalarValue, Spans};
use datafusion::functions_aggregate::any_value::any_value_udaf;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, FetchType, Filter, Limit, LogicalPlan, Operator, SkipType, Subquery, lit, when,
};
use datafusion::sql::sqlparser::ast;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar::{at_most_one_row, or_null};

use super::names::{Block, Clause, Site, seen_from_subquery};
use super::select::project;
use super::{Binder, Level, contains, outputs, refuse_present, unsupported};
use crate::limits;
use crate::starrocks::aggregates::count_rows;
use crate::starrocks::coercion::comparison_type;
use crate::starrocks::operators::case;
use crate::typed::Typed;

/// What becomes of a condition's result.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// A filter drops the row unless it is true.
    Conjunct,
    /// It is under a filter's OR, where NULL and false are still alike.
    Alternative,
    Value,
}

impl Binder<'_> {
    fn subquery(&self, query: &ast::Query, site: &Site) -> Result<LogicalPlan> {
        let _level = Level::enter(&self.shared.subquery_depth, &limits::SUBQUERY_NESTING)?;
        Ok(self.query(query, Block { ctes: site.block.ctes, outer: Some(site), lifts: site.lifts })?.plan)
    }

    pub(super) fn scalar_subquery(&self, query: &ast::Query, site: &Site) -> Result<Typed> {
        let plan = without_having(self.subquery(query, site)?)?;
        let value = only_column(&plan)?;
        if is_one_group(&plan) {
            return scalar(plan, site);
        }
        if !is_correlated(&plan) {
            return Typed::call(or_null(), vec![scalar(plan, site)?]);
        }
        let rows = aggregated(plan.clone(), count_rows())?;
        let is_single = Typed::call(at_most_one_row(), vec![scalar(rows, site)?])?;
        let any = aggregated(plan, any_value_udaf().call(vec![value.expr]))?;
        let result = case(vec![(is_single.expr, scalar(any, site)?)], None)?;
        self.shared.count_copy(&result.expr).map(|()| result)
    }

    pub(super) fn exists(&self, query: &ast::Query, negated: bool, site: &Site) -> Result<Expr> {
        has_rows(without_output(self.subquery(query, site)?)?, negated, site)
    }

    pub(super) fn in_subquery(
        &self,
        value: &ast::Expr,
        query: &ast::Query,
        negated: bool,
        site: &Site,
        usage: Use,
    ) -> Result<Expr> {
        let (value, plan) = (self.operand(value, site)?, self.subquery(query, site)?);
        let item = only_column(&plan)?;
        self.check_alike([&value.data_type, &item.data_type])?;
        let common = comparison_type(&value.data_type, &item.data_type)?;
        let value = value.cast(&common);
        let plan = project(plan, [("item", item.cast(&common).expr)])?;
        let item = only_column(&plan)?.expr;

        // The anti join that knows of NULLs takes one key, which must come from the outer rows.
        let has_one_key = usage == Use::Conjunct && !is_correlated(&plan) && value.expr.any_column_refs();
        if is_filter(site) && usage != Use::Value && (!negated || has_one_key) {
            return Ok(Expr::InSubquery(InSubquery::new(Box::new(value.expr), checked(plan, site, false)?, negated)));
        }
        let is_found = if is_filter(site) {
            let subquery = checked(plan.clone(), site, false)?;
            Expr::InSubquery(InSubquery::new(Box::new(self.shared.copy(&value)?.expr), subquery, false)).is_true()
        } else {
            let is_plain = !contains(&value.expr, |part| {
                matches!(
                    part,
                    Expr::AggregateFunction(_)
                        | Expr::WindowFunction(_)
                        | Expr::OuterReferenceColumn(..)
                        | Expr::ScalarSubquery(_)
                )
            });
            refuse_present(&[(&format!("IN (subquery) of such a value in {}", site.clause.name()), !is_plain)])?;
            let wanted = seen_from_subquery(self.shared.copy(&value)?, site.columns)?;
            has_rows(filtered(plan.clone(), item.clone().eq(wanted.expr))?, false, site)?
        };
        let has_null = has_rows(filtered(plan.clone(), item.is_null())?, false, site)?;
        let is_unknown = has_null.or(value.expr.is_null().and(has_rows(plan, false, site)?));
        let result = is_found.or(is_unknown.and(lit(ScalarValue::Boolean(None))));
        self.shared.count_copy(&result)?;
        Ok(if negated { Expr::Not(Box::new(result)) } else { result })
    }
}

fn is_filter(site: &Site) -> bool {
    matches!(site.clause, Clause::Where | Clause::Having | Clause::Qualify)
}

fn is_correlated(plan: &LogicalPlan) -> bool {
    plan.contains_outer_reference() || plan.inputs().into_iter().any(is_correlated)
}

fn only_column(plan: &LogicalPlan) -> Result<Typed> {
    let count = plan.schema().fields().len();
    let only = outputs(plan).next().filter(|_| count == 1);
    only.ok_or_else(|| Error::invalid(format!("this subquery must return one column, not {count}")))
}

/// Whether it aggregates all its rows, with no GROUP BY.
fn is_one_group(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(projection) => is_one_group(&projection.input),
        LogicalPlan::Aggregate(aggregate) => aggregate.group_expr.is_empty(),
        _ => false,
    }
}

/// As a value, no row is the same as NULL. So the HAVING of one group can be a CASE, which decorrelates correctly.
fn without_having(plan: LogicalPlan) -> Result<LogicalPlan> {
    if let LogicalPlan::Projection(projection) = &plan
        && let (LogicalPlan::Filter(having), [value]) = (projection.input.as_ref(), projection.expr.as_slice())
        && is_one_group(&having.input)
    {
        let value = when(having.predicate.clone(), value.clone().unalias()).end()?;
        return project(LogicalPlan::clone(&having.input), [("value", value)]);
    }
    Ok(plan)
}

fn filtered(plan: LogicalPlan, test: Expr) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Filter(Filter::try_new(test, Arc::new(plan))?))
}

fn aggregated(plan: LogicalPlan, aggregate: Expr) -> Result<LogicalPlan> {
    let plan = LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(plan), Vec::new(), vec![aggregate])?);
    let result = only_column(&plan)?.expr;
    project(plan, [("value", result)])
}

/// Drops the steps that cannot change whether there is a row.
fn without_output(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    loop {
        let keeps_a_row = match &plan {
            LogicalPlan::Projection(_) | LogicalPlan::Sort(_) | LogicalPlan::Distinct(_) => true,
            LogicalPlan::Limit(limit) => {
                matches!(
                    (limit.get_skip_type()?, limit.get_fetch_type()?),
                    (SkipType::Literal(0), FetchType::Literal(None | Some(1..)))
                )
            }
            _ => false,
        };
        if !keeps_a_row {
            return project(plan, [("found", lit(true))]);
        }
        plan = plan.inputs()[0].clone();
    }
}

fn has_rows(plan: LogicalPlan, negated: bool, site: &Site) -> Result<Expr> {
    let counted = match is_correlated(&plan) {
        true if is_filter(site) => return Ok(Expr::Exists(Exists::new(checked(plan, site, false)?, negated))),
        true => plan,
        false => LogicalPlan::Limit(Limit { skip: None, fetch: Some(Box::new(lit(1_i64))), input: Arc::new(plan) }),
    };
    let count = scalar(aggregated(counted, count_rows())?, site)?.expr;
    Ok(if negated { count.eq(lit(0_i64)) } else { count.gt(lit(0_i64)) })
}

fn scalar(plan: LogicalPlan, site: &Site) -> Result<Typed> {
    let data_type = only_column(&plan)?.data_type;
    Ok(Typed { expr: Expr::ScalarSubquery(checked(plan, site, true)?), data_type })
}

fn checked(plan: LogicalPlan, site: &Site, is_scalar: bool) -> Result<Subquery> {
    if is_correlated(&plan) {
        if !is_filter(site) && !matches!(site.clause, Clause::Select | Clause::OrderBy) {
            return Err(unsupported(&format!("a correlated subquery in {}", site.clause.name())));
        }
        check_correlation(&plan, is_scalar, false)?;
    }
    Ok(Subquery { outer_ref_columns: plan.all_out_ref_exprs(), subquery: Arc::new(plan), spans: Spans::new() })
}

/// Checks that the correlated conditions can be pulled up to a join without changing the answer.
fn check_correlation(plan: &LogicalPlan, may_be_one_group: bool, is_grouped: bool) -> Result<()> {
    let refuse = |feature: &str| {
        Err(Error::unsupported(format!("a correlated subquery with {feature} is not supported; use a join")))
    };
    let (may_be_one_group, is_grouped) = match plan {
        _ if !is_correlated(plan) => return Ok(()),
        LogicalPlan::Filter(filter) => {
            let mut terms = split_conjunction(&filter.predicate).into_iter().filter(|term| term.contains_outer());
            if is_grouped && !terms.all(is_key_equality) {
                return refuse("a condition other than `column = outer value` here");
            }
            (may_be_one_group, is_grouped)
        }
        _ if plan.contains_outer_reference() => {
            return refuse("an outer column in its select list, or in HAVING without GROUP BY,");
        }
        LogicalPlan::Projection(_) => (may_be_one_group, is_grouped),
        LogicalPlan::Aggregate(aggregate) => match aggregate.group_expr.as_slice() {
            [] if !may_be_one_group => return refuse("an aggregate and no GROUP BY, unless it is used as a value,"),
            [Expr::GroupingSet(_)] => return refuse("grouping sets"),
            _ => (false, true),
        },
        LogicalPlan::Distinct(_) => (false, true),
        LogicalPlan::Sort(_) => (false, is_grouped),
        LogicalPlan::SubqueryAlias(_) => return refuse("its condition inside a derived table"),
        LogicalPlan::Join(join) if join.join_type == JoinType::Inner => (false, is_grouped),
        LogicalPlan::Limit(_) => return refuse("LIMIT"),
        _ => return refuse("a window, a set operation or an outer join above its condition"),
    };
    plan.inputs().into_iter().try_for_each(|input| check_correlation(input, may_be_one_group, is_grouped))
}

fn is_key_equality(term: &Expr) -> bool {
    let is_column = |side: &Expr| match side {
        Expr::Cast(cast) => matches!(*cast.expr, Expr::Column(_)),
        other => matches!(other, Expr::Column(_)),
    };
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = term else { return false };
    is_column(left) && !right.any_column_refs() || is_column(right) && !left.any_column_refs()
}
