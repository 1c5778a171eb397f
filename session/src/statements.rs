//! Statements other than queries.

use std::sync::Arc;
use std::time::Duration;

use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, TableName};
use hydrofoil_mv::{LogicalView, MaterializedView, RefreshRequest, Verdict};
use hydrofoil_sql::{ColumnAlias, ObjectName, Query, Refresh, Statement, StoredQuery};

use crate::connections::Running;
use crate::listing::lines;
use crate::query::Rewritten;
use crate::session::timeout;
use crate::{Outcome, Session, auth};

impl Session {
    pub(crate) async fn run_statement(&mut self, statement: Statement, running: Running) -> Result<Outcome> {
        // A refresh has a timeout of its own, and a query's hints may set another.
        let limit = match statement {
            Statement::RefreshMaterializedView(_) | Statement::Explain { .. } | Statement::CacheSelect(_) => {
                Duration::ZERO
            }
            Statement::Accelerate { explain: false, .. } => Duration::ZERO,
            _ => timeout(&self.variables),
        };
        running.guard(limit, self.dispatch(statement, &running)).await
    }

    async fn dispatch(&mut self, statement: Statement, running: &Running) -> Result<Outcome> {
        let instance = Arc::clone(&self.instance);
        let (views, metadata) = (&instance.views, instance.storage.metadata());
        match statement {
            Statement::Query(_) | Statement::Table(_) => return Err(Error::internal("a statement went astray")),
            Statement::Explain { query, analyze } => return self.explain(&query, analyze, running).await,
            Statement::TraceRewrite(query) => return self.trace_rewrite(&query, running).await,
            Statement::CacheSelect(query) => return self.cache_select(&query, running).await,
            Statement::AnalyzeTable(name) => return self.analyze_table(&self.scope.table(&name)?, running).await,
            Statement::Accelerate { name, query, explain } => {
                return self.accelerate(name.as_ref(), &query, explain).await;
            }
            Statement::Show(show) => return self.show(show, running).await.map(Outcome::from),
            Statement::RefreshMaterializedView(refresh) => return self.refresh(refresh).await,
            Statement::ExplainRefresh(Refresh { name, partitions, force, .. }) => {
                let request = RefreshRequest { partitions, force, is_scheduled: false };
                let explained = views.explain_refresh(&self.scope.table(&name)?, &request).await?;
                return Ok(lines("Explain String", explained)?.into());
            }
            Statement::Use(name) => {
                let (catalog, database) = self.scope.database(Some(&name))?;
                self.enter(&catalog, Some(&database)).await
            }
            Statement::Load(statement) => self.run_load(*statement).await,
            Statement::Task(statement) => return self.run_task_statement(*statement).await,
            Statement::SetCatalog(catalog) => self.enter(&catalog, None).await,
            Statement::Set(assignments) => self.set(assignments, running).await,
            Statement::SetPassword { user, password } => {
                let (user, is_loopback) =
                    (user.as_ref().unwrap_or(&self.control.0.user), instance.config.bind.is_loopback());
                metadata.update(|transaction| auth::set_password(transaction, user, &password, is_loopback)).await
            }
            Statement::TransactionControl(control) => self.control_transaction(control),
            Statement::Kill { connection, query_only } => instance.connections.kill(connection, query_only),
            Statement::CreateCatalog { name, if_not_exists, comment, properties } => {
                instance.catalogs.create(metadata, &name, if_not_exists, comment, properties).await
            }
            Statement::DropCatalog { name, if_exists } => instance.catalogs.detach(metadata, &name, if_exists).await,
            Statement::CreateWarehouse { name, if_not_exists, comment } => {
                instance.create_warehouse(&name, if_not_exists, comment).await
            }
            Statement::DropWarehouse { name, if_exists } => instance.drop_warehouse(&name, if_exists).await,
            Statement::Volume(statement) => instance.change_volume(*statement).await,
            Statement::CreateDatabase { name, if_not_exists, properties } => {
                views.create_database(&self.own_database(&name)?, if_not_exists, &properties).await
            }
            Statement::AlterDatabase { name, properties } => {
                views.alter_database(&self.own_database(&name)?, &properties).await
            }
            Statement::DropDatabase { name, if_exists, force } => {
                instance.tables.drop_database(&self.own_database(&name)?, if_exists, force).await
            }
            Statement::CreateView(create) => {
                let query = Arc::new(self.stored(&create.query, &create.columns)?);
                let view = LogicalView { query, columns: create.columns, comment: create.comment };
                views
                    .create_view(
                        &self.scope.lasting_table(&create.name)?,
                        view,
                        create.or_replace,
                        create.if_not_exists,
                    )
                    .await
            }
            Statement::DropView { name, if_exists } => {
                views.drop_view(&self.scope.table(&name)?, false, if_exists).await
            }
            Statement::CreateMaterializedView(create) => {
                let (name, query) =
                    (self.scope.lasting_table(&create.name)?, self.stored(&create.query, &create.columns)?);
                views.create_materialized_view(&name, *create, query, &self.control.0.user).await
            }
            Statement::AlterMaterializedView { name, change } => {
                views.alter_materialized_view(&self.scope.table(&name)?, &change).await
            }
            Statement::CancelRefresh(name) => {
                let view = MaterializedView::named(&metadata.snapshot(), &self.scope.table(&name)?)?;
                views.cancel_refresh(&view).await;
                Ok(())
            }
            Statement::RefreshExternalTable(name) => {
                instance.catalogs.refresh_table(&metadata.snapshot(), &self.scope.table(&name)?).await
            }
            Statement::DropMaterializedView { name, if_exists } => {
                views.drop_view(&self.scope.table(&name)?, true, if_exists).await
            }
        }
        .map(|()| Outcome::Done)
    }

