//! Decides, from the scans up, where each operator runs, and puts exchanges where that changes.
//!
//! An operator stays on the workers only if it is known to be right on a part of its input. Any other gets all its rows.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::execution_plan::{ChildrenPropertiesMode, ReplaceChildrenOptions};
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};
use datafusion_distributed::NetworkCoalesceExec;

use super::exchange::in_one_partition;
use super::layout::{Layout, Rule};
use super::striping::{Striping, sources};
use super::{ClusterExec, Job, Node};
use crate::operators::{CompactExec, GroupExec, OrderExec, WindowExec, column_below};
use crate::optimize::ExpectedRows;
use crate::scan::ScanExec;
use crate::sending::{can_travel, can_travel_whole};
use crate::write::WriteExec;

/// Each of their rows comes of one row of one input, whatever the others are.
const ROW_BY_ROW: [&str; 8] = [
    "CompactExec",
    "CooperativeExec",
    "FenceExec",
    "FilterExec",
    "ProjectionExec",
    "RepartitionExec",
    "UnionExec",
    "UnnestExec",
];

pub(super) struct Placer<'a> {
    pub job: &'a Arc<Job>,
    /// Of each task.
    pub partitions: usize,
    pub expected: ExpectedRows,
    pub stages: Cell<usize>,
    striping: Striping,
}

/// Where an operator can run. Each but the last asks more than the one before.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    /// It is small and always gives the same rows, so each worker that needs them computes them.
    Anywhere,
    OneNode,
    Coordinator,
    /// Each worker has a part of the rows.
    Spread(Vec<Layout>),
}

pub(super) struct Placed {
    pub node: Node,
    pub place: Place,
}

impl<'a> Placer<'a> {
    pub fn new(job: &'a Arc<Job>, partitions: usize, expected: ExpectedRows) -> Self {
        Self { job, partitions, expected, stages: Cell::new(0), striping: Striping::default() }
    }

    pub fn workers(&self) -> usize {
        self.job.workers.len()
    }

    fn worker_ids(&self) -> Vec<u64> {
        self.job.workers.iter().map(|worker| worker.id).collect()
    }

    pub fn distribute(mut self, root: Node) -> Result<Node> {
        let root = match self.workers() {
            0 => root,
            1 => self.on_one_worker(root)?,
            _ => {
                self.striping = Striping::of(&root, &self.worker_ids());
                self.gathered(self.place(&root)?)?.node
            }
        };
        let cut = |node: Node| match node.children().iter().any(|child| child.is::<NetworkCoalesceExec>()) {
            true => Ok(Transformed::yes(Arc::new(ClusterExec { plan: node, job: Arc::clone(self.job) }) as _)),
            false => Ok(Transformed::no(node)),
        };
        Ok(root.transform_down(cut)?.data)
    }

    /// It needs no exchange but the last.
    fn on_one_worker(&self, node: Node) -> Result<Node> {
        if !reads_much(&node)? {
            return Ok(node);
        }
        // An operator above it may count on which partition a row is in.
        let is_hashed = matches!(node.output_partitioning(), Partitioning::Hash(..));
        if !is_hashed && can_travel_whole(&node)? {
            let whole = in_one_partition(node);
            return Ok(self.gather(Arc::new(CompactExec(whole)), None, None)?.node);
        }
        let inputs = node.children().into_iter().map(|input| self.on_one_worker(Arc::clone(input)));
        over(&node, inputs.collect::<Result<_>>()?)
    }

