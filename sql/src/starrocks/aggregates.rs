//! Aggregate and window functions.
//!
//! Where it can be, an aggregate is written with `sum` and `count`, whose results roll up exactly.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::core::r#struct;
use datafusion::functions_aggregate as stock;
use datafusion::functions_window as window;
use datafusion::logical_expr::expr::{
    AggregateFunction, AggregateFunctionParams, NullTreatment, Sort, WindowFunction, WindowFunctionParams,
};
use datafusion::logical_expr::function::WindowUDFFieldArgs;
use datafusion::logical_expr::{AggregateUDF, Expr, Operator, WindowFrame, WindowFunctionDefinition, WindowUDF};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::aggregate::{Step, Summary, count, max, min, sum};
use hydrofoil_functions::scalar::{self, Arithmetic};
use hydrofoil_functions::sets::{bitmap_union, hll_union};

use super::arrays;
use super::coercion::{common_type, condition};
use super::functions::Kind::*;
use super::functions::{Signature, takes};
use super::operators::{arithmetic, case, text};
use crate::typed::{Typed, balanced, fit_signature};

/// What a call has besides its arguments.
#[derive(Clone, Default)]
pub struct Clauses {
    pub distinct: bool,
    pub filter: Option<Box<Expr>>,
    pub order_by: Vec<Sort>,
    pub separator: Option<String>,
    pub null_treatment: Option<NullTreatment>,
    pub over: Option<Window>,
}

#[derive(Clone)]
pub struct Window {
    pub partition_by: Vec<Expr>,
    pub order_by: Vec<Sort>,
    pub frame: WindowFrame,
}

enum Meaning {
    Aggregate(fn() -> Arc<AggregateUDF>),
    Built(fn(Vec<Typed>, Clauses) -> Result<Typed>),
    Window(fn() -> Arc<WindowUDF>),
}

use Meaning::{Aggregate, Built};

const FUNCTIONS: &[(&str, Signature, Meaning)] = &[
    ("count", takes(&[Any]).optional(1).or_more(), Built(count_values)),
    ("count_if", takes(&[Any]), Built(count_if)),
    ("sum", takes(&[Number]), Aggregate(sum)),
    ("avg", takes(&[Number]), Built(average)),
    ("min", takes(&[Any]), Aggregate(min)),
    ("max", takes(&[Any]), Aggregate(max)),
    (
        "multi_distinct_count",
        takes(&[Any]),
        Built(|args, clauses| count_values(args, Clauses { distinct: true, ..clauses })),
    ),
    (
        "multi_distinct_sum",
        takes(&[Number]),
        Built(|args, clauses| aggregate(sum(), args, Clauses { distinct: true, ..clauses })),
    ),
    ("approx_count_distinct ndv", takes(&[Any]), Built(approximate_count)),
    (
        "percentile_cont",
        takes(&[Double, Double]),
        Built(|args, clauses| percentile(Summary::ValueCounts, args, clauses)),
    ),
    (
        "percentile_approx",
        takes(&[Double, Double, Double]).optional(1),
        Built(|args, clauses| percentile(Summary::Histogram, args, clauses)),
    ),
    ("percentile_disc", takes(&[Any, Double]), Built(discrete_percentile)),
    (
        "median",
        takes(&[Double]),
        Built(|args, clauses| percentile(Summary::ValueCounts, [args, vec![Typed::literal(0.5)]].concat(), clauses)),
    ),
    ("retention", takes(&[Array]), Built(retention)),
    ("window_funnel", takes(&[Integer, Any, Integer, Array]), Built(funnel)),
    ("bitmap_union", takes(&[Set]), Aggregate(bitmap_union)),
    ("bitmap_union_count", takes(&[Set]), Built(bitmap_count)),
    ("bitmap_agg", takes(&[Any]), Built(|args, clauses| aggregate(bitmap_union(), as_bitmap(args)?, clauses))),
    (
        "bitmap_union_int",
        takes(&[Integer]),
        Built(|args, clauses| count_values(args, Clauses { distinct: true, ..clauses })),
    ),
    ("hll_union hll_raw_agg", takes(&[Set]), Aggregate(hll_union)),
    (
        "hll_union_agg",
        takes(&[Set]),
        Built(|args, clauses| Typed::call(scalar::hll_cardinality(), vec![aggregate(hll_union(), args, clauses)?])),
    ),
    ("any_value", takes(&[Any]), Aggregate(stock::any_value::any_value_udaf)),
    ("min_by", takes(&[Any, Any]), Built(|args, clauses| value_at_extreme(args, clauses, true))),
    ("max_by", takes(&[Any, Any]), Built(|args, clauses| value_at_extreme(args, clauses, false))),
    ("stddev stddev_pop std", takes(&[Double]), Aggregate(stock::stddev::stddev_pop_udaf)),
    ("stddev_samp", takes(&[Double]), Aggregate(stock::stddev::stddev_udaf)),
    ("variance var_pop variance_pop", takes(&[Double]), Aggregate(stock::variance::var_pop_udaf)),
    ("var_samp variance_samp", takes(&[Double]), Aggregate(stock::variance::var_samp_udaf)),
    ("covar_pop", takes(&[Double, Double]), Aggregate(stock::covariance::covar_pop_udaf)),
    ("covar_samp", takes(&[Double, Double]), Aggregate(stock::covariance::covar_samp_udaf)),
    ("corr", takes(&[Double, Double]), Aggregate(stock::correlation::corr_udaf)),
    ("array_agg", takes(&[Any]), Aggregate(stock::array_agg::array_agg_udaf)),
    ("group_concat", takes(&[Text]).or_more(), Built(group_concat)),
    ("row_number", takes(&[]), Meaning::Window(window::row_number::row_number_udwf)),
    ("rank", takes(&[]), Meaning::Window(window::rank::rank_udwf)),
    ("dense_rank", takes(&[]), Meaning::Window(window::rank::dense_rank_udwf)),
    ("percent_rank", takes(&[]), Meaning::Window(window::rank::percent_rank_udwf)),
    ("cume_dist", takes(&[]), Meaning::Window(window::cume_dist::cume_dist_udwf)),
    ("ntile", takes(&[Integer]), Meaning::Window(window::ntile::ntile_udwf)),
    ("lag", takes(&[Any, Integer, Any]).optional(2), Meaning::Window(window::lead_lag::lag_udwf)),
    ("lead", takes(&[Any, Integer, Any]).optional(2), Meaning::Window(window::lead_lag::lead_udwf)),
    ("first_value", takes(&[Any]), Meaning::Window(window::nth_value::first_value_udwf)),
    ("last_value", takes(&[Any]), Meaning::Window(window::nth_value::last_value_udwf)),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().flat_map(|(names, ..)| names.split(' '))
}

