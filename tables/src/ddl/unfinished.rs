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
use super::{Clock, create, delete, give_name, store_new};
use crate::definition::require_own_catalog;
use crate::{Table, Tables, Write};

/// Dropping it drops the table.
pub struct UnfinishedTable {
    pub table: Table,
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
            give_name(&mut Transaction::new(transaction.snapshot()), 0, name)?;
            let table = store_new(transaction, &name.database, definition.clone(), clock)?;
            let hidden = name.hidden(table.id);
            give_name(transaction, table.id, &hidden)?;
            Ok(Table { name: hidden, definition: table.into() })
        };
        let table = self.storage.metadata().update(create).await?;
        Ok(UnfinishedTable { table, name: name.clone(), tables: Some(Arc::clone(self)) })
    }

    /// For a caller that cannot wait. One that is missed goes at the next start.
    pub fn discard_hidden(self: &Arc<Self>, hidden: TableName) {
        let tables = Arc::clone(self);
        tokio::spawn(async move {
            if let Err(error) = tables.storage.metadata().update(|transaction| discard(transaction, &hidden)).await {
                tracing::warn!("cannot drop table `{hidden}` until the next start: {error}");
            }
        });
    }

    /// Those that a crash left, and temporary tables.
    pub(crate) async fn drop_unfinished(&self) -> Result<()> {
        let drop = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            for (key, _) in snapshot.list::<Object>("")? {
                if let Some((database, table)) =
                    Object::split_key(key).filter(|(_, table)| table.starts_with(TableName::HIDDEN_MARK))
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
            Object::release(transaction, &self.table.name);
            give_name(transaction, self.table.id(), &self.name)
        };
        write.commit(name).await?;
        self.tables = None;
        Ok(())
    }
}

impl Drop for UnfinishedTable {
    fn drop(&mut self) {
        self.tables.iter().for_each(|tables| tables.discard_hidden(self.table.name.clone()));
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