    pub fn place(&self, node: &Node) -> Result<Placed> {
        if let Some(scan) = node.downcast_ref::<ScanExec>() {
            return Ok(match scan.scan() {
                own if own.is_for_workers => self.large_scan(node, scan)?,
                scan if scan.is_repeatable() => Placed { node: Arc::clone(node), place: Place::Anywhere },
                _ => Placed { node: Arc::clone(node), place: Place::OneNode },
            });
        }
        if let Some(write) = node.downcast_ref() {
            return self.write(write);
        }
        if let Some(join) = self.colocated_join(node)? {
            return Ok(join);
        }
        let mut inputs = node.children().into_iter().map(|input| self.place(input)).collect::<Result<Vec<_>>>()?;
        let is_bound = !can_travel(node) || inputs.iter().any(|input| input.place == Place::Coordinator);
        if is_bound || !inputs.iter().any(Placed::is_spread) {
            return self.on_one_node(node, inputs);
        }
        if node.name() == "UnionExec" {
            let inputs = inputs.into_iter().map(|input| self.scattered(input)).collect::<Result<_>>()?;
            return Ok(Placed { node: over(node, inputs)?, place: Place::Spread(Vec::new()) });
        }
        match inputs.len() {
            1 => self.over_spread_rows(node, inputs.remove(0)),
            _ => self.join(node, inputs),
        }
    }

    fn large_scan(&self, node: &Node, exec: &ScanExec) -> Result<Placed> {
        let (scan, layout) = (exec.scan(), |column, rule| Layout { columns: vec![column], rule });
        let unique = scan.unique_outputs().into_iter().filter(|column| can_be_hashed(node, *column));
        let mut layouts = Vec::from_iter(unique.map(|column| layout(column, Rule::Unknown)));
        let node = if let Some(stripes) = self.striping.of_scan(node)
            && let Some(striped) = scan.striped_among(self.workers(), stripes)
        {
            layouts.extend(scan.clustered_output().map(|column| layout(column, Rule::Stripes(stripes.clone()))));
            Arc::new(exec.with_scan(striped))
        } else {
            self.divided(node)?
        };
        Ok(Placed { node, place: Place::Spread(layouts) })
    }

    /// Every scan at or below `node` is divided among the workers.
    pub fn divided(&self, node: &Node) -> Result<Node> {
        let ids = self.worker_ids();
        let divide = |node: Node| match node.downcast_ref::<ScanExec>() {
            Some(scan) => Ok(Transformed::yes(Arc::new(scan.with_scan(scan.scan().divided_among(&ids))) as _)),
            None => Ok(Transformed::no(node)),
        };
        Ok(Arc::clone(node).transform_up(divide)?.data)
    }

    pub fn on_one_node(&self, node: &Node, inputs: Vec<Placed>) -> Result<Placed> {
        let mut is_steady = node.fetch().is_none();
        node.apply_expressions(&mut |expression| {
            is_steady &= !is_volatile(expression);
            Ok(TreeNodeRecursion::Continue)
        })?;
        let own = match node.name() {
            _ if !can_travel(node) => Place::Coordinator,
            name if is_steady && (ROW_BY_ROW.contains(&name) || name == "JoinExec") => Place::Anywhere,
            _ => Place::OneNode,
        };
        let inputs = inputs.into_iter().map(|input| self.gathered(input)).collect::<Result<Vec<_>>>()?;
        let place = inputs.iter().map(|input| input.place.clone()).fold(own, Place::max);
        Ok(Placed { node: over(node, inputs.into_iter().map(|input| input.node).collect())?, place })
    }

    fn over_spread_rows(&self, node: &Node, input: Placed) -> Result<Placed> {
        if let Some(group) = node.downcast_ref::<GroupExec>() {
            return self.group(node, group, input);
        }
        if let Some(window) = node.downcast_ref::<WindowExec>() {
            let keys = window.partition_by().iter().filter_map(as_column);
            let keys: Vec<_> = keys.filter(|key| can_be_hashed(&input.node, *key)).collect();
            return match input.layouts().iter().any(|it| it.columns.iter().all(|column| keys.contains(column))) {
                _ if keys.is_empty() => self.on_one_node(node, vec![input]),
                true => on_each_part(node, input),
                _ => on_each_part(node, self.shuffled(input, keys)?),
            };
        }
        let order = match (node.downcast_ref::<OrderExec>(), node.downcast_ref::<SortPreservingMergeExec>()) {
            (Some(sort), _) => Some(sort.order.clone()),
            (_, merge) => merge.map(|merge| merge.expr().clone()),
        };
        if order.is_some() || node.name() == "CoalescePartitionsExec" {
            return self.gather(over(node, vec![input.node])?, order, node.fetch());
        }
        // DataFusion finishes these further up, if they have several partitions.
        let is_first_half = node.downcast_ref().is_some_and(|it: &AggregateExec| *it.mode() == AggregateMode::Partial)
            || ["LocalLimitExec", "SortExec", "SortExec(TopK)"].contains(&node.name());
        let is_repartition_by_hash =
            node.name() == "RepartitionExec" && matches!(node.output_partitioning(), Partitioning::Hash(..));
        let is_by_parts = is_first_half || ROW_BY_ROW.contains(&node.name()) && !is_repartition_by_hash;
        match is_by_parts && node.output_partitioning().partition_count() > 1 {
            true => on_each_part(node, input),
            false => self.on_one_node(node, vec![input]),
        }
    }

