//! How large a table is, for choices that are made before a query is planned.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hydrofoil_conf::{Error, Result, TableName};

use crate::scan::{Scan, ScanRequest};
use crate::{Engine, Pins, ScanSource};

impl Engine {
    /// An estimate. It opens one file if the table's metadata has no counts.
    pub async fn table_rows(&self, table: &TableName, pins: &Pins) -> Result<u64> {
        let unpinned = || Error::internal(format!("{table} is not pinned"));
        let source = ScanSource::table(Arc::clone(&pins.get(table).ok_or_else(unpinned)?.info().schema));
        let request = match LogicalPlanBuilder::scan(table.to_reference(), source, Some(Vec::new()))?.plan() {
            LogicalPlan::TableScan(scan) => ScanRequest::new(scan)?,
            _ => None,
        };
        Ok(Scan::plan(&Arc::new(request.ok_or_else(unpinned)?), pins, &[], self).await?.rows_to_read())
    }

    /// About how many rows pruning leaves to the scans of a plan whose filters have sunk into them.
    pub async fn scanned_rows(&self, plan: &LogicalPlan, pins: &Pins, arguments: &[ScalarValue]) -> Result<u64> {
        let (mut requests, mut rows) = (Vec::new(), 0);
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                requests.extend(ScanRequest::new(scan)?);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        for request in requests {
            rows += Scan::plan(&Arc::new(request), pins, arguments, self).await?.rows_to_read();
        }
        Ok(rows)
    }
}
