//! The native table that holds a view's rows: its columns, sort key, buckets and partition types.

use std::collections::BTreeSet;

use datafusion::logical_expr::{ExprSchemable, LogicalPlan};
use hydrofoil_conf::{Error, ErrorKind, Result, did_you_mean};
use hydrofoil_functions::type_name;
use hydrofoil_storage::{Column, ColumnRole, ColumnType, Distribution, NativeTable};

use crate::MaterializedView;
use crate::definition::Definition;

const DEFAULT_BUCKETS: u32 = 4;
const MAX_BUCKETS: u32 = 1024;
/// Of a view that is not grouped. A grouped one is sorted by its leading keys.
const DEFAULT_SORT_COLUMNS: usize = 3;
const MAX_DEFAULT_SORT_COLUMNS: usize = 8;

/// Whether `table` has exactly the columns that the definition gives today.
pub(crate) fn fits(table: &NativeTable, definition: &Definition) -> bool {
    has_columns(table, definition.columns.iter())
}

/// Why the view needs its owner's consent to be rebuilt: those who read it by name would find other columns.
pub(crate) fn visible_change(table: &NativeTable, definition: &Definition) -> Option<String> {
    let spelt = |name, column_type: &ColumnType| format!("`{name}` {}", type_name(&column_type.to_arrow()));
    let stored = table.columns[..table.visible_count()].iter().map(|column| (&column.name, &column.column_type));
    let given = definition.columns.iter().filter(|(.., role)| *role == ColumnRole::Visible);
    let (stored, given) = (Vec::from_iter(stored), Vec::from_iter(given.map(|(name, column, _)| (name, column))));
    let position = (0..stored.len().max(given.len())).find(|&position| stored.get(position) != given.get(position))?;
    let [stored, given] = [stored, given]
        .map(|columns| columns.get(position).map_or("no column".to_owned(), |(name, column)| spelt(*name, column)));
    Some(format!(
        "a schema change makes its query give {given} where it stores {stored}; \
         ALTER MATERIALIZED VIEW ... ACTIVE rebuilds it with the new columns"
    ))
}

pub(crate) fn has_columns<'a>(
    table: &NativeTable,
    columns: impl Iterator<Item = &'a (String, ColumnType, ColumnRole)>,
) -> bool {
    let stored = table.columns.iter().map(|column| (&column.name, &column.column_type, &column.role));
    stored.eq(columns.map(|(name, column_type, role)| (name, column_type, role)))
}

/// Keeps the column ids of `previous` if it fits, and otherwise takes new ones.
pub(crate) fn table_for(
    view: &MaterializedView,
    definition: &Definition,
    previous: Option<&NativeTable>,
) -> Result<NativeTable> {
    let next_column_id = previous.map_or(1, |table| table.next_column_id);
    let columns: Vec<Column> = match previous.filter(|table| fits(table, definition)) {
        Some(table) => table.columns.clone(),
        None => (definition.columns.iter().cloned().zip(next_column_id..))
            .map(|((name, column_type, role), id)| Column::new(id, name, column_type, role))
            .collect(),
    };
    let hash_key = key_ids("DISTRIBUTED BY", &view.hash_by, &columns)?;
    let buckets = view.buckets.unwrap_or(DEFAULT_BUCKETS);
    if !(1..=MAX_BUCKETS).contains(&buckets) {
        return Err(Error::invalid(format!("BUCKETS is {buckets}; use 1 to {MAX_BUCKETS}")));
    }
    let sort_key = match key_ids("ORDER BY", &view.order_by, &columns)? {
        given if given.is_empty() => default_sort_key(&columns, &definition.plan),
        given => given,
    };
    let partition_type = |(key, text): (&datafusion::logical_expr::Expr, &String)| {
        let key_type = ColumnType::from_arrow(&key.get_type(definition.plan.schema())?).filter(ColumnType::can_be_key);
        key_type
            .filter(|_| !key.is_volatile() && !key.column_refs().is_empty())
            .ok_or_else(|| not_a_key("PARTITION BY", text))
    };
    Ok(NativeTable {
        id: view.id,
        version: previous.map_or(0, |table| table.version),
        tiers: previous.map(|table| table.tiers).unwrap_or_default(),
        next_column_id: columns.iter().map(|column| column.id + 1).fold(next_column_id, i32::max),
        columns,
        sort_key,
        // Every segment is scanned in parallel anyway, so random buckets would only make them smaller.
        distribution: Distribution { buckets: if hash_key.is_empty() { 1 } else { buckets }, hash_key },
        partition_types: definition
            .partition_by
            .iter()
            .zip(&view.partition_by)
            .map(partition_type)
            .collect::<Result<_>>()?,
        ..NativeTable::default()
    })
}

fn key_ids(clause: &str, names: &[String], columns: &[Column]) -> Result<Vec<i32>> {
    let visible = || columns.iter().filter(|column| column.role == ColumnRole::Visible);
    let mut seen = BTreeSet::new();
    let id = |name: &String| match visible().find(|column| column.name.to_lowercase() == name.to_lowercase()) {
        Some(column) if !column.column_type.can_be_key() => Err(not_a_key(clause, name)),
        Some(column) if !seen.insert(column.id) => {
            Err(Error::invalid(format!("{clause} has `{name}` twice; remove one")))
        }
        Some(column) => Ok(column.id),
        None => Err(Error::new(
            ErrorKind::UnknownColumn,
            format!(
                "{clause} names `{name}`, which the view does not select{}",
                did_you_mean(name, visible().map(|column| &column.name))
            ),
        )),
    };
    names.iter().map(id).collect()
}

fn default_sort_key(columns: &[Column], plan: &LogicalPlan) -> Vec<i32> {
    let mut top = plan;
    while let (LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_), [input]) =
        (top, &top.inputs()[..])
    {
        top = input;
    }
    let count = match top {
        LogicalPlan::Aggregate(grouped) => grouped.group_expr.len().min(MAX_DEFAULT_SORT_COLUMNS),
        _ => DEFAULT_SORT_COLUMNS,
    };
    let leading = columns
        .iter()
        .take(count)
        .take_while(|column| column.role == ColumnRole::Visible && column.column_type.can_be_key());
    leading.map(|column| column.id).collect()
}

fn not_a_key(clause: &str, key: &str) -> Error {
    Error::invalid(format!(
        "{clause} cannot use `{key}`; use a column of an integer, decimal, string, date or boolean type"
    ))
}
