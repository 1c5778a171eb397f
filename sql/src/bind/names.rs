//! What a name can refer to at each place in a query.

use std::rc::Rc;
use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast;
use hydrofoil_conf::{Error, ErrorKind, Result, did_you_mean};

use super::{Binder, contains};
use crate::starrocks::operators::same_name;
use crate::typed::Typed;

/// What a query inherits from those around it.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub ctes: Option<&'a Ctes<'a>>,
    /// Where it stands, if it is a subquery in an expression.
    pub outer: Option<&'a Site<'a>>,
    /// Whether its WHERE and HAVING may have parameters.
    pub lifts: bool,
}

#[derive(Clone, Copy)]
pub struct Ctes<'a> {
    pub definitions: &'a [ast::Cte],
    pub parent: Option<&'a Ctes<'a>>,
}

impl<'a> Ctes<'a> {
    /// A definition, and the CTEs that it can see.
    pub fn find(&self, name: &str) -> Option<(&'a ast::Cte, Ctes<'a>)> {
        match self.definitions.iter().position(|cte| cte.alias.name.value == name) {
            Some(index) => Some((&self.definitions[index], Ctes { definitions: &self.definitions[..index], ..*self })),
            None => self.parent?.find(name),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clause {
    On,
    Where,
    GroupBy,
    Select,
    Having,
    Qualify,
    OrderBy,
    AggregateArgument,
    /// VALUES, LIMIT, or an expression outside any query.
    Standalone,
}

impl Clause {
    pub fn name(self) -> &'static str {
        match self {
            Self::On => "ON",
            Self::Where => "WHERE",
            Self::GroupBy => "GROUP BY",
            Self::Select => "the select list",
            Self::Having => "HAVING",
            Self::Qualify => "QUALIFY",
            Self::OrderBy => "ORDER BY",
            Self::AggregateArgument => "the argument of an aggregate",
            Self::Standalone => "this place",
        }
    }

    /// Refuses an aggregate or a window function that the clause is evaluated too early for.
    pub fn check(self, expr: &Expr) -> Result<()> {
        let has_windows = matches!(self, Self::Select | Self::Qualify | Self::OrderBy);
        let kind = if !has_windows && contains(expr, |part| matches!(part, Expr::WindowFunction(_))) {
            "a window function"
        } else if !has_windows
            && self != Self::Having
            && contains(expr, |part| matches!(part, Expr::AggregateFunction(_)))
        {
            "an aggregate"
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("{kind} cannot stand in {}; compute it in a subquery", self.name())))
    }
}

/// A place where an expression stands.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub block: Block<'a>,
    pub columns: &'a Columns,
    pub clause: Clause,
    /// The select list, in the clauses that can name its items.
    pub items: &'a [Item],
    pub grouping_keys: &'a [Typed],
    pub windows: &'a [ast::NamedWindowDefinition],
    /// Those of the lambdas around it, the innermost first.
    pub parameters: &'a [(String, Typed)],
    /// Whether literals here may become parameters.
    pub lifts: bool,
}

impl<'a> Site<'a> {
    pub fn new(block: Block<'a>, columns: &'a Columns, clause: Clause) -> Self {
        Self { block, columns, clause, items: &[], grouping_keys: &[], windows: &[], parameters: &[], lifts: false }
    }
}

/// An item of a select list.
#[derive(Clone)]
pub struct Item {
    pub name: String,
    pub value: Typed,
}

#[derive(Clone)]
pub struct NamedColumn {
    /// An alias, or a table's three names.
    pub table: Rc<[String]>,
    pub name: String,
    pub value: Typed,
    /// A column that USING has merged is reached only through its table.
    pub needs_table: bool,
}

/// The columns of a FROM clause, in the order of `*`.
#[derive(Default)]
pub struct Columns(pub Vec<NamedColumn>);

impl Columns {
    pub fn new(table: &[String], columns: impl Iterator<Item = (String, Typed)>) -> Self {
        let table: Rc<[String]> = table.into();
        Self(
            columns
                .map(|(name, value)| NamedColumn { table: table.clone(), name, value, needs_table: false })
                .collect(),
        )
    }

