//! Whether two answers are the same.

use std::cmp::Ordering;

use serde_json::Value;

use super::client::{Answer, Column};

/// Sums of doubles differ in their last digits with the order of their terms.
const DOUBLE_TOLERANCE: f64 = 1e-9;
const REAL_TOLERANCE: f64 = 1e-5;

pub enum Comparison {
    Same,
    /// There were too many rows to keep.
    SameCount,
    /// Which is no fault if `ORDER BY` leaves ties.
    OtherOrder,
    OtherColumns(String),
    OtherRows(String),
}

pub fn compare(expected: &Answer, found: &Answer, is_ordered: bool) -> Comparison {
    if expected.columns.len() != found.columns.len() {
        return Comparison::OtherColumns(format!("{} columns, not {}", found.columns.len(), expected.columns.len()));
    }
    if expected.row_count != found.row_count {
        return Comparison::OtherRows(format!("{} rows, not {}", found.row_count, expected.row_count));
    }
    let tolerance = |column: &Column| if column.type_name.contains("real") { REAL_TOLERANCE } else { DOUBLE_TOLERANCE };
    let tolerances: Vec<_> = expected.columns.iter().map(tolerance).collect();
    let differs = |(a, b): &(&Vec<Value>, &Vec<Value>)| {
        a.len() != b.len() || !a.iter().zip(*b).zip(&tolerances).all(|((a, b), tolerance)| is_close(a, b, *tolerance))
    };
    let is_in_order = !expected.rows.iter().zip(&found.rows).any(|pair| differs(&pair));
    if !is_in_order && let Some((a, b)) = sorted(expected).into_iter().zip(sorted(found)).find(differs) {
        return Comparison::OtherRows(format!("a row {}, not {}", Value::from(b.clone()), Value::from(a.clone())));
    }
    let described = |column: &Column| format!("{} {}", column.name, column.type_name);
    let mut columns = expected.columns.iter().map(described).zip(found.columns.iter().map(described));
    match columns.find(|(a, b)| a != b) {
        Some((a, b)) => Comparison::OtherColumns(format!("a column `{b}`, not `{a}`")),
        None if is_ordered && !is_in_order => Comparison::OtherOrder,
        None if expected.rows.len() < expected.row_count => Comparison::SameCount,
        None => Comparison::Same,
    }
}

fn is_close(a: &Value, b: &Value, tolerance: f64) -> bool {
    let close = |(a, b)| is_close(a, b, tolerance);
    match (a, b, float(a).or(float(b)).and(a.as_f64().zip(b.as_f64()))) {
        (_, _, Some((a, b))) => (a - b).abs() <= tolerance * a.abs().max(b.abs()),
        (Value::Array(a), Value::Array(b), _) => a.len() == b.len() && a.iter().zip(b).all(close),
        (Value::Object(a), Value::Object(b), _) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| close((a, b))))
        }
        _ => a == b,
    }
}

fn float(value: &Value) -> Option<f64> {
    value.as_f64().filter(|_| value.is_f64())
}

/// By the exact values first, so that a float's last digits do not move its row.
fn sorted(answer: &Answer) -> Vec<&Vec<Value>> {
    let mut keyed: Vec<_> = answer.rows.iter().map(|row| (SortKey::of(row), row)).collect();
    keyed.sort_by(|(a, _), (b, _)| a.partial_cmp(b).unwrap_or(Ordering::Equal));
    keyed.into_iter().map(|(_, row)| row).collect()
}

/// JSON has no NaN, so any two are comparable.
#[derive(Default, PartialEq, PartialOrd)]
struct SortKey {
    exact: String,
    floats: Vec<f64>,
}

impl SortKey {
    fn of(row: &[Value]) -> Self {
        let mut key = Self::default();
        row.iter().for_each(|value| key.add(value));
        key
    }

    fn add(&mut self, value: &Value) {
        match (value, float(value)) {
            (_, Some(number)) => self.floats.push(number),
            (Value::Array(items), _) => items.iter().for_each(|item| self.add(item)),
            (Value::Object(entries), _) => {
                let mut entries: Vec<_> = entries.iter().collect();
                entries.sort_by_key(|(key, _)| *key);
                for (key, value) in entries {
                    self.exact.push_str(key);
                    self.add(value);
                }
            }
            (other, _) => self.exact.push_str(&other.to_string()),
        }
        self.exact.push(',');
    }
}
