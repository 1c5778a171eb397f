//! How large a table is, for choices that are made before a query is planned.

use std::sync::Arc;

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
}
