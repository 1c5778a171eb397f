//! Finds where tokens begin and end, without allocating.
//!
//! It is the only reader of quotes and comments, so a statement's shape and its parse cannot disagree.

use hydrofoil_conf::{Dialect, Error, ErrorKind, Variables};

/// The dialect, and the parts of `sql_mode` that change how text is read.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Mode {
    pub dialect: Dialect,
    ansi_quotes: bool,
    backslash_escapes: bool,
    pub pipes_as_concat: bool,
}

impl Mode {
    pub const TRINO: Self =
        Self { dialect: Dialect::Trino, ansi_quotes: true, backslash_escapes: false, pipes_as_concat: true };

    pub fn of(variables: &Variables) -> Self {
        Self {
            dialect: variables.dialect(),
            ansi_quotes: variables.has_sql_mode("ANSI_QUOTES"),
            backslash_escapes: !variables.has_sql_mode("NO_BACKSLASH_ESCAPES"),
            pipes_as_concat: variables.has_sql_mode("PIPES_AS_CONCAT"),
        }
    }

    /// The value of a [`Kind::Text`] token.
    pub fn unquote_text(self, quoted: &str) -> String {
        unquote(quoted, self.backslash_escapes)
    }
}

pub fn unquote_name(quoted: &str) -> String {
    unquote(quoted, false)
}

fn unquote(quoted: &str, backslash_escapes: bool) -> String {
    let quote = char::from(quoted.as_bytes()[0]);
    let mut value = String::with_capacity(quoted.len());
    let mut characters = quoted[1..quoted.len() - 1].chars();
    while let Some(next) = characters.next() {
        match next {
            '\\' if backslash_escapes => match characters.next() {
                Some('0') => value.push('\0'),
                Some('b') => value.push('\u{8}'),
                Some('n') => value.push('\n'),
                Some('r') => value.push('\r'),
                Some('t') => value.push('\t'),
                Some('Z') => value.push('\u{1a}'),
                // LIKE reads these two.
                Some(wildcard @ ('%' | '_')) => value.extend(['\\', wildcard]),
                other => value.extend(other),
            },
            _ if next == quote => value.extend(characters.next()),
            _ => value.push(next),
        }
    }
    value
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Word,
    QuotedName,
    Number,
    Text,
    /// `x'00ff'`
    Bytes,
    /// `?`
    Placeholder,
    /// `@name`, `@@name` or `@@scope.name`
    Variable,
    Symbol,
    /// `/*+ ... */`
    Hint,
    /// A quote or comment that runs to the end of the text.
    Unclosed,
}

#[derive(Debug, Clone, Copy)]
pub struct Lexeme {
    pub kind: Kind,
    pub start: usize,
    pub end: usize,
}

impl Lexeme {
    pub fn text(self, sql: &str) -> &str {
        &sql[self.start..self.end]
    }

    pub fn is_semicolon(self, sql: &str) -> bool {
        self.kind == Kind::Symbol && sql.as_bytes()[self.start] == b';'
    }
}

pub struct Scanner<'a> {
    bytes: &'a [u8],
    position: usize,
    mode: Mode,
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

impl<'a> Scanner<'a> {
    pub fn new(sql: &'a str, mode: Mode) -> Self {
        Self { bytes: sql.as_bytes(), position: 0, mode }
    }

    fn skip_while(&mut self, test: impl Fn(u8) -> bool) {
        self.position += self.bytes[self.position..].iter().take_while(|byte| test(**byte)).count();
    }

    fn take(&mut self, length: usize, kind: Kind) -> Kind {
        self.position += length;
        kind
    }

    fn quoted(&mut self, kind: Kind) -> Kind {
        let quote = self.bytes[self.position];
        self.position += 1;
        loop {
            self.position += match self.bytes[self.position..] {
                [] => return Kind::Unclosed,
                [b'\\', _, ..] if kind == Kind::Text && self.mode.backslash_escapes => 2,
                [first, second, ..] if first == quote && second == quote => 2,
                [first, ..] if first == quote => return self.take(1, kind),
                _ => 1,
            };
        }
    }

