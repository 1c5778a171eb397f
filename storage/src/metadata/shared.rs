//! Metadata in PostgreSQL, as one of its coordinators has it: following the others' commits, and taking the lease.
//!
//! Invariant: a process leads at most once. Whatever it began as the leader can therefore never commit in a later term.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use hydrofoil_conf::{Error, Result};
use tokio::sync::{Mutex, watch};

use super::database::{self, Database};
use super::roster::{self, LEASE};
use super::sql::{Failure, Sql};
use super::{Metadata, Peer, PeerAddress, PostgresUrl, changes};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Follower,
    Leader,
    /// It has lost the lease, or has left. Only a new process can join again.
    Retired,
}

pub(super) struct Shared {
    id: String,
    address: OnceLock<PeerAddress>,
    wants_lease: AtomicBool,
    role: watch::Sender<Role>,
    /// The one that it took with the lease.
    epoch: OnceLock<i64>,
    /// Connections of their own, so that neither a statement nor the lease waits for a commit.
    probe: Mutex<Probe>,
    heartbeat: Mutex<Sql>,
}

struct Probe {
    sql: Sql,
    /// When the last that succeeded started.
    started: Option<Instant>,
    /// When the last that failed ended.
    failed: Option<(Instant, Error)>,
}

impl Metadata {
    /// As a follower. `earlier` is the id of a process that is known to have ended. Also gives the owner of the files.
    pub(crate) async fn join(
        url: &PostgresUrl,
        id: &str,
        earlier: &str,
        new_owner: &str,
    ) -> Result<(Arc<Self>, String)> {
        let mut sql = Sql::postgres(url);
        let prepared = async {
            sql.begin().await?;
            let created = roster::create_tables(&mut sql).await;
            sql.end(created).await?;
            roster::forget(&mut sql, earlier).await?;
            Ok::<_, Failure>(roster::owner(&mut sql, new_owner).await?)
        };
        let owner = prepared.await.map_err(|failure| sql.explain(failure))?;
        // Before the records are read, so that no file of theirs is collected.
        roster::report(&mut sql, id, None, 0).await?;
        let shared = Shared {
            id: id.to_owned(),
            address: OnceLock::new(),
            wants_lease: false.into(),
            role: watch::Sender::new(Role::Follower),
            epoch: OnceLock::new(),
            probe: Probe { sql: Sql::postgres(url), started: None, failed: None }.into(),
            heartbeat: Sql::postgres(url).into(),
        };
        let metadata = Self::load(Database::new(sql), Some(shared)).await?;
        tokio::spawn(keep_beating(Arc::downgrade(&metadata)));
        Ok((metadata, owner))
    }

    /// Whether it is in PostgreSQL, where other coordinators may have it open too.
    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// The one process that has an SQLite database open is its leader.
    pub fn role(&self) -> Role {
        self.shared.as_ref().map_or(Role::Leader, |shared| *shared.role.borrow())
    }

    pub async fn wait_for_role(&self, role: Role) {
        match &self.shared {
            Some(shared) => drop(shared.role.subscribe().wait_for(|own| *own == role).await),
            None if role == Role::Leader => {}
            None => std::future::pending().await,
        }
    }

