//! Our own hash join, grouping, windows and sort. They share one hash table, one way to spill and one rule for memory.

mod buckets;
mod budget;
mod clusters;
mod columns;
mod compact;
mod gather;
mod group;
mod join;
mod key;
mod key_filter;
mod key_table;
mod leaders;
mod order;
mod pushdown;
mod rule;
mod shared;
mod sort;
mod started;
mod stored_key;
#[cfg(test)]
mod tests;
mod window;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::{Partitioning, PlanProperties};

use crate::loops::sorted_by_id;
pub(crate) use crate::loops::{mapped, rows_where};
pub(crate) use crate::scan::BATCH_ROWS;
pub(crate) use clusters::Clusters;
pub(crate) use columns::{compacted, used_bytes};
pub(crate) use compact::CompactExec;
pub(crate) use group::{GroupExec, SentGroup};
pub(crate) use join::{BuildSide, JoinExec, SentJoin, is_colocated, with_colocated_joins};
pub(crate) use key::{Key, hashes, mix};
pub(crate) use key_filter::{KeyFilter, KeyFilterSlot, Members};
pub(crate) use order::SortCodes;
pub(crate) use pushdown::{AtLeaf, Offer, column_below, plain_column, with_key_filters};
pub(crate) use rule::with_own_operators;
pub(crate) use sort::{OrderExec, with_own_sorts};
pub(crate) use started::StartedExec;
pub(crate) use window::{SentWindow, WindowExec};

/// Of an operator that promises nothing about which partition gives a row, or when.
pub(crate) fn unordered(schema: &SchemaRef, partitions: usize) -> Arc<PlanProperties> {
    let (equivalences, partitioning) =
        (EquivalenceProperties::new(Arc::clone(schema)), Partitioning::UnknownPartitioning(partitions));
    let properties = PlanProperties::new(equivalences, partitioning, EmissionType::Incremental, Boundedness::Bounded);
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

/// Adds the expression if it is not there.
fn position_among(expressions: &mut Vec<PhysicalExprRef>, wanted: PhysicalExprRef) -> usize {
    expressions.iter().position(|known| known.eq(&wanted)).unwrap_or_else(|| {
        expressions.push(wanted);
        expressions.len() - 1
    })
}

pub(crate) fn batch_of(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}
