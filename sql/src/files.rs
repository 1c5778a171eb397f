//! `FILES("key" = "value", ...)`. Its properties may be secrets, so nothing that is shown or stored holds them.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, FunctionArg, FunctionArgExpr, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use hydrofoil_conf::{Error, Properties, Result, TableName};

use crate::parser::tokens::byte_range;
use crate::scanner::{Kind, Mode, Scanner};
use crate::{Lexed, Literal, Query};

const NAME: &str = "FILES";

#[derive(Clone)]
pub struct FilesCall {
    /// What its table is pinned as. It tells the calls of a statement apart by where they are.
    pub name: TableName,
    pub properties: Properties,
}

impl FilesCall {
    pub(crate) fn new(offset: usize, properties: Properties) -> Self {
        Self { name: TableName::new("statement", format!("at_{offset}"), "FILES()"), properties }
    }

    /// `None` for any other table.
    pub(crate) fn of(factor: &TableFactor, lexed: &Lexed) -> Result<Option<Self>> {
        let TableFactor::Table { name, args: Some(arguments), .. } = factor else { return Ok(None) };
        let function = match &name.0[..] {
            [only] => {
                only.as_ident().filter(|word| word.quote_style.is_none() && word.value.eq_ignore_ascii_case(NAME))
            }
            _ => None,
        };
        let Some(function) = function else { return Ok(None) };
        let mut properties = Properties::new();
        for argument in &arguments.args {
            let (key, value) = property(argument, lexed).ok_or_else(|| {
                Error::invalid("FILES() takes pairs of quoted strings, such as 'path' = 's3://bucket/folder/*'")
            })?;
            if properties.insert(key.clone(), value.clone()).is_some() {
                return Err(Error::invalid(format!("property \"{key}\" is given twice; remove one")));
            }
        }
        Ok(Some(Self::new(byte_range(function.span).start, properties)))
    }
}

impl std::fmt::Debug for FilesCall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FilesCall").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Query {
    pub fn files_calls(&self) -> Result<Vec<FilesCall>> {
        struct Finder<'a>(&'a Lexed, Vec<FilesCall>);

        impl Visitor for Finder<'_> {
            type Break = Error;

            fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Error> {
                FilesCall::of(factor, self.0).map_or_else(ControlFlow::Break, |call| {
                    self.1.extend(call);
                    ControlFlow::Continue(())
                })
            }
        }

        let mut finder = Finder(self.lexed(), Vec::new());
        self.syntax().visit(&mut finder).break_value().map_or(Ok(finder.1), Err)
    }
}

pub(crate) fn refused_in_view() -> Error {
    Error::unsupported("a view cannot read FILES(); attach the files with CREATE EXTERNAL CATALOG, and read that table")
}

/// Empties the strings of each call, so that no message can quote them from the syntax tree.
pub(crate) fn blank_properties(tokens: &mut [TokenWithSpan]) {
    let (mut follows_name, mut is_inside) = (false, false);
    for TokenWithSpan { token, .. } in tokens {
        match token {
            Token::LParen if follows_name => is_inside = true,
            Token::RParen => is_inside = false,
            Token::SingleQuotedString(text) if is_inside => text.clear(),
            _ => {}
        }
        follows_name = matches!(token, Token::Word(word) if word.value.eq_ignore_ascii_case(NAME));
    }
}

/// `sql` up to the bracket of its first call.
pub(crate) fn without_properties(sql: &str, mode: Mode) -> &str {
    let mut follows_name = false;
    for lexeme in Scanner::new(sql, mode).filter(|lexeme| lexeme.kind != Kind::Hint) {
        if follows_name && lexeme.text(sql) == "(" {
            return &sql[..lexeme.start];
        }
        follows_name = lexeme.text(sql).trim_matches(['`', '"']).eq_ignore_ascii_case(NAME);
    }
    sql
}

fn property<'a>(argument: &FunctionArg, lexed: &'a Lexed) -> Option<(&'a String, &'a String)> {
    let FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::BinaryOp { left, op: ast::BinaryOperator::Eq, right })) =
        argument
    else {
        return None;
    };
    let text = |written: &Expr| match crate::past::literal_in(written, lexed)? {
        Literal::Text(text) => Some(text),
        _ => None,
    };
    text(left).zip(text(right))
}
