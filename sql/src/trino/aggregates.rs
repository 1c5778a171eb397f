//! Aggregate and window functions. Most are StarRocks', on arguments of Trino's types.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate as stock;
use datafusion::functions_window::nth_value::nth_value_udwf;
use datafusion::logical_expr::{Expr, lit};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::aggregate::{Step, Summary};
use hydrofoil_functions::scalar;

use super::Type::{self, *};
use super::casts::{text, unpadded};
use super::functions::{check_orderable, greatest_float};
use super::signature::Overload;
use super::{Trino, call, integer, refusal};
use crate::nested;
use crate::starrocks::aggregates::{self as plain, Clauses, aggregate};
use crate::starrocks::operators::case;
use crate::typed::Typed;

pub struct Aggregation<'a> {
    rules: Trino<'a>,
    name: &'a str,
    args: Vec<Typed>,
    clauses: Clauses,
}

type Build = fn(Aggregation) -> Result<Typed>;

pub const FUNCTIONS: &[Overload<Build>] = &[
    ("count", "any?", |call| call.same()),
    ("count_if", "boolean", |call| call.same()),
    ("sum", "whole", |call| call.same()),
    ("sum", "decimal", |call| call.same()),
    ("sum avg", "float", |call| call.keeping_type(call.name)),
    ("avg", "whole", |call| call.same()),
    ("avg", "decimal", decimal_mean),
    ("sum avg", "interval day to second", |call| call.keeping_type(call.name)),
    ("min max", "any", extreme),
    ("min_by max_by", "any, any", |call| call.keeping_type(call.name)),
    ("min max", "any, constant bigint", first_few),
    ("min_by max_by", "any, any, constant bigint", first_few),
    ("any_value arbitrary", "any", |call| call.keeping_type("any_value")),
    ("bool_and every", "boolean", |call| call.stock(stock::bool_and_or::bool_and_udaf())),
    ("bool_or", "boolean", |call| call.stock(stock::bool_and_or::bool_or_udaf())),
    ("stddev stddev_samp", "double", |call| call.named("stddev_samp")),
    ("variance var_samp", "double", |call| call.named("var_samp")),
    ("stddev_pop var_pop", "double", |call| call.same()),
    ("corr covar_pop covar_samp", "double, double", |call| call.same()),
    ("regr_slope", "double, double", |call| call.stock(stock::regr::regr_slope_udaf())),
    ("regr_intercept", "double, double", |call| call.stock(stock::regr::regr_intercept_udaf())),
    ("geometric_mean", "double", |args| {
        let logarithms = vec![call(scalar::ieee_ln(), [args.args[0].clone()])?];
        call(scalar::ieee_exp(), [Aggregation { args: logarithms, ..args }.named("avg")?])
    }),
    ("array_agg", "any", |call| call.collect(call.args[0].clone(), None)),
    ("listagg", "varchar, constant varchar?", |mut call| {
        let separator = call.args.split_off(1).pop();
        call.clauses.separator = Some(separator.as_ref().and_then(Typed::constant_text).unwrap_or_default().to_owned());
        call.named("group_concat")
    }),
    ("map_agg", "any, any", |call| nested::map_of(scalar::map_from_first_entries(), call.entries(call.args.clone())?)),
    ("multimap_agg", "any, any", |call| groups(call.entries(call.args.clone())?)),
    ("histogram", "any", |args| {
        nested::transform_entries(
            groups(args.entries(vec![args.args[0].clone(), Typed::literal(true)])?)?,
            |mut pair| Ok(vec![pair.remove(0), call(scalar::collection_size(), [pair.remove(0)])?.held_as(&Bigint)?]),
        )
    }),
    ("map_union", "map", |args| {
        let (map, entries) = (args.args[0].clone(), nested::entries(args.args[0].clone())?);
        let all = call(scalar::array_flatten(), [args.collect(entries.clone(), Some(&map))?])?;
        nested::map_of(scalar::map_from_first_entries(), all.declared_as(entries.sql_type()))
    }),
    ("checksum", "any", checksum),
    ("approx_distinct", "any, constant double?", |mut call| {
        call.args.truncate(1);
        call.named("approx_count_distinct")
    }),
    ("approx_set", "any", |args| {
        let sketch = call(scalar::hll_hash(), [text(args.args[0].clone())?])?;
        merge(Aggregation { args: vec![sketch], ..args })
    }),
    ("merge", "HyperLogLog", merge),
    ("approx_percentile", "bigint, any", percentile),
    ("approx_percentile", "real, any", percentile),
    ("approx_percentile", "double, any", percentile),
    ("row_number rank dense_rank percent_rank cume_dist", "", |call| call.same()),
    ("ntile", "bigint", |call| call.same()),
    ("first_value last_value", "any", |call| call.keeping_type(call.name)),
    ("lag lead", "any, bigint?, any?", neighbour),
    ("nth_value", "any, constant bigint", |call| {
        let own = call.args[0].sql_type();
        if !matches!(call.args[1].value(), Some(ScalarValue::Int64(Some(1..)))) {
            return Err(Error::invalid("the position of nth_value must be 1 or more"));
        }
        plain::window_function(nth_value_udwf(), call.args, call.clauses)?.held_as(&own)
    }),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().flat_map(|(names, ..)| names.split(' '))
}

impl Trino<'_> {
    /// `None` if there is no such function.
    pub fn aggregate(self, name: &str, args: Vec<Typed>, clauses: Clauses) -> Option<Result<Typed>> {
        let resolved = self.resolve(FUNCTIONS.iter(), name, args, 0)?;
        Some(resolved.and_then(|(build, args)| build(Aggregation { rules: self, name, args, clauses })))
    }
}

