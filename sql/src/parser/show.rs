//! SHOW and DESC.

use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::{AsOf, Result};

use super::Parser;
use crate::{FilesCall, Literal, ObjectName, Show, ShowFilter, ShowSubject, Statement};

impl Parser<'_> {
    pub(super) fn describe(&mut self) -> Result<Statement> {
        let subject = if self.inner.peek_nth_token_ref(1).token == Token::LParen && self.eat("FILES") {
            ShowSubject::Files(FilesCall::new(self.offset(), self.properties()?))
        } else {
            let table = self.name(3)?;
            if self.eat("ALL") { ShowSubject::AllColumns(table) } else { ShowSubject::Columns { table, full: false } }
        };
        Ok(Statement::Show(Show { subject, filter: None, order_by: Vec::new(), limit: None }))
    }

    pub(super) fn show(&mut self) -> Result<Statement> {
        let subject = self.show_subject()?;
        self.show_clauses(subject)
    }

    pub(super) fn show_clauses(&mut self, subject: ShowSubject) -> Result<Statement> {
        let filter = match self.eat_any(&["LIKE", "WHERE"]) {
            Some("LIKE") => Some(ShowFilter::Like(self.pattern()?)),
            Some(_) => Some(ShowFilter::Where(self.expression_text()?)),
            None => None,
        };
        let key = |parser: &mut Self| Ok((parser.identifier()?, parser.eat_any(&["ASC", "DESC"]) == Some("DESC")));
        let order_by = if self.eat("ORDER BY") { self.comma_separated(key)? } else { Vec::new() };
        let limit = self.eat("LIMIT").then(|| self.shown_rows()).transpose()?;
        Ok(Statement::Show(Show { subject, filter, order_by, limit }))
    }

    fn shown_rows(&mut self) -> Result<(usize, usize)> {
        let first = self.number("a number of rows")?;
        if self.eat_token(Token::Comma) {
            return Ok((first, self.number("a number of rows")?));
        }
        Ok((if self.eat("OFFSET") { self.number("a number of rows")? } else { 0 }, first))
    }

    /// A statement is prepared with NULL for each `?`. Like the empty pattern, it matches no name.
    pub(super) fn pattern(&mut self) -> Result<String> {
        self.literal("NULL", |literal| (*literal == Literal::Null).then(String::new)).or_else(|_| self.string())
    }

    fn show_subject(&mut self) -> Result<ShowSubject> {
        if let Some(subject) = self.shown_loads()? {
            return Ok(subject);
        }
        let full = self.eat("FULL");
        let global = self.eat_any(&["GLOBAL", "SESSION", "LOCAL"]) == Some("GLOBAL");
        Ok(if let Some(listing) = self.server_listing()? {
            ShowSubject::Server(listing)
        } else if self.eat("CATALOGS") {
            ShowSubject::Catalogs
        } else if self.eat_any(&["DATABASES", "SCHEMAS"]).is_some() {
            ShowSubject::Databases { catalog: self.container(1)?.map(|mut name| name.remove(0)) }
        } else if self.eat("TABLES") {
            ShowSubject::Tables { database: self.container(2)?, full }
        } else if self.eat_any(&["COLUMNS", "FIELDS"]).is_some() {
            ShowSubject::Columns { table: self.shown_table()?, full }
        } else if self.eat_any(&["KEYS", "KEY", "INDEX", "INDEXES"]).is_some() {
            ShowSubject::Keys(self.shown_table()?)
        } else if self.eat("PARTITIONS") {
            ShowSubject::Partitions(self.shown_table()?)
        } else if self.eat("TEMPORARY PARTITIONS") {
            ShowSubject::TemporaryPartitions(self.shown_table()?)
        } else if self.eat("TEMPORARY TABLES") {
            ShowSubject::TemporaryTables { database: self.container(2)? }
        } else if self.eat_any(&["TABLET", "TABLETS"]).is_some() {
            ShowSubject::Tablets { table: self.shown_table()?, partitions: self.partition_names()? }
        } else if self.eat("ALTER TABLE COLUMN") {
            ShowSubject::SchemaChanges { database: self.container(2)? }
        } else if self.eat_any(&["ALTER TABLE ROLLUP", "ALTER MATERIALIZED VIEW"]).is_some() {
            ShowSubject::RollupJobs { database: self.container(2)? }
        } else if self.eat("CHANGES") {
            ShowSubject::Changes { table: self.shown_table()?, since: self.past_version()? }
        } else if self.eat("MATERIALIZED VIEWS") {
            ShowSubject::MaterializedViews { database: self.container(2)? }
        } else if self.eat("MATERIALIZED VIEW RECOMMENDATIONS") {
            ShowSubject::Recommendations
        } else if self.eat("VARIABLES") {
            ShowSubject::Variables { global }
        } else if self.eat_any(&["WARNINGS", "ERRORS"]).is_some() {
            ShowSubject::Warnings
        } else if self.eat("PROCESSLIST") {
            ShowSubject::ProcessList
        } else if self.eat("CREATE CATALOG") {
            ShowSubject::CreateCatalog(self.identifier_or_string()?)
        } else if self.eat_any(&["CREATE TABLE", "CREATE VIEW", "CREATE MATERIALIZED VIEW"]).is_some() {
            ShowSubject::CreateTable(self.name(3)?)
        } else {
            let verb = ["CREATE", "TABLE"].into_iter().find(|word| self.eat(word));
            return Err(self.unsupported_object(&verb.map_or("SHOW".to_owned(), |word| format!("SHOW {word}"))));
        })
    }

    /// The tokens have lost the `FOR` of `FOR VERSION AS OF`.
    fn past_version(&mut self) -> Result<AsOf> {
        self.expect("VERSION AS OF")?;
        self.literal("a number, or a branch or tag in quotes", |literal| match literal {
            Literal::Number(text) | Literal::Text(text) => Some(AsOf::Version(text.clone())),
            _ => None,
        })
    }

    /// `[{FROM | IN} name]`
    pub(super) fn container(&mut self, most_parts: usize) -> Result<Option<ObjectName>> {
        self.eat_any(&["FROM", "IN"]).map(|_| self.name(most_parts)).transpose()
    }

    /// `FROM table [FROM database]`
    pub(super) fn shown_table(&mut self) -> Result<ObjectName> {
        let mut table = self.container(3)?.ok_or_else(|| self.expected("FROM"))?;
        Ok(match self.container(2)? {
            Some(database) => database.into_iter().chain(table.pop()).collect(),
            None => table,
        })
    }
}
