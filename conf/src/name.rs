//! Names of tables, and how names and strings are written back as SQL.

use std::fmt;

use datafusion::common::TableReference;
use serde::{Deserialize, Serialize};

/// The catalog that holds native tables, and logical and materialized views.
pub const DEFAULT_CATALOG: &str = "default_catalog";
pub const DEFAULT_WAREHOUSE: &str = "default_warehouse";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub catalog: String,
    pub database: String,
    pub table: String,
}

impl TableName {
    /// Starts the name of a table that no listing has, and comes again before the name that its user gave it.
    pub const HIDDEN_MARK: char = '\u{1}';

    pub fn new(catalog: impl Into<String>, database: impl Into<String>, table: impl Into<String>) -> Self {
        Self { catalog: catalog.into(), database: database.into(), table: table.into() }
    }

    /// A name that no statement can write, and that is shown as this one. `tag` tells it from others.
    pub fn hidden(&self, tag: impl fmt::Display) -> Self {
        Self { table: format!("{mark}{tag}{mark}{}", self.shown(), mark = Self::HIDDEN_MARK), ..self.clone() }
    }

    pub fn is_hidden(&self) -> bool {
        self.table.starts_with(Self::HIDDEN_MARK)
    }

    /// The table's name as its user wrote it.
    pub fn shown(&self) -> &str {
        let written = self.table.rsplit(Self::HIDDEN_MARK).next().unwrap_or_default();
        written.trim_end_matches(char::is_control)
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
        write!(f, "{}.{}.{}", self.catalog, self.database, self.shown())
    }
}

pub fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn quote_string(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
