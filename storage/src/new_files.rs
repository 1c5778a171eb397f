//! The files that one writer makes. They are safe from the collector while it is held, and a transaction that
//! [keeps](crate::Transaction::keep) it syncs them before it commits.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;
use roaring::RoaringBitmap;

use crate::delete_vector::{self, decode_delete_vector};
use crate::garbage::WriteLease;
use crate::parallel::on_threads;
use crate::{Disk, Segment};

/// A file this large is synced at once, so that the disk works while the next is encoded.
const LARGE_FILE_BYTES: usize = 2 << 20;
/// Syncs that wait together share the file system's journal commit.
const CONCURRENT_SYNCS: usize = 16;

/// Its methods block on the disk.
pub struct NewFiles {
    volume: PathBuf,
    disk: Arc<Disk>,
    lease: WriteLease,
    count: AtomicUsize,
    /// Files and folders.
    unsynced: Mutex<BTreeSet<PathBuf>>,
}

impl NewFiles {
    pub(crate) fn new(volume: PathBuf, disk: Arc<Disk>, lease: WriteLease) -> Arc<Self> {
        Arc::new(Self { volume, disk, lease, count: 0.into(), unsynced: Mutex::default() })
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
        decode_delete_vector(&self.volume.join(path).to_string_lossy(), &self.read(path, 0..*bytes)?)
    }

    /// Gives it a vector of these rows, unless none is left, in which case the caller drops it.
    pub fn set_deleted_rows(&self, segment: &mut Segment, deleted: &RoaringBitmap) -> Result<()> {
        segment.deleted_rows = deleted.len();
        if segment.live_rows() > 0 && !deleted.is_empty() {
            let (ending, bytes) = delete_vector::encode(deleted)?;
            let (folder, _) = segment.path.split_once('/').ok_or_else(|| Error::internal("a segment has no folder"))?;
            let path = self.unused_path(folder, &ending);
            self.write(&path, &bytes)?;
            segment.delete_vector = Some((path, bytes.len() as u64));
        }
        Ok(())
    }

    pub(crate) fn unused_path(&self, table_id: impl std::fmt::Display, ending: &str) -> String {
        format!("{table_id}/{}.{}.{ending}", self.lease.id(), self.count.fetch_add(1, Ordering::Relaxed) + 1)
    }

    pub(crate) fn write(&self, path: &str, bytes: &[u8]) -> Result<()> {
        let path = self.volume.join(path);
        let folder = path.parent().unwrap_or(&self.volume);
        let failed = |cause| cannot_write(&path, cause);
        if !self.unsynced.lock().contains(folder) {
            self.disk.create_folder(folder).map_err(failed)?;
            // Also if it was there, since the writer that made it may not have synced it.
            self.unsynced.lock().extend([folder.to_owned(), self.volume.clone()]);
        }
        self.disk.write(&path, bytes).map_err(failed)?;
        if bytes.len() >= LARGE_FILE_BYTES {
            return self.disk.sync(&path).map_err(failed);
        }
        self.unsynced.lock().insert(path);
        Ok(())
    }

    /// Of any file in the volume.
    pub(crate) fn read(&self, path: &str, range: Range<u64>) -> Result<Vec<u8>> {
        self.disk.read(&self.volume.join(path), range).map_err(|cause| self.unreadable(path, cause))
    }

    pub(crate) fn unreadable(&self, path: &str, cause: impl std::fmt::Display) -> Error {
        let path = self.volume.join(path);
        Error::external(format!("cannot read {}: {cause}; restore the file from a backup", path.display()))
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
