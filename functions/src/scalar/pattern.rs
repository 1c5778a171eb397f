//! Regular expressions, in RE2's flavour: no look-around, and `\d`, `\s`, `\w` and `\b` know only ASCII.

use std::cell::RefCell;
use std::rc::Rc;

use arrow::datatypes::DataType::{self, Boolean, Utf8View};
use datafusion::common::Result;
use regex::Regex;

use super::string::check_length;
use crate::types::past_limit;

// (text, pattern): whether it matches anywhere.
function!(regexp_matches, |_| Boolean, |args| {
    let (texts, patterns, mut compiler) = (args.text(0)?, args.text(1)?, Compiler::default());
    args.map_booleans(|row| Ok(compiler.compile(patterns.at(row))?.is_match(texts.at(row))))
});

// (text, pattern, group): the empty string if nothing matches.
function!(regexp_group, |_| Utf8View, |args| {
    let (texts, patterns, groups, mut compiler) =
        (args.text(0)?, args.text(1)?, args.integers(2)?, Compiler::default());
    args.map_texts(|row, out| {
        let found = compiler.compile(patterns.at(row))?.captures(texts.at(row));
        out.extend(found.and_then(|found| found.get(groups.at(row).try_into().ok()?)).map(|group| group.as_str()));
        Ok(true)
    })
});

// (text, pattern, replacement): in the replacement, `\1` is the first group.
function!(regexp_replace_all, |_| Utf8View, |args| {
    let (texts, patterns, replacements, mut compiler) =
        (args.text(0)?, args.text(1)?, args.text(2)?, Compiler::default());
    args.map_texts(|row, out| {
        let (text, mut copied) = (texts.at(row), 0);
        for found in compiler.compile(patterns.at(row))?.captures_iter(text) {
            let whole = found.get_match();
            out.push_str(&text[copied..whole.start()]);
            copied = whole.end();
            let mut replacement = replacements.at(row).chars();
            while let Some(next) = replacement.next() {
                match if next == '\\' { replacement.next() } else { None } {
                    Some(digit @ '0'..='9') => {
                        out.extend(found.get(digit as usize - '0' as usize).map(|group| group.as_str()))
                    }
                    escaped => out.push(escaped.unwrap_or(next)),
                }
                check_length("regexp_replace", out.len())?;
            }
        }
        out.push_str(&text[copied..]);
        Ok(true)
    })
});

// (text, pattern, group): that group of every match that has it.
function!(regexp_groups, |_| DataType::new_list(Utf8View, true), |args| {
    let (texts, patterns, groups, mut compiler) =
        (args.text(0)?, args.text(1)?, args.integers(2)?, Compiler::default());
    args.map_text_lists(|row, out| {
        let matches = compiler.compile(patterns.at(row))?.captures_iter(texts.at(row));
        out.extend(matches.filter_map(|found| Some(Some(found.get(groups.at(row).try_into().ok()?)?.as_str()))));
        Ok(true)
    })
});

/// Remembers the last pattern, as it is nearly always a constant.
#[derive(Default)]
struct Compiler<'a>(Option<(&'a str, Rc<Regex>)>);

impl<'a> Compiler<'a> {
    fn compile(&mut self, pattern: &'a str) -> Result<&Regex> {
        thread_local!(static RECENT: Recent<Regex> = const { RefCell::new(Vec::new()) });
        let compile = || {
            let mut translated = String::with_capacity(pattern.len());
            let mut characters = pattern.chars();
            while let Some(next) = characters.next() {
                match if next == '\\' { characters.next() } else { None } {
                    Some('s') => translated.push_str(r"[\t\n\f\r ]"),
                    Some('S') => translated.push_str(r"[^\t\n\f\r ]"),
                    Some('b') => translated.push_str(r"(?-u:\b)"),
                    Some(escaped) => push_escape(escaped, &mut translated),
                    None => translated.push(next),
                }
            }
            Regex::new(&translated).map_err(|error| {
                past_limit(format!("'{pattern}' is not a regular expression: {}; use RE2 syntax", cause_of(&error)))
            })
        };
        self.0.take_if(|(last, _)| *last != pattern);
        let (_, regex) = match &mut self.0 {
            Some(last) => last,
            empty => empty.insert((pattern, RECENT.with(|recent| remembered(recent, pattern, compile))?)),
        };
        Ok(regex)
    }
}

pub(super) type Recent<T> = RefCell<Vec<(String, Rc<T>)>>;

/// Each thread keeps a few, so that a pattern is not compiled again for every batch.
pub(super) fn remembered<T>(recent: &Recent<T>, pattern: &str, compile: impl FnOnce() -> Result<T>) -> Result<Rc<T>> {
    const KEPT: usize = 8;
    let mut recent = recent.borrow_mut();
    if let Some((_, known)) = recent.iter().find(|known| known.0 == pattern) {
        return Ok(Rc::clone(known));
    }
    let compiled = Rc::new(compile()?);
    recent.truncate(KEPT - 1);
    recent.insert(0, (pattern.to_owned(), Rc::clone(&compiled)));
    Ok(compiled)
}

/// The classes that know only ASCII are spelled out.
pub(super) fn push_escape(escaped: char, translated: &mut String) {
    match escaped {
        'd' => translated.push_str("[0-9]"),
        'D' => translated.push_str("[^0-9]"),
        'w' => translated.push_str("[0-9A-Z_a-z]"),
        'W' => translated.push_str("[^0-9A-Z_a-z]"),
        '<' | '>' => translated.push(escaped),
        _ => translated.extend(['\\', escaped]),
    }
}

pub(super) fn cause_of(error: &regex::Error) -> String {
    error.to_string().lines().last().unwrap_or_default().replace("error: ", "")
}
