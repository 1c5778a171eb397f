//! Groups a view's rows again, as the query does.
//!
//! ```sql
//! -- view:   SELECT day, shop, sum(qty) AS qty, count(*) AS n FROM sales GROUP BY day, shop
//! -- query:  SELECT city, sum(qty), sum(rent) FROM sales JOIN shops USING (shop) GROUP BY city
//! -- answer: SELECT city, sum(qty), sum(rent * n) FROM view JOIN shops USING (shop) GROUP BY city
//! ```
//!
//! Filters, join conditions and keys use only the view's keys, so each stored group is kept, dropped or repeated whole,
//! and falls in one group of the query. An aggregate is then a merge of what each stored row contributes.

use std::collections::HashMap;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::expr::{AggregateFunction, Case};
use datafusion::logical_expr::utils::find_aggregate_exprs;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, GroupingSet, ident, lit, when};
use hydrofoil_functions::scalar::{self, Arithmetic};
use hydrofoil_functions::types::{MAX_PRECISION, decimal, decimal_shape};
use hydrofoil_functions::{aggregate, cast, rollup, sets};

use crate::Refusal;
use crate::stored::{Level, Stored};

pub(crate) struct Regrouping {
    pub keys: Vec<Expr>,
    pub aggregates: Vec<Expr>,
}

/// Also returns the query's HAVING and outputs, over the new groups.
pub(crate) fn regroup(stored: &Stored) -> Result<(Regrouping, Vec<Expr>, Vec<Expr>), Refusal> {
    let select = &stored.pair.query.select;
    let mut computed = HashMap::new();
    let (mut keys, mut aggregates, mut key_columns) = (Vec::new(), Vec::new(), Vec::new());
    for key in select.keys.iter().flatten() {
        // Equal keys stay apart in grouping sets, which make them NULL in different rows.
        let column = named(&mut keys, "key", stored.express(key, Level::Row)?, select.sets.is_none());
        computed.entry(stored.facts.canonical(key)).or_insert(column.clone());
        key_columns.push(column);
    }
    let merger = Merger::new(stored)?;
    for call in find_aggregate_exprs(select.outputs.iter().chain(&select.having)) {
        let mut add = |aggregate| named(&mut aggregates, "aggregate", aggregate, true);
        let value = match &call {
            Expr::AggregateFunction(function) if stored.pair.view.select.keys.is_some() => merger
                .roll_up(function, &mut add)
                .ok_or_else(|| Refusal::Aggregate(stored.pair.query.describe(&call)))?,
            _ => add(stored.express(&call, Level::Row)?),
        };
        computed.insert(stored.facts.canonical(&call), value);
    }
    if keys.is_empty() && aggregates.is_empty() {
        return Err(Refusal::Grouping);
    }
    let over_groups = |expressions: &[Expr]| -> Result<Vec<Expr>, Refusal> {
        let lookup = |node: &Expr, canonical: &Expr| {
            computed.get(canonical).filter(|_| !matches!(node, Expr::Literal(..))).cloned()
        };
        expressions.iter().map(|expression| stored.substitute(expression, lookup)).collect()
    };
    let (having, mut outputs) = (over_groups(&select.having)?, over_groups(&select.outputs)?);
    if let Some(sets) = &select.sets {
        outputs.splice(..=keys.len(), key_columns.into_iter().chain([ident(Aggregate::INTERNAL_GROUPING_ID)]));
        let members = |set: &Vec<usize>| set.iter().map(|&key| keys[key].clone()).collect();
        keys = vec![Expr::GroupingSet(GroupingSet::GroupingSets(sets.iter().map(members).collect()))];
    }
    Ok((Regrouping { keys, aggregates }, having, outputs))
}

/// Adds `expression` to `list`, and returns the column that holds it.
fn named(list: &mut Vec<Expr>, prefix: &str, expression: Expr, may_share: bool) -> Expr {
    let holds_it = |named: &Expr| may_share && matches!(named, Expr::Alias(alias) if *alias.expr == expression);
    let position = list.iter().position(holds_it).unwrap_or(list.len());
    let name = format!("__view_{prefix}_{position}");
    if position == list.len() {
        list.push(expression.alias(&name));
    }
    ident(name)
}

struct Merger<'a> {
    stored: &'a Stored<'a>,
    /// The query's columns and the view's.
    schema: DFSchema,
    /// An aggregate without GROUP BY has a row even for no base rows.
    has_empty_group: bool,
}

impl<'a> Merger<'a> {
    fn new(stored: &'a Stored<'a>) -> Result<Self, Refusal> {
        let schema = stored.pair.query.schema()?.join(&stored.pair.columns.schema)?;
        Ok(Self { stored, schema, has_empty_group: stored.pair.view.select.keys.as_ref().is_some_and(Vec::is_empty) })
    }

    /// The value of `call`. `add` takes an aggregate over the view's rows and gives its column.
    fn roll_up(&self, call: &AggregateFunction, add: &mut dyn FnMut(Expr) -> Expr) -> Option<Expr> {
        let merged = |call: &AggregateFunction| {
            self.merged(call).or_else(|| {
                let mut unfiltered = call.clone();
                let filter = self.per_row(&*unfiltered.params.filter.take()?)?;
                let mut merge = self.merged(&unfiltered)?;
                let Expr::AggregateFunction(merging) = &mut merge.aggregate else { return None };
                merging.params.filter = Some(Box::new(filter));
                Some(merge)
            })
        };
        if let Some(merge) = merged(call) {
            let had = merge.aggregate.get_type(&self.schema).ok()?;
            let mut value = add(merge.aggregate);
            if call.func.name() == "sum" {
                value = cast(value, &had, &Expr::AggregateFunction(call.clone()).get_type(&self.schema).ok()?);
            }
            return if merge.is_count {
                when(value.clone().is_null(), lit(0i64)).otherwise(value).ok()
            } else {
                Some(value)
            };
        }
        if rollup::ignores_duplicates(call)
            && let Some(on_keys) = self.per_row(&Expr::AggregateFunction(call.clone()))
        {
            return Some(add(on_keys));
        }
        if let Some(merge) = self.as_bitmap(call).and_then(|bitmap| merged(&bitmap)) {
            return Some(scalar::bitmap_count().call(vec![add(merge.aggregate)]));
        }
        let state = rollup::state_of(call)?;
        Some((state.read)(add(merged(&state.call)?.aggregate)))
    }

