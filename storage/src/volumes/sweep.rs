//! Deletes the garbage in volumes. It runs apart from the data directory's, which a store that is down must not hold up.
//!
//! Invariant: only a file whose name shows that it was written for this metadata database is deleted, only by the
//! leader, and only once no other coordinator reads a revision that may name it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;

use super::repair::Upkeep;
use super::{MARKER, StorageVolume, Volume, VolumeId, Volumes};
use crate::Role;
use crate::garbage::{Garbage, Moment};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// After this long, a dropped volume whose store still fails is taken to be gone.
const PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// Our own files in a volume. Listings are slow and are charged for, so a process makes one, and then keeps count.
#[derive(Default)]
pub(super) struct Inventory {
    paths: Mutex<HashSet<String>>,
    progress: tokio::sync::Mutex<Progress>,
}

#[derive(Default)]
pub(super) struct Progress {
    is_listed: bool,
    /// When nothing was left to collect.
    pub clean_at: Option<Moment>,
    /// Garbage that another coordinator may still read, each with a revision from which on no record names it.
    unnamed_since: HashMap<String, i64>,
    /// When the last sweep failed, and how long the next waits.
    pause: Option<(Instant, Duration)>,
    pub upkeep: Upkeep,
}

impl Inventory {
    pub fn add(&self, paths: impl Iterator<Item = String>) {
        self.paths.lock().extend(paths);
    }
}

impl Volumes {
    /// Deletes the files that nothing reads any more, and repairs the copies on workers. One volume's failure does not stop the others.
    pub async fn collect_garbage(&self) -> Result<()> {
        if self.metadata.role() != Role::Leader {
            return Ok(());
        }
        self.metadata.settle().await?;
        let opened = self.opened()?;
        join_all(opened.volumes.values().map(|volume| self.sweep_unless_paused(volume))).await.into_iter().collect()
    }

    async fn sweep_unless_paused(&self, volume: &Volume) -> Result<()> {
        let mut progress = volume.inventory.progress.lock().await;
        if progress.pause.is_some_and(|(since, length)| since.elapsed() < length) {
            return Ok(());
        }
        let outcome = match volume.store.replicas() {
            Some(replicas) => self.tend(volume, replicas, &mut progress).await,
            None => self.sweep(volume, &mut progress).await,
        };
        let longer = progress.pause.map_or(FIRST_PAUSE, |(_, length)| LONGEST_PAUSE.min(length * 2));
        progress.pause = outcome.is_err().then(|| (Instant::now(), longer));
        // A worker that is down may come back with files.
        let may_have_files = outcome.is_err() || volume.store.replicas().is_some();
        if may_have_files && volume.record.dropped.is_some_and(|at| at.elapsed().is_ok_and(|age| age > PATIENCE)) {
            self.forget(volume).await?;
        }
        let name = &volume.record.name;
        outcome.map_err(|error| error.context(format_args!("cannot collect old files in storage volume `{name}`")))
    }

    async fn sweep(&self, volume: &Volume, progress: &mut Progress) -> Result<()> {
        let Volume { record, store, inventory } = volume;
        let moment = self.collector.moment(&self.metadata);
        if progress.clean_at == Some(moment) && record.dropped.is_none() {
            return Ok(());
        }
        if !progress.is_listed {
            inventory.add(store.list().await?.into_iter().filter(|path| self.owns(volume, path)));
            progress.is_listed = true;
        }
        let paths = Vec::from_iter(inventory.paths.lock().iter().cloned());
        let garbage = self.garbage_among(paths, progress).await?;
        store.delete(&garbage.paths).await?;
        garbage.paths.iter().for_each(|path| _ = inventory.paths.lock().remove(path));
        progress.clean_at = garbage.is_all.then_some(moment);

        if record.dropped.is_some() && self.metadata.role() == Role::Leader && inventory.paths.lock().is_empty() {
            if self.collector.owns(&record.address.folder) {
                store.delete(&[MARKER.to_owned()]).await?;
            }
            self.forget(volume).await?;
        }
        Ok(())
    }

    pub(super) fn owns(&self, volume: &Volume, path: &str) -> bool {
        VolumeId::of(path) == volume.record.id
            && path.split_once('/').is_some_and(|(_, name)| self.collector.owns(name))
    }

    pub(super) async fn garbage_among(&self, paths: Vec<String>, progress: &mut Progress) -> Result<Garbage> {
        let (collector, metadata) = (Arc::clone(&self.collector), Arc::clone(&self.metadata));
        let garbage = tokio::task::spawn_blocking(move || collector.garbage_among(paths, &metadata));
        self.unread_by_others(garbage.await.map_err(Error::internal)??, progress).await
    }

    /// The epoch is checked after the garbage was found. So none of it is a later leader's, however long this process
    /// is paused from then on, and no later leader can name it again.
    async fn unread_by_others(
        &self,
        Garbage { mut paths, is_all }: Garbage,
        progress: &mut Progress,
    ) -> Result<Garbage> {
        if paths.is_empty() || !self.metadata.is_shared() {
            return Ok(Garbage { paths, is_all });
        }
        let (revision, earlier) = (self.metadata.snapshot().revision(), &progress.unnamed_since);
        let since = |path: &String| (path.clone(), earlier.get(path).copied().unwrap_or(revision));
        progress.unnamed_since = paths.iter().map(since).collect();
        let oldest = self.metadata.oldest_read_by_others().await?;
        paths.retain(|path| Some(progress.unnamed_since[path]) <= oldest);
        Ok(Garbage { is_all: is_all && paths.len() == progress.unnamed_since.len(), paths })
    }

    async fn forget(&self, volume: &Volume) -> Result<()> {
        let forget = |transaction: &mut crate::Transaction| {
            transaction.delete::<StorageVolume>(&volume.record.id.key());
            Ok(())
        };
        self.metadata.update(forget).await
    }
}
