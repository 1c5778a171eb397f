//! Delta Lake. The kernel replays the log; this turns its live files into splits.

mod changes;
mod confined;
mod executor;
mod live;
mod past;
mod schema;
mod statistics;
mod vector;

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::BatchCoalescer;
use async_trait::async_trait;
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel::scan::{ScanMetadata, StatsOptions};
use delta_kernel::{Engine, EngineData, KernelError, KernelResult, Snapshot, SnapshotRef};
use delta_kernel_default_engine::DefaultEngineBuilder;
use hydrofoil_cache::FileKey;
use hydrofoil_conf::{AsOf, Error, Result};
use tokio::sync::OnceCell;

use self::live::{LiveFiles, Reading};
use self::schema::Columns;
use super::version::{PastVersions, version_id};
use super::{Context, damaged};
use crate::store::{Location, Survey};
use crate::{
    Changes, FileAccess, HistoryMark, Predicate, Split, TableFormat, TableInfo, TableVersion, VersionId, blocking,
    unreadable,
};

const FILES_PER_BATCH: usize = 8192;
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
    files: Arc<LiveFiles>,
    /// It takes every split, so it waits until a view needs it.
    id: OnceCell<VersionId>,
    context: Context,
    log: DeltaLog,
    past: PastVersions,
    snapshot: SnapshotRef,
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

#[async_trait]
impl TableVersion for DeltaVersion {
    fn info(&self) -> &Arc<TableInfo> {
        &self.files.reading.info
    }

    async fn id(&self) -> Result<VersionId> {
        let digest = async {
            version_id(self.info(), self.splits(&Predicate::Always).await?.iter().map(|split| split.identity()))
        };
        self.id.get_or_try_init(|| digest).await.copied()
    }

    async fn splits(&self, predicate: &Predicate) -> Result<Vec<Arc<Split>>> {
        self.files.splits(predicate).await
    }

    fn split_count(&self) -> Option<usize> {
        Some(self.files.count())
    }

    fn files(&self) -> Arc<dyn FileAccess> {
        self.context.lake.stores.clone()
    }

    async fn past(&self, as_of: &AsOf) -> Result<Arc<dyn TableVersion>> {
        self.past.get(as_of, self.load_past(as_of)).await
    }

    fn history_mark(&self) -> Option<HistoryMark> {
        Some(self.mark())
    }

    async fn changes_since(&self, earlier: &[Arc<Split>], mark: Option<&HistoryMark>) -> Result<Changes> {
        let plain = Changes::between(earlier, &self.splits(&Predicate::Always).await?);
        let Some(mark) = plain.worth_explaining(mark) else { return Ok(plain) };
        Ok(plain.without(self.compactions_since(earlier, mark).await))
    }
}

impl fmt::Debug for DeltaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at version {}", self.context.name, self.snapshot.version())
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
        let (context, table_id) = (self.context.clone(), configuration.metadata().id().into());
        let reading = Reading { context: context.clone(), root: root.clone(), info, physical_names, binding, table_id };
        let last = last.filter(|last| last.files.reading.is_same_as(&reading));
        let reading = last.map_or_else(|| Arc::new(reading), |last| last.files.reading.clone());
        let batches = self.live_files(&snapshot, last).map_err(|error| self.failure(error))?;
        let files = Arc::new(LiveFiles::new(reading, batches, last.map(|last| &*last.files))?);
        let (log, past) = (self.log.clone(), PastVersions::default());
        Ok(DeltaVersion { files, id: OnceCell::new(), context, log, past, snapshot })
    }

    fn live_files(&self, snapshot: &SnapshotRef, last: Option<&DeltaVersion>) -> KernelResult<Vec<RecordBatch>> {
        // Only when it is asked for both forms does the kernel turn a checkpoint's struct statistics into JSON.
        let has_json = snapshot.table_properties().checkpoint_write_stats_as_json.unwrap_or(true);
        let statistics = if has_json { StatsOptions::json_only() } else { StatsOptions::all() };
        let scan = snapshot.clone().scan_builder().with_stats(statistics).without_row_transforms().build()?;
        let parts: Box<dyn Iterator<Item = KernelResult<ScanMetadata>>> = match last {
            Some(last) => {
                let known = last.files.batches.clone().into_iter();
                let known = known.map(|batch| Box::new(ArrowEngineData::new(batch)) as Box<dyn EngineData>);
                scan.scan_metadata_from(self.engine, last.snapshot.version(), known, None)?
            }
            None => Box::new(scan.scan_metadata(self.engine)?),
        };
        // Each commit adds a small batch, which would otherwise stay for as long as its files.
        let mut merged: Option<BatchCoalescer> = None;
        for part in parts {
            let data = ArrowEngineData::try_from_engine_data(part?.scan_files.apply_selection_vector()?)?;
            // It takes its files back only without the structs.
            let mut batch = data.record_batch().clone();
            if let Ok(column) = batch.schema().index_of("stats_parsed") {
                batch.remove_column(column);
            }
            merged.get_or_insert_with(|| BatchCoalescer::new(batch.schema(), FILES_PER_BATCH)).push_batch(batch)?;
        }
        let Some(mut merged) = merged else { return Ok(Vec::new()) };
        merged.finish_buffered_batch()?;
        Ok(std::iter::from_fn(|| merged.next_completed_batch()).collect())
    }

    fn failure(&self, error: KernelError) -> Error {
        failure(self.context, &self.log.root, error)
    }
}

fn failure(context: &Context, root: &Location, error: KernelError) -> Error {
    let folder = root.join("_delta_log");
    let mut causes = std::iter::successors(Some(&error as &(dyn std::error::Error + 'static)), |error| error.source());
    if let Some(error) = causes.find_map(|cause| cause.downcast_ref()) {
        return context.lake.stores.failure(&folder, error);
    }
    match error {
        KernelError::Backtraced { source, .. } => failure(context, root, *source),
        KernelError::ObjectStore(error) => context.lake.stores.failure(&folder, &error),
        KernelError::Unsupported(cause) | KernelError::MaxCatalogVersion(cause) => {
            unreadable(format_args!("some of its Delta features ({cause})"))
        }
        error => damaged(folder, "a Delta log", error),
    }
}

fn commit_version(name: &str) -> Option<u64> {
    name.strip_suffix(".json").filter(|digits| digits.len() == VERSION_DIGITS)?.parse().ok()
}
