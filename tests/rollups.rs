//! Rollups, synchronous views and asynchronous ones over native tables.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::harness::{Harness, block_on, run};

async fn with_table(definition: &str) -> Harness {
    let mut harness = Harness::with_own_lake().await;
    harness.rows("USE default_catalog.db").await;
    harness.rows(&format!("CREATE TABLE {definition}")).await;
    harness
}

/// The rollup that answers the query as it is stored, which must give the table's answer.
async fn rollup_for(harness: &mut Harness, query: &str) -> Option<String> {
    assert_eq!(harness.answer(query).await, harness.answer_without_views(query).await, "{query}");
    harness.rows("SET enable_materialized_view_transparent_union_rewrite = false").await;
    let plan = harness.rows(&format!("EXPLAIN {query}")).await.concat().concat();
    harness.rows("SET enable_materialized_view_transparent_union_rewrite = true").await;
    Some(plan.split_once("rollup: ")?.1.split(',').next()?.to_owned())
}

async fn wait_for_rollup(harness: &mut Harness, query: &str, name: &str) {
    let hint = "SELECT /*+ SET_VAR(enable_materialized_view_transparent_union_rewrite = false) */";
    let explain = format!("EXPLAIN {}", query.replacen("SELECT", hint, 1));
    harness.wait_for(&explain, |plan| plan.concat().concat().contains(&format!("rollup: {name},"))).await;
    // A compaction may put the rollup behind again at any moment, so the plan is not asked for twice.
    assert_eq!(harness.answer(query).await, harness.answer_without_views(query).await, "{query}");
}

async fn error(harness: &mut Harness, statement: &str) -> String {
    run(&mut harness.session, statement).await.unwrap_err().message
}

#[test]
fn rollups_follow_every_write_in_every_model() {
    let tables = [
        ("v INT, w INT) DUPLICATE KEY (id, shop)", true),
        ("v BIGINT SUM, w INT MAX) AGGREGATE KEY (id, shop)", false),
        ("v INT, w INT) UNIQUE KEY (id, shop)", false),
        ("v INT, w INT) PRIMARY KEY (id, shop)", true),
    ];
    block_on(async move {
        for (seed, (rest, tests_values)) in (0..).zip(tables) {
            let rollup = "DISTRIBUTED BY HASH (id) BUCKETS 2 ROLLUP (by_shop (shop, w))";
            let mut harness = with_table(&format!("t (id INT NOT NULL, shop INT NOT NULL, {rest} {rollup}")).await;
            let totals =
                "SELECT shop, sum(v) AS total, count(v) AS n, min(v) AS least FROM t WHERE id > 1 GROUP BY shop";
            harness.rows(&format!("CREATE MATERIALIZED VIEW totals AS {totals}")).await;
            let random = &mut StdRng::seed_from_u64(seed);
            for step in 0..14 {
                let mut row = |_| {
                    let v = if random.random_ratio(1, 8) {
                        "NULL".to_owned()
                    } else {
                        random.random_range(-9..9).to_string()
                    };
                    format!("({}, {}, {v}, {})", random.random_range(0..20), random.random_range(0..4), step % 5)
                };
                let rows = Vec::from_iter((0..12).map(&mut row)).join(", ");
                let statement = match step {
                    3 | 9 => format!("DELETE FROM t WHERE {} = 2", if tests_values { "w" } else { "shop" }),
                    5 if rest.contains("PRIMARY") => "UPDATE t SET v = v + 1 WHERE shop = 1".to_owned(),
                    7 => "ALTER TABLE t COMPACT".to_owned(),
                    10 => format!("INSERT OVERWRITE t VALUES {rows}"),
                    12 => "TRUNCATE TABLE t".to_owned(),
                    _ => format!("INSERT INTO t VALUES {rows}"),
                };
                harness.rows(&statement).await;
                let by_name = harness.answer("SELECT * FROM totals [_SYNC_MV_]").await.1;
                assert_eq!(by_name, harness.answer_without_views(totals).await.1, "{rest}: {statement}");
                wait_for_rollup(&mut harness, totals, "totals").await;
                wait_for_rollup(&mut harness, "SELECT shop, max(w) FROM t GROUP BY shop", "by_shop").await;
            }
            // Only the first builds went through the queue of refreshes.
            assert_eq!(harness.rows("SELECT count(*) FROM information_schema.task_runs").await, [["2"]]);
        }
    });
}

