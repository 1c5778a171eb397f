//! Rewrites a whole table for a new definition, while loads go on.
//!
//! It copies a snapshot, and then what has changed since: once more beside the loads, and last in the table's turn.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::ScanSource;
use hydrofoil_storage::{Model, NativeTable, Partition, Segment, Snapshot, Tiers, Transaction};

use super::{Overwrite, Write, WriteOptions, all_rows, altered_meanwhile, current};
use crate::ddl::keeps_keys_apart;
use crate::{Table, Tables};

/// The table as of one snapshot, and as it is to be.
struct Rewrite<'a> {
    tables: &'a Tables,
    snapshot: Arc<Snapshot>,
    old: Table,
    new: Table,
    convert: &'a (dyn Fn(LogicalPlan) -> Result<LogicalPlan> + Sync),
}

#[derive(Default)]
struct Difference {
    added: Vec<Partition>,
    /// The segments that have lost rows: their partition, what they were, and what is left of them.
    shrunk: Vec<(Vec<Datum>, Segment, Option<Segment>)>,
}

impl Tables {
    /// `redefine` is called again as partitions come and go. `convert` makes the fitted columns of its result from a
    /// scan of the table, row by row, and rows whose keys have become equal merge. The new definition is committed
    /// with the rows and with the records of `extra`.
    pub async fn rewrite(
        self: &Arc<Self>,
        table: &Table,
        redefine: &(dyn Fn(&Table) -> Result<NativeTable> + Sync),
        convert: &(dyn Fn(LogicalPlan) -> Result<LogicalPlan> + Sync),
        extra: impl FnMut(&mut Transaction) -> Result<()> + Send,
    ) -> Result<()> {
        let locks = self.locks(table.id());
        let _no_merges = locks.may_merge.read().await;
        let newest = || {
            let snapshot = self.storage.metadata().snapshot();
            let old = current(&snapshot, table.id(), &table.name)?;
            if !differs_only_in_partitions(&table.definition, &old.definition) {
                return Err(altered_meanwhile(&table.name));
            }
            let new = Table { name: old.name.clone(), definition: Arc::new(redefine(&old)?) };
            Ok(Rewrite { tables: self, snapshot, old, new, convert })
        };
        let mut write = self.begin(&table.name.database, None).await?;

        let mut copied = newest()?;
        copied.copy_all(&mut write).await?;
        let later = newest()?;
        if later.catch_up(&mut write, &copied.snapshot).await? {
            copied = later;
        }
        write.lock(table).await?;
        let last = newest()?;
        if !last.catch_up(&mut write, &copied.snapshot).await? {
            last.copy_all(&mut write).await?;
        }
        for staged in &mut write.staged {
            Arc::make_mut(staged).pieces.retain(|piece| last.new.definition.partitioning.admits(&piece.partition));
        }
        write.commit_as(Some(&last.new), extra).await
    }
}

fn differs_only_in_partitions(earlier: &NativeTable, now: &NativeTable) -> bool {
    let NativeTable { version, last_partition_id, .. } = *earlier;
    let Tiers { cold_before, uncached_before, .. } = earlier.tiers;
    let tiers = Tiers { cold_before, uncached_before, ..now.tiers };
    *earlier
        == NativeTable { version, last_partition_id, tiers, partitioning: earlier.partitioning.clone(), ..now.clone() }
}

