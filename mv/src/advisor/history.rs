//! The queries that ran, by their text without literals: how often, for how long, and a few examples.
//!
//! It is in memory only, and bounded. An example has no comments, and of the values that its filters compare with it
//! keeps only dates and times, since the others may be secrets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::timezone::Tz;
use hydrofoil_conf::Variables;
use hydrofoil_functions::parse;
use hydrofoil_functions::scalar::{Unit, WrittenTime};
use hydrofoil_sql::outline::{outline, write_literal};
use hydrofoil_sql::{Literal, Query, StoredQuery};
use parking_lot::Mutex;

use super::needs::Demand;
use crate::Resolved;

const MAX_SHAPES: usize = 1000;
const MAX_EXAMPLES: usize = 6;
const MAX_EXAMPLE_BYTES: usize = 8 << 10;
/// Fewer examples could all start on the first of a month by chance.
const EXAMPLES_FOR_MONTHS: usize = 3;

#[derive(Default)]
pub(super) struct History(Mutex<HashMap<u128, Arc<Shape>>>);

pub(super) struct Shape(Mutex<Tally>);

struct Tally {
    last_seen: Instant,
    /// The runs that no view served, and their time.
    unserved: (u64, Duration),
    /// Every run on the base tables, ours too.
    baseline: (u64, Duration),
    /// The newest is last.
    examples: Vec<StoredQuery>,
}

impl History {
    /// `settings` are those that `query` runs with. A new shape takes the place of the one unseen for longest.
    pub fn shape(&self, query: &Query, settings: &StoredQuery) -> Arc<Shape> {
        let text = query.with_literals(|_, _| "?".to_owned());
        let words = Vec::from_iter(text.split_whitespace());
        let key =
            format!("{:?}", (&settings.scope, settings.dialect, &settings.sql_mode, settings.time_zone.name(), words));
        let key = xxhash_rust::xxh3::xxh3_128(key.as_bytes());
        let mut shapes = self.0.lock();
        if shapes.len() == MAX_SHAPES && !shapes.contains_key(&key) {
            let oldest = shapes.iter().min_by_key(|(_, shape)| shape.0.lock().last_seen).map(|(key, _)| *key);
            oldest.and_then(|oldest| shapes.remove(&oldest));
        }
        let (unserved, baseline, examples) = Default::default();
        let new = || Arc::new(Shape(Mutex::new(Tally { last_seen: Instant::now(), unserved, baseline, examples })));
        Arc::clone(shapes.entry(key).or_insert_with(new))
    }

    /// The shapes that ran without a view and were seen within `age`, those that took longest first.
    pub fn demands(&self, age: Duration) -> Vec<Demand> {
        let tally = |shape: &Arc<Shape>| {
            let tally = shape.0.lock();
            let ((runs, time), examples) = (tally.unserved, tally.examples.clone());
            (runs > 0 && tally.last_seen.elapsed() < age).then_some((examples, runs, time))
        };
        let tallies = Vec::from_iter(self.0.lock().values().filter_map(tally));
        let demand = |(examples, runs, time): (Vec<StoredQuery>, _, _)| {
            let allows_months = examples.len() >= EXAMPLES_FOR_MONTHS;
            Some(Demand { template: template(&examples)?, allows_months, examples, runs, time })
        };
        let mut demands = Vec::from_iter(tallies.into_iter().filter_map(demand));
        demands.sort_by_key(|demand| std::cmp::Reverse(demand.time));
        demands
    }
}

impl Shape {
    pub fn add_example(&self, query: &Query, mut example: StoredQuery, variables: &Variables, resolved: &Resolved) {
        // The properties of FILES() may be secrets.
        if example.text.len() > MAX_EXAMPLE_BYTES || !query.files_calls().is_ok_and(|calls| calls.is_empty()) {
            return;
        }
        let outline = outline(query, &example.scope, variables, variables, resolved);
        let Some(outline) = outline.ok().filter(|outline| !outline.parts.is_empty()) else { return };
        example.text = query.with_literals(|index, literal| {
            let is_compared = outline.compared.iter().any(|(compared, _)| *compared == index);
            write_literal(&if is_compared { stand_in(index, literal) } else { literal.clone() }, variables)
        });
        let examples = &mut self.0.lock().examples;
        if example.text.len() <= MAX_EXAMPLE_BYTES && !examples.contains(&example) {
            examples.push(example);
            examples.drain(..examples.len().saturating_sub(MAX_EXAMPLES));
        }
    }

