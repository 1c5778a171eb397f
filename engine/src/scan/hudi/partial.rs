//! The columns that a partial update leaves out. Each row takes them from the writes of its key that it was merged with.

use std::collections::BTreeMap;

use datafusion::arrow::array::{Array, UInt32Array, new_null_array};
use datafusion::arrow::compute::{interleave, take};
use datafusion::arrow::datatypes::FieldRef;
use hydrofoil_conf::Result;

use super::Parts;
use super::merge::Outcome;
use crate::scan::packed::Packed;
use crate::scan::parquet_file::BATCH_ROWS;

/// The rows to take from one array, and the row that each goes to.
#[derive(Default)]
struct Picks {
    from: Vec<u32>,
    to: Vec<usize>,
}

/// A row that lost the merge is left NULL.
pub(super) async fn fill(parts: &Parts, outcome: &Outcome, group: usize, field: &FieldRef) -> Result<Vec<Packed>> {
    let rows = parts.row_groups[group].rows.clone();
    let place = |row: &u32| {
        let group = parts.row_groups.partition_point(|group| group.rows.end <= *row as usize);
        (group, *row as usize - parts.row_groups[group].rows.start)
    };
    let mut wanted: BTreeMap<usize, BTreeMap<usize, Picks>> = BTreeMap::new();
    for (to, row) in rows.clone().enumerate() {
        let mut donors = outcome.donors.get(&(row as u32)).into_iter().flatten().map(place);
        if let Some((group, offset)) = donors.find(|(group, _)| !parts.omits(*group, field)) {
            let picks = wanted.entry(group).or_default().entry(offset / BATCH_ROWS).or_default();
            picks.from.push((offset % BATCH_ROWS) as u32);
            picks.to.push(to);
        }
    }

    let (mut pieces, mut places) = (vec![new_null_array(field.data_type(), 1)], vec![(0, 0); rows.len()]);
    for (group, batches) in wanted {
        let chunk = parts.columns(group, &[field]).await?.remove(0);
        for (batch, Picks { from, to }) in batches {
            to.into_iter().enumerate().for_each(|(index, to)| places[to] = (pieces.len(), index));
            let picked = take(&chunk[batch].stored, &UInt32Array::from(from), None)?;
            pieces.push(chunk[batch].with_stored(picked).unpack()?);
        }
    }
    let pieces: Vec<&dyn Array> = pieces.iter().map(AsRef::as_ref).collect();
    places.chunks(BATCH_ROWS).map(|places| Ok(Packed::new(interleave(&pieces, places)?))).collect()
}
