//! What a refresh reads and writes, and the traps that other systems' incremental refresh has fallen into.
//! Expected rows are worked out by hand, or are the definition's without views.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int32Array, RecordBatch};
use hydrofoil_conf::Config;

use crate::delta_writer::{Columns, DeltaWriter, HUGE, Row};
use crate::harness::{Harness, block_on, run};

pub const NUMBERS: Columns = &[("part", "integer"), ("k", "integer"), ("n", "integer"), ("x", "double")];
pub const SUMS: &str = "SELECT k, sum(n) AS total, count(n) AS counted, count(*) AS all_rows FROM t GROUP BY k";
const DELTAS: &str = "PROPERTIES ('refresh_mode' = 'incremental')";
const STORED: &str = "SELECT * FROM default_catalog.db.v";

/// All in one partition, with `x` from the same number as `n`.
pub fn rows(pairs: &[(Option<i32>, Option<i32>)]) -> Vec<Row> {
    pairs.iter().map(|&(k, n)| vec![Some(0), k, n, n]).collect()
}

/// `n` runs through the range, in `groups` groups, one of which is NULL.
pub fn series(numbers: std::ops::Range<i32>, groups: i32) -> Vec<Row> {
    numbers.map(|n| vec![Some(0), Some(n % groups).filter(|k| *k != 0), Some(n), Some(n)]).collect()
}

async fn with_view(first: Vec<Row>, clauses: &str, query: &str) -> (Harness, DeltaWriter) {
    let mut harness = Harness::with_own_lake().await;
    let mut table = DeltaWriter::create(&harness, "t", NUMBERS);
    table.append(first);
    harness.materialize("v", clauses, query).await;
    (harness, table)
}

/// Returns the reason.
async fn assert_refreshes(harness: &mut Harness, query: &str, mode: &str) -> String {
    harness.refresh("v").await;
    let (found, reason) = harness.last_refresh("v").await;
    assert_eq!(found, mode, "{reason}");
    assert_eq!(harness.answer(STORED).await.1, harness.answer_without_views(query).await.1);
    reason
}

async fn explain(harness: &mut Harness) -> String {
    harness.rows("EXPLAIN REFRESH MATERIALIZED VIEW default_catalog.db.v").await.concat().join("\n")
}

fn view_files(harness: &Harness) -> Vec<std::path::PathBuf> {
    let folders = std::fs::read_dir(harness.directory.path().join("data/tablets")).unwrap();
    let files = folders.flat_map(|folder| std::fs::read_dir(folder.unwrap().path()).unwrap());
    files.map(|file| file.unwrap().path()).collect()
}

#[test]
fn null_keys_sums_and_counts_survive_additions_and_removals() {
    block_on(async {
        let first = rows(&[(None, None), (Some(1), Some(5)), (Some(1), None), (Some(2), Some(0)), (Some(2), Some(0))]);
        let (mut harness, mut table) = with_view(first, DELTAS, "SELECT k, sum(n), count(x) FROM t GROUP BY k").await;
        table.append(rows(&[(None, Some(3)), (Some(1), None), (Some(3), None)]));
        harness.refresh("v").await;
        let expected = [["1", "5", "1"], ["2", "0", "2"], ["3", "NULL", "0"], ["NULL", "3", "1"]];
        assert_eq!(harness.answer(STORED).await.1, expected);

        let mut zeros = 0..1;
        let is_deleted =
            |row: &Row| row[2] == Some(5) || row[1] == Some(3) || row[2] == Some(0) && zeros.next().is_some();
        table.merge_on_read(is_deleted, Vec::new());
        harness.refresh("v").await;
        assert_eq!(harness.answer(STORED).await.1, [["1", "NULL", "0"], ["2", "0", "1"], ["NULL", "3", "1"]]);
        assert_eq!(harness.last_refresh("v").await.0, "INCREMENTAL");
    });
}

#[test]
fn a_delete_takes_only_its_share_of_equal_joined_rows() {
    block_on(async {
        let query = "SELECT a.k, b.x FROM t a JOIN t b ON a.k = b.k";
        let (mut harness, mut table) = with_view(rows(&[(Some(1), Some(4)); 3]), DELTAS, query).await;
        let mut once = 0..1;
        table.merge_on_read(|_| once.next().is_some(), Vec::new());
        assert_refreshes(&mut harness, query, "INCREMENTAL").await;
        assert_eq!(harness.answer(STORED).await.1, [["1", "1"]; 4]);
    });
}

