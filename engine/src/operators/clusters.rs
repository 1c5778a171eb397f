//! Brings together the rows that have the same first column, through a temporary file. They keep their order.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;

use super::buckets::Buckets;
use super::budget::Resources;
use super::columns::Columns;

/// It blocks on the disk.
pub(crate) struct Clusters {
    buckets: Buckets,
    most_bytes: usize,
}

impl Clusters {
    pub fn new(task: &Arc<TaskContext>, most_bytes: usize) -> Self {
        let resources = Resources::new("the rows of a write", Arc::clone(task), &ExecutionPlanMetricsSet::new());
        Self { buckets: Buckets::new(0, &resources), most_bytes }
    }

    pub fn add(&mut self, columns: &Columns) -> Result<()> {
        self.buckets.add(columns, 1)?;
        if self.buckets.held_bytes() > self.most_bytes { self.buckets.spill() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<impl Iterator<Item = Result<Columns>> + Send> {
        self.buckets.spill()?;
        Ok(Buckets::merge([self.buckets])?.into_iter().flatten().map(|piece| piece.read()))
    }
}
