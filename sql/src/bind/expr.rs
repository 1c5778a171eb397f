//! Expressions. The recursive functions stay small, to keep their stack frames small.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr as Written, UnaryOperator};
use hydrofoil_conf::{Error, Result, Setting};
use hydrofoil_functions::types::DATETIME;

use super::names::Site;
use super::parameter::compared_as;
use super::random::drawn_once;
use super::subquery::Use;
use super::{Binder, Level, Parameter, contains, unsupported};
use crate::parser::tokens::byte_range;
use crate::starrocks::literal::{self, Prefix};
use crate::starrocks::{functions, operators, types};
use crate::trino::Type;
use crate::typed::{Typed, balanced};
use crate::{Literal, VariableScope, limits, parser};

pub fn without_brackets(mut written: &Written) -> &Written {
    while let Written::Nested(inner) = written {
        written = inner;
    }
    written
}

impl Binder<'_> {
    /// Binds a whole expression of a clause.
    pub(super) fn expr(&self, written: &Written, site: &Site) -> Result<Typed> {
        let value = self.operand(written, site)?;
        site.clause.check(&value.expr)?;
        Ok(Typed { expr: self.in_own_zone(value.expr)?, ..value })
    }

    /// Makes its casts turn text that names a zone into the session's time.
    pub(super) fn in_own_zone(&self, expr: Expr) -> Result<Expr> {
        Ok(hydrofoil_functions::with_casts_in_zone(expr, self.context.variables.time_zone().name())?)
    }

    /// Binds a clause that keeps the rows for which it is true.
    pub(super) fn filter(&self, written: &Written, site: &Site) -> Result<Expr> {
        let test = self.test(written, site, Use::Conjunct)?;
        site.clause.check(&test).and_then(|()| self.in_own_zone(test))
    }

    pub(super) fn operand(&self, written: &Written, site: &Site) -> Result<Typed> {
        let _level = Level::enter(&self.shared.expression_depth, &limits::NESTING)?;
        self.shared.count_terms(1)?;
        let value = self.operand_by_form(written, site);
        if self.shared.is_repeatable.get() { value } else { value.and_then(drawn_once) }
    }

    fn operand_by_form(&self, written: &Written, site: &Site) -> Result<Typed> {
        if let Some(value) = match (self.trino(), self.foreign) {
            (Some(rules), _) => self.trino_operand(rules, written, site)?,
            (_, Some(rules)) => self.foreign_operand(rules, written, site)?,
            _ => None,
        } {
            return Ok(value);
        }
        match without_brackets(written) {
            Written::BinaryOp { left, op, right } => self.binary(written, left, op, right, site),
            Written::Function(call) => self.function(call, site),
            Written::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref(), site)
            }
            Written::Subquery(query) => self.scalar_subquery(query, site),
            // It is how strings compare already.
            Written::Collate { expr, collation } if collation.to_string().eq_ignore_ascii_case("utf8mb4_bin") => {
                let text = Some(self.operand(expr, site)?).filter(|value| value.data_type == DataType::Utf8View);
                text.ok_or_else(|| Error::invalid("COLLATE applies only to a string; cast the value to VARCHAR"))
            }
            other => self.simple_operand(other, site),
        }
    }

    pub(super) fn simple_operand(&self, written: &Written, site: &Site) -> Result<Typed> {
        if let Some((index, prefix)) = self.written_literal(written) {
            self.lifter.note_constant(index);
            match (literal::value(&self.query.lexed().literals()[index], prefix), prefix) {
                (Some(value), _) => return Ok(Typed::literal(value)),
                (None, Prefix::Minus) => {}
                (None, Prefix::None) => {
                    return Err(Error::invalid(format!("the number {written} is too large for a double")));
                }
                (None, Prefix::DateTime)
                    if let Literal::Text(text) = &self.query.lexed().literals()[index]
                        && hydrofoil_functions::parse::is_instant(text) =>
                {
                    return Ok(Typed::text(text).cast(&DATETIME));
                }
                (None, _) => return Err(Error::invalid(format!("{written} is not a valid value of that type"))),
            }
        }
        match written {
            Written::Identifier(name)
                if name.quote_style.is_none() && name.value.eq_ignore_ascii_case("current_user") =>
            {
                self.scalar_function("current_user", Vec::new())
            }
            Written::Identifier(name) => self.column(std::slice::from_ref(&name.value), site),
            Written::CompoundIdentifier(names) => {
                self.column(&names.iter().map(|name| name.value.clone()).collect::<Vec<_>>(), site)
            }
            Written::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain, site),
            Written::Value(value) => self.value(&value.value),
            Written::UnaryOp { op, expr } => operators::unary(*op, self.operand(expr, site)?),
            Written::Cast { kind: ast::CastKind::Cast, expr, data_type, array: false, format: None }
            | Written::Convert { expr, data_type: Some(data_type), charset: None, .. } => {
                types::written_cast(self.operand(expr, site)?, data_type)
            }
            Written::Array(array) => functions::array(self.operands(&array.elem, site)?),
            Written::Map(map) => crate::starrocks::composite::map(
                self.operands(map.entries.iter().flat_map(|entry| [&*entry.key, &*entry.value]), site)?,
            ),
            other => self.special_form(other, site),
        }
    }

    pub(super) fn operands<'w>(
        &self,
        written: impl IntoIterator<Item = &'w Written>,
        site: &Site,
    ) -> Result<Vec<Typed>> {
        written.into_iter().map(|operand| self.operand(operand, site)).collect()
    }

    /// The index of the literal, if that is all that the expression is.
    pub(super) fn written_literal(&self, written: &Written) -> Option<(usize, Prefix)> {
        let (value, prefix) = match without_brackets(written) {
            Written::Value(value) => (value, Prefix::None),
            Written::UnaryOp { op: UnaryOperator::Minus, expr } => match expr.as_ref() {
                Written::Value(value) => (value, Prefix::Minus),
                _ => return None,
            },
            Written::TypedString(typed) => match types::data_type(&typed.data_type).ok()? {
                DataType::Date32 => (&typed.value, Prefix::Date),
                data_type if data_type == DATETIME => (&typed.value, Prefix::DateTime),
                _ => return None,
            },
            _ => return None,
        };
        Some((self.query.lexed().literal_at(byte_range(value.span).start)?, prefix))
    }

    /// A value that is not among the statement's literals.
    fn value(&self, value: &ast::Value) -> Result<Typed> {
        let variable = match value {
            ast::Value::Null => return Ok(Typed::literal(ScalarValue::Null)),
            ast::Value::Boolean(truth) => return Ok(Typed::literal(*truth)),
            ast::Value::Placeholder(token) => parser::variable(token),
            _ => None,
        };
        let (scope, name) = variable.ok_or_else(|| unsupported("this kind of literal"))?;
        self.shared.is_repeatable.set(false);
        if scope == VariableScope::User {
            let value = self.context.user_variables.get(&name).cloned();
            return Ok(Typed::literal(value.unwrap_or(ScalarValue::Null)).normalized());
        }
        Ok(match self.context.variables.get(&name)? {
            Setting::Flag(flag) => Typed::literal(i64::from(flag)),
            Setting::Number(number) => Typed::literal(number),
            Setting::Text(text) => Typed::text(text),
        })
    }

    fn access(&self, root: &Written, chain: &[ast::AccessExpr], site: &Site) -> Result<Typed> {
        fn dotted_name(step: &ast::AccessExpr) -> Option<String> {
            if let ast::AccessExpr::Dot(Written::Identifier(name)) = step { Some(name.value.clone()) } else { None }
        }
        limits::NESTING.check(chain.len())?;
        let (start, rest) = match root {
            Written::Identifier(first) => {
                let parts: Vec<_> =
                    [first.value.clone()].into_iter().chain(chain.iter().map_while(dotted_name)).collect();
                (self.column(&parts, site)?, &chain[parts.len() - 1..])
            }
            other => (self.operand(other, site)?, chain),
        };
        rest.iter().try_fold(start, |parent, step| match (step, dotted_name(step)) {
            (_, Some(name)) => self.field(parent, &name),
            (ast::AccessExpr::Subscript(ast::Subscript::Index { index }), _) => {
                let index = self.operand(index, site)?;
                match (self.trino(), self.foreign) {
                    (Some(rules), _) => rules.subscript(parent, index),
                    (_, Some(rules)) => rules.subscript(parent, index),
                    _ => operators::subscript(parent, index),
                }
            }
            _ => Err(unsupported(&format!("the accessor {step}"))),
        })
    }

    fn binary(
        &self,
        whole: &Written,
        left: &Written,
        operator: &BinaryOperator,
        right: &Written,
        site: &Site,
    ) -> Result<Typed> {
        if let Some(comparison) = operators::comparison_operator(operator) {
            return self.comparison(left, comparison, right, site).map(Typed::boolean);
        }
        match (without_brackets(left), operator, without_brackets(right)) {
            (_, BinaryOperator::And | BinaryOperator::Or, _) => self.test(whole, site, Use::Value).map(Typed::boolean),
            (moment, BinaryOperator::Plus, span @ Written::Interval(_))
            | (span @ Written::Interval(_), BinaryOperator::Plus, moment) => {
                self.call_with("date_add", [moment, span], site)
            }
            (moment, BinaryOperator::Minus, span @ Written::Interval(_)) => {
                self.call_with("date_sub", [moment, span], site)
            }
            _ => operators::binary(self.operand(left, site)?, operator, self.operand(right, site)?),
        }
    }

    /// Binds a condition. A chain of AND or of OR is walked in a loop, and comes out balanced.
    pub(super) fn test(&self, written: &Written, site: &Site, usage: Use) -> Result<Expr> {
        let chained = match without_brackets(written) {
            Written::BinaryOp { op: chained @ (BinaryOperator::And | BinaryOperator::Or), .. } => chained,
            Written::InSubquery { expr, subquery, negated } => {
                return self.in_subquery(expr, subquery, *negated, site, usage);
            }
            quantified @ (Written::AnyOp { .. } | Written::AllOp { .. }) => {
                return self.quantified(quantified, site, usage);
            }
            other => return self.condition(self.operand(other, site)?),
        };
        let _level = Level::enter(&self.shared.expression_depth, &limits::NESTING)?;
        let (operator, usage) = match (chained, usage) {
            (BinaryOperator::And, _) => (Operator::And, usage),
            (_, Use::Value) => (Operator::Or, Use::Value),
            _ => (Operator::Or, Use::Alternative),
        };
        let (mut pending, mut terms) = (vec![written], Vec::new());
        while let Some(next) = pending.pop() {
            match without_brackets(next) {
                Written::BinaryOp { left, op, right } if op == chained => {
                    pending.extend([right.as_ref(), left.as_ref()])
                }
                term => terms.push(self.test(term, site, usage)?),
            }
        }
        // The optimiser itself runs a filter's conditions that may fail after the others.
        if self.trino().is_some() && (operator, usage) != (Operator::And, Use::Conjunct) {
            self.guard_later_terms(&mut terms, operator)?;
        }
        Ok(balanced(terms, operator))
    }

    fn comparison(&self, left: &Written, operator: Operator, right: &Written, site: &Site) -> Result<Expr> {
        if self.written_literal(left).is_some() {
            let right = self.operand(right, site)?;
            return self.compare(self.compared(left, lift_type(&right, site), site)?, operator, right);
        }
        let left = self.operand(left, site)?;
        let right = self.compared(right, lift_type(&left, site), site)?;
        self.compare(left, operator, right)
    }

    /// Binds one side of a comparison: as a parameter, if it is a literal that is exactly a value of `lift_type`.
    fn compared(&self, written: &Written, lift_type: Option<&DataType>, site: &Site) -> Result<Typed> {
        let lifted = lift_type.zip(self.written_literal(written)).and_then(|(data_type, (literal_index, prefix))| {
            let (literal, dialect) = (&self.query.lexed().literals()[literal_index], self.query.dialect());
            let value = compared_as(literal, prefix, data_type, dialect)?;
            self.lifter.lift(Parameter { literal_index, prefix, dialect, value })
        });
        lifted.map_or_else(|| self.operand(written, site), Ok)
    }

    pub(super) fn between(&self, value: &Written, bounds: [&Written; 2], negated: bool, site: &Site) -> Result<Expr> {
        let value = self.operand(value, site)?;
        let compare = |operator, bound| {
            self.compare(self.shared.copy(&value)?, operator, self.compared(bound, lift_type(&value, site), site)?)
        };
        Ok(match negated {
            false => compare(Operator::GtEq, bounds[0])?.and(compare(Operator::LtEq, bounds[1])?),
            true => compare(Operator::Lt, bounds[0])?.or(compare(Operator::Gt, bounds[1])?),
        })
    }

    pub(super) fn in_list(&self, value: &Written, list: &[Written], negated: bool, site: &Site) -> Result<Expr> {
        if let (Written::Tuple(values), None) = (without_brackets(value), self.trino()) {
            let any = self.row_in_list(&self.operands(values, site)?, list, site)?;
            return Ok(if negated { Expr::Not(Box::new(any)) } else { any });
        }
        let value = self.operand(value, site)?;
        let lift_type = lift_type(&value, site);
        let items = list.iter().map(|item| self.compared(item, lift_type, site)).collect::<Result<_>>()?;
        let test = match self.trino() {
            Some(rules) => rules.in_list(value, items, negated)?,
            None => {
                self.comparable(value, items).and_then(|(value, items)| operators::in_list(value, items, negated))?
            }
        };
        self.shared.count_copy(&test).map(|()| test)
    }

    fn row_in_list(&self, values: &[Typed], rows: &[Written], site: &Site) -> Result<Expr> {
        let equals =
            |(value, item)| operators::compare(self.shared.copy(value)?, Operator::Eq, self.operand(item, site)?);
        let matches = rows.iter().map(|row| match without_brackets(row) {
            Written::Tuple(items) if items.len() == values.len() => {
                Ok(balanced(values.iter().zip(items).map(equals).collect::<Result<_>>()?, Operator::And))
            }
            _ => Err(Error::invalid(format!("each row of this IN list needs {} values", values.len()))),
        });
        Ok(balanced(matches.collect::<Result<_>>()?, Operator::Or))
    }

    fn case(
        &self,
        subject: Option<&Written>,
        branches: &[ast::CaseWhen],
        otherwise: Option<&Written>,
        site: &Site,
    ) -> Result<Typed> {
        let subject = subject.map(|subject| self.operand(subject, site)).transpose()?;
        let mut bound = Vec::with_capacity(branches.len());
        for branch in branches {
            let test = match &subject {
                Some(subject) => {
                    self.compare(self.shared.copy(subject)?, Operator::Eq, self.operand(&branch.condition, site)?)
                }
                None => self.test(&branch.condition, site, Use::Value),
            };
            bound.push((test?, self.operand(&branch.result, site)?));
        }
        let otherwise = otherwise.map(|otherwise| self.operand(otherwise, site)).transpose()?;
        if let Some(rules) = self.trino() {
            return rules.case(bound, otherwise);
        }
        self.check_alike(bound.iter().map(|(_, result)| result).chain(&otherwise).map(|result| &result.data_type))?;
        operators::case(bound, otherwise)
    }
}

/// The type that a literal compared with `other` takes as a parameter, if it may become one.
fn lift_type<'a>(other: &'a Typed, site: &Site) -> Option<&'a DataType> {
    let varies = |part: &Expr| {
        matches!(
            part,
            Expr::Column(_) | Expr::OuterReferenceColumn(..) | Expr::AggregateFunction(_) | Expr::ScalarSubquery(_)
        )
    };
    let is_plain = matches!(other.declared, None | Some(Type::Varchar(_) | Type::Date | Type::Timestamp(_)))
        || other.sql_type().is_number();
    (site.lifts && is_plain && contains(&other.expr, varies)).then_some(&other.data_type)
}
