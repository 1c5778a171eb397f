//! Filters that hold for some known keys, so that a scan for those keys can skip partitions, files and row groups.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::filter;
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Accumulator, Expr, lit};
use hydrofoil_functions::rules::any_of;

const MAX_LISTED_VALUES: usize = 64;
/// More rows than this are not looked at one by one.
const MAX_LISTED_ROWS: usize = 16 << 10;

/// True wherever each of `keys` has a value that its column, given by position, has in `batches`.
pub(super) fn within(keys: &[Expr], batches: &[RecordBatch], columns: &[usize]) -> Result<Option<Expr>> {
    let test = |(key, &column): (&Expr, &usize)| {
        let arrays = batches.iter().map(|batch| thinned(batch.column(column))).collect::<Result<Vec<_>>>()?;
        let values = match listed(&arrays)? {
            Some(values) => (!values.is_empty()).then(|| key.clone().in_list(values, false)),
            None => range(key, &arrays)?,
        };
        let nulls = arrays.iter().any(|array| array.logical_null_count() > 0).then(|| key.clone().is_null());
        Ok(any_of(values.into_iter().chain(nulls).collect()))
    };
    Ok(conjunction(keys.iter().zip(columns).map(test).collect::<Result<Vec<_>>>()?))
}

/// Without most repeats of its strings, which are slow to compare. Equal views of one array are equal strings.
fn thinned(array: &ArrayRef) -> Result<ArrayRef> {
    const SLOT_BITS: u32 = 8;
    let Some(strings) = array.as_string_view_opt() else { return Ok(Arc::clone(array)) };
    let (mut recent, views) = ([None; 1 << SLOT_BITS], strings.views());
    let is_new = |row: usize| {
        let mixed = (views[row] as u64 ^ (views[row] >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        strings.is_null(row) || recent[(mixed >> (64 - SLOT_BITS)) as usize].replace(views[row]) != Some(views[row])
    };
    Ok(filter(array, &BooleanBuffer::collect_bool(views.len(), is_new).into())?)
}

/// Without NULL. `None` if there are too many.
fn listed(arrays: &[ArrayRef]) -> Result<Option<Vec<Expr>>> {
    if arrays.iter().map(|array| array.len()).sum::<usize>() > MAX_LISTED_ROWS {
        return Ok(None);
    }
    let (mut seen, mut values) = (HashSet::new(), Vec::new());
    for (array, row) in arrays.iter().flat_map(|array| (0..array.len()).map(move |row| (array, row))) {
        let value = ScalarValue::try_from_array(array, row)?;
        if !value.is_null() && seen.insert(value.clone()) {
            values.push(lit(value));
        }
        if values.len() > MAX_LISTED_VALUES {
            return Ok(None);
        }
    }
    Ok(Some(values))
}

fn range(key: &Expr, arrays: &[ArrayRef]) -> Result<Option<Expr>> {
    let Some(data_type) = arrays.first().map(|array| array.data_type()) else { return Ok(None) };
    let (mut least, mut greatest) = (MinAccumulator::try_new(data_type)?, MaxAccumulator::try_new(data_type)?);
    for array in arrays {
        least.update_batch(std::slice::from_ref(array))?;
        greatest.update_batch(std::slice::from_ref(array))?;
    }
    let (least, greatest) = (least.evaluate()?, greatest.evaluate()?);
    Ok((!least.is_null()).then(|| key.clone().gt_eq(lit(least)).and(key.clone().lt_eq(lit(greatest)))))
}
