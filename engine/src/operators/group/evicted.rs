//! The keys and states of groups that have left a table, until they are merged.
//!
//! Input that is sorted or clustered by one integer key leaves in ascending runs. Those are cut by ranges of the key,
//! which copies nothing. All else is divided by hash.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::Array;
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::common::Result;

use crate::operators::BATCH_ROWS;
use crate::operators::buckets::{Buckets, Piece};
use crate::operators::budget::{Budget, Resources};
use crate::operators::columns::{Columns, bytes_of, sliced};
use crate::operators::key::{Key, KeyValues};

const MOST_RUNS: usize = 2048;

pub(super) struct Evicted {
    keys: usize,
    /// Each with the words of its key. There are none once there are buckets.
    runs: Vec<(Columns, ScalarBuffer<i64>)>,
    run_bytes: usize,
    buckets: Option<Buckets>,
    level: u32,
    budget: Budget,
    resources: Resources,
}

impl Evicted {
    pub fn new(keys: usize, level: u32, resources: &Resources) -> Self {
        Self {
            keys,
            runs: Vec::new(),
            run_bytes: 0,
            buckets: None,
            level,
            budget: resources.budget(),
            resources: resources.clone(),
        }
    }

    pub fn add(&mut self, columns: &Columns) -> Result<()> {
        let may_be_runs = self.keys == 1 && self.level == 0 && self.buckets.is_none() && self.runs.len() < MOST_RUNS;
        if may_be_runs
            && columns[0].null_count() == 0
            && let KeyValues::Words(words) = Key::of(&columns[0]).values
            && let Some(runs) = ascending_runs(&words)
            && let bytes = self.run_bytes + bytes_of(columns)
            && self.budget.try_hold(bytes)
        {
            self.run_bytes = bytes;
            let run =
                |rows: Range<usize>| (sliced(columns, rows.start, rows.len()), words.slice(rows.start, rows.len()));
            self.runs.extend(runs.into_iter().map(run));
            return Ok(());
        }
        let keys = self.keys;
        self.divided()?.add(columns, keys)
    }

    pub fn is_in_runs(&self) -> bool {
        self.buckets.is_none()
    }

    pub fn divided(&mut self) -> Result<&mut Buckets> {
        let buckets = self.buckets.get_or_insert_with(|| Buckets::new(self.level, &self.resources));
        self.budget.hold(0);
        self.runs.drain(..).try_for_each(|(columns, _)| buckets.add(&columns, self.keys))?;
        Ok(buckets)
    }

    /// Sets of pieces, such that all the states of a key are in one.
    pub fn merge(mut all: Vec<Self>) -> Result<Vec<Vec<Piece>>> {
        const ROWS_BETWEEN_CUTS: usize = 4 * BATCH_ROWS;
        const SAMPLES_BETWEEN_CUTS: usize = 32;
        if !all.iter().all(Self::is_in_runs) {
            all.iter_mut().try_for_each(|each| each.divided().map(drop))?;
            return Buckets::merge(all.into_iter().filter_map(|each| each.buckets));
        }
        let words = all.iter().flat_map(|each| &each.runs).map(|(_, words)| words);
        let mut samples: Vec<i64> =
            words.flat_map(|words| words.iter().step_by(ROWS_BETWEEN_CUTS / SAMPLES_BETWEEN_CUTS)).copied().collect();
        samples.sort_unstable();
        let cuts: Vec<i64> = samples.into_iter().step_by(SAMPLES_BETWEEN_CUTS).collect();
        let mut ranges = vec![Vec::new(); cuts.len() + 1];
        for Self { runs, budget, .. } in all {
            let budget = Arc::new(budget);
            for (columns, words) in runs {
                let mut start = 0;
                while let Some(first) = words.get(start) {
                    let range = cuts.partition_point(|cut| cut <= first);
                    let rows = words[start..].partition_point(|word| cuts.get(range).is_none_or(|cut| word < cut));
                    ranges[range].push(Piece::held(sliced(&columns, start, rows), &budget));
                    start += rows;
                }
            }
        }
        Ok(ranges)
    }
}

/// `None` if there are many.
pub(super) fn ascending_runs(words: &[i64]) -> Option<Vec<Range<usize>>> {
    const MOST_AT_ONCE: usize = 32;
    let mut runs: Vec<Range<usize>> = Vec::new();
    for run in words.chunk_by(|word, next| word < next) {
        let start = runs.last().map_or(0, |last| last.end);
        runs.push(start..start + run.len());
        if runs.len() > MOST_AT_ONCE {
            return None;
        }
    }
    Some(runs)
}
