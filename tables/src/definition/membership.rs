//! `table PARTITION (name, ...)`, as a plain condition on the rows, by which the scan then skips the other partitions.

use std::sync::Arc;

use datafusion::logical_expr::{Expr, lit};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_engine::ScanSource;
use hydrofoil_mv::Resolved;
use hydrofoil_sql::{Relation, Relations, TEMPORARY_PARTITIONS_SUFFIX};
use hydrofoil_storage::{ColumnType, Holds, Partitioning, Snapshot};

use super::{Table, period_end};
use crate::Tables;

/// A statement's relations, among which a native table can be narrowed to named partitions.
pub struct WithPartitions<'a>(pub &'a Resolved);

impl Relations for WithPartitions<'_> {
    fn relation(&self, name: &TableName) -> Result<Relation> {
        self.0.relation(name)
    }

    fn is_iceberg(&self, name: &TableName) -> bool {
        self.0.is_iceberg(name)
    }

    fn is_in_partitions(&self, table: &TableName, names: &[String], columns: &[Expr]) -> Option<Result<Expr>> {
        let table = match Table::of_temporary_partitions(&self.0.snapshot, table) {
            Some(table) => table,
            None => Table::if_named(&self.0.snapshot, table).transpose()?,
        };
        Some(table.and_then(|table| table.is_in_partitions(&self.0.snapshot, names, columns)))
    }
}

/// A partition column.
struct Term<'a>(&'a Expr, &'a ColumnType);

impl Tables {
    /// Pins a name that stands for `table TEMPORARY PARTITION (...)`.
    pub fn pin_temporary_partitions(&self, name: TableName, resolved: &mut Resolved) -> Result<()> {
        let Some(table) = Table::of_temporary_partitions(&resolved.snapshot, &name).transpose()? else { return Ok(()) };
        let partitions = table.definition.partitions(&resolved.snapshot)?.into_iter();
        let partitions = Vec::from_iter(partitions.map(|(_, partition)| Arc::unwrap_or_clone(partition)));
        resolved.add_table(name.clone(), ScanSource::table(table.definition.schema()));
        resolved.pins.insert(name.clone(), self.storage.part(&table.definition, &name, &partitions)?);
        Ok(())
    }
}

impl Table {
    fn of_temporary_partitions(snapshot: &Snapshot, name: &TableName) -> Option<Result<Self>> {
        let table = name.table.strip_suffix(TEMPORARY_PARTITIONS_SUFFIX)?.to_owned();
        Some(
            Self::named(snapshot, &TableName { table, ..name.clone() }).and_then(|own| own.with_temporary_partitions()),
        )
    }

    /// `columns` are the table's, in order.
    pub(crate) fn is_in_partitions(&self, snapshot: &Snapshot, names: &[String], columns: &[Expr]) -> Result<Expr> {
        let term = |position: usize| Term(&columns[position], &self.columns()[position].column_type);
        let (terms, mut cases) = (Vec::from_iter(self.partition_columns().into_iter().map(term)), Vec::new());
        let partitioning = &self.definition.partitioning;
        for values in self.partitions_named(snapshot, names)? {
            match (partitioning.declared_with(&values).map(|declared| &declared.holds), partitioning) {
                (Some(Holds::Range { lower, upper }), _) => {
                    let is_below = upper.as_ref().map_or(Ok(lit(true)), |upper| is_below(&terms, upper))?;
                    cases.push(is_at_least(&terms, lower)?.and(is_below));
                }
                (Some(Holds::List(tuples)), _) => {
                    for tuple in tuples {
                        cases.push(all(terms.iter().zip(tuple).map(|(term, value)| term.is(value)))?);
                    }
                }
                (None, Partitioning::Expressions(expressions)) => {
                    let tests = terms.iter().zip(&values).zip(expressions).map(|((term, value), expression)| {
                        match (value, &expression.period) {
                            (Datum::Int(start), Some(period)) => {
                                let end = Datum::Int(period_end(*start, period, term.1)?);
                                Ok(term.compared(Expr::gt_eq, value)?.and(term.compared(Expr::lt, &end)?))
                            }
                            _ => term.is(value),
                        }
                    });
                    cases.push(all(tests)?);
                }
                (None, _) => cases.push(lit(true)),
            }
        }
        Ok(any(cases))
    }
}

impl Term<'_> {
    fn compared(&self, compare: fn(Expr, Expr) -> Expr, value: &Datum) -> Result<Expr> {
        let value = value
            .to_scalar(&self.1.to_arrow())
            .ok_or_else(|| Error::internal("a partition's value has the wrong type"))?;
        Ok(compare(self.0.clone(), lit(value)))
    }

    fn is(&self, value: &Datum) -> Result<Expr> {
        if *value == Datum::Null { Ok(self.0.clone().is_null()) } else { self.compared(Expr::eq, value) }
    }
}

fn is_at_least(terms: &[Term], bound: &[Datum]) -> Result<Expr> {
    match (terms, bound) {
        ([term, ..], [value]) => term.compared(Expr::gt_eq, value),
        ([term, terms @ ..], [value, bound @ ..]) => {
            Ok(term.compared(Expr::gt, value)?.or(term.is(value)?.and(is_at_least(terms, bound)?)))
        }
        _ => Ok(lit(true)),
    }
}

/// NULL is below every value.
fn is_below(terms: &[Term], bound: &[Datum]) -> Result<Expr> {
    let ([term, terms @ ..], [value, bound @ ..]) = (terms, bound) else { return Ok(lit(false)) };
    let is_less = term.compared(Expr::lt, value)?.or(term.0.clone().is_null());
    Ok(if bound.is_empty() { is_less } else { is_less.or(term.is(value)?.and(is_below(terms, bound)?)) })
}

fn all(mut tests: impl Iterator<Item = Result<Expr>>) -> Result<Expr> {
    tests.try_fold(lit(true), |all, test| Ok(all.and(test?)))
}

/// A tree of logarithmic depth, as a list may have thousands of values.
fn any(mut cases: Vec<Expr>) -> Expr {
    if cases.len() <= 1 {
        return cases.pop().unwrap_or(lit(false));
    }
    let right = cases.split_off(cases.len() / 2);
    any(cases).or(any(right))
}
