//! A column's streams as arrays, in the file's own types.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{
    Array, ArrayRef, BooleanArray, Decimal128Array, Int8Array, ListArray, MapArray, PrimitiveArray, StructArray,
    UInt32Array, new_null_array,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
    Time64MicrosecondType, TimestampMicrosecondType,
};
use hydrofoil_catalog::{OrcColumn, WriterClock, damaged_orc};
use hydrofoil_conf::{Error, Result};
use orc_rust::proto::stream::Kind as Stream;
use orc_rust::proto::r#type::Kind;

use super::runs::{Bits, ByteRuns, Integers, Sign, cut_short, wide_integers};
use super::stripe::Streams;
use super::text::{Dictionary, Strings};
use super::time::Timestamps;
use crate::scan::legacy_time::corrected;

pub(super) struct Decoder {
    data_type: DataType,
    /// The other streams, and those of nested columns, have nothing for a NULL.
    present: Option<Bits>,
    values: Values,
}

enum Values {
    Booleans(Bits),
    Bytes(ByteRuns),
    Integers(Integers),
    Dates(Integers, WriterClock),
    Floats(Bytes),
    Decimals {
        digits: Bytes,
        scales: Integers,
        precision: u8,
        scale: i8,
    },
    Timestamps(Timestamps),
    Strings(Strings),
    Dictionary(Dictionary),
    /// A struct has no lengths.
    Nested {
        lengths: Option<Integers>,
        children: Vec<Decoder>,
    },
}

impl Decoder {
    pub fn new(column: &OrcColumn, streams: &Streams) -> Result<Self> {
        let data = || streams.bytes(column, Stream::Data);
        let signed = |stream| streams.integers(column, stream, Sign::Zigzag);
        let nested = |lengths| {
            let children = column.children.iter().map(|child| Self::new(child, streams)).collect::<Result<_>>()?;
            Ok::<_, Error>(Values::Nested { lengths, children })
        };
        let values = match (column.kind, column.field.data_type()) {
            (_, &DataType::Decimal128(precision, scale)) => {
                Values::Decimals { digits: data()?, scales: signed(Stream::Secondary)?, precision, scale }
            }
            (Kind::Boolean, _) => Values::Booleans(Bits::new(data()?)),
            (Kind::Byte, _) => Values::Bytes(ByteRuns::new(data()?)),
            (Kind::Short | Kind::Int | Kind::Long, _) => Values::Integers(signed(Stream::Data)?),
            (Kind::Date, _) => {
                let clock = WriterClock { julian_dates: streams.tail.is_julian, ..WriterClock::default() };
                Values::Dates(signed(Stream::Data)?, clock)
            }
            (Kind::Float | Kind::Double, _) => Values::Floats(data()?),
            (Kind::Timestamp | Kind::TimestampInstant, _) => Values::Timestamps(Timestamps::new(column, streams)?),
            (Kind::String | Kind::Varchar | Kind::Char | Kind::Binary, _) => match streams.dictionary_size(column)? {
                Some(size) => Values::Dictionary(Dictionary::new(column, streams, size)?),
                None => Values::Strings(Strings::new(column, streams, Stream::Data)?),
            },
            (Kind::List | Kind::Map, _) => nested(Some(streams.integers(column, Stream::Length, Sign::Unsigned)?))?,
            (Kind::Struct, _) => nested(None)?,
            _ => return Err(Error::unsupported("ORC's uniontype is not supported; leave the column out")),
        };
        let present = Some(streams.bytes(column, Stream::Present)?).filter(|bytes| !bytes.is_empty()).map(Bits::new);
        Ok(Self { data_type: column.field.data_type().clone(), present, values })
    }

    pub fn next(&mut self, rows: usize) -> Result<ArrayRef> {
        let nulls = self.nulls(rows)?;
        spread(self.values(nulls.as_ref().map_or(rows, valid_count))?, nulls)
    }

    /// The distinct values, if the file lists them and one byte can number them.
    pub fn small_dictionary(&self) -> Option<ArrayRef> {
        let Values::Dictionary(dictionary) = &self.values else { return None };
        (1..=256).contains(&dictionary.values.len()).then(|| Arc::clone(&dictionary.values))
    }

    /// Instead of `next`: positions in the [`Self::small_dictionary`].
    pub fn codes(&mut self, rows: usize) -> Result<ArrayRef> {
        let nulls = self.nulls(rows)?;
        let Values::Dictionary(dictionary) = &mut self.values else { return Err(Error::internal("no dictionary")) };
        spread(dictionary.codes(nulls.as_ref().map_or(rows, valid_count))?, nulls)
    }

    fn nulls(&mut self, rows: usize) -> Result<Option<NullBuffer>> {
        let bits = self.present.as_mut().map(|present| present.take(rows)).transpose()?;
        Ok(bits.map(NullBuffer::new).filter(|nulls| nulls.null_count() > 0))
    }

