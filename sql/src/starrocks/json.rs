//! The functions that make JSON values. Those are text, which is declared as JSON so that it is not quoted again.

use arrow::datatypes::DataType;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar::{self, JsonStyle};

use super::functions::Kind::*;
use super::functions::Meaning::*;
use super::functions::{Call, Function, array, takes};
use super::operators::{coalesce, text};
use crate::trino::Type;
use crate::trino::json::to_json;
use crate::typed::Typed;

pub const FUNCTIONS: &[Function] = &[
    ("parse_json", takes(&[Text]), Built(|mut call| parsed(call.take()))),
    ("json_query json_extract", takes(&[Text, Text]), Built(|mut call| at(call.take(), call.take()))),
    ("json_unquote", takes(&[Text]), Built(|mut call| unquoted(call.take()))),
    ("json_keys", takes(&[Text, Text]).optional(1), Built(keys)),
    ("json_array", takes(&[Any]).optional(1).or_more(), Built(|call| parsed(written(members(call.args)?)?))),
    ("json_object", takes(&[Any]).optional(1).or_more(), Built(object)),
    ("to_json", takes(&[Any]), Built(|mut call| parsed(written(call.take())?))),
    ("get_json_string get_json_object", takes(&[Text, Text]), Same(scalar::json_text)),
    ("get_json_int", takes(&[Text, Text]), Built(integer)),
    ("get_json_double", takes(&[Text, Text]), Built(|call| read_as(call, &DataType::Float64))),
    ("get_json_bool", takes(&[Text, Text]), Built(|call| read_as(call, &DataType::Boolean))),
    ("json_exists", takes(&[Text, Text]), Same(scalar::json_exists)),
    (
        "json_length",
        takes(&[Text, Text]).optional(1),
        Built(|mut call| Typed::call(scalar::json_length(), vec![call.take(), call.take_or(Typed::text("$"))])),
    ),
];

fn parsed(text: Typed) -> Result<Typed> {
    Ok(Typed::call(scalar::parse_json(), vec![text])?.declared_as(Type::Json))
}

fn written(value: Typed) -> Result<Typed> {
    to_json(value, JsonStyle::Spaced)
}

/// `json -> path`
pub fn at(json: Typed, path: Typed) -> Result<Typed> {
    Ok(Typed::call(scalar::json_at(), vec![text(json), text(path)])?.declared_as(Type::Json))
}

/// Text that is not JSON becomes a JSON string.
pub fn cast_to_json(value: Typed) -> Result<Typed> {
    match value.sql_type() {
        Type::Varchar(_) => parsed(coalesce(vec![parsed(value.clone())?, written(value)?])?),
        _ => parsed(written(value)?),
    }
}

/// What a cast of JSON reads: a string without its quotes.
pub fn cast_source(value: Typed) -> Result<Typed> {
    match value.declared {
        Some(Type::Json) => Typed::call(scalar::json_text(), vec![value, Typed::text("$")]),
        _ => Ok(value),
    }
}

fn unquoted(value: Typed) -> Result<Typed> {
    coalesce(vec![Typed::call(scalar::json_scalar(), vec![parsed(value.clone())?])?, value])
}

fn keys(mut call: Call) -> Result<Typed> {
    Ok(Typed::call(scalar::json_keys(), vec![call.take(), call.take_or(Typed::text("$"))])?.declared_as(Type::Json))
}

fn members(values: Vec<Typed>) -> Result<Typed> {
    let members = array(values.into_iter().map(written).collect::<Result<_>>()?)?;
    members.held_as(&Type::array(Type::Json))
}

fn object(call: Call) -> Result<Typed> {
    if !call.args.len().is_multiple_of(2) {
        return Err(Error::invalid("json_object takes a value after each name"));
    }
    if call.args.is_empty() {
        return parsed(Typed::text("{}"));
    }
    let member = |(index, arg): (usize, Typed)| if index % 2 == 0 { Ok(text(arg)) } else { written(arg) };
    let members = call.args.into_iter().enumerate().map(member).collect::<Result<_>>()?;
    Ok(Typed::call(scalar::json_object(), members)?.declared_as(Type::Json))
}

fn read_as(call: Call, data_type: &DataType) -> Result<Typed> {
    Ok(Typed::call(scalar::json_text(), call.args)?.cast(data_type))
}

/// A fraction is cut off, as in a cast.
fn integer(call: Call) -> Result<Typed> {
    let value = Typed::call(scalar::json_text(), call.args)?;
    coalesce(vec![value.clone().cast(&DataType::Int64), value.cast(&DataType::Float64).cast(&DataType::Int64)])
}
