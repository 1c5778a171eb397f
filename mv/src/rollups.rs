//! Rollups and synchronous views: materialized views that belong to one native table.
//!
//! They follow the table's id, so their queries are written anew when it or its columns are renamed. Like any view,
//! they answer only at the version that a statement pins, so an answer never depends on when they are refreshed.

use std::sync::Arc;
use std::time::Duration;

use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Result, TableName, Variables, did_you_mean, quote_identifier};
use hydrofoil_sql::{CreateMaterializedView, RollupClause, Schedule, Scope, Statement, StoredQuery, lex};
use hydrofoil_storage::{Aggregation, Column, Model, NativeTable, Snapshot, Transaction};
use serde::{Deserialize, Serialize};

use crate::ddl::remove;
use crate::definition::Definition;
use crate::{MaterializedView, Object, ViewOptions, Views, check_name};

/// A longer build goes on after its statement.
const LONGEST_WAIT_FOR_BUILD: Duration = Duration::from_secs(10);

/// It is stored, so it may only gain optional fields.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rollup {
    /// Its id.
    pub table: u64,
    /// As its query has it.
    pub table_name: TableName,
    /// Among the table's rollups.
    pub name: String,
    /// The table's column ids. Both are empty for a synchronous view, which has a query of its own.
    columns: Vec<i32>,
    sort_key: Vec<i32>,
}

impl Views {
    /// Adds all or none.
    pub async fn add_rollups(
        self: &Arc<Self>,
        name: &TableName,
        clauses: &[RollupClause],
        creator: &str,
    ) -> Result<()> {
        let mut added = Vec::new();
        for clause in clauses {
            match self.add_rollup(name, clause, creator).await {
                Ok(id) => added.push(id),
                Err(error) => {
                    self.discard(&added, None).await?;
                    return Err(error.context(format_args!("cannot add rollup `{}` to `{name}`", clause.name)));
                }
            }
        }
        self.wait_for_builds(&added).await;
        Ok(())
    }

    pub async fn drop_rollups(&self, table: &TableName, names: &[String]) -> Result<()> {
        let snapshot = self.storage.metadata().snapshot();
        let rollups = MaterializedView::rollups_of(&snapshot, Some(native_table(&snapshot, table)?.id))?;
        let id = |name: &String| {
            rollups.iter().find(|(_, rollup)| rollup.name == *name).map(|(view, _)| view.id).ok_or_else(|| {
                let nearest = did_you_mean(name, rollups.iter().map(|(_, rollup)| &rollup.name));
                let advice =
                    if nearest.is_empty() { format!("; DESC {} ALL lists them", table.table) } else { nearest };
                Error::new(ErrorKind::UnknownTable, format!("`{table}` has no rollup `{name}`{advice}"))
            })
        };
        self.discard(&names.iter().map(id).collect::<Result<Vec<_>>>()?, None).await
    }

    pub(crate) async fn create_synchronous_view(
        self: &Arc<Self>,
        mut view: MaterializedView,
        if_not_exists: bool,
    ) -> Result<()> {
        let (snapshot, name) = (self.storage.metadata().snapshot(), view.name.clone());
        if if_not_exists && Object::find(&snapshot, &name)?.is_some() {
            return Ok(());
        }
        let mut declare = || {
            let order_by = view.query.parse()?.as_rollup()?;
            let read = view.query.tables()?.pop().ok_or_else(|| Error::invalid("it reads no table; name one"))?;
            let table = native_table(&snapshot, &read).map_err(|error| match error.kind {
                ErrorKind::Unsupported => Error::unsupported(format!(
                    "without REFRESH it is synchronous, and `{read}` is not a native table; \
                     add REFRESH MANUAL or REFRESH ASYNC"
                )),
                _ => error,
            })?;
            if read.database != name.database || !view.partition_by.is_empty() {
                return Err(Error::unsupported(
                    "a synchronous view is in its table's database, and has no PARTITION BY; \
                     change that, or add REFRESH ASYNC",
                ));
            }
            check_rollup_name(&snapshot, &table, &name.table)?;
            view.order_by = if order_by.is_empty() { std::mem::take(&mut view.order_by) } else { order_by };
            let (columns, sort_key) = Default::default();
            Ok(Rollup { table: table.id, table_name: read, name: name.table.clone(), columns, sort_key })
        };
        let rollup =
            declare().map_err(|error| error.context(format_args!("cannot create materialized view `{name}`")))?;
        self.create(MaterializedView { rollup: Some(rollup), schedule: Schedule::OnChange, ..view }, false).await?;
        self.wait_for_builds(&[MaterializedView::named(&self.storage.metadata().snapshot(), &name)?.id]).await;
        Ok(())
    }

