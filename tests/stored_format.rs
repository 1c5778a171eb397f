//! Stored data: a data directory of each format version opens whole, and the parts of the format that no statement
//! writes are honoured.

use std::path::Path;
use std::process::Command;

use hydrofoil_storage::{Partition, Storage, StorageVolume};
use roaring::RoaringBitmap;
use tempfile::TempDir;

use crate::harness::{Harness, block_on};

fn copy_of(version: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(version);
    assert!(Command::new("cp").arg("-R").arg(stored).arg(directory.path().join("data")).status().unwrap().success());
    directory
}

/// The answers follow from `stored/v1.sql`.
#[test]
fn format_1_opens_whole() {
    block_on(async {
        let mut harness = Harness::open(copy_of("v1")).await;
        assert!(harness.instance.root_has_password());
        assert_eq!(harness.rows("SHOW CATALOGS LIKE 'lake'").await, [["lake", "Unified", "empty"]]);
        harness.rows("USE db").await;
        assert_eq!(harness.rows("SELECT sum(d) FROM digits").await, [["45"]]);
        assert_eq!(
            harness.answer_without_views("SELECT count(*), sum(n) FROM numbers").await.1,
            [["5000", "12497500"]]
        );
        // Each is found through the bucket hash and the sparse index.
        for n in (0..5000).step_by(333) {
            assert_eq!(harness.rows(&format!("SELECT n FROM numbers WHERE n = {n}")).await, [[n.to_string()]]);
        }

        let types = [
            "1",
            "-8",
            "9223372036854775807",
            "0.5",
            "-12345678901234567890.123",
            "héllo",
            "0001-01-01",
            "9999-12-31 23:59:59.999999",
            "1970-01-01 09:00:00",
        ];
        assert_eq!(harness.rows("SELECT * FROM types").await, [types]);
        harness.rows("REFRESH MATERIALIZED VIEW types FORCE WITH SYNC MODE").await;
        assert_eq!(harness.rows("SELECT * FROM types").await, [types]);

        assert_eq!(harness.rows("SELECT mean FROM means WHERE parity = 0 ORDER BY 1").await, [["1249.5"], ["3750"]]);
        assert_eq!(harness.rows("SELECT count(*) FROM means WHERE parity IS NULL").await, [["2"]]);
        // It is still fresh where it was moved to, and its hidden sums and counts still roll up.
        assert!(
            harness
                .rows("TRACE REASON MV SELECT avg(n) FROM numbers")
                .await
                .contains(&vec!["db.means: used".to_owned()])
        );
        assert_eq!(harness.rows("SELECT avg(n) FROM numbers").await, [["2499.5"]]);
        let listed = harness.rows("SELECT REFRESH_POLICY, LAST_REFRESH_STATE FROM information_schema.materialized_views WHERE TABLE_NAME = 'means'").await;
        assert_eq!(listed, [["ASYNC CRON \"0 0 1 1 *\"", "SUCCESS"]]);
    });
}

#[test]
fn a_view_of_format_1_takes_deltas_after_one_full_refresh() {
    block_on(async {
        let mut harness = Harness::open(copy_of("v1")).await;
        harness.rows("USE db").await;
        harness.rows("ALTER MATERIALIZED VIEW means SET ('refresh_mode' = 'incremental')").await;
        for mode in ["FULL", "INCREMENTAL"] {
            harness.rows("REFRESH MATERIALIZED VIEW numbers FORCE WITH SYNC MODE").await;
            harness.refresh("means").await;
            assert_eq!(harness.last_refresh("means").await.0, mode);
            assert_eq!(
                harness.rows("SELECT mean FROM means WHERE parity = 0 ORDER BY 1").await,
                [["1249.5"], ["3750"]]
            );
        }
    });
}

/// The id of `numbers`, and the key and record of its one partition.
fn numbers(storage: &Storage) -> (u64, String, Partition) {
    let snapshot = storage.metadata().snapshot();
    let partitions = snapshot.list::<Partition>("").unwrap();
    let (key, partition) = partitions.iter().find(|(_, partition)| partition.rows() == 5000).unwrap();
    (key.trim_end_matches('/').parse().unwrap(), key.to_string(), Partition::clone(partition))
}

