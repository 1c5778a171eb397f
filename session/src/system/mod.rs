//! `information_schema`, in every catalog. Rows are made when a query is planned.

mod browser;
pub(crate) mod fixed;
pub(crate) mod keys;
pub(crate) mod letter_case;
pub(crate) mod loads;
mod native;
pub(crate) mod schemas;
mod tasks;
mod usage;
pub(crate) mod views;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableSource, TableType};
use datafusion::physical_plan::ExecutionPlan;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Result, TableName, TimeZone, did_you_mean};
use hydrofoil_storage::Snapshot;

pub(crate) use self::browser::Browser;
use crate::listing::{self, NUMBER, Row, TEXT, row};
use crate::{Instance, trino};

/// MySQL's name for the one catalog that a connection sees.
const CATALOG: &str = "def";
const CHARACTER_SET: &str = "utf8mb4";
const COLLATION: &str = "utf8mb4_bin";

pub(crate) type Columns = &'static [(&'static str, DataType)];

/// Names, each of them text unless `:TYPE` follows it.
macro_rules! columns {
    (@name $name:ident) => { stringify!($name) };
    (@name $name:literal) => { $name };
    ([$($done:tt)*]) => { const { &[$($done)*] } };
    ([$($done:tt)*] $name:tt : $data_type:ident $($rest:tt)*) => {
        columns!([$($done)* (columns!(@name $name), $data_type),] $($rest)*)
    };
    ([$($done:tt)*] $name:tt $($rest:tt)*) => {
        columns!([$($done)* (columns!(@name $name), $crate::listing::TEXT),] $($rest)*)
    };
    ($($all:tt)+) => { columns!([] $($all)+) };
}
pub(crate) use columns;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Columns,
    DataCache,
    Fixed(fn() -> Vec<Row>),
    Loads,
    MaterializedViews,
    /// It describes native tables, and so is empty in other catalogs.
    Native(fn(&Snapshot) -> Result<Vec<Row>>),
    Schemata,
    Tables,
    TaskRuns,
    Tasks,
    Trino(trino::tables::Kind),
    Views,
    ViewUsage,
}

const DATA_CACHE: Columns = &[
    ("TIER", TEXT),
    ("CAPACITY_BYTES", NUMBER),
    ("USED_BYTES", NUMBER),
    ("HITS", NUMBER),
    ("MISSES", NUMBER),
    ("PINNED_BYTES", NUMBER),
];

const TABLES: &[(&str, Kind, Columns)] = &[
    ("character_sets", Kind::Fixed(fixed::character_sets), fixed::CHARACTER_SETS),
    ("check_constraints", Kind::Fixed(Vec::new), fixed::CHECK_CONSTRAINTS),
    ("collations", Kind::Fixed(fixed::collations), fixed::COLLATIONS),
    ("column_privileges", Kind::Fixed(Vec::new), fixed::COLUMN_PRIVILEGES),
    ("columns", Kind::Columns, schemas::COLUMNS),
    ("data_cache", Kind::DataCache, DATA_CACHE),
    ("engines", Kind::Fixed(fixed::engines), fixed::ENGINES),
    ("events", Kind::Fixed(Vec::new), fixed::EVENTS),
    ("key_column_usage", Kind::Native(keys::key_column_usage), keys::KEY_COLUMN_USAGE),
    ("keywords", Kind::Fixed(fixed::keywords), fixed::KEYWORDS),
    ("loads", Kind::Loads, loads::COLUMNS),
    ("materialized_view_usage", Kind::ViewUsage, usage::COLUMNS),
    ("materialized_views", Kind::MaterializedViews, views::MATERIALIZED_VIEWS),
    ("parameters", Kind::Fixed(Vec::new), fixed::PARAMETERS),
    ("partitions", Kind::Native(native::partitions), native::PARTITIONS),
    ("referential_constraints", Kind::Fixed(Vec::new), fixed::REFERENTIAL_CONSTRAINTS),
    ("routines", Kind::Fixed(Vec::new), fixed::ROUTINES),
    ("schemata", Kind::Schemata, schemas::SCHEMATA),
    ("statistics", Kind::Native(keys::statistics), keys::STATISTICS),
    ("table_constraints", Kind::Native(keys::table_constraints), keys::TABLE_CONSTRAINTS),
    ("table_privileges", Kind::Fixed(Vec::new), fixed::TABLE_PRIVILEGES),
    ("tables", Kind::Tables, schemas::TABLES),
    ("tables_config", Kind::Native(native::tables_config), native::TABLES_CONFIG),
    ("task_runs", Kind::TaskRuns, views::TASK_RUNS),
    ("tasks", Kind::Tasks, views::TASKS),
    ("triggers", Kind::Fixed(Vec::new), fixed::TRIGGERS),
    ("views", Kind::Views, schemas::VIEWS),
];

