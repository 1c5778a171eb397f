//! A column of join or group keys in one of three physical forms, and its hashes.

use std::ops::Deref;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, ByteView};
use datafusion::arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::datatypes::*;
use hydrofoil_functions::vectorised;

pub(super) const LONGEST_INLINE_TEXT: u32 = 12;
/// As a view it is empty text with bytes that real empty text lacks.
const FILLER: u128 = 0xA5C3_9E17 << 32;

/// Under each NULL lies one unlikely value, so that NULLs hash and compare alike.
pub(crate) struct Key {
    pub values: KeyValues,
    /// Only if there are any.
    pub nulls: Option<NullBuffer>,
}

pub(crate) enum KeyValues {
    Words(ScalarBuffer<i64>),
    Wide(ScalarBuffer<u128>),
    Text { views: ScalarBuffer<u128>, buffers: Arc<[Buffer]> },
}

impl Key {
    pub fn supports(data_type: &DataType) -> bool {
        use DataType::*;
        is_ordered_word(data_type) || matches!(data_type, Float32 | Float64 | Decimal128(..) | Utf8View | BinaryView)
    }

    /// Of a type that is supported.
    pub fn of(array: &ArrayRef) -> Self {
        fn words<T: ArrowPrimitiveType>(array: &ArrayRef, word: impl Fn(T::Native) -> i64) -> KeyValues {
            let values = array.as_primitive::<T>().values();
            KeyValues::Words(super::mapped(values, word).into())
        }
        let text = |(views, buffers, _)| KeyValues::Text { views, buffers };
        let values = match array.data_type() {
            DataType::Boolean => KeyValues::Words(array.as_boolean().values().iter().map(i64::from).collect()),
            DataType::Int8 => words::<Int8Type>(array, i64::from),
            DataType::Int16 => words::<Int16Type>(array, i64::from),
            DataType::Int32 => words::<Int32Type>(array, i64::from),
            DataType::Date32 => words::<Date32Type>(array, i64::from),
            DataType::UInt8 => words::<UInt8Type>(array, i64::from),
            DataType::UInt16 => words::<UInt16Type>(array, i64::from),
            DataType::UInt32 => words::<UInt32Type>(array, i64::from),
            // Adding zero turns -0 into 0.
            DataType::Float32 => words::<Float32Type>(array, |value| (value + 0.0).to_bits().into()),
            DataType::Float64 => words::<Float64Type>(array, |value| (value + 0.0).to_bits() as i64),
            DataType::Decimal128(..) => {
                KeyValues::Wide(array.as_primitive::<Decimal128Type>().values().inner().clone().into())
            }
            DataType::Utf8View => text(array.as_string_view().clone().into_parts()),
            DataType::BinaryView => text(array.as_binary_view().clone().into_parts()),
            _ => {
                let data = array.to_data();
                KeyValues::Words(ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len()))
            }
        };
        let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0).cloned();
        Self { values: if let Some(nulls) = &nulls { values.with_fillers(nulls) } else { values }, nulls }
    }

    pub fn all(arrays: &[ArrayRef]) -> Vec<Self> {
        arrays.iter().map(Self::of).collect()
    }

    pub fn words(&self) -> Option<&[i64]> {
        if let KeyValues::Words(words) = &self.values { Some(words) } else { None }
    }

    pub fn is_valid(&self, row: usize) -> bool {
        self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
    }

    /// Whether a row that is not NULL has the value that lies under NULLs.
    pub fn has_filler(&self) -> bool {
        let fillers = match &self.values {
            KeyValues::Words(words) => vectorised!(words.iter().filter(|word| **word == FILLER as i64).count()),
            KeyValues::Wide(values) => values.iter().filter(|value| **value == FILLER).count(),
            KeyValues::Text { .. } => return false,
        };
        fillers > self.nulls.as_ref().map_or(0, NullBuffer::null_count)
    }

    /// The least and the greatest word. The first is the greater if there is none.
    pub fn extremes(&self) -> Option<(i64, i64)> {
        let words = self.words()?;
        let widen = |(min, max): (i64, i64), word: i64| (min.min(word), max.max(word));
        Some(match &self.nulls {
            None => vectorised!(words.iter().copied().fold((i64::MAX, i64::MIN), widen)),
            Some(nulls) => nulls.valid_indices().map(|row| words[row]).fold((i64::MAX, i64::MIN), widen),
        })
    }
}

impl KeyValues {
    fn with_fillers(self, nulls: &NullBuffer) -> Self {
        fn filled<T: ArrowNativeType>(values: &[T], nulls: &NullBuffer, filler: T) -> ScalarBuffer<T> {
            let mut values = values.to_vec();
            (!nulls.inner()).set_indices().for_each(|row| values[row] = filler);
            values.into()
        }
        match self {
            Self::Words(words) => Self::Words(filled(&words, nulls, FILLER as i64)),
            Self::Wide(values) => Self::Wide(filled(&values, nulls, FILLER)),
            Self::Text { views, buffers } => Self::Text { views: filled(&views, nulls, FILLER), buffers },
        }
    }
}

/// Whether words sort as the values do, and are the numbers that statistics hold.
pub(crate) fn is_ordered_word(data_type: &DataType) -> bool {
    use DataType::*;
    const MICROSECOND: TimeUnit = TimeUnit::Microsecond;
    data_type.is_signed_integer()
        || matches!(
            data_type,
            Boolean | UInt8 | UInt16 | UInt32 | Date32 | Timestamp(MICROSECOND, _) | Time64(MICROSECOND)
        )
}

/// The bytes of a view that is not inline.
#[inline(always)]
pub(super) fn long_text<B: Deref<Target = [u8]>>(view: u128, buffers: &[B]) -> &[u8] {
    let ByteView { length, buffer_index, offset, .. } = view.into();
    &buffers[buffer_index as usize][offset as usize..][..length as usize]
}

pub(crate) fn hashes(keys: &[Key], rows: usize) -> Vec<u64> {
    let mut hashes = vec![0; rows];
    let wide = |hash: u64, value: u128| mix(mix(hash, value as u64), (value >> 64) as u64);
    for key in keys {
        match &key.values {
            KeyValues::Words(words) => {
                hashes.iter_mut().zip(words).for_each(|(hash, &word)| *hash = mix(*hash, word as u64));
            }
            KeyValues::Wide(values) => {
                hashes.iter_mut().zip(values).for_each(|(hash, &value)| *hash = wide(*hash, value));
            }
            KeyValues::Text { views, buffers } => {
                let buffers: Vec<&[u8]> = buffers.iter().map(Buffer::as_slice).collect();
                for (hash, &view) in hashes.iter_mut().zip(views) {
                    *hash = match view as u32 {
                        ..=LONGEST_INLINE_TEXT => wide(*hash, view),
                        _ => mix_bytes(*hash, long_text(view, &buffers)),
                    };
                }
            }
        }
    }
    hashes
}

/// The hash of a key of one word is `mix(0, word)`.
#[inline(always)]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash.rotate_left(27) ^ word ^ 0x243F_6A88_85A3_08D3) * 0x9E37_79B9_7F4A_7C15;
    product as u64 ^ (product >> 64) as u64
}

#[inline(always)]
fn mix_bytes(hash: u64, bytes: &[u8]) -> u64 {
    use std::hash::{BuildHasher, Hasher};
    let mut hasher = foldhash::fast::FixedState::with_seed(hash).build_hasher();
    hasher.write(bytes);
    mix(hasher.finish(), bytes.len() as u64)
}
