//! A view that does not exist yet: its keys and aggregates, and the SQL that makes it.

use std::collections::{BTreeMap, HashSet};

use hydrofoil_conf::{TableName, TimeZone, quote_identifier};
use hydrofoil_sql::outline::{Part, Source, Term, Test};

/// With fewer rows in each, partitions would slow lookups by more than they speed refreshes.
const MIN_PARTITION_ROWS: f64 = 100_000.0;
const MAX_SORT_COLUMNS: usize = 8;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Design {
    pub source: Source,
    pub is_grouped: bool,
    /// By text.
    pub keys: BTreeMap<String, Key>,
    /// The name of each, by text.
    pub aggregates: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Key {
    name: String,
    /// How many queries test it in each way.
    tests: BTreeMap<Test, u64>,
    /// A date or a time that queries take ranges of.
    pub is_time: bool,
}

/// One of the ways to serve a part.
#[derive(Clone, Copy)]
pub(super) struct Variant<'a> {
    /// The period to which the times in range filters are cut.
    pub unit: Option<&'a str>,
    /// Distinct aggregates are then computed from the keys, at any grouping.
    pub has_distinct_keys: bool,
    /// The keys are bare columns, in place of the expressions on them.
    pub has_plain_keys: bool,
}

impl Design {
    /// `times` has the text of each term that is a date or a time, and whether it is a date.
    pub fn new(part: &Part, variant: Variant, times: &BTreeMap<String, bool>, runs: u64) -> Self {
        let (keys, aggregates) = Default::default();
        let mut design = Self { source: part.source.clone(), is_grouped: part.is_grouped, keys, aggregates };
        let stored = |term: &Term| match variant.has_plain_keys && !term.columns.is_empty() {
            true => term.columns.clone(),
            false => vec![term.clone()],
        };
        let mut plain: Vec<Term> = part.keys.iter().flat_map(stored).collect();
        for aggregate in &part.aggregates {
            if variant.has_distinct_keys && !aggregate.distinct.is_empty() {
                plain.extend(aggregate.distinct.iter().flat_map(stored));
            } else {
                design.aggregates.insert(aggregate.call.text.clone(), aggregate.call.name.clone());
            }
        }
        plain.into_iter().for_each(|term| _ = design.key(term));

        // Ranges come last, so that it is known which of their times are stored whole anyway.
        let (ranges, others): (Vec<_>, Vec<_>) = part.filters.iter().partition(|(_, test)| *test == Test::Range);
        for (filtered, test) in others.into_iter().chain(ranges) {
            for mut term in stored(filtered) {
                let is_date = times.get(&term.text).copied().filter(|_| *test == Test::Range);
                if let (Some(is_date), Some(unit)) = (is_date, variant.unit)
                    && part.is_grouped
                    && !design.keys.contains_key(&term.text)
                    && (unit == "month" || !is_date)
                {
                    (term.text, term.name) = (truncated(unit, &term.text), format!("{}_{unit}", term.name));
                }
                let key = design.key(term);
                key.is_time |= is_date.is_some();
                key.tests.insert(*test, runs);
            }
        }
        if design.keys.is_empty() && design.aggregates.is_empty() {
            design.aggregates.insert("count(*)".to_owned(), "count_rows".to_owned());
        }
        design
    }

    fn key(&mut self, term: Term) -> &mut Key {
        self.keys.entry(term.text).or_insert(Key { name: term.name, tests: BTreeMap::new(), is_time: false })
    }

    /// Both have the same source.
    pub fn merged(&self, other: &Self) -> Self {
        let mut merged = self.clone();
        for (text, key) in &other.keys {
            let known = merged.keys.entry(text.clone()).or_insert(Key { tests: BTreeMap::new(), ..key.clone() });
            known.is_time |= key.is_time;
            key.tests.iter().for_each(|(test, runs)| *known.tests.entry(*test).or_default() += runs);
        }
        merged.aggregates.extend(other.aggregates.clone());
        merged
    }

    pub fn is_looked_up(&self) -> bool {
        self.keys.values().any(|key| key.tests.keys().any(|test| *test <= Test::List))
    }

    /// The text and the unique name of each column. The keys come first.
    fn columns(&self) -> Vec<(&String, String)> {
        let mut taken = HashSet::new();
        let wanted = self.keys.iter().map(|(text, key)| (text, &key.name)).chain(&self.aggregates);
        let mut unique = |wanted: &String| {
            let stem = Some(wanted.trim_start_matches('_')).filter(|stem| !stem.is_empty()).unwrap_or("column");
            let (mut name, mut uses) = (stem.to_owned(), 1);
            while !taken.insert(name.to_lowercase()) {
                uses += 1;
                name = format!("{stem}_{uses}");
            }
            quote_identifier(&name)
        };
        wanted.map(|(text, name)| (text, unique(name))).collect()
    }

