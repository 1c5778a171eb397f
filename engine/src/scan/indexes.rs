//! Narrows a native segment's rows by its indexes, and counts the rows that each spares the scan.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::buffer::BooleanBuffer;
use hydrofoil_catalog::{Predicate, Pruned, field_id};
use hydrofoil_conf::{Optimization, Result};
use hydrofoil_storage::{IndexBlock, IndexKind};
use serde::{Deserialize, Serialize};

use super::Scan;
use super::open_file::OpenFile;

/// In the order in which they are applied.
const STEPS: [Optimization; 6] = [
    Optimization::PartitionPruning,
    Optimization::BucketPruning,
    Optimization::ZoneMaps,
    Optimization::PrefixIndex,
    Optimization::BloomFilters,
    Optimization::BitmapIndexes,
];

/// Rows, by the step that ruled them out.
#[derive(Debug, Default)]
pub(super) struct Skipped([AtomicU64; STEPS.len()]);

/// What planning found of a native table.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Tablets {
    /// Of each split.
    pub buckets: Vec<u32>,
    /// Of each file, if the table is on workers' disks.
    pub copies: Option<usize>,
    skipped: [u64; STEPS.len()],
}

impl Tablets {
    pub fn of(pruned: &mut Pruned) -> Self {
        Self {
            buckets: std::mem::take(&mut pruned.buckets),
            copies: pruned.copies,
            skipped: [
                pruned.rows_in_other_partitions,
                pruned.rows_in_other_buckets,
                pruned.rows_out_of_bounds,
                0,
                0,
                0,
            ],
        }
    }

    /// Only one worker `counts` what planning skipped.
    pub fn of_splits(&self, splits: &[usize], counts: bool) -> Self {
        let buckets = splits.iter().map(|split| self.buckets[*split]).collect();
        Self { buckets, copies: self.copies, skipped: if counts { self.skipped } else { Default::default() } }
    }

    /// Only the steps that skipped something, with what they skipped in planning and in `reading`.
    pub fn counters(&self, reading: &Skipped) -> impl Iterator<Item = (String, u64)> {
        let rows = self.skipped.iter().zip(&reading.0).map(|(planned, read)| planned + read.load(Relaxed));
        let steps = STEPS.iter().zip(rows).filter(|(_, rows)| *rows > 0);
        steps.map(|(step, rows)| (format!("rows_skipped_by_{}", step.name()), rows))
    }
}

impl Skipped {
    pub fn add(&self, step: Optimization, rows: usize) {
        if let (Some(position), 1..) = (STEPS.iter().position(|known| *known == step), rows) {
            self.0[position].fetch_add(rows as u64, Relaxed);
        }
    }
}

impl Scan {
    /// Ordered ranges that hold every row which passes the filters.
    pub(super) fn sorted_rows(&self, file: &OpenFile) -> Vec<Range<usize>> {
        let is_on = self.request.enabled.has(Optimization::PrefixIndex);
        file.matching_rows(if is_on { &self.description.predicate } else { &Predicate::Always })
    }

    /// A bit for each row of the group, set in those of `rows` that its Bloom filters and bitmap indexes leave.
    /// `None` if it has none that helps.
    pub(super) async fn indexed_rows(
        &self,
        (file, group): (&OpenFile, usize),
        rows: &[Range<usize>],
        skipped: &Skipped,
    ) -> Result<Option<BooleanBuffer>> {
        let OpenFile::Parquet(file) = file else { return Ok(None) };
        let count = |left: &Option<BooleanBuffer>| -> usize {
            let within = |rows: &Range<usize>| left.as_ref().map(|left| left.slice(rows.start, rows.len()));
            rows.iter().map(|rows| within(rows).map_or(rows.len(), |left| left.count_set_bits())).sum()
        };
        let mut left = None;
        for (kind, step) in
            [(IndexKind::Bloom, Optimization::BloomFilters), (IndexKind::Bitmap, Optimization::BitmapIndexes)]
        {
            let before = count(&left);
            if !self.request.enabled.has(step) || before == 0 {
                continue;
            }
            let mut blocks = Vec::new();
            for column in self.filters.iter().flat_map(|filter| filter.columns.iter().copied()) {
                if is_tested(&self.description.predicate, column, kind)
                    && let Some(id) = field_id(self.description.table_schema.field(column))
                {
                    blocks.extend(file.index_block(kind, id, group).await?.map(|block| (column, block)));
                }
            }
            left = both(left, passing(&self.description.predicate, &blocks));
            skipped.add(step, before - count(&left));
        }
        Ok(left)
    }
}

fn is_tested(predicate: &Predicate, wanted: usize, kind: IndexKind) -> bool {
    match predicate {
        Predicate::Always => false,
        Predicate::And(operands) | Predicate::Or(operands) => operands.iter().any(|each| is_tested(each, wanted, kind)),
        Predicate::Range { column, .. } => *column == wanted && kind == IndexKind::Bitmap,
        Predicate::In { column, .. } | Predicate::IsNull(column) => *column == wanted,
    }
}

/// `None` stands for all rows.
fn passing(predicate: &Predicate, blocks: &[(usize, Arc<IndexBlock>)]) -> Option<BooleanBuffer> {
    match predicate {
        Predicate::Always => None,
        Predicate::And(operands) => operands.iter().map(|each| passing(each, blocks)).fold(None, both),
        Predicate::Or(operands) => {
            let (first, others) = operands.split_first()?;
            others.iter().try_fold(passing(first, blocks)?, |rows, each| Some(&rows | &passing(each, blocks)?))
        }
        Predicate::Range { column, .. } | Predicate::In { column, .. } | Predicate::IsNull(column) => {
            blocks.iter().find(|(own, _)| own == column)?.1.rows(predicate)
        }
    }
}

pub(super) fn both(left: Option<BooleanBuffer>, right: Option<BooleanBuffer>) -> Option<BooleanBuffer> {
    match (left, right) {
        (Some(left), Some(right)) => Some(&left & &right),
        (left, right) => left.or(right),
    }
}
