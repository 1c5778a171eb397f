//! Decoded columns in the light encodings that the cache holds, several times smaller than Arrow's own.
//!
//! The stored form is itself an Arrow array, so rows are sliced and filtered first and only the rest are unpacked.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray, StringViewArray, UInt8Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Int32Type, Int64Type, UInt8Type, UInt16Type, UInt32Type,
};
use hydrofoil_conf::Result;

#[derive(Clone)]
pub(super) struct Packed {
    pub stored: ArrayRef,
    encoding: Encoding,
}

#[derive(Clone)]
enum Encoding {
    Plain,
    /// Each value less `base`, in the narrowest unsigned type that holds them all.
    Offsets {
        base: i64,
        data_type: DataType,
    },
    /// A one-byte position in these values.
    Codes(ArrayRef),
}

impl Packed {
    pub fn plain(stored: ArrayRef) -> Self {
        Self { stored, encoding: Encoding::Plain }
    }

    /// `codes` are one-byte positions in `values`.
    pub fn coded(codes: ArrayRef, values: ArrayRef) -> Self {
        Self { stored: codes, encoding: Encoding::Codes(values) }
    }

    pub fn new(array: ArrayRef) -> Self {
        let packed = match array.data_type() {
            DataType::Int32 => offsets(array.as_primitive::<Int32Type>(), i64::from),
            DataType::Date32 => offsets(array.as_primitive::<Date32Type>(), i64::from),
            DataType::Int64 => offsets(array.as_primitive::<Int64Type>(), |value| value),
            DataType::Decimal128(..) => {
                let decimals = array.as_primitive::<Decimal128Type>();
                let excess = decimals
                    .values()
                    .iter()
                    .fold(0, |excess, &value| excess | ((value >> 64) as i64 ^ (value as i64 >> 63)));
                (excess == 0).then(|| offsets(decimals, |value| value as i64)).flatten()
            }
            DataType::Utf8View => codes(array.as_string_view()),
            _ => None,
        };
        packed.unwrap_or_else(|| Self::plain(array))
    }

    /// The same encoding, of other rows.
    pub fn with_stored(&self, stored: ArrayRef) -> Self {
        Self { stored, encoding: self.encoding.clone() }
    }

    /// The distinct values that the stored codes refer to.
    pub fn dictionary(&self) -> Option<&ArrayRef> {
        if let Encoding::Codes(values) = &self.encoding { Some(values) } else { None }
    }

    pub fn unpack(self) -> Result<ArrayRef> {
        let stored = self.stored.as_ref();
        Ok(match self.encoding {
            Encoding::Plain => self.stored,
            Encoding::Codes(values) => take(&values, stored, None)?,
            Encoding::Offsets { base, data_type } => match data_type {
                DataType::Int32 => {
                    widened::<Int32Type>(stored, data_type, |offset| (base as i32).wrapping_add(offset as i32))
                }
                DataType::Date32 => {
                    widened::<Date32Type>(stored, data_type, |offset| (base as i32).wrapping_add(offset as i32))
                }
                DataType::Int64 => widened::<Int64Type>(stored, data_type, |offset| base.wrapping_add(offset.into())),
                _ => widened::<Decimal128Type>(stored, data_type, |offset| base.wrapping_add(offset.into()).into()),
            },
        })
    }
}

fn offsets<T: ArrowPrimitiveType>(array: &PrimitiveArray<T>, number: impl Fn(T::Native) -> i64) -> Option<Packed> {
    let extremes = |(min, max): (i64, i64), &value: &T::Native| (min.min(number(value)), max.max(number(value)));
    let (base, max) = array.values().iter().fold((i64::MAX, i64::MIN), extremes);
    let offset = |value| number(value).wrapping_sub(base);
    let stored: ArrayRef = match max.checked_sub(base)? {
        0..=0xFF => Arc::new(array.unary::<_, UInt8Type>(|value| offset(value) as u8)),
        0x100..=0xFFFF => Arc::new(array.unary::<_, UInt16Type>(|value| offset(value) as u16)),
        0x1_0000..=0xFFFF_FFFF if size_of::<T::Native>() > 4 => {
            Arc::new(array.unary::<_, UInt32Type>(|value| offset(value) as u32))
        }
        _ => return None,
    };
    Some(Packed { stored, encoding: Encoding::Offsets { base, data_type: array.data_type().clone() } })
}

fn widened<T: ArrowPrimitiveType>(
    stored: &dyn Array,
    data_type: DataType,
    value: impl Fn(u32) -> T::Native,
) -> ArrayRef {
    let array: PrimitiveArray<T> = match stored.data_type() {
        DataType::UInt8 => stored.as_primitive::<UInt8Type>().unary(|offset| value(offset.into())),
        DataType::UInt16 => stored.as_primitive::<UInt16Type>().unary(|offset| value(offset.into())),
        _ => stored.as_primitive::<UInt32Type>().unary(value),
    };
    Arc::new(array.with_data_type(data_type))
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
    use datafusion::arrow::array::{Date32Array, Decimal128Array, Int32Array, Int64Array};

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
        assert_eq!(round_trip(Int32Array::from(vec![i32::MIN, i32::MAX])), DataType::Int32);
        assert_eq!(round_trip(Int64Array::from(vec![i64::MIN, i64::MIN + 0xFFFF_FFFF])), DataType::UInt32);
        assert_eq!(round_trip(Int64Array::from(vec![i64::MIN, i64::MAX])), DataType::Int64);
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
