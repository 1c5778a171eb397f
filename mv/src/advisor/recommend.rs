//! `SHOW MATERIALIZED VIEW RECOMMENDATIONS`: the views that the history calls for, and those that nothing uses.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use hydrofoil_conf::{Result, TableName, Variables};
use hydrofoil_sql::{StoredQuery, bind};
use hydrofoil_storage::Snapshot;

use super::DATABASE;
use super::design::quoted_name;
use super::needs::Demand;
use super::proposals::Proposal;
use crate::definition::in_context_of;
use crate::{Database, MaterializedView, Object, Views};

const MAX_DEMANDS: usize = 200;
/// A query that ran once may never run again.
const MIN_RUNS: u64 = 2;

pub struct Advice {
    /// Those that save the most for their size come first.
    pub create: Vec<Proposal>,
    pub drop: Vec<UnusedView>,
}

pub struct UnusedView {
    pub view: Arc<MaterializedView>,
    pub statement: String,
    pub rows: u64,
    pub bytes: u64,
}

impl Views {
    /// The statements are for a session with `variables`, and for the queries in its dialect. A view that has been idle for `retire_after` is to go.
    pub async fn recommend(&self, variables: &Variables, retire_after: Duration) -> Result<Advice> {
        let create = self.wanted(self.advisor.history.demands(Duration::MAX), variables, "").await?;
        Ok(Advice { create, drop: self.unused(retire_after)? })
    }

    pub(super) async fn wanted(
        &self,
        demands: Vec<Demand>,
        variables: &Variables,
        prefix: &str,
    ) -> Result<Vec<Proposal>> {
        let mut open = Vec::new();
        for demand in
            demands.into_iter().filter(|demand| demand.template.dialect == variables.dialect()).take(MAX_DEMANDS)
        {
            // A query fails here if one of its tables has gone since.
            if let Ok(false) = self.is_served(&demand.examples[demand.examples.len() - 1]).await {
                open.push(demand);
            }
        }
        let proposals = self.propose(&open, variables, (DATABASE, prefix)).await;
        let (snapshot, mut views) = (self.storage.metadata().snapshot(), proposals.views);
        views.retain(|view| view.runs >= MIN_RUNS && matches!(Object::find(&snapshot, &view.name), Ok(None)));
        sort_by_worth(&mut views);
        Ok(views)
    }

    async fn is_served(&self, query: &StoredQuery) -> Result<bool> {
        let mut resolved = self.resolve_now(query).await?;
        let plan = in_context_of(query, |context| bind(&query.parse()?, context, &resolved))?.plan;
        Ok(!self.select(plan, &[], &mut resolved, &query.variables()?).await?.used.is_empty())
    }

    /// The views that no query has used within `age`, and that no other view reads.
    pub(super) fn unused(&self, age: Duration) -> Result<Vec<UnusedView>> {
        let snapshot = self.storage.metadata().snapshot();
        let (inputs, mut unused) = (inputs_of_views(&snapshot)?, Vec::new());
        for view in MaterializedView::all(&snapshot)? {
            let is_used = self.usage_of(&view).last_used.is_some_and(|used| is_within(used, age));
            if !is_used && !inputs.contains(&view.name) {
                let (rows, bytes) = view.size(&snapshot)?;
                let statement = format!("DROP MATERIALIZED VIEW {}", quoted_name(&view.name));
                unused.push(UnusedView { view, statement, rows, bytes });
            }
        }
        Ok(unused)
    }
}

pub(super) fn sort_by_worth(views: &mut [Proposal]) {
    let worth = |view: &Proposal| view.benefit.as_secs_f64() / view.bytes as f64;
    views.sort_by(|left, right| worth(right).total_cmp(&worth(left)));
}

pub(super) fn is_within(time: DateTime<Utc>, age: Duration) -> bool {
    (Utc::now() - time).to_std().unwrap_or_default() < age
}

pub(super) fn inputs_of_views(snapshot: &Snapshot) -> Result<HashSet<TableName>> {
    let mut inputs = HashSet::new();
    for database in Database::names(snapshot)? {
        for (_, object) in Object::list(snapshot, &database)? {
            inputs.extend(match object.as_ref() {
                Object::Table(_) => Vec::new(),
                Object::View(view) => view.query.tables()?,
                Object::Materialized(id) => MaterializedView::get(snapshot, *id)?.query.tables()?,
            });
        }
    }
    Ok(inputs)
}
