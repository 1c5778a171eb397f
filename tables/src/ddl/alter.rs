//! Commits what ALTER TABLE, or the passing of time, makes of a table.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use datafusion::arrow::array::ArrayRef;
use datafusion::logical_expr::{ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, Volatility, create_udf, lit};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result, TableName, TimeZone};
use hydrofoil_mv::Object;
use hydrofoil_sql::TableChange;
use hydrofoil_storage::{Column, NativeTable, Record, Snapshot, Transaction, partition_key};
use serde::{Deserialize, Serialize};

use super::changes::{Altered, altered, forget};
use super::expiry::{self, Clock};
use crate::definition::{default_values, fit_column};
use crate::{Fitting, Loss, Table, Tables};

const KEPT_SCHEMA_CHANGES: usize = 20;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);

/// The last that a table has had, oldest first. Keyed by its id.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SchemaChanges(Vec<SchemaChange>);

#[derive(Clone, Serialize, Deserialize)]
pub struct SchemaChange {
    pub id: u64,
    pub started: DateTime<Utc>,
    pub finished: DateTime<Utc>,
}

impl Record for SchemaChanges {
    const KIND: &'static str = "schema_changes";
    const IS_HISTORY: bool = true;
}

impl Table {
    pub fn schema_changes(&self, snapshot: &Snapshot) -> Result<Vec<SchemaChange>> {
        Ok(snapshot.get::<SchemaChanges>(&self.id().to_string())?.map(|changes| changes.0.clone()).unwrap_or_default())
    }
}

impl Tables {
    /// All the changes, or none. It returns when they are in force.
    pub async fn alter(self: &Arc<Self>, name: &TableName, changes: &[TableChange], clock: Clock<'_>) -> Result<()> {
        let table = self.find(name)?;
        let altered = match changes {
            [TableChange::Rename(_) | TableChange::Swap(_)] if name.is_hidden() => {
                Err(Error::unsupported("a temporary table keeps its name; copy it with CREATE TABLE AS"))
            }
            [TableChange::Rename(to)] => self.rename(name, to, false).await,
            [TableChange::Swap(other)] => self.rename(name, other, true).await,
            [TableChange::Compact] => self.compact(&table).await,
            _ => self.redefine(&table, changes, clock).await.map(|()| self.move_soon(&table)),
        };
        altered.map_err(|error| error.context(format_args!("cannot alter table `{name}`")))
    }

    async fn rename(&self, name: &TableName, other: &str, swaps: bool) -> Result<()> {
        let other = TableName { table: other.to_owned(), ..name.clone() };
        let rename = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            let id = Table::named(&snapshot, name)?.id();
            match swaps {
                true => Object::Table(Table::named(&snapshot, &other)?.id()).claim(transaction, name, true)?,
                false => Object::release(transaction, name),
            }
            Object::Table(id).claim(transaction, &other, swaps)
        };
        self.storage.metadata().update(rename).await
    }

    async fn redefine(self: &Arc<Self>, table: &Table, changes: &[TableChange], clock: Clock<'_>) -> Result<()> {
        let note = |transaction: &mut Transaction| match changes.iter().any(is_schema_change) {
            true => note_schema_change(transaction, table, clock.now),
            false => Ok(()),
        };
        let Altered { next, needs_rewrite, .. } = altered(table, changes, &self.storage.metadata().snapshot(), clock)?;
        if needs_rewrite {
            let redefine =
                |table: &Table| Ok(altered(table, changes, &self.storage.metadata().snapshot(), clock)?.next);
            return self
                .rewrite(table, &redefine, &|rows| converted(rows, table.columns(), &next.columns, clock), note)
                .await;
        }
        let _turn = self.turn(table.id()).await;
        let commit = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            let current = Table::named(&snapshot, &table.name)?;
            let Altered { next, dropped, needs_rewrite } = altered(&current, changes, &snapshot, clock)?;
            if needs_rewrite || current.id() != table.id() {
                return Err(Error::invalid("another statement has just changed it; run this one again"));
            }
            self.store(transaction, next, &dropped)?;
            note(transaction)
        };
        self.storage.metadata().update(commit).await
    }

    /// As the table's next version, without the rows of the `dropped` partitions.
    fn store(&self, transaction: &mut Transaction, next: NativeTable, dropped: &[Vec<Datum>]) -> Result<()> {
        let keys: HashSet<String> = dropped.iter().map(|values| partition_key(values)).collect();
        let mut draft = self.storage.draft(&transaction.snapshot(), next)?;
        draft.remove(|key| keys.contains(key));
        draft.commit(transaction)
    }

    /// For a server. It never returns.
    pub async fn follow_time(self: Arc<Self>, zone: TimeZone) {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            self.expire(Clock { now: Utc::now(), zone: &zone }).await;
            Table::all(&self.storage.metadata().snapshot()).iter().flatten().for_each(|table| self.move_soon(table));
        }
    }

    /// Makes the dynamic partitions that are due, and drops the partitions and the dropped tables whose time is up.
    pub async fn expire(self: &Arc<Self>, clock: Clock<'_>) {
        let warn = |outcome: Result<()>| outcome.unwrap_or_else(|error| tracing::warn!("{error}"));
        warn(self.purge_dropped(clock.now).await);
        let tables = Table::all(&self.storage.metadata().snapshot());
        for table in tables.into_iter().flatten().filter(|table| !table.definition.partition_types.is_empty()) {
            let advanced = self.advance(&table, clock).await;
            warn(
                advanced
                    .map_err(|error| error.context(format_args!("cannot keep up the partitions of `{}`", table.name))),
            );
        }
    }

    async fn advance(self: &Arc<Self>, table: &Table, clock: Clock<'_>) -> Result<()> {
        let due = |snapshot: &Snapshot| {
            let Some(current) = Table::if_named(snapshot, &table.name)? else { return Ok(None) };
            let mut next = NativeTable::clone(&current.definition);
            let expired = expiry::advance(&mut next, snapshot, clock)?;
            forget(&mut next, &expired);
            // One that is made only to expire at once is no change.
            let known = &current.definition.partitioning;
            let is_due = next.partitioning != *known
                || expired.iter().any(|values| known.admits(values))
                || has_aged(&current.definition, &next, snapshot)?;
            Result::<_>::Ok(is_due.then_some((next, expired)))
        };
        if due(&self.storage.metadata().snapshot())?.is_none() {
            return Ok(());
        }
        let _turn = self.turn(table.id()).await;
        let commit = |transaction: &mut Transaction| match due(&transaction.snapshot())? {
            Some((next, expired)) if next.id == table.id() => self.store(transaction, next, &expired),
            _ => Ok(()),
        };
        self.storage.metadata().update(commit).await
    }
}

