//! Chooses the views that answer a statement: those that match it and are fresh at its pinned versions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hydrofoil_catalog::{TableVersion, VersionId};
use hydrofoil_conf::{DEFAULT_CATALOG, Result, TableName, Variables};
use hydrofoil_engine::ScanSource;
use hydrofoil_rewrite::{Candidate, Guard, Refusal, normalize, rewrite};
use hydrofoil_storage::NativeTable;

use crate::definition::Definition;
use crate::sources::Sources;
use crate::{Build, MaterializedView, Resolved, ViewOptions, Views, layout};

/// A view over a view over a view.
const MAX_NESTING: usize = 3;

pub struct Selection {
    pub plan: LogicalPlan,
    pub used: Vec<UsedView>,
    /// The plan is right for any arguments for which all of these hold.
    pub guards: Vec<Guard>,
    pub verdicts: BTreeMap<TableName, Verdict>,
}

pub struct UsedView {
    /// The versions of its tables that it stands in for.
    pub versions: Vec<(TableName, VersionId)>,
    /// Until when its staleness property lets it answer whatever its tables do.
    pub trusted_until: Option<DateTime<Utc>>,
    pub is_fresh: bool,
    /// Set if it is read as a refresh would leave it, and not as it is stored.
    pub caught_up: Option<(TableName, Arc<dyn TableVersion>)>,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Verdict {
    #[error("used")]
    Used,
    #[error("{0} turns rewriting off")]
    Disabled(&'static str),
    #[error("it is inactive: {0}; use ALTER MATERIALIZED VIEW ... ACTIVE")]
    Inactive(String),
    #[error("it has never been refreshed; use REFRESH MATERIALIZED VIEW")]
    NotBuilt,
    #[error("it reads {0}, which the query does not")]
    OtherTable(TableName),
    #[error("its definition no longer binds: {0}")]
    Broken(String),
    #[error("it is stale, and cannot cheaply be brought up to date for this query; use REFRESH MATERIALIZED VIEW")]
    Stale,
    #[error(
        "it reads {0}, which has no versions to show that it is fresh; set mv_rewrite_staleness_second, and refresh it that often"
    )]
    Unversioned(TableName),
    #[error(transparent)]
    Refused(Refusal),
}

struct Offer {
    view: Arc<MaterializedView>,
    definition: Arc<Definition>,
    build: Arc<Build>,
    staleness: Duration,
    scan: LogicalPlan,
    rows: u64,
}

impl Selection {
    /// Whether the answer comes only from views that are within their own staleness bounds.
    pub fn needs_no_lake(&self) -> bool {
        let stop_at_lake = |node: &LogicalPlan| match node {
            LogicalPlan::TableScan(scan) if scan.table_name.catalog() != Some(DEFAULT_CATALOG) => {
                Ok(TreeNodeRecursion::Stop)
            }
            _ => Ok(TreeNodeRecursion::Continue),
        };
        self.used.iter().all(|view| view.trusted_until > Some(Utc::now()))
            && self.plan.apply_with_subqueries(stop_at_lake).is_ok_and(|walk| walk != TreeNodeRecursion::Stop)
    }
}

impl Views {
    /// The longest that any view may answer without a probe of its tables.
    pub fn longest_staleness(&self) -> Result<Duration> {
        const LONGEST: Duration = Duration::from_secs(365 * 86_400);
        let views = MaterializedView::all(&self.storage.metadata().snapshot())?;
        views.iter().try_fold(Duration::ZERO, |longest, view| {
            Ok(ViewOptions::new(&view.properties)?.staleness.clamp(longest, LONGEST))
        })
    }