    fn group(&self, node: &Node, group: &GroupExec, input: Placed) -> Result<Placed> {
        let rows = Arc::clone(&input.node);
        let in_place = on_each_part(node, input)?;
        if !in_place.layouts().is_empty() {
            return Ok(in_place);
        }
        let below = (0..group.key_count()).filter_map(|key| column_below(node, &rows, key));
        let below = Vec::from_iter(below.filter(|column| can_be_hashed(&rows, *column)));
        if below.len() == group.key_count() && self.hardly_shrinks(node, group.key_count()) {
            return on_each_part(node, self.shuffled(Placed { node: rows, place: Place::Spread(Vec::new()) }, below)?);
        }
        let states = Placed { node: group.first_half(rows), place: Place::Spread(Vec::new()) };
        let keys: Vec<_> = (0..group.key_count()).filter(|key| can_be_hashed(node, *key)).collect();
        let states = if keys.is_empty() { self.gathered(states) } else { self.shuffled(states, keys) }?;
        Ok(Placed { node: group.second_half(states.node), place: states.place })
    }

    /// Then a first half on each worker would only do the grouping twice. Only the columns of scans are sampled.
    fn hardly_shrinks(&self, group: &Node, keys: usize) -> bool {
        const MANY_GROUPS: f64 = 100_000.0;
        let estimates = self.expected.of(group).zip(self.expected.of(group.children()[0]));
        estimates.is_some_and(|(groups, rows)| groups > MANY_GROUPS && groups > 0.7 * rows)
            && (0..keys).all(|key| !sources(group, key).is_empty())
    }
}

impl Placed {
    pub fn is_spread(&self) -> bool {
        matches!(self.place, Place::Spread(_))
    }

    pub fn layouts(&self) -> &[Layout] {
        if let Place::Spread(layouts) = &self.place { layouts } else { &[] }
    }
}

fn on_each_part(node: &Node, input: Placed) -> Result<Placed> {
    let node = over(node, vec![Arc::clone(&input.node)])?;
    let layouts = input.layouts().iter().flat_map(|layout| layout.above(&node, &input.node)).collect();
    Ok(Placed { node, place: Place::Spread(layouts) })
}

pub(super) fn over(node: &Node, inputs: Vec<Node>) -> Result<Node> {
    Arc::clone(node).replace_children(inputs, ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute))
}

pub(super) fn reads_much(node: &Node) -> Result<bool> {
    let is_large_scan = |node: &Node| node.downcast_ref::<ScanExec>().is_some_and(|scan| scan.scan().is_for_workers);
    node.exists(|node| Ok(is_large_scan(node) || node.downcast_ref().is_some_and(WriteExec::reads_files)))
}

pub(super) fn as_column(value: &PhysicalExprRef) -> Option<usize> {
    value.downcast_ref::<Column>().map(Column::index)
}

/// Floats that differ in bits can be equal.
pub(super) fn can_be_hashed(node: &Node, column: usize) -> bool {
    let schema = node.schema();
    !schema.field(column).data_type().is_floating() && !schema.field(column).data_type().is_nested()
}
