//! Deletes the files that no snapshot in use names and no writer is still producing.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::table::RetainedFiles;
use crate::{Merges, Metadata, NativeTable, Partition, Record};

/// Files that no table has yet, and that must outlive a restart: those of a prepared write.
#[derive(Serialize, Deserialize)]
pub struct HeldFiles {
    pub paths: Vec<String>,
}

impl Record for HeldFiles {
    const KIND: &'static str = "held_files";
    const OUTDATES_PLANS: bool = false;
}

#[derive(Default)]
pub(crate) struct Collector {
    writers: Mutex<HashSet<String>>,
    writer_ended: AtomicBool,
    /// The generation at which nothing was left to collect.
    clean_at: Mutex<Option<i64>>,
}

/// Protects the files whose names start with its id.
pub(crate) struct WriteLease {
    id: String,
    collector: Arc<Collector>,
}

impl Collector {
    pub fn lease(self: &Arc<Self>) -> WriteLease {
        let id = uuid::Uuid::new_v4().simple().to_string();
        self.writers.lock().insert(id.clone());
        WriteLease { id, collector: Arc::clone(self) }
    }

    /// Blocks on the disk. Costs nothing when nothing has happened since the last call.
    pub fn collect(&self, volume: &Path, metadata: &Metadata) -> Result<()> {
        let mut clean_at = self.clean_at.lock();
        let generation = metadata.snapshot().generation();
        if !self.writer_ended.swap(false, Ordering::SeqCst) && *clean_at == Some(generation) {
            return Ok(());
        }
        *clean_at = None;
        let failed = |cause| Error::external(format!("cannot collect old files in {}: {cause}", volume.display()));

        // In this order: a listed file whose lease has ended was, if ever, committed before the snapshots are read.
        let files = list(volume).map_err(failed)?;
        let writers = self.writers.lock().clone();
        let Some(snapshots) = metadata.snapshots_in_use() else { return Ok(()) };
        let mut named = HashSet::new();
        let mut generations = HashSet::new();
        for snapshot in snapshots.iter().filter(|snapshot| generations.insert(snapshot.generation())) {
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
                path.split_once('/').is_some_and(|(id, _)| snapshot.revision_of::<NativeTable>(id).is_some())
            };
            for (_, retained) in snapshot.list::<RetainedFiles>("")? {
                named.extend(retained.paths.iter().filter(has_table).cloned());
            }
        }

        for (folder, file) in files {
            let path = format!("{folder}/{file}");
            if !named.contains(&path) && !file.split_once('.').is_some_and(|(writer, _)| writers.contains(writer)) {
                metadata.disk.remove(&volume.join(path)).map_err(failed)?;
                let no_writers = self.writers.lock();
                if no_writers.is_empty() {
                    // Fails, as it should, while the table has other files.
                    _ = fs::remove_dir(volume.join(folder));
                }
            }
        }
        *clean_at = (generations == HashSet::from([generation])).then_some(generation);
        Ok(())
    }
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
        self.collector.writer_ended.store(true, Ordering::SeqCst);
    }
}

fn list(volume: &Path) -> std::io::Result<Vec<(String, String)>> {
    let name = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let mut files = Vec::new();
    for folder in fs::read_dir(volume)? {
        let folder = folder?;
        if name(&folder).parse::<u64>().is_ok() {
            for file in fs::read_dir(folder.path())? {
                files.push((name(&folder), name(&file?)));
            }
        }
    }
    Ok(files)
}
