//! Which volume holds what, with folders as volumes and a clock that the tests set. Stores are in `e2e/test_volumes.py`.

use std::sync::Arc;

use arrow::array::{Int32Array, RecordBatch};
use futures::StreamExt;
use hydrofoil_conf::{DEFAULT_CATALOG, TableName};
use hydrofoil_tables::Clock;

use crate::harness::{Harness, block_on, run};

const BUILTIN: &str = "builtin_storage_volume";

/// With the volumes `fast` and `slow`, in the database `db`.
async fn with_volumes() -> Harness {
    let mut harness = Harness::new().await;
    for name in ["fast", "slow"] {
        harness.create_volume(name).await;
    }
    harness.rows("CREATE DATABASE db").await;
    harness.rows("USE db").await;
    harness
}

async fn refuses(harness: &mut Harness, sql: &str, reason: &str) {
    let message = run(&mut harness.session, sql).await.expect_err(sql).message;
    assert!(message.contains(reason), "{sql}: {message}");
}

async fn places(harness: &mut Harness, table: &str) -> Vec<String> {
    let listing = "SELECT storage_volume FROM information_schema.partitions";
    harness.rows(&format!("{listing} WHERE table_name = '{table}' ORDER BY partition_ordinal_position")).await.concat()
}

/// Counted on disk, once the garbage has gone.
async fn segments_in(harness: &Harness, volume: &str) -> usize {
    fn count(path: &std::path::Path) -> usize {
        match std::fs::read_dir(path) {
            Ok(entries) => entries.map(|entry| count(&entry.unwrap().path())).sum(),
            Err(_) => path.extension().is_some_and(|extension| extension == "parquet").into(),
        }
    }
    harness.instance.native_tables().storage.volumes().collect_garbage().await.unwrap();
    count(&harness.directory.path().join(volume))
}

