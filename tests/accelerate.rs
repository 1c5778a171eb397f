//! After `ACCELERATE`, the query uses the new view whatever its filters' values, and its answers do not change.
//! `HYDROFOIL_SEEDS=1000` makes a long run.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Date32Array, Decimal128Array, Int32Array, RecordBatch, StringArray};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::harness::{Harness, block_on, run, setting};

const VIEWS: &str = "SELECT 1 FROM information_schema.materialized_views";
const SOURCES: &[&str] = &[
    "sales JOIN items ON item = id",
    "items i JOIN sales s ON i.id = s.item AND s.qty <> i.weight",
    "sales LEFT JOIN items ON item = id",
    "(SELECT s.*, colour, weight FROM sales s, items WHERE id = item) joined",
    "(SELECT * FROM sales WHERE item IN (SELECT id FROM items WHERE weight > 0)) s JOIN items ON id = item",
    "(SELECT * FROM sales WHERE item NOT IN (SELECT id FROM items WHERE weight > 1)) s JOIN items ON id = item",
    "(SELECT * FROM sales JOIN items ON id = item WHERE qty NOT IN (SELECT id FROM items WHERE id > 2)) s",
    "(SELECT * FROM sales WHERE item < 5) s FULL JOIN (SELECT * FROM items WHERE weight > 0) i ON id = item",
    "sales FULL JOIN items ON id = item",
];
const KEYS: &[&str] = &["region", "colour", "date_trunc('month', day)", "qty % 2", "coalesce(region, 'it''s')"];
const AGGREGATES: &[&str] = &[
    "count(*)",
    "sum(price)",
    "avg(qty)",
    "min(price)",
    "max(day)",
    "sum(price * (1 - -qty))",
    "count(DISTINCT weight)",
    "sum(CASE WHEN colour LIKE 'r%' THEN price ELSE 0 END)",
];
/// `#` is a number, `@` a date and `$` a region.
const FILTERS: &[&str] = &[
    "region = $",
    "region IN ($, $)",
    "# <= qty",
    "qty + 1 <> #",
    "day BETWEEN @ AND DATE @",
    "day >= @ - INTERVAL 3 DAY",
    "month(day) = #",
    "(qty > # OR region = $)",
    "NOT (region LIKE $)",
    "price IS NOT NULL",
    "weight >= #",
];

fn write_shop(harness: &Harness, random: &mut StdRng) {
    const ROWS: usize = 3000;
    fn values<T>(random: &mut StdRng, rows: usize, value: impl Fn(&mut StdRng) -> T) -> Vec<Option<T>> {
        (0..rows).map(|_| (!random.random_ratio(1, 12)).then(|| value(random))).collect()
    }
    let prices = Decimal128Array::from(values(random, ROWS, |random| random.random_range(-500..5000)));
    let sales: [(_, ArrayRef); 5] = [
        ("day", Arc::new(Date32Array::from(values(random, ROWS, |random| 19_723 + 25 * random.random_range(0..4))))),
        (
            "region",
            Arc::new(StringArray::from(values(random, ROWS, |random| *["east", "west"].choose(random).unwrap()))),
        ),
        ("item", Arc::new(Int32Array::from(values(random, ROWS, |random| random.random_range(0..7))))),
        ("qty", Arc::new(Int32Array::from(values(random, ROWS, |random| random.random_range(0..4))))),
        ("price", Arc::new(prices.with_precision_and_scale(9, 2).unwrap())),
    ];
    harness.write("sales/0.parquet", &RecordBatch::try_from_iter(sales).unwrap());
    let items: [(_, ArrayRef); 3] = [
        ("id", Arc::new(Int32Array::from(vec![0, 1, 2, 3, 3, 9]))),
        ("colour", Arc::new(StringArray::from(values(random, 6, |random| *["red", ""].choose(random).unwrap())))),
        ("weight", Arc::new(Int32Array::from(vec![Some(1), Some(2), None, Some(2), Some(0), Some(1)]))),
    ];
    harness.write("items/0.parquet", &RecordBatch::try_from_iter(items).unwrap());
}

