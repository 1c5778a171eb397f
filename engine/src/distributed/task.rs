//! One stage of one query, as a worker runs it.
//!
//! A join's filters pass to the stage below it without the network: that stage has a task on the same worker.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, internal_err, resources_err};
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::{RecordBatchReceiverStreamBuilder, RecordBatchStreamAdapter};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use futures::{FutureExt, StreamExt, TryStreamExt};
use hydrofoil_conf::Error;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::sync::mpsc::Sender;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::failure::Failure;
use super::host::Assignment;
use super::{Exchange, Host, Node, TaskReport, Work};
use crate::Plan;
use crate::operators::{Offer, batch_of, compacted, unordered};
use crate::physical::{ready_to_run, with_top_n_filters};
use crate::running::{BATCHES_AHEAD, StopOnDrop, Threads, profiled};
use crate::scan::ScanExec;
use crate::write::WriteExec;

/// For filters that the join here has not made yet, although that on another worker has. One that spills makes none.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub(super) struct TaskExec {
    task: Arc<Task>,
    properties: Arc<PlanProperties>,
}

/// From a task to that of a stage which it reads.
#[derive(Default)]
pub(super) struct Mailbox {
    offers: OnceLock<Vec<Offer>>,
    /// The reader will make no more filters.
    is_closed: AtomicBool,
}

struct Task {
    host: Arc<Host>,
    assignment: Assignment,
    inbox: Arc<Mailbox>,
    /// By stage.
    outboxes: Vec<(usize, Arc<Mailbox>)>,
    started: OnceCell<Result<(), Arc<DataFusionError>>>,
    state: Mutex<State>,
    ended: CancellationToken,
}

enum State {
    Received(Node),
    Running { plan: Box<Plan>, _stop: Option<StopOnDrop>, _counted: TaskTrackerToken },
    Ended,
}

impl TaskExec {
    pub fn new(host: Arc<Host>, assignment: Assignment, plan: Node) -> Result<Self> {
        if plan.output_partitioning().partition_count() != assignment.partitions {
            return internal_err!("a task arrived with another number of partitions");
        }
        let mut outboxes = Vec::new();
        plan.apply(|node| {
            outboxes
                .extend(Exchange::of(node).map(|input| (input.stage(), host.mailbox(assignment.query, input.stage()))));
            Ok(TreeNodeRecursion::Continue)
        })?;
        let properties = unordered(&assignment.schema, assignment.partitions);
        let (inbox, ended) = (host.mailbox(assignment.query, assignment.stage), host.stopping.child_token());
        let (started, state) = (OnceCell::new(), State::Received(plan).into());
        Ok(Self { task: Arc::new(Task { host, assignment, inbox, outboxes, started, state, ended }), properties })
    }
}

impl Task {
    async fn start(&self) -> Result<()> {
        let began = Instant::now();
        if self.assignment.has_reader_here {
            self.wait(began, || self.inbox.offers.get().is_some()).await;
        }
        let offers = self.inbox.offers.get().filter(|_| self.assignment.has_reader_here).cloned().unwrap_or_default();
        self.prepare(offers.clone())?;
        self.wait(began, || offers.iter().all(Offer::is_ready)).await;
        Ok(())
    }

    async fn wait(&self, began: Instant, is_done: impl Fn() -> bool) {
        while !is_done() && !self.inbox.is_closed.load(Relaxed) && began.elapsed() < LONGEST_WAIT {
            tokio::time::sleep(Duration::from_micros(200)).await;
        }
    }

    fn prepare(&self, offers: Vec<Offer>) -> Result<()> {
        let mut state = self.state.lock();
        let State::Received(root) = &*state else { return Ok(()) };
        let (engine, Assignment { enabled, is_profiled, caches_all, .. }) = (&self.host.engine, &self.assignment);
        let post = |leaf: &Node, offers: Vec<Offer>| {
            let stage = Exchange::of(leaf).map(|input| input.stage());
            let outbox = self.outboxes.iter().find(|(known, _)| Some(*known) == stage);
            outbox.map(|(_, outbox)| outbox.offers.set(offers));
        };
        let settings = engine.parallel.state.config_options();
        let root = ready_to_run(with_top_n_filters(Arc::clone(root), settings)?, settings, *enabled, (offers, &post))?;
        self.outboxes.iter().for_each(|(_, outbox)| _ = outbox.offers.set(Vec::new()));
        let root = if *is_profiled { profiled(root)? } else { root };
        let plan = Box::new(engine.runner.plan(root, &engine.parallel.task, false)?);
        if *caches_all {
            plan.cache_all();
        }
        *state = State::Running { _stop: plan.stop_on_drop(), plan, _counted: self.host.running.token() };
        Ok(())
    }

