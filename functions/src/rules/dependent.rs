//! Marks the subqueries that DataFusion's rules cannot turn into joins, or would get wrong. The engine has its own.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, TableReference};
use datafusion::logical_expr::{LogicalPlan, SubqueryAlias};

const MARK: &str = "__dependent";

pub fn marked_dependent(subquery: LogicalPlan) -> Result<LogicalPlan> {
    SubqueryAlias::try_new(Arc::new(subquery), TableReference::bare(MARK)).map(LogicalPlan::SubqueryAlias)
}

pub fn has_dependent_subquery(plan: &LogicalPlan) -> bool {
    let walk = plan.apply_with_subqueries(|node| {
        let is_marked = matches!(node, LogicalPlan::SubqueryAlias(alias) if alias.alias.table() == MARK);
        Ok(if is_marked { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    !matches!(walk, Ok(TreeNodeRecursion::Continue))
}
