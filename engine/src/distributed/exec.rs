//! The operator under which workers run. To the coordinator's own operators it is a leaf.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_distributed::{
    DistributedExec, DistributedExt, NetworkBoundaryExt, RouteTasksEvent, RouteTasksEventResponse, Stage,
};
use futures::StreamExt;
use futures::stream;
use uuid::Uuid;

use super::failure::Failure;
use super::link::Dialer;
use super::{Job, Node};

pub(crate) struct ClusterExec {
    /// It has one partition.
    pub plan: Node,
    pub(super) job: Arc<Job>,
}

impl ClusterExec {
    fn context(&self, id: Uuid, outer: &TaskContext) -> Result<Arc<TaskContext>> {
        let (job, mut settings) = (Arc::clone(&self.job), outer.session_config().clone());
        let links = Arc::clone(&job.distribution.coordinator.cluster);
        settings.set_distributed_channel_resolver(Dialer { links, job: Some(Arc::clone(&job)) });
        // Compressing takes longer than sending, on the network of a cluster.
        settings.set_distributed_compression(None)?;
        settings.set_distributed_route_tasks_handler(move |stage: RouteTasksEvent| {
            // A lone task goes to any worker.
            let first = if stage.task_count == 1 { id.as_fields().0 as usize % job.workers.len() } else { 0 };
            let workers = job.workers.iter().skip(first).take(stage.task_count);
            Some(Ok(RouteTasksEventResponse::new(workers.map(|worker| worker.url.clone()).collect())))
        });
        Ok(Arc::new(TaskContext::default().with_session_config(settings).with_runtime(outer.runtime_env())))
    }

    /// Workers tell the tasks of one run from those of another by `id`.
    fn stamped(&self, id: Uuid) -> Result<Node> {
        let stamp = |node: Node| {
            let Some(exchange) = node.as_network_boundary() else { return Ok(Transformed::no(node)) };
            let mut stage = exchange.input_stage().clone();
            if let Stage::Local(stage) = &mut stage {
                stage.query_id = id;
            }
            Ok(Transformed::yes(exchange.with_input_stage(stage)? as Node))
        };
        Ok(Arc::clone(&self.plan).transform_up(stamp)?.data)
    }
}

impl ExecutionPlan for ClusterExec {
    fn name(&self) -> &str {
        "ClusterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.plan.properties()
    }

    fn children(&self) -> Vec<&Node> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Node>) -> Result<Node> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, _: usize, outer: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let id = Uuid::new_v4();
        let run = DistributedExec::new(self.stamped(id)?).with_metrics_collection(true);
        let batches = run.execute(0, self.context(id, &outer)?)?;
        let next = |(mut batches, job): (SendableRecordBatchStream, Arc<Job>)| async move {
            let next = tokio::select! {
                biased;
                failure = job.failure.wait() => Some(Err(failure.error.clone().into())),
                next = batches.next() => next.map(|next| next.map_err(|error| job.fail(Failure::of(error, None)))),
            };
            Result::<_>::Ok(next.transpose()?.map(|batch| (batch, (batches, job))))
        };
        let batches = stream::try_unfold((batches, Arc::clone(&self.job)), next);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

impl DisplayAs for ClusterExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Cluster: warehouse={}, workers={}", self.job.distribution.warehouse, self.job.workers.len())
    }
}

impl fmt::Debug for ClusterExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}
