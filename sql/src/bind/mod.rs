//! Binds a query's names and clauses, and builds its logical plan.
//!
//! The plan is fully coerced. Every table in it has its own qualifier, so that no rule can confuse two columns.

mod call;
mod expr;
mod foreign;
mod from;
mod grouping;
mod names;
mod parameter;
mod query;
mod random;
mod select;
mod subquery;
mod trino;
mod unnest;
mod values;
mod window;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::Schema;
use chrono::{DateTime, Utc};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan, Subquery, TableSource};
use datafusion::sql::sqlparser::ast;
use hydrofoil_conf::{Error, ForeignView, Result, TableName, Variables};

pub(crate) use self::from::join_type;
pub(crate) use self::names::Ctes;
use self::names::{Block, Clause, Columns, Site};
use self::parameter::Lifter;
pub use self::parameter::Parameter;
pub use self::values::{InsertedValue, bind_values};
use crate::foreign::Rules;
use crate::limits::{self, Limit};
use crate::trino::Type;
use crate::typed::Typed;
use crate::{Query, Scope, StoredQuery, lex, parser};

pub enum Relation {
    Table(Arc<dyn TableSource>),
    View(Arc<StoredQuery>),
    ForeignView(Arc<ForeignView>),
}

pub trait Relations: Sync {
    fn relation(&self, name: &TableName) -> Result<Relation>;

    /// Trino keeps the microseconds of such a table's timestamps, whatever its settings.
    fn is_iceberg(&self, _: &TableName) -> bool {
        false
    }

    /// Whether a row, which has `columns`, is in one of the named partitions. `None` if that cannot be asked here.
    fn is_in_partitions(&self, _table: &TableName, _names: &[String], _columns: &[Expr]) -> Option<Result<Expr>> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub scope: &'a Scope,
    pub variables: &'a Variables,
    /// By name in lower case, without the `@`.
    pub user_variables: &'a HashMap<String, ScalarValue>,
    pub user: &'a str,
    pub connection_id: u32,
    /// Of the connection's statement before this one.
    pub last_query_id: Option<uuid::Uuid>,
    pub now: DateTime<Utc>,
    /// Whether the literals that filters compare with become [`Parameter`]s.
    pub lift_literals: bool,
}

#[derive(Debug, Clone)]
pub struct Bound {
    /// Unoptimised, with unique field names and with logical views inlined.
    pub plan: LogicalPlan,
    /// As the user sees them, so perhaps with duplicates.
    pub column_names: Vec<String>,
    /// Each column's type, for a query in Trino's dialect.
    pub trino_types: Vec<String>,
    /// `parameters[k]` is the placeholder `$k+1`.
    pub parameters: Vec<Parameter>,
    /// False if the plan holds the time, a random value or something of the session's.
    pub is_repeatable: bool,
}

impl Bound {
    /// A table would hold a `char` as text that ends with spaces, which no longer equals the text without them.
    pub fn require_storable(&self) -> Result<()> {
        let is_padded =
            |text: &String| text.parse().is_ok_and(|own: Type| own.has(|inner| matches!(inner, Type::Char(_))));
        match self.column_names.iter().zip(&self.trino_types).find(|(_, own)| is_padded(own)) {
            Some((name, own)) => Err(Error::unsupported(format!(
                "column `{name}` is {own}, which cannot be stored; make it a varchar with rtrim"
            ))),
            None => Ok(()),
        }
    }
}

pub fn bind(query: &Query, context: &Context, relations: &dyn Relations) -> Result<Bound> {
    let mut kept_constant = HashSet::new();
    loop {
        let statement = Shared::new(relations);
        let lifter = Lifter::new(&kept_constant);
        let binder = Binder { shared: &statement, context, query, lifter: &lifter, foreign: None };
        let rows = binder.query(query.syntax(), Block { ctes: None, outer: None, lifts: context.lift_literals })?;
        let (rows, trino_types) = binder.result(rows)?;
        match lifter.finish() {
            Ok(parameters) => {
                let is_repeatable = statement.is_repeatable.get();
                return Ok(Bound { plan: rows.plan, column_names: rows.names, trino_types, parameters, is_repeatable });
            }
            Err(used_both_ways) => kept_constant.extend(used_both_ways),
        }
    }
}

