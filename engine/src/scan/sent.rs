//! A planned scan as it travels to another process.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::physical_plan::ExecutionPlan;
use hydrofoil_catalog::Colocation;
use hydrofoil_conf::Optimizations;
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use super::indexes::Tablets;
use super::{Scan, ScanDescription, ScanExec, ScanRequest};
use crate::distributed::{FileSource, Host, Loans};
use crate::sending::{Receiver, Sender, SentMessage};

#[derive(Serialize, Deserialize)]
pub(crate) struct SentScan {
    description: Arc<ScanDescription>,
    files: FileSource,
    /// Each with the table's columns that it reads, and their schema.
    filters: Vec<(SentMessage, Arc<[usize]>, SchemaRef)>,
    is_materialized_view: bool,
    rollup: Option<Arc<str>>,
    enabled: Optimizations,
    /// Its group, key and bucket count.
    colocation: Option<(String, Vec<usize>, u32)>,
    tablets: Option<Arc<Tablets>>,
    /// Of all shares.
    rows_to_read: u64,
    partitions: usize,
}

impl SentScan {
    /// The share of the `worker`th worker, if the scan is divided.
    pub fn of(exec: &ScanExec, worker: usize, loans: &Loans, sender: &Sender) -> Result<Self> {
        let Scan { request, description, filters, tablets, meter, rows_to_read, .. } = exec.scan().share_of(worker);
        let filter = |Filter { expression, columns, schema, .. }: &Filter| {
            Ok((sender.expression(expression)?, Arc::clone(columns), Arc::clone(schema)))
        };
        let is_remote = description.splits.iter().all(|split| !split.file.scope.is_empty());
        Ok(Self {
            files: loans.source(&meter.files, is_remote),
            description,
            filters: filters.iter().map(filter).collect::<Result<_>>()?,
            is_materialized_view: request.is_materialized_view,
            rollup: request.rollup.clone(),
            enabled: request.enabled,
            colocation: request.colocation.clone().map(|Colocation { group, key, buckets }| (group, key, buckets)),
            tablets,
            rows_to_read,
            partitions: exec.properties().partitioning.partition_count(),
        })
    }

    pub fn into_operator(self, host: &Host, memory: &Arc<dyn MemoryPool>, receiver: &Receiver) -> Result<ScanExec> {
        let ScanDescription { table, table_schema, projection, .. } = &*self.description;
        let request = ScanRequest {
            table: table.clone(),
            is_materialized_view: self.is_materialized_view,
            table_schema: Arc::clone(table_schema),
            projection: projection.clone(),
            output_schema: Arc::new(table_schema.project(projection)?),
            // Only planning reads the logical ones.
            filters: Vec::new(),
            rollup: self.rollup,
            enabled: self.enabled,
            colocation: self.colocation.map(|(group, key, buckets)| Colocation { group, key, buckets }),
        };
        let filter = |(sent, columns, schema): (_, _, SchemaRef)| {
            receiver.expression(&sent, &schema).map(|expression| Filter::new(expression, columns, schema))
        };
        let filters = self.filters.into_iter().map(filter).collect::<Result<_>>()?;
        let (files, cache) = (host.peers.open(&self.files)?, host.engine.cache());
        let scan = Scan::new(Arc::new(request), self.description, filters, files, (cache, memory));
        let busy_partitions = host.engine.parallel.state.config().target_partitions();
        Ok(ScanExec::new(
            Scan {
                tablets: self.tablets,
                busy_partitions,
                rows_to_read: self.rows_to_read,
                is_for_workers: true,
                ..scan
            },
            self.partitions,
        ))
    }
}
