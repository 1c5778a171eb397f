//! What a rewrite may rely on only while it lasts: a cached plan's literals, verified keys and capped states.

use std::sync::Arc;

use arrow::array::{ArrayRef, Date32Array, Int32Array, Int64Array, RecordBatch};

use crate::harness::{Harness, block_on, run};

/// One row for each `k`, with `g = k % 2` and the `day` that is `k` days after 2024-01-01.
fn numbers(keys: impl IntoIterator<Item = i32>) -> RecordBatch {
    let keys = Int32Array::from_iter_values(keys);
    let groups: Int32Array = keys.unary(|key| key % 2);
    let days: Date32Array = keys.unary(|key| 19_723 + key);
    let columns: [(_, ArrayRef); 3] = [("k", Arc::new(keys)), ("g", Arc::new(groups)), ("day", Arc::new(days))];
    RecordBatch::try_from_iter(columns).unwrap()
}

async fn with_rows(rows: i32) -> Harness {
    let harness = Harness::with_own_lake().await;
    harness.write("t/0.parquet", &numbers(0..rows));
    harness
}

async fn trace(harness: &mut Harness, query: &str) -> String {
    harness.rows(&format!("TRACE REASON MV {query}")).await.concat().join("\n")
}

#[test]
fn a_cached_range_of_whole_months_is_not_used_for_a_ragged_one() {
    block_on(async {
        let mut harness = with_rows(366).await;
        harness.materialize("v", "", "SELECT date_trunc('month', day) AS m, count(*) AS n FROM t GROUP BY 1").await;
        for (from, to, days) in [
            ("02-01", "03-31", 60),
            ("02-10", "04-10", 61),
            ("01-10", "04-10", 92),
            ("03-10", "06-10", 93),
            ("01-01", "12-31", 366),
        ] {
            let query = format!("SELECT count(*) FROM t WHERE day BETWEEN '2024-{from}' AND '2024-{to}'");
            assert_eq!(harness.rows(&query).await, [[days.to_string()]], "{query}");
            assert!(harness.uses_a_view(&query).await, "{query}");
        }
    });
}

#[test]
fn a_key_counts_only_while_it_holds() {
    block_on(async {
        const QUERY: &str = "SELECT count(*) FROM t WHERE g = 1";
        let mut harness = with_rows(10).await;
        harness.write("parents/0.parquet", &numbers(0..10));
        harness.materialize("v", "", "SELECT t.g, count(*) AS n FROM t JOIN parents p ON t.k = p.k GROUP BY 1").await;
        assert!(trace(&mut harness, QUERY).await.contains("it reads lake.shop.parents"));

        let declare = |keys: &str| {
            format!("ALTER MATERIALIZED VIEW default_catalog.db.v SET ('foreign_key_constraints' = '{keys}')")
        };
        for (keys, message) in [
            ("t(k) REFERENCES parents(kk)", "has no column `kk`"),
            ("t(k) REFERENCES parent(k)", "in a declared key"),
            ("t(k, g) REFERENCES parents(k)", "use table(column, ...) REFERENCES"),
        ] {
            let error = run(&mut harness.session, &declare(keys)).await.unwrap_err();
            assert!(error.message.contains(message), "{error}");
        }
        harness.rows(&declare("t(K) REFERENCES shop.parents(k)")).await;
        assert!(!harness.uses_a_view(QUERY).await);
        harness.refresh("v").await;
        assert!(harness.uses_a_view(QUERY).await);
        assert_eq!(harness.rows(QUERY).await, [["5"]]);

        // First a repeated parent, and then a child whose key is NULL.
        harness.write("parents/1.parquet", &numbers([1]));
        assert_eq!(harness.rows(QUERY).await, [["5"]]);
        harness.refresh("v").await;
        assert!(trace(&mut harness, QUERY).await.contains("parents(k) UNIQUE does not hold"));
        std::fs::remove_file(harness.lake_path("parents/1.parquet")).unwrap();
        let mut orphan = numbers([1]).columns().to_vec();
        orphan[0] = Arc::new(Int32Array::new_null(1));
        harness.write("t/1.parquet", &RecordBatch::try_from_iter(["k", "g", "day"].into_iter().zip(orphan)).unwrap());
        assert_eq!(harness.rows(QUERY).await, [["6"]]);
        harness.refresh("v").await;
        assert!(trace(&mut harness, QUERY).await.contains("REFERENCES lake.shop.parents(k) does not hold"));
        assert_eq!(harness.rows(QUERY).await, [["6"]]);
    });
}

