//! INSERT and INSERT OVERWRITE.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, LogicalPlan};
use futures::StreamExt;
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::evaluate;
use hydrofoil_sql::{Insert, InsertedValue, TargetColumns, TargetPartitions, WrittenValue};
use hydrofoil_storage::{Model, Partitioning, Snapshot};

use super::assign::{Assigned, WriteTime, batch_of, whole};
use crate::definition::{fit_text, same_name};
use crate::{Overwrite, QueryRows, Table, Write, WriteOptions};

pub enum NewRows {
    Values(Vec<Vec<InsertedValue>>),
    /// `plan` is as it was bound, and `names` are its columns'.
    Query {
        plan: Box<LogicalPlan>,
        names: Vec<String>,
        rows: QueryRows,
    },
}

#[derive(Clone, Copy)]
pub struct InsertSettings {
    pub time: WriteTime,
    /// Whether OVERWRITE keeps the partitions that get no rows.
    pub is_dynamic_overwrite: bool,
}

impl Write {
    /// Returns the number of rows.
    pub async fn insert(
        &mut self,
        table: &Table,
        statement: &Insert,
        rows: NewRows,
        snapshot: &Snapshot,
        InsertSettings { time, is_dynamic_overwrite }: InsertSettings,
    ) -> Result<u64> {
        let is_temporary = matches!(statement.partitions, Some(TargetPartitions::Temporary(_)));
        let table = &if is_temporary { table.with_temporary_partitions()? } else { table.clone() };
        let (definition, all) = (&table.definition, 0..table.columns().len());
        let given = match (&statement.columns, &rows) {
            (TargetColumns::All, _) => table.writable_columns().collect(),
            (TargetColumns::Listed(names), _) | (TargetColumns::AsInQuery, NewRows::Query { names, .. }) => {
                table.distinct_columns(names)?
            }
            (TargetColumns::AsInQuery, _) => {
                return Err(Error::invalid("VALUES has no names for BY NAME; list the columns"));
            }
        };
        let is_partial = definition.model == Model::Primary
            && !statement.overwrites
            && given.len() < table.writable_columns().count()
            && (0..definition.key.len()).all(|key| given.contains(&key));
        let written: Vec<usize> = all.filter(|column| !is_partial || given.contains(column)).collect();
        let source_of = |column: &usize| given.iter().position(|known| known == column);
        let miscounted = |what: String, count: usize| {
            Error::invalid(format!(
                "{what} has {count} values for {} columns; list the columns that they are for",
                given.len()
            ))
        };
        let rows = match rows {
            NewRows::Query { names, .. } if names.len() != given.len() => {
                return Err(miscounted("the query".into(), names.len()));
            }
            NewRows::Query { plan, rows, .. } => {
                let column = |column: &usize| {
                    source_of(column)
                        .map_or(Assigned::Default { column: *column }, |source| Assigned::of(&plan, source, *column))
                };
                (rows, written.iter().map(column).collect())
            }
            NewRows::Values(rows) => {
                if let Some(row) = rows.iter().position(|row| row.len() != given.len()) {
                    return Err(miscounted(format!("row {}", row + 1), rows[row].len()));
                }
                let column = |column: &usize| match source_of(column) {
                    Some(source) => fitted_values(table, *column, rows.iter().map(|row| &row[source]), time),
                    None => table.omitted(*column, rows.len(), time.now),
                };
                let batches = futures::stream::iter([batch_of(written.iter().map(column).collect::<Result<_>>()?)]);
                (
                    QueryRows::Here(batches.boxed()),
                    (0..written.len()).map(|source| Assigned::Unchanged { source }).collect(),
                )
            }
        };
        let partitions = statement.partitions.as_ref().map(|target| match target {
            TargetPartitions::Named(names) | TargetPartitions::Temporary(names) => {
                table.partitions_named(snapshot, names)
            }
            TargetPartitions::Holding(values) => partition_holding(table, values).map(|values| vec![values]),
        });
        let overwrite = match statement.overwrites {
            false => Overwrite::No,
            true if is_dynamic_overwrite && partitions.is_none() && definition.partitioning != Partitioning::None => {
                Overwrite::Written
            }
            true => Overwrite::All,
        };
        let (columns, partitions) = (is_partial.then_some(written), partitions.transpose()?);
        let options = WriteOptions { columns, overwrite, partitions, now: Some(time.now), ..WriteOptions::default() };
        self.add_query(table, rows, time, options).await
    }

