//! What can be known of an expression without its rows.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::{split_binary, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use hydrofoil_functions::is_strict;
use hydrofoil_functions::scalar::Arithmetic;
use hydrofoil_functions::types::{decimal_shape, is_lossless};

use super::expression::{Columns, as_column, collect};
use super::tree::Ids;

/// Whether the test cannot be true when all these columns are NULL.
pub fn rejects_nulls(test: &Expr, ids: &Ids) -> bool {
    match test {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            rejects_nulls(left, ids) || rejects_nulls(right, ids)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            rejects_nulls(left, ids) && rejects_nulls(right, ids)
        }
        Expr::IsNotNull(value) | Expr::IsTrue(value) | Expr::IsFalse(value) => is_null_with(value, ids),
        _ => is_null_with(test, ids),
    }
}

/// Whether it is NULL when all these columns are.
pub fn is_null_with(expression: &Expr, ids: &Ids) -> bool {
    let is_null = |part: &Expr| is_null_with(part, ids);
    match expression {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::And | Operator::Or => is_null(left) && is_null(right),
            Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => false,
            _ => is_null(left) || is_null(right),
        },
        Expr::Not(value) | Expr::Negative(value) => is_null(value),
        Expr::Cast(cast) => is_null(&cast.expr),
        Expr::Like(like) => is_null(&like.expr),
        Expr::InList(list) => !list.list.is_empty() && is_null(&list.expr),
        Expr::ScalarFunction(call) => is_strict(&call.func) && call.args.iter().any(is_null),
        _ => as_column(expression).is_some_and(|id| ids.contains(&id)),
    }
}

/// An expression that may fail must not run on rows that the query would not have given it.
pub fn may_fail(expression: &Expr, columns: &Columns) -> bool {
    let is_safe = |part: &Expr| match part {
        Expr::ScalarFunction(_) => magnitude(part, columns).is_some(),
        Expr::Cast(cast) => matches!(
            (columns.type_of(&cast.expr), columns.type_of(part)),
            (Ok(from), Ok(to)) if is_lossless(&from, &to)
        ),
        Expr::BinaryExpr(binary) => !binary.op.is_numerical_operators(),
        Expr::Like(like) => like.pattern.as_literal().is_some(),
        Expr::Negative(_) | Expr::SimilarTo(_) => false,
        _ => true,
    };
    !collect(expression, |part| (!is_safe(part)).then_some(())).is_empty()
}

/// Whether a sum of its values cannot overflow, short of four billion of the largest in one group.
pub fn is_summable(expression: &Expr, columns: &Columns) -> bool {
    const MOST_ROWS: f64 = 4e9;
    let room = match columns.type_of(expression) {
        Ok(DataType::Decimal128(_, scale)) => capacity(&DataType::Decimal128(38, scale)),
        _ => capacity(&DataType::Int64),
    };
    magnitude(expression, columns).zip(room).is_some_and(|(most, room)| most * MOST_ROWS < room)
}

/// A bound on an integer or decimal. `None` for a function that may fail.
fn magnitude(expression: &Expr, columns: &Columns) -> Option<f64> {
    let room = capacity(&columns.type_of(expression).ok()?)?;
    let most = match expression {
        Expr::Literal(value, _) => return Some(number(value).map_or(0.0, f64::abs)),
        Expr::Cast(cast) => magnitude(&cast.expr, columns)?,
        Expr::Case(case) => {
            let mut results = case.when_then_expr.iter().map(|branch| &branch.1).chain(&case.else_expr);
            return results.try_fold(0.0, |most: f64, result| Some(most.max(magnitude(result, columns)?)));
        }
        Expr::ScalarFunction(call) => {
            let [left, right] = call.args.as_slice() else { return None };
            let is = |operation: Arithmetic| call.func == operation.function();
            let (first, second) = (magnitude(left, columns)?, magnitude(right, columns)?);
            if is(Arithmetic::Add) || is(Arithmetic::Subtract) {
                first + second
            } else if is(Arithmetic::Multiply) {
                first * second
            } else if is(Arithmetic::Divide) && right.as_literal().is_some() && second >= 1.0 {
                first
            } else {
                return None;
            }
        }
        _ => return Some(room),
    };
    // A result's type has room for any operands, unless it is the widest there is.
    let is_widest = matches!(columns.type_of(expression).ok()?, DataType::Int64 | DataType::Decimal128(38, _));
    (!is_widest || most < room * 0.99).then_some(most.min(room))
}

fn capacity(data_type: &DataType) -> Option<f64> {
    let (precision, scale) = decimal_shape(data_type)?;
    Some(match data_type.primitive_width()? {
        bytes if data_type.is_integer() => 2f64.powi(8 * bytes as i32 - 1),
        _ => 10f64.powi(i32::from(precision) - i32::from(scale)),
    })
}

fn number(value: &ScalarValue) -> Option<f64> {
    match value.cast_to(&DataType::Float64).ok()? {
        ScalarValue::Float64(number) => number,
        _ => None,
    }
}

pub fn follows_from(test: &Expr, known: &[Expr]) -> bool {
    let holds = |part: &Expr| known.contains(part) || part != test && follows_from(part, known);
    split_binary(test, Operator::Or).into_iter().any(|case| split_conjunction(case).into_iter().all(holds))
}
