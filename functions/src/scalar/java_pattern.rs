//! Java's regular expressions. Most run in linear time. Look-around, back-references and the like need backtracking,
//! which Oniguruma does: Trino's own matcher is a port of it.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use arrow::datatypes::DataType::{self, Boolean, Int64, Utf8View};
use arrow::datatypes::Int64Type;
use datafusion::common::{Result, exec_datafusion_err, exec_err, not_impl_datafusion_err, not_impl_err};
use onig::{MatchParam, RegexOptions, Region, SearchOptions, Syntax, SyntaxBehavior, SyntaxOperator};
use regex::{CaptureLocations, Regex};

use super::kernel::Arguments;
use super::pattern::{Recent, cause_of, push_escape, remembered};
use super::string::check_length;
use crate::types::past_limit;

const LONGEST_BACKTRACKING: Duration = Duration::from_secs(5);

function!(java_regexp_matches, |_| Boolean, |args| {
    let mut matcher = Matcher::default();
    args.map_booleans(|row| matcher.start(args, row).and_then(|search| search.finder.is_match(search.text)))
});

function!(java_regexp_count, |_| Int64, |args| {
    let mut matcher = Matcher::default();
    args.map::<Int64Type>(|row| {
        let mut search = matcher.start(args, row)?;
        std::iter::from_fn(|| search.next(false).transpose())
            .try_fold(0, |count, found| found.map(|_| count + 1))
            .map(Some)
    })
});

// (text, pattern, group): NULL if nothing matches.
function!(java_regexp_group, |_| Utf8View, |args| {
    let (groups, mut matcher) = (args.integers(2)?, Matcher::default());
    args.map_texts(|row, out| {
        let mut search = matcher.start(args, row)?;
        let group = search.checked(groups.at(row))?;
        Ok(search.next(group > 0)?.and_then(|_| search.group(group)).map(|found| out.push_str(found)).is_some())
    })
});

function!(java_regexp_groups, |_| DataType::new_list(Utf8View, true), |args| {
    let (groups, mut matcher) = (args.integers(2)?, Matcher::default());
    args.map_text_lists(|row, out| {
        let mut search = matcher.start(args, row)?;
        let group = search.checked(groups.at(row))?;
        while search.next(group > 0)?.is_some() {
            out.append_option(search.group(group));
        }
        Ok(true)
    })
});

function!(java_regexp_split, |_| DataType::new_list(Utf8View, true), |args| {
    let mut matcher = Matcher::default();
    args.map_text_lists(|row, out| {
        let mut search = matcher.start(args, row)?;
        while let Some(before) = search.next(false)? {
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
        while let Some(before) = search.next(replacement.contains('$'))? {
            out.push_str(before);
            search.expand(replacement, out)?;
        }
        out.push_str(search.rest());
        Ok(true)
    })
});

/// Remembers the last pattern: one for any text, and one for text in which `$` also matches before the last newline.
#[derive(Default)]
struct Matcher<'a>([Option<(&'a str, Finder)>; 2]);

/// A compiled pattern, with the groups of its last match.
enum Finder {
    Linear(Rc<Regex>, CaptureLocations),
    /// With the time by which the batch must be done, since nothing can cancel it.
    Backtracking(Rc<onig::Regex>, Region, Instant),
}

/// The matches in one text. Unlike in the `regex` crate, an empty one may follow directly on another.
struct Search<'a> {
    finder: &'a mut Finder,
    text: &'a str,
    found: Range<usize>,
    /// `None` after an empty match at the end.
    resume_at: Option<usize>,
}

impl<'a> Matcher<'a> {
    fn start(&mut self, args: &'a Arguments, row: usize) -> Result<Search<'_>> {
        let (text, pattern) = (args.text(0)?.at(row), args.text(1)?.at(row));
        let has_two_ends = text.ends_with('\n') && pattern.contains('$');
        let last = &mut self.0[usize::from(has_two_ends)];
        last.take_if(|(last, _)| *last != pattern);
        let (_, finder) = match last {
            Some(last) => last,
            empty => empty.insert((pattern, Finder::new(pattern, has_two_ends)?)),
        };
        Ok(Search { finder, text, found: 0..0, resume_at: Some(0) })
    }
}

impl Finder {
    fn new(pattern: &str, must_backtrack: bool) -> Result<Self> {
        thread_local! {
            static LINEAR: Recent<Regex> = const { RefCell::new(Vec::new()) };
            static BACKTRACKING: Recent<onig::Regex> = const { RefCell::new(Vec::new()) };
        }
        let invalid = |cause: &str| past_limit(format!("'{pattern}' is not a regular expression: {cause}; correct it"));
        let (translated, backtracks) = translated(pattern)?;
        if backtracks || must_backtrack {
            refuse_unlike_escapes(&translated, pattern)?;
            let compile = || backtracking(&translated).map_err(|error| invalid(error.description()));
            let regex = BACKTRACKING.with(|recent| remembered(recent, pattern, compile))?;
            return Ok(Self::Backtracking(regex, Region::new(), Instant::now() + LONGEST_BACKTRACKING));
        }
        let compile = || {
            Regex::new(&translated).map_err(|error| match cause_of(&error) {
                cause if cause.starts_with("unclosed") || cause.starts_with("unopened") => invalid(&cause),
                cause => not_impl_datafusion_err!("the regular expression '{pattern}': {cause}"),
            })
        };
        let regex = LINEAR.with(|recent| remembered(recent, pattern, compile))?;
        let groups = regex.capture_locations();
        Ok(Self::Linear(regex, groups))
    }

