//! Subqueries in expressions.
//!
//! A join for IN cannot tell NULL from false, and one for a value must not repeat its row. So each subquery is bound to
//! a form that needs neither. Views are matched on DataFusion's joins, so the forms that it would get wrong are marked.

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType, ScalarValue, Spans};
use datafusion::functions_aggregate::any_value::any_value_udaf;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, FetchType, Filter, Limit, LogicalPlan, Operator, SkipType, Subquery, lit, when,
};
use datafusion::sql::sqlparser::ast;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::rules::marked_dependent;
use hydrofoil_functions::scalar::{at_most_one_row, or_null};

use super::expr::without_brackets;
use super::names::{Block, Clause, Site, seen_from_subquery};
use super::select::project;
use super::{Binder, Level, Rows, contains, outputs, refuse_present, subquery_of, unsupported};
use crate::limits;
use crate::starrocks::aggregates::count_rows;
use crate::starrocks::coercion::comparison_type;
use crate::starrocks::operators::{case, comparison_operator};
use crate::typed::{Typed, balanced};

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
    fn subquery(&self, query: &ast::Query, site: &Site) -> Result<Rows> {
        refuse_present(&[("a subquery inside a lambda", !site.parameters.is_empty())])?;
        let _level = Level::enter(&self.shared.subquery_depth, &limits::SUBQUERY_NESTING)?;
        self.query(query, Block { ctes: site.block.ctes, outer: Some(site), lifts: site.lifts })
    }

    pub(super) fn scalar_subquery(&self, query: &ast::Query, site: &Site) -> Result<Typed> {
        let Rows { plan, mut declared, .. } = self.subquery(query, site)?;
        Ok(Typed { declared: declared.pop().flatten(), ..self.only_value(without_having(plan)?, site)? })
    }

    fn only_value(&self, plan: LogicalPlan, site: &Site) -> Result<Typed> {
        let value = only_column(&plan)?;
        if is_one_group(&plan) {
            return scalar(plan, site);
        }
        if !is_correlated(&plan) {
            return Typed::call(or_null(), vec![scalar(plan, site)?]);
        }
        let any = aggregated(plan.clone(), any_value_udaf().call(vec![value.expr]))?;
        if is_limited_to_one_row(&plan)? {
            return scalar(any, site);
        }
        let is_single = Typed::call(at_most_one_row(), vec![scalar(aggregated(plan, count_rows())?, site)?])?;
        let result = case(vec![(is_single.expr, scalar(any, site)?)], None)?;
        self.shared.count_copy(&result.expr).map(|()| result)
    }

    pub(super) fn exists(&self, query: &ast::Query, negated: bool, site: &Site) -> Result<Expr> {
        has_rows(without_output(self.subquery(query, site)?.plan)?, negated, site)
    }

    pub(super) fn in_subquery(
        &self,
        value: &ast::Expr,
        query: &ast::Query,
        negated: bool,
        site: &Site,
        usage: Use,
    ) -> Result<Expr> {
        if let ast::Expr::Tuple(values) = without_brackets(value) {
            let values = self.operands(values, site)?;
            return self.any_row(&values, Operator::Eq, query, negated, site, usage);
        }
        let (mut value, Rows { plan, mut declared, .. }) = (self.operand(value, site)?, self.subquery(query, site)?);
        let mut item = Typed { declared: declared.pop().flatten(), ..only_column(&plan)? };
        if let Some(rules) = self.trino() {
            let mut both = rules.comparable(vec![value, item])?;
            (value, item) = (both.remove(0), both.remove(0));
        }
        self.check_alike([&value.data_type, &item.data_type])?;
        let common = comparison_type(&value.data_type, &item.data_type)?;
        let value = value.cast(&common);
        let plan = project(plan, [("item", self.in_own_zone(item.cast(&common).expr)?)])?;
        let item = only_column(&plan)?.expr;

        // The anti join that knows of NULLs takes one key, which must come from the outer rows.
        let has_one_key = usage == Use::Conjunct && !is_correlated(&plan) && value.expr.any_column_refs();
        if is_filter(site) && usage != Use::Value && (!negated || has_one_key) {
            return Ok(Expr::InSubquery(InSubquery::new(Box::new(value.expr), checked(plan, site, false)?, negated)));
        }
        let is_found = if is_filter(site) || !can_be_passed_down(&value.expr) {
            let subquery = if is_filter(site) { checked(plan.clone(), site, false)? } else { marked(plan.clone())? };
            Expr::InSubquery(InSubquery::new(Box::new(self.shared.copy(&value)?.expr), subquery, false)).is_true()
        } else {
            let wanted = seen_from_subquery(self.shared.copy(&value)?, site.columns)?;
            has_rows(filtered(plan.clone(), item.clone().eq(wanted.expr))?, false, site)?
        };
        let has_null = has_rows(filtered(plan.clone(), item.is_null())?, false, site)?;
        let is_unknown = has_null.or(value.expr.is_null().and(has_rows(plan, false, site)?));
        self.three_valued(is_found, is_unknown, negated)
    }

    /// `value operator ANY (query)`, or `ALL`.
    pub(super) fn quantified(&self, written: &ast::Expr, site: &Site, usage: Use) -> Result<Expr> {
        let (value, operator, list, is_all) = match written {
            ast::Expr::AnyOp { left, compare_op, right, .. } => (left, compare_op, right, false),
            ast::Expr::AllOp { left, compare_op, right } => (left, compare_op, right, true),
            _ => return Err(Error::internal("ANY or ALL was expected")),
        };
        // It holds for all rows unless the opposite holds for one.
        let operator = comparison_operator(operator).and_then(|own| if is_all { own.negate() } else { Some(own) });
        match (operator, without_brackets(list)) {
            (Some(Operator::Eq), ast::Expr::Subquery(query)) => self.in_subquery(value, query, is_all, site, usage),
            (Some(operator), ast::Expr::Subquery(query)) => {
                self.any_row(&[self.operand(value, site)?], operator, query, is_all, site, usage)
            }
            _ => Err(unsupported("ANY or ALL without a comparison and a subquery")),
        }
    }

    /// Whether the comparison holds between the values and the columns of some row.
    fn any_row(
        &self,
        values: &[Typed],
        operator: Operator,
        query: &ast::Query,
        negated: bool,
        site: &Site,
        usage: Use,
    ) -> Result<Expr> {
        let rows = self.subquery(query, site)?;
        let (items, plan) = (rows.columns(), rows.plan);
        let (count, wanted) = (plan.schema().fields().len(), values.len());
        if count != wanted {
            return Err(Error::invalid(format!("this subquery returns {count} columns; it must return {wanted}")));
        }
        if !values.iter().all(|value| can_be_passed_down(&value.expr)) {
            return Err(Error::unsupported(
                "ANY, ALL or a row's IN is not supported for an aggregate, a window, a subquery or a random value; \
                 compute that in a derived table",
            ));
        }
        let compare =
            |(value, item)| self.compare(seen_from_subquery(Typed::clone(value), site.columns)?, operator, item);
        let holds = balanced(values.iter().zip(items).map(compare).collect::<Result<_>>()?, Operator::And);
        let holds = self.in_own_zone(holds)?;
        if usage != Use::Value {
            let matches = if negated { holds.is_not_false() } else { holds };
            return has_rows(filtered(plan, matches)?, negated, site);
        }
        let is_found = has_rows(filtered(plan.clone(), holds.clone())?, false, site)?;
        self.three_valued(is_found, has_rows(filtered(plan, holds.is_null())?, false, site)?, negated)
    }

    fn three_valued(&self, is_found: Expr, is_unknown: Expr, negated: bool) -> Result<Expr> {
        let result = is_found.or(is_unknown.and(lit(ScalarValue::Boolean(None))));
        self.shared.count_copy(&result)?;
        Ok(if negated { Expr::Not(Box::new(result)) } else { result })
    }
}

