//! Deletes the files that no snapshot in use names and no writer is still producing.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::UNIX_EPOCH;

use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::table::RetainedFiles;
use crate::volumes::Folder;
use crate::{Merges, Metadata, NativeTable, Partition, Record, Snapshot, Transaction, VolumeId};

/// Files that no table has yet, and that must outlive a restart: those of a prepared write.
#[derive(Serialize, Deserialize)]
pub struct HeldFiles {
    pub paths: Vec<String>,
}

impl Record for HeldFiles {
    const KIND: &'static str = "held_files";
    const OUTDATES_PLANS: bool = false;
}

pub(crate) struct Collector {
    /// Starts the name of every file that is written for this metadata database.
    owner: String,
    writers: Mutex<HashSet<String>>,
    ended_writers: AtomicU64,
    /// When nothing was left to collect in the data directory.
    clean_at: Mutex<Option<Moment>>,
}

/// Only a commit or the end of a writer makes garbage.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Moment {
    generation: i64,
    ended_writers: u64,
}

pub(crate) struct Garbage {
    pub paths: Vec<String>,
    /// False if more may come as readers end.
    pub is_all: bool,
}

/// Protects the files whose names start with its id.
pub(crate) struct WriteLease {
    id: String,
    collector: Arc<Collector>,
}

impl Collector {
    pub fn new(owner: String) -> Arc<Self> {
        let (writers, ended_writers, clean_at) = Default::default();
        Arc::new(Self { owner, writers, ended_writers, clean_at })
    }

    pub fn unused_name(&self) -> String {
        format!("{}{}", self.owner, uuid::Uuid::new_v4().simple())
    }

    pub fn owns(&self, name: &str) -> bool {
        name.starts_with(&self.owner)
    }

    pub fn lease(self: &Arc<Self>) -> WriteLease {
        let id = self.unused_name();
        self.writers.lock().insert(id.clone());
        WriteLease { id, collector: Arc::clone(self) }
    }

    pub fn moment(&self, metadata: &Metadata) -> Moment {
        let ended_writers = self.ended_writers.load(Ordering::SeqCst);
        Moment { generation: metadata.snapshot().generation(), ended_writers }
    }

    /// In the data directory. Blocks on the disk. Costs nothing when nothing has happened since the last call.
    pub fn collect(&self, volume: &Path, metadata: &Metadata) -> Result<()> {
        let mut clean_at = self.clean_at.lock();
        let moment = self.moment(metadata);
        if *clean_at == Some(moment) {
            return Ok(());
        }
        let failed = |cause| Error::external(format!("cannot collect old files in {}: {cause}", volume.display()));
        let garbage = self.garbage_among(list(volume).map_err(failed)?, metadata)?;
        for path in garbage.paths.iter().map(|path| volume.join(path)) {
            metadata.disk.remove(&path).map_err(failed)?;
            let no_writers = self.writers.lock();
            if no_writers.is_empty() {
                // Fails, as it should, while the table has other files.
                _ = path.parent().map(fs::remove_dir);
            }
        }
        *clean_at = garbage.is_all.then_some(moment);
        Ok(())
    }

    pub fn garbage_among(&self, mut paths: Vec<String>, metadata: &Metadata) -> Result<Garbage> {
        // In this order: a listed file whose lease has ended was, if ever, committed before the snapshots are read.
        let writers = self.writers.lock().clone();
        let Some(snapshots) = metadata.snapshots_in_use() else {
            return Ok(Garbage { paths: Vec::new(), is_all: false });
        };
        let (mut named, mut generations) = (HashSet::new(), HashSet::new());
        for snapshot in snapshots.iter().filter(|snapshot| generations.insert(snapshot.generation())) {
            add_named_files(snapshot, &mut named)?;
        }
        let is_being_written =
            |path: &str| path.split(['/', '.']).nth(1).is_some_and(|writer| writers.contains(writer));
        paths.retain(|path| !named.contains(path) && !is_being_written(path));
        Ok(Garbage { paths, is_all: generations.len() == 1 })
    }
}

/// A copy of a data directory shares the original's volumes, and must not collect its files. So the owner is derived
/// from what copying does not keep: the inode and the birth time of the SQLite database.
pub(crate) fn owner_of(database: &fs::Metadata) -> String {
    let born = database.created().ok().and_then(|born| born.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    format!("{:016x}", xxh3_64(format!("{} {}", database.ino(), born.as_nanos()).as_bytes()))
}

pub(crate) fn new_owner() -> String {
    format!("{:016x}", xxh3_64(uuid::Uuid::new_v4().as_bytes()))
}

impl VolumeId {
    /// The id of a table that has a file in the volume which is not garbage.
    pub fn table_with_files(self, snapshot: &Snapshot) -> Result<Option<u64>> {
        let mut named = HashSet::new();
        add_named_files(snapshot, &mut named)?;
        let folders = named.iter().filter_map(|path| Folder::of(path));
        Ok(folders.filter(|folder| folder.volume == self).map(|folder| folder.table).min())
    }
}

pub(crate) fn add_named_files(snapshot: &Snapshot, named: &mut HashSet<String>) -> Result<()> {
    for (_, partition) in snapshot.list::<Partition>("")? {
        named.extend(partition.segments.iter().flat_map(|segment| segment.paths()));
    }
    for (_, merges) in snapshot.list::<Merges>("")? {
        named.extend(merges.segments().flat_map(|segment| segment.paths()));
    }
    for (_, held) in snapshot.list::<HeldFiles>("")? {
        named.extend(held.paths.iter().cloned());
    }
    let has_table = |path: &&String| {
        Folder::of(path).is_some_and(|folder| snapshot.revision_of::<NativeTable>(&folder.table.to_string()).is_some())
    };
    for (_, retained) in snapshot.list::<RetainedFiles>("")? {
        named.extend(retained.paths.iter().filter(has_table).cloned());
    }
    Ok(())
}

/// The files that the records which it writes give to a table, or hold for one.
pub(crate) fn named_by(transaction: &Transaction) -> Result<Vec<String>> {
    let mut named = Vec::new();
    for partition in transaction.written::<Partition>()? {
        named.extend(partition.segments.iter().flat_map(|segment| segment.paths()));
    }
    for merges in transaction.written::<Merges>()? {
        named.extend(merges.segments().flat_map(|segment| segment.paths()));
    }
    named.extend(transaction.written::<HeldFiles>()?.into_iter().flat_map(|held| held.paths));
    Ok(named)
}

impl WriteLease {
    pub fn id(&self) -> &str {
        &self.id
    }
}

impl std::fmt::Debug for WriteLease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "WriteLease({})", self.id)
    }
}

impl Drop for WriteLease {
    fn drop(&mut self) {
        self.collector.writers.lock().remove(&self.id);
        self.collector.ended_writers.fetch_add(1, Ordering::SeqCst);
    }
}

fn list(volume: &Path) -> std::io::Result<Vec<String>> {
    let name = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let mut files = Vec::new();
    for folder in fs::read_dir(volume)? {
        let folder = folder?;
        if name(&folder).parse::<u64>().is_ok() {
            for file in fs::read_dir(folder.path())? {
                files.push(format!("{}/{}", name(&folder), name(&file?)));
            }
        }
    }
    Ok(files)
}
