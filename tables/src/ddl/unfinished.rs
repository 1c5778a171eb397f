//! CREATE TABLE AS. The table is written under a hidden name, and takes its own in the commit of its rows.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::LogicalPlan;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, TableName};
use hydrofoil_functions::origin::special_type;
use hydrofoil_functions::type_name;
use hydrofoil_mv::Object;
use hydrofoil_sql::TableClauses;
use hydrofoil_storage::{Column, ColumnRole, ColumnType, Transaction};

use super::columns::MAX_VARCHAR_BYTES;
use super::{Clock, create, delete, store_new};
use crate::definition::require_own_catalog;
use crate::{Table, Tables, Write};

/// Dropping it drops the table.
pub struct UnfinishedTable {
    pub table: Table,
    /// Where its record of a name lies meanwhile.
    hidden: TableName,
    name: TableName,
    tables: Option<Arc<Tables>>,
}

impl Tables {
    /// `plan` is the query's, and `names` are for its columns.
    pub async fn create_unfinished(
        self: &Arc<Self>,
        name: &TableName,
        (names, plan): (&[String], &LogicalPlan),
        clauses: &TableClauses,
        clock: Clock<'_>,
    ) -> Result<UnfinishedTable> {
        require_own_catalog(name)?;
        let schema = plan.schema();
        if names.len() != schema.fields().len() {
            let counts = format!("{} names for {} columns", names.len(), schema.fields().len());
            return Err(Error::invalid(format!("there are {counts}; give each column of the query one")));
        }
        let columns = (1..).zip(names).zip(schema.fields()).map(|((id, name), field)| {
            let unstorable =
                || Error::unsupported(format!("column `{name}` is {}; CAST it", type_name(field.data_type())));
            Ok(Column::new(
                id,
                name.clone(),
                column_type(plan, id as usize - 1).ok_or_else(unstorable)?,
                ColumnRole::Visible,
            ))
        });
        let definition = create::define(columns.collect::<Result<_>>()?, clauses)?;
        let create = |transaction: &mut Transaction| {
            // Only to fail early if the name cannot be had.
            Object::Table(0).claim(&mut Transaction::new(transaction.snapshot()), name, false)?;
            let table = store_new(transaction, &name.database, definition.clone(), clock)?;
            let hidden = TableName { table: format!("{}{}", Object::HIDDEN_PREFIX, table.id), ..name.clone() };
            transaction.put(&Object::key(&hidden.database, &hidden.table), &Object::Table(table.id))?;
            Ok(Table { name: hidden, definition: table.into() })
        };
        let table = self.storage.metadata().update(create).await?;
        Ok(UnfinishedTable { hidden: table.name.clone(), table, name: name.clone(), tables: Some(Arc::clone(self)) })
    }

    /// Those that a crash left.
    pub(crate) async fn drop_unfinished(&self) -> Result<()> {
        let drop = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            for (key, _) in snapshot.list::<Object>("")? {
                if let Some((database, table)) =
                    Object::split_key(key).filter(|(_, table)| table.starts_with(Object::HIDDEN_PREFIX))
                {
                    discard(transaction, &TableName::new(DEFAULT_CATALOG, database, table))?;
                }
            }
            Ok(())
        };
        self.storage.metadata().update(drop).await
    }
}

impl UnfinishedTable {
    pub async fn finish(mut self, write: Write) -> Result<()> {
        let name = |transaction: &mut Transaction| {
            Object::release(transaction, &self.hidden);
            Object::Table(self.table.id()).claim(transaction, &self.name, false)
        };
        write.commit(name).await.map_err(|error| self.with_own_name(error))?;
        self.tables = None;
        Ok(())
    }

    /// For an error that may have the hidden name.
    pub fn with_own_name(&self, error: Error) -> Error {
        Error::new(error.kind, error.message.replace(&self.hidden.table, &self.name.table))
    }
}

impl Drop for UnfinishedTable {
    fn drop(&mut self) {
        let (Some(tables), hidden) = (self.tables.take(), self.hidden.clone()) else { return };
        tokio::spawn(async move {
            if let Err(error) = tables.storage.metadata().update(|transaction| discard(transaction, &hidden)).await {
                tracing::warn!("cannot drop an unfinished table until the next start: {error}");
            }
        });
    }
}

fn discard(transaction: &mut Transaction, hidden: &TableName) -> Result<()> {
    if let Some(table) = Table::if_named(&transaction.snapshot(), hidden)? {
        delete(transaction, table.id())?;
        Object::release(transaction, hidden);
    }
    Ok(())
}

fn column_type(plan: &LogicalPlan, column: usize) -> Option<ColumnType> {
    fn with_lengths(plain: ColumnType) -> ColumnType {
        match plain {
            ColumnType::String => ColumnType::Varchar(MAX_VARCHAR_BYTES),
            ColumnType::Array(item) => ColumnType::Array(with_lengths(*item).into()),
            ColumnType::Map(key, value) => ColumnType::Map(with_lengths(*key).into(), with_lengths(*value).into()),
            ColumnType::Struct(fields) => {
                ColumnType::Struct(fields.into_iter().map(|(name, field)| (name, with_lengths(field))).collect())
            }
            other => other,
        }
    }
    match plan.schema().field(column).data_type() {
        // As in StarRocks.
        DataType::Null => Some(ColumnType::Boolean),
        other => special_type(plan, column)
            .and_then(ColumnType::special)
            .or_else(|| ColumnType::from_arrow(other).map(with_lengths)),
    }
}
