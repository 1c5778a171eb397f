//! Finds where each value of a JSON text starts and ends, in one pass that also checks its syntax.
//!
//! A library's parser would give values in place of their text, and takes several times as long to skip one.

use std::borrow::Cow;

/// It is used again for each row, so that reading allocates nothing.
#[derive(Default)]
pub(super) struct Document<'a> {
    text: &'a str,
    /// In the order of their starts. A member of an object is two: its name, and its value.
    nodes: Vec<Node>,
    /// The arrays and objects that have not ended.
    open: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Node {
    start: usize,
    /// 0 for an array or an object in which reading stopped.
    end: usize,
    /// The number of the first node that is not inside it.
    next: usize,
    /// A string of ASCII without escapes.
    is_plain: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Value<'d, 'a> {
    document: &'d Document<'a>,
    number: usize,
}

impl<'a> Document<'a> {
    /// `None` unless the whole text is JSON.
    pub fn read(&mut self, text: &'a str) -> Option<Value<'_, 'a>> {
        self.scan(text).and_then(|()| self.value(0))
    }

    /// As far as the text is JSON.
    pub fn read_start(&mut self, text: &'a str) -> Option<Value<'_, 'a>> {
        self.scan(text);
        self.value(0)
    }

    fn value(&self, number: usize) -> Option<Value<'_, 'a>> {
        (number < self.nodes.len()).then_some(Value { document: self, number })
    }

    fn scan(&mut self, text: &'a str) -> Option<()> {
        self.text = text;
        self.nodes.clear();
        self.open.clear();
        let (bytes, mut at, mut is_in_object) = (text.as_bytes(), 0, false);
        loop {
            if is_in_object {
                (next_mark(bytes, &mut at)? == b'"').then(|| self.string(&mut at))??;
                (next_mark(bytes, &mut at)? == b':').then(|| at += 1)?;
            }
            match next_mark(bytes, &mut at)? {
                b'"' => self.string(&mut at)?,
                bracket @ (b'{' | b'[') => {
                    self.open.push(self.nodes.len());
                    self.nodes.push(Node { start: at, end: 0, next: usize::MAX, is_plain: false });
                    (at, is_in_object) = (at + 1, bracket == b'{');
                    if next_mark(bytes, &mut at)? != closing(is_in_object) {
                        continue;
                    }
                }
                _ => {
                    let start = at;
                    at = word_end(bytes, at)?;
                    self.nodes.push(Node { start, end: at, next: self.nodes.len() + 1, is_plain: false });
                }
            }
            loop {
                let mark = next_mark(bytes, &mut at);
                let Some(&parent) = self.open.last() else { return mark.is_none().then_some(()) };
                (at, is_in_object) = (at + 1, bytes[self.nodes[parent].start] == b'{');
                if mark? == b',' {
                    break;
                }
                (mark? == closing(is_in_object)).then(|| self.open.pop())?;
                (self.nodes[parent].end, self.nodes[parent].next) = (at, self.nodes.len());
            }
        }
    }

    #[inline(always)]
    fn string(&mut self, at: &mut usize) -> Option<()> {
        let (bytes, start, mut end, mut is_plain) = (self.text.as_bytes(), *at, *at + 1, true);
        loop {
            end += match *bytes.get(end)? {
                b'"' => break,
                b'\\' => {
                    is_plain = false;
                    match bytes.get(end + 1)? {
                        b'u' => bytes.get(end + 2..end + 6)?.iter().all(u8::is_ascii_hexdigit).then_some(6)?,
                        letter => b"\"\\/bfnrt".contains(letter).then_some(2)?,
                    }
                }
                b' '..0x80 => 1,
                ..b' ' => return None,
                _ => {
                    is_plain = false;
                    1
                }
            };
        }
        *at = end + 1;
        self.nodes.push(Node { start, end: *at, next: self.nodes.len() + 1, is_plain });
        Some(())
    }
}

fn closing(is_object: bool) -> u8 {
    if is_object { b'}' } else { b']' }
}

/// Moves past white space.
#[inline(always)]
fn next_mark(bytes: &[u8], at: &mut usize) -> Option<u8> {
    loop {
        match *bytes.get(*at)? {
            b' ' | b'\t' | b'\n' | b'\r' => *at += 1,
            mark => return Some(mark),
        }
    }
}

/// Of a number, `true`, `false` or `null`.
#[inline(always)]
fn word_end(bytes: &[u8], start: usize) -> Option<usize> {
    let digits = |from: usize| {
        let count = bytes[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    let end = match bytes[start..] {
        [b't', b'r', b'u', b'e', ..] | [b'n', b'u', b'l', b'l', ..] => start + 4,
        [b'f', b'a', b'l', b's', b'e', ..] => start + 5,
        _ => {
            let first = start + usize::from(bytes[start] == b'-');
            let mut end = digits(first).filter(|end| bytes[first] != b'0' || *end == first + 1)?;
            if bytes.get(end) == Some(&b'.') {
                end = digits(end + 1)?;
            }
            if let Some(b'e' | b'E') = bytes.get(end) {
                end = digits(end + 1 + usize::from(matches!(bytes.get(end + 1), Some(b'+' | b'-'))))?;
            }
            end
        }
    };
    bytes.get(end).is_none_or(|byte| !byte.is_ascii_alphanumeric() && !b".+-".contains(byte)).then_some(end)
}

impl<'d, 'a> Value<'d, 'a> {
    fn node(self) -> Node {
        self.document.nodes[self.number]
    }

    /// As it is written. It is empty for a value in which reading stopped.
    #[inline(always)]
    pub fn text(self) -> &'a str {
        self.document.text.get(self.node().start..self.node().end).unwrap_or_default()
    }

    pub fn first_byte(self) -> u8 {
        self.document.text.as_bytes()[self.node().start]
    }

    pub fn is_plain_string(self) -> bool {
        self.node().is_plain
    }

    #[inline(always)]
    pub fn unquoted(self) -> Cow<'a, str> {
        let Node { start, end, is_plain, .. } = self.node();
        if is_plain { self.document.text[start + 1..end - 1].into() } else { unquoted(self.text()) }
    }

    /// An array's items, or an object's values, each with its name. `None` for any other value.
    pub fn children(self) -> Option<impl Iterator<Item = (Option<Self>, Self)> + use<'d, 'a>> {
        let (is_object, mut number) = (self.first_byte() == b'{', self.number + 1);
        let next = move || {
            let first = self.document.value(number).filter(|_| number < self.node().next)?;
            let value = if is_object { self.document.value(number + 1)? } else { first };
            number = value.node().next;
            Some((is_object.then_some(first), value))
        };
        (is_object || self.first_byte() == b'[').then(|| std::iter::from_fn(next))
    }
}

/// What is not a string stays as it is.
pub(super) fn unquoted(value: &str) -> Cow<'_, str> {
    match value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(plain) if !plain.contains('\\') => plain.into(),
        Some(_) => serde_json::from_str(value).map_or(value.into(), Cow::Owned),
        None => value.into(),
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};
    use serde_json::value::RawValue;

    use super::*;

    #[test]
    fn damaged_texts_are_read_as_serde_reads_them() {
        const WHOLE: &str = r#"[ {"a": [1, -0.5e+3, true], "é\n": {}, "": null}, [], "\u00e9\"x", false, 10 ]"#;
        let mut random = rand::rngs::StdRng::seed_from_u64(1);
        let (spares, mut accepted) = (Vec::from_iter(WHOLE.chars().chain("\t\u{c}E/0".chars())), 0);
        for _ in 0..20_000 {
            let mut letters = Vec::from_iter(WHOLE.chars());
            for _ in 0..random.random_range(1..3) {
                let start = random.random_range(0..letters.len() - 3);
                let spare = spares.choose(&mut random).copied().filter(|_| random.random());
                letters.splice(start..start + random.random_range(0..4), spare);
            }
            let (text, mut document) = (String::from_iter(letters), Document::default());
            let expected = serde_json::from_str::<&RawValue>(&text).ok().map(RawValue::get);
            assert_eq!(document.read(&text).map(Value::text), expected, "{text}");
            if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(&text) {
                let found = document.read(&text).and_then(Value::children).unwrap().map(|(_, item)| item.text());
                assert!(found.eq(items.into_iter().map(RawValue::get)), "{text}");
                accepted += 1;
            }
        }
        assert!(accepted > 1000);
    }
}
