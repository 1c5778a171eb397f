//! Recommendations, the views that the server makes by itself, usage counts and consistency checks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Float64Array, Int32Array, RecordBatch};
use futures::StreamExt;
use hydrofoil_conf::Config;
use hydrofoil_session::Outcome;

use crate::harness::{Harness, Table, block_on};

const USAGE: &str = "information_schema.materialized_view_usage";
const VIEWS: &str = "SELECT TABLE_NAME FROM information_schema.materialized_views";

/// 4,000 rows: each of 10 shops sells each of 8 items 50 times.
fn write_sales(harness: &Harness, file: u32) {
    let rows = || 0..4000;
    let columns: [(_, ArrayRef); 4] = [
        ("id", Arc::new(Int32Array::from_iter_values(rows()))),
        ("shop", Arc::new(Int32Array::from_iter_values(rows().map(|row| row % 10)))),
        ("item", Arc::new(Int32Array::from_iter_values(rows().map(|row| row / 10 % 8)))),
        ("weight", Arc::new(Float64Array::from_iter_values(rows().map(|row| f64::from(row).sqrt() / 3.0)))),
    ];
    harness.write(&format!("sales/{file}.parquet"), &RecordBatch::try_from_iter(columns).unwrap());
}

#[test]
fn recommendations_share_views_and_show_no_filter_values() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_sales(&harness, 0);
        harness.materialize("idle", "", "SELECT max(id) AS last FROM sales").await;
        harness.materialize("busy", "", "SELECT min(id) AS first FROM sales").await;
        let queries = |value: u32| {
            [
                format!("SELECT item, count(*) FROM sales WHERE shop = {value} GROUP BY 1"),
                format!("SELECT s.shop, sum(s.id) FROM sales s WHERE item IN ({value}, 987654) GROUP BY 1"),
                format!("SELECT sum(item) FROM sales /* 987654 */ WHERE id % 100 = {value}"),
            ]
        };
        for query in (0..3).flat_map(queries) {
            harness.rows(&query).await;
            harness.rows("SELECT count(*) FROM sales WHERE id > 987654").await;
        }
        harness.rows("SELECT min(id) FROM sales").await;
        harness.rows("SELECT id % 3, max(weight) FROM sales GROUP BY 1").await;

        let advice = harness.rows("SHOW MATERIALIZED VIEW RECOMMENDATIONS").await;
        assert!(!advice.concat().concat().contains("987654"));
        let mut summary: Vec<_> = advice.iter().map(|row| format!("{} {} {}", row[1], row[2], row[4])).collect();
        summary.sort();
        // The third query's key would multiply the 80 rows of the view that the first two share.
        assert_eq!(summary, ["CREATE 3 100", "CREATE 6 80", "DROP 0 1", "PREPARE NULL NULL"], "{advice:?}");
        assert_eq!(advice[3][0], "default_catalog.db.idle");
        for row in &advice {
            harness.rows(&row[6]).await;
            if row[1] == "CREATE" {
                harness.rows(&format!("REFRESH MATERIALIZED VIEW {} WITH SYNC MODE", row[0])).await;
            }
        }
        for query in queries(7) {
            assert!(harness.uses_a_view(&query).await, "{query}");
            assert_eq!(harness.answer(&query).await, harness.answer_without_views(&query).await);
        }
        assert_eq!(harness.rows("SHOW MATERIALIZED VIEW RECOMMENDATIONS").await, Table::new());
    });
}

#[test]
fn a_literal_that_varies_inside_an_aggregate_is_lifted() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_sales(&harness, 0);
        let query = |shop: u32| format!("SELECT item, sum(if(shop = {shop}, id, 0)) FROM sales GROUP BY 1");
        for shop in 0..2 {
            harness.rows(&query(shop)).await;
        }
        let advice = harness.rows("SHOW MATERIALIZED VIEW RECOMMENDATIONS").await;
        for row in &advice {
            harness.rows(&row[6]).await;
        }
        harness.rows(&format!("REFRESH MATERIALIZED VIEW {} WITH SYNC MODE", advice[1][0])).await;
        assert!(harness.uses_a_view(&query(7)).await, "{advice:?}");
        assert_eq!(harness.answer(&query(7)).await, harness.answer_without_views(&query(7)).await);
    });
}

#[test]
fn the_server_makes_views_within_its_budget_and_retires_only_its_own() {
    block_on(async {
        let mut config = Config::default();
        config.advisor.storage_budget.0 = 9000;
        (config.advisor.interval, config.advisor.retire_after) = (Duration::from_millis(50), Duration::from_secs(3));
        let mut harness = Harness::with_own_lake_and(config).await;
        write_sales(&harness, 0);
        harness.rows("CREATE DATABASE default_catalog.accelerated").await;
        let users = "default_catalog.accelerated.auto_mine REFRESH MANUAL AS SELECT max(id) AS last FROM sales";
        harness.rows(&format!("CREATE MATERIALIZED VIEW {users}")).await;
        harness.instance.start_schedules();

        let small = "SELECT count(*) FROM sales WHERE shop = 3";
        let large = "SELECT sum(weight), min(weight), max(weight) FROM sales WHERE id DIV 3 = 3";
        let start = Instant::now();
        while !harness.uses_a_view(small).await {
            assert!(start.elapsed() < Duration::from_secs(120), "no view was made");
            harness.rows(large).await;
            assert_eq!(harness.rows(small).await, [["400"]]);
        }
        assert!(!harness.uses_a_view(large).await);
        harness.wait_for(VIEWS, |views| *views == [["auto_mine"]]).await;
        harness.instance.close().await;
    });
}

