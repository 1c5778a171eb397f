//! What the metadata database holds about views. These forms are stored, so they may only gain optional fields.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Properties, Result, TableName, did_you_mean};
use hydrofoil_sql::{ColumnAlias, CreateMaterializedView, PartitionChoice, Schedule, StoredQuery};
use hydrofoil_storage::{NativeTable, Record, Snapshot, StorageVolume, Transaction};
use serde::{Deserialize, Serialize};

use crate::{Retention, Rollup};

/// Keyed by its name.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Database {
    /// For its new tables and views, in place of the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage_volume: Option<String>,
}

/// What a name in the default catalog stands for.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    View(LogicalView),
    Materialized(u64),
    /// A native table, by id.
    Table(u64),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogicalView {
    pub query: Arc<StoredQuery>,
    pub columns: Vec<ColumnAlias>,
    pub comment: Option<String>,
}

/// Keyed by its id, which is also that of the native table that holds its rows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MaterializedView {
    pub id: u64,
    pub name: TableName,
    pub query: Arc<StoredQuery>,
    pub columns: Vec<ColumnAlias>,
    pub comment: Option<String>,
    pub partition_by: Vec<String>,
    pub hash_by: Vec<String>,
    pub buckets: Option<u32>,
    pub order_by: Vec<String>,
    pub deferred: bool,
    pub schedule: Schedule,
    pub scheduled_since: DateTime<Utc>,
    pub properties: Properties,
    pub inactive_reason: Option<String>,
    /// Why no query can be matched to it, as found when it was created.
    pub unmatchable_reason: Option<String>,
    pub creator: String,
    /// Why the last refresh could not bind its query to the stored columns. The first that can clears it.
    #[serde(default)]
    pub broken_reason: Option<String>,
    /// Which partitions its rows were limited to.
    #[serde(default)]
    pub retention: Option<Retention>,
    /// If it is deferred and follows commits: a digest of what it read at its creation.
    #[serde(default)]
    pub deferred_past: Option<String>,
    /// The advisor made it, and has yet to decide that it stays. After a crash it goes.
    #[serde(default)]
    pub is_provisional: bool,
    #[serde(default)]
    pub rollup: Option<Rollup>,
}

/// What a view's rows were built from. Keyed by the view's id, and committed with the rows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Build {
    pub tables: Vec<TableName>,
    /// For each partition key, or for `*` if files could not be told apart by partition, a digest of its files.
    pub digests: BTreeMap<String, String>,
    /// When the versions that it read were current, if it then had every partition.
    pub current_at: Option<DateTime<Utc>>,
    pub mode: RefreshMode,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefreshMode {
    Full,
    ChangedPartitions,
    Incremental,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RefreshRequest {
    pub partitions: PartitionChoice,
    pub force: bool,
    pub is_scheduled: bool,
}

/// Keyed by the view's id and then by age.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskRun {
    pub query_id: String,
    pub view_id: u64,
    pub is_scheduled: bool,
    pub force: bool,
    pub range: Option<(String, String)>,
    pub state: RunState,
    pub created: DateTime<Utc>,
    pub started: Option<DateTime<Utc>>,
    pub finished: Option<DateTime<Utc>>,
    pub error: Option<String>,
    /// It failed, and was not cancelled.
    #[serde(default)]
    pub may_be_retried: bool,
    /// `None` if nothing had changed.
    pub mode: Option<RefreshMode>,
    /// Why it took that mode.
    #[serde(default)]
    pub reason: Option<String>,
    pub view_partitions: Vec<String>,
    /// The partitions of each base table in which files were added or removed.
    pub base_partitions: BTreeMap<String, Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Pending,
    Running,
    Success,
    Failed,
}

impl Record for Database {
    const KIND: &'static str = "database";
}

impl Record for Object {
    const KIND: &'static str = "object";
}

impl Record for MaterializedView {
    const KIND: &'static str = "materialized_view";
}

impl Record for Build {
    const KIND: &'static str = "build";
}

impl Record for TaskRun {
    const KIND: &'static str = "task_run";
    const IS_HISTORY: bool = true;
}

impl Database {
    /// The volume of a new table or view that names none.
    pub fn volume(snapshot: &Snapshot, name: &str) -> Result<String> {
        let own = snapshot.get::<Self>(name)?.and_then(|database| database.storage_volume.clone());
        own.map_or_else(|| StorageVolume::default_name(snapshot), Ok)
    }

