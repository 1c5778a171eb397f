//! Seeded random tables, views and lake commits. A view refreshed by deltas must equal its definition, and a stale one
//! must answer as the tables do, while refreshes race with commits and queries, and across crashes.
//!
//! A case is one view after one step. `HYDROFOIL_CASES=100000` makes a long run, and `HYDROFOIL_FIRST_SEED` replays one.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use crate::delta_writer::{Columns, DataFile, DeltaWriter, Row};
use crate::harness::{Harness, Table, block_on, setting};

const VIEWS: usize = 4;
const STEPS_PER_LIFE: usize = 2;
/// Each but the last ends in a crash.
const LIVES: usize = 2;

const SALES: Columns = &[
    ("region", "integer"),
    ("day", "date"),
    ("item", "integer"),
    ("qty", "integer"),
    ("price", "decimal(9,2)"),
    ("ratio", "double"),
];
const ITEMS: Columns = &[("kind", "integer"), ("id", "integer"), ("colour", "string"), ("weight", "integer")];

/// Each has the columns of `sales`, and `colour` and `weight`.
const SOURCES: &[&str] = &[
    "(SELECT *, 's1' AS colour, item AS weight FROM sales) t",
    "sales JOIN items ON item = id",
    "sales JOIN items ON item = id AND qty >= weight",
    "sales JOIN items ON item <=> id",
    "sales LEFT JOIN items ON item = id",
    "sales LEFT JOIN items ON item = id AND weight > 1 AND qty < 3",
    "sales RIGHT JOIN items ON item = id",
    "sales FULL JOIN items ON item = id",
    "sales FULL JOIN items ON item = id AND qty <> weight",
    "sales LEFT JOIN items ON item < id - 3",
    "(SELECT *, 's1' AS colour, 1 AS weight FROM sales LEFT SEMI JOIN items ON item = id) t",
    "(SELECT *, 's1' AS colour, qty AS weight FROM sales LEFT ANTI JOIN items ON item = id AND weight > 0) t",
    "(SELECT *, 's1' AS colour, 2 AS weight FROM sales WHERE item NOT IN (SELECT id FROM items WHERE kind = 1)) t",
    "(SELECT *, 's1' AS colour, 2 AS weight FROM sales WHERE qty = 1 OR EXISTS (SELECT 1 FROM items WHERE id = item)) t",
    "(SELECT *, 's0' AS colour, 1 AS weight FROM sales UNION ALL
      SELECT sales.*, colour, weight FROM sales JOIN items ON qty = id) t",
    "(SELECT a.*, 's0' AS colour, b.qty AS weight FROM sales a JOIN sales b ON a.item = b.item AND a.day < b.day) t",
    "sales JOIN (SELECT id, max(colour) AS colour, sum(weight) AS weight FROM items GROUP BY id) i ON item = id",
    "sales CROSS JOIN (SELECT min(colour) AS colour, count(weight) AS weight FROM items) i",
    "(SELECT sales.*, a.colour, b.weight FROM sales LEFT JOIN items a ON item = a.id LEFT JOIN items b ON a.weight = b.id) t",
];
const FILTERS: &[&str] = &["qty > 0", "weight IS NULL OR weight <> 2", "day < '2024-02-15'", "price + qty > 0"];
const KEYS: &[&str] = &["region", "date_trunc('month', day)", "item", "colour", "weight % 2", "qty > 1"];
const MERGED: &[&str] = &[
    "count(*)",
    "count(qty)",
    "sum(qty)",
    "sum(price)",
    "sum(price * weight)",
    "sum(coalesce(qty, 0))",
    "sum(qty) FILTER (WHERE price > 0)",
    "avg(price)",
    "count_if(qty > 1)",
    "min(price)",
    "max(day)",
    "max(colour)",
    "min(qty) FILTER (WHERE item > 1)",
    "sum(ratio)",
    "max(ratio)",
];
const RECOMPUTED: &[&str] = &["count(DISTINCT item)", "sum(DISTINCT qty)", "count(DISTINCT day) + count(*)"];

struct View {
    name: String,
    definition: String,
    demands_deltas: bool,
    /// Whether it answers its own definition while fresh.
    is_matched: bool,
    rows: Table,
}

struct Scenario {
    seed: u64,
    random: StdRng,
    tables: Vec<(DeltaWriter, Vec<DataFile>)>,
    views: Vec<View>,
    /// From then on, a refresh may have to fall back.
    was_vacuumed: bool,
    counts: Counts,
}

#[derive(Debug, Default, Clone, Copy)]
struct Counts {
    cases: usize,
    incremental: usize,
    answered_stale: usize,
}