#[test]
fn a_table_takes_its_own_volume_then_its_databases_then_the_default() {
    block_on(async {
        let mut harness = with_volumes().await;
        for statement in [
            "CREATE TABLE a AS SELECT 1 AS n",
            "SET fast AS DEFAULT STORAGE VOLUME",
            "CREATE TABLE b AS SELECT 1 AS n",
            "ALTER DATABASE db SET ('storage_volume' = 'slow')",
            "CREATE TABLE c AS SELECT 1 AS n",
            "CREATE TABLE d PROPERTIES ('storage_volume' = 'builtin_storage_volume') AS SELECT 1 AS n",
            "CREATE TABLE e LIKE b",
            "INSERT INTO e VALUES (1)",
            "DROP DATABASE db",
            "RECOVER DATABASE db",
            "CREATE TABLE f AS SELECT 1 AS n",
        ] {
            harness.rows(statement).await;
        }
        for (table, volume) in
            ["a", "b", "c", "d", "e", "f"].into_iter().zip([BUILTIN, "fast", "slow", BUILTIN, "fast", "slow"])
        {
            assert_eq!(places(&mut harness, table).await, [volume], "{table}");
        }
        assert_eq!((segments_in(&harness, "fast").await, segments_in(&harness, "slow").await), (2, 2));
        for statement in ["SHOW CREATE TABLE c", "SHOW CREATE DATABASE db"] {
            assert!(harness.rows(statement).await[0][1].contains(r#""storage_volume" = "slow""#), "{statement}");
        }

        // A rollup goes with its table, and a view with its database.
        harness.rows("ALTER TABLE b ADD ROLLUP r (n)").await;
        harness.materialize("m", "", "SELECT n, count(*) AS c FROM a GROUP BY n").await;
        assert_eq!((segments_in(&harness, "fast").await, segments_in(&harness, "slow").await), (3, 3));
        harness.rows("ALTER MATERIALIZED VIEW m SET ('storage_volume' = 'fast')").await;
        harness.refresh("m").await;
        assert_eq!((segments_in(&harness, "fast").await, segments_in(&harness, "slow").await), (4, 2));
        assert_eq!(harness.rows("SELECT * FROM m").await, [["1", "1"]]);
    });
}

#[test]
fn volumes_are_listed_and_altered() {
    block_on(async {
        let mut harness = with_volumes().await;
        assert_eq!(harness.rows("SHOW STORAGE VOLUMES").await.concat(), [BUILTIN, "fast", "slow"]);
        assert_eq!(harness.rows("SHOW STORAGE VOLUMES LIKE 'f%'").await, [["fast"]]);
        harness.rows("CREATE TABLE t (n INT) PROPERTIES ('storage_volume' = 'slow')").await;
        harness.rows("ALTER STORAGE VOLUME slow COMMENT 'spinning'").await;
        harness.rows("ALTER STORAGE VOLUME slow SET ('enabled' = 'false')").await;
        let location = format!("file://{}/slow", harness.directory.path().display());
        let (columns, rows) = harness.answer("DESC STORAGE VOLUME slow").await;
        let columns = Vec::from_iter(columns.iter().filter_map(|column| column.split(' ').next()));
        assert_eq!(columns, ["Name", "Type", "IsDefault", "Location", "Params", "Enabled", "Comment"]);
        assert_eq!(rows, [["slow", "LOCAL", "false", &location, "{}", "false", "spinning"]]);
        assert_eq!(harness.rows("DESCRIBE STORAGE VOLUME builtin_storage_volume").await[0][2], "true");

        // What uses a disabled volume goes on doing so.
        harness.rows("ALTER TABLE t ADD COLUMN m INT").await;
        harness.rows("INSERT INTO t VALUES (1, 2)").await;
        assert_eq!(places(&mut harness, "t").await, ["slow"]);
        for statement in [
            "CREATE TABLE u LIKE t",
            "CREATE DATABASE other PROPERTIES ('storage_volume' = 'slow')",
            "SET slow AS DEFAULT STORAGE VOLUME",
        ] {
            refuses(&mut harness, statement, "`slow` is disabled").await;
        }
        harness.rows("CREATE STORAGE VOLUME IF NOT EXISTS slow TYPE = LOCAL LOCATIONS = ('nowhere')").await;
        harness.rows("ALTER STORAGE VOLUME IF EXISTS none COMMENT = ''").await;
        harness.rows("DROP STORAGE VOLUME IF EXISTS none").await;
        assert_eq!(harness.answer("DESC STORAGE VOLUME slow").await.1, rows);
    });
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    block_on(async {
        let mut harness = with_volumes().await;
        let folder = harness.directory.path().display().to_string();
        for (clauses, reason) in [
            ("fast TYPE = LOCAL LOCATIONS = ('@/x')", "already exists"),
            ("builtin_storage_volume TYPE = LOCAL LOCATIONS = ('@/x')", "already exists"),
            ("x TYPE = AZBLOB LOCATIONS = ('azblob://a/b')", "TYPE = AZBLOB is not supported"),
            ("x TYPE = S3 LOCATIONS = ('@/x')", "is not of TYPE = S3"),
            ("x TYPE = LOCAL LOCATIONS = ('@/x', '@/y')", "several LOCATIONS"),
            ("x TYPE = LOCAL LOCATIONS = ('@/data/spill/x')", "is in the server's data directory"),
            ("x TYPE = LOCAL LOCATIONS = ('@/x/../data')", "spell it out"),
            ("x TYPE = LOCAL LOCATIONS = ('@/x') PROPERTIES ('aws.s3.region' = 'a')", "\"aws.s3.region\" is not"),
            ("x TYPE = LOCAL LOCATIONS = ('@/x') PROPERTIES ('enabled' = 'maybe')", "true or false"),
        ] {
            refuses(&mut harness, &format!("CREATE STORAGE VOLUME {}", clauses.replace('@', &folder)), reason).await;
        }
        for (properties, reason) in [
            ("'storage_volume' = 'fsat'", "unknown storage volume `fsat`"),
            ("'storage_cooldown_volume' = 'slow'", "needs \"storage_cooldown_ttl\""),
            ("'storage_cooldown_volume' = 'slow', 'storage_cooldown_ttl' = 'soon'", "a count and a unit"),
            ("'storage_cooldown_volume' = 'slow', 'storage_cooldown_ttl' = '1 DAY'", "one DATE or DATETIME column"),
            ("'storage_volume' = 'fast', 'datacache.partition_duration' = '1 DAY'", "one DATE or DATETIME column"),
        ] {
            refuses(&mut harness, &format!("CREATE TABLE t (n INT) PROPERTIES ({properties})"), reason).await;
        }
        refuses(&mut harness, "CREATE DATABASE x PROPERTIES ('quota' = '1')", "\"quota\" is not supported").await;
        refuses(&mut harness, "DROP STORAGE VOLUME builtin_storage_volume", "it is the data directory").await;
        // Scripts for StarRocks' shared-nothing clusters have these.
        let without_effect = "'storage_cooldown_ttl' = '1 DAY', 'datacache.partition_duration' = 'any'";
        harness.rows(&format!("CREATE TABLE t (n INT) PROPERTIES ({without_effect})")).await;
    });
}

#[test]
fn a_volume_in_use_cannot_be_dropped() {
    block_on(async {
        let mut harness = with_volumes().await;
        let dated = "(day DATE) PARTITION BY (day) PROPERTIES ('storage_cooldown_ttl' = '1 DAY',";
        for (uses, reason, frees) in [
            ("SET slow AS DEFAULT STORAGE VOLUME", "it is the default", "SET fast AS DEFAULT STORAGE VOLUME"),
            ("CREATE DATABASE d PROPERTIES ('storage_volume' = 'slow')", "database `d` uses it", "DROP DATABASE d"),
            (&format!("CREATE TABLE t {dated} 'storage_cooldown_volume' = 'slow')"), "db.t` uses it", "DROP TABLE t"),
            (
                "CREATE MATERIALIZED VIEW m REFRESH MANUAL PROPERTIES ('storage_volume' = 'slow') AS SELECT 1 AS n",
                "db.m` uses it",
                "DROP MATERIALIZED VIEW m",
            ),
        ] {
            harness.rows(uses).await;
            refuses(&mut harness, "DROP STORAGE VOLUME slow", reason).await;
            harness.rows(frees).await;
        }
        refuses(&mut harness, "ALTER STORAGE VOLUME fast SET ('enabled' = 'false')", "it is the default").await;

        // A view's next delta starts from the segments that have moved.
        harness.rows("CREATE TABLE t PROPERTIES ('storage_volume' = 'slow') AS SELECT 1 AS n").await;
        harness.materialize("m", "", "SELECT n, count(*) AS c FROM t GROUP BY n").await;
        harness.rows("ALTER TABLE t SET ('storage_volume' = 'fast')").await;
        harness.rows("ALTER TABLE t COMPACT").await;
        refuses(&mut harness, "DROP STORAGE VOLUME slow", "db.t` still has files there").await;
        harness.refresh("m").await;
        harness.instance.native_tables().tidy().await.unwrap();
        harness.rows("DROP STORAGE VOLUME slow").await;
        assert_eq!(harness.rows("SELECT * FROM t").await, [["1"]]);

        harness.rows("SET builtin_storage_volume AS DEFAULT STORAGE VOLUME").await;
        harness.rows("DROP DATABASE db").await;
        refuses(&mut harness, "DROP STORAGE VOLUME fast", "a table of a dropped database").await;
    });
}

#[test]
fn a_write_cannot_commit_files_to_a_volume_that_was_dropped_meanwhile() {
    block_on(async {
        let mut harness = with_volumes().await;
        harness.rows("CREATE TABLE t (n INT) PROPERTIES ('storage_volume' = 'slow')").await;
        let tables = Arc::clone(harness.instance.native_tables());
        let table = tables.find(&TableName::new(DEFAULT_CATALOG, "db", "t")).unwrap();
        let rows = RecordBatch::try_new(table.definition.schema(), vec![Arc::new(Int32Array::from(vec![1]))]).unwrap();
        let mut write = tables.begin("db", None).await.unwrap();
        write.add(&table, futures::stream::iter([Ok(rows)]).boxed(), Default::default()).await.unwrap();

        harness.rows("ALTER TABLE t SET ('storage_volume' = 'fast')").await;
        harness.rows("DROP STORAGE VOLUME slow").await;
        assert_eq!(segments_in(&harness, "slow").await, 1);
        assert!(write.commit(|_| Ok(())).await.unwrap_err().message.contains("was dropped meanwhile"));
        assert_eq!(harness.rows("SELECT count(*) FROM t").await, [["0"]]);
        assert_eq!(segments_in(&harness, "slow").await, 0);
    });
}

#[test]
fn a_partition_cools_once_all_of_it_is_old_enough() {
    let by_range = "RANGE (at) (START ('2300-01-01') END ('2300-03-01') EVERY (INTERVAL 1 MONTH))";
    block_on(async move {
        let mut harness = with_volumes().await;
        let tiers = "'storage_volume' = 'fast', 'storage_cooldown_volume' = 'slow', 'storage_cooldown_ttl' = '10 DAY'";
        for column_type in ["DATE", "DATETIME"] {
            for partitions in [by_range, "date_trunc('month', at)"] {
                let create =
                    format!("CREATE TABLE t (at {column_type}) PARTITION BY {partitions} PROPERTIES ({tiers})");
                harness.rows(&create).await;
                harness.rows("INSERT INTO t VALUES ('2300-01-01'), ('2300-02-01')").await;
                // January ends ten days before 11 February.
                for (now, january) in [("2300-02-10T23:59:59Z", "fast"), ("2300-02-11T00:00:00Z", "slow")] {
                    let clock = Clock { now: now.parse().unwrap(), zone: &Default::default() };
                    harness.instance.native_tables().expire(clock).await;
                    harness.rows("ALTER TABLE t COMPACT").await;
                    assert_eq!(places(&mut harness, "t").await, [january, "fast"], "{create} at {now}");
                }
                // Late rows go straight to the cold volume.
                harness.rows("INSERT INTO t VALUES ('2300-01-31')").await;
                assert_eq!(places(&mut harness, "t").await, ["slow", "fast"]);

                harness.rows("ALTER TABLE t SET ('storage_cooldown_volume' = '')").await;
                harness.rows("ALTER TABLE t COMPACT").await;
                assert_eq!(places(&mut harness, "t").await, ["fast", "fast"]);
                assert_eq!(harness.rows("SELECT day(at) FROM t ORDER BY at").await.concat(), ["1", "31", "1"]);
                harness.rows("DROP TABLE t").await;
            }
        }
    });
}
