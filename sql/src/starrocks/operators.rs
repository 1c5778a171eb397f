//! Operators, and the other forms that are not written as calls.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::core::get_field;
use datafusion::logical_expr::expr::{Case, Like};
use datafusion::logical_expr::{Expr, Operator, binary_expr};
use datafusion::sql::sqlparser::ast::{BinaryOperator, UnaryOperator};
use hydrofoil_conf::{Error, ErrorKind, Result, did_you_mean};
use hydrofoil_functions::scalar::{self, Arithmetic};
use hydrofoil_functions::type_name;
use hydrofoil_functions::types::children;

use super::coercion::{common_type_of, comparison_type, condition, number};
use super::literal::exactly_as;
use super::types::cast;
use crate::parser::tokens::{DIV, IS_DISTINCT_FROM};
use crate::typed::{Typed, balanced};

pub fn comparison_operator(written: &BinaryOperator) -> Option<Operator> {
    Some(match written {
        BinaryOperator::Eq => Operator::Eq,
        BinaryOperator::NotEq => Operator::NotEq,
        BinaryOperator::Lt => Operator::Lt,
        BinaryOperator::LtEq => Operator::LtEq,
        BinaryOperator::Gt => Operator::Gt,
        BinaryOperator::GtEq => Operator::GtEq,
        BinaryOperator::Spaceship => Operator::IsNotDistinctFrom,
        BinaryOperator::Custom(name) if name == IS_DISTINCT_FROM => Operator::IsDistinctFrom,
        _ => return None,
    })
}

/// A constant takes the other side's type where it can, so that a column is compared without a cast.
fn adapted(value: Typed, other: &DataType) -> Typed {
    value.value().and_then(|constant| exactly_as(constant, other)).map_or(value, Typed::literal)
}

pub fn compare(left: Typed, operator: Operator, right: Typed) -> Result<Expr> {
    let right = adapted(right, &left.data_type);
    let left = adapted(left, &right.data_type);
    let common = comparison_type(&left.data_type, &right.data_type)?;
    Ok(binary_expr(left.cast(&common).expr, operator, right.cast(&common).expr))
}

/// Means exactly what the equalities would, so items that compare in different types make a list for each type.
pub fn in_list(value: Typed, items: Vec<Typed>, negated: bool) -> Result<Expr> {
    let mut lists: Vec<(DataType, Vec<Expr>)> = Vec::new();
    for item in items {
        let item = adapted(item, &value.data_type);
        let common = comparison_type(&value.data_type, &item.data_type)?;
        let item = item.cast(&common).expr;
        match lists.iter_mut().find(|(data_type, _)| *data_type == common) {
            Some((_, list)) => list.push(item),
            None => lists.push((common, vec![item])),
        }
    }
    let tests = lists.into_iter().map(|(common, list)| value.clone().cast(&common).expr.in_list(list, negated));
    Ok(balanced(tests.collect(), if negated { Operator::And } else { Operator::Or }))
}

pub fn arithmetic(operation: Arithmetic, left: Typed, right: Typed) -> Result<Typed> {
    Typed::call(operation.function(), vec![number(left)?, number(right)?])
}

pub fn bitwise(operator: Operator, left: Typed, right: Typed) -> Result<Typed> {
    let (left, right) = (cast(left, &DataType::Int64)?, cast(right, &DataType::Int64)?);
    if operator == Operator::BitwiseXor {
        return Typed::call(scalar::bit_xor(), vec![left, right]);
    }
    Ok(Typed::new(binary_expr(left.expr, operator, right.expr), DataType::Int64))
}

pub fn binary(left: Typed, operator: &BinaryOperator, right: Typed) -> Result<Typed> {
    match operator {
        BinaryOperator::Plus => arithmetic(Arithmetic::Add, left, right),
        BinaryOperator::Minus => arithmetic(Arithmetic::Subtract, left, right),
        BinaryOperator::Multiply => arithmetic(Arithmetic::Multiply, left, right),
        BinaryOperator::Divide => arithmetic(Arithmetic::Divide, left, right),
        BinaryOperator::Modulo => arithmetic(Arithmetic::Remainder, left, right),
        BinaryOperator::Custom(name) if name == DIV => arithmetic(Arithmetic::Quotient, left, right),
        BinaryOperator::BitwiseAnd => bitwise(Operator::BitwiseAnd, left, right),
        BinaryOperator::BitwiseOr => bitwise(Operator::BitwiseOr, left, right),
        BinaryOperator::BitwiseXor => bitwise(Operator::BitwiseXor, left, right),
        BinaryOperator::Xor => Ok(Typed::boolean(condition(left)?.not_eq(condition(right)?))),
        BinaryOperator::Arrow => super::json::at(left, right),
        BinaryOperator::StringConcat => Typed::call(scalar::concat(), vec![text(left), text(right)]),
        other => Err(Error::unsupported(format!("the operator {other} is not supported"))),
    }
}

