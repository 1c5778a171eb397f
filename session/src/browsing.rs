//! Listings for a protocol that asks by calls of its own, not in SQL.

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ident, lit};
use hydrofoil_conf::{DEFAULT_CATALOG, Result, TableName};

use crate::Session;
use crate::catalogs::CatalogDefinition;
use crate::system::{Browser, keys};

impl Session {
    pub fn catalog_names(&self) -> Result<Vec<String>> {
        let snapshot = self.instance.storage.metadata().snapshot();
        let external = snapshot.list::<CatalogDefinition>("")?.into_iter().map(|(name, _)| name);
        Ok([DEFAULT_CATALOG].into_iter().chain(external).map(str::to_owned).collect())
    }

    pub async fn database_names(&self, catalog: &str) -> Result<Vec<String>> {
        self.instance.databases(catalog).await
    }

    /// With each one's `TABLE_TYPE`. The patterns are those of `LIKE`.
    pub async fn tables_like(
        &self,
        catalog: &str,
        databases: Option<&str>,
        tables: Option<&str>,
    ) -> Result<Vec<(TableName, &'static str)>> {
        let like = |column, pattern: &str| ident(column).like(lit(ScalarValue::Utf8View(Some(pattern.to_owned()))));
        let filters = [databases.map(|text| like("TABLE_SCHEMA", text)), tables.map(|text| like("TABLE_NAME", text))];
        let filters: Vec<_> = filters.into_iter().flatten().collect();
        Browser { instance: &self.instance, catalog, filters: &filters }.wanted_tables().await
    }

    /// `None` for a table that cannot be read.
    pub async fn readable_columns(&self, table: &TableName) -> Result<Option<SchemaRef>> {
        self.instance.readable_columns(table).await
    }

    /// Each column of each primary key, with its position from 1.
    pub fn primary_keys(&self) -> Result<Vec<(TableName, String, u64)>> {
        keys::primary_key_columns(&self.instance.storage.metadata().snapshot())
    }
}
