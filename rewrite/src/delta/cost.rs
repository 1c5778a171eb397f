//! About how many rows a delta handles, from the sizes of the tables and of their changes alone.

use std::collections::HashMap;

use datafusion::common::{JoinType, TableReference};
use datafusion::logical_expr::LogicalPlan;

use super::groups::Grouping;

#[derive(Debug, Clone, Copy, Default)]
pub struct TableSize {
    pub rows: f64,
    /// Added and removed.
    pub changed_rows: f64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Work {
    /// Rows of the change that reach the view, or its grouping.
    pub changed_rows: f64,
    /// Rows that may be searched for the partners of changed rows. Pruning and run-time filters skip most.
    pub searched_rows: f64,
    rows: f64,
}

/// `definition` is one that has a delta.
pub fn work(definition: &LogicalPlan, sizes: &HashMap<TableReference, TableSize>) -> Work {
    match Grouping::of(definition) {
        Some(grouping) => of(&grouping.aggregate.input, sizes),
        None => of(definition, sizes),
    }
}

fn of(plan: &LogicalPlan, sizes: &HashMap<TableReference, TableSize>) -> Work {
    match plan {
        LogicalPlan::TableScan(scan) => {
            let TableSize { rows, changed_rows } = sizes.get(&scan.table_name).copied().unwrap_or_default();
            Work { changed_rows, searched_rows: 0.0, rows }
        }
        LogicalPlan::Join(join) => {
            let (left, right) = (of(&join.left, sizes), of(&join.right, sizes));
            // As if the smaller side had a key, to which each row of the larger refers.
            let rows = left.rows.max(right.rows);
            let term = |changed: Work, other: Work, is_linear: bool| {
                let passes = if is_linear { 1.0 } else { 2.0 };
                let searched = if is_linear { other.rows } else { other.rows + changed.rows };
                Work {
                    changed_rows: passes * changed.changed_rows * (rows / changed.rows.max(1.0)).max(1.0),
                    searched_rows: passes * (changed.searched_rows + changed.changed_rows.min(1.0) * searched),
                    rows: 0.0,
                }
            };
            use JoinType::*;
            let first = term(left, right, matches!(join.join_type, Inner | Left | LeftSemi | LeftAnti | LeftMark));
            let second = term(right, left, matches!(join.join_type, Inner | Right | RightSemi | RightAnti | RightMark));
            Work { rows, ..first.plus(second) }
        }
        LogicalPlan::Aggregate(aggregate) => {
            let input = of(&aggregate.input, sizes);
            let searched = input.changed_rows.min(1.0) * input.rows;
            let changed_rows = if aggregate.group_expr.is_empty() { searched } else { input.changed_rows };
            Work { changed_rows: 2.0 * changed_rows, searched_rows: 2.0 * (input.searched_rows + searched), ..input }
        }
        _ => plan.inputs().into_iter().map(|input| of(input, sizes)).fold(Work::default(), Work::plus),
    }
}

impl Work {
    fn plus(self, other: Self) -> Self {
        Self {
            changed_rows: self.changed_rows + other.changed_rows,
            searched_rows: self.searched_rows + other.searched_rows,
            rows: self.rows + other.rows,
        }
    }
}