    fn is_match(&mut self, text: &str) -> Result<bool> {
        match self {
            Self::Linear(regex, _) => Ok(regex.is_match(text)),
            Self::Backtracking(..) => Ok(self.find(text, 0, false)?.is_some()),
        }
    }

    fn find(&mut self, text: &str, from: usize, needs_groups: bool) -> Result<Option<Range<usize>>> {
        match self {
            Self::Linear(regex, groups) if needs_groups => {
                Ok(regex.captures_read_at(groups, text, from).map(|found| found.range()))
            }
            Self::Linear(regex, _) => Ok(regex.find_at(text, from).map(|found| found.range())),
            Self::Backtracking(regex, groups, deadline) => backtrack(regex, (text, from), groups, *deadline),
        }
    }

    fn group_count(&self) -> usize {
        match self {
            Self::Linear(regex, _) => regex.captures_len(),
            Self::Backtracking(regex, ..) => regex.captures_len() + 1,
        }
    }

    fn group(&self, group: usize) -> Option<(usize, usize)> {
        match self {
            Self::Linear(_, groups) => groups.get(group),
            Self::Backtracking(_, groups, _) => groups.pos(group),
        }
    }

    fn group_named(&self, name: &str) -> Option<usize> {
        match self {
            Self::Linear(regex, _) => regex.capture_names().position(|known| known == Some(name)),
            Self::Backtracking(regex, ..) => {
                let mut found = None;
                regex.foreach_name(|known, groups| {
                    found = groups.first().filter(|_| known == name).map(|group| *group as usize);
                    found.is_none()
                });
                found
            }
        }
    }
}

impl<'a> Search<'a> {
    /// Finds the next match, and gives the text between the last and it.
    fn next(&mut self, needs_groups: bool) -> Result<Option<&'a str>> {
        let Some(from) = self.resume_at else { return Ok(None) };
        let Some(found) = self.finder.find(self.text, from, needs_groups)? else { return Ok(None) };
        let skipped =
            if found.is_empty() { self.text[found.end..].chars().next().map(char::len_utf8) } else { Some(0) };
        self.resume_at = skipped.map(|skipped| found.end + skipped);
        let start = found.start;
        Ok(Some(&self.text[std::mem::replace(&mut self.found, found).end..start]))
    }

    fn rest(&self) -> &'a str {
        &self.text[self.found.end..]
    }

    fn checked(&self, group: i64) -> Result<usize> {
        let count = self.finder.group_count();
        let group = usize::try_from(group).ok().filter(|group| *group < count);
        group.ok_or_else(|| exec_datafusion_err!("the regular expression has only groups 0 to {}", count - 1))
    }

    fn group(&self, group: usize) -> Option<&'a str> {
        let (start, end) = if group == 0 { (self.found.start, self.found.end) } else { self.finder.group(group)? };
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
                    let group = self.finder.group_named(name);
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

/// Oniguruma limits only the retries from one start, so a costly search tries each start by itself.
fn backtrack(
    regex: &onig::Regex,
    (text, from): (&str, usize),
    groups: &mut Region,
    deadline: Instant,
) -> Result<Option<Range<usize>>> {
    const MOST_RETRIES: usize = 10_000_000;
    const MOST_CHOICES_KEPT: u32 = 2_000_000;
    let too_much =
        || past_limit(format!("a regular expression backtracks too much on '{text:.40}'; remove its nested repeats"));
    let limits = |starts: usize| {
        let mut limits = MatchParam::default();
        limits.set_retry_limit_in_match((MOST_RETRIES / starts).max(1) as u32);
        limits.set_match_stack_limit(MOST_CHOICES_KEPT);
        if Instant::now() < deadline { Ok(limits) } else { Err(too_much()) }
    };
    let (options, end) = (SearchOptions::SEARCH_OPTION_NONE, text.len());
    if let Ok(found) = regex.search_with_param(text, from, end, options, Some(groups), limits(end - from + 1)?) {
        return Ok(found.and(groups.pos(0)).map(|(start, end)| start..end));
    }
    for start in (from..=end).filter(|start| text.is_char_boundary(*start)) {
        if let Some(length) =
            regex.match_with_param(text, start, options, Some(groups), limits(1)?).map_err(|_| too_much())?
        {
            return Ok(Some(start..start + length));
        }
    }
    Ok(None)
}

