//! Rows as JSON. Each column is written in one loop for its type, and the texts are then dealt into rows.

use std::ops::Range;

use arrow::array::timezone::Tz;
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::*;
use base64::prelude::*;
use chrono::{DateTime, Offset, TimeZone};
use hydrofoil_conf::{Error, Result};
use hydrofoil_session::text::{write_date, write_decimal, write_integer, write_time};

use super::signature::Signature;

const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;
/// The texts of one step should stay in the processor's cache.
const STEP_BYTES: usize = 128 << 10;

pub(super) struct RowEncoder {
    signatures: Vec<Signature>,
    texts: Vec<Texts>,
    /// It starts small, as rows may be very wide.
    step_rows: usize,
}

/// A batch, and how much of it has been written.
pub(super) struct Cursor {
    columns: Vec<Box<dyn Values>>,
    unwritten: Range<usize>,
}

/// Values back to back, each followed by a comma.
#[derive(Default)]
struct Texts {
    bytes: Vec<u8>,
    /// Starts with 0.
    offsets: Vec<usize>,
}

trait Values: Send {
    fn write(&self, row: usize, out: &mut Vec<u8>);

    fn write_all(&self, rows: Range<usize>, Texts { bytes, offsets }: &mut Texts) {
        bytes.clear();
        offsets.clear();
        offsets.push(0);
        for row in rows {
            self.write(row, bytes);
            bytes.push(b',');
            offsets.push(bytes.len());
        }
    }
}

struct Nullable<F>(Option<NullBuffer>, F);

impl<F: Fn(usize, &mut Vec<u8>) + Send> Values for Nullable<F> {
    #[inline]
    fn write(&self, row: usize, out: &mut Vec<u8>) {
        match &self.0 {
            Some(nulls) if nulls.is_null(row) => out.extend_from_slice(b"null"),
            _ => self.1(row, out),
        }
    }
}

impl RowEncoder {
    pub fn new(signatures: Vec<Signature>) -> Self {
        Self { texts: signatures.iter().map(|_| Texts::default()).collect(), signatures, step_rows: 8 }
    }

    pub fn open(&self, batch: &RecordBatch) -> Result<Cursor> {
        let columns = batch.columns().iter().zip(&self.signatures).map(|(array, signature)| values(array, signature));
        Ok(Cursor { columns: columns.collect::<Result<_>>()?, unwritten: 0..batch.num_rows() })
    }

    /// Appends the next few rows, of which there must be one, each with a comma after it.
    pub fn write_some(&mut self, cursor: &mut Cursor, out: &mut Vec<u8>) {
        let (first, count) = (cursor.unwritten.start, cursor.unwritten.len().min(self.step_rows));
        cursor.unwritten.start += count;
        for (column, texts) in cursor.columns.iter().zip(&mut self.texts) {
            column.write_all(first..first + count, texts);
        }
        let bytes = self.texts.iter().map(|texts| texts.bytes.len()).sum::<usize>() + 2 * count;
        out.reserve(bytes);
        for row in 0..count {
            out.push(b'[');
            for Texts { bytes, offsets } in &self.texts {
                out.extend_from_slice(&bytes[offsets[row]..offsets[row + 1]]);
            }
            close(b']', out);
            out.push(b',');
        }
        self.step_rows = (STEP_BYTES * count / bytes).clamp(1, (8 * self.step_rows).min(STEP_BYTES));
    }
}

impl Cursor {
    pub fn has_rows(&self) -> bool {
        !self.unwritten.is_empty()
    }
}

fn values(array: &ArrayRef, signature: &Signature) -> Result<Box<dyn Values>> {
    let child = |array: &ArrayRef, index| {
        let unknown = || Error::internal(format!("a result's type does not describe its {}", array.data_type()));
        values(array, signature.child(index).ok_or_else(unknown)?)
    };
    let precision = signature.precision();
    Ok(match array.data_type() {
        DataType::Null => each(array, |_, _| {}),
        DataType::Boolean => {
            let flags = array.as_boolean().values().clone();
            each(array, move |row, out| out.extend_from_slice(if flags.value(row) { b"true" } else { b"false" }))
        }
        DataType::Int8 => primitive::<Int8Type>(array, write_integer),
        DataType::Int16 => primitive::<Int16Type>(array, write_integer),
        DataType::Int32 => primitive::<Int32Type>(array, write_integer),
        DataType::Int64 => primitive::<Int64Type>(array, write_integer),
        DataType::UInt64 => primitive::<UInt64Type>(array, write_integer),
        DataType::Float32 => primitive::<Float32Type>(array, write_float),
        DataType::Float64 => primitive::<Float64Type>(array, write_float),
        &DataType::Decimal128(_, scale @ 0..) => primitive::<Decimal128Type>(array, move |unscaled, out| {
            quoted(out, |out| write_decimal(unscaled, scale as usize, out));
        }),
        DataType::Date32 => primitive::<Date32Type>(array, |days, out| quoted(out, |out| write_date(days, out))),
        DataType::Time64(TimeUnit::Microsecond) => primitive::<Time64MicrosecondType>(array, move |micros, out| {
            let rounded = round(micros, precision);
            let rounded = if micros < MICROS_PER_DAY { rounded % MICROS_PER_DAY } else { rounded };
            quoted(out, |out| write_clock(rounded, precision, out));
        }),
        DataType::Timestamp(TimeUnit::Microsecond, zone) => {
            let zone =
                zone.as_ref().map(|name| name.parse::<Tz>().map(|zone| (zone, format!(" {name}")))).transpose()?;
            primitive::<TimestampMicrosecondType>(array, move |micros, out| {
                quoted(out, |out| write_timestamp(round(micros, precision), precision, zone.as_ref(), out));
            })
        }
        DataType::Utf8View => {
            let strings = array.as_string_view().clone();
            each(array, move |row, out| write_string(strings.value(row), out))
        }
        DataType::BinaryView => {
            let bytes = array.as_binary_view().clone();
            each(array, move |row, out| quoted(out, |out| write_base64(bytes.value(row), out)))
        }
        DataType::List(_) => {
            let (offsets, items) =
                (array.as_list::<i32>().offsets().clone(), child(array.as_list::<i32>().values(), 0)?);
            each(array, move |row, out| {
                group(*b"[]", offsets[row] as usize..offsets[row + 1] as usize, out, |item, out| {
                    items.write(item, out)
                });
            })
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let (offsets, keys, values) = (map.offsets().clone(), child(map.keys(), 0)?, child(map.values(), 1)?);
            each(array, move |row, out| {
                group(*b"{}", offsets[row] as usize..offsets[row + 1] as usize, out, |entry, out| {
                    write_key(&*keys, entry, out);
                    values.write(entry, out);
                });
            })
        }
        DataType::Struct(_) => {
            let fields = array.as_struct().columns().iter().enumerate().map(|(index, field)| child(field, index));
            let fields = fields.collect::<Result<Vec<_>>>()?;
            each(array, move |row, out| group(*b"[]", 0..fields.len(), out, |field, out| fields[field].write(row, out)))
        }
        DataType::Utf8 | DataType::LargeUtf8 => values(&cast(array, &DataType::Utf8View)?, signature)?,
        DataType::Binary | DataType::LargeBinary | DataType::FixedSizeBinary(_) => {
            values(&cast(array, &DataType::BinaryView)?, signature)?
        }
        DataType::UInt8 | DataType::UInt16 | DataType::UInt32 => values(&cast(array, &DataType::Int64)?, signature)?,
        other => return Err(Error::internal(format!("a result column has type {other}"))),
    })
}

