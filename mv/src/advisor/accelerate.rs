//! `ACCELERATE`: the views for one query, built and proved on it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::Array;
use datafusion::arrow::datatypes::DataType;
use futures::TryStreamExt;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, TableName, Variables, quote_identifier};
use hydrofoil_functions::{parse, text};
use hydrofoil_sql::outline::{outline, write_literal};
use hydrofoil_sql::{Literal, ObjectName, Query, Scope, StoredQuery, bind};

use super::needs::{Demand, select_list};
use super::proposals::Proposal;
use super::provisional::Provisional;
use super::{DATABASE, query_like, view_name};
use crate::definition::in_context_of;
use crate::{Database, Verdict, Views};

const TIMED_RUNS_ON_VIEWS: usize = 3;

pub struct Accelerated {
    /// The query with a value for each `?`.
    example: StoredQuery,
    pub views: Vec<Proposal>,
}

impl Views {
    /// Creates nothing. The query runs with `variables`, and the statements are for a session with `written_for`.
    pub async fn design_for(
        &self,
        name: Option<&ObjectName>,
        query: &Query,
        scope: &Scope,
        (variables, written_for): (&Variables, &Variables),
    ) -> Result<Accelerated> {
        if !query.files_calls()?.is_empty() {
            return Err(Error::unsupported("no view can read FILES(); attach the files with CREATE EXTERNAL CATALOG"));
        }
        let own_database = scope.database.as_deref().filter(|_| scope.catalog == DEFAULT_CATALOG);
        let home = Scope::new(DEFAULT_CATALOG, Some(own_database.unwrap_or(DATABASE)));
        let name = name.map(|name| home.table(name)).transpose()?;
        let database = name.as_ref().map_or(own_database.unwrap_or(DATABASE), |name| &name.database);
        if let Some(name) = &name {
            crate::ddl::check_place(name)?;
            crate::check_name(&name.table)?;
        }
        if database != DATABASE {
            Database::require(&self.storage.metadata().snapshot(), database)?;
        }

        let example = self.example(query, scope, variables).await?;
        let text = query.with_literals(|_, literal| match literal {
            Literal::Null => "?".to_owned(),
            _ => write_literal(literal, variables),
        });
        let demand = |allows_months| {
            let (template, examples) = (StoredQuery { text: text.clone(), ..example.clone() }, vec![example.clone()]);
            [Demand { template, examples, runs: 1, time: Duration::ZERO, allows_months }]
        };
        let mut proposals = self.propose(&demand(false), written_for, (database, "")).await;
        if proposals.views.is_empty() {
            proposals.views = self.propose(&demand(true), written_for, (database, "")).await.views;
        }
        if proposals.views.is_empty() {
            let no_table = || Error::invalid("no view can help, because it reads no table; run it as it is");
            return Err(proposals.refusals.into_iter().next().unwrap_or_else(no_table));
        }
        let named = proposals.views.into_iter().enumerate().map(|(place, view)| match &name {
            Some(name) if place == 0 => view.renamed(name.clone()),
            Some(name) => view.renamed(view_name(database, &format!("{}_{}", name.table, place + 1))),
            None => view,
        });
        Ok(Accelerated { example, views: named.collect() })
    }

    /// `CREATE DATABASE`, if the views need one.
    pub fn database_statement(&self, views: &[Proposal]) -> Option<String> {
        let database = &views.first()?.name.database;
        let statement = format!("CREATE DATABASE IF NOT EXISTS {DEFAULT_CATALOG}.{}", quote_identifier(database));
        Database::require(&self.storage.metadata().snapshot(), database).is_err().then_some(statement)
    }

    /// Builds the views, and gives them their true sizes. Returns the query's time without views, and with them.
    pub async fn accelerate(self: &Arc<Self>, design: &mut Accelerated, creator: &str) -> Result<(Duration, Duration)> {
        let mut provisional = Provisional::new(self);
        let proved = async {
            for view in &mut design.views {
                provisional.build(view, creator).await?;
            }
            let mut on_views = Duration::MAX;
            for _ in 0..TIMED_RUNS_ON_VIEWS {
                let (time, verdicts) = self.time(&design.example, true).await?;
                design.views.iter().try_for_each(|view| require_used(&view.name, &verdicts))?;
                on_views = on_views.min(time);
            }
            let (on_tables, _) = self.time(&design.example, false).await?;
            self.advisor.history.shape(&design.example.parse()?, &design.example).note_baseline(on_tables);
            Ok((on_tables, on_views))
        };
        let proved = proved.await;
        provisional.keep_if(proved).await
    }

