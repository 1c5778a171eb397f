//! Decoded columns in the light encodings that the cache holds, several times smaller than Arrow's own.
//!
//! The stored form is itself an Arrow array, so rows are sliced and filtered first and only the rest are unpacked.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::*;
use hydrofoil_conf::Result;
use hydrofoil_functions::vectorised;

use crate::loops::mapped;
use crate::operators::batch_of;

#[derive(Clone)]
pub(crate) struct Packed {
    pub stored: ArrayRef,
    encoding: Encoding,
}

#[derive(Clone)]
enum Encoding {
    Plain,
    /// In the narrowest unsigned type that holds them all.
    Offsets(Frame),
    /// A one-byte position in these values.
    Codes(ArrayRef),
}

/// A value is `base` plus its offset, wrapping. All lie from `min` to `max`, those under NULLs too.
#[derive(Clone)]
pub(crate) struct Frame {
    pub base: i64,
    pub min: i64,
    pub max: i64,
    data_type: DataType,
}

/// Integers, days, microseconds or unscaled decimals, with bounds that also hold under NULLs.
#[derive(Clone)]
pub(crate) struct Numbers {
    pub values: ScalarBuffer<i64>,
    pub nulls: Option<NullBuffer>,
    pub min: i64,
    pub max: i64,
}

/// A batch whose columns may still be packed.
pub(crate) struct PackedRows {
    pub columns: Vec<Packed>,
    pub count: usize,
}

/// Evaluates `$body` with `$values` as the slice of stored offsets or codes, and `$width` as their type.
macro_rules! with_offsets {
    ($stored:expr, |$values:ident: &[$width:ident]| $body:expr) => {
        with_offsets!($stored, $values, $width, $body, UInt8 UInt8Type u8, UInt16 UInt16Type u16, UInt32 UInt32Type u32, UInt64 UInt64Type u64)
    };
    ($stored:expr, $values:ident, $width:ident, $body:expr, $($variant:ident $arrow:ident $native:ty),*) => {
        match $stored.data_type() {
            $(datafusion::arrow::datatypes::DataType::$variant => {
                type $width = $native;
                let array = datafusion::arrow::array::AsArray::as_primitive::<datafusion::arrow::datatypes::$arrow>(&$stored);
                let $values: &[$width] = array.values();
                $body
            })*
            _ => unreachable!("offsets and codes are unsigned"),
        }
    };
}
pub(crate) use with_offsets;

impl Packed {
    pub fn plain(stored: ArrayRef) -> Self {
        Self { stored, encoding: Encoding::Plain }
    }

    /// `codes` are one-byte positions in `values`.
    pub fn coded(codes: ArrayRef, values: ArrayRef) -> Self {
        Self { stored: codes, encoding: Encoding::Codes(values) }
    }

    /// `value` has one row.
    pub fn constant(value: ArrayRef, rows: usize) -> Self {
        let nulls = value.is_null(0).then(|| NullBuffer::new_null(rows));
        Self::coded(Arc::new(UInt8Array::new(vec![0; rows].into(), nulls)), value)
    }

    pub fn new(array: ArrayRef) -> Self {
        let packed = match array.as_string_view_opt() {
            Some(strings) => codes(strings),
            None => words(&array).map(|mut values| {
                if let Some(nulls) = array.nulls() {
                    let filler = nulls.valid_indices().next().map_or(0, |row| values[row]);
                    (!nulls.inner()).set_indices().for_each(|row| values[row] = filler);
                }
                Self::narrowed(&values, array.nulls().cloned(), array.data_type().clone())
            }),
        };
        packed.unwrap_or_else(|| Self::plain(array))
    }

    /// Whatever lies under a NULL counts for the bounds.
    pub fn narrowed(values: &[i64], nulls: Option<NullBuffer>, data_type: DataType) -> Self {
        let (min, max) = extremes(values);
        let stored: ArrayRef = match max.abs_diff(min) {
            ..=0xFF => Arc::new(UInt8Array::new(mapped(values, move |value| (value - min) as u8).into(), nulls)),
            0x100..=0xFFFF => {
                Arc::new(UInt16Array::new(mapped(values, move |value| (value - min) as u16).into(), nulls))
            }
            0x1_0000..=0xFFFF_FFFF => {
                Arc::new(UInt32Array::new(mapped(values, move |value| (value - min) as u32).into(), nulls))
            }
            _ => return Self::of_numbers(Numbers { values: values.to_vec().into(), nulls, min, max }, data_type),
        };
        Self { stored, encoding: Encoding::Offsets(Frame { base: min, min, max, data_type }) }
    }

    pub fn of_numbers(Numbers { values, nulls, min, max }: Numbers, data_type: DataType) -> Self {
        let stored = Arc::new(UInt64Array::new(values.into_inner().into(), nulls));
        Self { stored, encoding: Encoding::Offsets(Frame { base: 0, min, max, data_type }) }
    }

