//! The listings that drivers ask for, in the columns that Flight SQL lays down.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, RecordBatch, StringArray};
use arrow::datatypes::Schema;
use arrow_flight::error::FlightError;
use arrow_flight::sql::metadata::SqlInfoDataBuilder;
use arrow_flight::sql::{
    CommandGetCatalogs, CommandGetDbSchemas, CommandGetPrimaryKeys, CommandGetSqlInfo, CommandGetTableTypes,
    CommandGetTables, SqlInfo, SqlSupportedTransaction,
};
use hydrofoil_conf::{Error, Result};
use hydrofoil_session::Session;

use super::result::portable_schema;

pub(super) fn server(command: CommandGetSqlInfo) -> Result<RecordBatch> {
    let mut facts = SqlInfoDataBuilder::new();
    facts.append(SqlInfo::FlightSqlServerName, "Hydrofoil");
    facts.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
    facts.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
    facts.append(SqlInfo::FlightSqlServerReadOnly, false);
    facts.append(SqlInfo::FlightSqlServerSql, true);
    facts.append(SqlInfo::FlightSqlServerSubstrait, false);
    facts.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    facts.append(SqlInfo::FlightSqlServerCancel, true);
    facts.append(SqlInfo::SqlIdentifierQuoteChar, "`");
    facts.append(SqlInfo::SqlSearchStringEscape, "\\");
    command.into_builder(&facts.build().map_err(failure)?).build().map_err(failure)
}

pub(super) fn table_types() -> Result<RecordBatch> {
    let mut listing = CommandGetTableTypes {}.into_builder();
    ["TABLE", "VIEW", "SYSTEM VIEW"].into_iter().for_each(|kind| listing.append(kind));
    listing.build().map_err(failure)
}

pub(super) async fn catalogs(session: &Session) -> Result<RecordBatch> {
    session.catch_up().await?;
    let mut listing = CommandGetCatalogs {}.into_builder();
    session.catalog_names()?.into_iter().for_each(|name| listing.append(name));
    listing.build().map_err(failure)
}

pub(super) async fn databases(session: &Session, command: CommandGetDbSchemas) -> Result<RecordBatch> {
    session.catch_up().await?;
    let mut listing = command.clone().into_builder();
    for catalog in wanted_catalogs(session, command.catalog.as_deref())? {
        session.database_names(&catalog).await?.into_iter().for_each(|name| listing.append(&catalog, name));
    }
    listing.build().map_err(failure)
}

pub(super) async fn tables(session: &Session, command: CommandGetTables) -> Result<RecordBatch> {
    session.catch_up().await?;
    let mut listing = command.clone().into_builder();
    let (databases, tables) =
        (command.db_schema_filter_pattern.as_deref(), command.table_name_filter_pattern.as_deref());
    for catalog in wanted_catalogs(session, command.catalog.as_deref())? {
        for (name, kind) in session.tables_like(&catalog, databases, tables).await? {
            let columns = if command.include_schema { session.readable_columns(&name).await? } else { None };
            let columns = portable_schema(columns.as_deref().unwrap_or(&Schema::empty()));
            let kind = kind.trim_start_matches("BASE ");
            listing.append(&catalog, &name.database, &name.table, kind, &columns).map_err(failure)?;
        }
    }
    listing.build().map_err(failure)
}

pub(super) async fn primary_key(session: &Session, command: CommandGetPrimaryKeys) -> Result<RecordBatch> {
    session.catch_up().await?;
    let mut columns = session.primary_keys()?;
    columns.retain(|(name, ..)| {
        name.table == command.table
            && command.catalog.as_ref().is_none_or(|catalog| *catalog == name.catalog)
            && command.db_schema.as_ref().is_none_or(|database| *database == name.database)
    });
    let text = |values: Vec<&str>| Arc::new(StringArray::from(values)) as ArrayRef;
    let positions = Int32Array::from_iter_values(columns.iter().map(|(.., position)| *position as i32));
    Ok(RecordBatch::try_from_iter_with_nullable([
        ("catalog_name", text(columns.iter().map(|(name, ..)| name.catalog.as_str()).collect()), true),
        ("db_schema_name", text(columns.iter().map(|(name, ..)| name.database.as_str()).collect()), true),
        ("table_name", text(columns.iter().map(|(name, ..)| name.table.as_str()).collect()), false),
        ("column_name", text(columns.iter().map(|(_, column, _)| column.as_str()).collect()), false),
        ("key_name", text(vec!["PRIMARY"; columns.len()]), true),
        ("key_sequence", Arc::new(positions) as ArrayRef, false),
    ])?)
}

fn wanted_catalogs(session: &Session, only: Option<&str>) -> Result<Vec<String>> {
    Ok(session.catalog_names()?.into_iter().filter(|name| only.is_none_or(|only| only == name)).collect())
}

fn failure(error: FlightError) -> Error {
    Error::invalid(format!("cannot make the listing: {error}"))
}