#[test]
fn a_delete_vector_hides_rows_from_scans_and_counts() {
    block_on(async {
        let directory = copy_of("v1");
        let storage = Storage::open(&directory.path().join("data")).await.unwrap();
        let (id, key, mut partition) = numbers(&storage);
        for (position, segment) in partition.segments.iter_mut().enumerate() {
            let (path, mut bytes) = (format!("{id}/{position}.deleted"), Vec::new());
            RoaringBitmap::from_iter(1..segment.rows as u32).serialize_into(&mut bytes).unwrap();
            std::fs::write(storage.path().join("tablets").join(&path), &bytes).unwrap();
            segment.delete_vector = Some((path, bytes.len() as u64));
        }
        storage.metadata().update(|transaction| transaction.put(&key, &partition)).await.unwrap();
        drop(storage);

        // Each of the two buckets keeps its least number, and one of those is 0.
        let mut harness = Harness::open(directory).await;
        assert_eq!(harness.rows("SELECT count(*) FROM db.numbers").await, [["2"]]);
        assert_eq!(harness.rows("SELECT min(n), count(*) FROM db.numbers WHERE n < 4000").await, [["0", "2"]]);
    });
}

/// The answers follow from `stored/v2.sql`.
#[test]
fn format_2_opens_whole() {
    block_on(async {
        let mut harness = Harness::open(copy_of("v2")).await;
        harness.rows("USE db").await;
        let events = harness.answer_without_views("SELECT source, count(*), sum(n) FROM events GROUP BY 1").await;
        assert_eq!(events.1, [["new", "1", "10"], ["old", "4990", "12497455"]]);
        assert_eq!(harness.rows("SELECT n FROM events WHERE code = 28007 AND kind = 'k1'").await, [["4001"]]);
        assert_eq!(harness.rows("SELECT sum(code) FROM events WHERE kind = 'k4'").await, [["17510409"]]);

        let scalars =
            ["héllo", "2024-02-29", "1", "-12345678901234567890123", "1.500", "0.5", "9999-12-31 23:59:59.999999"];
        let query = "SELECT name, day, flag, big, exact, half, moment FROM things WHERE name IS NOT NULL";
        assert_eq!(harness.rows(query).await, [scalars]);
        let query = "SELECT document, items[1], pairs['k'], point.y FROM things WHERE day < '2024-03-01'";
        assert_eq!(harness.rows(query).await, [[r#"{"a": 1}"#, "1", "1", "y"]]);

        // Writes find the stored keys.
        harness
            .rows("INSERT INTO things (name, day, half) VALUES (NULL, '2024-03-01', 1), ('héllo', '2024-02-29', 2)")
            .await;
        assert_eq!(harness.rows("SELECT count(*), sum(half) FROM things").await, [["2", "3"]]);
        let visit = "SELECT 1, 1, n, n, NULL, to_bitmap(n), hll_hash(n) FROM numbers WHERE n IN (99, 101)";
        harness.rows(&format!("INSERT INTO visits {visit}")).await;
        let query =
            "SELECT hits, first, last, title, bitmap_count(users), hll_cardinality(sketch) FROM visits WHERE page = 1";
        assert_eq!(harness.rows(query).await, [["52", "1", "101", "title", "51", "51"]]);

        let changed = "SELECT * FROM orders WHERE id BETWEEN 1 AND 6 OR id > 4999 ORDER BY id";
        let rows = |rows: Vec<Vec<String>>| Vec::from_iter(rows.iter().map(|row| row.join(" "))).join(", ");
        assert_eq!(
            rows(harness.rows(changed).await),
            "1 100 second, 3 3 first, 4 4 first, 5 5 first, 6 6 first, 5000 0 second"
        );
        for label in ["whole", "partial"] {
            harness.instance.native_tables().prepared("db", label).unwrap().unwrap().commit(|_| Ok(())).await.unwrap();
        }
        assert_eq!(
            rows(harness.rows(changed).await),
            "1 100 second, 3 30 third, 5 50 first, 6 6 first, 5000 0 second, 6000 1 none"
        );
        harness.refresh("by_note").await;
        assert_eq!(rows(harness.answer("SELECT * FROM by_note").await.1), "first 4996, none 1, second 2, third 1");
    });
}

/// The answers follow from `stored/v2-jobs.sql`. The records of what has ended are read, and then expire by the clock.
#[test]
fn the_loads_and_tasks_of_format_2_are_read() {
    block_on(async {
        let mut harness = Harness::open(copy_of("v2-jobs")).await;
        harness.rows("USE db").await;
        assert_eq!(harness.rows("SELECT count(*), sum(id) FROM t").await, [["5", "44"]]);

        for load in harness.rows("SHOW LOAD").await {
            let label_state_and_rows = [1, 2, 7, 9].map(|column| load[column].as_str());
            assert!(
                matches!(label_state_and_rows, ["january", "FINISHED", "0", "2"] | ["broken", "CANCELLED", "1", "0"]),
                "{load:?}"
            );
        }

        let job = harness.rows("SHOW ROUTINE LOAD FOR feed").await.concat().join(" ");
        for part in ["PAUSED", r#""max_error_number":"7""#, r#""topic":"words""#, r#""loadedRows":2"#, r#"{"0":"2"}"#] {
            assert!(job.contains(part), "{job}");
        }

        let task = "SELECT `DATABASE`, DEFINITION FROM information_schema.tasks WHERE TASK_NAME = 'yearly'";
        assert_eq!(harness.rows(task).await, [["db", "DELETE FROM t WHERE id = 20"]]);
        let runs = harness.rows("SELECT TASK_NAME, STATE FROM information_schema.task_runs").await;
        assert!(runs.iter().all(|run| *run == ["once", "SUCCESS"]), "{runs:?}");
    });
}

/// The answers follow from `stored/v2-computed.sql`.
#[test]
fn computed_columns_and_temporary_partitions_of_format_2_are_read() {
    block_on(async {
        let mut harness = Harness::open(copy_of("v2-computed")).await;
        harness.rows("USE db").await;
        assert_eq!(harness.rows("SELECT * FROM t").await, [["1", "1", "2"]]);
        harness.rows("ALTER TABLE t REPLACE PARTITION (p) WITH TEMPORARY PARTITION (next)").await;
        harness.rows("INSERT INTO t (k) VALUES (3)").await;
        assert_eq!(harness.rows("SELECT * FROM t ORDER BY k").await, [["2", "2", "4"], ["3", "3", "6"]]);
    });
}

/// The answers follow from `stored/v3.sql`. The volume's folder is kept in the fixture, so its record must follow it.
#[test]
fn format_3_opens_whole() {
    block_on(async {
        let directory = copy_of("v3");
        let storage = Storage::open(&directory.path().join("data")).await.unwrap();
        let mut volume = StorageVolume::clone(&StorageVolume::all(&storage.metadata().snapshot()).unwrap()[0]);
        volume.address.location = storage.path().join("cold").display().to_string();
        storage.metadata().update(|transaction| volume.save(transaction)).await.unwrap();
        drop(storage);

        let mut harness = Harness::open(directory).await;
        harness.rows("USE db").await;
        assert_eq!(harness.rows("DESC STORAGE VOLUME cold").await[0][..3], ["cold", "LOCAL", "true"]);
        assert!(harness.rows("SHOW CREATE DATABASE db").await[0][1].contains("builtin_storage_volume"));
        harness.rows("INSERT INTO t VALUES ('2020-01-01', 2, 20)").await;
        assert_eq!(harness.rows("SELECT id, n FROM t ORDER BY id").await, [["2", "20"], ["3", "3"], ["4", "4"]]);
        let places =
            harness.rows("SELECT storage_volume FROM information_schema.partitions ORDER BY partition_name").await;
        assert_eq!(places.concat(), ["cold", "builtin_storage_volume"]);
    });
}
