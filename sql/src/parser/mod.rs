//! Parses statements. Queries and expressions go to sqlparser; the statements around them are read here.

mod alter_table;
mod create_table;
mod edit_table;
mod grammar;
mod load;
mod rollup;
mod session;
mod show;
mod show_server;
mod statement;
pub mod tokens;
mod trino_command;
mod trino_tokens;
mod view;
mod volume;

use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::parser::{self as sqlparser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use hydrofoil_conf::{Dialect, Error, Properties, Result};

use self::grammar::Grammar;
pub use self::load::load_columns;
pub use self::session::variable;
use self::tokens::{Tokens, byte_range, tokenize};
pub use self::trino_command::{Argument, ExecutedStatement, TrinoCommand, TrinoListing};
use crate::scanner::syntax_error;
use crate::{Lexed, Literal, ObjectName, Query, Statement, limits};

pub fn statement(lexed: &Lexed) -> Result<Statement> {
    parse_all(lexed, |parser| parser.statement())
}

/// The text as `SELECT text`.
pub fn expression(lexed: &Lexed) -> Result<Query> {
    parse_all(lexed, |parser| parser.expression_as_query())
}

fn parse_all<T>(lexed: &Lexed, read: impl FnOnce(&mut Parser) -> Result<T>) -> Result<T> {
    // sqlparser moves to a new stack when less than this is left. Unoptimised, it may need over the default 128 KiB.
    recursive::set_minimum_stack_size(512 << 10);
    let tokens = Arc::new(tokenize(lexed)?);
    let grammar = Grammar::new(tokens.list.len(), lexed.mode().dialect);
    let inner = inner_parser(&grammar, tokens.list.clone());
    let mut parser = Parser { lexed, tokens, grammar: &grammar, inner };
    let parsed = read(&mut parser)?;
    let mut is_closed = false;
    while parser.eat_token(Token::SemiColon) {
        is_closed = true;
    }
    match parser.peek() {
        Token::EOF => Ok(parsed),
        _ if is_closed => Err(parser.expected("nothing after `;`; send one statement at a time")),
        _ => Err(parser.expected("the end of the statement")),
    }
}

fn inner_parser(grammar: &Grammar, tokens: Vec<TokenWithSpan>) -> sqlparser::Parser<'_> {
    sqlparser::Parser::new(grammar).with_recursion_limit(limits::NESTING.most).with_tokens_with_locations(tokens)
}

struct Parser<'a> {
    lexed: &'a Lexed,
    tokens: Arc<Tokens>,
    grammar: &'a Grammar,
    inner: sqlparser::Parser<'a>,
}

