//! The functions of strings, bytes, regular expressions and URLs. Many work out a length for their result's type.

use std::sync::Arc;

use datafusion::functions::{crypto, string, unicode};
use datafusion::logical_expr::{ScalarUDF, lit};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar;

use super::Type::{self, *};
use super::casts::{required, unpadded};
use super::functions::Function;
use super::types::VARCHAR;
use super::{call, format, integer, unless};
use crate::call::Call;
use crate::nested;
use crate::starrocks::operators::{case, coalesce};
use crate::typed::Typed;

pub const FUNCTIONS: &[Function] = &[
    ("length", "varchar", |call| call.giving(unicode::character_length(), &Bigint)),
    ("length", "char", |call| call.giving(unicode::character_length(), &Bigint)),
    ("length", "varbinary", |call| call.giving(scalar::byte_length(), &Bigint)),
    ("lower", "varchar", |call| call.keeping_type(scalar::lower_each_character())),
    ("lower", "char", |call| call.keeping_type(scalar::lower_each_character())),
    ("upper", "varchar", |call| call.keeping_type(scalar::upper_each_character())),
    ("upper", "char", |call| call.keeping_type(scalar::upper_each_character())),
    ("reverse", "varchar", |call| call.keeping_type(unicode::reverse())),
    ("trim ltrim rtrim", "varchar, varchar?", trim),
    ("trim ltrim rtrim", "char, varchar?", |mut call| {
        call.args[0] = unpadded(call.args[0].clone())?;
        unpadded(trim(call)?)
    }),
    ("concat", "any, any...", |call| call.rules().concat(call.args)),
    ("concat_ws", "varchar, varchar...", |call| call.giving(string::concat_ws(), &VARCHAR)),
    ("concat_ws", "varchar, array(varchar)", |mut call| {
        call.args.reverse();
        call.to(scalar::array_join())
    }),
    ("substr substring", "varchar, bigint, bigint?", |call| call.keeping_type(scalar::substring())),
    ("substr substring", "char, bigint, bigint?", |call| {
        call.giving(scalar::substring(), &Type::varchar(call.first_type().length()))
    }),
    ("strpos", "varchar, varchar", |mut call| {
        call.args.reverse();
        call.giving(scalar::locate(), &Bigint)
    }),
    ("strpos", "varchar, varchar, bigint", |call| call.to(scalar::locate_occurrence())),
    ("starts_with", "varchar, varchar", |call| call.to(string::starts_with())),
    ("replace", "varchar, varchar, varchar?", replace),
    ("lpad", "varchar, bigint, varchar", |call| pad(scalar::pad_left(), call)),
    ("rpad", "varchar, bigint, varchar", |call| pad(scalar::pad_right(), call)),
    ("split", "varchar, varchar, bigint?", |call| parts(scalar::split_at_most(), call.or_last(2, integer(i64::MAX)))),
    ("split_part", "varchar, varchar, bigint", |call| {
        call.within(
            call.args[2].clone(),
            1..=i64::MAX,
            "a position of 1 or more",
            call.keeping_type(scalar::split_part())?,
        )
    }),
    ("split_to_map", "varchar, varchar, varchar", split_to_map),
    ("chr", "bigint", |call| call.giving(scalar::from_code_point(), &Varchar(Some(1)))),
    ("codepoint", "varchar(1)", |call| call.to(scalar::code_point())),
    ("translate", "varchar, varchar, varchar", |call| call.giving(unicode::translate(), &VARCHAR)),
    ("levenshtein_distance", "varchar, varchar", |call| call.to(scalar::levenshtein_distance())),
    ("hamming_distance", "varchar, varchar", |call| call.to(scalar::hamming_distance())),
    ("normalize", "varchar, constant varchar?", normalize),
    ("format", "constant varchar, any...", format::format),
    ("to_utf8", "varchar", |mut call| call.take().held_as(&Varbinary)),
    ("from_utf8", "varbinary", |call| call.to(scalar::from_utf8())),
    ("to_hex", "varbinary", |call| call.to(scalar::hex())),
    ("from_hex", "varchar", |mut call| {
        required(scalar::from_hex(), call.take(), "from_hex takes pairs of hexadecimal digits")
    }),
    ("to_base64", "varbinary", |call| call.to(scalar::to_base64())),
    ("from_base64", "varchar", |mut call| {
        required(scalar::from_base64(), call.take(), "from_base64 takes text in Base64")
    }),
    ("md5", "varbinary", |call| call.or_last(1, Typed::text("md5")).to(crypto::digest())),
    ("sha1", "varbinary", |call| call.to(scalar::sha1())),
    ("sha256", "varbinary", |call| call.to(crypto::sha256())),
    ("sha512", "varbinary", |call| call.to(crypto::sha512())),
    ("crc32", "varbinary", |call| call.to(scalar::crc32())),
    ("regexp_like", "varchar, varchar", |call| call.to(scalar::java_regexp_matches())),
    ("regexp_count", "varchar, varchar", |call| call.to(scalar::java_regexp_count())),
    ("regexp_extract", "varchar, varchar, bigint?", |call| {
        call.or_last(2, integer(0)).keeping_type(scalar::java_regexp_group())
    }),
    ("regexp_extract_all", "varchar, varchar, bigint?", |call| {
        parts(scalar::java_regexp_groups(), call.or_last(2, integer(0)))
    }),
    ("regexp_split", "varchar, varchar", |call| parts(scalar::java_regexp_split(), call)),
    ("regexp_replace", "varchar, varchar, varchar?", replace),
    (
        "url_extract_protocol url_extract_host url_extract_path url_extract_query url_extract_fragment",
        "varchar",
        url_part,
    ),
    ("url_extract_port", "varchar", |call| call.or_last(1, Typed::text("PORT")).giving(scalar::url_part(), &Bigint)),
    ("url_extract_parameter", "varchar, varchar", |args| {
        call(scalar::url_decode(), [args.to(scalar::url_parameter())?, Typed::text(" ")])?.held_as(&args.first_type())
    }),
    ("url_encode", "varchar", |call| {
        call.giving(scalar::url_encode(), &Type::varchar(call.first_type().length().map(|length| length * 12)))
    }),
    ("url_decode", "varchar", |call| call.or_last(1, Typed::text(" ")).keeping_type(scalar::url_decode())),
];

