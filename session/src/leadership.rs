//! An instance among other coordinators: following their commits, finding the leader, and taking over.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use hydrofoil_conf::{Error, ErrorKind, Result, bracketed_host};
use hydrofoil_storage::{Peer, PeerAddress, Role};

use crate::Instance;
use crate::listing::{NUMBER, row, schema, table};
use crate::system::columns;

/// Long enough for a lease to lapse and its next holder to recover.
const LEADER_PATIENCE: Duration = Duration::from_secs(15);
const SEARCH_INTERVAL: Duration = Duration::from_millis(100);
const RECOVERY_INTERVAL: Duration = Duration::from_secs(1);

impl Instance {
    /// Whether the metadata is in PostgreSQL, where other coordinators may share it.
    pub fn has_peers(&self) -> bool {
        self.storage.metadata().is_shared()
    }

    /// Afterwards it sees every commit that any coordinator acknowledged before `arrival`.
    pub async fn catch_up(&self, arrival: Instant) -> Result<()> {
        match self.has_peers() {
            // Boxed, so that the path of a cached plan stays a small future.
            true => Box::pin(self.storage.metadata().catch_up(arrival)).await,
            false => Ok(()),
        }
    }

    /// For a server that has its cluster port: tells the others where it is, and takes the lease whenever that is free.
    pub async fn stand_for_leader(&self, mysql_port: u16, http_port: u16) -> Result<()> {
        let Some(coordinator) = self.coordinator.get() else { return Ok(()) };
        let host = bracketed_host(&self.config.advertise.clone().unwrap_or_else(|| self.config.bind.to_string()));
        let address = PeerAddress { host, mysql_port, http_port, cluster_port: coordinator.address().port() };
        self.storage.metadata().stand_for_leader(Some(address)).await
    }

    /// Resolves when it has lost the lease. It can then never write again.
    pub async fn retired(&self) {
        self.storage.metadata().wait_for_role(Role::Retired).await;
    }

    /// Where writes must go, unless that is here. It waits while the lease changes hands.
    pub async fn other_leader(&self) -> Result<Option<PeerAddress>> {
        let began = Instant::now();
        while !self.is_leading() {
            match self.ready_leader().await? {
                Ok(leader) => return Ok(Some(leader)),
                Err(obstacle) if began.elapsed() > LEADER_PATIENCE => {
                    return Err(Error::external(format!(
                        "no coordinator takes writes now, since {obstacle}; nothing was written, so see SHOW FRONTENDS \
                         and try again"
                    )));
                }
                Err(_) => tokio::time::sleep(SEARCH_INTERVAL).await,
            }
        }
        Ok(None)
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.storage.metadata().role() == Role::Leader && self.recovered.is_cancelled()
    }

    /// Until it is closed or has taken over.
    pub(crate) fn follow_the_leader(self: &Arc<Self>) {
        let instance = Arc::clone(self);
        tokio::spawn(self.closing.clone().run_until_cancelled_owned(async move {
            tokio::select! {
                () = instance.storage.metadata().wait_for_role(Role::Leader) => {}
                () = instance.follow_definitions() => {}
            }
            while let Err(error) = instance.keep_analyses().and(instance.recover().await) {
                tracing::warn!("cannot take over yet: {error}");
                tokio::time::sleep(RECOVERY_INTERVAL).await;
            }
        }));
    }

    pub(crate) async fn show_frontends(&self) -> Result<RecordBatch> {
        let columns =
            columns! { Name IP EditLogPort:NUMBER HttpPort:NUMBER QueryPort:NUMBER Role Alive CurrentConnected };
        let row = |(Peer { id, address, is_leader, is_alive }, is_own): (Peer, bool)| {
            let port = |port: fn(&PeerAddress) -> u16| address.as_ref().map(port).map(u64::from);
            row![
                id,
                address.as_ref().map(|address| address.host.clone()),
                port(|address| address.cluster_port),
                port(|address| address.http_port),
                port(|address| address.mysql_port),
                if is_leader { "LEADER" } else { "FOLLOWER" },
                is_alive.to_string(),
                if is_own { "Yes" } else { "No" },
            ]
        };
        table(schema(columns), &Vec::from_iter(self.storage.metadata().peers().await?.into_iter().map(row)))
    }

    /// The inner error is a reason to look again.
    async fn ready_leader(&self) -> Result<Result<PeerAddress, String>> {
        let metadata = self.storage.metadata();
        let leader = match metadata.peers().await?.into_iter().find(|(peer, _)| peer.is_leader) {
            Some((Peer { address: Some(address), .. }, false)) => address,
            Some((_, false)) => return Ok(Err("a `hydrofoil sql` without --host has the lease".to_owned())),
            Some((_, true)) => return Ok(Err("this one is still taking over".to_owned())),
            None => {
                // A shell stands only now, since the servers cannot send their writes to it.
                if self.coordinator.get().is_none() {
                    metadata.stand_for_leader(None).await?;
                }
                return Ok(Err("none has the lease".to_owned()));
            }
        };
        let PeerAddress { host, mysql_port, cluster_port, .. } = &leader;
        let Some(coordinator) = self.coordinator.get() else {
            return Err(Error::invalid(format!(
                "only the leader can write; connect to it with --host {host} --port {mysql_port}"
            )));
        };
        match coordinator.require_ready(&leader).await {
            Ok(()) => Ok(Ok(leader)),
            Err(error) if error.kind == ErrorKind::External => {
                Ok(Err(format!("the leader at {host}:{cluster_port} is not ready ({error})")))
            }
            Err(error) => Err(error.context("cannot pass the statement to the leader")),
        }
    }

    /// What a leader keeps in memory as its own statements run. No answer depends on it.
    async fn follow_definitions(&self) {
        let metadata = self.storage.metadata();
        let (mut changes, mut followed) = (metadata.changes(), None);
        loop {
            let generation = Some(metadata.snapshot().plan_generation());
            if std::mem::replace(&mut followed, generation) != generation {
                self.keep_analyses().unwrap_or_else(|error| tracing::warn!("{error}"));
                self.views.forget_dropped();
            }
            _ = changes.changed().await;
        }
    }
}
