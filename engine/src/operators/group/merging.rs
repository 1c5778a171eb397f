//! From the threads' tables to the output: they are merged at once if they are small, and otherwise bucket by bucket.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use parking_lot::Mutex;

use super::evicted::Evicted;
use super::table::GroupTable;
use super::{Grouping, KeyPart, Phase};
use crate::operators::buckets::Piece;
use crate::operators::budget::{Budget, Resources};
use crate::operators::columns::{Columns, bytes_of, sliced};
use crate::operators::shared::in_parallel;
use crate::operators::{BATCH_ROWS, batch_of};

pub(super) enum Work {
    Give { batch: RecordBatch, _budget: Arc<Budget> },
    Merge { level: u32, pieces: Vec<Piece> },
}

/// One partition of the output.
pub(super) struct Merger {
    pub grouping: Arc<Grouping>,
    pub phase: Phase,
    /// What no partition has taken yet.
    pub shared: Arc<Mutex<VecDeque<Work>>>,
    pub own: VecDeque<Work>,
    merging: Option<(GroupTable, u32, Vec<Piece>)>,
    pub resources: Resources,
}

pub(super) async fn combine(
    (grouping, phase): (&Grouping, Phase),
    mut tables: Vec<GroupTable>,
    resources: &Resources,
) -> Result<VecDeque<Work>> {
    // Up to these, one thread merges the tables faster than all can divide them.
    const FEW_GROUPS: usize = 1 << 15;
    const FEW_DIRECT_GROUPS: usize = 1 << 21;
    tables.sort_by_key(GroupTable::len);
    let few = if tables.iter().all(GroupTable::is_direct) { FEW_DIRECT_GROUPS } else { FEW_GROUPS };
    let is_whole = tables.iter().all(|table| table.evicted.is_none());
    if is_whole
        && tables.iter().rev().skip(1).map(GroupTable::len).sum::<usize>() <= few
        && let Some(mut largest) = tables.pop()
    {
        let _timer = resources.time.timer();
        for mut table in tables.into_iter().filter(|table| table.len() > 0) {
            batches(&table.take_states()?).try_for_each(|states| largest.merge(&states))?;
        }
        if largest.len() == 0 && largest.evicted.is_none() && phase != Phase::Final {
            add_grand_totals(grouping, &mut largest)?;
        }
        return conclude((grouping, phase), largest, 0, resources);
    }
    let evict = |mut table: GroupTable| {
        let time = resources.time.clone();
        async move {
            let _timer = time.timer();
            table.evict().map(|()| table.evicted.take())
        }
    };
    merges(in_parallel(tables.into_iter().map(evict).collect()).await?.into_iter().flatten(), 0)
}

/// A grouping set without keys has its row even if there is no input.
fn add_grand_totals(grouping: &Grouping, table: &mut GroupTable) -> Result<()> {
    let constant = |part: &KeyPart| if let KeyPart::Constant(value) = part { Some(value.to_array()) } else { None };
    let mut keyless =
        grouping.sets.iter().filter_map(|set| set.iter().map(constant).collect::<Option<Result<Columns>>>());
    keyless.try_for_each(|keys| table.add_empty(&keys?))
}

pub(super) fn conclude(
    (grouping, phase): (&Grouping, Phase),
    mut table: GroupTable,
    level: u32,
    resources: &Resources,
) -> Result<VecDeque<Work>> {
    if table.evicted.is_some() {
        table.evict()?;
        return merges(table.evicted.take(), level);
    }
    if table.len() == 0 {
        return Ok(VecDeque::new());
    }
    let results = if phase == Phase::Partial { table.take_states() } else { table.take_results() }?;
    drop(table);
    gifts(&results, &grouping.schema_of(phase), resources)
}

fn gifts(results: &Columns, schema: &SchemaRef, resources: &Resources) -> Result<VecDeque<Work>> {
    let budget = Arc::new(resources.budget());
    budget.hold(bytes_of(results));
    let give = |columns: Columns| {
        let rows = columns[0].len();
        Ok(Work::Give { batch: batch_of(schema, columns, rows)?, _budget: Arc::clone(&budget) })
    };
    batches(results).map(give).collect()
}

fn merges(evicted: impl IntoIterator<Item = Evicted>, level: u32) -> Result<VecDeque<Work>> {
    let filled = Evicted::merge(evicted.into_iter().collect())?.into_iter().filter(|pieces| !pieces.is_empty());
    Ok(filled.map(|pieces| Work::Merge { level: level + 1, pieces }).collect())
}

fn batches(columns: &Columns) -> impl Iterator<Item = Columns> {
    let rows = columns[0].len();
    (0..rows).step_by(BATCH_ROWS).map(move |start| sliced(columns, start, BATCH_ROWS.min(rows - start)))
}

impl Merger {
    pub fn new(grouping: Arc<Grouping>, phase: Phase, resources: Resources) -> Self {
        Self { grouping, phase, shared: Arc::default(), own: VecDeque::new(), merging: None, resources }
    }

    pub fn step(&mut self) -> Option<Result<Option<RecordBatch>>> {
        let time = self.resources.time.clone();
        let _timer = time.timer();
        if let Some((table, level, pieces)) = self.merging.take() {
            return Some(self.merge_one(table, level, pieces).map(|()| None));
        }
        Some(match self.own.pop_front().or_else(|| self.shared.lock().pop_front())? {
            Work::Give { batch, .. } => Ok(Some(batch)),
            Work::Merge { level, pieces } if self.phase == Phase::Partial => self.pass_on(level, pieces).map(|()| None),
            Work::Merge { level, pieces } => GroupTable::new(&self.grouping, level, &self.resources)
                .and_then(|table| self.merge_one(table, level, pieces))
                .map(|()| None),
        })
    }

    /// The second half merges them in any case.
    fn pass_on(&mut self, level: u32, mut pieces: Vec<Piece>) -> Result<()> {
        if let Some(piece) = pieces.pop() {
            self.own.extend(gifts(&piece.read()?, &self.grouping.schema_of(self.phase), &self.resources)?);
            self.own.push_back(Work::Merge { level, pieces });
        }
        Ok(())
    }

    fn merge_one(&mut self, mut table: GroupTable, level: u32, mut pieces: Vec<Piece>) -> Result<()> {
        if let Some(piece) = pieces.pop() {
            batches(&piece.read()?).try_for_each(|states| table.merge(&states))?;
            self.merging = Some((table, level, pieces));
        } else {
            conclude((&self.grouping, self.phase), table, level, &self.resources)?
                .into_iter()
                .rev()
                .for_each(|work| self.own.push_front(work));
        }
        Ok(())
    }
}
