//! Aggregates for which DataFusion keeps an object of up to tens of kilobytes for each group.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{Result, internal_err, resources_err};
use datafusion::functions_aggregate::any_value::any_value_udaf;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use hydrofoil_functions::aggregate::count;

use crate::operators::columns::compacted;
use crate::operators::key::Key;
use crate::operators::key_table::{KeyTable, MOST_KEYS};
use crate::operators::{BATCH_ROWS, mapped, rows_where, sorted_by_id};

/// Its state is one column, which only its own kind can merge. It gives all its groups at once.
pub(super) fn own_accumulator(
    function: &AggregateFunctionExpr,
    argument_types: &[DataType],
) -> Option<Box<dyn GroupsAccumulator>> {
    let [data_type] = argument_types else { return None };
    if *function.fun() == *count() && function.is_distinct() && Key::supports(data_type) {
        Some(Box::new(DistinctCount { pairs: KeyTable::new(2), groups: 0, data_type: data_type.clone() }))
    } else if *function.fun() == *any_value_udaf() {
        Some(Box::new(AnyValue { parts: vec![new_null_array(data_type, 1)], rows: 1, bytes: 0, chosen: Vec::new() }))
    } else {
        None
    }
}

struct DistinctCount {
    /// Of a group and a value.
    pairs: KeyTable,
    groups: usize,
    data_type: DataType,
}

/// The first value that is not NULL.
struct AnyValue {
    /// Their first row is a NULL.
    parts: Vec<ArrayRef>,
    rows: u32,
    bytes: usize,
    /// For each group, a row of all the parts.
    chosen: Vec<u32>,
}

impl GroupsAccumulator for DistinctCount {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.groups = group_count;
        for rows in counted_rows(&values[0], filter).chunks(BATCH_ROWS) {
            if self.pairs.len() + rows.len() > MOST_KEYS {
                return resources_err!("count(DISTINCT) has over {MOST_KEYS} values");
            }
            let owners = Arc::new(Int64Array::from(mapped(rows, |row| groups[row as usize] as i64)));
            let values = take(&values[0], &UInt32Array::from(rows.to_vec()), None)?;
            self.pairs.intern(&Key::all(&[owners, values]), rows.len());
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], group_count: usize) -> Result<()> {
        let lists = states[0].as_list::<i32>();
        let each = |(&group, values)| std::iter::repeat_n(group, values);
        let owners: Vec<usize> = groups.iter().zip(lists.offsets().lengths()).flat_map(each).collect();
        let values = lists.values().slice(lists.offsets()[0] as usize, owners.len());
        self.update_batch(&[values], &owners, None, group_count)
    }

    fn evaluate(&mut self, _: EmitTo) -> Result<ArrayRef> {
        let mut counts = vec![0i64; self.groups];
        self.pairs.columns[0].words.iter().for_each(|&group| counts[group as usize] += 1);
        Ok(Arc::new(Int64Array::from(counts)))
    }

    fn state(&mut self, _: EmitTo) -> Result<Vec<ArrayRef>> {
        let mut columns = std::mem::replace(&mut self.pairs, KeyTable::new(2)).columns;
        let owners = mapped(&columns[0].words, |group| group as u32);
        let (starts, order) = sorted_by_id(&owners, self.groups, 0..owners.len() as u32);
        let values = take(&columns.swap_remove(1).finish(&self.data_type)?, &UInt32Array::from(order), None)?;
        let field = Arc::new(Field::new_list_field(self.data_type.clone(), true));
        let offsets = OffsetBuffer::new(mapped(&starts, |start| start as i32).into());
        Ok(vec![Arc::new(ListArray::try_new(field, offsets, values, None)?)])
    }

    fn convert_to_state(&self, _: &[ArrayRef], _: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        internal_err!("our grouping makes no states of single rows")
    }

    fn size(&self) -> usize {
        self.pairs.bytes()
    }
}

impl GroupsAccumulator for AnyValue {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.chosen.resize(group_count, 0);
        let mut firsts = counted_rows(&values[0], filter);
        firsts.retain(|&row| {
            let chosen = &mut self.chosen[groups[row as usize]];
            let is_first = *chosen == 0;
            if is_first {
                *chosen = self.rows;
                self.rows += 1;
            }
            is_first
        });
        if !firsts.is_empty() {
            let part = compacted(&take(&values[0], &UInt32Array::from(firsts), None)?)?;
            self.bytes += part.get_array_memory_size();
            self.parts.push(part);
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], group_count: usize) -> Result<()> {
        self.update_batch(states, groups, None, group_count)
    }

    fn evaluate(&mut self, _: EmitTo) -> Result<ArrayRef> {
        let all = concat(&self.parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        compacted(&take(&all, &UInt32Array::from(std::mem::take(&mut self.chosen)), None)?)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit_to)?])
    }

    fn convert_to_state(&self, _: &[ArrayRef], _: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        internal_err!("our grouping makes no states of single rows")
    }

    fn size(&self) -> usize {
        self.bytes + size_of_val(self.chosen.as_slice())
    }
}

/// Those that pass the filter and are not NULL.
fn counted_rows(values: &ArrayRef, filter: Option<&BooleanArray>) -> Vec<u32> {
    let nulls = values.logical_nulls();
    rows_where(0..values.len() as u32, |row| {
        nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
            && filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row))
    })
}
