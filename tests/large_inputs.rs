//! Plans over more than 100,000 rows run in parallel, with run-time filters. The answers follow from the formulas below.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int32Array, RecordBatch, StringArray};
use hydrofoil_conf::{Config, ErrorKind};

use crate::harness::{Harness, block_on, run};

const ROWS: i32 = 120_000;

async fn with_big_table(config: Config) -> Harness {
    let harness = Harness::with_own_lake_and(config).await;
    for (file, first) in (0..ROWS).step_by(40_000).enumerate() {
        let ids = || first..first + 40_000;
        let columns: [(_, ArrayRef); 4] = [
            ("id", Arc::new(Int32Array::from_iter_values(ids()))),
            ("late", Arc::new(ids().map(|id| (id >= 80_000).then_some(id % 1000)).collect::<Int32Array>())),
            ("x", Arc::new(Float64Array::from_iter_values(ids().map(|id| [0.0, -0.0, 1.0, 2.0][id as usize % 4])))),
            ("word", Arc::new(StringArray::from_iter_values(ids().map(|id| format!("{id:040}"))))),
        ];
        harness.write(&format!("big/{file}.parquet"), &RecordBatch::try_from_iter(columns).unwrap());
    }
    harness
}

#[test]
fn run_time_filters_drop_no_row_that_is_needed() {
    block_on(async {
        let mut harness = with_big_table(Config::default()).await;
        for (query, expected) in [
            ("SELECT min(id), max(id * 2) FROM big", vec!["0", "239998"]),
            ("SELECT min(id), max(late) FROM big", vec!["0", "999"]),
            ("SELECT count(*) FROM big JOIN (SELECT x AS zero FROM big WHERE id = 0) z ON x = zero", vec!["60000"]),
            ("SELECT count(*) FROM big WHERE x IN (0, 7, 8, 9, 10)", vec!["60000"]),
            ("SELECT count(*) FROM big WHERE x = 0 OR x = 7 OR x = 8 OR x = 9", vec!["60000"]),
            ("SELECT count(*) FROM big WHERE x NOT IN (0, 1, 8, id + 3)", vec!["30000"]),
            (
                "SELECT count(*) FROM big a JOIN (SELECT late FROM big WHERE id IN (5, 80007)) b ON a.late <=> b.late",
                vec!["80040"],
            ),
            ("SELECT count(*) FROM big WHERE id NOT IN (SELECT late FROM big WHERE id IN (5, 80007))", vec!["0"]),
            (
                "SELECT count(*) FROM (SELECT id FROM big WHERE id < 3) a WHERE id NOT IN (SELECT late FROM big)",
                vec!["0"],
            ),
            (
                "SELECT count(*) FROM big a LEFT JOIN (SELECT id + 1 AS id, late FROM big) b ON a.id = b.id JOIN (SELECT 7 AS n) c ON b.late = c.n WHERE a.late = 8",
                vec!["40"],
            ),
            (
                "SELECT sum(a.id), sum(b.id) FROM big a JOIN big b ON a.id = b.id + 1 JOIN (SELECT id AS n FROM big WHERE word LIKE '%0000000000000000000000000000000000007') c ON b.id + 0 * a.id = c.n",
                vec!["8", "7"],
            ),
            (
                "SELECT a.id, b.id FROM big a JOIN big b ON a.id + b.id = 119999 AND a.id = 119999 - b.id ORDER BY b.id LIMIT 1",
                vec!["119999", "0"],
            ),
            ("SELECT id FROM big ORDER BY late, id DESC LIMIT 1", vec!["79999"]),
            ("SELECT id FROM big ORDER BY late DESC, id DESC LIMIT 1", vec!["119999"]),
        ] {
            assert_eq!(harness.rows(query).await, [expected], "{query}");
        }
    });
}

