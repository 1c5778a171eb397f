//! Generated columns. Each is an expression over the other columns of its row, and is stored as they are.

use std::collections::HashMap;

use chrono::DateTime;
use datafusion::arrow::array::ArrayRef;
use datafusion::logical_expr::Expr;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, TimeZone, Variables};
use hydrofoil_sql::{Context, Scope, bind_expression};
use hydrofoil_storage::{Column, ColumnDefault, NativeTable};

use super::{Fitted, Table};

pub struct Generated {
    pub position: usize,
    /// Over the table's schema.
    pub expr: Expr,
    time_zone: TimeZone,
}

impl Generated {
    /// `values` are those of its expression.
    pub fn fit(&self, table: &Table, values: &ArrayRef) -> Result<Fitted> {
        table.assign(self.position, values, true, self.time_zone.zone())
    }
}

pub fn generated_columns(table: &NativeTable) -> Result<Vec<Generated>> {
    let mut generated = Vec::new();
    for (position, column) in table.columns.iter().enumerate() {
        let Some(ColumnDefault::Generated { expression, time_zone }) = &column.default else { continue };
        let expr = bind(table, expression, time_zone);
        let expr = expr.map_err(|error| error.context(format_args!("in generated column `{}`", column.name)))?;
        generated.push(Generated { position, expr, time_zone: time_zone.clone() });
    }
    Ok(generated)
}

/// The first generated column that reads the column of that name.
pub(crate) fn generating_column<'a>(table: &'a NativeTable, name: &str) -> Result<Option<&'a Column>> {
    let reads = |generated: &Generated| generated.expr.column_refs().iter().any(|column| column.name == name);
    Ok(generated_columns(table)?.into_iter().find(reads).map(|generated| &table.columns[generated.position]))
}

fn bind(table: &NativeTable, text: &str, zone: &TimeZone) -> Result<Expr> {
    let (schema, variables) = (table.schema(), Variables::new(zone.clone()));
    let in_session = |user: &str, connection_id: u32, seconds: i64| {
        let context = Context {
            last_query_id: None,
            scope: &Scope::new(DEFAULT_CATALOG, Some(user)),
            variables: &variables,
            user_variables: &HashMap::new(),
            user,
            connection_id,
            now: DateTime::from_timestamp(seconds, 0).unwrap_or_default(),
            lift_literals: false,
        };
        bind_expression(text, &schema, &context)
    };
    // The binder puts in the time and the session, so two that share nothing show whether it reads either.
    let expr = in_session("one", 1, 0)?;
    if expr.is_volatile() || expr != in_session("other", 2, 1_000_000_000)? {
        return Err(Error::invalid("it must depend on its row alone; use a DEFAULT for the time or a random value"));
    }
    let is_read = |column: &&Column| expr.column_refs().iter().any(|read| read.name == column.name);
    match table.columns.iter().filter(is_read).find(|column| column.is_computed()) {
        Some(Column { name, .. }) => {
            Err(Error::invalid(format!("it reads `{name}`, which is generated or AUTO_INCREMENT; read other columns")))
        }
        None => Ok(expr),
    }
}
