//! Writes views for queries, and watches what views are worth.
//!
//! `ACCELERATE` and the recommendations are one procedure, over one query or over the history: outline each query,
//! keep the designs that the matcher accepts, sample their joins for sizes, and merge the designs that can share a view.

mod accelerate;
mod automatic;
mod check;
mod comparison;
mod design;
mod history;
mod needs;
mod proposals;
mod provisional;
mod recommend;
mod sample;
mod trial;
mod usage;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use futures::TryStreamExt;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, TableName, Variables};
use hydrofoil_engine::BatchStream;
use hydrofoil_sql::{Statement, StoredQuery, lex};
use tokio::sync::Semaphore;

pub use self::accelerate::Accelerated;
pub use self::proposals::Proposal;
pub use self::recommend::{Advice, UnusedView};
pub use self::usage::{Usage, Watch};
use crate::{MaterializedView, Resolved, Views, bind_stored};

/// Holds the views for which no other database is given.
const DATABASE: &str = "accelerated";

pub(crate) struct Advisor {
    history: history::History,
    usage: usage::Ledger,
    /// One consistency check runs at a time, and none waits.
    check_slot: Arc<Semaphore>,
}

impl Default for Advisor {
    fn default() -> Self {
        Self { history: Default::default(), usage: Default::default(), check_slot: Arc::new(Semaphore::new(1)) }
    }
}

impl Views {
    /// No view answers it. `resolved` must outlive the stream.
    async fn run_on_tables(&self, query: &StoredQuery, resolved: &Resolved) -> Result<BatchStream> {
        self.engine.plan(&bind_stored(query, resolved)?.plan, &resolved.pins, &[]).await?.execute()
    }

    async fn first_rows(&self, query: &StoredQuery, resolved: &Resolved) -> Result<Option<RecordBatch>> {
        let batches = self.run_on_tables(query, resolved).await?;
        batches.try_filter(|batch| std::future::ready(batch.num_rows() > 0)).try_next().await
    }
}

fn view_name(database: &str, name: &str) -> TableName {
    TableName::new(DEFAULT_CATALOG, database, name)
}

/// The view that one of the advisor's statements makes. `query` is the statement's own.
fn declared(name: &TableName, statement: &str, query: StoredQuery, creator: &str) -> Result<MaterializedView> {
    match lex(statement, &query.variables()?)?.parse()? {
        Statement::CreateMaterializedView(create) => Ok(MaterializedView::new(name, *create, query, creator)),
        _ => Err(Error::internal("a proposal is not a CREATE MATERIALIZED VIEW")),
    }
}

/// `text` is written for the `sql_mode` of `written_for`, and takes its scope and time zone from `like`.
fn query_like(like: &StoredQuery, written_for: &Variables, text: String) -> StoredQuery {
    StoredQuery { text, sql_mode: written_for.text("sql_mode").to_owned(), column_names: Vec::new(), ..like.clone() }
}
