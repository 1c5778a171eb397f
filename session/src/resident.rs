//! Keeps the tables that have `"in_memory" = "true"` pinned in the decoded cache, as their segments come and go.

use std::sync::Arc;
use std::time::Duration;

use hydrofoil_catalog::TableVersion;
use hydrofoil_conf::{DEFAULT_CATALOG, PropertyReader, Result, TableName};
use hydrofoil_engine::{Engine, aside};
use hydrofoil_mv::{Database, Object};
use hydrofoil_storage::{NativeTable, Storage};

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn keep_tables_in_memory(storage: Arc<Storage>, engine: Arc<Engine>) {
    let mut last_failure = None;
    loop {
        let (storage, engine) = (Arc::clone(&storage), Arc::clone(&engine));
        // In a task of its own, so that this one's timer is never polled after `aside`.
        let round = tokio::spawn(aside(async move { engine.keep_in_memory(&tables_in_memory(&storage)?).await }));
        let failure = round.await.ok().and_then(Result::err).map(|error| error.message);
        if let Some(failure) = failure.as_ref().filter(|_| failure != last_failure) {
            tracing::warn!("cannot keep a table in memory: {failure}");
        }
        last_failure = failure;
        tokio::time::sleep(INTERVAL).await;
    }
}

/// By name.
fn tables_in_memory(storage: &Storage) -> Result<Vec<Arc<dyn TableVersion>>> {
    let (snapshot, mut tables) = (storage.metadata().snapshot(), Vec::new());
    for database in Database::names(&snapshot)? {
        for (name, object) in Object::list(&snapshot, &database)? {
            if let Object::Table(id) = *object
                && PropertyReader::new(&NativeTable::get(&snapshot, id)?.properties).flag("in_memory")? == Some(true)
            {
                tables.push(storage.version(&snapshot, id, &TableName::new(DEFAULT_CATALOG, &database, name))?);
            }
        }
    }
    Ok(tables)
}
