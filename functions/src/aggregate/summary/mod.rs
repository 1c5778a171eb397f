//! Aggregates that give a summary of their values as bytes, which merge into the summary of all the values.
//!
//! Views store these bytes, so their layouts and hashes change only with [`crate::rollup::STATE_VERSION`].
//! Only [`Summary::Moments`] depends on the order of the values, in the last digits of its floats.

mod accumulator;
mod bitmap;
mod distinct;
mod moments;
mod quantiles;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};

use self::accumulator::{Groups, OneGroup};
pub(crate) use self::distinct::{Hashes, ValueSet};
pub(crate) use self::moments::Moments;
pub(crate) use self::quantiles::quantile;
use self::quantiles::{ExactBuckets, RoundedBuckets};
use crate::type_name;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Summary {
    /// Of doubles: the count, the mean and the sum of squared deviations.
    Moments,
    /// Every distinct value.
    ValueSet,
    /// At most 16 KiB, from which the number of distinct values is estimated.
    Hashes,
    /// Of doubles: every distinct value with its count.
    ValueCounts,
    /// Of doubles: a count for each run of values that lie within 0.4% of one another.
    Histogram,
    /// A BITMAP. It can only be merged.
    Bitmap,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    Collect,
    /// Gives NULL in place of a summary of over a mebibyte.
    CollectCapped,
    /// Takes summaries. If they can be capped, one NULL makes the result NULL.
    Merge,
}

impl Step {
    pub(crate) const ALL: [Self; 3] = [Self::Collect, Self::CollectCapped, Self::Merge];
}

impl Summary {
    pub(crate) const ALL: [Self; 6] =
        [Self::Moments, Self::ValueSet, Self::Hashes, Self::ValueCounts, Self::Histogram, Self::Bitmap];

    pub fn function(self, step: Step) -> Arc<AggregateUDF> {
        let summary = match self {
            Self::Moments => "moments",
            Self::ValueSet => "value_set",
            Self::Hashes => "distinct_sketch",
            Self::ValueCounts => "value_counts",
            Self::Histogram => "histogram",
            Self::Bitmap => "bitmap",
        };
        let name = match step {
            Step::Collect => summary.to_owned(),
            Step::CollectCapped => format!("capped_{summary}"),
            Step::Merge => format!("merged_{summary}"),
        };
        Arc::new(Summarize { summary: self, step, name, signature: Signature::any(1, Volatility::Immutable) }.into())
    }

    pub fn of(function: &AggregateUDF) -> Option<(Self, Step)> {
        function.inner().downcast_ref::<Summarize>().map(|function| (function.summary, function.step))
    }

    /// Merges summaries outside a plan. `groups` has the group of each, and the result a value for each group.
    pub fn merge_groups(self, summaries: ArrayRef, groups: &[usize], group_count: usize) -> Result<ArrayRef> {
        let mut merged = self.groups(Step::Merge);
        merged.merge_batch(&[summaries], groups, group_count)?;
        merged.evaluate(EmitTo::All)
    }

    fn groups(self, step: Step) -> Box<dyn GroupsAccumulator> {
        match self {
            Self::Moments => Groups::<Moments>::boxed(self, step),
            Self::ValueSet => Groups::<ValueSet>::boxed(self, step),
            Self::Hashes => Groups::<Hashes>::boxed(self, step),
            Self::ValueCounts => Groups::<ExactBuckets>::boxed(self, step),
            Self::Histogram => Groups::<RoundedBuckets>::boxed(self, step),
            Self::Bitmap => Groups::<bitmap::Bitmap>::boxed(self, step),
        }
    }

    /// Whether it can be as large as the values themselves.
    pub fn is_unbounded(self) -> bool {
        matches!(self, Self::ValueSet | Self::ValueCounts)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Summarize {
    summary: Summary,
    step: Step,
    name: String,
    signature: Signature,
}

impl AggregateUDFImpl for Summarize {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        use DataType::*;
        let is_taken = match (self.step, self.summary, &types[0]) {
            (Step::Merge, _, input) => *input == BinaryView,
            (_, Summary::Bitmap, _) => false,
            (_, Summary::ValueSet | Summary::Hashes, input) => {
                input.is_signed_integer()
                    || matches!(input, Boolean | Decimal128(..) | Date32 | Timestamp(..) | Utf8View | BinaryView)
            }
            (.., input) => *input == Float64,
        };
        if is_taken { Ok(BinaryView) } else { plan_err!("{} cannot take {}", self.name, type_name(&types[0])) }
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new(format_state_name(args.name, "summary"), DataType::BinaryView, true))])
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneGroup::new(self.summary.groups(self.step))))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(self.summary.groups(self.step))
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }
}

#[derive(Clone, Copy)]
enum Value<'a> {
    /// An integer, a boolean, an unscaled decimal, or a count of days or microseconds.
    Whole(i128),
    Float(f64),
    Bytes(&'a [u8]),
}

trait Summarizer: Default + Send + Sync + 'static {
    fn add(&mut self, value: Value);
    /// `None` if the bytes are not such a summary.
    fn merge(&mut self, bytes: &[u8]) -> Option<()>;
    fn write(&self, bytes: &mut Vec<u8>);
    /// At least about the bytes that it would write, whatever the order of its values. It is found in constant time.
    fn weight(&self) -> usize;
}

fn write_number(mut number: u128, bytes: &mut Vec<u8>) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

/// Seven bits in each byte, lowest first.
fn read_number(bytes: &mut &[u8]) -> Option<u128> {
    let length = bytes.iter().take(19).position(|byte| *byte < 0x80)? + 1;
    Some(bytes.split_off(..length)?.iter().rev().fold(0, |number, byte| number << 7 | u128::from(byte & 0x7f)))
}

fn read_float(bytes: &mut &[u8]) -> Option<f64> {
    Some(f64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?))
}
