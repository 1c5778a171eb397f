//! `schemata`, `tables`, `views` and `columns`. Conditions on names are applied first, so one look-up does not list a metastore.

use std::time::Instant;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::logical_expr::Expr;
use hydrofoil_conf::{ErrorKind, Result, TableName, TimeZone};
use hydrofoil_engine::evaluate;
use hydrofoil_functions::type_name;
use hydrofoil_functions::types::decimal_shape;
use hydrofoil_mv::Object;
use hydrofoil_storage::{Column, ColumnType};
use hydrofoil_tables::Table;

use super::Columns;
use crate::Instance;
use crate::listing::{NUMBER, Row, TEXT, TIME, lines, row};
use crate::show_tables::size;

/// MySQL's name for the one catalog that a connection sees.
const CATALOG: &str = "def";

pub(super) const SCHEMATA: Columns = &[
    ("CATALOG_NAME", TEXT),
    ("SCHEMA_NAME", TEXT),
    ("DEFAULT_CHARACTER_SET_NAME", TEXT),
    ("DEFAULT_COLLATION_NAME", TEXT),
];

pub(super) const TABLES: Columns = &[
    ("TABLE_CATALOG", TEXT),
    ("TABLE_SCHEMA", TEXT),
    ("TABLE_NAME", TEXT),
    ("TABLE_TYPE", TEXT),
    ("TABLE_COMMENT", TEXT),
    ("ENGINE", TEXT),
    ("TABLE_ROWS", NUMBER),
    ("DATA_LENGTH", NUMBER),
    ("CREATE_TIME", TIME),
];

pub(super) const VIEWS: Columns =
    &[("TABLE_CATALOG", TEXT), ("TABLE_SCHEMA", TEXT), ("TABLE_NAME", TEXT), ("VIEW_DEFINITION", TEXT)];

pub(super) const COLUMNS: Columns = &[
    ("TABLE_CATALOG", TEXT),
    ("TABLE_SCHEMA", TEXT),
    ("TABLE_NAME", TEXT),
    ("COLUMN_NAME", TEXT),
    ("ORDINAL_POSITION", NUMBER),
    ("COLUMN_DEFAULT", TEXT),
    ("IS_NULLABLE", TEXT),
    ("DATA_TYPE", TEXT),
    ("CHARACTER_MAXIMUM_LENGTH", NUMBER),
    ("CHARACTER_OCTET_LENGTH", NUMBER),
    ("NUMERIC_PRECISION", NUMBER),
    ("NUMERIC_SCALE", NUMBER),
    ("DATETIME_PRECISION", NUMBER),
    ("COLUMN_TYPE", TEXT),
    ("COLUMN_KEY", TEXT),
    ("EXTRA", TEXT),
    ("COLUMN_COMMENT", TEXT),
    ("COLUMN_SIZE", NUMBER),
    ("DECIMAL_DIGITS", NUMBER),
    ("GENERATION_EXPRESSION", TEXT),
];

pub(super) struct Browser<'a> {
    pub instance: &'a Instance,
    pub catalog: &'a str,
    pub filters: &'a [Expr],
}

