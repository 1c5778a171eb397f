//! Runs every `.slt` file under `tests/slt`, each on an instance of its own: alone, and with three workers that get every scan.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use hydrofoil_conf::{Config, Error};
use hydrofoil_session::Outcome;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Record, Runner};

use crate::harness::{Harness, block_on, read};

static TASKS_OF_IDLEST_WORKERS: AtomicU64 = AtomicU64::new(0);

#[async_trait]
impl AsyncDB for Harness {
    type Error = Error;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Error> {
        let outcome = self.session.execute(sql).await?;
        let changed_rows = if let Outcome::Changed(rows) = outcome { rows } else { 0 };
        let Some((columns, mut rows)) = read(outcome, sql).await? else {
            return Ok(DBOutput::StatementComplete(changed_rows));
        };
        rows.iter_mut().flatten().filter(|value| value.is_empty()).for_each(|value| "(empty)".clone_into(value));
        Ok(DBOutput::Rows { types: vec![DefaultColumnType::Any; columns.len()], rows })
    }

    async fn shutdown(&mut self) {
        TASKS_OF_IDLEST_WORKERS.fetch_add(self.finished_tasks().await.into_iter().min().unwrap_or(0), Relaxed);
    }
}

#[test]
fn sql_meanings() {
    run_folder("sql", Harness::new);
}

#[test]
fn answers_of_trino_and_mysql() {
    run_folder("dialects", Harness::new);
}

#[test]
fn statements() {
    run_folder("statements", Harness::with_tpch);
}

#[test]
fn native_tables() {
    run_folder("tables", Harness::new);
}

#[test]
fn the_same_on_three_workers() {
    for folder in ["sql", "tables"] {
        run_folder(folder, || async { Harness::new().await.with_workers(3, 0, &Config::default()).await });
    }
    run_folder("statements", || async { Harness::with_tpch().await.with_workers(3, 1000, &Config::default()).await });
    assert!(TASKS_OF_IDLEST_WORKERS.load(Relaxed) > 100, "{TASKS_OF_IDLEST_WORKERS:?}");
}

/// Reports every record that fails, not only the first.
fn run_folder<F: Future<Output = Harness> + Send + 'static>(folder: &str, connect: fn() -> F) {
    let files = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/slt").join(folder)).unwrap();
    let files: Vec<Vec<Record<DefaultColumnType>>> =
        files.map(|file| sqllogictest::parse_file(file.unwrap().path()).unwrap()).collect();
    assert!(!files.is_empty());
    let failures = block_on(async move {
        let mut failures = Vec::new();
        for records in files {
            let mut runner = Runner::new(move || async move { Ok(connect().await) });
            for record in records {
                failures.extend(runner.run_async(record).await.err().map(|failure| failure.to_string()));
            }
            runner.shutdown_async().await;
        }
        failures
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
