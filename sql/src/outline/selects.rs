//! Walks a query. A SELECT that only joins, filters and projects is inlined, and any other becomes a part.

use std::collections::HashSet;

use datafusion::common::JoinType;
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr, SelectItem, SetExpr, TableFactor};
use hydrofoil_conf::{Error, ErrorKind, Result, TableName, TimeZone, Variables, quote_identifier};

use super::expressions::{
    MAX_DEPTH, Named, Speller, aggregate, aggregates_in, bare, binary, chain, column, column_terms, comparisons,
    conjuncts, is_shallow, terms, values,
};
use super::joins::{Item, Rows};
use super::lifting::lift;
use super::{Outline, Part};
use crate::bind::{Ctes, join_type, unsupported};
use crate::parser::tokens::byte_range;
use crate::query::{is_dual, name_parts};
use crate::starrocks::operators::same_name;
use crate::{Query, Relation, Relations, Scope};

/// Inlining can double an expression at each level.
const MAX_INLINED_NODES: usize = 20_000;
const MAX_TABLES: usize = 200;
const NESTED: &str = "it reads the result of a grouped subquery";

pub struct Outliner<'a> {
    relations: &'a dyn Relations,
    time_zone: &'a TimeZone,
    written_for: &'a Variables,
    outline: Outline,
    /// Those of the part that is being read.
    aliases: HashSet<String>,
    nodes_left: usize,
    tables_left: usize,
}

/// Where a piece of syntax was written.
#[derive(Clone, Copy)]
struct Place<'a> {
    query: &'a Query,
    is_statement: bool,
    scope: &'a Scope,
    ctes: Option<&'a Ctes<'a>>,
}

impl<'a> Outliner<'a> {
    pub fn new(relations: &'a dyn Relations, time_zone: &'a TimeZone, written_for: &'a Variables) -> Self {
        let (outline, aliases) = Default::default();
        let (nodes_left, tables_left) = (MAX_INLINED_NODES, MAX_TABLES);
        Self { relations, time_zone, written_for, outline, aliases, nodes_left, tables_left }
    }

    pub fn run(mut self, query: &Query, scope: &Scope) -> Result<Outline> {
        self.query(shallow(query)?, Place { query, is_statement: true, scope, ctes: None }, false)?;
        Ok(self.outline)
    }

    fn query(&mut self, query: &ast::Query, place: Place, may_inline: bool) -> Result<Rows> {
        let definitions = query.with.as_ref().map_or(&[][..], |with| &with.cte_tables);
        let ctes = Ctes { definitions, parent: place.ctes };
        let place = Place { ctes: Some(&ctes), ..place };
        let order = match query.order_by.as_ref().map(|order| &order.kind) {
            Some(ast::OrderByKind::Expressions(keys)) => keys.iter().map(|key| &key.expr).collect(),
            _ => Vec::new(),
        };
        match query.body.as_ref() {
            SetExpr::Select(select) if may_inline && query.limit_clause.is_none() && is_plain(select) => {
                let mut rows = self.filtered(select, place, &[])?;
                rows.columns = self.items(select, &rows.columns, place)?;
                Ok(rows)
            }
            body => self.set(body, &order, place),
        }
    }

    fn set(&mut self, body: &SetExpr, order: &[&Expr], place: Place) -> Result<Rows> {
        let (mut pending, mut all) = (vec![body], Rows { obstacle: Some(NESTED), ..Rows::default() });
        while let Some(next) = pending.pop() {
            let outer_aliases = std::mem::take(&mut self.aliases);
            let rows = match next {
                SetExpr::Select(select) => self.part(select, order, place)?,
                SetExpr::Query(query) => self.query(query, place, false)?,
                SetExpr::SetOperation { left, right, .. } => {
                    pending.extend([&**right, &**left]);
                    Rows::default()
                }
                _ => Rows::default(),
            };
            self.aliases = outer_aliases;
            all.parts.extend(rows.parts);
            if all.columns.is_empty() {
                all.columns = rows.columns;
            }
        }
        Ok(all)
    }

