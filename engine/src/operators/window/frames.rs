//! Window functions that pick a nearby row, and aggregates over short frames that move.

use std::ops::Range;

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray, UInt32Array, new_null_array};
use datafusion::arrow::compute::{cast, concat, take, take_arrays};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{EmitTo, WindowFrame, WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_plan::WindowExpr;
use datafusion::physical_plan::windows::WindowUDFExpr;

use super::functions::Sorted;
use crate::operators::{mapped, rows_where};

impl Sorted {
    /// `lag`, `lead`, `first_value` and `last_value`.
    pub(super) fn picked(&self, function: &dyn WindowExpr, call: &WindowUDFExpr) -> Result<Option<ArrayRef>> {
        let constant = |position: usize| Some(call.args().get(position)?.downcast_ref::<Literal>()?.value());
        let (offset, name) = (constant(1).cloned().unwrap_or(ScalarValue::Int64(Some(1))), call.fun().name());
        let frames = match (name, offset) {
            ("lag", ScalarValue::Int64(Some(offset))) => Some(self.rows_between(-offset, 1 - offset)),
            ("lead", ScalarValue::Int64(Some(offset))) => Some(self.rows_between(offset, offset + 1)),
            ("first_value" | "last_value", _) => self.frames(function.get_window_frame()),
            _ => None,
        };
        let is_constant = (1..call.args().len()).all(|position| constant(position).is_some());
        let Some(frames) = frames.filter(|_| is_constant) else { return Ok(None) };

        let (result, count) = (function.field()?.data_type().clone(), self.rows.num_rows());
        let values = call.args()[0].evaluate(&self.rows)?.into_array(count)?;
        let default = constant(2).map_or_else(|| Ok(new_null_array(&result, 1)), ScalarValue::to_array)?;
        let values = concat(&[&cast(&values, &result)?, &cast(&default, &result)?])?;
        let pick = |frame: Range<usize>| match (frame.is_empty(), name) {
            (true, _) => count as u32,
            (_, "last_value") => frame.end as u32 - 1,
            _ => frame.start as u32,
        };
        Ok(Some(take(&values, &UInt32Array::from_iter_values(frames.into_iter().map(pick)), None)?))
    }

    /// Each row is a group, and each pass adds the next row of every frame.
    pub(super) fn moving(
        &self,
        function: &dyn WindowExpr,
        aggregate: &AggregateFunctionExpr,
    ) -> Result<Option<ArrayRef>> {
        const MOST_PASSES: usize = 100;
        const MOST_VALUES: usize = 32 << 20;
        let Some(frames) = self.frames(function.get_window_frame()) else { return Ok(None) };
        let passes = frames.iter().map(Range::len).max().unwrap_or(0);
        if passes > MOST_PASSES.min(MOST_VALUES / frames.len()) || !aggregate.groups_accumulator_supported() {
            return Ok(None);
        }
        let (arguments, mut totals) = (function.evaluate_args(&self.rows)?, aggregate.create_groups_accumulator()?);
        // Without a filter, an accumulator takes it that every group has a row.
        let (first, none) =
            (arguments.iter().map(|values| values.slice(0, 1)).collect::<Vec<_>>(), BooleanArray::from(vec![false]));
        if frames.iter().any(Range::is_empty) {
            totals.update_batch(&first, &[0], Some(&none), frames.len())?;
        }
        for pass in 0..passes {
            let groups = rows_where(0..frames.len() as u32, |row| pass < frames[row].len());
            let rows = UInt32Array::from(mapped(&groups, |group| (frames[group as usize].start + pass) as u32));
            let groups = mapped(&groups, |group| group as usize);
            totals.update_batch(&take_arrays(&arguments, &rows, None)?, &groups, None, frames.len())?;
        }
        totals.evaluate(EmitTo::All).map(Some)
    }

    /// One for each row. `None` for a frame of values with an offset.
    fn frames(&self, frame: &WindowFrame) -> Option<Vec<Range<usize>>> {
        const FAR: i64 = u32::MAX as i64;
        let is_by_rows = frame.units == WindowFrameUnits::Rows;
        let offset = |bound: &WindowFrameBound| match bound {
            WindowFrameBound::CurrentRow => Some(0),
            WindowFrameBound::Preceding(rows) if rows.is_null() => Some(-FAR),
            WindowFrameBound::Following(rows) if rows.is_null() => Some(FAR),
            WindowFrameBound::Preceding(ScalarValue::UInt64(Some(rows))) if is_by_rows => {
                Some(-i64::from(u32::try_from(*rows).ok()?))
            }
            WindowFrameBound::Following(ScalarValue::UInt64(Some(rows))) if is_by_rows => {
                u32::try_from(*rows).ok().map(i64::from)
            }
            _ => None,
        };
        let (first, last) = (offset(&frame.start_bound)?, offset(&frame.end_bound)?);
        let mut frames = self.rows_between(first, last + 1);
        for peers in self.peers.iter().filter(|_| !is_by_rows) {
            for frame in &mut frames[peers.clone()] {
                *frame = frame.start.min(peers.start)..frame.end.max(peers.end);
            }
        }
        Some(frames)
    }

    /// For each row, those of its partition from `start` rows after it to before `end` rows after it.
    fn rows_between(&self, start: i64, end: i64) -> Vec<Range<usize>> {
        let frames = self.partitions.iter().flat_map(|partition| {
            let within = |row: usize, offset: i64| {
                (row as i64 + offset).clamp(partition.start as i64, partition.end as i64) as usize
            };
            partition.clone().map(move |row| within(row, start)..within(row, end))
        });
        frames.collect()
    }
}
