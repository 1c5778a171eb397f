//! Statements about native tables, as parsed.

use hydrofoil_conf::Properties;

use crate::{ObjectName, Query, RollupClause, RollupStatement};

#[derive(Debug, Clone)]
pub enum TableStatement {
    Create(CreateTable),
    Drop {
        names: Vec<ObjectName>,
        if_exists: bool,
        is_temporary: bool,
    },
    RecoverDatabase(ObjectName),
    Alter {
        name: ObjectName,
        changes: Vec<TableChange>,
    },
    /// With no partitions, the whole table.
    Truncate {
        name: ObjectName,
        partitions: Vec<String>,
    },
    Insert(Insert),
    /// `INSERT INTO FILES(properties) query`
    Export {
        properties: Properties,
        query: Query,
    },
    Edit(RowEdit),
    Rollup(RollupStatement),
}

#[derive(Debug, Clone)]
pub struct CreateTable {
    pub name: ObjectName,
    pub if_not_exists: bool,
    pub is_temporary: bool,
    pub source: TableSource,
    pub clauses: TableClauses,
}

#[derive(Debug, Clone)]
pub enum TableSource {
    Columns(Vec<ColumnDefinition>),
    /// `names` is empty if the columns keep the query's.
    Query {
        names: Vec<String>,
        query: Query,
    },
    Like(ObjectName),
}

