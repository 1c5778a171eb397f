//! Prepared writes: staged rows that are durable, and invisible until they are committed.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_storage::{EndedWrite, HeldFiles, Record, Transaction};
use serde::{Deserialize, Serialize};

use super::labels::{Claim, key};
use super::staging::Staged;
use super::{Write, current};
use crate::Tables;

/// Keyed by its database and label, as are its [`HeldFiles`].
#[derive(Serialize, Deserialize)]
pub(super) struct PreparedWrite {
    pub id: u64,
    database: String,
    label: String,
    /// In milliseconds since 1970.
    expires: i64,
    staged: Vec<Arc<Staged>>,
}

impl Record for PreparedWrite {
    const KIND: &'static str = "prepared_write";
    const OUTDATES_PLANS: bool = false;
}

impl PreparedWrite {
    pub fn has_lapsed(&self) -> bool {
        Utc::now().timestamp_millis() >= self.expires
    }

    fn abort(&self, transaction: &mut Transaction) {
        forget(transaction, &key(&self.database, &self.label));
        transaction.put_label(&self.database, &self.label, EndedWrite { id: self.id, is_committed: false });
    }
}

impl Tables {
    /// `None` unless the label's write is prepared.
    pub fn prepared(self: &Arc<Self>, database: &str, label: &str) -> Result<Option<Write>> {
        let prepared = self.storage.metadata().snapshot().get::<PreparedWrite>(&key(database, label))?;
        Ok(prepared.filter(|prepared| !prepared.has_lapsed()).map(|prepared| Write {
            tables: Arc::clone(self),
            claim: Claim::new(&self.writes.labels, prepared.id, database, Some(label)),
            is_prepared: true,
            staged: prepared.staged.clone(),
            locked: None,
        }))
    }

    /// Those that have timed out, or whose table is gone.
    pub(super) async fn abort_lapsed(&self) -> Result<()> {
        let abort = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            let is_dropped = |staged: &Arc<Staged>| {
                current(&snapshot, staged.table.id, &staged.name)
                    .is_err_and(|error| error.kind == ErrorKind::UnknownTable)
            };
            for (_, prepared) in snapshot.list::<PreparedWrite>("")? {
                if prepared.has_lapsed() || prepared.staged.iter().any(is_dropped) {
                    prepared.abort(transaction);
                }
            }
            Ok(())
        };
        self.storage.metadata().update(abort).await
    }
}

impl Write {
    /// Makes the rows durable. [`Tables::prepared`] gives the write back until `timeout` has passed.
    pub async fn prepare(mut self, timeout: Duration) -> Result<()> {
        if self.is_prepared {
            return Ok(());
        }
        let (Some(label), None) = (self.claim.label.clone(), &self.locked) else {
            return Err(Error::invalid("only a load with a label can be prepared; give it one"));
        };
        self.claim.set_deadline(None)?;
        let (id, database, staged) = (self.claim.id, self.claim.database.clone(), self.staged.clone());
        let expires = Utc::now().timestamp_millis().saturating_add(timeout.as_millis().try_into().unwrap_or(i64::MAX));
        let paths = staged.iter().flat_map(|staged| &staged.pieces).flat_map(|piece| piece.segment.paths());
        let (key, held) = (key(&database, &label), HeldFiles { paths: paths.collect() });
        let prepared = PreparedWrite { id, database, label, expires, staged };
        let put = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            // A cancelled `prepare` may have landed after it gave up the label.
            if snapshot.get::<PreparedWrite>(&key)?.is_some_and(|other| !other.has_lapsed()) {
                return Err(Error::invalid(format!("{} is prepared already; commit it or roll it back", self.claim)));
            }
            for staged in &self.staged {
                current(&snapshot, staged.table.id, &staged.name)?;
                self.tables.writes.counters.store(transaction, staged.table.id, [&staged.held_number])?;
                staged.files.iter().for_each(|files| transaction.keep(Arc::clone(files)));
            }
            // It fails if the label has been committed, and stands for the write if that lapses.
            transaction.put_label(&prepared.database, &prepared.label, EndedWrite { id, is_committed: false });
            transaction.put(&key, &held)?;
            transaction.put(&key, &prepared)
        };
        self.tables.storage.metadata().update(put).await?;
        self.claim.is_pending = false;
        Ok(())
    }

    /// Fails for a prepared write that has been committed meanwhile.
    pub async fn abort(self) -> Result<()> {
        if !self.is_prepared {
            return Ok(());
        }
        let abort = |transaction: &mut Transaction| {
            Ok(self.record(transaction)?.map(|prepared| prepared.abort(transaction)).is_some())
        };
        if !self.tables.storage.metadata().update(abort).await? && self.is_committed().await? {
            return Err(Error::invalid(format!("{} has been committed, so it cannot be rolled back", self.claim)));
        }
        Ok(())
    }

    /// Makes the transaction end this prepared write. False if it has ended already.
    pub(super) fn end_prepared(&self, transaction: &mut Transaction) -> Result<bool> {
        let Some(prepared) = self.record(transaction)? else { return Ok(false) };
        if prepared.has_lapsed() {
            return Err(self.claim.timed_out());
        }
        forget(transaction, &key(&prepared.database, &prepared.label));
        Ok(true)
    }

    pub(super) async fn is_committed(&self) -> Result<bool> {
        let label = self.claim.label.as_deref().unwrap_or_default();
        let ended = self.tables.storage.metadata().label(&self.claim.database, label).await?;
        Ok(ended == Some(EndedWrite { id: self.claim.id, is_committed: true }))
    }

    fn record(&self, transaction: &Transaction) -> Result<Option<Arc<PreparedWrite>>> {
        let prepared = transaction.snapshot().get::<PreparedWrite>(&self.claim.key().unwrap_or_default())?;
        Ok(prepared.filter(|prepared| prepared.id == self.claim.id))
    }
}

pub(super) fn forget(transaction: &mut Transaction, key: &str) {
    transaction.delete::<PreparedWrite>(key);
    transaction.delete::<HeldFiles>(key);
}
