//! Puts our operators in place of DataFusion's, before it settles partitions and orders.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use hydrofoil_conf::{Optimization, Optimizations};

use super::group::{GroupExec, Grouping, Phase};
use super::join::{Join, JoinExec};
use super::window::{WindowExec, Windows, with_rank_limit};

pub(crate) fn with_own_operators(
    plan: Arc<dyn ExecutionPlan>,
    enabled: Optimizations,
) -> Result<Arc<dyn ExecutionPlan>> {
    let replaced = plan.transform_down(|node| {
        let own = match node.downcast_ref::<AggregateExec>() {
            Some(last) if enabled.has(Optimization::Grouping) => Grouping::of(last, enabled)?
                .map(|(grouping, input)| Arc::new(GroupExec::new(Arc::new(grouping), Phase::Whole, input)) as _),
            _ if let Some((windows, input)) = Windows::of(&node)?.filter(|_| enabled.has(Optimization::Windows)) => {
                Some(Arc::new(WindowExec::new(Arc::new(windows), input)) as _)
            }
            _ if enabled.has(Optimization::HashJoin) => own_join(&node)?,
            _ => None,
        };
        Ok(own.map_or_else(|| Transformed::no(node), Transformed::yes))
    })?;
    if !enabled.has(Optimization::RankLimits) {
        return Ok(replaced.data);
    }
    let limited = |node| Ok(with_rank_limit(&node)?.map_or_else(|| Transformed::no(node), Transformed::yes));
    Ok(replaced.data.transform_up(limited)?.data)
}

/// A join below a projection gives only the columns that the projection reads.
fn own_join(node: &Arc<dyn ExecutionPlan>) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    let projection = node.downcast_ref::<ProjectionExec>();
    let Some(stock) = projection.map_or(node, ProjectionExec::input).downcast_ref::<HashJoinExec>() else {
        return Ok(None);
    };
    let used: Vec<usize> = match projection {
        None => (0..stock.schema().fields().len()).collect(),
        Some(projection) => {
            let columns = projection.expr().iter().flat_map(|each| collect_columns(&each.expr));
            columns.map(|column| column.index()).collect::<BTreeSet<_>>().into_iter().collect()
        }
    };
    let Some((join, inputs)) = Join::of(stock, &used)? else { return Ok(None) };
    let join: Arc<dyn ExecutionPlan> = Arc::new(JoinExec::new(Arc::new(join), inputs, Vec::new()));
    let Some(projection) = projection else { return Ok(Some(join)) };

    let renumbered = |each: &ProjectionExpr| {
        let expression = Arc::clone(&each.expr).transform_up(|part| {
            let Some(column) = part.downcast_ref::<Column>() else { return Ok(Transformed::no(part)) };
            let position = used.partition_point(|&index| index < column.index());
            Ok(Transformed::yes(Arc::new(Column::new(column.name(), position)) as _))
        })?;
        Ok(ProjectionExpr::new(expression.data, each.alias.clone()))
    };
    let expressions = projection.expr().iter().map(renumbered).collect::<Result<Vec<_>>>()?;
    Ok(Some(Arc::new(ProjectionExec::try_new(expressions, join)?)))
}
