//! One probe: from a table's name to its current version, whatever its format is today.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hydrofoil_conf::{Error, ErrorKind, Result, TableName, did_you_mean};
use parking_lot::Mutex;

use crate::format::{Context, Loaded, Source};
use crate::freshness::TrackedTable;
use crate::metastore::{Metastore, Registration};
use crate::store::{Stamps, Stores, Survey};
use crate::{Table, TableFormat, TableVersion};

/// Some writers fill a local file under its final name, so a probe can meet it half written.
const PAUSES_FOR_A_WRITER: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(60)];

/// What the tables of one catalog share.
#[derive(Debug, Clone)]
pub struct Lake {
    pub metastore: Arc<dyn Metastore>,
    pub stores: Arc<Stores>,
    pub only_format: Option<TableFormat>,
    pub lists_recursively: bool,
    /// What other engines call this catalog, in lower case.
    pub names_in_views: Vec<String>,
}

pub struct LakeTable {
    context: Context,
    last: Mutex<Option<Arc<Probed>>>,
}

struct Probed {
    registration: Registration,
    source: Source,
    stamps: Option<Stamps>,
    loaded: Loaded,
}

impl Lake {
    pub async fn tables(&self, catalog: &str, database: &str) -> Result<Vec<String>> {
        let in_catalog = |error: Error| error.context(format_args!("catalog `{catalog}`"));
        if let Some(tables) = self.metastore.tables(database).await.map_err(in_catalog)? {
            return Ok(tables);
        }
        let advice = did_you_mean(database, self.metastore.databases().await.map_err(in_catalog)?);
        Err(unknown(ErrorKind::UnknownDatabase, format!("database `{catalog}.{database}`"), &advice, "SHOW DATABASES"))
    }
}

impl LakeTable {
    pub fn new(name: TableName, lake: Arc<Lake>) -> Self {
        Self { context: Context { name, lake }, last: Mutex::default() }
    }

    /// `None` if the table does not exist.
    async fn probe(&self) -> Result<Option<Arc<Probed>>> {
        let Context { name, lake } = &self.context;
        let Some(registration) = lake.metastore.table(&name.database, &name.table).await? else { return Ok(None) };
        let last = self.last.lock().clone();
        if let Some(last) = &last
            && last.registration == registration
            && let Some(stamps) = &last.stamps
            && stamps.hold().await
        {
            return Ok(Some(last.clone()));
        }
        let mut pauses = PAUSES_FOR_A_WRITER.into_iter();
        loop {
            let mut survey = Survey::new(lake.stores.clone());
            // Boxed, to keep the future of the common probe small.
            let found = Box::pin(self.find_and_load(&registration, last.as_deref(), &mut survey)).await;
            let may_be_unfinished =
                found.as_ref().is_err_and(|error| error.kind == ErrorKind::External) && survey.saw_recent_change();
            if may_be_unfinished && let Some(pause) = pauses.next() {
                tokio::time::sleep(pause).await;
                continue;
            }
            let stamps = survey.into_stamps();
            return Ok(found?.map(|(source, loaded)| Arc::new(Probed { registration, source, stamps, loaded })));
        }
    }

    async fn find_and_load(
        &self,
        registration: &Registration,
        last: Option<&Probed>,
        survey: &mut Survey,
    ) -> Result<Option<(Source, Loaded)>> {
        let last_source = last.map(|last| &last.source);
        let Some(source) = Source::find(&self.context, registration, last_source, survey).await? else {
            return Ok(None);
        };
        let format = source.format();
        if let Some(only) = self.context.lake.only_format.filter(|only| *only != format) {
            return Err(Error::unsupported(format!(
                "its format is {format:?}, and this catalog reads only {only:?} tables; \
                 use a catalog with \"type\" = \"unified\""
            )));
        }
        let loaded = match last {
            Some(last) if source.is_same_version_as(&last.source) => last.loaded.clone(),
            _ => source.load(&self.context, last.map(|last| &last.loaded)).await?,
        };
        Ok(Some((source, loaded)))
    }

    async fn current(&self) -> Result<Loaded> {
        let Context { name, lake } = &self.context;
        let probed = self.probe().await.map_err(|error| self.context.blame(error))?;
        self.last.lock().clone_from(&probed);
        if let Some(probed) = probed {
            return Ok(probed.loaded.clone());
        }
        let tables = lake.tables(&name.catalog, &name.database).await?;
        if tables.contains(&name.table) {
            return Err(self.context.blame(Error::external("it was being created; run the statement again")));
        }
        Err(unknown(
            ErrorKind::UnknownTable,
            format!("table `{name}`"),
            &did_you_mean(&name.table, tables),
            "SHOW TABLES",
        ))
    }
}

#[async_trait]
impl Table for LakeTable {
    async fn current_version(&self) -> Result<Arc<dyn TableVersion>> {
        Ok(self.current().await?.version())
    }
}

#[async_trait]
impl TrackedTable for LakeTable {
    fn unchanged_version(&self) -> Option<Arc<dyn TableVersion>> {
        let last = self.last.lock().clone()?;
        let is_unchanged = matches!(last.registration, Registration::Folders(_))
            && last.stamps.as_ref().is_some_and(|stamps| stamps.are_few() && stamps.hold_now());
        is_unchanged.then(|| last.loaded.version())
    }

    async fn prefetched_version(&self) -> Result<Arc<dyn TableVersion>> {
        let current = self.current().await?;
        current.prefetch().await;
        Ok(current.version())
    }
}

impl std::fmt::Debug for LakeTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "LakeTable({})", self.context.name)
    }
}

fn unknown(kind: ErrorKind, object: String, suggestion: &str, listing: &str) -> Error {
    let advice = if suggestion.is_empty() { &format!("; {listing} lists them") } else { suggestion };
    Error::new(kind, format!("unknown {object}{advice}"))
}
