//! Lets a stale view answer a query exactly: the query reads the version that a refresh would commit.
//!
//! That version is a draft on disk, so it is scanned, indexed and cached like a stored one. It is computed once for
//! each pair of the view's version and its tables', and each view keeps only its latest.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use hydrofoil_catalog::{TableVersion, VersionId};
use hydrofoil_conf::{Result, TableName};
use hydrofoil_storage::NativeTable;
use tokio::sync::OnceCell;

use crate::choice::{Choice, Method};
use crate::definition::Definition;
use crate::job::Job;
use crate::{MaterializedView, RefreshRequest, Resolved, UsedView, Views};

/// Catching up serves later queries too, so it may cost as much as this many runs of the query on the base tables.
const QUERIES_WORTH: f64 = 4.0;
/// Up to this cost in rows, weighing it against the query would take about as long.
const NEGLIGIBLE_COST: f64 = 100_000.0;

pub(crate) struct CatchUp {
    own_version: u64,
    versions: Vec<(TableName, VersionId)>,
    /// `None` if nothing is cheaper than computing the whole view.
    cost: OnceCell<Option<f64>>,
    /// `None` if computing it failed.
    rows: OnceCell<Option<Arc<dyn TableVersion>>>,
}

impl Views {
    /// `None` if the query should read the base tables.
    pub(crate) async fn catch_up(
        &self,
        view: &MaterializedView,
        definition: &Definition,
        (query, arguments): (&LogicalPlan, &[ScalarValue]),
        resolved: &Resolved,
    ) -> Result<Option<UsedView>> {
        // A statement that also reads the view by name needs its stored rows.
        if !definition.is_repeatable || view.rollup.is_none() && resolved.names.contains(&view.name) {
            return Ok(None);
        }
        let state = CatchUp::latest(view, definition, resolved).await?;
        let prepare = || async {
            let job = Job::new(view, resolved, definition, &RefreshRequest::changed()).await?;
            let mut choice = self.choose(&job).await?;
            choice.methods.retain(|(method, _)| !matches!(method, Method::Full));
            Result::<(Job, Choice)>::Ok((job, choice))
        };
        if !state.rows.initialized() {
            let cost = || async { prepare().await.map(|(_, choice)| choice.methods.first().map(|(_, cost)| *cost)) };
            let Some(cost) = *state.cost.get_or_try_init(cost).await? else { return Ok(None) };
            if cost > NEGLIGIBLE_COST {
                let query_rows = self.engine.plan(query, &resolved.pins, arguments).await?.rows_to_read();
                if cost > QUERIES_WORTH * query_rows as f64 {
                    return Ok(None);
                }
            }
        }
        let compute = || async {
            let (job, mut choice) = prepare().await?;
            let computed = self.compute(&job, &mut choice).await;
            let computed = computed.inspect_err(|error| tracing::info!("`{}` stays stale: {error}", view.name));
            computed.ok().map(|(_, draft)| draft.into_version(&view.name)).transpose()
        };
        Ok(state.rows.get_or_try_init(compute).await?.as_ref().map(|rows| UsedView {
            versions: state.versions.clone(),
            trusted_until: None,
            is_fresh: true,
            caught_up: Some((view.name.clone(), Arc::clone(rows))),
        }))
    }

    /// Lets its files go.
    pub(crate) fn forget_catch_up(&self, id: u64) {
        if let Some(definition) = self.definitions.lock().get(&id) {
            definition.catch_up.lock().take();
        }
    }
}

impl CatchUp {
    async fn latest(view: &MaterializedView, definition: &Definition, resolved: &Resolved) -> Result<Arc<Self>> {
        let own_version = NativeTable::get(&resolved.snapshot, view.id)?.version;
        let versions = definition.versions(resolved).await?;
        let mut latest = definition.catch_up.lock();
        latest.take_if(|latest| latest.own_version != own_version || latest.versions != versions);
        let new = || Arc::new(Self { own_version, versions, cost: OnceCell::new(), rows: OnceCell::new() });
        Ok(Arc::clone(latest.get_or_insert_with(new)))
    }
}
