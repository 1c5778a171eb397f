//! Finds what a statement's names stand for, and pins each table's version once.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use datafusion::logical_expr::TableSource;
use futures::future::try_join_all;
use hydrofoil_catalog::{TableFormat, TableVersion};
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ForeignView, Result, TableName};
use hydrofoil_engine::{Pins, ScanSource};
use hydrofoil_sql::{Relation, Relations, foreign_tables};
use hydrofoil_storage::{NativeTable, Snapshot};

use crate::{MaterializedView, Object, Views};

/// The external catalogs.
#[async_trait]
pub trait Lakes: Send + Sync {
    /// A version no older than `arrival - staleness`; `None` takes the catalog's bound.
    async fn pin(
        &self,
        snapshot: &Snapshot,
        name: &TableName,
        arrival: Instant,
        staleness: Option<Duration>,
    ) -> Result<Arc<dyn TableVersion>>;
}

/// One statement's view of the world. The freshness check and the scans both use these pins.
pub struct Resolved {
    pub snapshot: Arc<Snapshot>,
    pub pins: Pins,
    /// No pinned version was out of date before this, unless its catalog allows staleness.
    pub(crate) arrived: DateTime<Utc>,
    /// Names in `information_schema`, which the caller supplies through [`Resolved::add_table`].
    pub system_tables: Vec<TableName>,
    /// The views in metastores that were met. They are not among the pins.
    pub foreign_views: HashMap<TableName, Arc<ForeignView>>,
    /// Every name that was met, logical views too.
    pub(crate) names: HashSet<TableName>,
    /// Tables that only a candidate view reads.
    pub(crate) pinned_for_views: HashSet<TableName>,
    tables: HashMap<TableName, Arc<dyn TableSource>>,
}

impl Views {
    /// Follows logical views to their tables, then probes all lake tables at once.
    pub async fn resolve(
        &self,
        snapshot: Arc<Snapshot>,
        mut names: Vec<TableName>,
        arrival: Instant,
        staleness: Option<Duration>,
    ) -> Result<Resolved> {
        let age = TimeDelta::from_std(arrival.elapsed().saturating_add(staleness.unwrap_or_default())).ok();
        let arrived = age.and_then(|age| Utc::now().checked_sub_signed(age)).unwrap_or(DateTime::<Utc>::MIN_UTC);
        let mut resolved = Resolved {
            snapshot,
            pins: Pins::new(),
            arrived,
            system_tables: Vec::new(),
            foreign_views: HashMap::new(),
            names: HashSet::new(),
            pinned_for_views: HashSet::new(),
            tables: HashMap::new(),
        };
        while !names.is_empty() {
            names = self.resolve_level(&mut resolved, names, arrival, staleness).await?;
        }
        Ok(resolved)
    }

    /// Returns the names that views in metastores use, which are known only once those have been probed.
    async fn resolve_level(
        &self,
        resolved: &mut Resolved,
        mut names: Vec<TableName>,
        arrival: Instant,
        staleness: Option<Duration>,
    ) -> Result<Vec<TableName>> {
        let mut in_lakes = Vec::new();
        while let Some(name) = names.pop() {
            if !resolved.names.insert(name.clone()) {
                continue;
            }
            if is_system(&name) {
                resolved.system_tables.push(name);
            } else if name.catalog != DEFAULT_CATALOG {
                in_lakes.push(name);
            } else {
                match Object::require(&resolved.snapshot, &name)?.as_ref() {
                    Object::Materialized(id) => {
                        self.pin_view(resolved, *id, &name)?;
                        let view = MaterializedView::get(&resolved.snapshot, *id)?;
                        names.extend(view.rollup.as_ref().map(|rollup| rollup.table_name.clone()));
                    }
                    Object::Table(id) => {
                        let version = self.storage.version(&resolved.snapshot, *id, &name)?;
                        resolved.add_table(name.clone(), ScanSource::table(Arc::clone(&version.info().schema)));
                        resolved.pins.insert(name, version);
                    }
                    Object::View(view) => names.extend(view.query.tables()?),
                }
            }
        }
        let probes = in_lakes.iter().map(|name| self.lakes.pin(&resolved.snapshot, name, arrival, staleness));
        let versions = try_join_all(probes).await?;
        for (name, version) in in_lakes.into_iter().zip(versions) {
            if let Some(view) = version.view() {
                names.extend(foreign_tables(view)?);
                resolved.foreign_views.insert(name, Arc::clone(view));
                continue;
            }
            resolved.add_table(name.clone(), ScanSource::table(Arc::clone(&version.info().schema)));
            resolved.pins.insert(name, version);
        }
        Ok(names)
    }

    /// SQL sees the view's visible columns only. A rollup's name stands for its query, and so is never stale.
    pub(crate) fn pin_view(&self, resolved: &mut Resolved, id: u64, name: &TableName) -> Result<()> {
        let version = self.storage.version(&resolved.snapshot, id, name)?;
        if MaterializedView::get(&resolved.snapshot, id)?.rollup.is_none() {
            let visible: Vec<usize> = (0..NativeTable::get(&resolved.snapshot, id)?.visible_count()).collect();
            let schema = Arc::new(version.info().schema.project(&visible)?);
            resolved.add_table(name.clone(), ScanSource::materialized_view(schema));
        }
        resolved.pins.insert(name.clone(), version);
        Ok(())
    }
}

impl Resolved {
    pub fn add_table(&mut self, name: TableName, source: Arc<dyn TableSource>) {
        self.tables.insert(name, source);
    }

    /// Adds the tables of `further` that are not pinned yet.
    pub(crate) fn pin_for_views(&mut self, mut further: Self) {
        for (name, version) in further.pins {
            if let (false, Some(source)) = (self.pins.contains_key(&name), further.tables.remove(&name)) {
                self.pinned_for_views.insert(name.clone());
                self.tables.insert(name.clone(), source);
                self.pins.insert(name, version);
            }
        }
    }

    pub fn version(&self, name: &TableName) -> Result<&Arc<dyn TableVersion>> {
        self.pins.get(name).ok_or_else(|| Error::internal(format!("{name} is not pinned")))
    }
}

impl Relations for Resolved {
    fn is_iceberg(&self, name: &TableName) -> bool {
        self.pins.get(name).is_some_and(|version| version.info().format == TableFormat::Iceberg)
    }

    fn relation(&self, name: &TableName) -> Result<Relation> {
        if let Some(source) = self.tables.get(name) {
            return Ok(Relation::Table(Arc::clone(source)));
        }
        if let Some(view) = self.foreign_views.get(name) {
            return Ok(Relation::ForeignView(Arc::clone(view)));
        }
        match Object::find(&self.snapshot, name)?.as_deref() {
            Some(Object::View(view)) => Ok(Relation::View(Arc::clone(&view.query))),
            Some(Object::Materialized(id))
                if let view = MaterializedView::get(&self.snapshot, *id)?
                    && view.rollup.is_some() =>
            {
                Ok(Relation::View(Arc::clone(&view.query)))
            }
            _ if is_system(name) => Err(Error::unsupported(format!("a view cannot read `{name}`; query it directly"))),
            _ => Err(Error::invalid(format!("it reads `{name}`, which the statement does not"))),
        }
    }
}

fn is_system(name: &TableName) -> bool {
    name.database.eq_ignore_ascii_case("information_schema")
}
