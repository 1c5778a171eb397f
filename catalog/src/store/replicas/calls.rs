//! What one node can ask of the disk of a worker.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use bytes::Bytes;
use hydrofoil_conf::Result;
use serde::{Deserialize, Serialize};
use url::Url;
use uuid::Uuid;

/// Set once this process is part of a cluster.
pub type Disks = Arc<OnceLock<Arc<dyn WorkerDisks>>>;

#[async_trait]
pub trait WorkerDisks: Send + Sync {
    fn keepers(&self) -> Vec<Keeper>;

    /// This process, if it is one.
    fn own(&self) -> Option<Keeper>;

    /// `folder` is the volume's. Only a write has `bytes`.
    async fn call(&self, keeper: &Keeper, folder: &str, call: &DiskRequest, bytes: Bytes) -> Result<Bytes>;
}

/// A worker whose data directory outlasts it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Keeper {
    pub id: u64,
    pub url: Url,
    pub warehouse: String,
    /// False too while it drains.
    pub is_alive: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum DiskRequest {
    /// The copy is durable once it is answered.
    Write { path: String },
    /// Gives the ranges end to end, or else the whole file.
    Read { path: String, ranges: Option<Vec<Range<u64>>> },
    /// Makes a copy of another worker's.
    Fetch { path: String, from: Keeper },
    /// Gives a byte for each, which is 1 if it has a copy.
    Has { paths: Vec<String> },
    /// Gives a [`Listing`].
    List,
    /// Fails unless all of the copy matches its checksums.
    Verify { path: String },
    /// Of files that nothing needs.
    Delete { paths: Vec<String> },
    /// Of a file that others have. It is refused if this copy has been verified since the listing, because whoever did
    /// that may have removed the others.
    Trim { path: String, listed: Stamp },
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub stamp: Stamp,
    pub paths: Vec<String>,
    /// Those that have failed a checksum. They are not among `paths`.
    pub damaged: Vec<String>,
}

/// A moment in the life of one worker process.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Stamp {
    pub process: Uuid,
    pub verifications: u64,
}
