//! Asks the matcher whether a view would answer queries, without creating it.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::ScanSource;
use hydrofoil_rewrite::{Candidate, Settings, rewrite};
use hydrofoil_sql::StoredQuery;
use hydrofoil_storage::ColumnType;

use super::design::create_statement;
use super::{DATABASE, declared, view_name};
use crate::Resolved;
use crate::definition::Definition;

/// Fails with the reason unless the view answers a part of each of `queries`, which are normalized.
/// Gives the type of each column that it would store. With `trusts_states`, no group is taken to pass a state's limit.
pub(super) fn try_view(
    query: StoredQuery,
    queries: &[Arc<LogicalPlan>],
    trusts_states: bool,
    resolved: &Resolved,
) -> Result<Vec<ColumnType>> {
    let name = view_name(DATABASE, "trial");
    // No view can have this name.
    let view = Arc::new(declared(&view_name(DATABASE, ""), &create_statement(&name, "", &query.text), query, "")?);
    let definition = Definition::bind(&view, resolved)?;
    let refused = |refusal| Error::unsupported(format!("its view could not be used, because {refusal}"));
    let shape = definition.shape.as_ref().map_err(|refusal| refused(refusal.clone()))?;
    if !definition.is_repeatable {
        return Err(Error::unsupported("it reads a table that has no versions to show that a view is fresh"));
    }
    let fields = definition.columns.iter().map(|(name, column_type, _)| Field::new(name, column_type.to_arrow(), true));
    let source = ScanSource::materialized_view(Arc::new(Schema::new(fields.collect::<Vec<_>>())));
    let scan = LogicalPlanBuilder::scan(name.to_reference(), source, None)?.build()?;
    let without_nulls = &Vec::from_iter((0..definition.columns.len()).filter(|_| trusts_states));
    // No key is taken on trust, and the tables may add no rows.
    let candidates = [Candidate { shape, scan: &scan, rows: 0, sort_key: &[], without_nulls, constraints: &[] }];
    let settings = Settings { arguments: &[], allows_union: false, is_forced: true, table_rows: &Default::default() };
    for query in queries {
        rewrite(LogicalPlan::clone(query), &candidates, &settings)?.outcomes.remove(0).map_err(refused)?;
    }
    Ok(definition.columns.iter().map(|(_, column_type, _)| column_type.clone()).collect())
}