/// Whether a subquery's filter can compute it from the outer row.
fn can_be_passed_down(value: &Expr) -> bool {
    !contains(value, |part| {
        matches!(part, Expr::AggregateFunction(_) | Expr::WindowFunction(_))
            || subquery_of(part).is_some()
            || part.is_volatile_node()
    })
}

fn is_limited_to_one_row(plan: &LogicalPlan) -> Result<bool> {
    match plan {
        LogicalPlan::Projection(projection) => is_limited_to_one_row(&projection.input),
        LogicalPlan::Limit(limit) => Ok(matches!(limit.get_fetch_type()?, FetchType::Literal(Some(..=1)))),
        _ => Ok(false),
    }
}

fn is_filter(site: &Site) -> bool {
    matches!(site.clause, Clause::Where | Clause::Having | Clause::Qualify)
}

pub(super) fn is_correlated(plan: &LogicalPlan) -> bool {
    !outer_references(plan).is_empty()
}

/// The columns that it uses, or that its subqueries do, of the queries around it.
fn outer_references(plan: &LogicalPlan) -> Vec<Expr> {
    let mut found: Vec<Expr> = plan.inputs().into_iter().flat_map(outer_references).collect();
    _ = plan.apply_expressions(|expression| {
        expression.apply(|part| {
            let own = matches!(part, Expr::OuterReferenceColumn(..)).then_some(part);
            for used in own.into_iter().chain(subquery_of(part).into_iter().flat_map(|inner| &inner.outer_ref_columns))
            {
                if !found.contains(used) {
                    found.push(used.clone());
                }
            }
            Ok(TreeNodeRecursion::Continue)
        })
    });
    let is_own = |column: &Column| plan.inputs().iter().any(|input| input.schema().has_column(column));
    found.retain(|used| !matches!(used, Expr::OuterReferenceColumn(_, column) if is_own(column)));
    found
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
    if is_correlated(&plan) && is_filter(site) {
        return Ok(Expr::Exists(Exists::new(checked(plan, site, false)?, negated)));
    }
    let limited =
        |plan| LogicalPlan::Limit(Limit { skip: None, fetch: Some(Box::new(lit(1_i64))), input: Arc::new(plan) });
    let count = aggregated(if is_correlated(&plan) { plan.clone() } else { limited(plan.clone()) }, count_rows())?;
    if !is_simple(&count, site, true) {
        return Ok(Expr::Exists(Exists::new(marked(plan)?, negated)));
    }
    let count = scalar(count, site)?.expr;
    Ok(if negated { count.eq(lit(0_i64)) } else { count.gt(lit(0_i64)) })
}