impl Browser<'_> {
    pub async fn schemata(&self) -> Result<Vec<Row>> {
        Ok(self
            .instance
            .databases(self.catalog)
            .await?
            .into_iter()
            .map(|name| row![CATALOG, name, "utf8mb4", "utf8mb4_bin"])
            .collect())
    }

    pub async fn tables(&self, zone: &TimeZone) -> Result<Vec<Row>> {
        let (wanted, snapshot) = (self.wanted_tables().await?, self.instance.storage.metadata().snapshot());
        let entry = |(name, kind): (TableName, &str)| {
            let native = Table::if_named(&snapshot, &name)?.map(|table| table.definition);
            let partitions = native.as_ref().map(|table| table.partitions(&snapshot)).transpose()?;
            let size = partitions.map(|all| size(all.iter().flat_map(|(_, partition)| &partition.segments)));
            let created = native.as_ref().and_then(|table| chrono::DateTime::from_timestamp(table.created?, 0));
            Ok(row![
                CATALOG,
                name.database,
                name.table,
                kind,
                native.as_ref().and_then(|table| table.comment.as_deref()).unwrap_or_default(),
                native.as_ref().map(|_| super::native::ENGINE),
                size.map(|(rows, _)| rows),
                size.map(|(_, bytes)| bytes),
                created.map(|at| zone.wall_clock(at)),
            ])
        };
        wanted.into_iter().map(entry).collect()
    }

    /// Logical views. SHOW CREATE VIEW has the text of one in a metastore, which is in another engine's SQL.
    pub async fn views(&self) -> Result<Vec<Row>> {
        let (wanted, snapshot) = (self.wanted_tables().await?, self.instance.storage.metadata().snapshot());
        let mut rows = Vec::new();
        for (name, _) in wanted.into_iter().filter(|(_, kind)| *kind == "VIEW") {
            let definition = match Object::find(&snapshot, &name)?.as_deref() {
                Some(Object::View(view)) => Some(view.query.text.clone()),
                Some(_) => continue,
                None => None,
            };
            rows.push(row![CATALOG, name.database, name.table, definition]);
        }
        Ok(rows)
    }

    pub async fn columns(&self) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for (name, _) in self.wanted_tables().await? {
            if let Some(table) = Table::if_named(&self.instance.storage.metadata().snapshot(), &name)? {
                let schema = table.definition.schema();
                let columns = schema.fields().iter().zip(table.columns()).zip(1..);
                rows.extend(
                    columns.map(|((field, stored), position)| column(&name, field, position, Some((&table, stored)))),
                );
                continue;
            }
            match self.instance.columns(&name, Instant::now()).await {
                Ok(schema) => rows.extend(
                    schema.fields().iter().zip(1..).map(|(field, position)| column(&name, field, position, None)),
                ),
                Err(error) if matches!(error.kind, ErrorKind::External | ErrorKind::TimedOut) => return Err(error),
                // One table that cannot be read must not hide the others. DESC says what is wrong with it.
                Err(_) => {}
            }
        }
        Ok(rows)
    }

    async fn wanted_tables(&self) -> Result<Vec<(TableName, &'static str)>> {
        let mut wanted = Vec::new();
        for database in self.instance.databases(self.catalog).await? {
            if self.admits("TABLE_SCHEMA", &database)? {
                for (table, kind) in self.instance.tables(self.catalog, &database).await? {
                    if self.admits("TABLE_NAME", &table)? {
                        wanted.push((TableName::new(self.catalog, &database, table), kind));
                    }
                }
            }
        }
        Ok(wanted)
    }

    /// Whether the filters that read only `column` keep `value`.
    fn admits(&self, column: &str, value: &str) -> Result<bool> {
        let row = lines(column, [value])?;
        let reads_only_it =
            |filter: &&Expr| filter.column_refs().iter().all(|read| read.name == column) && !filter.is_volatile();
        let rejects = |filter| {
            evaluate(filter, &row).is_ok_and(|kept| kept.as_boolean_opt().is_some_and(|kept| kept.true_count() == 0))
        };
        Ok(!self.filters.iter().filter(reads_only_it).any(rejects))
    }
}

/// `declared` is set for a native table's column.
fn column(table: &TableName, field: &Field, position: u64, declared: Option<(&Table, &Column)>) -> Row {
    use ColumnType::*;
    let stored = declared.map(|(_, column)| column.column_type.clone());
    let column_type = match &stored {
        // As in MySQL. Flink's connector tells it from a TINYINT by its having no size.
        Some(Boolean) => "tinyint(1)".to_owned(),
        Some(stored) => stored.to_string(),
        None => type_name(field.data_type()),
    };
    let length = match stored {
        Some(Char(bytes) | Varchar(bytes) | Varbinary(bytes)) => Some(u64::from(bytes)),
        _ => None,
    };
    let (precision, scale) = match (field.data_type(), decimal_shape(field.data_type())) {
        (DataType::Decimal128(..), Some((precision, scale))) => (Some(u64::from(precision)), Some(u64::from(scale))),
        (_, Some((digits, _))) if stored.is_some() => (Some(u64::from(digits)), Some(0)),
        _ => (None, None),
    };
    let key = declared.filter(|(table, column)| table.definition.key.contains(&column.id));
    let is_nullable = declared.map_or(field.is_nullable(), |(_, column)| !column.is_not_null);
    row![
        CATALOG,
        &table.database,
        &table.table,
        field.name(),
        position,
        declared.and_then(|(_, column)| column.shown_default()),
        if is_nullable { "YES" } else { "NO" },
        // Clients know LARGEINT by this name.
        if stored == Some(Largeint) { Some("bigint unsigned") } else { column_type.split(['(', '<']).next() },
        length,
        length,
        precision,
        scale,
        matches!(field.data_type(), DataType::Timestamp(..)).then_some(6),
        &column_type,
        key.map_or("", |(table, _)| &table.definition.model.name()[..3]),
        "",
        declared.and_then(|(_, column)| column.comment.as_deref()).unwrap_or_default(),
        length.or(precision),
        scale,
        None::<&str>,
    ]
}
