//! Paths into JSON, such as `$.order.items[0]`. Many are followed in one pass.

use std::borrow::Cow;

use foldhash::HashMap;
use hydrofoil_engine::text::{JsonObject, excerpt};
use serde_json::value::RawValue;

const DEEPEST_PATH: usize = 64;

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Key(String),
    Index(usize),
}

#[derive(Default)]
pub struct PathTree {
    /// The numbers of the paths that end here.
    ends: Vec<usize>,
    keys: HashMap<String, PathTree>,
    indexes: HashMap<usize, PathTree>,
    /// Its keys are then in lower case.
    pub ignores_case: bool,
}

/// `$`, then any of `.key`, `."key"`, `['key']` and `[index]`.
pub fn parse(path: &str) -> Option<Vec<Step>> {
    let (mut rest, mut steps) = (path.trim().strip_prefix('$')?, Vec::new());
    while !rest.is_empty() {
        let quoted = [(".\"", "\""), ("['", "']"), ("[\"", "\"]")].into_iter();
        let step;
        (step, rest) = match quoted.filter_map(|(open, close)| Some((rest.strip_prefix(open)?, close))).next() {
            Some((inside, close)) => inside.split_once(close).map(|(key, rest)| (Step::Key(key.to_owned()), rest))?,
            None if rest.starts_with('[') => {
                let (index, rest) = rest[1..].split_once(']')?;
                (Step::Index(index.parse().ok()?), rest)
            }
            None => {
                let rest = rest.strip_prefix('.')?;
                let (key, rest) = rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len()));
                (Step::Key(Some(key).filter(|key| !["", "*"].contains(key))?.to_owned()), rest)
            }
        };
        steps.push(step);
    }
    // An outer array is always taken for a list of rows.
    (steps.len() <= DEEPEST_PATH && !matches!(steps.first(), Some(Step::Index(_)))).then_some(steps)
}

impl PathTree {
    pub fn of(path: &[Step]) -> Self {
        let mut tree = Self::default();
        tree.add(path, 0);
        tree
    }

    pub fn add(&mut self, path: &[Step], number: usize) {
        match path.split_first() {
            None => self.ends.push(number),
            Some((Step::Key(key), rest)) => self.keys.entry(key.clone()).or_default().add(rest, number),
            Some((Step::Index(index), rest)) => self.indexes.entry(*index).or_default().add(rest, number),
        }
    }

    /// Sets `found[number]` to the JSON text at each path that `json` has.
    pub fn follow<'a>(&self, json: &'a str, found: &mut [Option<&'a str>]) -> Result<(), String> {
        self.ends.iter().for_each(|number| found[*number] = Some(json));
        if !self.keys.is_empty() && json.starts_with('{') {
            for (key, value) in object(json)?.0 {
                let folded = || self.ignores_case.then(|| self.keys.get(&key.to_lowercase())).flatten();
                let Some(inner) = self.keys.get(&*key).or_else(folded) else { continue };
                if inner.ends.first().is_some_and(|number| found[*number].is_some()) {
                    return Err(format!("the key `{}` is there twice, in some letter case; remove one", excerpt(&key)));
                }
                inner.follow(value.get(), found)?;
            }
        }
        if !self.indexes.is_empty() && json.starts_with('[') {
            for (index, item) in items(json)?.into_iter().enumerate() {
                self.indexes.get(&index).map_or(Ok(()), |inner| inner.follow(item, found))?;
            }
        }
        Ok(())
    }
}

pub fn object(json: &str) -> Result<JsonObject<'_>, String> {
    serde_json::from_str(json).map_err(|_| format!("`{}` is not a valid JSON object", excerpt(json)))
}

pub fn items(json: &str) -> Result<Vec<&str>, String> {
    let items: Vec<&RawValue> =
        serde_json::from_str(json).map_err(|_| format!("`{}` is not an array", excerpt(json)))?;
    Ok(items.into_iter().map(RawValue::get).collect())
}

/// A string's content, or any other value as it is written.
pub fn text(json: &str) -> Result<Cow<'_, str>, String> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        None => Ok(json.into()),
        Some(inside) if !inside.contains('\\') => Ok(inside.into()),
        Some(_) => serde_json::from_str::<String>(json)
            .map(Cow::Owned)
            .map_err(|_| format!("{} is not valid text", excerpt(json))),
    }
}
