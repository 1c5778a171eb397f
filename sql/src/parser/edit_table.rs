//! INSERT, UPDATE and DELETE.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use hydrofoil_conf::{Error, Properties, Result};

use super::tokens::keyword;
use super::{Parser, inner_parser};
use crate::Query;
use crate::table_statement::*;

type Tokens = Vec<TokenWithSpan>;

impl Parser<'_> {
    pub(super) fn insert(&mut self) -> Result<TableStatement> {
        let overwrites = self.expect_any(&["INTO", "OVERWRITE"])? == "OVERWRITE";
        if matches!(self.token(2), Token::SingleQuotedString(_) | Token::Placeholder(_)) && self.eat("FILES") {
            if overwrites {
                return Err(Error::unsupported("INSERT OVERWRITE FILES() is not supported; INSERT INTO a new folder"));
            }
            return Ok(TableStatement::Export { properties: self.properties()?, query: self.hinted_query()? });
        }
        let table = self.name(3)?;
        let partitions = if *self.token(3) == Token::Eq && self.eat("PARTITION") {
            Some(TargetPartitions::Holding(self.list(|parser| {
                let column = parser.identifier()?;
                parser.expect_token(Token::Eq)?;
                Ok((column, parser.written_value()?))
            })?))
        } else if self.eat("TEMPORARY") {
            Some(TargetPartitions::Temporary(self.some_partition_names()?))
        } else {
            Some(self.partition_names()?).filter(|names| !names.is_empty()).map(TargetPartitions::Named)
        };
        let (mut label, mut columns, mut properties) = (None, TargetColumns::All, Properties::new());
        loop {
            let lists_columns = *self.peek() == Token::LParen && matches!(self.token(2), Token::Comma | Token::RParen);
            if label.is_none() && !self.sees_ahead(2, "AS") && self.eat("WITH LABEL") {
                label = Some(self.identifier_or_string()?);
            } else if matches!(columns, TargetColumns::All) && lists_columns {
                columns = TargetColumns::Listed(self.list(Self::identifier)?);
            } else if matches!(columns, TargetColumns::All) && self.eat("BY NAME") {
                columns = TargetColumns::AsInQuery;
            } else if properties.is_empty() && self.eat("PROPERTIES") {
                properties = self.properties()?;
            } else {
                break;
            }
        }
        let query = self.hinted_query()?;
        if self.sees("ON DUPLICATE") {
            return Err(Error::unsupported(
                "ON DUPLICATE KEY UPDATE is not supported; in a PRIMARY KEY table, a plain INSERT replaces the row",
            ));
        }
        Ok(TableStatement::Insert(Insert { table, overwrites, partitions, label, columns, properties, query }))
    }

    /// With the hints of the whole statement.
    pub(super) fn hinted_query(&mut self) -> Result<Query> {
        let (syntax, bytes) = self.delegate(|parser| parser.parse_query())?;
        let hints = self.tokens.hints.iter().map(|(_, hint)| hint.clone()).collect();
        let text = self.lexed.sql()[bytes.clone()].to_owned();
        Ok(Query::new(self.lexed.clone(), self.tokens.clone(), syntax, text, bytes.start, hints))
    }

    /// Whether UPDATE or DELETE is next, or follows a WITH clause.
    pub(super) fn sees_edit(&self) -> bool {
        let is_verb = |token: &TokenWithSpan| matches!(keyword(token), Keyword::UPDATE | Keyword::DELETE);
        let follows_bracket = |pair: &[TokenWithSpan]| pair[0].token == Token::RParen && is_verb(&pair[1]);
        is_verb(self.inner.peek_token_ref()) || self.sees("WITH") && self.tokens.list.windows(2).any(follows_bracket)
    }

    /// The statement's own tokens are put in the order of a query, so its literals keep their places.
    pub(super) fn edit(&mut self) -> Result<RowEdit> {
        let mut query = self.tokens_of(|parser| match parser.eat("WITH") {
            true => parser.delegate(|inner| inner.parse_comma_separated(|inner| inner.parse_cte())).map(drop),
            false => Ok(()),
        })?;
        let is_update = self.expect_any(&["UPDATE", "DELETE FROM"])? == "UPDATE";
        let table = self.name(3)?;
        let partitions = if is_update { Vec::new() } else { self.partition_names()? };
        let is_clause = ["SET", "USING", "WHERE", "ORDER", "LIMIT"].iter().any(|word| self.sees(word));
        let has_alias = self.eat("AS") || !is_clause && matches!(self.peek(), Token::Word(_));
        let alias = if has_alias { self.identifier()? } else { table[table.len() - 1].clone() };
        let name = |text: &str| TokenWithSpan::wrap(Token::make_word(text, Some('`')));
        let word = |text| TokenWithSpan::wrap(Token::make_keyword(text));
        let symbol = TokenWithSpan::wrap;

        query.extend([word("SELECT"), name(&alias), symbol(Token::Period), symbol(Token::Mul)]);
        let (mut assignments, mut others) = (Vec::new(), Vec::new());
        if is_update {
            // MySQL names the other tables here.
            if self.eat_token(Token::Comma) {
                others.extend(self.further_tables()?);
            }
            self.expect("SET")?;
            assignments = self.comma_separated(|parser| {
                let mut column = parser.name(4)?;
                let (assigned, qualifier) = (column.pop().unwrap_or_default(), column);
                if qualifier.last().is_some_and(|last| *last != alias)
                    || qualifier.iter().rev().zip(table.iter().rev()).skip(1).any(|(given, own)| given != own)
                {
                    return Err(Error::invalid(format!("SET can only change the columns of `{alias}`")));
                }
                parser.expect_token(Token::Eq)?;
                let is_default = parser.eat("DEFAULT");
                if !is_default {
                    query.push(symbol(Token::Comma));
                    query.extend(parser.expression_tokens()?);
                    query.extend([word("AS"), name(RowEdit::TARGET_SUFFIX)]);
                }
                Ok((assigned, is_default))
            })?;
        }
        query.push(word("FROM"));
        query.extend(table[..table.len() - 1].iter().flat_map(|part| [name(part), symbol(Token::Period)]));
        query.push(name(&(table[table.len() - 1].clone() + RowEdit::TARGET_SUFFIX)));
        query.extend(has_alias.then(|| [word("AS"), name(&alias)]).into_iter().flatten().chain(others));
        if self.eat(if is_update { "FROM" } else { "USING" }) {
            query.extend(self.further_tables()?);
        }
        let has_condition = self.eat("WHERE");
        if has_condition {
            query.push(word("WHERE"));
            query.extend(self.expression_tokens()?);
        }
        let syntax = inner_parser(self.grammar, query).parse_query().map_err(|error| self.explain(error))?;
        let text = self.lexed.sql();
        Ok(RowEdit {
            table,
            assignments,
            partitions,
            has_condition,
            query: self.new_query(syntax, text.to_owned(), 0..text.len()),
        })
    }

    /// After a comma.
    fn further_tables(&mut self) -> Result<Tokens> {
        let tables = self.tokens_of(|parser| {
            parser.delegate(|inner| inner.parse_comma_separated(|inner| inner.parse_table_and_joins())).map(drop)
        })?;
        Ok([vec![TokenWithSpan::wrap(Token::Comma)], tables].concat())
    }

    fn expression_tokens(&mut self) -> Result<Tokens> {
        self.tokens_of(|parser| parser.delegate(|inner| inner.parse_expr()).map(drop))
    }

    fn tokens_of(&mut self, read: impl FnOnce(&mut Self) -> Result<()>) -> Result<Tokens> {
        let place = |parser: &Self| parser.inner.index().min(parser.tokens.list.len());
        let first = place(self);
        read(self)?;
        Ok(self.tokens.list[first..place(self)].to_vec())
    }
}
