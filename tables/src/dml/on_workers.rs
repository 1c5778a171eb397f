//! The rows of a query on their way into a table. Those of a large one are staged by the workers that compute them.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use hydrofoil_conf::Result;
use hydrofoil_engine::{BatchStream, Delegation, Plan, Routing, SentWriter, WriteReport, WriteSite, Writer};

use super::assign::{Assigned, WriteTime, assign_batch, assigned};
use crate::{Stager, Table, Write, WriteOptions};

const KIND: &str = "insert";

pub enum QueryRows {
    Here(BatchStream),
    OnWorkers(Box<Plan>),
}

struct InsertWriter {
    stager: Stager,
    columns: Vec<Assigned>,
    time: WriteTime,
}

pub fn read_writer(sent: &SentWriter) -> Result<Arc<dyn Writer>> {
    if sent.kind != KIND {
        return hydrofoil_engine::read_writer(sent);
    }
    let (staging, columns, time) = sent.read()?;
    Ok(Arc::new(InsertWriter { stager: Stager::on_worker(staging)?, columns, time }))
}

impl QueryRows {
    pub fn new(plan: Plan, table: &Table) -> Result<Self> {
        Ok(match plan.is_for_workers() && table.suits_workers() {
            true => Self::OnWorkers(Box::new(plan)),
            false => Self::Here(plan.execute()?),
        })
    }
}

impl Write {
    pub(super) async fn add_query(
        &mut self,
        table: &Table,
        (rows, columns): (QueryRows, Vec<Assigned>),
        time: WriteTime,
        options: WriteOptions,
    ) -> Result<u64> {
        let plan = match rows {
            QueryRows::Here(batches) => return self.add(table, assigned(table, columns, batches, time), options).await,
            QueryRows::OnWorkers(plan) => *plan,
        };
        let (stager, files) = self.stager(table, &options).await?;
        let writer = Arc::new(InsertWriter { stager, columns, time });
        let delegation = Delegation { writer: writer.clone(), table: &table.definition, files, source: None };
        let parts = Arc::clone(self.engine()).delegate(plan, delegation).await?;
        self.add_staged(&writer.stager, parts)
    }
}

#[async_trait]
impl Writer for InsertWriter {
    fn sent(&self) -> Result<SentWriter> {
        SentWriter::new(KIND, &(self.stager.staging(), &self.columns, self.time))
    }

    fn routing(&self, _: &Schema) -> Option<Routing> {
        self.stager.routing()
    }

    fn prepare(&self, batch: RecordBatch, rows_before: usize) -> Result<RecordBatch> {
        self.stager.place(&assign_batch(self.stager.table(), &self.columns, &batch, rows_before, self.time)?)
    }

    async fn write(&self, placed: BatchStream, site: WriteSite) -> Result<WriteReport> {
        let staged = self.stager.write_placed(&site.engine, placed, site.files).await?;
        WriteReport::new(&staged, staged.rows)
    }
}