    fn values(&mut self, count: usize) -> Result<ArrayRef> {
        Ok(match &mut self.values {
            Values::Booleans(bits) => Arc::new(BooleanArray::new(bits.take(count)?, None)),
            Values::Bytes(bytes) => {
                Arc::new(Int8Array::from_iter_values(bytes.take(count)?.into_iter().map(|byte| byte as i8)))
            }
            Values::Integers(integers) => match (&self.data_type, integers.take(count)?) {
                (DataType::Int16, values) => narrowed::<Int16Type>(&values, |value| value as i16)?,
                (DataType::Int32, values) => narrowed::<Int32Type>(&values, |value| value as i32)?,
                (DataType::Int64, values) => array::<Int64Type>(values),
                (DataType::Time64(_), values) => array::<Time64MicrosecondType>(values),
                (_, values) => array::<TimestampMicrosecondType>(values),
            },
            Values::Dates(days, clock) => {
                corrected(&narrowed::<Date32Type>(&days.take(count)?, |day| day as i32)?, clock, false)?
            }
            Values::Floats(bytes) if self.data_type == DataType::Float32 => {
                floats::<Float32Type, 4>(bytes, count, f32::from_le_bytes)?
            }
            Values::Floats(bytes) => floats::<Float64Type, 8>(bytes, count, f64::from_le_bytes)?,
            Values::Decimals { digits, scales, precision, scale } => {
                decimals(wide_integers(digits, count)?, &scales.take(count)?, *precision, *scale)?
            }
            Values::Timestamps(timestamps) => timestamps.take(count)?,
            Values::Strings(strings) => strings.take(count)?,
            Values::Dictionary(dictionary) => dictionary.take(count)?,
            Values::Nested { lengths, children } => nested(&self.data_type, lengths.as_mut(), children, count)?,
        })
    }
}

fn valid_count(nulls: &NullBuffer) -> usize {
    nulls.len() - nulls.null_count()
}

/// Puts one value in each row that is not NULL.
fn spread(values: ArrayRef, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
    let Some(nulls) = nulls else { return Ok(values) };
    if values.is_empty() {
        return Ok(new_null_array(values.data_type(), nulls.len()));
    }
    let mut positions = vec![0; nulls.len()];
    nulls.valid_indices().zip(0..).for_each(|(row, position)| positions[row] = position);
    Ok(take(&values, &UInt32Array::new(positions.into(), Some(nulls)), None)?)
}

fn nested(
    data_type: &DataType,
    lengths: Option<&mut Integers>,
    children: &mut [Decoder],
    count: usize,
) -> Result<ArrayRef> {
    let offsets = lengths.map(|lengths| lengths.offsets(count)).transpose()?;
    let entries = offsets.as_ref().map_or(count, |offsets| offsets[count] as usize);
    let mut arrays = children.iter_mut().map(|child| child.next(entries)).collect::<Result<Vec<_>>>()?;
    Ok(match (data_type, offsets.map(|offsets| OffsetBuffer::new(offsets.into()))) {
        (DataType::Struct(fields), _) => {
            Arc::new(StructArray::try_new_with_length(fields.clone(), arrays, None, count)?)
        }
        (DataType::List(item), Some(offsets)) => {
            Arc::new(ListArray::try_new(Arc::clone(item), offsets, arrays.swap_remove(0), None)?)
        }
        (DataType::Map(entry, _), Some(offsets)) if let DataType::Struct(pair) = entry.data_type() => {
            if arrays[0].null_count() > 0 {
                return Err(Error::unsupported(
                    "maps with a NULL key are not supported; rewrite the file without them",
                ));
            }
            let entries = StructArray::try_new(pair.clone(), arrays, None)?;
            Arc::new(MapArray::try_new(Arc::clone(entry), offsets, entries, None, false)?)
        }
        _ => return Err(Error::internal(format!("{data_type} is not nested"))),
    })
}

fn array<T: ArrowPrimitiveType>(values: Vec<T::Native>) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::new(values.into(), None))
}

fn narrowed<T: ArrowPrimitiveType<Native: Into<i64>>>(
    values: &[i64],
    narrow: impl Fn(i64) -> T::Native,
) -> Result<ArrayRef> {
    if values.iter().fold(0, |lost, &value| lost | (value ^ narrow(value).into())) != 0 {
        return Err(misfit());
    }
    Ok(array::<T>(values.iter().map(|&value| narrow(value)).collect()))
}

fn floats<T: ArrowPrimitiveType, const WIDTH: usize>(
    stream: &mut Bytes,
    count: usize,
    parse: impl Fn([u8; WIDTH]) -> T::Native,
) -> Result<ArrayRef> {
    if stream.len() / WIDTH < count {
        return Err(cut_short());
    }
    Ok(array::<T>(stream.split_to(count * WIDTH).as_chunks().0.iter().map(|bytes| parse(*bytes)).collect()))
}

/// Each value has a scale of its own, since Hive drops the zeros at the end.
fn decimals(mut values: Vec<i128>, scales: &[i64], precision: u8, scale: i8) -> Result<ArrayRef> {
    let beyond = 10u128.pow(precision.into());
    for (value, &own_scale) in values.iter_mut().zip(scales) {
        if own_scale != i64::from(scale) {
            *value = rescaled(*value, i64::from(scale).saturating_sub(own_scale)).ok_or_else(misfit)?;
        }
        if value.unsigned_abs() >= beyond {
            return Err(misfit());
        }
    }
    Ok(Arc::new(Decimal128Array::from(values).with_data_type(DataType::Decimal128(precision, scale))))
}

/// Rounds half away from zero.
fn rescaled(value: i128, more_digits: i64) -> Option<i128> {
    if let (Ok(small), digits @ 0..=18) = (i64::try_from(value), more_digits) {
        return Some(i128::from(small) * i128::from(10i64.pow(digits as u32)));
    }
    let factor = 10i128.checked_pow(more_digits.unsigned_abs().try_into().ok()?)?;
    if more_digits > 0 { value.checked_mul(factor) } else { Some(value / factor + value % factor / (factor / 2)) }
}

pub(super) fn misfit() -> Error {
    damaged_orc("a value does not fit its type")
}
