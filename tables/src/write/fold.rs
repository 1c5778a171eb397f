//! Gives what the changes to each key, taken in their order, make of its stored row.
//!
//! A delete ends all that came before it. Of the rows after the last delete, the last that meets the merge condition
//! wins, or in an aggregate table they all merge. Columns that the changes lack come from the stored row, or if there
//! is none or it was deleted, from their defaults.

use std::cmp::Ordering;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, make_comparator, new_empty_array};
use datafusion::arrow::compute::{SortOptions, concat, interleave, take};
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::{Picked, as_stored};
use hydrofoil_storage::{Aggregation, KeyColumns, Keys};

use super::aggregation::{Members, aggregated};
use super::computed::Computed;
use super::staging::{Kind, Staged};
use crate::Table;

/// The rows that the keys have now.
pub(super) struct Stored {
    /// For each key, its place in `columns`.
    pub rows: Vec<Option<u32>>,
    /// By position in the table; only the [`stored_columns`].
    pub columns: Vec<Option<ArrayRef>>,
}

/// What one key's new row is made of.
struct Outcome<'a> {
    stored: Option<u32>,
    /// There is at least one.
    changes: &'a [u32],
}

/// Those that the result depends on.
pub(super) fn stored_columns(staged: &Staged) -> Vec<usize> {
    let is_needed = |&position: &usize| {
        !staged.columns.contains(&position)
            || staged.merge_condition == Some(position)
            || merges(staged, position).is_some()
    };
    (0..staged.table.columns.len()).filter(is_needed).collect()
}

/// `groups` are the rows of `changes` of each key. Gives the new rows, and the groups whose stored rows go.
pub(super) fn fold(
    (table, computed): (&Table, &Computed),
    staged: &Staged,
    changes: &RecordBatch,
    groups: &[&[u32]],
    stored: &Stored,
) -> Result<(RecordBatch, Vec<usize>)> {
    let given = |position: usize| staged.columns.binary_search(&position).ok().map(|at| changes.column(at));
    let old =
        |position: usize| stored.columns[position].as_ref().ok_or_else(|| Error::internal("a column was not read"));
    let deletes = changes.column(staged.columns.len()).as_boolean();
    let comparators = match staged.merge_condition.and_then(|position| Some((given(position)?, position))) {
        Some((new, position)) => {
            let with = |other: &ArrayRef| make_comparator(new, other, SortOptions::default());
            Some((with(new)?, with(old(position)?)?))
        }
        None => None,
    };

    let (mut outcomes, mut replaced) = (Vec::new(), Vec::new());
    for (group, rows) in groups.iter().enumerate() {
        let last_delete = rows.iter().rposition(|&row| deletes.value(row as usize));
        let mut outcome = match last_delete {
            Some(last_delete) => Outcome { stored: None, changes: &rows[last_delete + 1..] },
            None => Outcome { stored: stored.rows[group], changes: rows },
        };
        if let Some((with_new, with_old)) = &comparators {
            // Of equal ones, `max_by` gives the last.
            let best = outcome.changes.iter().max_by(|left, right| with_new(**left as usize, **right as usize));
            if best
                .zip(outcome.stored)
                .is_some_and(|(best, old)| with_old(*best as usize, old as usize) == Ordering::Less)
            {
                continue;
            }
            outcome.changes = best.map_or(&[], std::slice::from_ref);
        }
        replaced.push(group);
        outcomes.extend((!outcome.changes.is_empty()).then_some(outcome));
    }

    let new_keys = outcomes.iter().filter(|outcome| outcome.stored.is_none()).count();
    let column = |position: usize| match given(position) {
        Some(new) => merged(staged, position, new, stored.columns[position].as_ref(), &outcomes),
        None => {
            let old = old(position)?;
            let defaults = match new_keys {
                0 => new_empty_array(old.data_type()),
                _ => table.omitted(position, new_keys, staged.now).map_err(|error| error.context("a key is new"))?,
            };
            let mut next_default = 0..;
            let source = |outcome: &Outcome| match outcome.stored {
                Some(row) => (0, row as usize),
                None => (1, next_default.next().unwrap_or_default()),
            };
            Ok(interleave(&[old, &defaults], &Vec::from_iter(outcomes.iter().map(source)))?)
        }
    };
    let mut columns = (0..table.columns().len()).map(column).collect::<Result<Vec<_>>>()?;
    if staged.is_partial() {
        computed.fill(&Vec::from_iter(0..columns.len()), &mut columns, |_| false)?;
    }
    Ok((as_stored(&table.definition.schema(), &columns)?, replaced))
}

/// Changes to an aggregate table, with those of one key merged already if none is a delete.
pub(super) fn condensed(staged: &Staged, rows: Picked) -> Result<Picked> {
    let key = (0..staged.table.key.len()).map(|column| rows.column(column)).collect::<Result<Vec<_>>>()?;
    let keys = Keys::of(&KeyColumns::new(&key)?, rows.count());
    let (order, deletes) = (keys.order(), rows.column(staged.columns.len())?);
    let outcomes = Vec::from_iter(keys.groups(&order).map(|changes| Outcome { stored: None, changes }));
    if outcomes.len() == rows.count() || deletes.as_boolean().true_count() > 0 {
        return Ok(rows);
    }
    let column = |(at, &position): (usize, &usize)| merged(staged, position, &rows.column(at)?, None, &outcomes);
    let mut columns = staged.columns.iter().enumerate().map(column).collect::<Result<Vec<_>>>()?;
    columns.push(deletes.slice(0, outcomes.len()));
    Ok(Picked::all(vec![as_stored(&staged.layout(Kind::Changes).schema(), &columns)?]))
}

fn merges(staged: &Staged, position: usize) -> Option<Aggregation> {
    if staged.is_partial() && position >= staged.table.key.len() && staged.table.columns[position].is_auto_increment() {
        return Some(Aggregation::ReplaceIfNotNull);
    }
    staged.table.columns[position].aggregation.filter(|aggregation| *aggregation != Aggregation::Replace)
}

fn merged(
    staged: &Staged,
    position: usize,
    new: &ArrayRef,
    old: Option<&ArrayRef>,
    outcomes: &[Outcome],
) -> Result<ArrayRef> {
    let Some(aggregation) = merges(staged, position) else {
        let last = outcomes.iter().map(|outcome| outcome.changes[outcome.changes.len() - 1]);
        return Ok(take(new, &UInt32Array::from_iter_values(last), None)?);
    };
    let values = concat(&Vec::from_iter([new].into_iter().chain(old).map(AsRef::as_ref)))?;
    let mut members = Members::default();
    for outcome in outcomes {
        let old = outcome.stored.map(|row| new.len() as u32 + row);
        members
            .push(old.into_iter().chain(outcome.changes.iter().copied()).filter(|&row| values.is_valid(row as usize)));
    }
    aggregated(&staged.table.columns[position], aggregation, &values, &members)
}
