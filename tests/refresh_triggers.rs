//! Refreshes that start by themselves, what happens when they fail, and which partitions they keep.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Date32Array, Int32Array, RecordBatch};
use chrono::{NaiveDateTime, Utc};

use crate::delta_writer::DeltaWriter;
use crate::harness::{Harness, block_on, run};
use crate::refresh::{NUMBERS, SUMS, series};

async fn wait_for(harness: &mut Harness, query: &str, expected: &str) {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        let found = harness.rows(query).await.concat().join(",");
        if found == expected {
            return;
        }
        assert!(Instant::now() < deadline, "{query} gives {found}, not {expected}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn runs_of(view: &str, outputs: &str) -> String {
    let views = "default_catalog.information_schema.materialized_views";
    let runs = "default_catalog.information_schema.task_runs";
    format!("SELECT {outputs} FROM {runs} r JOIN {views} v ON r.TASK_NAME = v.TASK_NAME WHERE TABLE_NAME = '{view}'")
}

pub fn numbers(column: &str, values: &[i32]) -> RecordBatch {
    RecordBatch::try_from_iter([(column, Arc::new(Int32Array::from(values.to_vec())) as ArrayRef)]).unwrap()
}

#[test]
fn views_follow_commits_in_dependency_order_and_triggers_coalesce() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        let mut table = DeltaWriter::create(&harness, "t", NUMBERS);
        table.append(series(0..10, 2));
        let both = "SELECT (SELECT count(*) FROM t) AS direct, sum(all_rows) AS nested FROM default_catalog.db.z_inner";
        for (name, query) in [("z_inner", SUMS), ("a_outer", both)] {
            harness.rows(&format!("CREATE MATERIALIZED VIEW default_catalog.db.{name} REFRESH ASYNC AS {query}")).await;
        }
        harness
            .rows(&format!("CREATE MATERIALIZED VIEW default_catalog.db.later REFRESH DEFERRED ASYNC AS {SUMS}"))
            .await;
        wait_for(&mut harness, "SELECT * FROM default_catalog.db.a_outer", "10,10").await;

        // These commits come before anything follows them, as they would while the server is down.
        (10..20).for_each(|n| table.append(series(n..n + 1, 2)));
        harness.instance.start_schedules();
        wait_for(&mut harness, "SELECT * FROM default_catalog.db.a_outer", "20,20").await;
        wait_for(&mut harness, "SELECT sum(all_rows) FROM default_catalog.db.later", "20").await;
        assert_eq!(harness.rows(&runs_of("z_inner", "count(*)")).await, [["2"]]);

        table.merge_on_read(|row| row[2] == Some(3), Vec::new());
        wait_for(&mut harness, "SELECT * FROM default_catalog.db.a_outer", "19,19").await;
        harness.instance.close().await;
    });
}

#[test]
fn a_replaced_logical_view_is_followed_without_a_commit() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        let mut table = DeltaWriter::create(&harness, "t", NUMBERS);
        table.append(series(0..10, 2));
        let below = |end| format!("CREATE OR REPLACE VIEW default_catalog.db.low AS SELECT n FROM t WHERE n < {end}");
        harness.rows(&below(3)).await;
        let counted = "SELECT count(*) AS counted FROM default_catalog.db.low";
        harness.rows(&format!("CREATE MATERIALIZED VIEW default_catalog.db.v REFRESH ASYNC AS {counted}")).await;
        wait_for(&mut harness, "SELECT * FROM default_catalog.db.v", "3").await;
        harness.instance.start_schedules();
        table.append(series(0..1, 2));
        wait_for(&mut harness, "SELECT * FROM default_catalog.db.v", "4").await;

        harness.rows(&below(7)).await;
        wait_for(&mut harness, "SELECT * FROM default_catalog.db.v", "8").await;
        harness.instance.close().await;
    });
}

#[test]
fn a_hive_table_is_followed_once_its_writer_has_left_a_marker() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        harness.write("t/p=1/0.parquet", &numbers("n", &[1]));
        for (name, properties) in [("waits", "PROPERTIES ('refresh_marker' = '_SUCCESS')"), ("eager", "")] {
            let view = format!("default_catalog.db.{name}");
            harness
                .rows(&format!("CREATE MATERIALIZED VIEW {view} REFRESH ASYNC {properties} AS SELECT sum(n) FROM t"))
                .await;
            wait_for(&mut harness, &format!("SELECT * FROM {view}"), "1").await;
        }
        harness.instance.start_schedules();
        for (file, total) in [(0, "3"), (1, "5")] {
            harness.write(&format!("staging/{file}.parquet"), &numbers("n", &[2]));
            std::fs::create_dir_all(harness.lake_path("t/p=2")).unwrap();
            let (staged, target) = (format!("staging/{file}.parquet"), format!("t/p=2/{file}.parquet"));
            std::fs::rename(harness.lake_path(&staged), harness.lake_path(&target)).unwrap();
            wait_for(&mut harness, "SELECT * FROM default_catalog.db.eager", total).await;
        }
        assert_eq!(harness.rows(&runs_of("waits", "count(*)")).await, [["1"]]);
        std::fs::write(harness.lake_path("t/p=2/_SUCCESS"), "").unwrap();
        wait_for(&mut harness, "SELECT * FROM default_catalog.db.waits", "5").await;
        harness.instance.close().await;
    });
}

