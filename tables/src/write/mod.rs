//! Transactions that change the rows of tables.
//!
//! A write stages its rows as files, beside any number of others. It then takes the turn of each of its tables,
//! finds the stored rows that have its keys, and commits segments, delete vectors and its label together.

mod aggregation;
mod commit;
mod compaction;
mod computed;
mod fold;
mod in_order;
mod labels;
mod prepared;
mod resolve;
mod restage;
mod rewrite;
mod stager;
mod staging;
mod warming;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use chrono::NaiveDateTime;
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use futures::{StreamExt, TryStreamExt, future};
use hydrofoil_catalog::{Datum, Predicate, Split, TableVersion};
use hydrofoil_conf::{Error, ErrorKind, Result, TableName};
use hydrofoil_engine::{BatchStream, Engine};
use hydrofoil_storage::{NativeTable, NewFiles, Partition, Segment, Snapshot};
use parking_lot::Mutex;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

pub(crate) use self::computed::LastNumber;
use self::labels::Claim;
pub use self::labels::{Label, LabelState};
pub use self::stager::{StagedRows, Stager, Staging};
use self::staging::Staged;
use crate::{Table, Tables};

/// Of one call of [`Write::add`], if the rows create them.
const MOST_PARTITIONS: usize = 10_000;

/// Dropping one that is open aborts it. One that is prepared stays so.
pub struct Write {
    tables: Arc<Tables>,
    claim: Claim,
    is_prepared: bool,
    /// In order.
    staged: Vec<Arc<Staged>>,
    locked: Option<Locked>,
}

/// Columns go by their position in the table.
#[derive(Debug, Clone, Default)]
pub struct WriteOptions {
    /// Those that the batches have, in that order, if not all. The others keep their stored values, or get defaults.
    pub columns: Option<Vec<usize>>,
    /// A row replaces another only if its value in this column is at least as great.
    pub merge_condition: Option<usize>,
    pub overwrite: Overwrite,
    /// The values of the partitions that the rows must be in.
    pub partitions: Option<Vec<Vec<Datum>>>,
    /// The wall-clock time for defaults, if it is not UTC's.
    pub now: Option<NaiveDateTime>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Overwrite {
    #[default]
    No,
    /// The named partitions, or else the table.
    All,
    /// The partitions that get rows.
    Written,
}

/// A table that no other write can commit to.
struct Locked {
    table_id: u64,
    version: u64,
    /// Row numbers, by the position of their split.
    deleted: BTreeMap<usize, RoaringBitmap>,
    _turn: OwnedMutexGuard<()>,
}

/// What the writes of one data directory share.
#[derive(Default)]
pub(crate) struct Writes {
    labels: Arc<labels::Labels>,
    tables: Mutex<HashMap<u64, Arc<TableLocks>>>,
    compactor: compaction::Compactor,
    counters: computed::Counters,
}

#[derive(Default)]
struct TableLocks {
    turn: Arc<tokio::sync::Mutex<()>>,
    merging: tokio::sync::Mutex<()>,
    /// A rewrite holds it to read, so that a segment which goes meanwhile means that rows went.
    may_merge: tokio::sync::RwLock<()>,
}

impl Tables {
    /// While it is held, no rows are committed to the table.
    pub async fn turn(&self, table_id: u64) -> OwnedMutexGuard<()> {
        Arc::clone(&self.locks(table_id).turn).lock_owned().await
    }

    /// Aborts the prepared writes that can no longer commit, and lets go of what is kept for nothing.
    pub async fn tidy(self: &Arc<Self>) -> Result<()> {
        let is_held = |locks: &Arc<TableLocks>| Arc::strong_count(locks) > 1 || Arc::strong_count(&locks.turn) > 1;
        self.writes.tables.lock().retain(|_, locks| is_held(locks));
        self.writes.counters.forget_dropped(self);
        self.abort_lapsed().await?;
        self.storage.metadata().update(hydrofoil_storage::Merges::forget_all_unneeded).await
    }

    fn locks(&self, table_id: u64) -> Arc<TableLocks> {
        Arc::clone(self.writes.tables.lock().entry(table_id).or_default())
    }

    /// `definition` says how to read it.
    async fn split_of(
        &self,
        definition: &Arc<NativeTable>,
        name: &TableName,
        partition: &[Datum],
        segment: &Segment,
    ) -> Result<Arc<Split>> {
        let partition = Partition::of(partition, vec![segment.clone()]);
        let splits = self.storage.part(definition, name, &[partition])?.splits(&Predicate::Always).await?;
        splits.into_iter().next().ok_or_else(|| Error::internal("a segment has no split"))
    }
}

impl Write {
    /// No other write of this data directory has it.
    pub fn id(&self) -> u64 {
        self.claim.id
    }

    pub fn label(&self) -> Option<&str> {
        self.claim.label.as_deref()
    }

