//! What a worker tells its coordinator, twice a second.

use std::time::Duration;

use hydrofoil_catalog::Keeper;
use hydrofoil_conf::{Error, Result};
use serde::{Deserialize, Serialize};
use url::Url;

pub(crate) const PATH: &str = "/heartbeat";
/// The coordinator calls it before it takes a worker, which may have given an address that nobody can reach.
pub(crate) const CALLBACK_PATH: &str = "/callback";
pub(crate) const INTERVAL: Duration = Duration::from_millis(500);
/// The number after the version rises whenever plans, splits or these calls change their form or their meaning.
pub(crate) const RELEASE: &str = concat!(env!("CARGO_PKG_VERSION"), "+5");

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Heartbeat {
    pub release: String,
    pub id: u64,
    pub url: Url,
    pub warehouse: String,
    /// Whether its data directory outlasts it.
    pub keeps_files: bool,
    pub cores: usize,
    pub memory_limit_bytes: u64,
    pub query_bytes: u64,
    pub reserved_bytes: u64,
    pub running_tasks: u64,
    /// It takes no new query, and stops once the coordinator has none that needs it.
    pub is_draining: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    /// A draining worker has been taken off the list, and may stop.
    pub is_released: bool,
    pub keepers: Vec<Keeper>,
}

impl Heartbeat {
    /// Of another release, nothing else can be understood.
    pub(crate) fn read(message: serde_json::Value) -> Result<Self> {
        match message["release"].as_str().unwrap_or("unknown") {
            RELEASE => serde_json::from_value(message).map_err(Error::internal),
            other => Err(Error::invalid(format!(
                "the worker is of release {other}, and the coordinator of {RELEASE}; run the same on every node"
            ))),
        }
    }
}