    /// The same encoding, of other rows.
    pub fn with_stored(&self, stored: ArrayRef) -> Self {
        Self { stored, encoding: self.encoding.clone() }
    }

    pub fn take(&self, rows: &UInt32Array) -> Result<Self> {
        Ok(self.with_stored(take(&self.stored, rows, None)?))
    }

    /// The distinct values that the stored codes refer to.
    pub fn dictionary(&self) -> Option<&ArrayRef> {
        if let Encoding::Codes(values) = &self.encoding { Some(values) } else { None }
    }

    pub fn frame(&self) -> Option<&Frame> {
        if let Encoding::Offsets(frame) = &self.encoding { Some(frame) } else { None }
    }

    pub fn numbers(&self) -> Option<Numbers> {
        let nulls = self.stored.nulls().cloned();
        let (values, (min, max)) = match &self.encoding {
            Encoding::Offsets(frame) => (self.widened(|number| number).into(), (frame.min, frame.max)),
            Encoding::Codes(_) => return None,
            Encoding::Plain => {
                let values = words(&self.stored)?;
                let extremes = extremes(&values);
                (values.into(), extremes)
            }
        };
        Some(Numbers { values, nulls, min, max })
    }

    /// How many different [`Self::codes`] there can be.
    pub fn code_count(&self) -> Option<usize> {
        let values = match &self.encoding {
            Encoding::Plain => return None,
            Encoding::Offsets(frame) => usize::from(u16::try_from(frame.max.abs_diff(frame.min)).ok()?) + 1,
            Encoding::Codes(values) => values.len(),
        };
        Some(values + usize::from(self.stored.null_count() > 0))
    }

    /// Rows with the same code have the same value.
    pub fn codes(&self) -> Vec<u16> {
        let least = self.frame().map_or(0, |frame| frame.min.wrapping_sub(frame.base) as u16);
        let mut codes =
            with_offsets!(self.stored, |all: &[T]| mapped(all, move |code| (wide(code) as u16).wrapping_sub(least)));
        if let Some((nulls, count)) = self.stored.nulls().zip(self.code_count()) {
            (!nulls.inner()).set_indices().for_each(|row| codes[row] = (count - 1) as u16);
        }
        codes
    }

    pub fn unpack(self) -> Result<ArrayRef> {
        fn array<T: ArrowPrimitiveType>(packed: &Packed, frame: &Frame, value: impl Fn(i64) -> T::Native) -> ArrayRef {
            let array = PrimitiveArray::<T>::new(packed.widened(value).into(), packed.stored.nulls().cloned());
            Arc::new(array.with_data_type(frame.data_type.clone()))
        }
        Ok(match &self.encoding {
            Encoding::Plain => self.stored,
            Encoding::Codes(values) => take(values, &self.stored, None)?,
            Encoding::Offsets(frame) => match frame.data_type {
                DataType::Int8 => array::<Int8Type>(&self, frame, |number| number as i8),
                DataType::Int16 => array::<Int16Type>(&self, frame, |number| number as i16),
                DataType::Int32 => array::<Int32Type>(&self, frame, |number| number as i32),
                DataType::Date32 => array::<Date32Type>(&self, frame, |number| number as i32),
                DataType::Int64 => array::<Int64Type>(&self, frame, |number| number),
                DataType::Timestamp(..) => array::<TimestampMicrosecondType>(&self, frame, |number| number),
                _ => array::<Decimal128Type>(&self, frame, i128::from),
            },
        })
    }

    fn widened<V: ArrowNativeType>(&self, value: impl Fn(i64) -> V) -> Buffer {
        if let Some(words) = self.stored.as_primitive_opt::<UInt64Type>().filter(|_| size_of::<V>() == size_of::<u64>())
        {
            return words.values().inner().clone();
        }
        let base = self.frame().map_or(0, |frame| frame.base);
        Buffer::from_vec(with_offsets!(self.stored, |all: &[T]| mapped(all, move |offset| value(
            base.wrapping_add(wide(offset))
        ))))
    }
}

impl PackedRows {
    pub fn unpack(self, schema: &SchemaRef) -> Result<RecordBatch> {
        Ok(batch_of(schema, self.columns.into_iter().map(Packed::unpack).collect::<Result<_>>()?, self.count)?)
    }
}

impl From<RecordBatch> for PackedRows {
    fn from(batch: RecordBatch) -> Self {
        Self { count: batch.num_rows(), columns: batch.columns().iter().cloned().map(Packed::plain).collect() }
    }
}

#[inline(always)]
pub(crate) fn wide(offset: impl Into<u64>) -> i64 {
    offset.into() as i64
}

