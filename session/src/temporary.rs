//! Temporary tables: native tables under hidden names, which only the scope of one session leads to.

use datafusion::arrow::array::RecordBatch;
use hydrofoil_conf::{Error, ErrorKind, Result, TableName};
use hydrofoil_mv::Object;
use hydrofoil_sql::{CreateTable, ObjectName, Query, Scope, TableStatement};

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

    /// Those that went with a leader, and that `statement` does not drop as temporary ones. Their names must go on
    /// failing, or a retry would reach the tables that they hid.
    pub(crate) fn lost_temporary_tables(&self, statement: &TableStatement) -> Vec<TableName> {
        let dropped = match statement {
            TableStatement::Drop { names, is_temporary: true, .. } => &names[..],
            _ => &[],
        };
        let (snapshot, mut lost) = (self.instance.storage.metadata().snapshot(), self.scope.temporary.clone());
        lost.retain(|name| self.instance.has_peers() && !matches!(Object::find(&snapshot, name), Ok(Some(_))));
        lost.retain(|name| !dropped.iter().any(|named| self.scope.table(named).is_ok_and(|named| named == *name)));
        lost
    }

    /// After a statement that defines tables, and may have `created` one.
    pub(crate) fn update_temporary_tables(&mut self, created: Option<TableName>, lost: &[TableName]) {
        let (snapshot, temporary) = (self.instance.storage.metadata().snapshot(), &mut self.scope.temporary);
        let added = created.filter(|name| name.is_hidden() && !temporary.contains(name));
        temporary.extend(added);
        temporary.retain(|name| lost.contains(name) || matches!(Object::find(&snapshot, name), Ok(Some(_))));
        self.settings_changed();
    }

    pub(crate) fn drop_temporary_tables(&mut self) {
        if !self.scope.temporary.is_empty() && !self.instance.is_leading() {
            return self.drop_temporary_tables_on_leader();
        }
        self.scope.temporary.drain(..).for_each(|name| self.instance.tables.discard_hidden(name));
    }

    /// For the query of a view.
    pub(crate) fn require_lasting_tables(&self, query: &Query) -> Result<()> {
        let tables = query.tables(&self.scope, self.variables.time_zone())?;
        tables.into_iter().try_for_each(|table| require_lasting(table, "a view").map(drop))
    }

    /// A task has no temporary tables, and the name of one would lead it to the table that this hides. Its statement
    /// is read only when it runs, so any word of it may be such a name.
    pub(crate) fn scope_for_task(&self, statement: &str) -> Result<Scope> {
        let in_word = |c: char| c.is_alphanumeric() || c == '_';
        let text = statement.to_lowercase();
        for name in &self.scope.temporary {
            let is_whole = |(at, word): (usize, &str)| {
                !text[..at].ends_with(in_word) && !text[at + word.len()..].starts_with(in_word)
            };
            if text.match_indices(&name.shown().to_lowercase()).any(is_whole) {
                require_lasting(name.clone(), "a task")?;
            }
        }
        Ok(Scope { temporary: Vec::new(), ..self.scope.clone() })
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