    /// The bitmap of the integers that a distinct count counts. `to_bitmap` fails where it would lose a value.
    fn as_bitmap(&self, call: &AggregateFunction) -> Option<AggregateFunction> {
        let ("count", true, [counted]) = (call.func.name(), call.params.distinct, &call.params.args[..]) else {
            return None;
        };
        let own_type = counted.get_type(&self.schema).ok().filter(DataType::is_integer)?;
        let mut bitmap = AggregateFunction { func: sets::bitmap_union(), ..call.clone() };
        bitmap.params.distinct = false;
        bitmap.params.args = vec![scalar::to_bitmap().call(vec![cast(counted.clone(), &own_type, &DataType::Int64)])];
        Some(bitmap)
    }

    fn merged(&self, call: &AggregateFunction) -> Option<rollup::Merge> {
        rollup::merge(call, self.share(call)?)
    }

    fn per_row(&self, expression: &Expr) -> Option<Expr> {
        self.stored.express(expression, Level::Row).ok().filter(|_| !self.has_empty_group)
    }

    /// The value of `call` over the base rows behind one stored row. A count of none may be NULL.
    fn share(&self, call: &AggregateFunction) -> Option<Expr> {
        let whole = Expr::AggregateFunction(call.clone());
        if let Some(column) = self.stored.column(&whole) {
            return Some(column);
        }
        let ([argument], "sum" | "count" | "min" | "max", false) =
            (call.params.args.as_slice(), call.func.name(), call.params.distinct)
        else {
            return None;
        };
        let share_of = |argument: &Expr| {
            let mut inner = call.clone();
            inner.params.args = vec![argument.clone()];
            self.share(&inner)
        };
        let is_sum = call.func.name() == "sum";
        let result_type = match whole.get_type(&self.schema).ok()? {
            // One row's share can overflow where the total does not.
            DataType::Int64 if is_sum => decimal(MAX_PRECISION, 0),
            other => other,
        };
        let product_of = |left: Expr, right: Expr| {
            let left = if result_type.is_decimal() { self.as_decimal(left)? } else { left };
            self.typed(scalar::multiply(left, right, &self.schema).ok()?, &result_type)
        };
        if let Some(value) = self.per_row(argument).filter(|_| call.params.filter.is_none()) {
            let rows = || self.stored.column(&aggregate::count().call(vec![lit(1i64)]));
            return match call.func.name() {
                "count" => when(value.is_not_null(), rows()?).end().ok(),
                "sum" => product_of(value, rows()?),
                _ => Some(value),
            };
        }
        match argument {
            Expr::Case(case) if case.expr.is_none() => {
                let branch = |value: &Expr| Some(Box::new(self.typed(share_of(value)?, &result_type)?));
                let branches = case.when_then_expr.iter();
                let branches = branches.map(|(test, value)| Some((Box::new(self.per_row(test)?), branch(value)?)));
                let otherwise =
                    case.else_expr.as_deref().filter(|value| !value.as_literal().is_some_and(|value| value.is_null()));
                let otherwise = match otherwise {
                    Some(value) => Some(branch(value)?),
                    None => None,
                };
                Some(Expr::Case(Case::new(None, branches.collect::<Option<_>>()?, otherwise)))
            }
            Expr::Cast(widened)
                if widened.expr.get_type(&self.schema).ok()?.is_numeric() && result_type.is_numeric() =>
            {
                self.typed(share_of(&widened.expr)?, &result_type)
            }
            Expr::ScalarFunction(product)
                if is_sum && product.func == Arithmetic::Multiply.function() && self.distributes(&product.args)? =>
            {
                let scaled = |(factor, summed): (usize, usize)| {
                    product_of(self.per_row(&product.args[factor])?, share_of(&product.args[summed])?)
                };
                [(0, 1), (1, 0)].into_iter().find_map(scaled)
            }
            _ => None,
        }
    }

    /// Whether the product is exact and cannot overflow, which a stored sum would hide.
    fn distributes(&self, operands: &[Expr]) -> Option<bool> {
        let [left, right] = operands else { return None };
        let (left, right) = (left.get_type(&self.schema).ok()?, right.get_type(&self.schema).ok()?);
        Some(match left.is_integer() && right.is_integer() {
            true => left != DataType::Int64 && right != DataType::Int64,
            false => decimal_shape(&left)?.0 + decimal_shape(&right)?.0 <= MAX_PRECISION,
        })
    }

    fn as_decimal(&self, value: Expr) -> Option<Expr> {
        let (digits, scale) = decimal_shape(&value.get_type(&self.schema).ok()?)?;
        self.typed(value, &decimal(digits - scale, scale))
    }

    fn typed(&self, value: Expr, wanted: &DataType) -> Option<Expr> {
        let had = value.get_type(&self.schema).ok()?;
        Some(cast(value, &had, wanted))
    }
}
