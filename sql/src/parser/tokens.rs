//! Turns lexemes into sqlparser's tokens. A token's span holds byte offsets, not a line and a column.

use std::ops::Range;

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Word};
use hydrofoil_conf::{Dialect, Error, Result};

use crate::scanner::{Kind, Lexeme, Mode, Scanner, syntax_error, unquote_name};
use crate::{Lexed, limits};

/// Operators that sqlparser lacks, or reads with the wrong precedence.
pub const DIV: &str = "DIV";
pub const IS_DISTINCT_FROM: &str = "IS DISTINCT FROM";

/// Ordinary names here, though sqlparser has syntax for them.
const PLAIN_WORDS: [Keyword; 3] = [Keyword::CEIL, Keyword::FLOOR, Keyword::TOP];

/// As in `JOIN [broadcast] t`. They cannot change an answer.
const JOIN_HINTS: [&str; 5] = ["broadcast", "bucket", "colocate", "shuffle", "unreorder"];

pub struct Tokens {
    pub list: Vec<TokenWithSpan>,
    /// Each `SET_VAR` setting, after its offset.
    pub hints: Vec<(usize, (String, String))>,
}

pub fn byte_range(span: Span) -> Range<usize> {
    span.start.column as usize..span.end.column as usize
}

fn span(bytes: Range<usize>) -> Span {
    Span::new(Location::new(1, bytes.start as u64), Location::new(1, bytes.end as u64))
}

pub fn tokenize(lexed: &Lexed) -> Result<Tokens> {
    let mut tokens = Tokens { list: Vec::new(), hints: Vec::new() };
    for lexeme in Scanner::new(lexed.sql(), lexed.mode()) {
        if lexeme.kind == Kind::Hint {
            tokens.hints.extend(read_hint(lexed, lexeme)?.into_iter().map(|setting| (lexeme.start, setting)));
            continue;
        }
        let follows_period = tokens.list.last().is_some_and(|last| last.token == Token::Period);
        let token = token(lexeme.kind, lexeme.text(lexed.sql()), lexed.mode(), follows_period);
        tokens.list.push(TokenWithSpan::new(token, span(lexeme.start..lexeme.end)));
        merge_phrase(&mut tokens.list);
        respell_as_of(&mut tokens.list);
        respell_temporary_partitions(&mut tokens.list);
    }
    if lexed.mode().dialect == Dialect::Trino {
        tokens.list = super::trino_tokens::respelled(tokens.list);
    }
    crate::files::blank_properties(&mut tokens.list);
    check_depth(&tokens.list)?;
    Ok(tokens)
}

fn token(kind: Kind, text: &str, mode: Mode, follows_period: bool) -> Token {
    // A name in backquotes keeps its case, so that every table can be named.
    let is_folded = mode.dialect == Dialect::Trino && matches!(kind, Kind::Word | Kind::QuotedName);
    let folded = (is_folded && !text.starts_with('`')).then(|| text.to_lowercase());
    let text = folded.as_deref().unwrap_or(text);
    match kind {
        Kind::Word => match Token::make_keyword(text) {
            Token::Word(word) if follows_period || PLAIN_WORDS.contains(&word.keyword) => {
                Token::Word(Word { keyword: Keyword::NoKeyword, ..word })
            }
            Token::Word(Word { keyword: Keyword::DIV, .. }) => Token::CustomBinaryOperator(DIV.into()),
            word => word,
        },
        Kind::QuotedName => Token::make_word(&unquote_name(text), Some('`')),
        Kind::Number => Token::Number(text.to_owned(), false),
        Kind::Text => Token::SingleQuotedString(mode.unquote_text(text)),
        Kind::Bytes | Kind::Placeholder | Kind::Variable => Token::Placeholder(text.to_owned()),
        Kind::Symbol | Kind::Hint | Kind::Unclosed => match text {
            "," => Token::Comma,
            "(" => Token::LParen,
            ")" => Token::RParen,
            "[" => Token::LBracket,
            "]" => Token::RBracket,
            "{" => Token::LBrace,
            "}" => Token::RBrace,
            ":" => Token::Colon,
            "." => Token::Period,
            ";" => Token::SemiColon,
            "=" => Token::Eq,
            ":=" => Token::Assignment,
            "<>" | "!=" => Token::Neq,
            "<" => Token::Lt,
            ">" => Token::Gt,
            "<=" => Token::LtEq,
            ">=" => Token::GtEq,
            "<=>" => Token::Spaceship,
            "+" => Token::Plus,
            "-" => Token::Minus,
            "*" => Token::Mul,
            "/" => Token::Div,
            "%" => Token::Mod,
            "&" => Token::Ampersand,
            "|" => Token::Pipe,
            "^" => Token::Caret,
            "~" => Token::Tilde,
            "!" => Token::ExclamationMark,
            "->" => Token::Arrow,
            "&&" => Token::make_keyword("AND"),
            "||" if mode.pipes_as_concat => Token::StringConcat,
            "||" => Token::make_keyword("OR"),
            _ => Token::Char(text.chars().next().unwrap_or_default()),
        },
    }
}