#[test]
fn floats_are_recomputed_and_extremes_only_where_a_delete_reaches_them() {
    block_on(async {
        let first = rows(&[(Some(1), Some(HUGE)), (Some(1), Some(4)), (Some(2), Some(1)), (Some(2), Some(2))]);
        let (mut harness, mut table) =
            with_view(first.clone(), DELTAS, "SELECT k, sum(x), max(n) FROM t GROUP BY k").await;
        table.merge_on_read(|row| row[2] == Some(HUGE), Vec::new());
        harness.refresh("v").await;
        assert_eq!(harness.answer(STORED).await.1, [["1", "1", "4"], ["2", "0.75", "2"]]);

        // The other partition's file cannot be read, so a refresh that recomputed its group would fail.
        let (mut harness, mut table) = with_view(first, DELTAS, "SELECT part, max(n) FROM t GROUP BY part").await;
        table.append(vec![vec![Some(7), None, Some(9), None]]);
        table.append(vec![vec![Some(7), None, Some(8), None]]);
        harness.refresh("v").await;
        table.merge_on_read(|row| [Some(HUGE), Some(8)].contains(&row[2]), Vec::new());
        std::fs::remove_file(harness.lake_path("t/1.parquet")).unwrap();
        let mut harness = harness.reopened().await;
        harness.refresh("v").await;
        assert_eq!(harness.answer(STORED).await.1, [["0", "4"], ["7", "9"]]);
    });
}

#[test]
fn the_cheapest_way_is_taken_and_explained() {
    block_on(async {
        let query = "SELECT part, k, sum(n) AS total FROM t GROUP BY part, k";
        let in_part =
            |part, rows: Vec<Row>| Vec::from_iter(rows.into_iter().map(|row| [&[Some(part)], &row[1..]].concat()));
        let first = (0..4).flat_map(|part| in_part(part, series(0..200, 10))).collect();
        let (mut harness, mut table) = with_view(first, "PARTITION BY part", query).await;
        assert!(explain(&mut harness).await.starts_with("Mode: NONE"));

        table.merge_on_read(|row| row[2] == Some(7), series(0..3, 10));
        let explained = explain(&mut harness).await;
        assert!(explained.starts_with("Mode: INCREMENTAL"), "{explained}");
        assert!(explained.contains("lake.shop.t: about 3 rows added and 4 removed"), "{explained}");
        assert_eq!(harness.last_refresh("v").await.0, "FULL");
        assert!(assert_refreshes(&mut harness, query, "INCREMENTAL").await.contains("cheapest"));

        table.copy_on_write(|row| row[0] == Some(1) && row[2] == Some(9));
        assert!(explain(&mut harness).await.contains("Partitions: p1"));
        assert_refreshes(&mut harness, query, "PCT").await;

        table.copy_on_write(|row| row[2] == Some(11));
        assert_refreshes(&mut harness, query, "FULL").await;

        harness.rows("ALTER MATERIALIZED VIEW default_catalog.db.v SET ('refresh_mode' = 'pct')").await;
        table.append(series(0..1, 10));
        assert!(assert_refreshes(&mut harness, query, "PCT").await.contains("\"refresh_mode\" is \"pct\""));
    });
}

#[test]
fn a_delta_falls_back_when_its_files_are_gone_or_it_does_not_fit() {
    block_on(async {
        let (harness, mut table) = with_view(series(0..50, 5), DELTAS, SUMS).await;
        table.copy_on_write(|row| row[2] == Some(3));
        table.vacuum();
        let mut harness = harness.reopened().await;
        assert_eq!(harness.answer(SUMS).await, harness.answer_without_views(SUMS).await);
        assert!(assert_refreshes(&mut harness, SUMS, "FULL").await.contains("does not exist"));
        table.append(series(0..1, 5));
        assert_refreshes(&mut harness, SUMS, "INCREMENTAL").await;

        let query = "SELECT n, repeat('x', 2000 + k) AS wide FROM t WHERE k > 0";
        let (harness, mut table) = with_view(series(0..20_000, 2), DELTAS, query).await;
        let mut config = Config::default();
        config.query_memory.0 = 16 << 20;
        let mut harness = harness.reopened_with(config).await;
        table.copy_on_write(|row| row[2] > Some(1));
        assert!(assert_refreshes(&mut harness, query, "FULL").await.contains("ran out of memory"));
    });
}

