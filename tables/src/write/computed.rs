//! Fills in the columns that a write supplies itself: AUTO_INCREMENT and generated ones.

use std::collections::HashMap;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use datafusion::arrow::datatypes::Int64Type;
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::{as_stored, evaluate};
use hydrofoil_storage::{NativeTable, Record, Snapshot, Transaction};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::definition::{Generated, generated_columns};
use crate::{Table, Tables};

/// No durable row has had a greater AUTO_INCREMENT number. Keyed by the table's id.
#[derive(Serialize, Deserialize)]
pub(crate) struct LastNumber(i64);

impl Record for LastNumber {
    const KIND: &'static str = "last_number";
    const OUTDATES_PLANS: bool = false;
}

/// By the table's id.
#[derive(Default)]
pub(super) struct Counters(Mutex<HashMap<u64, Arc<Mutex<Counter>>>>);

struct Counter {
    /// Of the rows that are durable, or are about to be.
    last_kept: i64,
    /// So a write that fails before its commit uses up no number, even if it gave the last BIGINT.
    open: Vec<Weak<AtomicI64>>,
}

/// The greatest number in some rows that are not durable yet. While it lives, new numbers are above it.
#[derive(Clone, Default)]
pub(super) struct HeldNumber(Arc<AtomicI64>);

pub(super) struct Computed {
    table: Table,
    /// With the column's position.
    counter: Option<(usize, Arc<Mutex<Counter>>)>,
    pub held: HeldNumber,
    generated: Vec<Generated>,
}

impl Counter {
    fn last(&mut self) -> i64 {
        self.open.retain(|held| held.strong_count() > 0);
        self.open.iter().filter_map(Weak::upgrade).map(|held| held.load(Relaxed)).fold(self.last_kept, i64::max)
    }
}

impl Counters {
    pub fn store<'a>(
        &self,
        transaction: &mut Transaction,
        table_id: u64,
        held: impl IntoIterator<Item = &'a HeldNumber>,
    ) -> Result<()> {
        let Some(counter) = self.0.lock().get(&table_id).cloned() else { return Ok(()) };
        let mut counter = counter.lock();
        counter.last_kept = held.into_iter().map(|held| held.0.load(Relaxed)).fold(counter.last_kept, i64::max);
        if counter.last_kept > stored_number(&transaction.snapshot(), table_id)? {
            transaction.put(&table_id.to_string(), &LastNumber(counter.last_kept))?;
        }
        Ok(())
    }

    pub fn forget_dropped(&self, tables: &Tables) {
        let (mut counters, snapshot) = (self.0.lock(), tables.storage.metadata().snapshot());
        counters.retain(|id, _| snapshot.revision_of::<NativeTable>(&id.to_string()).is_some());
    }
}

fn stored_number(snapshot: &Snapshot, table_id: u64) -> Result<i64> {
    Ok(snapshot.get::<LastNumber>(&table_id.to_string())?.map_or(0, |last| last.0))
}

impl Computed {
    pub fn new(tables: &Tables, table: &Table) -> Result<Self> {
        let held = HeldNumber::default();
        let counter = table.columns().iter().position(|column| column.is_auto_increment()).map(|position| {
            let last_kept = stored_number(&tables.storage.metadata().snapshot(), table.id())?;
            let new = || Arc::new(Mutex::new(Counter { last_kept, open: Vec::new() }));
            let counter = Arc::clone(tables.writes.counters.0.lock().entry(table.id()).or_insert_with(new));
            counter.lock().open.push(Arc::downgrade(&held.0));
            Ok::<_, Error>((position, counter))
        });
        Ok(Self { counter: counter.transpose()?, held, ..Self::without_numbers(table)? })
    }

    pub fn without_numbers(table: &Table) -> Result<Self> {
        let generated = generated_columns(&table.definition)?;
        Ok(Self { table: table.clone(), counter: None, held: HeldNumber::default(), generated })
    }

    /// From now on, no new row gets a number that these give. `columns` are those at the ascending `positions`.
    pub fn hold(&self, positions: &[usize], columns: &[ArrayRef], is_delete: impl Fn(usize) -> bool) {
        if let Some(at) = self.counter.as_ref().and_then(|(position, _)| positions.binary_search(position).ok()) {
            let numbers = columns[at].as_primitive::<Int64Type>().iter().enumerate();
            let stored = numbers.filter_map(|(row, number)| number.filter(|_| !is_delete(row)));
            self.held.0.fetch_max(stored.fold(0, i64::max), Relaxed);
        }
    }

    /// Nothing is generated until the columns are all of the table's.
    pub fn fill(&self, positions: &[usize], columns: &mut [ArrayRef], is_delete: impl Fn(usize) -> bool) -> Result<()> {
        self.hold(positions, columns, &is_delete);
        if let Some((position, counter)) = &self.counter
            && let Ok(at) = positions.binary_search(position)
        {
            columns[at] = numbered(&columns[at], &mut counter.lock(), &self.held).ok_or_else(|| {
                let name = &self.table.columns()[*position].name;
                Error::invalid(format!("AUTO_INCREMENT column `{name}` has reached the last BIGINT; give it values"))
            })?;
        }
        if self.generated.is_empty() || positions.len() < self.table.columns().len() || columns[0].is_empty() {
            return Ok(());
        }
        let rows = as_stored(&self.table.definition.schema(), columns)?;
        for generated in &self.generated {
            let name = &self.table.columns()[generated.position].name;
            let values =
                evaluate(&generated.expr, &rows).map_err(|error| error.context(format_args!("column `{name}`")))?;
            let mut fitted = generated.fit(&self.table, &values)?;
            fitted.misfits.retain(|misfit| !is_delete(misfit.row));
            columns[generated.position] = fitted.all()?;
        }
        Ok(())
    }
}

/// Each NULL gets a number above all that are in use, here too, so a new row never takes another's key.
fn numbered(given: &ArrayRef, counter: &mut Counter, held: &HeldNumber) -> Option<ArrayRef> {
    let numbers = given.as_primitive::<Int64Type>();
    let mut previous = counter.last();
    if numbers.null_count() == 0 {
        return Some(Arc::clone(given));
    }
    held.0.store(previous.checked_add(numbers.null_count() as i64)?, Relaxed);
    let mut next = || {
        previous += 1;
        previous
    };
    Some(Arc::new(Int64Array::from_iter_values(numbers.iter().map(|number| number.unwrap_or_else(&mut next)))))
}
