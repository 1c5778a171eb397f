//! Measures one operator from outside, so that all are measured alike.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, stream};

thread_local! {
    /// Of the poll in progress, the part that operators below have taken.
    static TIME_BELOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Over all partitions.
#[derive(Debug, Default)]
pub(super) struct Profile {
    pub rows: AtomicUsize,
    /// It misses the tasks that the operator starts.
    pub polled_nanos: AtomicU64,
    pub peak_bytes: AtomicUsize,
    held_bytes: AtomicUsize,
}

/// Passes an operator's reservations on to the budget.
#[derive(Debug)]
struct Meter {
    budget: Arc<dyn MemoryPool>,
    profile: Arc<Profile>,
}

impl Profile {
    pub fn execute(
        self: &Arc<Self>,
        operator: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: &TaskContext,
    ) -> Result<SendableRecordBatchStream> {
        let (mut batches, profile) = (operator.execute(partition, self.metered(context))?, Arc::clone(self));
        let next = move |context: &mut Context| {
            let (start, beside) = (Instant::now(), TIME_BELOW.take());
            let next = batches.poll_next_unpin(context);
            let elapsed = start.elapsed();
            let own = elapsed.saturating_sub(TIME_BELOW.replace(beside + elapsed));
            profile.polled_nanos.fetch_add(own.as_nanos() as u64, Relaxed);
            if let Poll::Ready(Some(Ok(batch))) = &next {
                profile.rows.fetch_add(batch.num_rows(), Relaxed);
            }
            next
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(operator.schema(), stream::poll_fn(next))))
    }

    fn metered(self: &Arc<Self>, context: &TaskContext) -> Arc<TaskContext> {
        let pool = context.memory_pool();
        let budget = Arc::clone(pool.downcast_ref::<Meter>().map_or(pool, |above| &above.budget));
        let memory_pool = Arc::new(Meter { budget, profile: Arc::clone(self) });
        let runtime = Arc::new(RuntimeEnv { memory_pool, ..RuntimeEnv::clone(&context.runtime_env()) });
        let (session, config) = (context.session_id(), context.session_config().clone());
        // Functions are bound into the plan, and none is looked up by name.
        let functions = (HashMap::new(), HashMap::new(), HashMap::new(), HashMap::new());
        Arc::new(TaskContext::new(None, session, config, functions.0, functions.1, functions.2, functions.3, runtime))
    }

    fn note_growth(&self, bytes: usize) {
        self.peak_bytes.fetch_max(self.held_bytes.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }
}

impl MemoryPool for Meter {
    fn name(&self) -> &str {
        self.budget.name()
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.budget.grow(reservation, bytes);
        self.profile.note_growth(bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.budget.shrink(reservation, bytes);
        self.profile.held_bytes.fetch_sub(bytes, Relaxed);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        self.budget.try_grow(reservation, bytes).map(|()| self.profile.note_growth(bytes))
    }

    fn reserved(&self) -> usize {
        self.budget.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.budget.memory_limit()
    }
}

impl fmt::Display for Meter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
