//! Finds the partition of each row, and partitions by name.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::TimestampMicrosecondType;
use datafusion::logical_expr::{ColumnarValue, Expr, Volatility, create_udf};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result, did_you_mean};
use hydrofoil_functions::cast_array;
use hydrofoil_functions::scalar::{MICROS_PER_DAY, Unit};
use hydrofoil_functions::types::DATETIME;
use hydrofoil_storage::{ColumnType, DeclaredPartition, Holds, Partitioning, Period, Snapshot};

use super::fit::shown;
use super::{Misfit, Table, same_name};

#[derive(Debug)]
pub struct Placed {
    /// One array for each of the table's `partition_types`.
    pub values: Vec<ArrayRef>,
    /// The rows that no partition holds, in order. Their values are NULL.
    pub misfits: Vec<Misfit>,
}

impl Table {
    /// `rows` has fitted columns under the table's names, among them every partition column.
    pub fn place(&self, rows: &RecordBatch) -> Result<Placed> {
        let source = |position: usize| {
            let name = &self.columns()[position].name;
            let missing = || Error::invalid(format!("`{}` is partitioned by `{name}`; give it a value", self.name));
            rows.column_by_name(name).cloned().ok_or_else(missing)
        };
        self.place_by(&self.partition_columns().into_iter().map(source).collect::<Result<Vec<_>>>()?)
    }

    /// The partition values over `columns`, which are the table's in order. A row without a partition fails the plan.
    pub fn partition_by(&self, columns: &[Expr]) -> Vec<Expr> {
        let positions = self.partition_columns();
        let types: Vec<_> = positions.iter().map(|position| self.columns()[*position].column_type.to_arrow()).collect();
        let arguments: Vec<_> = positions.iter().map(|position| columns[*position].clone()).collect();
        let values = self.definition.partition_types.iter().enumerate().map(|(index, value_type)| {
            let table = self.clone();
            let function = move |sources: &[ColumnarValue]| {
                let mut placed = table.place_by(&ColumnarValue::values_to_arrays(sources)?)?;
                match placed.misfits.into_iter().next() {
                    Some(misfit) => Err(Error::invalid(misfit.reason).into()),
                    None => Ok(ColumnarValue::Array(placed.values.swap_remove(index))),
                }
            };
            let name = format!("partition_value_{index}");
            create_udf(&name, types.clone(), value_type.to_arrow(), Volatility::Immutable, Arc::new(function))
                .call(arguments.clone())
        });
        values.collect()
    }

    /// The name and values of each partition, in order. A table without partitions has one, of its own name.
    pub fn partitions(&self, snapshot: &Snapshot) -> Result<Vec<(String, Vec<Datum>)>> {
        let table = &self.definition;
        if let Some(declared) = table.partitioning.declared() {
            return Ok(declared.iter().map(|partition| (partition.name.clone(), partition.values())).collect());
        }
        if table.partitioning == Partitioning::None {
            return Ok(vec![(self.name.shown().to_owned(), Vec::new())]);
        }
        let stored = table.partitions(snapshot)?.into_iter();
        Ok(stored.map(|(_, partition)| (table.partition_name(&partition.values), partition.values.clone())).collect())
    }

    /// The values of each named partition.
    pub fn partitions_named(&self, snapshot: &Snapshot, names: &[String]) -> Result<Vec<Vec<Datum>>> {
        let partitions = self.partitions(snapshot)?;
        let find = |name: &String| {
            let mut found = partitions.iter().filter(|(known, _)| self.is_partition_called(known, name));
            match (found.next(), found.next()) {
                (Some((_, values)), None) => Ok(values.clone()),
                (Some(_), Some(_)) => Err(Error::invalid(format!(
                    "several partitions of `{}` are called `{name}`; choose their rows by value instead",
                    self.name
                ))),
                (None, _) => {
                    let nearest = did_you_mean(name, partitions.iter().map(|(known, _)| known));
                    let kind = if self.definition.shows_temporary { "temporary partition" } else { "partition" };
                    let listing = format!("; SHOW {}S lists them", kind.to_uppercase());
                    let advice = if nearest.is_empty() { listing } else { nearest };
                    Err(Error::invalid(format!("table `{}` has no {kind} `{name}`{advice}", self.name)))
                }
            }
        };
        names.iter().map(find).collect()
    }