/// Binds an expression over a plain schema. Its columns come back unqualified, under the schema's own names.
pub fn bind_expression(text: &str, schema: &Schema, context: &Context) -> Result<Expr> {
    struct NoRelations;
    impl Relations for NoRelations {
        fn relation(&self, name: &TableName) -> Result<Relation> {
            Err(Error::invalid(format!("this expression cannot read table `{name}`")))
        }
    }

    let query = parser::expression(&lex(text, context.variables)?)?;
    let items = query.syntax().body.as_select().map(|select| select.projection.as_slice());
    let Some([ast::SelectItem::UnnamedExpr(written)]) = items else {
        return Err(Error::invalid(format!("`{text}` is not an expression")));
    };
    let columns = Columns::new(
        &[],
        schema.fields().iter().map(|field| {
            let expr = Expr::Column(Column::new_unqualified(field.name()));
            (field.name().clone(), Typed::new(expr, field.data_type().clone()).normalized())
        }),
    );
    let kept_constant = HashSet::new();
    let binder = Binder {
        shared: &Shared::new(&NoRelations),
        context,
        query: &query,
        lifter: &Lifter::new(&kept_constant),
        foreign: None,
    };
    let block = Block { ctes: None, outer: None, lifts: false };
    Ok(binder.expr(written, &Site::new(block, &columns, Clause::Standalone))?.expr)
}

/// Binds one text: the statement's, or that of a view inside it.
struct Binder<'a> {
    shared: &'a Shared<'a>,
    context: &'a Context<'a>,
    query: &'a Query,
    lifter: &'a Lifter<'a>,
    /// Set inside another engine's view.
    foreign: Option<Rules<'a>>,
}

/// What a statement and its views have in common.
struct Shared<'a> {
    relations: &'a dyn Relations,
    is_repeatable: Cell<bool>,
    qualifiers: RefCell<Namer>,
    /// The columns that are a `bitmap` or an `hll`.
    sets: RefCell<HashMap<Column, String>>,
    /// The views being inlined, outermost first.
    open_views: RefCell<Vec<TableName>>,
    expression_depth: Cell<usize>,
    query_depth: Cell<usize>,
    subquery_depth: Cell<usize>,
    queries: Cell<usize>,
    terms: Cell<usize>,
}

impl<'a> Shared<'a> {
    fn new(relations: &'a dyn Relations) -> Self {
        Self {
            relations,
            is_repeatable: Cell::new(true),
            qualifiers: RefCell::default(),
            sets: RefCell::default(),
            open_views: RefCell::default(),
            expression_depth: Cell::new(0),
            query_depth: Cell::new(0),
            subquery_depth: Cell::new(0),
            queries: Cell::new(0),
            terms: Cell::new(0),
        }
    }

    fn count_query(&self) -> Result<()> {
        spend(&self.queries, 1, &limits::QUERIES)
    }

    fn count_terms(&self, count: usize) -> Result<()> {
        spend(&self.terms, count, &limits::TERMS)
    }

    /// Called on whatever repeats an operand, as nesting such forms makes a plan grow exponentially.
    fn count_copy(&self, expr: &Expr) -> Result<()> {
        // A step of a subquery costs the optimiser far more than a term does.
        const TERMS_PER_STEP: usize = 20;
        let count = |terms| Ok(self.count_terms(terms).map(|()| TreeNodeRecursion::Continue)?);
        expr.apply(|part| match subquery_of(part) {
            Some(inner) => inner.subquery.apply_with_subqueries(|_| count(TERMS_PER_STEP)),
            None => count(1),
        })?;
        Ok(())
    }