#[test]
fn deltas_equal_a_full_refresh_and_stale_views_answer_exactly() {
    let (mut seed, mut counts) = (setting("HYDROFOIL_FIRST_SEED", 0), Counts::default());
    while (counts.cases as u64) < setting("HYDROFOIL_CASES", 160) {
        let (mut scenario, mut directory) = block_on(Scenario::start(seed, counts));
        for life in 0..LIVES {
            // Dropping the runtime stops every task wherever it is, as a crash would.
            (scenario, directory) = block_on(scenario.live(directory, life + 1 < LIVES));
        }
        (seed, counts) = (seed + 1, scenario.counts);
    }
    println!("{counts:?}");
    assert!(counts.incremental * 2 > counts.cases && counts.answered_stale * 5 > counts.cases, "{counts:?}");
}

impl Scenario {
    async fn start(seed: u64, counts: Counts) -> (Self, TempDir) {
        let mut harness = Harness::with_own_lake().await;
        let random = StdRng::seed_from_u64(seed);
        let mut scenario = Self { seed, random, tables: Vec::new(), views: Vec::new(), was_vacuumed: false, counts };
        for (table, (name, columns)) in [("sales", SALES), ("items", ITEMS)].into_iter().enumerate() {
            let mut writer = DeltaWriter::create(&harness, name, columns);
            writer.append(scenario.rows(table, [30, 8][table]));
            let first = writer.mark();
            scenario.tables.push((writer, first));
        }
        for number in 0..VIEWS {
            let (name, (definition, layout)) = (format!("v{number}"), scenario.definition());
            let demands_deltas = scenario.random.random_ratio(5, 6);
            let mode = if demands_deltas { "incremental" } else { "auto" };
            harness.materialize(&name, &format!("{layout} PROPERTIES ('refresh_mode' = '{mode}')"), &definition).await;
            harness.rows(&format!("SET query_including_mv_names = '{name}'")).await;
            let is_matched = harness.uses_a_view(&definition).await;
            let rows = harness.answer(&format!("SELECT * FROM default_catalog.db.{name}")).await.1;
            scenario.views.push(View { name, definition, demands_deltas, is_matched, rows });
        }
        (scenario, harness.directory)
    }

    async fn live(mut self, directory: TempDir, crashes: bool) -> (Self, TempDir) {
        let mut harness = Harness::open(directory).await;
        harness.rows("USE lake.shop").await;
        for view in &self.views {
            let stored = harness.answer(&format!("SELECT * FROM default_catalog.db.{}", view.name)).await.1;
            let is_whole = stored == view.rows || stored == harness.answer_without_views(&view.definition).await.1;
            assert!(is_whole, "seed {}: a crash left part of a refresh of {}", self.seed, view.definition);
        }
        for _ in 0..STEPS_PER_LIFE {
            self.step(&mut harness).await;
        }
        if crashes {
            self.commit();
            self.start_refreshes(&mut harness).await;
            tokio::time::sleep(Duration::from_micros(1 << self.random.random_range(6..18))).await;
        }
        (self, harness.directory)
    }

    async fn step(&mut self, harness: &mut Harness) {
        self.commit();
        let races = self.random.random_ratio(1, 4);
        if races {
            self.start_refreshes(harness).await;
        }
        for _ in 0..self.random.random_range(0..3) {
            self.commit();
        }
        for view in &mut self.views {
            let (name, definition) = (&view.name, &view.definition);
            let context = format!("seed {}, {name}: {definition}", self.seed);
            let must_use_deltas = view.demands_deltas && !self.was_vacuumed;
            let expected = harness.answer_without_views(definition).await;
            if view.is_matched {
                harness.rows(&format!("SET query_including_mv_names = '{name}'")).await;
                assert_eq!(harness.answer(definition).await, expected, "the stale answer differs; {context}");
                let is_used = harness.uses_a_view(definition).await;
                // A refresh that commits during a query takes away the record that the query's delta starts from.
                assert!(is_used || races || !must_use_deltas, "the stale view was not used; {context}");
                self.counts.answered_stale += usize::from(is_used && !races);
            }

            harness.refresh(name).await;
            view.rows = harness.answer(&format!("SELECT * FROM default_catalog.db.{name}")).await.1;
            let (mode, reason) = harness.last_refresh(name).await;
            assert_eq!(view.rows, expected.1, "the rows differ after {mode}; {context}");
            let is_unchanged = reason.contains("never been refreshed");
            assert!(mode == "INCREMENTAL" || is_unchanged || !must_use_deltas, "{mode}, because {reason}; {context}");
            self.counts.cases += 1;
            self.counts.incremental += usize::from(mode == "INCREMENTAL");
        }
    }

