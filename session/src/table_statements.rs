//! Statements about native tables. A timeout or KILL ends one only before it starts to commit, so an error means
//! that nothing was written.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use hydrofoil_conf::{Error, ErrorKind, PropertyReader, Result, TableName, Variables};
use hydrofoil_engine::{Plan, ScanSource, Settings};
use hydrofoil_mv::{MaterializedView, Object, Resolved};
use hydrofoil_sql::{
    Bound, CreateTable, Insert, Query, RollupStatement, RowEdit, TableClauses, TableSource, TableStatement, bind,
    bind_values,
};
use hydrofoil_tables::{Clock, Edit, InsertSettings, NewColumns, NewRows, QueryRows, WithPartitions, WriteTime};

use crate::connections::Running;
use crate::files::Purpose;
use crate::query::Rewritten;
use crate::temporary::require_lasting;
use crate::{Outcome, Session};

impl Session {
    pub(crate) async fn table_statement(&mut self, statement: TableStatement, running: &Running) -> Result<Outcome> {
        if self.transaction.is_read_only || self.variables.flag("transaction_read_only") {
            return Err(Error::invalid("the transaction is READ ONLY; end it, or SET transaction_read_only = 0"));
        }
        let (name, written) = match &statement {
            TableStatement::Insert(insert) => (&insert.table, self.insert(insert, running).await),
            TableStatement::Edit(edit) => (&edit.table, self.edit(edit, running).await),
            TableStatement::Export { properties, query } => {
                let rows = self.export(properties, query, running).await;
                return rows.map(Outcome::Changed).map_err(|error| error.context("INSERT INTO FILES()"));
            }
            _ => {
                // As in MySQL, DDL ends a transaction.
                self.transaction = Default::default();
                let lost = self.lost_temporary_tables(&statement);
                let (created, outcome) = match statement {
                    TableStatement::Create(create) => {
                        let name = self.name_to_create(&create)?;
                        let outcome = self.create_table(&name, create, running).await;
                        let outcome =
                            outcome.map_err(|error| error.context(format_args!("cannot create table `{name}`")));
                        (Some(name), outcome)
                    }
                    other => (None, self.define(other, running).await),
                };
                self.update_temporary_tables(created, &lost);
                self.instance.views.keep_rollups_in_step(None).await;
                return outcome;
            }
        };
        let action = format!("cannot write to table `{}`", self.scope.table(name)?);
        let rows =
            written.map_err(|error| if error.message.starts_with(&action) { error } else { error.context(action) })?;
        self.note_write();
        Ok(Outcome::Changed(rows))
    }

    async fn create_table(&self, name: &TableName, create: CreateTable, running: &Running) -> Result<Outcome> {
        let CreateTable { if_not_exists, source, mut clauses, .. } = create;
        let (tables, clock) = (&self.instance.tables, self.clock());
        let snapshot = || self.instance.storage.metadata().snapshot();
        if if_not_exists && Object::find(&snapshot(), name)?.is_some() {
            return Ok(Outcome::Done);
        }
        if !clauses.rollups.is_empty() {
            require_lasting(name.clone(), "a rollup")?;
        }
        let outcome = match source {
            TableSource::Columns(columns) => {
                tables.create(name, if_not_exists, NewColumns::Written(&columns), &clauses, clock).await?;
                Outcome::Done
            }
            TableSource::Like(source) => {
                let source = tables.find(&self.scope.table(&source)?)?;
                if !name.is_hidden() {
                    clauses.rollups.extend(MaterializedView::rollup_clauses(&snapshot(), &source.definition)?);
                }
                tables.create(name, if_not_exists, NewColumns::Like(&source.name), &clauses, clock).await?;
                Outcome::Done
            }
            TableSource::Query { names, query } => {
                Outcome::Changed(self.create_as(name, &names, &query, &clauses, running).await?)
            }
        };
        match self.instance.views.add_rollups(name, &clauses.rollups, &self.control.0.user).await {
            Ok(()) => Ok(outcome),
            Err(error) => tables.drop_tables(std::slice::from_ref(name), true).await.and(Err(error)),
        }
    }

