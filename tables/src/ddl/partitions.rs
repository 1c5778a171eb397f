//! Declares partitions, by range or list.

use std::collections::HashMap;

use chrono::{DateTime, Datelike, NaiveDateTime};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::parse;
use hydrofoil_functions::scalar::{MICROS_PER_DAY, Unit};
use hydrofoil_mv::check_name;
use hydrofoil_sql::{PartitionBy, PartitionDefinition, PartitionSeries, PartitionValues, WrittenValue};
use hydrofoil_storage::{
    Column, ColumnType, DeclaredPartition, Holds, NativeTable, PartitionExpression, Partitioning, Period,
};

use super::check::columns;
use super::columns::{ids, repeated};
use crate::definition::{fit_text, same_name};

/// They are part of the table's record, which every commit writes.
pub(super) const MAX_PARTITIONS: usize = 4096;

pub(super) fn partition_by(table: &mut NativeTable, written: &PartitionBy) -> Result<()> {
    let ids = |names: &[String]| ids("PARTITION BY", names, &table.columns);
    let (partitioning, declared) = match written {
        PartitionBy::Range { columns, partitions } => {
            (Partitioning::Range { columns: ids(columns)?, partitions: Vec::new() }, &partitions[..])
        }
        PartitionBy::List { columns, partitions } => {
            (Partitioning::List { columns: ids(columns)?, partitions: Vec::new() }, &partitions[..])
        }
        PartitionBy::Expressions(terms) => {
            let columns = ids(&terms.iter().map(|term| term.column.clone()).collect::<Vec<_>>())?;
            let expressions = terms.iter().zip(columns).map(|(term, column)| PartitionExpression {
                column,
                period: term.period.clone().map(|(unit, count)| Period { unit, count }),
            });
            (Partitioning::Expressions(expressions.collect()), &[][..])
        }
    };
    table.partition_types = match partitioning.declared() {
        Some(_) => vec![ColumnType::Bigint],
        None => columns(table, &partitioning.columns()).map(|column| column.column_type.clone()).collect(),
    };
    table.partitioning = partitioning;
    declared.iter().try_for_each(|partition| add(table, partition))
}

pub(super) fn add(table: &mut NativeTable, written: &PartitionDefinition) -> Result<()> {
    let Some(declared) = table.partitioning.declared() else {
        return Err(Error::invalid(match table.partitioning {
            Partitioning::None => "it has no PARTITION BY; create a table that has, and INSERT the rows",
            _ => "its partitions are made as rows arrive, so there is no need to add them",
        }));
    };
    let (name, values) = match written {
        PartitionDefinition::One { name, if_not_exists: true, .. } if has(declared, name) => return Ok(()),
        PartitionDefinition::One { name, values, .. } => (name, values),
        PartitionDefinition::Series(written) => {
            return series(table, written)?.into_iter().try_for_each(|(name, holds)| declare(table, name, holds));
        }
    };
    let holds = holds(table, values).map_err(|error| error.context(format_args!("partition `{name}`")))?;
    declare(table, name.clone(), holds)
}

pub(super) fn rename(table: &mut NativeTable, from: &str, to: &str) -> Result<()> {
    let (Partitioning::Range { partitions, .. } | Partitioning::List { partitions, .. }) = &mut table.partitioning
    else {
        return Err(Error::invalid("only partitions by RANGE or LIST have names of their own"));
    };
    check_name(to)?;
    let found = partitions.iter_mut().find(|partition| same_name(&partition.name, from));
    found.ok_or_else(|| Error::invalid(format!("it has no partition `{from}`; SHOW PARTITIONS lists them")))?.name =
        to.to_owned();
    Ok(())
}

pub(super) fn has(declared: &[DeclaredPartition], name: &str) -> bool {
    declared.iter().any(|partition| same_name(&partition.name, name))
}

fn holds(table: &NativeTable, written: &PartitionValues) -> Result<Holds> {
    match (&table.partitioning, written) {
        (Partitioning::Range { partitions, .. }, PartitionValues::Range { lower, upper }) => {
            let upper = upper.as_ref().map(|upper| bound(table, upper)).transpose()?;
            let mut ends = partitions.iter().rev().filter_map(|partition| range(&partition.holds)?.1);
            let lower = match lower {
                Some(lower) => bound(table, lower)?,
                None => ends.find(|end| is_below(end, upper.as_deref())).unwrap_or_default().to_vec(),
            };
            Ok(Holds::Range { lower, upper })
        }
        (Partitioning::List { columns, .. }, PartitionValues::List(tuples)) => {
            if tuples.iter().any(|tuple| tuple.len() != columns.len()) {
                return Err(Error::invalid("give each of its entries one value for each partition column"));
            }
            tuples.iter().map(|written| tuple(table, written)).collect::<Result<_>>().map(Holds::List)
        }
        (Partitioning::List { .. }, _) => Err(Error::invalid("the table is partitioned by LIST; use VALUES IN (...)")),
        _ => Err(Error::invalid("the table is partitioned by RANGE; use VALUES LESS THAN (...)")),
    }
}

