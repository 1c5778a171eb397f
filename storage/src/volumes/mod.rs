//! Storage volumes: the places other than the data directory that hold tables' files.

mod census;
mod folder;
mod record;
mod repair;
mod sweep;
mod tiers;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::future::join_all;
use hydrofoil_cache::{ByteCache, CacheUsage, FileKey, FileTag};
use hydrofoil_catalog::{Disks, FileAccess, VolumeAddress, VolumeFiles, VolumeStore, WorkerDisks};
use hydrofoil_conf::{Error, ErrorKind, Result};
use parking_lot::RwLock;
use tokio::runtime::Handle;

use self::census::copies_of;
pub use self::census::{FileCopies, Found, VolumeCopies};
pub use self::folder::Folder;
use self::record::dropped_meanwhile;
pub use self::record::{StorageVolume, VolumeId};
use self::sweep::Inventory;
pub use self::tiers::{Tier, Tiers};
use crate::Metadata;
use crate::garbage::Collector;

/// A file in each volume's folder, by which other properties are seen to lead to the same place.
const MARKER: &str = "volume";
const MARKER_TEXT: &[u8] =
    b"A storage volume of Hydrofoil. Only the data directory that made it can read its tables.\n";

/// The clients of the volumes, which follow their records.
pub struct Volumes {
    /// The folder of the built-in volume.
    builtin: PathBuf,
    metadata: Arc<Metadata>,
    collector: Arc<Collector>,
    cache: OnceLock<Arc<ByteCache>>,
    disks: Disks,
    /// It serves the clients' connections, whichever thread uses them.
    runtime: Handle,
    opened: RwLock<Arc<Opened>>,
}

pub(crate) struct Opened {
    /// Of the snapshot that they were opened for.
    plan_generation: Option<i64>,
    builtin: String,
    volumes: BTreeMap<VolumeId, Volume>,
    files: VolumeFiles,
}

struct Volume {
    record: Arc<StorageVolume>,
    store: Arc<VolumeStore>,
    inventory: Arc<Inventory>,
}

impl Volumes {
    pub(crate) fn new(builtin: PathBuf, metadata: Arc<Metadata>, collector: Arc<Collector>) -> Arc<Self> {
        let opened = RwLock::new(Opened::new(None, &builtin, BTreeMap::new()));
        let (cache, disks) = Default::default();
        Arc::new(Self { builtin, metadata, collector, cache, disks, runtime: Handle::current(), opened })
    }

    /// To be called before any table is read or written.
    pub fn use_cache(&self, cache: Arc<ByteCache>) {
        _ = self.cache.set(cache);
    }

    /// Until then, the volumes on workers can be neither read nor written.
    pub fn use_workers(&self, disks: Arc<dyn WorkerDisks>) {
        _ = self.disks.set(disks);
    }

    pub fn builtin_folder(&self) -> &Path {
        &self.builtin
    }

    /// A view takes deltas only from a table whose location it knows, so that is the same on every coordinator.
    pub(crate) fn location_of(&self, table_id: u64) -> String {
        match self.metadata.is_shared() {
            true => table_id.to_string(),
            false => format!("{}/{table_id}", self.builtin.display()),
        }
    }

    /// Reads the splits of any native table.
    pub fn files(&self) -> Arc<dyn FileAccess> {
        // Only a damaged record fails, and then no table has splits.
        Arc::new(self.opened().unwrap_or_else(|_| Arc::clone(&self.opened.read())).files.clone())
    }

    /// For a new volume.
    pub fn unused_folder(&self) -> String {
        self.collector.unused_name()
    }

    /// Makes a new volume's folder, which shows that its store can be written to and listed.
    pub async fn prepare(&self, address: &VolumeAddress) -> Result<()> {
        let store = self.open_store(address)?;
        store.create().await?;
        if store.replicas().is_some() {
            return Ok(());
        }
        store.write(MARKER, Bytes::from_static(MARKER_TEXT), false, None).await?;
        store.list().await.map(drop)
    }

    /// Fails unless `address` leads to a folder that was [prepared](Self::prepare).
    pub async fn recognize(&self, address: &VolumeAddress) -> Result<()> {
        let (store, size) = (self.open_store(address)?, MARKER_TEXT.len() as u64);
        if store.replicas().is_some() {
            return Ok(());
        }
        let whole = 0..size;
        store.read(&store.key(MARKER, size, false), &[whole], &CacheUsage::default()).await.map(drop)
    }

    /// It blocks until the store has them all, or has failed. Each is a path, its bytes and whether to cache them.
    pub(crate) fn write(&self, id: VolumeId, files: &[(&str, &[u8], bool)]) -> Result<()> {
        let opened = self.opened()?;
        let Volume { record, store, .. } = opened.writable(id)?;
        self.expect(id, files.iter().map(|(path, ..)| path.to_string()))?;
        let table = files.first().and_then(|(path, ..)| Folder::of(path)).map_or(0, |folder| folder.table);
        wait_on(&self.runtime, write_all(store, &record.name, files, copies_of(&self.metadata.snapshot(), table)?))
    }

