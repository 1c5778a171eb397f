//! Which of a table's partition names a statement must ask the metastore for.

use std::collections::HashSet;

use super::spelling::{is_plain, spellings};
use crate::Predicate;
use crate::metastore::HiveColumn;

/// Each makes the metastore search the table's names.
const MOST_SEARCHES: usize = 8;
/// Whole names need no search, and this many fit in one call.
pub const MOST_NAMES: usize = 200;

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
    let spelled = |(position, key): (usize, &HiveColumn)| {
        let values = predicate.values_of(first_key + position).filter(|all| all.len() <= MOST_NAMES)?;
        let texts = values.iter().map(|value| spellings(value, &key.type_name)).collect::<Option<Vec<_>>>()?;
        is_plain(&key.name).then(|| texts.concat())
    };
    let spelled: Vec<Option<Vec<String>>> = keys.iter().enumerate().map(spelled).collect();
    let names = spelled.iter().try_fold(1_usize, |names, texts| names.checked_mul(texts.as_ref()?.len()));
    let are_names_few = names.is_some_and(|names| names <= MOST_NAMES);
    let mut patterns = vec![everything(keys)];
    for (position, texts) in spelled.iter().enumerate().filter_map(|(at, texts)| Some((at, texts.as_ref()?))) {
        if are_names_few || texts.len() * patterns.len() <= MOST_SEARCHES && texts.iter().all(|text| is_plain(text)) {
            let with = |pattern: &Pattern, text: &String| {
                let mut pattern = pattern.clone();
                pattern[position].clone_from(text);
                pattern
            };
            patterns = patterns.iter().flat_map(|pattern| texts.iter().map(|text| with(pattern, text))).collect();
        }
    }
    patterns
}

/// Whether it fixes every key.
pub fn is_name(pattern: &Pattern) -> bool {
    !pattern.iter().any(String::is_empty)
}

/// The one name that matches, if the pattern fixes every key.
pub fn only_name(pattern: &Pattern, keys: &[HiveColumn]) -> Option<String> {
    let pair = |(key, value): (&HiveColumn, &String)| format!("{}={value}", key.name.to_ascii_lowercase());
    is_name(pattern).then(|| keys.iter().zip(pattern).map(pair).collect::<Vec<_>>().join("/"))
}

pub fn matches(pattern: &Pattern, values: &[String]) -> bool {
    pattern.iter().zip(values).all(|(wanted, value)| wanted.is_empty() || wanted == value)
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
    use crate::Datum;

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
    fn only_few_plain_values_narrow_the_request() {
        let hours =
            |hours: &[i128]| Predicate::In { column: 6, values: hours.iter().copied().map(Datum::Int).collect() };
        let asked =
            |hours| patterns(&Predicate::And(vec![one_of(5, &["a", "b"]), hours, one_of(7, &["x"])]), &keys(), 5);
        assert!(asked(hours(&[1])).contains(&pattern(["b", "01", "x"])) && asked(hours(&[1])).iter().all(is_name));
        assert_eq!(asked(hours(&[1, 2, 3])), [pattern(["a", "", "x"]), pattern(["b", "", "x"])]);
        assert_eq!(patterns(&hours(&[i64::MAX.into()]), &keys(), 5), [everything(&keys())]);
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
