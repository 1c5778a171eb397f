//! The clauses and table names that a view may have. Expressions are judged later, when their types are known.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, SetExpr, TableFactor, VisitMut, Visitor, VisitorMut};
use hydrofoil_conf::{Error, ForeignView, Result, ViewEngine};

use super::refusal;
use crate::Query;
use crate::query::{is_dual, name_parts};
use crate::scanner::{Kind, Lexeme, Scanner, unquote_name};
use crate::starrocks::operators::same_name;

/// Also takes the catalog off each table's name, having checked that it is the view's own.
pub fn admit(query: &mut ast::Query, view: &ForeignView) -> Result<()> {
    query.visit(&mut Checker { view, ctes: HashSet::new() }).break_value().map_or(Ok(()), Err)
}

/// False only if no `*` and no name in the query can stand for the column.
pub fn may_read(query: &Query, column: &str) -> bool {
    struct WildcardFinder;
    impl Visitor for WildcardFinder {
        type Break = ();

        fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
            if has_wildcard(select) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }

    let is_named = |lexeme: Lexeme| match (lexeme.kind, lexeme.text(query.text())) {
        (Kind::Word, name) => same_name(name, column),
        (Kind::QuotedName, name) => same_name(&unquote_name(name), column),
        _ => false,
    };
    Scanner::new(query.text(), query.lexed().mode()).any(is_named)
        || ast::Visit::visit(query.syntax(), &mut WildcardFinder).is_break()
}

pub fn has_wildcard(select: &ast::Select) -> bool {
    use ast::SelectItem::{QualifiedWildcard, Wildcard};
    select.projection.iter().any(|item| matches!(item, Wildcard(_) | QualifiedWildcard(..)))
}

struct Checker<'a> {
    view: &'a ForeignView,
    ctes: HashSet<String>,
}

impl Checker<'_> {
    fn refuse_present(&self, constructs: &[(&str, bool)]) -> ControlFlow<Error> {
        match constructs.iter().find(|(_, is_present)| *is_present) {
            Some((construct, _)) => ControlFlow::Break(refusal(self.view.engine, construct)),
            None => ControlFlow::Continue(()),
        }
    }

    fn table(&self, name: &mut ast::ObjectName) -> ControlFlow<Error> {
        let parts = name_parts(name);
        if matches!(parts.as_slice(), [only] if self.ctes.contains(only)) {
            return ControlFlow::Continue(());
        }
        // Hive quotes and completes every name. Impala and scripts register views in the same way, and do not.
        let is_quoted = name.0.iter().all(|part| part.as_ident().is_some_and(|part| part.quote_style.is_some()));
        let is_unexpanded = self.view.engine == ViewEngine::Hive && !(is_quoted && parts.len() > 1);
        let is_special = is_dual(&parts) || parts.iter().rev().nth(1).is_some_and(|name| name == "information_schema");
        self.refuse_present(&[
            (&format!("a name that Hive did not write, such as {name},"), is_unexpanded),
            (&format!("the table {name}"), is_special || parts.len() > 3),
        ])?;
        let catalog = if parts.len() == 3 { parts.first() } else { self.view.default_catalog.as_ref() };
        if let Some(catalog) = catalog.filter(|catalog| !self.view.own_catalog_names.contains(&catalog.to_lowercase()))
        {
            return ControlFlow::Break(Error::unsupported(format!(
                "it reads {name} from the {:?} catalog `{catalog}`; if that is this metastore, add it to the \
                 catalog's property \"catalog_names_in_views\"",
                self.view.engine
            )));
        }
        name.0.drain(..parts.len().saturating_sub(2));
        ControlFlow::Continue(())
    }
}

impl VisitorMut for Checker<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        self.ctes.extend(ctes.map(|cte| cte.alias.name.value.clone()));
        let mut bodies = vec![query.body.as_ref()];
        while let Some(body) = bodies.pop() {
            match body {
                SetExpr::Select(_) | SetExpr::Query(_) => {}
                SetExpr::SetOperation { left, right, .. } => {
                    // Hive takes them from left to right.
                    let binds_tighter = matches!(**right, SetExpr::SetOperation { .. });
                    let is_hive = self.view.engine == ViewEngine::Hive;
                    self.refuse_present(&[("INTERSECT after UNION or EXCEPT", is_hive && binds_tighter)])?;
                    bodies.extend([left.as_ref(), right.as_ref()]);
                }
                _ => self.refuse_present(&[("VALUES or TABLE", self.view.engine != ViewEngine::Trino)])?,
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        let has_sets = match &select.group_by {
            ast::GroupByExpr::Expressions(keys, modifiers) => {
                let is_set = |key: &Expr| match key {
                    Expr::Tuple(keys) => keys.is_empty(),
                    _ => matches!(key, Expr::Rollup(_) | Expr::Cube(_) | Expr::GroupingSets(_)),
                };
                !modifiers.is_empty() || keys.iter().any(is_set)
            }
            ast::GroupByExpr::All(_) => false,
        };
        let joins_after_comma = select.from.iter().skip(1).any(|table| !table.joins.is_empty());
        let is_trino = self.view.engine == ViewEngine::Trino;
        self.refuse_present(&[
            ("LATERAL VIEW", !select.lateral_views.is_empty()),
            // Some releases give no total for no rows.
            ("ROLLUP, CUBE or GROUPING SETS", has_sets && !is_trino),
            // The comma binds as tightly as JOIN there.
            ("JOIN after a comma in FROM", joins_after_comma && !is_trino),
        ])
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        match factor {
            TableFactor::Table { name, args: None, version: None, .. } => self.table(name),
            TableFactor::Derived { .. } | TableFactor::NestedJoin { .. } => ControlFlow::Continue(()),
            TableFactor::Table { name, .. }
                if self.view.engine == ViewEngine::Trino && name_parts(name) == ["unnest"] =>
            {
                ControlFlow::Continue(())
            }
            other => self.refuse_present(&[(&format!("FROM {other}"), true)]),
        }
    }
}
