//! The keys that a view's properties declare. A refresh checks them, and a rewrite relies on one only at the table
//! versions for which that check passed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use datafusion::logical_expr::LogicalPlan;
use futures::FutureExt;
use hydrofoil_conf::{Error, ErrorKind, Result, TableName, did_you_mean};
use hydrofoil_engine::Pins;
use hydrofoil_rewrite::{Constraint, Key};
use hydrofoil_storage::{Record, Snapshot, Transaction};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use crate::changed_tables::ChangedTables;
use crate::definition::Definition;
use crate::job::Job;
use crate::violations::violations;
use crate::{MaterializedView, Resolved, ViewOptions, Views};

/// As written in a property.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct DeclaredKey {
    table: Vec<String>,
    columns: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct DeclaredKeys {
    pub unique: Vec<DeclaredKey>,
    /// Each child with its parent.
    pub foreign: Vec<(DeclaredKey, DeclaredKey)>,
}

/// Keyed by the view's id. It is stored, so it may only gain optional fields.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyChecks {
    pub checks: Vec<KeyCheck>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyCheck {
    pub constraint: String,
    /// The table, if it is a unique key. Queries need not read such a table.
    pub unique_in: Option<TableName>,
    /// Of its tables, in hexadecimal.
    versions: Vec<String>,
    pub holds: bool,
}

impl Record for KeyChecks {
    const KIND: &'static str = "key_checks";
}

/// `table.a, table.b; other.c`. A column without a table has that of the one before it.
pub(crate) fn parse_unique(text: &str) -> Option<Vec<DeclaredKey>> {
    let key = |text: &str| {
        let mut key = DeclaredKey { table: Vec::new(), columns: Vec::new() };
        for column in text.split(',') {
            let mut table = names(column, '.')?;
            key.columns.push(table.pop()?);
            if key.table.is_empty() == table.is_empty() && (table.is_empty() || table != key.table) {
                return None;
            }
            key.table = key.table.max(table);
        }
        Some(key)
    };
    declarations(text).map(key).collect()
}

/// `child(a, b) REFERENCES parent(c, d); ...`
pub(crate) fn parse_foreign(text: &str) -> Option<Vec<(DeclaredKey, DeclaredKey)>> {
    let key = |text: &str| {
        let (table, columns) = text.split_once('(')?;
        Some(DeclaredKey { table: names(table, '.')?, columns: names(columns, ',')? })
    };
    let pair = |text: &str| {
        let (child, rest) = text.split_once(')')?;
        let (word, parent) = rest.trim().split_once(char::is_whitespace)?;
        let (child, parent) = (key(child)?, key(parent.strip_suffix(')')?)?);
        (word.eq_ignore_ascii_case("references") && child.columns.len() == parent.columns.len())
            .then_some((child, parent))
    };
    declarations(text).map(pair).collect()
}

fn declarations(text: &str) -> impl Iterator<Item = &str> {
    text.split(';').filter(|declaration| !declaration.trim().is_empty())
}

fn names(text: &str, separator: char) -> Option<Vec<String>> {
    let name = |name: &str| {
        Some(name.trim().trim_matches('`').to_owned()).filter(|name| !name.is_empty() && !name.contains(['(', ')']))
    };
    text.split(separator).map(name).collect()
}

impl DeclaredKeys {
    /// Those on the view's own tables, which `resolved` holds. A foreign key also declares its parent's key unique.
    pub fn constraints(
        &self,
        view: &MaterializedView,
        tables: &[&TableName],
        resolved: &Resolved,
    ) -> BTreeSet<Constraint> {
        let key = |declared: &DeclaredKey| {
            let table = declared.table(view, tables).ok().filter(|table| tables.contains(&table))?;
            declared.key(&table, resolved).ok()
        };
        let unique = self.unique.iter().chain(self.foreign.iter().map(|(_, parent)| parent));
        let foreign = self
            .foreign
            .iter()
            .filter_map(|(child, parent)| Some(Constraint::Foreign { child: key(child)?, parent: key(parent)? }));
        unique.filter_map(key).map(Constraint::Unique).chain(foreign).collect()
    }
}

impl DeclaredKey {
    /// A short name means the view's one table that it fits, if there is one.
    fn table(&self, view: &MaterializedView, tables: &[&TableName]) -> Result<TableName> {
        let fits = |table: &&&TableName| {
            [&table.catalog, &table.database, &table.table].ends_with(&Vec::from_iter(&self.table))
        };
        match tables.iter().filter(fits).collect::<Vec<_>>()[..] {
            [&only] => Ok(only.clone()),
            _ => view.query.scope.table(&self.table),
        }
    }

    fn key(&self, table: &TableName, resolved: &Resolved) -> Result<Key> {
        let not_a_table = |_| Error::invalid(format!("`{table}` is a logical view; declare the key on its table"));
        let fields = resolved.version(table).map_err(not_a_table)?.info().schema.fields();
        let column =
            |name: &String| match fields.iter().find(|field| field.name().to_lowercase() == name.to_lowercase()) {
                Some(field) if field.data_type().is_floating() || field.data_type().is_nested() => Err(Error::invalid(
                    format!("`{name}` is a floating-point or nested column; declare a key without it"),
                )),
                Some(field) => Ok(field.name().clone()),
                None => {
                    let advice = did_you_mean(name, fields.iter().map(|field| field.name()));
                    Err(Error::new(ErrorKind::UnknownColumn, format!("`{table}` has no column `{name}`{advice}")))
                }
            };
        Ok(Key { table: table.to_reference(), columns: self.columns.iter().map(column).collect::<Result<_>>()? })
    }
}