    async fn start_refreshes(&self, harness: &mut Harness) {
        for view in &self.views {
            harness.rows(&format!("REFRESH MATERIALIZED VIEW default_catalog.db.{}", view.name)).await;
        }
    }

    fn commit(&mut self) {
        let table = self.random.random_range(0..2);
        let count = self.random.random_range(1..8);
        let rows = self.rows(table, count);
        let (random, (writer, earlier)) = (&mut self.random, &mut self.tables[table]);
        let (kind, column, value) = (random.random_range(0..24), random.random_range(0..4), rows[0].clone());
        let (present, is_by_value) = (writer.mark(), random.random_bool(0.5));
        let is_deleted = |row: &Row| if is_by_value { row[column] == value[column] } else { random.random_ratio(1, 5) };
        match kind {
            0..7 => writer.append(rows),
            7..12 => writer.merge_on_read(is_deleted, Vec::new()),
            12..16 => writer.merge_on_read(is_deleted, rows),
            16..19 => writer.copy_on_write(is_deleted),
            19 => writer.copy_on_write(|_| true),
            20..22 => writer.compact(),
            _ => writer.restore(earlier.clone()),
        }
        *earlier = present;
        if self.random.random_ratio(1, 40) {
            self.was_vacuumed = true;
            *earlier = writer.mark();
            writer.vacuum();
        }
    }

    /// From few values, so that rows repeat, sums cancel out and groups empty.
    fn rows(&mut self, table: usize, count: usize) -> Vec<Row> {
        let sales = [(0..3, 1), (0..4, 20), (0..6, 1), (0..4, 1), (-2..3, 150), (-3..4, 1)];
        let items = [(0..2, 1), (0..7, 1), (0..3, 1), (0..4, 1)];
        let mut rows: Vec<Row> = Vec::new();
        while rows.len() < count {
            let mut value = |(range, step): &(std::ops::Range<i32>, i32)| {
                self.random.random_ratio(7, 8).then(|| step * self.random.random_range(range.clone()))
            };
            let row: Row = [&sales[..], &items[..]][table].iter().map(&mut value).collect();
            rows.extend(std::iter::repeat_n(row, if self.random.random_ratio(1, 5) { 2 } else { 1 }));
        }
        rows
    }

    /// With its layout clauses.
    fn definition(&mut self) -> (String, String) {
        let random = &mut self.random;
        let some_of = |random: &mut StdRng, choices: &[&'static str], most: usize| {
            let count = random.random_range(0..=most);
            Vec::from_iter(choices.choose_multiple(random, count).copied())
        };
        let keys = some_of(random, KEYS, 3);
        let filter = some_of(random, FILTERS, 1).first().map(|filter| format!(" WHERE {filter}")).unwrap_or_default();
        let rows = format!("FROM {}{filter}", SOURCES.choose(random).unwrap());
        let select = |outputs: &[&str]| {
            let named = outputs.iter().enumerate().map(|(position, output)| format!("{output} AS c{position}"));
            Vec::from_iter(named).join(", ")
        };
        let group_by = if keys.is_empty() { String::new() } else { format!(" GROUP BY {}", keys.join(", ")) };
        let definition = match random.random_range(0..12) {
            0..3 => format!("SELECT {} {rows}", select(&[&keys[..], &["price", "ratio"]].concat())),
            3 => format!("SELECT DISTINCT {} {rows}", select(&[&keys[..], &["qty"]].concat())),
            4 => {
                let inner = select(&[&keys[..], &["sum(qty)"]].concat());
                format!(
                    "SELECT c0, count(*), max(n) FROM (SELECT {inner}, count(*) AS n {rows}{group_by}) g GROUP BY 1"
                )
            }
            shape => {
                let mut outputs = [keys.clone(), vec![*MERGED.choose(random).unwrap()]].concat();
                outputs.extend(some_of(random, MERGED, 3));
                outputs.extend(RECOMPUTED.choose(random).filter(|_| shape == 5));
                let having = if shape == 6 { " HAVING count(qty) > 2" } else { "" };
                format!("SELECT {} {rows}{group_by}{having}", select(&outputs))
            }
        };
        let layouts = ["", "PARTITION BY c0", "PARTITION BY c0", "DISTRIBUTED BY HASH(c0) BUCKETS 2"];
        (definition, layouts.choose(random).filter(|_| !keys.is_empty()).unwrap_or(&"").to_string())
    }
}
