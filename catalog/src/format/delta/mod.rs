//! Delta Lake. The kernel replays the log; this turns its live files into splits.

mod changes;
mod confined;
mod executor;
mod past;
mod schema;
mod statistics;
mod vector;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::concat_batches;
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel::scan::state::ScanFile;
use delta_kernel::scan::{ScanMetadata, StatsOptions};
use delta_kernel::{Engine, EngineData, KernelError, KernelResult, Snapshot, SnapshotRef};
use delta_kernel_default_engine::DefaultEngineBuilder;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_conf::{Error, Result};

use self::schema::Columns;
use super::types;
use super::version::{ListedVersion, PastVersions, parquet_split};
use super::{Context, damaged};
use crate::store::{Location, Survey, percent_decode};
use crate::{ColumnBinding, Split, TableFormat, TableInfo, blocking, unreadable};

const VERSION_DIGITS: usize = 20;

#[derive(Clone)]
pub struct DeltaLog {
    pub root: Location,
    version: u64,
    newest_commit: FileKey,
    /// The commit that was newest at the last probe, if it is still there. If not, the table may be a new one.
    continues: Option<FileKey>,
}

pub struct DeltaVersion {
    listed: Arc<ListedVersion>,
    context: Context,
    log: DeltaLog,
    past: PastVersions,
    snapshot: SnapshotRef,
    physical_names: Vec<String>,
    binding: ColumnBinding,
    /// The live files in the kernel's own form, which spares it the older commits next time.
    live_files: Option<RecordBatch>,
}

impl DeltaLog {
    /// Lists the log from the commit last seen. `None` if `root` has no commit.
    pub async fn find(root: &Location, last: Option<&Self>, survey: &mut Survey) -> Result<Option<Self>> {
        let folder = root.join("_delta_log");
        let is_commit = |name: &str| commit_version(name).is_some();
        let after = last.map(|last| format!("{:0VERSION_DIGITS$}", last.version)).unwrap_or_default();
        let mut commits = survey.files(&folder, &after, is_commit).await?;
        if commits.is_empty() && last.is_some() {
            commits = survey.files(&folder, "", is_commit).await?;
        }
        let numbered = commits.iter().filter_map(|commit| Some((commit_version(&commit.name)?, commit)));
        let Some((version, newest)) = numbered.max_by_key(|(version, _)| *version) else { return Ok(None) };
        survey.watch(newest);
        let continues =
            last.map(|last| &last.newest_commit).filter(|key| commits.iter().any(|commit| commit.key == **key));
        Ok(Some(Self { root: root.clone(), version, newest_commit: newest.key.clone(), continues: continues.cloned() }))
    }
}

impl PartialEq for DeltaLog {
    fn eq(&self, other: &Self) -> bool {
        self.newest_commit == other.newest_commit
    }
}

impl DeltaVersion {
    pub async fn load(context: &Context, log: &DeltaLog, last: Option<Arc<Self>>) -> Result<Self> {
        let last = last.filter(|last| log.continues.as_ref() == Some(&last.log.newest_commit));
        Replay::run(context, log, move |replay| replay.load(replay.log.version, last.as_deref())).await
    }
}

struct Replay<'a> {
    context: &'a Context,
    log: &'a DeltaLog,
    engine: &'a dyn Engine,
}

