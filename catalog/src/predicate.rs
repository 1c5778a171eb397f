//! Pruning: a condition that every wanted row meets, tested against what is known of a set of rows.

use std::ops::Bound;

use serde::{Deserialize, Serialize};

use crate::Datum;

/// Columns are numbered by their position in the table's schema. Values have the column's type and are not NULL.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Predicate {
    Always,
    And(Vec<Predicate>),
    /// With no operands, no row matches.
    Or(Vec<Predicate>),
    Range {
        column: usize,
        low: Bound<Datum>,
        high: Bound<Datum>,
    },
    /// `values` are sorted.
    In {
        column: usize,
        values: Vec<Datum>,
    },
    IsNull(usize),
}

/// The default knows nothing. Bounds need not be tight, but must hold: leave them out for floats, whose statistics
/// skip NaN, and round a truncated maximum up.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ColumnBounds {
    pub min: Option<Datum>,
    pub max: Option<Datum>,
    pub no_nulls: bool,
    pub only_nulls: bool,
}

impl ColumnBounds {
    pub fn constant(value: &Datum) -> Self {
        match value {
            Datum::Null => Self { only_nulls: true, ..Self::default() },
            _ => Self { min: Some(value.clone()), max: Some(value.clone()), no_nulls: true, only_nulls: false },
        }
    }

    /// Of `column` in a partition that has these values.
    pub fn among_constants(constants: &[(usize, Datum)], column: usize) -> Self {
        constants.iter().find(|(index, _)| *index == column).map(|(_, value)| Self::constant(value)).unwrap_or_default()
    }

    fn overlaps(&self, low: Bound<&Datum>, high: Bound<&Datum>) -> bool {
        let all_below = self.max.as_ref().is_some_and(|max| match low {
            Bound::Included(low) => max < low,
            Bound::Excluded(low) => max <= low,
            Bound::Unbounded => false,
        });
        let all_above = self.min.as_ref().is_some_and(|min| match high {
            Bound::Included(high) => min > high,
            Bound::Excluded(high) => min >= high,
            Bound::Unbounded => false,
        });
        !(self.only_nulls || all_below || all_above)
    }
}

impl Predicate {
    /// False only if no row within `bounds` can match.
    pub fn may_match(&self, bounds: &dyn Fn(usize) -> ColumnBounds) -> bool {
        match self {
            Self::Always => true,
            Self::And(operands) => operands.iter().all(|operand| operand.may_match(bounds)),
            Self::Or(operands) => operands.iter().any(|operand| operand.may_match(bounds)),
            Self::Range { column, low, high } => bounds(*column).overlaps(low.as_ref(), high.as_ref()),
            Self::In { column, values } => {
                let bounds = bounds(*column);
                let first = bounds.min.as_ref().map_or(0, |min| values.partition_point(|value| value < min));
                values.get(first).is_some_and(|value| bounds.overlaps(Bound::Included(value), Bound::Included(value)))
            }
            Self::IsNull(column) => !bounds(*column).no_nulls,
        }
    }

    /// The only values that `column` can have in a matching row, sorted, if they can be listed.
    pub fn values_of(&self, column: usize) -> Option<Vec<Datum>> {
        match self {
            Self::In { column: tested, values } if *tested == column => Some(values.clone()),
            Self::IsNull(tested) if *tested == column => Some(vec![Datum::Null]),
            Self::And(operands) => operands.iter().filter_map(|operand| operand.values_of(column)).min_by_key(Vec::len),
            Self::Or(operands) => {
                let lists: Option<Vec<_>> = operands.iter().map(|operand| operand.values_of(column)).collect();
                let mut values = lists?.concat();
                values.sort();
                values.dedup();
                Some(values)
            }
            _ => None,
        }
    }

    /// An inclusive range that holds `column` in every matching row where it is not NULL.
    pub fn range_of(&self, column: usize) -> (Option<&Datum>, Option<&Datum>) {
        fn value(bound: &Bound<Datum>) -> Option<&Datum> {
            match bound {
                Bound::Included(value) | Bound::Excluded(value) => Some(value),
                Bound::Unbounded => None,
            }
        }
        match self {
            Self::Range { column: tested, low, high } if *tested == column => (value(low), value(high)),
            Self::In { column: tested, values } if *tested == column => (values.first(), values.last()),
            Self::And(operands) => operands.iter().fold((None, None), |(low, high), operand| {
                let (other_low, other_high) = operand.range_of(column);
                (low.max(other_low), [high, other_high].into_iter().flatten().min())
            }),
            _ => (None, None),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Bound::{Excluded, Included, Unbounded};
    use std::ops::RangeBounds;

    use super::*;

    fn one_of(column: usize, values: &[i128]) -> Predicate {
        Predicate::In { column, values: values.iter().copied().map(Datum::Int).collect() }
    }

    fn range(low: Bound<i128>, high: Bound<i128>) -> Predicate {
        Predicate::Range { column: 0, low: low.map(Datum::Int), high: high.map(Datum::Int) }
    }

    #[test]
    fn bounds_are_pruned_just_when_no_value_in_them_matches() {
        let bounds = |_| ColumnBounds { min: Some(Datum::Int(3)), max: Some(Datum::Int(5)), ..ColumnBounds::default() };
        for value in 0..9 {
            for edge in [Included(value), Excluded(value)] {
                for (low, high) in [(edge, Unbounded), (Unbounded, edge)] {
                    assert_eq!(range(low, high).may_match(&bounds), (3..=5).any(|row| (low, high).contains(&row)));
                }
            }
            assert_eq!(one_of(0, &[-1, value, 10]).may_match(&bounds), (3..=5).contains(&value));
        }
    }

    #[test]
    fn only_is_null_matches_null() {
        let null = |_| ColumnBounds::constant(&Datum::Null);
        assert!(!range(Unbounded, Unbounded).may_match(&null) && !one_of(0, &[1]).may_match(&null));
        assert!(Predicate::Or(vec![one_of(0, &[1]), Predicate::IsNull(0)]).may_match(&null));
        assert!(!Predicate::IsNull(0).may_match(&|_| ColumnBounds::constant(&Datum::Int(1))));
        assert!(Predicate::And(vec![one_of(0, &[1]), Predicate::IsNull(1)]).may_match(&|_| ColumnBounds::default()));
        assert!(!Predicate::Or(Vec::new()).may_match(&|_| ColumnBounds::default()));
    }

    #[test]
    fn an_or_restricts_a_column_only_if_every_operand_does() {
        let same = Predicate::Or(vec![one_of(0, &[2, 3]), one_of(0, &[1, 2])]);
        assert_eq!(same.values_of(0), one_of(0, &[1, 2, 3]).values_of(0));
        let mixed = Predicate::Or(vec![one_of(0, &[2]), one_of(1, &[1])]);
        assert_eq!((mixed.values_of(0), mixed.range_of(0)), (None, (None, None)));
        let both = Predicate::And(vec![mixed, range(Excluded(2), Unbounded), one_of(0, &[1, 7])]);
        assert_eq!(both.range_of(0), (Some(&Datum::Int(2)), Some(&Datum::Int(7))));
    }
}
