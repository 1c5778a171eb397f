//! An instance on a temporary data directory, and small lakes for it to read.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use arrow::array::{Array, RecordBatch};
use futures::TryStreamExt;
use hydrofoil_cluster::{Token, Worker, WorkerOptions};
use hydrofoil_conf::{Config, DEFAULT_WAREHOUSE, Result};
use hydrofoil_session::{Instance, Outcome, Session, text};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use tempfile::TempDir;
use tokio_util::sync::{CancellationToken, DropGuard};

pub type Table = Vec<Vec<String>>;

pub struct Harness {
    pub directory: TempDir,
    pub instance: Arc<Instance>,
    pub session: Session,
    /// Dropping it drains the workers.
    workers: Option<DropGuard>,
}

/// A number from the environment, for long runs of the random tests.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Planning recurses deeply in a debug build.
pub fn block_on<T: Send + 'static>(test: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(16 << 20).enable_all().build().unwrap();
    runtime.block_on(runtime.spawn(test)).unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
}

impl Harness {
    pub async fn new() -> Self {
        Self::open(tempfile::tempdir().unwrap()).await
    }

    pub async fn open(directory: TempDir) -> Self {
        Self::configured(directory, Config::default()).await
    }

    async fn configured(directory: TempDir, config: Config) -> Self {
        let mut config = Config { data_dir: directory.path().join("data"), ..config };
        config.cache.disk_capacity.0 = 0;
        // Other tests keep the cores busy.
        config.prioritize_view_hits = false;
        // An earlier instance in this process keeps the directory until its last task has ended.
        let start = std::time::Instant::now();
        let instance = loop {
            match Instance::open(config.clone()).await {
                Err(error) if error.message.contains("is in use") && start.elapsed().as_secs() < 30 => {
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                }
                opened => break opened.unwrap(),
            }
        };
        Self { session: instance.local_session(), instance, directory, workers: None }
    }

    /// They run in this process, and are called over sockets. Scans of at least `least_rows` go to them.
    pub async fn with_workers(mut self, count: usize, least_rows: u64, config: &Config) -> Self {
        let (token, drain) = (Token::new("a token for tests").unwrap(), CancellationToken::new());
        let coordinator = self.instance.take_workers(0, &token).await.unwrap().to_string();
        for number in 0..count {
            let mut config =
                Config { data_dir: self.directory.path().join(format!("worker{number}")), ..config.clone() };
            config.cache.disk_capacity.0 = 0;
            let (coordinators, warehouse) = (vec![coordinator.clone()], DEFAULT_WAREHOUSE.to_owned());
            let options = WorkerOptions {
                coordinators,
                warehouse,
                bind: None,
                port: 0,
                advertise: None,
                keeps_files: true,
                read_writer: hydrofoil_session::read_writer,
            };
            let (worker, drain) = (Worker::start(config, options, &token).await.unwrap(), drain.clone());
            tokio::spawn(async move {
                worker.run(&drain).await.unwrap();
                worker.close().await;
            });
        }
        self.wait_for("SHOW COMPUTE NODES", |nodes| nodes.len() == count).await;
        self.rows(&format!("SET distributed_scan_rows = {least_rows}")).await;
        Self { workers: Some(drain.drop_guard()), ..self }
    }

    /// With none, it is a single node.
    pub async fn with_all_scans_on(self, workers: usize) -> Self {
        if workers == 0 { self } else { self.with_workers(workers, 0, &Config::default()).await }
    }

    /// For each worker.
    pub async fn finished_tasks(&mut self) -> Vec<u64> {
        let (columns, nodes) = run(&mut self.session, "SHOW COMPUTE NODES").await.unwrap().unwrap();
        let column = columns.iter().position(|column| column.starts_with("FinishedTasks")).unwrap();
        nodes.iter().map(|node| node[column].parse().unwrap()).collect()
    }

    /// With TPC-H at scale 0.01 as `lake.tpch`, which is the current database, and an empty `default_catalog.db`.
    pub async fn with_tpch() -> Self {
        static WAREHOUSE: LazyLock<PathBuf> = LazyLock::new(|| {
            let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tpch");
            _ = std::fs::remove_dir_all(&directory);
            let mut demo = Command::new(env!("CARGO_BIN_EXE_hydrofoil"));
            let output =
                demo.args(["demo", "--lake-only", "--scale", "0.01", "--dir"]).arg(&directory).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            directory.join("warehouse")
        });
        let mut harness = Self::new().await;
        harness.attach(&WAREHOUSE, "tpch").await;
        harness
    }

    /// With the tables written by [`Harness::write`] as `lake.shop`, and an empty `default_catalog.db`.
    pub async fn with_own_lake() -> Self {
        Self::with_own_lake_and(Config::default()).await
    }

    pub async fn with_own_lake_and(config: Config) -> Self {
        let mut harness = Self::configured(tempfile::tempdir().unwrap(), config).await;
        let warehouse = harness.directory.path().join("lake");
        std::fs::create_dir_all(warehouse.join("shop")).unwrap();
        harness.attach(&warehouse, "shop").await;
        harness
    }

    async fn attach(&mut self, warehouse: &Path, database: &str) {
        let properties = format!(
            "'type' = 'unified', 'unified.metastore.type' = 'directory', 'warehouse' = 'file://{}'",
            warehouse.display()
        );
        self.rows(&format!("CREATE EXTERNAL CATALOG lake PROPERTIES ({properties})")).await;
        self.rows("CREATE DATABASE db").await;
        self.rows(&format!("USE lake.{database}")).await;
    }