#[test]
fn a_rollup_belongs_to_its_table() {
    const COLUMNS: &str = "(day DATE, shop INT, qty INT SUM, top INT MAX) AGGREGATE KEY (day, shop)";
    block_on(async {
        let mut harness = with_table(&format!("t {COLUMNS}")).await;
        harness.rows(&format!("CREATE TABLE u {COLUMNS} ROLLUP (r (day, qty))")).await;
        harness.rows("INSERT INTO t VALUES ('2024-01-01', 1, 2, 3), ('2024-01-02', 1, 4, 5)").await;
        harness.rows("ALTER TABLE t ADD ROLLUP r (shop, qty, top)").await;
        harness.rows("CREATE MATERIALIZED VIEW m AS SELECT t.day, max(t.top) AS top FROM db.t GROUP BY t.day").await;
        let by_shop = |table: &str, qty: &str| format!("SELECT shop, sum({qty}) FROM {table} GROUP BY shop");
        wait_for_rollup(&mut harness, &by_shop("t", "qty"), "r").await;
        assert_eq!(harness.rows("SHOW TABLES").await, [["t"], ["u"]]);
        let jobs = harness.rows("SHOW ALTER TABLE ROLLUP").await;
        let jobs = Vec::from_iter(jobs.iter().map(|job| format!("{} {} {}", job[1], job[5], job[8])));
        assert_eq!(jobs, ["u r FINISHED", "t r FINISHED", "t m FINISHED"]);
        assert_eq!(harness.rows("SHOW ALTER MATERIALIZED VIEW FROM db").await.len(), 3);
        let described = harness.rows("DESC t ALL").await;
        assert_eq!(
            Vec::from_iter(described.iter().map(|row| &row[0]).filter(|name| !name.is_empty())),
            ["t", "r", "m"]
        );

        for (statement, cause) in [
            ("ALTER TABLE t ADD ROLLUP r (day)", "already has a rollup `r`"),
            ("ALTER TABLE t ADD ROLLUP fine (day), s (shp)", "did you mean `shop`"),
            ("ALTER TABLE t DROP ROLLUP fine", "has no rollup `fine`"),
            ("CREATE TABLE w (a INT) ROLLUP (r (b))", "no column `b`"),
            ("SELECT * FROM w", "unknown table"),
            ("CREATE MATERIALIZED VIEW j AS SELECT t.shop FROM t JOIN u USING (day)", "reads one table"),
            ("CREATE MATERIALIZED VIEW j AS SELECT day FROM m", "not a native table"),
            ("CREATE MATERIALIZED VIEW j AS SELECT day, now() AS at FROM t", "now()"),
            (
                "CREATE MATERIALIZED VIEW j PROPERTIES ('mv_rewrite_staleness_second' = '9') AS SELECT day FROM t",
                "never stale",
            ),
            ("ALTER MATERIALIZED VIEW m INACTIVE", "synchronous"),
        ] {
            let message = error(&mut harness, statement).await;
            assert!(message.contains(cause), "{statement}: {message}");
        }

        for change in ["t SWAP WITH u", "u RENAME sales", "sales RENAME COLUMN qty TO units"] {
            harness.rows(&format!("ALTER TABLE {change}")).await;
        }
        wait_for_rollup(&mut harness, &by_shop("sales", "units"), "r").await;
        wait_for_rollup(&mut harness, "SELECT max(top) FROM sales WHERE day > '2024-01-01'", "m").await;
        assert_eq!(rollup_for(&mut harness, &by_shop("t", "qty")).await, None);
        assert_eq!(harness.rows("SELECT max(top) FROM m").await, [["5"]]);
        for change in ["MODIFY COLUMN shop BIGINT KEY", "DROP COLUMN top"] {
            harness.rows(&format!("ALTER TABLE sales {change}")).await;
        }
        let mut harness = harness.reopened().await;
        harness.rows("USE default_catalog.db").await;
        harness.rows("INSERT INTO sales VALUES ('2024-01-03', 2, 9)").await;
        wait_for_rollup(&mut harness, &by_shop("sales", "units"), "r").await;
        let views = "SELECT IS_ACTIVE FROM information_schema.materialized_views";
        assert_eq!(harness.rows(&format!("{views} WHERE TABLE_NAME = 'm'")).await, [["false"]]);

        harness.rows("ALTER TABLE t DROP ROLLUP r").await;
        harness.rows("DROP TABLE sales").await;
        assert!(harness.rows(views).await.is_empty());
    });
}

