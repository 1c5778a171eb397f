//! Catalogs, schemas, tables and columns as Trino's clients see them, which adds the catalog `system`.

use std::time::Instant;

use datafusion::arrow::datatypes::FieldRef;
use hydrofoil_catalog::TableFormat;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Result, TableName};
use hydrofoil_sql::TrinoType;
use hydrofoil_tables::Table;

use super::tables;
use crate::Instance;
use crate::catalogs::CatalogDefinition;

pub(super) const SYSTEM: &str = "system";
const SYSTEM_SCHEMAS: [&str; 3] = ["information_schema", "jdbc", "metadata"];

pub(super) struct Column {
    pub field: FieldRef,
    pub is_nullable: bool,
    pub comment: Option<String>,
    pub is_partition_key: bool,
}

impl Column {
    pub fn type_name(&self) -> String {
        TrinoType::of_column(&self.field).to_string()
    }

    pub fn extra(&self) -> Option<&'static str> {
        self.is_partition_key.then_some("partition key")
    }
}

pub(super) fn catalogs(instance: &Instance) -> Result<Vec<String>> {
    let snapshot = instance.storage.metadata().snapshot();
    let mut names = vec![DEFAULT_CATALOG.to_owned(), SYSTEM.to_owned()];
    names.extend(snapshot.list::<CatalogDefinition>("")?.into_iter().map(|(name, _)| name.to_owned()));
    names.sort();
    names.dedup();
    Ok(names)
}

pub(super) async fn schemas(instance: &Instance, catalog: &str) -> Result<Vec<String>> {
    match catalog {
        SYSTEM => Ok(SYSTEM_SCHEMAS.map(str::to_owned).into()),
        _ => instance.databases(catalog).await,
    }
}

/// With whether each is a view.
pub(super) async fn tables(instance: &Instance, catalog: &str, schema: &str) -> Result<Vec<(String, bool)>> {
    if catalog == SYSTEM {
        require(instance, catalog, schema).await?;
        return Ok(tables::names(schema).map(|name| (name.to_owned(), false)).collect());
    }
    Ok(instance.tables(catalog, schema).await?.into_iter().map(|(name, kind)| (name, kind == "VIEW")).collect())
}

pub(super) async fn columns(instance: &Instance, name: &TableName, arrival: Instant) -> Result<Vec<Column>> {
    let (schema, keys) = match tables::schema(name)? {
        Some(schema) => (schema, Vec::new()),
        None => match instance.external_version(name, arrival).await?.as_ref().map(|version| version.info()) {
            // In the other formats, partitions are hidden from SQL.
            Some(info) if info.format == TableFormat::Hive => (info.schema.clone(), info.partitioning.clone()),
            Some(info) => (info.schema.clone(), Vec::new()),
            None => (instance.columns(name, arrival).await?, Vec::new()),
        },
    };
    let native = Table::if_named(&instance.storage.metadata().snapshot(), name)?;
    let column = |(position, field): (usize, &FieldRef)| {
        let declared = native.as_ref().and_then(|table| table.columns().get(position));
        Column {
            field: field.clone(),
            is_nullable: declared.map_or(field.is_nullable(), |declared| !declared.is_not_null),
            comment: declared.and_then(|declared| declared.comment.clone()),
            is_partition_key: keys.contains(field.name()),
        }
    };
    Ok(schema.fields().iter().enumerate().map(column).collect())
}

pub(super) fn table_comment(instance: &Instance, name: &TableName) -> Result<Option<String>> {
    let native = Table::if_named(&instance.storage.metadata().snapshot(), name)?;
    Ok(native.and_then(|table| table.definition.comment.clone()))
}

pub(super) async fn require(instance: &Instance, catalog: &str, schema: &str) -> Result<()> {
    match catalog {
        SYSTEM if SYSTEM_SCHEMAS.contains(&schema) => Ok(()),
        SYSTEM => Err(Error::new(
            ErrorKind::UnknownDatabase,
            format!("unknown schema `{schema}` in catalog `{SYSTEM}`; it has {}", SYSTEM_SCHEMAS.join(", ")),
        )),
        _ => instance.require_place(catalog, Some(schema)).await,
    }
}