pub(super) fn declare(table: &mut NativeTable, name: String, holds: Holds) -> Result<()> {
    let (Partitioning::Range { partitions, .. } | Partitioning::List { partitions, .. }) = &mut table.partitioning
    else {
        return Err(Error::internal("a partition was declared for a table without a list of them"));
    };
    check_name(&name)?;
    table.last_partition_id += 1;
    insert(partitions, DeclaredPartition { id: table.last_partition_id, name, holds })
}

/// In its place among the ranges.
pub(super) fn insert(partitions: &mut Vec<DeclaredPartition>, partition: DeclaredPartition) -> Result<()> {
    let DeclaredPartition { name, holds, .. } = &partition;
    if partitions.len() == MAX_PARTITIONS {
        return Err(too_many());
    }
    if range(holds).is_some_and(|(lower, upper)| !is_below(lower, upper)) {
        return Err(Error::invalid(format!("partition `{name}` would hold nothing; end it after its start")));
    }
    if let Some(other) = overlapped(partitions, holds) {
        return Err(overlap(name, &other.name));
    }
    let start = range(holds).map(|(lower, _)| lower);
    let place = partitions.partition_point(|other| range(&other.holds).map(|(lower, _)| lower) <= start);
    partitions.insert(place, partition);
    Ok(())
}

/// Of ranges. Lists are compared by [`check_distinct`].
pub(super) fn overlapped<'a>(declared: &'a [DeclaredPartition], holds: &Holds) -> Option<&'a DeclaredPartition> {
    let (start, end) = range(holds)?;
    let ends_before = |other: &DeclaredPartition| range(&other.holds).is_some_and(|(_, upper)| !is_below(start, upper));
    let next = declared.get(declared.partition_point(ends_before))?;
    is_below(range(&next.holds)?.0, end).then_some(next)
}

/// That no name is two partitions', nor any listed value, unless just one of them is temporary.
pub(super) fn check_distinct(table: &NativeTable) -> Result<()> {
    let declared = table.partitioning.declared().unwrap_or_default();
    if let Some(name) = repeated(declared.iter().chain(&table.set_aside).map(|partition| partition.name.as_str())) {
        return Err(Error::invalid(format!("there is already a partition `{name}`; choose another name")));
    }
    check_lists(declared).and_then(|()| check_lists(&table.set_aside))
}

fn check_lists(declared: &[DeclaredPartition]) -> Result<()> {
    let mut owners = HashMap::new();
    for partition in declared {
        let Holds::List(tuples) = &partition.holds else { break };
        if let Some(other) = tuples
            .iter()
            .find_map(|tuple| owners.insert(tuple, &partition.name).filter(|other| **other != partition.name))
        {
            return Err(overlap(&partition.name, other));
        }
    }
    Ok(())
}

fn overlap(name: &str, other: &str) -> Error {
    Error::invalid(format!("partition `{name}` overlaps `{other}`; give a row one partition"))
}

pub(super) fn range(holds: &Holds) -> Option<(&[Datum], Option<&[Datum]>)> {
    match holds {
        Holds::Range { lower, upper } => Some((lower, upper.as_deref())),
        Holds::List(_) => None,
    }
}

fn is_below(tuple: &[Datum], upper: Option<&[Datum]>) -> bool {
    upper.is_none_or(|upper| tuple < upper)
}

