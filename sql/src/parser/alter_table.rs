//! Tells the statements about native tables apart, and reads ALTER TABLE.

use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::{Error, PropertyReader, Result};

use super::Parser;
use crate::table_statement::*;

impl Parser<'_> {
    /// `None`, with nothing read, for any other statement.
    pub(super) fn table_statement(&mut self) -> Result<Option<TableStatement>> {
        if self.sees_edit() {
            return Ok(Some(TableStatement::Edit(self.edit()?)));
        }
        let verbs = [
            "INSERT",
            "CREATE TABLE",
            "CREATE TEMPORARY TABLE",
            "ALTER TABLE",
            "DROP TABLE",
            "DROP TEMPORARY TABLE",
            "TRUNCATE TABLE",
            "TRUNCATE",
            "CREATE INDEX",
            "DROP INDEX",
            "RECOVER DATABASE",
        ];
        let Some(verb) = self.eat_any(&verbs) else { return Ok(None) };
        Ok(Some(match verb {
            "INSERT" => self.insert()?,
            "CREATE TABLE" | "CREATE TEMPORARY TABLE" => self.create_table(verb != "CREATE TABLE")?,
            "DROP TABLE" | "DROP TEMPORARY TABLE" => {
                let (if_exists, names) = (self.eat("IF EXISTS"), self.comma_separated(|parser| parser.name(3))?);
                self.eat("FORCE");
                TableStatement::Drop { names, if_exists, is_temporary: verb != "DROP TABLE" }
            }
            "RECOVER DATABASE" => TableStatement::RecoverDatabase(self.name(2)?),
            "TRUNCATE TABLE" | "TRUNCATE" => {
                TableStatement::Truncate { name: self.name(3)?, partitions: self.partition_names()? }
            }
            "CREATE INDEX" | "DROP INDEX" => {
                let index = self.identifier()?;
                self.expect("ON")?;
                let name = self.name(3)?;
                let change = match verb {
                    "DROP INDEX" => TableChange::DropIndex(index),
                    _ => TableChange::AddIndex(self.index_definition(index)?),
                };
                TableStatement::Alter { name, changes: vec![change] }
            }
            _ => {
                let name = self.name(3)?;
                match self.alter_rollups(&name)? {
                    Some(rollups) => TableStatement::Rollup(rollups),
                    None => TableStatement::Alter { name, changes: self.comma_separated(Self::changes)?.concat() },
                }
            }
        }))
    }

    /// `[PARTITION[S] {name | (name, ...)}]`
    pub(super) fn partition_names(&mut self) -> Result<Vec<String>> {
        if self.sees("TEMPORARY") {
            return Err(Error::unsupported(
                "this statement cannot name a temporary partition; use INSERT OVERWRITE, or drop it and add it again",
            ));
        }
        match (self.eat_any(&["PARTITION", "PARTITIONS"]), self.peek()) {
            (None, _) => Ok(Vec::new()),
            (_, Token::LParen) => self.list(Self::identifier_or_string),
            _ => Ok(vec![self.identifier()?]),
        }
    }

    fn changes(&mut self) -> Result<Vec<TableChange>> {
        if let Some(verb) = self.eat_any(&["ADD TEMPORARY", "DROP TEMPORARY"]) {
            let clause = verb.replace("TEMPORARY", self.expect_any(&["PARTITION", "PARTITIONS"])?);
            return Ok(vec![TableChange::Temporary(self.partition_change(&clause)?.into())]);
        }
        if self.eat("REPLACE") {
            return Ok(vec![TableChange::ReplacePartitions(self.partition_replacement()?)]);
        }
        if let Some(clause) = self.eat_any(&["ADD ROLLUP", "DROP ROLLUP"]) {
            return Err(Error::unsupported(format!(
                "{clause} cannot follow another change; give it a statement of its own"
            )));
        }
        if let Some(clause) = self.eat_any(&["RENAME ROLLUP", "SPLIT", "MERGE"]) {
            return Err(Error::unsupported(format!("ALTER TABLE ... {clause} is not supported")));
        }
        let partition_clauses =
            ["ADD PARTITIONS", "ADD PARTITION", "DROP PARTITIONS", "DROP PARTITION", "RENAME PARTITION"];
        if let Some(clause) = self.eat_any(&partition_clauses) {
            return Ok(vec![self.partition_change(clause)?]);
        }
        if self.eat("MODIFY PARTITION") {
            return Err(Error::unsupported("MODIFY PARTITION is not supported; set the table's properties"));
        }
        let column_clauses = ["ADD COLUMN", "MODIFY COLUMN", "DROP COLUMN", "RENAME COLUMN", "ORDER BY"];
        if let Some(clause) = self.eat_any(&column_clauses) {
            return self.column_changes(clause);
        }
        let clauses = [
            "RENAME TO",
            "RENAME",
            "SWAP WITH",
            "COMMENT",
            "SET",
            "ADD INDEX",
            "DROP INDEX",
            "DISTRIBUTED BY",
            "COMPACT",
            "BASE COMPACT",
            "CUMULATIVE COMPACT",
        ];
        let wanted = "a change such as ADD COLUMN, DROP PARTITION, RENAME or SET";
        Ok(vec![match self.eat_any(&clauses).ok_or_else(|| self.expected(wanted))? {
            "RENAME TO" | "RENAME" => TableChange::Rename(self.identifier()?),
            "SWAP WITH" => TableChange::Swap(self.identifier()?),
            "COMMENT" => {
                self.eat_token(Token::Eq);
                TableChange::Comment(self.string()?)
            }
            "SET" => TableChange::Properties(self.properties()?),
            "ADD INDEX" => {
                let name = self.identifier()?;
                TableChange::AddIndex(self.index_definition(name)?)
            }
            "DROP INDEX" => TableChange::DropIndex(self.identifier()?),
            "DISTRIBUTED BY" => TableChange::Distribute(self.distributed_by()?),
            _ => TableChange::Compact,
        }])
    }

    /// At least one.
    pub(super) fn some_partition_names(&mut self) -> Result<Vec<String>> {
        Some(self.partition_names()?).filter(|names| !names.is_empty()).ok_or_else(|| self.expected("PARTITION (...)"))
    }

    fn partition_replacement(&mut self) -> Result<PartitionReplacement> {
        let replaced = self.some_partition_names()?;
        self.expect("WITH TEMPORARY")?;
        let temporary = self.some_partition_names()?;
        let properties = self.eat("PROPERTIES").then(|| self.properties()).transpose()?.unwrap_or_default();
        let mut reader = PropertyReader::new(&properties);
        let is_strict = reader.flag("strict_range")?.unwrap_or(true);
        let keeps_temporary_names = reader.flag("use_temp_partition_name")?.unwrap_or(false);
        reader.finish().map(|()| PartitionReplacement { replaced, temporary, is_strict, keeps_temporary_names })
    }

    fn partition_change(&mut self, clause: &str) -> Result<TableChange> {
        if clause == "RENAME PARTITION" {
            return Ok(TableChange::RenamePartition { from: self.identifier()?, to: self.identifier()? });
        }
        if clause.starts_with("ADD") {
            let added = match clause {
                "ADD PARTITION" => self.partition_definition()?,
                _ => PartitionDefinition::Series(self.partition_series()?),
            };
            // Every partition has the table's buckets, which no answer depends on.
            if self.eat("DISTRIBUTED BY") {
                self.distributed_by()?;
            }
            self.eat("PROPERTIES");
            return self.partition_properties().map(|()| TableChange::AddPartitions(added));
        }
        let if_exists = self.eat("IF EXISTS");
        let which = if clause == "DROP PARTITION" {
            DroppedPartitions::Named(vec![self.identifier_or_string()?])
        } else if self.eat("WHERE") {
            DroppedPartitions::Where(self.starrocks_expression_text()?)
        } else if self.sees("START") {
            DroppedPartitions::Series(self.partition_series()?)
        } else {
            DroppedPartitions::Named(self.list(Self::identifier_or_string)?)
        };
        self.eat("FORCE");
        Ok(TableChange::DropPartitions { which, if_exists })
    }

    fn column_changes(&mut self, clause: &str) -> Result<Vec<TableChange>> {
        let changes = match clause {
            "ADD COLUMN" if *self.peek() == Token::LParen => {
                self.list(|parser| Ok(TableChange::AddColumn(parser.column_definition()?, None)))?
            }
            "ADD COLUMN" => vec![TableChange::AddColumn(self.column_definition()?, self.column_place()?)],
            "MODIFY COLUMN" if self.sees_ahead(2, "FIELD") => {
                return Err(Error::unsupported(
                    "ADD FIELD and DROP FIELD are not supported; add a column of the new type",
                ));
            }
            "MODIFY COLUMN" if self.sees_ahead(1, "COMMENT") => {
                vec![TableChange::CommentColumn {
                    name: self.identifier()?,
                    comment: self.comment()?.unwrap_or_default(),
                }]
            }
            "MODIFY COLUMN" => vec![TableChange::ModifyColumn(self.column_definition()?, self.column_place()?)],
            "DROP COLUMN" => vec![TableChange::DropColumn(self.identifier()?)],
            "RENAME COLUMN" => {
                let from = self.identifier()?;
                self.eat("TO");
                vec![TableChange::RenameColumn { from, to: self.identifier()? }]
            }
            _ => vec![TableChange::OrderBy(self.list(Self::identifier)?)],
        };
        if self.eat_any(&["TO", "FROM"]).is_some() {
            return Err(Error::unsupported("changing a rollup's columns is not supported; drop it, and add another"));
        }
        if self.eat("PROPERTIES") {
            let properties = self.properties()?;
            let mut reader = PropertyReader::new(&properties);
            // It limits a job in the background, and here the statement waits for the change.
            reader.duration("timeout")?;
            reader.finish()?;
        }
        Ok(changes)
    }

    fn column_place(&mut self) -> Result<Option<ColumnPlace>> {
        Ok(match self.eat_any(&["FIRST", "AFTER"]) {
            Some("FIRST") => Some(ColumnPlace::First),
            Some(_) => Some(ColumnPlace::After(self.identifier()?)),
            None => None,
        })
    }
}