impl Replay<'_> {
    async fn run<T: Send + 'static>(
        context: &Context,
        log: &DeltaLog,
        work: impl FnOnce(Replay) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let executor = Arc::new(executor::Executor(tokio::runtime::Handle::current()));
        let store = context.lake.stores.object_store(&log.root)?;
        let (context, log) = (context.clone(), log.clone());
        blocking(move || {
            let engine = DefaultEngineBuilder::new(store).with_task_executor(executor).build();
            let engine = confined::Confined::new(&engine, log.root.to_folder_url()?);
            work(Replay { context: &context, log: &log, engine: &engine })
        })
        .await
    }

    fn load(&self, version: u64, last: Option<&DeltaVersion>) -> Result<DeltaVersion> {
        let root = &self.log.root;
        let snapshot = match last {
            Some(last) => Snapshot::builder_from(last.snapshot.clone()).at_version(version).build(self.engine),
            None => Snapshot::builder_for(root.to_folder_url()?).at_version(version).build(self.engine),
        };
        let snapshot = snapshot.map_err(|error| self.failure(error))?;
        let configuration = snapshot.table_configuration();
        let Columns { fields, physical_names, binding } =
            Columns::new(&snapshot.schema(), configuration.column_mapping_mode())?;
        let partitioning = configuration.logical_partition_columns().to_vec();
        let info = self.context.info(TableFormat::Delta, fields, partitioning, &root.to_string())?;
        let table_id = |snapshot: &Snapshot| snapshot.table_configuration().metadata().id().to_owned();
        let last = last.filter(|last| {
            (&last.listed.info, &last.physical_names, &last.binding) == (&info, &physical_names, &binding)
                && table_id(&last.snapshot) == table_id(&snapshot)
        });
        let (files, batches) = self.live_files(&snapshot, last).map_err(|error| self.failure(error))?;
        let live_files = batches.first().map(|first| concat_batches(first.schema_ref(), &batches)).transpose()?;
        let statistics = live_files.iter().filter_map(|batch| batch.column_by_name("stats")?.as_string_opt::<i32>());
        let mut statistics = statistics.flatten();
        let known: HashMap<&FileKey, &Arc<Split>> =
            last.iter().flat_map(|last| &last.listed.splits).map(|split| (&split.file, split)).collect();
        let tag = FileTag::Immutable(table_id(&snapshot).into());
        let mut splits = Vec::new();
        for (row, file) in files.into_iter().enumerate() {
            let mut deletes = Vec::new();
            if let Some(live_files) = live_files.as_ref().filter(|_| file.dv_info.has_vector()) {
                let vector = vector::descriptor(live_files, row).map_err(|error| self.failure(error))?;
                deletes.push(self.deletes(&vector, &tag)?);
            }
            let statistics = statistics.next().flatten();
            let key = self.context.lake.stores.key(&self.locate(&file.path)?, file.size.max(0) as u64, tag.clone());
            splits.push(match known.get(&key).filter(|split| split.deletes == deletes) {
                Some(split) => Arc::clone(split),
                None => {
                    let split = split(key, &file.partition_values, statistics, &info, &physical_names)?;
                    let row_count = file.stats.as_ref().map(|stats| stats.num_records);
                    Arc::new(Split { row_count, binding: binding.clone(), deletes, ..split })
                }
            });
        }
        let listed = ListedVersion::new(self.context, last.map_or(info, |last| last.listed.info.clone()), splits)?;
        let (context, log, past) = (self.context.clone(), self.log.clone(), PastVersions::default());
        Ok(DeltaVersion { listed, context, log, past, snapshot, physical_names, binding, live_files })
    }

    /// The files, and batches with one row for each of them in the same order.
    fn live_files(
        &self,
        snapshot: &SnapshotRef,
        last: Option<&DeltaVersion>,
    ) -> KernelResult<(Vec<ScanFile>, Vec<RecordBatch>)> {
        // Only when it is asked for both forms does the kernel turn a checkpoint's struct statistics into JSON.
        let has_json = snapshot.table_properties().checkpoint_write_stats_as_json.unwrap_or(true);
        let statistics = if has_json { StatsOptions::json_only() } else { StatsOptions::all() };
        let scan = snapshot.clone().scan_builder().with_stats(statistics).build()?;
        let parts: Box<dyn Iterator<Item = KernelResult<ScanMetadata>>> = match last {
            Some(last) => {
                let known =
                    last.live_files.clone().map(|batch| Box::new(ArrowEngineData::new(batch)) as Box<dyn EngineData>);
                scan.scan_metadata_from(self.engine, last.snapshot.version(), known, None)?
            }
            None => Box::new(scan.scan_metadata(self.engine)?),
        };
        let (mut files, mut batches) = (Vec::new(), Vec::new());
        for part in parts {
            let part = part?;
            files = part.visit_scan_files(files, |files, file| files.push(file))?;
            let data = ArrowEngineData::try_from_engine_data(part.scan_files.apply_selection_vector()?)?;
            // It takes its files back only without the structs.
            let mut batch = data.record_batch().clone();
            if let Ok(column) = batch.schema().index_of("stats_parsed") {
                batch.remove_column(column);
            }
            batches.push(batch);
        }
        if batches.iter().map(RecordBatch::num_rows).sum::<usize>() != files.len() {
            return Err(KernelError::MissingData("a live file has no path".to_owned()));
        }
        Ok((files, batches))
    }

    /// `path` is a URI, and usually a relative one.
    fn locate(&self, path: &str) -> Result<Location> {
        let is_absolute = path.starts_with('/') || url::Url::parse(path).is_ok();
        let path = percent_decode(path)?;
        if is_absolute { self.log.root.follow(&path) } else { Ok(self.log.root.join(&path)) }
    }

    fn failure(&self, error: KernelError) -> Error {
        let folder = self.log.root.join("_delta_log");
        let mut causes =
            std::iter::successors(Some(&error as &(dyn std::error::Error + 'static)), |error| error.source());
        if let Some(error) = causes.find_map(|cause| cause.downcast_ref()) {
            return self.context.lake.stores.failure(&folder, error);
        }
        match error {
            KernelError::Backtraced { source, .. } => self.failure(*source),
            KernelError::ObjectStore(error) => self.context.lake.stores.failure(&folder, &error),
            KernelError::Unsupported(cause) | KernelError::MaxCatalogVersion(cause) => {
                unreadable(format_args!("some of its Delta features ({cause})"))
            }
            error => damaged(folder, "a Delta log", error),
        }
    }
}

fn split(
    key: FileKey,
    partition_values: &HashMap<String, String>,
    statistics: Option<&str>,
    info: &TableInfo,
    physical_names: &[String],
) -> Result<Split> {
    let mut split = parquet_split(key);
    let mut labels = Vec::new();
    for name in &info.partitioning {
        let column = info.schema.index_of(name)?;
        // The protocol writes NULL as a missing or empty value.
        let value = partition_values.get(&physical_names[column]).map(String::as_str).filter(|value| !value.is_empty());
        split.constants.push((column, types::partition_value(value, info.schema.field(column))?));
        labels.push(format!("{name}={}", value.unwrap_or("NULL")));
    }
    split.partition = labels.join("/").into();
    split.bounds = statistics.map(|json| statistics::bounds(json, &info.schema, physical_names)).unwrap_or_default();
    Ok(split)
}

fn commit_version(name: &str) -> Option<u64> {
    name.strip_suffix(".json").filter(|digits| digits.len() == VERSION_DIGITS)?.parse().ok()
}
