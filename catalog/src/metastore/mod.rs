//! Metastores say which tables exist and where they are. They read no table's files.

mod client;
mod directory;
mod glue;
mod hive;
mod rest;
mod sasl;
mod storage;
mod thrift;

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use hydrofoil_conf::Result;

pub use directory::Directory;
pub use glue::Glue;
pub use hive::HiveMetastore;
pub use rest::{IcebergRest, ServedTable};
pub use storage::{Parameters, SerDe};

use crate::mysql::MysqlTable;
use crate::store::Location;

#[async_trait]
pub trait Metastore: Debug + Send + Sync {
    async fn databases(&self) -> Result<Vec<String>>;

    /// `None` if there is no such database.
    async fn tables(&self, database: &str) -> Result<Option<Vec<String>>>;

    /// Those of a database's tables that are views.
    async fn views(&self, _database: &str) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// `None` if there is no such table. A table of a kind that no format reads is refused here.
    async fn table(&self, database: &str, table: &str) -> Result<Option<Registration>>;

    /// The names, such as `day=1/hour=2`, of the partitions of a [`Registration::Hive`] table.
    async fn partition_names(&self, database: &str, table: &str) -> Result<Vec<String>>;

    /// At least those with these values, of which an empty one stands for any.
    async fn partition_names_matching(&self, database: &str, table: &str, _values: &[String]) -> Result<Vec<String>> {
        self.partition_names(database, table).await
    }

    /// Those of the named partitions that still exist, in any order.
    async fn partitions(&self, database: &str, table: &str, names: &[&str]) -> Result<Vec<HivePartition>>;
}

/// All that a metastore says of a table that can affect an answer.
#[derive(Debug, Clone, PartialEq)]
pub enum Registration {
    /// The table is the first of these folders that exists, and its content tells the format. This follows from the
    /// table's name alone, so it never changes.
    Folders(Vec<Location>),
    Iceberg {
        metadata: Location,
    },
    IcebergServed(Arc<ServedTable>),
    Delta {
        root: Location,
    },
    Hudi {
        root: Location,
        /// Whether logs are left out, as for a table whose name ends in `_ro`.
        is_read_optimized: bool,
    },
    Hive(Arc<HiveTable>),
    View(Arc<RegisteredView>),
    Mysql(Arc<MysqlTable>),
}

#[derive(Debug, PartialEq)]
pub struct RegisteredView {
    pub is_materialized: bool,
    pub original_text: String,
    pub expanded_text: String,
    /// Partition columns come last.
    pub columns: Vec<HiveColumn>,
    pub parameters: Parameters,
}

#[derive(Debug, Clone, PartialEq)]
pub struct HiveTable {
    pub location: Location,
    pub columns: Vec<HiveColumn>,
    pub partition_columns: Vec<HiveColumn>,
    pub serde: SerDe,
    pub serde_parameters: Parameters,
    pub parameters: Parameters,
    /// Its `avro.schema.url`, unless a literal schema overrides that.
    pub avro_schema_file: Option<Location>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct HiveColumn {
    pub name: String,
    pub type_name: String,
}

#[derive(Debug)]
pub struct HivePartition {
    pub values: Vec<String>,
    pub location: Location,
    pub columns: Vec<HiveColumn>,
    pub serde: SerDe,
    pub serde_parameters: Parameters,
}
