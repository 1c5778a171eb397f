//! Seeded random views and queries of each kind of rewrite, over rows with NULLs, duplicates and broken keys. A view must
//! never change an answer: alone, among the others, with other literals in a cached plan, stale, or refreshed.
//!
//! A case is one query that is answered with views and without. `HYDROFOIL_CASES=100000` makes a long run, and
//! `HYDROFOIL_FIRST_SEED` chooses where it starts.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{
    ArrayRef, Date32Array, Decimal128Array, Int32Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde::Deserialize;

use crate::harness::{Harness, block_on, run, setting};

const QUERIES_PER_VIEW: usize = 5;
/// 2024-01-01.
const FIRST_DAY: i32 = 19_723;
const KEYS: &str = "PROPERTIES ('unique_constraints' = 'items.id', 'foreign_key_constraints' = \
    'sales(shop) REFERENCES shops(sid); shops(zone) REFERENCES zones(zid); sales(item) REFERENCES items(id)')";

/// `random_rewrites.toml` explains it.
#[derive(Deserialize)]
struct Grammar {
    choices: HashMap<String, Vec<String>>,
    kinds: BTreeMap<String, Kind>,
}

#[derive(Deserialize)]
struct Kind {
    view: String,
    query: String,
    #[serde(default)]
    declares_keys: bool,
}

struct Generator<'a> {
    random: StdRng,
    grammar: &'a Grammar,
    /// What the current view took for each `$choice`.
    taken: HashMap<String, String>,
}

#[derive(Default)]
struct Tally {
    cases: u64,
    /// By kind, of the queries that were generated for its view.
    hits: BTreeMap<String, u64>,
    failures: Vec<String>,
}

#[test]
fn no_kind_of_rewrite_changes_an_answer() {
    let (seeds, Tally { cases, hits, failures }) = block_on(async {
        let grammar: Grammar = toml::from_str(include_str!("random_rewrites.toml")).unwrap();
        let (mut seeds, mut tally) = (0, Tally::default());
        while tally.cases < setting("HYDROFOIL_CASES", 600) {
            check_seed(setting("HYDROFOIL_FIRST_SEED", 0) + seeds, &grammar, &mut tally).await;
            seeds += 1;
        }
        (seeds, tally)
    });
    println!("{cases} cases; of {} queries of each kind, a view answered {hits:?}", seeds * QUERIES_PER_VIEW as u64);
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    assert!(hits.values().all(|hits| *hits * 2 >= seeds), "too few queries used a view");
}

async fn check_seed(seed: u64, grammar: &Grammar, tally: &mut Tally) {
    let mut generator = Generator { random: StdRng::seed_from_u64(seed), grammar, taken: HashMap::new() };
    let mut harness = Harness::with_own_lake().await;
    generator.write_tables(&harness);
    harness.rows("SET materialized_view_rewrite_mode = 'force'").await;
    harness.rows(&format!("SET time_zone = '{}'", ["UTC", "America/New_York"][seed as usize % 2])).await;

    let mut kept = Vec::new();
    for (name, kind) in &grammar.kinds {
        generator.taken.clear();
        let view = generator.expand(&kind.view, true).replace('~', "");
        harness.materialize(name, if kind.declares_keys { KEYS } else { "" }, &view).await;
        harness.rows(&format!("SET query_including_mv_names = '{name}'")).await;
        for position in 0..QUERIES_PER_VIEW {
            let marked = generator.expand(&kind.query, false);
            let query = marked.replace('~', "");
            let is_hit = harness.uses_a_view(&query).await;
            *tally.hits.entry(name.clone()).or_default() += u64::from(is_hit);
            let others = if is_hit && marked != query { 2 } else { 0 };
            for query in
                std::iter::once(query.clone()).chain((0..others).map(|_| generator.with_other_literals(&marked)))
            {
                tally.note(seed, &view, difference(&mut harness, &query).await);
            }
            kept.extend((position == 0 || is_hit && kind.declares_keys).then_some((query, kind.declares_keys)));
        }
    }

    harness.rows("SET query_including_mv_names = ''").await;
    for round in ["all views", "keys broken", "refreshed"] {
        if round == "keys broken" {
            generator.break_a_key(&harness);
        }
        for (name, _) in grammar.kinds.iter().filter(|(_, kind)| round == "refreshed" && kind.declares_keys) {
            harness.refresh(name).await;
        }
        for (query, _) in kept.iter().filter(|(_, has_keys)| *has_keys || round == "all views") {
            tally.note(seed, round, difference(&mut harness, query).await);
        }
    }
}

impl Tally {
    fn note(&mut self, seed: u64, views: &str, difference: Option<String>) {
        self.cases += 1;
        self.failures.extend(difference.map(|found| format!("seed {seed}: {views}\n{found}")));
    }
}

async fn difference(harness: &mut Harness, query: &str) -> Option<String> {
    let expected = harness.answer_without_views(query).await;
    let mut actual = match run(&mut harness.session, query).await {
        Ok(answer) => answer.unwrap(),
        Err(error) => return Some(format!("{query}\n{error}")),
    };
    actual.1.sort();
    (actual != expected).then(|| format!("{query}\nexpected {expected:?}\nactual   {actual:?}"))
}