pub fn keyword(token: &TokenWithSpan) -> Keyword {
    match &token.token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// Replaces a phrase that has just been completed.
fn merge_phrase(list: &mut Vec<TokenWithSpan>) {
    use Keyword::{BINARY, DISTINCT, FROM, IS, JOIN, LIKE, NOT};
    let ends_with =
        |phrase: &[Keyword]| list.iter().rev().take(phrase.len()).map(keyword).eq(phrase.iter().rev().copied());
    let (length, replacement) = match list.as_slice() {
        _ if ends_with(&[IS, NOT, DISTINCT, FROM]) => (4, Some(Token::Spaceship)),
        _ if ends_with(&[IS, DISTINCT, FROM]) => (3, Some(Token::CustomBinaryOperator(IS_DISTINCT_FROM.into()))),
        // Strings compare by their bytes anyway.
        _ if ends_with(&[LIKE, BINARY]) => (1, None),
        [.., join, open, hint, close]
            if (keyword(join), &open.token, &close.token) == (JOIN, &Token::LBracket, &Token::RBracket)
                && JOIN_HINTS.contains(&hint.token.to_string().to_lowercase().as_str()) =>
        {
            (3, None)
        }
        // A synchronous view is read by name with or without it.
        [.., open, hint, close]
            if (&open.token, &close.token) == (&Token::LBracket, &Token::RBracket)
                && matches!(&hint.token, Token::Word(word) if word.value.eq_ignore_ascii_case("_SYNC_MV_")) =>
        {
            (3, None)
        }
        _ => return,
    };
    let span = Span::union_iter(list.drain(list.len() - length..).map(|token| token.span));
    list.extend(replacement.map(|token| TokenWithSpan::new(token, span)));
}

/// sqlparser knows `PARTITION (...)` after a query's table, but not `TEMPORARY` before that.
fn respell_temporary_partitions(list: &mut Vec<TokenWithSpan>) {
    use Keyword::{DELETE, FROM, JOIN, PARTITION, TEMPORARY};
    let [before @ .., table, temporary, partition, open] = list.as_mut_slice() else { return };
    if (keyword(temporary), keyword(partition), &open.token) != (TEMPORARY, PARTITION, &Token::LParen) {
        return;
    }
    let qualifiers = before.rchunks_exact(2).take_while(|part| part[1].token == Token::Period).count();
    if let ([.., first, second], Token::Word(name)) = (&before[..before.len() - 2 * qualifiers], &mut table.token)
        && (matches!(keyword(second), FROM | JOIN) || second.token == Token::Comma)
        && keyword(first) != DELETE
    {
        name.value += crate::TEMPORARY_PARTITIONS_SUFFIX;
        list.remove(list.len() - 3);
    }
}

/// sqlparser knows `VERSION AS OF` and `TIMESTAMP AS OF` without `FOR`, and a version only as a number or a `?`.
fn respell_as_of(list: &mut Vec<TokenWithSpan>) {
    use Keyword::{AS, FOR, OF, TIMESTAMP, VERSION};
    let [.., first, second, third, last] = list.as_mut_slice() else { return };
    match ([&*first, second, third, last].map(keyword), &last.token) {
        ([FOR, VERSION | TIMESTAMP, AS, OF], _) => drop(list.remove(list.len() - 4)),
        // A literal is found by its place in the text, whatever its token.
        ([VERSION, AS, OF, _], Token::SingleQuotedString(_)) => last.token = Token::Placeholder("?".to_owned()),
        _ => {}
    }
}

/// Bounds the nesting that sqlparser's own recursion limit does not see: types, and chains that it builds in a loop.
fn check_depth(list: &[TokenWithSpan]) -> Result<()> {
    use Keyword::*;
    let (mut brackets, mut angles, mut links) = (0_usize, 0_usize, 0);
    for (before, token) in list.iter().zip(list.iter().skip(1)) {
        match token.token {
            Token::LParen | Token::LBracket | Token::LBrace => brackets += 1,
            Token::RParen | Token::RBracket | Token::RBrace => brackets = brackets.saturating_sub(1),
            Token::Lt if matches!(keyword(before), ARRAY | MAP | STRUCT) => angles += 1,
            Token::Gt => angles = angles.saturating_sub(1),
            _ => links += usize::from(matches!(keyword(token), UNION | EXCEPT | INTERSECT | MINUS | PIVOT | UNPIVOT)),
        }
        limits::BRACKETS.check(brackets + angles)?;
    }
    limits::QUERIES.check(links)
}

/// Reads `SET_VAR(name = value, ...)`. Hints for other optimisers are comments.
fn read_hint(lexed: &Lexed, hint: Lexeme) -> Result<Vec<(String, String)>> {
    let body = &lexed.sql()[hint.start + 3..hint.end - 2];
    let malformed = || syntax_error(lexed.sql(), hint.start, "expected /*+ SET_VAR(name = value, ...) */");
    let mut words = Scanner::new(body, lexed.mode()).map(|lexeme| match lexeme.kind {
        Kind::Text | Kind::QuotedName => lexed.mode().unquote_text(lexeme.text(body)),
        _ => lexeme.text(body).to_owned(),
    });
    let mut settings = Vec::new();
    while let Some(word) = words.next() {
        if word.eq_ignore_ascii_case("SET_USER_VARIABLE") {
            return Err(Error::unsupported("the SET_USER_VARIABLE hint is not supported; run SET @name = value first"));
        }
        if !word.eq_ignore_ascii_case("SET_VAR") {
            continue;
        }
        let mut separator = words.next().filter(|open| open == "(");
        while separator.as_deref() != Some(")") {
            let (Some("(" | ","), Some(name), Some("="), Some(value)) =
                (separator.as_deref(), words.next(), words.next().as_deref(), words.next())
            else {
                return Err(malformed());
            };
            if name.eq_ignore_ascii_case("sql_dialect") {
                return Err(Error::unsupported("a hint cannot change sql_dialect; run SET sql_dialect first"));
            }
            settings.push((name, value));
            separator = words.next();
        }
    }
    Ok(settings)
}

/// The text of each item of the select list that follows the `SELECT` at `select`.
pub fn select_items<'a>(sql: &'a str, list: &[TokenWithSpan], select: Span) -> Vec<&'a str> {
    use Keyword::*;
    let after = &list[list.partition_point(|token| token.span.start <= select.start)..];
    let modifiers = after.iter().take_while(|token| matches!(keyword(token), DISTINCT | ALL)).count();
    let (mut items, mut item, mut depth) = (Vec::new(), None::<Span>, 0);
    for token in &after[modifiers..] {
        match (&token.token, keyword(token), depth) {
            (Token::RParen | Token::SemiColon, _, 0) => break,
            (_, FROM | WHERE | GROUP | HAVING | ORDER | LIMIT | UNION | INTERSECT | MINUS | EXCEPT, 0)
                if item.is_some_and(|span| !sql[byte_range(span)].ends_with('*')) || keyword(token) == FROM =>
            {
                break;
            }
            (Token::Comma, _, 0) => {
                items.extend(item.take());
                continue;
            }
            (Token::LParen | Token::LBracket | Token::LBrace, ..) => depth += 1,
            (Token::RParen | Token::RBracket | Token::RBrace, ..) => depth -= 1,
            _ => {}
        }
        item = Some(token.span.union_opt(&item));
    }
    items.into_iter().chain(item).map(|span| &sql[byte_range(span)]).collect()
}
