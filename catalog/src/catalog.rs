//! An external catalog: a metastore, the stores that its tables are in, and the versions last seen.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hydrofoil_cache::ByteCache;
use hydrofoil_conf::{ErrorKind, Properties, PropertyReader, Result, TableName};

use crate::freshness::Tracker;
use crate::lake_table::{Lake, LakeTable};
use crate::metastore::{Directory, Glue, HiveMetastore, IcebergRest, Metastore, Registration};
use crate::mysql::MysqlServer;
use crate::store::Stores;
use crate::{TableFormat, TableVersion};

const MOST_TRACKED_TABLES: usize = 4096;
/// What Spark, Trino and Athena call their metastore.
const USUAL_NAMES_IN_VIEWS: &str = "spark_catalog,hive,awsdatacatalog";

/// Makes StarRocks use the `aws.` properties, which always apply here.
const AWS_CLIENT_FACTORY: &str = "com.starrocks.connector.iceberg.IcebergAwsClientFactory";

/// A property whose name ends in one of these is never shown.
const SECRET_ENDINGS: [&str; 8] =
    ["key", "key_id", "key-id", "token", "secret", "password", "credential", "external_id"];

/// StarRocks' settings for caches that serve old metadata. Here only `metadata_staleness` allows that.
const CACHE_FLAGS: [&str; 4] =
    ["enable_metastore_cache", "enable_remote_file_cache", "enable_cache_list_names", "enable_iceberg_metadata_cache"];
const CACHE_PERIODS: [&str; 5] = [
    "metastore_cache_refresh_interval_sec",
    "metastore_cache_ttl_sec",
    "remote_file_cache_refresh_interval_sec",
    "remote_file_cache_ttl_sec",
    "iceberg_meta_cache_ttl_sec",
];

pub enum Presence {
    Absent,
    Table,
    View,
    /// Only the database's listing can tell.
    Unsettled,
}

pub struct Catalog {
    name: String,
    type_name: &'static str,
    shown_properties: Properties,
    staleness: Duration,
    lake: Arc<Lake>,
    trackers: quick_cache::sync::Cache<(String, String), Arc<Tracker>>,
}

impl Catalog {
    /// Validates the properties. It does no I/O, so a restart never waits for a metastore.
    pub fn new(name: &str, properties: &Properties, cache: Arc<ByteCache>) -> Result<Self> {
        Self::from_properties(name, properties, cache).map_err(|error| error.context(format_args!("catalog `{name}`")))
    }

    /// Succeeds if the metastore or warehouse answers, with these credentials.
    pub async fn check(&self) -> Result<()> {
        self.databases().await.map(drop)
    }