/// `None` for other types, and for decimals beyond 64 bits.
fn words(array: &ArrayRef) -> Option<Vec<i64>> {
    fn of<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &ArrayRef) -> Option<Vec<i64>> {
        Some(mapped(array.as_primitive::<T>().values(), Into::into))
    }
    match array.data_type() {
        DataType::Int8 => of::<Int8Type>(array),
        DataType::Int16 => of::<Int16Type>(array),
        DataType::Int32 => of::<Int32Type>(array),
        DataType::Date32 => of::<Date32Type>(array),
        DataType::Int64 => of::<Int64Type>(array),
        DataType::Timestamp(TimeUnit::Microsecond, _) => of::<TimestampMicrosecondType>(array),
        DataType::Decimal128(..) => {
            let decimals: &[i128] = array.as_primitive::<Decimal128Type>().values();
            let halves: &[i64] = array.as_primitive::<Decimal128Type>().values().inner().typed_data();
            let excess = |excess, &[low, high]: &[i64; 2]| excess | (high ^ (low >> 63));
            (vectorised!(halves.as_chunks().0.iter().fold(0, excess)) == 0)
                .then(|| mapped(decimals, |value| value as i64))
        }
        _ => None,
    }
}

fn extremes(values: &[i64]) -> (i64, i64) {
    let widen = |(min, max): (i64, i64), &value: &i64| (min.min(value), max.max(value));
    let first = values.first().copied().unwrap_or(0);
    vectorised!(values.iter().fold((first, first), widen))
}

/// Compares views, not text: short strings lie in their view, and equal long ones from a Parquet dictionary share one.
fn codes(array: &StringViewArray) -> Option<Packed> {
    const SLOTS: usize = 1024;
    let mut slots = [None::<u8>; SLOTS];
    let (mut distinct, mut first_rows) = (Vec::new(), Vec::new());
    let mut codes = vec![0; array.len()];
    for (row, &view) in array.views().iter().enumerate().filter(|(row, _)| array.is_valid(*row)) {
        let mixed = (view as u64 ^ ((view >> 64) as u64).rotate_left(29)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mut slot = (mixed >> (64 - SLOTS.ilog2())) as usize;
        codes[row] = loop {
            match slots[slot] {
                Some(code) if distinct[usize::from(code)] == view => break code,
                Some(_) => slot = (slot + 1) % SLOTS,
                None => {
                    slots[slot] = Some(u8::try_from(distinct.len()).ok()?);
                    distinct.push(view);
                    first_rows.push(row);
                }
            }
        };
    }
    let values = StringViewArray::from_iter_values(first_rows.into_iter().map(|row| array.value(row))).gc();
    let stored = Arc::new(UInt8Array::new(codes.into(), array.nulls().cloned()));
    (!values.is_empty()).then(|| Packed { stored, encoding: Encoding::Codes(Arc::new(values)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the stored type.
    fn round_trip(array: impl Array + 'static) -> DataType {
        let array: ArrayRef = Arc::new(array);
        let packed = Packed::new(Arc::clone(&array));
        assert_eq!(&packed.clone().unpack().unwrap(), &array);
        packed.stored.data_type().clone()
    }

    #[test]
    fn numbers_take_the_narrowest_width_that_holds_their_range() {
        assert_eq!(round_trip(Int32Array::from(vec![Some(-200), None, Some(55)])), DataType::UInt8);
        assert_eq!(round_trip(Date32Array::from(vec![i32::MAX - 256, i32::MAX])), DataType::UInt16);
        assert_eq!(round_trip(Int32Array::from(vec![i32::MIN, i32::MAX])), DataType::UInt32);
        assert_eq!(round_trip(Int64Array::from(vec![i64::MIN, i64::MIN + 0xFFFF_FFFF])), DataType::UInt32);
        assert_eq!(round_trip(Int64Array::from(vec![i64::MIN, i64::MAX])), DataType::UInt64);
        assert_eq!(
            round_trip(Decimal128Array::from(vec![-5, 70_000]).with_precision_and_scale(9, 2).unwrap()),
            DataType::UInt32
        );
        assert_eq!(round_trip(Decimal128Array::from(vec![1 << 64, (1 << 64) + 1])), DataType::Decimal128(38, 10));
        assert_eq!(round_trip(Decimal128Array::from(vec![1 << 63])), DataType::Decimal128(38, 10));
    }

    #[test]
    fn up_to_256_distinct_strings_become_codes() {
        let strings = |distinct: usize| {
            (0..1000usize).map(move |row| (row % 7 != 3 || row < 256).then(|| (row % distinct).to_string()))
        };
        assert_eq!(round_trip(strings(256).collect::<StringViewArray>()), DataType::UInt8);
        assert_eq!(round_trip(strings(257).collect::<StringViewArray>()), DataType::Utf8View);
        assert_eq!(
            round_trip(StringViewArray::from(vec![Some("longer than a view holds"), None, Some("")])),
            DataType::UInt8
        );
        assert_eq!(round_trip(StringViewArray::new_null(3)), DataType::Utf8View);
    }
}
