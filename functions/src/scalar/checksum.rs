//! Trino's `checksum`: the sum of a term for each value, in 64 bits that wrap.

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType::{self, BinaryView, Int64};
use arrow::datatypes::{Date32Type, Decimal128Type, Float32Type, Float64Type, Int64Type};
use twox_hash::XxHash64;

const PRIME: u64 = 0x9E37_79B1_85EB_CA87;

// Of a boolean, a number, a date, a timestamp, a text or bytes. NULL has a term too.
function!(checksum_term, strict_in = 0, |_| Int64, |args| {
    let (values, of_bytes) = (args.column(0)?, |bytes: &[u8]| XxHash64::oneshot(0, bytes));
    let of_word = move |word: i64| of_bytes(&word.to_le_bytes());
    let terms = |hash: &dyn Fn(usize) -> u64| {
        args.map_all::<Int64Type>(|row| if values.is_null(row) { PRIME } else { hash(row).wrapping_mul(PRIME) } as i64)
    };
    // Adding zero turns -0 into 0, and every NaN is the same one.
    match values.data_type() {
        DataType::Utf8View => terms(&|row| of_bytes(values.as_string_view().value(row).as_bytes())),
        BinaryView => terms(&|row| of_bytes(values.as_binary_view().value(row))),
        DataType::Boolean => terms(&|row| of_word(values.as_boolean().value(row).into())),
        DataType::Date32 => terms(&|row| of_word(values.as_primitive::<Date32Type>().value(row).into())),
        DataType::Float32 => terms(&|row| {
            let value = values.as_primitive::<Float32Type>().value(row) + 0.0;
            of_word((if value.is_nan() { f32::NAN } else { value }.to_bits() as i32).into())
        }),
        DataType::Float64 => terms(&|row| {
            let value = values.as_primitive::<Float64Type>().value(row) + 0.0;
            of_word(if value.is_nan() { f64::NAN } else { value }.to_bits() as i64)
        }),
        DataType::Decimal128(precision, _) => terms(&|row| {
            let value = values.as_primitive::<Decimal128Type>().value(row);
            of_word(value as i64) ^ if *precision > 18 { of_word((value >> 64) as i64) } else { 0 }
        }),
        other => {
            let words = if other.is_temporal() { args.moments(0) } else { args.integers(0) }?;
            terms(&|row| of_word(words.at(row)))
        }
    }
});

// Of the terms' sum, as a decimal.
function!(checksum_bytes, |_| BinaryView, |args| {
    let sums = args.column(0)?;
    args.map_bytes(|row, out| {
        out.extend((sums.as_primitive::<Decimal128Type>().value(row) as u64).to_le_bytes());
        Ok(true)
    })
});
