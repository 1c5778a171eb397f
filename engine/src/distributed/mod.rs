//! Runs a plan on workers, through `datafusion-distributed`.
//!
//! The coordinator cuts a plan into stages, joined by exchanges. A stage runs as one task on each worker, or as a single
//! task. The library moves plans and rows; where to cut, who reads what, and what to do about a lost worker is decided here.

mod exchange;
mod exec;
mod failure;
mod host;
mod job;
mod joins;
mod layout;
mod link;
mod loans;
mod placing;
mod report;
mod striping;
mod task;
mod writing;

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use hydrofoil_catalog::FileAccess;
use hydrofoil_conf::{DEFAULT_WAREHOUSE, Result};
use hydrofoil_storage::Principal;
use parking_lot::Mutex;
use url::Url;

pub(crate) use self::exchange::Exchange;
pub(crate) use self::exec::ClusterExec;
pub use self::host::Host;
pub(crate) use self::job::{Distribution, Job};
pub use self::loans::{FileSource, Loans};
pub(crate) use self::report::TaskReport;
pub use self::report::Work;
pub use self::writing::Delegation;
use crate::Engine;

type Node = Arc<dyn ExecutionPlan>;

/// How one node calls a worker.
pub trait Links: Send + Sync {
    fn channel(&self, worker: &Url) -> Result<BoxCloneSyncChannel>;
}

/// The workers, as the coordinator knows them.
pub trait Cluster: Links {
    /// Those that take new work.
    fn members(&self, warehouse: &str) -> Vec<Arc<Member>>;

    /// A query has lost it, so it gets no work until it has answered a call.
    fn suspect(&self, worker: &Url);
}

/// The rest of the cluster, as a worker knows it.
pub trait Peers: Links {
    fn open(&self, files: &FileSource) -> Result<Arc<dyn FileAccess>>;

    /// The coordinator that has that writer.
    fn principal(&self, writer: &str) -> Arc<dyn Principal>;
}

/// A worker. A query holds it for as long as it may send it work.
#[derive(Debug)]
pub struct Member {
    /// It outlasts a restart, as the worker's disk cache does.
    pub id: u64,
    pub url: Url,
    pub cores: usize,
    pub query_bytes: u64,
    /// Since it joined.
    pub work: Mutex<Work>,
}

pub(crate) struct Coordinator {
    cluster: Arc<dyn Cluster>,
    loans: Arc<Loans>,
}

impl Engine {
    /// From now on, large queries go to `cluster`. Its workers read what `loans` lend through this process.
    pub fn coordinate(&self, cluster: Arc<dyn Cluster>, loans: Arc<Loans>) {
        self.coordinator.get_or_init(|| Arc::new(Coordinator { cluster, loans }));
    }
}

impl Coordinator {
    /// The coordinator stands in for the default warehouse while that has no workers, and for no other.
    pub fn serves(&self, warehouse: &str) -> bool {
        warehouse != DEFAULT_WAREHOUSE || self.workers_in(warehouse) > 0
    }

    pub fn workers_in(&self, warehouse: &str) -> usize {
        self.cluster.members(warehouse).len()
    }
}