struct SystemTable {
    instance: Arc<Instance>,
    catalog: String,
    time_zone: TimeZone,
    kind: Kind,
    schema: SchemaRef,
}

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    TABLES.iter().map(|table| table.0)
}

pub(crate) fn schema(name: &TableName) -> Result<SchemaRef> {
    find(name).map(|(_, columns)| listing::schema(columns))
}

pub(crate) fn source(instance: &Arc<Instance>, name: &TableName, time_zone: &TimeZone) -> Result<Arc<dyn TableSource>> {
    if name.catalog != DEFAULT_CATALOG {
        crate::catalogs::definition(&instance.storage.metadata().snapshot(), &name.catalog)?;
    }
    let (kind, columns) = find(name)?;
    Ok(table(instance, name, time_zone, kind, columns))
}

pub(crate) fn table(
    instance: &Arc<Instance>,
    name: &TableName,
    time_zone: &TimeZone,
    kind: Kind,
    columns: Columns,
) -> Arc<dyn TableSource> {
    let (instance, catalog, time_zone) = (Arc::clone(instance), name.catalog.clone(), time_zone.clone());
    provider_as_source(Arc::new(SystemTable { instance, catalog, time_zone, kind, schema: listing::schema(columns) }))
}

fn find(name: &TableName) -> Result<(Kind, Columns)> {
    let found = TABLES.iter().find(|table| table.0.eq_ignore_ascii_case(&name.table));
    let unknown =
        || Error::new(ErrorKind::UnknownTable, format!("unknown table `{name}`{}", did_you_mean(&name.table, names())));
    found.map(|(_, kind, columns)| (*kind, *columns)).ok_or_else(unknown)
}

impl SystemTable {
    async fn rows(&self, filters: &[Expr]) -> Result<Vec<Row>> {
        let snapshot = self.instance.storage.metadata().snapshot();
        let browser = Browser { instance: &self.instance, catalog: &self.catalog, filters };
        match self.kind {
            Kind::Schemata => browser.schemata().await,
            Kind::Tables => browser.tables(&self.time_zone).await,
            Kind::Views => browser.views().await,
            Kind::Columns => browser.columns().await,
            Kind::Fixed(rows) => Ok(rows()),
            Kind::Native(_) if self.catalog != DEFAULT_CATALOG => Ok(Vec::new()),
            Kind::Native(rows) => rows(&snapshot),
            Kind::MaterializedViews => views::materialized_views(&snapshot, &self.time_zone),
            Kind::ViewUsage => usage::rows(&self.instance.views, &snapshot, &self.time_zone),
            Kind::Tasks => tasks::tasks(&snapshot, &self.time_zone),
            Kind::TaskRuns => tasks::task_runs(&snapshot, &self.time_zone),
            Kind::Loads => loads::rows(&self.instance, &self.time_zone),
            Kind::Trino(kind) => {
                let Self { instance, catalog, schema, .. } = self;
                trino::tables::Scan { instance, catalog, kind, schema }.rows(filters).await
            }
            Kind::DataCache => Ok(self.data_cache()),
        }
    }

    fn data_cache(&self) -> Vec<Row> {
        let (decoded, bytes) = (self.instance.engine.cache().statistics(), self.instance.bytes.statistics());
        let capacities = &self.instance.config.cache;
        vec![
            row![
                "decoded",
                decoded.capacity_bytes,
                decoded.used_bytes,
                decoded.hits,
                decoded.misses,
                decoded.pinned_bytes
            ],
            row![
                "memory",
                self.instance.config.memory_shares().byte_cache_bytes,
                bytes.memory_bytes,
                bytes.memory_hits,
                bytes.disk_hits + bytes.misses,
                0_u64
            ],
            row!["disk", capacities.disk_capacity.as_u64(), None::<u64>, bytes.disk_hits, bytes.misses, 0_u64],
        ]
    }
}

#[async_trait]
impl TableProvider for SystemTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::common::Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let rows = listing::table(self.schema(), &self.rows(filters).await?)?;
        Ok(MemorySourceConfig::try_new_exec(&[vec![rows]], self.schema(), projection.cloned())?)
    }
}

impl fmt::Debug for SystemTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SystemTable")
    }
}