fn backtracking(pattern: &str) -> Result<onig::Regex, onig::Error> {
    // A compiled pattern keeps a pointer to its syntax.
    thread_local!(static SYNTAX: Syntax = syntax());
    SYNTAX.with(|syntax| onig::Regex::with_options(pattern, RegexOptions::REGEX_OPTION_CAPTURE_GROUP, syntax))
}

fn syntax() -> Syntax {
    let mut syntax = *Syntax::java();
    syntax.enable_operators(
        SyntaxOperator::SYNTAX_OPERATOR_QMARK_LT_NAMED_GROUP | SyntaxOperator::SYNTAX_OPERATOR_ESC_K_NAMED_BACKREF,
    );
    // Trino refuses a look-behind whose length varies. The crate has no name for this flag.
    syntax.disable_behavior(SyntaxBehavior::from_bits_retain(1 << 11));
    syntax
}

/// Oniguruma would take these for a letter or a byte.
fn refuse_unlike_escapes(translated: &str, pattern: &str) -> Result<()> {
    let mut rest = translated.as_bytes();
    while let Some(at) = memchr::memchr(b'\\', rest) {
        rest = match &rest[at + 1..] {
            [b'x', b'0'..=b'7', rest @ ..]
            | [b'p' | b'P', b'{', rest @ ..]
            | [b'u', b'0'..=b'9' | b'a'..=b'f' | b'A'..=b'F', rest @ ..] => rest,
            [letter, ..] if letter.is_ascii_alphabetic() && !b"ABZabefknrtz".contains(letter) => {
                return not_impl_err!("\\{} in '{pattern}', which has to backtrack", char::from(*letter));
            }
            other => other.get(1..).unwrap_or_default(),
        };
    }
    Ok(())
}

/// In a form that both matchers read, and with whether it needs backtracking.
fn translated(pattern: &str) -> Result<(String, bool)> {
    let (mut translated, mut rest) = (String::with_capacity(pattern.len()), pattern.chars());
    // For each open group, whether it is a look-behind.
    let (mut open_classes, mut backtracks, mut groups) = (0, false, Vec::new());
    while let Some(next) = rest.next() {
        match (next, rest.clone().next(), open_classes > 0) {
            // The `regex` crate would take these for operators on classes.
            ('[', Some(second @ ':'), true) | ('-', Some(second @ '-'), true) | ('~', Some(second @ '~'), true) => {
                return not_impl_err!("{next}{second} in the regular expression '{pattern}'");
            }
            // Oniguruma would drop a repeat at the start of one, and so answer what Trino refuses.
            ('*' | '+' | '?', _, false) if groups.contains(&true) && !translated.ends_with('(') => {
                return exec_err!("a look-behind in '{pattern}' has no fixed length; remove its {next}");
            }
            ('}', Some('+'), false)
                if translated.rsplit('{').nth(1).is_some_and(|name| name.ends_with(['p', 'P', 'x'])) => {}
            ('*' | '+' | '?' | '}', Some('+'), false) | ('\\', Some('1'..='9' | 'k' | 'Z'), _) => backtracks = true,
            ('(', _, false) => {
                backtracks |= ["?=", "?!", "?<=", "?<!", "?>"].iter().any(|start| rest.as_str().starts_with(start));
                groups.push(["?<=", "?<!"].iter().any(|start| rest.as_str().starts_with(start)));
            }
            (')', _, false) => _ = groups.pop(),
            ('[', ..) => open_classes += 1,
            // The first character of a class cannot end it.
            (']', _, true)
                if !["[", "[^"]
                    .iter()
                    .any(|start| translated.strip_suffix(start).is_some_and(|it| !it.ends_with('\\'))) =>
            {
                open_classes -= 1
            }
            _ => {}
        }
        match if next == '\\' { rest.next() } else { None } {
            Some('s') => translated.push_str(r"[\t-\r ]"),
            Some('S') => translated.push_str(r"[^\t-\r ]"),
            Some('Q') => {
                let (quoted, after) = rest.as_str().split_once(r"\E").unwrap_or((rest.as_str(), ""));
                translated.push_str(&regex::escape(quoted));
                rest = after.chars();
            }
            Some(escaped) => push_escape(escaped, &mut translated),
            None => translated.push(next),
        }
    }
    Ok((translated, backtracks))
}
