//! The external catalogs: their stored definitions, and one live client for each.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use hydrofoil_cache::ByteCache;
use hydrofoil_catalog::{Catalog, TableVersion};
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Properties, Result, TableName, did_you_mean};
use hydrofoil_mv::{Lakes, check_name};
use hydrofoil_storage::{Metadata, Record, Snapshot, Transaction};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

/// Keyed by the catalog's name.
#[derive(Serialize, Deserialize)]
pub(crate) struct CatalogDefinition {
    pub comment: Option<String>,
    properties: Properties,
}

impl Record for CatalogDefinition {
    const KIND: &'static str = "catalog";
}

pub(crate) struct Catalogs {
    bytes: Arc<ByteCache>,
    clients: RwLock<HashMap<String, Client>>,
}

/// With the revision of the definition that it was made from.
type Client = (Option<i64>, Arc<Catalog>);

impl Catalogs {
    pub fn new(bytes: Arc<ByteCache>) -> Self {
        Self { bytes, clients: RwLock::default() }
    }

    pub fn byte_cache(&self) -> Arc<ByteCache> {
        Arc::clone(&self.bytes)
    }

    pub fn get(&self, snapshot: &Snapshot, name: &str) -> Result<Arc<Catalog>> {
        let revision = snapshot.revision_of::<CatalogDefinition>(name);
        if let Some((_, client)) = self.clients.read().get(name).filter(|(made_from, _)| *made_from == revision) {
            return Ok(Arc::clone(client));
        }
        let client = Arc::new(Catalog::new(name, &definition(snapshot, name)?.properties, Arc::clone(&self.bytes))?);
        self.clients.write().insert(name.to_owned(), (revision, Arc::clone(&client)));
        Ok(client)
    }

    /// A catalog that cannot be reached with these properties is not stored.
    pub async fn create(
        &self,
        metadata: &Arc<Metadata>,
        name: &str,
        if_not_exists: bool,
        comment: Option<String>,
        mut properties: Properties,
    ) -> Result<()> {
        check_name(name)?;
        let is_free = |snapshot: &Snapshot| match name == DEFAULT_CATALOG
            || snapshot.revision_of::<CatalogDefinition>(name).is_some()
        {
            true if !if_not_exists => Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("catalog `{name}` already exists; drop it first, or add IF NOT EXISTS"),
            )),
            exists => Ok(!exists),
        };
        if !is_free(&metadata.snapshot())? {
            return Ok(());
        }
        // A relative path would mean another folder when the server is next started from elsewhere.
        if let Some(warehouse) = properties.get_mut("warehouse").filter(|location| !location.contains(':'))
            && let Ok(absolute) = std::path::absolute(&*warehouse)
        {
            *warehouse = absolute.display().to_string();
        }
        Catalog::new(name, &properties, Arc::clone(&self.bytes))?.check().await?;

        let definition = CatalogDefinition { comment, properties };
        let create = |transaction: &mut Transaction| match is_free(&transaction.snapshot())? {
            true => transaction.put(name, &definition),
            false => Ok(()),
        };
        metadata.update(create).await
    }

    /// Probes at once, so that a table that is gone or cannot be read is an error.
    pub async fn refresh_table(&self, snapshot: &Snapshot, name: &TableName) -> Result<()> {
        if name.catalog == DEFAULT_CATALOG {
            return Err(Error::invalid(format!(
                "`{name}` is not in an external catalog; for a view, use REFRESH MATERIALIZED VIEW"
            )));
        }
        let catalog = self.get(snapshot, &name.catalog)?;
        catalog.forget(&name.database, &name.table);
        catalog.pin(&name.database, &name.table, Instant::now(), Some(Duration::ZERO)).await.map(drop)
    }

    pub async fn detach(&self, metadata: &Arc<Metadata>, name: &str, if_exists: bool) -> Result<()> {
        if name == DEFAULT_CATALOG {
            return Err(Error::invalid(format!("{DEFAULT_CATALOG} cannot be dropped; drop its databases instead")));
        }
        let drop = |transaction: &mut Transaction| match definition(&transaction.snapshot(), name) {
            Err(error) if if_exists && error.kind == ErrorKind::UnknownCatalog => Ok(()),
            found => found.map(|_| transaction.delete::<CatalogDefinition>(name)),
        };
        metadata.update(drop).await?;
        self.clients.write().remove(name);
        Ok(())
    }
}

#[async_trait]
impl Lakes for Catalogs {
    async fn pin(
        &self,
        snapshot: &Snapshot,
        name: &TableName,
        arrival: Instant,
        staleness: Option<Duration>,
    ) -> Result<Arc<dyn TableVersion>> {
        let (table, as_of) = name.table_and_version();
        let current = self.get(snapshot, &name.catalog)?.pin(&name.database, table, arrival, staleness).await?;
        let Some(as_of) = as_of else { return Ok(current) };
        current.past(&as_of).await.map_err(|error| error.context(format_args!("cannot read table `{name}`")))
    }
}

pub(crate) fn definition(snapshot: &Snapshot, name: &str) -> Result<Arc<CatalogDefinition>> {
    if let Some(definition) = snapshot.get(name)? {
        return Ok(definition);
    }
    let names = snapshot.list::<CatalogDefinition>("")?;
    let nearest = did_you_mean(name, names.iter().map(|(name, _)| *name).chain([DEFAULT_CATALOG]));
    let advice = if nearest.is_empty() { "; attach it with CREATE EXTERNAL CATALOG".to_owned() } else { nearest };
    Err(Error::new(ErrorKind::UnknownCatalog, format!("unknown catalog `{name}`{advice}")))
}
