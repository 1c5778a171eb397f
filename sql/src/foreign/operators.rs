//! Arithmetic, `||`, `LIKE`, intervals and subscripts.

use arrow::datatypes::DataType::*;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, UnaryOperator};
use hydrofoil_conf::Result;
use hydrofoil_conf::ViewEngine::Hive;
use hydrofoil_functions::scalar;
use hydrofoil_functions::type_name;
use hydrofoil_functions::types::children;

use super::Rules;
use super::types::{constant_integer, is_exact};
use crate::parser::tokens::DIV;
use crate::starrocks::coercion::common_type;
use crate::starrocks::operators;
use crate::typed::Typed;

/// The engines round a result that would need over 38 digits, but never to fewer places than this.
const PLACES_ALWAYS_KEPT: i8 = 6;

impl Rules<'_> {
    pub fn binary(&self, left: Typed, operator: &BinaryOperator, right: Typed) -> Result<Typed> {
        use BinaryOperator::{Custom, Divide, Minus, Modulo, Multiply, Plus, StringConcat};
        let types = [left.data_type.clone(), right.data_type.clone()];
        let are_integers = types.iter().all(|operand| operand.is_integer());
        let are_exact = types.iter().all(is_exact);
        // FLOAT is left out, as the engines compute in single precision.
        let are_doubles = !are_exact && types.iter().all(|operand| is_exact(operand) || *operand == Float64);
        let refuse = || self.refuse(format_args!("{} {operator} {}", type_name(&types[0]), type_name(&types[1])));
        let is_strict = self.view.is_strict;
        let result = match operator {
            StringConcat if types.iter().all(|operand| matches!(operand, Utf8View | Null)) => {
                return operators::binary(left, operator, right);
            }
            Divide if is_strict && (are_integers || are_doubles) => {
                return Typed::call(scalar::strict_divide(), vec![left.cast(&Float64), right.cast(&Float64)]);
            }
            Custom(name) if name == DIV && is_strict && are_integers => {
                return Typed::call(scalar::strict_quotient(), vec![left, right]);
            }
            Modulo if is_strict && are_integers => Typed::call(scalar::strict_remainder(), vec![left, right])?,
            // Each engine and release has its own scale for a quotient of decimals.
            Divide if are_integers || are_doubles => return operators::binary(left, operator, right),
            Custom(name) if name == DIV && are_integers => return operators::binary(left, operator, right),
            Modulo if are_integers => operators::binary(left, operator, right)?,
            Plus | Minus | Multiply if are_exact || are_doubles => operators::binary(left, operator, right)?,
            _ => return refuse(),
        };
        match result.data_type {
            // They do not widen it, so what wraps there overflows here.
            _ if are_integers => Ok(result.cast(&common_type(&types[0], &types[1])?)),
            Decimal128(_, scale) if scale > PLACES_ALWAYS_KEPT => refuse(),
            _ => Ok(result),
        }
    }

    pub fn signed(&self, sign: UnaryOperator, value: Typed) -> Result<Typed> {
        let data_type = value.data_type.clone();
        if !is_exact(&data_type) && data_type != Float64 {
            return self.refuse(format_args!("{sign}{}", type_name(&data_type)));
        }
        Ok(operators::unary(sign, value)?.cast(&data_type))
    }

    pub fn like(&self, value: Typed, pattern: &Typed, negated: bool) -> Result<Expr> {
        let (Utf8View, Some(pattern)) = (&value.data_type, pattern.constant_text()) else {
            return self.refuse("LIKE of anything but text and a constant");
        };
        // They agree with us only on an escaped wildcard.
        if !pattern.split('\\').skip(1).all(|escaped| escaped.starts_with(['%', '_'])) {
            return self.refuse(format_args!("the backslash in LIKE '{pattern}'"));
        }
        Ok(operators::like(value, Typed::text(pattern), negated, false))
    }

    /// A date and some days, months or years. It stays a date, except in Hive.
    pub fn shifted(&self, date: Typed, interval: &ast::Interval, count: &Typed, is_forward: bool) -> Result<Typed> {
        let unit = interval.leading_field.as_ref().map(|unit| unit.to_string().to_lowercase()).unwrap_or_default();
        let count = constant_integer(count).or_else(|| count.constant_text()?.parse().ok());
        let count = count.and_then(|count| count.checked_mul(if is_forward { 1 } else { -1 }));
        match (&date.data_type, count, unit.trim_end_matches('s'), &interval.last_field) {
            (Date32, Some(count), unit @ ("day" | "month" | "year"), None) if !self.is(Hive) => {
                Ok(Typed::call(scalar::add_interval(), vec![date, Typed::literal(count), Typed::text(unit)])?
                    .cast(&Date32))
            }
            _ => self.refuse(format_args!("{} with {interval}", type_name(&date.data_type))),
        }
    }

    /// Hive and Spark count from 0.
    pub fn subscript(&self, collection: Typed, index: Typed) -> Result<Typed> {
        match (&collection.data_type, constant_integer(&index)) {
            (List(_), Some(position @ 0..)) => {
                let item = if self.view.is_strict { scalar::strict_array_item() } else { scalar::array_item() };
                Typed::call(item, vec![collection, Typed::literal(position.saturating_add(1))])
            }
            (Map(entries, _), _) => {
                self.alike([children(entries.data_type())[0].data_type(), &index.data_type])?;
                operators::subscript(collection, index)
            }
            _ => self.refuse("an array subscript other than a constant of 0 or more"),
        }
    }
}
