//! The files that one writer makes. They are safe from the collector while it is held, and a transaction that
//! [keeps](crate::Transaction::keep) it syncs them before it commits. Those in a volume are durable once written.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hydrofoil_catalog::Spot;
use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;
use roaring::RoaringBitmap;

use crate::delete_vector::{self, decode_delete_vector};
use crate::garbage::WriteLease;
use crate::parallel::on_threads;
use crate::{Disk, Folder, NativeTable, Permit, Segment, SegmentFiles, Transaction, VolumeId, Volumes};

/// A file this large is synced at once, so that the disk works while the next is encoded.
const LARGE_FILE_BYTES: usize = 2 << 20;
/// Syncs that wait together share the file system's journal commit.
const CONCURRENT_SYNCS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Readers {
    OneServer,
    AllCoordinators,
    /// A follower's files serve its own queries. They stay in its data directory, where the leader collects nothing.
    ThisProcess,
}

/// Its methods block on the disk, or on a volume's store.
pub struct NewFiles {
    volumes: Arc<Volumes>,
    disk: Arc<Disk>,
    lease: WriteLease,
    readers: Readers,
    count: AtomicUsize,
    /// Files and folders.
    unsynced: Mutex<BTreeSet<PathBuf>>,
    volumes_written: Mutex<BTreeSet<VolumeId>>,
}

impl NewFiles {
    pub(crate) fn new(volumes: Arc<Volumes>, disk: Arc<Disk>, lease: WriteLease, readers: Readers) -> Arc<Self> {
        let (count, unsynced, volumes_written) = Default::default();
        Arc::new(Self { volumes, disk, lease, readers, count, unsynced, volumes_written })
    }

    pub fn writer(&self) -> &str {
        self.lease.id()
    }

    /// For workers to write the table's files in its name.
    pub fn permit(&self, table: &NativeTable) -> Result<Permit> {
        let volumes = self.volumes.shared_among(table.tiers.volumes())?;
        Ok(Permit {
            writer: self.writer().to_owned(),
            is_shared: self.is_shared(),
            copies: table.tiers.copies,
            volumes: volumes.iter().map(|volume| (volume.id, volume.name.clone(), volume.address.clone())).collect(),
        })
    }

    /// A worker is about to write the file.
    pub fn expect(&self, path: &str) -> Result<()> {
        match self.volume_of_own(path)? {
            VolumeId::BUILTIN => Ok(()),
            volume => {
                self.volumes_written.lock().insert(volume);
                self.volumes.expect(volume, [path.to_owned()].into_iter())
            }
        }
    }

    /// Writes a worker's file to a disk of this machine.
    pub fn take(&self, path: &str, bytes: &[u8]) -> Result<()> {
        self.write(self.volume_of_own(path)?, &[(path, bytes, false)])
    }

    fn volume_of_own(&self, path: &str) -> Result<VolumeId> {
        let is_own =
            path.split_once('/').is_some_and(|(_, name)| name.starts_with(self.writer()) && !name.contains('/'));
        let folder = Folder::of(path).filter(|_| is_own);
        folder.map(|folder| folder.volume).ok_or_else(|| Error::internal(format!("{path} is another writer's file")))
    }

    /// Whether they serve only this process.
    pub fn is_private(&self) -> bool {
        self.readers == Readers::ThisProcess
    }

    /// Makes all that has been written durable.
    pub fn sync(&self) -> Result<()> {
        let mut unsynced = self.unsynced.lock();
        let sync = |path: &PathBuf| self.disk.sync(path).map_err(|cause| cannot_write(path, cause));
        let helpers = unsynced.len().clamp(1, CONCURRENT_SYNCS) - 1;
        on_threads(helpers, unsynced.iter().collect(), sync, || ())?;
        unsynced.clear();
        Ok(())
    }

    /// The rows that the segment's delete vector holds.
    pub fn deleted_rows(&self, segment: &Segment) -> Result<RoaringBitmap> {
        let Some((path, bytes)) = &segment.delete_vector else { return Ok(RoaringBitmap::new()) };
        decode_delete_vector(&self.shown(path), &self.read(path, *bytes, 0..*bytes)?)
    }

