//! Plans that find a row which breaks a key, in whole tables or among what has changed in them.

use std::sync::Arc;

use datafusion::common::{Column, JoinType, TableReference};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use hydrofoil_conf::{Result, TableName};
use hydrofoil_engine::ScanSource;
use hydrofoil_functions::aggregate;
use hydrofoil_rewrite::delta::TableChanges;
use hydrofoil_rewrite::{Constraint, Key};

use crate::Resolved;

/// Some rows of a table, and a key's columns in them.
struct Keyed {
    rows: LogicalPlanBuilder,
    columns: Vec<Expr>,
}

/// The constraint holds if none of them gives a row. With `changes`, it is known to have held before those.
pub(crate) fn violations(
    constraint: &Constraint,
    resolved: &Resolved,
    changes: Option<&TableChanges>,
) -> Result<Vec<LogicalPlan>> {
    let scan = |key: &Key, part: &TableReference, alias: &str| -> Result<Keyed> {
        let schema = Arc::clone(&resolved.version(&TableName::from_reference(&key.table))?.info().schema);
        let rows = LogicalPlanBuilder::scan(part.clone(), ScanSource::table(schema), None)?.alias(alias)?;
        let column = |name| Expr::Column(Column::new(Some(TableReference::bare(alias)), name));
        Ok(Keyed { rows, columns: key.columns.iter().map(column).collect() })
    };
    let all = |key: &Key, alias| scan(key, &key.table, alias);
    let added = |key: &Key| {
        let part = changes.map_or(Some(&key.table), |changes| changes.get(&key.table)?.added.as_ref());
        part.map(|part| scan(key, part, "added")).transpose()
    };

    let mut found = Vec::new();
    match constraint {
        Constraint::NotNull(key) => {
            if let Some(added) = added(key)? {
                found.push(added.rows.filter(!all_present(&added.columns))?);
            }
        }
        Constraint::Unique(key) => {
            if let Some(added) = added(key)? {
                let Keyed { rows, columns } =
                    if changes.is_some() { all(key, "rows")?.join(JoinType::LeftSemi, added)? } else { added };
                let count = aggregate::count().call(vec![lit(1i64)]).alias("__rows");
                let counted = rows.filter(all_present(&columns))?.aggregate(columns, [count])?;
                found.push(counted.filter(ident("__rows").gt(lit(1i64)))?);
            }
        }
        Constraint::Foreign { child, parent } => {
            let mut suspects = Vec::from_iter(added(child)?);
            if let Some(removed) = changes.and_then(|changes| changes.get(&parent.table)?.removed.as_ref()) {
                suspects.push(all(child, "child")?.join(JoinType::LeftSemi, scan(parent, removed, "removed")?)?);
            }
            for children in suspects {
                found.push(children.join(JoinType::LeftAnti, all(parent, "parent")?)?.rows);
            }
        }
    }
    found.into_iter().map(|rows| Ok(rows.project([lit(true)])?.limit(0, Some(1))?.build()?)).collect()
}

impl Keyed {
    fn join(self, kind: JoinType, other: Self) -> Result<Self> {
        let on = self.columns.iter().cloned().zip(other.columns).map(|(own, other)| own.eq(other));
        Ok(Self { rows: self.rows.join_on(other.rows.build()?, kind, on)?, columns: self.columns })
    }
}

fn all_present(columns: &[Expr]) -> Expr {
    columns.iter().cloned().map(Expr::is_not_null).fold(lit(true), Expr::and)
}
