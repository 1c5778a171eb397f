//! BITMAP and HLL values, and the functions on them. Tables store these bytes, so their layouts must never change.
//!
//! Both are `BinaryView`, and no bytes are the empty set. A bitmap is otherwise `01` and its one value in eight bytes,
//! lowest first, or `02` and Roaring's portable 64-bit format. An HLL is a [`Summary::Hashes`].

use std::sync::Arc;

use datafusion::logical_expr::AggregateUDF;
use roaring::RoaringTreemap;

use crate::aggregate::summary::Hashes;
use crate::aggregate::{Step, Summary};

/// The key in a field's metadata that names a type, such as `bitmap`, which its Arrow type does not tell from others.
pub const TYPE_KEY: &str = "hydrofoil.type";

const SINGLE: u8 = 1;
const ROARING: u8 = 2;

/// It skips NULLs, and gives the empty set for no rows. So does [`hll_union`].
pub fn bitmap_union() -> Arc<AggregateUDF> {
    Summary::Bitmap.function(Step::Merge)
}

pub fn hll_union() -> Arc<AggregateUDF> {
    Summary::Hashes.function(Step::Merge)
}

pub fn is_bitmap(bytes: &[u8]) -> bool {
    single_value(bytes).is_some() || read_bitmap(bytes).is_some()
}

pub fn is_hll(bytes: &[u8]) -> bool {
    Hashes::has_valid_length(bytes)
}

pub(crate) fn single_value(bytes: &[u8]) -> Option<u64> {
    bytes.strip_prefix(&[SINGLE])?.try_into().ok().map(u64::from_le_bytes)
}

pub(crate) fn read_bitmap(bytes: &[u8]) -> Option<RoaringTreemap> {
    match bytes.split_first() {
        None => Some(RoaringTreemap::new()),
        Some((&ROARING, mut rest)) => RoaringTreemap::deserialize_from(&mut rest).ok().filter(|_| rest.is_empty()),
        Some(_) => single_value(bytes).map(|value| RoaringTreemap::from_iter([value])),
    }
}

pub(crate) fn write_single(value: u64, bytes: &mut Vec<u8>) {
    bytes.push(SINGLE);
    bytes.extend(value.to_le_bytes());
}

pub(crate) fn write_bitmap(bitmap: &RoaringTreemap, bytes: &mut Vec<u8>) {
    match (bitmap.min(), bitmap.max()) {
        (Some(least), Some(greatest)) if least == greatest => write_single(least, bytes),
        (Some(_), _) => {
            bytes.push(ROARING);
            bitmap.serialize_into(bytes).expect("a vector takes every write");
        }
        _ => {}
    }
}
