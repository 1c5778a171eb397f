//! Temporary tables: native tables under hidden names, which only the scope of one session leads to.

use datafusion::arrow::array::RecordBatch;
use hydrofoil_conf::{Error, ErrorKind, Result, TableName};
use hydrofoil_mv::Object;
use hydrofoil_sql::{CreateTable, ObjectName};

use crate::Session;
use crate::listing::lines;

impl Session {
    /// The name to store a new table under.
    pub(crate) fn name_to_create(&self, create: &CreateTable) -> Result<TableName> {
        if !create.is_temporary {
            return self.scope.lasting_table(&create.name);
        }
        match self.scope.table(&create.name)? {
            name if !name.is_hidden() => Ok(name.hidden(uuid::Uuid::new_v4())),
            name if create.if_not_exists => Ok(name),
            name => Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("temporary table `{name}` already exists; drop it first, or add IF NOT EXISTS"),
            )),
        }
    }

    /// After a statement that defines tables, and may have `created` one.
    pub(crate) fn update_temporary_tables(&mut self, created: Option<TableName>) {
        let (snapshot, temporary) = (self.instance.storage.metadata().snapshot(), &mut self.scope.temporary);
        let added = created.filter(|name| name.is_hidden() && !temporary.contains(name));
        temporary.extend(added);
        temporary.retain(|name| matches!(Object::find(&snapshot, name), Ok(Some(_))));
        self.settings_changed();
    }

    pub(crate) fn drop_temporary_tables(&mut self) {
        self.scope.temporary.drain(..).for_each(|name| self.instance.tables.discard_hidden(name));
    }

    pub(crate) fn temporary_tables(&self, database: Option<&ObjectName>) -> Result<RecordBatch> {
        let (catalog, database) = self.scope.database(database)?;
        let own = self.scope.temporary.iter().filter(|name| name.catalog == catalog && name.database == database);
        let mut names = Vec::from_iter(own.map(TableName::shown));
        names.sort_unstable();
        lines(&format!("Tables_in_{database}"), names)
    }
}

/// For what outlives the session, which `user` names.
pub(crate) fn require_lasting(name: TableName, user: &str) -> Result<TableName> {
    match name.is_hidden() {
        true => Err(Error::invalid(format!("`{name}` is a temporary table, which {user} cannot use; name another"))),
        false => Ok(name),
    }
}
