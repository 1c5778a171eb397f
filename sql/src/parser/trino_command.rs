//! The statements by which Trino's clients keep their session and look around.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, visit_expressions};
use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::{Error, Result, Variables};

use super::{Parser, parse_all};
use crate::scanner::{Kind, Scanner};
use crate::{Lexed, Literal, ObjectName, lex};

const VERBS: [&str; 13] = [
    "CALL",
    "COMMIT",
    "DEALLOCATE",
    "DESC",
    "DESCRIBE",
    "EXECUTE",
    "PREPARE",
    "RESET",
    "ROLLBACK",
    "SET",
    "SHOW",
    "START",
    "USE",
];
const TRANSACTION_MODES: [&str; 6] = [
    "READ ONLY",
    "READ WRITE",
    "ISOLATION LEVEL READ UNCOMMITTED",
    "ISOLATION LEVEL READ COMMITTED",
    "ISOLATION LEVEL REPEATABLE READ",
    "ISOLATION LEVEL SERIALIZABLE",
];

pub enum TrinoCommand {
    Prepare {
        name: String,
        text: String,
    },
    Execute {
        statement: ExecutedStatement,
        arguments: Vec<Argument>,
    },
    Deallocate(String),
    DescribeInput(String),
    DescribeOutput(String),
    /// `RESET SESSION` has no value.
    SetProperty {
        name: String,
        value: Option<String>,
    },
    /// `None` is `LOCAL`.
    SetTimeZone(Option<String>),
    Use(ObjectName),
    StartTransaction,
    EndTransaction,
    KillQuery(String),
    /// The pattern is a `LIKE`'s, with a backslash as its escape.
    Show {
        listing: TrinoListing,
        pattern: Option<String>,
    },
    ShowCreate(ObjectName),
}

pub enum ExecutedStatement {
    Named(String),
    Immediate(String),
}

pub enum Argument {
    Literal(Literal),
    /// The text of a whole expression that reads no column.
    Constant(String),
}

pub enum TrinoListing {
    Catalogs,
    Schemas(Option<String>),
    Tables(Option<ObjectName>),
    Columns(ObjectName),
    Functions,
    Session,
}

impl Lexed {
    /// `None` for a statement that means the same over every protocol.
    pub fn trino_command(&self) -> Result<Option<TrinoCommand>> {
        let verb = self.outer_words().next().unwrap_or_default();
        if !VERBS.iter().any(|known| known.eq_ignore_ascii_case(verb)) {
            return Ok(None);
        }
        parse_all(self, |parser| Ok(parser.trino_command()?.or_else(|| parser.skip_rest())))
    }

    /// The unquoted words that are in no brackets.
    pub fn outer_words(&self) -> impl Iterator<Item = &str> {
        let (sql, mut depth) = (self.sql(), 0);
        Scanner::new(sql, self.mode()).filter_map(move |lexeme| {
            let text = lexeme.text(sql);
            depth += i64::from(text == "(") - i64::from(text == ")");
            (lexeme.kind == Kind::Word && depth == 0).then_some(text)
        })
    }

    /// As `EXECUTE ... USING` gives each `?` its value.
    pub fn using(&self, arguments: &[Argument], variables: &Variables) -> Result<Lexed> {
        if arguments.len() != self.placeholder_count() {
            return self.with_arguments(&vec![Literal::Null; arguments.len()]);
        }
        let (mut text, mut copied, mut literals) = (String::new(), 0, Vec::new());
        for (offset, argument) in self.placeholder_offsets().zip(arguments) {
            match argument {
                Argument::Literal(literal) => literals.push(literal.clone()),
                Argument::Constant(constant) => {
                    text.extend([&self.sql()[copied..offset], " ", constant, " "]);
                    copied = offset + 1;
                }
            }
        }
        if copied == 0 {
            return self.with_arguments(&literals);
        }
        lex(&(text + &self.sql()[copied..]), variables)?.with_arguments(&literals)
    }
}

