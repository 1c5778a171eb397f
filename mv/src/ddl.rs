//! Creates, alters and drops databases and views in the default catalog.

use std::sync::Arc;

use chrono::Utc;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Properties, PropertyReader, Result, TableName};
use hydrofoil_sql::{CreateMaterializedView, Schedule, StoredQuery, ViewChange};
use hydrofoil_storage::{NativeTable, Snapshot, Tiers, Transaction};

use crate::definition::{Definition, bind_stored};
use crate::keys::KeyChecks;
use crate::options::Strategy;
use crate::schedule::next_run;
use crate::{
    Build, Database, LogicalView, MaterializedView, Object, RefreshRequest, Rollup, TaskRun, Usage, ViewOptions, Views,
    layout,
};

const MAX_NAME_BYTES: usize = 256;

impl Views {
    pub async fn create_database(&self, name: &str, if_not_exists: bool, properties: &Properties) -> Result<()> {
        check_name(name)?;
        let database = database_with(properties)?;
        let create = |transaction: &mut Transaction| match transaction.snapshot().get::<Database>(name)?.is_some()
            || name.eq_ignore_ascii_case("information_schema")
        {
            true if if_not_exists => Ok(()),
            true => Err(already_exists(format_args!("database `{name}`"))),
            false => database.save(transaction, name),
        };
        self.storage.metadata().update(create).await
    }

    /// The tables and views that it has stay where they are.
    pub async fn alter_database(&self, name: &str, properties: &Properties) -> Result<()> {
        let database = database_with(properties)?;
        let alter = |transaction: &mut Transaction| {
            Database::require(&transaction.snapshot(), name)?;
            database.save(transaction, name)
        };
        self.storage.metadata().update(alter).await
    }

