//! A worker: it runs the tasks that it is sent, and keeps caches and the copies of volumes on workers.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::routing::post;
use datafusion::execution::memory_pool::MemoryPool;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use hydrofoil_cache::ByteCache;
use hydrofoil_catalog::{Disks, FileAccess, Keeper, StoreRecipe, VolumeAddress, VolumeStore};
use hydrofoil_conf::{Config, Error, ErrorKind, Result, bracketed_host};
use hydrofoil_engine::{Engine, FileSource, Host, Links, MemoryBudget, Peers, ReadWriter};
use hydrofoil_storage::{DataDir, Principal};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use url::Url;

use crate::copies::{self, CopyDisk, PeerDisks};
use crate::heartbeat::{self, Answer, RELEASE};
use crate::principal::Delegator;
use crate::relay::{Lender, Relayed};
use crate::transport::{PATIENCE, Transport};
use crate::{Heartbeat, Token};

const MOST_STORES: usize = 256;
/// For the errors of unfinished tasks to reach their readers.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct WorkerOptions {
    /// Each a host and a port. There is at least one.
    pub coordinators: Vec<String>,
    pub warehouse: String,
    /// By default, the address from which it reaches the first coordinator.
    pub bind: Option<IpAddr>,
    pub port: u16,
    /// The host by which other nodes reach it, if that is not `bind`.
    pub advertise: Option<String>,
    /// Whether its data directory outlasts it.
    pub keeps_files: bool,
    pub read_writer: ReadWriter,
}

pub struct Worker {
    id: u64,
    url: Url,
    warehouse: String,
    config: Config,
    host: Arc<Host>,
    surroundings: Arc<Surroundings>,
    closing: CancellationToken,
    server: JoinHandle<()>,
    _data_dir: DataDir,
}

struct Surroundings {
    transport: Arc<Transport>,
    coordinators: Arc<[Url]>,
    disks: Arc<PeerDisks>,
    stores: Arc<Stores>,
}

/// The clients that tasks share.
pub(crate) struct Stores {
    bytes: Arc<ByteCache>,
    disks: Disks,
    readers: quick_cache::sync::Cache<StoreRecipe, Arc<dyn FileAccess>>,
    volumes: quick_cache::sync::Cache<VolumeAddress, Arc<VolumeStore>>,
}

impl Worker {
    /// It listens, but has not joined yet.
    pub async fn start(config: Config, options: WorkerOptions, token: &Token) -> Result<Self> {
        let data_dir = DataDir::lock(&config.data_dir)?;
        let first = options.coordinators.first().ok_or_else(|| Error::invalid("a worker needs a --coordinator"))?;
        let bind = match options.bind {
            Some(bind) => bind,
            None => address_towards(first).await?,
        };
        let (transport, listener) = Transport::bind((bind, options.port).into(), token, &config).await?;
        let address = listener.local_addr().map_err(Error::internal)?;
        let url = transport.url(&match options.advertise {
            Some(host) => format!("{}:{}", bracketed_host(&host), address.port()),
            None if bind.is_unspecified() => SocketAddr::new(address_towards(first).await?, address.port()).to_string(),
            None => address.to_string(),
        })?;
        let (id, warehouse) = (lasting_id(data_dir.path())?, options.warehouse);
        let keeper = Keeper { id, url: url.clone(), warehouse: warehouse.clone(), is_alive: true };
        let own = options.keeps_files.then(|| (keeper, Arc::new(CopyDisk::open(data_dir.path()))));
        let disks = Arc::new(PeerDisks { transport: Arc::clone(&transport), own, rosters: Default::default() });
        let stores = Arc::new(Stores {
            bytes: ByteCache::open(&config).await?,
            disks: Arc::new(std::sync::OnceLock::from(Arc::clone(&disks) as Arc<dyn hydrofoil_catalog::WorkerDisks>)),
            readers: quick_cache::sync::Cache::new(MOST_STORES),
            volumes: quick_cache::sync::Cache::new(MOST_STORES),
        });
        let surroundings = Arc::new(Surroundings {
            coordinators: options.coordinators.iter().map(|address| transport.url(address)).collect::<Result<_>>()?,
            transport,
            disks: Arc::clone(&disks),
            stores,
        });
        let engine = Engine::new(&config, &data_dir.path().join("spill"))?;
        let host = Host::new(engine, Arc::clone(&surroundings) as _, options.read_writer);
        let routes = Routes::new(host.service().into_worker_server()).into_axum_router().merge(copies::routes(disks));
        let (routes, closing) = (routes.route(heartbeat::CALLBACK_PATH, post(async || ())), CancellationToken::new());
        let server = surroundings.transport.serve(listener, routes, closing.clone().cancelled_owned())?;
        Ok(Self { id, url, warehouse, config, host, surroundings, closing, server, _data_dir: data_dir })
    }

    pub fn address(&self) -> &str {
        self.url.authority()
    }

    pub fn memory(&self) -> &Arc<MemoryBudget> {
        self.host.engine().memory()
    }

    /// Joins every coordinator, and stays through any outage of theirs. Once `drain` is cancelled, it returns as soon as
    /// no query needs it. It fails if one refuses it for good.
    pub async fn run(&self, drain: &CancellationToken) -> Result<()> {
        let serving = self.surroundings.coordinators.iter().map(|coordinator| self.serve(coordinator, drain));
        futures::future::try_join_all(serving).await.map(drop)
    }

