//! Reusable plans, shared by all connections and keyed by a statement's text with its literals lifted out.
//!
//! It holds plans, never results. Each call pins the tables again and re-checks all that the plan relied on: the
//! definitions, the schemas, the versions that its views stand in for, and the guards on its literals.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use chrono::{DateTime, Utc};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use hydrofoil_catalog::{TableVersion, VersionId};
use hydrofoil_conf::{ForeignView, Result, TableName, Variables};
use hydrofoil_engine::ReusablePlan;
use hydrofoil_mv::{Resolved, Verdict, Watch};
use hydrofoil_rewrite::Guard;
use hydrofoil_sql::{Lexed, Literal, Parameter};
use quick_cache::sync::Cache;

use crate::Session;
use crate::connections::Running;
use crate::query::{PlannedQuery, Rewritten};
use crate::session::timeout;

const MAX_SHAPES: usize = 2048;
/// Statements of one shape differ in plan when a literal that was not lifted, such as a LIMIT, differs.
const MAX_PLANS_PER_SHAPE: usize = 8;
const MAX_STATEMENT_BYTES: usize = 32 << 10;

/// A session's plan context, and a statement's shape.
type Key = (Arc<str>, String);

pub(crate) struct PlanCache(Cache<Key, Arc<[Arc<CachedPlan>]>>);

pub(crate) struct CachedPlan {
    generation: i64,
    /// By position in the statement; `None` where a parameter takes any value.
    fixed_literals: Vec<Option<Literal>>,
    parameters: Vec<Parameter>,
    guards: Vec<Guard>,
    /// The tables to pin, with the schemas that the query was bound to.
    tables: Vec<(TableName, SchemaRef)>,
    foreign_views: HashMap<TableName, Arc<ForeignView>>,
    /// The versions for which the views are fresh.
    versions: Vec<(TableName, VersionId)>,
    /// What to read in place of each view that was brought up to date for those versions.
    caught_up: Vec<(TableName, Weak<dyn TableVersion>)>,
    /// Set if views' staleness properties excuse some tables from being pinned.
    expires: Option<DateTime<Utc>>,
    plan: ReusablePlan,
    columns: SchemaRef,
    staleness: Option<Duration>,
    timeout: Duration,
    watch: Option<Arc<Watch>>,
}

impl PlanCache {
    pub fn new() -> Self {
        Self(Cache::new(MAX_SHAPES))
    }

    pub fn insert(&self, context: &Arc<str>, lexed: &Lexed, plan: CachedPlan) {
        let text_bytes = |literal: &Literal| match literal {
            Literal::Text(text) | Literal::Number(text) => text.len(),
            Literal::Bytes(bytes) => bytes.len(),
            _ => 0,
        };
        if lexed.shape().len() + lexed.literals().iter().map(text_bytes).sum::<usize>() > MAX_STATEMENT_BYTES {
            return;
        }
        let key = (Arc::clone(context), lexed.shape().to_owned());
        let others = self.0.get(&key).unwrap_or_default();
        let generation = plan.generation;
        let kept = others.iter().filter(|other| other.generation == generation && other.arguments(lexed).is_none());
        let plans = std::iter::once(Arc::new(plan)).chain(kept.cloned()).take(MAX_PLANS_PER_SHAPE).collect();
        self.0.insert(key, plans);
    }
}