impl Rewrite<'_> {
    async fn copy_all(&self, write: &mut Write) -> Result<()> {
        write.staged.clear();
        let partitions = self.old.definition.partitions(&self.snapshot)?.into_iter();
        let partitions = Vec::from_iter(partitions.map(|(_, partition)| Arc::unwrap_or_clone(partition)));
        self.copy(write, &partitions, Overwrite::All).await
    }

    async fn copy(&self, write: &mut Write, partitions: &[Partition], overwrite: Overwrite) -> Result<()> {
        let (Table { name, definition }, Tables { storage, engine, .. }) = (&self.old, self.tables);
        let scan = LogicalPlanBuilder::scan(name.to_reference(), ScanSource::table(definition.schema()), None)?;
        let pins = [(name.clone(), storage.part(definition, name, partitions)?)].into();
        let rows = engine.plan(&(self.convert)(scan.build()?)?, &pins, &[]).await?.execute()?;
        let options = WriteOptions { overwrite, ..WriteOptions::default() };
        // Rows that are merged already are staged as final, or all would be folded again while commits wait.
        let mut target = self.new.clone();
        if target.definition.model == Model::Aggregate && keeps_keys_apart(definition, &target.definition) {
            Arc::make_mut(&mut target.definition).model = Model::Unique;
        }
        write.staged.push(Arc::new(self.tables.stage(&target, rows, &options, usize::MAX).await?.0));
        Ok(())
    }

    /// False if rows have gone whose copies cannot be found by their keys. It has then done nothing.
    async fn catch_up(&self, write: &mut Write, copied: &Snapshot) -> Result<bool> {
        let Difference { added, shrunk } = self.difference(copied)?;
        let (old, new) = (&self.old.definition, &self.new.definition);
        let key = Vec::from_iter(0..old.key.len());
        let is_same = |&column: &usize| old.columns[column].column_type == new.columns[column].column_type;
        if !shrunk.is_empty() {
            if old.model == Model::Duplicate || old.key != new.key || !key.iter().all(is_same) {
                return Ok(false);
            }
            let deletes =
                stream::iter(shrunk).then(|(partition, before, after)| self.deletes(partition, before, after));
            let deletes = deletes.map_ok(|batches| stream::iter(batches).map(Ok)).try_flatten().boxed();
            let options = WriteOptions { columns: Some(key), ..WriteOptions::default() };
            write.staged.push(Arc::new(self.tables.stage(&self.new, deletes, &options, usize::MAX).await?.0));
        }
        if !added.is_empty() {
            self.copy(write, &added, Overwrite::No).await?;
        }
        Ok(true)
    }

    fn difference(&self, before: &Snapshot) -> Result<Difference> {
        let (before, mut difference) = (self.old.definition.partitions(before)?, Difference::default());
        let mut unseen = HashMap::new();
        // The copies of a declared partition that has been dropped are left out of the commit.
        for (_, partition) in before.iter().filter(|(_, own)| self.old.definition.partitioning.admits(&own.values)) {
            unseen.extend(partition.segments.iter().map(|segment| (&segment.path, (&partition.values, segment))));
        }
        for (_, partition) in self.old.definition.partitions(&self.snapshot)? {
            let mut segments = Vec::new();
            for segment in &partition.segments {
                match unseen.remove(&segment.path) {
                    None => segments.push(segment.clone()),
                    Some((_, old)) if old.deleted_rows == segment.deleted_rows => {}
                    Some((values, old)) => difference.shrunk.push((values.clone(), old.clone(), Some(segment.clone()))),
                }
            }
            if !segments.is_empty() {
                difference.added.push(Partition { values: partition.values.clone(), version: 0, segments });
            }
        }
        difference.shrunk.extend(unseen.into_values().map(|(values, old)| (values.clone(), old.clone(), None)));
        Ok(difference)
    }

    /// The keys of the rows that a segment has lost, marked as deletes.
    async fn deletes(
        &self,
        partition: Vec<Datum>,
        before: Segment,
        after: Option<Segment>,
    ) -> Result<Vec<RecordBatch>> {
        let Table { name, definition } = &self.old;
        let split = self.tables.split_of(definition, name, &partition, &before).await?;
        let files = self.tables.storage.new_files();
        let lost = tokio::task::spawn_blocking(move || {
            let deleted = after.map_or_else(|| Ok(all_rows(&before)), |after| files.deleted_rows(&after))?;
            Ok::<_, Error>(Vec::from_iter(deleted - files.deleted_rows(&before)?))
        });
        let lost = lost.await.map_err(Error::internal)??;
        let schema = Arc::new(definition.schema().project(&Vec::from_iter(0..definition.key.len()))?);
        let marked = |keys: RecordBatch| {
            let marks: ArrayRef = Arc::new(BooleanArray::from(vec![true; keys.num_rows()]));
            let columns = keys.columns().iter().cloned().chain([marks]);
            Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|column| ("", column, true)))?)
        };
        let stored = self.tables.storage.volumes().files();
        self.tables.engine.stored_rows(&stored, &split, &schema, &lost).await?.into_iter().map(marked).collect()
    }
}
