//! The functions of arrays and maps. NULL is an item like any other, and can be searched for.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, ScalarUDF, lit};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar;
use hydrofoil_functions::types::{MAX_PRECISION, child_type};

use super::coercion::{common_type, condition, number, unify};
use super::functions::Kind::*;
use super::functions::Meaning::*;
use super::functions::{Call, Function, array, takes};
use super::operators::{case, coalesce, text};
use crate::nested::{self, fields, transform};
use crate::typed::Typed;

pub const FUNCTIONS: &[Function] = &[
    ("array_contains", takes(&[Array, Any]), Built(|call| is_positive(search(scalar::array_position(), call)?))),
    (
        "array_position",
        takes(&[Array, Any]),
        Built(|call| Ok(search(scalar::array_position(), call)?.cast(&DataType::Int32))),
    ),
    ("array_remove", takes(&[Array, Any]), Built(|call| search(scalar::array_remove(), call))),
    (
        "array_append",
        takes(&[Array, Any]),
        Built(|mut call| alike(scalar::array_concat(), vec![call.take(), array(call.args)?])),
    ),
    ("array_concat", takes(&[Array]).or_more(), Built(|call| alike(scalar::array_concat(), call.args))),
    ("array_intersect", takes(&[Array, Array]), Built(|call| alike(scalar::array_intersect(), call.args))),
    ("arrays_overlap", takes(&[Array, Array]), Built(overlap)),
    ("array_distinct", takes(&[Array]), Same(scalar::array_distinct)),
    ("array_sort", takes(&[Array]), Same(scalar::array_sort_nulls_first)),
    (
        "array_min",
        takes(&[Array]),
        Built(|mut call| Typed::call(scalar::array_min(), vec![call.take(), Typed::literal(false)])),
    ),
    (
        "array_max",
        takes(&[Array]),
        Built(|mut call| Typed::call(scalar::array_max(), vec![call.take(), Typed::literal(false)])),
    ),
    ("array_sum", takes(&[Array]), Built(sum)),
    ("array_join", takes(&[Array, Text, Text]).optional(1), Built(join)),
    ("array_slice", takes(&[Array, Integer, Integer]).optional(1), Built(slice)),
    ("array_map transform", takes(&[Array]).or_more(), WithLambda(|call| each(&call))),
    ("array_filter", takes(&[Array]).or_more(), WithLambda(filter)),
    ("any_match all_match", takes(&[Array]).or_more(), WithLambda(matches)),
    ("map_keys", takes(&[Map]), Same(scalar::map_keys)),
    ("map_values", takes(&[Map]), Same(scalar::map_values)),
    (
        "map_filter",
        takes(&[Map]),
        WithLambda(|mut call| nested::filter_entries(call.take(), |pair| condition(apply(&call, pair)?))),
    ),
    ("transform_values", takes(&[Map]), WithLambda(transform_values)),
];

fn is_positive(count: Typed) -> Result<Typed> {
    Ok(Typed::boolean(count.cast(&DataType::Int64).expr.gt(lit(0_i64))))
}

fn alike(function: Arc<ScalarUDF>, arrays: Vec<Typed>) -> Result<Typed> {
    Typed::call(function, unify(arrays)?)
}

fn search(function: Arc<ScalarUDF>, mut call: Call) -> Result<Typed> {
    let (items, value) = (call.take(), call.take());
    let common = common_type(&child_type(&items.data_type, 0), &value.data_type)?;
    Typed::call(function, vec![items.cast(&DataType::new_list(common.clone(), true)), value.cast(&common)])
}

fn overlap(call: Call) -> Result<Typed> {
    is_positive(Typed::call(scalar::collection_size(), vec![alike(scalar::array_intersect(), call.args)?])?)
}

/// NULL if it has no value.
fn sum(mut call: Call) -> Result<Typed> {
    let items = transform(call.take(), number)?;
    let total_type = match child_type(&items.data_type, 0) {
        DataType::Decimal128(_, scale) => DataType::Decimal128(MAX_PRECISION, scale),
        whole if whole.is_integer() => DataType::Int64,
        _ => DataType::Float64,
    };
    Typed::call(scalar::array_sum(), vec![items.cast(&DataType::new_list(total_type, true))])
}

