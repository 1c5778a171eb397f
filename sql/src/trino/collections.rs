//! The functions of arrays, maps and rows.

use std::sync::Arc;

use datafusion::logical_expr::{Expr, ScalarUDF, lit};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar::{self, Arithmetic};

use super::Type::{self, *};
use super::casts::{text, unless_null};
use super::functions::{Function, check_orderable};
use super::operators::condition;
use super::time::{micros, quotient, shift};
use super::{call, integer, refusal, unless};
use crate::call::Call;
use crate::nested::{self, fields, transform};
use crate::starrocks::operators::{arithmetic, case};
use crate::typed::Typed;

/// Of a sequence, or a repetition.
const MOST_ITEMS: i64 = 10_000;

pub const FUNCTIONS: &[Function] = &[
    ("row", "any...", |call| nested::row(call.args)),
    ("cardinality", "array", |call| call.giving(scalar::collection_size(), &Bigint)),
    ("cardinality", "map", |call| call.giving(scalar::collection_size(), &Bigint)),
    ("cardinality", "HyperLogLog", |call| call.to(scalar::hll_cardinality())),
    ("element_at", "array, bigint", |call| {
        call.giving(scalar::array_item_from_either_end(), &call.first_type().item())
    }),
    ("element_at", "map, any", |mut call| call.rules().map_value(scalar::map_value(), call.take(), call.take())),
    ("contains", "array, any", |call| with_item(call)?.to(scalar::array_includes())),
    ("array_position", "array, any", |call| search(scalar::array_position(), call)),
    ("array_remove", "array, any", |call| search(scalar::array_remove(), call)),
    ("array_distinct", "array", |call| call.keeping_type(scalar::array_distinct())),
    ("array_union", "array, array", |args| {
        let both = args.rules().concat(alike(args)?.args)?;
        call(scalar::array_distinct(), [both.clone()])?.held_as(&both.sql_type())
    }),
    ("array_intersect", "array, array", |call| alike(call)?.keeping_type(scalar::array_intersect())),
    ("array_except", "array, array", |call| alike(call)?.keeping_type(scalar::array_except())),
    ("arrays_overlap", "array, array", |call| alike(call)?.to(scalar::arrays_overlap())),
    ("array_sort", "array", |call| {
        check_orderable(call.name, &call.first_type()).and_then(|()| call.keeping_type(scalar::array_sort_nulls_last()))
    }),
    ("array_min array_max", "array", extreme),
    ("array_join", "array, varchar, varchar?", |mut call| {
        call.args[0] = transform(call.args[0].clone(), text)?;
        call.to(scalar::array_join())
    }),
    ("reverse", "array", |call| call.keeping_type(scalar::array_reverse())),
    ("shuffle", "array", |call| call.volatile(scalar::array_shuffle())?.held_as(&call.first_type())),
    ("slice", "array, bigint, bigint", |call| {
        let is_wrong = call.args[1].expr.clone().eq(lit(0_i64)).or(call.args[2].expr.clone().lt(lit(0_i64)));
        call.unless(
            is_wrong,
            "a position other than 0, and a length of 0 or more",
            call.keeping_type(scalar::array_slice())?,
        )
    }),
    ("flatten", "array", |call| match call.first_type().item() {
        inner @ Array(_) => call.giving(scalar::array_flatten(), &inner),
        other => Err(Error::invalid(format!("flatten takes an array of arrays, not of {other}"))),
    }),
    ("repeat", "any, integer", repeat),
    ("sequence", "bigint, bigint, bigint?", |call| sequence(call.args)),
    ("sequence", "date, date", moments),
    ("sequence", "moment, moment, interval day to second", moments),
    ("sequence", "moment, moment, interval year to month", moments),
    ("zip", "array, array...", |call| nested::zip(call.args)),
    ("transform", "array, x -> y", |mut call| transform(call.take(), |item| call.lambdas[0](vec![item]))),
    ("filter", "array, x -> boolean", |mut call| {
        nested::filter(call.take(), |item| condition(call.lambdas[0](vec![item])?))
    }),
    ("any_match all_match none_match", "array, x -> boolean", matches),
    ("reduce", "array, any, (state x) -> state, state -> y", reduce),
    ("zip_with", "array, array, (x y) -> z", |call| {
        transform(nested::zip(call.args)?, |pair| call.lambdas[0](fields(&pair)?))
    }),
    ("map", "", |call| map(vec![call.rules().array(Vec::new())?; 2])),
    ("map", "array, array", |call| map(call.args)),
    ("map_keys", "map", |call| map_part(scalar::map_keys(), 0, call)),
    ("map_values", "map", |call| map_part(scalar::map_values(), 1, call)),
    ("map_entries", "map", |mut call| nested::entries(call.take())),
    ("map_from_entries", "array", |mut call| nested::map_of(scalar::map_from_unique_entries(), call.take())),
    ("map_concat", "map, map...", |call| {
        let rules = call.rules();
        let entries = rules.unify(call.args)?.into_iter().map(nested::entries).collect::<Result<_>>()?;
        nested::map_of(scalar::map_from_last_entries(), rules.concat(entries)?)
    }),
    ("map_filter", "map, (k v) -> boolean", |mut call| {
        nested::filter_entries(call.take(), |pair| condition(call.lambdas[0](pair)?))
    }),
    ("transform_keys", "map, (k v) -> k", |call| transform_part(0, call)),
    ("transform_values", "map, (k v) -> v", |call| transform_part(1, call)),
];

fn alike(mut call: Call) -> Result<Call> {
    call.args = call.rules().unify(std::mem::take(&mut call.args))?;
    Ok(call)
}

