//! A query's way to a plan: pin its tables, bind, rewrite onto views, plan, and remember the plan if it can run again.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Result, TRINO_TYPE, TableName, Variables};
use hydrofoil_engine::{Plan, Settings};
use hydrofoil_mv::{Resolved, Selection, Verdict, Views, Watch};
use hydrofoil_rewrite::Refusal;
use hydrofoil_sql::{Bound, Lexed, Query, TEMPORARY_PARTITIONS_SUFFIX, bind};
use hydrofoil_tables::WithPartitions;

use crate::connections::Running;
use crate::files::Purpose;
use crate::plan_cache::CachedPlan;
use crate::session::timeout;
use crate::{Rows, Session, system, trino};

pub(crate) struct PlannedQuery {
    pub plan: Plan,
    pub columns: SchemaRef,
    pub timeout: Duration,
    /// Keeps the files that the plan reads.
    pub resolved: Resolved,
    pub watch: Option<Arc<Watch>>,
    pub arguments: Vec<ScalarValue>,
}

pub(crate) struct Rewritten {
    pub bound: Bound,
    pub arguments: Vec<ScalarValue>,
    pub selection: Selection,
}

impl Session {
    /// With `lexed`, the plan may be cached under its shape.
    pub(crate) async fn plan_query(
        &self,
        query: &Query,
        lexed: Option<&Lexed>,
        running: &Running,
    ) -> Result<PlannedQuery> {
        let variables = self.variables_for(query)?;
        let is_statement = lexed.is_some();
        let lexed = lexed.filter(|_| variables.flag("enable_materialized_view_plan_cache"));
        let planning = async {
            let (mut resolved, mut rewritten) = match self.resolve(query, &variables, running).await {
                Ok(mut resolved) => {
                    let rewritten = self.rewrite(query, &variables, &mut resolved, lexed.is_some()).await?;
                    (resolved, rewritten)
                }
                Err(outage) if matches!(outage.kind, ErrorKind::External | ErrorKind::TimedOut) => {
                    self.rewrite_without_lake(query, &variables, running, lexed.is_some()).await.ok_or(outage)?
                }
                Err(error) => return Err(error),
            };
            if rewritten.selection.used.is_empty()
                && !resolved.pins.is_empty()
                && variables.text("materialized_view_rewrite_mode").ends_with("_or_error")
            {
                return Err(Error::invalid(
                    "no materialized view answers the query, and materialized_view_rewrite_mode demands one; TRACE REASON MV says why",
                ));
            }
            let (engine, settings) = (&self.instance.engine, Settings::of_session(&variables));
            let (plan, reusable) = loop {
                let logical =
                    limited(rewritten.selection.plan.clone(), &rewritten.bound.plan, variables.select_limit())?;
                let mut plan = engine.plan_with(&logical, &resolved.pins, &rewritten.arguments, settings).await?;
                let reusable = plan.take_reusable();
                if reusable.is_some() || rewritten.arguments.is_empty() || !rewritten.selection.used.is_empty() {
                    break (plan, reusable);
                }
                // It will not be kept, and its filters simplify better with their values.
                rewritten = self.rewrite(query, &variables, &mut resolved, false).await?;
            };
            let (columns, timeout) = (result_columns(&rewritten.bound), timeout(&variables));
            let on_tables = || limited(rewritten.bound.plan.clone(), &rewritten.bound.plan, variables.select_limit());
            let watch = is_statement.then(|| {
                self.instance.views.watch((query, &self.scope, &variables), &rewritten.selection, &resolved, on_tables)
            });
            let (watch, arguments) = (watch.transpose()?.flatten(), rewritten.arguments.clone());
            if let (Some(lexed), Some(reusable), true) = (lexed, reusable, rewritten.bound.is_repeatable) {
                let cached = CachedPlan::new(
                    lexed,
                    rewritten,
                    reusable,
                    &resolved,
                    &variables,
                    Arc::clone(&columns),
                    watch.clone(),
                );
                self.instance.plans.insert(&self.plan_context, lexed, cached);
            }
            Ok(PlannedQuery { plan, columns, timeout, resolved, watch, arguments })
        };
        running.guard(timeout(&variables), planning).await
    }

    pub(crate) async fn describe(&self, query: &Query, running: &Running) -> Result<SchemaRef> {
        let variables = self.variables_for(query)?;
        let resolved = self.resolve(query, &variables, running).await?;
        Ok(result_columns(&bind(query, &self.context(&variables, false), &WithPartitions(&resolved))?))
    }

