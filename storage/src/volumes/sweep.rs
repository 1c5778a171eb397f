//! Deletes the garbage in volumes. It runs apart from the data directory's, which a store that is down must not hold up.
//!
//! Invariant: only a file whose name shows that this data directory wrote it is deleted.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;

use super::{MARKER, StorageVolume, Volume, VolumeId, Volumes};
use crate::garbage::Moment;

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
struct Progress {
    is_listed: bool,
    /// When nothing was left to collect.
    clean_at: Option<Moment>,
    /// When the last sweep failed, and how long the next waits.
    pause: Option<(Instant, Duration)>,
}

impl Inventory {
    pub fn add(&self, paths: impl Iterator<Item = String>) {
        self.paths.lock().extend(paths);
    }
}

impl Volumes {
    /// Deletes the files that nothing reads any more. One volume's failure does not stop the others.
    pub async fn collect_garbage(&self) -> Result<()> {
        let opened = self.opened()?;
        join_all(opened.volumes.values().map(|volume| self.sweep_unless_paused(volume))).await.into_iter().collect()
    }

    async fn sweep_unless_paused(&self, volume: &Volume) -> Result<()> {
        let mut progress = volume.inventory.progress.lock().await;
        if progress.pause.is_some_and(|(since, length)| since.elapsed() < length) {
            return Ok(());
        }
        let outcome = self.sweep(volume, &mut progress).await;
        let longer = progress.pause.map_or(FIRST_PAUSE, |(_, length)| LONGEST_PAUSE.min(length * 2));
        progress.pause = outcome.is_err().then(|| (Instant::now(), longer));
        if outcome.is_err() && volume.record.dropped.is_some_and(|at| at.elapsed().is_ok_and(|age| age > PATIENCE)) {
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
            let is_own = |path: &String| {
                VolumeId::of(path) == record.id
                    && path.split_once('/').is_some_and(|(_, name)| self.collector.owns(name))
            };
            inventory.add(store.list().await?.into_iter().filter(is_own));
            progress.is_listed = true;
        }
        let (collector, metadata, known) =
            (Arc::clone(&self.collector), Arc::clone(&self.metadata), Arc::clone(inventory));
        let sort_out = move || {
            let paths = Vec::from_iter(known.paths.lock().iter().cloned());
            collector.garbage_among(paths, &metadata)
        };
        let garbage = tokio::task::spawn_blocking(sort_out).await.map_err(Error::internal)??;
        store.delete(&garbage.paths).await?;
        garbage.paths.iter().for_each(|path| _ = inventory.paths.lock().remove(path));
        progress.clean_at = garbage.is_all.then_some(moment);

        if record.dropped.is_some() && inventory.paths.lock().is_empty() {
            if self.collector.owns(&record.address.folder) {
                store.delete(&[MARKER.to_owned()]).await?;
            }
            self.forget(volume).await?;
        }
        Ok(())
    }

    async fn forget(&self, volume: &Volume) -> Result<()> {
        let forget = |transaction: &mut crate::Transaction| {
            transaction.delete::<StorageVolume>(&volume.record.id.key());
            Ok(())
        };
        self.metadata.update(forget).await
    }
}
