//! Seeded random tables, views, queries and lake changes. A view must never change an answer, and a view refreshed
//! partition by partition must equal its definition. With one seed in three, `sales` is a native table, and the view
//! takes its deltas half the time.
//!
//! A case is one query on one state of the view. `HYDROFOIL_CASES=100000` makes a long run.

use std::sync::Arc;

use arrow::array::{ArrayRef, Date32Array, Decimal128Array, Int32Array, RecordBatch, StringArray};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::harness::{Harness, block_on, setting};

const QUERIES_PER_VIEW: usize = 6;
const ROUNDS: [&str; 3] = ["built", "stale", "refreshed"];
/// 2024-01-01.
const FIRST_DAY: i32 = 19_723;

const JOINS: &[&[&str]] = &[
    &["sales"],
    &["sales JOIN items ON item = id", "items JOIN sales ON id = item"],
    &["sales LEFT JOIN items ON item = id", "items RIGHT JOIN sales ON id = item"],
    &["sales LEFT JOIN items ON item = id AND weight > 2"],
    &["sales LEFT SEMI JOIN items ON item = id"],
];
/// Each with a change of its own.
const NATIVE_TABLES: &[(&str, &str)] = &[
    ("DUPLICATE KEY (day) PARTITION BY date_trunc('month', day)", "DELETE FROM sales WHERE qty = 1"),
    ("UNIQUE KEY (day, region, item) PARTITION BY (region) DISTRIBUTED BY HASH (item)", "ALTER TABLE sales COMPACT"),
    ("UNIQUE KEY (day) DISTRIBUTED BY HASH (day) BUCKETS 2", "DELETE FROM sales WHERE day > '2024-03-01'"),
    ("DUPLICATE KEY (day, region)", "INSERT OVERWRITE sales SELECT * FROM sales WHERE item < 6"),
];
const KEYS: &[&str] = &["day", "region", "item", "qty", "colour", "weight", "id"];
const DERIVED_KEYS: &[&str] = &["date_trunc('month', day)", "qty % 2", "coalesce(region, 'none')"];
const AGGREGATES: &[&str] = &[
    "count(*)",
    "count(qty)",
    "sum(qty)",
    "sum(price)",
    "avg(price)",
    "avg(qty)",
    "min(price)",
    "max(day)",
    "sum(price * qty)",
    "sum(qty * price)",
    "count(DISTINCT item)",
    "sum(DISTINCT qty)",
    "count_if(qty > 2)",
    "sum(weight)",
    "max(colour)",
];

struct Generator {
    random: StdRng,
    joins: &'static [&'static str],
}

#[derive(Default)]
struct Select {
    keys: Vec<String>,
    aggregates: Vec<String>,
    predicates: Vec<String>,
    is_grouped: bool,
}

#[test]
fn views_never_change_an_answer() {
    let cases_per_seed = (QUERIES_PER_VIEW * ROUNDS.len()) as u64;
    let (first, seeds) = (setting("HYDROFOIL_FIRST_SEED", 0), setting("HYDROFOIL_CASES", 720).div_ceil(cases_per_seed));
    let (rewritten, partial) = block_on(async move {
        let mut totals = (0, 0);
        for seed in first..first + seeds {
            let (rewritten, partial) = check_seed(seed).await;
            totals = (totals.0 + rewritten, totals.1 + partial);
        }
        totals
    });
    println!(
        "{} cases; {rewritten} of {} queries used a view; {partial} refreshes were partial",
        seeds * cases_per_seed,
        seeds * QUERIES_PER_VIEW as u64
    );
    assert!(rewritten * 4 > seeds * QUERIES_PER_VIEW as u64, "only {rewritten} queries used a view");
    assert!(partial * 20 > seeds, "only {partial} refreshes were partial");
}