#[test]
fn the_server_weighs_a_query_again_only_once_its_runs_have_doubled() {
    block_on(async {
        let mut config = Config::default();
        (config.advisor.storage_budget.0, config.advisor.interval) = (1 << 20, Duration::from_millis(20));
        let mut harness = Harness::with_own_lake_and(config).await;
        write_sales(&harness, 0);
        // Each id has one row, so no view helps the first. That of the second shows when they have been weighed.
        let by_id = "SELECT id, count(*) FROM sales GROUP BY 1";
        for query in [by_id, "SELECT count(*) FROM sales a JOIN sales b USING (id)"].repeat(4) {
            harness.rows(query).await;
        }
        harness.instance.start_schedules();
        let built = format!("{VIEWS} WHERE LAST_REFRESH_STATE = 'SUCCESS'");
        harness.wait_for(&built, |views| views.len() == 1).await;
        // It would follow the table, and a change in its size is another cause to weigh.
        let view = harness.rows(VIEWS).await.remove(0).remove(0);
        harness.rows(&format!("ALTER MATERIALIZED VIEW default_catalog.accelerated.{view} REFRESH MANUAL")).await;

        (1..4).for_each(|file| write_sales(&harness, file));
        for _ in 4..7 {
            harness.rows(by_id).await;
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        assert_eq!(harness.rows(VIEWS).await.len(), 1);
        harness.rows(by_id).await;
        harness.wait_for(VIEWS, |views| views.len() > 1).await;
        harness.instance.close().await;
    });
}

#[test]
fn hits_count_cached_plans_too_and_outlive_a_restart() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_sales(&harness, 0);
        let query = |shop: u32| format!("SELECT count(*) FROM sales WHERE shop = {shop}");
        harness.rows(&format!("ACCELERATE db.v AS {}", query(0))).await;
        for shop in 0..5 {
            harness.rows(&query(shop)).await;
        }
        harness.rows("SELECT shop FROM sales GROUP BY 1").await;
        harness.rows("SELECT * FROM default_catalog.db.v").await;
        assert!(harness.uses_a_view(&query(0)).await);
        let columns = "HITS, MEASURED_HITS, READS_BY_NAME, CHECKS, CONSISTENCY_RATIO, LAST_USED_TIME IS NULL";
        assert_eq!(harness.rows(&format!("SELECT {columns} FROM {USAGE}")).await, [["6", "5", "1", "0", "NULL", "0"]]);

        let all = format!("SELECT * FROM {USAGE}");
        let before = harness.rows(&all).await;
        let mut harness = harness.reopened().await;
        assert_eq!(harness.rows(&all).await, before);
        assert_eq!(harness.rows("SHOW MATERIALIZED VIEW RECOMMENDATIONS").await, Table::new());
    });
}

#[test]
fn time_saved_is_measured_against_the_querys_earlier_runs() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_sales(&harness, 0);
        let query = "SELECT count(*) FROM sales WHERE shop = 1";
        // A run lasts until its last row is taken.
        let start = Instant::now();
        let Ok(Outcome::Rows(rows)) = harness.session.execute(query).await else { panic!("{query}") };
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(rows.batches.count().await > 0);
        let longest = start.elapsed().as_secs_f64();

        harness.materialize("v", "", "SELECT shop, count(*) AS n FROM sales GROUP BY 1").await;
        let start = Instant::now();
        for _ in 0..3 {
            harness.rows(query).await;
        }
        let least = 3.0 - start.elapsed().as_secs_f64() - 0.001;
        let saved = harness.rows(&format!("SELECT TIME_SAVED_SECONDS FROM {USAGE}")).await[0][0].parse().unwrap();
        assert!((least..3.0 * longest).contains(&saved), "{saved}");
    });
}

#[test]
fn checks_raise_no_false_alarm_and_catch_a_stale_answer() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_sales(&harness, 0);
        let properties = "PROPERTIES ('consistency_check_every' = '1', 'mv_rewrite_staleness_second' = '3600')";
        let view = "SELECT item, shop, count(*) AS n, sum(weight) AS weight FROM sales GROUP BY 1, 2";
        harness.materialize("v", &format!("ORDER BY (item, shop) {properties}"), view).await;
        let queries = [
            "SELECT shop, sum(weight) FROM sales WHERE item > 1 GROUP BY 1",
            "SELECT shop, sum(weight) FROM sales WHERE item > 2 GROUP BY 1",
            "SELECT shop, item, count(*) FROM sales GROUP BY 1, 2 ORDER BY 3 DESC LIMIT 5, 7",
            "SELECT shop, item, count(*) FROM sales GROUP BY 1, 2 LIMIT 3",
            "SELECT shop, count(*) FROM sales GROUP BY 1 ORDER BY sum(weight) DESC LIMIT 2",
        ];
        let counts = format!("SELECT CHECKS + UNDECIDED_CHECKS, INCONSISTENT_CHECKS, CONSISTENCY_RATIO FROM {USAGE}");
        let mut checks = 0;
        for (round, expected) in [("fresh", ["5", "0", "1"]), ("stale", ["10", "5", "0.5"])] {
            for query in queries {
                harness.rows(query).await;
                checks += 1;
                harness.wait_for(&counts, |rows| rows[0][0] == checks.to_string()).await;
            }
            assert_eq!(harness.rows(&counts).await, [expected], "{round}");
            write_sales(&harness, 1);
        }
    });
}