    /// Its views go with it. Its tables lose their names, and `dispose` is given each one's name and id.
    pub async fn drop_database(
        &self,
        name: &str,
        if_exists: bool,
        dispose: &(impl Fn(&mut Transaction, &str, u64) -> Result<()> + Sync),
    ) -> Result<()> {
        let drop = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            if if_exists && snapshot.get::<Database>(name)?.is_none() {
                return Ok(Vec::new());
            }
            Database::require(&snapshot, name)?;
            transaction.delete::<Database>(name);
            transaction.delete_labels(name);
            Object::list(&snapshot, name)?
                .iter()
                .map(|(object, found)| {
                    if let Object::Table(id) = **found {
                        dispose(transaction, object, id)?;
                    }
                    remove(transaction, name, object, found)
                })
                .collect()
        };
        let dropped = self.storage.metadata().update(drop).await?;
        self.forget(dropped.into_iter().flatten().collect()).await;
        Ok(())
    }

    pub async fn create_view(
        &self,
        name: &TableName,
        view: LogicalView,
        or_replace: bool,
        if_not_exists: bool,
    ) -> Result<()> {
        let created = async {
            check_place(name)?;
            if if_not_exists && Object::find(&self.storage.metadata().snapshot(), name)?.is_some() {
                return Ok(());
            }
            let resolved = self.resolve_now(&view.query).await?;
            bind_stored(&view.query, &resolved)?;
            if resolved.names.contains(name) {
                return Err(Error::invalid("it would read itself; give it another name"));
            }
            let create = |transaction: &mut Transaction| {
                let replaces = or_replace
                    && matches!(Object::find(&transaction.snapshot(), name)?.as_deref(), Some(Object::View(_)));
                claim(transaction, name, &Object::View(view.clone()), replaces)
            };
            self.storage.metadata().update(create).await
        };
        created.await.map_err(|error| error.context(format_args!("cannot create view `{name}`")))
    }

    /// Starts its first refresh, unless that is deferred.
    pub async fn create_materialized_view(
        self: &Arc<Self>,
        name: &TableName,
        statement: CreateMaterializedView,
        query: StoredQuery,
        creator: &str,
    ) -> Result<()> {
        let (if_not_exists, is_synchronous) = (statement.if_not_exists, statement.is_synchronous);
        match MaterializedView::new(name, statement, query, creator) {
            view if is_synchronous => self.create_synchronous_view(view, if_not_exists).await,
            view => self.create(view, if_not_exists).await,
        }
    }

    pub(crate) async fn create(self: &Arc<Self>, view: MaterializedView, if_not_exists: bool) -> Result<()> {
        let view = Arc::new(view);
        let (name, deferred) = (&view.name, view.deferred);
        let created = async {
            check_place(name)?;
            let snapshot = self.storage.metadata().snapshot();
            Database::require(&snapshot, &name.database)?;
            match Object::find(&snapshot, name)? {
                Some(_) if if_not_exists => return Ok(false),
                Some(_) => return Err(already_exists(format_args!("`{name}`"))),
                None => {}
            }
            let definition = self.validate(&view).await?;
            let deferred_past = match deferred && view.schedule == Schedule::OnChange {
                true => Some(definition.input_digest(&self.resolve_now(&view.query).await?).await?),
                false => None,
            };
            let create = |transaction: &mut Transaction| {
                let unmatchable_reason = definition.shape.as_ref().err().map(ToString::to_string);
                let mut view = MaterializedView {
                    id: transaction.snapshot().unused_id(),
                    unmatchable_reason,
                    deferred_past: deferred_past.clone(),
                    ..MaterializedView::clone(&view)
                };
                claim(transaction, name, &Object::Materialized(view.id), false)?;
                let tiers = place(&mut view, &transaction.snapshot())?;
                NativeTable { tiers, ..layout::table_for(&view, &definition, None)? }.save(transaction)?;
                transaction.put(&view.key(), &view).map(|()| true)
            };
            self.storage.metadata().update(create).await
        };
        let is_new =
            created.await.map_err(|error| error.context(format_args!("cannot create materialized view `{name}`")))?;
        if is_new && !deferred {
            self.start_refresh(name, RefreshRequest::changed()).await?;
        }
        Ok(())
    }

    pub async fn alter_materialized_view(self: &Arc<Self>, name: &TableName, change: &ViewChange) -> Result<()> {
        let altered = async {
            let mut proposed =
                Arc::unwrap_or_clone(MaterializedView::named(&self.storage.metadata().snapshot(), name)?);
            if proposed.rollup.is_some() {
                return Err(Error::unsupported("it is synchronous; drop it, and create it anew"));
            }
            apply(change, &mut proposed);
            next_run(&proposed, Utc::now())?;
            // Only these need the lake, so the others work while it is down.
            let options = ViewOptions::new(&proposed.properties)?;
            let needs_tables = (options.must_be_matchable
                || options.strategy == Strategy::Deltas
                || options.retention.is_some())
                && matches!(change, ViewChange::Properties(_))
                || matches!(change, ViewChange::Properties(changed) if changed.keys().any(|key| key.ends_with("_constraints")))
                || matches!(
                    change,
                    ViewChange::Active(true) | ViewChange::OrderBy(_) | ViewChange::Schedule(Schedule::OnChange)
                );
            let mut is_reshaped = false;
            if needs_tables {
                let proposed = Arc::new(proposed);
                let definition = self.validate(&proposed).await?;
                layout::table_for(&proposed, &definition, None)?;
                let stored = NativeTable::get(&self.storage.metadata().snapshot(), proposed.id)?;
                is_reshaped = layout::visible_change(&stored, &definition).is_some();
            }
            let view = self.storage.metadata().update(|transaction| alter(transaction, name, change)).await?;
            Result::<_>::Ok((view, is_reshaped))
        };
        let (view, is_reshaped) =
            altered.await.map_err(|error| error.context(format_args!("cannot alter materialized view `{name}`")))?;
        let rebuilds = match change {
            ViewChange::Active(false) => {
                self.cancel_refresh(&view).await;
                false
            }
            ViewChange::Active(true) => is_reshaped,
            ViewChange::OrderBy(_) => view.inactive_reason.is_none(),
            ViewChange::Properties(changed) if changed.contains_key(Tiers::VOLUME) => {
                let snapshot = self.storage.metadata().snapshot();
                view.inactive_reason.is_none() && NativeTable::get(&snapshot, view.id)?.has_rows_to_move(&snapshot)?
            }
            _ => false,
        };
        if rebuilds {
            self.start_refresh(name, RefreshRequest { force: true, ..RefreshRequest::changed() }).await?;
        }
        Ok(())
    }

    pub async fn drop_view(&self, name: &TableName, is_materialized: bool, if_exists: bool) -> Result<()> {
        let drop = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            if if_exists && Object::find(&snapshot, name)?.is_none() {
                return Ok(None);
            }
            let object = Object::require(&snapshot, name)?;
            match (object.as_ref(), is_materialized) {
                (Object::View(_), true) => Err(Error::invalid(format!("`{name}` is a logical view; use DROP VIEW"))),
                (Object::Table(_), _) => Err(Error::invalid(format!("`{name}` is a table; use DROP TABLE"))),
                (Object::Materialized(_), false) => {
                    Err(Error::invalid(format!("`{name}` is a materialized view; use DROP MATERIALIZED VIEW")))
                }
                _ => remove(transaction, &name.database, &name.table, &object),
            }
        };
        let dropped = self.storage.metadata().update(drop).await?;
        self.forget(Vec::from_iter(dropped)).await;
        Ok(())
    }

    /// Drops those of the views that still exist, and `database` if that leaves it empty.
    pub(crate) async fn discard(&self, ids: &[u64], database: Option<&str>) -> Result<()> {
        let drop = |transaction: &mut Transaction| {
            let (snapshot, mut dropped) = (transaction.snapshot(), Vec::new());
            for view in ids.iter().filter_map(|id| MaterializedView::get(&snapshot, *id).ok()) {
                let TableName { database, table, .. } = &view.name;
                dropped.extend(remove(transaction, database, table, &Object::Materialized(view.id))?);
            }
            let is_dropped = |object: &Object| matches!(object, Object::Materialized(id) if ids.contains(id));
            if let Some(database) = database
                && Object::list(&snapshot, database)?.iter().all(|(_, object)| is_dropped(object))
            {
                transaction.delete::<Database>(database);
            }
            Ok(dropped)
        };
        self.forget(self.storage.metadata().update(drop).await?).await;
        Ok(())
    }

    async fn validate(&self, view: &Arc<MaterializedView>) -> Result<Definition> {
        let options = ViewOptions::new(&view.properties)?;
        next_run(view, Utc::now())?;
        let resolved = self.resolve_now(&view.query).await?;
        let definition = Definition::bind(view, &resolved)?;
        let unversioned = resolved.pins.iter().find(|(_, version)| !version.info().has_versions());
        if let Some((table, _)) = unversioned.filter(|_| view.schedule == Schedule::OnChange) {
            return Err(Error::unsupported(format!(
                "{table} has no commits for REFRESH ASYNC to follow; add EVERY (INTERVAL 5 MINUTE) or CRON '0 * * * *'"
            )));
        }
        if options.strategy == Strategy::Deltas {
            definition.require_deltas()?;
        }
        if let Some(policy) = &options.retention {
            policy.check(view, &definition)?;
        }
        if view.rollup.is_some() {
            Rollup::check(&options, &definition)?;
        }
        self.validate_keys(view, &definition).await?;
        match &definition.shape {
            Err(refusal) if options.must_be_matchable => Err(Error::unsupported(format!(
                "{refusal}; remove \"enable_query_rewrite\" = \"true\" to read the view by name only"
            ))),
            _ => Ok(definition),
        }
    }

    async fn forget(&self, dropped: Vec<Arc<MaterializedView>>) {
        for view in dropped {
            self.cancel_refresh(&view).await;
            self.definitions.lock().remove(&view.id);
            self.lanes.lock().remove(&view.id);
            self.forget_usage(view.id);
        }
    }
}

