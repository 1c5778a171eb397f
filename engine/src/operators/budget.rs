//! What an operator's partitions share: its part of the memory budget, and its metrics.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, Gauge, MetricBuilder, Time};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{Stream, TryStreamExt};

#[derive(Clone)]
pub(super) struct Resources {
    pub task: Arc<TaskContext>,
    pub time: Time,
    pub spilled_bytes: Count,
    name: &'static str,
    output_rows: Count,
    memory: Gauge,
    peak_memory: Gauge,
}

/// Memory that one structure holds.
pub(super) struct Budget {
    reservation: MemoryReservation,
    resources: Resources,
}

impl Resources {
    pub fn new(name: &'static str, task: Arc<TaskContext>, metrics: &ExecutionPlanMetricsSet) -> Self {
        let metric = || MetricBuilder::new(metrics);
        Self {
            task,
            name,
            time: metric().elapsed_compute(0),
            output_rows: metric().output_rows(0),
            spilled_bytes: metric().spilled_bytes(0),
            memory: Gauge::new(),
            peak_memory: metric().gauge("peak_memory", 0),
        }
    }

    pub fn budget(&self) -> Budget {
        let consumer = MemoryConsumer::new(self.name).with_can_spill(true);
        Budget { reservation: consumer.register(self.task.memory_pool()), resources: self.clone() }
    }

    /// Each of `steps` is a short piece of work, after which the query can be cancelled, and may give a batch.
    pub fn output(
        &self,
        schema: SchemaRef,
        steps: impl Stream<Item = Result<Option<RecordBatch>>> + Send + 'static,
    ) -> SendableRecordBatchStream {
        let rows = self.output_rows.clone();
        let batches = steps.try_filter_map(|batch| async {
            tokio::task::coop::consume_budget().await;
            Ok(batch.filter(|batch| batch.num_rows() > 0))
        });
        Box::pin(RecordBatchStreamAdapter::new(schema, batches.inspect_ok(move |batch| rows.add(batch.num_rows()))))
    }
}

impl Budget {
    /// Nothing may hold more than it leaves free, so that the operators after it can still work. A little is always granted.
    pub fn try_hold(&self, bytes: usize) -> bool {
        const MOST_GRANTED_BYTES: usize = 1 << 20;
        let (pool, held) = (self.resources.task.memory_pool(), self.reservation.size());
        let limit = if let MemoryLimit::Finite(limit) = pool.memory_limit() { limit } else { usize::MAX };
        if bytes <= held.max(MOST_GRANTED_BYTES.min(limit / 64)) {
            self.hold(bytes);
            return true;
        }
        let is_granted = 2 * bytes <= limit.saturating_sub(pool.reserved().saturating_sub(held))
            && self.reservation.try_resize(bytes).is_ok();
        self.note_change(held);
        is_granted
    }

    /// For what exists already, or is the least that the operator can work with.
    pub fn hold(&self, bytes: usize) {
        let held = self.reservation.size();
        self.reservation.resize(bytes);
        self.note_change(held);
    }

    fn note_change(&self, before: usize) {
        let Resources { memory, peak_memory, .. } = &self.resources;
        memory.add(self.reservation.size());
        memory.sub(before);
        peak_memory.set_max(memory.value());
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.hold(0);
    }
}
