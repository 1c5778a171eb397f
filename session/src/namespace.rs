//! Lists databases, tables and columns alike for the default catalog, external ones and `information_schema`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use hydrofoil_catalog::{Presence, TableVersion};
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Result, TableName, did_you_mean};
use hydrofoil_mv::{Database, Lakes, MaterializedView, Object};
use hydrofoil_sql::{Relation, Relations};

use crate::{Instance, system};

pub(crate) const INFORMATION_SCHEMA: &str = "information_schema";

impl Instance {
    pub(crate) async fn databases(&self, catalog: &str) -> Result<Vec<String>> {
        let snapshot = self.storage.metadata().snapshot();
        let mut names = match catalog {
            DEFAULT_CATALOG => Database::names(&snapshot)?,
            external => self.catalogs.get(&snapshot, external)?.databases().await?,
        };
        names.push(INFORMATION_SCHEMA.to_owned());
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// With each one's `TABLE_TYPE`.
    pub(crate) async fn tables(&self, catalog: &str, database: &str) -> Result<Vec<(String, &'static str)>> {
        let snapshot = self.storage.metadata().snapshot();
        if database.eq_ignore_ascii_case(INFORMATION_SCHEMA) {
            return Ok(system::names().map(|name| (name.to_owned(), "SYSTEM VIEW")).collect());
        }
        if catalog != DEFAULT_CATALOG {
            let catalog = self.catalogs.get(&snapshot, catalog)?;
            let (names, views) = (catalog.tables(database).await?, catalog.views(database).await?);
            let kind = |name: &String| if views.binary_search(name).is_ok() { "VIEW" } else { "BASE TABLE" };
            return Ok(names.iter().map(|name| (name.clone(), kind(name))).collect());
        }
        Database::require(&snapshot, database)?;
        let kind = |object: &Object| if matches!(object, Object::Table(_)) { "BASE TABLE" } else { "VIEW" };
        let is_rollup = |object: &Object| matches!(object, Object::Materialized(id) if MaterializedView::get(&snapshot, *id).is_ok_and(|view| view.rollup.is_some()));
        let objects = Object::list(&snapshot, database)?.into_iter().filter(|(_, object)| !is_rollup(object));
        Ok(objects.map(|(name, object)| (name, kind(&object))).collect())
    }

    /// As [`Self::tables`], but it may leave out those that are not among `names`.
    pub(crate) async fn tables_among(
        &self,
        catalog: &str,
        database: &str,
        names: Option<&BTreeSet<String>>,
    ) -> Result<Vec<(String, &'static str)>> {
        let is_external = catalog != DEFAULT_CATALOG && database != INFORMATION_SCHEMA;
        let Some(names) = names.filter(|_| is_external) else { return self.tables(catalog, database).await };
        let (client, mut found) = (self.catalogs.get(&self.storage.metadata().snapshot(), catalog)?, Vec::new());
        for name in names {
            match client.look_up(database, name).await? {
                Presence::Absent => {}
                Presence::Table => found.push((name.clone(), "BASE TABLE")),
                Presence::View => found.push((name.clone(), "VIEW")),
                Presence::Unsettled => return self.tables(catalog, database).await,
            }
        }
        Ok(found)
    }

    pub(crate) async fn readable_columns(&self, name: &TableName) -> Result<Option<SchemaRef>> {
        unless_refused(self.columns(name, Instant::now()).await)
    }

    pub(crate) async fn columns(&self, name: &TableName, arrival: Instant) -> Result<SchemaRef> {
        if name.database.eq_ignore_ascii_case(INFORMATION_SCHEMA) {
            return system::schema(name);
        }
        if let Some(version) = self.external_version(name, arrival).await? {
            return Ok(Arc::clone(&version.info().schema));
        }
        let resolved =
            self.views.resolve(self.storage.metadata().snapshot(), vec![name.clone()], arrival, None).await?;
        match resolved.relation(name)? {
            Relation::Table(source) => Ok(source.schema()),
            Relation::ForeignView(_) => Err(Error::internal("a metastore's view is in the default catalog")),
            Relation::View(query) => {
                let bound = hydrofoil_mv::bind_stored(&query, &resolved)?;
                let named = bound
                    .plan
                    .schema()
                    .fields()
                    .iter()
                    .zip(bound.column_names)
                    .map(|(field, name)| Field::clone(field).with_name(name));
                Ok(Arc::new(Schema::new(named.collect::<Vec<_>>())))
            }
        }
    }

    /// `None` outside external catalogs. A view is not followed, so one whose SQL is refused can still be described.
    pub(crate) async fn external_version(
        &self,
        name: &TableName,
        arrival: Instant,
    ) -> Result<Option<Arc<dyn TableVersion>>> {
        if name.catalog == DEFAULT_CATALOG || name.database.eq_ignore_ascii_case(INFORMATION_SCHEMA) {
            return Ok(None);
        }
        self.catalogs.pin(&self.storage.metadata().snapshot(), name, arrival, None).await.map(Some)
    }

    pub(crate) async fn require_place(&self, catalog: &str, database: Option<&str>) -> Result<()> {
        let snapshot = self.storage.metadata().snapshot();
        match database.filter(|database| !database.eq_ignore_ascii_case(INFORMATION_SCHEMA)) {
            None if catalog == DEFAULT_CATALOG => Ok(()),
            None => self.catalogs.get(&snapshot, catalog).map(drop),
            Some(database) if catalog == DEFAULT_CATALOG => Database::require(&snapshot, database),
            Some(database) => {
                let names = self.databases(catalog).await?;
                if names.iter().any(|name| name == database) {
                    return Ok(());
                }
                let nearest = did_you_mean(database, &names);
                let advice =
                    if nearest.is_empty() { format!("; SHOW DATABASES FROM {catalog} lists them") } else { nearest };
                Err(Error::new(
                    ErrorKind::UnknownDatabase,
                    format!("unknown database `{database}` in catalog `{catalog}`{advice}"),
                ))
            }
        }
    }
}

/// One table that cannot be read must not hide the others in a listing. DESC says what is wrong with it.
pub(crate) fn unless_refused<T>(columns: Result<T>) -> Result<Option<T>> {
    match columns {
        Err(error) if matches!(error.kind, ErrorKind::External | ErrorKind::TimedOut) => Err(error),
        columns => Ok(columns.ok()),
    }
}
