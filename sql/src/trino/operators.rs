//! Operators, and the other forms that are not written as calls.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions_nested::make_array::make_array_udf;
use datafusion::logical_expr::{Expr, Operator, lit};
use datafusion::sql::sqlparser::ast::BinaryOperator;
use hydrofoil_conf::{Error, ErrorKind, Result, did_you_mean};
use hydrofoil_functions::scalar::{self, Arithmetic};
use hydrofoil_functions::types::{MAX_PRECISION, is_lossless};

use super::Type::{self, *};
use super::casts::unpadded;
use super::types::{LONGEST_CHAR, VARCHAR};
use super::{Trino, call, refusal, unless};
use crate::nested;
use crate::starrocks::literal::exactly_as;
use crate::starrocks::operators::{self as plain, same_name};
use crate::typed::{Typed, balanced};

pub(super) fn mismatch(left: &Type, operator: impl std::fmt::Display, right: &Type) -> Error {
    Error::invalid(format!("cannot apply {left} {operator} {right}; cast one of them"))
}

pub fn condition(value: Typed) -> Result<Expr> {
    match value.sql_type() {
        Boolean | Unknown => Ok(value.cast(&DataType::Boolean).expr),
        other => Err(Error::invalid(format!("a condition must be a boolean, not {other}; write a comparison"))),
    }
}

/// A whole constant in StarRocks' type for it, so that both dialects build one expression.
fn narrowest(value: Typed) -> Typed {
    let constant = value.value().filter(|_| value.data_type == DataType::Int32);
    let narrow = [DataType::Int8, DataType::Int16].iter().find_map(|narrow| exactly_as(constant?, narrow));
    narrow.map_or(value, Typed::literal)
}