impl KeyChecks {
    pub fn of(view: &MaterializedView, snapshot: &Snapshot) -> Result<Option<Arc<Self>>> {
        snapshot.get(&view.key())
    }

    pub fn find(&self, constraint: &Constraint) -> Option<&KeyCheck> {
        let text = constraint.to_string();
        self.checks.iter().find(|check| check.constraint == text)
    }

    /// Whether it was found to hold at the versions that `resolved` pins.
    pub async fn confirm(&self, constraint: &Constraint, resolved: &Resolved) -> Result<bool> {
        let versions = versions(constraint, resolved).await?;
        Ok(self.find(constraint).is_some_and(|check| check.holds && check.versions == versions))
    }
}

impl Views {
    /// Refuses a declaration that names a table or column which does not exist.
    pub(crate) async fn validate_keys(&self, view: &MaterializedView, definition: &Definition) -> Result<()> {
        let DeclaredKeys { unique, foreign } = ViewOptions::new(&view.properties)?.keys;
        let tables = Vec::from_iter(definition.scans.keys());
        for declared in unique.iter().chain(foreign.iter().flat_map(|(child, parent)| [child, parent])) {
            let checked = async {
                let (table, snapshot) = (declared.table(view, &tables)?, self.storage.metadata().snapshot());
                declared.key(&table, &self.resolve(snapshot, vec![table.clone()], Instant::now(), None).await?)
            };
            checked.await.map_err(|error| error.context("in a declared key"))?;
        }
        Ok(())
    }

    /// Reads only for the constraints whose tables have changed since they were last checked.
    pub(crate) async fn check_keys(&self, job: &Job<'_>) -> Result<()> {
        let Job { view, definition, resolved, .. } = job;
        let earlier = KeyChecks::of(view, &resolved.snapshot)?.unwrap_or_default();
        let (mut checked, changed) = (KeyChecks::default(), OnceCell::new());
        for constraint in &definition.constraints {
            let versions = versions(constraint, resolved).await?;
            let holds = match earlier.find(constraint) {
                Some(check) if check.versions == versions => check.holds,
                last => match self.check(constraint, last, job, &changed).await {
                    Ok(holds) => holds,
                    // The view's rows do not depend on it.
                    Err(error) => {
                        tracing::warn!(view = %view.name, %constraint, %error, "cannot check a key");
                        continue;
                    }
                },
            };
            let unique_in = match constraint {
                Constraint::Unique(key) => Some(TableName::from_reference(&key.table)),
                _ => None,
            };
            checked.checks.push(KeyCheck { constraint: constraint.to_string(), unique_in, versions, holds });
        }
        if checked == *earlier {
            return Ok(());
        }
        let record = |transaction: &mut Transaction| {
            MaterializedView::get(&transaction.snapshot(), view.id)?;
            transaction.require_unchanged::<MaterializedView>(&view.key());
            transaction.put(&view.key(), &checked)
        };
        self.storage.metadata().update(record).await
    }

    /// Reads only what has changed, if the `last` check was of the versions that the view was computed from.
    async fn check(
        &self,
        constraint: &Constraint,
        last: Option<&KeyCheck>,
        job: &Job<'_>,
        changed: &OnceCell<Option<ChangedTables>>,
    ) -> Result<bool> {
        let keys = constraint.keys();
        if let Some(last) = last
            && let Some(changed) = changed.get_or_init(|| self.changed_tables(job).map(Result::ok)).await
            && let earlier = keys.iter().map(|key| changed.earlier_versions.get(&key.table).copied().map(version_text))
            && earlier.eq(last.versions.iter().cloned().map(Some))
        {
            if keys.iter().all(|key| !changed.changes.contains_key(&key.table)) {
                return Ok(last.holds);
            }
            // It fails if removed files are gone, and may find a row that came and went around a compaction.
            let plans = violations(constraint, job.resolved, Some(&changed.changes))?;
            if last.holds
                && let Ok(true) = self.are_empty(plans, &changed.pins).await
            {
                return Ok(true);
            }
        }
        self.are_empty(violations(constraint, job.resolved, None)?, &job.resolved.pins).await
    }

    async fn are_empty(&self, plans: Vec<LogicalPlan>, pins: &Pins) -> Result<bool> {
        for plan in plans {
            if !self.engine.hold(&plan, pins).await?.batches().is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn version_text(id: u128) -> String {
    format!("{id:032x}")
}

async fn versions(constraint: &Constraint, resolved: &Resolved) -> Result<Vec<String>> {
    let mut versions = Vec::new();
    for key in constraint.keys() {
        versions.push(version_text(resolved.version(&TableName::from_reference(&key.table))?.id().await?.0));
    }
    Ok(versions)
}