    /// Names that come from values differ in letter case when those do.
    pub fn is_partition_called(&self, known: &str, name: &str) -> bool {
        known == name || self.definition.partitioning.declared().is_some() && same_name(known, name)
    }

    pub(crate) fn partition_columns(&self) -> Vec<usize> {
        self.definition.positions(&self.definition.partitioning.columns())
    }

    /// `sources` are the partition columns.
    pub(crate) fn place_by(&self, sources: &[ArrayRef]) -> Result<Placed> {
        let ids = match &self.definition.partitioning {
            Partitioning::None => return Ok(Placed { values: Vec::new(), misfits: Vec::new() }),
            Partitioning::Expressions(expressions) => {
                let values = expressions.iter().zip(sources).map(|(expression, source)| match &expression.period {
                    Some(period) => period_starts(source, period),
                    None => Ok(Arc::clone(source)),
                });
                return Ok(Placed { values: values.collect::<Result<_>>()?, misfits: Vec::new() });
            }
            Partitioning::Range { partitions, .. } => ids_by(sources, |tuple| range_holding(partitions, tuple))?,
            Partitioning::List { partitions, .. } => {
                let mut ids = HashMap::new();
                for partition in partitions {
                    if let Holds::List(tuples) = &partition.holds {
                        ids.extend(tuples.iter().map(|tuple| (tuple.as_slice(), partition.id)));
                    }
                }
                ids_by(sources, |tuple| ids.get(tuple).copied())?
            }
        };
        let homeless = ids.iter().enumerate().filter(|(_, id)| id.is_none()).map(|(row, _)| {
            let value = |(position, source): (usize, _)| {
                format!("`{}` = {}", self.columns()[position].name, shown(source, row))
            };
            let values: Vec<_> = self.partition_columns().into_iter().zip(sources).map(value).collect();
            let reason =
                format!("no partition holds {}; add one with ALTER TABLE ... ADD PARTITION", values.join(", "));
            Misfit { row, reason }
        });
        Ok(Placed { misfits: homeless.collect(), values: vec![Arc::new(ids)] })
    }
}

fn ids_by(sources: &[ArrayRef], find: impl Fn(&[Datum]) -> Option<i64>) -> Result<Int64Array> {
    let mut tuple = Vec::with_capacity(sources.len());
    let id = |row| {
        tuple.clear();
        tuple.extend(sources.iter().map_while(|source| Datum::from_array(source, row)));
        match tuple.len() == sources.len() {
            true => Ok(find(&tuple)),
            false => Err(Error::internal("a partition column has a type without key bytes")),
        }
    };
    (0..sources.first().map_or(0, |source| source.len())).map(id).collect()
}

fn range_holding(partitions: &[DeclaredPartition], tuple: &[Datum]) -> Option<i64> {
    let is_passed = |partition: &DeclaredPartition| match &partition.holds {
        Holds::Range { upper: Some(upper), .. } => upper.as_slice() <= tuple,
        _ => false,
    };
    let partition = partitions.get(partitions.partition_point(is_passed))?;
    matches!(&partition.holds, Holds::Range { lower, .. } if lower.as_slice() <= tuple).then_some(partition.id)
}

pub(crate) fn period_length(period: &Period) -> Result<Unit> {
    let length = Unit::named(&period.unit).and_then(|unit| unit.times(period.count.unwrap_or(1).into()));
    length.ok_or_else(|| Error::invalid(format!("a period of so many {}s is too long; use a shorter one", period.unit)))
}

/// The first value after the period that begins at `start`, in a column of dates or of times.
pub(crate) fn period_end(start: i128, period: &Period, column_type: &ColumnType) -> Result<i128> {
    let micros = if *column_type == ColumnType::Date { MICROS_PER_DAY } else { 1 };
    Ok((period_length(period)?.after((start as i64).saturating_mul(micros)).unwrap_or(i64::MAX) / micros).into())
}

fn period_starts(source: &ArrayRef, period: &Period) -> Result<ArrayRef> {
    let (length, moments) = (period_length(period)?, cast_array(source, &DATETIME)?);
    let starts = moments.as_primitive::<TimestampMicrosecondType>();
    let starts: ArrayRef = Arc::new(starts.unary_opt::<_, TimestampMicrosecondType>(|moment| length.floor(moment)));
    Ok(cast_array(&starts, source.data_type())?)
}