impl Parser<'_> {
    fn peek(&self) -> &Token {
        &self.inner.peek_token_ref().token
    }

    fn offset(&self) -> usize {
        match self.inner.peek_token_ref() {
            TokenWithSpan { token: Token::EOF, .. } => self.lexed.sql().len(),
            next => byte_range(next.span).start,
        }
    }

    /// Never shows what was found, which may be a secret that lacks its quotes.
    fn expected(&self, what: &str) -> Error {
        syntax_error(self.lexed.sql(), self.offset(), &format!("expected {what}"))
    }

    /// The unquoted word that is `ahead` tokens on.
    fn word(&self, ahead: usize) -> Option<&str> {
        match &self.inner.peek_nth_token_ref(ahead).token {
            Token::Word(word) if word.quote_style.is_none() => Some(&word.value),
            _ => None,
        }
    }

    fn sees(&self, phrase: &str) -> bool {
        phrase
            .split(' ')
            .enumerate()
            .all(|(ahead, wanted)| self.word(ahead).is_some_and(|word| word.eq_ignore_ascii_case(wanted)))
    }

    fn eat(&mut self, phrase: &str) -> bool {
        let is_next = self.sees(phrase);
        if is_next {
            phrase.split(' ').for_each(|_| self.inner.advance_token());
        }
        is_next
    }

    fn eat_any<'p>(&mut self, phrases: &[&'p str]) -> Option<&'p str> {
        phrases.iter().copied().find(|phrase| self.eat(phrase))
    }

    fn expect(&mut self, phrase: &str) -> Result<()> {
        self.expect_any(&[phrase]).map(drop)
    }

    fn expect_any<'p>(&mut self, phrases: &[&'p str]) -> Result<&'p str> {
        self.eat_any(phrases).ok_or_else(|| self.expected(&phrases.join(" or ")))
    }

    fn eat_token(&mut self, token: Token) -> bool {
        self.inner.consume_token(&token)
    }

    fn expect_token(&mut self, token: Token) -> Result<()> {
        if self.inner.consume_token(&token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn identifier(&mut self) -> Result<String> {
        match self.peek() {
            Token::Word(word) if !word.value.is_empty() => {
                let name = word.value.clone();
                self.inner.advance_token();
                Ok(name)
            }
            _ => Err(self.expected("a name")),
        }
    }

    fn identifier_or_string(&mut self) -> Result<String> {
        if matches!(self.peek(), Token::Word(_)) { self.identifier() } else { self.string() }
    }

    fn name(&mut self, most_parts: usize) -> Result<ObjectName> {
        let mut parts = vec![self.identifier()?];
        while parts.len() < most_parts && self.eat_token(Token::Period) {
            parts.push(self.identifier()?);
        }
        Ok(parts)
    }

    fn literal<T>(&mut self, what: &str, read: impl FnOnce(&Literal) -> Option<T>) -> Result<T> {
        let literal = self.lexed.literal_at(self.offset()).map(|index| &self.lexed.literals()[index]);
        let value = literal.and_then(read).ok_or_else(|| self.expected(what))?;
        self.inner.advance_token();
        Ok(value)
    }

    fn string(&mut self) -> Result<String> {
        self.literal("a quoted string", |literal| match literal {
            Literal::Text(text) => Some(text.clone()),
            _ => None,
        })
    }

    fn number<T: FromStr>(&mut self, what: &str) -> Result<T> {
        self.literal(what, |literal| match literal {
            Literal::Number(digits) => digits.parse().ok(),
            _ => None,
        })
    }

    fn comma_separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat_token(Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn in_brackets<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.expect_token(Token::LParen)?;
        let inside = read(self)?;
        self.expect_token(Token::RParen)?;
        Ok(inside)
    }

    fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.in_brackets(|parser| parser.comma_separated(item))
    }

    fn comment(&mut self) -> Result<Option<String>> {
        self.eat("COMMENT").then(|| self.string()).transpose()
    }

    fn properties(&mut self) -> Result<Properties> {
        let mut properties = Properties::new();
        self.list(|parser| {
            let key = parser.string()?;
            parser.expect_token(Token::Eq)?;
            match properties.insert(key.clone(), parser.string()?) {
                Some(_) => Err(Error::invalid(format!("property \"{key}\" is given twice; remove one"))),
                None => Ok(()),
            }
        })?;
        Ok(properties)
    }

    /// Runs a rule of sqlparser's, and gives the bytes that it read too.
    fn delegate<T>(
        &mut self,
        rule: impl FnOnce(&mut sqlparser::Parser) -> Result<T, ParserError>,
    ) -> Result<(T, Range<usize>)> {
        let start = self.offset();
        let parsed = rule(&mut self.inner).map_err(|error| self.explain(error))?;
        let last = &self.tokens.list[self.inner.index().min(self.tokens.list.len()) - 1];
        Ok((parsed, start..byte_range(last.span).end))
    }

    /// Keeps what sqlparser expected and where, and drops its quotation of the statement.
    fn explain(&self, error: ParserError) -> Error {
        let ParserError::ParserError(message) = error else { return self.grammar.exceeded_limit() };
        let (message, offset) = match message.rsplit_once(" at Line: 1, Column: ") {
            Some((message, offset)) => (message, offset.parse().unwrap_or_else(|_| self.offset())),
            None => (message.as_str(), self.offset()),
        };
        let cause = match message.strip_prefix("Expected: ").and_then(|rest| rest.split_once(", found")) {
            Some((wanted, _)) => format!("expected {wanted}"),
            None if message.starts_with("INTERVAL requires") => "expected a unit, as in INTERVAL 1 DAY".to_owned(),
            None => "this cannot stand here".to_owned(),
        };
        syntax_error(self.lexed.sql(), offset, &cause)
    }

    fn query(&mut self) -> Result<Query> {
        let (syntax, bytes) = self.delegate(|parser| parser.parse_query())?;
        Ok(self.new_query(syntax, self.lexed.sql()[bytes.clone()].to_owned(), bytes))
    }

    fn expression_as_query(&mut self) -> Result<Query> {
        let first = self.inner.index();
        let (_, bytes) = self.delegate(|parser| parser.parse_expr())?;
        let expression = &self.tokens.list[first..self.inner.index().min(self.tokens.list.len())];
        let tokens = [&[TokenWithSpan::wrap(Token::make_keyword("SELECT"))], expression].concat();
        let syntax = inner_parser(self.grammar, tokens).parse_query().map_err(|error| self.explain(error))?;
        Ok(self.new_query(syntax, format!("SELECT {}", &self.lexed.sql()[bytes.clone()]), bytes))
    }

    fn new_query(&self, syntax: Box<ast::Query>, text: String, bytes: Range<usize>) -> Query {
        let hints = self.tokens.hints.iter().filter(|(offset, _)| bytes.contains(offset));
        let hints = hints.map(|(_, hint)| hint.clone()).collect();
        Query::new(self.lexed.clone(), self.tokens.clone(), syntax, text, bytes.start, hints)
    }

    fn expression_text(&mut self) -> Result<String> {
        self.refuse_placeholders()?;
        let (_, bytes) = self.delegate(|parser| parser.parse_expr())?;
        Ok(self.lexed.sql()[bytes].to_owned())
    }

    /// For one that is bound later, without the session's dialect.
    fn starrocks_expression_text(&mut self) -> Result<String> {
        match self.lexed.mode().dialect {
            Dialect::StarRocks => self.expression_text(),
            Dialect::Trino => Err(Error::unsupported("an expression here needs SET sql_dialect = 'starrocks' first")),
        }
    }

    /// For what is kept as text, where an argument would be lost.
    fn refuse_placeholders(&self) -> Result<()> {
        match self.lexed.placeholder_offsets().next() {
            Some(_) => Err(Error::unsupported("? is not supported in this statement; write the value instead")),
            None => Ok(()),
        }
    }
}
