//! Regular expressions, in RE2's flavour: no look-around, and `\d`, `\s`, `\w` and `\b` know only ASCII.
//!
//! The `java_` functions take those of Java's expressions that can be matched alike, and refuse the others.

use std::cell::RefCell;
use std::rc::Rc;

use arrow::datatypes::DataType::{self, Boolean, Int64, Utf8View};
use arrow::datatypes::Int64Type;
use datafusion::common::{Result, exec_datafusion_err, exec_err, not_impl_err};
use regex::{CaptureLocations, Regex};

use super::kernel::Arguments;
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

function!(java_regexp_matches, |_| Boolean, |args| {
    let mut matcher = Matcher::default();
    args.map_booleans(|row| matcher.start(args, row).map(|search| search.regex.is_match(search.text)))
});

function!(java_regexp_count, |_| Int64, |args| {
    let mut matcher = Matcher::default();
    args.map::<Int64Type>(|row| {
        let mut search = matcher.start(args, row)?;
        Ok(Some(std::iter::from_fn(|| search.next(false)).count() as i64))
    })
});

// (text, pattern, group): NULL if nothing matches.
function!(java_regexp_group, |_| Utf8View, |args| {
    let (groups, mut matcher) = (args.integers(2)?, Matcher::default());
    args.map_texts(|row, out| {
        let mut search = matcher.start(args, row)?;
        let group = search.checked(groups.at(row))?;
        Ok(search.next(group > 0).and_then(|_| search.group(group)).map(|found| out.push_str(found)).is_some())
    })
});

function!(java_regexp_groups, |_| DataType::new_list(Utf8View, true), |args| {
    let (groups, mut matcher) = (args.integers(2)?, Matcher::default());
    args.map_text_lists(|row, out| {
        let mut search = matcher.start(args, row)?;
        let group = search.checked(groups.at(row))?;
        while search.next(group > 0).is_some() {
            out.append_option(search.group(group));
        }
        Ok(true)
    })
});

function!(java_regexp_split, |_| DataType::new_list(Utf8View, true), |args| {
    let mut matcher = Matcher::default();
    args.map_text_lists(|row, out| {
        let mut search = matcher.start(args, row)?;
        while let Some(before) = search.next(false) {
            out.append_value(before);
        }
        out.append_value(search.rest());
        Ok(true)
    })
});

// (text, pattern, replacement): in the replacement, `$1` and `${name}` are groups.
function!(java_regexp_replace, |_| Utf8View, |args| {
    let (replacements, mut matcher) = (args.text(2)?, Matcher::default());
    args.map_texts(|row, out| {
        let (mut search, replacement) = (matcher.start(args, row)?, replacements.at(row));
        while let Some(before) = search.next(replacement.contains('$')) {
            out.push_str(before);
            search.expand(replacement, out)?;
        }
        out.push_str(search.rest());
        Ok(true)
    })
});

#[derive(Default)]
struct Matcher<'a> {
    compiler: Compiler<'a>,
    groups: Option<(&'a str, CaptureLocations)>,
}

/// The matches in one text. Unlike in the `regex` crate, an empty one may follow directly on another.
struct Search<'a> {
    regex: &'a Regex,
    text: &'a str,
    groups: &'a mut CaptureLocations,
    found: std::ops::Range<usize>,
    /// `None` after an empty match at the end.
    resume_at: Option<usize>,
}

impl<'a> Matcher<'a> {
    fn start(&mut self, args: &'a Arguments, row: usize) -> Result<Search<'_>> {
        let (text, pattern) = (args.text(0)?.at(row), args.text(1)?.at(row));
        if text.ends_with('\n') && pattern.contains('$') {
            return not_impl_err!("$ in a regular expression, on text that ends a line; use \\z, or rtrim the text");
        }
        self.compiler.is_java = true;
        let regex = self.compiler.compile(pattern)?;
        self.groups.take_if(|(last, _)| *last != pattern);
        let (_, groups) = self.groups.get_or_insert_with(|| (pattern, regex.capture_locations()));
        Ok(Search { regex, text, groups, found: 0..0, resume_at: Some(0) })
    }
}

impl<'a> Search<'a> {
    /// Finds the next match, and gives the text between the last and it.
    fn next(&mut self, needs_groups: bool) -> Option<&'a str> {
        let found = match needs_groups {
            true => self.regex.captures_read_at(self.groups, self.text, self.resume_at?),
            false => self.regex.find_at(self.text, self.resume_at?),
        }?;
        let skipped =
            if found.is_empty() { self.text[found.end()..].chars().next().map(char::len_utf8) } else { Some(0) };
        self.resume_at = skipped.map(|skipped| found.end() + skipped);
        Some(&self.text[std::mem::replace(&mut self.found, found.range()).end..found.start()])
    }

