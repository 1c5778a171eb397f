//! `SHOW` and `DESCRIBE`, with Trino's columns.

use datafusion::arrow::array::{RecordBatch, StringViewArray};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::compute::kernels::comparison::like;
use datafusion::arrow::datatypes::DataType;
use hydrofoil_conf::{Error, Result, Setting, Variables};
use hydrofoil_sql::{TrinoCommand, TrinoListing, trino_overloads};

use super::{TrinoSession, namespace};
use crate::Session;
use crate::connections::Running;
use crate::listing::{TEXT, lines, row, schema, table, text_table};

impl Session {
    pub(super) async fn trino_listing(
        &self,
        command: TrinoCommand,
        client: &TrinoSession,
        running: &Running,
    ) -> Result<RecordBatch> {
        match command {
            TrinoCommand::Show { listing, pattern } => {
                let all = self.list_for_trino(listing, running).await?;
                let Some(pattern) = pattern else { return Ok(all) };
                Ok(filter_record_batch(&all, &like(all.column(0), &StringViewArray::new_scalar(pattern))?)?)
            }
            TrinoCommand::ShowCreate(name) => {
                Ok(self.show_create_table(&self.scope.table(&name)?, running).await?.project(&[1])?)
            }
            TrinoCommand::DescribeInput(name) => self.describe_input(client.prepared(&name)?),
            TrinoCommand::DescribeOutput(name) => self.describe_output(client.prepared(&name)?, client, running).await,
            _ => Err(Error::internal("a command was taken for a listing")),
        }
    }

    async fn list_for_trino(&self, listing: TrinoListing, running: &Running) -> Result<RecordBatch> {
        let instance = &self.instance;
        match listing {
            TrinoListing::Catalogs => lines("Catalog", namespace::catalogs(instance)?),
            TrinoListing::Schemas(catalog) => {
                lines("Schema", namespace::schemas(instance, catalog.as_ref().unwrap_or(&self.scope.catalog)).await?)
            }
            TrinoListing::Tables(schema) => {
                let (catalog, schema) = self.scope.database(schema.as_ref())?;
                lines("Table", namespace::tables(instance, &catalog, &schema).await?.into_iter().map(|(name, _)| name))
            }
            TrinoListing::Columns(table) => {
                let columns = namespace::columns(instance, &self.scope.table(&table)?, running.arrival).await?;
                let describe = |column: &namespace::Column| {
                    let (extra, comment) = (column.extra(), column.comment.as_deref());
                    let name = column.field.name();
                    row![name, column.type_name(), extra.unwrap_or_default(), comment.unwrap_or_default()]
                };
                text_table(&["Column", "Type", "Extra", "Comment"], &columns.iter().map(describe).collect::<Vec<_>>())
            }
            TrinoListing::Functions => {
                let mut overloads: Vec<_> = trino_overloads().collect();
                overloads.sort_unstable();
                let describe = |&(name, parameters, is_of_rows): &(&str, &str, bool)| {
                    let is_deterministic = !["rand", "random", "shuffle", "uuid"].contains(&name);
                    let start = row![name, "", parameters, if is_of_rows { "aggregate" } else { "scalar" }];
                    [start, vec![is_deterministic.into()], row![""]].concat()
                };
                let columns = [
                    ("Function", TEXT),
                    ("Return Type", TEXT),
                    ("Argument Types", TEXT),
                    ("Function Type", TEXT),
                    ("Deterministic", DataType::Boolean),
                    ("Description", TEXT),
                ];
                table(schema(&columns), &overloads.iter().map(describe).collect::<Vec<_>>())
            }
            TrinoListing::Session => {
                let defaults = Variables::of_server(&instance.config);
                let describe = |(name, value)| {
                    let kind = match defaults.get(name)? {
                        Setting::Flag(_) => "boolean",
                        Setting::Number(_) => "bigint",
                        Setting::Text(_) => "varchar",
                    };
                    Ok(row![name, value, defaults.text(name), kind, ""])
                };
                let rows = self.variables.list().map(describe).collect::<Result<Vec<_>>>()?;
                text_table(&["Name", "Value", "Default", "Type", "Description"], &rows)
            }
        }
    }
}
