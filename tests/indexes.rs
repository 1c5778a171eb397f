//! How rows of native tables are found: pruning, indexes, pinning and colocation. None may change an answer.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Date32Array, Decimal128Array, Int32Array, RecordBatch, StringArray};
use hydrofoil_conf::Config;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::harness::{Harness, block_on, run, setting};

const STEPS: [&str; 6] =
    ["partition_pruning", "bucket_pruning", "zone_maps", "prefix_index", "bloom_filters", "bitmap_indexes"];
const COLUMNS: &str = "id INT, day DATE, shop INT, serial INT, code VARCHAR(20), user_id INT, colour STRING, \
                       size INT, price DECIMAL(9, 2), is_paid BOOLEAN";

/// Most rows are in one tablet, so that its segment has two row groups. `serial` grows with `id`.
fn events(random: &mut StdRng, rows: i32) -> RecordBatch {
    let mut values = |value: &dyn Fn(&mut StdRng, i32) -> i32| -> Vec<Option<i32>> {
        (0..rows).map(|id| (!random.random_ratio(1, 200)).then(|| value(random, id))).collect()
    };
    let rarely = |random: &mut StdRng, end| if random.random_ratio(1, 25) { random.random_range(0..end) } else { 0 };
    let texts = |prefix: &str, numbers: Vec<Option<i32>>| -> ArrayRef {
        Arc::new(StringArray::from_iter(numbers.into_iter().map(|number| Some(format!("{prefix}{}", number?)))))
    };
    let prices = values(&|random, _| random.random_range(-50..50)).into_iter().map(|cents| cents.map(i128::from));
    let paid = values(&|random, _| rarely(random, 2)).into_iter().map(|paid| Some(paid? == 0));
    let columns: [(_, ArrayRef); 10] = [
        ("id", Arc::new(Int32Array::from_iter_values(0..rows))),
        ("day", Arc::new(Date32Array::from(values(&|random, _| 19_723 + rarely(random, 90))))),
        ("shop", Arc::new(Int32Array::from(values(&|random, _| rarely(random, 9))))),
        ("serial", Arc::new(Int32Array::from(values(&|random, id| id + random.random_range(0..100))))),
        ("code", texts("c", values(&|random, _| random.random_range(0..100_000)))),
        ("user_id", Arc::new(Int32Array::from(values(&|random, _| random.random_range(0..100_000))))),
        ("colour", texts("", values(&|random, _| random.random_range(0..5) + 5 * rarely(random, 10)))),
        ("size", Arc::new(Int32Array::from(values(&|random, _| random.random_range(-100..100))))),
        ("price", Arc::new(Decimal128Array::from_iter(prices).with_precision_and_scale(9, 2).unwrap())),
        ("is_paid", Arc::new(BooleanArray::from_iter(paid))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

/// With the lake's `events`, and `default_catalog.db` as the current database.
async fn with_events(rows: i32, config: Config) -> Harness {
    let mut harness = Harness::with_own_lake_and(config).await;
    harness.write("events/0.parquet", &events(&mut StdRng::seed_from_u64(0), rows));
    harness.rows("USE default_catalog.db").await;
    harness
}

async fn copy(harness: &mut Harness, table: &str, clauses: &str, filter: &str) {
    harness.rows(&format!("CREATE TABLE {table} ({COLUMNS}) {clauses}")).await;
    harness.rows(&format!("INSERT INTO {table} SELECT * FROM lake.shop.events WHERE {filter}")).await;
}

/// The figures of `EXPLAIN ANALYZE` that count rows read or skipped.
async fn counters(harness: &mut Harness, query: &str) -> BTreeMap<String, u64> {
    let plan = harness.rows(&format!("EXPLAIN ANALYZE {query}")).await.concat().join(", ");
    let figures = plan.split(", ").filter_map(|part| part.strip_prefix("rows_")?.split_once('='));
    figures.map(|(name, rows)| (name.trim_start_matches("skipped_by_").to_owned(), rows.parse().unwrap())).collect()
}

fn predicate(random: &mut StdRng, depth: u32) -> String {
    if depth > 0 && random.random_ratio(1, 2) {
        let (left, right) = (predicate(random, depth - 1), predicate(random, depth - 1));
        let shapes = [format!("({left} AND {right})"), format!("({left} OR {right})"), format!("NOT ({left})")];
        return shapes[[0, 0, 0, 1, 1, 2][random.random_range(0..6)]].clone();
    }
    let (large, small) = (random.random_range(0..100_000), random.random_range(0..50));
    let test = *["=", "=", "<", "<=", ">", ">=", "<>"].choose(random).unwrap();
    let column = *["day", "shop", "code", "user_id", "colour", "size", "is_paid"].choose(random).unwrap();
    let choices = [
        format!("id BETWEEN {large} AND {large} + {small}"),
        format!("day {test} DATE '2024-01-01' + INTERVAL {small} DAY"),
        format!("shop IN ({}, 8)", small % 9),
        format!("serial {test} {}", 140_000 + large / 5),
        format!("code = 'c{large}'"),
        format!("user_id IN ({large}, {small}, NULL)"),
        format!("colour {test} '{small}'"),
        format!("size {test} {}", 4 * small - 100),
        format!("size {test} {small}.5"),
        format!("price {test} 0.{small:02}"),
        format!("is_paid = {}", small % 2 == 0),
        format!("{column} IS NULL"),
    ];
    choices.choose(random).unwrap().clone()
}

#[test]
fn each_index_skips_rows_and_changes_no_answer() {
    const ROWS: u64 = 160_000;
    block_on(async {
        let mut harness = with_events(ROWS as i32, Config::default()).await;
        let indexes = ["colour", "size", "price", "is_paid"].map(|column| format!("INDEX on_{column} ({column})"));
        let table = format!(
            "CREATE TABLE t ({COLUMNS}, {}) DUPLICATE KEY (id) PARTITION BY date_trunc('month', day) \
             DISTRIBUTED BY HASH (shop) BUCKETS 3 PROPERTIES ('bloom_filter_columns' = 'code, user_id, size')",
            indexes.join(", ")
        );
        harness.rows(&table).await;
        harness.rows("INSERT INTO t SELECT * FROM lake.shop.events").await;
        let tests = ["day >= '2024-03-01'", "shop = 7", "serial > 159000", "id = 7", "code = 'c7'", "colour = '31'"];
        for (step, test) in STEPS.into_iter().zip(tests) {
            let query = format!("SELECT sum(id) FROM t WHERE {test}");
            let on = counters(&mut harness, &query).await;
            assert!(on.get(step) > Some(&(ROWS / 2)) && on.values().sum::<u64>() == ROWS, "{test}: {on:?}");
            harness.rows(&format!("SET disabled_optimizations = '{step}'")).await;
            assert_eq!(counters(&mut harness, &query).await.get(step), None);
            harness.rows("SET disabled_optimizations = ''").await;
        }

        harness.rows("DELETE FROM t WHERE id % 7 = 3").await;
        let (first, mut uses) = (setting("HYDROFOIL_FIRST_SEED", 0), BTreeMap::<String, u64>::new());
        for seed in first..first + setting("HYDROFOIL_CASES", 120) {
            let random = &mut StdRng::seed_from_u64(seed);
            let (select, test) = ("SELECT count(*), sum(id), max(code) FROM", predicate(random, 2));
            let expected = harness.rows(&format!("{select} lake.shop.events WHERE id % 7 <> 3 AND {test}")).await;
            let query = format!("{select} t WHERE {test}");
            for disabled in [&STEPS.join(","), *STEPS.choose(random).unwrap(), ""] {
                harness.rows(&format!("SET disabled_optimizations = '{disabled}'")).await;
                assert_eq!(harness.rows(&query).await, expected, "seed {seed}, without [{disabled}]: {query}");
            }
            counters(&mut harness, &query).await.into_keys().for_each(|step| *uses.entry(step).or_default() += 1);
        }
        assert!(STEPS.iter().all(|step| uses.contains_key(*step)), "{uses:?}");
    });
}

#[test]
fn a_new_index_covers_old_rows_and_damage_to_one_is_caught() {
    block_on(async {
        let mut harness = with_events(20_000, Config::default()).await;
        copy(&mut harness, "t", "DUPLICATE KEY (id) DISTRIBUTED BY RANDOM BUCKETS 1", "true").await;
        let query = |test: &str| format!("SELECT sum(id) FROM default_catalog.db.t WHERE {test}");
        let (by_colour, by_code) = (query("colour = '31'"), query("code = 'c7'"));
        assert_eq!(counters(&mut harness, &by_colour).await["read"], 20_000);
        harness.rows("ALTER TABLE t SET ('bloom_filter_columns' = 'code')").await;
        assert!(counters(&mut harness, &by_code).await["bloom_filters"] > 10_000);
        harness.rows("ALTER TABLE t ADD INDEX on_colour (colour) USING BITMAP").await;
        assert!(counters(&mut harness, &by_colour).await["bitmap_indexes"] > 19_900);

        // The bitmap index is the last thing before the footer.
        let mut harness = harness.reopened().await;
        let tables = std::fs::read_dir(harness.directory.path().join("data/tablets")).unwrap();
        let files = tables.flat_map(|table| std::fs::read_dir(table.unwrap().path()).unwrap());
        let segment = files.map(|file| file.unwrap().path()).find(|path| path.extension().unwrap() == "parquet");
        let (segment, mut bytes) = segment.map(|path| (path.clone(), std::fs::read(path).unwrap())).unwrap();
        let footer = u32::from_le_bytes(bytes[bytes.len() - 8..][..4].try_into().unwrap()) as usize;
        let stored =
            parquet::file::metadata::ParquetMetaDataReader::decode_metadata(&bytes[bytes.len() - 8 - footer..]);
        let chunks = stored.unwrap().row_group(0).columns().to_vec();
        let first_page_index = chunks.iter().filter_map(|chunk| chunk.column_index_offset()).min();
        let last_of_index = first_page_index.map_or(bytes.len() - 8 - footer, |offset| offset as usize) - 1;
        bytes[last_of_index] ^= 1;
        std::fs::write(&segment, bytes).unwrap();
        let error = run(&mut harness.session, &by_colour).await.unwrap_err().message;
        assert!(
            error.contains(segment.file_name().unwrap().to_str().unwrap()) && error.contains("checksum"),
            "{error}"
        );
        harness.rows(&by_code).await;
    });
}

#[test]
fn a_lookup_keeps_its_plan_through_writes_and_sees_them() {
    block_on(async {
        let mut harness = with_events(1, Config::default()).await;
        harness.rows("CREATE TABLE t (id INT NOT NULL, n INT) PRIMARY KEY (id)").await;
        let metadata = Arc::clone(harness.instance.native_tables().storage.metadata());
        let generation = metadata.snapshot().plan_generation();
        for (statement, expected) in [
            ("INSERT INTO t VALUES (1, 10), (2, 20)", "1 10"),
            ("INSERT INTO t WITH LABEL second VALUES (1, 11)", "1 11"),
            ("ALTER TABLE t COMPACT", "1 11"),
            ("ALTER TABLE t DISTRIBUTED BY HASH (id) BUCKETS 7", "1 11"),
            ("ALTER TABLE t ADD COLUMN m INT DEFAULT '5'", "1 11 5"),
            ("DELETE FROM t WHERE id = 1", ""),
        ] {
            harness.rows(statement).await;
            assert_eq!(harness.rows("SELECT * FROM t WHERE id = 1").await.concat().join(" "), expected, "{statement}");
            assert_eq!(metadata.snapshot().plan_generation(), generation, "{statement}");
        }
    });
}

#[test]
fn a_table_in_memory_is_loaded_and_pinned_until_it_is_not() {
    block_on(async {
        let mut harness = with_events(20_000, Config::default()).await;
        copy(&mut harness, "t", "PROPERTIES ('in_memory' = 'true')", "true").await;
        let mut harness = harness.reopened().await;
        harness.instance.start_schedules();
        let pinned =
            "SELECT PINNED_BYTES > 0 FROM default_catalog.information_schema.data_cache WHERE TIER = 'decoded'";
        harness.wait_for(pinned, |rows| *rows == [["1"]]).await;
        let plan = harness.rows("EXPLAIN ANALYZE SELECT * FROM default_catalog.db.t").await.concat().concat();
        assert!(plan.contains("decoded_miss_bytes=0,"), "{plan}");
        harness.rows("ALTER TABLE default_catalog.db.t SET ('in_memory' = 'false')").await;
        harness.wait_for(pinned, |rows| *rows == [["0"]]).await;
        harness.instance.close().await;
    });
}

#[test]
fn a_colocation_group_joins_bucket_by_bucket() {
    const GROUP: &str = "PROPERTIES ('colocate_with' = 'sales')";
    const ON_KEY: &str = "ON a.size = b.size AND a.colour = b.colour";
    let cases = [
        (format!("a JOIN b {ON_KEY}"), 1),
        (format!("a LEFT JOIN b {ON_KEY} AND a.id < b.id"), 1),
        (format!("a RIGHT JOIN b {ON_KEY} WHERE b.shop = 0"), 1),
        (format!("a FULL JOIN b {ON_KEY}"), 1),
        (format!("a LEFT SEMI JOIN b {ON_KEY}"), 1),
        (format!("a LEFT ANTI JOIN b {ON_KEY} WHERE a.size = 5"), 1),
        ("a JOIN b ON a.size <=> b.size AND a.colour <=> b.colour".to_owned(), 1),
        (format!("a JOIN (SELECT size, colour, max(id) AS id FROM b GROUP BY 1, 2) b {ON_KEY} AND a.id < b.id"), 1),
        (format!("a JOIN b {ON_KEY} JOIN b c ON c.size = a.size AND c.colour = a.colour"), 2),
        (format!("a FULL JOIN b {ON_KEY} JOIN b c ON c.size <=> b.size AND c.colour <=> b.colour"), 1),
        (format!("a JOIN (SELECT * FROM b ORDER BY id LIMIT 300) b {ON_KEY}"), 0),
        ("a JOIN b ON a.size = b.size".to_owned(), 0),
        ("a JOIN b ON a.size + 1 = b.size AND a.colour = b.colour".to_owned(), 0),
    ];
    block_on(async move {
        let mut harness = with_events(3000, Config::default()).await;
        // Many, so that no machine has too many threads for them.
        let buckets = "DISTRIBUTED BY HASH (size, colour) BUCKETS 64";
        copy(&mut harness, "a", &format!("{buckets} {GROUP}"), "id % 3 > 0").await;
        copy(&mut harness, "b", &format!("DISTRIBUTED BY HASH (size, colour) {GROUP}"), "id % 2 = 0").await;
        for clauses in ["HASH (size, colour) BUCKETS 3", "HASH (colour, size)", "HASH (size)", "RANDOM"] {
            let statement = format!("CREATE TABLE c ({COLUMNS}) DISTRIBUTED BY {clauses} {GROUP}");
            let error = run(&mut harness.session, &statement).await.unwrap_err().message;
            assert!(error.contains("colocat"), "{error}");
        }
        for ((source, joins), small) in cases.iter().flat_map(|case| [(case, ""), (case, "small_plans,")]) {
            let query = format!("SELECT count(*), sum(a.id * a.size) FROM {source}");
            harness.rows(&format!("SET disabled_optimizations = '{small}colocated_joins'")).await;
            let expected = harness.rows(&query).await;
            harness.rows(&format!("SET disabled_optimizations = '{}'", small.trim_end_matches(','))).await;
            let plan = harness.rows(&format!("EXPLAIN ANALYZE {query}")).await.concat().join("\n");
            assert_eq!(plan.matches("colocate: true").count(), *joins, "{query}\n{plan}");
            for _ in 0..2 {
                assert_eq!(harness.rows(&query).await, expected, "{query}\n{plan}");
            }
        }
    });
}
