//! The ways in which rows pass from one stage to the next.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalExprRef};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};
use datafusion_distributed::{
    BroadcastExec, NetworkBoundary, NetworkBoundaryExt, NetworkBroadcastExec, NetworkCoalesceExec, NetworkShuffleExec,
    Stage,
};

use super::Node;
use super::layout::{Layout, Rule};
use super::placing::{Place, Placed, Placer};
use crate::operators::CompactExec;

/// One, as a user is shown it.
pub(crate) struct Exchange<'a>(&'a Node, &'a Stage);

impl Placer<'_> {
    /// Rows that are spread come to one node.
    pub fn gathered(&self, rows: Placed) -> Result<Placed> {
        if !rows.is_spread() {
            return Ok(rows);
        }
        let order = rows.node.output_ordering().cloned();
        self.gather(in_one_partition(rows.node), order, None)
    }

    /// `each` has one partition on each worker, in `order`. With more, one that is waited for could be held up behind
    /// another on the same connection.
    pub fn gather(&self, each: Node, order: Option<LexOrdering>, fetch: Option<usize>) -> Result<Placed> {
        let all = self.numbered(NetworkCoalesceExec::try_new(each, self.workers(), 1)?)?;
        Ok(Placed { node: merged(all, order, fetch), place: Place::OneNode })
    }

    /// Every worker gets all the rows.
    pub fn broadcast(&self, rows: Placed) -> Result<Node> {
        if matches!(rows.place, Place::Anywhere) {
            return Ok(rows.node);
        }
        let (node, tasks) = self.stage_of(rows);
        let head = BroadcastExec::new(Arc::new(CompactExec(node)), 1);
        self.numbered(NetworkBroadcastExec::try_new(Arc::new(head), tasks)?)
    }

    /// Rows that agree in these columns come to the same worker.
    pub fn shuffled(&self, rows: Placed, columns: Vec<usize>) -> Result<Placed> {
        let layout = Layout { columns, rule: Rule::Shuffle };
        if rows.layouts().contains(&layout) {
            return Ok(rows);
        }
        let (schema, (node, tasks)) = (rows.node.schema(), self.stage_of(rows));
        let keys =
            layout.columns.iter().map(|at| Arc::new(Column::new(schema.field(*at).name(), *at)) as PhysicalExprRef);
        let head = RepartitionExec::try_new(node, Partitioning::Hash(keys.collect(), self.partitions))?;
        let node = self.numbered(NetworkShuffleExec::try_new(Arc::new(head), tasks)?)?;
        Ok(Placed { node, place: Place::Spread(vec![layout]) })
    }

    /// Rows that are not spread come to one of the workers, and the others get none.
    pub fn scattered(&self, rows: Placed) -> Result<Node> {
        match rows.is_spread() {
            true => Ok(rows.node),
            false => self.numbered(NetworkCoalesceExec::try_new(in_one_partition(rows.node), 1, self.workers())?),
        }
    }

    /// With its number of tasks.
    fn stage_of(&self, rows: Placed) -> (Node, usize) {
        if rows.is_spread() { (rows.node, self.workers()) } else { (in_one_partition(rows.node), 1) }
    }

    pub fn numbered(&self, exchange: impl NetworkBoundary) -> Result<Node> {
        let mut stage = exchange.input_stage().clone();
        if let Stage::Local(stage) = &mut stage {
            self.stages.update(|count| count + 1);
            stage.num = self.stages.get();
        }
        Ok(exchange.with_input_stage(stage)?)
    }
}

/// It keeps the order that the partitions have.
pub(super) fn in_one_partition(node: Node) -> Node {
    let order = node.output_ordering().cloned();
    if node.output_partitioning().partition_count() == 1 { node } else { merged(node, order, None) }
}

fn merged(node: Node, order: Option<LexOrdering>, fetch: Option<usize>) -> Node {
    match order {
        Some(order) => Arc::new(SortPreservingMergeExec::new(order, node).with_fetch(fetch)),
        None => Arc::new(CoalescePartitionsExec::new(node).with_fetch(fetch)),
    }
}

/// A shuffle's or a broadcast's stage without its top, which the library adds again on the worker.
pub(super) fn below_head(stage: &Node) -> Option<&Node> {
    let is_head = stage.is::<BroadcastExec>() || stage.is::<RepartitionExec>();
    is_head.then(|| stage.children()[0])
}

impl<'a> Exchange<'a> {
    pub fn of(node: &'a Node) -> Option<Self> {
        Some(Self(node, node.as_network_boundary()?.input_stage()))
    }

    pub fn stage(&self) -> usize {
        self.1.num()
    }

    /// Only the coordinator has it.
    pub fn producer(&self) -> Option<&'a Node> {
        self.1.local_plan().map(|stage| below_head(stage).unwrap_or(stage))
    }
}

impl fmt::Display for Exchange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.0.output_partitioning() {
            Partitioning::Hash(keys, _) if self.0.is::<NetworkShuffleExec>() => {
                format!("shuffle, keys=[{}]", Vec::from_iter(keys.iter().map(ToString::to_string)).join(", "))
            }
            _ if self.0.is::<NetworkBroadcastExec>() => "broadcast".to_owned(),
            _ => "gather".to_owned(),
        };
        write!(f, "Exchange: {kind}, stage={}, tasks={}", self.stage(), self.1.task_count())
    }
}
