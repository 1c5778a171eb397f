//! Rows, written straight from Arrow arrays.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
    Time64MicrosecondType, TimeUnit, TimestampMicrosecondType, UInt64Type,
};
use bytes::BufMut;
use chrono::{Datelike, NaiveDateTime, NaiveTime, Timelike};
use hydrofoil_conf::{Error, Result};
use hydrofoil_session::text;
use mysql_common::io::BufMutExt;

/// `COM_QUERY` is answered in text, and `COM_STMT_EXECUTE` in binary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RowFormat {
    Text,
    Binary,
}

type ValueWriter<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<()> + 'a>;

pub(super) struct RowEncoder<'a> {
    format: RowFormat,
    columns: Vec<(Option<NullBuffer>, ValueWriter<'a>)>,
}

impl<'a> RowEncoder<'a> {
    pub fn new(batch: &'a RecordBatch, format: RowFormat) -> Result<Self> {
        let columns = batch.columns().iter().map(|array| {
            let writer = match format {
                RowFormat::Text => text_writer(array.as_ref()),
                RowFormat::Binary => binary_writer(array.as_ref())?,
            };
            Ok((array.logical_nulls(), writer))
        });
        Ok(Self { format, columns: columns.collect::<Result<_>>()? })
    }

    /// `out` must be empty.
    pub fn write(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        const NULL_AS_TEXT: u8 = 0xfb;
        // A binary row opens with a zero byte, then a bitmap of NULLs whose first two bits are unused.
        const FIRST_NULL_BIT: usize = 10;
        if self.format == RowFormat::Binary {
            out.resize((FIRST_NULL_BIT + self.columns.len()).div_ceil(8), 0);
        }
        for (bit, (nulls, write_value)) in (FIRST_NULL_BIT..).zip(&self.columns) {
            match (nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)), self.format) {
                (false, _) => write_value(row, out)?,
                (true, RowFormat::Text) => out.push(NULL_AS_TEXT),
                (true, RowFormat::Binary) => out[bit / 8] |= 1 << (bit % 8),
            }
        }
        Ok(())
    }
}

fn text_writer(array: &dyn Array) -> ValueWriter<'_> {
    Box::new(move |row, out| {
        let start = out.len();
        out.push(0);
        text::write_value(array, row, out);
        fill_in_length(out, start);
        Ok(())
    })
}

/// `out[start]` was left free for the length of all that follows it. Only a long value has to be moved.
fn fill_in_length(out: &mut Vec<u8>, start: usize) {
    let end = out.len();
    match u8::try_from(end - start - 1) {
        Ok(length @ ..=250) => out[start] = length,
        _ => {
            out.put_lenenc_int((end - start - 1) as u64);
            let width = out.len() - end;
            out[start] = out.remove(end);
            out[start + 1..].rotate_right(width - 1);
        }
    }
}

/// Must agree with the column types in `column.rs`.
fn binary_writer(array: &dyn Array) -> Result<ValueWriter<'_>> {
    Ok(match array.data_type() {
        DataType::Boolean => {
            let array = array.as_boolean();
            Box::new(|row, out| {
                out.push(array.value(row).into());
                Ok(())
            })
        }
        DataType::Int8 => number_writer::<Int8Type, _>(array, i8::to_le_bytes),
        DataType::Int16 => number_writer::<Int16Type, _>(array, i16::to_le_bytes),
        DataType::Int32 => number_writer::<Int32Type, _>(array, i32::to_le_bytes),
        DataType::Int64 => number_writer::<Int64Type, _>(array, i64::to_le_bytes),
        DataType::UInt64 => number_writer::<UInt64Type, _>(array, u64::to_le_bytes),
        DataType::Float32 => number_writer::<Float32Type, _>(array, f32::to_le_bytes),
        DataType::Float64 => number_writer::<Float64Type, _>(array, f64::to_le_bytes),
        DataType::Date32 => {
            let array = array.as_primitive::<Date32Type>();
            Box::new(|row, out| write_date_time(array.value_as_datetime(row), out))
        }
        DataType::Timestamp(TimeUnit::Microsecond, Some(zone)) => {
            let (array, zone) = (array.as_primitive::<TimestampMicrosecondType>(), zone.parse()?);
            Box::new(move |row, out| {
                write_date_time(array.value_as_datetime_with_tz(row, zone).map(|at| at.naive_local()), out)
            })
        }
        DataType::Timestamp(TimeUnit::Microsecond, None) => {
            let array = array.as_primitive::<TimestampMicrosecondType>();
            Box::new(|row, out| write_date_time(array.value_as_datetime(row), out))
        }
        DataType::Time64(TimeUnit::Microsecond) => {
            let array = array.as_primitive::<Time64MicrosecondType>();
            Box::new(|row, out| {
                write_time(array.value(row), out);
                Ok(())
            })
        }
        other @ (DataType::Timestamp(..) | DataType::Time64(_)) => {
            return Err(Error::internal(format!("a result column has type {other}")));
        }
        _ => text_writer(array),
    })
}

fn number_writer<'a, T: ArrowPrimitiveType, const N: usize>(
    array: &'a dyn Array,
    to_bytes: impl Fn(T::Native) -> [u8; N] + 'a,
) -> ValueWriter<'a> {
    let values = array.as_primitive::<T>().values();
    Box::new(move |row, out| {
        out.put_slice(&to_bytes(values[row]));
        Ok(())
    })
}

fn write_date_time(value: Option<NaiveDateTime>, out: &mut Vec<u8>) -> Result<()> {
    let value = value.filter(|value| (0..=9999).contains(&value.year())).ok_or_else(|| {
        Error::invalid("a date outside the years 0 to 9999 does not fit the binary protocol; cast it to VARCHAR")
    })?;
    let has_time = value.time() != NaiveTime::MIN;
    out.put_u8(if has_time { 11 } else { 4 });
    out.put_u16_le(value.year() as u16);
    out.put_slice(&[value.month() as u8, value.day() as u8]);
    if has_time {
        out.put_slice(&[value.hour() as u8, value.minute() as u8, value.second() as u8]);
        out.put_u32_le(value.nanosecond() / 1000);
    }
    Ok(())
}

/// A TIME is a signed length of time, which may exceed a day.
fn write_time(microseconds: i64, out: &mut Vec<u8>) {
    let (seconds, fraction) = (microseconds.unsigned_abs() / 1_000_000, microseconds.unsigned_abs() % 1_000_000);
    out.put_slice(&[12, u8::from(microseconds < 0)]);
    out.put_u32_le((seconds / 86_400) as u32);
    out.put_slice(&[(seconds / 3600 % 24) as u8, (seconds / 60 % 60) as u8, (seconds % 60) as u8]);
    out.put_u32_le(fraction as u32);
}