#[test]
fn a_dropped_table_or_column_deactivates_a_view_which_is_retried_with_backoff() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        harness.write("t/0.parquet", &numbers("n", &[1]));
        harness.rows("CREATE MATERIALIZED VIEW default_catalog.db.v REFRESH ASYNC AS SELECT sum(n) FROM t").await;
        wait_for(&mut harness, "SELECT * FROM default_catalog.db.v", "1").await;
        harness.instance.start_schedules();
        let state = |reason: &str| {
            format!(
                "SELECT IS_ACTIVE, INACTIVE_REASON LIKE '{reason}' FROM default_catalog.information_schema.materialized_views"
            )
        };

        std::fs::rename(harness.lake_path("t"), harness.lake_path("aside")).unwrap();
        wait_for(&mut harness, &state("%unknown table%"), "false,1").await;
        harness.write("other/0.parquet", &numbers("m", &[1]));
        std::fs::rename(harness.lake_path("other"), harness.lake_path("t")).unwrap();
        wait_for(&mut harness, &state("%unknown column%"), "false,1").await;
        harness.write("aside/1.parquet", &numbers("n", &[2]));
        std::fs::rename(harness.lake_path("aside/1.parquet"), harness.lake_path("t/1.parquet")).unwrap();
        wait_for(&mut harness, "SELECT * FROM default_catalog.db.v", "2").await;
        wait_for(&mut harness, &state(""), "true,1").await;

        let runs = harness.rows(&(runs_of("v", "CREATE_TIME, FINISH_TIME") + " ORDER BY 1")).await;
        let time = |text: &String| NaiveDateTime::parse_from_str(text, "%Y-%m-%d %H:%M:%S%.f").unwrap();
        let wait_after = |run: usize| (time(&runs[run + 1][0]) - time(&runs[run][1])).num_seconds();
        assert!(wait_after(1) >= 1 && wait_after(2) >= 2, "{runs:?}");
        harness.instance.close().await;
    });
}

#[test]
fn retention_holds_on_every_run_and_never_changes_an_answer() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        let today = Utc::now().timestamp() / 86_400;
        let write = |harness: &Harness, file: &str, days_ago: i64| {
            let day = Date32Array::from(vec![(today - days_ago) as i32]).value_as_date(0).unwrap();
            harness.write(&format!("t/day={day}/{file}.parquet"), &numbers("n", &[days_ago as i32]));
        };
        [0, 10, 20, 100].into_iter().for_each(|days_ago| write(&harness, "first", days_ago));
        let daily = "SELECT day, sum(n) AS total FROM t GROUP BY day";
        let views = [
            ("by_age", "'partition_ttl' = '15 DAY'"),
            ("by_count", "'partition_ttl_number' = '2'"),
            ("by_condition", "'partition_retention_condition' = 'day > current_date() - INTERVAL 15 DAY'"),
        ];
        for (name, property) in views {
            harness.materialize(name, &format!("PARTITION BY day PROPERTIES ({property})"), daily).await;
        }
        let totals = async |harness: &mut Harness, name: &str| {
            harness.refresh(name).await;
            harness
                .rows(&format!("SELECT total FROM default_catalog.db.{name} ORDER BY day DESC"))
                .await
                .concat()
                .join(",")
        };
        assert_eq!(harness.rows("SELECT sum(n) FROM t").await, [["130"]]);
        let recent =
            format!("SELECT sum(n) FROM t WHERE day = '{}'", harness.rows("SELECT max(day) FROM t").await[0][0]);
        assert!(harness.uses_a_view(&recent).await);

        // Late rows for a dropped partition do not bring it back.
        [10, 100].into_iter().for_each(|days_ago| write(&harness, "late", days_ago));
        assert_eq!(harness.rows("SELECT sum(n) FROM t").await, [["240"]]);
        for (name, _) in views {
            assert_eq!(totals(&mut harness, name).await, "0,20", "{name}");
        }
        write(&harness, "new", 5);
        assert_eq!(totals(&mut harness, "by_count").await, "0,5");
        assert_eq!(totals(&mut harness, "by_age").await, "0,5,20");
        for (period, expected) in [("2 MONTH", "0,5,20,20"), ("7 DAY", "0,5"), ("", "0,5,20,20,200")] {
            harness
                .rows(&format!("ALTER MATERIALIZED VIEW default_catalog.db.by_age SET ('partition_ttl' = '{period}')"))
                .await;
            assert_eq!(harness.rows("SELECT sum(n) FROM t").await, [["245"]]);
            assert_eq!(totals(&mut harness, "by_age").await, expected);
        }

        let monthly = "PARTITION BY date_trunc('month', day) PROPERTIES ('partition_ttl' = '10 DAY')";
        harness.materialize("monthly", monthly, daily).await;
        let kept = totals(&mut harness, "monthly").await;
        assert!(kept.starts_with("0,5,20") && !kept.ends_with("200"), "{kept}");
        let finer =
            "ALTER MATERIALIZED VIEW default_catalog.db.monthly SET ('partition_retention_condition' = 'total > 1')";
        assert!(run(&mut harness.session, finer).await.unwrap_err().message.contains("partition expressions alone"));
    });
}

