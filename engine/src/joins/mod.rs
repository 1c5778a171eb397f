//! Orders joins by estimated size, since DataFusion runs them as they are written.
//!
//! Each tree of inner joins is taken apart and rebuilt smallest result first. Every join then gets its smaller input on
//! the left, where the hash table is built, so that run-time filters flow to the larger one.

mod estimate;
mod graph;
mod safeguards;

use std::sync::{Arc, LazyLock};

use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Projection};
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::{Optimizer, OptimizerContext, OptimizerRule};

pub(crate) use estimate::{Domain, Estimate};
use graph::Graph;
pub(crate) use safeguards::{FenceAmbiguousNames, with_safeguards};

/// `plan` is optimised, and its tables are planned scans.
pub(crate) fn order_joins(plan: LogicalPlan) -> Result<LogicalPlan> {
    static PRUNE_COLUMNS: LazyLock<Optimizer> =
        LazyLock::new(|| Optimizer::with_rules(vec![Arc::new(OptimizeProjections::new())]));
    // Only a join with no keys may take `<=>` for them, as all its keys then treat NULL alike.
    let keyed = reorder(plan)?.transform_up_with_subqueries(|node| match &node {
        LogicalPlan::Join(join) if join.on.is_empty() && !join.null_aware => {
            ExtractEquijoinPredicate::new().rewrite(node, &OptimizerContext::new())
        }
        _ => Ok(Transformed::no(node)),
    })?;
    PRUNE_COLUMNS.optimize(keyed.data, &OptimizerContext::new(), |_, _| {})
}

fn reorder(plan: LogicalPlan) -> Result<LogicalPlan> {
    let walked = plan.transform_down_with_subqueries(|node| {
        let LogicalPlan::Join(join) = &node else { return Ok(Transformed::no(node)) };
        let rebuilt = match Graph::of(&node, &reorder)? {
            Some(graph) => graph.into_plan()?,
            None => {
                let (left, right) =
                    (reorder(LogicalPlan::clone(&join.left))?, reorder(LogicalPlan::clone(&join.right))?);
                smaller_side_first(Join { left: Arc::new(left), right: Arc::new(right), ..join.clone() })?
            }
        };
        let columns = node.schema().columns().into_iter().map(Expr::Column).collect();
        let restored = LogicalPlan::Projection(Projection::try_new(columns, Arc::new(rebuilt))?);
        Ok(Transformed::new(restored, true, TreeNodeRecursion::Jump))
    })?;
    Ok(walked.data)
}

/// The order of its columns may change.
fn smaller_side_first(join: Join) -> Result<LogicalPlan> {
    let can_swap = !join.null_aware && !matches!(join.join_type, JoinType::LeftMark | JoinType::RightMark);
    let Join { left, right, on, filter, join_type, join_constraint, null_equality, null_aware, .. } = join;
    let (left, right, on, join_type) = if can_swap && Estimate::of(&left).rows > Estimate::of(&right).rows {
        (right, left, on.into_iter().map(|(left, right)| (right, left)).collect(), join_type.swap())
    } else {
        (left, right, on, join_type)
    };
    Ok(LogicalPlan::Join(Join::try_new(
        left,
        right,
        on,
        filter,
        join_type,
        join_constraint,
        null_equality,
        null_aware,
    )?))
}
