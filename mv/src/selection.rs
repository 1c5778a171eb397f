//! Chooses the views that answer a statement: those that match it and are fresh at its pinned versions.
//!
//! Each round rewrites the plan that the last one left, so a view may serve the tables that were joined to another, or
//! be defined on it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{ScalarValue, TableReference};
use datafusion::logical_expr::LogicalPlan;
use hydrofoil_catalog::{TableVersion, VersionId};
use hydrofoil_conf::{DEFAULT_CATALOG, Result, TableName, Variables};
use hydrofoil_functions::rules::has_dependent_subquery;
use hydrofoil_rewrite::{
    Fit, Footprint, Guard, Refusal, Rewritten, Settings, Usage, normalize, rewrite, scanned_tables,
};

use crate::index::{Entry, Index};
use crate::offer::{Offer, session_disabling_setting};
use crate::sources::Sources;
use crate::{MaterializedView, Object, Resolved, ViewOptions, Views};

const MAX_ROUNDS: usize = 8;
/// Views are matched this many at a time, the smallest first, until some answer.
const VIEWS_PER_BATCH: usize = 8;
/// Of more views than this, those with a filter that the index cannot compare are matched only if the query has it too.
const MAX_DOUBTFUL_VIEWS: usize = 16;

pub struct Selection {
    pub plan: LogicalPlan,
    pub used: Vec<UsedView>,
    /// The plan is right for any arguments for which all of these hold.
    pub guards: Vec<Guard>,
    /// Only for the views that the index let through. [`Views::all_verdicts`] adds the others.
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
    #[error("it is inactive: {0}")]
    Reshaped(String),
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
    #[error("its last refresh found that {0} does not hold; correct the data or the declared keys")]
    KeyViolated(String),
    #[error("it needs {0}, which no refresh has checked for the current data; use REFRESH MATERIALIZED VIEW")]
    KeyUnchecked(String),
    #[error(transparent)]
    Refused(Refusal),
}