    fn part(&mut self, select: &ast::Select, order: &[&Expr], place: Place) -> Result<Rows> {
        let mut rows = self.filtered(select, place, &[])?;
        let items = self.items(select, &rows.columns, place)?;
        let visible = [rows.columns.as_slice(), &items].concat();
        let mut results: Vec<Expr> = items.iter().map(|item| item.value.clone()).collect();
        for written in select.having.iter().chain(&select.qualify) {
            let test = self.spell(written, &visible, place)?;
            self.note_compared(&test, place);
            results.push(test);
        }
        for written in order {
            results.push(self.spell(written, &visible, place)?);
        }
        let mut keys = Vec::new();
        for written in grouping_keys(select) {
            let position =
                if let Expr::Value(value) = written { value.to_string().parse::<usize>().ok() } else { None };
            keys.extend(match position.and_then(|position| items.get(position.checked_sub(1)?)) {
                Some(item) => terms(&item.value),
                None => terms(&self.spell(written, &visible, place)?),
            });
        }
        let written_calls: Vec<Expr> = results.iter().flat_map(aggregates_in).collect();
        let is_aggregated = !keys.is_empty() || !written_calls.is_empty();
        if !is_aggregated {
            keys.extend(results.iter().flat_map(column_terms));
        }
        let mut calls = Vec::new();
        written_calls.into_iter().for_each(|call| lift(call, &mut keys, &mut calls));

        let source = rows.source();
        let mut filters = Vec::new();
        for predicate in &rows.predicates {
            self.note_compared(predicate, place);
            for found in comparisons(predicate) {
                filters.extend(terms(&found.subject).into_iter().map(|term| (term, found.test)));
            }
        }
        for &inner in &rows.parts {
            let inner = &mut self.outline.parts[inner];
            let on_keys = filters.iter().filter(|(term, _)| inner.keys.iter().any(|key| key.text == term.text));
            inner.filters.extend(on_keys.cloned());
        }
        match source {
            Ok(source) => {
                let is_grouped = is_aggregated || select.distinct == Some(ast::Distinct::Distinct);
                let aggregates = calls.into_iter().map(aggregate).collect();
                rows.parts.push(self.outline.parts.len());
                self.outline.parts.push(Part { source, is_grouped, keys, filters, aggregates });
            }
            Err(obstacle) => self.outline.obstacles.push(obstacle),
        }
        Ok(Rows { columns: items, parts: rows.parts, ..Rows::default() })
    }

    fn note_compared(&mut self, filter: &Expr, place: Place) {
        for found in comparisons(filter) {
            for (value, is_interval) in found.constants.iter().flat_map(values) {
                let index = place.query.lexed().literal_at(byte_range(value.span).start);
                let index = index.filter(|_| place.is_statement && !is_interval);
                self.outline.compared.extend(index.map(|index| (index, found.subject.to_string())));
            }
        }
    }

    /// FROM and WHERE. `outer` are the columns around a subquery.
    fn filtered(&mut self, select: &ast::Select, place: Place, outer: &[Named]) -> Result<Rows> {
        let mut rows = Rows::default();
        for table in &select.from {
            rows = rows.join(self.joined(table, place)?, JoinType::Inner, Vec::new());
        }
        let mut tests = Vec::from_iter(select.selection.iter().flat_map(|test| chain(test, &BinaryOperator::And)));
        // A subquery is joined to all the tables, so the equalities between those come first.
        tests.sort_by_key(|test| matches!(test, Expr::Exists { .. } | Expr::InSubquery { .. }));
        for test in tests {
            let visible = [&rows.columns, outer].concat();
            let (tested, subquery, kind) = match &test {
                Expr::Exists { subquery, negated: false } => (None, Some(subquery), JoinType::LeftSemi),
                Expr::Exists { subquery, negated: true } => (None, Some(subquery), JoinType::LeftAnti),
                Expr::InSubquery { expr, subquery, negated: false } => (Some(expr), Some(subquery), JoinType::LeftSemi),
                Expr::InSubquery { expr, subquery, negated: true } => (Some(expr), Some(subquery), JoinType::LeftAnti),
                _ => (None, None, JoinType::Inner),
            };
            let subquery = subquery.filter(|query| query.with.is_none() && query.limit_clause.is_none());
            let Some(inner) = subquery.and_then(|query| query.body.as_select()).filter(|inner| is_plain(inner)) else {
                rows.predicates.extend(conjuncts(&self.spell(&test, &visible, place)?));
                continue;
            };
            let (side, mut on) = (self.filtered(inner, place, &visible)?, Vec::new());
            if let Some(tested) = tested {
                let tested = self.spell(tested, &visible, place)?;
                let columns = self.items(inner, &side.columns, place)?;
                if kind == JoinType::LeftAnti {
                    rows.exclude(&tested, Rows { columns, ..side });
                    continue;
                }
                on.extend(columns.into_iter().next().map(|item| binary(tested, BinaryOperator::Eq, item.value)));
            }
            rows = rows.join(side, kind, on);
        }
        Ok(rows)
    }