    /// The rows of the query that a table was created for.
    pub async fn fill(&mut self, table: &Table, rows: QueryRows, time: WriteTime) -> Result<u64> {
        let columns =
            (0..table.columns().len()).map(|column| Assigned::Given { column, source: column, is_computed: false });
        self.add_query(table, (rows, columns.collect()), time, WriteOptions::default()).await
    }
}

impl Table {
    pub(super) fn distinct_columns(&self, names: &[String]) -> Result<Vec<usize>> {
        match crate::ddl::repeated(names.iter().map(String::as_str)) {
            Some(name) => Err(Error::invalid(format!("column `{name}` is given twice; remove one"))),
            None => names.iter().map(|name| self.writable_column(name)).collect(),
        }
    }
}

/// The values of each type are fitted together, and then put back in order.
fn fitted_values<'a>(
    table: &Table,
    column: usize,
    values: impl Iterator<Item = &'a InsertedValue>,
    time: WriteTime,
) -> Result<ArrayRef> {
    let one_row = RecordBatchOptions::new().with_row_count(Some(1));
    let one_row = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &one_row)?;
    let (mut kinds, mut groups, mut places) =
        (HashMap::new(), Vec::<(bool, Vec<usize>, Vec<ScalarValue>)>::new(), Vec::new());
    for (row, value) in values.enumerate() {
        let is_computed = matches!(value, InsertedValue::Computed(_));
        let value = match value {
            InsertedValue::Literal(Expr::Literal(value, _)) | InsertedValue::Computed(Expr::Literal(value, _)) => {
                value.clone()
            }
            InsertedValue::Literal(expr) | InsertedValue::Computed(expr) => {
                ScalarValue::try_from_array(&evaluate(expr, &one_row)?, 0)?
            }
            InsertedValue::Default => ScalarValue::try_from_array(&table.omitted(column, 1, time.now)?, 0)?,
        };
        let group = *kinds.entry((value.data_type(), is_computed)).or_insert_with(|| {
            groups.push((is_computed, Vec::new(), Vec::new()));
            groups.len() - 1
        });
        places.push((group, groups[group].1.len()));
        groups[group].1.push(row);
        groups[group].2.push(value);
    }
    let fit = |(is_computed, rows, values): (bool, Vec<usize>, Vec<ScalarValue>)| {
        whole(table.assign(column, &ScalarValue::iter_to_array(values)?, is_computed, time.zone)?, |value| rows[value])
    };
    let groups = groups.into_iter().map(fit).collect::<Result<Vec<_>>>()?;
    Ok(interleave(&groups.iter().map(|group| group.as_ref()).collect::<Vec<&dyn Array>>(), &places)?)
}

/// The values of the partition in which a row with these values would be.
fn partition_holding(table: &Table, given: &[(String, WrittenValue)]) -> Result<Vec<Datum>> {
    let columns: Vec<_> = table.partition_columns().into_iter().map(|position| &table.columns()[position]).collect();
    let value =
        |column: &&hydrofoil_storage::Column| match given.iter().find(|(name, _)| same_name(name, &column.name))? {
            (_, Some(text)) => Some(fit_text(column, text, Default::default())),
            (_, None) => Some(Ok(datafusion::arrow::array::new_null_array(&column.column_type.to_arrow(), 1))),
        };
    let values = columns.iter().map(value).collect::<Option<Result<Vec<_>>>>().filter(|_| given.len() == columns.len());
    let values = values
        .ok_or_else(|| Error::invalid("PARTITION (...) must give one value for each partition column, and no other"))?;
    let placed = table.place_by(&values?)?;
    match placed.misfits.into_iter().next() {
        Some(misfit) => Err(Error::invalid(misfit.reason)),
        None => Ok(placed.values.iter().filter_map(|value| Datum::from_array(value, 0)).collect()),
    }
}
