//! Joins one bucket from disk. A build side that still does not fit, as when one key has most rows, is taken in parts.

use std::sync::Arc;

use datafusion::common::Result;

use super::Join;
use super::build::unite;
use super::probe::{Probe, Step, leftovers};
use super::table::Table;
use crate::operators::buckets::Piece;
use crate::operators::budget::Resources;
use crate::operators::gather::peak_bytes;
use crate::operators::key_table::MOST_KEYS;

pub(super) fn join_bucket(
    join: Arc<Join>,
    (mut build, probe): (Vec<Piece>, Vec<Piece>),
    skips_null_keys: bool,
    resources: Resources,
) -> impl Iterator<Item = Step> {
    let probe: Vec<_> = probe.into_iter().map(|piece| (Probe::unmatched(&join, piece.rows()), piece)).collect();
    let mut has_ended = build.is_empty() && (probe.is_empty() || !join.keeps_unmatched_probe_rows());
    let next_pass = move || {
        let table = (!has_ended).then(|| next_table(&join, &mut build, &resources))?;
        has_ended = build.is_empty() || table.is_err();
        Some(table.map(|table| {
            let (join, time, is_last) = (Arc::clone(&join), resources.time.clone(), has_ended);
            let last = (Arc::clone(&join), Arc::clone(&table), time.clone());
            let probes = probe.clone().into_iter().map(move |(is_matched, piece)| {
                let probe = Probe::new(&join, &table, piece.read()?, &time);
                Ok(probe.continuing(is_matched, is_last).skipping_null_keys(skips_null_keys))
            });
            flattened(probes).chain(std::iter::once(last).flat_map(|(join, table, time)| leftovers(join, table, time)))
        }))
    };
    flattened(std::iter::from_fn(next_pass))
}

fn next_table(join: &Join, pieces: &mut Vec<Piece>, resources: &Resources) -> Result<Arc<Table>> {
    let (_timer, budget) = (resources.time.timer(), resources.budget());
    let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
    while let Some(piece) = pieces.pop() {
        let columns = piece.read()?;
        (rows, bytes) = (rows + piece.rows(), bytes + peak_bytes(&columns));
        batches.push(columns);
        if rows > MOST_KEYS / 2 || !budget.try_hold(bytes) {
            break;
        }
    }
    Ok(Arc::new(Table::new(join, unite(join, batches)?, 1, budget)))
}

/// Each part is a step too, so that many parts that give nothing can still be cancelled.
fn flattened<I: Iterator<Item = Step>>(parts: impl Iterator<Item = Result<I>>) -> impl Iterator<Item = Step> {
    parts.flat_map(|part| {
        let (first, steps) = match part {
            Ok(steps) => (Ok(None), Some(steps)),
            Err(error) => (Err(error), None),
        };
        std::iter::once(first).chain(steps.into_iter().flatten())
    })
}
