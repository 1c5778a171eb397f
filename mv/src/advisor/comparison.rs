//! Whether rows are an answer that SQL allows, given the rows that the base tables give.
//!
//! Order does not count, any of the rows that tie at the ends of a LIMIT may be taken, and floats may differ by the
//! order of their additions. Where the query leaves more than that open, a difference proves nothing.

use std::collections::HashMap;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{
    Expr, ExprSchemable, FetchType, LogicalPlan, LogicalPlanBuilder, SkipType, WindowFrameUnits,
};
use hydrofoil_conf::Result;

/// Of the largest value in the column, since a sum near zero carries the error of its larger terms.
const FLOAT_TOLERANCE: f64 = 1e-9;
const EXACT_AGGREGATES: &[&str] = &["count", "sum", "min", "max", "grouping", "stddev", "stddev_pop", "var", "var_pop"];
const ROUNDINGS: &[&str] = &["round", "floor", "ceil", "trunc", "sign"];

type Row = Vec<ScalarValue>;

pub(super) struct Question {
    /// Gives the answer's columns and then any other sort keys, and rows beyond the LIMIT too.
    pub plan: LogicalPlan,
    width: usize,
    limit: Option<Limit>,
    is_determined: bool,
}

struct Limit {
    skip: usize,
    fetch: usize,
    /// The columns of the sort keys.
    keys: Vec<usize>,
    /// The plan gives no more rows than this.
    most_rows: usize,
}

impl Question {
    pub fn new(query: &LogicalPlan, most_ties: usize) -> Result<Self> {
        let width = query.schema().fields().len();
        if let LogicalPlan::Limit(limit) = with_dropped_columns(query)
            && let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
                (limit.get_skip_type()?, limit.get_fetch_type()?)
        {
            let (input, fetch) = (with_dropped_columns(&limit.input), fetch.unwrap_or(usize::MAX).min(most_ties + 1));
            let order = if let LogicalPlan::Sort(sort) = input { sort.expr.as_slice() } else { &[] };
            let keys = order.iter().map(|key| input.schema().maybe_index_of_column(key.expr.try_as_col()?));
            if let Some(keys) = keys.collect() {
                let most_rows = skip + fetch + most_ties;
                let plan = LogicalPlanBuilder::from(input.clone()).limit(0, Some(most_rows))?.build()?;
                let limit = Some(Limit { skip, fetch, keys, most_rows });
                return Ok(Self { plan, width, limit, is_determined: is_determined(input)? });
            }
        }
        Ok(Self { plan: query.clone(), width, limit: None, is_determined: is_determined(query)? })
    }

    /// `None` if it cannot be told. `expected` are the rows of the plan, in its order.
    pub fn judge(&self, sent: Vec<Row>, expected: Vec<Row>) -> Option<bool> {
        let mut tolerances = vec![FLOAT_TOLERANCE; expected.first().map_or(self.width, Vec::len)];
        for (column, value) in expected.iter().flat_map(|row| row.iter().enumerate()) {
            let size = float(value).filter(|value| value.is_finite()).map_or(0.0, f64::abs);
            tolerances[column] = tolerances[column].max(size * FLOAT_TOLERANCE);
        }
        let is_near = |left: &Row, right: &Row, column: usize| match (float(&left[column]), float(&right[column])) {
            (Some(left), Some(right)) => {
                left == right || left.is_nan() && right.is_nan() || (left - right).abs() <= tolerances[column]
            }
            _ => left[column] == right[column],
        };

        // The rows in `certain` must be sent, and the rest must come from those in `possible`.
        let all = 0..expected.len();
        let (mut count, mut certain, mut possible, mut saw_all_ties) = (all.len(), all.clone(), all, true);
        if let Some(Limit { skip, fetch, keys, most_rows }) = &self.limit {
            let (start, end) = (expected.len().min(*skip), expected.len().min(skip + fetch));
            (count, certain, possible) = (end - start, start..end, start..end);
            let ties_with = |edge: usize| {
                let ties = |row: &usize| keys.iter().all(|&key| is_near(&expected[*row], &expected[edge], key));
                edge - (0..edge).rev().take_while(ties).count()..edge + (edge..expected.len()).take_while(ties).count()
            };
            if count > 0 {
                let (first, last) = (ties_with(start), ties_with(end - 1));
                certain =
                    if first.start < start { first.end } else { start }..if last.end > end { last.start } else { end };
                (possible, saw_all_ties) = (first.start..last.end, last.end < *most_rows);
            }
        }
        if sent.len() != count {
            return self.is_determined.then_some(false);
        }

        let exact =
            |row: &Row| Vec::from_iter(row[..self.width].iter().filter(|value| float(value).is_none()).cloned());
        let mut unmatched: HashMap<Row, Vec<&Row>> = HashMap::new();
        sent.iter().for_each(|row| unmatched.entry(exact(row)).or_default().push(row));
        let mut take = |row: &usize| {
            let (row, similar) = (&expected[*row], unmatched.get_mut(&exact(&expected[*row]))?);
            let found = similar.iter().position(|other| (0..self.width).all(|column| is_near(row, other, column)))?;
            Some(similar.swap_remove(found))
        };
        if !certain.clone().all(|row| take(&row).is_some()) {
            return self.is_determined.then_some(false);
        }
        let tied = possible.filter(|row| !certain.contains(row) && take(row).is_some()).count();
        match certain.len() + tied == count {
            true => Some(true),
            false => (self.is_determined && saw_all_ties).then_some(false),
        }
    }
}

