//! Loads a version: one split for the current slice of each file group.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_cache::FileKey;
use hydrofoil_conf::{Error, Result};

use super::config::unmergeable;
use super::file_group::{FileGroup, GroupId, file_groups};
use super::log::{Log, committed_blocks};
use super::schema::Columns;
use super::timeline::{Commit, Timeline};
use super::{HudiSource, history, partition};
use crate::format::hive::Footer;
use crate::format::version::{ListedVersion, PastVersions, parquet_split};
use crate::format::{CONCURRENT_REQUESTS, Context};
use crate::store::{ListedFile, Location, Survey};
use crate::{EventTime, FileFormat, FileSlice, Split, TableFormat, unreadable};

/// Bootstrapping commits at this instant.
const BOOTSTRAP_INSTANT: &str = "00000000000001";

/// Besides the splits, it keeps what the next version would otherwise read again, and what leads to earlier ones.
pub struct HudiVersion {
    pub(super) listed: Arc<ListedVersion>,
    pub(super) context: Context,
    pub(super) source: HudiSource,
    pub(super) listing: Arc<[ListedFile]>,
    pub(super) commits: Commits,
    pub(super) logs: Logs,
    pub(super) columns: Columns,
    pub(super) past: PastVersions,
    event_time: Option<EventTime>,
    archived_completions: HashMap<String, String>,
}

type Commits = HashMap<FileKey, Arc<Commit>>;
type Logs = HashMap<FileKey, Arc<Log>>;
type Groups<'a> = [(GroupId<'a>, FileGroup<'a>)];

impl HudiVersion {
    pub async fn load(context: &Context, source: &HudiSource, last: Option<&Self>) -> Result<Self> {
        let (root, mut survey) = (&source.root, Survey::new(context.lake.stores.clone()));
        let schemas = survey.files(&root.join(".hoodie/.schema"), "", |name| name.ends_with(".schemacommit")).await?;
        if !schemas.is_empty() {
            return Err(unreadable("Hudi tables with schema-on-read (hoodie.schema.on.read.enable)"));
        }
        let listing = survey.tree_without(root, |name| name == ".hoodie" || name.ends_with(".crc")).await?.files;
        Self::of(context, source.clone(), listing.into(), last).await
    }

    /// What `other` has read is not read again.
    pub(super) async fn of(
        context: &Context,
        source: HudiSource,
        listing: Arc<[ListedFile]>,
        other: Option<&Self>,
    ) -> Result<Self> {
        let HudiSource { root, config, timeline, .. } = &source;
        let stores = &context.lake.stores;
        let ordering = if source.is_merged() { config.ordering()? } else { None };
        let keys = timeline.completed.values().map(|completed| completed.file.clone()).collect();
        let read_commit = |key: FileKey| async move { Commit::read(stores, &key).await };
        let commits = read_all(keys, other.map(|other| &other.commits), read_commit).await?;
        let by_instant = by_instant(timeline, &commits);
        let mut groups: Vec<_> = file_groups(timeline, &by_instant, &listing)?.into_iter().collect();
        groups.retain(|(_, group)| !group.is_replaced);

        let archived_completions = completions_in_doubt(context, &source, &groups, other).await?;
        groups.iter_mut().for_each(|(_, group)| keep_current_logs(group, &source, &archived_completions));
        let current: Vec<_> = groups.iter().map(|(_, group)| group).collect();
        let logs = read_logs(context, root, &current, other.map(|other| &other.logs)).await?;

        let columns = columns(context, &source, &commits, &groups).await?;
        // Flink names an ordering field whether or not the table has it.
        let event_time = ordering.and_then(|(name, reach)| {
            let column = Arc::new(columns.fields[columns.position(name)?].clone());
            Some(EventTime { is_in_millis: columns.in_millis.contains(column.name()), column, reach })
        });
        if let Some(EventTime { column, .. }) = event_time.as_ref().filter(|time| time.column.data_type().is_nested()) {
            return Err(unmergeable(format_args!("the nested ordering field {}", column.name())));
        }
        let mut splits = Vec::new();
        for ((folder, _), group) in &groups {
            splits.extend(split(&source, folder, group, &logs, &columns, event_time.as_ref())?);
        }
        let partitioning = config.partition_fields().into_iter().map(str::to_owned).collect();
        let info = context.info(TableFormat::Hudi, columns.fields.clone(), partitioning, &root.to_string())?;
        let listed = ListedVersion::new(context, info, splits)?;
        let (context, past) = (context.clone(), PastVersions::default());
        Ok(Self { listed, context, source, listing, commits, logs, columns, past, event_time, archived_completions })
    }

    /// A slice of any age, bound as this version's are.
    pub(super) fn split(&self, folder: &str, group: &FileGroup, logs: &Logs) -> Result<Option<Arc<Split>>> {
        split(&self.source, folder, group, logs, &self.columns, self.event_time.as_ref())
    }
}

pub fn by_instant<'a>(timeline: &'a Timeline, commits: &Commits) -> BTreeMap<&'a str, Arc<Commit>> {
    timeline.completed.iter().map(|(instant, done)| (instant.as_str(), commits[&done.file].clone())).collect()
}

