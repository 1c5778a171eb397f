//! The keys of many rows at once: as the key bytes that place a row, and as the key index holds them.

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

/// The columns of a key.
pub struct KeyColumns(Vec<(Values, Option<NullBuffer>)>);

enum Values {
    Words(ScalarBuffer<i64>),
    Wide(ScalarBuffer<i128>),
    Bytes(BinaryViewArray),
}

enum Value<'a> {
    Null,
    Int(i128),
    Bytes(&'a [u8]),
}

impl KeyColumns {
    pub fn new<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>) -> Result<Self> {
        use DataType::*;
        let column = |array: &ArrayRef| {
            let values = match array.data_type() {
                Decimal128(..) => Values::Wide(array.as_primitive::<Decimal128Type>().values().clone()),
                Utf8 | Utf8View | Binary | BinaryView => {
                    Values::Bytes(cast(array, &BinaryView)?.as_binary_view().clone())
                }
                Null | Boolean | Int8 | Int16 | Int32 | Int64 | Date32 | Time64(_) | Timestamp(..) => {
                    Values::Words(cast(array, &Int64)?.as_primitive::<Int64Type>().values().clone())
                }
                other => return Err(Error::internal(format!("a key has the type {other}, which has no key bytes"))),
            };
            Ok((values, array.logical_nulls().filter(|nulls| nulls.null_count() > 0)))
        };
        columns.into_iter().map(column).collect::<Result<_>>().map(Self)
    }

    /// Replaces `key` by what [`Datum::key`] gives for that row.
    #[inline]
    pub fn key_bytes(&self, row: usize, key: &mut Vec<u8>) {
        key.clear();
        for value in self.values(row) {
            match value {
                Value::Null => Datum::Null.write_key(key),
                Value::Int(number) => Datum::write_int_key(number, key),
                Value::Bytes(bytes) => Datum::write_bytes_key(bytes, key),
            }
        }
    }

    #[inline]
    fn values(&self, row: usize) -> impl Iterator<Item = Value<'_>> {
        self.0.iter().map(move |(values, nulls)| match values {
            _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => Value::Null,
            Values::Words(words) => Value::Int(words[row].into()),
            Values::Wide(numbers) => Value::Int(numbers[row]),
            Values::Bytes(strings) => Value::Bytes(strings.value(row)),
        })
    }
}

/// Each key is a code and some bytes, and two keys are equal only if both are. Key files store this form.
///
/// A key of one integer that fits 64 bits is its own code, with the sign bit flipped, and has no bytes. So neighbours
/// stay neighbours. Any other key is packed into bytes, whose XXH3 is its code.
#[derive(Default)]
pub struct Keys {
    codes: Vec<u64>,
    /// Where the bytes of each key end. Empty while no key has any.
    ends: Vec<usize>,
    bytes: Vec<u8>,
}

impl Keys {
    pub fn of(columns: &KeyColumns, rows: usize) -> Self {
        let mut keys = Self::default();
        keys.extend(columns, rows);
        keys
    }

    pub(crate) fn extend(&mut self, columns: &KeyColumns, rows: usize) {
        let own_code = |word: i64| (word ^ i64::MIN) as u64;
        if let ([(Values::Words(words), None)], true) = (&columns.0[..], self.bytes.is_empty()) {
            return self.codes.extend(words.iter().map(|word| own_code(*word)));
        }
        let mut packed = Vec::new();
        for row in 0..rows {
            if let ([_], Some(Value::Int(number))) = (&columns.0[..], columns.values(row).next())
                && let Ok(word) = i64::try_from(number)
            {
                self.push(own_code(word), &[]);
                continue;
            }
            packed.clear();
            columns.values(row).for_each(|value| pack(value, &mut packed));
            self.push(xxh3_64(&packed), &packed);
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, code: u64, bytes: &[u8]) {
        if !(bytes.is_empty() && self.bytes.is_empty()) {
            self.ends.resize(self.codes.len(), 0);
            self.bytes.extend_from_slice(bytes);
            self.ends.push(self.bytes.len());
        }
        self.codes.push(code);
    }

    #[inline]
    pub(crate) fn code(&self, key: u32) -> u64 {
        self.codes[key as usize]
    }

    #[inline]
    pub(crate) fn bytes(&self, key: u32) -> &[u8] {
        let Some(&end) = self.ends.get(key as usize) else { return &[] };
        &self.bytes[key.checked_sub(1).map_or(0, |previous| self.ends[previous as usize])..end]
    }

    /// The numbers of the keys, by code and then by bytes. Equal keys keep their order.
    pub fn order(&self) -> Vec<u32> {
        let mut pairs: Vec<u128> =
            self.codes.iter().zip(0..).map(|(&code, key)| u128::from(code) << 32 | key).collect();
        // This sort merges the runs that are in order already, and rising keys or several files' keys have long ones.
        pairs.sort();
        if !self.bytes.is_empty() {
            for same_code in pairs.chunk_by_mut(|left, right| left >> 32 == right >> 32) {
                same_code.sort_by_key(|pair| self.bytes(*pair as u32));
            }
        }
        pairs.into_iter().map(|pair| pair as u32).collect()
    }

    /// Whether each key is one integer, so that [`Self::order`] is that of their values.
    pub fn are_integers(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Cuts [`Self::order`] into the numbers of each distinct key.
    pub fn groups<'a>(&'a self, order: &'a [u32]) -> impl Iterator<Item = &'a [u32]> {
        order.chunk_by(|&left, &right| self.code(left) == self.code(right) && self.bytes(left) == self.bytes(right))
    }
}

/// NULL is `00`. An integer is `01` and its zigzag number, and a string is `02`, its length and its bytes.
fn pack(value: Value, packed: &mut Vec<u8>) {
    let (tag, mut number, rest) = match value {
        Value::Null => return packed.push(0),
        Value::Int(number) => (1, ((number << 1) ^ (number >> 127)) as u128, &[][..]),
        Value::Bytes(bytes) => (2, bytes.len() as u128, bytes),
    };
    packed.push(tag);
    while number >= 0x80 {
        packed.push(number as u8 | 0x80);
        number >>= 7;
    }
    packed.push(number as u8);
    packed.extend_from_slice(rest);
}