#[test]
fn a_compaction_reads_and_writes_no_data() {
    block_on(async {
        let (mut harness, mut table) = with_view(series(0..50, 5), "", SUMS).await;
        table.merge_on_read(|row| row[2] == Some(3), series(50..52, 5));
        assert_refreshes(&mut harness, SUMS, "INCREMENTAL").await;
        let expected = harness.answer(STORED).await.1;
        table.compact();
        table.vacuum();
        std::fs::remove_file(harness.lake_path("t/2.parquet")).unwrap();
        let mut harness = harness.reopened().await;
        let files = view_files(&harness);
        assert_eq!(harness.answer(SUMS).await.1, expected);
        harness.refresh("v").await;
        assert_eq!(harness.last_refresh("v").await.0, "INCREMENTAL");
        assert_eq!((view_files(&harness), harness.answer(STORED).await.1), (files, expected));
    });
}

#[test]
fn definitions_without_a_delta_are_refused_by_name_or_refreshed_in_full() {
    block_on(async {
        for (query, obstacle) in [
            ("SELECT k, n, now() > '2000-01-01' AS is_late FROM t", "changes between runs"),
            ("SELECT k, rank() OVER (ORDER BY n) AS place FROM t", "a window function"),
            ("SELECT n FROM t ORDER BY n DESC LIMIT 3", "a LIMIT"),
            ("SELECT max(s) FROM (SELECT sum(x) AS s FROM t GROUP BY k) g", "may give another value"),
        ] {
            let (mut harness, mut table) = with_view(series(0..50, 5), "", query).await;
            table.append(series(50..51, 5));
            assert!(assert_refreshes(&mut harness, query, "FULL").await.contains(obstacle), "{query}");
            let demand = "ALTER MATERIALIZED VIEW default_catalog.db.v SET ('refresh_mode' = 'incremental')";
            assert!(run(&mut harness.session, demand).await.unwrap_err().message.contains(obstacle), "{query}");
        }
    });
}

/// Over 100,000 rows, so that plans are parallel and have run-time filters.
#[test]
fn a_large_delta_skips_files_and_leaves_the_stored_segment() {
    block_on(async {
        let query =
            "SELECT t.k, u.k AS other, sum(t.n) AS total, max(u.n) AS top FROM t JOIN u ON t.n = u.n GROUP BY 1, 2";
        let mut harness = Harness::with_own_lake().await;
        let mut tables = ["t", "u"].map(|name| DeltaWriter::create(&harness, name, NUMBERS));
        for (table, groups) in tables.iter_mut().zip([401, 307]) {
            table.append(series(0..110_000, groups));
        }
        harness.materialize("v", "", query).await;
        let first_files = view_files(&harness);
        for (table, groups) in tables.iter_mut().zip([401, 307]) {
            table.append(series(123_000..124_000, groups));
        }
        let total = format!("SELECT count(*), sum(total), sum(top), count(k), count(other) FROM ({query}) g");
        let stored = total.replace(query, STORED);
        for round in 0..2 {
            let expected = harness.answer_without_views(&total).await.1;
            assert!(harness.uses_a_view(&total).await);
            assert_eq!(harness.answer(&total).await.1, expected);
            harness.refresh("v").await;
            assert_eq!(harness.last_refresh("v").await.0, "INCREMENTAL");
            assert_eq!(harness.answer(&stored).await.1, expected);
            if round == 0 {
                tables[1].merge_on_read(|row| (123_050..123_200).contains(&row[2].unwrap()), Vec::new());
                let explained = explain(&mut harness).await;
                assert!(explained.contains("0 rows added and 150 removed") && explained.contains("runtime_filters=1"));
            }
        }
        let harness = harness.reopened().await;
        assert!(first_files.iter().all(|file| view_files(&harness).contains(file)));
    });
}