#[cfg(test)]
pub fn signatures() -> impl Iterator<Item = (&'static str, &'static Signature)> {
    FUNCTIONS.iter().map(|(names, signature, _)| (*names, signature))
}

/// `None` if there is no such function. `name` is in lower case.
pub fn call(name: &str, args: Vec<Typed>, clauses: Clauses) -> Option<Result<Typed>> {
    let (_, signature, meaning) = FUNCTIONS.iter().find(|(names, ..)| names.split(' ').any(|known| known == name))?;
    let args = check_clauses(name, matches!(meaning, Meaning::Window(_)), &clauses)
        .and_then(|()| signature.convert(name, args));
    Some(args.and_then(|args| match meaning {
        Aggregate(function) => aggregate(function(), args, clauses),
        Built(build) => build(args, clauses),
        Meaning::Window(function) => window_function(function(), args, clauses),
    }))
}

pub fn check_clauses(name: &str, needs_window: bool, clauses: &Clauses) -> Result<()> {
    let is_one_of = |names: &[&str]| names.contains(&name);
    let is_ordered = is_one_of(&["group_concat", "array_agg"]);
    let cannot_slide = is_ordered
        || name.starts_with("multi_")
        || name.starts_with("percentile_")
        || is_one_of(&["min_by", "max_by", "median", "window_funnel"])
        || name.starts_with("bitmap_")
        || name.starts_with("hll_");
    let refused = [
        ("DISTINCT", clauses.distinct && !is_ordered && !is_one_of(&["count", "sum", "avg", "min", "max"])),
        ("DISTINCT and OVER", clauses.distinct && clauses.over.is_some()),
        ("OVER", clauses.over.is_some() && cannot_slide),
        ("ORDER BY", !clauses.order_by.is_empty() && !is_ordered),
        ("SEPARATOR", clauses.separator.is_some() && name != "group_concat"),
        ("FILTER", clauses.filter.is_some() && needs_window),
        ("IGNORE NULLS", clauses.null_treatment.is_some() && !is_one_of(&["lag", "lead", "first_value", "last_value"])),
    ];
    match refused.iter().find(|(_, is_refused)| *is_refused) {
        Some((clause, _)) => Err(Error::unsupported(format!("{name} with {clause} is not supported"))),
        None => Ok(()),
    }
}

