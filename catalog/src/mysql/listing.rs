//! The server as a metastore: what its `information_schema` says.

use std::sync::Arc;

use arrow::datatypes::Field;
use async_trait::async_trait;
use hydrofoil_conf::{Error, Result};

use super::MysqlServer;
use super::columns::{self, Column};
use crate::metastore::{HivePartition, Metastore, Registration};

/// Of a view, for which the server has no estimate.
const UNKNOWN_ROWS: u64 = 1000;

#[derive(Debug)]
pub struct MysqlTable {
    pub location: String,
    pub(super) columns: Vec<Column>,
    pub(super) estimated_rows: u64,
    pub(super) server: Arc<MysqlServer>,
}

impl MysqlTable {
    pub fn fields(&self) -> Vec<Field> {
        self.columns.iter().map(|column| column.field.clone()).collect()
    }
}

impl PartialEq for MysqlTable {
    fn eq(&self, other: &Self) -> bool {
        (&self.location, &self.columns, self.estimated_rows) == (&other.location, &other.columns, other.estimated_rows)
    }
}

#[async_trait]
impl Metastore for Arc<MysqlServer> {
    async fn databases(&self) -> Result<Vec<String>> {
        self.ask("SELECT SCHEMA_NAME FROM information_schema.SCHEMATA", &[]).await
    }

    async fn tables(&self, database: &str) -> Result<Option<Vec<String>>> {
        let tables = "SELECT TABLE_NAME FROM information_schema.TABLES WHERE TABLE_SCHEMA = ?";
        let tables: Vec<String> = self.ask(tables, &[database]).await?;
        let exists = !tables.is_empty() || self.databases().await?.iter().any(|name| name == database);
        Ok(exists.then_some(tables))
    }

    async fn views(&self, database: &str) -> Result<Vec<String>> {
        let views = "SELECT TABLE_NAME FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? AND TABLE_TYPE = 'VIEW'";
        self.ask(views, &[database]).await
    }

    async fn table(&self, database: &str, table: &str) -> Result<Option<Registration>> {
        let summary = "SELECT TABLE_ROWS, TABLE_TYPE = 'VIEW' FROM information_schema.TABLES \
            WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";
        let name = [database, table];
        let Some((rows, is_view)) = self.ask::<(Option<u64>, bool)>(summary, &name).await?.pop() else {
            return Ok(None);
        };
        let mut columns: Vec<_> = self.ask(columns::QUERY, &name).await?.into_iter().map(Column::new).collect();
        if columns.is_empty() {
            return Err(Error::invalid("MySQL lists no columns for it; check the user's grants, or repair the view"));
        }
        if is_view {
            columns.iter_mut().for_each(Column::distrust);
        }
        Ok(Some(Registration::Mysql(Arc::new(MysqlTable {
            location: format!("mysql://{}/{database}/{table}", self.settings.address),
            columns,
            estimated_rows: rows.unwrap_or(UNKNOWN_ROWS),
            server: Arc::clone(self),
        }))))
    }

    async fn partition_names(&self, _database: &str, _table: &str) -> Result<Vec<String>> {
        Err(Error::internal("MySQL registers no partitions"))
    }

    async fn partitions(&self, _database: &str, _table: &str, _names: &[&str]) -> Result<Vec<HivePartition>> {
        Err(Error::internal("MySQL registers no partitions"))
    }
}