fn trim(mut call: Call) -> Result<Typed> {
    if call.args.len() == 1 {
        call.args.extend([call.name != "rtrim", call.name != "ltrim"].map(Typed::literal));
        return call.keeping_type(scalar::trim_white_space());
    }
    call.keeping_type(match call.name {
        "ltrim" => string::ltrim(),
        "rtrim" => string::rtrim(),
        _ => string::btrim(),
    })
}

fn replace(call: Call) -> Result<Typed> {
    let call = call.or_last(2, Typed::text("").declared_as(Varchar(Some(0))));
    let is_regexp = call.name != "replace";
    let length = call.first_type().length().zip(call.args[2].sql_type().length()).map(|(text, new)| {
        let each = if is_regexp { (text * new / 2).max(new) } else { new };
        text.saturating_add(each.saturating_mul(text + 1))
    });
    let function = match call.constant(1) {
        _ if is_regexp => scalar::java_regexp_replace(),
        "" => scalar::replace_everywhere(),
        _ => scalar::replace(),
    };
    call.giving(function, &Type::varchar(length))
}

fn pad(function: Arc<ScalarUDF>, args: Call) -> Result<Typed> {
    let padded = args.within(args.args[1].clone(), 0..=i32::MAX.into(), "a length of 0 or more", args.to(function)?)?;
    args.within(
        call(scalar::byte_length(), [args.args[2].clone()])?,
        1..=i64::MAX,
        "a padding that is not empty",
        padded,
    )
}

fn parts(function: Arc<ScalarUDF>, call: Call) -> Result<Typed> {
    call.giving(function, &Type::array(call.first_type()))
}

fn split_to_map(mut args: Call) -> Result<Typed> {
    let (text, between, inside) = (args.take(), args.take(), args.take());
    let split = |text, delimiter| call(scalar::split_at_most(), [text, delimiter, integer(i64::MAX)]);
    // A delimiter at the end starts no entry.
    let entries = split(text, between)?;
    let count = call(scalar::collection_size(), [entries.clone()])?.held_as(&Bigint)?;
    let ends_empty = call(scalar::array_item(), [entries.clone(), count.clone()])?.expr.eq(Typed::text("").expr);
    let fewer = Typed::new(count.expr.clone() - lit(1_i64), count.data_type.clone());
    let entries = call(scalar::array_slice(), [entries, integer(1), case(vec![(ends_empty, fewer)], Some(count))?])?;
    let entries = nested::transform(entries, |entry| {
        let pair = split(entry, inside)?;
        let is_wrong = call(scalar::collection_size(), [pair.clone()])?.expr.not_eq(lit(2_i32));
        let key =
            unless(is_wrong, "split_to_map takes entries with one key and one value", nested::item(pair.clone(), 1)?)?;
        nested::row(vec![key, nested::item(pair, 2)?])
    })?;
    nested::map_of(scalar::map_from_unique_entries(), entries)
}

fn normalize(call: Call) -> Result<Typed> {
    let call = call.or_last(1, Typed::text("nfc"));
    match call.constant(1) {
        "nfc" | "nfd" | "nfkc" | "nfkd" => call.to(scalar::normalize()),
        _ => Err(Error::invalid("the form of normalize must be NFC, NFD, NFKC or NFKD")),
    }
}

/// A part that a valid URL lacks is empty.
fn url_part(args: Call) -> Result<Typed> {
    let name = args.name.trim_start_matches("url_extract_").replace("fragment", "ref").to_uppercase();
    let part = |name: &str| call(scalar::url_part(), [args.args[0].clone(), Typed::text(name)]);
    let found = coalesce(vec![part(&name)?, part("VALID")?])?;
    call(scalar::url_decode(), [found, Typed::text("+")])?.held_as(&args.first_type())
}