    async fn add_rollup(self: &Arc<Self>, name: &TableName, clause: &RollupClause, creator: &str) -> Result<u64> {
        let snapshot = self.storage.metadata().snapshot();
        let table = native_table(&snapshot, name)?;
        check_rollup_name(&snapshot, &table, &clause.name)?;
        let (columns, sort_key) = (column_ids(&table, &clause.columns)?, column_ids(&table, &clause.sort_key)?);
        let rollup = Rollup { table: table.id, table_name: name.clone(), name: clause.name.clone(), columns, sort_key };
        let (text, order_by) = rollup.query(&table).ok_or_else(|| Error::internal("no column"))?;

        let variables = Variables::new(Default::default());
        let statement = lex(&format!("CREATE MATERIALIZED VIEW v REFRESH ASYNC AS {text}"), &variables)?.parse()?;
        let Statement::CreateMaterializedView(statement) = statement else {
            return Err(Error::internal("a rollup is not a view"));
        };
        let scope = Scope::new(DEFAULT_CATALOG, Some(&name.database));
        let query = StoredQuery::new(&statement.query, &scope, &variables, Vec::new());
        // Two tables may have rollups of one name.
        let own_name = TableName::new(DEFAULT_CATALOG, &name.database, format!("{}@{}", clause.name, table.id));
        let view = MaterializedView::new(&own_name, CreateMaterializedView { order_by, ..*statement }, query, creator);
        self.create(MaterializedView { rollup: Some(rollup), ..view }, false).await?;
        Ok(MaterializedView::named(&self.storage.metadata().snapshot(), &own_name)?.id)
    }

    async fn wait_for_builds(&self, ids: &[u64]) {
        let runs = ids.iter().filter_map(|id| self.runs.last_of(*id)).map(|run| run.finished());
        _ = tokio::time::timeout(LONGEST_WAIT_FOR_BUILD, futures::future::join_all(runs)).await;
    }

    /// Writes a rollup's query for its table as that is now, or drops it if the table or all its columns are gone.
    /// Returns whether it changed anything.
    pub(crate) async fn realign_rollup(&self, id: u64) -> Result<bool> {
        let realign = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            let Ok(view) = MaterializedView::get(&snapshot, id) else { return Ok(false) };
            match view.realigned(&snapshot)? {
                Some(next) if (&next.query, &next.order_by) == (&view.query, &view.order_by) => return Ok(false),
                Some(next) => transaction.put(&view.key(), &next)?,
                None => drop(remove(transaction, &view.name.database, &view.name.table, &Object::Materialized(id))?),
            }
            Ok(true)
        };
        self.storage.metadata().update(realign).await
    }
}

impl MaterializedView {
    /// Those of the table with that id, or of all tables. The oldest is first.
    pub fn rollups_of(snapshot: &Snapshot, table: Option<u64>) -> Result<Vec<(Arc<Self>, Rollup)>> {
        let views = snapshot.list::<Self>("")?.into_iter().filter_map(|(_, view)| {
            let rollup = view.rollup.as_ref().filter(|rollup| table.is_none_or(|table| table == rollup.table))?.clone();
            Some((view, rollup))
        });
        let mut rollups = Vec::from_iter(views);
        rollups.sort_by_key(|(view, _)| view.id);
        Ok(rollups)
    }

    /// What would give another table the rollups of this one. Synchronous views have statements of their own.
    pub fn rollup_clauses(snapshot: &Snapshot, table: &NativeTable) -> Result<Vec<RollupClause>> {
        let names = |ids: &[i32]| Vec::from_iter(columns_of(table, ids).into_iter().map(|column| column.name.clone()));
        let clauses = Self::rollups_of(snapshot, Some(table.id))?.into_iter().map(|(_, rollup)| RollupClause {
            columns: names(&rollup.columns),
            sort_key: names(&rollup.sort_key),
            name: rollup.name,
        });
        Ok(clauses.filter(|clause| !clause.columns.is_empty()).collect())
    }