    /// A name may start with digits, as `2024_sales` does.
    fn number_or_word(&mut self) -> Kind {
        let start = self.position;
        self.skip_while(|byte| byte.is_ascii_digit());
        let has_point = self.bytes.get(self.position) == Some(&b'.');
        self.position += usize::from(has_point);
        self.skip_while(|byte| byte.is_ascii_digit());
        if let [b'e' | b'E', b'0'..=b'9', ..] | [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] =
            self.bytes[self.position..]
        {
            self.position += 2;
            self.skip_while(|byte| byte.is_ascii_digit());
        }
        if has_point || !self.bytes.get(self.position).is_some_and(|byte| is_word_byte(*byte)) {
            return Kind::Number;
        }
        self.position = start;
        self.word()
    }

    fn word(&mut self) -> Kind {
        self.skip_while(is_word_byte);
        Kind::Word
    }

    fn follows_name(&self) -> bool {
        self.bytes[..self.position].last().is_some_and(|&byte| is_word_byte(byte) || b"`\")]".contains(&byte))
    }

    fn variable(&mut self) -> Kind {
        self.skip_while(|byte| byte == b'@');
        if let [b'`' | b'\'' | b'"', ..] = self.bytes[self.position..] {
            return self.quoted(Kind::Variable);
        }
        self.skip_while(|byte| is_word_byte(byte) || byte == b'.');
        Kind::Variable
    }
}

impl Iterator for Scanner<'_> {
    type Item = Lexeme;

    fn next(&mut self) -> Option<Lexeme> {
        loop {
            self.skip_while(|byte| byte.is_ascii_whitespace());
            let start = self.position;
            let kind = match &self.bytes[start..] {
                [] => return None,
                [b'#', ..] if self.mode.dialect == Dialect::Trino => self.take(1, Kind::Symbol),
                [b'-', b'-', ..] | [b'#', ..] => {
                    self.skip_while(|byte| !matches!(byte, b'\n' | b'\r'));
                    continue;
                }
                [b'/', b'*', rest @ ..] => match rest.windows(2).position(|pair| pair == b"*/") {
                    None => self.take(rest.len() + 2, Kind::Unclosed),
                    Some(length) if rest[0] == b'+' => self.take(length + 4, Kind::Hint),
                    Some(length) => {
                        self.position += length + 4;
                        continue;
                    }
                },
                [b'`', ..] => self.quoted(Kind::QuotedName),
                [b'"', ..] if self.mode.ansi_quotes => self.quoted(Kind::QuotedName),
                [b'\'' | b'"', ..] => self.quoted(Kind::Text),
                [b'x' | b'X', b'\'', ..] => {
                    self.position += 1;
                    self.quoted(Kind::Bytes)
                }
                [b'0'..=b'9', ..] => self.number_or_word(),
                [b'.', b'0'..=b'9', ..] if !self.follows_name() => self.number_or_word(),
                [first, ..] if is_word_byte(*first) => self.word(),
                [b'@', ..] => self.variable(),
                [b'?', ..] => self.take(1, Kind::Placeholder),
                [b'<', b'=', b'>', ..] => self.take(3, Kind::Symbol),
                [b'<' | b'>' | b'!' | b':', b'=', ..]
                | [b'<' | b'-', b'>', ..]
                | [b'|', b'|', ..]
                | [b'&', b'&', ..] => self.take(2, Kind::Symbol),
                _ => self.take(1, Kind::Symbol),
            };
            return Some(Lexeme { kind, start, end: self.position });
        }
    }
}

/// `cause` must not quote the statement, unless the caller knows that it holds no secret.
pub fn syntax_error(sql: &str, offset: usize, cause: &str) -> Error {
    let before = &sql[..sql.floor_char_boundary(offset)];
    let line = before.matches('\n').count() + 1;
    let column = before.chars().rev().take_while(|character| *character != '\n').count() + 1;
    Error::new(ErrorKind::Syntax, format!("syntax error at line {line}, column {column}: {cause}"))
}
