//! Facts about tables' rows that make some joins needless. The caller verifies them; here they are believed.

use datafusion::common::{Column, TableReference};

use crate::block::{Block, slot_of};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub table: TableReference,
    pub columns: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Constraint {
    /// No two rows have equal values in the columns. NULL equals nothing.
    Unique(Key),
    /// Every row of `child` equals some row of `parent` in these columns, so it has no NULL in them.
    Foreign {
        child: Key,
        parent: Key,
    },
    NotNull(Key),
}

impl Constraint {
    /// `None` for a column of a leaf that is not a table.
    pub(crate) fn not_null(block: &Block, column: &Column) -> Option<Self> {
        let table = block.leaves[slot_of(column)].table()?.clone();
        Some(Self::NotNull(Key { table, columns: vec![column.name.clone()] }))
    }

    pub fn keys(&self) -> Vec<&Key> {
        match self {
            Self::Unique(key) | Self::NotNull(key) => vec![key],
            Self::Foreign { child, parent } => vec![child, parent],
        }
    }

    pub fn is_unique_in(&self, table: &TableReference) -> bool {
        matches!(self, Self::Unique(key) if key.table == *table)
    }
}

/// Views store this text, so it must not change.
impl std::fmt::Display for Constraint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let text = |key: &Key| format!("{}({})", key.table.to_quoted_string(), key.columns.join(", "));
        match self {
            Self::Unique(key) => write!(f, "{} UNIQUE", text(key)),
            Self::Foreign { child, parent } => write!(f, "{} REFERENCES {}", text(child), text(parent)),
            Self::NotNull(key) => write!(f, "{} NOT NULL", text(key)),
        }
    }
}
