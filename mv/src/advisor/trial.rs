//! Asks the matcher whether a view would answer queries, without creating it.

use std::sync::Arc;

use chrono::Utc;
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::ScanSource;
use hydrofoil_rewrite::{Candidate, Settings, rewrite};
use hydrofoil_sql::{Schedule, StoredQuery};
use hydrofoil_storage::ColumnType;

use super::{DATABASE, view_name};
use crate::definition::Definition;
use crate::{MaterializedView, Resolved};

/// Fails with the reason unless the view answers a part of each of `queries`, which are normalized.
/// Gives the type of each column that it would store.
pub(super) fn try_view(query: StoredQuery, queries: &[&LogicalPlan], resolved: &Resolved) -> Result<Vec<ColumnType>> {
    let view = Arc::new(MaterializedView {
        id: 0,
        // No view can have this name.
        name: view_name(DATABASE, ""),
        query: Arc::new(query),
        columns: Vec::new(),
        comment: None,
        partition_by: Vec::new(),
        hash_by: Vec::new(),
        buckets: None,
        order_by: Vec::new(),
        deferred: true,
        schedule: Schedule::Manual,
        scheduled_since: Utc::now(),
        properties: Default::default(),
        inactive_reason: None,
        unmatchable_reason: None,
        creator: String::new(),
        broken_reason: None,
        retention: None,
        deferred_past: None,
    });
    let definition = Definition::bind(&view, resolved)?;
    let refused = |refusal| Error::unsupported(format!("its view could not be used, because {refusal}"));
    let shape = definition.shape.as_ref().map_err(|refusal| refused(refusal.clone()))?;
    if !definition.is_repeatable {
        return Err(Error::unsupported("it reads a table that has no versions to show that a view is fresh"));
    }
    let fields = definition.columns.iter().map(|(name, column_type, _)| Field::new(name, column_type.to_arrow(), true));
    let source = ScanSource::materialized_view(Arc::new(Schema::new(fields.collect::<Vec<_>>())));
    let scan = LogicalPlanBuilder::scan(view_name(DATABASE, "trial").to_reference(), source, None)?.build()?;
    // Nothing is taken on trust about its rows, and the tables may add none to them.
    let candidates = [Candidate { shape, scan: &scan, rows: 0, sort_key: &[], without_nulls: &[], constraints: &[] }];
    let settings = Settings { arguments: &[], allows_union: false, is_forced: true, table_rows: &Default::default() };
    for &query in queries {
        rewrite(query.clone(), &candidates, &settings)?.outcomes.remove(0).map_err(refused)?;
    }
    Ok(definition.columns.iter().map(|(_, column_type, _)| column_type.clone()).collect())
}
