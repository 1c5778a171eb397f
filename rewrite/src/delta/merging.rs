//! How a stored aggregate and the change in its group give the new value, and when they do not.
//!
//! Counts and exact sums are added and subtracted. A floating-point sum is only ever added to. A minimum or maximum
//! stands unless a row that was taken away reaches it. Rows that cancel out are among those taken away, so a value
//! that only they had is never kept. A set is united with that of the rows added.

use std::sync::Arc;

use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprFunctionExt, ExprSchemable, Operator, ScalarUDF, Volatility, binary_expr, create_udf, lit,
    when,
};
use hydrofoil_functions::aggregate::{Summary, count, sum};
use hydrofoil_functions::scalar::Arithmetic;

use super::relation::{minus, plus};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Merge {
    Count,
    ExactSum,
    FloatSum,
    Union(Summary),
    /// The operator holds if its left side wins.
    Extreme {
        wins: Operator,
        is_float: bool,
    },
}

/// How to tell whether a sum still has a value that is not NULL.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Presence {
    /// The call at this position counts them.
    CountedBy(usize),
    Uncounted,
}

pub(super) struct Merged {
    pub value: Expr,
    /// Where this is true, the value is not to be trusted.
    pub is_unknown: Option<Expr>,
}

impl Merge {
    /// `None` for a call whose groups are always recomputed.
    pub fn of(call: &AggregateFunction, result: &DataType) -> Option<Self> {
        let is_float = result.is_floating();
        match call.func.name() {
            "min" if !result.is_nested() => Some(Self::Extreme { wins: Operator::LtEq, is_float }),
            "max" if !result.is_nested() => Some(Self::Extreme { wins: Operator::GtEq, is_float }),
            _ if call.params.distinct => None,
            "count" => Some(Self::Count),
            "sum" => Some(if is_float { Self::FloatSum } else { Self::ExactSum }),
            _ => match Summary::of(&call.func)? {
                (summary @ (Summary::Bitmap | Summary::Hashes), _) => Some(Self::Union(summary)),
                _ => None,
            },
        }
    }

    pub fn can_subtract(self) -> bool {
        matches!(self, Self::Count | Self::ExactSum)
    }

    /// The aggregates to take of a change. `sign` is given if it may remove rows.
    pub fn parts(self, call: &AggregateFunction, presence: Presence, sign: Option<&Expr>) -> Result<Vec<Expr>> {
        let whole = Expr::AggregateFunction(call.clone());
        let Some(sign) = sign else { return Ok(vec![whole]) };
        let only = |aggregate: Expr, conditions: Vec<Expr>| match conjunction(
            call.params.filter.as_deref().cloned().into_iter().chain(conditions),
        ) {
            Some(condition) => aggregate.filter(condition).build(),
            None => Ok(aggregate),
        };
        let args = &call.params.args;
        let present: Vec<Expr> = args.iter().filter(|arg| !is_one(arg)).cloned().map(Expr::is_not_null).collect();
        let net_count = || only(sum().call(vec![sign.clone()]), present.clone());
        let of_sign = |wanted: Expr| vec![sign.clone().eq(wanted)];
        Ok(match self {
            Self::Count => vec![net_count()?],
            Self::ExactSum => {
                let signed = Arithmetic::Multiply.function().call(vec![args[0].clone(), sign.clone()]);
                let total = only(sum().call(vec![signed]), Vec::new())?;
                if presence == Presence::Uncounted { vec![total, net_count()?] } else { vec![total] }
            }
            Self::FloatSum | Self::Union(_) | Self::Extreme { is_float: true, .. } => {
                vec![whole, only(count().call(args.clone()), of_sign(minus()))?]
            }
            Self::Extreme { .. } => {
                let extreme = |wanted| only(call.func.call(args.clone()), of_sign(wanted));
                vec![extreme(plus())?, extreme(minus())?]
            }
        })
    }

