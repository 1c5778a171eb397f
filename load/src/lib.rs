//! Where the rows of native tables come from: request bodies, files and Kafka, through one pipeline.
//!
//! It knows no session, and of HTTP only Stream Load's headers and replies.

mod broker;
mod insert;
mod job;
mod kafka;
mod options;
mod pipeline;
mod rejected;
mod routine;
mod stream;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use hydrofoil_cache::ByteCache;
use hydrofoil_conf::{Result, TimeZone};
use hydrofoil_tables::Tables;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use insert::InsertReport;
pub use job::{LoadKind, LoadReport, LoadState};
pub use pipeline::{Body, Counts, read_writer};
pub use routine::{RoutineLoad, RoutineState, RoutineStatus};
pub use stream::{Reply, Verb};

const RUNNING_BROKER_LOADS: usize = 4;

pub struct Loads {
    tables: Arc<Tables>,
    bytes: Arc<ByteCache>,
    time_zone: TimeZone,
    /// Such as `http://127.0.0.1:8030`, once there is a server.
    site: OnceLock<String>,
    /// By id: those that run, and the last that ended.
    jobs: Mutex<BTreeMap<u64, Arc<job::Job>>>,
    /// Stream Loads that take data, by database and label.
    open: Mutex<HashMap<(String, String), Arc<stream::Open>>>,
    broker_slots: Semaphore,
    /// By the id of the Routine Load.
    routine_statuses: Mutex<HashMap<u64, RoutineStatus>>,
    routines_changed: Notify,
    stopping: CancellationToken,
    background: TaskTracker,
}

impl Loads {
    pub fn new(tables: Arc<Tables>, bytes: Arc<ByteCache>, time_zone: TimeZone) -> Arc<Self> {
        Arc::new(Self {
            tables,
            bytes,
            time_zone,
            site: OnceLock::new(),
            jobs: Mutex::default(),
            open: Mutex::default(),
            broker_slots: Semaphore::new(RUNNING_BROKER_LOADS),
            routine_statuses: Mutex::default(),
            routines_changed: Notify::new(),
            stopping: CancellationToken::new(),
            background: TaskTracker::new(),
        })
    }

    /// For a new leader: ends what the last one left unfinished.
    pub async fn recover(&self) -> Result<()> {
        self.tables.storage.metadata().update(LoadReport::end_interrupted).await
    }

    /// Where the HTTP port is, for the addresses of rejected rows.
    pub fn set_site(&self, site: String) {
        _ = self.site.set(site);
    }

    /// Cancels every load that has not begun to commit.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    pub async fn wait(&self) {
        self.background.close();
        self.background.wait().await;
    }
}
