//! `ANALYZE TABLE`: counts each column's distinct values in all the rows, where planning would judge by a sample.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlanBuilder;
use futures::TryStreamExt;
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_storage::Record;
use serde::{Deserialize, Serialize};

use super::ScanSource;
use super::packed::PackedRows;
use super::sketch::{Sketch, distinct_values};
use crate::{Engine, Pins};

/// It only guides estimates, so it may outlive the version that it was made from.
#[derive(Debug, Serialize, Deserialize)]
pub struct Analysis {
    table: TableName,
    rows: f64,
    distinct: HashMap<String, f64>,
}

impl Record for Analysis {
    const KIND: &'static str = "analysis";
}

impl Engine {
    /// Planning uses it from now on.
    pub fn keep_analysis(&self, analysis: Arc<Analysis>) {
        self.analyses.write().insert(analysis.table.clone(), analysis);
    }

    pub async fn analyze(&self, table: &TableName, pins: &Pins) -> Result<Analysis> {
        let version = pins.get(table).filter(|version| version.remote().is_none() && version.files().may_be_cached());
        let version = version.ok_or_else(|| {
            Error::unsupported(format!(
                "`{table}` keeps no statistics; analyse a lake table or a materialized view that is cached"
            ))
        })?;
        let schema = Arc::clone(&version.info().schema);
        let plain =
            (0..schema.fields().len()).filter(|column| !schema.field(*column).data_type().is_nested()).collect();
        let rows = LogicalPlanBuilder::scan(table.to_reference(), ScanSource::table(schema), Some(plain))?.build()?;
        let mut sketches: Vec<Sketch> = rows.schema().fields().iter().map(|_| Sketch::default()).collect();
        let mut batches = self.plan(&rows, pins, &[]).await?.execute()?;
        while let Some(batch) = batches.try_next().await? {
            let columns = PackedRows::from(batch).columns;
            sketches.iter_mut().zip(&columns).try_for_each(|(sketch, values)| sketch.add([values]))?;
        }
        let count = sketches.first().map_or(0, Sketch::rows) as f64;
        let counted = sketches.iter().map(|sketch| distinct_values(&[sketch], count).max(1.0));
        let distinct: HashMap<_, _> =
            rows.schema().fields().iter().map(|field| field.name().clone()).zip(counted).collect();
        Ok(Analysis { table: table.clone(), rows: count, distinct })
    }
}

impl Analysis {
    pub(super) fn is_current(&self, table_rows: f64) -> bool {
        (0.5..2.0).contains(&(table_rows / self.rows))
    }

    pub(super) fn distinct(&self, column: &str) -> Option<f64> {
        self.distinct.get(column).copied()
    }
}
