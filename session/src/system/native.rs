//! `tables_config` and `partitions`, which describe native tables.

use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::{Model, Partitioning, Snapshot};
use hydrofoil_tables::Table;

use super::Columns;
use crate::listing::{NUMBER, Row, TEXT, row};
use crate::show_tables::{ListedPartition, model_name, size};

pub(super) const ENGINE: &str = "StarRocks";

pub(super) const TABLES_CONFIG: Columns = &[
    ("TABLE_SCHEMA", TEXT),
    ("TABLE_NAME", TEXT),
    ("TABLE_ENGINE", TEXT),
    ("TABLE_MODEL", TEXT),
    ("PRIMARY_KEY", TEXT),
    ("PARTITION_KEY", TEXT),
    ("DISTRIBUTE_KEY", TEXT),
    ("DISTRIBUTE_TYPE", TEXT),
    ("DISTRIBUTE_BUCKET", NUMBER),
    ("SORT_KEY", TEXT),
    ("PROPERTIES", TEXT),
    ("TABLE_ID", NUMBER),
];

pub(super) const PARTITIONS: Columns = &[
    ("TABLE_CATALOG", TEXT),
    ("TABLE_SCHEMA", TEXT),
    ("TABLE_NAME", TEXT),
    ("PARTITION_NAME", TEXT),
    ("PARTITION_ORDINAL_POSITION", NUMBER),
    ("PARTITION_METHOD", TEXT),
    ("PARTITION_EXPRESSION", TEXT),
    ("PARTITION_DESCRIPTION", TEXT),
    ("TABLE_ROWS", NUMBER),
    ("DATA_LENGTH", NUMBER),
    ("STORAGE_VOLUME", TEXT),
];

pub(super) fn tables_config(snapshot: &Snapshot) -> Result<Vec<Row>> {
    let config = |table: &Table| {
        let definition = &table.definition;
        let is_unique = matches!(definition.model, Model::Primary | Model::Unique);
        Ok(row![
            &table.name.database,
            &table.name.table,
            "OLAP",
            model_name(definition.model),
            table.quoted_names(if is_unique { &definition.key } else { &[] }),
            table.quoted_names(&definition.partitioning.columns()),
            table.quoted_names(&definition.distribution.hash_key),
            if definition.distribution.hash_key.is_empty() { "RANDOM" } else { "HASH" },
            u64::from(definition.declared_buckets.unwrap_or(0)),
            table.quoted_names(&definition.sort_key),
            serde_json::to_string(&table.properties()).map_err(Error::internal)?,
            table.id(),
        ])
    };
    Table::all(snapshot)?.iter().map(config).collect()
}

/// As in MySQL, a table without PARTITION BY has one row, in which the partition has no name.
pub(super) fn partitions(snapshot: &Snapshot) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for table in Table::all(snapshot)? {
        let method = match table.definition.partitioning {
            Partitioning::None => None,
            Partitioning::Range { .. } => Some("RANGE"),
            Partitioning::List { .. } => Some("LIST"),
            Partitioning::Expressions(_) => Some("EXPRESSION"),
        };
        for (position, partition) in (1_u64..).zip(ListedPartition::all(&table, snapshot)?) {
            let (live_rows, bytes) = size(partition.segments());
            rows.push(row![
                super::CATALOG,
                &table.name.database,
                &table.name.table,
                method.map(|_| &partition.name),
                method.map(|_| position),
                method,
                method.map(|_| table.partition_terms()),
                method.map(|_| &partition.holds),
                live_rows,
                bytes,
                partition.volumes(snapshot)?,
            ]);
        }
    }
    Ok(rows)
}