    /// The session's variables, with the query's `SET_VAR` hints.
    pub(crate) fn variables_for(&self, query: &Query) -> Result<Cow<'_, Variables>> {
        let mut variables = Cow::Borrowed(&self.variables);
        for (name, value) in query.hints() {
            variables.to_mut().set(name, Some(value))?;
        }
        Ok(variables)
    }

    pub(crate) async fn resolve(&self, query: &Query, variables: &Variables, running: &Running) -> Result<Resolved> {
        self.resolve_names(
            query.tables(&self.scope, variables.time_zone())?,
            (query, Purpose::Read),
            variables,
            running,
        )
        .await
    }

    pub(crate) async fn resolve_to_write(
        &self,
        query: &Query,
        variables: &Variables,
        running: &Running,
    ) -> Result<Resolved> {
        self.resolve_names(
            query.tables(&self.scope, variables.time_zone())?,
            (query, Purpose::Write),
            variables,
            running,
        )
        .await
    }

    /// `names` are those of the query's tables that the caller does not supply.
    pub(crate) async fn resolve_names(
        &self,
        mut names: Vec<TableName>,
        (query, purpose): (&Query, Purpose),
        variables: &Variables,
        running: &Running,
    ) -> Result<Resolved> {
        let set_aside = Vec::from_iter(names.extract_if(.., |name| name.table.ends_with(TEMPORARY_PARTITIONS_SUFFIX)));
        let (snapshot, mut of_trino) = (self.instance.storage.metadata().snapshot(), Vec::new());
        if self.is_trino_client {
            for name in std::mem::take(&mut names) {
                match trino::tables::source(&self.instance, &name, variables.time_zone())? {
                    Some(source) => of_trino.push((name, source)),
                    None => names.push(name),
                }
            }
        }
        let mut resolved =
            self.instance.views.resolve(snapshot, names, running.arrival, variables.metadata_staleness()).await?;
        set_aside
            .into_iter()
            .try_for_each(|name| self.instance.tables.pin_temporary_partitions(name, &mut resolved))?;
        self.instance.resolve_files(query, purpose, &mut resolved).await?;
        for name in resolved.system_tables.clone() {
            let source = system::source(&self.instance, &name, variables.time_zone())?;
            resolved.add_table(name, source);
        }
        for (name, source) in of_trino {
            resolved.system_tables.push(name.clone());
            resolved.add_table(name, source);
        }
        Ok(resolved)
    }

    /// Literals stay lifted only where that may pay: in a query that reads views, whose plan can be small.
    pub(crate) async fn rewrite(
        &self,
        query: &Query,
        variables: &Variables,
        resolved: &mut Resolved,
        lift: bool,
    ) -> Result<Rewritten> {
        // A system table is listed while the query is planned, and needs the values to list no more than it must.
        if lift && resolved.system_tables.is_empty() {
            let reads_only_views = resolved.pins.keys().all(|table| table.catalog == DEFAULT_CATALOG);
            let lifted = self.rewrite_once(query, variables, resolved, true).await?;
            // Without its value, a literal is not folded as the same one in a view was, which can hide a match.
            let may_have_missed = |verdict: &Verdict| matches!(verdict, Verdict::Refused(refusal) if !matches!(refusal, Refusal::Tables | Refusal::ViewShape(_) | Refusal::Cost));
            let is_worth_keeping = !lifted.selection.used.is_empty()
                || reads_only_views && !lifted.selection.verdicts.values().any(may_have_missed);
            if lifted.arguments.is_empty() || is_worth_keeping {
                return Ok(lifted);
            }
        }
        self.rewrite_once(query, variables, resolved, false).await
    }

    /// While a lake is down, its tables' last known schemas serve to match the views that allow staleness.
    async fn rewrite_without_lake(
        &self,
        query: &Query,
        variables: &Variables,
        running: &Running,
        lift: bool,
    ) -> Option<(Resolved, Rewritten)> {
        let staleness = self.instance.views.longest_staleness().ok().filter(|staleness| !staleness.is_zero())?;
        let mut lenient = variables.clone();
        lenient.set("metadata_staleness", Some(&staleness.as_secs_f64().to_string())).ok()?;
        let mut resolved = self.resolve(query, &lenient, running).await.ok()?;
        let rewritten = self.rewrite(query, variables, &mut resolved, lift).await.ok()?;
        rewritten.selection.needs_no_lake().then_some((resolved, rewritten))
    }

    async fn rewrite_once(
        &self,
        query: &Query,
        variables: &Variables,
        resolved: &mut Resolved,
        lift: bool,
    ) -> Result<Rewritten> {
        let mut bound = bind(query, &self.context(variables, lift), &WithPartitions(resolved))?;
        if !resolved.system_tables.is_empty() {
            bound.plan = system::letter_case::ignore_case_of_nullability(bound.plan)?;
        }
        let arguments: Vec<_> = bound.parameters.iter().map(|parameter| parameter.value().clone()).collect();
        let selection = self.instance.views.select(bound.plan.clone(), &arguments, resolved, variables).await?;
        Ok(Rewritten { bound, arguments, selection })
    }
}

impl PlannedQuery {
    pub fn start(self, running: Running, views: &Arc<Views>) -> Result<Rows> {
        running.measure(self.plan.meter());
        let mut batches = self.plan.execute()?;
        if let Some(watch) = self.watch {
            batches = views.observe(watch, (running.arrival, self.arguments), &self.resolved, batches);
        }
        Ok(Rows { columns: self.columns, batches: running.stream(self.timeout, batches, self.resolved) })
    }
}

/// From the plan as bound, so that they are the same whether or not a view answers.
fn result_columns(bound: &Bound) -> SchemaRef {
    let mut trino_types = bound.trino_types.iter().map(|name| (TRINO_TYPE.to_owned(), name.clone()));
    let column = |(name, field): (&String, &Arc<Field>)| {
        Field::new(name, field.data_type().clone(), field.is_nullable())
            .with_metadata(trino_types.next().into_iter().collect())
    };
    Arc::new(Schema::new(bound.column_names.iter().zip(bound.plan.schema().fields()).map(column).collect::<Vec<_>>()))
}

/// `sql_select_limit` applies to a query that has no LIMIT of its own.
fn limited(plan: LogicalPlan, as_written: &LogicalPlan, limit: Option<usize>) -> Result<LogicalPlan> {
    match as_written {
        LogicalPlan::Projection(projection) => limited(plan, &projection.input, limit),
        _ if limit.is_none() || matches!(as_written, LogicalPlan::Limit(_)) => Ok(plan),
        _ => Ok(LogicalPlanBuilder::from(plan).limit(0, limit)?.build()?),
    }
}