    /// Before the files are written, since a write that fails may have landed.
    pub(crate) fn expect(&self, id: VolumeId, paths: impl Iterator<Item = String>) -> Result<()> {
        let opened = self.opened()?;
        let volume = opened.writable(id)?;
        if volume.store.replicas().is_none() {
            volume.inventory.add(paths);
        }
        Ok(())
    }

    /// Of those volumes, the ones that any node can write to.
    pub(crate) fn shared_among(&self, ids: impl Iterator<Item = VolumeId>) -> Result<Vec<Arc<StorageVolume>>> {
        let opened = self.opened()?;
        let records = ids.filter(|id| *id != VolumeId::BUILTIN).map(|id| Ok(Arc::clone(&opened.writable(id)?.record)));
        records.filter(|record: &Result<Arc<StorageVolume>>| !record.as_ref().is_ok_and(|it| it.is_local())).collect()
    }

    /// It blocks.
    pub(crate) fn read(&self, path: &str, size: u64, range: Range<u64>) -> Result<Vec<u8>> {
        let opened = self.opened()?;
        let buffers = wait_on(&self.runtime, opened.files.read(&opened.key(path, size, true)?, &[range]))?;
        Ok(buffers.concat())
    }

    /// As the newest snapshot has them, so that a running statement takes up new credentials.
    pub(crate) fn opened(&self) -> Result<Arc<Opened>> {
        let snapshot = self.metadata.snapshot();
        let plan_generation = Some(snapshot.plan_generation());
        let is_current = |opened: &Opened| opened.plan_generation >= plan_generation;
        if let Some(opened) = Some(self.opened.read()).filter(|opened| is_current(opened)) {
            return Ok(Arc::clone(&opened));
        }
        let mut opened = self.opened.write();
        if !is_current(&opened) {
            let mut volumes = BTreeMap::new();
            for (_, record) in snapshot.list::<StorageVolume>("")? {
                let known = opened.volumes.get(&record.id);
                let store = match known.filter(|known| *known.store.address() == record.address) {
                    Some(known) => Arc::clone(&known.store),
                    None => Arc::new(self.open_store(&record.address)?),
                };
                let inventory = known.map(|known| Arc::clone(&known.inventory)).unwrap_or_default();
                volumes.insert(record.id, Volume { record, store, inventory });
            }
            *opened = Opened::new(plan_generation, &self.builtin, volumes);
        }
        Ok(Arc::clone(&opened))
    }

    fn open_store(&self, address: &VolumeAddress) -> Result<VolumeStore> {
        let _entered = self.runtime.enter();
        VolumeStore::open(address, &self.cache.get().cloned().unwrap_or_else(ByteCache::off), &self.disks)
    }
}

/// None is cancelled, or it could land after the collector has looked for it.
pub(crate) async fn write_all(
    store: &VolumeStore,
    volume_name: &str,
    files: &[(&str, &[u8], bool)],
    copies: Option<usize>,
) -> Result<()> {
    let writes = files
        .iter()
        .map(|(path, bytes, is_cached)| store.write(path, Bytes::copy_from_slice(bytes), *is_cached, copies));
    let written: Result<()> = join_all(writes).await.into_iter().collect();
    written.map_err(|error| error.context(format_args!("storage volume `{volume_name}`")))
}

/// The caller's thread does the work, such as hashing, so that the runtime stays free to serve clients.
pub(crate) fn wait_on<T>(runtime: &Handle, request: impl Future<Output = Result<T>>) -> Result<T> {
    // It ends when the runtime does, whose timers would then panic.
    let mut stopping = runtime.spawn(std::future::pending::<()>());
    let unless_stopping = async {
        tokio::select! {
            biased;
            _ = &mut stopping => Err(Error::new(ErrorKind::Cancelled, "the server is stopping")),
            outcome = request => outcome,
        }
    };
    let outcome = tokio::task::block_in_place(|| runtime.block_on(unless_stopping));
    stopping.abort();
    outcome
}

impl Opened {
    fn new(plan_generation: Option<i64>, builtin: &Path, volumes: BTreeMap<VolumeId, Volume>) -> Arc<Self> {
        let files = VolumeFiles::new(volumes.values().map(|volume| Arc::clone(&volume.store)));
        let builtin = builtin.to_string_lossy().trim_start_matches('/').to_owned();
        Arc::new(Self { plan_generation, builtin, volumes, files })
    }

    /// Of a stored path, in whichever volume that is.
    pub fn key(&self, path: &str, size: u64, is_cached: bool) -> Result<FileKey> {
        match VolumeId::of(path) {
            VolumeId::BUILTIN => Ok(FileKey {
                scope: "".into(),
                store: "file://".into(),
                path: format!("{}/{path}", self.builtin).into(),
                size,
                tag: FileTag::Unique(path.into()),
            }),
            id => Ok(self.volume(id)?.store.key(path, size, is_cached)),
        }
    }

    fn volume(&self, id: VolumeId) -> Result<&Volume> {
        self.volumes.get(&id).ok_or_else(dropped_meanwhile)
    }

    fn writable(&self, id: VolumeId) -> Result<&Volume> {
        self.volumes.get(&id).filter(|volume| volume.record.dropped.is_none()).ok_or_else(dropped_meanwhile)
    }
}

impl std::fmt::Debug for Volumes {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Volumes")
    }
}