    /// Gives it a vector of these rows, unless none is left, in which case the caller drops it.
    pub fn set_deleted_rows(&self, segment: &mut Segment, deleted: &RoaringBitmap) -> Result<()> {
        segment.deleted_rows = deleted.len();
        if segment.live_rows() > 0 && !deleted.is_empty() {
            let (ending, bytes) = delete_vector::encode(deleted)?;
            let folder = Folder::of(&segment.path).ok_or_else(|| Error::internal("a segment has no folder"))?;
            let path = self.unused_path(folder, Spot::in_name(&segment.path), &ending);
            self.write(folder.volume, &[(&path, &bytes, true)])?;
            segment.delete_vector = Some((path, bytes.len() as u64));
        }
        Ok(())
    }

    pub(crate) async fn confirm_copies(&self, transaction: &Transaction) -> Result<()> {
        self.volumes.confirm_copies(self, transaction).await
    }

    pub(crate) fn volumes_written(&self) -> BTreeSet<VolumeId> {
        self.volumes_written.lock().clone()
    }

    fn write_builtin(&self, path: &str, bytes: &[u8]) -> Result<()> {
        let root = self.volumes.builtin_folder();
        let path = root.join(path);
        let folder = path.parent().unwrap_or(root);
        let failed = |cause| cannot_write(&path, cause);
        if !self.unsynced.lock().contains(folder) {
            self.disk.create_folder(folder).map_err(failed)?;
            // Also if it was there, since the writer that made it may not have synced it.
            self.unsynced.lock().extend([folder.to_owned(), root.to_owned()]);
        }
        self.disk.write(&path, bytes).map_err(failed)?;
        if bytes.len() >= LARGE_FILE_BYTES {
            return self.disk.sync(&path).map_err(failed);
        }
        self.unsynced.lock().insert(path);
        Ok(())
    }

    /// Of any stored file, which has that size.
    pub(crate) fn read(&self, path: &str, size: u64, range: Range<u64>) -> Result<Vec<u8>> {
        if VolumeId::of(path) != VolumeId::BUILTIN {
            return self.volumes.read(path, size, range);
        }
        self.disk.read(&self.volumes.builtin_folder().join(path), range).map_err(|cause| self.unreadable(path, cause))
    }

    pub(crate) fn unreadable(&self, path: &str, cause: impl std::fmt::Display) -> Error {
        Error::external(format!("cannot read {}: {cause}; restore the file from a backup", self.shown(path)))
    }

    fn shown(&self, path: &str) -> String {
        let file = self.volumes.opened().and_then(|opened| opened.key(path, 0, true));
        file.map_or_else(|_| path.to_owned(), |file| file.to_string().trim_start_matches("file://").to_owned())
    }
}

impl SegmentFiles for NewFiles {
    fn is_shared(&self) -> bool {
        self.readers == Readers::AllCoordinators
    }

    fn unused_path(&self, folder: Folder, spot: Option<Spot>, ending: &str) -> String {
        let folder = if self.is_private() { Folder { volume: VolumeId::BUILTIN, ..folder } } else { folder };
        folder.path(self.writer(), self.count.fetch_add(1, Ordering::Relaxed) + 1, spot, ending)
    }

    fn write(&self, volume: VolumeId, files: &[(&str, &[u8], bool)]) -> Result<()> {
        if volume == VolumeId::BUILTIN || self.is_private() {
            return files.iter().try_for_each(|(path, bytes, _)| self.write_builtin(path, bytes));
        }
        self.volumes_written.lock().insert(volume);
        self.volumes.write(volume, files)
    }
}

fn cannot_write(path: &std::path::Path, cause: io::Error) -> Error {
    Error::external(format!("cannot write {}: {cause}; check the disk's free space", path.display()))
}

impl std::fmt::Debug for NewFiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "NewFiles({})", self.lease.id())
    }
}