#[test]
fn many_deltas_leave_few_segments() {
    block_on(async {
        let (mut harness, mut table) = with_view(series(0..200, 40), DELTAS, SUMS).await;
        for round in 0..14 {
            table.merge_on_read(|row| row[2] == Some(round), series(3 * round..3 * round + 3, 40));
            harness.refresh("v").await;
        }
        let mut harness = harness.reopened().await;
        assert_refreshes(&mut harness, SUMS, "INCREMENTAL").await;
        assert!(view_files(&harness).len() <= 5 * 3, "{:?}", view_files(&harness));
    });
}

#[test]
fn a_stale_view_answers_exactly_and_keeps_its_stored_rows() {
    block_on(async {
        let (mut harness, mut table) = with_view(series(0..100, 5), "", SUMS).await;
        let before = harness.answer(STORED).await.1;
        let total = |k| format!("SELECT sum(n) FROM t WHERE k = {k}");
        for (added, expected) in [(101, "1071"), (1001, "2072")] {
            table.append(series(added..added + 1, 5));
            assert_eq!(harness.rows(&total(1)).await, [[expected]]);
            let files = view_files(&harness);
            // From the plan cache, and then planned anew. Neither computes the delta again.
            assert_eq!(harness.rows(&total(2)).await, [["990"]]);
            assert_eq!(harness.rows(&total(1)).await, [[expected]]);
            assert!(harness.uses_a_view(&total(1)).await);
            assert_eq!(view_files(&harness), files);
        }
        assert_eq!(harness.answer(STORED).await.1, before);
        let both = format!("SELECT ({}), total FROM default_catalog.db.v WHERE k = 1", total(1));
        assert_eq!(harness.rows(&both).await, [["2072", "970"]]);
        harness.rows("SET enable_materialized_view_transparent_union_rewrite = false").await;
        assert!(!harness.uses_a_view(&total(1)).await);
    });
}

#[test]
fn an_outer_view_is_as_stale_as_its_inner_one_and_follows_it_by_deltas() {
    block_on(async {
        let (mut harness, mut table) = with_view(series(0..400, 40), "", SUMS).await;
        let outer = "SELECT k % 2 AS parity, sum(total) AS total FROM default_catalog.db.v GROUP BY 1";
        harness.materialize("outer_view", "", outer).await;
        let query = "SELECT k % 2, sum(n) FROM t GROUP BY 1";
        for round in 0..2 {
            table.append(series(401 + round..402 + round, 40));
            harness.refresh("outer_view").await;
            let expected = harness.answer_without_views(query).await;
            assert_eq!(harness.answer(query).await, expected);
            harness.refresh("v").await;
            // Opening collects the files that the inner view has replaced, but for those that the outer one needs.
            harness = harness.reopened().await;
            assert_eq!(harness.answer(query).await, expected);
            harness.refresh("outer_view").await;
            assert_eq!(harness.last_refresh("outer_view").await.0, "INCREMENTAL");
            assert_eq!(harness.answer("SELECT * FROM default_catalog.db.outer_view").await.1, expected.1);
        }
    });
}

/// NaN is the greatest value, as in DuckDB and Spark, wherever it comes among a group's rows.
#[test]
fn extremes_of_nan_and_infinity_agree_in_tables_deltas_and_stale_views() {
    block_on(async {
        let floats = |pairs: &[(i32, f64)]| {
            let keys: ArrayRef = Arc::new(Int32Array::from_iter_values(pairs.iter().map(|pair| pair.0)));
            let values: ArrayRef = Arc::new(Float64Array::from_iter_values(pairs.iter().map(|pair| pair.1)));
            RecordBatch::try_from_iter([("k", keys), ("x", values)]).unwrap()
        };
        let query = "SELECT k, min(x) AS least_x, max(x) AS most, min(CAST(x AS FLOAT)) FILTER (WHERE k < 3) AS narrow
                     FROM t GROUP BY k";
        let mut harness = Harness::with_own_lake().await;
        let first = [(1, 1.0), (1, f64::NAN), (1, 2.0), (2, 4.0), (3, f64::INFINITY), (4, f64::NEG_INFINITY)];
        harness.write("t/a.parquet", &floats(&first));
        harness.materialize("v", DELTAS, query).await;
        harness.write("t/b.parquet", &floats(&[(1, 5.0), (2, f64::NAN), (2, 6.0)]));

        let expected = harness.answer_without_views(query).await.1;
        let number = |text: &String| text.parse::<f64>().map_or(text.clone(), |number| number.to_string());
        let parsed = Vec::from_iter(expected.iter().map(|row| Vec::from_iter(row.iter().map(number)).join(" ")));
        assert_eq!(parsed, ["1 1 NaN 1", "2 4 NaN 4", "3 inf inf NULL", "4 -inf -inf NULL"]);
        assert!(harness.uses_a_view(query).await);
        assert_eq!(harness.answer(query).await.1, expected);
        assert_refreshes(&mut harness, query, "INCREMENTAL").await;
    });
}

