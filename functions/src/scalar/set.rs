//! Makes and reads BITMAP and HLL values. [`crate::sets`] has their layouts.

use std::fmt::Write;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType::{BinaryView, Boolean, Decimal128, Int32, Int64, Utf8View};
use arrow::datatypes::{Decimal128Type, Int32Type, Int64Type};
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use roaring::RoaringTreemap;
use xxhash_rust::xxh3::xxh3_64;

use super::kernel::Arguments;
use crate::aggregate::summary::Hashes;
use crate::sets::{is_hll, read_bitmap, write_bitmap, write_single};

const MAX_LISTED_VALUES: u64 = 1_000_000;
/// StarRocks', so that its users' hashes agree with ours.
const MURMUR_SEED: u32 = 104_729;

// (integer or text)
function!(to_bitmap, |_| BinaryView, |args| {
    let refuse = |value: &dyn std::fmt::Display| {
        exec_datafusion_err!("to_bitmap takes whole numbers from 0 to {}, not '{value}'; use bitmap_hash", u64::MAX)
    };
    if let Ok(texts) = args.text(0) {
        let value = |row| texts.at(row).trim_ascii().parse().map_err(|_| refuse(&texts.at(row)));
        return args.map_bytes(|row, bytes| value(row).map(|value| write_single(value, bytes)).map(|()| true));
    }
    let numbers = args.integers(0)?;
    let value = |row| u64::try_from(numbers.at(row)).map_err(|_| refuse(&numbers.at(row)));
    args.map_bytes(|row, bytes| value(row).map(|value| write_single(value, bytes)).map(|()| true))
});

function!(bitmap_hash, |_| BinaryView, |args| {
    let texts = args.text(0)?;
    args.map_bytes(|row, bytes| {
        write_single(murmur3(texts.at(row).as_bytes(), MURMUR_SEED).into(), bytes);
        Ok(true)
    })
});

// (text, ...): each hash is the seed of the next.
function!(murmur_hash, |_| Int32, |args| {
    let parts = (0..args.arrays.len()).map(|index| args.text(index)).collect::<Result<Vec<_>>>()?;
    let hash = |row| parts.iter().fold(MURMUR_SEED, |seed, part| murmur3(part.at(row).as_bytes(), seed));
    args.map_all::<Int32Type>(|row| hash(row) as i32)
});

// NULL unless the text is numbers between commas.
function!(bitmap_from_string, |_| BinaryView, |args| {
    let texts = args.text(0)?;
    args.map_bytes(|row, bytes| {
        let values = texts.at(row).split_terminator(',').map(|value| value.trim_ascii().parse::<u64>().ok());
        Ok(values.collect::<Option<RoaringTreemap>>().map(|bitmap| write_bitmap(&bitmap, bytes)).is_some())
    })
});

function!(bitmap_to_string, |_| Utf8View, |args| {
    args.map_texts(|row, text| {
        let bitmap = bitmap(args, 0, row)?;
        if bitmap.len() > MAX_LISTED_VALUES {
            return exec_err!("bitmap_to_string lists at most {MAX_LISTED_VALUES} values; use bitmap_count");
        }
        bitmap.iter().for_each(|value| _ = write!(text, "{value},"));
        text.pop();
        Ok(true)
    })
});

function!(bitmap_count, |_| Int64, |args| args.map::<Int64Type>(|row| Ok(Some(bitmap(args, 0, row)?.len() as i64))));
function!(bitmap_min, |_| Decimal128(38, 0), |args| extreme(args, RoaringTreemap::min));
function!(bitmap_max, |_| Decimal128(38, 0), |args| extreme(args, RoaringTreemap::max));
function!(bitmap_and, |_| BinaryView, |args| combine(args, |left, right| left & right));
function!(bitmap_or, |_| BinaryView, |args| combine(args, |left, right| left | right));
function!(bitmap_xor, |_| BinaryView, |args| combine(args, |left, right| left ^ right));
function!(bitmap_andnot, |_| BinaryView, |args| combine(args, |left, right| left - right));

function!(bitmap_has_any, |_| Boolean, |args| {
    args.map_booleans(|row| Ok(!bitmap(args, 0, row)?.is_disjoint(&bitmap(args, 1, row)?)))
});

// (bitmap, integer). A join repeats one bitmap for many rows, so it is read again only when it changes.
function!(bitmap_contains, |_| Boolean, |args| {
    let (numbers, mut last) = (args.integers(1)?, (&[][..], RoaringTreemap::new()));
    args.map_booleans(|row| {
        let bytes = bytes_at(args, 0, row);
        if !std::ptr::eq(bytes, last.0) {
            last = (bytes, bitmap(args, 0, row)?);
        }
        Ok(u64::try_from(numbers.at(row)).is_ok_and(|value| last.1.contains(value)))
    })
});

function!(hll_hash, |_| BinaryView, |args| {
    let texts = args.text(0)?;
    args.map_bytes(|row, bytes| {
        bytes.extend(xxh3_64(texts.at(row).as_bytes()).to_le_bytes());
        Ok(true)
    })
});

function!(hll_cardinality, |_| Int64, |args| {
    args.map::<Int64Type>(|row| match bytes_at(args, 0, row) {
        bytes if is_hll(bytes) => Ok(Some(Hashes::estimate(bytes))),
        _ => exec_err!("a value is not an HLL; make one with hll_hash"),
    })
});

fn bytes_at(args: &Arguments, index: usize, row: usize) -> &[u8] {
    args.arrays[index].as_binary_view().value(row & args.row_mask(index))
}

fn bitmap(args: &Arguments, index: usize, row: usize) -> Result<RoaringTreemap> {
    read_bitmap(bytes_at(args, index, row))
        .ok_or_else(|| exec_datafusion_err!("a value is not a bitmap; make one with to_bitmap or bitmap_hash"))
}

fn extreme(args: &Arguments, pick: fn(&RoaringTreemap) -> Option<u64>) -> Result<ArrayRef> {
    args.map::<Decimal128Type>(|row| Ok(pick(&bitmap(args, 0, row)?).map(i128::from)))
}

fn combine(args: &Arguments, combine: fn(RoaringTreemap, RoaringTreemap) -> RoaringTreemap) -> Result<ArrayRef> {
    args.map_bytes(|row, bytes| {
        write_bitmap(&combine(bitmap(args, 0, row)?, bitmap(args, 1, row)?), bytes);
        Ok(true)
    })
}

/// MurmurHash3, of 32 bits.
fn murmur3(bytes: &[u8], seed: u32) -> u32 {
    let scramble = |word: u32| word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
    let (words, tail) = bytes.as_chunks();
    let step = |hash: u32, word: &[u8; 4]| {
        (hash ^ scramble(u32::from_le_bytes(*word))).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
    };
    let tail = tail.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte));
    let mut hash = words.iter().fold(seed, step) ^ scramble(tail) ^ bytes.len() as u32;
    hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    hash ^ hash >> 16
}