fn template(random: &mut StdRng) -> String {
    let mut some = |choices: &[&'static str], fewest| {
        let count = random.random_range(fewest..fewest + 3);
        choices.choose_multiple(random, count).copied().collect::<Vec<_>>()
    };
    let (keys, aggregates, filters) = (some(KEYS, 0), some(AGGREGATES, 1), some(FILTERS, 1).join(" AND "));
    let outputs = keys.iter().chain(&aggregates).enumerate().map(|(place, output)| format!("{output} AS c{place}"));
    let (outputs, source) = (outputs.collect::<Vec<_>>(), SOURCES.choose(random).unwrap());
    let grouping = if keys.is_empty() { String::new() } else { format!(" GROUP BY {}", keys.join(", ")) };
    let (select, all) = (outputs.join(", "), (1..=outputs.len()).map(|place| place.to_string()).collect::<Vec<_>>());
    match random.random_range(0..4) {
        0 => format!("SELECT {select} FROM {source} WHERE {filters}{grouping}"),
        1 => format!("WITH base AS (SELECT * FROM {source}) SELECT {select} FROM base WHERE {filters}{grouping}"),
        2 => format!(
            "SELECT {select} FROM {source} WHERE {filters}{grouping} HAVING count(*) > # ORDER BY {} LIMIT 3",
            all.join(", ")
        ),
        _ => format!(
            "WITH g AS (SELECT {select} FROM {source} WHERE {filters}{grouping}) SELECT max(c0), count(*) FROM g"
        ),
    }
}

fn fill(template: &str, random: &mut StdRng) -> String {
    let piece = |letter| match letter {
        '#' => random.random_range(0..4).to_string(),
        '@' => format!("'2024-0{}-{}'", random.random_range(1..4), random.random_range(10..29)),
        '$' => ["'east'", "'west'", "'north'"].choose(random).unwrap().to_string(),
        other => other.to_string(),
    };
    template.chars().map(piece).collect()
}

async fn assert_served(harness: &mut Harness, query: &str) {
    assert!(harness.uses_a_view(query).await, "{query}\n{:?}", harness.rows(&format!("TRACE REASON MV {query}")).await);
    assert_eq!(harness.answer(query).await, harness.answer_without_views(query).await, "{query}");
}

#[test]
fn an_accelerated_query_uses_its_view_with_other_literals() {
    let seeds = setting("HYDROFOIL_SEEDS", 24);
    block_on(async move {
        for seed in 0..seeds {
            let (mut harness, mut random) = (Harness::with_own_lake().await, StdRng::seed_from_u64(seed));
            write_shop(&harness, &mut random);
            let template = template(&mut random);
            let first =
                if seed % 2 == 0 { fill(&template, &mut random) } else { template.replace(['#', '@', '$'], "?") };
            harness.rows(&format!("ACCELERATE {first}")).await;
            for _ in 0..3 {
                assert_served(&mut harness, &fill(&template, &mut random)).await;
            }
        }
    });
}

#[test]
fn a_query_in_trinos_dialect_gets_a_view_in_that_dialect() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_shop(&harness, &mut StdRng::seed_from_u64(0));
        harness.rows("SET sql_dialect = 'trino'").await;
        for (query, values) in [
            (
                "SELECT qty / 2, sum(price) / 3 FROM sales WHERE day >= ? GROUP BY 1",
                ["DATE '2024-01-26'", "DATE '2024-03-01'"],
            ),
            (
                r#"SELECT "Region" || '\', sum(CAST(price AS decimal(12, 0))) FROM sales WHERE qty = ? GROUP BY 1"#,
                ["1", "2"],
            ),
            (
                "SELECT day_of_week(day), count(*) FROM sales JOIN items ON id = item WHERE colour = ? GROUP BY 1",
                ["'red'", "''"],
            ),
            ("SELECT count(*) FROM sales WHERE item IN (SELECT id FROM items) AND qty > ?", ["0", "2"]),
        ] {
            let view = harness.rows(&format!("ACCELERATE {query}")).await.remove(0).remove(0);
            for value in values {
                assert_served(&mut harness, &query.replace('?', value)).await;
            }
            harness.rows(&format!("DROP MATERIALIZED VIEW {view}")).await;
        }
    });
}