    /// `parts` hold the results of [`Self::parts`], and `values_left` that of the count which a sum's presence names.
    pub fn apply(self, stored: Expr, parts: &[Expr], values_left: Option<Expr>) -> Result<Merged> {
        let (change, second) = (parts[0].clone(), parts.get(1).cloned());
        let add = |left: Expr, right: Expr| Arithmetic::Add.function().call(vec![left, right]);
        let either = |both: Expr| {
            when(stored.clone().is_null(), change.clone())
                .when(change.clone().is_null(), stored.clone())
                .otherwise(both)
        };
        let total = || either(add(stored.clone(), change.clone()));
        let any_removed = second.clone().map(|removed| removed.gt(lit(0i64)));
        Ok(match self {
            Self::Count => Merged { value: add(or_zero(stored.clone())?, or_zero(change.clone())?), is_unknown: None },
            Self::ExactSum => match (values_left, second) {
                (Some(count), _) => Merged { value: when(count.gt(lit(0i64)), total()?).end()?, is_unknown: None },
                (None, None) => Merged { value: total()?, is_unknown: None },
                // A total other than 0 shows that a value is left.
                (None, Some(net_count)) => Merged {
                    value: when(stored.clone().is_not_null().or(net_count.clone().gt(lit(0i64))), total()?).end()?,
                    is_unknown: Some(net_count.lt(lit(0i64)).and(total()?.eq(lit(0i8)))),
                },
            },
            Self::FloatSum => Merged { value: total()?, is_unknown: any_removed },
            Self::Union(summary) => {
                Merged { value: union(summary).call(vec![stored.clone(), change.clone()]), is_unknown: any_removed }
            }
            Self::Extreme { wins, is_float } => {
                let stays = binary_expr(stored.clone(), wins, change.clone());
                let value = either(when(stays, stored.clone()).otherwise(change.clone())?)?;
                let is_reached = second.map(|removed| binary_expr(removed, wins, value.clone()));
                Merged { value, is_unknown: if is_float { any_removed } else { is_reached } }
            }
        })
    }
}

impl Presence {
    /// `calls` are all of the aggregate's, over `schema`.
    pub fn of(call: &AggregateFunction, calls: &[AggregateFunction], schema: &DFSchema) -> Self {
        let is_never_null = call.params.args.iter().all(|arg| arg.nullable(schema).is_ok_and(|nullable| !nullable));
        let counts_values = |other: &AggregateFunction| {
            (other.func.name() == "count" && !other.params.distinct && other.params.filter == call.params.filter)
                && (other.params.args == call.params.args || is_never_null && other.params.args.iter().all(is_one))
        };
        calls.iter().position(counts_values).map_or(Self::Uncounted, Self::CountedBy)
    }
}

pub(super) fn counts_rows(call: &AggregateFunction) -> bool {
    let params = &call.params;
    call.func.name() == "count" && !params.distinct && params.filter.is_none() && params.args.iter().all(is_one)
}

/// Of two summaries. It skips NULLs, as their aggregate does.
fn union(summary: Summary) -> ScalarUDF {
    let unite = move |pair: &[ColumnarValue]| {
        let pair = ColumnarValue::values_to_arrays(pair)?;
        let rows = pair[0].len();
        let groups = Vec::from_iter((0..rows).chain(0..rows));
        Ok(summary.merge_groups(concat(&[&pair[0], &pair[1]])?, &groups, rows)?.into())
    };
    let (name, bytes) = (format!("unite_{summary:?}"), DataType::BinaryView);
    create_udf(&name, vec![bytes.clone(); 2], bytes, Volatility::Immutable, Arc::new(unite))
}

fn is_one(argument: &Expr) -> bool {
    *argument == lit(1i64)
}

fn or_zero(count: Expr) -> Result<Expr> {
    when(count.clone().is_not_null(), count).otherwise(lit(0i64))
}