#[test]
fn sets_are_merged_and_count_distinct_values() {
    block_on(async {
        let mut harness = with_table("t (day INT, user_id INT, page STRING)").await;
        let sets = "bitmap_union(to_bitmap(user_id)) AS users, hll_union(hll_hash(page)) AS pages";
        harness.rows(&format!("CREATE MATERIALIZED VIEW m AS SELECT day, {sets} FROM t GROUP BY day")).await;
        let columns = "day INT, shop INT, users BITMAP BITMAP_UNION, pages HLL HLL_UNION";
        harness
            .rows(&format!("CREATE TABLE a ({columns}) AGGREGATE KEY (day, shop) ROLLUP (r (day, users, pages))"))
            .await;
        let counts = "SELECT count(DISTINCT user_id), hll_union_agg(hll_hash(page)) FROM t WHERE day < 3";
        let merged = "SELECT bitmap_union_count(users), hll_union_agg(pages) FROM a WHERE day < 3";
        for (statement, expected) in [
            ("INSERT INTO t VALUES (1, NULL, NULL)", ["0", "0"]),
            ("INSERT INTO t VALUES (1, 7, 'a'), (2, 7, 'b'), (3, 8, 'c')", ["1", "2"]),
            ("INSERT INTO t VALUES (1, 9, 'a'), (1, 7, 'd'), (2, NULL, 'e')", ["2", "4"]),
            ("DELETE FROM t WHERE user_id = 9 OR page = 'e'", ["1", "3"]),
        ] {
            harness.rows(statement).await;
            harness.rows("INSERT OVERWRITE a SELECT day, user_id, to_bitmap(user_id), hll_hash(page) FROM t").await;
            for (query, rollup) in [(counts, "m"), (merged, "r")] {
                wait_for_rollup(&mut harness, query, rollup).await;
                assert_eq!(harness.rows(query).await, [expected], "{statement}");
            }
        }
        // No bitmap holds it, so the view stays behind.
        harness.rows("INSERT INTO t VALUES (1, -1, 'a')").await;
        assert_eq!(harness.rows(counts).await, [["2", "3"]]);
    });
}

#[test]
fn the_sort_key_that_leaves_fewer_rows_is_chosen() {
    block_on(async {
        let mut harness = with_table("t (id INT NOT NULL, code INT) PRIMARY KEY (id) DISTRIBUTED BY HASH (id)").await;
        harness.write("numbers/0.parquet", &crate::refresh_triggers::numbers("n", &Vec::from_iter(0..20_000)));
        harness.rows("INSERT INTO t SELECT n, n * 7919 % 20000 FROM lake.shop.numbers").await;
        harness.rows("ALTER TABLE t ADD ROLLUP by_code (code, id)").await;
        wait_for_rollup(&mut harness, "SELECT id FROM t WHERE code = 5", "by_code").await;
        assert_eq!(rollup_for(&mut harness, "SELECT code FROM t WHERE id = 5").await, None);
        harness.rows("SET enable_sync_materialized_view_rewrite = false").await;
        assert_eq!(rollup_for(&mut harness, "SELECT id FROM t WHERE code = 5").await, None);
    });
}