    async fn define(&self, statement: TableStatement, running: &Running) -> Result<Outcome> {
        let (tables, clock) = (&self.instance.tables, self.clock());
        let (views, user) = (&self.instance.views, &self.control.0.user);
        match statement {
            TableStatement::Drop { names, if_exists, is_temporary } => {
                let mut names = names.iter().map(|name| self.scope.table(name)).collect::<Result<Vec<_>>>()?;
                let lasting = Vec::from_iter(names.extract_if(.., |name| is_temporary && !name.is_hidden()));
                if let Some(name) = lasting.first().filter(|_| !if_exists) {
                    let message = format!("unknown temporary table `{name}`; SHOW TEMPORARY TABLES lists them");
                    return Err(Error::new(ErrorKind::UnknownTable, message));
                }
                tables.drop_tables(&names, if_exists).await
            }
            TableStatement::RecoverDatabase(name) => tables.recover_database(&self.own_database(&name)?).await,
            TableStatement::Alter { name, changes } => {
                let name = self.scope.table(&name)?;
                if let ([hydrofoil_sql::TableChange::Swap(other)], false) = (changes.as_slice(), name.is_hidden()) {
                    let other = vec![name.catalog.clone(), name.database.clone(), other.clone()];
                    require_lasting(self.scope.table(&other)?, "SWAP")?;
                }
                running.guard(Duration::ZERO, tables.alter(&name, &changes, clock)).await
            }
            TableStatement::Truncate { name, partitions } => {
                tables.truncate(&self.scope.table(&name)?, &partitions).await
            }
            TableStatement::Rollup(RollupStatement::Add { table, rollups }) => {
                views.add_rollups(&require_lasting(self.scope.table(&table)?, "a rollup")?, &rollups, user).await
            }
            TableStatement::Rollup(RollupStatement::Drop { table, names }) => {
                views.drop_rollups(&self.scope.table(&table)?, &names).await
            }
            TableStatement::Create(_)
            | TableStatement::Insert(_)
            | TableStatement::Export { .. }
            | TableStatement::Edit(_) => Err(Error::internal("a statement went astray")),
        }
        .map(|()| Outcome::Done)
    }

