//! Finds the tables that a listing is about. Conditions on names come first, so one look-up does not list a metastore.

use std::collections::BTreeSet;

use datafusion::arrow::array::AsArray;
use datafusion::logical_expr::{BinaryExpr, Expr, Like, Operator};
use hydrofoil_conf::{ErrorKind, Result, TableName};
use hydrofoil_engine::evaluate;

use crate::Instance;
use crate::listing::lines;

/// Past this many names, one listing is cheaper than a look-up for each.
const MOST_LOOK_UPS: usize = 16;

pub(crate) struct Browser<'a> {
    pub instance: &'a Instance,
    pub catalog: &'a str,
    /// Over `TABLE_SCHEMA`, `TABLE_NAME` and other columns. The caller applies them again.
    pub filters: &'a [Expr],
}

impl Browser<'_> {
    /// With each one's `TABLE_TYPE`.
    pub async fn wanted_tables(&self) -> Result<Vec<(TableName, &'static str)>> {
        let databases = match self.exact_names("TABLE_SCHEMA") {
            Some(names) => names.into_iter().collect(),
            None => self.instance.databases(self.catalog).await?,
        };
        let (tables, mut wanted) = (self.exact_names("TABLE_NAME"), Vec::new());
        for database in databases {
            if !self.admits("TABLE_SCHEMA", &database)? {
                continue;
            }
            let found = match self.instance.tables_among(self.catalog, &database, tables.as_ref()).await {
                Err(error) if error.kind == ErrorKind::UnknownDatabase => continue,
                found => found?,
            };
            for (table, kind) in found {
                if self.admits("TABLE_NAME", &table)? {
                    wanted.push((TableName::new(self.catalog, &database, table), kind));
                }
            }
        }
        Ok(wanted)
    }

    /// The few names that `column` can have, if they can be asked for directly. A metastore answers to a name in any
    /// letter case, so only a listing shows whether one with capitals is spelled that way.
    fn exact_names(&self, column: &str) -> Option<BTreeSet<String>> {
        let fewest =
            self.filters.iter().filter_map(|filter| allowed_values(filter, column)).min_by_key(BTreeSet::len)?;
        let is_plain = |name: &String| {
            !name.is_empty() && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        };
        (fewest.len() <= MOST_LOOK_UPS && fewest.iter().all(is_plain)).then_some(fewest)
    }

    /// Whether the filters that read only `column` keep `value`.
    pub fn admits(&self, column: &str, value: &str) -> Result<bool> {
        let row = lines(column, [value])?;
        let reads_only_it =
            |filter: &&Expr| filter.column_refs().iter().all(|read| read.name == column) && !filter.is_volatile();
        let rejects = |filter| {
            evaluate(filter, &row).is_ok_and(|kept| kept.as_boolean_opt().is_some_and(|kept| kept.true_count() == 0))
        };
        Ok(!self.filters.iter().filter(reads_only_it).any(rejects))
    }
}

/// The only values of `column` for which `filter` can be true, if it spells them out.
fn allowed_values(filter: &Expr, column: &str) -> Option<BTreeSet<String>> {
    let is_column = |side: &Expr| side.try_as_col().is_some_and(|read| read.name == column);
    let text = |side: &Expr| Some(side.as_literal()?.try_as_str()??.to_owned());
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::Eq if is_column(left) => Some([text(right)?].into()),
            Operator::Eq if is_column(right) => Some([text(left)?].into()),
            Operator::And => allowed_values(left, column).or_else(|| allowed_values(right, column)),
            Operator::Or => Some(&allowed_values(left, column)? | &allowed_values(right, column)?),
            _ => None,
        },
        Expr::InList(list) if !list.negated && is_column(&list.expr) => list.list.iter().map(text).collect(),
        Expr::Like(Like { negated: false, case_insensitive: false, escape_char: None | Some('\\'), expr, pattern })
            if is_column(expr) =>
        {
            let pattern = text(pattern)?;
            let pieces: Vec<_> = pattern.split("\\_").collect();
            pieces.iter().all(|piece| !piece.contains(['%', '_', '\\'])).then(|| [pieces.join("_")].into())
        }
        _ => None,
    }
}
