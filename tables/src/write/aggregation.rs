//! Merges the values that each key of an aggregate table has in one column.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Float64Array, UInt32Array, make_comparator};
use datafusion::arrow::compute::{CastOptions, SortOptions, cast, cast_with_options, take};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::aggregate::Summary;
use hydrofoil_storage::{Aggregation, Column};

/// For each key, the rows of its values that are not NULL, oldest first.
#[derive(Default)]
pub(super) struct Members {
    rows: Vec<u32>,
    ends: Vec<usize>,
}

impl Members {
    pub fn push(&mut self, rows: impl Iterator<Item = u32>) {
        self.rows.extend(rows);
        self.ends.push(self.rows.len());
    }

    fn each(&self) -> impl Iterator<Item = &[u32]> {
        self.ends.iter().scan(0, |start, &end| Some(&self.rows[std::mem::replace(start, end)..end]))
    }
}

/// One value for each key.
pub(super) fn aggregated(
    column: &Column,
    aggregation: Aggregation,
    values: &ArrayRef,
    members: &Members,
) -> Result<ArrayRef> {
    let chosen: UInt32Array = match aggregation {
        Aggregation::Sum => {
            let (name, column_type) = (&column.name, &column.column_type);
            let overflow =
                || Error::invalid(format!("the SUM of column `{name}` overflows {column_type}; give it a wider type"));
            return sums(values, members)?.ok_or_else(overflow);
        }
        Aggregation::BitmapUnion | Aggregation::HllUnion => {
            let summary = if aggregation == Aggregation::HllUnion { Summary::Hashes } else { Summary::Bitmap };
            let keys = members.each().enumerate().flat_map(|(key, rows)| std::iter::repeat_n(key, rows.len()));
            let sets = take(values, &UInt32Array::from(members.rows.clone()), None)?;
            return Ok(summary.merge_groups(sets, &Vec::from_iter(keys), members.ends.len())?);
        }
        Aggregation::Replace | Aggregation::ReplaceIfNotNull => {
            members.each().map(|rows| rows.last().copied()).collect()
        }
        Aggregation::Min | Aggregation::Max => {
            let options = SortOptions { descending: aggregation == Aggregation::Max, ..SortOptions::default() };
            let compare = make_comparator(values, values, options)?;
            let first =
                |rows: &[u32]| rows.iter().copied().min_by(|left, right| compare(*left as usize, *right as usize));
            members.each().map(first).collect()
        }
    };
    Ok(take(values, &chosen, None)?)
}

/// `None` if one does not fit the values' type.
fn sums(values: &ArrayRef, members: &Members) -> Result<Option<ArrayRef>> {
    let own_type = values.data_type();
    if own_type.is_floating() {
        let doubles = cast(values, &DataType::Float64)?;
        let doubles = doubles.as_primitive::<Float64Type>().values();
        let greatest = if *own_type == DataType::Float32 { f32::MAX.into() } else { f64::MAX };
        let sum = |rows: &[u32]| {
            let terms = rows.iter().map(|&row| doubles[row as usize]);
            let sum = terms.clone().reduce(|sum, term| sum + term);
            let has_overflowed = sum.is_some_and(|sum| sum.abs() > greatest) && terms.into_iter().all(f64::is_finite);
            (!has_overflowed).then_some(sum)
        };
        let sums: Option<Float64Array> = members.each().map(sum).collect();
        return Ok(sums.map(|sums| cast(&sums, own_type)).transpose()?);
    }

    let (precision, scale) =
        if let DataType::Decimal128(precision, scale) = own_type { (*precision, *scale) } else { (38, 0) };
    let whole = cast(values, &DataType::Decimal128(precision, scale))?;
    let whole = whole.as_primitive::<Decimal128Type>().values();
    let sum = |rows: &[u32]| match rows {
        [] => Some(None),
        _ => rows.iter().try_fold(0i128, |sum, &row| sum.checked_add(whole[row as usize])).map(Some),
    };
    let Some(sums) = members.each().map(sum).collect::<Option<Decimal128Array>>() else { return Ok(None) };
    let sums = sums.with_precision_and_scale(precision, scale)?;
    let exactly = CastOptions { safe: false, ..CastOptions::default() };
    Ok(sums.validate_decimal_precision(precision).and_then(|()| cast_with_options(&sums, own_type, &exactly)).ok())
}
