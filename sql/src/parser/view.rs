//! Statements about logical and materialized views.

use std::num::NonZeroU32;

use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::parse;

use super::Parser;
use crate::statement::*;
use crate::{Literal, Query};

impl Parser<'_> {
    pub(super) fn create_view(&mut self, or_replace: bool, if_not_exists: bool) -> Result<Statement> {
        let (name, columns, comment) = (self.name(3)?, self.column_aliases()?, self.comment()?);
        if self.sees("SECURITY") {
            return Err(Error::unsupported("the SECURITY clause of a view is not supported; leave it out"));
        }
        let query = self.definition()?;
        Ok(Statement::CreateView(CreateView { name, or_replace, if_not_exists, columns, comment, query }))
    }

    fn column_aliases(&mut self) -> Result<Vec<ColumnAlias>> {
        if *self.peek() != Token::LParen {
            return Ok(Vec::new());
        }
        self.list(|parser| match parser.sees("INDEX") {
            true => Err(Error::unsupported("an INDEX in a view is not supported; choose a sort key with ORDER BY")),
            false => Ok(ColumnAlias { name: parser.identifier()?, comment: parser.comment()? }),
        })
    }

    fn definition(&mut self) -> Result<Query> {
        self.expect("AS")?;
        self.refuse_placeholders()?;
        self.query()
    }

    pub(super) fn create_materialized_view(&mut self, if_not_exists: bool) -> Result<Statement> {
        let (name, columns, comment) = (self.name(3)?, self.column_aliases()?, self.comment()?);
        let (mut partition_by, mut hash_by, mut order_by, mut properties) = Default::default();
        let (mut buckets, mut deferred, mut schedule) = (None, false, Schedule::Manual);
        let mut seen = Vec::new();
        while let Some(clause) = self.eat_any(&["PARTITION BY", "DISTRIBUTED BY", "ORDER BY", "REFRESH", "PROPERTIES"])
        {
            if seen.contains(&clause) {
                return Err(Error::invalid(format!("the {clause} clause is given twice; remove one")));
            }
            seen.push(clause);
            match clause {
                "PARTITION BY" if *self.peek() == Token::LParen => partition_by = self.list(Self::expression_text)?,
                "PARTITION BY" => partition_by = self.comma_separated(Self::expression_text)?,
                "DISTRIBUTED BY" => {
                    if self.expect_any(&["HASH", "RANDOM"])? == "HASH" {
                        hash_by = self.list(Self::identifier)?;
                    }
                    let count = self.eat("BUCKETS").then(|| self.number("a number of buckets, 1 or more"));
                    buckets = count.transpose()?.map(NonZeroU32::get);
                }
                "ORDER BY" => order_by = self.list(Self::identifier)?,
                "REFRESH" => {
                    let moment = self.eat_any(&["IMMEDIATE", "DEFERRED"]);
                    deferred = moment == Some("DEFERRED");
                    schedule = match self.schedule()? {
                        None if moment.is_none() => return Err(self.expected("MANUAL or ASYNC")),
                        given => given.unwrap_or(Schedule::Manual),
                    };
                }
                _ => properties = self.properties()?,
            }
        }
        let query = self.definition()?;
        Ok(Statement::CreateMaterializedView(Box::new(CreateMaterializedView {
            name,
            if_not_exists,
            columns,
            comment,
            partition_by,
            hash_by,
            buckets,
            order_by,
            is_synchronous: !seen.contains(&"DISTRIBUTED BY") && !seen.contains(&"REFRESH"),
            deferred,
            schedule,
            properties,
            query,
        })))
    }

    pub(super) fn schedule(&mut self) -> Result<Option<Schedule>> {
        let kind = match self.eat_any(&["MANUAL", "ASYNC", "SCHEDULE", "INCREMENTAL"]) {
            None => return Ok(None),
            Some("MANUAL") => return Ok(Some(Schedule::Manual)),
            Some("INCREMENTAL") => {
                return Err(Error::unsupported("REFRESH INCREMENTAL is not supported; use MANUAL or ASYNC"));
            }
            Some(kind) => kind,
        };
        if self.eat("CRON") {
            let expression = if *self.peek() == Token::LParen { self.in_brackets(Self::string) } else { self.string() };
            return Ok(Some(Schedule::Cron(expression?)));
        }
        let start = self.eat("START").then(|| {
            self.in_brackets(|parser| {
                parser.literal("a time such as '2030-01-31 08:00:00'", |literal| match literal {
                    Literal::Text(text) => parse::datetime(text),
                    _ => None,
                })
            })
        });
        let start = start.transpose()?;
        if kind == "ASYNC" && start.is_none() && !self.sees("EVERY") {
            return Ok(Some(Schedule::OnChange));
        }
        self.expect("EVERY")?;
        Ok(Some(Schedule::Every { start, seconds: self.in_brackets(Self::interval_seconds)? }))
    }

    fn interval_seconds(&mut self) -> Result<u64> {
        self.expect("INTERVAL")?;
        let count: NonZeroU32 = self.number("a whole number, 1 or more")?;
        let unit_seconds = match self.expect_any(&["SECOND", "MINUTE", "HOUR", "DAY"])? {
            "SECOND" => 1,
            "MINUTE" => 60,
            "HOUR" => 3600,
            _ => 86_400,
        };
        Ok(u64::from(count.get()) * unit_seconds)
    }

    pub(super) fn alter_materialized_view(&mut self) -> Result<Statement> {
        let name = self.name(3)?;
        if let Some(change) = self.eat_any(&["ADD COLUMN", "DROP COLUMN"]) {
            return Err(Error::unsupported(format!("{change} is not supported; create a new view, then SWAP WITH it")));
        }
        let changes = ["RENAME TO", "RENAME", "SWAP WITH", "REFRESH", "ACTIVE", "INACTIVE", "SET", "ORDER BY"];
        let change = match self.expect_any(&changes)? {
            "RENAME TO" | "RENAME" => ViewChange::Rename(self.identifier()?),
            "SWAP WITH" => ViewChange::Swap(self.identifier()?),
            "REFRESH" => ViewChange::Schedule(self.schedule()?.ok_or_else(|| self.expected("MANUAL or ASYNC"))?),
            "SET" => ViewChange::Properties(self.properties()?),
            "ORDER BY" => ViewChange::OrderBy(self.list(Self::identifier)?),
            state => ViewChange::Active(state == "ACTIVE"),
        };
        Ok(Statement::AlterMaterializedView { name, change })
    }

    pub(super) fn refresh(&mut self) -> Result<Refresh> {
        let name = self.name(3)?;
        let partitions = if self.eat("PARTITION START") {
            let start = self.in_brackets(Self::string)?;
            self.expect("END")?;
            PartitionChoice::Range { start, end: self.in_brackets(Self::string)? }
        } else if self.eat("PARTITION") {
            PartitionChoice::List(self.list(|parser| match parser.peek() {
                Token::LParen => parser.list(Self::string),
                _ => Ok(vec![parser.string()?]),
            })?)
        } else {
            PartitionChoice::All
        };
        let force = self.eat("FORCE");
        let wait = self.eat_any(&["WITH SYNC MODE", "WITH ASYNC MODE"]) == Some("WITH SYNC MODE");
        if self.sees("WITH PRIORITY") {
            return Err(Error::unsupported("WITH PRIORITY is not supported; leave it out"));
        }
        Ok(Refresh { name, partitions, force, wait })
    }
}
