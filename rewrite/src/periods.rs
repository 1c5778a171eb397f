//! Answers from a view that keeps only the period that each time falls in.
//!
//! ```sql
//! -- view:   SELECT date_trunc('month', day) AS m, sum(qty) FROM sales GROUP BY 1
//! -- query:  SELECT year(day), sum(qty) FROM sales WHERE day >= '2024-03-01' GROUP BY 1
//! -- answer: SELECT year(m),   sum(qty) FROM view  WHERE m   >= '2024-03-01' GROUP BY 1
//! ```
//!
//! An expression that is constant within each period can be computed from the period's start. Units nest only in part:
//! a week can span two months. A comparison is constant if its bound falls between two periods.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, binary_expr, lit};
use hydrofoil_functions::scalar::{self, MICROS_PER_DAY, Unit};
use hydrofoil_functions::types::DATETIME;
use hydrofoil_functions::{cast, parameters};

use crate::block::without_casts;

const DAY: Unit = Unit::Micros(MICROS_PER_DAY);

/// A stored column with the start of each row's period.
pub(crate) struct Periods {
    /// A date, a wall-clock time, or an instant that is read in UTC.
    pub moment: Expr,
    pub length: Unit,
    /// The column, in the type of `moment`.
    pub start: Expr,
    is_date: bool,
}

/// The constant of a comparison with a moment.
#[derive(Debug, Clone)]
pub(crate) struct Bound {
    value: Expr,
    /// The comparison changes its result just after the value, as `<=` and `>` do.
    cuts_after: bool,
    length: Unit,
}

impl Periods {
    /// `None` unless `output`, which `column` holds, is the start of a period.
    pub fn new(output: &Expr, column: &Expr, schema: impl Fn() -> Option<DFSchema>) -> Option<Self> {
        let Expr::ScalarFunction(call) = output else { return None };
        if !["date_trunc", "time_slice", "cast_to_date"].contains(&call.name()) {
            return None;
        }
        let (moment, length) = coarsest_unit(output)?;
        let (moment, schema) = (without_casts(moment), schema()?);
        let moment_type =
            moment.get_type(&schema).ok().filter(|own| matches!(own, DataType::Date32 | DataType::Timestamp(..)))?;
        let is_date = moment_type == DataType::Date32;
        // Other periods can start in the middle of an earlier day.
        if is_date && !nests(length, DAY) && !nests(DAY, length) {
            return None;
        }
        let wall_clock = if is_date { DataType::Date32 } else { DATETIME };
        let start = cast(cast(column.clone(), &output.get_type(&schema).ok()?, &wall_clock), &wall_clock, &moment_type);
        Some(Self { moment: moment.clone(), length, start, is_date })
    }

    /// Whether `node` has one value in each period, whatever the arguments. Both are in canonical form.
    pub fn determine(&self, node: &Expr) -> bool {
        match node {
            _ if *node == self.moment => self.is_date && nests(self.length, DAY),
            Expr::IsNull(tested) | Expr::IsNotNull(tested) => *without_casts(tested) == self.moment,
            _ => coarsest_unit(node)
                .is_some_and(|(moment, unit)| *without_casts(moment) == self.moment && nests(self.length, unit)),
        }
    }

    pub fn bound(&self, node: &Expr) -> Option<Bound> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = node else { return None };
        let cuts_after = match op {
            Operator::Lt | Operator::GtEq => false,
            Operator::LtEq | Operator::Gt => true,
            _ => return None,
        };
        let is_constant = matches!(**right, Expr::Literal(..) | Expr::Placeholder(_));
        (is_constant && *without_casts(left) == self.moment).then(|| Bound {
            value: Expr::clone(right),
            cuts_after,
            length: self.length,
        })
    }

    /// The comparison that takes only the whole periods of those that `predicate` takes.
    pub fn whole(&self, predicate: &Expr, arguments: &[ScalarValue]) -> Option<Expr> {
        let (Expr::BinaryExpr(comparison), (cut, value)) = (predicate, self.bound(predicate)?.cut(arguments)?) else {
            return None;
        };
        let (operator, edge) = match comparison.op {
            Operator::Gt | Operator::GtEq => {
                (Operator::GtEq, self.length.after(self.length.floor(cut.checked_sub(1)?)?)?)
            }
            _ => (Operator::Lt, self.length.floor(cut)?),
        };
        let edge = match value {
            ScalarValue::TimestampMicrosecond(_, zone) => ScalarValue::TimestampMicrosecond(Some(edge), zone),
            _ => ScalarValue::Date32(Some((edge / MICROS_PER_DAY).try_into().ok()?)),
        };
        Some(binary_expr(Expr::clone(&comparison.left), operator, lit(edge)))
    }
}

impl Bound {
    pub fn is_between_periods(&self, arguments: &[ScalarValue]) -> bool {
        self.cut(arguments).is_some_and(|(cut, _)| self.length.floor(cut) == Some(cut))
    }

    /// The first moment on the far side of the bound, and the bound's value.
    fn cut(&self, arguments: &[ScalarValue]) -> Option<(i64, ScalarValue)> {
        let step = i64::from(self.cuts_after);
        let value = parameters::substitute(self.value.clone(), arguments).ok()?.as_literal()?.clone();
        let cut = match &value {
            ScalarValue::Date32(Some(days)) => (i64::from(*days) + step).checked_mul(MICROS_PER_DAY)?,
            ScalarValue::TimestampMicrosecond(Some(micros), _) => micros.checked_add(step)?,
            _ => return None,
        };
        Some((cut, value))
    }
}

/// The moment that a function reads, and periods within each of which it is constant.
fn coarsest_unit(node: &Expr) -> Option<(&Expr, Unit)> {
    let Expr::ScalarFunction(call) = node else { return None };
    let text = |argument: &Expr| argument.as_literal()?.try_as_str()?.map(str::to_owned);
    let unit = |argument: &Expr| Unit::named(&text(argument)?);
    let count = |argument: &Expr| match argument.as_literal()? {
        ScalarValue::Int64(Some(count)) => Some(*count),
        _ => None,
    };
    Some(match (call.name(), call.args.as_slice()) {
        ("date_trunc", [name, moment]) | ("last_day", [moment, name]) => (moment, unit(name)?),
        ("time_slice", [moment, times, name]) => (moment, unit(name)?.times(count(times).filter(|count| *count > 0)?)?),
        (name @ ("year" | "quarter" | "month" | "day" | "hour" | "minute" | "second"), [moment]) => {
            (moment, Unit::named(name)?)
        }
        ("cast_to_date" | "day_of_year" | "day_from_sunday" | "day_from_monday", [moment]) => (moment, DAY),
        // Mode 3 is ISO's, whose weeks start on Monday and are never cut by a new year.
        ("week" | "year_week", [moment, mode]) => (moment, if count(mode)? == 3 { Unit::named("week")? } else { DAY }),
        ("format_time", [moment, pattern]) => (moment, scalar::finest_unit(&text(pattern)?)),
        _ => return None,
    })
}

/// Whether each `fine` period lies within one `coarse` period. All periods run from the same midnight.
fn nests(fine: Unit, coarse: Unit) -> bool {
    match (fine, coarse) {
        (Unit::Months(fine), Unit::Months(coarse)) | (Unit::Micros(fine), Unit::Micros(coarse)) => coarse % fine == 0,
        (Unit::Micros(_), Unit::Months(_)) => nests(fine, DAY),
        (Unit::Months(_), Unit::Micros(_)) => false,
    }
}
