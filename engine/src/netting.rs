//! Cancels the added and the removed rows of a bag against each other. Rows are equal if all their bits are.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{Int8Type, SchemaRef};
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::execution::memory_pool::MemoryReservation;
use foldhash::HashMap;
use hydrofoil_conf::Result;

use crate::write::as_stored;
use crate::{Engine, Held};

/// The rows still to be taken from a bag, each with how many times.
pub struct Removals {
    converter: RowConverter,
    counts: HashMap<Box<[u8]>, usize>,
    memory: MemoryReservation,
}

impl Engine {
    /// `signed` has the columns of `schema`, and then a sign. Returns the rows that are added on balance, those that
    /// are removed, and how often the latter are.
    pub async fn net(&self, signed: &Held, schema: &SchemaRef) -> Result<(Arc<Held>, Arc<Held>, Removals)> {
        let fields = schema.fields().iter().map(|field| SortField::new(field.data_type().clone())).collect();
        let mut removals =
            Removals { converter: RowConverter::new(fields)?, counts: HashMap::default(), memory: self.reservation() };
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        let (mut counter, memory) = (RecordBatchMemoryCounter::new(), [self.reservation(), self.reservation()]);
        for batch in signed.batches() {
            let (columns, signs) = batch.columns().split_at(schema.fields().len());
            let (rows, signs) = (as_stored(schema, columns)?, signs[0].as_primitive::<Int8Type>());
            for (side, memory, wanted) in [(&mut added, &memory[0], 1), (&mut removed, &memory[1], -1)] {
                let rows = filter_record_batch(&rows, &BooleanArray::from_unary(signs, |sign| sign == wanted))?;
                memory.try_grow(counter.count_batch(&rows))?;
                side.push(rows);
            }
        }
        for rows in &removed {
            removals.count(rows)?;
            tokio::task::yield_now().await;
        }
        for rows in &mut added {
            let kept = removals.take(rows.columns())?.into_iter().map(|is_taken| Some(!is_taken)).collect();
            *rows = filter_record_batch(rows, &kept)?;
            tokio::task::yield_now().await;
        }
        for rows in &mut removed {
            let encoded = removals.encode(rows.columns())?;
            let left = encoded.iter().map(|row| Some(removals.counts.contains_key(row.as_ref()))).collect();
            *rows = filter_record_batch(rows, &left)?;
            tokio::task::yield_now().await;
        }
        let [for_added, for_removed] = memory;
        Ok((
            Held::new(Arc::clone(schema), added, for_added),
            Held::new(Arc::clone(schema), removed, for_removed),
            removals,
        ))
    }
}

impl Removals {
    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// For each row, whether it is one of those to remove. If so, it is crossed off.
    pub fn take(&mut self, columns: &[ArrayRef]) -> Result<Vec<bool>> {
        let rows = self.encode(columns)?;
        let take = |row: &[u8]| {
            let Some(count) = self.counts.get_mut(row) else { return false };
            *count -= 1;
            if *count == 0 {
                self.counts.remove(row);
            }
            true
        };
        Ok(rows.iter().map(|row| row.data()).map(take).collect())
    }

    fn count(&mut self, rows: &RecordBatch) -> Result<()> {
        const BYTES_PER_ENTRY: usize = 48;
        let rows = self.encode(rows.columns())?;
        self.memory.try_grow(rows.size() + BYTES_PER_ENTRY * rows.num_rows())?;
        for row in &rows {
            *self.counts.entry(row.as_ref().into()).or_default() += 1;
        }
        Ok(())
    }

    fn encode(&self, columns: &[ArrayRef]) -> Result<Rows> {
        Ok(self.converter.convert_columns(columns)?)
    }
}
