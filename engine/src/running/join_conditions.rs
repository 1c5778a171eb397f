//! DataFusion's joins do not pause while their condition rejects pairs of rows, which a single batch can keep them at for
//! minutes. So the condition itself looks out for the end of the query.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, NestedLoopJoinExecBuilder};

#[derive(Debug, Clone, Default)]
pub(super) struct Stop(Arc<AtomicBool>);

pub(crate) struct StopOnDrop(Stop);

#[derive(Debug)]
struct Stoppable {
    condition: Arc<dyn PhysicalExpr>,
    stop: Stop,
}

/// `None` for an operator that does pause.
pub(super) fn condition_of(node: &Arc<dyn ExecutionPlan>) -> Option<&JoinFilter> {
    let of_hash_join = || node.downcast_ref::<HashJoinExec>()?.filter();
    node.downcast_ref().map_or_else(of_hash_join, NestedLoopJoinExec::filter)
}

/// There is no [`Stop`] if the plan has no such join.
pub(super) fn stoppable(plan: Arc<dyn ExecutionPlan>) -> Result<(Arc<dyn ExecutionPlan>, Option<Stop>)> {
    fn has_one(node: &Arc<dyn ExecutionPlan>) -> bool {
        condition_of(node).is_some() || node.children().into_iter().any(has_one)
    }
    if !has_one(&plan) {
        return Ok((plan, None));
    }
    let stop = Stop::default();
    let plan = plan.transform_up(|node| {
        let Some(filter) = condition_of(&node) else { return Ok(Transformed::no(node)) };
        let condition = Arc::new(Stoppable { condition: Arc::clone(filter.expression()), stop: stop.clone() });
        let filter = JoinFilter::new(condition, filter.column_indices().to_vec(), Arc::clone(filter.schema()));
        Ok(Transformed::yes(match (node.downcast_ref::<NestedLoopJoinExec>(), node.downcast_ref::<HashJoinExec>()) {
            (Some(join), _) => Arc::new(NestedLoopJoinExecBuilder::from(join).with_filter(Some(filter)).build()?) as _,
            (_, Some(join)) => join.builder().with_filter(Some(filter)).build_exec()?,
            _ => node,
        }))
    })?;
    Ok((plan.data, Some(stop)))
}

impl Stop {
    pub fn on_drop(self) -> StopOnDrop {
        StopOnDrop(self)
    }
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.0.store(true, Relaxed);
    }
}

impl PhysicalExpr for Stoppable {
    fn return_field(&self, input: &Schema) -> Result<FieldRef> {
        self.condition.return_field(input)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        if self.stop.0.load(Relaxed) { exec_err!("the query has ended") } else { self.condition.evaluate(batch) }
    }

    fn children(&self) -> Vec<&Arc<dyn PhysicalExpr>> {
        vec![&self.condition]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn PhysicalExpr>>) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(Arc::new(Self { condition: children.swap_remove(0), stop: self.stop.clone() }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.condition.fmt_sql(f)
    }
}

impl PartialEq for Stoppable {
    fn eq(&self, other: &Self) -> bool {
        self.condition.eq(&other.condition)
    }
}

impl Eq for Stoppable {}

impl Hash for Stoppable {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.condition.hash(state);
    }
}

impl fmt::Display for Stoppable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.condition, f)
    }
}
