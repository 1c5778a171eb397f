//! Bytes as text, and digests. Text that is not in the encoding gives NULL.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType::{BinaryView, Int64, Utf8View};
use arrow::datatypes::Int64Type;
use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use datafusion::common::Result;
use sha1::{Digest, Sha1};

use super::string::check_length;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

function!(to_base64, |_| Utf8View, |args| {
    let bytes = args.bytes(0)?;
    args.map_texts(|row, out| {
        BASE64.encode_string(bytes.at(row), out);
        check_length("to_base64", out.len())
    })
});

function!(from_base64, |_| BinaryView, |args| {
    let texts = args.text(0)?;
    args.map_bytes(|row, out| Ok(BASE64.decode_vec(texts.at(row), out).is_ok()))
});

function!(from_hex, |_| BinaryView, |args| {
    let texts = args.text(0)?;
    args.map_bytes(|row, out| {
        out.resize(texts.at(row).len() / 2, 0);
        Ok(hex::decode_to_slice(texts.at(row), out).is_ok())
    })
});

// What is not UTF-8 becomes U+FFFD.
function!(from_utf8, |_| Utf8View, |args| {
    if let Some(Ok(texts)) = args.arrays[0].as_binary_view_opt().map(|bytes| bytes.clone().to_string_view()) {
        return Ok(Arc::new(texts));
    }
    let bytes = args.bytes(0)?;
    args.map_texts(|row, out| {
        out.push_str(&String::from_utf8_lossy(bytes.at(row)));
        Ok(true)
    })
});

function!(concat_bytes, |_| BinaryView, |args| {
    let parts = (0..args.arrays.len()).map(|index| args.bytes(index)).collect::<Result<Vec<_>>>()?;
    args.map_bytes(|row, out| {
        parts.iter().for_each(|part| out.extend_from_slice(part.at(row)));
        check_length("concat", out.len())
    })
});

function!(sha1, |_| BinaryView, |args| {
    let bytes = args.bytes(0)?;
    args.map_bytes(|row, out| {
        out.extend(Sha1::digest(bytes.at(row)));
        Ok(true)
    })
});

function!(crc32, |_| Int64, |args| {
    let bytes = args.bytes(0)?;
    args.map_all::<Int64Type>(|row| crc32fast::hash(bytes.at(row)).into())
});

// (text): the UUID in lower case, or NULL if it is none.
function!(canonical_uuid, |_| Utf8View, |args| {
    let texts = args.text(0)?;
    let fits =
        |(at, byte): (usize, u8)| if [8, 13, 18, 23].contains(&at) { byte == b'-' } else { byte.is_ascii_hexdigit() };
    args.map_texts(|row, out| {
        out.push_str(texts.at(row));
        out.make_ascii_lowercase();
        Ok(out.len() == 36 && out.bytes().enumerate().all(fits))
    })
});
