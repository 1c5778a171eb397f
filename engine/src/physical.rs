//! The physical rules, in order: a few of DataFusion's, our operators, and then the rest of DataFusion's.

use std::sync::{Arc, LazyLock};

use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::aggregate_statistics::AggregateStatistics;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_optimizer::limited_distinct_aggregation::LimitedDistinctAggregation;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_optimizer::output_requirements::OutputRequirements;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::sorts::sort::SortExec;
use hydrofoil_conf::{Optimization, Optimizations};

use crate::joins::{FenceAmbiguousNames, with_safeguards, without_false_constants};
use crate::operators::{AtLeaf, Offer, with_colocated_joins, with_key_filters, with_own_operators, with_own_sorts};
use crate::running::with_checkpoints;

type Rules = Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>>;

/// Those that must see DataFusion's own operators.
pub(crate) fn first_rules() -> Rules {
    vec![
        Arc::new(OutputRequirements::new_add_mode()),
        Arc::new(AggregateStatistics::new()),
        Arc::new(LimitedDistinctAggregation::new()),
    ]
}

pub(crate) fn finish_plan(
    plan: Arc<dyn ExecutionPlan>,
    logical: &LogicalPlan,
    config: &ConfigOptions,
    enabled: Optimizations,
) -> Result<Arc<dyn ExecutionPlan>> {
    static LATER_RULES: LazyLock<Rules> = LazyLock::new(|| {
        let mut rules = PhysicalOptimizer::new().rules;
        // Ordinary filters have sunk already.
        let mut left_out = first_rules();
        left_out.push(Arc::new(FilterPushdown::new()));
        for rule in left_out {
            rules.iter().position(|known| known.name() == rule.name()).map(|position| rules.remove(position));
        }
        let pushdown = rules.iter().position(|rule| rule.name() == FilterPushdown::new_post_optimization().name());
        rules.insert(pushdown.unwrap_or(0), Arc::new(FenceAmbiguousNames));
        rules
    });
    let enabled = if has_filtered_window(logical)? { enabled.without(Optimization::Windows) } else { enabled };
    let plan = without_false_constants(with_own_operators(plan, enabled)?)?;
    let plan = LATER_RULES.iter().try_fold(plan, |plan, rule| rule.optimize(plan, config))?;
    let sends_filters = config.optimizer.enable_dynamic_filter_pushdown;
    let plan = if enabled.has(Optimization::Sorting) { with_own_sorts(plan, sends_filters)? } else { plan };
    with_safeguards(plan)
}

/// Adds what ties operators to one process. Until then, a plan can be sent to another.
pub(crate) fn ready_to_run(
    plan: Arc<dyn ExecutionPlan>,
    config: &ConfigOptions,
    enabled: Optimizations,
    (offers, at_leaf): (Vec<Offer>, AtLeaf),
) -> Result<Arc<dyn ExecutionPlan>> {
    let has_filters = config.optimizer.enable_dynamic_filter_pushdown && enabled.has(Optimization::RuntimeFilters);
    let plan = if has_filters { with_key_filters(plan, offers, at_leaf)? } else { plan };
    with_checkpoints(if enabled.has(Optimization::ColocatedJoins) { with_colocated_joins(plan)? } else { plan })
}

/// The ties between a top-N and its scans, which a plan loses when it is sent.
pub(crate) fn with_top_n_filters(
    plan: Arc<dyn ExecutionPlan>,
    config: &ConfigOptions,
) -> Result<Arc<dyn ExecutionPlan>> {
    match plan.exists(|node| Ok(node.is::<SortExec>() && node.fetch().is_some()))? {
        true => FilterPushdown::new_post_optimization().optimize(plan, config),
        false => Ok(plan),
    }
}

/// A physical window function shows neither its `FILTER` nor its `IGNORE NULLS`.
fn has_filtered_window(plan: &LogicalPlan) -> Result<bool> {
    let is_filtered = |call: &Expr| matches!(call.clone().unalias_nested().data, Expr::WindowFunction(call) if call.params.filter.is_some() || call.params.null_treatment.is_some());
    let walk = plan.apply_with_subqueries(|node| {
        let is_found = matches!(node, LogicalPlan::Window(window) if window.window_expr.iter().any(is_filtered));
        Ok(if is_found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    Ok(walk == TreeNodeRecursion::Stop)
}