/// Returns how many queries used the view, and how many refreshes kept some partitions.
async fn check_seed(seed: u64) -> (u64, u64) {
    let mut random = StdRng::seed_from_u64(seed);
    let mut generator = Generator { joins: JOINS.choose(&mut random).unwrap(), random };
    let mut harness = Harness::with_own_lake().await;
    harness.write("items/0.parquet", &generator.items());
    let native = (seed % 3 == 2).then(|| NATIVE_TABLES[seed as usize / 3 % NATIVE_TABLES.len()]);
    if let Some((clauses, _)) = native {
        harness.rows("USE default_catalog.db").await;
        harness.rows("CREATE VIEW items AS SELECT * FROM lake.shop.items").await;
        let columns = "day DATE, region VARCHAR(9), item INT, qty INT, price DECIMAL(9, 2)";
        harness.rows(&format!("CREATE TABLE sales ({columns}) {clauses}")).await;
    }
    for file in 0..4 {
        generator.write_sales(&harness, file);
        if native.is_some() {
            move_to_native_table(&mut harness).await;
        }
    }

    let view = generator.view();
    let definition = generator.sql(&view);
    let mode = if native.is_some() && generator.random.random_bool(0.5) { "auto" } else { "pct" };
    let layout = format!("{} PROPERTIES ('refresh_mode' = '{mode}')", generator.layout(&view));
    harness.materialize("v", &layout, &definition).await;
    let queries: Vec<Select> = (0..QUERIES_PER_VIEW).map(|_| generator.query(&view)).collect();
    let queries: Vec<String> = queries.iter().map(|query| generator.sql(query)).collect();

    let (mut rewritten, mut partial, mut answers) = (0, 0, Vec::new());
    for round in ROUNDS {
        if round == "stale" {
            let file = generator.random.random_range(2..6);
            generator.write_sales(&harness, file);
            if let Some((_, change)) = native {
                move_to_native_table(&mut harness).await;
                harness.rows(change).await;
            }
            answers.clear();
        } else if round == "refreshed" {
            harness.refresh("v").await;
            let stored = harness.answer("SELECT * FROM default_catalog.db.v").await.1;
            assert_eq!(stored, harness.answer_without_views(&definition).await.1, "seed {seed}: {definition}");
            let mode =
                harness.rows("SELECT LAST_EXECUTED_REFRESH_MODE FROM information_schema.materialized_views").await;
            partial += u64::from(mode == [["PCT"]]);
        }
        for query in &queries[answers.len()..] {
            answers.push(harness.answer_without_views(query).await);
        }
        for (query, expected) in queries.iter().zip(&answers) {
            assert_eq!(
                harness.answer(query).await,
                *expected,
                "seed {seed}, {round}\nview: {definition}\nquery: {query}"
            );
            rewritten += u64::from(round == "built" && harness.uses_a_view(query).await);
        }
    }
    (rewritten, partial)
}

async fn move_to_native_table(harness: &mut Harness) {
    harness.rows("INSERT INTO sales SELECT day, region, item, qty, price FROM lake.shop.sales").await;
    std::fs::remove_dir_all(harness.lake_path("sales")).unwrap();
}

impl Generator {
    fn nullable<T>(&mut self, rows: usize, mut value: impl FnMut(&mut StdRng) -> T) -> Vec<Option<T>> {
        (0..rows).map(|_| (!self.random.random_ratio(1, 12)).then(|| value(&mut self.random))).collect()
    }

    fn items(&mut self) -> RecordBatch {
        let columns: [(_, ArrayRef); 3] = [
            ("id", Arc::new(Int32Array::from(self.nullable(8, |random| random.random_range(0..7))))),
            (
                "colour",
                Arc::new(StringArray::from(self.nullable(8, |random| *["red", "blue", ""].choose(random).unwrap()))),
            ),
            ("weight", Arc::new(Int32Array::from(self.nullable(8, |random| random.random_range(0..6))))),
        ];
        RecordBatch::try_from_iter(columns).unwrap()
    }

    /// Each file has one region, and days from a window that overlaps its neighbours'.
    fn write_sales(&mut self, harness: &Harness, file: i32) {
        let rows = self.random.random_range(1..40);
        let prices = Decimal128Array::from(self.nullable(rows, |random| random.random_range(-500..5000)));
        let columns: [(_, ArrayRef); 4] = [
            (
                "day",
                Arc::new(Date32Array::from(
                    self.nullable(rows, |random| FIRST_DAY + 20 * file + 5 * random.random_range(0..6)),
                )),
            ),
            ("item", Arc::new(Int32Array::from(self.nullable(rows, |random| random.random_range(0..9))))),
            ("qty", Arc::new(Int32Array::from(self.nullable(rows, |random| random.random_range(0..6))))),
            ("price", Arc::new(prices.with_precision_and_scale(9, 2).unwrap())),
        ];
        let region = ["east", "west", "__HIVE_DEFAULT_PARTITION__"][file as usize % 3];
        harness.write(&format!("sales/region={region}/{file}.parquet"), &RecordBatch::try_from_iter(columns).unwrap());
    }

    fn is_available(&self, expression: &str) -> bool {
        let sees_items = self.joins[0].contains("JOIN") && !self.joins[0].contains("SEMI");
        sees_items || !["colour", "weight", "id"].iter().any(|column| expression.contains(column))
    }

