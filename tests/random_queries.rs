//! Seeded random tables, and queries over them whose answers do not depend on the plan.
//!
//! Every table and every subquery has the same columns, so that any can stand in for another.

use std::sync::Arc;

use arrow::array::*;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::harness::Harness;

/// Each with some constants of its type.
const COLUMNS: [(&str, &[&str]); 10] = [
    ("k", &["0", "1", "3"]),
    ("i", &["-1", "2", "5", "2147483647"]),
    ("l", &["0", "7", "9223372036854775807"]),
    ("d", &["0.25", "1.50", "-99999.99"]),
    ("w", &["0.5", "2.0"]),
    ("s", &["''", "'b'", "'a string that is not inlined 1'"]),
    ("t", &["DATE '2024-01-02'", "DATE '2024-01-04'"]),
    ("m", &["TIMESTAMP '2024-01-01 00:00:02'"]),
    ("b", &["true", "false"]),
    ("f", &["0e0", "1.5e0"]),
];
const TABLES: [(&str, usize); 5] = [("one", 1), ("few", 7), ("some", 24), ("more", 48), ("nothing", 0)];
/// Enough for several batches, and to outgrow a small budget.
const MANY_ROWS: usize = 20_000;
const JOINS: [&str; 10] = [
    "JOIN",
    "JOIN",
    "JOIN",
    "JOIN",
    "LEFT JOIN",
    "LEFT JOIN",
    "RIGHT JOIN",
    "FULL JOIN",
    "LEFT SEMI JOIN",
    "LEFT ANTI JOIN",
];