    pub fn save(&self, transaction: &mut Transaction, name: &str) -> Result<()> {
        if let Some(volume) = &self.storage_volume {
            StorageVolume::usable(&transaction.snapshot(), volume, &[])?.require(transaction);
        }
        transaction.put(name, self)
    }

    pub fn names(snapshot: &Snapshot) -> Result<Vec<String>> {
        Ok(snapshot.list::<Self>("")?.into_iter().map(|(name, _)| name.to_owned()).collect())
    }

    pub fn require(snapshot: &Snapshot, name: &str) -> Result<()> {
        if snapshot.get::<Self>(name)?.is_some() {
            return Ok(());
        }
        let nearest = did_you_mean(name, Self::names(snapshot)?);
        let advice =
            if nearest.is_empty() { "; make it with CREATE DATABASE, or name its catalog".to_owned() } else { nearest };
        Err(Error::new(ErrorKind::UnknownDatabase, format!("unknown database `{name}` in {DEFAULT_CATALOG}{advice}")))
    }
}

impl Object {
    /// The separator is a control character, which no name may hold.
    pub fn key(database: &str, name: &str) -> String {
        format!("{database}\u{1f}{name}")
    }

    pub fn split_key(key: &str) -> Option<(&str, &str)> {
        key.split_once('\u{1f}')
    }

    pub fn find(snapshot: &Snapshot, name: &TableName) -> Result<Option<Arc<Self>>> {
        if name.catalog == DEFAULT_CATALOG { snapshot.get(&Self::key(&name.database, &name.table)) } else { Ok(None) }
    }

    pub fn require(snapshot: &Snapshot, name: &TableName) -> Result<Arc<Self>> {
        if let Some(object) = Self::find(snapshot, name)? {
            return Ok(object);
        }
        let advice = if name.catalog == DEFAULT_CATALOG {
            Database::require(snapshot, &name.database)?;
            let nearest =
                did_you_mean(&name.table, Self::list(snapshot, &name.database)?.iter().map(|object| &object.0));
            if nearest.is_empty() { "; SHOW TABLES lists what there is".to_owned() } else { nearest }
        } else {
            format!("; views live in {DEFAULT_CATALOG}, so name one as {DEFAULT_CATALOG}.database.{}", name.table)
        };
        Err(Error::new(ErrorKind::UnknownTable, format!("unknown table or view `{name}`{advice}")))
    }

    /// Gives it `name`, which must be free unless it `replaces` what is there.
    pub fn claim(&self, transaction: &mut Transaction, name: &TableName, replaces: bool) -> Result<()> {
        crate::ddl::claim(transaction, name, self, replaces)
    }

    pub fn release(transaction: &mut Transaction, name: &TableName) {
        transaction.delete::<Self>(&Self::key(&name.database, &name.table));
    }

    pub fn list(snapshot: &Snapshot, database: &str) -> Result<Vec<(String, Arc<Self>)>> {
        let prefix = Self::key(database, "");
        Ok(snapshot
            .list::<Self>(&prefix)?
            .into_iter()
            .map(|(key, object)| (key[prefix.len()..].to_owned(), object))
            .filter(|(name, _)| !name.starts_with(TableName::HIDDEN_MARK))
            .collect())
    }
}

impl MaterializedView {
    /// Its id is given when it is stored.
    pub(crate) fn new(name: &TableName, statement: CreateMaterializedView, query: StoredQuery, creator: &str) -> Self {
        Self {
            id: 0,
            name: name.clone(),
            query: Arc::new(query),
            columns: statement.columns,
            comment: statement.comment,
            partition_by: statement.partition_by,
            hash_by: statement.hash_by,
            buckets: statement.buckets,
            order_by: statement.order_by,
            deferred: statement.deferred,
            schedule: statement.schedule,
            scheduled_since: Utc::now(),
            properties: statement.properties,
            inactive_reason: None,
            unmatchable_reason: None,
            creator: creator.to_owned(),
            broken_reason: None,
            retention: None,
            deferred_past: None,
            is_provisional: false,
            rollup: None,
        }
    }

    pub fn named(snapshot: &Snapshot, name: &TableName) -> Result<Arc<Self>> {
        match Object::require(snapshot, name)?.as_ref() {
            Object::Materialized(id) => Self::get(snapshot, *id),
            Object::View(_) => Err(Error::invalid(format!("`{name}` is a logical view, not a materialized one"))),
            Object::Table(_) => Err(Error::invalid(format!("`{name}` is a table, not a materialized view"))),
        }
    }

