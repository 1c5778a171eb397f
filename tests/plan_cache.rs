//! A cached plan must give each call the answer that full planning gives.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array, RecordBatch};

use crate::harness::{Harness, block_on, run};

/// One row for each `k` in `keys`, with `v = 10 * k`.
fn numbers(keys: std::ops::Range<i32>) -> RecordBatch {
    let values = Int64Array::from_iter_values(keys.clone().map(|key| 10 * i64::from(key)));
    let columns: [(_, ArrayRef); 2] = [("k", Arc::new(Int32Array::from_iter_values(keys))), ("v", Arc::new(values))];
    RecordBatch::try_from_iter(columns).unwrap()
}

async fn with_view(definition: &str) -> Harness {
    let mut harness = Harness::with_own_lake().await;
    harness.write("t/0.parquet", &numbers(0..100));
    harness.materialize("v", "", definition).await;
    harness
}

#[test]
fn a_literal_outside_the_views_range_fails_the_guard() {
    block_on(async {
        let mut harness = with_view("SELECT k, sum(v) AS v FROM t WHERE k >= 50 GROUP BY k").await;
        for low in [60, 50, 49, 99, -3, 70] {
            let expected: i32 = (low.max(0)..100).map(|key| 10 * key).sum();
            assert_eq!(harness.rows(&format!("SELECT sum(v) FROM t WHERE k >= {low}")).await, [[expected.to_string()]]);
        }
    });
}

#[test]
fn a_filter_that_the_view_applied_is_checked_on_each_call() {
    block_on(async {
        let mut harness = with_view("SELECT sum(v) AS v FROM t WHERE k = 7").await;
        assert!(harness.uses_a_view("SELECT sum(v) FROM t WHERE k = 7").await);
        for (key, expected) in [(7, "70"), (8, "80"), (7, "70"), (100, "NULL")] {
            assert_eq!(harness.rows(&format!("SELECT sum(v) FROM t WHERE k = {key}")).await, [[expected]]);
        }
    });
}

#[test]
fn literals_of_other_types_limits_and_havings_get_their_own_answers() {
    block_on(async {
        let mut harness = with_view("SELECT k, sum(v) AS v FROM t GROUP BY k").await;
        for (bound, expected) in
            [("3", "30"), ("2.5", "30"), ("'4'", "60"), ("99999999999", "49500"), ("NULL", "NULL"), ("2", "10")]
        {
            assert_eq!(harness.rows(&format!("SELECT sum(v) FROM t WHERE k < {bound}")).await, [[expected]], "{bound}");
        }
        for (least, limit, expected) in
            [(0, 2, vec!["0", "1"]), (0, 1, vec!["0"]), (5300, 2, vec!["8", "9"]), (5350, 2, vec!["9"])]
        {
            let query = format!(
                "SELECT k % 10 FROM t WHERE k >= 0 GROUP BY 1 HAVING sum(v) >= {least} ORDER BY 1 LIMIT {limit}"
            );
            assert_eq!(harness.rows(&query).await.concat(), expected, "{query}");
        }
    });
}

#[test]
fn the_next_call_sees_a_lake_commit_a_refresh_and_a_drop() {
    block_on(async {
        const QUERY: &str = "SELECT count(*) FROM t WHERE k >= 90";
        let mut harness = with_view("SELECT k, count(*) AS n FROM t GROUP BY k").await;
        assert_eq!(harness.rows(QUERY).await, [["10"]]);
        harness.write("t/1.parquet", &numbers(100..105));
        assert_eq!(harness.rows(QUERY).await, [["15"]]);
        harness.refresh("v").await;
        assert_eq!(harness.rows(QUERY).await, [["15"]]);
        std::fs::remove_file(harness.lake_path("t/0.parquet")).unwrap();
        assert_eq!(harness.rows(QUERY).await, [["5"]]);
        harness.rows("DROP MATERIALIZED VIEW default_catalog.db.v").await;
        assert_eq!(harness.rows(QUERY).await, [["5"]]);
    });
}

#[test]
fn sessions_share_a_plan_only_if_their_settings_agree() {
    block_on(async {
        let mut harness = with_view("SELECT k FROM t").await;
        let mut other = harness.instance.local_session();
        assert_eq!(harness.rows("SELECT k FROM lake.shop.t WHERE k < 5").await.len(), 5);
        run(&mut other, "USE lake.shop").await.unwrap();
        run(&mut other, "SET sql_select_limit = 2").await.unwrap();
        assert_eq!(run(&mut other, "SELECT k FROM lake.shop.t WHERE k < 5").await.unwrap().unwrap().1.len(), 2);
    });
}

#[test]
fn a_staleness_property_lets_a_view_answer_only_within_its_bound() {
    block_on(async {
        const QUERY: &str = "SELECT count(*) FROM t";
        let mut harness = with_view("SELECT k, count(*) AS n FROM t GROUP BY k").await;
        harness.rows("ALTER MATERIALIZED VIEW default_catalog.db.v SET ('mv_rewrite_staleness_second' = '3600')").await;
        assert_eq!(harness.rows(QUERY).await, [["100"]]);
        harness.write("t/1.parquet", &numbers(100..105));
        assert_eq!(harness.rows(QUERY).await, [["100"]]);
        harness.rows("ALTER MATERIALIZED VIEW default_catalog.db.v SET ('mv_rewrite_staleness_second' = '0.2')").await;
        tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        assert_eq!(harness.rows(QUERY).await, [["105"]]);
    });
}

#[test]
fn the_sort_key_and_buckets_narrow_a_large_view_to_a_few_rows() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        harness.write("t/0.parquet", &numbers(0..300_000));
        harness.materialize("v", "DISTRIBUTED BY HASH(k) BUCKETS 4", "SELECT k, sum(v) AS v FROM t GROUP BY k").await;
        let plan = harness.rows("EXPLAIN ANALYZE SELECT sum(v) FROM t WHERE k = 123456").await.concat().concat();
        assert!(
            plan.contains("files=1,") && plan.contains("rows_read=1024,") && !plan.contains("Repartition"),
            "{plan}"
        );
        // The second is too large for the plan that the first leaves in the cache.
        for (low, high) in [(5, 9), (0, 299_999), (131_070, 131_075)] {
            let expected: i64 = (low..=high).map(|key| 10 * key).sum();
            assert_eq!(
                harness.rows(&format!("SELECT sum(v) FROM t WHERE k BETWEEN {low} AND {high}")).await,
                [[expected.to_string()]]
            );
        }
    });
}

#[test]
fn a_plan_draws_no_conclusion_from_the_rows_of_its_first_call() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        harness.write("t/p=1/0.parquet", &numbers(3..4));
        harness.write("t/p=2/0.parquet", &numbers(5..8));
        harness.materialize("v", "PARTITION BY p", "SELECT p, k, v, count(*) AS n FROM t GROUP BY p, k, v").await;
        let sorted = |p| format!("SELECT k FROM t WHERE p = {p} GROUP BY k HAVING k < sum(v) ORDER BY k DESC");
        assert_eq!(harness.rows(&sorted(1)).await.concat(), ["3"]);
        assert_eq!(harness.rows(&sorted(2)).await.concat(), ["7", "6", "5"]);

        harness.write("e/0.parquet", &numbers(0..0));
        assert_eq!(harness.rows("SELECT k FROM e LIMIT 1").await.len(), 0);
        harness.write("e/1.parquet", &numbers(0..3));
        assert_eq!(harness.rows("SELECT k FROM e LIMIT 1").await.len(), 1);
    });
}
