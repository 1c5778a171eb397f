//! Window functions over sorted rows that hold whole partitions. The common ones take all partitions at once.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::{SortOptions, cast, concat, take};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion::common::Result;
use datafusion::logical_expr::{EmitTo, WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::window::SlidingAggregateWindowExpr;
use datafusion::physical_plan::WindowExpr;
use datafusion::physical_plan::windows::{PlainAggregateWindowExpr, StandardWindowExpr, WindowUDFExpr};
use hydrofoil_functions::aggregate::{count, max, min, sum};

use crate::operators::columns::compacted;
use crate::operators::mapped;

pub(super) struct Sorted {
    pub rows: RecordBatch,
    pub partitions: Vec<Range<usize>>,
    /// Rows of one partition that have equal order keys.
    pub peers: Vec<Range<usize>>,
}

/// `None` for an aggregate.
pub(super) fn as_call(function: &dyn WindowExpr) -> Option<&WindowUDFExpr> {
    function.as_any().downcast_ref::<StandardWindowExpr>()?.get_standard_func_expr().as_any().downcast_ref()
}

impl Sorted {
    pub fn evaluate(&self, function: &dyn WindowExpr) -> Result<ArrayRef> {
        let any = function.as_any();
        let plain = any.downcast_ref().map(PlainAggregateWindowExpr::get_aggregate_expr);
        let aggregate = plain.or(any.downcast_ref().map(SlidingAggregateWindowExpr::get_aggregate_expr));
        let fast = match (aggregate, as_call(function)) {
            (Some(aggregate), _) => match self.aggregate(function, aggregate)? {
                None => self.moving(function, aggregate)?,
                found => found,
            },
            (_, Some(call)) if call.args().is_empty() => self.ranking(call.fun().name()),
            (_, Some(call)) => self.picked(function, call)?,
            _ => None,
        };
        if let Some(values) = fast {
            return Ok(values);
        }
        let one = |rows: &Range<usize>| function.evaluate(&self.rows.slice(rows.start, rows.len()));
        let parts = self.partitions.iter().map(one).collect::<Result<Vec<_>>>()?;
        compacted(&concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }

    fn ranking(&self, name: &str) -> Option<ArrayRef> {
        let (mut values, mut peers) = (Vec::with_capacity(self.rows.num_rows()), self.peers.iter().peekable());
        for partition in &self.partitions {
            for (dense_rank, peers) in
                (1..).zip(std::iter::from_fn(|| peers.next_if(|peers| peers.start < partition.end)))
            {
                let rank = (peers.start - partition.start) as u64 + 1;
                match name {
                    "row_number" => values.extend(rank..rank + peers.len() as u64),
                    "rank" => values.resize(peers.end, rank),
                    "dense_rank" => values.resize(peers.end, dense_rank),
                    _ => return None,
                }
            }
        }
        Some(Arc::new(UInt64Array::from(values)))
    }

    /// For frames that start with the partition, and end with it or with the current row.
    fn aggregate(&self, function: &dyn WindowExpr, aggregate: &AggregateFunctionExpr) -> Result<Option<ArrayRef>> {
        let (frame, arguments) = (function.get_window_frame(), function.evaluate_args(&self.rows)?);
        if !frame.start_bound.is_unbounded() {
            return Ok(None);
        }
        let (values, ranges) = if frame.end_bound.is_unbounded() && aggregate.groups_accumulator_supported() {
            let (mut totals, groups) =
                (aggregate.create_groups_accumulator()?, spread(&self.partitions, |number, _| number));
            totals.update_batch(&arguments, &groups, None, self.partitions.len())?;
            (totals.evaluate(EmitTo::All)?, mapped(&groups, |group| group as u32))
        } else if frame.end_bound == WindowFrameBound::CurrentRow
            && let Some(running) = self.running(aggregate, &arguments)?
        {
            if frame.units == WindowFrameUnits::Rows {
                return Ok(Some(running));
            }
            (running, spread(&self.peers, |_, peers| peers.end as u32 - 1))
        } else {
            return Ok(None);
        };
        Ok(Some(take(&values, &UInt32Array::from(ranges), None)?))
    }

    /// `None` also if a total may overflow, which the general way then judges.
    fn running(&self, aggregate: &AggregateFunctionExpr, arguments: &[ArrayRef]) -> Result<Option<ArrayRef>> {
        const MOST_UNSCALED: u128 = 10u128.pow(38) - 1;
        let ([values], false) = (arguments, aggregate.is_distinct()) else { return Ok(None) };
        let (function, result, nulls) =
            (aggregate.fun(), aggregate.field().data_type().clone(), values.logical_nulls());
        let is_valid = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        if *function == *count() {
            let counts = self.scan(|_| true, |row| i64::from(is_valid(row)), i64::checked_add);
            return Ok(counts.map(|counts: Int64Array| Arc::new(counts) as _));
        }
        if *function == *sum() {
            fn sums<T: ArrowPrimitiveType>(
                sorted: &Sorted,
                values: &ArrayRef,
                add: impl Fn(T::Native, T::Native) -> Option<T::Native>,
            ) -> Option<ArrayRef> {
                let typed = values.as_primitive::<T>();
                let sums = sorted.scan::<T>(|row| typed.is_valid(row), |row| typed.value(row), add)?;
                Some(Arc::new(sums.with_data_type(values.data_type().clone())))
            }
            let values = cast(values, &result)?;
            return Ok(match result {
                DataType::Int64 => sums::<Int64Type>(self, &values, i64::checked_add),
                DataType::Float64 => {
                    sums::<Float64Type>(self, &values, |a, b| Some(a + b).filter(|sum| sum.is_finite()))
                }
                _ => sums::<Decimal128Type>(self, &values, |a, b| {
                    a.checked_add(b).filter(|sum| sum.unsigned_abs() <= MOST_UNSCALED)
                }),
            });
        }
        let extremes = [(min(), Ordering::Less), (max(), Ordering::Greater)];
        let Some((_, wins)) = extremes.into_iter().find(|(known, _)| **known == *function && !result.is_nested())
        else {
            return Ok(None);
        };
        let compare = make_comparator(values, values, SortOptions::default())?;
        let better = |best: u32, row: u32| Some(if compare(row as usize, best as usize) == wins { row } else { best });
        let best: Option<UInt32Array> = self.scan(is_valid, |row| row as u32, better);
        Ok(best.map(|best| take(values, &best, None)).transpose()?)
    }

    /// Each row gets its partition's values so far, combined, and NULL before the first.
    fn scan<T: ArrowPrimitiveType>(
        &self,
        is_valid: impl Fn(usize) -> bool,
        value: impl Fn(usize) -> T::Native,
        combine: impl Fn(T::Native, T::Native) -> Option<T::Native>,
    ) -> Option<PrimitiveArray<T>> {
        let mut results = PrimitiveBuilder::<T>::with_capacity(self.rows.num_rows());
        for partition in &self.partitions {
            let mut so_far = None;
            for row in partition.clone() {
                if is_valid(row) {
                    so_far = Some(so_far.map_or(Some(value(row)), |so_far| combine(so_far, value(row)))?);
                }
                results.append_option(so_far);
            }
        }
        Some(results.finish())
    }
}

/// For each row, what `value` makes of its range and the range's number.
fn spread<V: Clone>(ranges: &[Range<usize>], value: impl Fn(usize, &Range<usize>) -> V) -> Vec<V> {
    let mut values = Vec::with_capacity(ranges.last().map_or(0, |last| last.end));
    ranges.iter().enumerate().for_each(|(number, range)| values.resize(range.end, value(number, range)));
    values
}