pub struct Generator {
    random: StdRng,
    aliases: usize,
    /// How many more tables the query may join.
    room: usize,
    /// The table of many rows is read once, so that no join squares it.
    may_read_many: bool,
    has_cte: bool,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), aliases: 0, room: 0, may_read_many: false, has_cte: false }
    }

    /// Two files each, so that a scan has two partitions.
    pub fn write_tables(&mut self, lakes: &[&Harness]) {
        for (table, rows) in TABLES.into_iter().chain([("many", MANY_ROWS)]) {
            for (file, rows) in [rows.div_ceil(2), rows / 2].into_iter().enumerate() {
                let rows = self.rows(rows);
                lakes.iter().for_each(|lake| lake.write(&format!("t_{table}/{file}.parquet"), &rows));
            }
        }
    }

    fn rows(&mut self, count: usize) -> RecordBatch {
        let spread = if count > 100 { 3000 } else { 6 };
        let mut column = |spread: i64, extremes: &[i64]| -> Vec<Option<i64>> {
            let null_share = self.pick(&[0.0, 0.1, 0.1, 0.4]);
            let value = |_| match extremes.choose(&mut self.random) {
                _ if self.random.random_bool(null_share) => None,
                Some(extreme) if self.random.random_bool(0.1 / (spread as f64 / 6.0)) => Some(*extreme),
                _ => Some(self.random.random_range(-1..spread)),
            };
            (0..count).map(value).collect()
        };
        fn array<T, A: FromIterator<Option<T>>>(values: Vec<Option<i64>>, convert: impl Fn(i64) -> T) -> A {
            values.into_iter().map(|value| value.map(&convert)).collect()
        }
        let decimal = |values, unit: i128, precision, scale| {
            let values: Decimal128Array = array(values, |value| i128::from(value) * unit);
            Arc::new(values.with_precision_and_scale(precision, scale).unwrap()) as ArrayRef
        };
        let text = |value: i64| match value {
            -1 => String::new(),
            0 | 2 | 4 => char::from(b'a' + value as u8 / 2).to_string(),
            _ => format!("a string that is not inlined {value}"),
        };
        let micros = |value| (19_723 * 86_400 + value) * 1_000_000;
        let columns: [ArrayRef; 10] = [
            Arc::new(array::<_, Int8Array>(column(6, &[]), |value| value as i8)),
            Arc::new(array::<_, Int32Array>(column(spread, &[i32::MIN.into(), i32::MAX.into()]), |value| value as i32)),
            Arc::new(array::<_, Int64Array>(column(spread + 2, &[i64::MIN, i64::MAX, 1 << 40]), |value| value)),
            decimal(column(spread, &[-399_999, 399_999]), 25, 7, 2),
            decimal(column(spread, &[i64::MIN, i64::MAX]), 5000, 30, 4),
            Arc::new(array::<_, StringArray>(column(spread, &[]), text)),
            Arc::new(array::<_, Date32Array>(column(spread, &[-700_000]), |value| 19_723 + value as i32)),
            Arc::new(array::<_, TimestampMicrosecondArray>(column(spread, &[]), micros)),
            Arc::new(array::<_, BooleanArray>(column(6, &[]), |value| value > 2)),
            Arc::new(array::<_, Float64Array>(
                column(spread, &[]),
                |value| if value < 0 { -0.0 } else { value as f64 / 2.0 },
            )),
        ];
        let named = COLUMNS.iter().zip(columns).map(|((name, _), values)| (*name, values, true));
        RecordBatch::try_from_iter_with_nullable(named).unwrap()
    }

    pub fn query(&mut self) -> String {
        (self.aliases, self.room, self.may_read_many, self.has_cte) = (0, 1, false, false);
        let cte = self.chance(0.35).then(|| format!("WITH c AS ({}) ", self.select(1)));
        (self.room, self.has_cte) = (3, cte.is_some());
        self.may_read_many = cte.is_none() && self.chance(0.15);
        self.room -= usize::from(self.may_read_many);
        let depth = self.random.random_range(1..3);
        let (rows, count) = (self.select(depth), self.random.random_range(1..5));
        format!("{}SELECT {} FROM ({rows}) r", cte.unwrap_or_default(), self.names(count).join(", "))
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }

    fn names(&mut self, count: usize) -> Vec<&'static str> {
        let mut names = COLUMNS.map(|column| column.0);
        names.shuffle(&mut self.random);
        names[..count].to_vec()
    }

    fn name(&mut self) -> &'static str {
        self.names(1)[0]
    }

    /// A table or a subquery, and its alias.
    fn source(&mut self, depth: usize) -> (String, String) {
        self.aliases += 1;
        let alias = format!("x{}", self.aliases);
        let rows = if depth > 0 && self.chance(0.5) {
            format!("({})", self.select(depth - 1))
        } else if self.has_cte && self.chance(0.8) {
            "c".to_owned()
        } else if std::mem::take(&mut self.may_read_many) {
            "t_many".to_owned()
        } else {
            format!("t_{}", TABLES[self.pick(&[0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 4])].0)
        };
        (format!("{rows} {alias}"), alias)
    }

    /// With the aliases whose columns can be used.
    fn from(&mut self, depth: usize) -> (String, Vec<String>) {
        let (mut text, first) = self.source(depth);
        let mut aliases = vec![first];
        while self.room > 0 && self.chance(0.6) {
            self.room -= 1;
            let ((source, alias), join) = (self.source(depth), self.pick(&JOINS));
            let mut tests = vec![self.link(&aliases, &alias)];
            tests.extend(self.chance(0.25).then(|| self.link(&aliases, &alias)));
            aliases.push(alias);
            tests.extend(self.chance(0.3).then(|| self.test(&aliases)));
            text += &format!(" {join} {source} ON {}", tests.join(" AND "));
            aliases.truncate(aliases.len() - usize::from(join.contains("SEMI") || join.contains("ANTI")));
        }
        if self.chance(0.5) {
            let test = if self.chance(0.4) { self.subquery_test(&aliases, 1) } else { self.test(&aliases) };
            text += &format!(" WHERE {test}");
        }
        (text, aliases)
    }

    fn link(&mut self, aliases: &[String], alias: &str) -> String {
        let (other, name) =
            (self.pick(aliases), self.pick(&["k", "i", "i", "i", "l", "d", "w", "s", "s", "t", "m", "f"]));
        match self.random.random_range(0..12) {
            0 => format!("{other}.{name} IS NOT DISTINCT FROM {alias}.{name}"),
            1 => format!("{other}.k = {alias}.{}", self.pick(&["i", "l", "d"])),
            2 => format!("{other}.k + 1 = {alias}.i"),
            3 => format!("{other}.i < {alias}.k AND {other}.b = {alias}.b"),
            4 => format!("{other}.i BETWEEN {alias}.k AND {alias}.k + 1"),
            _ => format!("{other}.{name} = {alias}.{name}"),
        }
    }

    fn test(&mut self, aliases: &[String]) -> String {
        let ((name, constants), alias) = (self.pick(&COLUMNS), self.pick(aliases));
        let operator = self.pick(&["=", "<>", "<", "<=", ">", ">="]);
        match self.random.random_range(0..12) {
            0 => format!("{alias}.{name} IS NULL"),
            1 => format!("{alias}.{name} IS NOT NULL"),
            2 => format!("{alias}.{name} {}IN ({})", self.pick(&["", "NOT "]), constants.join(", ")),
            3 | 4 => format!("{alias}.{name} {operator} {}.{name}", self.pick(aliases)),
            5 => format!("({} OR {})", self.test(aliases), self.test(aliases)),
            6 if self.chance(0.6) => {
                let [a, b, c, d] = [(); 4].map(|()| self.test(aliases));
                format!("({a} AND {b} OR {c} AND {d})")
            }
            7 => format!("coalesce({alias}.{name}, {}) {operator} {}", self.pick(constants), self.pick(constants)),
            8 => format!("{alias}.s LIKE '%{}%'", self.pick(&["a", "not", "d 3"])),
            _ => format!("{alias}.{name} {operator} {}", self.pick(constants)),
        }
    }

    /// The FROM and WHERE of a subquery, and its alias.
    fn inner_rows(&mut self, outer: &[String], depth: usize) -> (String, String) {
        let (source, alias) = self.source(0);
        let visible = [outer, std::slice::from_ref(&alias)].concat();
        let mut tests = Vec::from_iter(self.chance(0.75).then(|| self.link(outer, &alias)));
        tests.extend(self.chance(0.3).then(|| self.test(&visible)));
        tests.extend((depth > 0 && self.chance(0.2)).then(|| self.subquery_test(&visible, depth - 1)));
        tests.extend(tests.is_empty().then(|| "true".to_owned()));
        (format!("FROM {source} WHERE {}", tests.join(" AND ")), alias)
    }

    fn subquery_value(&mut self, outer: &[String], name: &str, depth: usize) -> String {
        let (rows, inner) = self.inner_rows(outer, depth);
        match self.chance(0.75) {
            true => format!("(SELECT {} {rows})", self.aggregate(name, std::slice::from_ref(&inner))),
            false => format!("(SELECT {inner}.{name} {rows} ORDER BY 1 DESC LIMIT 1 OFFSET {})", self.pick(&[0, 1])),
        }
    }

    fn subquery_test(&mut self, outer: &[String], depth: usize) -> String {
        let (alias, name, not) = (self.pick(outer), self.name(), self.pick(&["", "NOT "]));
        let operator = self.pick(&["=", "<", ">="]);
        if self.chance(0.25) {
            return format!("{alias}.{name} {operator} {}", self.subquery_value(outer, name, depth));
        }
        let (rows, inner) = self.inner_rows(outer, depth);
        let test = match self.random.random_range(0..8) {
            0..3 => format!("{not}EXISTS (SELECT 1 {rows})"),
            3..6 => format!("{alias}.{name} {not}IN (SELECT {inner}.{name} {rows})"),
            6 => format!("{alias}.{name} {operator} {} (SELECT {inner}.{name} {rows})", self.pick(&["ANY", "ALL"])),
            _ => format!("{alias}.{name} {not}IN (SELECT {inner}.{name} {rows} UNION ALL SELECT {name} FROM t_one)"),
        };
        if self.chance(0.25) { format!("({test} OR {})", self.test(outer)) } else { test }
    }

    /// Of about the type of the column `name`. No sum can overflow, and floats add up exactly.
    fn aggregate(&mut self, name: &str, aliases: &[String]) -> String {
        let (alias, other) = (self.pick(aliases), self.name());
        match (name, self.random.random_range(0..8)) {
            ("k" | "i" | "l", 0 | 1) => "count(*)".to_owned(),
            ("k" | "i" | "l", 2) => format!("count({alias}.{other})"),
            ("i" | "l", 3) => format!("count(DISTINCT {alias}.{other})"),
            ("l", 4) => format!("sum({alias}.i)"),
            ("i", 4) => format!("sum(CASE WHEN {alias}.b THEN {alias}.k ELSE 0 END)"),
            ("d" | "w" | "f", 0..3) => format!("sum({alias}.{name})"),
            ("w", 3 | 4) => format!("sum({alias}.d * (1 - {}.d))", self.pick(aliases)),
            ("d", 3) => format!("sum(DISTINCT {alias}.d)"),
            ("f", 3) => format!("floor(avg({alias}.k) * 4)"),
            _ => format!("{}({alias}.{name})", self.pick(&["min", "max"])),
        }
    }

    fn select(&mut self, depth: usize) -> String {
        if depth > 0 && self.chance(0.12) {
            let operator = self.pick(&["UNION ALL", "UNION ALL", "UNION", "INTERSECT", "EXCEPT"]);
            return format!("({}) {operator} ({})", self.select(depth - 1), self.select(depth - 1));
        }
        let (from, aliases) = self.from(depth);
        let names = COLUMNS.map(|column| column.0);
        let mut values = names.map(|name| format!("{}.{name}", self.pick(&aliases)));
        let (mut start, mut end) = ("", String::new());
        match self.random.random_range(0..14) {
            0..5 => {
                let count = self.pick(&[0, 1, 1, 1, 2, 2, 3]);
                let (chosen, mut keys) = (self.names(count), Vec::new());
                for (name, value) in names.iter().zip(&mut values) {
                    match chosen.contains(name) {
                        true => keys.push(value.clone()),
                        false => *value = self.aggregate(name, &aliases),
                    }
                }
                if count > 0 {
                    let (kind, list) = (self.pick(&["", "", "", "", "ROLLUP", "CUBE"]), keys.join(", "));
                    end = if kind.is_empty() {
                        format!(" GROUP BY {list}")
                    } else {
                        format!(" GROUP BY {kind} ({list})")
                    };
                    if !kind.is_empty() && !chosen.contains(&"k") {
                        values[0] = format!("grouping({list})");
                    }
                }
                end += self.pick(&["", "", "", " HAVING count(*) > 1"]);
            }
            5 => {
                let kept = self.names(2);
                let others = COLUMNS.iter().zip(&mut values).filter(|(column, _)| !kept.contains(&column.0));
                others.for_each(|(column, value)| *value = column.1[0].to_owned());
                start = "DISTINCT ";
            }
            6 => {
                let (key, order) = (self.pick(&values[..9]), self.pick(&values[..9]));
                values[1] =
                    format!("{}() OVER (PARTITION BY {key} ORDER BY {order})", self.pick(&["rank", "dense_rank"]));
                match self.pick(&[Some(String::new()), Some(format!(" ORDER BY {order}")), None]) {
                    None => end = format!(" QUALIFY {} <= 2", values[1]),
                    Some(order) => values[3] = format!("sum({}) OVER (PARTITION BY {key}{order})", values[3]),
                }
            }
            7 => end = format!(" ORDER BY 2 DESC, 6, 1, 3, 4, 5, 7, 8, 9, 10 LIMIT {}", self.pick(&[1, 5, 20])),
            8 => {
                let position = self.random.random_range(0..values.len());
                values[position] = self.subquery_value(&aliases, names[position], 1);
                values[8] = self.subquery_test(&aliases, 0);
            }
            9 => {
                values[3] = format!("CASE WHEN {} THEN {} + 1 END", self.test(&aliases), values[3]);
                values[5] = format!("concat({}, {})", values[5], self.pick(&["''", "'b'"]));
            }
            _ => {}
        }
        let items: Vec<String> = values.iter().zip(names).map(|(value, name)| format!("{value} AS {name}")).collect();
        format!("SELECT {start}{} FROM {from}{end}", items.join(", "))
    }
}
