//! The SQL text of a value: what a client sees, and what a cast to a string gives.

use std::fmt::Display;
use std::io::Write;

use arrow::array::{Array, AsArray};
use arrow::datatypes::*;
use arrow::util::display::array_value_to_string;
use chrono::Datelike;

use crate::scalar::calendar::{MICROS_PER_DAY, MICROS_PER_SECOND, Zone, date_of, wall_clock};

/// Appends the text of one value. Strings and bytes are written as they are, and NULL as `NULL`.
pub fn write_value(array: &dyn Array, row: usize, out: &mut Vec<u8>) {
    if is_null(array, row) {
        return out.extend_from_slice(b"NULL");
    }
    match array.data_type() {
        DataType::Boolean => out.push(b'0' + u8::from(array.as_boolean().value(row))),
        DataType::Int8 => write_integer(array.as_primitive::<Int8Type>().value(row), out),
        DataType::Int16 => write_integer(array.as_primitive::<Int16Type>().value(row), out),
        DataType::Int32 => write_integer(array.as_primitive::<Int32Type>().value(row), out),
        DataType::Int64 => write_integer(array.as_primitive::<Int64Type>().value(row), out),
        DataType::Float32 => write_float(array.as_primitive::<Float32Type>().value(row), out),
        DataType::Float64 => write_float(array.as_primitive::<Float64Type>().value(row), out),
        DataType::Decimal128(_, scale @ 0..) => {
            write_decimal(array.as_primitive::<Decimal128Type>().value(row), *scale as usize, out);
        }
        DataType::Utf8View => out.extend_from_slice(array.as_string_view().value(row).as_bytes()),
        DataType::Utf8 => out.extend_from_slice(array.as_string::<i32>().value(row).as_bytes()),
        DataType::BinaryView => out.extend_from_slice(array.as_binary_view().value(row)),
        DataType::Binary => out.extend_from_slice(array.as_binary::<i32>().value(row)),
        DataType::Date32 => write_date(array.as_primitive::<Date32Type>().value(row), out),
        DataType::Time64(TimeUnit::Microsecond) => {
            write_time(array.as_primitive::<Time64MicrosecondType>().value(row), out);
        }
        DataType::Timestamp(TimeUnit::Microsecond, zone) => {
            let micros = array.as_primitive::<TimestampMicrosecondType>().value(row);
            let micros = zone.as_ref().and_then(|zone| wall_clock(micros, Zone::named(zone).ok()?)).unwrap_or(micros);
            write_date(micros.div_euclid(MICROS_PER_DAY) as i32, out);
            out.push(b' ');
            write_time(micros.rem_euclid(MICROS_PER_DAY), out);
        }
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            let (first, count) = (lists.value_offsets()[row] as usize, lists.value_length(row) as usize);
            let items = lists.values().as_ref();
            match items.as_primitive_opt::<Int64Type>().filter(|numbers| numbers.nulls().is_none()) {
                Some(all) => write_group(*b"[]", count, out, |index, out| write_integer(all.value(first + index), out)),
                None => write_group(*b"[]", count, out, |index, out| write_member(items, first + index, out)),
            }
        }
        DataType::Map(..) => {
            let entries = array.as_map().value(row);
            write_group(*b"{}", entries.len(), out, |index, out| {
                write_member(entries.column(0), index, out);
                out.push(b':');
                write_member(entries.column(1), index, out);
            });
        }
        DataType::Struct(fields) => write_group(*b"{}", fields.len(), out, |index, out| {
            write_quoted(fields[index].name().as_bytes(), out);
            out.push(b':');
            write_member(array.as_struct().column(index), row, out);
        }),
        _ => out.extend(array_value_to_string(array, row).unwrap_or_else(|error| error.to_string()).bytes()),
    }
}

fn is_null(array: &dyn Array, row: usize) -> bool {
    array.is_null(row) || array.data_type().is_null()
}

fn write_group(brackets: [u8; 2], count: usize, out: &mut Vec<u8>, write: impl Fn(usize, &mut Vec<u8>)) {
    out.push(brackets[0]);
    for index in 0..count {
        if index > 0 {
            out.push(b',');
        }
        write(index, out);
    }
    out.push(brackets[1]);
}

fn write_member(array: &dyn Array, row: usize, out: &mut Vec<u8>) {
    let data_type = array.data_type();
    if is_null(array, row) {
        out.extend_from_slice(b"null");
    } else if data_type.is_numeric() || data_type.is_nested() || *data_type == DataType::Boolean {
        write_value(array, row, out);
    } else {
        let mut text = Vec::new();
        write_value(array, row, &mut text);
        write_quoted(&text, out);
    }
}