    /// In a folder of the same name, beside the data directory.
    pub async fn create_volume(&mut self, name: &str) {
        let location = format!("file://{}/{name}", self.directory.path().display());
        self.rows(&format!("CREATE STORAGE VOLUME {name} TYPE = LOCAL LOCATIONS = ('{location}')")).await;
    }

    /// `path` starts with the table's name. Row groups are tiny, so that pruning has something to do.
    pub fn write(&self, path: &str, rows: &RecordBatch) {
        let path = self.lake_path(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let properties =
            WriterProperties::builder().set_max_row_group_row_count(Some(rows.num_rows().div_ceil(3).max(1))).build();
        let mut writer = ArrowWriter::try_new(File::create(path).unwrap(), rows.schema(), Some(properties)).unwrap();
        writer.write(rows).unwrap();
        writer.close().unwrap();
    }

    pub fn lake_path(&self, path: &str) -> PathBuf {
        self.directory.path().join("lake/shop").join(path)
    }

    /// Each value as its SQL text.
    pub async fn rows(&mut self, sql: &str) -> Table {
        run(&mut self.session, sql).await.unwrap_or_else(|error| panic!("{sql}\n{error}")).unwrap_or_default().1
    }

    /// A query's column names and types, and its rows in sorted order.
    pub async fn answer(&mut self, sql: &str) -> (Vec<String>, Table) {
        let (columns, mut rows) =
            run(&mut self.session, sql).await.unwrap_or_else(|error| panic!("{sql}\n{error}")).unwrap();
        rows.sort();
        (columns, rows)
    }

    pub async fn answer_without_views(&mut self, sql: &str) -> (Vec<String>, Table) {
        self.rows("SET enable_materialized_view_rewrite = false, enable_materialized_view_plan_cache = false").await;
        let answer = self.answer(sql).await;
        self.rows("SET enable_materialized_view_rewrite = true, enable_materialized_view_plan_cache = true").await;
        answer
    }

    /// Runs `sql` until its rows pass the test.
    pub async fn wait_for(&mut self, sql: &str, is_done: impl Fn(&Table) -> bool) {
        let start = Instant::now();
        loop {
            let rows = self.rows(sql).await;
            if is_done(&rows) {
                return;
            }
            assert!(start.elapsed() < Duration::from_secs(120), "{sql} still gives {rows:?}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    pub async fn uses_a_view(&mut self, sql: &str) -> bool {
        self.rows(&format!("EXPLAIN {sql}")).await.concat().concat().contains("MaterializedView: true")
    }

    /// `clauses` come between the view's name and its query.
    pub async fn materialize(&mut self, name: &str, clauses: &str, query: &str) {
        self.rows(&format!(
            "CREATE MATERIALIZED VIEW default_catalog.db.{name} {clauses} REFRESH DEFERRED MANUAL AS {query}"
        ))
        .await;
        self.refresh(name).await;
    }

    pub async fn refresh(&mut self, name: &str) {
        self.rows(&format!("REFRESH MATERIALIZED VIEW default_catalog.db.{name} WITH SYNC MODE")).await;
    }

    /// The mode of the view's last refresh that had something to do, and the reason for it.
    pub async fn last_refresh(&mut self, name: &str) -> (String, String) {
        let columns = "LAST_EXECUTED_REFRESH_MODE, LAST_EXECUTED_REFRESH_MODE_REASON";
        let query = format!("SELECT {columns} FROM information_schema.materialized_views WHERE TABLE_NAME = '{name}'");
        let mut row = self.rows(&query).await.remove(0);
        (row.remove(0), row.remove(0))
    }

    /// After a restart of a harness with its own lake, so with empty caches.
    pub async fn reopened(self) -> Self {
        self.reopened_with(Config::default()).await
    }

    pub async fn reopened_with(self, config: Config) -> Self {
        let Self { directory, instance, session, workers } = self;
        instance.close().await;
        drop((session, instance, workers));
        let mut harness = Self::configured(directory, config).await;
        harness.rows("USE lake.shop").await;
        harness
    }
}

/// `None` for a statement without rows.
pub async fn run(session: &mut Session, sql: &str) -> Result<Option<(Vec<String>, Table)>> {
    read(session.execute(sql).await?, sql).await
}

pub async fn read(outcome: Outcome, sql: &str) -> Result<Option<(Vec<String>, Table)>> {
    let Outcome::Rows(rows) = outcome else { return Ok(None) };
    let mut table = Table::new();
    for batch in rows.batches.try_collect::<Vec<_>>().await? {
        for (column, declared) in batch.columns().iter().zip(rows.columns.fields()) {
            assert_eq!(column.data_type(), declared.data_type(), "{sql}");
            assert!(declared.is_nullable() || column.logical_null_count() == 0, "{declared} holds NULL in {sql}");
        }
        table
            .extend((0..batch.num_rows()).map(|row| batch.columns().iter().map(|column| value(column, row)).collect()));
    }
    let columns = rows.columns.fields().iter().map(|field| format!("{} {}", field.name(), field.data_type())).collect();
    Ok(Some((columns, table)))
}

fn value(column: &dyn Array, row: usize) -> String {
    if column.logical_nulls().is_some_and(|nulls| nulls.is_null(row)) {
        return "NULL".to_owned();
    }
    let mut bytes = Vec::new();
    text::write_value(column, row, &mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}
