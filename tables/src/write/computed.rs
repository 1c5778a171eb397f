//! Fills in the columns that a write supplies itself: AUTO_INCREMENT and generated ones.

use std::collections::HashMap;
use std::sync::Arc;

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

/// The last number that each table has given out, by its id. A write stores it when its rows become durable.
#[derive(Default)]
pub(super) struct Counters(Mutex<HashMap<u64, Arc<Mutex<i64>>>>);

pub(super) struct Computed {
    table: Table,
    /// With the column's position.
    counter: Option<(usize, Arc<Mutex<i64>>)>,
    generated: Vec<Generated>,
}

impl Counters {
    pub fn store(&self, transaction: &mut Transaction, table_id: u64) -> Result<()> {
        let last = self.0.lock().get(&table_id).map_or(0, |counter| *counter.lock());
        if last > 0 && last > stored_number(&transaction.snapshot(), table_id)? {
            transaction.put(&table_id.to_string(), &LastNumber(last))?;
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
        let counter = table.columns().iter().position(|column| column.is_auto_increment()).map(|position| {
            let stored = stored_number(&tables.storage.metadata().snapshot(), table.id())?;
            let mut counters = tables.writes.counters.0.lock();
            Ok::<_, Error>((
                position,
                Arc::clone(counters.entry(table.id()).or_insert_with(|| Arc::new(stored.into()))),
            ))
        });
        Ok(Self {
            table: table.clone(),
            counter: counter.transpose()?,
            generated: generated_columns(&table.definition)?,
        })
    }

    /// `columns` are those at the ascending `positions`. Nothing is generated until they are all of the table's.
    pub fn fill(&self, positions: &[usize], columns: &mut [ArrayRef], is_delete: impl Fn(usize) -> bool) -> Result<()> {
        if let Some((position, counter)) = &self.counter
            && let Ok(at) = positions.binary_search(position)
        {
            columns[at] = numbered(&columns[at], &mut counter.lock(), &is_delete).ok_or_else(|| {
                let name = &self.table.columns()[*position].name;
                Error::invalid(format!("AUTO_INCREMENT column `{name}` has reached the last BIGINT; give it values"))
            })?;
        }
        if self.generated.is_empty() || positions.len() < self.table.columns().len() || columns[0].is_empty() {
            return Ok(());
        }
        let rows = as_stored(&self.table.definition.schema(), columns)?;
        for Generated { position, expr, time_zone } in &self.generated {
            let name = &self.table.columns()[*position].name;
            let values = evaluate(expr, &rows).map_err(|error| error.context(format_args!("column `{name}`")))?;
            let mut fitted = self.table.assign(*position, &values, true, time_zone.zone())?;
            fitted.misfits.retain(|misfit| !is_delete(misfit.row));
            columns[*position] = fitted.all()?;
        }
        Ok(())
    }
}

/// Each NULL gets a number above all that were ever given, here too, so a new row never takes another's key.
fn numbered(given: &ArrayRef, last: &mut i64, is_delete: impl Fn(usize) -> bool) -> Option<ArrayRef> {
    let numbers = given.as_primitive::<Int64Type>();
    let stored = numbers.iter().enumerate().filter_map(|(row, number)| number.filter(|_| !is_delete(row)));
    *last = stored.fold(*last, i64::max);
    if numbers.null_count() == 0 {
        return Some(Arc::clone(given));
    }
    let mut previous = *last;
    *last = last.checked_add(numbers.null_count() as i64)?;
    let mut next = || {
        previous += 1;
        previous
    };
    Some(Arc::new(Int64Array::from_iter_values(numbers.iter().map(|number| number.unwrap_or_else(&mut next)))))
}
