//! Inlines another engine's view, and binds its expressions under [`Rules`].

use std::collections::HashSet;

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr as Written, UnaryOperator};
use hydrofoil_conf::{Error, ForeignView, Result, TableName, ViewColumn, ViewEngine};

use super::call::arguments;
use super::expr::without_brackets;
use super::names::{Block, Site};
use super::parameter::Lifter;
use super::subquery::Use;
use super::{Binder, Context, Relation, Rows};
use crate::foreign::{self, Rules};
use crate::query::name_parts;
use crate::starrocks::operators::{self, comparison_operator, same_name};
use crate::starrocks::{aggregates, types};
use crate::typed::Typed;

impl Binder<'_> {
    /// It reads instants in the zone of the query around it.
    pub(super) fn foreign_view(&self, view: &ForeignView) -> Result<Rows> {
        let (query, scope, kept_constant) = (foreign::parse(view)?, foreign::scope(view), HashSet::new());
        let rules = Rules { view, zone: self.context.variables.time_zone() };
        let binder = Binder {
            shared: self.shared,
            context: &Context { scope: &scope, ..*self.context },
            query: &query,
            lifter: &Lifter::new(&kept_constant),
            foreign: Some(rules),
        };
        let rows = binder.query(query.syntax(), Block { ctes: None, outer: None, lifts: false })?;
        let rows = self.read_from(&binder, rows)?;
        let values = rows.columns();
        // Hive writes each `*` out.
        let is_by_name = view.engine != ViewEngine::Hive && selects_wildcard(&query.syntax().body);
        let is_in_order = values.len() == view.columns.len()
            && (!is_by_name || view.columns.iter().zip(&rows.names).all(|pair| same_name(&pair.0.query_name, pair.1)));
        let declared = |(position, column): (usize, &ViewColumn)| {
            let mut named = (0..values.len()).filter(|index| same_name(&rows.names[*index], &column.query_name));
            let position = match (named.next(), named.next()) {
                _ if is_in_order => position,
                (Some(only), None) if is_by_name => only,
                _ => {
                    return Err(Error::invalid(format!(
                        "its query no longer has just one column for `{}`; create the view again in {:?}",
                        column.name, view.engine
                    )));
                }
            };
            rules.declared(values[position].clone(), column)
        };
        let columns = view.columns.iter().enumerate().map(declared).collect::<Result<Vec<_>>>()?;
        let names: Vec<_> = view.columns.iter().map(|column| column.name.clone()).collect();
        rows.projected(names, columns)
    }

    /// Set inside a view of Hive or Spark. Trino's have their own front end.
    pub(super) fn hive_rules(&self) -> Option<Rules<'_>> {
        self.foreign.filter(|rules| !rules.is(ViewEngine::Trino))
    }

    /// The rows of a table or view, as the view that is being bound may read them.
    pub(super) fn foreign_input(&self, name: &TableName, relation: &Relation, rows: Rows) -> Result<Rows> {
        let Some(rules) = self.foreign.filter(|rules| rules.is(ViewEngine::Trino)) else { return Ok(rows) };
        let has_known_precision = match relation {
            Relation::ForeignView(view) => view.engine == ViewEngine::Trino,
            _ => self.shared.relations.is_iceberg(name),
        };
        if has_known_precision {
            return Ok(rows);
        }
        let names = rows.names.clone();
        rows.map(|position, column| rules.in_any_precision(self.query, &names[position], column))
    }

    /// `None` for the forms that are bound as in StarRocks. Those check their operands' types through the methods below.
    pub(super) fn foreign_operand(&self, rules: Rules, written: &Written, site: &Site) -> Result<Option<Typed>> {
        let bind = |operand| self.operand(operand, site);
        let written = without_brackets(written);
        if tested_operands(written)
            .is_some_and(|operands| operands.iter().any(|inner| tested_operands(inner).is_some()))
        {
            return rules.refuse(format_args!("a chain of comparisons without brackets, as in {written},"));
        }
        Ok(Some(match written {
            Written::TypedString(typed) => match (types::data_type(&typed.data_type), &typed.value.value) {
                (Ok(to @ (DataType::Date32 | DataType::Timestamp(..))), ast::Value::SingleQuotedString(text)) => {
                    rules.moment(text, &to)?
                }
                _ => return rules.refuse(written),
            },
            _ if self.written_literal(written).is_some() => rules.literal(self.simple_operand(written, site)?),
            Written::Identifier(name) => self.column(std::slice::from_ref(&name.value), site)?,
            Written::UnaryOp { op: UnaryOperator::Not, expr } => {
                Typed::boolean(Expr::Not(Box::new(self.test(expr, site, Use::Value)?)))
            }
            Written::UnaryOp { op: sign @ (UnaryOperator::Minus | UnaryOperator::Plus), expr } => {
                rules.signed(*sign, bind(expr)?)?
            }
            Written::BinaryOp { op: BinaryOperator::And | BinaryOperator::Or, .. } => return Ok(None),
            Written::BinaryOp { op, .. } if comparison_operator(op).is_some() => return Ok(None),
            Written::BinaryOp { left, op, right } => match (op, without_brackets(right)) {
                (BinaryOperator::Plus | BinaryOperator::Minus, Written::Interval(interval)) => {
                    rules.shifted(bind(left)?, interval, &bind(&interval.value)?, *op == BinaryOperator::Plus)?
                }
                _ => rules.binary(bind(left)?, op, bind(right)?)?,
            },
            Written::Cast { kind: ast::CastKind::Cast, expr, data_type, array: false, format: None } => {
                rules.cast(bind(expr)?, data_type)?
            }
            Written::Like { negated, any: false, expr, pattern, escape_char: None } => {
                Typed::boolean(rules.like(bind(expr)?, &bind(pattern)?, *negated)?)
            }
            Written::InList { expr, .. } if matches!(without_brackets(expr), Written::Tuple(_)) => {
                return rules.refuse("a row of values");
            }
            Written::Value(_)
            | Written::CompoundIdentifier(_)
            | Written::CompoundFieldAccess { .. }
            | Written::Case { .. }
            | Written::Between { .. }
            | Written::InList { .. }
            | Written::InSubquery { .. }
            | Written::Exists { .. }
            | Written::Subquery(_)
            | Written::IsNull(_)
            | Written::IsNotNull(_)
            | Written::IsTrue(_)
            | Written::IsNotTrue(_)
            | Written::IsFalse(_)
            | Written::IsNotFalse(_) => return Ok(None),
            other => return self.foreign_call(rules, other, site),
        }))
    }

    fn foreign_call(&self, rules: Rules, written: &Written, site: &Site) -> Result<Option<Typed>> {
        use ast::DateTimeField::{Day, Hour, Minute, Month, Quarter, Year};
        let (name, args): (String, Vec<&Written>) = match written {
            Written::Function(call) => {
                let name = name_parts(&call.name).join(".");
                let (args, list) = arguments(&name, call)?;
                if aggregates::names().any(|known| known == name) || (name == "grouping" && args.len() == 1) {
                    return Ok(None);
                }
                let has_clauses =
                    list.is_some_and(|list| list.duplicate_treatment.is_some() || !list.clauses.is_empty());
                if has_clauses
                    || call.over.is_some()
                    || call.filter.is_some()
                    || call.null_treatment.is_some()
                    || !call.within_group.is_empty()
                {
                    return rules.refuse(format_args!("the function {name}"));
                }
                (name, args)
            }
            Written::Extract { field: part @ (Year | Quarter | Month | Day | Hour | Minute), expr, .. } => {
                (part.to_string().to_lowercase(), vec![expr])
            }
            Written::Substring { expr, substring_from: Some(start), substring_for, .. } => {
                ("substring".to_owned(), [expr.as_ref(), start].into_iter().chain(substring_for.as_deref()).collect())
            }
            Written::Trim { trim_where, trim_what: None, expr, trim_characters: None } => {
                (super::call::trim_function(trim_where.as_ref()).to_owned(), vec![expr])
            }
            other => return rules.refuse(other),
        };
        rules.call(&name, self.operands(args, site)?, &|name, args| self.scalar_function(name, args)).map(Some)
    }

    pub(super) fn compare(&self, left: Typed, operator: Operator, right: Typed) -> Result<Expr> {
        if let Some(rules) = self.trino() {
            return rules.compare(left, operator, right);
        }
        let (left, mut right) = self.comparable(left, vec![right])?;
        operators::compare(left, operator, right.remove(0))
    }

    /// A value, and those that it is compared with.
    pub(super) fn comparable(&self, value: Typed, others: Vec<Typed>) -> Result<(Typed, Vec<Typed>)> {
        let Some(rules) = self.hive_rules() else { return Ok((value, others)) };
        let mut others = rules.comparable([value].into_iter().chain(others).collect())?;
        Ok((others.remove(0), others))
    }

    /// Called wherever values take a common type.
    pub(super) fn check_alike<'t>(&self, types: impl IntoIterator<Item = &'t DataType>) -> Result<()> {
        self.hive_rules().map_or(Ok(()), |rules| rules.alike(types).map(drop))
    }
}

/// The operands of a comparison or the like. The dialects rank these operators differently.
fn tested_operands(written: &Written) -> Option<Vec<&Written>> {
    Some(match written {
        Written::BinaryOp { left, op, right } if comparison_operator(op).is_some() => vec![left, right],
        Written::Between { expr, low, high, .. } => vec![expr, low, high],
        Written::Like { expr, pattern, .. } => vec![expr, pattern],
        Written::InList { expr, .. }
        | Written::InSubquery { expr, .. }
        | Written::IsNull(expr)
        | Written::IsNotNull(expr)
        | Written::IsTrue(expr)
        | Written::IsNotTrue(expr)
        | Written::IsFalse(expr)
        | Written::IsNotFalse(expr) => vec![expr],
        _ => return None,
    })
}

/// Whether a `*` decides its columns.
fn selects_wildcard(mut body: &ast::SetExpr) -> bool {
    loop {
        body = match body {
            ast::SetExpr::SetOperation { left, .. } => left,
            ast::SetExpr::Query(query) => &query.body,
            other => return other.as_select().is_some_and(foreign::has_wildcard),
        }
    }
}