impl Trino<'_> {
    pub fn binary(self, left: Typed, operator: &BinaryOperator, right: Typed) -> Result<Typed> {
        let operation = match operator {
            BinaryOperator::Plus => Arithmetic::Add,
            BinaryOperator::Minus => Arithmetic::Subtract,
            BinaryOperator::Multiply => Arithmetic::Multiply,
            BinaryOperator::Divide => Arithmetic::Divide,
            BinaryOperator::Modulo => Arithmetic::Remainder,
            BinaryOperator::StringConcat => return self.concat(vec![left, right]),
            other => return Err(refusal(format_args!("the operator {other}"))),
        };
        let (first, second) = (left.sql_type(), right.sql_type());
        let result = match self.common_type(&first, &second).filter(Type::is_number) {
            Some(common) => Some(self.arithmetic(operation, left, right, &common)),
            None => self.time_arithmetic(operation, left, right).transpose(),
        };
        result.unwrap_or_else(|| Err(mismatch(&first, operator, &second)))
    }

    fn arithmetic(self, operation: Arithmetic, left: Typed, right: Typed, common: &Type) -> Result<Typed> {
        use Arithmetic::*;
        let known = |value: Typed| match common.is_float() || value.sql_type() == Unknown {
            true => self.convert(value, common),
            false => Ok(value),
        };
        let (left, right) = (known(left)?, known(right)?);
        let Some(((p, s), (q, t))) = left.sql_type().shape().zip(right.sql_type().shape()) else {
            let function = match operation {
                Add => scalar::ieee_add(),
                Subtract => scalar::ieee_subtract(),
                Multiply => scalar::ieee_multiply(),
                Divide | Quotient => scalar::ieee_divide(),
                Remainder => scalar::ieee_remainder(),
            };
            return call(function, [left, right]);
        };
        let (precision, scale) = match operation {
            Add | Subtract => ((p - s).max(q - t) + s.max(t) + 1, s.max(t)),
            Multiply => (p + q, s + t),
            Divide | Quotient => (p + t + t.saturating_sub(s), s.max(t)),
            Remainder => ((p - s).min(q - t) + s.max(t), s.max(t)),
        };
        let to = if common.is_integer() { common.clone() } else { Decimal(precision.min(MAX_PRECISION), scale) };
        let result = match (operation, common.is_integer()) {
            (Divide | Quotient, true) => call(scalar::strict_quotient(), [left, right])?,
            (Divide | Quotient, false) => call(scalar::strict_decimal_quotient(&to.arrow()), [left, right])?,
            (Remainder, true) => call(scalar::strict_remainder(), [left, right])?,
            (Remainder, false) => {
                let is_zero = plain::compare(right.clone(), Operator::Eq, Typed::literal(0_i8))?;
                let is_wrong = is_zero.and(left.expr.clone().is_not_null());
                unless(is_wrong, "division by zero", plain::arithmetic(operation, left, right)?)?
            }
            _ => plain::arithmetic(operation, narrowest(left), narrowest(right))?,
        };
        // A decimal is widened only where that is needed, since a cast would keep it from matching StarRocks'.
        if result.data_type.is_decimal() && is_lossless(&result.data_type, &to.arrow()) {
            return Ok(result.declared_as(to));
        }
        result.held_as(&to)
    }

    pub fn negate(self, value: Typed) -> Result<Typed> {
        match value.sql_type() {
            Real | Double => call(scalar::ieee_negate(), [value]),
            Unknown => Ok(value),
            own if own.is_number() || matches!(own, DayInterval | MonthInterval) => {
                call(scalar::negate(), [plain::widened(value)])?.held_as(&own)
            }
            other => Err(Error::invalid(format!("cannot negate {other}"))),
        }
    }

    pub fn concat(self, values: Vec<Typed>) -> Result<Typed> {
        let is_array = |value: &Typed| matches!(value.sql_type(), Array(_));
        if values.iter().any(is_array) {
            let (item_types, pair) =
                (values.iter().map(|value| value.sql_type().item()).collect::<Vec<_>>(), values.len() == 2);
            let is_item = |(index, value): (usize, &Typed)| {
                pair && (!is_array(value)
                    || self
                        .common_type(&value.sql_type(), &item_types[1 - index])
                        .is_some_and(|_| matches!(item_types[1 - index], Array(_))))
            };
            let are_items: Vec<_> = values.iter().enumerate().map(is_item).collect();
            let listed = |(value, is_item): (Typed, bool)| match is_item {
                true => super::casts::unless_null(&value, self.array(vec![value.clone()])?),
                false => Ok(value),
            };
            let arrays = self.unify(values.into_iter().zip(are_items).map(listed).collect::<Result<_>>()?)?;
            let to = arrays[0].sql_type();
            return Typed::call(scalar::array_concat(), arrays)?.held_as(&to);
        }
        if matches!(self.common_type_of(values.iter().map(Typed::sql_type))?, Char(_)) {
            return self.concat_padded(values);
        }
        let values = self.unify(values)?;
        match values[0].sql_type() {
            Varchar(_) => Typed::call(scalar::concat(), values)?.held_as(&VARCHAR),
            Varbinary => Typed::call(scalar::concat_bytes(), values),
            other => Err(Error::invalid(format!("cannot concatenate {other}; cast it to varchar"))),
        }
    }

    fn concat_padded(self, values: Vec<Typed>) -> Result<Typed> {
        let length = |value: &Typed| value.sql_type().length();
        match values
            .iter()
            .map(length)
            .sum::<Option<u64>>()
            .filter(|sum| *sum <= LONGEST_CHAR.into() && values.len() == 2)
        {
            Some(sum) => {
                let padded = |value: Typed| self.convert(value.clone(), &Char(length(&value).unwrap_or(0) as u32));
                Typed::call(scalar::concat(), values.into_iter().map(padded).collect::<Result<_>>()?)?
                    .held_as(&Char(sum as u32))
            }
            None => Err(Error::invalid("a char can be joined to one other text of a known length; cast it to varchar")),
        }
    }

    /// In types that StarRocks' rules compare as Trino does. Those spare a column a cast where they can.
    pub fn comparable(self, values: Vec<Typed>) -> Result<Vec<Typed>> {
        match self.common_type_of(values.iter().map(Typed::sql_type))? {
            Sketch => Err(Error::invalid("cannot compare HyperLogLog values")),
            Date | Timestamp(_) | Varchar(_) => Ok(values),
            Char(LONGEST_CHAR) => values.into_iter().map(unpadded).collect(),
            exact if exact.shape().is_some() => Ok(values),
            _ => self.unify(values),
        }
    }

    pub fn compare(self, left: Typed, operator: Operator, right: Typed) -> Result<Expr> {
        let (first, second) = (left.sql_type(), right.sql_type());
        let common = self.common_type(&first, &second).ok_or_else(|| mismatch(&first, operator, &second))?;
        let mut both = self.comparable(vec![left, right])?;
        let (left, right) = (both.remove(0), both.remove(0));
        let is_equality = matches!(operator, Operator::Eq | Operator::NotEq);
        let negated = |equal: Expr| if operator == Operator::NotEq { Expr::Not(Box::new(equal)) } else { equal };
        match common {
            _ if common.has(|inner| matches!(inner, Map(..))) => Err(refusal("comparing maps")),
            _ if matches!(operator, Operator::IsDistinctFrom | Operator::IsNotDistinctFrom) => {
                plain::compare(left, operator, right)
            }
            Json if !is_equality => Err(mismatch(&first, operator, &second)),
            Real | Double if is_equality => float_comparison(left, Operator::Eq, right).map(negated),
            Real | Double => float_comparison(left, operator, right),
            Row(_) if is_equality => {
                let pairs = nested::fields(&left)?.into_iter().zip(nested::fields(&right)?);
                let tests = pairs.map(|(left, right)| self.compare(left, Operator::Eq, right));
                Ok(negated(balanced(tests.collect::<Result<_>>()?, Operator::And)))
            }
            Array(_) if is_equality => {
                let size = |array: &Typed| call(scalar::collection_size(), [array.clone()]).map(|size| size.expr);
                let are_as_long = size(&left)?.eq(size(&right)?);
                let differences = nested::transform(nested::zip(vec![left, right])?, |pair| {
                    self.compare(nested::field_at(&pair, 0)?, Operator::NotEq, nested::field_at(&pair, 1)?)
                        .map(Typed::boolean)
                })?;
                Ok(negated(are_as_long.and(Expr::Not(Box::new(call(scalar::array_any(), [differences])?.expr)))))
            }
            Array(_) | Row(_) => {
                let [left, right] = [left, right].map(|value| call(scalar::without_inner_nulls(), [value]));
                plain::compare(left?, operator, right?)
            }
            _ => plain::compare(left, operator, right),
        }
    }

    pub fn in_list(self, value: Typed, items: Vec<Typed>, negated: bool) -> Result<Expr> {
        let mut items = self.comparable([value].into_iter().chain(items).collect())?;
        let value = items.remove(0);
        if !value.data_type.is_nested() && (!value.data_type.is_floating() || items.iter().all(is_plain_constant)) {
            return plain::in_list(value, items, negated);
        }
        let tests = items.into_iter().map(|item| self.compare(value.clone(), Operator::Eq, item));
        let any = balanced(tests.collect::<Result<_>>()?, Operator::Or);
        Ok(if negated { Expr::Not(Box::new(any)) } else { any })
    }

    pub fn case(self, branches: Vec<(Expr, Typed)>, otherwise: Option<Typed>) -> Result<Typed> {
        let (tests, results): (Vec<_>, Vec<_>) = branches.into_iter().unzip();
        let mut results = self.unify(results.into_iter().chain(otherwise).collect())?;
        let (declared, otherwise) = (results[0].sql_type(), results.split_off(tests.len()).pop());
        Ok(plain::case(tests.into_iter().zip(results).collect(), otherwise)?.declared_as(declared))
    }

    pub fn coalesce(self, values: Vec<Typed>) -> Result<Typed> {
        let values = self.unify(values)?;
        let declared = values[0].sql_type();
        Ok(plain::coalesce(values)?.declared_as(declared))
    }

    pub fn array(self, items: Vec<Typed>) -> Result<Typed> {
        let items = self.unify(items)?;
        let declared = Type::array(items.first().map_or(Unknown, Typed::sql_type));
        Typed::call(make_array_udf(), items)?.held_as(&declared)
    }

    pub fn subscript(self, collection: Typed, index: Typed) -> Result<Typed> {
        match (collection.sql_type(), index.sql_type()) {
            (Array(item), position) if position.is_integer() || position == Unknown => {
                Ok(call(scalar::strict_array_item(), [collection, index.cast(&DataType::Int64)])?.declared_as(*item))
            }
            (Map(..), _) => self.map_value(scalar::strict_map_value(), collection, index),
            (Row(_), _) => match index.value().and_then(|index| exactly_as(index, &DataType::Int32)) {
                Some(ScalarValue::Int32(Some(position @ 1..))) => nested::field_at(&collection, position as usize - 1),
                _ => Err(Error::invalid("the subscript of a row must be a constant, 1 or more")),
            },
            (other, index) => Err(Error::invalid(format!("cannot take {other}[{index}]"))),
        }
    }

    pub(super) fn map_value(
        self,
        function: std::sync::Arc<datafusion::logical_expr::ScalarUDF>,
        map: Typed,
        key: Typed,
    ) -> Result<Typed> {
        let Map(key_type, value_type) = map.sql_type() else { return Err(Error::invalid("a map was expected")) };
        let common = self.common_type_of([*key_type, key.sql_type()])?;
        let is_padded = common.has(|inner| matches!(inner, Char(_)));
        let map = if is_padded { self.convert(map, &Type::map(common.clone(), *value_type.clone()))? } else { map };
        Ok(call(function, [map, self.convert(key, &common)?])?.declared_as(*value_type))
    }

    pub fn like(self, value: Typed, pattern: Typed, escape: &str, negated: bool) -> Result<Expr> {
        match (value.sql_type(), pattern.sql_type()) {
            (Varchar(_) | Char(_) | Unknown, Varchar(_) | Unknown) => {
                let pattern = call(scalar::like_pattern(), [plain::text(pattern), Typed::text(escape)])?;
                Ok(plain::like(value, pattern, negated, false))
            }
            (first, second) => Err(mismatch(&first, "LIKE", &second)),
        }
    }
}

