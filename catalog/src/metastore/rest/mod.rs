//! An Iceberg REST catalog. It sends a table's metadata itself, and often the credentials to read its files with.

mod auth;
mod client;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_conf::{Error, PropertyReader, Result};
use reqwest::header::HeaderValue;

use self::client::{Client, Loading};
use super::hive::Records;
use super::{HivePartition, Metastore, Registration};
use crate::cloud::is_loopback;
use crate::store::{Grant, Location, Stores, Vending, Vendor};

const MOST_REMEMBERED_TABLES: usize = 1024;
const DEEPEST_NAMESPACE: usize = 16;
const CONCURRENT_LISTINGS: usize = 8;

pub struct IcebergRest {
    client: Arc<Client>,
    stores: Arc<Stores>,
    records: Records,
    has_nested_namespaces: bool,
    last_loads: quick_cache::sync::Cache<(String, String), LastLoad>,
}

/// A table as the catalog sent it.
pub struct ServedTable {
    /// Where the metadata is stored. It is not read from there.
    pub file: Location,
    pub metadata: Bytes,
    pub stores: Arc<Stores>,
}

#[derive(Clone)]
struct LastLoad {
    table: Arc<ServedTable>,
    etag: Option<HeaderValue>,
    vending: Arc<Vending>,
}

struct TableVendor {
    client: Arc<Client>,
    namespace: Vec<String>,
    table: String,
}

impl IcebergRest {
    pub fn from_properties(properties: &mut PropertyReader, stores: Arc<Stores>) -> Result<Self> {
        let client = Arc::new(Client::from_properties(properties)?);
        // Views are not read, so it changes nothing.
        properties.flag("iceberg.catalog.view-endpoints-supported")?;
        Ok(Self {
            records: Records::from_properties(properties, is_loopback(&client.uri))?,
            has_nested_namespaces: properties.flag("iceberg.catalog.rest.nested-namespace-enabled")?.unwrap_or(false),
            last_loads: quick_cache::sync::Cache::new(MOST_REMEMBERED_TABLES),
            client,
            stores,
        })
    }

    fn namespace(&self, database: &str) -> Vec<String> {
        match self.has_nested_namespaces {
            true => database.split('.').map(str::to_owned).collect(),
            false => vec![database.to_owned()],
        }
    }

    /// Those that have a name as a database. A server that knows no nesting may ignore `parent`.
    async fn children(&self, parent: Vec<String>) -> Result<Vec<Vec<String>>> {
        let mut children = match self.client.namespaces(&parent).await? {
            None if parent.is_empty() => {
                return Err(self.client.failure("lists no namespaces; check \"iceberg.catalog.warehouse\""));
            }
            children => children.unwrap_or_default(),
        };
        children.retain(|child| {
            child.len() == parent.len() + 1 && child.starts_with(&parent) && self.namespace(&child.join(".")) == *child
        });
        Ok(children)
    }

    fn new_access(&self, database: &str, table: &str) -> (Arc<Vending>, Arc<Stores>) {
        let (client, namespace) = (self.client.clone(), self.namespace(database));
        let rights = [&client.rights(), database, table].join("\0");
        let vendor = TableVendor { client, namespace, table: table.to_owned() };
        let vending = Arc::new(Vending::new(Box::new(vendor), rights));
        let stores = match self.client.asks_for_credentials {
            true => Arc::new(self.stores.with_vending(&vending)),
            false => self.stores.clone(),
        };
        (vending, stores)
    }
}

#[async_trait]
impl Metastore for IcebergRest {
    async fn databases(&self) -> Result<Vec<String>> {
        let (mut names, mut level) = (Vec::new(), vec![Vec::new()]);
        for _ in 0..if self.has_nested_namespaces { DEEPEST_NAMESPACE } else { 1 } {
            let listings: Vec<_> = level.into_iter().map(|parent| self.children(parent)).collect();
            level = stream::iter(listings).buffer_unordered(CONCURRENT_LISTINGS).try_concat().await?;
            names.extend(level.iter().map(|namespace| namespace.join(".")));
        }
        Ok(names)
    }

    async fn tables(&self, database: &str) -> Result<Option<Vec<String>>> {
        self.client.tables(&self.namespace(database)).await
    }

    async fn table(&self, database: &str, table: &str) -> Result<Option<Registration>> {
        let key = (database.to_owned(), table.to_owned());
        let last = self.last_loads.get(&key);
        let etag = last.as_ref().and_then(|last| last.etag.as_ref());
        let served = match self.client.load_table(&self.namespace(database), table, etag).await? {
            Loading::Absent => {
                self.last_loads.remove(&key);
                None
            }
            Loading::Unchanged => last.map(|last| last.table),
            Loading::Found { metadata_location, metadata, grant, etag } => {
                let (vending, stores) = match &last {
                    Some(last) => (last.vending.clone(), last.table.stores.clone()),
                    None => self.new_access(database, table),
                };
                vending.accept(grant);
                let (file, metadata) = (self.records.location(&metadata_location)?, String::from(metadata).into());
                let table = Arc::new(ServedTable { file, metadata, stores });
                self.last_loads.insert(key, LastLoad { table: table.clone(), etag, vending });
                Some(table)
            }
        };
        Ok(served.map(Registration::IcebergServed))
    }

    async fn partition_names(&self, _database: &str, _table: &str) -> Result<Vec<String>> {
        Err(Error::internal("a REST catalog registers no partitions"))
    }

    async fn partitions(&self, _database: &str, _table: &str, _names: &[&str]) -> Result<Vec<HivePartition>> {
        Err(Error::internal("a REST catalog registers no partitions"))
    }
}

#[async_trait]
impl Vendor for TableVendor {
    /// By loading the table, since not every server has an endpoint for credentials alone.
    async fn vend(&self) -> Result<Grant> {
        match self.client.load_table(&self.namespace, &self.table, None).await? {
            Loading::Found { grant, .. } => Ok(grant),
            Loading::Absent | Loading::Unchanged => {
                Err(self.client.failure("no longer has the table; check whether it was dropped or renamed"))
            }
        }
    }
}

impl PartialEq for ServedTable {
    fn eq(&self, other: &Self) -> bool {
        self.file == other.file && self.metadata == other.metadata
    }
}

impl Eq for ServedTable {}

impl fmt::Debug for ServedTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ServedTable({})", self.file)
    }
}

impl fmt::Debug for IcebergRest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IcebergRest({})", self.client.uri)
    }
}
