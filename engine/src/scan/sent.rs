//! A planned scan as it travels to another process.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::physical_plan::ExecutionPlan;
use hydrofoil_cache::DecodedCache;
use hydrofoil_catalog::{Colocation, FileAccess};
use hydrofoil_conf::{Optimization, Optimizations, TableName};
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use super::indexes::Tablets;
use super::{Scan, ScanDescription, ScanExec, ScanRequest};
use crate::sending::{Receiver, Sender, SentMessage};

#[derive(Serialize, Deserialize)]
pub(crate) struct SentScan {
    description: Arc<ScanDescription>,
    /// Each with the table's columns that it reads, and their schema.
    filters: Vec<(SentMessage, Arc<[usize]>, SchemaRef)>,
    is_materialized_view: bool,
    rollup: Option<Arc<str>>,
    /// Names of optimisations.
    disabled: Vec<String>,
    /// Its group, key and bucket count.
    colocation: Option<(String, Vec<usize>, u32)>,
    tablets: Option<Arc<Tablets>>,
    rows_to_read: u64,
    partitions: usize,
}

impl SentScan {
    pub fn of(exec: &ScanExec, sender: &Sender) -> Result<Self> {
        let Scan { request, description, filters, tablets, rows_to_read, .. } = exec.scan();
        let filter = |Filter { expression, columns, schema, .. }: &Filter| {
            Ok((sender.expression(expression)?, Arc::clone(columns), Arc::clone(schema)))
        };
        let disabled = Optimization::ALL.iter().filter(|each| !request.enabled.has(**each));
        Ok(Self {
            description: Arc::clone(description),
            filters: filters.iter().map(filter).collect::<Result<_>>()?,
            is_materialized_view: request.is_materialized_view,
            rollup: request.rollup.clone(),
            disabled: disabled.map(|each| each.name().to_owned()).collect(),
            colocation: request.colocation.clone().map(|Colocation { group, key, buckets }| (group, key, buckets)),
            tablets: tablets.clone(),
            rows_to_read: *rows_to_read,
            partitions: exec.properties().partitioning.partition_count(),
        })
    }

    pub fn table(&self) -> &TableName {
        &self.description.table
    }

    pub fn into_operator(
        self,
        files: Arc<dyn FileAccess>,
        caches: (&DecodedCache, &Arc<dyn MemoryPool>),
        receiver: &Receiver,
    ) -> Result<ScanExec> {
        let ScanDescription { table, table_schema, projection, .. } = &*self.description;
        let disabled = Optimization::ALL.iter().filter(|each| self.disabled.iter().any(|name| name == each.name()));
        let request = ScanRequest {
            table: table.clone(),
            is_materialized_view: self.is_materialized_view,
            table_schema: Arc::clone(table_schema),
            projection: projection.clone(),
            output_schema: Arc::new(table_schema.project(projection)?),
            // Only planning reads the logical ones.
            filters: Vec::new(),
            rollup: self.rollup,
            enabled: disabled.copied().fold(Optimizations::default(), Optimizations::without),
            colocation: self.colocation.map(|(group, key, buckets)| Colocation { group, key, buckets }),
        };
        let filter = |(sent, columns, schema): (_, _, SchemaRef)| {
            receiver.expression(&sent, &schema).map(|expression| Filter::new(expression, columns, schema))
        };
        let filters = self.filters.into_iter().map(filter).collect::<Result<_>>()?;
        let scan = Scan::new(Arc::new(request), self.description, filters, files, caches);
        Ok(ScanExec::new(Scan { tablets: self.tablets, rows_to_read: self.rows_to_read, ..scan }, self.partitions))
    }
}
