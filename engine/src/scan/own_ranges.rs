//! The values of a column that only one row group can hold, by the bounds in the footers.

use std::ops::RangeInclusive;
use std::sync::Arc;

use futures::future::try_join_all;
use hydrofoil_catalog::{Datum, FileFormat};
use hydrofoil_conf::Result;

use super::Scan;
use super::description::Morsel;
use super::reader::Reader;

impl Scan {
    /// In order, and at most one for each row group. `None` unless they cover most of the row groups' values, as they do
    /// in files that are sorted by the column. It has to be an integer or a date.
    pub async fn own_ranges(&self, column: usize) -> Result<Option<Vec<RangeInclusive<i64>>>> {
        const FILES_AT_ONCE: usize = 16;
        let (splits, field) = (&self.description.splits, self.description.table_schema.field(column));
        if splits.iter().any(|split| !matches!(split.format, FileFormat::Parquet) || split.constant(column).is_some()) {
            return Ok(None);
        }
        let (reader, mut bounds) = (Reader::new(self.clone(), Vec::new(), &Default::default()), Vec::new());
        // Two files are enough to show most tables that are not sorted.
        let (first, later) = splits.split_at(splits.len().min(2));
        for (turn, splits) in [first].into_iter().chain(later.chunks(FILES_AT_ONCE)).enumerate() {
            let open = |split| reader.open(Morsel { split: Arc::clone(split), bytes: 0..u64::MAX });
            let opened = try_join_all(splits.iter().map(open)).await.map_err(|error| self.failure(error))?;
            for own in opened.iter().flat_map(|tasks| &tasks.first).map(|task| task.bounds(field)) {
                match (own.min, own.max) {
                    (Some(Datum::Int(min)), Some(Datum::Int(max))) => bounds.push((min, max)),
                    _ if own.only_nulls => {}
                    _ => return Ok(None),
                }
            }
            if turn == 0 && uncontested(&mut bounds).is_none() {
                return Ok(None);
            }
        }
        Ok(uncontested(&mut bounds))
    }
}

fn uncontested(bounds: &mut [(i128, i128)]) -> Option<Vec<RangeInclusive<i64>>> {
    bounds.sort_unstable();
    let (mut ranges, mut reached, mut own_width, mut width) = (Vec::new(), i128::MIN, 0, 0);
    for (position, &(min, max)) in bounds.iter().enumerate() {
        let (low, high) = (min.max(reached + 1), bounds.get(position + 1).map_or(max, |next| max.min(next.0 - 1)));
        if low <= high {
            ranges.push(low.try_into().ok()?..=high.try_into().ok()?);
            own_width += high - low + 1;
        }
        (reached, width) = (reached.max(max), width + (max - min + 1));
    }
    (10 * own_width >= 9 * width).then_some(ranges)
}

#[cfg(test)]
mod tests {
    use super::uncontested;

    #[test]
    fn a_value_that_two_row_groups_can_hold_is_in_no_range() {
        assert_eq!(uncontested(&mut [(100, 200), (1, 100), (300, 400)]), Some(vec![1..=99, 101..=200, 300..=400]));
        assert_eq!(uncontested(&mut [(1, 1000), (990, 992), (995, 2000)]), Some(vec![1..=989, 1001..=2000]));
        assert_eq!(uncontested(&mut [(1, 1000), (5, 6)]), None);
    }
}
