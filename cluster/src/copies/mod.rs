//! Calls to the disks of workers, which hold the volumes of `TYPE = WORKERS`.

mod disk;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use axum::Router;
use bytes::Bytes;
use hydrofoil_catalog::{DiskRequest, Keeper, WorkerDisks};
use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use url::Url;

pub(crate) use self::disk::CopyDisk;
use crate::Coordinator;
use crate::transport::{PATIENCE, Transport, with_bytes};

const PATH: &str = "/copies";

/// A call that its sender has given up on keeps its thread and its bytes for as long as the disk hangs.
static DISK_CALLS: Semaphore = Semaphore::const_new(32);

#[derive(Serialize, Deserialize)]
struct Call {
    /// Another worker may have taken its address, and must not count for it.
    keeper: u64,
    folder: String,
    request: DiskRequest,
}

/// The disks as a worker knows them.
pub(crate) struct PeerDisks {
    pub transport: Arc<Transport>,
    /// `None` if its data directory is a temporary one.
    pub own: Option<(Keeper, Arc<CopyDisk>)>,
    /// What each coordinator said last, and when.
    pub rosters: Mutex<HashMap<Url, (Instant, Vec<Keeper>)>>,
}

pub(crate) fn routes(disks: Arc<PeerDisks>) -> Router {
    Router::new().route(
        PATH,
        with_bytes(move |call, bytes| {
            let disks = Arc::clone(&disks);
            async move { disks.answer(call, bytes).await }
        }),
    )
}

async fn send(
    transport: &Transport,
    keeper: &Keeper,
    folder: &str,
    request: &DiskRequest,
    bytes: Bytes,
) -> Result<Bytes> {
    let call = Call { keeper: keeper.id, folder: folder.to_owned(), request: request.clone() };
    transport.send(&keeper.url, PATH, &call, bytes).await
}

impl PeerDisks {
    async fn answer(&self, Call { keeper, folder, request }: Call, mut bytes: Bytes) -> Result<Bytes> {
        let own = self.own.as_ref().filter(|(own, _)| own.id == keeper);
        let disk = Arc::clone(&own.ok_or_else(|| Error::external("another worker has its address now"))?.1);
        if let DiskRequest::Fetch { path, from } = &request {
            let whole = DiskRequest::Read { path: path.clone(), ranges: None };
            let fetched = send(&self.transport, from, &folder, &whole, Bytes::new()).await;
            bytes = fetched
                .map_err(|error| error.context(format_args!("cannot fetch {path} from {}", from.url.authority())))?;
        }
        let turn = DISK_CALLS.acquire().await.map_err(Error::internal)?;
        let work = move || {
            let _turn = turn;
            match request {
                DiskRequest::Read { path, ranges } => return disk.read(&folder, &path, ranges.as_deref()),
                DiskRequest::Has { paths } => {
                    return paths.iter().map(|it| disk.has(&folder, it).map(u8::from)).collect();
                }
                DiskRequest::List => return serde_json::to_vec(&disk.list(&folder)?).map_err(Error::internal),
                DiskRequest::Write { path } | DiskRequest::Fetch { path, .. } => disk.write(&folder, &path, &bytes),
                DiskRequest::Verify { path } => disk.verify(&folder, &path),
                DiskRequest::Delete { paths } => paths.iter().try_for_each(|path| disk.remove(&folder, path, None)),
                DiskRequest::Trim { path, listed } => disk.remove(&folder, &path, Some(listed)),
            }
            .map(|()| Vec::new())
        };
        tokio::task::spawn_blocking(work).await.map_err(Error::internal)?.map(Bytes::from)
    }
}

#[async_trait]
impl WorkerDisks for PeerDisks {
    /// A coordinator that has just started knows only some, so one that any knows to be alive is.
    fn keepers(&self) -> Vec<Keeper> {
        let (rosters, mut keepers) = (self.rosters.lock(), BTreeMap::new());
        let newest = rosters.values().map(|(at, _)| *at).max();
        for keeper in rosters.values().filter(|(at, _)| Some(*at + PATIENCE) > newest).flat_map(|(_, roster)| roster) {
            if keeper.is_alive || !keepers.contains_key(&keeper.id) {
                keepers.insert(keeper.id, keeper);
            }
        }
        keepers.into_values().cloned().collect()
    }

    fn own(&self) -> Option<Keeper> {
        self.own.as_ref().map(|(own, _)| own.clone())
    }

    async fn call(&self, keeper: &Keeper, folder: &str, request: &DiskRequest, bytes: Bytes) -> Result<Bytes> {
        match &self.own {
            Some((own, _)) if own.id == keeper.id => {
                self.answer(Call { keeper: own.id, folder: folder.to_owned(), request: request.clone() }, bytes).await
            }
            _ => send(&self.transport, keeper, folder, request, bytes).await,
        }
    }
}

#[async_trait]
impl WorkerDisks for Coordinator {
    fn keepers(&self) -> Vec<Keeper> {
        self.roster()
    }

    fn own(&self) -> Option<Keeper> {
        None
    }

    async fn call(&self, keeper: &Keeper, folder: &str, request: &DiskRequest, bytes: Bytes) -> Result<Bytes> {
        send(&self.transport, keeper, folder, request, bytes).await
    }
}