pub fn aggregate(function: Arc<AggregateUDF>, args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    let (args, fields) = fit_signature(function.as_ref(), args)?;
    let data_type = function.return_field(&fields)?.data_type().clone();
    let args = args.into_iter().map(|arg| arg.expr).collect();
    let Clauses { distinct, filter, order_by, null_treatment, over, .. } = clauses;
    let expr = match over {
        Some(window) => window.call(function.into(), args, filter, null_treatment),
        None => {
            let params = AggregateFunctionParams { args, distinct, filter, order_by, null_treatment };
            Expr::AggregateFunction(AggregateFunction { func: function, params })
        }
    };
    Ok(Typed::new(expr, data_type).normalized())
}

impl Window {
    fn call(
        self,
        fun: WindowFunctionDefinition,
        args: Vec<Expr>,
        filter: Option<Box<Expr>>,
        null_treatment: Option<NullTreatment>,
    ) -> Expr {
        let Self { partition_by, order_by, frame: window_frame } = self;
        let params = WindowFunctionParams {
            args,
            partition_by,
            order_by,
            window_frame,
            filter,
            null_treatment,
            distinct: false,
        };
        WindowFunction { fun, params }.into()
    }
}

pub fn window_function(function: Arc<WindowUDF>, mut args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    let name = function.name();
    let window = clauses.over.ok_or_else(|| Error::invalid(format!("{name} needs an OVER clause")))?;
    let (count, fewest) = if name == "ntile" { (args.first(), 1) } else { (args.get(1), 0) };
    if count.is_some_and(|count| !matches!(count.value(), Some(ScalarValue::Int64(Some(count))) if (fewest..=i32::MAX.into()).contains(count))) {
        return Err(Error::invalid(format!("the count of {name} must be a constant, {fewest} or more")));
    }
    if let [value, _, default] = args.as_mut_slice() {
        let common = common_type(&value.data_type, &default.data_type)?;
        (*value, *default) = (value.clone().cast(&common), default.clone().cast(&common));
        if default.value().is_none() {
            return Err(Error::unsupported(format!(
                "{name} with a default that is not constant is not supported; use coalesce"
            )));
        }
    }
    let (args, fields) = fit_signature(function.as_ref(), args)?;
    let data_type = function.field(WindowUDFFieldArgs::new(&fields, name))?.data_type().clone();
    let args = args.into_iter().map(|arg| arg.expr).collect();
    Ok(Typed::new(window.call(function.into(), args, None, clauses.null_treatment), data_type).normalized())
}

pub fn count_rows() -> Expr {
    count().call(vec![Typed::literal(1_i64).expr])
}

