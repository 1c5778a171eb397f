//! The expressions of Trino's dialect, and the places where its clauses differ.

use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr as Written, UnaryOperator};
use hydrofoil_conf::{Dialect, Error, Result};

use super::call::trim_function;
use super::expr::without_brackets;
use super::names::Site;
use super::subquery::Use;
use super::{Binder, Rows, contains, subquery_of};
use crate::nested;
use crate::parser::tokens::byte_range;
use crate::scanner::unquote_name;
use crate::starrocks::literal::Prefix;
use crate::starrocks::{coercion, operators};
use crate::trino::{self, Trino, Type, literal, refusal};
use crate::typed::Typed;

/// Functions that are called without brackets.
const KEYWORD_FUNCTIONS: [&str; 3] = ["current_user", "current_catalog", "current_schema"];

impl<'a> Binder<'a> {
    pub(super) fn trino(&self) -> Option<Trino<'a>> {
        (self.query.dialect() == Dialect::Trino).then(|| Trino::of(self.context))
    }

    /// `None` for the forms that both dialects bind alike. Those ask the dialect how to compare and to convert.
    pub(super) fn trino_operand(&self, rules: Trino, written: &Written, site: &Site) -> Result<Option<Typed>> {
        let (written, bind) = (without_brackets(written), |operand| self.operand(operand, site));
        if let Some((index, prefix @ (Prefix::None | Prefix::Minus))) = self.written_literal(written) {
            self.lifter.note_constant(index);
            match literal::value(&self.query.lexed().literals()[index], prefix) {
                Err(_) if prefix == Prefix::Minus => {}
                value => return value.map(Some),
            }
        }
        let value = match written {
            Written::BinaryOp { op: BinaryOperator::And | BinaryOperator::Or, .. } => return Ok(None),
            Written::BinaryOp { op, .. } if operators::comparison_operator(op).is_some() => return Ok(None),
            Written::BinaryOp { left, op, right } => rules.binary(bind(left)?, op, bind(right)?)?,
            Written::Identifier(name) if name.quote_style.is_none() && KEYWORD_FUNCTIONS.contains(&&*name.value) => {
                self.scalar_function(&name.value, Vec::new())?
            }
            Written::Value(_)
            | Written::Identifier(_)
            | Written::CompoundIdentifier(_)
            | Written::CompoundFieldAccess { .. }
            | Written::Function(_)
            | Written::Lambda(_)
            | Written::Case { .. }
            | Written::Between { .. }
            | Written::InList { .. }
            | Written::InSubquery { .. }
            | Written::AnyOp { .. }
            | Written::AllOp { .. }
            | Written::Exists { .. }
            | Written::Subquery(_)
            | Written::IsNull(_)
            | Written::IsNotNull(_) => return Ok(None),
            other => self.trino_form(rules, other, site)?,
        };
        self.shared.count_copy(&value.expr).map(|()| Some(value))
    }

    fn trino_form(&self, rules: Trino, written: &Written, site: &Site) -> Result<Typed> {
        let bind = |operand: &Written| self.operand(operand, site);
        match written {
            Written::TypedString(typed) => {
                rules.typed_literal(&typed.data_type.to_string(), bind(&Written::Value(typed.value.clone()))?)
            }
            Written::Interval(interval) => {
                let (text, is_negated) = match interval.value.as_ref() {
                    Written::UnaryOp { op, expr } => (bind(expr)?, *op == UnaryOperator::Minus),
                    text => (bind(text)?, false),
                };
                literal::interval(interval, text.constant_text().unwrap_or_default(), is_negated)
            }
            Written::UnaryOp { op: UnaryOperator::Not, expr } => {
                Ok(Typed::boolean(Expr::Not(Box::new(self.test(expr, site, Use::Value)?))))
            }
            Written::UnaryOp { op: UnaryOperator::Minus, expr } => rules.negate(bind(expr)?),
            Written::UnaryOp { op: UnaryOperator::Plus, expr } => {
                bind(expr).and_then(|value| rules.negate(value.clone()).map(|_| value))
            }
            Written::Cast { kind, expr, data_type: ast::DataType::Custom(name, _), .. } => {
                let span = name.0.first().and_then(|part| part.as_ident()).map(|name| byte_range(name.span));
                let to = self.query.lexed().sql()[span.unwrap_or_default()].parse()?;
                rules.cast(bind(expr)?, &to, *kind == ast::CastKind::TryCast)
            }
            Written::Array(array) if array.named => rules.array(self.operands(&array.elem, site)?),
            Written::Tuple(fields) => nested::row(self.operands(fields, site)?),
            Written::Like { negated, any: false, expr, pattern, escape_char } => {
                let escape = escape_char.as_ref().map(|escape| self.constant_text(escape, site)).transpose()?;
                rules.like(bind(expr)?, bind(pattern)?, &escape.unwrap_or_default(), *negated).map(Typed::boolean)
            }
            Written::AtTimeZone { timestamp, time_zone } => {
                self.call_with("at_timezone", [&**timestamp, time_zone], site)
            }
            Written::Extract { field, expr, .. } => self.call_with(&field.to_string().to_lowercase(), [&**expr], site),
            Written::Position { expr, r#in } => self.call_with("strpos", [&**r#in, expr], site),
            Written::Substring { expr, substring_from: Some(start), substring_for, .. } => {
                self.call_with("substring", [&**expr, start].into_iter().chain(substring_for.as_deref()), site)
            }
            Written::Trim { trim_where, trim_what, expr, trim_characters } => {
                let args = [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten());
                self.call_with(trim_function(trim_where.as_ref()), args, site)
            }
            other => Err(refusal(format_args!("the expression `{other}`"))),
        }
    }

    pub(super) fn condition(&self, value: Typed) -> Result<Expr> {
        if self.trino().is_some() {
            return trino::operators::condition(value);
        }
        self.check_alike([&value.data_type, &arrow::datatypes::DataType::Boolean])?;
        coercion::condition(value)
    }

    /// As in `b = 0 OR a / b > 1`, a term that may fail runs only where those before it leave the result open.
    pub(super) fn guard_later_terms(&self, terms: &mut [Expr], operator: Operator) -> Result<()> {
        let is_costly = |part: &Expr| part.is_volatile_node() || subquery_of(part).is_some();
        let mut decided: Vec<(Expr, Typed)> = Vec::new();
        for term in terms.iter_mut().filter(|term| !contains(term, is_costly)) {
            let decides = if operator == Operator::And { term.clone().is_false() } else { term.clone().is_true() };
            if !decided.is_empty() && contains(term, may_fail) {
                *term = operators::case(decided.clone(), Some(Typed::boolean(term.clone())))?.expr;
                self.shared.count_copy(term)?;
            }
            decided.push((decides, Typed::literal(operator == Operator::Or)));
        }
        Ok(())
    }

    pub(super) fn field(&self, parent: Typed, name: &str) -> Result<Typed> {
        if self.trino().is_some() { trino::operators::field(parent, name) } else { operators::field(parent, name) }
    }

    /// Trino ignores the case of a name, but shows it.
    pub(super) fn as_written(&self, name: &ast::Ident) -> String {
        match self.query.lexed().sql().get(byte_range(name.span)).filter(|_| self.trino().is_some()) {
            Some(quoted) if quoted.starts_with(['"', '`', '\'']) => unquote_name(quoted),
            Some(word) if !word.is_empty() => word.to_owned(),
            _ => name.value.clone(),
        }
    }

    pub(super) fn trino_column_name(&self, written: &Written, position: usize) -> String {
        let name = match written {
            Written::Identifier(name) if !KEYWORD_FUNCTIONS.contains(&&*name.value) => Some(name),
            Written::CompoundIdentifier(names) => names.last(),
            _ => None,
        };
        name.map_or_else(|| format!("_col{position}"), |name| self.as_written(name))
    }

    /// Gives each column of a set operation one type.
    pub(super) fn unify_sides(&self, sides: Vec<Rows>) -> Result<Vec<Rows>> {
        let width = sides[0].names.len();
        let Some(rules) = self.trino().filter(|_| sides.iter().all(|side| side.names.len() == width)) else {
            return Ok(sides);
        };
        let types = common_types(rules, &sides.iter().map(Rows::columns).collect::<Vec<_>>())?;
        sides.into_iter().map(|side| side.map(|position, column| rules.convert(column, &types[position]))).collect()
    }

    /// The same for the rows of VALUES. Gives the types.
    pub(super) fn unify_values(&self, rows: &mut [Vec<Typed>]) -> Result<Vec<Option<Type>>> {
        let Some(rules) = self.trino() else { return Ok(Vec::new()) };
        let types = common_types(rules, rows)?;
        for (value, to) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(&types)) {
            *value = rules.convert(value.clone(), to)?;
        }
        Ok(types.into_iter().map(Some).collect())
    }

    /// The rows of a view that `inner` has bound.
    pub(super) fn read_from(&self, inner: &Binder, rows: Rows) -> Result<Rows> {
        match (self.trino(), inner.trino()) {
            (None, Some(_)) => rows.map(|_, column| Trino::of(self.context).exported(column)),
            (Some(_), None) => Ok(Rows::new(rows.plan, rows.names)),
            _ => Ok(rows),
        }
    }

    /// The statement's rows, and the name of each column's type if the dialect is Trino's.
    pub(super) fn result(&self, rows: Rows) -> Result<(Rows, Vec<String>)> {
        let Some(rules) = self.trino() else { return Ok((rows, Vec::new())) };
        let types = rows.columns().iter().map(|column| column.sql_type().to_string()).collect();
        Ok((rows.map(|_, column| rules.result(column))?, types))
    }
}

/// The failures that queries commonly guard against.
fn may_fail(part: &Expr) -> bool {
    let Expr::ScalarFunction(call) = part else { return false };
    match call.name() {
        name if name.contains("quotient") || name.contains("remainder") => call.args[1].as_literal().is_none(),
        name => ["strict_", "rounding_cast_to", "parse_joda", "unless"].iter().any(|start| name.starts_with(start)),
    }
}

fn common_types(rules: Trino, rows: &[Vec<Typed>]) -> Result<Vec<Type>> {
    let width = rows.first().ok_or_else(|| Error::internal("there are no rows"))?.len();
    (0..width).map(|position| rules.common_type_of(rows.iter().map(|row| row[position].sql_type()))).collect()
}