impl Parser<'_> {
    fn trino_command(&mut self) -> Result<Option<TrinoCommand>> {
        use TrinoCommand::*;
        Ok(Some(match self.eat_any(&VERBS) {
            Some("PREPARE") => {
                let name = self.identifier()?;
                self.expect("FROM")?;
                let text = self.lexed.sql()[self.offset()..].to_owned();
                self.skip_rest();
                Prepare { name, text }
            }
            Some("EXECUTE") => {
                let is_immediate = matches!(self.token(1), Token::SingleQuotedString(_)) && self.eat("IMMEDIATE");
                let statement = match is_immediate {
                    true => ExecutedStatement::Immediate(self.string()?),
                    false => ExecutedStatement::Named(self.identifier()?),
                };
                let arguments = if self.eat("USING") { self.comma_separated(Self::argument)? } else { Vec::new() };
                Execute { statement, arguments }
            }
            Some("DEALLOCATE") => self.expect("PREPARE").and_then(|()| self.identifier()).map(Deallocate)?,
            Some("DESC" | "DESCRIBE") => match self.token(1).clone() {
                Token::Word(_) if self.eat("INPUT") => DescribeInput(self.identifier()?),
                Token::Word(_) if self.eat("OUTPUT") => DescribeOutput(self.identifier()?),
                Token::Period | Token::SemiColon | Token::EOF => {
                    Show { listing: TrinoListing::Columns(self.name(3)?), pattern: None }
                }
                _ => return Ok(None),
            },
            Some("SET") => return self.trino_set(),
            Some("RESET") => {
                self.expect("SESSION")?;
                SetProperty { name: self.name(2)?.join("."), value: None }
            }
            Some("USE") => Use(self.name(2)?),
            Some("START") => {
                self.expect("TRANSACTION")?;
                while self.eat_any(&TRANSACTION_MODES).is_some() && self.eat_token(Token::Comma) {}
                StartTransaction
            }
            Some("COMMIT" | "ROLLBACK") => {
                self.eat("WORK");
                EndTransaction
            }
            Some("CALL") if self.name(3)?.join(".").eq_ignore_ascii_case("system.runtime.kill_query") => {
                KillQuery(self.killed_query()?)
            }
            Some("SHOW") => return self.trino_show(),
            _ => return Ok(None),
        }))
    }

    fn skip_rest(&mut self) -> Option<TrinoCommand> {
        while *self.peek() != Token::EOF {
            self.inner.advance_token();
        }
        None
    }

    fn argument(&mut self) -> Result<Argument> {
        let is_alone = matches!(self.token(1), Token::Comma | Token::SemiColon | Token::EOF);
        self.refuse_placeholders()?;
        if is_alone && let Ok(literal) = self.literal("a value", |literal| Some(literal.clone())) {
            return Ok(Argument::Literal(literal));
        }
        let (expression, bytes) = self.delegate(|parser| parser.parse_expr())?;
        let reads = visit_expressions(&expression, |part| match part {
            ast::Expr::Identifier(_) | ast::Expr::CompoundIdentifier(_) => ControlFlow::Break(()),
            ast::Expr::Subquery(_) | ast::Expr::InSubquery { .. } | ast::Expr::Exists { .. } => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        });
        if reads.is_break() {
            return Err(Error::invalid("an argument of EXECUTE must be a constant; put text in single quotes"));
        }
        let text = &self.lexed.sql()[bytes];
        // Without brackets, `DATE '...'` is a literal that a cached plan can take as its parameter.
        let is_whole = matches!(expression, ast::Expr::TypedString { .. });
        Ok(Argument::Constant(if is_whole { text.to_owned() } else { format!("({text})") }))
    }

    /// Any other SET would be forgotten, as the client keeps the session.
    fn trino_set(&mut self) -> Result<Option<TrinoCommand>> {
        if self.sees("PASSWORD") {
            return Ok(None);
        }
        if self.eat("TIME ZONE") {
            let zone = if self.eat("LOCAL") { None } else { Some(self.string()?) };
            return Ok(Some(TrinoCommand::SetTimeZone(zone)));
        }
        if let Some(kind) = self.eat_any(&["SESSION AUTHORIZATION", "ROLE", "PATH"]) {
            return Err(Error::unsupported(format!("SET {kind} is not supported; leave it out")));
        }
        if !self.eat("SESSION") {
            return Err(self.expected("SESSION; over Trino's protocol, write SET SESSION name = value"));
        }
        let name = self.name(2)?.join(".");
        self.expect_token(Token::Eq)?;
        let value = match self.eat_any(&["true", "false"]) {
            Some(flag) => flag.to_owned(),
            None => self.literal("a quoted string, a number, true or false", |literal| match literal {
                Literal::Text(text) | Literal::Number(text) => Some(text.clone()),
                _ => None,
            })?,
        };
        Ok(Some(TrinoCommand::SetProperty { name, value: Some(value) }))
    }

    /// `('id'[, 'message'])`, in which either may be named.
    fn killed_query(&mut self) -> Result<String> {
        let arguments = self.list(|parser| {
            let name = parser.eat_any(&["query_id", "message"]);
            if name.is_some() && !parser.eat_token(Token::RArrow) {
                parser.expect_token(Token::Eq)?;
                parser.expect_token(Token::Gt)?;
            }
            Ok((name, parser.string()?))
        })?;
        let id = arguments.into_iter().find(|(name, _)| *name != Some("message"));
        id.map(|(_, id)| id).ok_or_else(|| Error::invalid("kill_query needs query_id => '...'"))
    }

    fn trino_show(&mut self) -> Result<Option<TrinoCommand>> {
        if self.eat_any(&["CREATE TABLE", "CREATE VIEW", "CREATE MATERIALIZED VIEW"]).is_some() {
            return Ok(Some(TrinoCommand::ShowCreate(self.name(3)?)));
        }
        let Some(subject) = self.eat_any(&["CATALOGS", "SCHEMAS", "TABLES", "COLUMNS", "FUNCTIONS", "SESSION"]) else {
            return Ok(None);
        };
        let listing = match subject {
            "CATALOGS" => TrinoListing::Catalogs,
            "SCHEMAS" => TrinoListing::Schemas(self.container(1)?.map(|mut name| name.remove(0))),
            "TABLES" => TrinoListing::Tables(self.container(2)?),
            "COLUMNS" => TrinoListing::Columns(self.container(3)?.ok_or_else(|| self.expected("FROM"))?),
            "FUNCTIONS" => TrinoListing::Functions,
            _ => TrinoListing::Session,
        };
        let pattern = self.eat("LIKE").then(|| self.trino_pattern()).transpose()?;
        Ok(Some(TrinoCommand::Show { listing, pattern }))
    }

    fn trino_pattern(&mut self) -> Result<String> {
        let written = self.pattern()?;
        let escape = self.eat("ESCAPE").then(|| self.string()).transpose()?.map(|escape| escape.parse::<char>());
        let escape = escape.transpose().map_err(|_| Error::invalid("ESCAPE takes one character"))?;
        let (mut pattern, mut characters) = (String::new(), written.chars());
        while let Some(next) = characters.next() {
            match next {
                _ if Some(next) == escape => pattern.extend(['\\', characters.next().unwrap_or(next)]),
                '\\' => pattern.push_str("\\\\"),
                _ => pattern.push(next),
            }
        }
        Ok(pattern)
    }
}
