//! A worker's engine, and how a task gets there.
//!
//! To the library a task is a single operator, whose bytes are ours. Its own way to send plans would drop our functions.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::execution::{SessionStateBuilder, TaskContext};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion_distributed::{
    BroadcastExec, DistributedCodec, DistributedExt, ExecuteTaskRequest, MaybeEncoded, ProducerHead, SetPlanRequest,
    TaskKey, Worker, WorkerQueryContext,
};
use datafusion_proto::physical_plan::{
    ComposedPhysicalExtensionCodec, DefaultPhysicalProtoConverter, PhysicalExtensionCodec,
    PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use datafusion_proto::protobuf::{PhysicalExtensionNode, PhysicalPlanNode};
use hydrofoil_conf::Optimizations;
use parking_lot::Mutex;
use prost_plans::Message;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use url::Url;
use uuid::Uuid;

use super::exchange::below_head;
use super::link::Dialer;
use super::task::{Mailbox, TaskExec};
use super::{Job, Node, Peers};
use crate::sending::{PlanCodec, unreadable};
use crate::{Engine, ReadWriter};

pub struct Host {
    pub(crate) engine: Arc<Engine>,
    pub(crate) peers: Arc<dyn Peers>,
    pub(crate) read_writer: ReadWriter,
    /// It serves the connections.
    pub(crate) io: Handle,
    pub(super) running: TaskTracker,
    pub(super) stopping: CancellationToken,
    /// By query, and the stage that they are for.
    mailboxes: Mutex<HashMap<(Uuid, usize), Weak<Mailbox>>>,
}

/// All of a task but its operators.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub worker: Url,
    pub query: Uuid,
    pub stage: usize,
    pub schema: SchemaRef,
    pub partitions: usize,
    pub enabled: Optimizations,
    /// Whether the stage that reads it has a task on this worker too.
    pub has_reader_here: bool,
    pub is_broadcast: bool,
    pub is_profiled: bool,
    pub caches_all: bool,
}

/// A line of JSON with the assignment, and then the operators.
enum TaskCodec {
    Sending(Vec<u8>),
    Receiving(Arc<Host>),
}

impl Host {
    pub fn new(engine: Engine, peers: Arc<dyn Peers>, read_writer: ReadWriter) -> Arc<Self> {
        // Unoptimised, reading one operator can take over the default 128 KiB.
        recursive::set_minimum_stack_size(512 << 10);
        let (running, stopping) = Default::default();
        let (engine, io) = (Arc::new(engine), Handle::current());
        Arc::new(Self { engine, peers, read_writer, io, running, stopping, mailboxes: Mutex::default() })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn running_tasks(&self) -> usize {
        self.running.len()
    }

    /// Tasks fail as if the worker were lost.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    pub fn service(self: &Arc<Self>) -> Worker {
        let host = Arc::clone(self);
        let service = Worker::from_session_builder(move |mut task: WorkerQueryContext| {
            let (own, mut settings) = (&host.engine.parallel.state, task.builder.config().take().unwrap_or_default());
            settings.options_mut().execution = own.config_options().execution.clone();
            settings.options_mut().optimizer = own.config_options().optimizer.clone();
            settings.set_distributed_user_codec(TaskCodec::Receiving(Arc::clone(&host)));
            settings.set_distributed_channel_resolver(Dialer { links: Arc::clone(&host.peers) as _, job: None });
            let state = SessionStateBuilder::new().with_config(settings).with_runtime_env(own.runtime_env().clone());
            std::future::ready(Ok(state.build()))
        });
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(keep_tidy(service.clone())));
        service
    }

    pub(super) fn mailbox(&self, query: Uuid, stage: usize) -> Arc<Mailbox> {
        let mut mailboxes = self.mailboxes.lock();
        mailboxes.get(&(query, stage)).and_then(Weak::upgrade).unwrap_or_else(|| {
            let mailbox = Arc::default();
            mailboxes.retain(|_, known| known.strong_count() > 0);
            mailboxes.insert((query, stage), Arc::downgrade(&mailbox));
            mailbox
        })
    }
}

/// The library's cache of tasks lets go of ended ones, and of the rows that nobody read from them, only while it is used.
async fn keep_tidy(service: Worker) {
    const INTERVAL: Duration = Duration::from_millis(400);
    loop {
        let no_task = ExecuteTaskRequest {
            task_key: TaskKey { query_id: Uuid::nil(), stage_id: 0, task_number: 0 },
            target_partition_start: 0,
            target_partition_end: 0,
            producer_head: ProducerHead::None,
        };
        _ = tokio::join!(tokio::time::timeout(INTERVAL, service.execute_task(no_task)), tokio::time::sleep(INTERVAL));
    }
}

/// The plan of `request` as its worker takes it.
pub(super) fn parcel(request: &SetPlanRequest, job: &Job) -> Result<Vec<u8>> {
    let MaybeEncoded::Decoded(stage) = &request.plan else { return internal_err!("a task was sent twice") };
    let (plan, distribution) = (below_head(stage).unwrap_or(stage), &job.distribution);
    let assignment = Assignment {
        worker: request.target_worker_url.clone(),
        query: request.task_key.query_id,
        stage: request.task_key.stage_id,
        schema: plan.schema(),
        partitions: plan.output_partitioning().partition_count(),
        enabled: job.enabled,
        has_reader_here: below_head(stage).is_some(),
        is_broadcast: stage.is::<BroadcastExec>(),
        is_profiled: distribution.is_profiled.load(Relaxed),
        caches_all: distribution.caches_all.load(Relaxed),
    };
    let assignment = serde_json::to_vec(&assignment).map_err(|cause| internal_datafusion_err!("{cause}"))?;
    let (worker, loans) = (request.task_key.task_number, Arc::clone(&distribution.coordinator.loans));
    let operators = PlanCodec::Sending { worker, loans }.send(Arc::clone(plan))?;

    // These are the worker's codecs, in its order.
    let own = TaskCodec::Sending([&assignment[..], b"\n", &operators].concat());
    let (codecs, mut node) =
        (ComposedPhysicalExtensionCodec::new(vec![Arc::new(DistributedCodec), Arc::new(own)]), vec![]);
    codecs.try_encode(Arc::new(EmptyExec::new(plan.schema())), &mut node, &DefaultPhysicalProtoConverter {})?;
    let task = PhysicalPlanType::Extension(PhysicalExtensionNode { node, inputs: Vec::new() });
    Ok(PhysicalPlanNode { physical_plan_type: Some(task) }.encode_to_vec())
}

impl PhysicalExtensionCodec for TaskCodec {
    fn try_encode(&self, _: Node, bytes: &mut Vec<u8>, _: &dyn PhysicalProtoConverterExtension) -> Result<()> {
        let Self::Sending(task) = self else { return internal_err!("a worker sends no tasks") };
        bytes.extend(task);
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Node],
        task: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Node> {
        let (Self::Receiving(host), Some(end)) = (self, memchr::memchr(b'\n', bytes)) else {
            return Err(unreadable("it has no assignment"));
        };
        let assignment = serde_json::from_slice(&bytes[..end]).map_err(unreadable)?;
        let plan = PlanCodec::Receiving(Arc::clone(host)).receive(&bytes[end + 1..], task)?;
        Ok(Arc::new(TaskExec::new(Arc::clone(host), assignment, plan)?))
    }
}

impl std::fmt::Debug for TaskCodec {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("TaskCodec")
    }
}
