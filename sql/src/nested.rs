//! Arrays, rows and lambdas, from which both dialects build their other functions of nested values.

use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::core::{get_field, named_struct};
use datafusion::logical_expr::Expr;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar::{self, Form};
use hydrofoil_functions::types::{child_type, children};

use crate::trino::Type;
use crate::typed::Typed;

/// The name vanishes once the lambda is closed, so it has only to be new.
fn parameter(data_type: DataType, declared: Type) -> Typed {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let name = format!("parameter{}", COUNT.fetch_add(1, Ordering::Relaxed));
    Typed::new(scalar::lambda_parameter(&name, &data_type), data_type).declared_as(declared)
}

fn item_of(array: &Typed) -> Typed {
    parameter(child_type(&array.data_type, 0), array.sql_type().item())
}

fn closed(form: Form, args: Vec<Typed>, parameters: &[Typed], body: Expr, returns: DataType) -> Result<Typed> {
    let parameters = parameters.iter().map(|parameter| parameter.expr.clone()).collect();
    let (function, captured) = form.close(parameters, body, returns)?;
    // The function learns the types of these when it runs.
    let captured = captured.into_iter().map(|expr| Typed::new(expr, DataType::Null));
    Typed::call(function, args.into_iter().chain(captured).collect())
}

pub fn transform(array: Typed, body: impl FnOnce(Typed) -> Result<Typed>) -> Result<Typed> {
    let item = item_of(&array);
    let body = body(item.clone())?;
    let (declared, returns) = (Type::array(body.sql_type()), DataType::new_list(body.data_type, true));
    let result =
        if body.expr == item.expr { array } else { closed(Form::Transform, vec![array], &[item], body.expr, returns)? };
    Ok(result.declared_as(declared))
}

pub fn filter(array: Typed, test: impl FnOnce(Typed) -> Result<Expr>) -> Result<Typed> {
    let (item, declared) = (item_of(&array), array.sql_type());
    let (test, returns) = (test(item.clone())?, DataType::new_list(item.data_type.clone(), true));
    Ok(closed(Form::Filter, vec![array], &[item], test, returns)?.declared_as(declared))
}

/// An array of just the last state, so that it is NULL only if the array is. `step` keeps the state's type.
pub fn reduce(array: Typed, first: Typed, step: impl FnOnce(Typed, Typed) -> Result<Typed>) -> Result<Typed> {
    let parameters = [parameter(first.data_type.clone(), first.sql_type()), item_of(&array)];
    let body = step(parameters[0].clone(), parameters[1].clone())?;
    let (declared, returns) = (Type::array(first.sql_type()), DataType::new_list(first.data_type.clone(), true));
    Ok(closed(Form::Reduce, vec![array, first], &parameters, body.expr, returns)?.declared_as(declared))
}

/// An array of just this value.
pub fn alone(value: Typed) -> Result<Typed> {
    let declared = Type::array(value.sql_type());
    Ok(Typed::call(scalar::array_repeat(), vec![Typed::literal(1_i64), value])?.declared_as(declared))
}

/// Computes the value once, however often `body` uses it.
pub fn with_value(value: Typed, body: impl FnOnce(Typed) -> Result<Typed>) -> Result<Typed> {
    match value.expr {
        Expr::Column(_) | Expr::Literal(..) | Expr::ScalarVariable(..) => body(value),
        _ => item(transform(alone(value)?, body)?, 1),
    }
}

/// NULL for a row on which the value is an error.
pub fn attempt(value: Typed) -> Result<Typed> {
    let declared = value.sql_type();
    Ok(closed(Form::Try, vec![Typed::literal(true)], &[], value.expr, value.data_type)?.declared_as(declared))
}

/// NULL outside the array.
pub fn item(array: Typed, position: i64) -> Result<Typed> {
    let declared = array.sql_type().item();
    Ok(Typed::call(scalar::array_item(), vec![array, Typed::literal(position)])?.declared_as(declared))
}

/// With fields that have no names in SQL.
pub fn row(values: Vec<Typed>) -> Result<Typed> {
    let declared = Type::row(values.iter().map(Typed::sql_type));
    let named = values.into_iter().enumerate().flat_map(|(index, value)| [Typed::text(format!("field{index}")), value]);
    Ok(Typed::call(named_struct(), named.collect())?.declared_as(declared))
}

/// Counted from 0.
pub fn field_at(row: &Typed, position: usize) -> Result<Typed> {
    let (Type::Row(declared), Some(field)) = (row.sql_type(), children(&row.data_type).get(position)) else {
        return Err(Error::invalid(format!("{} has no field {}", row.sql_type(), position.wrapping_add(1))));
    };
    let name = Typed::literal(ScalarValue::Utf8(Some(field.name().clone())));
    Ok(Typed::call(get_field(), vec![row.clone(), name])?.declared_as(declared[position].1.clone()))
}

pub fn fields(row: &Typed) -> Result<Vec<Typed>> {
    (0..children(&row.data_type).len()).map(|position| field_at(row, position)).collect()
}

/// An array of rows, as long as the longest.
pub fn zip(arrays: Vec<Typed>) -> Result<Typed> {
    let declared = Type::array(Type::row(arrays.iter().map(|array| array.sql_type().item())));
    Ok(Typed::call(scalar::array_zip(), arrays)?.declared_as(declared))
}

/// An array of rows of a key and a value.
pub fn entries(map: Typed) -> Result<Typed> {
    let declared = Type::array(map.sql_type().item());
    Ok(Typed::call(scalar::map_entries(), vec![map])?.declared_as(declared))
}

/// `build` is one of the functions that make a map of its entries.
pub fn map_of(build: std::sync::Arc<datafusion::logical_expr::ScalarUDF>, entries: Typed) -> Result<Typed> {
    let Type::Row(pair) = entries.sql_type().item() else { return Err(Error::invalid("a map is made of rows")) };
    let [(_, key), (_, value)] = &pair[..] else { return Err(Error::invalid("an entry of a map has two fields")) };
    Ok(Typed::call(build, vec![entries])?.declared_as(Type::map(key.clone(), value.clone())))
}

/// `change` takes a key and a value, and gives another pair.
pub fn transform_entries(map: Typed, change: impl FnOnce(Vec<Typed>) -> Result<Vec<Typed>>) -> Result<Typed> {
    map_of(scalar::map_from_unique_entries(), transform(entries(map)?, |entry| row(change(fields(&entry)?)?))?)
}

pub fn filter_entries(map: Typed, test: impl FnOnce(Vec<Typed>) -> Result<Expr>) -> Result<Typed> {
    map_of(scalar::map_from_first_entries(), filter(entries(map)?, |entry| test(fields(&entry)?))?)
}
