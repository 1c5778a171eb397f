//! UPDATE and DELETE. Their query selects the rows to change, with their addresses and any new values.

use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::BatchStream;
use hydrofoil_sql::RowEdit;
use hydrofoil_storage::{Model, Snapshot};

use super::assign::{Assigned, WriteTime, assigned};
use crate::{Table, Write};

/// The split and the row number.
const ADDRESS_COLUMNS: usize = 2;

pub struct Edit {
    /// What to run.
    pub plan: LogicalPlan,
    columns: Vec<Assigned>,
}

impl Edit {
    /// `selected` is the statement's query, bound over the version that [`Write::lock`] gave.
    pub fn new(table: &Table, statement: &RowEdit, selected: LogicalPlan, snapshot: &Snapshot) -> Result<Self> {
        let (width, names) =
            (table.columns().len(), Vec::from_iter(statement.assignments.iter().map(|(name, _)| name.clone())));
        let sources: Vec<Expr> = selected.schema().columns().into_iter().map(Expr::Column).collect();
        if statement.assignments.is_empty() {
            let mut rows = LogicalPlanBuilder::from(selected);
            if !statement.partitions.is_empty() {
                rows = rows.filter(table.is_in_partitions(snapshot, &statement.partitions, &sources)?)?;
            }
            let columns = (0..ADDRESS_COLUMNS).map(|source| Assigned::Unchanged { source }).collect();
            return Ok(Self { plan: rows.project(sources[width..].to_vec())?.build()?, columns });
        }
        let mut columns: Vec<_> = (0..width + ADDRESS_COLUMNS).map(|source| Assigned::Unchanged { source }).collect();
        let mut source = columns.len();
        for (column, (name, is_default)) in table.distinct_columns(&names)?.into_iter().zip(&statement.assignments) {
            if table.definition.model != Model::Duplicate && column < table.definition.key.len() {
                return Err(Error::invalid(format!(
                    "`{name}` is in the key; INSERT the row under its new key, and DELETE the old"
                )));
            }
            columns[column] =
                if *is_default { Assigned::Default { column } } else { Assigned::of(&selected, source, column) };
            source += usize::from(!is_default);
        }
        Ok(Self { plan: selected, columns })
    }
}

impl Write {
    /// `batches` are the rows of the edit's plan. Returns how many rows of the table they change.
    pub async fn edit(&mut self, table: &Table, edit: Edit, batches: BatchStream, time: WriteTime) -> Result<u64> {
        self.replace(table, assigned(table, edit.columns, batches, time)).await
    }
}