    /// Partitions come and go by the server's zone, whoever asks.
    fn clock(&self) -> Clock<'_> {
        Clock { now: Utc::now(), zone: &self.instance.config.time_zone }
    }

    async fn create_as(
        &self,
        name: &TableName,
        names: &[String],
        query: &Query,
        clauses: &TableClauses,
        running: &Running,
    ) -> Result<u64> {
        let (tables, variables) = (&self.instance.tables, self.variables_for(query)?);
        let staging = async {
            let mut resolved = self.resolve_to_write(query, &variables, running).await?;
            let (bound, plan) = self.plan_to_write(query, &variables, &mut resolved).await?;
            bound.require_storable()?;
            let columns = (if names.is_empty() { &bound.column_names } else { names }, &bound.plan);
            let created = tables.create_unfinished(name, columns, clauses, self.clock()).await?;
            let mut write = tables.begin(&name.database, None).await?;
            let rows = write
                .fill(&created.table, QueryRows::new(plan, &created.table)?, WriteTime::now(variables.time_zone()))
                .await?;
            Ok((created, write, rows))
        };
        let (created, write, rows) = in_time(running, write_timeout(&variables), staging).await?;
        created.finish(write).await.map(|()| rows)
    }

    async fn insert(&self, insert: &Insert, running: &Running) -> Result<u64> {
        let (tables, variables) = (&self.instance.tables, self.variables_for(&insert.query)?);
        let table = tables.find(&self.scope.table(&insert.table)?)?;
        let mut properties = PropertyReader::new(&insert.properties);
        let timeout = properties.duration("timeout")?.unwrap_or(write_timeout(&variables));
        // Nothing is ever let through or left out.
        properties.choice("strict_mode", &["true"])?;
        properties.parsed("max_filter_ratio", "0, or a load job to skip bad rows", |text| {
            (text.parse() == Ok(0.0)).then_some(())
        })?;
        properties.finish()?;
        let is_load = insert.label.is_some() || !insert.query.files_calls()?.is_empty();
        let mut write = tables.begin(&table.name.database, insert.label.as_deref()).await?;
        let report = is_load.then(|| self.instance.loads.report_insert(&write, &table, &self.control.0.user, timeout));
        let staging = async {
            let mut resolved = self.resolve_to_write(&insert.query, &variables, running).await?;
            let rows = match bind_values(&insert.query, &self.context(&variables, false), &resolved)? {
                Some(values) => NewRows::Values(values),
                None => {
                    let (bound, plan) = self.plan_to_write(&insert.query, &variables, &mut resolved).await?;
                    bound.require_storable()?;
                    let rows = report.iter().fold(QueryRows::new(plan, &table)?, |rows, report| report.counted(rows));
                    NewRows::Query { plan: bound.plan.into(), names: bound.column_names, rows }
                }
            };
            let time = WriteTime::now(variables.time_zone());
            let settings = InsertSettings { time, is_dynamic_overwrite: variables.flag("dynamic_overwrite") };
            let inserting = Box::pin(write.insert(&table, insert, rows, &resolved.snapshot, settings));
            match &report {
                Some(report) => report.guard(inserting).await,
                None => inserting.await,
            }
        };
        let outcome = match in_time(running, timeout, staging).await {
            Ok(rows) => write.commit(|_| Ok(())).await.map(|()| rows),
            Err(error) => write.abort().await.and(Err(error)),
        };
        report.into_iter().for_each(|report| report.end(&outcome));
        outcome
    }

    async fn edit(&self, edit: &RowEdit, running: &Running) -> Result<u64> {
        let (instance, variables) = (&self.instance, self.variables_for(&edit.query)?);
        let mut table = instance.tables.find(&self.scope.table(&edit.table)?)?;
        if variables.flag("sql_safe_updates") && !edit.has_condition {
            return Err(Error::invalid("sql_safe_updates is on, and there is no WHERE; add one, if only WHERE true"));
        }
        let target = TableName { table: table.name.shown().to_owned() + RowEdit::TARGET_SUFFIX, ..table.name.clone() };
        let staging = async {
            let mut write = instance.tables.begin(&table.name.database, None).await?;
            // First, so that its subqueries see the version that it changes.
            let addressed = loop {
                match write.lock(&table).await {
                    // An ALTER had its turn first.
                    Err(error) if error.kind == ErrorKind::Conflict => table = instance.tables.find(&table.name)?,
                    locked => break locked?,
                }
            };
            let mut names = edit.query.tables(&self.scope, variables.time_zone())?;
            names.retain(|name| *name != target);
            let mut resolved = self.resolve_names(names, (&edit.query, Purpose::Write), &variables, running).await?;
            resolved.add_table(target.clone(), ScanSource::table(Arc::clone(&addressed.info().schema)));
            resolved.pins.insert(target.clone(), addressed);
            let bound = bind(&edit.query, &self.context(&variables, false), &WithPartitions(&resolved))?;
            bound.require_storable()?;
            let edit = Edit::new(&table, edit, bound.plan, &resolved.snapshot)?;
            let batches = instance
                .engine
                .plan_with(&edit.plan, &resolved.pins, &[], Settings::of_session(&variables))
                .await?
                .execute()?;
            let rows = write.edit(&table, edit, batches, WriteTime::now(variables.time_zone())).await?;
            Ok((write, rows))
        };
        let (write, rows) = in_time(running, write_timeout(&variables), staging).await?;
        write.commit(|_| Ok(())).await.map(|()| rows)
    }

    /// Unlike a query whose rows go to the client, it ignores `sql_select_limit`. `resolved` keeps its files.
    pub(crate) async fn plan_to_write(
        &self,
        query: &Query,
        variables: &Variables,
        resolved: &mut Resolved,
    ) -> Result<(Bound, Plan)> {
        let Rewritten { bound, selection, .. } = self.rewrite(query, variables, resolved, false).await?;
        let plan = self
            .instance
            .engine
            .plan_with(&selection.plan, &resolved.pins, &[], Settings::of_session(variables))
            .await?;
        Ok((bound, plan))
    }
}

pub(crate) fn write_timeout(variables: &Variables) -> Duration {
    Duration::from_secs(variables.number("insert_timeout") as u64)
}

pub(crate) async fn in_time<T>(
    running: &Running,
    timeout: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    running.guard(timeout, Box::pin(work)).await.map_err(|error| match error.kind {
        ErrorKind::TimedOut => Error::new(error.kind, error.message.replace("query_timeout", "insert_timeout")),
        _ => error,
    })
}