fn database_with(properties: &Properties) -> Result<Database> {
    let mut reader = PropertyReader::new(properties);
    let storage_volume = reader.text(Tiers::VOLUME).filter(|name| !name.is_empty()).map(str::to_owned);
    reader.finish().map(|()| Database { storage_volume })
}

/// A new view that names no volume gets its database's, and a rollup its table's.
fn place(view: &mut MaterializedView, snapshot: &Snapshot) -> Result<Tiers> {
    let table = view.rollup.as_ref().map(|rollup| snapshot.get::<NativeTable>(&rollup.table.to_string()));
    let table = table.transpose()?.flatten();
    let inherited = match &table {
        Some(table) => table.tiers.home.name(snapshot)?,
        None => Database::volume(snapshot, &view.name.database)?,
    };
    Tiers::inherit(&mut view.properties, inherited);
    Tiers { copies: table.and_then(|table| table.tiers.copies), ..Tiers::default() }
        .following(&view.properties, snapshot)
}

fn alter(transaction: &mut Transaction, name: &TableName, change: &ViewChange) -> Result<MaterializedView> {
    let snapshot = transaction.snapshot();
    let mut view = Arc::unwrap_or_clone(MaterializedView::named(&snapshot, name)?);
    apply(change, &mut view);
    match change {
        ViewChange::Rename(_) => {
            transaction.delete::<Object>(&Object::key(&name.database, &name.table));
            claim(transaction, &view.name, &Object::Materialized(view.id), false)?;
        }
        ViewChange::Swap(_) => {
            let other = MaterializedView {
                name: name.clone(),
                ..Arc::unwrap_or_clone(MaterializedView::named(&snapshot, &view.name)?)
            };
            if other.rollup.is_some() {
                return Err(Error::unsupported(format!("`{}` is synchronous; swap with another view", view.name)));
            }
            claim(transaction, &view.name, &Object::Materialized(view.id), true)?;
            claim(transaction, name, &Object::Materialized(other.id), true)?;
            transaction.put(&other.key(), &other)?;
        }
        ViewChange::Properties(_) => {
            let table = NativeTable::get(&snapshot, view.id)?;
            let tiers = table.tiers.following(&view.properties, &snapshot)?;
            if tiers != table.tiers {
                NativeTable { tiers, ..Arc::unwrap_or_clone(table) }.save(transaction)?;
            }
        }
        _ => {}
    }
    transaction.put(&view.key(), &view).map(|()| view)
}

