//! Brings a query and a view's definition to one form before they are compared.
//!
//! Constants are folded, subqueries become joins, filters sink to the tables and unused columns go. Rules that split
//! or merge expressions, such as the one for `count(DISTINCT)`, are left for later, as they would hide a match.

use std::sync::{Arc, LazyLock};

use datafusion::common::{Result, not_impl_err};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{
    Analyzer, Optimizer, OptimizerConfig, OptimizerContext, decorrelate_predicate_subquery, eliminate_cross_join,
    eliminate_duplicated_expr, eliminate_filter, eliminate_outer_join, extract_equijoin_predicate,
    optimize_projections, push_down_filter, replace_distinct_aggregate, scalar_subquery_to_join, simplify_expressions,
};
use hydrofoil_functions::rules::{has_dependent_subquery, sound_optimizer};

pub const DEPENDENT_SUBQUERY: &str = "a subquery that is no plain join";

static RULES: LazyLock<Optimizer> = LazyLock::new(|| {
    sound_optimizer(vec![
        Arc::new(simplify_expressions::SimplifyExpressions::new()),
        Arc::new(replace_distinct_aggregate::ReplaceDistinctWithAggregate::new()),
        Arc::new(decorrelate_predicate_subquery::DecorrelatePredicateSubquery::new()),
        Arc::new(scalar_subquery_to_join::ScalarSubqueryToJoin::new()),
        Arc::new(extract_equijoin_predicate::ExtractEquijoinPredicate::new()),
        Arc::new(eliminate_duplicated_expr::EliminateDuplicatedExpr::new()),
        Arc::new(eliminate_filter::EliminateFilter::new()),
        Arc::new(eliminate_cross_join::EliminateCrossJoin::new()),
        Arc::new(eliminate_outer_join::EliminateOuterJoin::new()),
        Arc::new(push_down_filter::PushDownFilter::new()),
        Arc::new(optimize_projections::OptimizeProjections::new()),
    ])
});

pub fn normalize(plan: LogicalPlan) -> Result<LogicalPlan> {
    if has_dependent_subquery(&plan) {
        return not_impl_err!("this form of subquery, where materialized views are concerned; write it as a join");
    }
    let context = OptimizerContext::new();
    let analyzed = Analyzer::new().execute_and_check(plan, &context.options(), |_, _| {})?;
    RULES.optimize(analyzed, &context, |_, _| {})
}