#[test]
fn a_test_for_existence_does_not_try_every_pair_of_a_repeated_key() {
    block_on(async {
        let mut harness = with_big_table(Config::default()).await;
        let few = "(SELECT id, x FROM big WHERE id < 60000)";
        for (outer, inner, expected) in [("big", few, "120000"), (few, "big", "60000")] {
            for (test, expected) in [("EXISTS", expected), ("NOT EXISTS", "0")] {
                let others = format!("SELECT 1 FROM {inner} b WHERE a.x = b.x AND a.id <> b.id");
                let query = format!("SELECT count(*) FROM {outer} a WHERE {test} ({others})");
                assert_eq!(harness.rows(&query).await, [[expected]], "{query}");
            }
        }
    });
}

#[test]
fn totals_by_code_and_in_64_bits_are_exact() {
    block_on(async {
        let mut harness = with_big_table(Config::default()).await;
        for (query, expected) in [
            (
                "SELECT sum(id), count(late), sum(late), count(*) FROM big",
                vec!["7199940000", "40000", "19980000", "120000"],
            ),
            ("SELECT sum(CASE WHEN late < 2 THEN late + 0.5 WHEN id < 3 THEN id END) FROM big", vec!["83.0"]),
            (
                "SELECT sum(CASE WHEN id < 0 THEN id END), count(CASE WHEN id < 9 THEN 1 END) FROM big",
                vec!["NULL", "9"],
            ),
            // The products fit 64 bits in the first batches only, and their sums in none.
            ("SELECT sum(id * 100000000000000.0) FROM big", vec!["719994000000000000000000.0"]),
            ("SELECT sum(id * 10000000000000.0) FROM big", vec!["71999400000000000000000.0"]),
            (
                "SELECT sum(late), count(*), sum(id) FROM big GROUP BY late ORDER BY 2 DESC LIMIT 1",
                vec!["NULL", "80000", "3199960000"],
            ),
            (
                "SELECT sum(late), sum(id) FILTER (WHERE id < 81000) FROM big GROUP BY late HAVING late = 7",
                vec!["280", "80007"],
            ),
            ("SELECT count(*), sum(late) FROM big WHERE id < 0 GROUP BY ROLLUP (word)", vec!["0", "NULL"]),
        ] {
            assert_eq!(harness.rows(query).await, [expected], "{query}");
        }
        let failure = run(&mut harness.session, "SELECT sum(id * 100000000000000) FROM big").await.unwrap_err();
        assert!(failure.to_string().contains("overflows"), "{failure}");
    });
}

#[test]
fn distinct_counts_and_nested_values_of_many_groups_fit_little_memory() {
    block_on(async {
        let mut config = Config::default();
        config.query_memory.0 = 8 << 20;
        let mut harness = with_big_table(config).await;
        let lists = "(SELECT id, [word, word] AS words FROM big)";
        for (query, expected) in [
            (
                "SELECT sum(a), sum(b), sum(c) FROM (SELECT count(DISTINCT word) AS a, count(DISTINCT late) AS b, \
                 count(DISTINCT x) FILTER (WHERE id < 3) AS c FROM big GROUP BY id % 30000) g"
                    .into(),
                vec!["120000", "30000", "3"],
            ),
            (
                "SELECT count(DISTINCT word), count(DISTINCT x), any_value(late) FROM big WHERE id < 0 GROUP BY ROLLUP (id)"
                    .into(),
                vec!["0", "0", "NULL"],
            ),
            (
                "SELECT count(a), sum(a) FROM (SELECT any_value(late) AS a FROM big GROUP BY id % 60000) g".into(),
                vec!["40000", "19980000"],
            ),
            (
                format!("SELECT sum(array_length(a)) FROM (SELECT any_value(words) AS a FROM {lists} l GROUP BY id DIV 2) g"),
                vec!["120000"],
            ),
            (
                format!("SELECT count(*) FROM {lists} a JOIN {lists} b ON a.id = b.id AND a.words[1] >= b.words[a.id % 2 + 1]"),
                vec!["120000"],
            ),
        ] {
            assert_eq!(harness.rows(&query).await, [expected], "{query}");
        }
    });
}