/// One statement's search for views.
struct Search<'a> {
    views: &'a Views,
    arguments: &'a [ScalarValue],
    resolved: &'a mut Resolved,
    variables: &'a Variables,
    selection: Selection,
    table_rows: HashMap<TableReference, u64>,
    /// After one union, further ones would only cut the tables' share into slivers.
    allows_union: bool,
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

    /// Pins the views that it uses in `resolved`, and any further tables that those read.
    pub async fn select(
        &self,
        plan: LogicalPlan,
        arguments: &[ScalarValue],
        resolved: &mut Resolved,
        variables: &Variables,
    ) -> Result<Selection> {
        let selection = Selection { plan, used: Vec::new(), guards: Vec::new(), verdicts: BTreeMap::new() };
        if session_disabling_setting(variables).is_some() {
            return Ok(selection);
        }
        let index = self.index(&resolved.snapshot)?;
        let mut search = Search::new(self, selection, arguments, resolved, variables);
        for _ in 0..MAX_ROUNDS {
            if !search.round(&index).await? {
                break;
            }
        }
        let Search { selection, resolved, .. } = search;
        // A cached plan probes every pinned table.
        let is_needed =
            |table: &TableName| selection.used.iter().flat_map(|view| &view.versions).any(|(used, _)| used == table);
        for table in std::mem::take(&mut resolved.pinned_for_views).iter().filter(|table| !is_needed(table)) {
            resolved.pins.remove(table);
        }
        Ok(selection)
    }

    /// A verdict on every view. `selection` was made for `plan`, which has no parameters.
    pub async fn all_verdicts(
        &self,
        plan: LogicalPlan,
        selection: Selection,
        resolved: &mut Resolved,
        variables: &Variables,
    ) -> Result<BTreeMap<TableName, Verdict>> {
        let plans = [normalize(plan)?, normalize(selection.plan.clone())?];
        let tables: BTreeSet<TableName> = plans.iter().flat_map(tables_of).collect();
        let mut search = Search::new(self, selection, &[], resolved, variables);
        let mut verdicts = BTreeMap::new();
        for view in MaterializedView::all(&search.resolved.snapshot)? {
            let verdict = match (
                search.selection.verdicts.remove(&view.name),
                Entry::new(&view, &search.resolved.snapshot, None)?,
            ) {
                (_, Err(verdict)) => verdict,
                (Some(verdict), Ok(entry)) => entry.blame_keys(verdict),
                (None, Ok(entry)) => entry.blame_keys(search.explain(&entry, &plans, &tables).await?),
            };
            verdicts.insert(view.name.clone(), verdict);
        }
        Ok(verdicts)
    }

    async fn rows_of(&self, table: &TableName, resolved: &Resolved) -> Result<u64> {
        let version = resolved.version(table)?.id().await?;
        let known = self.table_rows.lock().get(table).copied();
        if let Some((_, rows)) = known.filter(|(known, _)| *known == version) {
            return Ok(rows);
        }
        let rows = self.engine.table_rows(table, &resolved.pins).await?;
        self.table_rows.lock().insert(table.clone(), (version, rows));
        Ok(rows)
    }

    /// `None` if the view is too stale to use.
    async fn check_freshness(&self, offer: &Offer, resolved: &Resolved) -> Result<Option<UsedView>> {
        let versions = offer.definition.versions(resolved).await?;
        let own = self.storage.version(&resolved.snapshot, offer.entry.view.id, &offer.entry.view.name)?.id().await?;
        let checked: Vec<VersionId> = versions.iter().map(|(_, version)| *version).chain([own]).collect();

        let remembered =
            Some(offer.definition.last_check.lock()).filter(|last| last.versions == checked).map(|last| last.is_fresh);
        let is_fresh = match remembered {
            _ if !offer.definition.is_repeatable => false,
            Some(is_fresh) => is_fresh,
            None => Sources::new(&offer.definition, resolved).await?.digests() == offer.entry.build.digests,
        };
        let mut last = offer.definition.last_check.lock();
        (last.versions, last.is_fresh) = (checked, is_fresh);
        last.fresh_at = last.fresh_at.max(offer.entry.build.current_at).max(is_fresh.then_some(resolved.arrived));

        let trusted_until = match chrono::Duration::from_std(offer.entry.options.staleness) {
            _ if offer.entry.options.staleness.is_zero() => None,
            Ok(staleness) => {
                last.fresh_at.map(|at| at.checked_add_signed(staleness).unwrap_or(DateTime::<Utc>::MAX_UTC))
            }
            Err(_) => Some(DateTime::<Utc>::MAX_UTC),
        };
        let is_usable = is_fresh || trusted_until.is_some_and(|until| Utc::now() < until);
        Ok(is_usable.then_some(UsedView { versions, trusted_until, is_fresh, caught_up: None }))
    }
}

impl<'a> Search<'a> {
    fn new(
        views: &'a Views,
        selection: Selection,
        arguments: &'a [ScalarValue],
        resolved: &'a mut Resolved,
        variables: &'a Variables,
    ) -> Self {
        let allows_union = variables.flag("enable_materialized_view_union_rewrite");
        Self { views, arguments, resolved, variables, selection, table_rows: HashMap::new(), allows_union }
    }

