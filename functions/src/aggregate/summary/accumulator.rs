//! Runs a [`Summarizer`] for each group. A partial result is the summary's own bytes.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewBuilder, BooleanArray};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

use super::{Step, Summarizer, Summary, Value};

const CAP_BYTES: usize = 1 << 20;
/// Hash tables and trees take more memory than their values.
const MEMORY_PER_WEIGHT: usize = 4;

pub(super) struct Groups<S> {
    summary: Summary,
    step: Step,
    /// `None` where the cap was passed.
    groups: Vec<Option<S>>,
    weight: usize,
}

impl<S: Summarizer> Groups<S> {
    pub fn boxed(summary: Summary, step: Step) -> Box<dyn GroupsAccumulator> {
        Box::new(Self { summary, step, groups: Vec::new(), weight: 0 })
    }

    fn change(&mut self, group: usize, change: impl FnOnce(&mut S)) {
        let Some(summarizer) = &mut self.groups[group] else { return };
        self.weight -= summarizer.weight();
        change(summarizer);
        if self.step == Step::CollectCapped && summarizer.weight() > CAP_BYTES {
            self.groups[group] = None;
        } else {
            self.weight += summarizer.weight();
        }
    }

    fn merge(&mut self, summaries: &ArrayRef, rows: impl Iterator<Item = (usize, usize)>) -> Result<()> {
        let summaries = summaries.as_binary_view();
        let mut is_sound = true;
        for (row, group) in rows {
            if summaries.is_valid(row) {
                self.change(group, |summarizer| is_sound &= summarizer.merge(summaries.value(row)).is_some());
            } else if self.summary.is_unbounded() {
                self.weight -= self.groups[group].take().map_or(0, |lost| lost.weight());
            }
        }
        is_sound.then_some(()).ok_or_else(|| match self.summary {
            Summary::Bitmap => exec_datafusion_err!("a value is not a bitmap; make one with to_bitmap or bitmap_hash"),
            Summary::Hashes => exec_datafusion_err!("a value is not an HLL; make one with hll_hash"),
            _ => exec_datafusion_err!("a stored aggregate is damaged; refresh its view with FORCE"),
        })
    }

    fn add<'a>(&mut self, rows: impl Iterator<Item = (usize, usize)>, value: impl Fn(usize) -> Value<'a>) {
        rows.for_each(|(row, group)| self.change(group, |summarizer| summarizer.add(value(row))));
    }
}

impl<S: Summarizer> GroupsAccumulator for Groups<S> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.groups.resize_with(group_count, || Some(S::default()));
        let values = &values[0];
        let passes = |row: usize| filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row));
        let rows = groups.iter().copied().enumerate().filter(|(row, _)| passes(*row));
        if self.step == Step::Merge {
            return self.merge(values, rows);
        }
        let nulls = values.logical_nulls();
        let rows = rows.filter(|(row, _)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row)));
        if let Some(texts) = values.as_string_view_opt() {
            self.add(rows, |row| Value::Bytes(texts.value(row).as_bytes()));
        } else if let Some(bytes) = values.as_binary_view_opt() {
            self.add(rows, |row| Value::Bytes(bytes.value(row)));
        } else if let Some(floats) = values.as_primitive_opt::<Float64Type>() {
            self.add(rows, |row| Value::Float(floats.value(row)));
        } else if let Some(decimals) = values.as_primitive_opt::<Decimal128Type>() {
            self.add(rows, |row| Value::Whole(decimals.value(row)));
        } else {
            let integers = arrow::compute::cast(values, &DataType::Int64)?;
            let integers = integers.as_primitive::<Int64Type>();
            self.add(rows, |row| Value::Whole(integers.value(row).into()));
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], group_count: usize) -> Result<()> {
        self.groups.resize_with(group_count, || Some(S::default()));
        self.merge(&states[0], groups.iter().copied().enumerate())
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit_to)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut each_row, rows) = (Self::boxed(self.summary, self.step), values[0].len());
        each_row.update_batch(values, &Vec::from_iter(0..rows), filter, rows)?;
        each_row.state(EmitTo::All)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let (mut summaries, mut bytes) = (BinaryViewBuilder::new(), Vec::new());
        for group in emit_to.take_needed(&mut self.groups) {
            let Some(summarizer) = group else {
                summaries.append_null();
                continue;
            };
            self.weight -= summarizer.weight();
            bytes.clear();
            summarizer.write(&mut bytes);
            summaries.try_append_value(&bytes)?;
        }
        Ok(Arc::new(summaries.finish()))
    }

    fn size(&self) -> usize {
        self.groups.capacity() * size_of::<Option<S>>() + self.weight * MEMORY_PER_WEIGHT
    }
}

/// For an aggregate without GROUP BY.
pub(super) struct OneGroup(parking_lot::Mutex<Box<dyn GroupsAccumulator>>);

impl OneGroup {
    pub fn new(groups: Box<dyn GroupsAccumulator>) -> Self {
        Self(groups.into())
    }
}

impl std::fmt::Debug for OneGroup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("OneGroup")
    }
}

impl Accumulator for OneGroup {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.get_mut().update_batch(values, &vec![0; values[0].len()], None, 1)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.get_mut().merge_batch(states, &vec![0; states[0].len()], 1)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        // The group exists even if no row came.
        self.merge_batch(&[arrow::array::new_empty_array(&DataType::BinaryView)])?;
        ScalarValue::try_from_array(&self.0.get_mut().evaluate(EmitTo::All)?, 0)
    }

    fn size(&self) -> usize {
        self.0.lock().size()
    }
}