/// Bounds that have moved past no partition are not worth a commit.
fn has_aged(old: &NativeTable, next: &NativeTable, snapshot: &Snapshot) -> Result<bool> {
    let differs = |partition: &[Datum]| old.tier_of(partition) != next.tier_of(partition);
    Ok(old.tiers != next.tiers && old.all_partitions(snapshot)?.iter().any(|(_, partition)| differs(&partition.values)))
}

/// Whether SHOW ALTER TABLE COLUMN lists it.
fn is_schema_change(change: &TableChange) -> bool {
    use TableChange::*;
    !matches!(
        change,
        Comment(_)
            | AddPartitions(_)
            | DropPartitions { .. }
            | RenamePartition { .. }
            | Temporary(_)
            | ReplacePartitions(_)
    )
}

fn note_schema_change(transaction: &mut Transaction, table: &Table, started: DateTime<Utc>) -> Result<()> {
    let snapshot = transaction.snapshot();
    let mut changes = table.schema_changes(&snapshot)?;
    changes.push(SchemaChange { id: snapshot.unused_id(), started, finished: Utc::now() });
    changes.drain(..changes.len().saturating_sub(KEPT_SCHEMA_CHANGES));
    transaction.put(&table.id().to_string(), &SchemaChanges(changes))
}

type Conversion = Box<dyn Fn(&ArrayRef) -> Result<ArrayRef> + Send + Sync>;

/// The `new` columns of `rows`, which has the `old` ones. A value that does not fit fails the plan.
fn converted(rows: LogicalPlan, old: &[Column], new: &[Column], clock: Clock) -> Result<LogicalPlan> {
    let (sources, now) = (rows.schema().columns(), clock.zone.wall_clock(clock.now));
    let how = Fitting { zone: Some(clock.zone.zone()), loss: Loss::None };
    let value = |column: &Column| {
        let known = old.iter().position(|known| known.id == column.id && !column.is_generated());
        let source = Expr::Column(sources[known.unwrap_or(0)].clone());
        let target = column.clone();
        let convert: Conversion = match known.map(|known| &old[known]) {
            Some(known) if (&known.column_type, known.is_not_null) == (&column.column_type, column.is_not_null) => {
                return source;
            }
            Some(_) => Box::new(move |values| fit_column(&target, values, how)?.all()),
            None => {
                match column.initial_value.as_ref().and_then(|value| value.to_scalar(&column.column_type.to_arrow())) {
                    Some(value) => return lit(value),
                    None => Box::new(move |values| default_values(&target, values.len(), now)),
                }
            }
        };
        let function =
            move |values: &[ColumnarValue]| Ok(convert(&ColumnarValue::values_to_arrays(values)?[0])?.into());
        let (from, to) = (rows.schema().field(known.unwrap_or(0)).data_type().clone(), column.column_type.to_arrow());
        create_udf(&format!("column_{}", column.id), vec![from], to, Volatility::Volatile, Arc::new(function))
            .call(vec![source])
    };
    let values: Vec<_> = new.iter().map(|column| value(column).alias(format!("column_{}", column.id))).collect();
    Ok(LogicalPlanBuilder::from(rows).project(values)?.build()?)
}
