//! Makes, ages and drops partitions as time passes, and chooses partitions by a condition.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::{DateTime, Datelike, NaiveDateTime, TimeDelta, Utc};
use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, TimeZone, Variables};
use hydrofoil_engine::evaluate;
use hydrofoil_functions::scalar::{MICROS_PER_DAY, Unit};
use hydrofoil_sql::{Context, Scope, bind_expression};
use hydrofoil_storage::{ColumnType, Holds, NativeTable, Partitioning, Segment, Snapshot};

use super::check::columns;
use super::options::{DynamicPartitions, TableOptions};
use super::partitions::{self, declare, has, least, overlapped, period, period_name, range, shifted};
use crate::definition::{period_end, period_length};

/// The time by which partitions come and go.
#[derive(Clone, Copy)]
pub struct Clock<'a> {
    pub now: DateTime<Utc>,
    pub zone: &'a TimeZone,
}

struct Extent {
    values: Vec<Datum>,
    /// Every tuple of a list; otherwise the least and the greatest that it can hold.
    corners: Vec<Vec<Datum>>,
}

/// Declares the partitions that are due, moves the bounds of the tiers, and returns the values of those that have expired.
pub(super) fn advance(table: &mut NativeTable, snapshot: &Snapshot, clock: Clock) -> Result<Vec<Vec<Datum>>> {
    let (options, now) = (TableOptions::new(table)?, clock.zone.wall_clock(clock.now));
    table.tiers.cold_before = age_bound(table, options.cools_after, now);
    table.tiers.uncached_before = age_bound(table, options.cached_for, now);
    let mut expired = Vec::new();
    if let Some(dynamic) = &options.dynamic {
        expired.extend(roll(table, dynamic, dynamic.time_zone.as_ref().unwrap_or(clock.zone).wall_clock(clock.now))?);
    }
    if let Some(end) =
        options.time_to_live.and_then(|length| shifted(now, length, -1)).and_then(|end| datum(table, end))
    {
        let is_over = |extent: &Extent| extent.corners[1][0] != Datum::Null && extent.corners[1][0] < end;
        expired.extend(extents(table, snapshot)?.into_iter().filter(is_over).map(|extent| extent.values));
    }
    if let Some(count) = options.live_number {
        let (mut begun, now) = (extents(table, snapshot)?, datum(table, now).or_else(|| day_number(table, now)));
        begun.retain(|Extent { corners, .. }| {
            corners[0][0] != Datum::Null && now.as_ref().is_none_or(|now| corners[0][0] <= *now)
        });
        expired.extend(begun.into_iter().rev().skip(count).map(|extent| extent.values));
    }
    if let Some(condition) = &options.retention_condition {
        let failing = deciding(table, snapshot, condition, false, clock);
        expired.extend(failing.map_err(|error| error.context("property \"partition_retention_condition\""))?);
    }
    without_null_rows(table, snapshot, expired)
}

/// The value below which lie the partitions that ended more than `age` ago.
fn age_bound(table: &NativeTable, age: Option<Unit>, now: NaiveDateTime) -> Option<i64> {
    let mut end = shifted(now, age?, -1)?;
    if let Partitioning::Expressions(expressions) = &table.partitioning
        && let Some(period) = &expressions.first()?.period
    {
        let start = period_length(period).ok()?.floor(end.and_utc().timestamp_micros())?;
        end = DateTime::from_timestamp_micros(start)?.naive_utc();
    }
    if let Datum::Int(bound) = datum(table, end)? { bound.try_into().ok() } else { None }
}

/// NULL lies in a range without a lower bound, but it is below no value and is never old. So that range must stay.
fn without_null_rows(table: &NativeTable, snapshot: &Snapshot, mut chosen: Vec<Vec<Datum>>) -> Result<Vec<Vec<Datum>>> {
    let Partitioning::Range { columns, partitions } = &table.partitioning else { return Ok(chosen) };
    let Some(first) = partitions.first().map(|first| first.values()).filter(|first| chosen.contains(first)) else {
        return Ok(chosen);
    };
    let has_null = |segment: &Segment| segment.bounds.iter().any(|(id, bounds)| *id == columns[0] && !bounds.no_nulls);
    let stored = table.partitions(snapshot)?;
    if stored.iter().any(|(_, partition)| partition.values == first && partition.segments.iter().any(has_null)) {
        chosen.retain(|values| *values != first);
    }
    Ok(chosen)
}