    fn realigned(&self, snapshot: &Snapshot) -> Result<Option<Self>> {
        let mut rollup = self.rollup.clone().ok_or_else(|| Error::internal("a view was taken for a rollup"))?;
        let is_own = |object: &Object| matches!(object, Object::Table(id) if *id == rollup.table);
        let is_renamed = !Object::find(snapshot, &rollup.table_name)?.is_some_and(|object| is_own(&object));
        if is_renamed {
            let objects = Object::list(snapshot, &rollup.table_name.database)?;
            let Some((name, _)) = objects.into_iter().find(|(_, object)| is_own(object)) else { return Ok(None) };
            rollup.table_name.table = name;
        }
        let written = match (rollup.is_synchronous_view(), is_renamed) {
            (false, _) => rollup.query(&*NativeTable::get(snapshot, rollup.table)?),
            (true, false) => Some((self.query.text.clone(), self.order_by.clone())),
            (true, true) => self.query.parse()?.reading(&rollup.table_name).map(|text| (text, self.order_by.clone())),
        };
        Ok(written.map(|(text, order_by)| Self {
            query: Arc::new(StoredQuery { text, ..StoredQuery::clone(&self.query) }),
            rollup: Some(rollup),
            order_by,
            ..self.clone()
        }))
    }
}

impl Rollup {
    pub fn is_synchronous_view(&self) -> bool {
        self.columns.is_empty()
    }

    /// What only a rollup must meet.
    pub(crate) fn check(options: &ViewOptions, definition: &Definition) -> Result<()> {
        if !options.staleness.is_zero() {
            return Err(Error::unsupported("a synchronous view is never stale; remove the property that allows that"));
        }
        match &definition.shape {
            Err(refusal) => Err(Error::unsupported(format!("{refusal}; add REFRESH ASYNC to read the view by name"))),
            Ok(_) => Ok(()),
        }
    }

    /// With its sort key. `None` if the table has none of its columns any more.
    fn query(&self, table: &NativeTable) -> Option<(String, Vec<String>)> {
        let of = |ids: &[i32]| columns_of(table, ids);
        let merge = |column: &Column| match column.aggregation? {
            Aggregation::Replace | Aggregation::ReplaceIfNotNull => None,
            function => Some(function.name().to_lowercase()),
        };
        let columns = Some(of(&self.columns)).filter(|columns| !columns.is_empty())?;
        let (keys, values): (Vec<&Column>, Vec<&Column>) =
            columns.iter().partition(|column| column.aggregation.is_none());
        // With all the keys there is nothing to merge, and the last of several values is not known.
        let is_grouped = table.model == Model::Aggregate
            && keys.len() < table.key.len()
            && values.iter().all(|column| merge(column).is_some());
        let item = |column: &&Column| match (merge(column).filter(|_| is_grouped), quote_identifier(&column.name)) {
            (Some(function), name) => format!("{function}({name}) AS {name}"),
            (None, name) => name,
        };
        let items = Vec::from_iter(columns.iter().map(item)).join(", ");
        let mut text = format!("SELECT {items} FROM {}", quote_identifier(&self.table_name.table));
        if is_grouped && !keys.is_empty() {
            text += &format!(" GROUP BY {}", Vec::from_iter(keys.iter().map(item)).join(", "));
        }
        Some((text, of(&self.sort_key).into_iter().map(|column| column.name.clone()).collect()))
    }
}

/// Those that the table still has.
fn columns_of<'a>(table: &'a NativeTable, ids: &[i32]) -> Vec<&'a Column> {
    ids.iter().filter_map(|id| table.columns.iter().find(|column| column.id == *id)).collect()
}

fn native_table(snapshot: &Snapshot, name: &TableName) -> Result<Arc<NativeTable>> {
    match (name.catalog == DEFAULT_CATALOG).then(|| Object::require(snapshot, name)).transpose()?.as_deref() {
        Some(Object::Table(id)) => NativeTable::get(snapshot, *id),
        _ => Err(Error::unsupported(format!("`{name}` is not a native table; give it a materialized view instead"))),
    }
}

fn check_rollup_name(snapshot: &Snapshot, table: &NativeTable, name: &str) -> Result<()> {
    check_name(name)?;
    if MaterializedView::rollups_of(snapshot, Some(table.id))?.iter().any(|(_, rollup)| rollup.name == name) {
        let message = format!("the table already has a rollup `{name}`; drop it first, or choose another name");
        return Err(Error::new(ErrorKind::AlreadyExists, message));
    }
    Ok(())
}

fn column_ids(table: &NativeTable, names: &[String]) -> Result<Vec<i32>> {
    let id = |name: &String| {
        let found = table.columns.iter().find(|column| column.name.to_lowercase() == name.to_lowercase());
        found.map(|column| column.id).ok_or_else(|| {
            let advice = did_you_mean(name, table.columns.iter().map(|column| &column.name));
            Error::new(ErrorKind::UnknownColumn, format!("the table has no column `{name}`{advice}"))
        })
    };
    names.iter().map(id).collect()
}