/// Gives the value and the array's items one type.
fn with_item(mut call: Call) -> Result<Call> {
    let rules = call.rules();
    let item = rules.common_type_of([call.first_type().item(), call.args[1].sql_type()])?;
    call.args = vec![rules.convert(call.take(), &Type::array(item.clone()))?, rules.convert(call.take(), &item)?];
    if item.arrow().is_nested() {
        call.args[1] = super::call(scalar::without_inner_nulls(), [call.args[1].clone()])?;
    }
    Ok(call)
}

/// NULL cannot be searched for.
fn search(function: Arc<ScalarUDF>, call: Call) -> Result<Typed> {
    let call = with_item(call)?;
    let result = if call.name == "array_remove" { call.keeping_type(function) } else { call.to(function) };
    unless_null(&call.args[1], result?)
}

fn extreme(mut args: Call) -> Result<Typed> {
    let (item, array) = (args.first_type().item(), args.take());
    check_orderable(args.name, &item)?;
    let negated = |value| call(scalar::ieee_negate(), [value]);
    let pick = |function, array| call(function, [array, Typed::literal(true)]);
    match args.name {
        "array_min" => pick(scalar::array_min(), array),
        _ if item.is_float() => negated(pick(scalar::array_min(), transform(array, negated)?)?),
        _ => pick(scalar::array_max(), array),
    }?
    .held_as(&item)
}

fn repeat(mut args: Call) -> Result<Typed> {
    let (declared, value) = (Type::array(args.first_type()), args.take());
    let count = args.within(args.args[0].clone(), 0..=MOST_ITEMS, "a count from 0 to 10,000", args.args[0].clone())?;
    call(scalar::array_repeat(), [count, value])?.held_as(&declared)
}

fn sequence(mut args: Vec<Typed>) -> Result<Typed> {
    if let [first, last] = &args[..] {
        args.push(case(vec![(last.expr.clone().lt(first.expr.clone()), integer(-1))], Some(integer(1)))?);
    }
    nested::with_value(Typed::call(scalar::integer_sequence(), args)?, |items| {
        let is_long = call(scalar::collection_size(), [items.clone()])?.expr.gt(lit(MOST_ITEMS as i32));
        unless(is_long, "a sequence has at most 10,000 items", items)
    })
}

fn moments(mut args: Call) -> Result<Typed> {
    let (rules, step) = (args.rules(), args.args.split_off(2).pop());
    let mut ends = rules.unify(args.args)?;
    let (first, last) = (ends.remove(0), ends.remove(0));
    let own = first.sql_type();
    let span = arithmetic(Arithmetic::Subtract, micros(last.clone())?, micros(first.clone())?)?;
    let (unit, counts) = match (step.as_ref().map(Typed::sql_type), step) {
        _ if matches!(own, Zoned(..)) => return Err(refusal("a sequence of timestamps with a time zone")),
        (Some(MonthInterval), Some(step)) => {
            ("month", vec![call(scalar::clamped_months_between(), [first.clone(), last])?, step])
        }
        (_, Some(step)) if own == Date => {
            let days = rules.binary(first.clone(), &datafusion::sql::sqlparser::ast::BinaryOperator::Plus, step)?;
            let step = call(scalar::units_between(), [Typed::text("day"), first.clone(), days])?;
            ("day", vec![quotient(span, scalar::MICROS_PER_DAY)?, step])
        }
        (_, Some(step)) => ("millisecond", vec![quotient(span, 1000)?, step]),
        _ => ("day", vec![quotient(span, scalar::MICROS_PER_DAY)?]),
    };
    transform(sequence([vec![integer(0)], counts].concat())?, |count| shift(first, count, unit))
}

fn matches(mut args: Call) -> Result<Typed> {
    let not_if = |is_negated, test| if is_negated { Expr::Not(Box::new(test)) } else { test };
    let tests = transform(args.take(), |item| {
        Ok(Typed::boolean(not_if(args.name == "all_match", condition(args.lambdas[0](vec![item])?)?)))
    })?;
    Ok(Typed::boolean(not_if(args.name != "any_match", call(scalar::array_any(), [tests])?.expr)))
}

fn reduce(mut call: Call) -> Result<Typed> {
    let (rules, array, first) = (call.rules(), call.take(), call.take());
    // The state is as wide as what a step gives.
    let item = nested::item(array.clone(), 1)?;
    let stepped = call.lambdas[0](vec![first.clone(), item])?.sql_type();
    let state = rules.common_type_of([first.sql_type(), stepped])?;
    let last = nested::reduce(array, rules.convert(first, &state)?, |so_far, item| {
        let next = call.lambdas[0](vec![so_far, item])?;
        match rules.common_type(&next.sql_type(), &state) {
            Some(common) if common == state => rules.convert(next, &state),
            _ => Err(Error::invalid(format!("a step of reduce gives {}, not {state}; cast it", next.sql_type()))),
        }
    })?;
    nested::item(transform(last, |last| call.lambdas[1](vec![last]))?, 1)
}

fn map(arrays: Vec<Typed>) -> Result<Typed> {
    let declared = Type::map(arrays[0].sql_type().item(), arrays[1].sql_type().item());
    Ok(Typed::call(scalar::map_from_unique_keys(), arrays)?.declared_as(declared))
}

fn map_part(function: Arc<ScalarUDF>, index: usize, call: Call) -> Result<Typed> {
    let Row(pair) = call.first_type().item() else { return Err(Error::internal("a map has no entries")) };
    Ok(call.to(function)?.declared_as(Type::array(pair[index].1.clone())))
}

fn transform_part(index: usize, mut call: Call) -> Result<Typed> {
    nested::transform_entries(call.take(), |mut pair| {
        pair[index] = call.lambdas[0](pair.clone())?;
        Ok(pair)
    })
}