fn roll(table: &mut NativeTable, dynamic: &DynamicPartitions, now: NaiveDateTime) -> Result<Vec<Vec<Datum>>> {
    let unit = Unit::named(dynamic.unit).ok_or_else(|| Error::internal("dynamic partitions have no unit"))?;
    let shift = TimeDelta::days(dynamic.shift_days);
    let current = unit.floor((now - shift).and_utc().timestamp_micros()).and_then(DateTime::from_timestamp_micros);
    let start = |offset| Some(shifted(current?.naive_utc(), unit, offset)? + shift);
    for (first, end) in dynamic.made.clone().filter_map(|offset| start(offset).zip(start(offset + 1))) {
        let (name, holds) = (period_name(&dynamic.prefix, dynamic.unit, first), period(table, first, end)?);
        let declared = table.partitioning.declared().unwrap_or_default();
        if overlapped(declared, &holds).is_none()
            && !has(declared, &name)
            && declared.len() < partitions::MAX_PARTITIONS
        {
            declare(table, name, holds)?;
        }
    }
    let Some(kept_from) = dynamic.kept_from.and_then(start) else { return Ok(Vec::new()) };
    let kept = period(table, kept_from, kept_from)?;
    let is_over = |holds| {
        range(holds).and_then(|(_, upper)| upper).is_some_and(|upper| Some(upper) <= range(&kept).map(|kept| kept.0))
    };
    let declared = table.partitioning.declared().unwrap_or_default().iter();
    Ok(declared.filter(|partition| is_over(&partition.holds)).map(|partition| partition.values()).collect())
}

/// The value of the first partition column that holds a moment, if it is a date or a time.
fn datum(table: &NativeTable, at: NaiveDateTime) -> Option<Datum> {
    let micros = at.and_utc().timestamp_micros();
    match columns(table, &table.partitioning.columns()).next()?.column_type {
        ColumnType::Date => Some(Datum::Int(micros.div_euclid(MICROS_PER_DAY).into())),
        ColumnType::Datetime => Some(Datum::Int(micros.into())),
        _ => None,
    }
}

/// Such as 20240102. The integers of dynamic partitions are days, also while no more of those are made.
fn day_number(table: &NativeTable, at: NaiveDateTime) -> Option<Datum> {
    let number = i128::from(at.year()) * 10_000 + i128::from(at.month() * 100 + at.day());
    table.properties.get("dynamic_partition.time_unit").map(|_| Datum::Int(number))
}

/// In order.
fn extents(table: &NativeTable, snapshot: &Snapshot) -> Result<Vec<Extent>> {
    let types: Vec<_> = columns(table, &table.partitioning.columns()).map(|column| &column.column_type).collect();
    let mut extents = Vec::new();
    if let Partitioning::Expressions(expressions) = &table.partitioning {
        for (_, partition) in table.partitions(snapshot)? {
            let mut last = partition.values.clone();
            for ((value, expression), column_type) in last.iter_mut().zip(expressions).zip(&types) {
                if let (Datum::Int(value), Some(period)) = (value, &expression.period) {
                    *value = period_end(*value, period, column_type)? - 1;
                }
            }
            extents.push(Extent { values: partition.values.clone(), corners: vec![partition.values.clone(), last] });
        }
    }
    for partition in table.partitioning.declared().unwrap_or_default() {
        let corners = match (&partition.holds, &types[..]) {
            (Holds::List(tuples), _) => tuples.clone(),
            (Holds::Range { lower, upper }, [only]) if let Some(least) = least(only) => {
                let last = match upper.as_deref() {
                    Some([Datum::Int(upper)]) => upper - 1,
                    _ => greatest(only, least),
                };
                vec![vec![lower.first().cloned().unwrap_or(Datum::Int(least))], vec![Datum::Int(last)]]
            }
            _ => {
                return Err(Error::unsupported(
                    "ranges can be chosen so only if they are of one integer, date or time",
                ));
            }
        };
        extents.push(Extent { values: partition.values(), corners });
    }
    Ok(extents)
}

