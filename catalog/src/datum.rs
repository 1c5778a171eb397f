//! One value, apart from its column's type: for partition values, statistics and keys.

use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Int8Type, Int16Type, Int32Type, Int64Type, TimeUnit, TimestampMicrosecondType,
};
use datafusion::common::ScalarValue;
use serde::{Deserialize, Serialize};

/// Values of one column order as SQL orders them, NULL first. The serialized form is stored, so it must not change.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Datum {
    Null,
    /// An integer, a boolean as 0 or 1, an unscaled decimal, days, or microseconds.
    Int(i128),
    /// The bits of a double, arranged to sort in IEEE 754's total order. See [`Datum::float`].
    Float(i64),
    Text(Arc<str>),
    Bytes(Arc<[u8]>),
}

impl Datum {
    pub fn float(value: f64) -> Self {
        Self::Float(flip_negative(value.to_bits() as i64))
    }

    /// `None` for a type that tables do not use, or a nested one.
    pub fn from_scalar(scalar: &ScalarValue) -> Option<Self> {
        use ScalarValue as S;
        Some(match scalar {
            _ if scalar.is_null() => Self::Null,
            S::Boolean(Some(value)) => Self::Int((*value).into()),
            S::Int8(Some(value)) => Self::Int((*value).into()),
            S::Int16(Some(value)) => Self::Int((*value).into()),
            S::Int32(Some(value)) | S::Date32(Some(value)) => Self::Int((*value).into()),
            S::Int64(Some(value)) | S::TimestampMicrosecond(Some(value), _) | S::Time64Microsecond(Some(value)) => {
                Self::Int((*value).into())
            }
            S::Decimal128(Some(value), ..) => Self::Int(*value),
            S::Float32(Some(value)) => Self::float((*value).into()),
            S::Float64(Some(value)) => Self::float(*value),
            S::Utf8View(Some(text)) | S::Utf8(Some(text)) => Self::Text(text.as_str().into()),
            S::BinaryView(Some(bytes)) | S::Binary(Some(bytes)) => Self::Bytes(bytes.as_slice().into()),
            _ => return None,
        })
    }

    pub fn from_array(array: &dyn Array, row: usize) -> Option<Self> {
        Some(match array.data_type() {
            _ if array.is_null(row) => Self::Null,
            DataType::Int8 => Self::Int(array.as_primitive::<Int8Type>().value(row).into()),
            DataType::Int16 => Self::Int(array.as_primitive::<Int16Type>().value(row).into()),
            DataType::Int32 => Self::Int(array.as_primitive::<Int32Type>().value(row).into()),
            DataType::Int64 => Self::Int(array.as_primitive::<Int64Type>().value(row).into()),
            DataType::Date32 => Self::Int(array.as_primitive::<Date32Type>().value(row).into()),
            DataType::Decimal128(..) => Self::Int(array.as_primitive::<Decimal128Type>().value(row)),
            DataType::Timestamp(TimeUnit::Microsecond, _) => {
                Self::Int(array.as_primitive::<TimestampMicrosecondType>().value(row).into())
            }
            DataType::Utf8View => Self::Text(array.as_string_view().value(row).into()),
            _ => return Self::from_scalar(&ScalarValue::try_from_array(array, row).ok()?),
        })
    }

    /// `None` if the value is not one of that type.
    pub fn to_scalar(&self, data_type: &DataType) -> Option<ScalarValue> {
        use ScalarValue as S;
        Some(match (self, data_type) {
            (Self::Null, _) => S::try_from(data_type).ok()?,
            (Self::Int(value), DataType::Boolean) => S::Boolean(Some(*value != 0)),
            (Self::Int(value), DataType::Int8) => S::Int8(Some((*value).try_into().ok()?)),
            (Self::Int(value), DataType::Int16) => S::Int16(Some((*value).try_into().ok()?)),
            (Self::Int(value), DataType::Int32) => S::Int32(Some((*value).try_into().ok()?)),
            (Self::Int(value), DataType::Int64) => S::Int64(Some((*value).try_into().ok()?)),
            (Self::Int(value), DataType::Date32) => S::Date32(Some((*value).try_into().ok()?)),
            (Self::Int(value), DataType::Decimal128(precision, scale)) => {
                S::Decimal128(Some(*value), *precision, *scale)
            }
            (Self::Int(value), DataType::Time64(TimeUnit::Microsecond)) => {
                S::Time64Microsecond(Some((*value).try_into().ok()?))
            }
            (Self::Int(value), DataType::Timestamp(TimeUnit::Microsecond, zone)) => {
                S::TimestampMicrosecond(Some((*value).try_into().ok()?), zone.clone())
            }
            (Self::Float(bits), DataType::Float32) => {
                S::Float32(Some(f64::from_bits(flip_negative(*bits) as u64) as f32))
            }
            (Self::Float(bits), DataType::Float64) => S::Float64(Some(f64::from_bits(flip_negative(*bits) as u64))),
            (Self::Text(text), DataType::Utf8View) => S::Utf8View(Some(text.to_string())),
            (Self::Bytes(bytes), DataType::BinaryView) => S::BinaryView(Some(bytes.to_vec())),
            _ => return None,
        })
    }

