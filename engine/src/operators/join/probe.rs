//! Joins one batch of the probe side to a table, in steps that each give at most a batch.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::{JoinType, Result};
use datafusion::physical_plan::metrics::Time;

use super::table::{Found, KeyRows, Table};
use super::{Join, Origin};
use crate::operators::columns::Columns;
use crate::operators::{BATCH_ROWS, batch_of, mapped, rows_where};

pub(super) type Step = Result<Option<RecordBatch>>;

pub(super) struct Probe {
    join: Arc<Join>,
    table: Arc<Table>,
    columns: Columns,
    /// Empty unless the join type asks. It outlasts the table when the build side comes in parts.
    is_matched: Arc<[AtomicBool]>,
    /// Whether no other table can match these rows, and those that depend on that are yet to be given.
    concludes: bool,
    skips_null_keys: bool,
    found: Option<Found>,
    /// How many of the found rows are done, and how many matches of the next.
    done: (usize, usize),
    /// Which of each key's build rows are being tried: all of them, unless one match settles a probe row.
    round: Range<usize>,
    time: Time,
}

/// Rows of one side. Without any, its columns are NULL.
type Picked<'a> = Option<(&'a Columns, &'a UInt32Array)>;

impl Probe {
    pub fn new(join: &Arc<Join>, table: &Arc<Table>, columns: Columns, time: &Time) -> Self {
        const FIRST_CANDIDATES: usize = 4;
        let round = 0..if join.asks_only_of_probe_rows() { FIRST_CANDIDATES } else { usize::MAX };
        let is_matched = Self::unmatched(join, columns[0].len());
        let (join, table, time) = (Arc::clone(join), Arc::clone(table), time.clone());
        Self {
            join,
            table,
            columns,
            is_matched,
            concludes: true,
            skips_null_keys: false,
            found: None,
            done: (0, 0),
            round,
            time,
        }
    }

    pub fn unmatched(join: &Join, rows: usize) -> Arc<[AtomicBool]> {
        (0..if join.marks_probe_rows() { rows } else { 0 }).map(|_| AtomicBool::new(false)).collect()
    }

    /// For a table that holds only a part of the build side.
    pub fn continuing(self, is_matched: Arc<[AtomicBool]>, is_last_part: bool) -> Self {
        Self { is_matched, concludes: is_last_part, ..self }
    }

    /// `NULL NOT IN (...)` is true only of an empty list.
    pub fn skipping_null_keys(self, skips_null_keys: bool) -> Self {
        Self { skips_null_keys, ..self }
    }

    fn match_some(&mut self, found: &mut Found) -> Step {
        let (mut probe_rows, mut build_rows) = self.pairs(found);
        let join = &*self.join;
        if let Some(filter) = &join.filter {
            let (probed, built) = (UInt32Array::from(probe_rows), UInt32Array::from(build_rows));
            let (build, probe) = (Some((&self.table.columns, &built)), Some((&self.columns, &probed)));
            let pairs = assemble(&filter.schema, &filter.columns, build, probe, None)?;
            let verdicts = filter.expression.evaluate(&pairs)?.into_array(pairs.num_rows())?;
            let passed: Vec<u32> = verdicts.as_boolean_opt().map_or_else(Vec::new, |verdicts| {
                let known = verdicts.nulls().map(|nulls| nulls.inner() & verdicts.values());
                known.as_ref().unwrap_or(verdicts.values()).set_indices_u32().collect()
            });
            probe_rows = mapped(&passed, |pair| probed.values()[pair as usize]);
            build_rows = mapped(&passed, |pair| built.values()[pair as usize]);
        }
        if join.marks_probe_rows() {
            probe_rows.iter().for_each(|&row| self.is_matched[row as usize].store(true, Relaxed));
        }
        if join.marks_build_rows() {
            // A write would take the cache line from the other threads.
            let marks = build_rows.iter().map(|&row| &self.table.is_matched[row as usize]);
            marks.filter(|mark| !mark.load(Relaxed)).for_each(|mark| mark.store(true, Relaxed));
        }
        if !join.gives_pairs() || probe_rows.is_empty() {
            return Ok(None);
        }
        let (probed, built) = (UInt32Array::from(probe_rows), UInt32Array::from(build_rows));
        let (build, probe) = (Some((&self.table.columns, &built)), Some((&self.columns, &probed)));
        assemble(&join.schema, &join.columns, build, probe, None).map(Some)
    }

    /// The next probe rows and build rows that have equal keys.
    fn pairs(&mut self, found: &mut Found) -> (Vec<u32>, Vec<u32>) {
        let (starts, rows) = match &self.table.rows {
            KeyRows::Same => return (std::mem::take(&mut found.rows), std::mem::take(&mut found.ids)),
            KeyRows::One(rows) => return (std::mem::take(&mut found.rows), mapped(&found.ids, |id| rows[id as usize])),
            KeyRows::Many { starts, rows } => (starts, rows),
        };
        // Where one match is enough, repeated keys on both sides must not cost their product.
        let skips_matched = self.join.asks_only_of_build_rows();
        let (mut probe_rows, mut build_rows) = (Vec::with_capacity(BATCH_ROWS), Vec::with_capacity(BATCH_ROWS));
        let (mut next, mut given) = self.done;
        while next < found.rows.len() && probe_rows.len() < BATCH_ROWS {
            let (row, id) = (found.rows[next], found.ids[next] as usize);
            let first = starts[id] as usize;
            let end = (starts[id + 1] as usize).min(first.saturating_add(self.round.end));
            let mut position = first + self.round.start + given;
            while position < end && probe_rows.len() < BATCH_ROWS {
                if skips_matched {
                    position = self.table.next_unmatched(rows, position..end);
                }
                if position < end {
                    probe_rows.push(row);
                    build_rows.push(rows[position]);
                    position += 1;
                }
            }
            (next, given) = if position == end { (next + 1, 0) } else { (next, position - first - self.round.start) };
        }
        self.done = (next, given);
        (probe_rows, build_rows)
    }

