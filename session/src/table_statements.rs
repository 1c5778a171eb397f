//! Statements about native tables.

use hydrofoil_conf::{Error, Result};
use hydrofoil_sql::{CreateTable, TableSource, TableStatement};
use hydrofoil_tables::NewColumns;

use crate::{Outcome, Session};

impl Session {
    pub(crate) async fn table_statement(&mut self, statement: TableStatement) -> Result<Outcome> {
        let tables = &self.instance.tables;
        match statement {
            TableStatement::Create(CreateTable { name, if_not_exists, source, clauses }) => {
                let name = self.scope.table(&name)?;
                match source {
                    TableSource::Columns(columns) => {
                        tables.create(&name, if_not_exists, NewColumns::Written(&columns), &clauses).await
                    }
                    TableSource::Like(source) => {
                        tables
                            .create(&name, if_not_exists, NewColumns::Like(&self.scope.table(&source)?), &clauses)
                            .await
                    }
                    TableSource::Query { .. } => Err(Error::unsupported("CREATE TABLE AS is not supported")),
                }
            }
            TableStatement::Drop { names, if_exists } => {
                let names = names.iter().map(|name| self.scope.table(name)).collect::<Result<Vec<_>>>()?;
                tables.drop_tables(&names, if_exists).await
            }
            TableStatement::RecoverDatabase(name) => tables.recover_database(&self.own_database(&name)?).await,
            TableStatement::Alter { .. } => Err(Error::unsupported("ALTER TABLE is not supported")),
            TableStatement::Truncate { .. } => Err(Error::unsupported("TRUNCATE is not supported")),
            TableStatement::Insert(_) => Err(Error::unsupported("INSERT is not supported")),
            TableStatement::Edit(_) => Err(Error::unsupported("UPDATE and DELETE are not supported")),
        }
        .map(|()| Outcome::Done)
    }
}