    /// Appends bytes that compare as the values do, column after column. Sort keys, bucket hashes and partition
    /// keys are stored in this form, so it must not change. Integers of every width agree, so a key can be widened.
    ///
    /// NULL is `00`. Any other value is `01` and then: an integer as 16 big-endian bytes with the sign bit flipped;
    /// a float likewise in 8; text or bytes with each `00` written `00 FF`, ended by `00 00`.
    pub fn write_key(&self, key: &mut Vec<u8>) {
        match self {
            Self::Null => key.push(0),
            Self::Int(value) => Self::write_int_key(*value, key),
            Self::Float(bits) => key.extend([1].into_iter().chain((bits ^ i64::MIN).to_be_bytes())),
            Self::Text(text) => Self::write_bytes_key(text.as_bytes(), key),
            Self::Bytes(bytes) => Self::write_bytes_key(bytes, key),
        }
    }

    #[inline]
    pub fn write_int_key(value: i128, key: &mut Vec<u8>) {
        key.push(1);
        key.extend_from_slice(&(value ^ i128::MIN).to_be_bytes());
    }

    pub fn write_bytes_key(bytes: &[u8], key: &mut Vec<u8>) {
        key.push(1);
        for &byte in bytes {
            key.push(byte);
            if byte == 0 {
                key.push(0xFF);
            }
        }
        key.extend([0, 0]);
    }

    pub fn key<'a>(values: impl IntoIterator<Item = &'a Datum>) -> Vec<u8> {
        let mut key = Vec::new();
        values.into_iter().for_each(|value| value.write_key(&mut key));
        key
    }
}

/// Its own inverse.
fn flip_negative(bits: i64) -> i64 {
    bits ^ (((bits >> 63) as u64) >> 1) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_as_values_do() {
        let floats = [f64::NEG_INFINITY, -1.5, -f64::MIN_POSITIVE, -0.0, 0.0, 1e-300, 2.0, f64::INFINITY, f64::NAN];
        let columns = [
            [i128::MIN, -256, -1, 0, 1, 255, 256, i128::MAX].map(Datum::Int).to_vec(),
            floats.map(Datum::float).to_vec(),
            ["", "\0", "\0\0", "\0a", "a", "a\0", "a\u{1}", "ab", "é"].map(|text| Datum::Text(text.into())).to_vec(),
            [&b""[..], b"\0", b"\0\xff", b"\xff", b"\xff\0"].map(|bytes| Datum::Bytes(bytes.into())).to_vec(),
        ];
        for mut ascending in columns {
            ascending.insert(0, Datum::Null);
            assert!(ascending.is_sorted_by(|a, b| a < b));
            let pairs =
                ascending.iter().flat_map(|first| ascending.iter().map(move |second| Datum::key([first, second])));
            assert!(pairs.is_sorted_by(|a, b| a < b), "{ascending:?}");
        }
    }

    #[test]
    fn stored_forms_do_not_change() {
        let key = |value| hex::encode(Datum::key([&value]));
        assert_eq!(key(Datum::Null), "00");
        assert_eq!(key(Datum::Int(258)), "0180000000000000000000000000000102");
        assert_eq!(key(Datum::Int(-1)), "017fffffffffffffffffffffffffffffff");
        assert_eq!(key(Datum::float(1.0)), "01bff0000000000000");
        assert_eq!(key(Datum::float(-1.0)), "01400fffffffffffff");
        assert_eq!(key(Datum::Text("a\0b".into())), "016100ff620000");
        let values =
            [Datum::Null, Datum::Int(-7), Datum::float(0.0), Datum::Text("a".into()), Datum::Bytes([1].into())];
        let json = r#"["null",{"int":-7},{"float":0},{"text":"a"},{"bytes":[1]}]"#;
        assert_eq!(serde_json::to_string(&values).unwrap(), json);
    }

    #[test]
    fn scalars_and_arrays_round_trip() {
        for scalar in [
            ScalarValue::Boolean(Some(true)),
            ScalarValue::Int8(Some(i8::MIN)),
            ScalarValue::Int64(None),
            ScalarValue::Float32(Some(-0.1)),
            ScalarValue::Decimal128(Some(-12345), 10, 2),
            ScalarValue::Date32(Some(-1)),
            ScalarValue::TimestampMicrosecond(Some(5), Some("UTC".into())),
            ScalarValue::Utf8View(Some("水".into())),
            ScalarValue::BinaryView(Some(vec![0, 255])),
        ] {
            let value = Datum::from_array(&scalar.to_array().unwrap(), 0).unwrap();
            assert_eq!(Datum::from_scalar(&scalar).as_ref(), Some(&value));
            assert_eq!(value.to_scalar(&scalar.data_type()), Some(scalar));
        }
        assert_eq!(Datum::Int(128).to_scalar(&DataType::Int8), None);
    }
}
