//! Commits a write: in the turn of each of its tables, and in one metadata transaction.

use std::collections::BTreeMap;
use std::sync::Arc;

use hydrofoil_conf::{Error, ErrorKind, Result, TableName};
use hydrofoil_mv::Database;
use hydrofoil_storage::{EndedWrite, Transaction};

use super::resolve::Resolver;
use super::{Write, altered_meanwhile, current, prepared};
use crate::{Table, Tables};

/// Only a statement that does not take the table's turn can come between.
pub(super) const ATTEMPTS: usize = 16;

impl Write {
    /// `extra` adds records to the same transaction, and is called again if that must be made anew. A prepared write
    /// that fails stays prepared, and one that has been committed already succeeds.
    pub async fn commit(self, extra: impl FnMut(&mut Transaction) -> Result<()> + Send) -> Result<()> {
        self.commit_as(None, extra).await
    }

    /// `redefined` is the locked table as it is to be.
    pub(super) async fn commit_as(
        mut self,
        redefined: Option<&Table>,
        mut extra: impl FnMut(&mut Transaction) -> Result<()> + Send,
    ) -> Result<()> {
        self.claim.set_deadline(None)?;
        let files = Vec::from_iter(self.staged.iter().filter_map(|staged| staged.files_to_commit()));
        let sync = move || files.iter().try_for_each(|files| files.sync());
        tokio::task::spawn_blocking(sync).await.map_err(Error::internal)??;

        // In the order of their ids, so that no two writes wait for each other.
        let names: BTreeMap<u64, TableName> =
            self.staged.iter().map(|staged| (staged.table.id, staged.name.clone())).collect();
        let mut turns = Vec::new();
        for &id in names.keys() {
            match &self.locked {
                None => turns.push(self.tables.turn(id).await),
                Some(locked) if locked.table_id == id => {}
                Some(_) => return Err(Error::internal("a write that locked one table changed another")),
            }
        }
        let (mut changed, before) = (Vec::new(), self.tables.storage.metadata().snapshot());
        for attempt in 1.. {
            let mut transaction = Transaction::new(self.tables.storage.metadata().snapshot());
            if !self.end_label(&mut transaction).await? {
                return Ok(());
            }
            changed.clear();
            for (&id, name) in &names {
                if self.draft(&mut transaction, id, name, redefined).await? {
                    changed.push((id, name));
                }
            }
            extra(&mut transaction)?;
            match self.tables.storage.metadata().commit(transaction).await {
                Err(error) if error.kind == ErrorKind::Conflict && attempt < ATTEMPTS => {}
                Err(error) => return Err(error),
                Ok(()) => break,
            }
        }
        self.claim.is_pending = false;
        let tables = Arc::clone(&self.tables);
        drop((turns, self));
        for &(id, name) in &changed {
            tables.merge_soon(id, name);
        }
        for (id, name) in changed {
            tables.warm_commit(&before, id, name).await;
            tables.committed(id).await;
        }
        Ok(())
    }

    /// False if the write has been committed already.
    async fn end_label(&self, transaction: &mut Transaction) -> Result<bool> {
        let (Some(label), Some(key)) = (&self.claim.label, self.claim.key()) else { return Ok(true) };
        if self.is_prepared && !self.end_prepared(transaction)? {
            return match self.is_committed().await? {
                true => Ok(false),
                false => Err(Error::invalid(format!("{} has been aborted; write its rows again", self.claim))),
            };
        }
        // Any other write of this label has lapsed, and must not end it later.
        if transaction.snapshot().revision_of::<prepared::PreparedWrite>(&key).is_some() {
            prepared::forget(transaction, &key);
        }
        transaction.put_label(&self.claim.database, label, EndedWrite { id: self.claim.id, is_committed: true });
        Ok(true)
    }

    /// Puts the table's next version in the transaction. False if nothing changes.
    async fn draft(
        &mut self,
        transaction: &mut Transaction,
        id: u64,
        name: &TableName,
        redefined: Option<&Table>,
    ) -> Result<bool> {
        let snapshot = transaction.snapshot();
        let stored = current(&snapshot, id, name)?;
        if self.locked.as_ref().is_some_and(|locked| locked.version != stored.definition.version) {
            return Err(altered_meanwhile(name));
        }
        transaction.require_unchanged::<Database>(&stored.name.database);
        let table = redefined.cloned().unwrap_or(stored);
        let mut steps = Vec::new();
        for staged in self.staged.iter_mut().filter(|staged| staged.table.id == id) {
            if !staged.suits(&table.definition) {
                let target =
                    if staged.table.shows_temporary { table.with_temporary_partitions()? } else { table.clone() };
                *staged = Arc::new(self.tables.restage(staged, &target).await?);
            }
            steps.push(Arc::clone(staged));
        }
        steps.iter().filter_map(|staged| staged.files_to_commit()).for_each(|files| transaction.keep(files));

        let mut draft = self.tables.storage.draft(&snapshot, (*table.definition).clone())?;
        let deleted = self.locked.as_ref().map(|locked| locked.deleted.clone()).unwrap_or_default();
        let resolver = Resolver::new(Arc::clone(&self.tables), table, &draft)?;
        let staged_numbers = steps.iter().map(|staged| staged.held_number.clone());
        let held_numbers = Vec::from_iter(staged_numbers.chain([resolver.computed.held.clone()]));
        let resolve = move || {
            draft.delete_rows(deleted)?;
            resolver.apply(&steps, &mut draft).map(|()| draft)
        };
        let draft = self.tables.engine.threads().spawn_blocking(resolve).await.map_err(Error::internal)?;
        let draft = draft.map_err(|error| error.context(format_args!("cannot write to table `{name}`")))?;
        let is_changed = redefined.is_some() || draft.changed_partitions().next().is_some();
        if is_changed {
            draft.commit(transaction)?;
            self.tables.writes.counters.store(transaction, id, &held_numbers)?;
        }
        Ok(is_changed)
    }
}

impl Tables {
    /// After each commit of rows or merges, outside the table's turn, and before the writer is told.
    pub(super) async fn committed(&self, table_id: u64) {
        self.views.keep_rollups_in_step(Some(table_id)).await;
    }
}