    fn copy(&self, value: &Typed) -> Result<Typed> {
        self.count_copy(&value.expr).map(|()| value.clone())
    }
}

fn spend(counter: &Cell<usize>, count: usize, limit: &Limit) -> Result<()> {
    counter.set(counter.get() + count);
    limit.check(counter.get())
}

/// One more level of nesting, until it is dropped.
struct Level<'a>(&'a Cell<usize>);

impl<'a> Level<'a> {
    fn enter(depth: &'a Cell<usize>, limit: &Limit) -> Result<Self> {
        spend(depth, 1, limit).map(|()| Self(depth))
    }
}

impl Drop for Level<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

/// Hands out each name once, and numbers the repeats.
#[derive(Default)]
struct Namer {
    requests: HashMap<String, usize>,
}

impl Namer {
    fn fresh(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while let Some(requests) = self.requests.get_mut(&name) {
            *requests += 1;
            name = format!("{name}_{requests}");
        }
        self.requests.insert(name.clone(), 1);
        name
    }
}

/// A bound query.
struct Rows {
    plan: LogicalPlan,
    names: Vec<String>,
    /// As in [`Typed`]. It may stop short of the last column.
    declared: Vec<Option<Type>>,
}

impl Rows {
    fn new(plan: LogicalPlan, names: Vec<String>) -> Self {
        Self { plan, names, declared: Vec::new() }
    }

    fn columns(&self) -> Vec<Typed> {
        let declared = self.declared.iter().cloned().chain(std::iter::repeat(None));
        outputs(&self.plan).zip(declared).map(|(column, declared)| Typed { declared, ..column }).collect()
    }

    /// With these values over its columns in place of them.
    fn projected(self, names: Vec<String>, values: Vec<Typed>) -> Result<Self> {
        let (values, declared): (Vec<_>, _) = values.into_iter().map(|value| (value.expr, value.declared)).unzip();
        Ok(Self { plan: select::project(self.plan, names.iter().map(String::as_str).zip(values))?, names, declared })
    }

    /// `change` takes each column's position too.
    fn map(self, change: impl Fn(usize, Typed) -> Result<Typed>) -> Result<Self> {
        let columns = self.columns();
        let changed = columns.iter().cloned().enumerate().map(|(position, column)| change(position, column));
        let changed = changed.collect::<Result<Vec<_>>>()?;
        if changed == columns {
            return Ok(Self { declared: changed.into_iter().map(|column| column.declared).collect(), ..self });
        }
        let names = self.names.clone();
        self.projected(names, changed)
    }
}

/// Each column of a plan, as an expression over it.
fn outputs(plan: &LogicalPlan) -> impl Iterator<Item = Typed> {
    plan.schema().iter().map(|column| Typed::new(Expr::Column(column.into()), column.1.data_type().clone()))
}

fn check_height(plan: &LogicalPlan) -> Result<()> {
    fn height(plan: &LogicalPlan) -> usize {
        1 + plan.inputs().into_iter().map(height).max().unwrap_or(0)
    }
    limits::PLAN_HEIGHT.check(height(plan))
}

fn subquery_of(expr: &Expr) -> Option<&Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery) => Some(subquery),
        Expr::Exists(exists) => Some(&exists.subquery),
        Expr::InSubquery(test) => Some(&test.subquery),
        _ => None,
    }
}

fn contains(expr: &Expr, test: impl Fn(&Expr) -> bool) -> bool {
    expr.exists(|part| Ok(test(part))).unwrap_or(true)
}

pub(crate) fn unsupported(feature: &str) -> Error {
    Error::unsupported(format!("{feature} is not supported"))
}

/// Refuses the first of these clauses that is present.
fn refuse_present(clauses: &[(&str, bool)]) -> Result<()> {
    clauses.iter().find(|(_, is_present)| *is_present).map_or(Ok(()), |(clause, _)| Err(unsupported(clause)))
}