fn each(array: &ArrayRef, write: impl Fn(usize, &mut Vec<u8>) + Send + 'static) -> Box<dyn Values> {
    Box::new(Nullable(array.logical_nulls(), write))
}

fn primitive<T: ArrowPrimitiveType>(
    array: &ArrayRef,
    write: impl Fn(T::Native, &mut Vec<u8>) + Send + 'static,
) -> Box<dyn Values> {
    let numbers = array.as_primitive::<T>().values().clone();
    each(array, move |row, out| write(numbers[row], out))
}

fn quoted(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.push(b'"');
    write(out);
    out.push(b'"');
}

fn group([opening, closing]: [u8; 2], members: Range<usize>, out: &mut Vec<u8>, write: impl Fn(usize, &mut Vec<u8>)) {
    out.push(opening);
    for member in members {
        write(member, out);
        out.push(b',');
    }
    close(closing, out);
}

/// Puts the bracket in place of a last comma.
pub(super) fn close(bracket: u8, out: &mut Vec<u8>) {
    out.pop_if(|last| *last == b',');
    out.push(bracket);
}

/// JSON's keys are strings, whatever the map's are.
fn write_key(keys: &dyn Values, entry: usize, out: &mut Vec<u8>) {
    let start = out.len();
    keys.write(entry, out);
    if out[start] != b'"' {
        let text = out.split_off(start);
        write_string(&String::from_utf8_lossy(&text), out);
    }
    out.push(b':');
}

fn write_string(text: &str, out: &mut Vec<u8>) {
    // Without an early exit, the search is vectorised.
    if text.bytes().fold(false, |found, byte| found | (byte < 0x20) | (byte == b'"') | (byte == b'\\')) {
        return serde_json::to_writer(out, text).expect("a vector takes every write");
    }
    quoted(out, |out| out.extend_from_slice(text.as_bytes()));
}

fn write_float(value: impl Into<f64> + serde::Serialize + Copy, out: &mut Vec<u8>) {
    match value.into() {
        f64::INFINITY => out.extend_from_slice(b"\"Infinity\""),
        f64::NEG_INFINITY => out.extend_from_slice(b"\"-Infinity\""),
        wide if wide.is_nan() => out.extend_from_slice(b"\"NaN\""),
        _ => serde_json::to_writer(out, &value).expect("a vector takes every write"),
    }
}

fn write_base64(bytes: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    BASE64_STANDARD.encode_slice(bytes, &mut out[start..]).expect("room was made");
}

/// Half goes up, as in Trino.
fn round(micros: i64, precision: usize) -> i64 {
    let unit = 10_i64.pow(6 - precision as u32);
    if unit == 1 { micros } else { micros.saturating_add(unit / 2).div_euclid(unit) * unit }
}

fn write_timestamp(micros: i64, precision: usize, zone: Option<&(Tz, String)>, out: &mut Vec<u8>) {
    let offset = zone.zip(zone.and_then(|_| DateTime::from_timestamp_micros(micros))).map_or(0, |((zone, _), at)| {
        i64::from(zone.offset_from_utc_datetime(&at.naive_utc()).fix().local_minus_utc()) * MICROS_PER_SECOND
    });
    write_date((micros + offset).div_euclid(MICROS_PER_DAY) as i32, out);
    out.push(b' ');
    write_clock((micros + offset).rem_euclid(MICROS_PER_DAY), precision, out);
    out.extend_from_slice(zone.map_or(&[], |(_, name)| name.as_bytes()));
}

fn write_clock(micros: i64, precision: usize, out: &mut Vec<u8>) {
    write_time(micros, out);
    if micros % MICROS_PER_SECOND == 0 {
        out.extend_from_slice(b".000000");
    }
    out.truncate(out.len() - (6 - precision) - usize::from(precision == 0));
}
