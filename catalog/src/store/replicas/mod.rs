//! A volume whose files are on the disks of workers, each in several copies.
//!
//! Files never change, so any copy is as good as another, and the nodes need to agree on nothing. Where a copy belongs
//! only decides who is asked first.

mod calls;
mod placement;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

pub use self::calls::{DiskRequest, Disks, Keeper, Listing, Stamp, WorkerDisks};
pub use self::placement::{ReplicaSettings, Spot, majority};
use super::VolumeAddress;
use crate::cut_into_ranges;

/// Long enough for the workers to find a coordinator that has just started.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A read that takes longer is sent to the next worker too, and a write's last copies are left to the repair.
const SLOW: Duration = Duration::from_millis(500);
/// For so long, reads try a slow worker after the others.
const SHUNNED_FOR: Duration = Duration::from_secs(5);
/// For a worker that answers pings while its disk hangs.
const DISK_TIMEOUT: Duration = Duration::from_secs(120);
/// Every repair waits for the slowest listing.
const LISTING_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Replicas {
    pub settings: ReplicaSettings,
    folder: String,
    disks: Disks,
    /// By id.
    slow_at: Mutex<HashMap<u64, Instant>>,
}

impl Replicas {
    pub const LOCATION: &str = "workers://";

    pub(super) fn new(address: &VolumeAddress, disks: &Disks) -> Result<Self> {
        let (settings, folder) = (ReplicaSettings::new(&address.properties)?, address.folder.clone());
        Ok(Self { settings, folder, disks: Arc::clone(disks), slow_at: Mutex::default() })
    }

    /// Of every warehouse, alive or not.
    pub fn keepers(&self) -> Result<Vec<Keeper>> {
        Ok(self.disks()?.keepers())
    }

    pub async fn ask(&self, keeper: &Keeper, request: DiskRequest) -> Result<Bytes> {
        self.call(keeper, &request, Bytes::new()).await
    }

