//! The calls to a worker, as the library makes them. Here a task gets its share, and a broken call names its worker.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::grpc::create_worker_client;
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest, GetWorkerInfoResponse,
    MaybeEncoded, SetPlanRequest, WorkerChannel, WorkerToCoordinatorMsg,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use url::Url;

use super::failure::Failure;
use super::host::parcel;
use super::{Job, Links, TaskReport};

pub(super) struct Dialer {
    pub links: Arc<dyn Links>,
    /// Only the coordinator has one.
    pub job: Option<Arc<Job>>,
}

struct Link {
    worker: Url,
    channel: Box<dyn WorkerChannel>,
    job: Option<Arc<Job>>,
}

#[async_trait]
impl ChannelResolver for Dialer {
    async fn get_worker_client_for_url(&self, worker: &Url) -> Result<Box<dyn WorkerChannel>> {
        let channel = create_worker_client(self.links.channel(worker)?);
        Ok(Box::new(Link { worker: worker.clone(), channel, job: self.job.clone() }))
    }
}

#[async_trait]
impl WorkerChannel for Link {
    /// The library looks at how this call went only once the query is over, so the job is told at once.
    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        mut request: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        task: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        let job = self.job.clone().ok_or_else(|| internal_datafusion_err!("only a coordinator starts tasks"))?;
        let (worker, failing) = (self.worker.clone(), Arc::clone(&job));
        let fail = move |error| failing.fail(Failure::of_call(error, &worker));
        request.plan = MaybeEncoded::Encoded(parcel(&request, &job).map_err(&fail)?);
        let replies = self.channel.coordinator_channel(headers, request, messages, metrics, task).await;
        let replies = replies.map_err(&fail)?.map_err(fail).inspect_ok(move |reply| {
            if let WorkerToCoordinatorMsg::TaskMetrics(metrics) = reply {
                metrics.pre_order_plan_metrics.iter().filter_map(TaskReport::among).for_each(|report| job.add(report));
            }
        });
        Ok(replies.boxed())
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        request: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        task: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let worker = self.worker.clone();
        let blame = move |error| Failure::of_call(error, &worker).into();
        let partitions = self.channel.execute_task(headers, request, metrics, task).await.map_err(&blame)?;
        Ok(partitions.into_iter().map(|batches| batches.map_err(blame.clone()).boxed()).collect())
    }

    async fn get_worker_info(&mut self, request: GetWorkerInfoRequest) -> Result<GetWorkerInfoResponse> {
        self.channel.get_worker_info(request).await
    }
}