impl CachedPlan {
    pub fn new(
        lexed: &Lexed,
        rewritten: Rewritten,
        plan: ReusablePlan,
        resolved: &Resolved,
        variables: &Variables,
        columns: SchemaRef,
        watch: Option<Arc<Watch>>,
    ) -> Self {
        let Rewritten { bound, selection, .. } = rewritten;
        let mut fixed_literals: Vec<_> = lexed.literals().iter().cloned().map(Some).collect();
        for (_, parameter) in
            bound.parameters.iter().enumerate().filter(|(index, _)| !plan.fixed_arguments().contains(index))
        {
            fixed_literals[parameter.literal_index()] = None;
        }

        let caught_up = selection.used.iter().filter_map(|view| view.caught_up.as_ref());
        let caught_up = caught_up.map(|(view, version)| (view.clone(), Arc::downgrade(version))).collect();
        let now = Utc::now();
        let (trusted, checked): (Vec<_>, Vec<_>) =
            selection.used.into_iter().partition(|view| !view.is_fresh || view.trusted_until > Some(now));
        let versions: Vec<_> = checked.into_iter().flat_map(|view| view.versions).collect();
        let is_excused = |table: &TableName| {
            trusted.iter().flat_map(|view| &view.versions).any(|(base, _)| base == table)
                && !versions.iter().map(|(base, _)| base).chain(plan.tables()).any(|needed| needed == table)
        };
        let tables = resolved.pins.iter().filter(|(table, _)| !is_excused(table));
        // A stale view can become fresh with no refresh, as after a rollback, and should then be used again.
        let passed_over_stale = selection.verdicts.values().any(|verdict| matches!(verdict, Verdict::Stale));
        Self {
            generation: resolved.snapshot.plan_generation(),
            tables: tables.map(|(table, version)| (table.clone(), Arc::clone(&version.info().schema))).collect(),
            expires: trusted
                .iter()
                .filter_map(|view| view.trusted_until)
                .chain(passed_over_stale.then(|| now + Duration::from_secs(1)))
                .min(),
            foreign_views: resolved.foreign_views.clone(),
            parameters: bound.parameters,
            guards: selection.guards,
            staleness: variables.metadata_staleness(),
            timeout: timeout(variables),
            fixed_literals,
            versions,
            caught_up,
            plan,
            columns,
            watch,
        }
    }

    /// `None` if the plan does not hold for this statement's literals.
    fn arguments(&self, lexed: &Lexed) -> Option<Vec<ScalarValue>> {
        let literals = lexed.literals();
        let agrees = |(fixed, given): (&Option<Literal>, &Literal)| fixed.as_ref().is_none_or(|fixed| fixed == given);
        if literals.len() != self.fixed_literals.len() || !self.fixed_literals.iter().zip(literals).all(agrees) {
            return None;
        }
        let convert = |parameter: &Parameter| parameter.convert(&literals[parameter.literal_index()]);
        let arguments = self.parameters.iter().map(convert).collect::<Option<Vec<_>>>()?;
        self.guards.iter().all(|guard| guard.holds(&arguments)).then_some(arguments)
    }
}

impl Session {
    /// `None` sends the statement through full planning.
    pub(crate) async fn cached_query(&self, lexed: &Lexed, running: &Running) -> Result<Option<PlannedQuery>> {
        let instance = &self.instance;
        let Some(plans) = instance.plans.0.get(&(Arc::clone(&self.plan_context), lexed.shape().to_owned())) else {
            return Ok(None);
        };
        let snapshot = instance.storage.metadata().snapshot();
        let is_current = |plan: &&Arc<CachedPlan>| {
            plan.generation == snapshot.plan_generation() && plan.expires.is_none_or(|end| Utc::now() < end)
        };
        let Some((cached, arguments)) =
            plans.iter().filter(is_current).find_map(|plan| Some((plan, plan.arguments(lexed)?)))
        else {
            return Ok(None);
        };

        let names = cached.tables.iter().map(|(table, _)| table).chain(cached.foreign_views.keys()).cloned().collect();
        let mut resolved = match instance.views.resolve(snapshot, names, running.arrival, cached.staleness).await {
            Ok(resolved) if resolved.foreign_views == cached.foreign_views => resolved,
            Err(error) if cached.foreign_views.is_empty() => return Err(error),
            // A replaced view may no longer read the table that failed.
            _ => return Ok(None),
        };
        for (view, version) in &cached.caught_up {
            let Some(version) = version.upgrade() else { return Ok(None) };
            resolved.pins.insert(view.clone(), version);
        }
        if cached.tables.iter().any(|(table, schema)| resolved.pins[table].info().schema != *schema) {
            return Ok(None);
        }
        for (table, version) in &cached.versions {
            if resolved.pins[table].id().await? != *version {
                return Ok(None);
            }
        }
        let plan = cached.plan.instantiate(&instance.engine, &resolved.pins, &arguments).await?;
        Ok(plan.map(|plan| PlannedQuery {
            plan,
            columns: Arc::clone(&cached.columns),
            timeout: cached.timeout,
            resolved,
            watch: cached.watch.clone(),
            arguments,
        }))
    }
}
