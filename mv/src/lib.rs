//! Logical and materialized views: their definitions, whether they are fresh, their refresh and its schedule.
//!
//! Freshness is identity, never time: a view records the files that each partition was built from, and is fresh for
//! a statement if the statement's pinned versions have those same files. It knows no protocol and no session.

mod advisor;
mod basis;
mod catch_up;
mod changed_tables;
mod choice;
mod compute;
mod ddl;
mod definition;
mod file_lists;
mod following;
mod in_step;
mod index;
mod job;
mod keys;
mod layout;
mod offer;
mod options;
mod partitions;
mod records;
mod refresh;
mod resolution;
mod retention;
mod rollups;
mod runs;
mod schedule;
mod selection;
mod sources;
mod violations;

use std::collections::HashMap;
use std::sync::Arc;

use hydrofoil_catalog::VersionId;
use hydrofoil_conf::TableName;
use hydrofoil_engine::Engine;
use hydrofoil_storage::Storage;
use parking_lot::Mutex;

pub use advisor::{Accelerated, Advice, Proposal, UnusedView, Usage, Watch};
pub use ddl::check_name;
pub use definition::bind_stored;
pub use file_lists::with_addresses;
pub use options::ViewOptions;
pub use records::{
    Build, Database, LogicalView, MaterializedView, Object, RefreshMode, RefreshRequest, RunState, TaskRun,
};
pub use resolution::{Lakes, Resolved};
pub use retention::Retention;
pub use rollups::Rollup;
pub use runs::RunHandle;
pub use schedule::next_time;
pub use selection::{Selection, UsedView, Verdict};

pub struct Views {
    storage: Arc<Storage>,
    engine: Arc<Engine>,
    lakes: Arc<dyn Lakes>,
    /// The latest binding of each view, by id.
    definitions: Mutex<HashMap<u64, Arc<definition::Definition>>>,
    index: Mutex<Arc<index::Index>>,
    /// The rows of the latest version of each table that a choice of views has needed.
    table_rows: Mutex<HashMap<TableName, (VersionId, u64)>>,
    runs: runs::Runs,
    /// Of each rollup, by id.
    lanes: Mutex<HashMap<u64, Arc<in_step::Lane>>>,
    advisor: advisor::Advisor,
}

impl Views {
    pub fn new(storage: Arc<Storage>, engine: Arc<Engine>, lakes: Arc<dyn Lakes>) -> Arc<Self> {
        Arc::new(Self {
            storage,
            engine,
            lakes,
            definitions: Mutex::default(),
            index: Mutex::default(),
            table_rows: Mutex::default(),
            runs: runs::Runs::default(),
            lanes: Mutex::default(),
            advisor: Default::default(),
        })
    }

    /// For a new leader: ends what the last one left unfinished.
    pub async fn recover(self: &Arc<Self>) -> hydrofoil_conf::Result<()> {
        self.discard_provisional_views().await?;
        self.fail_interrupted_runs().await?;
        for (view, _) in MaterializedView::rollups_of(&self.storage.metadata().snapshot(), None)? {
            self.realign_rollup(view.id).await?;
        }
        self.load_usage()
    }

    /// For a follower: lets go of the views that the leader has dropped, and of what was computed for their queries.
    pub fn forget_dropped(&self) {
        let snapshot = self.storage.metadata().snapshot();
        self.definitions.lock().retain(|id, _| MaterializedView::get(&snapshot, *id).is_ok());
    }
}