    async fn run(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
        output: Sender<Result<RecordBatch>>,
    ) -> Result<()> {
        let started = self.started.get_or_init(|| async { self.start().await.map_err(Arc::new) }).await;
        started.clone().map_err(DataFusionError::Shared)?;
        let mut batches = match &*self.state.lock() {
            State::Running { plan, .. } => plan.root.execute(partition, context)?,
            _ => return Err(self.cut_short()),
        };
        let memory = self.host.engine.memory();
        while let Some(batch) = batches.try_next().await? {
            // The library keeps them all, and takes their memory without asking.
            if self.assignment.is_broadcast && memory.reserved() > memory.query_bytes() {
                return resources_err!("the rows that a join sends to every worker do not fit");
            }
            if output.send(fit_to_send(batch)).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    fn cut_short(&self) -> DataFusionError {
        Failure::lost(&self.assignment.worker, "it stopped before its task was done").into()
    }

    fn end(&self) -> Option<TaskReport> {
        self.ended.cancel();
        let State::Running { plan, .. } = std::mem::replace(&mut *self.state.lock(), State::Ended) else { return None };
        let mut work = Work { tasks: 1, cache: plan.cache_report(), ..Work::default() };
        for node in plan.operators() {
            work.rows_read += node.downcast_ref().map_or(0, ScanExec::rows_read);
            if let Some(write) = node.downcast_ref::<WriteExec>() {
                (work.rows_written, work.bytes_written) = write.written();
            }
            let received =
                Exchange::of(node).and_then(|_| node.metrics()?.sum(|it| it.value().name() == "bytes_transferred"));
            work.bytes_received += received.map_or(0, |bytes| bytes.as_usize() as u64);
        }
        let Assignment { worker, stage, is_profiled, .. } = &self.assignment;
        let lines = if *is_profiled { plan.lines() } else { Vec::new() };
        Some(TaskReport { worker: worker.clone(), stage: *stage, work, lines })
    }
}

/// Text inside a nested value would be sent with all the buffers that it was picked from.
fn fit_to_send(batch: RecordBatch) -> Result<RecordBatch> {
    let fit =
        |column: &ArrayRef| if column.data_type().is_nested() { compacted(column) } else { Ok(Arc::clone(column)) };
    batch_of(batch.schema_ref(), batch.columns().iter().map(fit).collect::<Result<_>>()?, batch.num_rows())
}

impl ExecutionPlan for TaskExec {
    fn name(&self) -> &str {
        "TaskExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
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

    /// The stream ends with all its rows or with an error. The library would take a panic for the end of the rows.
    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (task, mut output) =
            (Arc::clone(&self.task), RecordBatchReceiverStreamBuilder::new(self.schema(), BATCHES_AHEAD));
        let sender = output.tx();
        let work = async move {
            let outcome = task.ended.run_until_cancelled(task.run(partition, context, sender)).await;
            task.outboxes.iter().for_each(|(_, outbox)| outbox.is_closed.store(true, Relaxed));
            outcome.unwrap_or_else(|| Err(task.cut_short()))
        };
        let started = async move {
            output.spawn_on(work, Threads::prompt());
            output.build()
        };
        let worker = self.task.assignment.worker.clone();
        let batches = AssertUnwindSafe(started.flatten_stream()).catch_unwind().map(move |next| {
            let next = next.unwrap_or_else(|_| Err(Error::internal("a task panicked").into()));
            next.map_err(|error| Failure::of(error, Some(&worker)).into())
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    /// The library asks once, when the coordinator has ended or dropped the query. It gives no other sign of that.
    fn metrics(&self) -> Option<MetricsSet> {
        self.task.end()?.as_metrics()
    }
}

impl DisplayAs for TaskExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for TaskExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