    async fn explain(&self, query: &Query, analyze: bool, running: &Running) -> Result<Outcome> {
        let planned = self.plan_query(query, None, running).await?;
        let explained = match analyze {
            true => {
                let analysis = planned.plan.analyze(&self.instance.engine, &planned.resolved.pins, &planned.arguments);
                running.guard(planned.timeout, analysis).await?
            }
            false => planned.plan.explain(),
        };
        Ok(lines("Explain String", explained)?.into())
    }

    async fn trace_rewrite(&self, query: &Query, running: &Running) -> Result<Outcome> {
        let variables = self.variables_for(query)?;
        let mut resolved = self.resolve(query, &variables, running).await?;
        let Rewritten { bound, selection, .. } = self.rewrite(query, &variables, &mut resolved, false).await?;
        let verdicts = self.instance.views.all_verdicts(bound.plan, selection, &mut resolved, &variables).await?;
        let line = |(view, verdict): (&TableName, &Verdict)| match verdict {
            Verdict::Used => format!("{}.{}: used", view.database, view.table),
            reason => format!("{}.{}: not used, because {reason}", view.database, view.table),
        };
        let none = verdicts.is_empty().then(|| "there are no materialized views".to_owned());
        Ok(lines("Explain String", verdicts.iter().map(line).chain(none))?.into())
    }

    async fn refresh(&self, refresh: Refresh) -> Result<Outcome> {
        let request = RefreshRequest { partitions: refresh.partitions, force: refresh.force, is_scheduled: false };
        let run = self.instance.views.start_refresh(&self.scope.table(&refresh.name)?, request).await?;
        let query_id = lines("QUERY_ID", [&run.query_id])?;
        if refresh.wait {
            run.finished().await?;
        }
        Ok(query_id.into())
    }

    fn stored(&self, query: &Query, columns: &[ColumnAlias]) -> Result<StoredQuery> {
        self.require_lasting_tables(query)?;
        let names = columns.iter().map(|column| column.name.clone()).collect();
        Ok(StoredQuery::new(query, &self.scope, &*self.variables_for(query)?, names))
    }

    pub(crate) fn own_database(&self, name: &ObjectName) -> Result<String> {
        match self.scope.database(Some(name))? {
            (catalog, database) if catalog == DEFAULT_CATALOG => Ok(database),
            (catalog, database) => Err(Error::unsupported(format!(
                "catalog `{catalog}` is read-only; for a database of tables and views, name it {DEFAULT_CATALOG}.{database}"
            ))),
        }
    }
}
