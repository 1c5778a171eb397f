//! Rollups: the statements about them, and the queries that a synchronous view may have.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, TableFactor, TableWithJoins, visit_expressions};
use hydrofoil_conf::{Error, Result, TableName, quote_identifier};

use crate::parser::tokens::byte_range;
use crate::{ObjectName, Query};

#[derive(Debug, Clone, PartialEq)]
pub struct RollupClause {
    pub name: String,
    pub columns: Vec<String>,
    /// Empty unless `DUPLICATE KEY` is given.
    pub sort_key: Vec<String>,
}

#[derive(Debug, Clone)]
pub enum RollupStatement {
    Add { table: ObjectName, rollups: Vec<RollupClause> },
    Drop { table: ObjectName, names: Vec<String> },
}

impl Query {
    /// Refuses a query that is more than a selection or grouping of one table. Returns the columns of its `ORDER BY`.
    pub fn as_rollup(&self) -> Result<Vec<String>> {
        self.sole_table().ok_or_else(|| {
            Error::unsupported(
                "a synchronous view reads one table, with no join, subquery, window, HAVING or LIMIT; \
                 add REFRESH ASYNC for any other query",
            )
        })?;
        let Some(ast::OrderByKind::Expressions(keys)) = self.syntax().order_by.as_ref().map(|order| &order.kind) else {
            return Ok(Vec::new());
        };
        let column = |key: &ast::OrderByExpr| match &key.expr {
            Expr::Identifier(name) if key.options.asc != Some(false) => Ok(name.value.clone()),
            _ => Err(Error::unsupported("the ORDER BY of a synchronous view is its sort key; list only its columns")),
        };
        keys.iter().map(column).collect()
    }

    /// The text of a query that passed [`Self::as_rollup`], reading `table` in place of its own.
    pub fn reading(&self, table: &TableName) -> Option<String> {
        let (name, has_alias) = self.sole_table()?;
        let (first, last) = (name.0.first()?.as_ident()?, name.0.last()?.as_ident()?);
        let start_of = |part: &ast::Ident| byte_range(part.span).start - self.start();
        let mut written = [&table.catalog, &table.database, &table.table].map(|part| quote_identifier(part)).join(".");
        let mut edits = Vec::new();
        if !has_alias {
            written += &format!(" AS {}", quote_identifier(&last.value));
            // The old name is now an alias, which has no database before it.
            let whole = [&table.catalog, &table.database, &last.value];
            _ = visit_expressions(self.syntax(), |part| {
                if let Expr::CompoundIdentifier(parts) = part
                    && let Some(count) = [3, 2].into_iter().find(|&count| {
                        parts.len() > count
                            && parts[..count].iter().map(|part| &part.value).eq(whole[3 - count..].to_vec())
                    })
                {
                    edits.push((start_of(&parts[0])..start_of(&parts[count - 1]), String::new()));
                }
                ControlFlow::<()>::Continue(())
            });
        }
        edits.push((start_of(first)..byte_range(last.span).end - self.start(), written));
        edits.sort_by_key(|(bytes, _)| bytes.start);
        let mut text = self.text().to_owned();
        edits.into_iter().rev().for_each(|(bytes, written)| text.replace_range(bytes, &written));
        Some(text)
    }

    /// With whether it has an alias.
    fn sole_table(&self) -> Option<(&ast::ObjectName, bool)> {
        let query = Some(self.syntax()).filter(|query| query.with.is_none() && query.limit_clause.is_none())?;
        let select = query.body.as_select().filter(|select| select.having.is_none() && select.qualify.is_none())?;
        let needs_other_rows = visit_expressions(query, |part| match part {
            Expr::Subquery(_) | Expr::Exists { .. } | Expr::InSubquery { .. } => ControlFlow::Break(()),
            Expr::Function(call) if call.over.is_some() => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        });
        match select.from.as_slice() {
            [TableWithJoins { relation: TableFactor::Table { name, alias, args: None, version: None, .. }, joins }]
                if joins.is_empty() && needs_other_rows.is_continue() =>
            {
                Some((name, alias.is_some()))
            }
            _ => None,
        }
    }
}