#[test]
fn a_parameter_may_stand_in_an_aggregate_a_key_or_any_filter() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_shop(&harness, &mut StdRng::seed_from_u64(0));
        for query in [
            "SELECT sum(CASE WHEN qty = ? THEN price END), avg(if(item > ?, price, NULL)) FROM sales",
            "SELECT sum(? * price), max(price) FILTER (WHERE qty > ?), count_if(item < ?) FROM sales",
            "SELECT qty > ?, sum(price) FROM sales GROUP BY 1",
            "SELECT sum(price) FROM sales WHERE ? BETWEEN qty AND item",
            "SELECT region, percentile_cont(price, 0.5) FROM sales WHERE qty >= ? GROUP BY 1",
            "SELECT count(*) FROM sales, items i WHERE EXISTS (SELECT 1 FROM items j WHERE j.id = qty) \
             AND i.id = item AND i.weight < ?",
            "SELECT region, count(*) FROM sales WHERE item NOT IN (SELECT id FROM items) AND qty > ? GROUP BY 1",
            "SELECT count(*) FROM sales WHERE item NOT IN (SELECT weight FROM items) AND qty > ?",
            "SELECT sum(price) FROM sales, items WHERE qty NOT IN (SELECT id FROM items WHERE weight = 2) \
             AND id = item AND weight > ? AND item IN (SELECT id FROM items)",
            "SELECT colour, sum(price) FROM sales FULL JOIN items ON id = item WHERE qty > ? GROUP BY 1",
            "SELECT count(*) FROM sales FULL JOIN items ON id = item WHERE weight > ? AND qty < ?",
            "SELECT count(*) FROM sales FULL JOIN items ON id = item WHERE coalesce(weight, 0) >= ?",
            "SELECT colour, count(s.qty) FROM (SELECT qty FROM sales JOIN items ON id = item WHERE weight > 0) s \
             FULL JOIN items ON id = s.qty WHERE coalesce(weight, 0) >= ? GROUP BY 1",
        ] {
            let view = harness.rows(&format!("ACCELERATE {query}")).await.remove(0).remove(0);
            for value in ["0", "2", "3"] {
                assert_served(&mut harness, &query.replace('?', value)).await;
            }
            harness.rows(&format!("DROP MATERIALIZED VIEW {view}")).await;
        }
    });
}

#[test]
fn the_explained_statements_keep_names_and_literals_in_every_mode() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        let texts = ["it's", r"a\b", r"a\'b", "\"q\"", "--"].repeat(20);
        let instants =
            arrow::array::TimestampMicrosecondArray::from_iter_values((0..100).map(|hour| hour * 3_600_000_000));
        let columns: [(_, ArrayRef); 3] = [
            ("a`b \\\"c", Arc::new(StringArray::from(texts))),
            ("select", Arc::new(Int32Array::from_iter_values((0..100).map(|row| row % 2)))),
            ("at", Arc::new(instants.with_timezone("UTC"))),
        ];
        harness.write("odd table/0.parquet", &RecordBatch::try_from_iter(columns).unwrap());
        let modes = [
            ("", r#"`a``b \"c` IN ("it's", 'a\\\'b') || `select` = - -7"#),
            ("NO_BACKSLASH_ESCAPES", r#"`a``b \"c` IN ('it''s', 'a\''b')"#),
            ("ANSI_QUOTES,PIPES_AS_CONCAT", r#""a`b \""c" || '\\' IN ('it''s\\', 'a\\''b\\')"#),
        ];
        for (mode, test) in modes {
            harness.rows(&format!("SET sql_mode = '{mode}'")).await;
            let query = |value| {
                format!(
                    "SELECT /*+ SET_VAR(time_zone = '+08:00') */ date(`at`), count_if({test}) FROM `odd table` \
                     WHERE `select` = {value} GROUP BY 1"
                )
            };
            for statement in harness.rows(&format!("EXPLAIN ACCELERATE `v``1` AS {}", query(0))).await {
                harness.rows(&statement[0]).await;
            }
            let view = "default_catalog.accelerated.`v``1`";
            harness.rows(&format!("REFRESH MATERIALIZED VIEW {view} WITH SYNC MODE")).await;
            assert_served(&mut harness, &query(1)).await;
            // Of the first 16 hours, the odd ones whose remainder by 5 is 0 or 2: 5, 7 and 15.
            assert_eq!(harness.answer(&query(1)).await.1[0], ["1970-01-01", "3"], "{mode}");
            harness.rows(&format!("DROP MATERIALIZED VIEW {view}")).await;
        }
    });
}

