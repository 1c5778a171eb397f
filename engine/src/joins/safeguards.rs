//! Keeps DataFusion's join operators right with run-time filters and when memory runs out.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result, resources_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};

use crate::operators::CompactExec;

pub(crate) fn with_safeguards(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let guarded = plan.transform_up(|node| {
        let inputs = if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
            vec![FenceExec::over(Arc::clone(join.left())), Arc::clone(join.right())]
        } else if let Some(join) = node.downcast_ref::<HashJoinExec>() {
            vec![Arc::new(CompactExec(Arc::clone(join.left()))) as _, Arc::clone(join.right())]
        } else if let Some(sort) = node.downcast_ref::<SortExec>().filter(|sort| sort.fetch().is_none()) {
            vec![Arc::new(CompactExec(Arc::clone(sort.input()))) as _]
        } else if let Some(group) = node.downcast_ref::<AggregateExec>()
            && group.input().schema().fields().iter().any(|field| field.data_type().is_nested())
        {
            vec![Arc::new(CompactExec(Arc::clone(group.input()))) as _]
        } else {
            return Ok(Transformed::no(node));
        };
        Ok(Transformed::yes(replace_children_if_necessary(node, inputs)?))
    })?;
    Ok(guarded.data)
}

/// DataFusion takes a column that is constant below an outer join for constant above it too, and would not sort by it.
/// It also sorts an input of a union by just one of two equal columns, and then refuses the union's order.
/// And it leaves out a window's repartition by a constant, and then refuses the window's input.
pub(crate) fn without_false_constants(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let fenced = plan.transform_up(|node| {
        if node.is::<WindowAggExec>() || node.is::<BoundedWindowAggExec>() {
            let input = FenceExec::with(Arc::clone(node.children()[0]), true);
            return replace_children_if_necessary(node, vec![input]).map(Transformed::yes);
        }
        let hashed = node.downcast_ref::<HashJoinExec>().map(HashJoinExec::join_type);
        let join_type = hashed.or(node.downcast_ref::<NestedLoopJoinExec>().map(NestedLoopJoinExec::join_type));
        let is_uneven = node.is::<UnionExec>() && node.children().into_iter().any(has_equal_columns);
        Ok(match is_uneven || join_type.is_some_and(|join_type| join_type.is_outer()) {
            true => Transformed::yes(FenceExec::with(node, true)),
            false => Transformed::no(node),
        })
    })?;
    Ok(fenced.data)
}

fn has_equal_columns(plan: &Arc<dyn ExecutionPlan>) -> bool {
    let known = plan.properties().equivalence_properties();
    known.eq_group().iter().any(|class| class.len() > 1 && known.is_expr_constant(&class[0]).is_none())
}

/// DataFusion's pushdown of a top-N's filter finds columns by name, so it would apply a filter on `b.id` to `a.id`.
#[derive(Debug)]
pub(crate) struct FenceAmbiguousNames;

impl PhysicalOptimizerRule for FenceAmbiguousNames {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, config: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let fence = |node: Arc<dyn ExecutionPlan>| {
            Ok(match config.optimizer.enable_dynamic_filter_pushdown && has_ambiguous_names(&node) {
                true => Transformed::yes(FenceExec::over(node)),
                false => Transformed::no(node),
            })
        };
        Ok(if plan.exists(|node| Ok(node.fetch().is_some()))? { plan.transform_up(fence)?.data } else { plan })
    }

    fn name(&self) -> &str {
        "FenceAmbiguousNames"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn has_ambiguous_names(node: &Arc<dyn ExecutionPlan>) -> bool {
    let names = |plan: &Arc<dyn ExecutionPlan>| {
        plan.schema().fields().iter().map(|field| field.name().clone()).collect::<Vec<_>>()
    };
    let has_repeats = |names: &[String]| names.iter().collect::<HashSet<_>>().len() < names.len();
    let (own, inputs): (_, Vec<_>) = (names(node), node.children().into_iter().map(names).collect());
    match node.downcast_ref::<HashJoinExec>() {
        // It lets no such filter through.
        _ if node.name() == "JoinExec" => false,
        _ if has_repeats(&own) || inputs.iter().any(|input| has_repeats(input)) => true,
        // Only an inner join is sure to send a filter to just the side that its columns come from.
        Some(join) => *join.join_type() != JoinType::Inner && has_repeats(&inputs.concat()),
        None => inputs.len() > 1 && node.name() != "ScalarSubqueryExec" && inputs.iter().any(|input| *input != own),
    }
}

/// Lets no filter through, and fails if run twice.
///
/// A nested-loop join runs its left input again in order to spill it. Our scans cannot start again, and that join gets
/// unmatched rows wrong when its right side has several partitions.
#[derive(Debug)]
pub(crate) struct FenceExec {
    input: Arc<dyn ExecutionPlan>,
    /// By partition.
    has_run: Vec<OnceLock<()>>,
    /// Set if it hides what is known of the input's columns.
    blank: Option<Arc<PlanProperties>>,
}

impl FenceExec {
    fn over(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Self::with(input, false)
    }

    pub fn forgets(&self) -> bool {
        self.blank.is_some()
    }

    pub fn with(input: Arc<dyn ExecutionPlan>, forgets: bool) -> Arc<dyn ExecutionPlan> {
        let blank =
            || PlanProperties::clone(input.properties()).with_eq_properties(EquivalenceProperties::new(input.schema()));
        let blank = forgets.then(|| Arc::new(blank()));
        let has_run = vec![OnceLock::new(); input.properties().partitioning.partition_count()];
        Arc::new(Self { input, has_run, blank })
    }
}

impl ExecutionPlan for FenceExec {
    fn name(&self) -> &str {
        "FenceExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.blank.as_ref().unwrap_or(self.input.properties())
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::with(children.swap_remove(0), self.forgets()))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        match self.has_run[partition].set(()) {
            Ok(()) => self.input.execute(partition, context),
            Err(()) => resources_err!("the smaller side of a join without an equality does not fit"),
        }
    }
}

impl DisplayAs for FenceExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
