//! Follows the recommendations by itself, within a storage budget. It drops only views that it made.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hydrofoil_conf::{AdvisorConfig, Dialect, Error, Result, TableName, TimeZone, Variables};

use super::DATABASE;
use super::provisional::Provisional;
use super::recommend::{inputs_of_views, is_within, sort_by_worth};
use crate::{MaterializedView, Views};

/// No statement can give a view this creator.
const CREATOR: &str = "(advisor)";
const PREFIX: &str = "auto_";

struct Manager {
    views: Arc<Views>,
    budget: u64,
    retire_after: Duration,
    variables: Variables,
    /// When each view last failed to build or to fit.
    rejected: HashMap<TableName, Instant>,
    /// How often the runs without a view had doubled, and the bytes in use, when it last looked for new views.
    last_weighed: (u32, u64),
}

impl Views {
    /// Until [`Views::stop`]. With a budget of 0 it does nothing.
    pub async fn follow_advice(self: Arc<Self>, config: AdvisorConfig, zone: TimeZone) {
        let (stopping, _awaited_at_close) = (self.runs.stopping.clone(), self.runs.tasks.token());
        let mut manager = Manager {
            views: self,
            budget: config.storage_budget.as_u64(),
            retire_after: config.retire_after,
            variables: Variables::new(zone),
            rejected: HashMap::new(),
            last_weighed: (0, 0),
        };
        let rounds = async {
            loop {
                tokio::time::sleep(config.interval).await;
                if let Err(error) = manager.round().await {
                    tracing::warn!("the advisor cannot manage its views: {error}");
                }
            }
        };
        if config.storage_budget.as_u64() > 0 {
            stopping.run_until_cancelled(rounds).await;
        }
    }
}

/// A view that was renamed belongs to whoever renamed it.
fn is_own(view: &MaterializedView) -> bool {
    view.creator == CREATOR && view.name.database == DATABASE && view.name.table.starts_with(PREFIX)
}

impl Manager {
    async fn round(&mut self) -> Result<()> {
        let mut used = self.retire().await?;
        let demands = self.views.advisor.history.demands(self.retire_after);
        // Weighing reads the tables, and would go on for ever for a query that no view can help.
        let doublings = demands.iter().map(|demand| demand.runs.ilog2() + 1).sum();
        if self.last_weighed == (doublings, used) {
            return Ok(());
        }
        self.rejected.retain(|_, when| when.elapsed() < self.retire_after);
        let (of_trino, others) = demands.into_iter().partition(|demand| demand.template.dialect == Dialect::Trino);
        let mut in_trino = self.variables.clone();
        in_trino.set("sql_dialect", Some("trino"))?;
        let mut wanted = self.views.wanted(others, &self.variables, PREFIX).await?;
        wanted.extend(self.views.wanted(of_trino, &in_trino, PREFIX).await?);
        sort_by_worth(&mut wanted);
        for mut view in wanted {
            if used + view.bytes > self.budget || self.rejected.contains_key(&view.name) {
                continue;
            }
            let mut provisional = Provisional::new(&self.views);
            let built =
                provisional.build(&mut view, CREATOR).await.and_then(|()| match used + view.bytes <= self.budget {
                    true => Ok(()),
                    false => Err(Error::invalid("it does not fit; raise storage_budget in the config file")),
                });
            match provisional.keep_if(built).await {
                Ok(()) => {
                    tracing::info!("the advisor created `{}`", view.name);
                    used += view.bytes;
                }
                Err(error) => {
                    tracing::warn!("the advisor gave up `{}`: {error}", view.name);
                    self.rejected.insert(view.name, Instant::now());
                }
            }
        }
        self.last_weighed = (doublings, used);
        Ok(())
    }

    /// Drops its idle views, and then those that save the least for their size until the rest fit. Returns their bytes.
    async fn retire(&mut self) -> Result<u64> {
        let snapshot = self.views.storage.metadata().snapshot();
        let (unused, inputs) = (self.views.unused(self.retire_after)?, inputs_of_views(&snapshot)?);
        let mut own = Vec::new();
        for view in MaterializedView::all(&snapshot)?.into_iter().filter(|view| is_own(view)) {
            let is_idle = !is_within(view.scheduled_since, self.retire_after)
                && unused.iter().any(|unused| unused.view.id == view.id);
            let (_, bytes) = view.size(&snapshot)?;
            let worth = self.views.usage_of(&view).seconds_saved() / bytes.max(1) as f64;
            own.push((is_idle, worth, bytes, view));
        }
        own.sort_by(|left, right| right.0.cmp(&left.0).then(left.1.total_cmp(&right.1)));
        let mut used = own.iter().map(|(_, _, bytes, _)| bytes).sum();
        for (is_idle, _, bytes, view) in own {
            if (is_idle || used > self.budget) && !inputs.contains(&view.name) {
                self.views.discard(&[view.id], None).await?;
                tracing::info!("the advisor dropped `{}`", view.name);
                self.rejected.extend((!is_idle).then(|| (view.name.clone(), Instant::now())));
                used -= bytes;
            }
        }
        Ok(used)
    }
}