    /// Counted from its beginning. After that it is aborted, unless it is prepared or is being committed.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.claim.set_timeout(timeout);
    }

    /// The batches have fitted columns, and may have one more, which is true for a row that deletes its key. Rows
    /// take effect in order. Returns their number. If it fails or is cancelled, it has added nothing.
    pub async fn add(&mut self, table: &Table, batches: BatchStream, options: WriteOptions) -> Result<u64> {
        let (stager, files) = self.stager(table, &options).await?;
        let staged = stager.write(&self.tables.engine, batches, files).await?;
        self.add_staged(&stager, vec![staged])
    }

    /// The first half of [`Self::add`], with where the files go.
    pub async fn stager(&mut self, table: &Table, options: &WriteOptions) -> Result<(Stager, Arc<NewFiles>)> {
        self.require_open()?;
        if self.locked.is_none() {
            self.tables.merge_backlog(table).await;
        }
        let most_partitions =
            if table.definition.partitioning.declared().is_some() { usize::MAX } else { MOST_PARTITIONS };
        self.tables.stager(table, options, most_partitions)
    }

    /// The second half. The parts take effect in order.
    pub fn add_staged(&mut self, stager: &Stager, parts: Vec<StagedRows>) -> Result<u64> {
        let (staged, rows) = stager.finish(parts)?;
        self.staged.push(Arc::new(staged));
        Ok(rows)
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.tables.engine
    }

    /// Makes other commits to the table wait until this write ends, which can then change no other table. Gives the
    /// newest version, with two more columns that are each row's address.
    pub async fn lock(&mut self, table: &Table) -> Result<Arc<dyn TableVersion>> {
        self.require_open()?;
        self.locked = None;
        let turn = self.tables.turn(table.id()).await;
        let snapshot = self.tables.storage.metadata().snapshot();
        let current = current(&snapshot, table.id(), &table.name)?.definition;
        if current.columns != table.definition.columns {
            return Err(altered_meanwhile(&table.name));
        }
        let version = self.tables.storage.version(&snapshot, table.id(), &table.name)?;
        self.locked =
            Some(Locked { table_id: table.id(), version: current.version, deleted: BTreeMap::new(), _turn: turn });
        hydrofoil_mv::with_addresses(&version).await
    }

    /// Deletes the rows of the locked table whose addresses are the last two columns. Any columns before those are
    /// the fitted ones of a row that takes its place. Returns how many rows it deleted.
    pub async fn replace(&mut self, table: &Table, batches: BatchStream) -> Result<u64> {
        let locked = self.locked.as_mut().filter(|locked| locked.table_id == table.id());
        let locked = locked.ok_or_else(|| Error::internal("rows were replaced in a table that is not locked"))?;
        let (mut deleted, mut count) = (locked.deleted.clone(), 0);
        let mut note = |batch: RecordBatch| {
            let width = batch.num_columns() - 2;
            let [splits, rows] = [width, width + 1].map(|column| batch.column(column).as_primitive::<Int64Type>());
            for (split, row) in splits.values().iter().zip(rows.values()) {
                if deleted.entry(*split as usize).or_default().insert(*row as u32) {
                    count += 1;
                } else if width > 0 {
                    let name = &table.name;
                    return Err(Error::invalid(format!(
                        "a row of `{name}` would be updated twice; match each row once"
                    )));
                }
            }
            Ok((width > 0).then(|| batch.project(&Vec::from_iter(0..width))).transpose()?)
        };
        let rows = batches.try_filter_map(|batch| future::ready(note(batch))).boxed();
        let (staged, _) = self.tables.stage(table, rows, &WriteOptions::default(), usize::MAX).await?;
        locked.deleted = deleted;
        self.staged.push(Arc::new(staged));
        Ok(count)
    }

    fn require_open(&self) -> Result<()> {
        match self.is_prepared {
            true => Err(Error::invalid(format!("{} is prepared; commit it or roll it back", self.claim))),
            false => self.claim.require_time(),
        }
    }
}

/// A write follows the table's id, whatever has become of its name.
fn current(snapshot: &Snapshot, table_id: u64, name: &TableName) -> Result<Table> {
    if let Some(table) = Table::if_named(snapshot, name)?.filter(|table| table.id() == table_id) {
        return Ok(table);
    }
    Table::with_id(snapshot, table_id)?.ok_or_else(|| {
        let message = format!("table `{name}` was dropped while it was written to; create it and write the rows again");
        Error::new(ErrorKind::UnknownTable, message)
    })
}

fn altered_meanwhile(name: &TableName) -> Error {
    Error::new(ErrorKind::Conflict, format!("another statement altered table `{name}` meanwhile; run this one again"))
}

/// Every row number of the segment.
fn all_rows(segment: &Segment) -> RoaringBitmap {
    let mut rows = RoaringBitmap::new();
    rows.insert_range(0..segment.rows as u32);
    rows
}