fn apply(change: &ViewChange, view: &mut MaterializedView) {
    match change {
        ViewChange::Rename(name) | ViewChange::Swap(name) => view.name.table.clone_from(name),
        ViewChange::Schedule(schedule) => (view.schedule, view.scheduled_since) = (schedule.clone(), Utc::now()),
        ViewChange::Active(is_active) => {
            view.broken_reason.take_if(|_| *is_active);
            view.inactive_reason = (!is_active).then(|| "set by ALTER MATERIALIZED VIEW".to_owned())
        }
        ViewChange::Properties(properties) => view.properties.extend(properties.clone()),
        ViewChange::OrderBy(columns) => view.order_by.clone_from(columns),
    }
}

pub(crate) fn claim(transaction: &mut Transaction, name: &TableName, object: &Object, replaces: bool) -> Result<()> {
    check_name(&name.table)?;
    let snapshot = transaction.snapshot();
    Database::require(&snapshot, &name.database)?;
    if !replaces && Object::find(&snapshot, name)?.is_some() {
        return Err(already_exists(format_args!("`{name}`")));
    }
    // Written, so that a DROP DATABASE that has not seen this object conflicts.
    transaction.put(&name.database, &*snapshot.get::<Database>(&name.database)?.unwrap_or_default())?;
    transaction.put(&Object::key(&name.database, &name.table), object)
}

pub(crate) fn remove(
    transaction: &mut Transaction,
    database: &str,
    name: &str,
    object: &Object,
) -> Result<Option<Arc<MaterializedView>>> {
    transaction.delete::<Object>(&Object::key(database, name));
    let Object::Materialized(id) = object else { return Ok(None) };
    let snapshot = transaction.snapshot();
    let view = MaterializedView::get(&snapshot, *id)?;
    NativeTable::get(&snapshot, *id)?.delete(transaction)?;
    transaction.delete::<MaterializedView>(&view.key());
    transaction.delete::<Build>(&view.key());
    transaction.delete::<KeyChecks>(&view.key());
    transaction.delete::<Usage>(&view.key());
    for (key, _) in snapshot.list::<TaskRun>(&TaskRun::key_prefix(*id))? {
        transaction.delete::<TaskRun>(key);
    }
    Ok(Some(view))
}

pub(crate) fn check_place(name: &TableName) -> Result<()> {
    if name.catalog != DEFAULT_CATALOG {
        return Err(Error::unsupported(format!(
            "views live in {DEFAULT_CATALOG}; name it {DEFAULT_CATALOG}.database.{}, or run SET CATALOG {DEFAULT_CATALOG}",
            name.table
        )));
    }
    Ok(())
}

pub fn check_name(name: &str) -> Result<()> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.chars().any(char::is_control) {
        return Err(Error::invalid(format!(
            "a name must have 1 to {MAX_NAME_BYTES} bytes and no control characters; choose another"
        )));
    }
    Ok(())
}

fn already_exists(object: std::fmt::Arguments) -> Error {
    Error::new(ErrorKind::AlreadyExists, format!("{object} already exists; drop it first, or add IF NOT EXISTS"))
}
