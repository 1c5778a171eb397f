//! Reads a join's build side into one table or, if that does not fit, both sides into buckets on disk.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, new_empty_array};
use datafusion::arrow::compute::concat;
use datafusion::common::Result;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use parking_lot::Mutex;

use super::Join;
use super::across::SeenKeys;
use super::table::Table;
use crate::operators::buckets::{Buckets, Piece};
use crate::operators::budget::Resources;
use crate::operators::columns::{Columns, with_few_buffers};
use crate::operators::gather::{Gathered, Gathering};
use crate::operators::key_filter::{KeyFilter, KeyFilterSlot};
use crate::operators::key_table::MOST_KEYS;

pub(super) struct Built {
    pub rows: usize,
    pub state: State,
}

pub(super) enum State {
    /// The build side alone shows that the join gives nothing.
    Futile,
    Held(Arc<Table>),
    /// The build pieces and the probe pieces of each bucket that no partition has taken yet.
    Spilled(Mutex<Vec<(Vec<Piece>, Vec<Piece>)>>),
}

pub(super) async fn build(
    join: Arc<Join>,
    [left, right]: [Arc<dyn ExecutionPlan>; 2],
    filters: Vec<Option<KeyFilterSlot>>,
    resources: Resources,
) -> Result<Built> {
    // Enough for pieces that are worth a read each.
    const BYTES_BETWEEN_WRITES: usize = 32 << 20;
    let seen = SeenKeys::default();
    let left = seen.own_rows(&join, left, &resources.task)?;
    let building = Gathering {
        rank_limit: None,
        expressions: join.build.clone(),
        keys: join.keys,
        most_undivided_rows: MOST_KEYS / left.output_partitioning().partition_count(),
        most_divided_bytes: BYTES_BETWEEN_WRITES,
        resources: resources.clone(),
    };
    let mut parts = building.read(&left).await?;
    seen.fill(&filters, &join)?;
    let rows = parts.iter().map(|part| part.rows).sum();
    let has_null_key = parts.iter().any(|part| part.has_null_in_first_column);
    if rows == 0 && !join.keeps_unmatched_probe_rows() || join.is_not_in && has_null_key {
        return Ok(Built { rows, state: State::Futile });
    }
    if parts.iter().any(|part| part.buckets.is_some()) {
        let built = spilled(parts, &building)?;
        let probing = Gathering { expressions: join.probe.clone(), most_undivided_rows: 0, ..building };
        let probed = spilled(probing.read(&right).await?, &probing)?;
        return Ok(Built { rows, state: State::Spilled(Mutex::new(built.into_iter().zip(probed).collect())) });
    }

    let _timer = resources.time.timer();
    let columns = unite(&join, parts.iter_mut().flat_map(|part| part.undivided.drain(..)).collect())?;
    let table = Table::new(&join, columns, right.output_partitioning().partition_count(), resources.budget());
    for (key, slot) in table.columns.iter().zip(&filters).filter_map(|(key, slot)| Some((key, slot.as_ref()?))) {
        slot.get_or_init(|| Arc::new(KeyFilter::new(key, table.bitmap(), join.null_matches)));
    }
    Ok(Built { rows, state: State::Held(Arc::new(table)) })
}

pub(super) fn unite(join: &Join, mut batches: Vec<Columns>) -> Result<Columns> {
    // Every batch that the join gives copies the list of a column's buffers.
    const MOST_BUFFERS: usize = 256;
    let mut columns = Vec::new();
    // From the last, so that each column of the batches is freed once it is copied.
    for data_type in join.build_types.iter().rev() {
        let parts: Vec<ArrayRef> = batches.iter_mut().filter_map(Vec::pop).collect();
        let column = match parts.as_slice() {
            [] => new_empty_array(data_type),
            parts => concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
        };
        columns.push(with_few_buffers(&column, MOST_BUFFERS)?);
    }
    columns.reverse();
    Ok(columns)
}

fn spilled(mut parts: Vec<Gathered>, gathering: &Gathering) -> Result<Vec<Vec<Piece>>> {
    let _timer = gathering.resources.time.timer();
    parts.iter_mut().try_for_each(|part| gathering.divide(part)?.spill())?;
    Buckets::merge(parts.into_iter().filter_map(|part| part.buckets))
}