    pub(super) fn require_keeper(&self) -> Result<()> {
        match self.keepers()?.iter().any(|keeper| keeper.is_alive && self.settings.takes(keeper)) {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "warehouse `{}` has no worker that keeps files; start one with --data-dir",
                self.settings.warehouse
            ))),
        }
    }

    /// The ids of the live workers that the file belongs on.
    pub(super) fn holders(&self, path: &str, copies: usize) -> Vec<u64> {
        let ranked = self.ranked(path).unwrap_or_default().into_iter();
        ranked.filter(|keeper| keeper.is_alive && self.settings.takes(keeper)).take(copies).map(|it| it.id).collect()
    }

    /// A majority of `copies` is durable once it returns.
    pub(super) async fn write(&self, path: &str, bytes: Bytes, copies: usize) -> Result<()> {
        let (began, mut written) = (Instant::now(), Vec::new());
        loop {
            let failure = self.write_once(path, &bytes, copies, &mut written).await?;
            if written.len() >= majority(copies) {
                return Ok(());
            }
            if began.elapsed() > PATIENCE {
                let cause = failure.map(|failure| format!(" ({failure})")).unwrap_or_default();
                return Err(Error::external(format!(
                    "a write with \"replication_num\" = \"{copies}\" needs {} workers, and {} took it{cause}; start \
                     more in warehouse `{}` with --data-dir, or lower \"replication_num\"",
                    majority(copies),
                    written.len(),
                    self.settings.warehouse
                )));
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Adds to `written`, and gives the first failure. The next in rank stands in for a worker that fails.
    async fn write_once(
        &self,
        path: &str,
        bytes: &Bytes,
        copies: usize,
        written: &mut Vec<u64>,
    ) -> Result<Option<Error>> {
        let (began, request) = (Instant::now(), &DiskRequest::Write { path: path.to_owned() });
        let mut keepers = self.ranked(path)?;
        keepers.retain(|keeper| keeper.is_alive && self.settings.takes(keeper) && !written.contains(&keeper.id));
        let send = |keeper: Keeper| async move { self.call(&keeper, request, bytes.clone()).await.map(|_| keeper.id) };
        let (mut keepers, mut sent, mut failure) = (keepers.into_iter(), FuturesUnordered::new(), None);
        sent.extend(keepers.by_ref().take(copies - written.len()).map(send));
        loop {
            let patience = if written.len() < majority(copies) { Duration::MAX } else { SLOW.max(began.elapsed()) };
            match timeout(patience, sent.next()).await {
                Ok(Some(Ok(id))) => written.push(id),
                Ok(Some(Err(error))) => {
                    failure.get_or_insert(error);
                    sent.extend(keepers.next().map(send));
                }
                Ok(None) | Err(_) => return Ok(failure),
            }
        }
    }

    /// Fails unless a majority of each file's number of copies is still on workers that copies belong on.
    pub async fn confirm(&self, files: &[(String, usize)]) -> Result<()> {
        let (began, paths) = (Instant::now(), files.iter().map(|(path, _)| path.clone()).collect());
        let request = &DiskRequest::Has { paths };
        loop {
            let takers = self.keepers()?.into_iter().filter(|keeper| keeper.is_alive && self.settings.takes(keeper));
            let ask = |keeper: Keeper| async move { self.call(&keeper, request, Bytes::new()).await };
            let mut answers = FuturesUnordered::from_iter(takers.map(ask));
            let mut lacking = Vec::from_iter(files.iter().map(|(_, copies)| majority(*copies)));
            while let Some(answer) = answers.next().await {
                for (lacking, has) in lacking.iter_mut().zip(answer.unwrap_or_default()) {
                    *lacking = lacking.saturating_sub(has.into());
                }
                if lacking.iter().all(|lacking| *lacking == 0) {
                    return Ok(());
                }
            }
            if began.elapsed() > PATIENCE {
                return Err(Error::external(
                    "workers that took its files are down or decommissioned now, so nothing was written; run it again",
                ));
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    pub(super) async fn read(&self, path: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let request = DiskRequest::Read { path: path.to_owned(), ranges: Some(ranges.to_vec()) };
        let began = Instant::now();
        let cut = |bytes| cut_into_ranges(bytes, ranges).ok_or_else(|| Error::internal("a worker sent other bytes"));
        loop {
            match self.read_from_any(path, &request).await? {
                Ok(bytes) => return cut(bytes),
                Err(cause) if began.elapsed() > PATIENCE => {
                    return Err(Error::external(format!(
                        "no worker has a copy of {path} ({cause}); start the workers that are down, and see SHOW \
                         REPLICA HEALTH"
                    )));
                }
                // The copy may have moved from a worker that was asked late to one that was asked early.
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// The inner error is that of the first worker to fail.
    async fn read_from_any(&self, path: &str, request: &DiskRequest) -> Result<Result<Bytes>> {
        let (mut keepers, own) = (self.ranked(path)?, self.disks()?.own());
        keepers.retain(|keeper| own.as_ref().is_none_or(|own| own.id != keeper.id));
        let is_slow = |id| self.slow_at.lock().get(&id).is_some_and(|at| at.elapsed() < SHUNNED_FOR);
        keepers.sort_by_cached_key(|keeper| (!keeper.is_alive, is_slow(keeper.id), !self.settings.takes(keeper)));
        if let Some(own) = own {
            keepers.insert(if is_slow(own.id) { keepers.len() } else { 0 }, own);
        }
        let (mut asked, mut failure) = (FuturesUnordered::new(), None);
        for keeper in keepers {
            let id = keeper.id;
            asked.push(async move { self.call(&keeper, request, Bytes::new()).await });
            match timeout(SLOW, asked.next()).await {
                Ok(Some(Ok(bytes))) => return Ok(Ok(bytes)),
                Ok(outcome) => failure = failure.or(outcome.and_then(Result::err)),
                Err(_) => _ = self.slow_at.lock().insert(id, Instant::now()),
            }
        }
        while let Some(outcome) = asked.next().await {
            match outcome {
                Ok(bytes) => return Ok(Ok(bytes)),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        Ok(Err(failure.unwrap_or_else(|| Error::external("none has joined"))))
    }

    fn ranked(&self, path: &str) -> Result<Vec<Keeper>> {
        let (mut keepers, spot) = (self.keepers()?, Spot::of_file(path));
        keepers.sort_by_cached_key(|keeper| spot.rank(keeper.id));
        Ok(keepers)
    }

    async fn call(&self, keeper: &Keeper, request: &DiskRequest, bytes: Bytes) -> Result<Bytes> {
        let patience = if matches!(request, DiskRequest::List) { LISTING_TIMEOUT } else { DISK_TIMEOUT };
        let answer = timeout(patience, self.disks()?.call(keeper, &self.folder, request, bytes)).await;
        let answer = answer.unwrap_or_else(|_| Err(Error::external("its disk does not answer")));
        answer.map_err(|error| error.context(format_args!("worker {}", keeper.url.authority())))
    }

    fn disks(&self) -> Result<&Arc<dyn WorkerDisks>> {
        self.disks.get().ok_or_else(|| {
            Error::invalid("a volume of TYPE = WORKERS needs a cluster; connect to a server that has --cluster-port")
        })
    }
}