pub(super) fn rows_of(batches: &[RecordBatch]) -> Result<Vec<Row>> {
    let row = |batch: &RecordBatch, row| -> Result<Row> {
        batch.columns().iter().map(|column| Ok(ScalarValue::try_from_array(column, row)?)).collect()
    };
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |at| row(batch, at))).collect()
}

fn float(value: &ScalarValue) -> Option<f64> {
    match value {
        ScalarValue::Float64(value) => *value,
        ScalarValue::Float32(value) => value.map(f64::from),
        _ => None,
    }
}

/// The input, if the plan only keeps its leading columns.
fn with_dropped_columns(plan: &LogicalPlan) -> &LogicalPlan {
    let LogicalPlan::Projection(projection) = plan else { return plan };
    let columns = projection.input.schema().columns().into_iter().map(Expr::Column).take(projection.expr.len());
    if projection.expr.iter().map(|output| output.clone().unalias()).eq(columns) { &projection.input } else { plan }
}

/// Whether the plan has only one right answer, up to order and to the last digits of floats.
fn is_determined(plan: &LogicalPlan) -> Result<bool> {
    let walk = plan.apply_with_subqueries(|node| {
        let mut schema = DFSchema::empty();
        node.inputs().iter().for_each(|input| schema.merge(input.schema()));
        let is_inexact = node.apply_with_subqueries(|below| stop_if(adds_floats(below)))? == TreeNodeRecursion::Stop;
        let is_open = |part: &Expr| match part {
            Expr::AggregateFunction(call) => Ok(!EXACT_AGGREGATES.contains(&call.func.name())),
            Expr::WindowFunction(call) => {
                let (name, frame) = (call.fun.name(), &call.params.window_frame);
                let counts_rows = frame.units == WindowFrameUnits::Rows && !call.params.order_by.is_empty();
                let is_fixed =
                    ["rank", "dense_rank"].contains(&name) || EXACT_AGGREGATES.contains(&name) && !counts_rows;
                Ok(is_inexact || !is_fixed)
            }
            _ => Ok(part.is_volatile_node() || is_inexact && magnifies_rounding(part, &schema)?),
        };
        let has_open_part = node.expressions().iter().any(|expression| expression.exists(is_open).unwrap_or(true));
        stop_if(has_open_part || matches!(node, LogicalPlan::Limit(_)))
    })?;
    Ok(walk != TreeNodeRecursion::Stop)
}

/// A comparison, a cast or a rounding can turn a float's last digit into another answer.
fn magnifies_rounding(expression: &Expr, schema: &DFSchema) -> datafusion::common::Result<bool> {
    let is_float = |part: &Expr| part.get_type(schema).is_ok_and(|data_type| data_type.is_floating());
    let rounds =
        matches!(expression, Expr::ScalarFunction(call) if ROUNDINGS.iter().any(|name| call.name().contains(name)));
    let reads_float = expression.apply_children(|child| stop_if(is_float(child)))? == TreeNodeRecursion::Stop;
    Ok(reads_float && (rounds || !is_float(expression)))
}

fn adds_floats(node: &LogicalPlan) -> bool {
    let LogicalPlan::Aggregate(grouped) = node else { return false };
    node.schema().fields().iter().rev().take(grouped.aggr_expr.len()).any(|field| field.data_type().is_floating())
}

fn stop_if(stops: bool) -> datafusion::common::Result<TreeNodeRecursion> {
    Ok(if stops { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(limit: Option<(usize, usize)>, sent: &[(&str, f64)], expected: &[(&str, f64)]) -> Option<bool> {
        let rows = |rows: &[(&str, f64)]| rows.iter().map(|row| vec![row.0.into(), row.1.into()]).collect();
        let limit = limit.map(|(skip, fetch)| Limit { skip, fetch, keys: vec![1], most_rows: 6 });
        Question { plan: LogicalPlan::default(), width: 2, limit, is_determined: true }
            .judge(rows(sent), rows(expected))
    }

    #[test]
    fn order_and_rounding_do_not_count() {
        let expected = [("a", 0.1 + 0.2), ("b", 0.0), ("b", f64::NAN)];
        assert_eq!(judge(None, &[("b", f64::NAN), ("b", 1e-17), ("a", 0.3)], &expected), Some(true));
        assert_eq!(judge(None, &[("b", f64::NAN), ("b", 0.0), ("a", 0.3001)], &expected), Some(false));
        assert_eq!(judge(None, &[("b", 0.0), ("b", 0.0), ("a", 0.3)], &expected), Some(false));
        assert_eq!(judge(None, &[("a", 0.3)], &expected), Some(false));
    }

    #[test]
    fn any_of_the_rows_that_tie_under_a_limit_will_do() {
        let expected = [("a", 1.0), ("b", 2.0), ("c", 2.0), ("d", 2.0), ("e", 3.0)];
        assert_eq!(judge(Some((0, 2)), &[("a", 1.0), ("d", 2.0)], &expected), Some(true));
        assert_eq!(judge(Some((0, 2)), &[("b", 2.0), ("d", 2.0)], &expected), Some(false));
        assert_eq!(judge(Some((0, 2)), &[("a", 1.0), ("e", 3.0)], &expected), Some(false));
        assert_eq!(judge(Some((2, 1)), &[("b", 2.0)], &expected), Some(true));
        assert_eq!(judge(Some((3, 5)), &[("b", 2.0), ("e", 3.0)], &expected), Some(true));
        assert_eq!(judge(Some((9, 5)), &[], &expected), Some(true));
        // The ties go on beyond the rows that were read.
        assert_eq!(judge(Some((0, 1)), &[("z", 1.0)], &[("a", 1.0); 6]), None);
    }
}