    pub fn type_name(&self) -> &'static str {
        self.type_name
    }

    /// The properties as given, with secrets masked.
    pub fn shown_properties(&self) -> Properties {
        self.shown_properties.clone()
    }

    pub async fn databases(&self) -> Result<Vec<String>> {
        let databases = self.lake.metastore.databases().await;
        databases.map(sorted).map_err(|error| error.context(format_args!("catalog `{}`", self.name)))
    }

    pub async fn tables(&self, database: &str) -> Result<Vec<String>> {
        self.lake.tables(&self.name, database).await.map(sorted)
    }

    /// Those of [`Self::tables`] that are views.
    pub async fn views(&self, database: &str) -> Result<Vec<String>> {
        let views = self.lake.metastore.views(database).await;
        views.map(sorted).map_err(|error| error.context(format_args!("catalog `{}`", self.name)))
    }

    /// Asks about one name, without listing its database or opening its files.
    pub async fn look_up(&self, database: &str, table: &str) -> Result<Presence> {
        match self.lake.metastore.table(database, table).await {
            Ok(None) => Ok(Presence::Absent),
            Ok(Some(Registration::View(_))) => Ok(Presence::View),
            Ok(Some(Registration::Folders(_) | Registration::Mysql(_))) => Ok(Presence::Unsettled),
            Ok(Some(_)) => Ok(Presence::Table),
            Err(error) if matches!(error.kind, ErrorKind::External | ErrorKind::TimedOut) => {
                Err(error.context(format_args!("catalog `{}`", self.name)))
            }
            // It is of a kind that no format reads.
            Err(_) => Ok(Presence::Unsettled),
        }
    }

    /// A version no older than `arrival - staleness`. `None` takes the catalog's `metadata_staleness`.
    pub async fn pin(
        &self,
        database: &str,
        table: &str,
        arrival: Instant,
        staleness: Option<Duration>,
    ) -> Result<Arc<dyn TableVersion>> {
        let key = (database.to_owned(), table.to_owned());
        let tracker = self.trackers.get_or_insert_with(&key, || -> Result<_> {
            let table = LakeTable::new(TableName::new(&self.name, database, table), self.lake.clone());
            Ok(Tracker::new(Box::new(table)))
        })?;
        let version = tracker.pin(arrival, staleness.unwrap_or(self.staleness)).await;
        if version
            .as_ref()
            .is_err_and(|error| matches!(error.kind, ErrorKind::UnknownTable | ErrorKind::UnknownDatabase))
        {
            self.trackers.remove(&key);
        }
        version
    }

    /// Drops what is remembered of a table, so that the next statement probes it whatever staleness it allows.
    pub fn forget(&self, database: &str, table: &str) {
        // A metastore knows one table by names in any letter case.
        self.trackers.retain(|key, _| !(key.0.eq_ignore_ascii_case(database) && key.1.eq_ignore_ascii_case(table)));
    }

    fn from_properties(name: &str, properties: &Properties, cache: Arc<ByteCache>) -> Result<Self> {
        let mut reader = PropertyReader::new(properties);
        reader.required("type", "unified")?;
        let (type_name, only_format, metastore_key) =
            match reader.choice("type", &["hive", "iceberg", "deltalake", "hudi", "unified", "jdbc"])? {
                Some("jdbc") => return Self::of_mysql(name, properties, reader),
                Some("hive") => ("Hive", Some(TableFormat::Hive), "hive.metastore.type"),
                Some("iceberg") => ("Iceberg", Some(TableFormat::Iceberg), "iceberg.catalog.type"),
                Some("deltalake") => ("Deltalake", Some(TableFormat::Delta), "hive.metastore.type"),
                Some("hudi") => ("Hudi", Some(TableFormat::Hudi), "hive.metastore.type"),
                _ => ("Unified", None, "unified.metastore.type"),
            };
        let cache = if reader.flag("datacache.enable")?.unwrap_or(true) { cache } else { ByteCache::off() };
        let stores = Arc::new(Stores::from_properties(&mut reader, cache)?);
        let kinds: &[_] = match only_format {
            Some(TableFormat::Iceberg) => &["hive", "glue", "rest", "directory"],
            _ => &["hive", "glue", "directory"],
        };
        let metastore: Arc<dyn Metastore> = match reader.choice(metastore_key, kinds)? {
            Some("directory") => Arc::new(Directory::from_properties(&mut reader, stores.clone())?),
            Some("glue") => Arc::new(Glue::from_properties(&mut reader)?),
            Some("rest") => Arc::new(IcebergRest::from_properties(&mut reader, stores.clone())?),
            _ => Arc::new(HiveMetastore::from_properties(&mut reader).map_err(|mut error| {
                if properties.contains_key("warehouse") {
                    error.message += &format!(", or for a warehouse add \"{metastore_key}\" = \"directory\"");
                }
                error
            })?),
        };
        let lists_recursively = reader.flag("enable_recursive_listing")?.unwrap_or(true);
        let names_in_views = reader.text("catalog_names_in_views").unwrap_or(USUAL_NAMES_IN_VIEWS);
        let names_in_views = names_in_views.split(',').map(|name| name.trim().to_lowercase()).collect();
        let staleness = reader.duration("metadata_staleness")?.unwrap_or_default();
        reader.parsed("client.factory", AWS_CLIENT_FACTORY, |class| (class == AWS_CLIENT_FACTORY).then_some(()))?;
        CACHE_FLAGS.into_iter().try_for_each(|key| reader.flag(key).map(drop))?;
        CACHE_PERIODS.into_iter().try_for_each(|key| reader.duration(key).map(drop))?;
        reader.finish()?;
        let shown_properties = masked(properties);
        Ok(Self {
            name: name.to_owned(),
            type_name,
            shown_properties,
            staleness,
            lake: Arc::new(Lake { metastore, stores, only_format, lists_recursively, names_in_views }),
            trackers: quick_cache::sync::Cache::new(MOST_TRACKED_TABLES),
        })
    }

    fn of_mysql(name: &str, properties: &Properties, mut reader: PropertyReader) -> Result<Self> {
        let metastore = Arc::new(MysqlServer::from_properties(&mut reader)?);
        reader.finish()?;
        let shown_properties = masked(properties);
        // No table of it names a file.
        let stores = Arc::new(Stores::from_properties(&mut PropertyReader::new(&Properties::new()), ByteCache::off())?);
        let lake = Lake { metastore, stores, only_format: None, lists_recursively: false, names_in_views: Vec::new() };
        Ok(Self {
            name: name.to_owned(),
            type_name: "Jdbc",
            shown_properties,
            staleness: Duration::ZERO,
            lake: Arc::new(lake),
            trackers: quick_cache::sync::Cache::new(MOST_TRACKED_TABLES),
        })
    }
}

impl std::fmt::Debug for Catalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Catalog").field("name", &self.name).field("properties", &self.shown_properties).finish()
    }
}

/// With asterisks for secrets.
pub fn masked(properties: &Properties) -> Properties {
    let mut shown_properties = properties.clone();
    for (key, value) in &mut shown_properties {
        if SECRET_ENDINGS.iter().any(|ending| key.ends_with(ending)) {
            "******".clone_into(value);
        }
    }
    shown_properties
}

fn sorted(mut names: Vec<String>) -> Vec<String> {
    names.sort_unstable();
    names.dedup();
    names
}