    /// `zone` is needed if the session that creates the view has another.
    pub fn query(&self, zone: Option<&TimeZone>) -> String {
        let hint = zone.map(|zone| format!(" /*+ SET_VAR(time_zone = '{zone}') */")).unwrap_or_default();
        let items: Vec<_> = self.columns().iter().map(|(text, name)| format!("\n  {text} AS {name}")).collect();
        let mut query = format!("SELECT{hint}{}\n{}", items.join(","), self.source.clauses(&[]));
        if self.is_grouped && !self.keys.is_empty() {
            let positions: Vec<_> = (1..=self.keys.len()).map(|position| position.to_string()).collect();
            query += &format!("\nGROUP BY {}", positions.join(", "));
        }
        query
    }

    /// `PARTITION BY` and `ORDER BY`. `can_sort` is by column, and `months` counts those that a time key spans.
    pub fn layout(&self, can_sort: &[bool], rows: f64, months: impl Fn(&str) -> f64) -> String {
        let columns = self.keys.values().zip(self.columns()).zip(can_sort);
        let mut tested: Vec<_> = columns
            .filter(|(_, can_sort)| **can_sort)
            .filter_map(|((key, column), _)| {
                let (test, runs) = key.tests.iter().rev().max_by_key(|(_, runs)| **runs)?;
                Some((*test, std::cmp::Reverse(*runs), !key.is_time, column))
            })
            .collect();
        tested.sort();

        let mut clauses = String::new();
        if let Some((.., (text, name))) = tested.iter().find(|(_, _, is_timeless, _)| !is_timeless) {
            let periods = [("month", months(text)), ("year", months(text) / 12.0)];
            let fitting = periods.iter().find(|(_, count)| *count >= 2.0 && rows / count >= MIN_PARTITION_ROWS);
            clauses.extend(fitting.map(|(unit, _)| format!("\nPARTITION BY {}", truncated(unit, name))));
        }
        // No column after a range narrows a lookup.
        let equalities = tested.iter().filter(|(test, ..)| *test <= Test::List).take(MAX_SORT_COLUMNS - 1);
        let range = tested.iter().find(|(test, ..)| *test == Test::Range);
        let names: Vec<_> = equalities.chain(range).map(|(.., (_, name))| name.as_str()).collect();
        if !names.is_empty() {
            clauses += &format!("\nORDER BY ({})", names.join(", "));
        }
        clauses
    }
}

pub(super) fn truncated(unit: &str, time: &str) -> String {
    format!("date_trunc('{unit}', {time})")
}

pub(super) fn quoted_name(name: &TableName) -> String {
    [&name.catalog, &name.database, &name.table].map(|part| quote_identifier(part)).join(".")
}

pub(super) fn create_statement(name: &TableName, layout: &str, query: &str) -> String {
    format!("CREATE MATERIALIZED VIEW {}{layout}\nREFRESH ASYNC\nAS {query}", quoted_name(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equalities_lead_the_sort_key_and_large_views_are_partitioned_by_time() {
        let term = |name: &str| Term { text: name.to_owned(), name: name.to_owned(), columns: Vec::new() };
        let tests = [("a", Test::Range), ("day", Test::Range), ("f", Test::Equality), ("l", Test::List)];
        let part = Part {
            source: Source { joins: "t".to_owned(), conditions: Vec::new() },
            is_grouped: true,
            keys: vec![term("k")],
            filters: tests.iter().chain(&[("z", Test::Equality)]).map(|(name, test)| (term(name), *test)).collect(),
            aggregates: Vec::new(),
        };
        let variant = Variant { unit: Some("day"), has_distinct_keys: false, has_plain_keys: false };
        let design = Design::new(&part, variant, &[("day".to_owned(), true)].into(), 1);
        // `f` is a float.
        let layout = |rows| design.layout(&[true, true, false, true, true, true], rows, |_| 60.0);
        let order = "\nORDER BY (`z`, `l`, `day`)";
        assert_eq!(layout(400_000.0), order);
        assert_eq!(layout(1e6), format!("\nPARTITION BY date_trunc('year', `day`){order}"));
        assert_eq!(layout(1e7), format!("\nPARTITION BY date_trunc('month', `day`){order}"));
    }
}
