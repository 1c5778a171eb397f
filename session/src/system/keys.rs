//! `statistics`, `key_column_usage` and `table_constraints`: the keys and indexes of native tables.

use hydrofoil_conf::{Result, TableName};
use hydrofoil_storage::{Model, Snapshot};
use hydrofoil_tables::Table;

use super::{CATALOG, Columns, columns};
use crate::listing::{NUMBER, Row, row};

const PRIMARY: &str = "PRIMARY";

pub(super) const STATISTICS: Columns = columns! {
    TABLE_CATALOG TABLE_SCHEMA TABLE_NAME NON_UNIQUE:NUMBER INDEX_SCHEMA INDEX_NAME SEQ_IN_INDEX:NUMBER COLUMN_NAME
    NULLABLE INDEX_TYPE COMMENT INDEX_COMMENT IS_VISIBLE COLLATION CARDINALITY:NUMBER SUB_PART:NUMBER PACKED EXPRESSION
};

pub(super) const KEY_COLUMN_USAGE: Columns = columns! {
    CONSTRAINT_CATALOG CONSTRAINT_SCHEMA CONSTRAINT_NAME TABLE_CATALOG TABLE_SCHEMA TABLE_NAME COLUMN_NAME
    ORDINAL_POSITION:NUMBER POSITION_IN_UNIQUE_CONSTRAINT:NUMBER REFERENCED_TABLE_SCHEMA REFERENCED_TABLE_NAME
    REFERENCED_COLUMN_NAME
};

pub(super) const TABLE_CONSTRAINTS: Columns = columns! {
    CONSTRAINT_CATALOG CONSTRAINT_SCHEMA CONSTRAINT_NAME TABLE_SCHEMA TABLE_NAME CONSTRAINT_TYPE ENFORCED
};

/// Each with its position in the key, from 1.
pub(crate) fn primary_key_columns(snapshot: &Snapshot) -> Result<Vec<(TableName, String, u64)>> {
    let mut columns = Vec::new();
    for table in Table::all(snapshot)?.iter().filter(|table| table.definition.model == Model::Primary) {
        let names = table.names(&table.definition.key).into_iter().zip(1..);
        columns.extend(names.map(|(column, position)| (table.name.clone(), column.to_owned(), position)));
    }
    Ok(columns)
}

pub(super) fn statistics(snapshot: &Snapshot) -> Result<Vec<Row>> {
    let of_key = |(TableName { database, table, .. }, column, position): (TableName, String, u64)| {
        row![CATALOG, &database, table, 0, &database, PRIMARY, position, column, "", "BTREE", "", "", "YES", "A"]
    };
    let mut rows: Vec<_> = primary_key_columns(snapshot)?.into_iter().map(of_key).collect();
    for table in Table::all(snapshot)? {
        let TableName { database, table: name, .. } = &table.name;
        for index in &table.definition.bitmap_indexes {
            let Some(column) = table.columns().iter().find(|column| column.id == index.column) else { continue };
            let nullable = if column.is_not_null { "" } else { "YES" };
            let (index, comment) = (&index.name, index.comment.as_deref().unwrap_or_default());
            let column = &column.name;
            rows.push(row![
                CATALOG, database, name, 1, database, index, 1, column, nullable, "BITMAP", "", comment, "YES"
            ]);
        }
    }
    Ok(rows)
}

pub(super) fn key_column_usage(snapshot: &Snapshot) -> Result<Vec<Row>> {
    let entry = |(TableName { database, table, .. }, column, position): (TableName, String, u64)| {
        row![CATALOG, &database, PRIMARY, CATALOG, &database, table, column, position]
    };
    Ok(primary_key_columns(snapshot)?.into_iter().map(entry).collect())
}

pub(super) fn table_constraints(snapshot: &Snapshot) -> Result<Vec<Row>> {
    let keyed = primary_key_columns(snapshot)?.into_iter().filter(|(.., position)| *position == 1);
    let entry =
        |TableName { database, table, .. }| row![CATALOG, &database, PRIMARY, &database, table, "PRIMARY KEY", "YES"];
    Ok(keyed.map(|(name, ..)| entry(name)).collect())
}