#[test]
fn a_group_with_too_many_distinct_values_turns_their_rollup_off() {
    block_on(async {
        let mut harness = with_rows(270_000).await;
        let definition = "SELECT g, count(DISTINCT k) AS n, count(DISTINCT k % 1001) AS m FROM t GROUP BY g";
        harness.materialize("v", "", definition).await;
        for (query, expected, uses_the_view) in [
            ("SELECT count(DISTINCT k) FROM t", "270000", false),
            ("SELECT count(DISTINCT k % 1001) FROM t", "1001", true),
            ("SELECT count(DISTINCT k) FROM t WHERE g = 1 GROUP BY g", "135000", true),
        ] {
            assert_eq!(harness.rows(query).await, [[expected]]);
            assert_eq!(harness.uses_a_view(query).await, uses_the_view, "{query}");
        }

        // The view is stale, and catching up would take its one group past the cap.
        harness.write("u/0.parquet", &numbers(0..131_000));
        harness.materialize("w", "", "SELECT g DIV 2 AS h, count(DISTINCT k) AS n FROM u GROUP BY 1").await;
        assert!(harness.uses_a_view("SELECT count(DISTINCT k) FROM u").await);
        harness.write("u/1.parquet", &numbers(131_000..131_100));
        assert_eq!(harness.rows("SELECT count(DISTINCT k) FROM u").await, [["131100"]]);
    });
}

#[test]
fn a_view_stored_without_states_stays_so_until_asked() {
    block_on(async {
        const ROLLUP: &str = "SELECT count(DISTINCT k), variance(k) FROM t";
        let mut harness = with_rows(4).await;
        let definition = "SELECT g, count(DISTINCT k) AS n, stddev(k) AS d, ndv(k) AS e FROM t GROUP BY g";
        harness.materialize("v", "PROPERTIES ('store_rollup_state' = 'false')", definition).await;
        assert!(harness.uses_a_view(definition).await && !harness.uses_a_view(ROLLUP).await);
        harness.rows("ALTER MATERIALIZED VIEW default_catalog.db.v SET ('store_rollup_state' = 'true')").await;
        harness.refresh("v").await;
        assert!(harness.uses_a_view(ROLLUP).await);
        assert_eq!(harness.rows(ROLLUP).await, [["4", "1.25"]]);
    });
}

#[test]
fn the_one_view_that_fits_is_found_among_many() {
    block_on(async {
        let mut harness = with_rows(40).await;
        for key in 0..20 {
            harness
                .materialize(
                    &format!("v{key}"),
                    "",
                    &format!("SELECT g, count(*) AS n FROM t WHERE k = {key} GROUP BY g"),
                )
                .await;
        }
        let found = trace(&mut harness, "SELECT count(*) FROM t WHERE k = 7").await;
        assert!(found.contains("db.v7: used") && found.matches("it keeps only rows where").count() == 19, "{found}");

        assert!(!harness.uses_a_view("SELECT count(*) FROM t").await);

        // These pass the index, and the only one that can answer is the largest.
        for key in 0..10 {
            harness
                .materialize(
                    &format!("w{key}"),
                    "",
                    &format!("SELECT min(day + INTERVAL {} DAY) AS d FROM t GROUP BY g", key + 2),
                )
                .await;
        }
        harness.materialize("large", "", "SELECT day FROM t").await;
        assert!(trace(&mut harness, "SELECT min(day) FROM t").await.contains("db.large: used"));

        for key in 0..20 {
            harness
                .materialize(&format!("x{key}"), "", &format!("SELECT sum(k) AS n FROM t WHERE k % 20 = {key}"))
                .await;
        }
        assert!(trace(&mut harness, "SELECT sum(k) FROM t AS u WHERE u.k % 20 = 19").await.contains("db.x19: used"));
    });
}

#[test]
fn a_weighted_sum_overflows_only_where_the_tables_would() {
    block_on(async {
        const LARGE: i64 = 1 << 62;
        let mut harness = Harness::with_own_lake().await;
        let columns =
            [("k", [LARGE, LARGE, -LARGE, -LARGE, 7]), ("factor", [4, 4, 1, 1, 1]), ("x", [LARGE, -LARGE, 1, 1, 1])];
        let columns = columns.map(|(name, values)| (name, Arc::new(Int64Array::from(values.to_vec())) as ArrayRef));
        harness.write("t/0.parquet", &RecordBatch::try_from_iter(columns).unwrap());
        harness.materialize("v", "", "SELECT k, factor, sum(x) AS x FROM t GROUP BY 1, 2").await;

        const CANCELS: &str = "SELECT sum(k) FROM t";
        assert_eq!(harness.rows(CANCELS).await, [["7"]]);
        assert_eq!(harness.answer(CANCELS).await, harness.answer_without_views(CANCELS).await);
        assert!(harness.uses_a_view(CANCELS).await);
        for query in ["SELECT sum(k) FROM t WHERE k > 7", "SELECT sum(factor * x) FROM t"] {
            let error = run(&mut harness.session, query).await.unwrap_err();
            assert!(error.message.contains("overflows bigint"), "{query}: {error}");
        }
    });
}