    pub fn get(snapshot: &Snapshot, id: u64) -> Result<Arc<Self>> {
        snapshot
            .get(&id.to_string())?
            .ok_or_else(|| Error::new(ErrorKind::UnknownTable, "the materialized view was dropped"))
    }

    /// By name.
    pub fn all(snapshot: &Snapshot) -> Result<Vec<Arc<Self>>> {
        let mut views: Vec<_> = snapshot.list::<Self>("")?.into_iter().map(|(_, view)| view).collect();
        views.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(views)
    }

    /// Set by ALTER, or because a table or column that it reads is gone. It is active again once that is back.
    pub fn why_inactive(&self, snapshot: &Snapshot) -> Result<Option<String>> {
        let inputs = self.query.tables()?;
        let is_gone =
            |name: &&TableName| name.catalog == DEFAULT_CATALOG && matches!(Object::find(snapshot, name), Ok(None));
        Ok(self
            .inactive_reason
            .clone()
            .or(inputs.iter().find(is_gone).map(|name| format!("it reads `{name}`, which no longer exists")))
            .or(self.broken_reason.clone()))
    }

    /// The materialized views that it reads, however indirectly, each after those that it reads itself.
    pub(crate) fn inputs(&self, snapshot: &Snapshot) -> Result<Vec<Arc<Self>>> {
        enum Step {
            Enter(TableName),
            Leave(Arc<MaterializedView>),
        }
        let (mut inputs, mut seen) = (Vec::new(), HashSet::from([self.name.clone()]));
        let mut steps = Vec::from_iter(self.query.tables()?.into_iter().map(Step::Enter));
        while let Some(step) = steps.pop() {
            let query = match step {
                Step::Leave(view) => {
                    inputs.push(view);
                    continue;
                }
                Step::Enter(name) => match Object::find(snapshot, &name)?.filter(|_| seen.insert(name)).as_deref() {
                    None | Some(Object::Table(_)) => continue,
                    Some(Object::View(view)) => Arc::clone(&view.query),
                    Some(Object::Materialized(id)) => {
                        let view = Self::get(snapshot, *id)?;
                        steps.push(Step::Leave(Arc::clone(&view)));
                        Arc::clone(&view.query)
                    }
                },
            };
            steps.extend(query.tables()?.into_iter().map(Step::Enter));
        }
        Ok(inputs)
    }

    /// Whether it may get other columns. Nobody reads a rollup's stored ones by name.
    pub(crate) fn may_be_reshaped(&self, request: &RefreshRequest) -> bool {
        request.force || self.rollup.is_some()
    }

    pub(crate) fn key(&self) -> String {
        self.id.to_string()
    }

    pub fn build(&self, snapshot: &Snapshot) -> Result<Option<Arc<Build>>> {
        snapshot.get(&self.key())
    }

    /// Its rows, and its bytes on disk.
    pub fn size(&self, snapshot: &Snapshot) -> Result<(u64, u64)> {
        let partitions = NativeTable::get(snapshot, self.id)?.partitions(snapshot)?;
        let segments = partitions.iter().flat_map(|(_, partition)| &partition.segments);
        let rows = partitions.iter().map(|(_, partition)| partition.rows()).sum();
        Ok((rows, segments.map(|segment| segment.bytes + segment.index_bytes).sum()))
    }

    /// Oldest first.
    pub fn runs(&self, snapshot: &Snapshot) -> Result<Vec<Arc<TaskRun>>> {
        Ok(snapshot.list(&TaskRun::key_prefix(self.id))?.into_iter().map(|(_, run)| run).collect())
    }
}

impl TaskRun {
    pub(crate) fn key_prefix(view_id: u64) -> String {
        format!("{view_id}/")
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.state, RunState::Success | RunState::Failed)
    }
}

impl RefreshMode {
    /// As StarRocks spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "FULL",
            Self::ChangedPartitions => "PCT",
            Self::Incremental => "INCREMENTAL",
        }
    }
}

impl RefreshRequest {
    pub fn changed() -> Self {
        Self { partitions: PartitionChoice::All, force: false, is_scheduled: false }
    }

    pub(crate) fn scheduled() -> Self {
        Self { is_scheduled: true, ..Self::changed() }
    }
}
