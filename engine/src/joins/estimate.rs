//! How many rows a plan gives, from its scans' samples and bounds.
//!
//! Samples overstate the distinct values of a column whose equal values lie together. So two joined columns are taken to
//! draw on one domain, the smaller of theirs, which is exact when one is a key and the other refers to it.

use datafusion::common::{DFSchema, JoinType};
use datafusion::logical_expr::{Expr, Join, LogicalPlan};

use crate::Held;
use crate::scan::{Scan, remote_rows};

/// The share of rows that pass a filter which no scan could sample.
pub(super) const UNKNOWN_SELECTIVITY: f64 = 0.2;
const UNKNOWN_ROWS: f64 = 1000.0;

#[derive(Debug, Clone)]
pub(crate) struct Estimate {
    pub rows: f64,
    /// By column.
    pub columns: Vec<Domain>,
}

/// Of a column before any filter.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Domain {
    pub values: f64,
    pub table_rows: f64,
}

impl Estimate {
    pub fn of(plan: &LogicalPlan) -> Self {
        let unknown = |rows: f64| Self { rows, columns: vec![Domain::unique(rows); plan.schema().fields().len()] };
        match plan {
            LogicalPlan::TableScan(table) => {
                let counted = remote_rows(table).or(Held::rows_behind(table));
                let sampled = table.source.downcast_ref::<Scan>().and_then(|scan| scan.estimate.clone());
                sampled.unwrap_or_else(|| unknown(counted.map_or(UNKNOWN_ROWS, |rows| rows.max(1) as f64)))
            }
            LogicalPlan::SubqueryAlias(alias) => Self::of(&alias.input),
            LogicalPlan::Sort(sort) => Self::of(&sort.input),
            LogicalPlan::Filter(filter) => Self::of(&filter.input).scaled(UNKNOWN_SELECTIVITY),
            LogicalPlan::Projection(projection) => {
                let input = Self::of(&projection.input);
                Self {
                    rows: input.rows,
                    columns: projection
                        .expr
                        .iter()
                        .map(|output| input.domain(output, projection.input.schema()))
                        .collect(),
                }
            }
            LogicalPlan::Aggregate(aggregate) => {
                let input = Self::of(&aggregate.input);
                let mut columns: Vec<Domain> =
                    aggregate.group_expr.iter().map(|key| input.domain(key, aggregate.input.schema())).collect();
                let rows = columns.iter().map(|key| key.values).product::<f64>().min(input.rows);
                columns.resize(plan.schema().fields().len(), Domain::unique(rows));
                Self { rows, columns }
            }
            LogicalPlan::Join(join) => Self::of_join(join),
            LogicalPlan::Values(values) => unknown(values.values.len() as f64),
            _ => unknown(
                plan.inputs()
                    .into_iter()
                    .map(|input| Self::of(input).rows)
                    .sum::<f64>()
                    .min(plan.max_rows().map_or(f64::MAX, |rows| rows as f64))
                    .max(1.0),
            ),
        }
    }

    pub fn domain(&self, expression: &Expr, schema: &DFSchema) -> Domain {
        let columns = expression
            .column_refs()
            .into_iter()
            .filter_map(|column| self.columns.get(schema.maybe_index_of_column(column)?).copied());
        let widest = |left: Domain, right: Domain| Domain {
            values: left.values.max(right.values),
            table_rows: left.table_rows.max(right.table_rows),
        };
        columns.reduce(widest).unwrap_or(Domain::unique(1.0))
    }

    fn of_join(join: &Join) -> Self {
        let (left, right) = (Self::of(&join.left), Self::of(&join.right));
        let keys = join
            .on
            .iter()
            .map(|pair| (left.domain(&pair.0, join.left.schema()), right.domain(&pair.1, join.right.schema())));
        let filtered = if join.filter.is_some() { UNKNOWN_SELECTIVITY } else { 1.0 };
        let matches = (left.rows * right.rows / key_combinations(keys) * filtered).max(1.0);
        let (rows, mut columns) = match join.join_type {
            JoinType::LeftSemi => (matches.min(left.rows), left.columns),
            JoinType::RightSemi => (matches.min(right.rows), right.columns),
            JoinType::LeftAnti | JoinType::LeftMark => (left.rows, left.columns),
            JoinType::RightAnti | JoinType::RightMark => (right.rows, right.columns),
            JoinType::Inner => (matches, [left.columns, right.columns].concat()),
            JoinType::Left => (matches.max(left.rows), [left.columns, right.columns].concat()),
            JoinType::Right => (matches.max(right.rows), [left.columns, right.columns].concat()),
            JoinType::Full => (matches.max(left.rows).max(right.rows), [left.columns, right.columns].concat()),
        };
        columns.resize(join.schema.fields().len(), Domain::unique(2.0));
        Self { rows, columns }
    }

    fn scaled(self, share: f64) -> Self {
        Self { rows: (self.rows * share).max(1.0), ..self }
    }
}

impl Domain {
    fn unique(rows: f64) -> Self {
        Self { values: rows, table_rows: rows }
    }
}

/// How many values a join's keys can take together: no more than the smaller table has rows.
pub(super) fn key_combinations(keys: impl Iterator<Item = (Domain, Domain)>) -> f64 {
    let (mut combinations, mut table_rows) = (1.0, 1.0f64);
    for (left, right) in keys {
        combinations *= left.values.min(right.values).max(1.0);
        table_rows = table_rows.max(left.table_rows.min(right.table_rows));
    }
    table_rows.min(combinations)
}