    /// From pinning the tables to the last row.
    async fn time(&self, query: &StoredQuery, uses_views: bool) -> Result<(Duration, BTreeMap<TableName, Verdict>)> {
        let start = Instant::now();
        let mut resolved = self.resolve_now(query).await?;
        let mut plan = in_context_of(query, |context| bind(&query.parse()?, context, &resolved))?.plan;
        let mut verdicts = BTreeMap::new();
        if uses_views {
            let selection = self.select(plan, &[], &mut resolved, &query.variables()?).await?;
            (plan, verdicts) = (selection.plan, selection.verdicts);
        }
        self.engine.plan(&plan, &resolved.pins, &[]).await?.execute()?.try_for_each(|_| async { Ok(()) }).await?;
        Ok((start.elapsed(), verdicts))
    }

    /// A `?` without an argument takes a value that the tables hold, if a filter compares it with one, and else 1.
    async fn example(&self, query: &Query, scope: &Scope, variables: &Variables) -> Result<StoredQuery> {
        let mut example = StoredQuery::new(query, scope, variables, Vec::new());
        let mut open = Vec::new();
        example.text = query.with_literals(|index, literal| {
            open.extend((*literal == Literal::Null).then_some(index));
            write_literal(literal, variables)
        });
        if open.is_empty() {
            return Ok(example);
        }
        let resolved = self.resolve_now(&example).await?;
        // Mistakes in the query are reported as its own, and not as those of a piece.
        in_context_of(&example, |context| bind(query, context, &resolved))?;
        let outline = outline(query, scope, variables, variables, &resolved)?;
        if let (true, Some(obstacle)) = (outline.parts.is_empty(), outline.obstacles.first()) {
            return Err(Error::unsupported(format!("no view can help, because {obstacle}; write a value instead")));
        }
        let mut values = HashMap::new();
        for part in outline.parts.iter().filter(|part| !part.filters.is_empty()) {
            let texts: Vec<_> = part.filters.iter().map(|(term, _)| term.text.clone()).collect();
            let present: Vec<_> = texts.iter().map(|text| format!("({text}) IS NOT NULL")).collect();
            let text = format!("{} {} LIMIT 1", select_list(&texts), part.source.clauses(&present));
            if let Some(row) = self.first_rows(&query_like(&example, variables, text), &resolved).await? {
                values.extend(texts.into_iter().zip(row.columns().iter().map(|column| first_value(column))));
            }
        }
        example.text = query.with_literals(|index, literal| {
            let compared = outline.compared.iter().find(|(compared, _)| *compared == index);
            match (open.contains(&index), compared.and_then(|(_, subject)| values.get(subject))) {
                (false, _) => write_literal(literal, variables),
                (true, Some(value)) => write_literal(value, variables),
                (true, None) => "1".to_owned(),
            }
        });
        Ok(example)
    }
}

/// A time is cut to its day, as the bounds of ranges mostly are.
fn first_value(column: &dyn Array) -> Literal {
    let mut bytes = Vec::new();
    text::write_value(column, 0, &mut bytes);
    let text = String::from_utf8_lossy(&bytes).into_owned();
    let typed = match column.data_type() {
        DataType::Date32 | DataType::Timestamp(..) => parse::datetime(&text).map(|at| Literal::Date(at.date())),
        DataType::Boolean => Some(Literal::Bool(text == "1")),
        data_type if data_type.is_floating() => {
            text.parse().ok().filter(|number: &f64| number.is_finite()).map(Literal::Float)
        }
        data_type => data_type.is_numeric().then(|| Literal::Number(text.clone())),
    };
    typed.unwrap_or(Literal::Text(text))
}

fn require_used(view: &TableName, verdicts: &BTreeMap<TableName, Verdict>) -> Result<()> {
    let used = verdicts.iter().find(|(_, verdict)| matches!(verdict, Verdict::Used));
    Err(Error::invalid(match (verdicts.get(view), used) {
        (Some(Verdict::Used), _) => return Ok(()),
        (_, Some((other, _))) => format!("`{other}` answers it already, at no greater cost; use that view, or drop it"),
        (Some(reason), None) => format!("its view was built and dropped again, because {reason}"),
        (None, None) => "its view was built and dropped again, as it did not match; write the view yourself".to_owned(),
    }))
}
