//! CREATE TABLE, and the parts that ALTER TABLE shares with it.

use std::num::NonZeroU32;

use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::{Error, Result, Variables};

use super::Parser;
use crate::Literal;
use crate::scanner::Mode;
use crate::table_statement::*;

const MODELS: [&str; 4] = ["DUPLICATE KEY", "AGGREGATE KEY", "UNIQUE KEY", "PRIMARY KEY"];
const AGGREGATIONS: [&str; 7] = ["SUM", "MIN", "MAX", "REPLACE", "REPLACE_IF_NOT_NULL", "BITMAP_UNION", "HLL_UNION"];

impl Parser<'_> {
    pub(super) fn create_table(&mut self, is_temporary: bool) -> Result<TableStatement> {
        let (if_not_exists, name) = (self.eat("IF NOT EXISTS"), self.name(3)?);
        let (mut clauses, mut columns, mut names) = (TableClauses::default(), Vec::new(), Vec::new());
        if *self.peek() == Token::LParen {
            self.list(|parser| {
                if parser.sees("PRIMARY KEY") {
                    return Err(parser.expected("a column; PRIMARY KEY (...) goes after the closing bracket"));
                }
                if matches!(parser.token(1), Token::Comma | Token::RParen) {
                    names.push(parser.identifier()?);
                } else if parser.eat("INDEX") {
                    let name = parser.identifier()?;
                    clauses.indexes.push(parser.index_definition(name)?);
                } else {
                    columns.push(parser.column_definition()?);
                }
                Ok(())
            })?;
        }
        self.table_clauses(&mut clauses)?;
        let source = match (columns.is_empty(), names.first()) {
            (true, None) if self.eat("LIKE") => TableSource::Like(self.name(3)?),
            (true, _) if self.eat("AS") => TableSource::Query { names, query: self.hinted_query()? },
            (false, _) if self.sees("AS") => {
                return Err(self.expected("no AS after typed columns; list only their names, and CAST in the query"));
            }
            (_, Some(name)) => return Err(Error::invalid(format!("column `{name}` has no type; give it one"))),
            (true, None) => return Err(self.expected("columns in brackets, AS or LIKE")),
            (false, None) => TableSource::Columns(columns),
        };
        Ok(TableStatement::Create(CreateTable { name, if_not_exists, is_temporary, source, clauses }))
    }

    pub(super) fn token(&self, ahead: usize) -> &Token {
        &self.inner.peek_nth_token_ref(ahead).token
    }

    fn table_clauses(&mut self, clauses: &mut TableClauses) -> Result<()> {
        let others = ["ENGINE", "DEFAULT CHARSET", "CHARSET", "COMMENT", "PARTITION BY", "DISTRIBUTED BY", "ORDER BY"];
        let mut seen = Vec::new();
        while let Some(clause) = self.eat_any(&[&MODELS[..], &others, &["ROLLUP", "PROPERTIES"]].concat()) {
            let kind = if MODELS.contains(&clause) { "KEY" } else { clause };
            if seen.contains(&kind) {
                return Err(Error::invalid(format!("the {kind} clause is given twice; remove one")));
            }
            seen.push(kind);
            match kind {
                "ENGINE" | "DEFAULT CHARSET" | "CHARSET" => {
                    self.eat_token(Token::Eq);
                    let (value, usual) = (self.identifier_or_string()?, if kind == "ENGINE" { "OLAP" } else { "UTF8" });
                    if value.to_uppercase().trim_end_matches("MB4") != usual {
                        return Err(Error::unsupported(format!("{kind} = {value} is not supported; use {usual}")));
                    }
                }
                "KEY" => clauses.key = Some((clause.trim_end_matches(" KEY"), self.list(Self::identifier)?)),
                "COMMENT" => {
                    self.eat_token(Token::Eq);
                    clauses.comment = Some(self.string()?);
                }
                "PARTITION BY" => clauses.partition_by = Some(self.partition_by()?),
                "DISTRIBUTED BY" => clauses.distribution = Some(self.distributed_by()?),
                "ORDER BY" => clauses.order_by = self.list(Self::identifier)?,
                "ROLLUP" => clauses.rollups = self.list(Self::rollup)?,
                _ => clauses.properties = self.properties()?,
            }
        }
        Ok(())
    }

    pub(super) fn column_definition(&mut self) -> Result<ColumnDefinition> {
        let (name, written_type) = (self.identifier()?, self.written_type()?);
        let (is_key, aggregation, is_nullable, default, comment) = Default::default();
        let mut column = ColumnDefinition { name, written_type, is_key, aggregation, is_nullable, default, comment };
        let refused = ["UNSIGNED", "PERCENTILE_UNION", "ON UPDATE", "PRIMARY KEY"];
        loop {
            if let Some(clause) = self.eat_any(&refused) {
                let (feature, advice) = match clause {
                    "UNSIGNED" => (clause, "use the next wider type"),
                    "PRIMARY KEY" => ("PRIMARY KEY here", "write PRIMARY KEY (...) after the columns"),
                    _ => (clause, "leave it out"),
                };
                return Err(Error::unsupported(format!(
                    "column `{}`: {feature} is not supported; {advice}",
                    column.name
                )));
            } else if self.eat("KEY") {
                column.is_key = true;
            } else if column.aggregation.is_none() && AGGREGATIONS.iter().any(|word| self.sees(word)) {
                column.aggregation = self.eat_any(&AGGREGATIONS);
            } else if column.is_nullable.is_none() && (self.sees("NULL") || self.sees("NOT NULL")) {
                column.is_nullable = Some(self.eat_any(&["NULL", "NOT NULL"]) == Some("NULL"));
            } else if let Some(clause) = self.eat_any(&["DEFAULT", "AUTO_INCREMENT", "AS"]) {
                let default = match clause {
                    "DEFAULT" => self.written_default()?,
                    "AS" => self.generating_expression()?,
                    _ => WrittenDefault::AutoIncrement,
                };
                if column.default.replace(default).is_some() {
                    let name = &column.name;
                    return Err(Error::invalid(format!("column `{name}` can have one DEFAULT, AUTO_INCREMENT or AS")));
                }
            } else if column.comment.is_none() && self.sees("COMMENT") {
                column.comment = self.comment()?;
            } else {
                return Ok(column);
            }
        }
    }

    fn written_type(&mut self) -> Result<WrittenType> {
        let name = self.word(0).map(str::to_lowercase).ok_or_else(|| self.expected("a type"))?;
        self.inner.advance_token();
        if !matches!(name.as_str(), "array" | "map" | "struct") {
            let numbers = (*self.peek() == Token::LParen).then(|| self.list(|parser| parser.number("a whole number")));
            return Ok(WrittenType::Plain(name, numbers.transpose()?.unwrap_or_default()));
        }
        self.expect_token(Token::Lt)?;
        let nested = match name.as_str() {
            "array" => WrittenType::Array(self.written_type()?.into()),
            "map" => {
                let key = self.written_type()?;
                self.expect_token(Token::Comma)?;
                WrittenType::Map(key.into(), self.written_type()?.into())
            }
            _ => {
                WrittenType::Struct(self.comma_separated(|parser| Ok((parser.identifier()?, parser.written_type()?)))?)
            }
        };
        self.expect_token(Token::Gt).map(|()| nested)
    }

    fn generating_expression(&mut self) -> Result<WrittenDefault> {
        if self.lexed.mode() != Mode::of(&Variables::new(Default::default())) {
            return Err(Error::unsupported(
                "a generated column is read in StarRocks' dialect and default sql_mode; set those for this statement",
            ));
        }
        self.expression_text().map(WrittenDefault::Generated)
    }

    fn written_default(&mut self) -> Result<WrittenDefault> {
        if *self.peek() == Token::LParen {
            return self.in_brackets(Self::written_default);
        }
        let Some(function) = self.eat_any(&["CURRENT_TIMESTAMP", "NOW", "UUID"]) else {
            if self.sees("UUID_NUMERIC") {
                return Err(Error::unsupported("DEFAULT (uuid_numeric()) is not supported; use (uuid()) in a VARCHAR"));
            }
            let value = self.written_value().map(WrittenDefault::Value);
            return value.map_err(|_| self.expected("a quoted value, NULL, CURRENT_TIMESTAMP or (uuid())"));
        };
        let mut digits = 0;
        if self.eat_token(Token::LParen) {
            if function != "UUID" && *self.peek() != Token::RParen {
                digits = self.number("a number of digits, 0 to 6")?;
            }
            self.expect_token(Token::RParen)?;
        }
        Ok(if function == "UUID" { WrittenDefault::Uuid } else { WrittenDefault::CurrentTimestamp(digits) })
    }

    pub(super) fn written_value(&mut self) -> Result<WrittenValue> {
        if let Some(word) = self.eat_any(&["NULL", "TRUE", "FALSE"]) {
            return Ok((word != "NULL").then(|| u8::from(word == "TRUE").to_string()));
        }
        let sign = if self.eat_token(Token::Minus) { "-" } else { "" };
        self.literal("a quoted value or a number", |literal| match literal {
            Literal::Text(text) if sign.is_empty() => Some(Some(text.clone())),
            Literal::Number(digits) => Some(Some(format!("{sign}{digits}"))),
            _ => None,
        })
    }

    /// What follows the index's name, and in CREATE INDEX the table's.
    pub(super) fn index_definition(&mut self, name: String) -> Result<IndexDefinition> {
        let columns = self.list(Self::identifier)?;
        if self.eat("USING") && !self.eat("BITMAP") {
            let kind = self.identifier()?.to_uppercase();
            return Err(Error::unsupported(format!(
                "index `{name}`: USING {kind} is not supported; use BITMAP, or the property \"bloom_filter_columns\""
            )));
        }
        match <[String; 1]>::try_from(columns) {
            Ok([column]) => Ok(IndexDefinition { name, column, comment: self.comment()? }),
            Err(_) => Err(Error::invalid(format!("index `{name}` has several columns; make one index for each"))),
        }
    }

    pub(super) fn distributed_by(&mut self) -> Result<DistributedBy> {
        let is_hashed = self.expect_any(&["HASH", "RANDOM"])? == "HASH";
        let hash_by = if is_hashed { self.list(Self::identifier)? } else { Vec::new() };
        let buckets = self.eat("BUCKETS").then(|| self.number("a number of buckets, 1 or more"));
        Ok(DistributedBy { hash_by, buckets: buckets.transpose()?.map(NonZeroU32::get) })
    }

    fn partition_by(&mut self) -> Result<PartitionBy> {
        let kind = (*self.token(1) == Token::LParen).then(|| self.eat_any(&["RANGE", "LIST"])).flatten();
        let terms = match self.peek() {
            Token::LParen => self.list(Self::partition_term)?,
            _ => self.comma_separated(Self::partition_term)?,
        };
        let mut partitions = Vec::new();
        if self.eat_token(Token::LParen) && !self.eat_token(Token::RParen) {
            partitions = self.comma_separated(|parser| match parser.eat("PARTITION") {
                true => parser.partition_definition(),
                false => parser.partition_series().map(PartitionDefinition::Series),
            })?;
            self.expect_token(Token::RParen)?;
        }
        let columns = terms.iter().map(|term| term.column.clone()).collect();
        let is_series = |partition: &PartitionDefinition| matches!(partition, PartitionDefinition::Series(_));
        match kind {
            // A series only makes partitions ahead of their rows, which there is no need for.
            None if partitions.iter().all(is_series) => Ok(PartitionBy::Expressions(terms)),
            None => Err(Error::invalid("to name partitions, write PARTITION BY RANGE (...) or LIST (...)")),
            Some(kind) if terms.iter().any(|term| term.period.is_some()) => Err(Error::unsupported(format!(
                "an expression in PARTITION BY {kind} is not supported; name a column, or leave out {kind}"
            ))),
            Some("RANGE") => Ok(PartitionBy::Range { columns, partitions }),
            Some(_) => Ok(PartitionBy::List { columns, partitions }),
        }
    }

    fn partition_term(&mut self) -> Result<PartitionTerm> {
        let name = self.identifier()?;
        if *self.peek() != Token::LParen || ["PARTITION", "START"].iter().any(|word| self.sees_ahead(1, word)) {
            return Ok(PartitionTerm { column: name, period: None });
        }
        self.in_brackets(|parser| match name.to_lowercase().as_str() {
            "date_trunc" => {
                let unit = parser.string()?.to_lowercase();
                parser.expect_token(Token::Comma)?;
                Ok(PartitionTerm { column: parser.partition_argument()?, period: Some((unit, None)) })
            }
            "time_slice" => {
                let column = parser.partition_argument()?;
                parser.expect_token(Token::Comma)?;
                parser.expect("INTERVAL")?;
                let (count, unit) = (parser.count()?, parser.identifier()?.to_lowercase());
                if parser.eat_token(Token::Comma) {
                    parser.expect("FLOOR")?;
                }
                Ok(PartitionTerm { column, period: Some((unit, Some(count))) })
            }
            _ => Err(unsupported_partition_function(&name)),
        })
    }

    fn partition_argument(&mut self) -> Result<String> {
        let name = self.identifier()?;
        if *self.peek() == Token::LParen { Err(unsupported_partition_function(&name)) } else { Ok(name) }
    }

    pub(super) fn sees_ahead(&self, ahead: usize, wanted: &str) -> bool {
        self.word(ahead).is_some_and(|word| word.eq_ignore_ascii_case(wanted))
    }

    fn count(&mut self) -> Result<u32> {
        self.number("a whole number, 1 or more").map(NonZeroU32::get)
    }

    /// What follows `PARTITION`.
    pub(super) fn partition_definition(&mut self) -> Result<PartitionDefinition> {
        let (if_not_exists, name) = (self.eat("IF NOT EXISTS"), self.identifier()?);
        self.expect("VALUES")?;
        let values = if self.eat("LESS THAN") {
            PartitionValues::Range { lower: None, upper: self.upper_bound()? }
        } else if self.eat("IN") {
            PartitionValues::List(self.list(|parser| match parser.peek() {
                Token::LParen => parser.list(Self::written_value),
                _ => Ok(vec![parser.written_value()?]),
            })?)
        } else if self.eat_token(Token::LBracket) {
            let lower = Some(self.list(Self::written_value)?);
            self.expect_token(Token::Comma)?;
            let upper = self.upper_bound()?;
            self.expect_token(Token::RParen)?;
            PartitionValues::Range { lower, upper }
        } else {
            return Err(self.expected("LESS THAN, IN or `[`"));
        };
        self.partition_properties()?;
        Ok(PartitionDefinition::One { name, if_not_exists, values })
    }

    /// They choose disks and replicas. Here the table's properties place its partitions.
    pub(super) fn partition_properties(&mut self) -> Result<()> {
        const KNOWN: [&str; 4] = ["replication_num", "storage_medium", "storage_cooldown_time", "storage_cooldown_ttl"];
        if *self.peek() != Token::LParen {
            return Ok(());
        }
        match self.properties()?.keys().find(|key| !KNOWN.contains(&key.as_str())) {
            Some(key) => {
                Err(Error::unsupported(format!("property \"{key}\" of a partition is not supported; remove it")))
            }
            None => Ok(()),
        }
    }

    fn upper_bound(&mut self) -> Result<Option<Vec<WrittenValue>>> {
        if self.eat("MAXVALUE") {
            return Ok(None);
        }
        match self.sees_ahead(1, "MAXVALUE") {
            true => self.list(|parser| parser.expect("MAXVALUE")).map(|_| None),
            false => self.list(Self::written_value).map(Some),
        }
    }

    pub(super) fn partition_series(&mut self) -> Result<PartitionSeries> {
        let mut edge = |word| {
            self.expect(word)?;
            self.in_brackets(Self::written_value)?
                .ok_or_else(|| Error::invalid(format!("{word} is NULL; give a value")))
        };
        let (start, end) = (edge("START")?, edge("END")?);
        self.expect("EVERY")?;
        self.in_brackets(|parser| {
            let (has_unit, count) = (parser.eat("INTERVAL"), parser.count()?);
            let unit = has_unit.then(|| parser.identifier()).transpose()?.map(|unit| unit.to_lowercase());
            Ok(PartitionSeries { start, end, count, unit })
        })
    }
}

fn unsupported_partition_function(name: &str) -> Error {
    Error::unsupported(format!(
        "{name}() in PARTITION BY is not supported; use a column, or its date_trunc or time_slice"
    ))
}