fn join(mut call: Call) -> Result<Typed> {
    call.args[0] = transform(call.args[0].clone(), |item| Ok(text(item)))?;
    Typed::call(scalar::array_join(), call.args)
}

fn slice(mut call: Call) -> Result<Typed> {
    Typed::call(scalar::array_slice(), vec![call.take(), call.take(), call.take_or(Typed::literal(i64::MAX))])
}

fn apply(call: &Call, values: Vec<Typed>) -> Result<Typed> {
    let lambda = call.lambdas.first().ok_or_else(|| Error::invalid(format!("{} takes a lambda", call.name)))?;
    lambda(values)
}

/// The lambda's result for the items at each position.
fn each(call: &Call) -> Result<Typed> {
    let [first, others @ ..] = &call.args[..] else { return Err(Error::internal("there is no array")) };
    if others.is_empty() {
        return transform(first.clone(), |item| apply(call, vec![item]));
    }
    let size = |array: &Typed| Typed::call(scalar::collection_size(), vec![array.clone()]).map(|size| size.expr);
    let differ = others
        .iter()
        .try_fold(lit(false), |differ, other| Ok::<_, Error>(differ.or(size(other)?.not_eq(size(first)?))))?;
    let results = transform(nested::zip(call.args.clone())?, |items| apply(call, fields(&items)?))?;
    let message = Typed::text(format!("{} takes arrays of one length", call.name));
    Typed::call(scalar::unless(), vec![message, Typed::boolean(differ), results])
}

/// By a lambda, or by a second array of conditions.
fn filter(mut call: Call) -> Result<Typed> {
    let conditions = match (call.lambdas.len(), call.args.len()) {
        (1, 1) => return nested::filter(call.take(), |item| condition(apply(&call, vec![item])?)),
        (0, 2) => call.args[1].clone(),
        _ => each(&call)?,
    };
    let items = call.take();
    let count = Typed::call(scalar::collection_size(), vec![items.clone()])?;
    let conditions = Typed::call(scalar::array_slice(), vec![conditions, Typed::literal(1_i64), count])?;
    let none = Typed::call(scalar::array_repeat(), vec![Typed::literal(0_i64), Typed::literal(false)])?;
    let pairs = nested::zip(vec![items, coalesce(vec![conditions, none])?])?;
    transform(nested::filter(pairs, |pair| condition(nested::field_at(&pair, 1)?))?, |pair| nested::field_at(&pair, 0))
}

fn matches(mut call: Call) -> Result<Typed> {
    let not_if_all = |test| if call.name == "all_match" { Expr::Not(Box::new(test)) } else { test };
    let results = if call.lambdas.is_empty() && call.args.len() == 1 { call.args.remove(0) } else { each(&call)? };
    let tests = transform(results, |result| Ok(Typed::boolean(not_if_all(condition(result)?))))?;
    Ok(Typed::boolean(not_if_all(Typed::call(scalar::array_any(), vec![tests])?.expr)))
}

fn transform_values(mut call: Call) -> Result<Typed> {
    nested::transform_entries(call.take(), |pair| Ok(vec![pair[0].clone(), apply(&call, pair)?]))
}

/// The conditions of an array that is written out.
pub fn conditions(name: &str, array: Typed) -> Result<Vec<Expr>> {
    match (&array.expr, array.value()) {
        (Expr::ScalarFunction(call), _) if call.name() == "make_array" => {
            call.args.iter().map(|item| condition(Typed::new(item.clone(), child_type(&array.data_type, 0)))).collect()
        }
        _ => Err(Error::invalid(format!("{name} takes an array of conditions on columns, as in [a = 1, a = 2]"))),
    }
}

/// An array of the row's time and the number of each step whose condition holds.
pub fn events(time: Typed, conditions: Vec<Expr>) -> Result<Typed> {
    let steps = (1_i64..).zip(conditions).map(|(step, holds)| case(vec![(holds, Typed::literal(step))], None));
    let steps = nested::filter(array(steps.collect::<Result<_>>()?)?, |step| {
        Ok(step.expr.is_not_null().and(time.expr.clone().is_not_null()))
    })?;
    transform(steps, |step| nested::row(vec![time, step]))
}