    fn rest(&self) -> &'a str {
        &self.text[self.found.end..]
    }

    fn checked(&self, group: i64) -> Result<usize> {
        let count = self.regex.captures_len();
        let group = usize::try_from(group).ok().filter(|group| *group < count);
        group.ok_or_else(|| exec_datafusion_err!("the regular expression has only groups 0 to {}", count - 1))
    }

    fn group(&self, group: usize) -> Option<&'a str> {
        let (start, end) = if group == 0 { (self.found.start, self.found.end) } else { self.groups.get(group)? };
        Some(&self.text[start..end])
    }

    fn expand(&self, mut replacement: &str, out: &mut String) -> Result<()> {
        while let Some(at) = replacement.find(['$', '\\']) {
            out.push_str(&replacement[..at]);
            let rest = &replacement[at + 1..];
            let (part, length) = match (replacement.as_bytes()[at], rest.chars().next()) {
                (b'\\', Some(escaped)) => (Some(&rest[..escaped.len_utf8()]), escaped.len_utf8()),
                (b'$', Some('{')) => {
                    let name = rest[1..].split_once('}').map_or("", |(name, _)| name);
                    let group = self.regex.capture_names().position(|known| known == Some(name));
                    (self.group(self.checked(group.map_or(-1, |group| group as i64))?), name.len() + 2)
                }
                (b'$', Some(digit @ '0'..='9')) => {
                    let two = rest.get(..2).and_then(|digits| self.checked(digits.parse().ok()?).ok());
                    let group = two.map_or_else(|| self.checked(digit as i64 - '0' as i64), Ok)?;
                    (self.group(group), 1 + usize::from(two.is_some()))
                }
                _ => return exec_err!("in a replacement, a group must follow $, and a character the backslash"),
            };
            out.extend(part);
            check_length("regexp_replace", out.len())?;
            replacement = &rest[length..];
        }
        out.push_str(replacement);
        check_length("regexp_replace", out.len()).map(drop)
    }
}

/// Remembers the last pattern, as it is nearly always a constant.
#[derive(Default)]
struct Compiler<'a> {
    is_java: bool,
    last: Option<(&'a str, Rc<Regex>)>,
}

impl<'a> Compiler<'a> {
    fn compile(&mut self, pattern: &'a str) -> Result<&Regex> {
        self.last.take_if(|(last, _)| *last != pattern);
        let (_, regex) = match &mut self.last {
            Some(last) => last,
            empty => empty.insert((pattern, compiled(pattern, self.is_java)?)),
        };
        Ok(regex)
    }
}

/// Each thread keeps a few, so that a pattern is not compiled again for every batch.
fn compiled(pattern: &str, is_java: bool) -> Result<Rc<Regex>> {
    const KEPT: usize = 8;
    thread_local!(static RECENT: RefCell<Vec<Rc<Regex>>> = const { RefCell::new(Vec::new()) });
    let translated = translated(pattern, is_java)?;
    RECENT.with_borrow_mut(|recent| {
        if let Some(known) = recent.iter().find(|known| known.as_str() == translated) {
            return Ok(Rc::clone(known));
        }
        let regex = Regex::new(&translated).map_err(|error| {
            let cause = error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
            match is_java && !cause.starts_with("unclosed") && !cause.starts_with("unopened") {
                true => datafusion::common::not_impl_datafusion_err!("the regular expression '{pattern}': {cause}"),
                false => past_limit(format!("'{pattern}' is not a regular expression: {cause}; use RE2 syntax")),
            }
        })?;
        recent.truncate(KEPT - 1);
        recent.insert(0, Rc::new(regex));
        Ok(Rc::clone(&recent[0]))
    })
}

fn translated(pattern: &str, is_java: bool) -> Result<String> {
    let mut translated = String::with_capacity(pattern.len());
    let (mut characters, mut is_in_class) = (pattern.chars(), false);
    while let Some(next) = characters.next() {
        // The `regex` crate would take these for something else: a possessive quantifier, and operators on classes.
        match (next, characters.clone().next(), is_in_class) {
            ('*' | '+' | '?' | '}', Some(second @ '+'), false) | ('[', Some(second @ ':'), true) if is_java => {
                let is_property =
                    next == '}' && translated.rsplit('{').nth(1).is_some_and(|name| name.ends_with(['p', 'P']));
                if !is_property {
                    return not_impl_err!("{next}{second} in the regular expression '{pattern}'");
                }
            }
            ('-', Some('-'), true) | ('~', Some('~'), true) if is_java => {
                return not_impl_err!("{next}{next} in the regular expression '{pattern}'");
            }
            ('[' | ']', ..) => is_in_class = next == '[',
            _ => {}
        }
        match if next == '\\' { characters.next() } else { None } {
            Some('d') => translated.push_str("[0-9]"),
            Some('D') => translated.push_str("[^0-9]"),
            Some('s') => translated.push_str(if is_java { "[[:space:]]" } else { r"[\t\n\f\r ]" }),
            Some('S') => translated.push_str(if is_java { "[[:^space:]]" } else { r"[^\t\n\f\r ]" }),
            Some('w') => translated.push_str("[[:word:]]"),
            Some('W') => translated.push_str("[[:^word:]]"),
            Some('b') if !is_java => translated.push_str(r"(?-u:\b)"),
            Some(literal @ ('<' | '>')) => translated.push(literal),
            escaped => translated.extend([next].into_iter().chain(escaped)),
        }
    }
    Ok(translated)
}