    fn some_of(&mut self, choices: &[impl AsRef<str>], one_in: u32) -> Vec<String> {
        let mut chosen: Vec<String> = choices
            .iter()
            .map(|choice| choice.as_ref().to_owned())
            .filter(|choice| self.is_available(choice))
            .collect();
        chosen.retain(|_| !self.random.random_ratio(1, one_in));
        chosen.shuffle(&mut self.random);
        chosen
    }

    fn predicate(&mut self) -> String {
        let random = &mut self.random;
        let (small, other) = (random.random_range(0..6), random.random_range(0..9));
        let comparison = *["<", "<=", "=", "<>", ">=", ">"].choose(random).unwrap();
        let date = format!("2024-{:02}-{:02}", random.random_range(1..4), 1 + 5 * small);
        let choices = [
            format!("qty {comparison} {small}"),
            format!("{small} {comparison} qty"),
            format!("qty {comparison} {small}.5"),
            format!("day {comparison} '{date}'"),
            format!("day {comparison} '{date} 12:00:00'"),
            format!("day BETWEEN DATE '{date}' AND DATE '2024-03-11'"),
            format!("item IN ({small}, {other}, 3, 4)"),
            format!("item NOT IN ({small}, {other})"),
            format!("(qty > {small} OR region = 'east')"),
            format!("region {comparison} 'east'"),
            format!("qty + item {comparison} {other}"),
            format!("weight {comparison} {small}"),
            "qty = item".to_owned(),
            "region IS NULL".to_owned(),
            "colour IS NULL".to_owned(),
            "day IS NOT NULL".to_owned(),
        ];
        let chosen = choices.choose(random).unwrap().clone();
        if self.is_available(&chosen) { chosen } else { self.predicate() }
    }

    fn view(&mut self) -> Select {
        let is_grouped = self.random.random_ratio(3, 4);
        let mut keys = self.some_of(KEYS, 5);
        if !is_grouped || keys.is_empty() {
            keys.push("price".to_owned());
        }
        let aggregates = if is_grouped { self.some_of(AGGREGATES, 4) } else { Vec::new() };
        let predicates = (0..self.random.random_range(0..2)).map(|_| self.predicate()).collect();
        Select { keys, aggregates, predicates, is_grouped }
    }

    fn layout(&mut self, view: &Select) -> String {
        let column = |key: &str| view.keys.iter().position(|other| other == key).map(|position| format!("c{position}"));
        let partitions = [column("day").map(|day| format!("date_trunc('month', {day})")), column("region")];
        let partitions: Vec<String> =
            partitions.into_iter().flatten().filter(|_| self.random.random_ratio(2, 3)).collect();
        let partition_by =
            if partitions.is_empty() { String::new() } else { format!("PARTITION BY ({})", partitions.join(", ")) };
        partition_by + ["", " DISTRIBUTED BY HASH(c0) BUCKETS 3"].choose(&mut self.random).unwrap()
    }

    /// Close to the view, so that many match and the others nearly do.
    fn query(&mut self, view: &Select) -> Select {
        let is_grouped = view.is_grouped || self.random.random_ratio(1, 2);
        let one_in = *[2, 2, 1000].choose(&mut self.random).unwrap();
        let mut keys = self.some_of(&view.keys, one_in);
        keys.extend(self.some_of(DERIVED_KEYS, 2).into_iter().take(self.random.random_range(0..2)));
        let mut aggregates: Vec<String> =
            self.some_of(AGGREGATES, 2).into_iter().take(2).filter(|_| is_grouped).collect();
        if keys.is_empty() && aggregates.is_empty() {
            if is_grouped { aggregates.push("count(*)".to_owned()) } else { keys.push("price".to_owned()) }
        }
        let mut predicates = self.some_of(&view.predicates, 5);
        predicates.extend((0..self.random.random_range(0..3)).map(|_| self.predicate()));
        Select { keys, aggregates, predicates, is_grouped }
    }

    fn sql(&mut self, select: &Select) -> String {
        let outputs = select
            .keys
            .iter()
            .chain(&select.aggregates)
            .enumerate()
            .map(|(position, output)| format!("{output} AS c{position}"));
        let mut sql = format!(
            "SELECT {} FROM {}",
            outputs.collect::<Vec<_>>().join(", "),
            self.joins.choose(&mut self.random).unwrap()
        );
        if !select.predicates.is_empty() {
            sql += &format!(" WHERE {}", select.predicates.join(" AND "));
        }
        if select.is_grouped && !select.keys.is_empty() {
            sql += &format!(" GROUP BY {}", select.keys.join(", "));
            if self.random.random_ratio(1, 8) {
                sql += &format!(" HAVING count(*) > {}", self.random.random_range(0..3));
            }
        }
        sql
    }
}