/// The name and range of each partition. The last is cut short at the end.
pub(super) fn series(table: &NativeTable, written: &PartitionSeries) -> Result<Vec<(String, Holds)>> {
    let Partitioning::Range { columns: ids, .. } = &table.partitioning else {
        return Err(Error::invalid("START, END and EVERY need PARTITION BY RANGE"));
    };
    let unreadable = |kind| Error::invalid(format!("START and END must be {kind} here, and START the earlier"));
    let (PartitionSeries { start, end, count, unit }, mut made) = (written, Vec::new());
    if ids.len() > 1 {
        return Err(Error::invalid("START, END and EVERY need a range of one column"));
    }
    let Some(unit) = unit else {
        let edges = start.trim().parse::<i64>().ok().zip(end.trim().parse::<i64>().ok());
        let (start, end) = edges.filter(|(start, end)| start < end).ok_or_else(|| unreadable("whole numbers"))?;
        for lower in (start..end).step_by(*count as usize).take(MAX_PARTITIONS + 1) {
            let upper = lower.saturating_add((*count).into()).min(end);
            made.push((format!("p{lower}").replace('-', "_"), between(table, lower.to_string(), upper.to_string())?));
        }
        return Ok(made);
    };
    let length = Unit::named(unit).filter(|_| ["hour", "day", "week", "month", "year"].contains(&unit.as_str()));
    let length = length.ok_or_else(|| Error::invalid("EVERY takes the unit HOUR, DAY, WEEK, MONTH or YEAR"))?;
    let edges = parse::datetime(start).zip(parse::datetime(end)).filter(|(start, end)| start < end);
    let (start, end) = edges.ok_or_else(|| unreadable("dates"))?;
    let edge = |step: i64| shifted(start, length, step * i64::from(*count)).map_or(end, |edge| edge.min(end));
    for step in (0..=MAX_PARTITIONS as i64).take_while(|step| edge(*step) < end) {
        made.push((period_name("p", unit, edge(step)), period(table, edge(step), edge(step + 1))?));
    }
    Ok(made)
}

pub(super) fn shifted(from: NaiveDateTime, unit: Unit, count: i64) -> Option<NaiveDateTime> {
    let moment = unit.times(count)?.after(from.and_utc().timestamp_micros())?;
    DateTime::from_timestamp_micros(moment).map(|at| at.naive_utc()).filter(|at| (0..=9999).contains(&at.year()))
}

pub(super) fn period_name(prefix: &str, unit: &str, start: NaiveDateTime) -> String {
    let pattern = match unit {
        "hour" => "%Y%m%d%H",
        "day" => "%Y%m%d",
        "week" => "%G_%V",
        "month" => "%Y%m",
        _ => "%Y",
    };
    format!("{prefix}{}", start.format(pattern))
}

/// In a column of integers, a day is the number 20240102.
pub(super) fn period(table: &NativeTable, start: NaiveDateTime, end: NaiveDateTime) -> Result<Holds> {
    let is_number =
        columns(table, &table.partitioning.columns()).all(|column| column.column_type.to_arrow().is_numeric());
    let text = |at: NaiveDateTime| if is_number { at.format("%Y%m%d").to_string() } else { at.to_string() };
    between(table, text(start), text(end))
}

fn between(table: &NativeTable, lower: String, upper: String) -> Result<Holds> {
    Ok(Holds::Range { lower: bound(table, &[Some(lower)])?, upper: Some(bound(table, &[Some(upper)])?) })
}

/// A type's least value is taken for no bound, so that NULL, which is less, finds a partition.
fn bound(table: &NativeTable, written: &[WrittenValue]) -> Result<Vec<Datum>> {
    if written.contains(&None) {
        return Err(Error::invalid("a range cannot end at NULL; NULL goes to the first partition made with LESS THAN"));
    }
    let mut values = tuple(table, written)?;
    let ids = table.partitioning.columns();
    let least: Vec<_> = columns(table, &ids).map(|column| least(&column.column_type).map(Datum::Int)).collect();
    while !values.is_empty() && values.last() == least[values.len() - 1].as_ref() {
        values.pop();
    }
    Ok(values)
}

pub(super) fn least(column_type: &ColumnType) -> Option<i128> {
    const DAYS_BEFORE_1970: i128 = 719_528;
    Some(match column_type {
        ColumnType::Tinyint => i8::MIN.into(),
        ColumnType::Smallint => i16::MIN.into(),
        ColumnType::Int => i32::MIN.into(),
        ColumnType::Bigint => i64::MIN.into(),
        ColumnType::Date => -DAYS_BEFORE_1970,
        ColumnType::Datetime => -DAYS_BEFORE_1970 * i128::from(MICROS_PER_DAY),
        _ => return None,
    })
}

/// Values of the leading partition columns.
fn tuple(table: &NativeTable, written: &[WrittenValue]) -> Result<Vec<Datum>> {
    let ids = table.partitioning.columns();
    if written.len() > ids.len() {
        return Err(Error::invalid("it has more values than there are partition columns"));
    }
    let value = |(column, text): (&Column, &WrittenValue)| match text {
        None => Ok(Datum::Null),
        Some(text) => Datum::from_array(&fit_text(column, text, Default::default())?, 0)
            .ok_or_else(|| Error::invalid(format!("`{}` cannot be a partition column", column.name))),
    };
    columns(table, &ids).zip(written).map(value).collect()
}

fn too_many() -> Error {
    Error::invalid(format!(
        "a table can declare {MAX_PARTITIONS} partitions; use wider ones, or PARTITION BY date_trunc"
    ))
}