    /// Of twice as many candidates, for the rows that have no match yet.
    fn start_next_round(&mut self, found: &mut Found) {
        let KeyRows::Many { starts, .. } = &self.table.rows else { return };
        let is_open = |index: usize| {
            let (row, id) = (found.rows[index] as usize, found.ids[index] as usize);
            (starts[id + 1] - starts[id]) as usize > self.round.end && !self.is_matched[row].load(Relaxed)
        };
        let open = rows_where(0..found.rows.len() as u32, is_open);
        let kept = |values: &[u32]| mapped(&open, |index| values[index as usize]);
        *found = Found { rows: kept(&found.rows), ids: kept(&found.ids) };
        (self.round, self.done) = (self.round.end..2 * self.round.end, (0, 0));
    }

    fn conclude(&self) -> Step {
        let (join, key) = (&*self.join, &self.columns[0]);
        let is_matched = |row: usize| self.is_matched[row].load(Relaxed);
        let all = 0..key.len() as u32;
        let rows = match join.join_type {
            JoinType::RightSemi => rows_where(all, is_matched),
            JoinType::RightMark => all.collect(),
            _ if self.skips_null_keys => rows_where(all, |row| !is_matched(row) & key.is_valid(row)),
            _ => rows_where(all, |row| !is_matched(row)),
        };
        let marks = (join.join_type == JoinType::RightMark).then_some(&*self.is_matched);
        assemble(&join.schema, &join.columns, None, Some((&self.columns, &rows.into())), marks).map(Some)
    }
}

impl Iterator for Probe {
    type Item = Step;

    fn next(&mut self) -> Option<Step> {
        let time = self.time.clone();
        let _timer = time.timer();
        let find = || self.table.find(&self.columns[..self.join.keys], self.join.null_matches);
        let mut found = self.found.take().unwrap_or_else(find);
        if self.done.0 == found.rows.len() && self.join.asks_only_of_probe_rows() {
            self.start_next_round(&mut found);
        }
        let step = match self.done.0 < found.rows.len() {
            true => Some(self.match_some(&mut found)),
            false => (std::mem::take(&mut self.concludes) && self.join.marks_probe_rows()).then(|| self.conclude()),
        };
        self.found = Some(found);
        step
    }
}

/// Each partition calls it when its probing ends. The last gets the build rows whose fate is only then known.
pub(super) fn leftovers(join: Arc<Join>, table: Arc<Table>, time: Time) -> impl Iterator<Item = Step> {
    let is_last = table.probing.fetch_sub(1, AcqRel) == 1;
    let count = if is_last && join.marks_build_rows() { table.len() } else { 0 };
    (0..count).step_by(BATCH_ROWS).map(move |start| {
        let _timer = time.timer();
        let end = count.min(start + BATCH_ROWS);
        let is_matched = |row: usize| table.is_matched[row].load(Relaxed);
        let rows = rows_where(start as u32..end as u32, |row| match join.join_type {
            JoinType::LeftMark => true,
            JoinType::LeftSemi => is_matched(row),
            _ => !is_matched(row),
        });
        let marks = (join.join_type == JoinType::LeftMark).then(|| &table.is_matched[start..end]);
        assemble(&join.schema, &join.columns, Some((&table.columns, &rows.into())), None, marks).map(Some)
    })
}

fn assemble(
    schema: &SchemaRef,
    origins: &[Origin],
    build: Picked,
    probe: Picked,
    marks: Option<&[AtomicBool]>,
) -> Result<RecordBatch> {
    let count = build.or(probe).map_or(0, |(_, rows)| rows.len());
    let is_whole = probe.is_some_and(|(columns, rows)| {
        let is_in_place = |(position, &row): (usize, &u32)| position as u32 == row;
        count == columns[0].len() && rows.values().iter().enumerate().map(is_in_place).fold(true, |all, one| all & one)
    });
    let column = |(origin, field): (&Origin, &FieldRef)| -> Result<ArrayRef> {
        Ok(match (*origin, build, probe, marks) {
            (Origin::Probe(index), _, Some((columns, _)), _) if is_whole => Arc::clone(&columns[index]),
            (Origin::Probe(index), _, Some((columns, rows)), _) | (Origin::Build(index), Some((columns, rows)), ..) => {
                take(&columns[index], rows, None)?
            }
            (Origin::Mark, .., Some(marks)) => {
                Arc::new(BooleanArray::new(marks.iter().map(|mark| mark.load(Relaxed)).collect(), None))
            }
            _ => new_null_array(field.data_type(), count),
        })
    };
    batch_of(schema, origins.iter().zip(schema.fields()).map(column).collect::<Result<_>>()?, count)
}