pub fn field(row: Typed, name: &str) -> Result<Typed> {
    let own = row.sql_type();
    let fields = if let Row(fields) = &own { &fields[..] } else { &[] };
    match fields.iter().position(|field| field.0.as_ref().is_some_and(|known| same_name(known, name))) {
        Some(position) => nested::field_at(&row, position),
        None => {
            let nearest = did_you_mean(name, fields.iter().filter_map(|field| field.0.as_ref()));
            Err(Error::new(ErrorKind::UnknownColumn, format!("{own} has no field `{name}`{nearest}")))
        }
    }
}

fn is_plain_constant(value: &Typed) -> bool {
    match value.value() {
        Some(ScalarValue::Float64(Some(number))) => !number.is_nan(),
        Some(ScalarValue::Float32(Some(number))) => !number.is_nan(),
        other => other.is_some() || matches!(value.expr, Expr::Placeholder(_)),
    }
}

/// No comparison holds for NaN, though it sorts beyond the infinities. `operator` is not `<>`.
fn float_comparison(left: Typed, operator: Operator, right: Typed) -> Result<Expr> {
    let is_column = |value: &Typed| matches!(value.expr, Expr::Column(_) | Expr::OuterReferenceColumn(..));
    if is_plain_constant(&left) && !is_plain_constant(&right) {
        return float_comparison(right, operator.swap().unwrap_or(operator), left);
    }
    let has_constant = is_plain_constant(&right) && !is_plain_constant(&left);
    let infinity = |sign: f64| Typed::literal(sign * f64::INFINITY).cast(&left.data_type).expr;
    let sorted = plain::compare(left.clone(), operator, right.clone())?;
    // These forms can prune files and make a join's key, where a function cannot.
    Ok(match operator {
        Operator::Eq if has_constant => sorted,
        Operator::Eq if is_column(&left) && is_column(&right) => {
            sorted.and(call(scalar::ieee_equal(), [left, right])?.expr)
        }
        Operator::Eq => call(scalar::ieee_equal(), [left, right])?.expr,
        _ if has_constant && right.value().is_some_and(ScalarValue::is_null) => lit(ScalarValue::Boolean(None)),
        Operator::Gt | Operator::GtEq if has_constant && is_column(&left) => {
            sorted.and(left.expr.clone().lt_eq(infinity(1.0)))
        }
        _ if has_constant && is_column(&left) => sorted.and(left.expr.clone().gt_eq(infinity(-1.0))),
        Operator::Lt => call(scalar::ieee_less(), [left, right])?.expr,
        Operator::LtEq => call(scalar::ieee_at_most(), [left, right])?.expr,
        Operator::Gt => call(scalar::ieee_less(), [right, left])?.expr,
        _ => call(scalar::ieee_at_most(), [right, left])?.expr,
    })
}
