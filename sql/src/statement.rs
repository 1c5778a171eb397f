//! Statements, as parsed. Names are as written; [`Scope`](crate::Scope) completes them.

use std::fmt;

use chrono::NaiveDateTime;
use hydrofoil_conf::Properties;
use serde::{Deserialize, Serialize};

use crate::Query;

/// One to three identifiers.
pub type ObjectName = Vec<String>;

#[derive(Clone)]
pub enum Statement {
    Query(Query),
    Table(Box<crate::TableStatement>),
    Explain {
        query: Query,
        analyze: bool,
    },
    /// `TRACE REASON MV query`
    TraceRewrite(Query),
    /// `CACHE SELECT ...`
    CacheSelect(Query),
    /// `[EXPLAIN] ACCELERATE [name AS] query`. A `?` in the query needs no argument.
    Accelerate {
        name: Option<ObjectName>,
        query: Query,
        explain: bool,
    },
    /// `USE [catalog.]database`
    Use(ObjectName),
    /// `SET CATALOG name` or `USE CATALOG name`
    SetCatalog(String),
    /// `SET NAMES` and `SET TRANSACTION` arrive as the variables that they set.
    Set(Vec<Assignment>),
    /// `SET PASSWORD [FOR user] = [PASSWORD(]'text'[)]` or `ALTER USER user IDENTIFIED BY 'text'`
    SetPassword {
        user: Option<String>,
        password: String,
    },
    TransactionControl(TransactionControl),
    Kill {
        connection: u64,
        query_only: bool,
    },
    Show(Show),
    Load(Box<crate::LoadStatement>),
    Task(Box<crate::TaskStatement>),
    Volume(Box<crate::VolumeStatement>),
    CreateCatalog {
        name: String,
        if_not_exists: bool,
        comment: Option<String>,
        properties: Properties,
    },
    DropCatalog {
        name: String,
        if_exists: bool,
    },
    CreateWarehouse {
        name: String,
        if_not_exists: bool,
        comment: Option<String>,
    },
    DropWarehouse {
        name: String,
        if_exists: bool,
    },
    CreateDatabase {
        name: ObjectName,
        if_not_exists: bool,
        properties: Properties,
    },
    /// `ALTER DATABASE name SET (...)`
    AlterDatabase {
        name: ObjectName,
        properties: Properties,
    },
    DropDatabase {
        name: ObjectName,
        if_exists: bool,
        force: bool,
    },
    CreateView(CreateView),
    DropView {
        name: ObjectName,
        if_exists: bool,
    },
    CreateMaterializedView(Box<CreateMaterializedView>),
    AlterMaterializedView {
        name: ObjectName,
        change: ViewChange,
    },
    RefreshMaterializedView(Refresh),
    ExplainRefresh(Refresh),
    CancelRefresh(ObjectName),
    RefreshExternalTable(ObjectName),
    AnalyzeTable(ObjectName),
    DropMaterializedView {
        name: ObjectName,
        if_exists: bool,
    },
}

/// Shows only which statement it is, as some hold passwords and keys.
impl fmt::Debug for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Statement").field(&std::mem::discriminant(self)).finish()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TransactionControl {
    /// `START TRANSACTION` too.
    Begin {
        is_read_only: bool,
    },
    Commit,
    Rollback,
}

