//! Pauses between operators, at which a query can be cancelled and its thread can serve another.
//!
//! DataFusion pauses after a count of batches, however long each takes. These go by the clock.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{Stream, StreamExt, stream};

use super::join_conditions::condition_of;
use super::profile::Profile;
use super::window::BudgetedWindowExec;
use crate::operators::GroupExec;
use crate::scan::ScanExec;

const TIME_SLICE: Duration = Duration::from_millis(1);

thread_local! {
    /// One pause serves all the operators of a chain.
    static LAST_PAUSE: Cell<Option<Instant>> = const { Cell::new(None) };
}

#[derive(Debug)]
pub(super) struct CheckpointExec {
    pub input: Arc<dyn ExecutionPlan>,
    /// Only under `EXPLAIN ANALYZE`.
    pub profile: Option<Arc<Profile>>,
}

/// The last step of planning: no rule can see through them.
pub(crate) fn with_checkpoints(node: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    // A grouping takes the columns of its scan while they are still packed.
    let is_fused = |child: &Arc<dyn ExecutionPlan>| child.is::<ScanExec>() && node.is::<GroupExec>();
    let guarded =
        |child: &Arc<_>| if is_fused(child) { Ok(Arc::clone(child)) } else { with_checkpoints(Arc::clone(child)) };
    let children = node.children().into_iter().map(guarded).collect::<Result<_>>()?;
    let input = BudgetedWindowExec::around(replace_children_if_necessary(node, children)?);
    Ok(Arc::new(CheckpointExec { input, profile: None }))
}

impl ExecutionPlan for CheckpointExec {
    fn name(&self) -> &str {
        "CheckpointExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children.swap_remove(0), profile: self.profile.clone() }))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut batches = match &self.profile {
            Some(profile) => profile.execute(&self.input, partition, &context)?,
            None => self.input.execute(partition, context)?,
        };
        let may_not_pause = condition_of(&self.input).is_some();
        let next = move |context: &mut Context| match may_not_pause {
            // The thread's other tasks move on without it.
            true => tokio::task::block_in_place(|| batches.poll_next_unpin(context)),
            false => batches.poll_next_unpin(context),
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), pausing(stream::poll_fn(next)))))
    }
}

/// Pauses before an item whenever its reader has been busy for a time slice.
pub(crate) fn pausing<S: Stream + Unpin>(mut items: S) -> impl Stream<Item = S::Item> {
    let mut busy_since = None::<Instant>;
    stream::poll_fn(move |context| {
        let now = Instant::now();
        let is_over = |start: Instant| now - start > TIME_SLICE;
        let next = if is_over(*busy_since.get_or_insert(now)) && LAST_PAUSE.get().is_none_or(is_over) {
            LAST_PAUSE.set(Some(now));
            context.waker().wake_by_ref();
            Poll::Pending
        } else {
            items.poll_next_unpin(context)
        };
        busy_since.take_if(|_| next.is_pending());
        next
    })
}

impl DisplayAs for CheckpointExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