    pub fn note_unserved(&self, time: Duration) {
        self.note_baseline(time);
        let mut tally = self.0.lock();
        (tally.unserved, tally.last_seen) = ((tally.unserved.0 + 1, tally.unserved.1 + time), Instant::now());
    }

    pub fn note_baseline(&self, time: Duration) {
        let mut tally = self.0.lock();
        tally.baseline = (tally.baseline.0 + 1, tally.baseline.1 + time);
    }

    /// Returns the mean time on the base tables, if it ever ran there.
    pub fn note_served(&self, now: Instant) -> Option<Duration> {
        let mut tally = self.0.lock();
        tally.last_seen = now;
        let (runs, time) = tally.baseline;
        (runs > 0).then(|| time.div_f64(runs as f64))
    }
}

/// The newest example, with `?` for each literal that another has differently.
fn template(examples: &[StoredQuery]) -> Option<StoredQuery> {
    let (newest, others) = examples.split_last()?;
    let literals = |example: &StoredQuery| {
        let mut literals = HashMap::new();
        example.parse().ok()?.with_literals(|index, literal| {
            literals.insert(index, literal.clone());
            String::new()
        });
        Some(literals)
    };
    let (others, variables) = (Vec::from_iter(others.iter().filter_map(literals)), newest.variables().ok()?);
    let text = newest.parse().ok()?.with_literals(|index, literal| {
        let is_fixed = others.iter().all(|other| other.get(&index) == Some(literal));
        if is_fixed { write_literal(literal, &variables) } else { "?".to_owned() }
    });
    Some(StoredQuery { text, ..newest.clone() })
}

/// A value of the same kind that tells nothing. Those of one query differ, so that its filters do not fold together.
fn stand_in(index: usize, literal: &Literal) -> Literal {
    let digits = (index % 100 + 1).to_string();
    let is_zone = |text: &str| text.parse::<Tz>().is_ok();
    let is_time = |text| {
        WrittenTime::read(text)
            .or(WrittenTime::of_day(text))
            .is_some_and(|time| time.zone.is_empty() || is_zone(time.zone))
    };
    match literal {
        Literal::Text(text) if is_zone(text) || text.contains(':') && is_time(text) => literal.clone(),
        Literal::Text(text) if text.contains('-') && parse::datetime(text).is_some() => literal.clone(),
        Literal::Text(text) if Unit::named(&text.to_lowercase()).is_some() => literal.clone(),
        Literal::Text(_) => Literal::Text(digits),
        Literal::Number(_) | Literal::Float(_) => Literal::Number(digits),
        Literal::Bytes(_) => Literal::Bytes(digits.into_bytes()),
        Literal::Null | Literal::Bool(_) | Literal::Date(_) | Literal::DateTime(_) => literal.clone(),
    }
}

#[cfg(test)]
mod tests {
    use hydrofoil_sql::{Scope, Statement, lex};

    use super::*;

    #[test]
    fn shapes_ignore_literals_and_are_bounded() {
        let (history, variables) = (History::default(), Variables::new(Default::default()));
        let shape = |sql: &str| {
            let Ok(Statement::Query(query)) = lex(sql, &variables).unwrap().parse() else { panic!("{sql}") };
            let scope = Scope::new("lake", None);
            history.shape(&query, &StoredQuery::new(&query, &scope, &variables, Vec::new()))
        };
        let first = shape("SELECT a FROM t WHERE b = 1");
        assert!(Arc::ptr_eq(&first, &shape("SELECT a /* why */ FROM t\nWHERE b = 'two';")));
        (0..MAX_SHAPES).for_each(|column| drop(shape(&format!("SELECT c{column} FROM t"))));
        assert_eq!(history.0.lock().len(), MAX_SHAPES);
        assert!(!Arc::ptr_eq(&first, &shape("SELECT a FROM t WHERE b = 1")));
    }

    #[test]
    fn only_times_keep_their_value() {
        let text = |text: &str| Literal::Text(text.to_owned());
        assert_eq!(stand_in(0, &text("hunter2")), text("1"));
        assert_eq!(stand_in(0, &text("20240101")), text("1"));
        assert_eq!(stand_in(1, &Literal::Number("4111111111111111".to_owned())), Literal::Number("2".to_owned()));
        assert_eq!(stand_in(2, &text("2024-03-01 10:00:00")), text("2024-03-01 10:00:00"));
        assert_eq!(stand_in(2, &text("2024-03-01 10:00 Asia/Tokyo")), text("2024-03-01 10:00 Asia/Tokyo"));
        assert_eq!(stand_in(2, &text("10:00 hunter2")), text("3"));
    }
}