    fn items(&mut self, select: &ast::Select, columns: &[Named], place: Place) -> Result<Vec<Named>> {
        let mut items = Vec::new();
        for item in &select.projection {
            let (written, name) = match item {
                SelectItem::ExprWithAlias { expr, alias } => (expr, alias.value.clone()),
                SelectItem::UnnamedExpr(expr) => match bare(expr) {
                    Expr::Identifier(name) => (expr, name.value.clone()),
                    Expr::CompoundIdentifier(names) => (expr, names[names.len() - 1].value.clone()),
                    _ => (expr, expr.to_string()),
                },
                SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(table), _) => {
                    items.extend(columns.iter().filter(|column| column.table.ends_with(&name_parts(table))).cloned());
                    continue;
                }
                _ => {
                    items.extend(columns.iter().cloned());
                    continue;
                }
            };
            items.push(Named { table: Vec::new(), name, value: self.spell(written, columns, place)? });
        }
        Ok(items)
    }

    fn joined(&mut self, table: &ast::TableWithJoins, place: Place) -> Result<Rows> {
        let mut rows = self.factor(&table.relation, place)?;
        for join in &table.joins {
            let (kind, constraint) = join_type(&join.join_operator)?;
            let other = self.factor(&join.relation, place)?;
            let equate = |name: &str| {
                let find = |side: &Rows| side.columns.iter().find(|column| same_name(&column.name, name)).cloned();
                Some(binary(find(&rows)?.value, BinaryOperator::Eq, find(&other)?.value))
            };
            let on = match constraint {
                ast::JoinConstraint::On(test) => {
                    conjuncts(&self.spell(test, &[rows.columns.as_slice(), &other.columns].concat(), place)?)
                }
                ast::JoinConstraint::Using(names) => {
                    names.iter().filter_map(|name| equate(&name_parts(name).join("."))).collect()
                }
                ast::JoinConstraint::Natural => rows.columns.iter().filter_map(|column| equate(&column.name)).collect(),
                ast::JoinConstraint::None => Vec::new(),
            };
            rows = rows.join(other, kind, on);
        }
        Ok(rows)
    }

    fn factor(&mut self, factor: &TableFactor, place: Place) -> Result<Rows> {
        self.tables_left = self.tables_left.checked_sub(1).ok_or_else(too_large)?;
        let (mut rows, alias) = match factor {
            TableFactor::Table { name, alias, args: None, version: None, .. } => {
                (self.named(name_parts(name), place)?, alias)
            }
            TableFactor::Table { args: None, .. } => return Err(unsupported("a view for a past version of a table")),
            TableFactor::Derived { subquery, alias, .. } => {
                (renamed(self.query(subquery, place, true)?, &[], Vec::new()), alias)
            }
            TableFactor::NestedJoin { table_with_joins, .. } => return self.joined(table_with_joins, place),
            _ => return Err(unsupported("a view for a table function")),
        };
        if let Some(alias) = alias {
            rows = renamed(rows, std::slice::from_ref(&alias.name.value), column_names(alias));
        }
        Ok(rows)
    }

    fn named(&mut self, name: Vec<String>, place: Place) -> Result<Rows> {
        if let ([only], Some(ctes)) = (name.as_slice(), place.ctes)
            && let Some((cte, visible)) = ctes.find(only)
        {
            let rows = self.query(&cte.query, Place { ctes: Some(&visible), ..place }, true)?;
            return Ok(renamed(rows, &name, column_names(&cte.alias)));
        }
        if is_dual(&name) {
            return Ok(Rows::default());
        }
        let table = place.scope.table(&name)?;
        let path = [table.catalog.clone(), table.database.clone(), table.table.clone()];
        match self.relations.relation(&table)? {
            Relation::Table(source) => {
                let names = source.schema().fields().iter().map(|field| field.name().clone()).collect();
                Ok(self.table(table, &path, names))
            }
            // It is in another dialect, so it stays a name.
            Relation::ForeignView(view) => {
                Ok(self.table(table, &path, view.columns.iter().map(|column| column.name.clone()).collect()))
            }
            Relation::View(view) if view.dialect != self.written_for.dialect() => {
                Err(unsupported(&format!("a view for `{table}`, which was defined in another dialect,")))
            }
            Relation::View(view) if view.time_zone != *self.time_zone => {
                Err(unsupported(&format!("a view for `{table}`, which was defined in another time zone,")))
            }
            Relation::View(view) => {
                let query = view.parse()?;
                let place = Place { query: &query, is_statement: false, scope: &view.scope, ctes: None };
                Ok(renamed(self.query(shallow(&query)?, place, true)?, &path, view.column_names.clone()))
            }
        }
    }

    fn table(&mut self, table: TableName, path: &[String], names: Vec<String>) -> Rows {
        let (mut alias, mut text) =
            (table.table.clone(), path.iter().map(|part| quote_identifier(part)).collect::<Vec<_>>().join("."));
        let mut uses = 1;
        while !self.aliases.insert(alias.clone()) {
            uses += 1;
            alias = format!("{}_{uses}", table.table);
        }
        if uses > 1 {
            text = format!("{text} AS {}", quote_identifier(&alias));
        }
        let named = |name: String| Named { table: path.to_vec(), value: column(&alias, &name), name };
        Rows {
            items: vec![Item { is_table: true, text, aliases: [quote_identifier(&alias)].into() }],
            columns: names.into_iter().map(named).collect(),
            ..Rows::default()
        }
    }

    fn spell(&mut self, written: &Expr, columns: &[Named], place: Place) -> Result<Expr> {
        let mut speller = Speller {
            columns,
            lexed: place.query.lexed(),
            is_statement: place.is_statement,
            written_for: self.written_for,
            subqueries: Vec::new(),
            nodes_left: &mut self.nodes_left,
        };
        let spelt = speller.spell(written).ok_or_else(too_large)?;
        for subquery in speller.subqueries {
            self.query(&subquery, place, false)?;
        }
        Ok(spelt)
    }
}