#[test]
fn what_outgrows_memory_spills_or_fails_and_the_next_query_runs() {
    block_on(async {
        let mut config = Config::default();
        config.query_memory.0 = 1 << 20;
        let mut harness = with_big_table(config).await;
        for (query, expected) in [
            ("SELECT count(*) FROM big a JOIN big b ON a.word = b.word", "120000"),
            ("SELECT count(b.word) FROM big a LEFT JOIN big b ON a.id = b.id + 20000", "100000"),
            ("SELECT count(*) FROM (SELECT word FROM big GROUP BY word HAVING count(late) = 1) words", "40000"),
            ("SELECT sum(n) FROM (SELECT rank() OVER (PARTITION BY id DIV 3 ORDER BY word) AS n FROM big) r", "240000"),
        ] {
            assert_eq!(harness.rows(query).await, [[expected]], "{query}");
        }
        let unequal = run(&mut harness.session, "SELECT count(*) FROM big a JOIN big b ON a.word < b.word").await;
        assert_eq!(unequal.unwrap_err().kind, ErrorKind::ResourceLimit);
        assert_eq!(harness.rows("SELECT count(late) FROM big").await, [["40000"]]);
    });
}

#[test]
fn sharing_a_subplan_keeps_its_order_and_never_waits_for_itself() {
    block_on(async {
        let mut harness = with_big_table(Config::default()).await;
        harness.rows("SET disabled_optimizations = 'small_plans'").await;
        let nth = |skip| format!("(SELECT id FROM big ORDER BY id DESC LIMIT 1 OFFSET {skip})");
        let first = "(SELECT id FROM big ORDER BY id DESC LIMIT 100000)";
        let nth_of_first = |skip| format!("(SELECT id FROM {first} f LIMIT 1 OFFSET {skip})");
        let pairs = "FROM big a JOIN big b ON a.id = b.id";
        for (query, expected) in [
            (format!("SELECT {}, {}", nth(10_000), nth(50_000)), vec!["109999", "69999"]),
            (format!("SELECT {}, {}", nth_of_first(10_000), nth_of_first(50_000)), vec!["109999", "69999"]),
            ("SELECT max(id - (SELECT min(late) + 1 FROM big)) FROM big".to_owned(), vec!["119998"]),
            (format!("SELECT count(*) {pairs} WHERE a.id > (SELECT max(a.id) {pairs} WHERE a.late = 0)"), vec!["999"]),
            ("SELECT count(*) FROM big WHERE id = 5 GROUP BY GROUPING SETS ((id, late))".to_owned(), vec!["1"]),
        ] {
            assert_eq!(harness.rows(&query).await, [expected], "{query}");
        }
    });
}

#[test]
fn copies_of_conditions_do_not_multiply() {
    block_on(async {
        let mut harness = with_big_table(Config::default()).await;
        let few = "WITH few AS (SELECT * FROM (VALUES (1), (2), (3)) v (id))";
        let joins = (1..100).map(|at| format!("JOIN few t{at} ON t{at}.id = t{}.id", at - 1));
        let bounds = (0..100).map(|at| format!("t{at}.id < {}", at + 3));
        let (joins, bounds) = (Vec::from_iter(joins).join(" "), Vec::from_iter(bounds).join(" AND "));
        assert_eq!(harness.rows(&format!("{few} SELECT count(*) FROM few t0 {joins} WHERE {bounds}")).await, [["2"]]);

        let branches = ["SELECT id FROM few"; 10].join(" UNION ALL ");
        let next = |inner, _| format!("SELECT min(id) + 0 FROM ({branches}) u WHERE id >= ({inner})");
        let nested = (0..7).fold("SELECT 2".to_owned(), next);
        assert_eq!(harness.rows(&format!("{few} {nested}")).await, [["2"]]);
    });
}

#[test]
fn the_padding_of_an_anti_join_stays_null_when_joins_move_above_it() {
    block_on(async {
        let mut harness = with_big_table(Config::default()).await;
        let query = "SELECT a.id + b.id + coalesce(c.id, 0) FROM (SELECT id FROM big WHERE id < 3) a \
            LEFT JOIN big b ON a.id = b.late LEFT JOIN (SELECT id FROM big WHERE id < 2) c ON a.id = c.id \
            WHERE c.id IS NULL AND a.id + coalesce(b.id, 0) < 81000";
        assert_eq!(harness.rows(query).await, [["80004"]]);
    });
}
