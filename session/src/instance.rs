//! One open data directory, shared by all sessions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hydrofoil_cache::ByteCache;
use hydrofoil_cluster::Coordinator;
use hydrofoil_conf::{Config, Error, ErrorKind, Result};
use hydrofoil_engine::{Engine, MemoryBudget, aside};
use hydrofoil_load::Loads;
use hydrofoil_mv::Views;
use hydrofoil_storage::{PostgresUrl, Storage};
use hydrofoil_tables::{Clock, Tables};
use tokio_util::sync::CancellationToken;

use crate::auth::{self, ROOT};
use crate::catalogs::Catalogs;
use crate::connections::Connections;
use crate::plan_cache::PlanCache;
use crate::resident::keep_tables_in_memory;
use crate::tasks::Tasks;
use crate::{Proof, Session};

const COLLECTION_INTERVAL: Duration = Duration::from_secs(2);
/// What a volume's store has not deleted by then waits for the next start.
const LAST_COLLECTION_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Instance {
    pub(crate) config: Config,
    pub(crate) storage: Arc<Storage>,
    pub(crate) bytes: Arc<ByteCache>,
    pub(crate) engine: Arc<Engine>,
    pub(crate) catalogs: Arc<Catalogs>,
    pub(crate) views: Arc<Views>,
    pub(crate) tables: Arc<Tables>,
    pub(crate) plans: PlanCache,
    pub(crate) loads: Arc<Loads>,
    pub(crate) tasks: Tasks,
    pub(crate) connections: Connections,
    /// Set if the server takes workers.
    pub(crate) coordinator: std::sync::OnceLock<Arc<Coordinator>>,
    /// Cancelled once it has ended what the last leader left unfinished.
    pub(crate) recovered: CancellationToken,
    opened: Instant,
    /// Set while schedules run; cancelling it ends the collection of old files.
    background: std::sync::OnceLock<CancellationToken>,
    pub(crate) closing: CancellationToken,
}

impl Instance {
    /// Refuses a data directory that another process has open.
    pub async fn open(config: Config) -> Result<Arc<Self>> {
        let storage = match &config.metadata_url {
            Some(url) => Storage::join(&config.data_dir, &PostgresUrl::parse(url)?).await?,
            None => Storage::open(&config.data_dir).await?,
        };
        storage.collect_garbage()?;
        let bytes = ByteCache::open(&config).await?;
        storage.volumes().use_cache(Arc::clone(&bytes));
        let engine = Arc::new(Engine::new(&config, &storage.path().join("spill"))?);
        let catalogs = Arc::new(Catalogs::new(Arc::clone(&bytes)));
        let views = Views::new(Arc::clone(&storage), Arc::clone(&engine), Arc::clone(&catalogs) as _);
        let tables = Tables::new(Arc::clone(&storage), Arc::clone(&engine), Arc::clone(&views));
        let loads = Loads::new(Arc::clone(&tables), Arc::clone(&bytes), config.time_zone.clone());
        let instance = Arc::new(Self {
            config,
            storage,
            bytes,
            engine,
            catalogs,
            views,
            tables,
            plans: PlanCache::new(),
            loads,
            tasks: Tasks::new(),
            connections: Connections::default(),
            coordinator: Default::default(),
            recovered: CancellationToken::new(),
            opened: Instant::now(),
            background: Default::default(),
            closing: CancellationToken::new(),
        });
        instance.keep_analyses()?;
        match instance.storage.metadata().is_shared() {
            true => instance.follow_the_leader(),
            false => instance.recover().await?,
        }
        Ok(instance)
    }

    /// Ends what the last leader left unfinished. Only then may anything else be written.
    pub(crate) async fn recover(&self) -> Result<()> {
        self.views.recover().await?;
        self.tables.recover().await?;
        self.tables.expire(Clock { now: chrono::Utc::now(), zone: &self.config.time_zone }).await;
        self.loads.recover().await?;
        self.storage.metadata().update(Tasks::end_interrupted).await?;
        self.recovered.cancel();
        Ok(())
    }

    pub(crate) fn keep_analyses(&self) -> Result<()> {
        let snapshot = self.storage.metadata().snapshot();
        snapshot.list("")?.into_iter().for_each(|(_, analysis)| self.engine.keep_analysis(analysis));
        Ok(())
    }