/// Whether it gives one row for each row that passes its WHERE, computed from that row alone.
fn is_plain(select: &ast::Select) -> bool {
    let is_window = |part: &Expr| match part {
        Expr::Function(call) if call.over.is_some() => std::ops::ControlFlow::Break(()),
        _ => std::ops::ControlFlow::Continue(()),
    };
    let is_computed_alone = |item: &SelectItem| match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => {
            aggregates_in(expr).is_empty() && ast::visit_expressions(expr, is_window).is_continue()
        }
        _ => true,
    };
    select.distinct != Some(ast::Distinct::Distinct)
        && select.having.is_none()
        && select.qualify.is_none()
        && grouping_keys(select).is_empty()
        && select.projection.iter().all(is_computed_alone)
}

fn grouping_keys(select: &ast::Select) -> Vec<&Expr> {
    let ast::GroupByExpr::Expressions(elements, _) = &select.group_by else { return Vec::new() };
    let mut keys = Vec::new();
    for element in elements {
        match element {
            Expr::GroupingSets(sets) | Expr::Rollup(sets) | Expr::Cube(sets) => keys.extend(sets.iter().flatten()),
            key => keys.push(key),
        }
    }
    keys
}

fn column_names(alias: &ast::TableAlias) -> Vec<String> {
    alias.columns.iter().map(|column| column.name.value.clone()).collect()
}

/// Columns beyond `names` keep theirs.
fn renamed(mut rows: Rows, table: &[String], names: Vec<String>) -> Rows {
    rows.columns.iter_mut().for_each(|column| column.table = table.to_vec());
    rows.columns.iter_mut().zip(names).for_each(|(column, name)| column.name = name);
    rows
}

fn shallow(query: &Query) -> Result<&ast::Query> {
    Some(query.syntax()).filter(|syntax| is_shallow(*syntax)).ok_or_else(too_large)
}

fn too_large() -> Error {
    let limits = format!("{MAX_TABLES} tables, {MAX_INLINED_NODES} terms, or {MAX_DEPTH} SELECTs or chained operators");
    Error::new(ErrorKind::ResourceLimit, format!("the query has more than {limits}; accelerate its parts one by one"))
}
