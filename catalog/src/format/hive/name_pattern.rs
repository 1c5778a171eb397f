//! Which of a table's partition names a statement must ask the metastore for.
//!
//! Only string keys narrow the request, since `month=01` is the integer 1 and a metastore matches names as text.

use std::collections::HashSet;

use crate::metastore::HiveColumn;
use crate::{Datum, Predicate};

const MOST_PATTERNS: usize = 8;

/// A value for each partition key. The empty one stands for any, as it does in the metastore.
pub type Pattern = Vec<String>;

/// Patterns whose partitions are all known.
#[derive(Default)]
pub struct Covered {
    patterns: HashSet<Pattern>,
    /// Which keys each kind of pattern fixes.
    shapes: HashSet<Vec<bool>>,
}

pub fn everything(keys: &[HiveColumn]) -> Pattern {
    vec![String::new(); keys.len()]
}

/// Together they match every partition that may hold a row matching `predicate`.
pub fn patterns(predicate: &Predicate, keys: &[HiveColumn], first_key: usize) -> Vec<Pattern> {
    let mut patterns = vec![everything(keys)];
    for position in (0..keys.len()).filter(|&at| keys[at].type_name == "string" && is_plain(&keys[at].name)) {
        let plain = |value: Datum| match value {
            Datum::Text(text) if is_plain(&text) => Some(text.to_string()),
            _ => None,
        };
        let values =
            predicate.values_of(first_key + position).filter(|all| all.len() * patterns.len() <= MOST_PATTERNS);
        if let Some(values) = values.and_then(|values| values.into_iter().map(plain).collect::<Option<Vec<_>>>()) {
            let with = |pattern: &Pattern, value: &String| {
                let mut pattern = pattern.clone();
                pattern[position].clone_from(value);
                pattern
            };
            patterns = patterns.iter().flat_map(|pattern| values.iter().map(|value| with(pattern, value))).collect();
        }
    }
    patterns
}

/// The one name that matches, if the pattern fixes every key.
pub fn only_name(pattern: &Pattern, keys: &[HiveColumn]) -> Option<String> {
    let pair = |(key, value): (&HiveColumn, &String)| {
        (!value.is_empty()).then(|| format!("{}={value}", key.name.to_ascii_lowercase()))
    };
    Some(keys.iter().zip(pattern).map(pair).collect::<Option<Vec<_>>>()?.join("/"))
}

pub fn matches(pattern: &Pattern, values: &[String]) -> bool {
    pattern.iter().zip(values).all(|(wanted, value)| wanted.is_empty() || wanted == value)
}

/// Hive does not escape it in a name, and as a regular expression it matches itself.
fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

impl Covered {
    pub fn add(&mut self, pattern: Pattern) {
        self.shapes.insert(pattern.iter().map(|value| !value.is_empty()).collect());
        self.patterns.insert(pattern);
    }

    /// `values` are a partition's, or a pattern.
    pub fn includes(&self, values: &[String]) -> bool {
        self.shapes.iter().any(|shape| {
            let kept = values.iter().zip(shape).map(|(value, is_fixed)| if *is_fixed { value.as_str() } else { "" });
            self.patterns.contains(&kept.map(str::to_owned).collect::<Pattern>())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys() -> Vec<HiveColumn> {
        let key = |(name, type_name): (&str, &str)| HiveColumn { name: name.into(), type_name: type_name.into() };
        [("day", "string"), ("hour", "int"), ("shop", "string")].map(key).into()
    }

    fn one_of(column: usize, values: &[&str]) -> Predicate {
        Predicate::In { column, values: values.iter().map(|value| Datum::Text((*value).into())).collect() }
    }

    fn pattern(values: [&str; 3]) -> Pattern {
        values.map(str::to_owned).into()
    }

    #[test]
    fn only_plain_values_of_string_keys_narrow_the_request() {
        let hour = Predicate::In { column: 6, values: vec![Datum::Int(1)] };
        let all = Predicate::And(vec![one_of(5, &["a", "b"]), hour, one_of(7, &["x"])]);
        assert_eq!(patterns(&all, &keys(), 5), [pattern(["a", "", "x"]), pattern(["b", "", "x"])]);
        for wide in [one_of(5, &["a", "b+"]), one_of(5, &[""]), one_of(5, &["a/b"]), Predicate::IsNull(5)] {
            assert_eq!(patterns(&wide, &keys(), 5), [everything(&keys())]);
        }
    }

    #[test]
    fn a_pattern_covers_the_narrower_ones() {
        let mut covered = Covered::default();
        covered.add(pattern(["a", "", ""]));
        covered.add(pattern(["b", "", "x"]));
        assert!(covered.includes(&pattern(["a", "", "y"])) && covered.includes(&pattern(["b", "1", "x"])));
        assert!(!covered.includes(&pattern(["b", "", ""])) && !covered.includes(&everything(&keys())));
    }
}
