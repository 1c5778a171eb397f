//! Has workers write the rows of a plan, so that only descriptions of files come back.

use std::sync::Arc;

use datafusion::logical_expr::{LogicalPlanBuilder, lit};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion_distributed::NetworkCoalesceExec;
use futures::TryStreamExt;
use hydrofoil_catalog::FileAccess;
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::{NativeTable, NewFiles};
use serde::de::DeserializeOwned;

use super::placing::{Place, Placed, Placer, over};
use super::{Distribution, Node};
use crate::optimize::WithSharedExec;
use crate::write::{RouteExec, WriteExec, Writing, WritingNode};
use crate::{Engine, Pins, Plan, Settings, Writer};

pub struct Delegation<'a> {
    pub writer: Arc<dyn Writer>,
    pub table: &'a NativeTable,
    pub files: Arc<NewFiles>,
    /// For a writer that reads files by itself, with whether they are all remote. The plan's rows are then of no account.
    pub source: Option<(Arc<dyn FileAccess>, bool)>,
}

impl Plan {
    pub fn is_for_workers(&self) -> bool {
        self.run.job.is_some()
    }
}

impl Engine {
    /// `plan` [is for workers](Plan::is_for_workers). Gives what each task reports, in their order.
    pub async fn delegate<T: DeserializeOwned>(self: &Arc<Self>, plan: Plan, to: Delegation<'_>) -> Result<Vec<T>> {
        let Delegation { writer, table, files, source } = to;
        let job = plan.run.job.clone().ok_or_else(|| Error::internal("a write was delegated without workers"))?;
        let (distribution, enabled) = (Arc::clone(&job.distribution), job.enabled);
        drop((plan, job));
        let is_source_remote = source.as_ref().is_some_and(|(_, is_remote)| *is_remote);
        let node = WritingNode::Coordinator { permit: files.permit(table)?, files, is_source_remote };
        let writing = Writing { writer, engine: Arc::clone(self), source: source.map(|(source, _)| source), node };
        distribution.writing.get_or_init(|| Arc::new(writing));
        let batches = distribution.plan(enabled, Vec::new()).await?.execute()?;
        WriteExec::reports(&batches.try_collect::<Vec<_>>().await?)
    }

    /// For a [`Delegation`] with a source of about so many rows. `None` if that is no work for workers.
    pub async fn plan_for_source(&self, rows: u64, settings: Settings<'_>) -> Result<Option<Plan>> {
        let cluster = self.coordinator.get().zip(settings.warehouse);
        let cluster =
            cluster.filter(|(coordinator, (name, least_rows))| rows >= *least_rows && coordinator.serves(name));
        let Some((coordinator, (warehouse, _))) = cluster else { return Ok(None) };
        let one_row = LogicalPlanBuilder::empty(true).project([lit(1)])?.build()?;
        let query = self.plan(&one_row, &Pins::new(), &[]).await?.query;
        let query = query.ok_or_else(|| Error::internal("a plan has no query"))?;
        let distribution = Distribution::new(self, coordinator, warehouse, (vec![one_row], query));
        distribution.plan(settings.enabled, Vec::new()).await.map(Some)
    }
}

/// It goes below the operators that only supply the others, and pass their first input on.
pub(super) fn with_write(root: Node, writing: &Arc<Writing>) -> datafusion::common::Result<Node> {
    if !root.is::<WithSharedExec>() && root.name() != "ScalarSubqueryExec" {
        return Ok(Arc::new(WriteExec::new(root, Arc::clone(writing))));
    }
    let mut inputs = Vec::from_iter(root.children().into_iter().cloned());
    inputs[0] = with_write(Arc::clone(&inputs[0]), writing)?;
    over(&root, inputs)
}

impl Placer<'_> {
    /// Rows that have come to one node may be in an order, so one task writes them all.
    pub fn write(&self, write: &WriteExec) -> datafusion::common::Result<Placed> {
        let (mut rows, mut write) = (self.place(&write.input)?, write.clone());
        if rows.is_spread()
            && let Some(node) = RouteExec::over(Arc::clone(&rows.node), Arc::clone(&write.writing.writer))
        {
            let tablet = node.schema().fields().len() - 1;
            rows = self.shuffled(Placed { node, place: Place::Spread(Vec::new()) }, vec![tablet])?;
            write.is_routed = true;
        }
        write.input = Arc::clone(&rows.node);
        if rows.is_spread() || write.reads_files() {
            write.tasks = self.workers();
            return self.gather(Arc::new(write), None, None);
        }
        if rows.place == Place::Coordinator {
            return Ok(Placed { node: Arc::new(write), place: Place::Coordinator });
        }
        let report = self.numbered(NetworkCoalesceExec::try_new(Arc::new(write), 1, 1)?)?;
        Ok(Placed { node: Arc::new(CoalescePartitionsExec::new(report)), place: Place::OneNode })
    }
}