#[derive(Debug, Clone, Default)]
pub struct TableClauses {
    pub indexes: Vec<IndexDefinition>,
    /// The word before `KEY` in upper case, and the columns.
    pub key: Option<(&'static str, Vec<String>)>,
    pub comment: Option<String>,
    pub partition_by: Option<PartitionBy>,
    pub distribution: Option<DistributedBy>,
    pub order_by: Vec<String>,
    pub rollups: Vec<RollupClause>,
    pub properties: Properties,
}

#[derive(Debug, Clone)]
pub struct ColumnDefinition {
    pub name: String,
    pub written_type: WrittenType,
    pub is_key: bool,
    /// In upper case.
    pub aggregation: Option<&'static str>,
    /// `None` without NULL or NOT NULL.
    pub is_nullable: Option<bool>,
    pub default: Option<WrittenDefault>,
    pub comment: Option<String>,
}

#[derive(Debug, Clone)]
pub enum WrittenType {
    /// A name in lower case, and the numbers in brackets after it.
    Plain(String, Vec<u32>),
    Array(Box<WrittenType>),
    Map(Box<WrittenType>, Box<WrittenType>),
    Struct(Vec<(String, WrittenType)>),
}

#[derive(Debug, Clone)]
pub enum WrittenDefault {
    Value(WrittenValue),
    CurrentTimestamp(u8),
    Uuid,
    AutoIncrement,
    /// The text of an expression.
    Generated(String),
}

/// The text of a string or a number; `None` for NULL.
pub type WrittenValue = Option<String>;

#[derive(Debug, Clone)]
pub struct IndexDefinition {
    pub name: String,
    pub column: String,
    pub comment: Option<String>,
}

#[derive(Debug, Clone)]
pub struct DistributedBy {
    /// Empty for RANDOM.
    pub hash_by: Vec<String>,
    pub buckets: Option<u32>,
}

#[derive(Debug, Clone)]
pub enum PartitionBy {
    Range { columns: Vec<String>, partitions: Vec<PartitionDefinition> },
    List { columns: Vec<String>, partitions: Vec<PartitionDefinition> },
    Expressions(Vec<PartitionTerm>),
}

#[derive(Debug, Clone)]
pub struct PartitionTerm {
    pub column: String,
    /// A unit in lower case, and for `time_slice` a count.
    pub period: Option<(String, Option<u32>)>,
}

#[derive(Debug, Clone)]
pub enum PartitionDefinition {
    One { name: String, if_not_exists: bool, values: PartitionValues },
    Series(PartitionSeries),
}

#[derive(Debug, Clone)]
pub enum PartitionValues {
    /// `lower` is `None` after LESS THAN, and `upper` for MAXVALUE.
    Range {
        lower: Option<Vec<WrittenValue>>,
        upper: Option<Vec<WrittenValue>>,
    },
    List(Vec<Vec<WrittenValue>>),
}

/// `START (start) END (end) EVERY ([INTERVAL] count [unit])`
#[derive(Debug, Clone)]
pub struct PartitionSeries {
    pub start: String,
    pub end: String,
    pub count: u32,
    /// In lower case.
    pub unit: Option<String>,
}

#[derive(Debug, Clone)]
pub enum ColumnPlace {
    First,
    After(String),
}

#[derive(Debug, Clone)]
pub enum TableChange {
    Rename(String),
    Swap(String),
    Compact,
    Comment(String),
    Properties(Properties),
    AddColumn(ColumnDefinition, Option<ColumnPlace>),
    ModifyColumn(ColumnDefinition, Option<ColumnPlace>),
    CommentColumn {
        name: String,
        comment: String,
    },
    RenameColumn {
        from: String,
        to: String,
    },
    DropColumn(String),
    OrderBy(Vec<String>),
    Distribute(DistributedBy),
    AddIndex(IndexDefinition),
    DropIndex(String),
    AddPartitions(PartitionDefinition),
    DropPartitions {
        which: DroppedPartitions,
        if_exists: bool,
    },
    RenamePartition {
        from: String,
        to: String,
    },
    /// Adds or drops partitions among the temporary ones.
    Temporary(Box<TableChange>),
    ReplacePartitions(PartitionReplacement),
}

#[derive(Debug, Clone)]
pub struct PartitionReplacement {
    pub replaced: Vec<String>,
    pub temporary: Vec<String>,
    /// Whether both lists must hold the same values.
    pub is_strict: bool,
    pub keeps_temporary_names: bool,
}

/// A query reads `table TEMPORARY PARTITION (...)` as the partitions of a table with this after its name.
pub const TEMPORARY_PARTITIONS_SUFFIX: &str = "\u{1e}";

#[derive(Debug, Clone)]
pub enum DroppedPartitions {
    Named(Vec<String>),
    Series(PartitionSeries),
    /// The text of a condition.
    Where(String),
}

#[derive(Debug, Clone)]
pub struct Insert {
    pub table: ObjectName,
    pub overwrites: bool,
    pub partitions: Option<TargetPartitions>,
    pub label: Option<String>,
    pub columns: TargetColumns,
    pub properties: Properties,
    /// It has the hints of the whole statement.
    pub query: Query,
}

#[derive(Debug, Clone)]
pub enum TargetPartitions {
    Named(Vec<String>),
    Temporary(Vec<String>),
    /// `PARTITION (day = '2024-01-02')`
    Holding(Vec<(String, WrittenValue)>),
}

#[derive(Debug, Clone)]
pub enum TargetColumns {
    All,
    Listed(Vec<String>),
    /// `BY NAME`
    AsInQuery,
}

/// UPDATE or DELETE.
#[derive(Debug, Clone)]
pub struct RowEdit {
    pub table: ObjectName,
    /// Empty for DELETE. With each column, whether it is set to DEFAULT.
    pub assignments: Vec<(String, bool)>,
    pub partitions: Vec<String>,
    pub has_condition: bool,
    /// Selects all columns of the rows to change, and then the assigned values other than DEFAULT. It reads the table
    /// with [`RowEdit::TARGET_SUFFIX`] after its name, so that its subqueries do not see the addresses of rows.
    pub query: Query,
}

impl RowEdit {
    /// No name may hold a control character.
    pub const TARGET_SUFFIX: &str = "\u{1f}";
}

impl TableStatement {
    pub fn query(&self) -> Option<&Query> {
        match self {
            Self::Create(CreateTable { source: TableSource::Query { query, .. }, .. })
            | Self::Insert(Insert { query, .. })
            | Self::Edit(RowEdit { query, .. }) => Some(query),
            _ => None,
        }
    }
}