fn write_quoted(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    for &byte in text {
        if matches!(byte, b'"' | b'\\') {
            out.push(b'\\');
        }
        out.push(byte);
    }
    out.push(b'"');
}

pub fn write_integer(value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

fn write_padded(value: impl itoa::Integer, width: usize, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(value);
    out.resize(out.len() + width.saturating_sub(digits.len()), b'0');
    out.extend_from_slice(digits.as_bytes());
}

/// Two digits of each, after the mark.
fn write_parts(mark: u8, [first, second]: [u8; 2], out: &mut Vec<u8>) {
    out.extend_from_slice(&[mark, b'0' + first / 10, b'0' + first % 10, mark, b'0' + second / 10, b'0' + second % 10]);
}

pub fn write_decimal(unscaled: i128, scale: usize, out: &mut Vec<u8>) {
    if unscaled < 0 {
        out.push(b'-');
    }
    match u64::try_from(unscaled.unsigned_abs()) {
        Ok(narrow) => write_padded(narrow, scale + 1, out),
        Err(_) => write_padded(unscaled.unsigned_abs(), scale + 1, out),
    }
    if scale > 0 {
        out.insert(out.len() - scale, b'.');
    }
}

/// The shortest digits that read back as the same value, with an exponent as C's `%g` would write it.
fn write_float(value: impl Into<f64> + Display + ryu::Float, out: &mut Vec<u8>) {
    let size = value.into().abs();
    if size.is_nan() {
        return out.extend_from_slice(b"nan");
    }
    if size == 0.0 || size.is_infinite() || (1e-4..1e16).contains(&size) {
        return write_plain_float(value, out);
    }
    let exponent = write_significand(value, out);
    write!(out, "e{exponent:+03}").expect("a vector takes every write");
}

/// Of two shortest forms that are equally near, MySQL and Java take the even one. So does `ryu`, but not `Display`.
pub(crate) fn write_plain_float(value: impl Display + ryu::Float, out: &mut Vec<u8>) {
    match ryu::Buffer::new().format(value) {
        text if text.contains('e') => write!(out, "{value}").expect("a vector takes every write"),
        text => out.extend_from_slice(text.strip_suffix(".0").unwrap_or(text).as_bytes()),
    }
}

/// The shortest digits of a finite value, with the point after the first. Returns their power of ten.
pub(crate) fn write_significand(value: impl ryu::Float, out: &mut Vec<u8>) -> i32 {
    let mut buffer = ryu::Buffer::new();
    let text = buffer.format(value);
    let position = |wanted: fn(u8) -> bool| text.bytes().position(wanted);
    if let Some(end) = position(|byte| byte == b'e') {
        out.extend_from_slice(&text.as_bytes()[..end]);
        return text[end + 1..].parse().unwrap_or(0);
    }
    let (first, point) = (position(|byte| byte > b'0'), position(|byte| byte == b'.').unwrap_or(0));
    out.extend(text.starts_with('-').then_some(b'-'));
    let Some(first) = first else {
        out.push(b'0');
        return 0;
    };
    let rest = text[first + 1..].trim_end_matches(['0', '.']);
    out.push(text.as_bytes()[first]);
    out.extend((!rest.is_empty()).then_some(b'.'));
    out.extend(rest.bytes().filter(|byte| *byte != b'.'));
    point as i32 - first as i32 - i32::from(first < point)
}

pub fn write_date(days: i32, out: &mut Vec<u8>) {
    let Some(date) = date_of(days) else {
        return write_integer(days, out);
    };
    if date.year() < 0 {
        out.push(b'-');
    }
    write_padded(date.year().unsigned_abs(), 4, out);
    write_parts(b'-', [date.month(), date.day()].map(|part| part as u8), out);
}

pub fn write_time(micros: i64, out: &mut Vec<u8>) {
    if micros < 0 {
        out.push(b'-');
    }
    let (seconds, fraction) = ((micros / MICROS_PER_SECOND).abs(), (micros % MICROS_PER_SECOND).abs());
    write_padded(seconds / 3600, 2, out);
    write_parts(b':', [seconds / 60 % 60, seconds % 60].map(|part| part as u8), out);
    if fraction > 0 {
        out.push(b'.');
        write_padded(fraction, 6, out);
    }
}
