//! Writes another dialect's tokens in StarRocks' spelling, and refuses those that the two would read differently.

use hydrofoil_conf::{Result, ViewEngine, quote_identifier};

use super::{refusal, settings};
use crate::limits;
use crate::scanner::{Kind, Mode, Scanner, unquote_name};

/// Under which the result is read.
pub const SQL_MODE: &str = "PIPES_AS_CONCAT,NO_BACKSLASH_ESCAPES";

const SYMBOLS: [&str; 19] =
    [",", "(", ")", "[", "]", ".", "=", "<>", "!=", "<", ">", "<=", ">=", "<=>", "+", "-", "*", "/", "%"];

/// Names come out in lower case, since these engines ignore the case even of quoted ones.
pub fn respelled(sql: &str, engine: ViewEngine) -> Result<String> {
    limits::BYTES.check(sql.len())?;
    let mode = Mode::of(&settings("sql_mode", "")?);
    let (mut out, mut copied) = (String::with_capacity(sql.len()), 0);
    let mut lexemes = Scanner::new(sql, mode).peekable();
    while let Some(lexeme) = lexemes.next() {
        out += gap(&sql[copied..lexeme.start], engine)?;
        copied = lexeme.end;
        let (text, next) = (lexeme.text(sql), lexemes.peek().copied());
        let touches_next = next.is_some_and(|next| next.start == lexeme.end);
        let with_next = &sql[lexeme.start..next.unwrap_or(lexeme).end];
        match (lexeme.kind, next.map(|next| (next.kind, next.text(sql)))) {
            // The parser knows trim(BOTH FROM text) only without FROM.
            (Kind::Word, Some((Kind::Word, word)))
                if word.eq_ignore_ascii_case("from") && is_side_of_trim(text, &out) =>
            {
                out += &text.to_lowercase();
                copied = lexemes.next().map_or(copied, |word| word.end);
            }
            // Such as 1.5D, r'raw', and two strings that join.
            (Kind::Number, Some((Kind::Word, _))) | (Kind::Word, Some((Kind::Text, _)))
                if touches_next && (lexeme.kind == Kind::Number || text.len() == 1) =>
            {
                return Err(refusal(engine, format_args!("the literal {with_next}")));
            }
            (Kind::Text, Some((Kind::Text, _))) => {
                return Err(refusal(engine, format_args!("the literal {with_next}")));
            }
            (Kind::Word, _) if text.starts_with(|first: char| first.is_ascii_digit()) => {
                return Err(refusal(engine, format_args!("the literal {text}")));
            }
            (Kind::Word | Kind::Number, _) => out += &text.to_lowercase(),
            (Kind::QuotedName, _) => out += &quote_identifier(&unquote_name(text).to_lowercase()),
            (Kind::Text, _) if has_only_shared_escapes(text) => {
                out += &format!("'{}'", mode.unquote_text(text).replace('\'', "''"));
            }
            (Kind::Hint, _) => out += gap(text, engine)?,
            // The second half of == stands for both.
            (Kind::Symbol, Some((Kind::Symbol, "="))) if text == "=" && touches_next => {}
            (Kind::Symbol, _) if text == "||" || SYMBOLS.contains(&text) => out += text,
            (Kind::Symbol, _) => return Err(refusal(engine, format_args!("the operator {text}"))),
            _ => return Err(refusal(engine, format_args!("the literal {text}"))),
        }
    }
    gap(&sql[copied..], engine).map(|_| out)
}

fn is_side_of_trim(word: &str, before: &str) -> bool {
    ["both", "leading", "trailing"].iter().any(|side| word.eq_ignore_ascii_case(side))
        && before.trim_end().strip_suffix('(').is_some_and(|call| call.trim_end().ends_with("trim"))
}

/// What stands for the spaces and comments between two tokens.
fn gap(text: &str, engine: ViewEngine) -> Result<&str> {
    let mut rest = text.trim_ascii_start();
    if rest.is_empty() {
        return Ok(text);
    }
    while !rest.is_empty() {
        // In Spark, a backslash continues a comment, and comments nest.
        let comment = match rest.split_at_checked(2) {
            Some(("--", line)) => {
                Some(line.split_once(['\n', '\r']).unwrap_or((line, ""))).filter(|line| !line.0.ends_with('\\'))
            }
            Some(("/*", block)) => block.split_once("*/").filter(|block| !block.0.contains("/*")),
            _ => None,
        };
        rest = comment.ok_or_else(|| refusal(engine, format_args!("the comment {rest}")))?.1.trim_ascii_start();
    }
    Ok(" ")
}

/// Hive and Spark have octal and Unicode escapes too, and read a doubled quote as the start of another string.
fn has_only_shared_escapes(quoted: &str) -> bool {
    let mut bytes = quoted.as_bytes()[1..quoted.len() - 1].iter();
    while let Some(&byte) = bytes.next() {
        let is_other_escape = byte == b'\\' && !bytes.next().is_some_and(|escaped| b"ntr\\'\"%_".contains(escaped));
        if is_other_escape || byte == quoted.as_bytes()[0] {
            return false;
        }
    }
    true
}