pub fn unary(operator: UnaryOperator, value: Typed) -> Result<Typed> {
    match operator {
        UnaryOperator::Plus => number(value),
        UnaryOperator::Minus => Typed::call(scalar::negate(), vec![widened(number(value)?)]),
        UnaryOperator::Not | UnaryOperator::BangNot => Ok(Typed::boolean(Expr::Not(Box::new(condition(value)?)))),
        UnaryOperator::BitwiseNot => bitwise(Operator::BitwiseXor, value, Typed::literal(-1_i64)),
        other => Err(Error::unsupported(format!("the operator {other} is not supported"))),
    }
}

/// An integer as BIGINT, so that changing its sign cannot overflow a narrow type.
pub fn widened(value: Typed) -> Typed {
    if value.data_type.is_integer() { value.cast(&DataType::Int64) } else { value }
}

pub fn text(value: Typed) -> Typed {
    value.cast(&DataType::Utf8View)
}

pub fn like(value: Typed, pattern: Typed, negated: bool, ignores_case: bool) -> Expr {
    Expr::Like(Like::new(negated, Box::new(text(value).expr), Box::new(text(pattern).expr), None, ignores_case))
}

pub fn regexp(value: Typed, pattern: Typed) -> Result<Typed> {
    Typed::call(scalar::regexp_matches(), vec![text(value), text(pattern)])
}

pub fn case(branches: Vec<(Expr, Typed)>, otherwise: Option<Typed>) -> Result<Typed> {
    let data_type =
        common_type_of(branches.iter().map(|(_, result)| result).chain(&otherwise).map(|result| &result.data_type))?;
    let result = |value: Typed| Box::new(value.cast(&data_type).expr);
    let branches = branches.into_iter().map(|(test, value)| (Box::new(test), result(value))).collect();
    Ok(Typed::new(Expr::Case(Case::new(None, branches, otherwise.map(result))), data_type))
}

pub fn coalesce(mut values: Vec<Typed>) -> Result<Typed> {
    match values.pop() {
        Some(last) if values.is_empty() => Ok(last),
        last => case(values.into_iter().map(|value| (value.expr.clone().is_not_null(), value)).collect(), last),
    }
}

pub fn subscript(collection: Typed, index: Typed) -> Result<Typed> {
    match &collection.data_type {
        DataType::List(_) => Typed::call(scalar::array_item(), vec![collection, cast(index, &DataType::Int64)?]),
        DataType::Map(entries, _) => {
            let key_type = children(entries.data_type())[0].data_type();
            let index = adapted(index, key_type);
            let common = comparison_type(key_type, &index.data_type)?;
            Typed::call(scalar::map_value(), vec![collection, index.cast(&common)])
        }
        DataType::Null => Ok(collection),
        other => {
            Err(Error::invalid(format!("cannot take a subscript of {}; it needs an array or a map", type_name(other))))
        }
    }
}

pub fn field(parent: Typed, name: &str) -> Result<Typed> {
    let fields = if let DataType::Struct(fields) = &parent.data_type { fields.as_ref() } else { &[] };
    let names = || fields.iter().map(|field| field.name());
    let Some(found) = names().find(|field| *field == name).or_else(|| names().find(|field| same_name(field, name)))
    else {
        let message = format!("{} has no field `{name}`{}", type_name(&parent.data_type), did_you_mean(name, names()));
        return Err(Error::new(ErrorKind::UnknownColumn, message));
    };
    let name = Typed::literal(ScalarValue::Utf8(Some(found.clone())));
    Typed::call(get_field(), vec![parent, name])
}

/// Names of columns and fields ignore case.
pub fn same_name(first: &str, second: &str) -> bool {
    first.eq_ignore_ascii_case(second) || !first.is_ascii() && first.to_lowercase() == second.to_lowercase()
}
