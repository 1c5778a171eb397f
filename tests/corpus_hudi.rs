//! Hudi tables that Spark wrote for the tests of hudi-rs and Impala, from the folder that `HYDROFOIL_CORPUS` names.
//!
//! The answers are those of the corpus's README.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Harness, block_on};

const PEOPLE: &str = "SELECT id, name, isActive FROM";
const FOUR_PEOPLE: &str = "1 Alice 0, 2 Bob 0, 3 Carol 1, 4 Diana 1";
const COUNT: &str = "SELECT count(*) FROM";
const FARES: &str = "SELECT count(*), CAST(sum(fare) AS DECIMAL(9, 2)) FROM";
const AMOUNTS: &str = "SELECT count(*), CAST(sum(amount) AS DECIMAL(9, 2)) FROM";

/// The table, the query, its answer, and its read-optimized answer where that differs.
const TABLES: [(&str, &str, &str, Option<&str>); 17] = [
    ("cow_v6_empty", COUNT, "0", None),
    ("cow_v6_nonpartitioned", PEOPLE, FOUR_PEOPLE, None),
    ("cow_v6_complexkeygen_hivestyle", PEOPLE, FOUR_PEOPLE, None),
    ("cow_v6_timebasedkeygen_nonhivestyle", PEOPLE, FOUR_PEOPLE, None),
    ("cow_v6_simplekeygen_nonhivestyle_overwritetable", PEOPLE, "4 Diana 0", None),
    ("cow_v8_simplekeygen_nonhivestyle", PEOPLE, FOUR_PEOPLE, None),
    ("cow_v8_simplekeygen_hivestyle_no_metafields", PEOPLE, FOUR_PEOPLE, None),
    ("cow_v9_txns_simple_meta", AMOUNTS, "12 22538.73", None),
    ("cow_v9_timebasedkeygen_epochmillis", AMOUNTS, "6 6789.99", None),
    ("mor_v6_trips_8i1u", FARES, "8 301.76", Some("8 310.66")),
    ("mor_v6_trips_8i3d", FARES, "5 229.96", Some("8 310.66")),
    ("mor_v8_trips_8i3u1d", FARES, "6 196.16", Some("6 239.56")),
    ("mor_v6_simplekeygen_nonhivestyle", PEOPLE, FOUR_PEOPLE, Some("1 Alice 1, 2 Bob 0, 3 Carol 1, 4 Diana 1")),
    ("mor_v6_nonpartitioned_rollback", "SELECT id, isActive FROM", "1 1, 2 1, 3 1", Some("1 1, 2 0, 3 1")),
    ("mor_v9_timebasedkeygen_nonhivestyle", AMOUNTS, "6 17220.25", Some("7 17260.99")),
    ("mor_v9_txns_simple_nometa", AMOUNTS, "12 22538.73", None),
    ("hudi_parquet", COUNT, "100", None),
];

/// `None`, after saying so, if there is no corpus.
fn archives() -> Option<Vec<PathBuf>> {
    let Some(corpus) = std::env::var_os("HYDROFOIL_CORPUS") else {
        eprintln!("skipped: HYDROFOIL_CORPUS does not name the corpus");
        return None;
    };
    Some(fs::read_dir(Path::new(&corpus).join("hudi")).unwrap().map(|entry| entry.unwrap().path()).collect())
}

fn table_name(archive: &Path) -> &str {
    archive.file_prefix().and_then(OsStr::to_str).unwrap()
}

fn unpack(harness: &Harness, archive: &Path) {
    let scratch = harness.directory.path().join(table_name(archive));
    let module = if archive.extension() == Some("zip".as_ref()) { "zipfile" } else { "tarfile" };
    assert!(Command::new("python3").args(["-m", module, "-e"]).args([archive, &scratch]).status().unwrap().success());
    let mut folders = fs::read_dir(scratch).unwrap().map(|entry| entry.unwrap().path());
    let table = folders.find(|folder| folder.join(".hoodie").is_dir() && !folder.ends_with("__MACOSX")).unwrap();
    fs::rename(table, harness.lake_path(table_name(archive))).unwrap();
}

async fn answer(harness: &mut Harness, sql: &str) -> String {
    harness.answer(sql).await.1.iter().map(|row| row.join(" ")).collect::<Vec<_>>().join(", ")
}

#[test]
fn every_table_gives_its_writers_answer() {
    check_every_table(0);
}

#[test]
fn every_table_gives_it_on_workers() {
    check_every_table(2);
}

fn check_every_table(workers: usize) {
    let Some(archives) = archives() else { return };
    assert_eq!(archives.len(), TABLES.len());
    block_on(async move {
        let mut harness = Harness::with_own_lake().await.with_all_scans_on(workers).await;
        archives.iter().for_each(|archive| unpack(&harness, archive));
        for (table, query, snapshot, read_optimized) in TABLES {
            for (view, expected) in [("", snapshot), ("_ro", read_optimized.unwrap_or(snapshot))] {
                assert_eq!(answer(&mut harness, &format!("{query} {table}{view}")).await, expected, "{table}{view}");
            }
            let rows = harness.rows(&format!("SELECT * FROM {table}")).await.len();
            assert_eq!(answer(&mut harness, &format!("{COUNT} {table}")).await, rows.to_string(), "{table}");
        }
        assert!(harness.finished_tasks().await.iter().all(|tasks| *tasks > 0));
    });
}

#[test]
fn filters_see_merged_rows_and_prune_only_plain_partitions() {
    let Some(archives) = archives() else { return };
    block_on(async move {
        let mut harness = Harness::with_own_lake().await;
        let (merged, formatted) = ("mor_v6_simplekeygen_nonhivestyle", "cow_v6_timebasedkeygen_nonhivestyle");
        for archive in archives.iter().filter(|archive| [merged, formatted].contains(&table_name(archive))) {
            unpack(&harness, archive);
        }
        for (table, condition, ids, files) in [
            (merged, "isActive", "3, 4", 3),
            (merged, "NOT isActive AND byteField = 10", "1", 1),
            (formatted, "ts_str LIKE '2023-04-01T%'", "1", 4),
        ] {
            let query = format!("SELECT id FROM {table} WHERE {condition}");
            assert_eq!(answer(&mut harness, &query).await, ids, "{query}");
            let plan = answer(&mut harness, &format!("EXPLAIN {query}")).await;
            assert!(plan.contains(&format!("files={files},")), "{plan}");
        }
    });
}
