//! From CREATE TABLE to a definition.

use hydrofoil_conf::{Error, Properties, Result, TimeZone};
use hydrofoil_sql::{ColumnDefinition, DistributedBy, IndexDefinition, TableClauses};
use hydrofoil_storage::{BitmapIndex, Column, ColumnType, Distribution, Model, NativeTable};

use super::columns::{column, ids};
use super::options::BLOOM_FILTER_COLUMNS;
use super::partitions::partition_by;

const DEFAULT_BUCKETS: u32 = 4;
const DEFAULT_KEY_COLUMNS: usize = 3;

pub(super) fn from_columns(
    written: &[ColumnDefinition],
    clauses: &TableClauses,
    zone: &TimeZone,
) -> Result<NativeTable> {
    let columns = (1..).zip(written).map(|(id, written)| column(id, written, zone)).collect::<Result<_>>()?;
    let table = define(columns, clauses)?;
    for (column, written) in table.columns.iter().zip(written) {
        if written.is_nullable == Some(true) && column.is_not_null {
            return Err(Error::invalid(format!("`{}` is in the PRIMARY KEY; make it NOT NULL", column.name)));
        }
        if written.is_key && !table.key.contains(&column.id) {
            return Err(Error::invalid(format!("`{}` is marked KEY; list it in the table's KEY clause", column.name)));
        }
    }
    Ok(table)
}

/// The ids of `columns` count from 1. The table's own is given when it is stored.
pub(super) fn define(mut columns: Vec<Column>, clauses: &TableClauses) -> Result<NativeTable> {
    let (model, key) = match &clauses.key {
        Some((word, names)) => {
            let model = Model::ALL.into_iter().find(|model| model.name() == *word).unwrap_or_default();
            (model, ids(&format!("{word} KEY"), names, &columns)?)
        }
        None => match columns.iter().position(|column| column.aggregation.is_some()) {
            Some(count) => (Model::Aggregate, columns[..count].iter().map(|column| column.id).collect()),
            None => (Model::Duplicate, default_key(&columns)),
        },
    };
    for column in &mut columns {
        column.is_not_null |= model == Model::Primary && key.contains(&column.id);
    }
    let hash_key = if model == Model::Duplicate { Vec::new() } else { key.clone() };
    let mut table = NativeTable {
        next_column_id: columns.len() as i32 + 1,
        columns,
        sort_key: key.clone(),
        distribution: distribution(hash_key, None),
        model,
        key,
        ..NativeTable::default()
    };
    apply(&mut table, clauses).map(|()| table)
}

fn default_key(columns: &[Column]) -> Vec<i32> {
    let first_string = columns.iter().position(|column| matches!(column.column_type, ColumnType::Varchar(_)));
    let leading =
        columns.iter().take(first_string.map_or(usize::MAX, |position| position + 1).min(DEFAULT_KEY_COLUMNS));
    leading
        .take_while(|column| column.column_type.can_be_key() && !column.is_generated())
        .map(|column| column.id)
        .collect()
}

pub(super) fn like(source: &NativeTable, clauses: &TableClauses) -> Result<NativeTable> {
    if clauses.key.is_some() {
        return Err(Error::invalid("LIKE takes the other table's key; leave out the KEY clause"));
    }
    let mut table = NativeTable { version: 0, schema_version: 0, set_aside: Vec::new(), ..source.clone() };
    table.columns.iter_mut().for_each(|column| column.initial_value = None);
    apply(&mut table, clauses).map(|()| table)
}

fn apply(table: &mut NativeTable, clauses: &TableClauses) -> Result<()> {
    if let Some(comment) = &clauses.comment {
        table.comment = Some(comment.clone()).filter(|comment| !comment.is_empty());
    }
    if let Some(written) = &clauses.partition_by {
        partition_by(table, written)?;
    }
    if let Some(written) = &clauses.distribution {
        distribute(table, written)?;
    }
    if !clauses.order_by.is_empty() {
        table.sort_key = ids("ORDER BY", &clauses.order_by, &table.columns)?;
    }
    clauses.indexes.iter().try_for_each(|index| add_index(table, index))?;
    set_properties(table, &clauses.properties)
}

pub(super) fn distribute(table: &mut NativeTable, written: &DistributedBy) -> Result<()> {
    table.distribution = distribution(ids("DISTRIBUTED BY", &written.hash_by, &table.columns)?, written.buckets);
    table.declared_buckets = written.buckets;
    Ok(())
}

/// Every segment is scanned in parallel anyway, so random buckets would only make them smaller.
fn distribution(hash_key: Vec<i32>, buckets: Option<u32>) -> Distribution {
    Distribution { buckets: if hash_key.is_empty() { 1 } else { buckets.unwrap_or(DEFAULT_BUCKETS) }, hash_key }
}

pub(super) fn add_index(table: &mut NativeTable, written: &IndexDefinition) -> Result<()> {
    hydrofoil_mv::check_name(&written.name)?;
    let column = ids("INDEX", std::slice::from_ref(&written.column), &table.columns)?[0];
    let comment = written.comment.clone().filter(|comment| !comment.is_empty());
    table.bitmap_indexes.push(BitmapIndex { name: written.name.clone(), column, comment });
    Ok(())
}

pub(super) fn set_properties(table: &mut NativeTable, given: &Properties) -> Result<()> {
    table.properties.extend(given.clone());
    if let Some(names) = table.properties.remove(BLOOM_FILTER_COLUMNS) {
        table.bloom_filter_columns = ids("\"bloom_filter_columns\"", &listed_names(&names), &table.columns)?;
    }
    Ok(())
}

/// Names between commas, each perhaps in backticks.
fn listed_names(text: &str) -> Vec<String> {
    let mut is_quoted = false;
    let entries = text.split(|character| {
        is_quoted ^= character == '`';
        character == ',' && !is_quoted
    });
    let name = |entry: &str| match entry.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')) {
        Some(quoted) => quoted.replace("``", "`"),
        None => entry.to_owned(),
    };
    entries.map(str::trim).filter(|entry| !entry.is_empty()).map(name).collect()
}
