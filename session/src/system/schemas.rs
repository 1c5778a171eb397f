//! `schemata`, `tables`, `views` and `columns`.

use datafusion::arrow::datatypes::{DataType, Field};
use hydrofoil_conf::{Result, TableName, TimeZone};
use hydrofoil_functions::type_name;
use hydrofoil_functions::types::decimal_shape;
use hydrofoil_mv::Object;
use hydrofoil_storage::{Column, ColumnType};
use hydrofoil_tables::Table;

use super::{Browser, CATALOG, CHARACTER_SET, COLLATION, Columns, columns};
use crate::listing::{NUMBER, Row, TIME, row};
use crate::show_tables::size;

/// For a string that declares no length: that of StarRocks' longest VARCHAR.
const LONGEST_STRING_BYTES: u64 = 1 << 20;

pub(super) const SCHEMATA: Columns =
    columns! { CATALOG_NAME SCHEMA_NAME DEFAULT_CHARACTER_SET_NAME DEFAULT_COLLATION_NAME SQL_PATH };

pub(crate) const TABLES: Columns = columns! {
    TABLE_CATALOG TABLE_SCHEMA TABLE_NAME TABLE_TYPE TABLE_COMMENT ENGINE TABLE_ROWS:NUMBER DATA_LENGTH:NUMBER
    CREATE_TIME:TIME TABLE_COLLATION VERSION:NUMBER ROW_FORMAT AVG_ROW_LENGTH:NUMBER MAX_DATA_LENGTH:NUMBER
    INDEX_LENGTH:NUMBER DATA_FREE:NUMBER AUTO_INCREMENT:NUMBER UPDATE_TIME:TIME CHECK_TIME:TIME CHECKSUM:NUMBER
    CREATE_OPTIONS
};

pub(super) const VIEWS: Columns = columns! {
    TABLE_CATALOG TABLE_SCHEMA TABLE_NAME VIEW_DEFINITION CHECK_OPTION IS_UPDATABLE CHARACTER_SET_CLIENT
    COLLATION_CONNECTION DEFINER SECURITY_TYPE
};

pub(super) const COLUMNS: Columns = columns! {
    TABLE_CATALOG TABLE_SCHEMA TABLE_NAME COLUMN_NAME ORDINAL_POSITION:NUMBER COLUMN_DEFAULT IS_NULLABLE DATA_TYPE
    CHARACTER_MAXIMUM_LENGTH:NUMBER CHARACTER_OCTET_LENGTH:NUMBER NUMERIC_PRECISION:NUMBER NUMERIC_SCALE:NUMBER
    DATETIME_PRECISION:NUMBER COLUMN_TYPE COLUMN_KEY EXTRA COLUMN_COMMENT COLUMN_SIZE:NUMBER DECIMAL_DIGITS:NUMBER
    GENERATION_EXPRESSION CHARACTER_SET_NAME COLLATION_NAME IS_GENERATED PRIVILEGES
};

impl Browser<'_> {
    pub async fn schemata(&self) -> Result<Vec<Row>> {
        Ok(self
            .instance
            .databases(self.catalog)
            .await?
            .into_iter()
            .map(|name| row![CATALOG, name, CHARACTER_SET, COLLATION])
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
                COLLATION,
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
            rows.push(row![CATALOG, name.database, name.table, definition, "NONE", "NO", CHARACTER_SET, COLLATION]);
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
            if let Some(schema) = self.instance.readable_columns(&name).await? {
                let fields = schema.fields().iter().zip(1..);
                rows.extend(fields.map(|(field, position)| column(&name, field, position, None)));
            }
        }
        Ok(rows)
    }
}

/// `declared` is set for a native table's column.
fn column(table: &TableName, field: &Field, position: u64, declared: Option<(&Table, &Column)>) -> Row {
    use ColumnType::*;
    let stored =
        declared.map(|(_, column)| column.column_type.clone()).or_else(|| ColumnType::from_arrow(field.data_type()));
    let column_type = match &stored {
        // As in MySQL. Flink's connector tells it from a TINYINT by its having no size.
        Some(Boolean) => "tinyint(1)".to_owned(),
        Some(stored) if declared.is_some() => stored.to_string(),
        _ => type_name(field.data_type()),
    };
    let length = match stored {
        Some(Char(bytes) | Varchar(bytes) | Varbinary(bytes)) => Some(u64::from(bytes)),
        Some(String | Binary) => Some(LONGEST_STRING_BYTES),
        _ => None,
    };
    let (precision, scale) = match (field.data_type(), decimal_shape(field.data_type())) {
        (DataType::Decimal128(..), Some((precision, scale))) => (Some(u64::from(precision)), Some(u64::from(scale))),
        (_, Some((digits, _))) => (Some(u64::from(digits)), Some(0)),
        _ => (None, None),
    };
    let is_text = matches!(stored, Some(String | Char(_) | Varchar(_)));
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
        matches!(field.data_type(), DataType::Timestamp(..) | DataType::Time64(_)).then_some(6),
        &column_type,
        key.map_or("", |(table, _)| &table.definition.model.name()[..3]),
        "",
        declared.and_then(|(_, column)| column.comment.as_deref()).unwrap_or_default(),
        length.or(precision),
        scale,
        None::<&str>,
        is_text.then_some(CHARACTER_SET),
        is_text.then_some(COLLATION),
        "NEVER",
    ]
}
