//! Typed records, kept in SQLite and served from an immutable snapshot in memory.
//!
//! A commit compares and swaps any number of records at once. It carries the epoch that this process took when it
//! opened the database, so a process that has been replaced can no longer write.

mod database;
mod labels;
mod snapshot;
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
    pub(crate) disk: Arc<Disk>,
}

impl Metadata {
    pub(crate) async fn open(path: &Path) -> Result<Arc<Self>> {
        let mut database = Database::open(path).await?;
        let snapshot = Arc::new(database.load().await?);
        Ok(Arc::new(Self {
            database: database.into(),
            published: vec![Arc::downgrade(&snapshot)].into(),
            current: snapshot.into(),
            changes: watch::Sender::new(()),
            in_doubt: false.into(),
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
        self.database.lock().await.label(database, label).await
    }

    /// The current snapshot and every older one still in use, or `None` if the current one is in doubt.
    pub(crate) fn snapshots_in_use(&self) -> Option<Vec<Arc<Snapshot>>> {
        let snapshots = self.published.lock().iter().filter_map(Weak::upgrade).collect();
        (!self.in_doubt.load(Ordering::SeqCst)).then_some(snapshots)
    }

    async fn write(&self, transaction: Transaction) -> Result<()> {
        if transaction.is_empty() {
            return Ok(());
        }
        if !transaction.files.is_empty() {
            let files = transaction.files.clone();
            let sync = move || files.iter().try_for_each(|files| files.sync());
            tokio::task::spawn_blocking(sync).await.map_err(Error::internal)??;
        }
        let mut database = self.database.lock().await;
        transaction.conditions.iter().try_for_each(|holds| holds(&self.snapshot()))?;
        let announce = |call| {
            let failed = |cause| Error::external(format!("cannot commit: {cause}; check the disk's free space"));
            self.disk.announce(call).map_err(failed)
        };
        announce(DiskCall::Commit)?;
        match database.write(&transaction).await.and_then(|revision| announce(DiskCall::Committed).map(|()| revision)) {
            Ok(revision) if !self.in_doubt.load(Ordering::SeqCst) => {
                self.publish(self.snapshot().after(&transaction, revision));
                Ok(())
            }
            Err(error) if error.kind == ErrorKind::Conflict && !self.in_doubt.load(Ordering::SeqCst) => Err(error),
            outcome => {
                self.in_doubt.store(true, Ordering::SeqCst);
                self.publish(database.load().await?);
                self.in_doubt.store(false, Ordering::SeqCst);
                outcome.map(drop)
            }
        }
    }

    fn publish(&self, snapshot: Snapshot) {
        let snapshot = Arc::new(snapshot);
        let mut published = self.published.lock();
        published.retain(|older| older.strong_count() > 0);
        published.push(Arc::downgrade(&snapshot));
        self.current.store(snapshot);
        self.changes.send_replace(());
    }
}
