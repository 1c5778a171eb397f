//! Names of tables, and how names and strings are written back as SQL.

use std::fmt;

use datafusion::common::TableReference;
use serde::{Deserialize, Serialize};

/// The catalog that holds native tables, and logical and materialized views.
pub const DEFAULT_CATALOG: &str = "default_catalog";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub catalog: String,
    pub database: String,
    pub table: String,
}

impl TableName {
    pub fn new(catalog: impl Into<String>, database: impl Into<String>, table: impl Into<String>) -> Self {
        Self { catalog: catalog.into(), database: database.into(), table: table.into() }
    }

    /// The name that a scan of this table carries in a plan.
    pub fn to_reference(&self) -> TableReference {
        TableReference::full(self.catalog.as_str(), self.database.as_str(), self.table.as_str())
    }

    pub fn from_reference(reference: &TableReference) -> Self {
        Self::new(reference.catalog().unwrap_or_default(), reference.schema().unwrap_or_default(), reference.table())
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.catalog, self.database, self.table)
    }
}

pub fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn quote_string(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
