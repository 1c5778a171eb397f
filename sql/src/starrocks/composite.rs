//! The functions of BITMAP and HLL values, and those that make maps and structs.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::core::named_struct;
use datafusion::logical_expr::ScalarUDF;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::{scalar, type_name};

use super::functions::Kind::*;
use super::functions::Meaning::*;
use super::functions::{Call, Function, array, takes};
use super::operators::text;
use crate::typed::Typed;

pub const FUNCTIONS: &[Function] = &[
    ("to_bitmap", takes(&[Any]), Built(|mut call| to_bitmap(call.take()))),
    ("bitmap_hash", takes(&[Text]), Built(|call| or_else(scalar::bitmap_hash(), call, empty_set()))),
    ("hll_hash", takes(&[Text]), Built(|call| or_else(scalar::hll_hash(), call, empty_set()))),
    ("bitmap_empty hll_empty", takes(&[]), Built(|_| Ok(empty_set()))),
    ("bitmap_from_string", takes(&[Text]), Same(scalar::bitmap_from_string)),
    ("bitmap_to_string", takes(&[Set]), Same(scalar::bitmap_to_string)),
    ("bitmap_count", takes(&[Set]), Built(|call| or_else(scalar::bitmap_count(), call, Typed::literal(0_i64)))),
    ("bitmap_min", takes(&[Set]), Same(scalar::bitmap_min)),
    ("bitmap_max", takes(&[Set]), Same(scalar::bitmap_max)),
    ("bitmap_and", takes(&[Set, Set]), Same(scalar::bitmap_and)),
    ("bitmap_or", takes(&[Set, Set]), Same(scalar::bitmap_or)),
    ("bitmap_xor", takes(&[Set, Set]), Same(scalar::bitmap_xor)),
    ("bitmap_andnot", takes(&[Set, Set]), Same(scalar::bitmap_andnot)),
    ("bitmap_has_any", takes(&[Set, Set]), Same(scalar::bitmap_has_any)),
    ("bitmap_contains", takes(&[Set, Integer]), Same(scalar::bitmap_contains)),
    ("hll_cardinality", takes(&[Set]), Same(scalar::hll_cardinality)),
    ("map", takes(&[Any]).optional(1).or_more(), Built(|call| map(call.args))),
    ("map_from_arrays", takes(&[Any, Any]), Built(|call| map_from_arrays(call.args))),
    ("row struct", takes(&[Any]).or_more(), Built(numbered_struct)),
    ("named_struct", takes(&[Any, Any]).or_more(), Built(|call| structure(call.args))),
];

pub fn set(value: Typed) -> Result<Typed> {
    match &value.data_type {
        DataType::BinaryView | DataType::Null => Ok(value.cast(&DataType::BinaryView)),
        other => Err(Error::invalid(format!(
            "{} is not a BITMAP or an HLL; convert it with to_bitmap, bitmap_hash or hll_hash",
            type_name(other)
        ))),
    }
}

pub fn to_bitmap(value: Typed) -> Result<Typed> {
    let value = if value.data_type.is_integer() { value.cast(&DataType::Int64) } else { text(value) };
    Typed::call(scalar::to_bitmap(), vec![value])
}

fn empty_set() -> Typed {
    Typed::literal(ScalarValue::BinaryView(Some(Vec::new())))
}

/// `for_null` is the result for a NULL argument.
fn or_else(function: Arc<ScalarUDF>, mut call: Call, for_null: Typed) -> Result<Typed> {
    let argument = call.take();
    match argument.value().map(ScalarValue::is_null) {
        Some(true) => Ok(for_null),
        Some(false) => Typed::call(function, vec![argument]),
        None => {
            let is_null = argument.expr.clone().is_null();
            super::operators::case(vec![(is_null, for_null)], Some(Typed::call(function, vec![argument])?))
        }
    }
}

/// Of keys and values in turn.
pub fn map(entries: Vec<Typed>) -> Result<Typed> {
    if !entries.len().is_multiple_of(2) {
        return Err(Error::invalid("map takes a value after each key"));
    }
    let part = |first: usize| array(entries.iter().skip(first).step_by(2).cloned().collect());
    map_from_arrays(vec![part(0)?, part(1)?])
}

fn map_from_arrays(args: Vec<Typed>) -> Result<Typed> {
    match (&args[0].data_type, &args[1].data_type) {
        (DataType::List(key), DataType::List(_)) if !key.data_type().is_nested() => {
            Typed::call(scalar::map_from_arrays(), args)
        }
        _ => Err(Error::invalid("a map is made of an array of scalar keys and an array of values")),
    }
}

fn numbered_struct(call: Call) -> Result<Typed> {
    structure((1..).zip(call.args).flat_map(|(number, value)| [Typed::text(format!("col{number}")), value]).collect())
}

/// Of names and values in turn.
fn structure(members: Vec<Typed>) -> Result<Typed> {
    let names: Option<std::collections::HashSet<_>> =
        members.iter().step_by(2).map(|name| name.constant_text().map(str::to_lowercase)).collect();
    if names.is_none_or(|names| names.len() * 2 != members.len() || names.contains("")) {
        return Err(Error::invalid("named_struct takes a different constant name before each value"));
    }
    Typed::call(named_struct(), members)
}
