//! The functions that hash, encode and format strings.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::crypto;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar;

use super::functions::Kind::*;
use super::functions::Meaning::*;
use super::functions::{Call, Function, takes};
use super::operators::{coalesce, text};
use crate::typed::Typed;

pub const FUNCTIONS: &[Function] = &[
    ("sha2", takes(&[Bytes, Integer]), Built(sha2)),
    ("crc32", takes(&[Bytes]), Same(scalar::crc32)),
    ("murmur_hash3_32", takes(&[Text]).or_more(), Same(scalar::murmur_hash)),
    ("to_base64", takes(&[Bytes]), Same(scalar::to_base64)),
    ("from_base64", takes(&[Text]), Built(|call| Ok(text(Typed::call(scalar::from_base64(), call.args)?)))),
    ("unhex", takes(&[Text]), Built(unhex)),
    ("conv", takes(&[Text, Integer, Integer]), Same(scalar::convert_base)),
    ("money_format", takes(&[Number]), Built(money)),
    ("parse_url", takes(&[Text, Text, Text]).optional(1), Built(parse_url)),
    ("url_extract_parameter", takes(&[Text, Text]), Same(scalar::url_parameter)),
];

fn sha2(mut call: Call) -> Result<Typed> {
    let bytes = call.take();
    let function = match call.take().value() {
        Some(ScalarValue::Int64(Some(224))) => crypto::sha224(),
        Some(ScalarValue::Int64(Some(256))) => crypto::sha256(),
        Some(ScalarValue::Int64(Some(384))) => crypto::sha384(),
        Some(ScalarValue::Int64(Some(512))) => crypto::sha512(),
        Some(_) => return Ok(Typed::literal(ScalarValue::Utf8View(None))),
        None => return Err(Error::invalid("the length of sha2 must be a constant: 224, 256, 384 or 512")),
    };
    let digits = Typed::call(scalar::hex(), vec![Typed::call(function, vec![bytes])?])?;
    Typed::call(scalar::lower_each_character(), vec![digits])
}

/// Empty for text that is not pairs of digits.
fn unhex(mut call: Call) -> Result<Typed> {
    let digits = call.take();
    let empty = Typed::call(scalar::substring(), vec![digits.clone(), Typed::literal(0_i64)])?;
    Ok(text(coalesce(vec![Typed::call(scalar::from_hex(), vec![digits])?, empty])?))
}

fn money(mut call: Call) -> Result<Typed> {
    let digits = text(call.take().cast(&DataType::Decimal128(38, 2)));
    Typed::call(scalar::justified(), vec![digits, Typed::text(","), Typed::literal(0_i64)])
}

fn parse_url(mut call: Call) -> Result<Typed> {
    let (url, part) = (call.take(), Typed::call(scalar::upper_each_character(), vec![call.take()])?);
    match (part.constant_text(), call.args.pop()) {
        (_, None) => Typed::call(scalar::url_part(), vec![url, part]),
        (Some("QUERY"), Some(name)) => Typed::call(scalar::url_parameter(), vec![url, name]),
        _ => Err(Error::invalid("parse_url takes a name only after 'QUERY'")),
    }
}