    /// From now on it takes the lease if that is free. Others reach it at `address`.
    pub async fn stand_for_leader(&self, address: Option<PeerAddress>) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        address.into_iter().for_each(|address| _ = shared.address.set(address));
        shared.wants_lease.store(true, Ordering::SeqCst);
        self.beat(shared, true).await
    }

    /// Makes the snapshot show every commit that ended before `arrival`. Callers share a probe that began after that.
    pub async fn catch_up(&self, arrival: Instant) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        let mut probe = shared.probe.lock().await;
        if probe.started > Some(arrival) {
            return Ok(());
        }
        // Or each caller in the queue would wait for a silent database in its turn.
        if let Some((_, error)) = probe.failed.as_ref().filter(|(ended, _)| *ended > arrival) {
            return Err(error.clone());
        }
        let started = Instant::now();
        let outcome = self.read_changes(shared, &mut probe.sql).await;
        match &outcome {
            Ok(()) => probe.started = Some(started),
            Err(error) => probe.failed = Some((Instant::now(), error.clone())),
        }
        outcome
    }

    /// Every coordinator that was heard lately, and whether it is this one. None with SQLite.
    pub async fn peers(&self) -> Result<Vec<(Peer, bool)>> {
        let Some(shared) = &self.shared else { return Ok(Vec::new()) };
        let peers = roster::peers(&mut *shared.heartbeat.lock().await).await?;
        Ok(peers.into_iter().map(|peer| (peer.id == shared.id, peer)).map(|(is_own, peer)| (peer, is_own)).collect())
    }

    /// Frees the lease and the files that it read at once, and not when they lapse.
    pub async fn leave(&self) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        shared.role.send_replace(Role::Retired);
        let mut sql = shared.heartbeat.lock().await;
        let left = async {
            roster::release_lease(&mut sql, &shared.id).await?;
            roster::forget(&mut sql, &shared.id).await
        };
        left.await.map_err(|cause| sql.explain(cause))
    }

    /// No other coordinator reads a revision before this one. `None` unless this process still led after the call began.
    pub(crate) async fn oldest_read_by_others(&self) -> Result<Option<i64>> {
        let Some(shared) = &self.shared else { return Ok(Some(i64::MAX)) };
        let mut database = self.database.lock().await;
        let epoch = database.epoch;
        roster::oldest_read_by_others(&mut database.sql, &shared.id, epoch).await
    }

    pub(super) async fn require_lease(&self) -> Result<()> {
        if self.role() == Role::Leader {
            return Ok(());
        }
        let leader = self.peers().await?.into_iter().find(|(peer, is_own)| peer.is_leader && !is_own);
        Err(Error::external(match leader.and_then(|(peer, _)| peer.address) {
            Some(PeerAddress { host, mysql_port, http_port, .. }) => format!(
                "only the leader can write this; send it to {host}, MySQL port {mysql_port} or HTTP port {http_port}"
            ),
            None => "only the leader can write this, and no server leads now; start one, or try again".to_owned(),
        }))
    }

    /// After a commit whose answer was lost. It holds the lock on the store's row for as long as it may yet land.
    pub(super) async fn read_settled_changes(&self, shared: &Shared, sql: &mut Sql) -> Result<()> {
        sql.run("SELECT FROM store FOR UPDATE", &[]).await.map_err(|cause| sql.explain(cause))?;
        self.read_changes(shared, sql).await
    }

    async fn read_changes(&self, shared: &Shared, sql: &mut Sql) -> Result<()> {
        let known = self.snapshot().revision();
        let changes = changes::since(sql, known).await?;
        if changes.revision < known {
            shared.retire("the metadata database has lost commits");
            return Err(Error::external(format!(
                "metadata database {sql} has gone back from revision {known} to {}; restart this coordinator",
                changes.revision
            )));
        }
        if shared.epoch.get().is_some_and(|own| *own < changes.epoch) {
            shared.retire("another coordinator has taken the lease");
        }
        match changes.is_whole {
            true => self.publish(changes.revision, |current| current.with(changes)),
            false => self.reload(sql).await?,
        }
        Ok(())
    }

    pub(super) async fn reload(&self, sql: &mut Sql) -> Result<()> {
        let snapshot = database::load(sql).await?;
        self.publish(snapshot.revision(), |_| snapshot);
        Ok(())
    }

    async fn beat(&self, shared: &Shared, may_take_lease: bool) -> Result<()> {
        let mut sql = shared.heartbeat.lock().await;
        match self.role() {
            Role::Retired => return Ok(()),
            Role::Leader if !roster::renew_lease(&mut sql, &shared.id).await? => {
                shared.retire("another coordinator has taken the lease");
            }
            Role::Leader => {}
            // An idle follower must move on too, or it would keep old files.
            Role::Follower => self.read_changes(shared, &mut sql).await?,
        }
        roster::report(&mut sql, &shared.id, shared.address.get(), self.oldest_revision_in_use()).await?;
        if self.role() == Role::Follower
            && may_take_lease
            && shared.wants_lease.load(Ordering::SeqCst)
            && let Some(epoch) = roster::take_lease(&mut sql, &shared.id).await?
        {
            // The last leader may have committed until now.
            self.read_changes(shared, &mut sql).await?;
            self.database.lock().await.epoch = *shared.epoch.get_or_init(|| epoch);
            shared.role.send_if_modified(|role| {
                *role = if *role == Role::Follower { Role::Leader } else { *role };
                true
            });
            tracing::info!("this coordinator is now the leader, in epoch {epoch}");
        }
        Ok(())
    }
}

impl Shared {
    fn retire(&self, reason: &str) {
        if self.role.send_replace(Role::Retired) != Role::Retired {
            tracing::warn!("{reason}");
        }
    }
}

async fn keep_beating(metadata: Weak<Metadata>) {
    let (mut failed, mut is_failing) = (None::<Instant>, false);
    loop {
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        let Some(metadata) = metadata.upgrade() else { return };
        let Some(shared) = &metadata.shared else { return };
        // While the database was down, the leader could not renew the lease either, so it gets time to.
        let outcome = metadata.beat(shared, failed.is_none_or(|at| at.elapsed() > LEASE)).await;
        match &outcome {
            Ok(()) if is_failing => tracing::info!("the metadata database answers again"),
            Err(error) if !is_failing => tracing::warn!("{error}"),
            _ => {}
        }
        is_failing = outcome.is_err();
        failed = is_failing.then(Instant::now).or(failed);
    }
}