#[test]
fn keys_are_checked_on_the_rows_that_changed() {
    block_on(async {
        const KEYS: &str = "PROPERTIES ('foreign_key_constraints' = 't(k) REFERENCES u(n)')";
        const QUERY: &str = "SELECT count(*) FROM t";
        let mut harness = Harness::with_own_lake().await;
        let [mut children, mut parents] = ["t", "u"].map(|name| DeltaWriter::create(&harness, name, NUMBERS));
        children.append(rows(&[(Some(1), None), (Some(2), None)]));
        parents.append(series(0..5, 2));
        harness.materialize("v", KEYS, "SELECT u.k, count(*) AS n FROM t JOIN u ON t.k = u.n GROUP BY 1").await;
        for (step, holds) in (0..).zip([true, false, true, false, true, false, true, true]) {
            match step {
                0 => children.append(rows(&[(Some(3), None)])),
                1 => children.append(rows(&[(Some(7), None)])),
                2 => parents.append(series(7..9, 2)),
                3 => parents.merge_on_read(|row| row[2] == Some(1), Vec::new()),
                4 => parents.append(series(1..2, 2)),
                5 => parents.append(series(0..1, 2)),
                6 => parents.merge_on_read(|row| row[2] == Some(0), Vec::new()),
                _ => parents.copy_on_write(|row| row[2] == Some(4)),
            }
            harness.refresh("v").await;
            assert_eq!(harness.uses_a_view(QUERY).await, holds, "step {step}");
            assert_eq!(harness.answer(QUERY).await, harness.answer_without_views(QUERY).await);
        }

        children.compact();
        let files = std::fs::read_dir(harness.lake_path("t")).unwrap().map(|file| file.unwrap().path());
        files.filter(|file| file.is_file()).for_each(|file| std::fs::remove_file(file).unwrap());
        let mut harness = harness.reopened().await;
        harness.refresh("v").await;
        assert_eq!(harness.rows(QUERY).await, [["4"]]);
    });
}

#[test]
fn a_view_is_sorted_alike_in_memory_and_on_disk_and_keeps_wide_decimals() {
    block_on(async {
        // Its values outgrow 18 digits partway.
        const QUERY: &str = "SELECT k, n, CAST(k AS DECIMAL(10, 0)) * 12500000000000000 + n AS wide FROM t";
        for memory in [1 << 30, 32 << 20] {
            let mut config = Config::default();
            config.query_memory.0 = memory;
            let mut harness = Harness::with_own_lake_and(config).await;
            DeltaWriter::create(&harness, "t", NUMBERS).append(series(0..150_000, 100));
            harness.materialize("v", "ORDER BY (k, n)", QUERY).await;
            for (k, wide) in [(1, "12500000000149901"), (99, "1237500000000149999")] {
                let greatest = format!("SELECT count(*), max(wide) FROM default_catalog.db.v WHERE k = {k}");
                assert_eq!(harness.rows(&greatest).await, [["1500", wide]]);
                let found = format!("SELECT k FROM default_catalog.db.v WHERE wide = {wide}");
                assert_eq!(harness.rows(&found).await, [[k.to_string()]]);
            }
            assert_eq!(view_files(&harness).len(), 4);
        }
    });
}
