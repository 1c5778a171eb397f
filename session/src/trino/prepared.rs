//! Prepared statements. The client holds their text, so nothing of them is kept here.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::common::ScalarValue;
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::aside;
use hydrofoil_sql::{ExecutedStatement, Lexed, Literal, Statement, TableStatement, TrinoCommand, lex};

use super::{TrinoSession, trino_type};
use crate::Session;
use crate::connections::Running;
use crate::listing::{NUMBER, TEXT, row, schema, table};

impl TrinoSession {
    pub(super) fn prepared(&self, name: &str) -> Result<&str> {
        let found = self.prepared.iter().find(|(given, _)| given.eq_ignore_ascii_case(name));
        let unknown = || Error::invalid(format!("prepared statement `{name}` was not found; PREPARE it first"));
        found.map(|(_, text)| text.as_str()).ok_or_else(unknown)
    }

    pub(super) fn executed<'a>(&'a self, statement: &'a ExecutedStatement) -> Result<&'a str> {
        match statement {
            ExecutedStatement::Named(name) => self.prepared(name),
            ExecutedStatement::Immediate(text) => Ok(text),
        }
    }
}

/// The command that a prepared statement is, if it is one.
pub(super) fn inner_command(lexed: &Lexed) -> Result<Option<TrinoCommand>> {
    use TrinoCommand::{Deallocate, DescribeOutput, Execute, Prepare};
    match lexed.trino_command()? {
        Some(Prepare { .. } | Execute { .. } | Deallocate(_) | DescribeOutput(_)) => Err(Error::unsupported(
            "PREPARE, EXECUTE, DEALLOCATE and DESCRIBE OUTPUT cannot be prepared; send the statement itself",
        )),
        other => Ok(other),
    }
}

impl Session {
    pub(super) fn check_prepared(&self, text: &str) -> Result<()> {
        let lexed = self.with_nulls(text)?;
        if inner_command(&lexed)?.is_none() {
            lexed.parse()?;
        }
        Ok(())
    }

    /// A parameter has no type until it has a value.
    pub(super) fn describe_input(&self, text: &str) -> Result<RecordBatch> {
        let count = lex(text, &self.variables)?.placeholder_count() as u64;
        let rows: Vec<_> = (0..count).map(|position| row![position, "unknown"]).collect();
        table(schema(&[("Position", NUMBER), ("Type", TEXT)]), &rows)
    }

    pub(super) async fn describe_output(
        &self,
        text: &str,
        client: &TrinoSession,
        running: &Running,
    ) -> Result<RecordBatch> {
        let describe = |field: &Field| {
            let mut row = row![field.name(), "", "", "", trino_type(field)?.to_string(), fixed_size(field.data_type())];
            row.push(ScalarValue::Boolean(Some(false)));
            Ok(row)
        };
        let columns = self.output_columns(&self.with_nulls(text)?, client, running).await?;
        let listed = [
            ("Column Name", TEXT),
            ("Catalog", TEXT),
            ("Schema", TEXT),
            ("Table", TEXT),
            ("Type", TEXT),
            ("Type Size", NUMBER),
            ("Aliased", DataType::Boolean),
        ];
        table(schema(&listed), &columns.fields().iter().map(|field| describe(field)).collect::<Result<Vec<_>>>()?)
    }

    async fn output_columns(&self, lexed: &Lexed, client: &TrinoSession, running: &Running) -> Result<SchemaRef> {
        use TrinoCommand::{DescribeInput, Show, ShowCreate};
        Ok(match inner_command(lexed)? {
            Some(command @ (Show { .. } | ShowCreate(_) | DescribeInput(_))) => {
                Box::pin(self.trino_listing(command, client, running)).await?.schema()
            }
            Some(_) => schema(&[]),
            None => match lexed.parse()? {
                Statement::Query(query) => aside(self.describe(&query, running)).await?,
                Statement::Show(show) => self.show(show, running).await?.schema(),
                Statement::Table(write) if matches!(*write, TableStatement::Insert(_) | TableStatement::Edit(_)) => {
                    schema(&[("rows", NUMBER)])
                }
                _ => schema(&[]),
            },
        })
    }

    fn with_nulls(&self, text: &str) -> Result<Lexed> {
        let lexed = lex(text, &self.variables)?;
        lexed.with_arguments(&vec![Literal::Null; lexed.placeholder_count()])
    }
}

fn fixed_size(data_type: &DataType) -> u64 {
    match data_type {
        DataType::Boolean => 1,
        DataType::Decimal128(..=18, _) => 8,
        other => other.primitive_width().unwrap_or(0) as u64,
    }
}
