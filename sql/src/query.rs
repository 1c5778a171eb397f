//! A parsed query, the scope that completes its names, and the form in which a view stores it.

use std::collections::HashSet;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, Visit, Visitor};
use datafusion::sql::sqlparser::tokenizer::Span;
use hydrofoil_conf::{Dialect, Error, ErrorKind, Result, TableName, TimeZone, Variables};
use serde::{Deserialize, Serialize};

use crate::files::{refused_in_view, without_properties};
use crate::parser::tokens::{Tokens, select_items};
use crate::{Lexed, ObjectName, Statement, lex, past};

#[derive(Clone)]
pub struct Query(Arc<Parsed>);

#[derive(Clone)]
struct Parsed {
    lexed: Lexed,
    tokens: Arc<Tokens>,
    syntax: Box<ast::Query>,
    text: String,
    /// Where the text starts in the statement.
    start: usize,
    hints: Vec<(String, String)>,
}

impl Query {
    pub(crate) fn new(
        lexed: Lexed,
        tokens: Arc<Tokens>,
        syntax: Box<ast::Query>,
        text: String,
        start: usize,
        hints: Vec<(String, String)>,
    ) -> Self {
        Self(Arc::new(Parsed { lexed, tokens, syntax, text, start, hints }))
    }

    /// As written.
    pub fn text(&self) -> &str {
        &self.0.text
    }

    pub fn dialect(&self) -> Dialect {
        self.lexed().mode().dialect
    }

    /// The settings of its `/*+ SET_VAR(name = value) */` hints.
    pub fn hints(&self) -> &[(String, String)] {
        &self.0.hints
    }

    /// Every table or view that it names, once each. `zone` is the one that it is bound in.
    pub fn tables(&self, scope: &Scope, zone: &TimeZone) -> Result<Vec<TableName>> {
        let lexed = self.lexed();
        let mut finder =
            TableFinder { scope, zone, lexed, levels: Vec::new(), seen: HashSet::new(), tables: Vec::new() };
        self.syntax().visit(&mut finder).break_value().map_or(Ok(finder.tables), Err)
    }

    pub(crate) fn rewritten(mut self, change: impl FnOnce(&mut ast::Query) -> Result<()>) -> Result<Self> {
        change(&mut Arc::make_mut(&mut self.0).syntax).map(|()| self)
    }

    pub(crate) fn syntax(&self) -> &ast::Query {
        &self.0.syntax
    }

    pub(crate) fn start(&self) -> usize {
        self.0.start
    }

    pub(crate) fn lexed(&self) -> &Lexed {
        &self.0.lexed
    }

    /// Each item of a select list, as written.
    pub(crate) fn item_texts(&self, select: &ast::Select) -> Vec<&str> {
        let items = match select.select_token.0.span {
            // The SELECT was supplied for a bare expression.
            span if span == Span::empty() => vec![self.text().trim_start_matches("SELECT ")],
            span => select_items(self.lexed().sql(), &self.0.tokens.list, span),
        };
        items.into_iter().map(|item| without_properties(item, self.lexed().mode())).collect()
    }
}

impl fmt::Debug for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Query").field(&without_properties(self.text(), self.lexed().mode())).finish()
    }
}

pub(crate) fn name_parts(name: &ast::ObjectName) -> ObjectName {
    name.0.iter().filter_map(|part| Some(part.as_ident()?.value.clone())).collect()
}

pub(crate) fn is_dual(name: &[String]) -> bool {
    matches!(name, [only] if only.eq_ignore_ascii_case("dual"))
}

struct TableFinder<'a> {
    scope: &'a Scope,
    zone: &'a TimeZone,
    lexed: &'a Lexed,
    levels: Vec<Level>,
    seen: HashSet<TableName>,
    tables: Vec<TableName>,
}

/// The CTEs of a query. They are its first subqueries, and each is visible once its own definition has ended.
struct Level {
    /// The next is last.
    pending: Vec<String>,
    visible: HashSet<String>,
}

