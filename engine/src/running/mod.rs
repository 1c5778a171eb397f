//! Runs plans: on which threads, within what memory, in whose turn, and so that they can be stopped.

mod admission;
mod analysis;
mod checkpoint;
mod join_conditions;
mod memory;
mod profile;
mod threads;
mod window;

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_conf::{Config, DEFAULT_WAREHOUSE, Error, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;

pub use admission::Queue;
pub(crate) use analysis::{Line, profiled};
pub(crate) use checkpoint::{pausing, with_checkpoints};
pub use memory::MemoryBudget;
pub use threads::{Threads, aside};

use self::admission::Admission;
use self::join_conditions::Stop;
pub(crate) use self::join_conditions::StopOnDrop;
use crate::distributed::Job;
use crate::{BatchStream, Engine, Plan};

/// A small plan that has computed for this long leaves its caller's task, which other connections wait behind.
const INLINE_TIME: Duration = Duration::from_millis(2);
pub(crate) const BATCHES_AHEAD: usize = 2;
/// A query whose reader keeps it waiting for this long gives up its turn.
const SLOW_READER: Duration = Duration::from_millis(100);

/// What the plans of one engine share as they run.
pub(crate) struct Runner {
    pub memory: Arc<MemoryBudget>,
    pub threads: Threads,
    admission: Arc<Admission>,
    /// By the name of any other warehouse than the default one.
    other_admissions: Mutex<HashMap<String, Arc<Admission>>>,
}

/// How one plan is run.
#[derive(Clone)]
pub(crate) struct Run {
    runner: Arc<Runner>,
    is_small: bool,
    /// Set if the plan has an operator that does not pause by itself.
    stop: Option<Stop>,
    /// Set if workers run a part of it.
    pub job: Option<Arc<Job>>,
}

impl Runner {
    pub fn new(config: &Config, memory: Arc<MemoryBudget>) -> Arc<Self> {
        let admission = Arc::new(Admission::new(config));
        Arc::new(Self { memory, threads: Threads::new(config), admission, other_admissions: Mutex::default() })
    }

    fn admission(&self, warehouse: &str) -> Arc<Admission> {
        if warehouse == DEFAULT_WAREHOUSE {
            return Arc::clone(&self.admission);
        }
        let mut others = self.other_admissions.lock();
        Arc::clone(others.entry(warehouse.to_owned()).or_insert_with(|| Arc::new(self.admission.another())))
    }

    /// `root` has its checkpoints.
    pub fn plan(
        self: &Arc<Self>,
        root: Arc<dyn ExecutionPlan>,
        task: &Arc<TaskContext>,
        is_small: bool,
    ) -> Result<Plan> {
        let (root, stop) = join_conditions::stoppable(root)?;
        let run = Run { runner: Arc::clone(self), is_small, stop, job: None };
        Ok(Plan { root, task: Arc::clone(task), reusable: None, query: None, run })
    }
}

impl Engine {
    pub fn queue(&self, warehouse: &str) -> Queue {
        self.runner.admission(warehouse).queue()
    }
}

impl Plan {
    /// Dropping the stream stops the work. The caller holds the pins for as long as the stream.
    pub fn execute(&self) -> Result<BatchStream> {
        let batches = self.execute_once()?;
        Ok(match &self.run.job {
            Some(job) => Arc::clone(job).with_retries(batches),
            None => batches,
        })
    }

    pub(crate) fn stop_on_drop(&self) -> Option<StopOnDrop> {
        self.run.stop.clone().map(Stop::on_drop)
    }

    pub(crate) fn execute_once(&self) -> Result<BatchStream> {
        let (root, task, Run { runner, is_small, stop, job }) =
            (Arc::clone(&self.root), Arc::clone(&self.task), self.run.clone());
        if is_small && stop.is_none() {
            return inline(root, task);
        }
        let started = async move {
            let admission = runner.admission(job.as_ref().map_or(DEFAULT_WAREHOUSE, |job| &job.distribution.warehouse));
            let turn = if is_small { None } else { Some(admission.admit(&runner.memory).await?) };
            let threads = if is_small { Threads::prompt() } else { runner.threads.for_large_work() };
            let batches = threads::within(threads, || execute_stream(root, task))?;
            let stop = stop.map(Stop::on_drop);
            Ok::<_, Error>(computed_on(threads, batches, turn).inspect(move |_| _ = &stop))
        };
        Ok(stream::once(started).try_flatten().boxed())
    }
}

/// Starts on the task that polls it, which spares a view hit two changes of thread.
fn inline(root: Arc<dyn ExecutionPlan>, task: Arc<TaskContext>) -> Result<BatchStream> {
    let threads = Threads::prompt();
    let mut batches = Some(threads::within(threads, || execute_stream(root, task))?);
    let (mut moved, mut spent) = (None::<BatchStream>, Duration::ZERO);
    let next = move |context: &mut std::task::Context| {
        if let Some(batches) = batches.take_if(|_| spent > INLINE_TIME) {
            moved = Some(computed_on(threads, batches, None));
        }
        let Some(batches) = &mut batches else {
            return moved.as_mut().map_or(Poll::Ready(None), |moved| moved.poll_next_unpin(context));
        };
        let start = Instant::now();
        let next = threads::within(threads, || batches.poll_next_unpin(context));
        spent += start.elapsed();
        next.map_err(Error::from)
    };
    Ok(stream::poll_fn(next).boxed())
}

fn computed_on(
    threads: &Handle,
    mut batches: SendableRecordBatchStream,
    mut turn: Option<OwnedSemaphorePermit>,
) -> BatchStream {
    let mut output = RecordBatchReceiverStreamBuilder::new(batches.schema(), BATCHES_AHEAD);
    let sender = output.tx();
    let pump = async move {
        while let Some(batch) = batches.try_next().await? {
            if turn.is_some() && tokio::time::timeout(SLOW_READER, sender.reserve()).await.is_err() {
                turn = None;
            }
            if sender.send(Ok(batch)).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    output.spawn_on(pump, threads);
    output.build().map_err(Error::from).boxed()
}
