//! The files that a worker writes for a coordinator's writer. They have that writer's name, so they are kept and
//! collected as its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use hydrofoil_catalog::{Spot, VolumeAddress, VolumeStore};
use hydrofoil_conf::Result;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use crate::volumes::{wait_on, write_all};
use crate::{Folder, SegmentFiles, VolumeId};

/// What a worker needs in order to write one table's files. It holds credentials.
#[derive(Clone, Serialize, Deserialize)]
pub struct Permit {
    pub writer: String,
    pub(crate) is_shared: bool,
    pub(crate) copies: Option<usize>,
    /// Those that a worker can reach, with their names. The files of any other are handed to the coordinator.
    pub(crate) volumes: Vec<(VolumeId, String, VolumeAddress)>,
}

/// The coordinator that gave a permit, as a worker calls it. Calls fail once its writer has ended.
#[async_trait]
pub trait Principal: Send + Sync {
    fn store(&self, address: &VolumeAddress) -> Result<Arc<VolumeStore>>;

    /// See [`NewFiles::expect`](crate::NewFiles::expect).
    async fn announce(&self, paths: Vec<String>) -> Result<()>;

    /// See [`NewFiles::take`](crate::NewFiles::take).
    async fn hand_in(&self, path: &str, bytes: Bytes) -> Result<()>;
}

pub struct DelegatedFiles {
    permit: Permit,
    principal: Arc<dyn Principal>,
    runtime: Handle,
    /// Keeps its names apart from those of other tasks and attempts.
    task: u64,
    count: AtomicUsize,
    bytes: AtomicU64,
}

impl DelegatedFiles {
    /// `runtime` serves its connections.
    pub fn new(permit: Permit, principal: Arc<dyn Principal>, runtime: Handle) -> Self {
        let task = uuid::Uuid::new_v4().as_u64_pair().1;
        Self { permit, principal, runtime, task, count: 0.into(), bytes: 0.into() }
    }

    pub fn bytes_written(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    async fn send(&self, volume: VolumeId, files: &[(&str, &[u8], bool)]) -> Result<()> {
        let paths = Vec::from_iter(files.iter().map(|(path, ..)| path.to_string()));
        self.principal.announce(paths.clone()).await?;
        let Some((_, name, address)) = self.permit.volumes.iter().find(|(id, ..)| *id == volume) else {
            for (path, bytes, _) in files {
                self.principal.hand_in(path, Bytes::copy_from_slice(bytes)).await?;
            }
            return Ok(());
        };
        let store = self.principal.store(address)?;
        let written = write_all(&store, name, files, self.permit.copies).await;
        // If the writer has ended meanwhile, the collector may have come before the files did.
        if let Err(error) = self.principal.announce(paths.clone()).await {
            _ = store.delete(&paths).await;
            return Err(error);
        }
        written
    }
}

impl SegmentFiles for DelegatedFiles {
    fn is_shared(&self) -> bool {
        self.permit.is_shared
    }

    fn unused_path(&self, folder: Folder, spot: Option<Spot>, ending: &str) -> String {
        let number = format!("{:016x}-{}", self.task, self.count.fetch_add(1, Relaxed) + 1);
        folder.path(&self.permit.writer, number, spot, ending)
    }

    fn write(&self, volume: VolumeId, files: &[(&str, &[u8], bool)]) -> Result<()> {
        wait_on(&self.runtime, self.send(volume, files))?;
        self.bytes.fetch_add(files.iter().map(|(_, bytes, _)| bytes.len() as u64).sum(), Relaxed);
        Ok(())
    }
}