impl Generator<'_> {
    /// Each literal in the result stands between two `~`.
    fn expand(&mut self, template: &str, is_view: bool) -> String {
        let Some(start) = template.find(['$', '@', '#']) else { return template.to_owned() };
        let (sign, rest) = template[start..].split_at(1);
        let (name, rest) =
            rest.split_at(rest.find(|letter: char| !letter.is_alphanumeric() && letter != '_').unwrap_or(rest.len()));
        let repeated =
            self.taken.get(name).filter(|_| sign == "$" && (is_view || self.random.random_ratio(6, 7))).cloned();
        let text = match repeated {
            Some(text) => text,
            None if sign == "#" => format!("~{}~", self.literal(name == "day")),
            None => {
                let chosen = self.grammar.choices[name].choose(&mut self.random).unwrap();
                self.expand(chosen, is_view)
            }
        };
        if is_view && sign == "$" {
            self.taken.insert(name.to_owned(), text.clone());
        }
        format!("{}{text}{}", &template[..start], self.expand(rest, is_view))
    }

    fn literal(&mut self, is_day: bool) -> String {
        const DAYS: &[&str] =
            &["01-01", "01-20", "01-31", "02-01", "02-05", "02-29", "03-01", "03-17", "03-31", "04-01", "05-01"];
        if is_day {
            format!("'2024-{}'", DAYS.choose(&mut self.random).unwrap())
        } else {
            self.random.random_range(1..6).to_string()
        }
    }

    fn with_other_literals(&mut self, marked: &str) -> String {
        let piece = |(position, piece): (usize, &str)| match position % 2 == 1 && self.random.random_ratio(2, 3) {
            true => self.literal(piece.starts_with('\'')),
            false => piece.to_owned(),
        };
        marked.split('~').enumerate().map(piece).collect()
    }

    fn nullable<T>(&mut self, rows: usize, mut value: impl FnMut(&mut StdRng) -> T) -> Vec<Option<T>> {
        (0..rows).map(|_| (!self.random.random_ratio(1, 10)).then(|| value(&mut self.random))).collect()
    }

    fn numbers(&mut self, rows: usize, end: i32) -> ArrayRef {
        Arc::new(Int32Array::from(self.nullable(rows, |random| random.random_range(0..end))))
    }

    fn words(&mut self, rows: usize, words: [&str; 3]) -> ArrayRef {
        Arc::new(StringArray::from(self.nullable(rows, |random| *words.choose(random).unwrap())))
    }

    /// The keys of `shops` and `zones` hold. Those of `items` hardly ever do.
    fn write_tables(&mut self, harness: &Harness) {
        let items = [
            ("id", self.numbers(8, 7)),
            ("colour", self.words(8, ["red", "blue", ""])),
            ("weight", self.numbers(8, 6)),
        ];
        write(harness, "items/0.parquet", items);
        write(
            harness,
            "zones/0.parquet",
            [("zid", cycle(0..3, 3)), ("climate", self.words(3, ["dry", "wet", "cold"]))],
        );
        self.write_shops(harness, 0..6);
        self.write_sales(harness, 0, 5);
        self.write_sales(harness, 1, 4);
    }

    fn write_shops(&mut self, harness: &Harness, ids: std::ops::Range<i32>) {
        let (path, rows) = (format!("shops/{}.parquet", ids.start), ids.len());
        let (city, rent) = (self.words(rows, ["Oslo", "Lima", "Pune"]), self.numbers(rows, 6));
        write(harness, &path, [("sid", cycle(ids, rows)), ("zone", cycle(0..3, rows)), ("city", city), ("rent", rent)]);
    }

    fn write_sales(&mut self, harness: &Harness, file: usize, shops: i32) {
        const MICROS_PER_HOUR: i64 = 3_600_000_000;
        let rows = self.random.random_range(10..40);
        let days = self.nullable(rows, |random| {
            FIRST_DAY + [0, 4, 19, 30, 31, 35, 59, 60, 76, 90, 91, 110].choose(random).unwrap()
        });
        let time =
            |day: &Option<i32>| Some((i64::from((*day)?) * 24 + self.random.random_range(0..4) * 7) * MICROS_PER_HOUR);
        let times: TimestampMicrosecondArray = days.iter().map(time).collect();
        let prices = Decimal128Array::from(self.nullable(rows, |random| random.random_range(-500..5000)));
        let columns: [(_, ArrayRef); 8] = [
            ("day", Arc::new(Date32Array::from(days))),
            ("ts", Arc::new(times.clone())),
            ("instant", Arc::new(times.with_timezone("UTC"))),
            ("region", self.words(rows, ["east", "west", "north"])),
            ("item", self.numbers(rows, 9)),
            ("shop", cycle(0..shops, rows)),
            ("qty", self.numbers(rows, 6)),
            ("price", Arc::new(prices.with_precision_and_scale(9, 2).unwrap())),
        ];
        write(harness, &format!("sales/{file}.parquet"), columns);
    }

    fn break_a_key(&mut self, harness: &Harness) {
        if self.random.random() { self.write_shops(harness, 2..4) } else { self.write_sales(harness, 2, 9) }
    }
}

fn cycle(values: std::ops::Range<i32>, rows: usize) -> ArrayRef {
    Arc::new(Int32Array::from_iter_values(values.cycle().take(rows)))
}

/// Only `shop` and `sid` are declared to have no NULL.
fn write<const N: usize>(harness: &Harness, path: &str, columns: [(&str, ArrayRef); N]) {
    let columns = columns.map(|(name, values)| (name, values, name != "shop" && name != "sid"));
    harness.write(path, &RecordBatch::try_from_iter_with_nullable(columns).unwrap());
}
