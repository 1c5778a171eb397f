//! Reads results off the summaries that [`crate::aggregate::Summary`] makes.

use arrow::array::{ArrayRef, ArrowPrimitiveType, AsArray};
use arrow::datatypes::DataType::{Float64, Int64};
use arrow::datatypes::{Float64Type, Int64Type};
use datafusion::common::Result;

use super::kernel::Arguments;
use crate::aggregate::summary::{self, Hashes, Moments, ValueSet};

function!(population_variance, |_| Float64, |args| read::<Float64Type>(args, |bytes| Moments::variance(bytes, false)));
function!(sample_variance, |_| Float64, |args| read::<Float64Type>(args, |bytes| Moments::variance(bytes, true)));
function!(population_deviation, |_| Float64, |args| deviation(args, false));
function!(sample_deviation, |_| Float64, |args| deviation(args, true));
function!(value_set_size, |_| Int64, |args| read::<Int64Type>(args, ValueSet::count));
function!(distinct_estimate, |_| Int64, |args| read::<Int64Type>(args, |bytes| Some(Hashes::estimate(bytes))));

// (value counts or histogram, a constant from 0 to 1)
function!(quantile, |_| Float64, |args| {
    let fraction = args.doubles(1)?.at(0);
    read::<Float64Type>(args, |bytes| summary::quantile(bytes, |count| fraction * (count - 1.0)))
});

// The same, without interpolation: the first value that has more than that share at or below it.
function!(quantile_above, |_| Float64, |args| {
    let fraction = args.doubles(1)?.at(0);
    read::<Float64Type>(args, |bytes| summary::quantile(bytes, |count| (fraction * count).floor()))
});

fn deviation(args: &Arguments, is_sample: bool) -> Result<ArrayRef> {
    read::<Float64Type>(args, |bytes| Moments::variance(bytes, is_sample).map(f64::sqrt))
}

fn read<T: ArrowPrimitiveType>(args: &Arguments, read: impl Fn(&[u8]) -> Option<T::Native>) -> Result<ArrayRef> {
    let (summaries, mask) = (args.arrays[0].as_binary_view(), args.row_mask(0));
    args.map::<T>(|row| Ok(read(summaries.value(row & mask))))
}
