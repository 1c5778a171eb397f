//! A view that another engine keeps in a metastore, with all that its meaning depends on.

use datafusion::arrow::datatypes::DataType;

use crate::TableName;

/// A key in the metadata of a table's column that holds a `CHAR(n)`, which each engine pads and compares in its own way.
/// Its value has an item for each leaf of the type, with commas between: `n`, or nothing for another type.
pub const PADDED_COLUMN: &str = "padded";

#[derive(Debug, Clone, PartialEq)]
pub struct ForeignView {
    pub name: TableName,
    pub engine: ViewEngine,
    /// A query in the engine's dialect.
    pub text: String,
    /// Where its author's session stood, in the engine's names.
    pub default_catalog: Option<String>,
    pub default_database: Option<String>,
    /// The engines' names for the view's own catalog, in lower case.
    pub own_catalog_names: Vec<String>,
    /// The zone on whose clock it reads instants, if that is not the reader's.
    pub time_zone: Option<String>,
    /// Whether a zero divisor, or a subscript past an array's end, is an error and not NULL.
    pub is_strict: bool,
    pub columns: Vec<ViewColumn>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ViewEngine {
    Hive,
    Spark,
    /// Or Presto.
    Trino,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ViewColumn {
    pub name: String,
    /// The name that it had in the query when the view was made, since when a `*` may have gained columns.
    pub query_name: String,
    pub data_type: DataType,
    /// Whether it is a timestamp that is rounded to milliseconds.
    pub is_in_milliseconds: bool,
}