pub async fn read_logs(
    context: &Context,
    root: &Location,
    groups: &[&FileGroup<'_>],
    known: Option<&Logs>,
) -> Result<Logs> {
    let keys = groups.iter().flat_map(|group| &group.logs).map(|log| log.key(root).cloned()).collect::<Result<_>>()?;
    let read_log = |key: FileKey| async move { Log::read(&*context.lake.stores, &key).await.map(Arc::new) };
    read_all(keys, known, read_log).await
}

async fn read_all<T, F: Future<Output = Result<Arc<T>>>>(
    keys: Vec<FileKey>,
    known: Option<&HashMap<FileKey, Arc<T>>>,
    read: impl Fn(FileKey) -> F,
) -> Result<HashMap<FileKey, Arc<T>>> {
    let read = &read;
    let entry = |key: FileKey| async move {
        let value = match known.and_then(|known| known.get(&key)) {
            Some(value) => value.clone(),
            None => read(key.clone()).await?,
        };
        Ok((key, value))
    };
    stream::iter(keys).map(entry).buffered(CONCURRENT_REQUESTS).try_collect().await
}

/// When the archived writes completed whose logs were begun before their group's base file.
pub async fn completions_in_doubt(
    context: &Context,
    source: &HudiSource,
    groups: &Groups<'_>,
    last: Option<&HudiVersion>,
) -> Result<HashMap<String, String>> {
    if !source.is_merged() || !source.config.has_completion_times() {
        return Ok(HashMap::new());
    }
    let (mut known, mut unknown) = (HashMap::new(), BTreeSet::new());
    let is_archived =
        |instant| source.timeline.is_committed(instant) && !source.timeline.completed.contains_key(instant);
    for (_, group) in groups {
        let Some(base) = group.base() else { continue };
        for log in group.logs.iter().filter(|log| log.instant < base.instant && is_archived(log.instant)) {
            match last.and_then(|last| last.archived_completions.get(log.instant)) {
                Some(time) => drop(known.insert(log.instant.to_owned(), time.clone())),
                None => drop(unknown.insert(log.instant.to_owned())),
            }
        }
    }
    known.extend(history::completion_times(context, &source.root, &unknown).await?);
    Ok(known)
}

/// Drops the logs that the base file already holds. Those of a compaction that is still pending stay.
pub fn keep_current_logs(group: &mut FileGroup, source: &HudiSource, archived_completions: &HashMap<String, String>) {
    if !source.is_merged() {
        return group.logs.clear();
    }
    let base = group.base().map_or("", |base| base.instant);
    group.logs.retain(|log| {
        if !source.config.has_completion_times() {
            return log.instant >= base;
        }
        // A compaction takes the writes that had completed when it was planned.
        let completion = source.timeline.completion(log.instant, archived_completions);
        source.timeline.is_committed(log.instant) && completion >= base
    });
}

async fn columns(context: &Context, source: &HudiSource, commits: &Commits, groups: &Groups<'_>) -> Result<Columns> {
    let recorded = source.timeline.completed.values().filter_map(|completed| {
        let commit = &commits[&completed.file];
        Some(((!commit.is_upkeep, &completed.completion), commit.schema.as_deref()?))
    });
    let parse = |json| Columns::parse(json, source.config.has_meta_columns());
    if let Some((_, json)) = recorded.max_by_key(|(rank, _)| *rank) {
        return parse(json);
    }
    let newest_base = groups.iter().filter_map(|(_, group)| group.base()).max_by_key(|base| base.instant);
    match (source.config.get("hoodie.table.create.schema"), newest_base) {
        (Some(json), _) => parse(json),
        (None, Some(base)) => {
            let footer = Footer::read(&*context.lake.stores, base.key(&source.root)?).await?;
            Ok(Columns { fields: footer.columns.iter().map(|field| (**field).clone()).collect(), ..Columns::default() })
        }
        (None, None) => Err(Error::invalid("no Hudi commit records its columns; write to the table first")),
    }
}

/// `None` for a group with nothing committed. A slice without committed blocks is plain Parquet.
fn split(
    source: &HudiSource,
    folder: &str,
    group: &FileGroup,
    logs: &Logs,
    columns: &Columns,
    event_time: Option<&EventTime>,
) -> Result<Option<Arc<Split>>> {
    if group.base().is_some_and(|base| base.instant == BOOTSTRAP_INSTANT) {
        return Err(unreadable("bootstrapped Hudi tables"));
    }
    let base = group.base().map(|base| base.key(&source.root)).transpose()?;
    let mut own_logs = Vec::new();
    for file in &group.logs {
        let log = &*logs[file.key(&source.root)?];
        file.writes.iter().try_for_each(|(instant, bytes)| log.require_write(instant, *bytes))?;
        own_logs.push(log);
    }
    let (blocks, has_positions) = committed_blocks(&own_logs, &source.timeline)?;
    let Some(file) = base.or(blocks.first().map(|block| &block.file)) else { return Ok(None) };
    let constants = partition::constants(&source.config, columns, folder);
    let mut split = Split { partition: folder.into(), constants, ..parquet_split(file.clone()) };
    if !blocks.is_empty() {
        let (event_time, defaulted) = (event_time.cloned(), columns.defaulted.clone());
        let slice = FileSlice { has_base: base.is_some(), blocks, event_time, has_positions, defaulted };
        split.format = FileFormat::HudiSlice(Arc::new(slice));
    }
    Ok(Some(Arc::new(split)))
}