#[test]
fn a_view_takes_the_deltas_of_a_native_table() {
    block_on(async {
        let definition = "t (id INT NOT NULL, shop INT, qty INT) PRIMARY KEY (id) DISTRIBUTED BY HASH (id) BUCKETS 2";
        let mut harness = with_table(definition).await;
        harness.write("numbers/0.parquet", &crate::refresh_triggers::numbers("n", &Vec::from_iter(0..5000)));
        harness.rows("INSERT INTO t SELECT n, n % 5, n % 11 FROM lake.shop.numbers").await;
        let query = "SELECT shop, sum(qty) AS total, count(*) AS n FROM t GROUP BY shop";
        harness.materialize("v", "", query).await;
        for (statements, changes) in [
            (&["INSERT INTO t VALUES (9001, 7, 1), (9002, 1, 1)"][..], "2 rows added and 0 removed"),
            (&["INSERT INTO t VALUES (1, 2, 100), (9001, 1, NULL)"], "2 rows added and 2 removed"),
            (&["DELETE FROM t WHERE id BETWEEN 10 AND 12"], "0 rows added and 3 removed"),
            (&["ALTER TABLE t COMPACT"], "0 rows added and 0 removed; 1 compactions"),
            (
                &["UPDATE t SET qty = 0 WHERE id = 50", "ALTER TABLE t COMPACT", "DELETE FROM t WHERE id = 60"],
                "1 rows added and 2 removed",
            ),
        ] {
            for statement in statements {
                harness.rows(statement).await;
            }
            let expected = harness.answer_without_views(query).await;
            assert!(harness.uses_a_view(query).await && harness.answer(query).await == expected, "{statements:?}");
            let plan = harness.rows("EXPLAIN REFRESH MATERIALIZED VIEW v").await.concat().join("\n");
            assert!(plan.contains(changes), "{statements:?}\n{plan}");
            harness.refresh("v").await;
            assert_eq!(harness.last_refresh("v").await.0, "INCREMENTAL", "{plan}");
            assert_eq!(harness.answer("SELECT * FROM v").await.1, expected.1, "{statements:?}");
        }

        harness.rows("ALTER MATERIALIZED VIEW v REFRESH ASYNC").await;
        harness.instance.start_schedules();
        harness.rows("INSERT OVERWRITE t VALUES (1, 1, 8)").await;
        harness.wait_for("SELECT * FROM v", |rows| *rows == [["1", "8", "1"]]).await;
        harness.rows("CREATE TABLE u LIKE t").await;
        harness.rows("INSERT INTO u VALUES (1, 2, 9)").await;
        harness.rows("ALTER TABLE t SWAP WITH u").await;
        assert_eq!(harness.rows(query).await, [["2", "9", "1"]]);
        harness.wait_for("SELECT * FROM v", |rows| *rows == [["2", "9", "1"]]).await;
        let reason = "SELECT INACTIVE_REASON FROM information_schema.materialized_views";
        harness.rows("ALTER TABLE t MODIFY COLUMN shop BIGINT").await;
        harness.wait_for(reason, |rows| rows[0][0].contains("schema change")).await;
        assert!(!harness.uses_a_view(query).await);
        harness.rows("DROP TABLE t").await;
        assert!(harness.rows(reason).await[0][0].contains("no longer exists"));
        harness.instance.close().await;
    });
}

#[test]
fn a_synchronous_view_whose_columns_name_their_database_follows_a_rename() {
    block_on(async {
        let mut harness = with_table("t (a INT, b INT)").await;
        let query = "SELECT db.t.a, sum(default_catalog.db.t.b) AS total FROM t WHERE t.b > 0 GROUP BY `db`.t.a";
        harness.rows(&format!("CREATE MATERIALIZED VIEW m AS {query}")).await;
        for (old, new, total) in [("t", "u", "2"), ("u", "w", "4")] {
            harness.rows(&format!("ALTER TABLE {old} RENAME {new}")).await;
            harness.rows(&format!("INSERT INTO {new} VALUES (1, 2)")).await;
            assert_eq!(harness.rows("SELECT a, total FROM m").await, [["1", total]]);
        }
    });
}
