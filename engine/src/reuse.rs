//! Plans that run again, skipping optimisation and physical planning: small ones with any arguments, and large ones
//! over one table.
//!
//! A placeholder may stay open only in a scan's filters, because only the scans are planned anew for each run.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::{ChildrenPropertiesMode, ReplaceChildrenOptions};
use hydrofoil_conf::{Result, TableName};
use hydrofoil_functions::parameters;

use crate::planner::SMALL_INPUT_ROWS;
use crate::scan::{Scan, ScanExec, ScanRequest};
use crate::{Engine, Pins, Plan};

/// Valid for any versions of its tables that have the same schemas. It keeps none of their files.
pub struct ReusablePlan {
    template: Arc<dyn ExecutionPlan>,
    requests: Vec<Arc<ScanRequest>>,
    fixed_arguments: BTreeSet<usize>,
    /// The rows that a parallel plan was made for.
    large_rows: Option<u64>,
}

impl ReusablePlan {
    pub(crate) fn new(
        (logical, physical): (&LogicalPlan, &Arc<dyn ExecutionPlan>),
        requests: Vec<Arc<ScanRequest>>,
        fixed_arguments: BTreeSet<usize>,
        is_small: bool,
    ) -> Option<Self> {
        // These keep results between their operators, or read something that has no version.
        let walk = logical.apply_with_subqueries(|node| {
            Ok(match node {
                LogicalPlan::Subquery(_) | LogicalPlan::RecursiveQuery(_) => TreeNodeRecursion::Stop,
                LogicalPlan::TableScan(scan) if !scan.source.is::<Scan>() => TreeNodeRecursion::Stop,
                _ => TreeNodeRecursion::Continue,
            })
        });
        if walk.ok()? == TreeNodeRecursion::Stop {
            return None;
        }
        // A large one without a scan holds its answer, a count from the table's metadata.
        let leaf = std::iter::successors(Some(physical), |node| node.children().first().copied()).last()?;
        let large_rows = if is_small { None } else { Some(leaf.downcast_ref::<ScanExec>()?.scan().rows_to_read()) };
        Some(Self { template: fresh_copy(physical, &[]).ok()?, requests, fixed_arguments, large_rows })
    }

    /// The arguments that were compiled in, and so must be the same in every run.
    pub fn fixed_arguments(&self) -> &BTreeSet<usize> {
        &self.fixed_arguments
    }

    pub fn tables(&self) -> impl Iterator<Item = &TableName> {
        self.requests.iter().map(|request| &request.table)
    }

    /// `None` if it would now read so much more, or less, that the query deserves another plan.
    pub async fn instantiate(&self, engine: &Engine, pins: &Pins, arguments: &[ScalarValue]) -> Result<Option<Plan>> {
        let mut scans = Vec::with_capacity(self.requests.len());
        for request in &self.requests {
            if request.colocation.is_some()
                && request.colocation != pins.get(&request.table).and_then(|now| now.colocation())
            {
                return Ok(None);
            }
            scans.push(Scan::plan(request, pins, arguments, engine).await?);
        }
        let rows = scans.iter().map(Scan::rows_to_read).sum::<u64>();
        let mode = match self.large_rows {
            None if rows <= SMALL_INPUT_ROWS => &engine.inline,
            Some(planned) if rows > SMALL_INPUT_ROWS && rows < planned + planned / 4 => &engine.parallel,
            _ => return Ok(None),
        };
        if self.large_rows.is_none() {
            engine.threads().note_hit();
        }
        engine.runner.plan(fresh_copy(&self.template, &scans)?, &mode.task, self.large_rows.is_none()).map(Some)
    }
}

/// Shares no run-time state with `node`. Each leaf takes the one of `scans` that was planned from its request.
fn fresh_copy(node: &Arc<dyn ExecutionPlan>, scans: &[Scan]) -> Result<Arc<dyn ExecutionPlan>> {
    if let Some(leaf) = node.downcast_ref::<ScanExec>() {
        let replanned = scans.iter().find(|scan| Arc::ptr_eq(&scan.request, &leaf.scan().request));
        return Ok(Arc::new(leaf.with_scan(replanned.unwrap_or(leaf.scan()).clone())));
    }
    let children = node.children().into_iter().map(|child| fresh_copy(child, scans)).collect::<Result<_>>()?;
    let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Keep);
    Ok(Arc::clone(node).replace_children(children, options)?.reset_state()?)
}

/// Notes in `fixed` which arguments it put in. A planned scan keeps its filters to itself.
pub(crate) fn fix_parameters_outside_scans(
    plan: LogicalPlan,
    arguments: &[ScalarValue],
    fixed: &mut BTreeSet<usize>,
) -> Result<LogicalPlan> {
    if arguments.is_empty() {
        return Ok(plan);
    }
    let plan = plan.transform_up_with_subqueries(|node| {
        let names = NamePreserver::new(&node);
        node.map_expressions(|expression| {
            let used = parameters::indexes(&expression);
            if used.is_empty() {
                return Ok(Transformed::no(expression));
            }
            fixed.extend(used);
            let name = names.save(&expression);
            Ok(Transformed::yes(name.restore(parameters::substitute(expression, arguments)?)))
        })
    })?;
    Ok(plan.data)
}
