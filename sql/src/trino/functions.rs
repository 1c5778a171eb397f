//! The scalar functions: those of conditions and the session, and how any is called.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::{core, string};
use datafusion::logical_expr::{Expr, Operator, ScalarUDF, lit};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar;

use super::Type::{self, *};
use super::operators::condition;
use super::signature::Overload;
use super::{Trino, call, collections, json, numbers, strings, time, unless};
use crate::call::Call;
use crate::nested;
use crate::starrocks::functions::extreme;
use crate::typed::Typed;

pub type Function = Overload<fn(Call) -> Result<Typed>>;

const CONDITIONS: &[Function] = &[
    ("coalesce", "any, any...", |call| call.rules().coalesce(call.args)),
    ("if", "boolean, any, any?", |mut call| {
        call.rules().case(vec![(condition(call.take())?, call.take())], call.args.pop())
    }),
    ("nullif", "any, any", null_if),
    ("greatest", "any...", |call| extreme_of(call, true)),
    ("least", "any...", |call| extreme_of(call, false)),
    ("try", "any", |mut call| nested::attempt(call.take())),
    ("typeof", "any", |mut call| Ok(Typed::text(call.take().sql_type().to_string()))),
];

const SESSION: &[Function] = &[
    ("current_user", "", |call| Ok(Typed::text(call.session().user))),
    ("current_catalog", "", |call| Ok(Typed::text(&call.session().scope.catalog))),
    ("current_schema", "", |call| Ok(Typed::literal(ScalarValue::Utf8View(call.session().scope.database.clone())))),
    // Tools choose their SQL by the release whose dialect this is.
    ("version", "", |_| Ok(Typed::text("434"))),
    ("uuid", "", |call| call.volatile(string::uuid())?.held_as(&Uuid)),
];

pub const GROUPS: &[(&str, &[Function])] = &[
    ("Conditions", CONDITIONS),
    ("Mathematics", numbers::FUNCTIONS),
    ("Strings and bytes", strings::FUNCTIONS),
    ("Dates and times", time::FUNCTIONS),
    ("Arrays and maps", collections::FUNCTIONS),
    ("JSON", json::FUNCTIONS),
    ("The session", SESSION),
];

pub(super) fn all() -> impl Iterator<Item = &'static Function> {
    GROUPS.iter().flat_map(|(_, functions)| *functions)
}

pub fn names() -> impl Iterator<Item = &'static str> {
    all().flat_map(|(names, ..)| names.split(' '))
}

/// `None` if there is no such function.
pub fn build(mut call: Call) -> Option<Result<Typed>> {
    let resolved = call.rules().resolve(all(), call.name, std::mem::take(&mut call.args), call.lambdas.len())?;
    Some(resolved.and_then(|(build, args)| build(Call { args, ..call })))
}

impl<'a> Call<'a> {
    pub(super) fn rules(&self) -> Trino<'a> {
        Trino::of(self.context)
    }

    pub(super) fn first_type(&self) -> Type {
        self.args[0].sql_type()
    }

    /// Passes all the arguments on.
    pub(super) fn to(&self, function: Arc<ScalarUDF>) -> Result<Typed> {
        Typed::call(function, self.args.clone())
    }

    pub(super) fn giving(&self, function: Arc<ScalarUDF>, to: &Type) -> Result<Typed> {
        self.to(function)?.held_as(to)
    }

    /// The result has the type of the first argument.
    pub(super) fn keeping_type(&self, function: Arc<ScalarUDF>) -> Result<Typed> {
        self.giving(function, &self.first_type())
    }

    pub(super) fn volatile(&self, function: Arc<ScalarUDF>) -> Result<Typed> {
        self.is_repeatable.set(false);
        self.to(function)
    }

    /// Supplies the last argument, if there are only `given`.
    pub(super) fn or_last(mut self, given: usize, default: Typed) -> Self {
        self.args.extend((self.args.len() == given).then_some(default));
        self
    }

    pub(super) fn constant(&self, index: usize) -> &str {
        self.args[index].constant_text().unwrap_or_default()
    }

    /// The result, and an error for a row that has no NULL argument and `is_wrong`.
    pub(super) fn unless(&self, is_wrong: Expr, wanted: &str, result: Typed) -> Result<Typed> {
        let is_wrong = self.args.iter().fold(is_wrong, |is_wrong, arg| is_wrong.and(arg.expr.clone().is_not_null()));
        unless(is_wrong, &format!("{} takes {wanted}", self.name), result)
    }

    /// The same for a whole number that must be in a range.
    pub(super) fn within(
        &self,
        value: Typed,
        range: RangeInclusive<i64>,
        wanted: &str,
        result: Typed,
    ) -> Result<Typed> {
        let value = value.cast(&DataType::Int64);
        match value.value() {
            Some(ScalarValue::Int64(constant)) if constant.is_none_or(|constant| range.contains(&constant)) => {
                Ok(result)
            }
            _ => self.unless(
                value.expr.clone().lt(lit(*range.start())).or(value.expr.gt(lit(*range.end()))),
                wanted,
                result,
            ),
        }
    }
}

fn null_if(mut call: Call) -> Result<Typed> {
    let value = call.take();
    let is_equal = call.rules().compare(value.clone(), Operator::Eq, call.take())?;
    call.rules().case(vec![(is_equal, Typed::literal(ScalarValue::Null))], Some(value))
}

/// The greatest of floats is NaN only if all are, just as the least is.
pub(super) fn greatest_float(values: Vec<Typed>, least: impl FnOnce(Vec<Typed>) -> Result<Typed>) -> Result<Typed> {
    let negated = |value| call(scalar::ieee_negate(), [value]);
    negated(least(values.into_iter().map(negated).collect::<Result<_>>()?)?)
}

pub(super) fn check_orderable(name: &str, own: &Type) -> Result<()> {
    match own.has(|inner| matches!(inner, Map(..) | Json | Sketch)) {
        true => Err(Error::invalid(format!("{name} needs values that have an order, and {own} has none"))),
        false => Ok(()),
    }
}

fn extreme_of(call: Call, is_greatest: bool) -> Result<Typed> {
    let values = call.rules().unify(call.args)?;
    let common = values[0].sql_type();
    check_orderable(call.name, &common)?;
    let result = match is_greatest {
        true if common.is_float() => greatest_float(values, |values| extreme(core::least(), values)),
        true => extreme(core::greatest(), values),
        false => extreme(core::least(), values),
    };
    result?.held_as(&common)
}
