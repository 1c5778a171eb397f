//! Makes a grouped definition store all that rollups need: every key, every aggregate, and each group's row count.
//!
//! `SELECT shop, avg(qty) ... GROUP BY shop, day` thus also stores `day`, `sum(qty)`, `count(qty)` and `count(*)`.
//! An aggregate that does not merge gets a state that does, and a top-N definition stores what it is ordered by.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, Filter, LogicalPlan, Projection, SubqueryAlias, cast, ident, lit,
};
use hydrofoil_functions::aggregate::{self, Summary};
use hydrofoil_functions::rollup;

#[derive(Debug, Clone)]
pub struct HiddenColumn {
    /// The expression that it holds.
    pub description: String,
    pub kind: HiddenKind,
    /// Views exist that were stored without it.
    pub is_optional: bool,
}

#[derive(Debug, Clone)]
pub enum HiddenKind {
    GroupKey,
    RowCount,
    SortKey,
    State {
        function: String,
    },
    /// An aggregate that no rollup could use, so it need not be stored.
    Unmergeable,
}

/// The plan's own outputs come first, then the hidden columns. A final ORDER BY goes, since a view has no order.
pub fn with_hidden_columns(definition: &LogicalPlan) -> Result<(LogicalPlan, Vec<HiddenColumn>)> {
    let visible = definition.schema().fields().len();
    let (plan, mut carried) = carry(definition)?;
    carried.retain(|(position, _)| *position >= visible);
    carried.sort_by_key(|(position, _)| *position);
    Ok((plan, carried.into_iter().map(|(_, column)| column).collect()))
}

/// Also returns where in the plan's output each column of its topmost aggregate is. New ones are appended.
fn carry(plan: &LogicalPlan) -> Result<(LogicalPlan, Vec<(usize, HiddenColumn)>)> {
    match plan {
        LogicalPlan::Sort(sort) if sort.fetch.is_none() => carry(&sort.input),
        LogicalPlan::SubqueryAlias(alias) => {
            let (input, carried) = carry(&alias.input)?;
            Ok((LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(Arc::new(input), alias.alias.clone())?), carried))
        }
        LogicalPlan::Filter(filter) => {
            let (input, carried) = carry(&filter.input)?;
            Ok((LogicalPlan::Filter(Filter::try_new(filter.predicate.clone(), Arc::new(input))?), carried))
        }
        LogicalPlan::Projection(projection) => {
            let (input, mut carried) = carry(&projection.input)?;
            let mut outputs = projection.expr.clone();
            for (index, (position, _)) in carried.iter_mut().enumerate() {
                let column = Expr::Column(input.schema().qualified_field(*position).into());
                *position = outputs.iter().position(|output| output.clone().unalias() == column).unwrap_or_else(|| {
                    // A grouping id is unsigned, which no stored type is.
                    let is_unsigned = input.schema().field(*position).data_type().is_unsigned_integer();
                    let column = if is_unsigned { cast(column.clone(), DataType::Int64) } else { column.clone() };
                    outputs.push(column.alias(format!("__hidden_{index}")));
                    outputs.len() - 1
                });
            }
            Ok((LogicalPlan::Projection(Projection::try_new(outputs, Arc::new(input))?), carried))
        }
        LogicalPlan::Limit(limit) => {
            let LogicalPlan::Sort(sort) = limit.input.as_ref() else { return Ok((plan.clone(), Vec::new())) };
            let columns = sort.expr.iter().filter_map(|key| key.expr.try_as_col());
            let positions: BTreeSet<usize> =
                columns.filter_map(|key| plan.schema().maybe_index_of_column(key)).collect();
            let key = HiddenColumn { description: "sort key".to_owned(), kind: HiddenKind::SortKey, is_optional: true };
            Ok((plan.clone(), positions.into_iter().map(|position| (position, key.clone())).collect()))
        }
        LogicalPlan::Aggregate(grouped) => with_states(grouped),
        _ => Ok((plan.clone(), Vec::new())),
    }
}

/// Stored columns are named by their place, so further ones must come last.
fn with_states(grouped: &Aggregate) -> Result<(LogicalPlan, Vec<(usize, HiddenColumn)>)> {
    let row_count = aggregate::count().call(vec![lit(1i64)]);
    let state = |call: &Expr| match call.clone().unalias() {
        Expr::AggregateFunction(call) => Some(Expr::AggregateFunction(rollup::state_of(&call)?.call)),
        _ => None,
    };
    let states =
        grouped.aggr_expr.iter().filter_map(state).filter(|state| state.get_type(grouped.input.schema()).is_ok());
    let mut aggregates = grouped.aggr_expr.clone();
    for added in std::iter::once(row_count.clone()).chain(states) {
        if !aggregates.iter().any(|call| call.clone().unalias() == added) {
            aggregates.push(added.alias(format!("__added_{}", aggregates.len())));
        }
    }

    let (keys, has_sets) = match &grouped.group_expr[..] {
        [Expr::GroupingSet(sets)] => {
            (sets.distinct_expr().into_iter().cloned().chain([ident(Aggregate::INTERNAL_GROUPING_ID)]).collect(), true)
        }
        keys => (keys.to_vec(), false),
    };
    let describe = |expression: &Expr| {
        let expression = expression.clone().unalias();
        let kind = match &expression {
            _ if expression == row_count => HiddenKind::RowCount,
            Expr::AggregateFunction(call) if rollup::merge(call, lit(0)).is_none() => HiddenKind::Unmergeable,
            Expr::AggregateFunction(call) => HiddenKind::State { function: call.func.name().to_owned() },
            _ => HiddenKind::GroupKey,
        };
        let is_summary = matches!(&expression, Expr::AggregateFunction(call) if Summary::of(&call.func).is_some());
        HiddenColumn { description: expression.human_display().to_string(), kind, is_optional: has_sets || is_summary }
    };
    let carried = keys.iter().chain(&aggregates).map(describe).enumerate().collect();
    let grouped = Aggregate::try_new(Arc::clone(&grouped.input), grouped.group_expr.clone(), aggregates)?;
    Ok((LogicalPlan::Aggregate(grouped), carried))
}