    /// Whether it used a view.
    async fn round(&mut self, index: &Index) -> Result<bool> {
        let entries = index.over(&tables_of(&self.selection.plan));
        if entries.is_empty() || has_dependent_subquery(&self.selection.plan) {
            return Ok(false);
        }
        let query = normalize(self.selection.plan.clone())?;
        let wanted = Footprint::new(&query, self.arguments);
        let mut fitting = Vec::new();
        for entry in entries {
            if entry.footprint.get().is_none() {
                self.offer(entry).await?;
            }
            let stored = entry.footprint.get().and_then(Option::as_ref);
            fitting.extend(stored.and_then(|stored| stored.fit(&wanted, entry.keys.is_some())).map(|fit| (fit, entry)));
        }
        let is_doubtful = |(_, entry): &(Fit, &Arc<Entry>)| {
            entry.footprint.get().and_then(Option::as_ref).is_some_and(|stored| stored.has_other_filter_than(&wanted))
        };
        if fitting.iter().filter(|fit| is_doubtful(fit)).count() > MAX_DOUBTFUL_VIEWS && !self.is_forced() {
            fitting.retain(|fit| !is_doubtful(fit));
        }
        fitting.sort_by_key(|(fit, entry)| (*fit, entry.rows));
        // Of many views that each hold a slice, as for one customer each, none repays a union.
        let slices = fitting.iter().filter(|(fit, _)| *fit == Fit::Slice).count();
        if slices > VIEWS_PER_BATCH && !self.is_forced() {
            fitting.truncate(fitting.len() - slices);
        }
        for batch in fitting.chunk_by(|left, right| left.0 == right.0).flat_map(|alike| alike.chunks(VIEWS_PER_BATCH)) {
            let mut offers = Vec::new();
            for (_, entry) in batch {
                offers.extend(self.offer(entry).await?);
            }
            if self.use_best(&query, offers).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_forced(&self) -> bool {
        self.variables.text("materialized_view_rewrite_mode").starts_with("force")
    }

    async fn offer(&mut self, entry: &Arc<Entry>) -> Result<Option<Offer>> {
        let offer = self.views.offer(entry, self.resolved, self.variables).await?;
        Ok(offer.map_err(|verdict| self.note(entry, verdict)).ok())
    }

    /// A later round keeps the verdict of an earlier one, unless that found no part with the view's tables.
    fn note(&mut self, entry: &Entry, verdict: Verdict) {
        let known = self.selection.verdicts.entry(entry.view.name.clone()).or_insert(Verdict::Refused(Refusal::Tables));
        if matches!(
            (&*known, &verdict),
            (Verdict::Refused(Refusal::Tables), _) | (Verdict::Refused(_), Verdict::Stale) | (_, Verdict::Used)
        ) {
            *known = verdict;
        }
    }

    /// Matching comes first, since the freshness of a Hive table costs a listing of all its partitions.
    async fn use_best(&mut self, query: &LogicalPlan, mut offers: Vec<Offer>) -> Result<bool> {
        'matching: loop {
            let rewritten = self.rewrite(query, &offers).await?;
            let mut used = Vec::new();
            for (position, outcome) in rewritten.outcomes.iter().enumerate() {
                let Ok(usage) = outcome else { continue };
                let admitted = match self.loses_to_tables(query, &rewritten, &offers, position).await? {
                    true => Err(Verdict::Refused(Refusal::Cost)),
                    false => self.admit(query, &offers[position], usage).await?,
                };
                match admitted {
                    Ok(view) => used.push(view),
                    Err(verdict) => {
                        self.note(&offers.remove(position).entry, verdict);
                        continue 'matching;
                    }
                }
            }
            for (Offer { entry, .. }, outcome) in offers.iter().zip(rewritten.outcomes) {
                if let Ok(usage) = &outcome {
                    self.views.pin_view(self.resolved, entry.view.id, &entry.view.name)?;
                    self.resolved.pinned_for_views.remove(&entry.view.name);
                    self.allows_union &= !usage.has_union;
                }
                self.note(entry, outcome.map_or_else(Verdict::Refused, |_| Verdict::Used));
            }
            if used.is_empty() {
                return Ok(false);
            }
            self.resolved.pins.extend(used.iter().filter_map(|view| view.caught_up.clone()));
            self.selection.used.extend(used);
            self.selection.plan = rewritten.plan;
            self.selection.guards.extend(rewritten.guards);
            return Ok(true);
        }
    }

    async fn rewrite(&mut self, query: &LogicalPlan, offers: &[Offer]) -> Result<Rewritten> {
        loop {
            let settings = Settings {
                arguments: self.arguments,
                allows_union: self.allows_union,
                is_forced: self.is_forced(),
                table_rows: &self.table_rows,
            };
            let rewritten =
                rewrite(query.clone(), &offers.iter().filter_map(Offer::candidate).collect::<Vec<_>>(), &settings)?;
            if rewritten.unsized_tables.is_empty() {
                return Ok(rewritten);
            }
            for table in rewritten.unsized_tables {
                let rows = self.views.rows_of(&TableName::from_reference(&table), self.resolved).await?;
                self.table_rows.insert(table, rows);
            }
        }
    }

    /// Native tables have indexes of their own, which may leave fewer rows to read than the view's do.
    async fn loses_to_tables(
        &self,
        query: &LogicalPlan,
        rewritten: &Rewritten,
        offers: &[Offer],
        position: usize,
    ) -> Result<bool> {
        const NEGLIGIBLE_ROWS: u64 = 2048;
        let (Views { engine, storage, .. }, entry) = (self.views, &offers[position].entry);
        let is_native = |table: &TableName| {
            Object::find(&self.resolved.snapshot, table)
                .is_ok_and(|found| matches!(found.as_deref(), Some(Object::Table(_))))
        };
        if self.is_forced() || entry.rows <= NEGLIGIBLE_ROWS || !entry.build.tables.iter().all(is_native) {
            return Ok(false);
        }
        let mut pins = self.resolved.pins.clone();
        for view in offers.iter().map(|offer| &offer.entry.view) {
            pins.insert(view.name.clone(), storage.version(&self.resolved.snapshot, view.id, &view.name)?);
        }
        let on_views = engine.scanned_rows(&normalize(rewritten.plan.clone())?, &pins, self.arguments).await?;
        Ok(on_views > NEGLIGIBLE_ROWS && on_views > engine.scanned_rows(query, &pins, self.arguments).await?)
    }

    /// Checks all that a match took on trust.
    async fn admit(&self, query: &LogicalPlan, offer: &Offer, usage: &Usage) -> Result<Result<UsedView, Verdict>> {
        let keys = offer.entry.keys.clone().unwrap_or_default();
        for constraint in &usage.constraints {
            if !keys.confirm(constraint, self.resolved).await? {
                return Ok(Err(Verdict::KeyUnchecked(constraint.to_string())));
            }
        }
        let may_catch_up = self.variables.flag("enable_materialized_view_transparent_union_rewrite");
        let used = match self.views.check_freshness(offer, self.resolved).await? {
            // Only of the stored rows is it known that no state has passed its cap.
            None if may_catch_up && !usage.reads_capped_state => {
                let (view, query) = (&offer.entry.view, (query, self.arguments));
                Box::pin(self.views.catch_up(view, &offer.definition, query, self.resolved)).await?
            }
            // Keys were checked for the tables as they are, and say nothing of older rows.
            stored => stored.filter(|used| used.is_fresh || usage.constraints.is_empty()),
        };
        Ok(used.ok_or(Verdict::Stale))
    }

    /// Why a view that the search passed over is not used. `plans` read `tables`.
    async fn explain(
        &mut self,
        entry: &Arc<Entry>,
        plans: &[LogicalPlan],
        tables: &BTreeSet<TableName>,
    ) -> Result<Verdict> {
        let unread = || entry.build.tables.iter().filter(|table| !tables.contains(table));
        let shares_none = unread().count() == entry.build.tables.len();
        if let Some(table) = unread().find(|table| shares_none || !entry.may_omit(table)) {
            return Ok(Verdict::OtherTable(table.clone()));
        }
        let offer = match self.views.offer(entry, self.resolved, self.variables).await? {
            Ok(offer) => [offer],
            Err(verdict) => return Ok(verdict),
        };
        for plan in plans {
            match self.rewrite(plan, &offer).await?.outcomes.remove(0) {
                Ok(_) if self.selection.used.is_empty() => return Ok(Verdict::Refused(Refusal::Cost)),
                Ok(_) => return Ok(Verdict::Refused(Refusal::NotChosen)),
                Err(Refusal::Tables) => {}
                Err(refusal) => return Ok(Verdict::Refused(refusal)),
            }
        }
        Ok(Verdict::Refused(Refusal::Tables))
    }
}

impl Entry {
    /// A declared key that does not hold is the likelier cause.
    fn blame_keys(&self, verdict: Verdict) -> Verdict {
        let violated = self
            .keys
            .iter()
            .flat_map(|keys| &keys.checks)
            .find(|check| !check.holds && !check.constraint.ends_with("NOT NULL"));
        match (&verdict, violated) {
            (Verdict::OtherTable(_) | Verdict::Refused(Refusal::ExtraTable(_)), Some(check)) => {
                Verdict::KeyViolated(check.constraint.clone())
            }
            _ => verdict,
        }
    }
}

fn tables_of(plan: &LogicalPlan) -> BTreeSet<TableName> {
    scanned_tables(plan).iter().map(TableName::from_reference).collect()
}
