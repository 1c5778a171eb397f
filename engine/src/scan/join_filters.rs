//! Applies the filters of joins to rows, the strongest first, and only those that reject enough to pay.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::arrow::array::Array;
use hydrofoil_catalog::Predicate;
use hydrofoil_conf::Result;

use super::ScanRequest;
use super::filter::{codes_among, offsets_between};
use super::packed::{Packed, wide, with_offsets};
use super::selection::Selection;
use crate::operators::{KeyFilter, KeyFilterSlot, Members, mix};

pub(super) struct JoinFilters {
    filters: Vec<JoinFilter>,
    predicate: Predicate,
    row_groups_seen: AtomicUsize,
}

pub(super) struct JoinFilter {
    /// Of the table.
    pub column: usize,
    keys: Arc<KeyFilter>,
    /// How many of a thousand rows passed, the last time.
    passed: AtomicUsize,
}

impl Default for JoinFilters {
    fn default() -> Self {
        Self { filters: Vec::new(), predicate: Predicate::Always, row_groups_seen: 0.into() }
    }
}

impl JoinFilters {
    /// `slots` name columns of the scan's output.
    pub fn new(slots: &[(usize, KeyFilterSlot)], request: &ScanRequest) -> Self {
        let filter = |(position, slot): &(usize, KeyFilterSlot)| {
            Some(JoinFilter { column: request.projection[*position], keys: Arc::clone(slot.get()?), passed: 0.into() })
        };
        let filters: Vec<_> = slots.iter().filter_map(filter).collect();
        let predicate = Predicate::And(filters.iter().map(|filter| filter.keys.predicate(filter.column)).collect());
        Self { filters, predicate, row_groups_seen: 0.into() }
    }

    pub fn predicate(&self) -> &Predicate {
        &self.predicate
    }

    /// For the next row group. A weak filter is tried again now and then, as the rows change.
    pub fn worth_applying(&self) -> Vec<&JoinFilter> {
        const ROW_GROUPS_BETWEEN_TRIES: usize = 16;
        const MOST_PASSED: usize = 700;
        let tries_all = self.row_groups_seen.fetch_add(1, Relaxed).is_multiple_of(ROW_GROUPS_BETWEEN_TRIES);
        let is_worth_it = |filter: &&JoinFilter| tries_all || filter.passed.load(Relaxed) <= MOST_PASSED;
        let mut filters: Vec<_> = self.filters.iter().filter(is_worth_it).collect();
        filters.sort_by_cached_key(|filter| filter.passed.load(Relaxed));
        filters
    }
}

impl JoinFilter {
    pub fn note(&self, rows_before: usize, rows_after: usize) {
        self.passed.store(1000 * rows_after / rows_before, Relaxed);
    }

    pub fn refine(&self, mut selection: Selection, column: Packed) -> Result<Selection> {
        if let Some(nulls) = column.stored.nulls().filter(|nulls| nulls.null_count() > 0) {
            if self.keys.passes_null {
                return Ok(selection);
            }
            selection = selection.and(nulls.inner());
        }
        if let Some(values) = column.dictionary() {
            return Ok(selection.and(&codes_among(&column, &self.keys.test(values).into())));
        }
        let Some((frame, (min, max))) = column.frame().zip(self.keys.extremes) else {
            let verdicts = self.keys.test(&column.unpack()?);
            return Ok(selection.retain(|row| verdicts[row]));
        };
        if !self.keys.may_meet(frame.min, frame.max) {
            return Ok(Selection::All(0));
        }
        // A range is tested several times faster than membership, and is all there is to test if it has no gaps.
        let is_range = matches!(&self.keys.members, Members::Exact(bitmap) if bitmap.is_full);
        let overlap = max.min(frame.max).abs_diff(min.max(frame.min));
        if is_range || overlap < frame.max.abs_diff(frame.min) / 2 && !matches!(selection, Selection::Rows(_)) {
            selection = selection.and(&offsets_between(&column, frame, (min.into(), max.into())));
        }
        let base = frame.base;
        Ok(match &self.keys.members {
            _ if is_range => selection,
            Members::Exact(bitmap) => with_offsets!(column.stored, |offsets: &[T]| {
                let contains = bitmap.test();
                selection.retain(move |row| contains(base.wrapping_add(wide(offsets[row]))))
            }),
            Members::Likely(bloom) => with_offsets!(column.stored, |offsets: &[T]| {
                let may_have = bloom.test();
                selection.retain(move |row| may_have(mix(0, base.wrapping_add(wide(offsets[row])) as u64)))
            }),
            Members::Unknown => selection,
        })
    }
}