    /// With no table, those that need none.
    pub fn of_table<'a>(&'a self, table: &[String]) -> impl Iterator<Item = (usize, &'a NamedColumn)> {
        let belongs = move |column: &NamedColumn| {
            if table.is_empty() { !column.needs_table } else { column.table.ends_with(table) }
        };
        self.0.iter().enumerate().filter(move |(_, column)| belongs(column))
    }

    pub fn position(&self, table: &[String], name: &str) -> Result<Option<usize>> {
        let mut found: Vec<_> = self.of_table(table).filter(|(_, column)| same_name(&column.name, name)).collect();
        // The exact spelling tells apart columns of one table that differ only in case.
        if found.iter().all(|(_, column)| column.table == found[0].1.table)
            && found.iter().any(|(_, column)| column.name == name)
        {
            found.retain(|(_, column)| column.name == name);
        }
        match found.as_slice() {
            [] => Ok(None),
            [(index, _)] => Ok(Some(*index)),
            _ => Err(Error::invalid(format!("column `{name}` is ambiguous; qualify it with its table, or rename one"))),
        }
    }

    /// Reads `[[[catalog.]database.]table.]column[.field...]`, and gives the column and the fields.
    fn resolve<'p>(&self, parts: &'p [String]) -> Result<Option<(&Typed, &'p [String])>> {
        for table_parts in (0..parts.len().min(4)).rev() {
            if let Some(index) = self.position(&parts[..table_parts], &parts[table_parts])? {
                return Ok(Some((&self.0[index].value, &parts[table_parts + 1..])));
            }
        }
        Ok(None)
    }
}

impl Binder<'_> {
    pub(super) fn column(&self, parts: &[String], site: &Site) -> Result<Typed> {
        let (value, fields) = match self.local_column(parts, site)? {
            Some(found) => found,
            None => outer_column(parts, site)?,
        };
        fields.iter().try_fold(value, |parent, name| self.field(parent, name))
    }

    fn local_column<'p>(&self, parts: &'p [String], site: &Site) -> Result<Option<(Typed, &'p [String])>> {
        if let Some((_, value)) = site.parameters.iter().find(|(name, _)| same_name(name, &parts[0])) {
            return Ok(Some((value.clone(), &parts[1..])));
        }
        let source = site.columns.resolve(parts);
        let prefers_item = match (&source, site.clause) {
            (_, clause) if self.trino().is_some() => clause == Clause::OrderBy,
            (Ok(None), _) | (_, Clause::OrderBy) | (Err(_), Clause::Having | Clause::GroupBy) => true,
            (Ok(Some((column, _))), Clause::Having) => !site.grouping_keys.contains(column),
            _ => false,
        };
        let mut items =
            site.items.iter().filter(|item| prefers_item && parts.len() == 1 && same_name(&item.name, &parts[0]));
        let found = match items.next() {
            Some(first) if items.any(|other| other.value != first.value) => {
                return Err(Error::invalid(format!(
                    "`{}` names several items of the select list; rename one",
                    parts[0]
                )));
            }
            Some(item) => Some((&item.value, &parts[1..])),
            None => source?,
        };
        found.map(|(value, fields)| Ok((self.shared.copy(value)?, fields))).transpose()
    }
}

fn outer_column<'p>(parts: &'p [String], site: &Site) -> Result<(Typed, &'p [String])> {
    for outer in std::iter::successors(site.block.outer, |outer| outer.block.outer) {
        if let Some((value, fields)) = outer.columns.resolve(parts)? {
            return Ok((seen_from_subquery(value.clone(), outer.columns)?, fields));
        }
    }
    Err(unknown_column(parts, site))
}

/// Turns an expression over `columns` into one that a subquery can use.
pub fn seen_from_subquery(value: Typed, columns: &Columns) -> Result<Typed> {
    let expr = value.expr.transform_up(|part| {
        let source = columns.0.iter().find(|column| column.value.expr == part);
        Ok(match (part, source) {
            (Expr::Column(column), Some(source)) => {
                let field = Arc::new(Field::new(&column.name, source.value.data_type.clone(), true));
                Transformed::yes(Expr::OuterReferenceColumn(field, column))
            }
            (other, _) => Transformed::no(other),
        })
    })?;
    Ok(Typed { expr: expr.data, ..value })
}

fn unknown_column(parts: &[String], site: &Site) -> Error {
    let (written, table) = (parts.join("."), &parts[..parts.len() - 1]);
    let known = site.columns.0.iter().map(|column| {
        let table = &column.table[column.table.len().saturating_sub(table.len())..];
        [table, std::slice::from_ref(&column.name)].concat().join(".")
    });
    let nearest = did_you_mean(&written, known.chain(site.items.iter().map(|item| item.name.clone())));
    let advice = if nearest.is_empty() { "; DESC lists a table's columns" } else { &nearest };
    Error::new(ErrorKind::UnknownColumn, format!("unknown column `{written}` in {}{advice}", site.clause.name()))
}