#[test]
fn grouped_ctes_logical_views_and_subqueries_get_views() {
    const QUERIES: &[(&str, &str)] = &[
        (
            "WITH base AS (SELECT o_orderstatus, o_orderpriority, year(o_orderdate) y, count(*) n FROM orders GROUP BY 1, 2, 3) \
             SELECT o_orderstatus, sum(n) FROM base WHERE y > 199# AND o_orderpriority = '#-HIGH' GROUP BY 1",
            "ORDER BY (`o_orderpriority`, `year_o_orderdate`)",
        ),
        (
            "SELECT segment, count(*) FROM default_catalog.db.buyers WHERE region = # GROUP BY 1",
            "ORDER BY (`n_regionkey`)",
        ),
        (
            "SELECT o_orderpriority, count(*) FROM orders WHERE month(o_orderdate) = # AND EXISTS \
             (SELECT * FROM lineitem WHERE l_orderkey = o_orderkey AND l_commitdate < l_receiptdate) GROUP BY 1",
            "LEFT SEMI JOIN",
        ),
        (
            "SELECT count(*) FROM orders WHERE CAST(o_orderdate AS DATETIME) >= '1995-01-0# 00:00:00'",
            "date_trunc('day', CAST(",
        ),
        (
            "SELECT count(*) FROM orders WHERE o_orderpriority <> '#-HIGH' AND o_orderstatus <> 'F' \
             AND o_custkey % 2 <> 0 AND o_orderdate < '1995-0#-01'",
            "date_trunc('month', `orders`.`o_orderdate`)",
        ),
        (
            "SELECT count(*) FROM partsupp, part WHERE (p_partkey = ps_partkey AND p_size = #) \
             OR (p_partkey = ps_partkey AND p_mfgr = 'Manufacturer##')",
            "ON `part`.`p_partkey` = `partsupp`.`ps_partkey`",
        ),
        (
            "SELECT a.n_name, count(*) FROM nation a JOIN nation b USING (n_regionkey) JOIN supplier ON s_nationkey = b.n_nationkey \
             WHERE a.n_regionkey = # GROUP BY ROLLUP (a.n_name)",
            "AS `nation_2`",
        ),
    ];
    block_on(async {
        let mut harness = Harness::with_tpch().await;
        let buyers = "SELECT c_mktsegment, n_regionkey FROM customer JOIN nation ON c_nationkey = n_nationkey";
        harness.rows(&format!("CREATE VIEW default_catalog.db.buyers (segment, region) AS {buyers}")).await;
        for (query, expected) in QUERIES {
            let report = harness.rows(&format!("ACCELERATE {}", query.replace('#', "1"))).await;
            assert!(report[0][6].contains(expected), "{}", report[0][6]);
            let stored = harness.rows(&format!("SELECT count(*) FROM {}", report[0][0])).await;
            assert_eq!(stored[0][0], report[0][1]);
            assert_served(&mut harness, &query.replace('#', "2")).await;
        }
    });
}

/// A statement that has created its view, and has yet to prove it.
async fn half_accelerated(harness: &mut Harness) -> impl Future + use<> {
    let mut other = harness.instance.local_session();
    let statement = "ACCELERATE SELECT count(*) FROM lake.shop.sales WHERE qty = 1";
    let mut accelerating = Box::pin(async move { run(&mut other, statement).await });
    // Polled step by step, so that it cannot end after the view's creation.
    while harness.rows(VIEWS).await.is_empty() {
        assert!(futures::poll!(&mut accelerating).is_pending());
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    accelerating
}

#[test]
fn a_crash_during_the_statement_leaves_no_view() {
    let (directory, statement) = block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_shop(&harness, &mut StdRng::seed_from_u64(0));
        let statement = half_accelerated(&mut harness).await;
        (harness.directory, statement)
    });
    // With its runtime gone, it can undo nothing.
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async { drop(statement) });
    block_on(async { assert!(Harness::open(directory).await.rows(VIEWS).await.is_empty()) });
}

#[test]
fn a_cancelled_statement_leaves_nothing() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_shop(&harness, &mut StdRng::seed_from_u64(0));
        let databases = "SHOW DATABASES FROM default_catalog";
        let before = harness.rows(databases).await;
        drop(half_accelerated(&mut harness).await);
        harness.wait_for(databases, |now| *now == before).await;
    });
}

#[test]
fn a_query_too_large_to_outline_runs_and_is_refused() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        write_shop(&harness, &mut StdRng::seed_from_u64(0));
        let chained = format!("SELECT count(*) FROM sales WHERE qty=9{}", " OR qty=9".repeat(850));
        let doubled = (0..14).fold("sales".to_owned(), |inner, _| format!("(SELECT qty + qty AS qty FROM {inner}) s"));
        for query in [chained, format!("SELECT count(*) FROM {doubled} LIMIT 0")] {
            harness.rows(&query).await;
            let refusal = run(&mut harness.session, &format!("ACCELERATE {query}")).await.unwrap_err();
            assert!(refusal.message.contains("accelerate its parts one by one"), "{refusal}");
        }
    });
}