fn scalar(plan: LogicalPlan, site: &Site) -> Result<Typed> {
    let data_type = only_column(&plan)?.data_type;
    Ok(Typed::new(Expr::ScalarSubquery(checked(plan, site, true)?), data_type))
}

fn checked(plan: LogicalPlan, site: &Site, is_scalar: bool) -> Result<Subquery> {
    if is_simple(&plan, site, is_scalar) { Ok(subquery(plan)) } else { marked(plan) }
}

fn marked(plan: LogicalPlan) -> Result<Subquery> {
    Ok(subquery(marked_dependent(plan)?))
}

fn subquery(plan: LogicalPlan) -> Subquery {
    Subquery { outer_ref_columns: outer_references(&plan), subquery: Arc::new(plan), spans: Spans::new() }
}

/// Whether DataFusion's rules get it right.
fn is_simple(plan: &LogicalPlan, site: &Site, is_scalar: bool) -> bool {
    let is_near = |used: &Expr| {
        let Expr::OuterReferenceColumn(_, name) = used else { return false };
        site.columns.0.iter().any(|column| column.value.expr.try_as_col() == Some(name))
    };
    let used = outer_references(plan);
    used.is_empty()
        || (is_filter(site) || matches!(site.clause, Clause::Select | Clause::OrderBy))
            && used.iter().all(is_near)
            && can_pull_up(plan, is_scalar, false)
}

/// Whether the correlated conditions can be pulled up to a join without changing the answer.
fn can_pull_up(plan: &LogicalPlan, may_be_one_group: bool, is_grouped: bool) -> bool {
    let (may_be_one_group, is_grouped) = match plan {
        _ if !is_correlated(plan) => return true,
        LogicalPlan::Filter(filter) => {
            let mut terms = split_conjunction(&filter.predicate).into_iter().filter(|term| term.contains_outer());
            if is_grouped && !terms.all(is_key_equality) {
                return false;
            }
            (may_be_one_group, is_grouped)
        }
        _ if plan.contains_outer_reference() => return false,
        LogicalPlan::Projection(_) => (may_be_one_group, is_grouped),
        LogicalPlan::Aggregate(aggregate) => match aggregate.group_expr.as_slice() {
            [] if !may_be_one_group => return false,
            [Expr::GroupingSet(_)] => return false,
            _ => (false, true),
        },
        LogicalPlan::Distinct(_) => (false, true),
        LogicalPlan::Sort(_) => (false, is_grouped),
        LogicalPlan::Join(join) if join.join_type == JoinType::Inner => (false, is_grouped),
        _ => return false,
    };
    plan.inputs().into_iter().all(|input| can_pull_up(input, may_be_one_group, is_grouped))
}

fn is_key_equality(term: &Expr) -> bool {
    let is_column = |side: &Expr| match side {
        Expr::Cast(cast) => matches!(*cast.expr, Expr::Column(_)),
        other => matches!(other, Expr::Column(_)),
    };
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = term else { return false };
    is_column(left) && !right.any_column_refs() || is_column(right) && !left.any_column_refs()
}