#[derive(Debug, Clone)]
pub struct Assignment {
    pub variable: String,
    pub scope: VariableScope,
    pub value: AssignedValue,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VariableScope {
    Session,
    Global,
    /// `@name`
    User,
}

#[derive(Debug, Clone)]
pub enum AssignedValue {
    Default,
    /// A bare word such as `ON` or `utf8mb4`.
    Word(String),
    /// Any other expression, as `SELECT expression`.
    Computed(Query),
}

#[derive(Debug, Clone)]
pub struct Show {
    pub subject: ShowSubject,
    pub filter: Option<ShowFilter>,
    /// Column names, each with whether it is descending.
    pub order_by: Vec<(String, bool)>,
    /// The rows to skip, and then to show.
    pub limit: Option<(usize, usize)>,
}

#[derive(Debug, Clone)]
pub enum ShowSubject {
    Catalogs,
    Databases {
        catalog: Option<String>,
    },
    Tables {
        database: Option<ObjectName>,
        full: bool,
    },
    /// `DESC table` too.
    Columns {
        table: ObjectName,
        full: bool,
    },
    /// `DESC table ALL`
    AllColumns(ObjectName),
    Tablets {
        table: ObjectName,
        partitions: Vec<String>,
    },
    /// `SHOW ALTER TABLE COLUMN`
    SchemaChanges {
        database: Option<ObjectName>,
    },
    /// `SHOW ALTER TABLE ROLLUP` and `SHOW ALTER MATERIALIZED VIEW`
    RollupJobs {
        database: Option<ObjectName>,
    },
    /// `DESC FILES(...)`
    Files(crate::FilesCall),
    /// `SHOW KEYS` or `SHOW INDEX`
    Keys(ObjectName),
    Partitions(ObjectName),
    TemporaryPartitions(ObjectName),
    TemporaryTables {
        database: Option<ObjectName>,
    },
    Changes {
        table: ObjectName,
        since: hydrofoil_conf::AsOf,
    },
    MaterializedViews {
        database: Option<ObjectName>,
    },
    /// `SHOW MATERIALIZED VIEW RECOMMENDATIONS`
    Recommendations,
    Variables {
        global: bool,
    },
    Warnings,
    ProcessList,
    Server(ServerListing),
    Loads {
        database: Option<ObjectName>,
        listing: crate::LoadListing,
    },
    CreateCatalog(String),
    /// `SHOW CREATE TABLE`, `VIEW` or `MATERIALIZED VIEW`
    CreateTable(ObjectName),
}

#[derive(Debug, Clone)]
pub enum ServerListing {
    TableStatus(Option<ObjectName>),
    CreateDatabase(ObjectName),
    CharacterSets,
    Collations,
    Engines,
    Plugins,
    Status,
    Grants,
    /// `SHOW FUNCTION STATUS` and `SHOW PROCEDURE STATUS`
    Routines,
    Triggers,
    Events,
    /// `ADMIN SHOW FRONTEND CONFIG`
    FrontendConfig,
    Frontends,
    ComputeNodes,
    ReplicaHealth,
    ReplicaStatus(ObjectName),
    Warehouses,
    StorageVolumes,
    /// `DESC STORAGE VOLUME`
    StorageVolume(String),
}

#[derive(Debug, Clone)]
pub enum ShowFilter {
    Like(String),
    /// The text of the condition, over the listing's columns.
    Where(String),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ColumnAlias {
    pub name: String,
    pub comment: Option<String>,
}

#[derive(Debug, Clone)]
pub struct CreateView {
    pub name: ObjectName,
    pub or_replace: bool,
    pub if_not_exists: bool,
    pub columns: Vec<ColumnAlias>,
    pub comment: Option<String>,
    pub query: Query,
}

#[derive(Debug, Clone)]
pub struct CreateMaterializedView {
    pub name: ObjectName,
    pub if_not_exists: bool,
    pub columns: Vec<ColumnAlias>,
    pub comment: Option<String>,
    /// The text of each expression, over the view's columns.
    pub partition_by: Vec<String>,
    /// Empty for `DISTRIBUTED BY RANDOM`, or with no such clause.
    pub hash_by: Vec<String>,
    pub buckets: Option<u32>,
    pub order_by: Vec<String>,
    /// It has neither `DISTRIBUTED BY` nor `REFRESH`.
    pub is_synchronous: bool,
    pub deferred: bool,
    pub schedule: Schedule,
    pub properties: Properties,
    pub query: Query,
}

/// Stored with the view, so the serialized form must not change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    Manual,
    /// Bare `REFRESH ASYNC`.
    OnChange,
    /// `start` is a wall-clock time in the view's zone.
    Every {
        start: Option<NaiveDateTime>,
        seconds: u64,
    },
    Cron(String),
}

#[derive(Debug, Clone)]
pub enum ViewChange {
    Rename(String),
    Swap(String),
    Schedule(Schedule),
    Active(bool),
    Properties(Properties),
    OrderBy(Vec<String>),
}

#[derive(Debug, Clone)]
pub struct Refresh {
    pub name: ObjectName,
    pub partitions: PartitionChoice,
    pub force: bool,
    /// `WITH SYNC MODE`
    pub wait: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PartitionChoice {
    All,
    /// `start` is included and `end` is not.
    Range {
        start: String,
        end: String,
    },
    /// Each entry has one value for each partition expression.
    List(Vec<Vec<String>>),
}
