//! Creates, alters and drops tables.

mod alter;
mod changes;
mod check;
mod colocation;
mod columns;
mod create;
mod expiry;
mod options;
mod partitions;
mod recovery;
mod replacement;
mod text;
mod unfinished;

use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_mv::{Database, Object, check_name};
use hydrofoil_sql::{ColumnDefinition, TableClauses};
use hydrofoil_storage::{NativeTable, Tiers, Transaction};

pub use self::alter::SchemaChange;
pub(crate) use self::changes::keeps_keys_apart;
pub(crate) use self::columns::repeated;
pub use self::expiry::Clock;
pub use self::unfinished::UnfinishedTable;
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
        clock: Clock<'_>,
    ) -> Result<()> {
        let create = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            require_own_catalog(name)?;
            if if_not_exists && Object::find(&snapshot, name)?.is_some() {
                return Ok(());
            }
            let table = match columns {
                NewColumns::Written(columns) => create::from_columns(columns, clauses, clock.zone)?,
                NewColumns::Like(source) => create::like(&Table::named(&snapshot, source)?.definition, clauses)?,
            };
            let id = store_new(transaction, &name.database, table, clock)?.id;
            give_name(transaction, id, name)
        };
        self.storage.metadata().update(create).await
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
                        delete(transaction, Table::named(&snapshot, name)?.id())?;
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

/// A hidden name is one that the caller has just made up.
fn give_name(transaction: &mut Transaction, id: u64, name: &TableName) -> Result<()> {
    if !name.is_hidden() {
        return Object::Table(id).claim(transaction, name, false);
    }
    check_name(name.shown())?;
    Database::require(&transaction.snapshot(), &name.database)?;
    transaction.put(&Object::key(&name.database, &name.table), &Object::Table(id))
}

/// Gives it an id, its volumes, and the dynamic partitions that are due.
fn store_new(transaction: &mut Transaction, database: &str, table: NativeTable, clock: Clock) -> Result<NativeTable> {
    let snapshot = transaction.snapshot();
    let mut table = NativeTable { id: snapshot.unused_id(), created: Some(clock.now.timestamp()), ..table };
    check::check(&table)?;
    Tiers::inherit(&mut table.properties, Database::volume(&snapshot, database)?);
    table.tiers = Tiers::default().following(&table.properties, &snapshot)?;
    colocation::join_group(&snapshot, database, &mut table)?;
    let expired = expiry::advance(&mut table, &snapshot, clock)?;
    changes::forget(&mut table, &expired);
    table.save(transaction).map(|()| table)
}

/// All its records but that of its name.
fn delete(transaction: &mut Transaction, id: u64) -> Result<()> {
    transaction.delete::<alter::SchemaChanges>(&id.to_string());
    transaction.delete::<crate::write::LastNumber>(&id.to_string());
    NativeTable::get(&transaction.snapshot(), id)?.delete(transaction)
}
