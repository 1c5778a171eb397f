//! Refreshes a table's rollups right after each of its commits, outside the queue and the history of other refreshes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::future::join_all;
use hydrofoil_conf::Result;
use hydrofoil_storage::NativeTable;

use crate::{MaterializedView, RefreshRequest, Views};

/// A commit waits no longer for a rollup, and not at all for one that is being built or is still behind.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// One rollup's refreshes go through it in turn.
#[derive(Default)]
pub(crate) struct Lane {
    pub turn: tokio::sync::Mutex<()>,
    /// A refresh has yet to get its turn. It will also take every commit that comes until then.
    is_awaited: AtomicBool,
    is_behind: AtomicBool,
    /// The table version at which it was last brought in step.
    version: AtomicU64,
}

impl Views {
    /// To be called after a commit to the table with that id, or with `None` after any statement that defines tables.
    /// It cannot fail: a rollup that is behind is brought up to date for a query, or passed over.
    pub async fn keep_rollups_in_step(self: &Arc<Self>, table: Option<u64>) {
        let rollups = MaterializedView::rollups_of(&self.storage.metadata().snapshot(), table).unwrap_or_default();
        let steps = rollups.into_iter().map(|(view, _)| async move {
            if let Err(error) = self.keep_in_step(view.id, table.is_some()).await {
                tracing::debug!("`{}` stays behind its table: {error}", view.name);
            }
        });
        join_all(steps).await;
    }

    pub(crate) fn lane(&self, id: u64) -> Arc<Lane> {
        Arc::clone(self.lanes.lock().entry(id).or_default())
    }

    async fn keep_in_step(self: &Arc<Self>, id: u64, has_commit: bool) -> Result<()> {
        let is_realigned = !has_commit && self.realign_rollup(id).await?;
        let snapshot = self.storage.metadata().snapshot();
        let Ok(view) = MaterializedView::get(&snapshot, id) else {
            self.lanes.lock().remove(&id);
            return Ok(());
        };
        let (lane, Some(rollup)) = (self.lane(id), &view.rollup) else { return Ok(()) };
        let version = NativeTable::get(&snapshot, rollup.table)?.version;
        if view.build(&snapshot)?.is_none() || !is_realigned && lane.version.load(Relaxed) == version {
            return Ok(());
        }
        drop(snapshot);
        let is_behind = lane.is_behind.load(Relaxed);
        if lane.is_awaited.swap(true, Relaxed) && is_behind {
            return Ok(());
        }
        let (views, own_lane) = (Arc::clone(self), Arc::clone(&lane));
        let step = self.runs.stopping.clone().run_until_cancelled_owned(async move {
            let _turn = own_lane.turn.lock().await;
            own_lane.is_awaited.store(false, Relaxed);
            let outcome = views.refresh_in_time(&view, &RefreshRequest::scheduled()).await;
            own_lane.is_behind.store(false, Relaxed);
            outcome.map(|_| own_lane.version.store(version, Relaxed))
        });
        let step = self.runs.tasks.spawn(step);
        match tokio::time::timeout(if is_behind { Duration::ZERO } else { LONGEST_WAIT }, step).await {
            Ok(Ok(Some(outcome))) => return outcome,
            Ok(_) => {}
            Err(_) => lane.is_behind.store(lane.turn.try_lock().is_err(), Relaxed),
        }
        Ok(())
    }
}
