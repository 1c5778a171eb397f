//! Tells statements apart, and reads those about catalogs and databases.

use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::{Error, Properties, PropertyReader, Result};

use super::Parser;
use crate::{ServerListing, ShowSubject, Statement};

/// Statements of StarRocks or MySQL that we lack.
const OTHER_VERBS: &[&str] = &[
    "ADMIN",
    "BACKUP",
    "CALL",
    "DEALLOCATE",
    "EXECUTE",
    "EXPORT",
    "FLUSH",
    "GRANT",
    "INSTALL",
    "LOAD",
    "LOCK",
    "MERGE",
    "PAUSE",
    "PREPARE",
    "RECOVER",
    "RELEASE",
    "RENAME",
    "REPLACE",
    "RESTORE",
    "RESUME",
    "REVOKE",
    "SAVEPOINT",
    "STOP",
    "SUBMIT",
    "UNLOCK",
];

impl Parser<'_> {
    pub(super) fn statement(&mut self) -> Result<Statement> {
        if let Some(statement) = self.table_statement()? {
            return Ok(Statement::Table(statement.into()));
        }
        if self.sees_query() {
            return self.query().map(Statement::Query);
        }
        if let Some(statement) = self.load_statement()? {
            return Ok(statement);
        }
        if let Some(statement) = self.volume_statement()? {
            return Ok(statement);
        }
        if let Some(verb) = self.eat_any(&["ACCELERATE", "EXPLAIN ACCELERATE"]) {
            return self.accelerate(verb != "ACCELERATE");
        }
        if self.eat("ADMIN SHOW FRONTEND CONFIG") {
            return self.show_clauses(ShowSubject::Server(ServerListing::FrontendConfig));
        }
        if let Some(verb) = self.eat_any(OTHER_VERBS) {
            return Err(unsupported(verb));
        }
        let verbs = [
            "ALTER",
            "ANALYZE",
            "BEGIN",
            "CACHE",
            "CANCEL",
            "COMMIT",
            "CREATE",
            "DESC",
            "DESCRIBE",
            "DROP",
            "EXPLAIN",
            "KILL",
            "REFRESH",
            "ROLLBACK",
            "SET",
            "SHOW",
            "START TRANSACTION",
            "TRACE",
            "USE",
        ];
        let verb = self.eat_any(&verbs).ok_or_else(|| self.expected("a statement, such as SELECT, SHOW or CREATE"))?;
        match verb {
            "EXPLAIN" if self.eat("REFRESH MATERIALIZED VIEW") => self.refresh().map(Statement::ExplainRefresh),
            "EXPLAIN" => self.explain_query(),
            "DESC" | "DESCRIBE" if self.sees_query() => self.explain_query(),
            "DESC" | "DESCRIBE" => self.describe(),
            "TRACE" if self.eat("REASON MV") => self.query().map(Statement::TraceRewrite),
            "CACHE" if self.sees_query() => self.cache_select(),
            "ANALYZE" if self.eat_any(&["TABLE", "FULL TABLE"]).is_some() => self.name(3).map(Statement::AnalyzeTable),
            "USE" => self.use_(),
            "SET" => self.set(),
            "SHOW" => self.show(),
            "KILL" => self.kill(),
            "BEGIN" | "COMMIT" | "ROLLBACK" | "START TRANSACTION" => self.transaction_control(verb),
            "CREATE" => self.create(),
            "DROP" => self.drop_(),
            "ALTER" if self.eat("MATERIALIZED VIEW") => self.alter_materialized_view(),
            "ALTER" if self.eat("DATABASE") => self.alter_database(),
            "ALTER" if self.eat("USER") => self.alter_user(),
            "REFRESH" if self.eat("MATERIALIZED VIEW") => self.refresh().map(Statement::RefreshMaterializedView),
            "REFRESH" if self.eat("EXTERNAL TABLE") => {
                let name = self.name(3)?;
                // The whole table is refreshed, and so these partitions are.
                if self.eat("PARTITION") {
                    self.list(Self::string)?;
                }
                Ok(Statement::RefreshExternalTable(name))
            }
            "CANCEL" if self.eat("REFRESH MATERIALIZED VIEW") => {
                let name = self.name(3)?;
                self.eat("FORCE");
                Ok(Statement::CancelRefresh(name))
            }
            _ => Err(self.unsupported_object(verb)),
        }
    }

    fn sees_query(&self) -> bool {
        *self.peek() == Token::LParen || ["SELECT", "WITH", "VALUES"].iter().any(|start| self.sees(start))
    }

    /// Names the statement by its verb and the kind of object that follows.
    pub(super) fn unsupported_object(&self, verb: &str) -> Error {
        let Some(kind) = self.word(0).map(str::to_uppercase) else {
            return self.expected(&format!("what to {verb}"));
        };
        let is_adjective = ["EXTERNAL", "TEMPORARY", "MATERIALIZED", "GLOBAL", "ROUTINE"].contains(&kind.as_str());
        let noun = self.word(1).filter(|_| is_adjective).map(|noun| format!(" {}", noun.to_uppercase()));
        unsupported(&format!("{verb} {kind}{}", noun.unwrap_or_default()))
    }

    fn explain_query(&mut self) -> Result<Statement> {
        let analyze = self.eat_any(&["ANALYZE", "VERBOSE", "COSTS", "LOGICAL"]) == Some("ANALYZE");
        if !self.sees_query() {
            return Err(self.unsupported_object("EXPLAIN"));
        }
        Ok(Statement::Explain { query: self.query()?, analyze })
    }

    fn accelerate(&mut self, explain: bool) -> Result<Statement> {
        let name = (!self.sees_query()).then(|| self.name(3).and_then(|name| self.expect("AS").map(|()| name)));
        Ok(Statement::Accelerate { name: name.transpose()?, query: self.query()?, explain })
    }

    fn cache_select(&mut self) -> Result<Statement> {
        let query = self.query()?;
        if self.eat("PROPERTIES") {
            let properties = self.properties()?;
            let mut reader = PropertyReader::new(&properties);
            // In StarRocks it lists each worker apart.
            reader.flag("verbose")?;
            reader.finish()?;
        }
        Ok(Statement::CacheSelect(query))
    }

    fn create(&mut self) -> Result<Statement> {
        let kinds = [
            "EXTERNAL CATALOG",
            "CATALOG",
            "DATABASE",
            "SCHEMA",
            "OR REPLACE VIEW",
            "VIEW",
            "MATERIALIZED VIEW",
            "WAREHOUSE",
        ];
        let Some(kind) = self.eat_any(&kinds) else {
            let verb = if self.eat("OR REPLACE") { "CREATE OR REPLACE" } else { "CREATE" };
            return Err(self.unsupported_object(verb));
        };
        let if_not_exists = self.eat("IF NOT EXISTS");
        match kind {
            "EXTERNAL CATALOG" | "CATALOG" => {
                let (name, comment) = (self.identifier_or_string()?, self.comment()?);
                let properties = if self.eat("PROPERTIES") { self.properties()? } else { Properties::new() };
                Ok(Statement::CreateCatalog { name, if_not_exists, comment, properties })
            }
            "DATABASE" | "SCHEMA" => {
                let name = self.name(2)?;
                let properties = if self.eat("PROPERTIES") { self.properties()? } else { Properties::new() };
                Ok(Statement::CreateDatabase { name, if_not_exists, properties })
            }
            "WAREHOUSE" => {
                let (name, comment) = (self.identifier_or_string()?, self.comment()?);
                if self.sees("PROPERTIES") {
                    return Err(Error::unsupported(
                        "CREATE WAREHOUSE with PROPERTIES is not supported; leave them out",
                    ));
                }
                Ok(Statement::CreateWarehouse { name, if_not_exists, comment })
            }
            "MATERIALIZED VIEW" => self.create_materialized_view(if_not_exists),
            _ => self.create_view(kind != "VIEW", if_not_exists),
        }
    }

    fn alter_database(&mut self) -> Result<Statement> {
        let name = self.name(2)?;
        if !self.eat("SET") || *self.peek() != Token::LParen {
            return Err(Error::unsupported("ALTER DATABASE is not supported, but for SET (\"storage_volume\" = ...)"));
        }
        Ok(Statement::AlterDatabase { name, properties: self.properties()? })
    }

    fn drop_(&mut self) -> Result<Statement> {
        let Some(kind) = self.eat_any(&["CATALOG", "DATABASE", "SCHEMA", "VIEW", "MATERIALIZED VIEW", "WAREHOUSE"])
        else {
            return Err(self.unsupported_object("DROP"));
        };
        let if_exists = self.eat("IF EXISTS");
        let statement = match kind {
            "CATALOG" => Statement::DropCatalog { name: self.identifier_or_string()?, if_exists },
            "WAREHOUSE" => Statement::DropWarehouse { name: self.identifier_or_string()?, if_exists },
            "VIEW" => Statement::DropView { name: self.name(3)?, if_exists },
            "MATERIALIZED VIEW" => Statement::DropMaterializedView { name: self.name(3)?, if_exists },
            _ => Statement::DropDatabase { name: self.name(2)?, if_exists, force: self.eat("FORCE") },
        };
        // FORCE skips StarRocks' recycle bin, which views do not have here.
        self.eat("FORCE");
        Ok(statement)
    }
}

fn unsupported(statement: &str) -> Error {
    Error::unsupported(format!("{statement} is not supported; docs/sql.md lists the statements"))
}