impl Aggregation<'_> {
    fn named(&self, name: &str) -> Result<Typed> {
        plain::call(name, self.args.clone(), self.clauses.clone()).unwrap_or_else(|| Err(refusal(name)))
    }

    fn same(&self) -> Result<Typed> {
        self.named(self.name)
    }

    fn keeping_type(&self, name: &str) -> Result<Typed> {
        self.named(name)?.held_as(&self.args[0].sql_type())
    }

    fn stock(self, function: std::sync::Arc<datafusion::logical_expr::AggregateUDF>) -> Result<Typed> {
        plain::check_clauses(self.name, false, &self.clauses)?;
        aggregate(function, self.args, self.clauses)
    }

    /// The array of the values, in the rows where `needed` is not NULL.
    fn collect(&self, value: Typed, needed: Option<&Typed>) -> Result<Typed> {
        let tests = needed.map(|needed| needed.expr.clone().is_not_null()).into_iter();
        let filter = tests.chain(self.clauses.filter.as_deref().cloned()).reduce(Expr::and).map(Box::new);
        let (declared, clauses) = (Type::array(value.sql_type()), Clauses { filter, ..self.clauses.clone() });
        Aggregation { args: vec![value], clauses, ..*self }.named("array_agg")?.held_as(&declared)
    }

    fn entries(&self, pair: Vec<Typed>) -> Result<Typed> {
        self.collect(nested::row(pair.clone())?, pair.first())
    }
}

fn groups(entries: Typed) -> Result<Typed> {
    let groups = nested::map_of(scalar::map_of_groups(), entries)?;
    let Map(key, value) = groups.sql_type() else { return Ok(groups) };
    Ok(groups.declared_as(Type::map(*key, Type::array(*value))))
}

fn decimal_mean(args: Aggregation) -> Result<Typed> {
    let own = args.args[0].sql_type();
    let total = args.named("sum")?;
    // The sum of no values is NULL, so nothing is divided by zero.
    call(scalar::strict_decimal_quotient(&own.arrow()), [total, args.named("count")?])
}

fn extreme(call: Aggregation) -> Result<Typed> {
    let own = call.args[0].sql_type();
    check_orderable(call.name, &own)?;
    if call.name == "max" && own.is_float() {
        return greatest_float(call.args.clone(), |args| Aggregation { args, ..call }.named("min"));
    }
    call.keeping_type(call.name)
}

fn first_few(mut args: Aggregation) -> Result<Typed> {
    let count = args.args.pop().filter(|count| matches!(count.value(), Some(ScalarValue::Int64(Some(1..=10_000)))));
    let count = count.ok_or_else(|| Error::invalid(format!("{} takes a count from 1 to 10,000", args.name)))?;
    let (value, key) = (args.args[0].clone(), args.args[args.args.len() - 1].clone());
    check_orderable(args.name, &key.sql_type())?;
    let sorted = call(scalar::array_sort_nulls_last(), [args.entries(vec![key.clone(), value.clone()])?])?;
    let sorted = if args.name.starts_with("max") { call(scalar::array_reverse(), [sorted])? } else { sorted };
    let first = call(scalar::array_slice(), [sorted, integer(1), count])?;
    nested::transform(first.declared_as(Type::array(Type::row([key.sql_type(), value.sql_type()]))), |pair| {
        nested::field_at(&pair, 1)
    })
}

fn checksum(mut args: Aggregation) -> Result<Typed> {
    let value = match args.args[0].sql_type() {
        Char(_) => unpadded(args.args.remove(0))?,
        own if own.is_number() || matches!(own, Boolean | Varchar(_) | Varbinary | Date | Timestamp(_)) => {
            args.args.remove(0)
        }
        other => return Err(refusal(format!("checksum of {other}"))),
    };
    args.args = vec![call(scalar::checksum_term(), [value])?.cast(&DataType::Decimal128(19, 0))];
    call(scalar::checksum_bytes(), [args.named("sum")?])
}

/// NULL for no values.
fn merge(call: Aggregation) -> Result<Typed> {
    case(vec![(call.named("count")?.expr.gt(lit(0_i64)), call.named("hll_union")?)], None)?.held_as(&Sketch)
}

fn percentile(mut args: Aggregation) -> Result<Typed> {
    plain::check_clauses("percentile_approx", false, &args.clauses)?;
    let (rules, own, fractions) = (args.rules, args.args[0].sql_type(), args.args.remove(1));
    let values = vec![args.args.remove(0).cast(&DataType::Float64)];
    let summary = aggregate(Summary::Histogram.function(Step::Collect), values, args.clauses)?;
    let at = |fraction: Typed| match rules.convert(fraction, &Double)? {
        fraction if matches!(fraction.value(), Some(ScalarValue::Float64(Some(0.0..=1.0)))) => {
            rules.convert(call(scalar::quantile_above(), [summary.clone(), fraction])?, &own)
        }
        _ => Err(Error::invalid("the percentages of approx_percentile must be constants from 0 to 1")),
    };
    match fractions.value() {
        Some(ScalarValue::List(list)) => {
            let each = (1..=list.value_length(0)).map(|position| at(nested::item(fractions.clone(), position.into())?));
            let each = each.collect::<Result<Vec<_>>>()?;
            super::casts::unless_null(&at(Typed::literal(0.0))?, rules.array(each)?)
        }
        _ => at(fractions),
    }
}

fn neighbour(mut call: Aggregation) -> Result<Typed> {
    if let [value, _, default] = &mut call.args[..] {
        let mut both = call.rules.unify(vec![value.clone(), default.clone()])?;
        (*value, *default) = (both.remove(0), both.remove(0));
    }
    call.keeping_type(call.name)
}