    async fn serve(&self, coordinator: &Url, drain: &CancellationToken) -> Result<()> {
        let (transport, mut last_state) = (&self.surroundings.transport, String::new());
        loop {
            let heartbeat = self.heartbeat(drain.is_cancelled());
            let answer =
                tokio::time::timeout(2 * PATIENCE, transport.call(coordinator, heartbeat::PATH, &heartbeat)).await;
            let answer = answer.unwrap_or_else(|_| Err(Error::external("the coordinator does not answer")));
            let answer = answer.and_then(|body| serde_json::from_slice(&body).map_err(Error::internal));
            let is_released = answer.map(|Answer { is_released, keepers }| {
                self.surroundings.disks.rosters.lock().insert(coordinator.clone(), (Instant::now(), keepers));
                is_released
            });
            let state = match is_released {
                Ok(true) => return Ok(()),
                Ok(_) if heartbeat.is_draining => "finishing its queries".to_owned(),
                Ok(_) => format!("joined warehouse `{}` of {}", self.warehouse, coordinator.authority()),
                Err(_) if heartbeat.is_draining && heartbeat.running_tasks == 0 => return Ok(()),
                Err(error) if matches!(error.kind, ErrorKind::External | ErrorKind::Conflict) => {
                    format!("waiting: {error}")
                }
                Err(error) => return Err(error.context("the worker cannot join")),
            };
            if state != last_state {
                tracing::info!("{state}");
                last_state = state;
            }
            tokio::select! {
                () = tokio::time::sleep(heartbeat::INTERVAL) => {}
                () = drain.cancelled(), if !heartbeat.is_draining => {}
            }
        }
    }

    /// A query that still has a task here loses the worker.
    pub async fn close(self) {
        self.host.stop();
        self.closing.cancel();
        _ = tokio::time::timeout(LAST_WORDS, self.server).await;
        self.surroundings.stores.bytes.close().await;
    }

    fn heartbeat(&self, is_draining: bool) -> Heartbeat {
        let shares = self.config.memory_shares();
        Heartbeat {
            release: RELEASE.to_owned(),
            id: self.id,
            url: self.url.clone(),
            warehouse: self.warehouse.clone(),
            keeps_files: self.surroundings.disks.own.is_some(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            memory_limit_bytes: shares.limit_bytes,
            query_bytes: shares.query_bytes,
            reserved_bytes: self.memory().reserved() as u64,
            running_tasks: self.host.running_tasks() as u64,
            is_draining,
        }
    }
}

impl Links for Surroundings {
    fn channel(&self, worker: &Url) -> Result<BoxCloneSyncChannel> {
        self.transport.channel(worker)
    }
}

impl Peers for Surroundings {
    fn open(&self, files: &FileSource) -> Result<Arc<dyn FileAccess>> {
        let Stores { bytes, disks, readers, .. } = &*self.stores;
        match *files {
            FileSource::Stores(ref recipe) => readers.get_or_insert_with(recipe, || recipe.open(bytes, disks)),
            FileSource::Lent { ticket, may_be_cached } => {
                Ok(Arc::new(Relayed { lender: self.lender(), ticket, may_be_cached }))
            }
        }
    }

    fn principal(&self, writer: &str) -> Arc<dyn Principal> {
        Arc::new(Delegator { lender: self.lender(), writer: writer.to_owned(), stores: Arc::clone(&self.stores) })
    }
}

impl Surroundings {
    fn lender(&self) -> Lender {
        let (transport, coordinators) = (Arc::clone(&self.transport), Arc::clone(&self.coordinators));
        Lender { transport, coordinators, known: Default::default() }
    }
}

impl Stores {
    pub fn volume(&self, address: &VolumeAddress) -> Result<Arc<VolumeStore>> {
        self.volumes.get_or_insert_with(address, || VolumeStore::open(address, &self.bytes, &self.disks).map(Arc::new))
    }
}

/// Connecting a datagram socket only looks up the route.
async fn address_towards(peer: &str) -> Result<IpAddr> {
    let route = async {
        let peer = tokio::net::lookup_host(peer).await?.min().ok_or(std::io::ErrorKind::NotFound)?;
        if peer.ip().is_loopback() {
            return Ok(peer.ip());
        }
        let socket = std::net::UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect(peer).and_then(|()| socket.local_addr()).map(|own| own.ip())
    };
    route.await.map_err(|cause| Error::invalid(format!("cannot find coordinator `{peer}`: {cause}; write HOST:PORT")))
}

/// It decides which files the worker gets, so it stays with the disk that holds them.
fn lasting_id(data_dir: &Path) -> Result<u64> {
    let path = data_dir.join("worker-id");
    if let Some(id) = std::fs::read_to_string(&path).ok().and_then(|text| text.trim().parse().ok()) {
        return Ok(id);
    }
    // Clients that hold numbers as doubles show it whole.
    let id = uuid::Uuid::new_v4().as_u64_pair().1 % (1 << 53);
    let failed = |cause| Error::external(format!("cannot write {}: {cause}; check --data-dir", path.display()));
    let written = std::fs::write(&path, id.to_string()).and_then(|()| std::fs::File::open(&path)?.sync_all());
    written.map(|()| id).map_err(failed)
}