    /// Pins the views that it uses in `resolved`.
    pub async fn select(
        &self,
        plan: LogicalPlan,
        arguments: &[ScalarValue],
        resolved: &mut Resolved,
        variables: &Variables,
    ) -> Result<Selection> {
        let mut selection = Selection { plan, used: Vec::new(), guards: Vec::new(), verdicts: BTreeMap::new() };
        let mut waiting = MaterializedView::all(&resolved.snapshot)?;
        for _ in 0..MAX_NESTING {
            let mut offers = Vec::new();
            for view in std::mem::take(&mut waiting) {
                match self.offer(&view, resolved, variables)? {
                    Ok(offer) => offers.push(offer),
                    Err(verdict) => {
                        // The table may be a view that this round is about to use.
                        let is_nested =
                            matches!(&verdict, Verdict::OtherTable(table) if table.catalog == DEFAULT_CATALOG);
                        selection.verdicts.insert(view.name.clone(), verdict);
                        waiting.extend(is_nested.then_some(view));
                    }
                }
            }
            offers.sort_by_key(|offer| offer.rows);
            if !self.use_best(offers, arguments, resolved, variables, &mut selection).await? {
                break;
            }
        }
        Ok(selection)
    }

    /// Matching comes first, since the freshness of a Hive table costs a listing of all its partitions.
    async fn use_best(
        &self,
        mut offers: Vec<Offer>,
        arguments: &[ScalarValue],
        resolved: &mut Resolved,
        variables: &Variables,
        selection: &mut Selection,
    ) -> Result<bool> {
        if offers.is_empty() {
            return Ok(false);
        }
        let query = normalize(selection.plan.clone())?;
        'matching: loop {
            let candidates = offers.iter().filter_map(|offer| {
                Some(Candidate { shape: offer.definition.shape.as_ref().ok()?, scan: &offer.scan })
            });
            let rewritten = rewrite(query.clone(), &candidates.collect::<Vec<_>>(), arguments)?;
            let mut used = Vec::new();
            for (position, outcome) in rewritten.outcomes.into_iter().enumerate() {
                let offer = &offers[position];
                let verdict = match outcome {
                    Err(refusal) => Verdict::Refused(refusal),
                    Ok(()) => match self.usage(offer, (&query, arguments), resolved, variables).await? {
                        Some(usage) => {
                            used.push((Arc::clone(&offer.view), usage));
                            Verdict::Used
                        }
                        None => {
                            selection.verdicts.insert(offers.remove(position).view.name.clone(), Verdict::Stale);
                            continue 'matching;
                        }
                    },
                };
                selection.verdicts.insert(offer.view.name.clone(), verdict);
            }
            if used.is_empty() {
                return Ok(false);
            }
            for (view, usage) in used {
                self.pin_view(resolved, view.id, &view.name)?;
                resolved.pins.extend(usage.caught_up.clone());
                selection.used.push(usage);
            }
            selection.plan = rewritten.plan;
            selection.guards.extend(rewritten.guards);
            return Ok(true);
        }
    }

    fn offer(
        &self,
        view: &Arc<MaterializedView>,
        resolved: &Resolved,
        variables: &Variables,
    ) -> Result<Result<Offer, Verdict>> {
        if let Some(reason) = &view.inactive_reason {
            return Ok(Err(Verdict::Inactive(reason.clone())));
        }
        let Some(build) = view.build(&resolved.snapshot)? else { return Ok(Err(Verdict::NotBuilt)) };
        if let Some(table) = build.tables.iter().find(|table| !resolved.pins.contains_key(table)) {
            return Ok(Err(Verdict::OtherTable(table.clone())));
        }
        let options = ViewOptions::new(&view.properties)?;
        if let Some(setting) = disabling_setting(view, &options, &build, variables) {
            return Ok(Err(Verdict::Disabled(setting)));
        }
        let age = build.current_at.map(|at| (Utc::now() - at).to_std().unwrap_or_default());
        if let Some(table) = build.tables.iter().find(|table| !resolved.pins[table].info().has_versions())
            && age.is_none_or(|age| age >= options.staleness)
        {
            return Ok(Err(Verdict::Unversioned(table.clone())));
        }
        let definition = match self.definition(view, resolved) {
            Ok(definition) => definition,
            Err(error) => return Ok(Err(Verdict::Broken(error.message))),
        };
        if let Err(refusal) = &definition.shape {
            return Ok(Err(Verdict::Refused(refusal.clone())));
        }
        let table = NativeTable::get(&resolved.snapshot, view.id)?;
        if !layout::fits(&table, &definition) {
            return Ok(Err(Verdict::Stale));
        }
        let scan =
            LogicalPlanBuilder::scan(view.name.to_reference(), ScanSource::materialized_view(table.schema()), None)?
                .build()?;
        let rows = table.partitions(&resolved.snapshot)?.iter().map(|(_, partition)| partition.rows()).sum();
        Ok(Ok(Offer { view: Arc::clone(view), definition, build, staleness: options.staleness, scan, rows }))
    }

    /// `None` if the view is too stale to use, and too far behind to be brought up to date for this query.
    async fn usage(
        &self,
        offer: &Offer,
        query: (&LogicalPlan, &[ScalarValue]),
        resolved: &Resolved,
        variables: &Variables,
    ) -> Result<Option<UsedView>> {
        match self.check_freshness(offer, resolved).await? {
            None if variables.flag("enable_materialized_view_transparent_union_rewrite") => {
                Box::pin(self.catch_up(&offer.view, &offer.definition, query, resolved)).await
            }
            usage => Ok(usage),
        }
    }

    /// `None` if the view is too stale to use.
    async fn check_freshness(&self, offer: &Offer, resolved: &Resolved) -> Result<Option<UsedView>> {
        let mut versions = Vec::new();
        for table in offer.definition.scans.keys() {
            versions.push((table.clone(), resolved.version(table)?.id().await?));
        }
        let own = self.storage.version(&resolved.snapshot, offer.view.id, &offer.view.name)?.id().await?;
        let checked: Vec<VersionId> = versions.iter().map(|(_, version)| *version).chain([own]).collect();

        let remembered =
            Some(offer.definition.last_check.lock()).filter(|last| last.versions == checked).map(|last| last.is_fresh);
        let is_fresh = match remembered {
            _ if !offer.definition.is_repeatable => false,
            Some(is_fresh) => is_fresh,
            None => Sources::new(&offer.definition, resolved).await?.digests() == offer.build.digests,
        };
        let mut last = offer.definition.last_check.lock();
        (last.versions, last.is_fresh) = (checked, is_fresh);
        last.fresh_at = last.fresh_at.max(offer.build.current_at).max(is_fresh.then_some(resolved.arrived));

        let trusted_until = match chrono::Duration::from_std(offer.staleness) {
            _ if offer.staleness.is_zero() => None,
            Ok(staleness) => {
                last.fresh_at.map(|at| at.checked_add_signed(staleness).unwrap_or(DateTime::<Utc>::MAX_UTC))
            }
            Err(_) => Some(DateTime::<Utc>::MAX_UTC),
        };
        let is_usable = is_fresh || trusted_until.is_some_and(|until| Utc::now() < until);
        Ok(is_usable.then_some(UsedView { versions, trusted_until, is_fresh, caught_up: None }))
    }
}

fn disabling_setting(
    view: &MaterializedView,
    options: &ViewOptions,
    build: &Build,
    variables: &Variables,
) -> Option<&'static str> {
    let is_listed_in = |variable| variables.text(variable).split(',').any(|name| name.trim() == view.name.table);
    let settings = [
        ("enable_materialized_view_rewrite", !variables.flag("enable_materialized_view_rewrite")),
        ("materialized_view_rewrite_mode", variables.text("materialized_view_rewrite_mode") == "disable"),
        ("query_excluding_mv_names", is_listed_in("query_excluding_mv_names")),
        (
            "query_including_mv_names",
            !variables.text("query_including_mv_names").is_empty() && !is_listed_in("query_including_mv_names"),
        ),
        (
            "force_external_table_query_rewrite",
            !options.rewrites_external_tables && build.tables.iter().any(|table| table.catalog != DEFAULT_CATALOG),
        ),
    ];
    options.rewrite_disabled_by.or(settings.into_iter().find(|(_, disables)| *disables).map(|(setting, _)| setting))
}
