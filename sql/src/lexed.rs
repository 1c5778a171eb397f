//! A statement split into its shape and its literals, which is all that a plan cache needs to look it up.

use std::fmt;
use std::sync::Arc;

use chrono::{NaiveDate, NaiveDateTime};
use hydrofoil_conf::{Error, Result, Variables};
use serde::{Deserialize, Serialize};

use crate::scanner::{Kind, Mode, Scanner, syntax_error};
use crate::{Statement, limits, parser};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Literal {
    Null,
    Bool(bool),
    /// In decimal notation. An argument may have a sign.
    Number(String),
    Float(#[serde(with = "float_bits")] f64),
    Text(String),
    Bytes(Vec<u8>),
    Date(NaiveDate),
    DateTime(NaiveDateTime),
}

#[derive(Clone)]
pub struct Lexed {
    source: Arc<Source>,
    literals: Arc<[Literal]>,
    has_arguments: bool,
}

/// A statement with its arguments, as it is sent to another coordinator.
#[derive(Serialize, Deserialize)]
pub struct SentStatement {
    sql: String,
    mode: Mode,
    arguments: Option<Vec<Literal>>,
}

struct Source {
    sql: String,
    mode: Mode,
    shape: String,
    /// Where each literal starts.
    offsets: Vec<usize>,
    /// Which literals are written as `?`.
    placeholders: Vec<usize>,
}

/// Reads one statement, which may end with `;`.
pub fn lex(sql: &str, variables: &Variables) -> Result<Lexed> {
    lex_in(sql, Mode::of(variables))
}

fn lex_in(sql: &str, mode: Mode) -> Result<Lexed> {
    limits::BYTES.check(sql.len())?;
    let shape = String::with_capacity(sql.len());
    let mut source = Source { sql: sql.to_owned(), mode, shape, offsets: Vec::new(), placeholders: Vec::new() };
    let (mut literals, mut copied) = (Vec::new(), 0);
    for (index, lexeme) in Scanner::new(sql, mode).enumerate() {
        limits::TOKENS.check(index + 1)?;
        let refuse = |cause| syntax_error(sql, lexeme.start, cause);
        // The shape keeps an empty literal of the same kind, so that it reads as the same tokens.
        let (literal, blank) = match (lexeme.kind, lexeme.text(sql)) {
            (Kind::Number, digits) => (Literal::Number(digits.to_owned()), "0"),
            (Kind::Text, quoted) => {
                (Literal::Text(mode.unquote_text(quoted)), if quoted.starts_with('"') { "\"\"" } else { "''" })
            }
            (Kind::Bytes, quoted) => {
                let bytes = hex::decode(&quoted[2..quoted.len() - 1]);
                (Literal::Bytes(bytes.map_err(|_| refuse("expected pairs of hexadecimal digits"))?), "x''")
            }
            (Kind::Placeholder, _) => {
                source.placeholders.push(literals.len());
                (Literal::Null, "?")
            }
            (Kind::Unclosed, _) => return Err(refuse("this quote or comment is never closed")),
            _ => continue,
        };
        source.shape.extend([&sql[copied..lexeme.start], blank]);
        copied = lexeme.end;
        source.offsets.push(lexeme.start);
        literals.push(literal);
    }
    source.shape.push_str(&sql[copied..]);
    Ok(Lexed { has_arguments: source.placeholders.is_empty(), source: Arc::new(source), literals: literals.into() })
}

/// The statements that end with `;`, without it, and the unfinished rest. The rest is empty if it is only comments.
pub fn split_statements<'a>(script: &'a str, variables: &Variables) -> (Vec<&'a str>, &'a str) {
    let (mut statements, mut start) = (Vec::new(), None);
    for lexeme in Scanner::new(script, Mode::of(variables)) {
        if lexeme.is_semicolon(script) {
            statements.extend(start.take().map(|start| script[start..lexeme.start].trim_ascii_end()));
        } else {
            start.get_or_insert(lexeme.start);
        }
    }
    (statements, start.map_or("", |start| &script[start..]))
}

/// For text in which a driver may have written values. It takes `--1` for two signs, as MySQL does, so `a-?` with a
/// negative value would open a comment here, and a line break in a later value would end it.
pub fn refuse_signs_as_comment(script: &str, variables: &Variables) -> Result<()> {
    let opens_with_number = |text: &str| matches!(text.as_bytes(), [b'-', b'-', b'0'..=b'9', ..]);
    if !script.contains("--") {
        return Ok(());
    }
    let mut ends = Scanner::new(script, Mode::of(variables)).map(|lexeme| lexeme.end);
    match ends.find(|end| opens_with_number(script[*end..].trim_start_matches([' ', '\t']))) {
        Some(end) => {
            Err(syntax_error(script, end, "`--` before a digit is ambiguous; write `- -1`, or `-- ` for a comment"))
        }
        None => Ok(()),
    }
}

impl Lexed {
    /// The text with its literals blanked. Equal shapes and equal literals make the same statement.
    pub fn shape(&self) -> &str {
        &self.source.shape
    }

    /// In text order. A `?` is NULL until it has an argument.
    pub fn literals(&self) -> &[Literal] {
        &self.literals
    }

    pub fn placeholder_count(&self) -> usize {
        self.source.placeholders.len()
    }

    /// Gives each `?` a value, which is never read as SQL.
    pub fn with_arguments(&self, values: &[Literal]) -> Result<Lexed> {
        if values.len() != self.placeholder_count() {
            let wanted = self.placeholder_count();
            return Err(Error::invalid(format!("the statement takes {wanted} arguments, not {}", values.len())));
        }
        let mut literals = self.literals.to_vec();
        for (&index, value) in self.source.placeholders.iter().zip(values) {
            literals[index] = value.clone();
        }
        Ok(Self { source: self.source.clone(), literals: literals.into(), has_arguments: true })
    }

    pub fn parse(&self) -> Result<Statement> {
        let statement = parser::statement(self);
        match self.placeholder_offsets().next() {
            Some(offset) if !self.has_arguments && !matches!(statement, Ok(Statement::Accelerate { .. })) => {
                Err(syntax_error(self.sql(), offset, "? needs a prepared statement; write a value instead"))
            }
            _ => statement,
        }
    }

    pub fn to_send(&self) -> SentStatement {
        let arguments = || self.source.placeholders.iter().map(|&index| self.literals[index].clone()).collect();
        SentStatement { sql: self.sql().to_owned(), mode: self.mode(), arguments: self.has_arguments.then(arguments) }
    }

    pub(crate) fn sql(&self) -> &str {
        &self.source.sql
    }

    pub(crate) fn mode(&self) -> Mode {
        self.source.mode
    }

    pub(crate) fn placeholder_offsets(&self) -> impl Iterator<Item = usize> {
        self.source.placeholders.iter().map(|&index| self.source.offsets[index])
    }

    /// The index of the literal that starts at `offset`.
    pub(crate) fn literal_at(&self, offset: usize) -> Option<usize> {
        self.source.offsets.binary_search(&offset).ok()
    }
}

impl SentStatement {
    pub fn lex(&self) -> Result<Lexed> {
        let lexed = lex_in(&self.sql, self.mode)?;
        self.arguments.as_ref().map_or(Ok(lexed.clone()), |arguments| lexed.with_arguments(arguments))
    }
}

/// JSON has no NaN, and its reader may round the last digit.
mod float_bits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(value.to_bits())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        u64::deserialize(deserializer).map(f64::from_bits)
    }
}

/// Shows no text, which may hold a secret.
impl fmt::Debug for Lexed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lexed").field("bytes", &self.sql().len()).finish_non_exhaustive()
    }
}