fn count_values(args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    let counted = match args.as_slice() {
        [] => Typed::literal(1_i64),
        [only] if only.value().is_some_and(|value| !value.is_null()) => Typed::literal(1_i64),
        [only] if only.data_type.is_null() => only.clone().cast(&DataType::Int64),
        [only] => only.clone(),
        _ if clauses.distinct => {
            let all_present = balanced(args.iter().map(|arg| arg.expr.clone().is_not_null()).collect(), Operator::And);
            case(vec![(all_present, Typed::call(r#struct(), args)?)], None)?
        }
        _ => return Err(Error::invalid("count takes several arguments only with DISTINCT")),
    };
    aggregate(count(), vec![counted], clauses)
}

fn count_if(mut args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    aggregate(count(), vec![case(vec![(condition(args.remove(0))?, Typed::literal(1_i64))], None)?], clauses)
}

fn average(mut args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    let value = args.remove(0);
    let count = count_values(vec![value.clone()], clauses.clone())?;
    let total = match value.data_type {
        // The sum of BIGINTs may need more digits than their mean.
        DataType::Int64 => {
            aggregate(sum(), vec![value.cast(&DataType::Decimal128(19, 0))], clauses)?.cast(&DataType::Float64)
        }
        _ => aggregate(sum(), vec![value], clauses)?,
    };
    arithmetic(Arithmetic::Divide, total, count)
}

fn approximate_count(mut args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    let value = args.remove(0);
    let is_hashable = value.data_type.is_integer() || value.data_type == DataType::BinaryView;
    let value = vec![if is_hashable { value } else { text(value) }];
    match clauses.over {
        // A running summary would be written out for every row.
        Some(_) => aggregate(stock::approx_distinct::approx_distinct_udaf(), value, clauses),
        None => {
            let sketch = aggregate(Summary::Hashes.function(Step::Collect), value, clauses)?;
            Typed::call(scalar::distinct_estimate(), vec![sketch])
        }
    }
}

fn bitmap_count(args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    Typed::call(scalar::bitmap_count(), vec![aggregate(bitmap_union(), args, clauses)?])
}

fn as_bitmap(args: Vec<Typed>) -> Result<Vec<Typed>> {
    args.into_iter().map(super::composite::to_bitmap).collect()
}

/// A third argument, StarRocks' compression, tunes a sketch that this one does not resemble.
fn percentile(summary: Summary, mut args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    let (value, fraction) = (args.remove(0), args.remove(0));
    check_fraction(&fraction)?;
    Typed::call(scalar::quantile(), vec![aggregate(summary.function(Step::Collect), vec![value], clauses)?, fraction])
}

/// The greater of the two values that `percentile_cont` would lie between.
fn discrete_percentile(mut args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    let (value, fraction) = (args.remove(0), args.remove(0));
    check_fraction(&fraction)?;
    let last =
        arithmetic(Arithmetic::Subtract, count_values(vec![value.clone()], clauses.clone())?, Typed::literal(1_i8))?;
    let rank = Typed::call(scalar::ieee_ceil(), vec![arithmetic(Arithmetic::Multiply, last, fraction)?])?;
    let position = arithmetic(Arithmetic::Add, rank.cast(&DataType::Int64), Typed::literal(1_i8))?;
    let values = aggregate(stock::array_agg::array_agg_udaf(), vec![value], clauses)?;
    Typed::call(scalar::array_item(), vec![Typed::call(scalar::array_sort_nulls_last(), vec![values])?, position])
}

fn check_fraction(fraction: &Typed) -> Result<()> {
    match fraction.value() {
        Some(ScalarValue::Float64(Some(0.0..=1.0))) => Ok(()),
        _ => Err(Error::invalid("the second argument of a percentile must be a constant from 0 to 1")),
    }
}

/// For each condition, whether it and the first have both held, in any rows.
fn retention(mut args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    let has_held =
        |test| Ok(count_if(vec![Typed::boolean(test)], clauses.clone())?.expr.gt(Typed::literal(0_i64).expr));
    let held =
        arrays::conditions("retention", args.remove(0))?.into_iter().map(has_held).collect::<Result<Vec<_>>>()?;
    super::functions::array(held.iter().map(|test| Typed::boolean(held[0].clone().and(test.clone()))).collect())
}

/// (window, time, mode, conditions). The window is in days for a DATE, and in seconds for a DATETIME.
fn funnel(mut args: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
    let (window, time, mode) = (args.remove(0), args.remove(0), args.remove(0));
    if window.value().is_none() || mode.value() != Some(&ScalarValue::Int64(Some(0))) {
        return Err(Error::unsupported("window_funnel is supported only with a constant window and mode 0"));
    }
    let since_1970 = |unit, time| {
        Typed::call(
            scalar::units_between(),
            vec![Typed::text(unit), Typed::literal(ScalarValue::Date32(Some(0))), time],
        )
    };
    let time = match time.data_type {
        DataType::Date32 => since_1970("day", time)?,
        DataType::Timestamp(..) => since_1970("second", time)?,
        _ => super::types::cast(time, &DataType::Int64)?,
    };
    let events = arrays::events(time, arrays::conditions("window_funnel", args.remove(0))?)?;
    let events = aggregate(stock::array_agg::array_agg_udaf(), vec![events], clauses)?;
    Typed::call(scalar::funnel_depth(), vec![Typed::call(scalar::array_flatten(), vec![events])?, window])
}

/// Rows whose key is NULL do not count.
fn value_at_extreme(mut args: Vec<Typed>, clauses: Clauses, is_lowest: bool) -> Result<Typed> {
    let key = args.remove(1).expr;
    let filter = clauses.filter.iter().fold(key.clone().is_not_null(), |has_key, filter| has_key.and(*filter.clone()));
    let clauses = Clauses { filter: Some(Box::new(filter)), order_by: vec![key.sort(is_lowest, false)], ..clauses };
    aggregate(stock::first_last::first_value_udaf(), args, clauses)
}

fn group_concat(mut args: Vec<Typed>, mut clauses: Clauses) -> Result<Typed> {
    let value = if args.len() == 1 { args.remove(0) } else { Typed::call(scalar::concat(), args)? };
    if clauses.distinct && clauses.order_by.iter().any(|key| key.expr != value.expr) {
        return Err(Error::unsupported(
            "group_concat(DISTINCT) ordered by anything but its own string is not supported; remove duplicates in a subquery",
        ));
    }
    let separator = Typed::text(clauses.separator.take().unwrap_or(",".into()));
    aggregate(stock::string_agg::string_agg_udaf(), vec![value, separator], clauses)
}
