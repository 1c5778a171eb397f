//! Typed records, kept in SQLite or PostgreSQL and served from an immutable snapshot in memory.
//!
//! A commit compares and swaps any number of records at once. It carries the epoch that this process took when it
//! opened the database, or took the lease, so a process that has been replaced can no longer write.

mod changes;
mod database;
mod labels;
mod migration;
mod postgres;
mod roster;
mod shared;
mod snapshot;
mod sql;
mod transaction;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use hydrofoil_conf::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::{Disk, DiskCall};
use database::Database;
pub use labels::EndedWrite;
pub use migration::Migration;
pub(crate) use migration::is_moved;
pub use postgres::PostgresUrl;
pub use roster::{Peer, PeerAddress};
pub use shared::Role;
pub use snapshot::Snapshot;
pub use transaction::Transaction;

/// Stored as JSON, so a later release must still read every form that was ever written.
pub trait Record: Serialize + DeserializeOwned + Send + Sync + 'static {
    const KIND: &'static str;
    /// History cannot change how a statement is planned, so writing it keeps [`Snapshot::generation`].
    const IS_HISTORY: bool = false;
    /// False if all that a cached plan takes from it is checked at each run. See [`Snapshot::plan_generation`].
    const OUTDATES_PLANS: bool = !Self::IS_HISTORY;
}

pub struct Metadata {
    database: tokio::sync::Mutex<Database>,
    current: ArcSwap<Snapshot>,
    published: Mutex<Vec<Weak<Snapshot>>>,
    changes: watch::Sender<()>,
    /// Set while a failed commit may have landed, so that memory may be behind the disk.
    in_doubt: AtomicBool,
    shared: Option<shared::Shared>,
    pub(crate) disk: Arc<Disk>,
}

impl Metadata {
    pub(crate) async fn open(path: &Path) -> Result<Arc<Self>> {
        Self::load(Database::open(path).await?, None).await
    }

    async fn load(mut database: Database, shared: Option<shared::Shared>) -> Result<Arc<Self>> {
        let snapshot = Arc::new(database::load(&mut database.sql).await?);
        Ok(Arc::new(Self {
            database: database.into(),
            published: vec![Arc::downgrade(&snapshot)].into(),
            current: snapshot.into(),
            changes: watch::Sender::new(()),
            in_doubt: false.into(),
            shared,
            disk: Arc::default(),
        }))
    }

    /// Holding it keeps every file that it names.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Fails with [`ErrorKind::Conflict`] if a record that it touches has changed since its snapshot.
    pub async fn commit(self: &Arc<Self>, transaction: Transaction) -> Result<()> {
        // In a task of its own, so that a cancelled caller cannot leave the disk ahead of memory.
        let metadata = Arc::clone(self);
        tokio::spawn(async move { metadata.write(transaction).await }).await.map_err(Error::internal)?
    }

    /// Commits what `change` makes of the newest snapshot, again if another writer came between.
    pub async fn update<T>(self: &Arc<Self>, mut change: impl FnMut(&mut Transaction) -> Result<T>) -> Result<T> {
        const ATTEMPTS: usize = 32;
        let mut attempt = 1;
        loop {
            let mut transaction = Transaction::new(self.snapshot());
            let value = change(&mut transaction)?;
            match self.commit(transaction).await {
                Err(error) if error.kind == ErrorKind::Conflict && attempt < ATTEMPTS => attempt += 1,
                outcome => return outcome.map(|()| value),
            }
        }
    }

    /// Documents are too large to keep in memory. See [`Transaction::put_document`].
    pub async fn document<T: DeserializeOwned>(&self, owner: u64, key: &str) -> Result<Option<T>> {
        let body = self.database.lock().await.document(owner, key).await?;
        body.map(|body| snapshot::decode("document", key, &body)).transpose()
    }

    /// How the last write with that label ended, unless the label has expired.
    pub async fn label(&self, database: &str, label: &str) -> Result<Option<EndedWrite>> {
        let sql = &mut self.database.lock().await.sql;
        labels::find(sql, database, label).await.map_err(|cause| sql.explain(cause))
    }

    /// The current snapshot and every older one still in use, or `None` if the current one is in doubt.
    pub(crate) fn snapshots_in_use(&self) -> Option<Vec<Arc<Snapshot>>> {
        let snapshots = self.published.lock().iter().filter_map(Weak::upgrade).collect();
        (!self.in_doubt.load(Ordering::SeqCst)).then_some(snapshots)
    }

    /// Finds out what became of a failed commit, if that is not known yet.
    pub(crate) async fn settle(&self) -> Result<()> {
        match self.in_doubt.load(Ordering::SeqCst) {
            true => self.settle_in(&mut *self.database.lock().await).await,
            false => Ok(()),
        }
    }

    fn oldest_revision_in_use(&self) -> i64 {
        self.published.lock().iter().find_map(Weak::upgrade).map_or(0, |oldest| oldest.revision())
    }

    async fn write(&self, transaction: Transaction) -> Result<()> {
        if transaction.is_empty() {
            return Ok(());
        }
        self.require_lease().await?;
        if transaction.files.iter().any(|files| files.is_private()) {
            return Err(Error::external("this coordinator did not lead when the write began; run it again"));
        }
        if !transaction.files.is_empty() {
            let files = transaction.files.clone();
            let sync = move || files.iter().try_for_each(|files| files.sync());
            tokio::task::spawn_blocking(sync).await.map_err(Error::internal)??;
        }
        for files in &transaction.files {
            files.confirm_copies(&transaction).await?;
        }
        let mut database = self.database.lock().await;
        if self.in_doubt.load(Ordering::SeqCst) {
            self.settle_in(&mut database).await?;
        }
        transaction.conditions.iter().try_for_each(|holds| holds(&self.snapshot()))?;
        let announce = |call| {
            let failed = |cause| Error::external(format!("cannot commit: {cause}; check the disk's free space"));
            self.disk.announce(call).map_err(failed)
        };
        announce(DiskCall::Commit)?;
        match database.write(&transaction).await.and_then(|revision| announce(DiskCall::Committed).map(|()| revision)) {
            Ok(revision) => {
                self.publish(revision, |current| current.after(&transaction, revision));
                Ok(())
            }
            Err(error) if error.kind == ErrorKind::Conflict => Err(error),
            Err(error) => {
                self.in_doubt.store(true, Ordering::SeqCst);
                // If it fails, the next commit or collection tries again.
                _ = self.settle_in(&mut database).await;
                Err(error)
            }
        }
    }

    async fn settle_in(&self, database: &mut Database) -> Result<()> {
        match &self.shared {
            Some(shared) => self.read_settled_changes(shared, &mut database.sql).await?,
            None => self.reload(&mut database.sql).await?,
        }
        self.in_doubt.store(false, Ordering::SeqCst);
        Ok(())
    }

    /// Does nothing if a probe has brought that revision already.
    fn publish(&self, revision: i64, next: impl FnOnce(&Snapshot) -> Snapshot) {
        let mut published = self.published.lock();
        let current = self.snapshot();
        if revision <= current.revision() {
            return;
        }
        let snapshot = Arc::new(next(&current));
        published.retain(|older| older.strong_count() > 0);
        published.push(Arc::downgrade(&snapshot));
        self.current.store(snapshot);
        self.changes.send_replace(());
    }
}
