//! Creates, alters and drops tables.

mod check;
mod columns;
mod create;
mod options;
mod partitions;
mod recovery;
mod text;

use chrono::Utc;
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_mv::Object;
use hydrofoil_sql::{ColumnDefinition, TableClauses};
use hydrofoil_storage::{NativeTable, Transaction};

use crate::definition::require_own_catalog;
use crate::{Table, Tables};

/// Where a new table's columns come from.
pub enum NewColumns<'a> {
    Written(&'a [ColumnDefinition]),
    Like(&'a TableName),
}

impl Tables {
    pub async fn create(
        &self,
        name: &TableName,
        if_not_exists: bool,
        columns: NewColumns<'_>,
        clauses: &TableClauses,
    ) -> Result<()> {
        let create = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            require_own_catalog(name)?;
            if if_not_exists && Object::find(&snapshot, name)?.is_some() {
                return Ok(());
            }
            let table = match columns {
                NewColumns::Written(columns) => create::from_columns(columns, clauses)?,
                NewColumns::Like(source) => create::like(&Table::named(&snapshot, source)?.definition, clauses)?,
            };
            let table = NativeTable { id: snapshot.unused_id(), created: Some(Utc::now().timestamp()), ..table };
            check::check(&table)?;
            Object::Table(table.id).claim(transaction, name, false)?;
            table.save(transaction)
        };
        let created = self.storage.metadata().update(create).await;
        created.map_err(|error| error.context(format_args!("cannot create table `{name}`")))
    }

    /// All or none.
    pub async fn drop_tables(&self, names: &[TableName], if_exists: bool) -> Result<()> {
        let drop = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            for name in names {
                require_own_catalog(name)?;
                let statement = match Object::find(&snapshot, name)?.as_deref() {
                    None if if_exists => continue,
                    Some(Object::View(_)) => "VIEW",
                    Some(Object::Materialized(_)) => "MATERIALIZED VIEW",
                    _ => {
                        Table::named(&snapshot, name)?.definition.delete(transaction)?;
                        Object::release(transaction, name);
                        continue;
                    }
                };
                return Err(Error::invalid(format!("`{name}` is not a table; use DROP {statement}")));
            }
            Ok(())
        };
        self.storage.metadata().update(drop).await
    }
}
