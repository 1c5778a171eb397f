//! What the SQL files in `tests/slt/sql` cannot show: statements, plans, parameters and limits.

mod limits;
mod parameters;
mod plans;
mod reference;
mod statements;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::config::ConfigOptions;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::prelude::{SessionConfig, SessionContext};
use hydrofoil_conf::{Error, ErrorKind, Result, TableName, TimeZone, Variables};

use crate::*;

struct Fixture {
    variables: Variables,
    scope: Scope,
    tables: HashMap<String, RecordBatch>,
    views: HashMap<String, Arc<StoredQuery>>,
}

impl Relations for Fixture {
    fn relation(&self, name: &TableName) -> Result<Relation> {
        if let Some(view) = self.views.get(&name.table) {
            return Ok(Relation::View(view.clone()));
        }
        let rows = self.tables.get(&name.table).ok_or_else(|| Error::new(ErrorKind::UnknownTable, name.to_string()))?;
        Ok(Relation::Table(provider_as_source(Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows.clone()]])?))))
    }
}

impl Fixture {
    /// Has an empty table `t(n int, price decimal(15,2), day date, name varchar)`.
    fn new() -> Self {
        let scope = Scope::new("lake", Some("shop"));
        let variables = Variables::new(TimeZone::default());
        let mut fixture = Self { variables, scope, tables: HashMap::new(), views: HashMap::new() };
        fixture.add_empty_table("t", "n:i price:m day:d name:s");
        fixture
    }

    /// After each column's colon stands a letter for its type: key, int, money, date or string.
    fn add_empty_table(&mut self, name: &str, columns: &str) {
        let fields = columns.split_whitespace().map(|column| {
            let (name, letter) = column.split_once(':').unwrap();
            let data_type = match letter {
                "k" => DataType::Int64,
                "i" => DataType::Int32,
                "m" => DataType::Decimal128(15, 2),
                "d" => DataType::Date32,
                _ => DataType::Utf8View,
            };
            Field::new(name, data_type, true)
        });
        self.tables.insert(name.into(), RecordBatch::new_empty(Arc::new(Schema::new(fields.collect::<Vec<_>>()))));
    }

    fn add_view(&mut self, name: &str, sql: &str) {
        let stored = StoredQuery::new(&self.query(sql).unwrap(), &self.scope, &self.variables, Vec::new());
        self.views.insert(name.into(), Arc::new(stored));
    }

    fn parse(&self, sql: &str) -> Result<Statement> {
        lex(sql, &self.variables)?.parse()
    }

    fn query(&self, sql: &str) -> Result<Query> {
        self.parse(sql).map(into_query)
    }

    fn with_context<T>(&self, lift_literals: bool, run: impl FnOnce(&Context) -> T) -> T {
        let (scope, variables, user_variables) = (&self.scope, &self.variables, &HashMap::new());
        run(&Context {
            scope,
            variables,
            user_variables,
            user: "root",
            connection_id: 1,
            last_query_id: None,
            now: chrono::Utc::now(),
            lift_literals,
        })
    }

    /// Also checks that DataFusion finds nothing left to coerce.
    fn bind_query(&self, query: &Query, lift_literals: bool) -> Result<Bound> {
        let bound = self.with_context(lift_literals, |context| bind(query, context, self))?;
        let coerced = TypeCoercion::new().analyze(bound.plan.clone(), &ConfigOptions::default())?;
        assert_eq!(coerced.display_indent().to_string(), bound.plan.display_indent().to_string());
        Ok(bound)
    }

    fn bind(&self, sql: &str) -> Result<Bound> {
        self.bind_query(&self.query(sql)?, false)
    }

    fn plan(&self, sql: &str) -> String {
        self.bind(sql).unwrap().plan.display_indent().to_string().replace("lake.shop.t.", "")
    }

    /// Each row, with `|` between its values.
    fn run(&self, sql: &str) -> Result<Vec<String>> {
        let plan = self.bind(sql)?.plan;
        // As in the engine: that check compares field ids, which DataFusion's two unions merge differently.
        let config = SessionConfig::new().set_bool("datafusion.execution.skip_physical_aggregate_schema_check", true);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let batches = runtime.block_on(async {
            SessionContext::new_with_config(config).execute_logical_plan(plan).await?.collect().await
        })?;
        let text = |batch: &RecordBatch, row| {
            let values = batch.columns().iter().map(|column| {
                let mut value = Vec::new();
                hydrofoil_functions::text::write_value(column, row, &mut value);
                String::from_utf8(value).unwrap()
            });
            values.collect::<Vec<_>>().join("|")
        };
        Ok(batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| text(batch, row))).collect())
    }
}

fn into_query(statement: Statement) -> Query {
    let Statement::Query(query) = statement else { panic!("not a query") };
    query
}