#[test]
fn a_view_follows_a_swap_of_two_views_that_it_reads() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        harness.write("t/0.parquet", &numbers("n", &[1, 5]));
        harness.materialize("a", "", "SELECT max(n) AS n FROM t").await;
        harness.materialize("b", "", "SELECT min(n) AS n FROM t").await;
        harness.rows("USE default_catalog.db").await;
        harness.rows("CREATE MATERIALIZED VIEW gap REFRESH ASYNC AS SELECT a.n - b.n AS n FROM a, b").await;
        harness.instance.start_schedules();
        wait_for(&mut harness, "SELECT * FROM gap", "4").await;
        for expected in ["-4", "4"] {
            harness.rows("ALTER MATERIALIZED VIEW a SWAP WITH b").await;
            wait_for(&mut harness, "SELECT * FROM gap", expected).await;
        }
        harness.instance.close().await;
    });
}

#[test]
fn a_deferred_view_is_first_built_by_a_swap_or_a_replaced_logical_view() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        harness.write("t/0.parquet", &numbers("n", &[1, 5]));
        harness.materialize("a", "", "SELECT max(n) AS n FROM t").await;
        harness.materialize("b", "", "SELECT min(n) AS n FROM t").await;
        harness.rows("USE default_catalog.db").await;
        harness.rows("CREATE VIEW logical AS SELECT n FROM lake.shop.t").await;
        for (name, query) in [("gap", "a.n - b.n AS n FROM a, b"), ("total", "sum(n) AS n FROM logical")] {
            harness.rows(&format!("CREATE MATERIALIZED VIEW {name} REFRESH DEFERRED ASYNC AS SELECT {query}")).await;
        }
        harness.instance.start_schedules();
        harness.rows("ALTER MATERIALIZED VIEW a SWAP WITH b").await;
        wait_for(&mut harness, "SELECT * FROM gap", "-4").await;
        assert!(harness.rows("SELECT * FROM total").await.is_empty());
        harness.rows("CREATE OR REPLACE VIEW logical AS SELECT 2 * n AS n FROM lake.shop.t").await;
        wait_for(&mut harness, "SELECT * FROM total", "12").await;
        harness.instance.close().await;
    });
}

#[test]
fn a_view_with_a_subquery_that_is_no_plain_join_is_refreshed_in_full() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        harness.write("t/0.parquet", &numbers("n", &[1, 5]));
        harness.write("u/0.parquet", &numbers("m", &[0, 3]));
        let query = "SELECT n, (SELECT count(*) FROM u WHERE m < n) AS below FROM t";
        harness.materialize("v", "PARTITION BY n", query).await;
        let stored = "SELECT * FROM default_catalog.db.v ORDER BY n";
        assert_eq!(harness.rows(stored).await, [["1", "1"], ["5", "2"]]);
        harness.write("u/1.parquet", &numbers("m", &[4]));
        harness.refresh("v").await;
        assert_eq!(harness.rows(stored).await, [["1", "1"], ["5", "3"]]);
        let (mode, reason) = harness.last_refresh("v").await;
        assert!(mode == "FULL" && reason.contains("no plain join"), "{mode}: {reason}");
        assert!(!harness.uses_a_view(query).await && !harness.uses_a_view("SELECT n FROM t").await);
    });
}

#[test]
fn a_view_outlasts_a_row_limit_and_inputs_that_are_made_anew() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        harness.write("t/0.parquet", &numbers("n", &[1, 2, 5]));
        let logical = "CREATE VIEW low AS SELECT n FROM lake.shop.t WHERE n < 3";
        for statement in ["USE default_catalog.db", logical, "SET sql_select_limit = 1"] {
            harness.rows(statement).await;
        }
        harness.materialize("inner_one", "", "SELECT n FROM low").await;
        harness.materialize("outer_one", "", "SELECT sum(n) AS n FROM inner_one").await;
        harness.rows("SET sql_select_limit = DEFAULT").await;
        assert_eq!(harness.rows("SELECT * FROM outer_one").await, [["3"]]);

        harness.rows("DROP VIEW low").await;
        harness.rows(logical).await;
        assert_eq!(harness.rows("EXPLAIN REFRESH MATERIALIZED VIEW inner_one").await[0], ["Mode: NONE"]);

        let is_active = "SELECT IS_ACTIVE FROM information_schema.materialized_views WHERE TABLE_NAME = 'outer_one'";
        harness.rows("DROP MATERIALIZED VIEW inner_one").await;
        assert_eq!(harness.rows(is_active).await, [["false"]]);
        harness.materialize("inner_one", "", "SELECT n FROM lake.shop.t").await;
        assert_eq!(harness.rows(is_active).await, [["true"]]);
        harness.refresh("outer_one").await;
        assert_eq!(harness.rows("SELECT * FROM outer_one").await, [["8"]]);
    });
}