fn greatest(column_type: &ColumnType, least: i128) -> i128 {
    const DAYS_TO_10000: i128 = 2_932_897;
    match column_type {
        ColumnType::Date => DAYS_TO_10000 - 1,
        ColumnType::Datetime => DAYS_TO_10000 * i128::from(MICROS_PER_DAY) - 1,
        _ => -least - 1,
    }
}

/// The values of the partitions in which `condition` is `truth` for every row that they could hold.
///
/// Where a column has a range of values, the condition may only compare it with constants, under AND. Each comparison
/// then has one truth throughout the range if it has that at both ends.
pub(super) fn deciding(
    table: &NativeTable,
    snapshot: &Snapshot,
    condition: &str,
    truth: bool,
    clock: Clock,
) -> Result<Vec<Vec<Datum>>> {
    let schema = Arc::new(table.schema().project(&table.positions(&table.partitioning.columns()))?);
    let context = Context {
        scope: &Scope::new(DEFAULT_CATALOG, None),
        variables: &Variables::new(clock.zone.clone()),
        user_variables: &HashMap::new(),
        user: "",
        connection_id: 0,
        last_query_id: None,
        now: clock.now,
        lift_literals: false,
    };
    let condition = bind_expression(condition, &schema, &context)
        .map_err(|error| error.context("the condition may read only partition columns"))?;
    let is_ranged = |name: &str| match &table.partitioning {
        Partitioning::Expressions(expressions) => {
            schema.index_of(name).is_ok_and(|at| expressions[at].period.is_some())
        }
        other => matches!(other, Partitioning::Range { .. }),
    };
    let reads_range = |expr: &Expr| expr.column_refs().iter().any(|column| is_ranged(&column.name));
    let parts = if reads_range(&condition) { split_conjunction(&condition) } else { vec![&condition] };
    if condition.is_volatile() || parts.iter().any(|part| reads_range(part) && !is_inequality(part)) {
        return Err(Error::unsupported(
            "the condition cannot be decided for whole partitions; compare the column with <, <=, > or >= to a constant",
        ));
    }
    let mut chosen = Vec::new();
    for Extent { values, corners } in extents(table, snapshot)? {
        let column = |(index, data_type): (usize, &DataType)| {
            let value = |corner: &Vec<Datum>| corner[index].to_scalar(data_type).unwrap_or(ScalarValue::Null);
            ScalarValue::iter_to_array(corners.iter().map(value))
        };
        let arrays = schema.fields().iter().map(|field| field.data_type()).enumerate().map(column);
        let corners = RecordBatch::try_new(Arc::clone(&schema), arrays.collect::<Result<_, _>>()?)?;
        let decides = |part: &&Expr| {
            let found = evaluate(part, &corners)?;
            let found: &BooleanArray =
                found.as_boolean_opt().ok_or_else(|| Error::invalid("it is not a condition; compare a column"))?;
            Ok(if truth { found.true_count() } else { found.false_count() } == found.len())
        };
        let decided = parts.iter().map(decides).collect::<Result<Vec<_>>>()?;
        if if truth { !decided.contains(&false) } else { decided.contains(&true) } {
            chosen.push(values);
        }
    }
    without_null_rows(table, snapshot, chosen)
}

fn is_inequality(condition: &Expr) -> bool {
    use Operator::{Gt, GtEq, Lt, LtEq};
    let Expr::BinaryExpr(BinaryExpr { left, op: Lt | LtEq | Gt | GtEq, right }) = condition else { return false };
    // The binder uses this cast only where it keeps the order.
    let is_column = |side: &Expr| match side {
        Expr::Cast(cast) => matches!(*cast.expr, Expr::Column(_)),
        other => matches!(other, Expr::Column(_)),
    };
    [(left, right), (right, left)]
        .iter()
        .any(|(column, constant)| is_column(column) && constant.column_refs().is_empty())
}