impl Visitor for TableFinder<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<Error> {
        if query.with.as_ref().is_some_and(|with| with.recursive) {
            return ControlFlow::Break(crate::bind::unsupported("WITH RECURSIVE"));
        }
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        let pending = ctes.rev().map(|cte| cte.alias.name.value.clone()).collect();
        self.levels.push(Level { pending, visible: HashSet::new() });
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &ast::Query) -> ControlFlow<Error> {
        self.levels.pop();
        if let Some(parent) = self.levels.last_mut() {
            parent.visible.extend(parent.pending.pop());
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &ast::TableFactor) -> ControlFlow<Error> {
        let ast::TableFactor::Table { name, args: None, version, .. } = factor else {
            return ControlFlow::Continue(());
        };
        let name = name_parts(name);
        let is_cte = matches!(name.as_slice(), [only] if self.levels.iter().any(|level| level.visible.contains(only)));
        if !is_cte && !is_dual(&name) {
            match self.scope.table(&name).and_then(|table| past::name(&table, version.as_ref(), self.lexed, self.zone))
            {
                Ok(table) => self.tables.extend(self.seen.insert(table.clone()).then_some(table)),
                Err(error) => return ControlFlow::Break(error),
            }
        }
        ControlFlow::Continue(())
    }
}

/// The current catalog and database.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scope {
    pub catalog: String,
    pub database: Option<String>,
    /// A session's temporary tables, under their [hidden](TableName::hidden) names.
    #[serde(skip)]
    pub temporary: Vec<TableName>,
}

impl Scope {
    pub fn new(catalog: &str, database: Option<&str>) -> Self {
        Self { catalog: catalog.to_owned(), database: database.map(str::to_owned), temporary: Vec::new() }
    }

    /// A temporary table hides any other object of its name.
    pub fn table(&self, name: &ObjectName) -> Result<TableName> {
        let name = self.lasting_table(name)?;
        let hides = |own: &&TableName| {
            (&own.catalog, &own.database, own.shown()) == (&name.catalog, &name.database, name.table.as_str())
        };
        Ok(self.temporary.iter().find(hides).cloned().unwrap_or(name))
    }

    /// As if there were no temporary tables.
    pub fn lasting_table(&self, name: &ObjectName) -> Result<TableName> {
        match name.as_slice() {
            [catalog, database, table] => Ok(TableName::new(catalog, database, table)),
            [database, table] => Ok(TableName::new(&self.catalog, database, table)),
            [table] => match &self.database {
                Some(database) => Ok(TableName::new(&self.catalog, database, table)),
                None => Err(no_database(&format!("run USE first, or write database.{table}"))),
            },
            _ => Err(Error::invalid(format!(
                "`{}` is not a table name; write [[catalog.]database.]table",
                name.join(".")
            ))),
        }
    }

    /// The catalog and the database. `None` means the current one.
    pub fn database(&self, name: Option<&ObjectName>) -> Result<(String, String)> {
        match (name.map(Vec::as_slice), &self.database) {
            (Some([catalog, database]), _) => Ok((catalog.clone(), database.clone())),
            (Some([database]), _) | (None, Some(database)) => Ok((self.catalog.clone(), database.clone())),
            (None, None) => Err(no_database("run USE first, or name one")),
            (Some(parts), _) => {
                Err(Error::invalid(format!("`{}` is not a database name; write [catalog.]database", parts.join("."))))
            }
        }
    }
}

fn no_database(advice: &str) -> Error {
    Error::new(ErrorKind::NoDatabase, format!("no database is selected; {advice}"))
}

/// A view's definition, with all that its meaning depends on. It is stored, so the serialized form must not change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredQuery {
    pub text: String,
    pub dialect: Dialect,
    pub sql_mode: String,
    pub time_zone: TimeZone,
    pub scope: Scope,
    /// Empty if the columns keep the query's names.
    pub column_names: Vec<String>,
}

impl StoredQuery {
    pub fn new(query: &Query, scope: &Scope, variables: &Variables, column_names: Vec<String>) -> Self {
        Self {
            text: query.text().to_owned(),
            dialect: query.dialect(),
            sql_mode: variables.text("sql_mode").to_owned(),
            time_zone: variables.time_zone().clone(),
            scope: Scope { temporary: Vec::new(), ..scope.clone() },
            column_names,
        }
    }

    /// The settings under which it is read and bound.
    pub fn variables(&self) -> Result<Variables> {
        let mut variables = Variables::new(self.time_zone.clone());
        variables.set("sql_mode", Some(&self.sql_mode))?;
        variables.set("sql_dialect", (self.dialect == Dialect::Trino).then_some("trino"))?;
        Ok(variables)
    }

    pub fn tables(&self) -> Result<Vec<TableName>> {
        let query = self.parse()?;
        if !query.files_calls()?.is_empty() {
            return Err(refused_in_view());
        }
        query.tables(&self.scope, &self.time_zone)
    }

    pub fn parse(&self) -> Result<Query> {
        match lex(&self.text, &self.variables()?)?.parse()? {
            Statement::Query(query) => Ok(query),
            _ => Err(Error::internal("a stored definition is not a query")),
        }
    }
}