    /// For a server: starts the collection of files that no query reads any more, and once it leads, all that is scheduled.
    pub fn start_schedules(self: &Arc<Self>) {
        self.background.get_or_init(|| {
            let (stop, instance) = (CancellationToken::new(), Arc::clone(self));
            self.keep_tables_in_memory();
            if self.recovered.is_cancelled() {
                self.start_leaders_work(&stop);
            } else {
                let until = stop.clone();
                tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
                    let recovered = &instance.recovered;
                    while tokio::time::timeout(COLLECTION_INTERVAL, recovered.cancelled()).await.is_err() {
                        collect_garbage(&instance.storage).await;
                    }
                    instance.start_leaders_work(&until);
                }));
            }
            stop
        });
    }

    fn start_leaders_work(self: &Arc<Self>, stop: &CancellationToken) {
        tokio::spawn(Arc::clone(&self.loads).follow_routines());
        tokio::spawn(Arc::clone(self).follow_tasks());
        tokio::spawn(Arc::clone(&self.views).follow_schedules());
        let (advisor, zone) = (self.config.advisor.clone(), self.config.time_zone.clone());
        tokio::spawn(aside(Arc::clone(&self.views).follow_advice(advisor, zone)));
        let tables = Arc::clone(&self.tables);
        tables.resume_merges().unwrap_or_else(|error| tracing::warn!("{error}"));
        let expiry = Arc::clone(&self.tables).follow_time(self.config.time_zone.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(expiry));
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            loop {
                tokio::time::sleep(COLLECTION_INTERVAL).await;
                tables.tidy().await.unwrap_or_else(|error| tracing::warn!("{error}"));
                collect_garbage(&tables.storage).await;
            }
        }));
        let storage = Arc::clone(&self.storage);
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            loop {
                tokio::time::sleep(COLLECTION_INTERVAL).await;
                collect_in_volumes(&storage).await;
            }
        }));
    }

    /// Pins the tables that have `"in_memory"`, until the instance is closed. A server's schedules include it.
    pub fn keep_tables_in_memory(&self) {
        let resident = keep_tables_in_memory(Arc::clone(&self.storage), Arc::clone(&self.engine));
        tokio::spawn(self.closing.clone().run_until_cancelled_owned(resident));
    }

    pub fn native_tables(&self) -> &Arc<Tables> {
        &self.tables
    }

    pub fn memory(&self) -> &Arc<MemoryBudget> {
        self.engine.memory()
    }

    pub fn root_has_password(&self) -> bool {
        auth::has_password(&self.storage.metadata().snapshot(), ROOT)
    }

    /// False for a password that was stored without what [`Proof::Sha2Password`] is checked against.
    pub fn can_check_sha2(&self, user: &str) -> Result<bool> {
        auth::can_check_sha2(&self.storage.metadata().snapshot(), user)
    }

    pub fn uptime(&self) -> Duration {
        self.opened.elapsed()
    }

    pub fn data_dir(&self) -> &std::path::Path {
        self.storage.path()
    }

    pub fn next_connection_id(&self) -> u32 {
        self.connections.next_id()
    }

    pub async fn login(
        self: &Arc<Self>,
        connection_id: u32,
        user: &str,
        proof: Proof<'_>,
        peer: &str,
    ) -> Result<Session> {
        self.catch_up(Instant::now()).await.map_err(|error| {
            tracing::warn!("a login failed: {error}");
            Error::external("the server cannot reach its metadata database; see its log, and try again")
        })?;
        // Another coordinator may have removed it.
        if !self.config.bind.is_loopback() && !self.root_has_password() {
            let message =
                "root has no password, and this server listens beyond loopback; set one on another coordinator";
            return Err(Error::new(ErrorKind::AccessDenied, message));
        }
        auth::verify(&self.storage.metadata().snapshot(), user, proof)?;
        Ok(Session::new(Arc::clone(self), connection_id, user, peer))
    }

    /// Root, for the process that owns the data directory.
    pub fn local_session(self: &Arc<Self>) -> Session {
        Session::new(Arc::clone(self), self.next_connection_id(), ROOT, "local")
    }

    /// A server cancels its refreshes and merges. An embedded shell lets those that its script started finish.
    pub async fn close(&self) {
        self.closing.cancel();
        if let Some(background) = self.background.get() {
            background.cancel();
            self.loads.stop();
            self.tasks.stopping.cancel();
            self.views.stop();
        }
        tokio::join!(self.loads.wait(), self.tasks.wait());
        self.tables.close(self.background.get().is_none()).await;
        self.views.wait_for_refreshes().await;
        if self.is_leading() {
            self.views.save_usage().await;
        }
        collect_garbage(&self.storage).await;
        _ = tokio::time::timeout(LAST_COLLECTION_TIMEOUT, collect_in_volumes(&self.storage)).await;
        self.storage.metadata().leave().await.unwrap_or_else(|error| tracing::warn!("{error}"));
        self.bytes.close().await;
    }
}

async fn collect_in_volumes(storage: &Storage) {
    storage.volumes().collect_garbage().await.unwrap_or_else(|error| tracing::warn!("{error}"));
}

async fn collect_garbage(storage: &Arc<Storage>) {
    let storage = Arc::clone(storage);
    if let Ok(Err(error)) = tokio::task::spawn_blocking(move || storage.collect_garbage()).await {
        tracing::warn!("{error}");
    }
}
