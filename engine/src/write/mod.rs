//! Stores rows in a native table's segments: place each row in its tablet, sort, encode.

mod picked;
mod placing;
mod route_exec;
mod runs;
mod sorting;
mod write_exec;
mod writer;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use futures::TryStreamExt;
use hydrofoil_catalog::ColumnBinding;
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::{NativeTable, SegmentFiles, Segments, Storage, Written};

pub use self::picked::Picked;
use self::placing::Placer;
pub use self::placing::{Placement, Tablet};
pub(crate) use self::route_exec::{RouteExec, unrouted};
use self::runs::Run;
pub(crate) use self::write_exec::{SentWrite, WriteExec, Writing, WritingNode};
use self::writer::ViewWriter;
pub use self::writer::{ReadWriter, Routing, SentWriter, WriteReport, WriteSite, Writer, read_writer};
use crate::scan::conform;
use crate::{BatchStream, Delegation, Engine, Pins, Settings};

/// Within it, neither a row's number nor a list's offsets can overflow.
const MAX_HELD_BYTES: usize = 2 << 30;
/// Of the budget, since queries, and the operators that make the rows, still need theirs.
const MEMORY_SHARE: usize = 4;

impl Engine {
    /// `rows` has the table's columns in order, and `partition_by` is over those. Each tablet is sorted as a whole.
    /// Nothing is committed.
    pub async fn write(
        self: &Arc<Self>,
        (rows, partition_by): (LogicalPlan, Vec<Expr>),
        pins: &Pins,
        settings: Settings<'_>,
        storage: &Storage,
        table: &NativeTable,
    ) -> Result<Written> {
        let stored = rows.schema().columns().into_iter().map(Expr::Column).chain(partition_by).enumerate();
        let stored = stored.map(|(position, expression)| expression.alias(format!("stored_{position}")));
        let plan =
            self.plan_with(&LogicalPlanBuilder::from(rows).project(stored)?.build()?, pins, &[], settings).await?;
        let (table, files) = (Arc::new(table.clone()), storage.new_files());
        let partitions = if plan.is_for_workers() && !files.is_private() {
            let writer = Arc::new(ViewWriter(Arc::clone(&table)));
            let delegation = Delegation { writer, table: &table, files: Arc::clone(&files), source: None };
            self.delegate::<Segments>(plan, delegation).await?.concat()
        } else {
            self.write_whole(plan.execute()?, table, files.clone(), false).await?
        };
        Ok(Written { partitions, files })
    }

    /// `batches` have the table's columns and then partition values. Within an operator, it `has_turn` in the queue.
    async fn write_whole(
        &self,
        mut batches: BatchStream,
        table: Arc<NativeTable>,
        files: Arc<dyn SegmentFiles>,
        has_turn: bool,
    ) -> Result<Segments> {
        let (schema, mut placer) = (table.schema(), Placer::new(Placement::of(&table)));
        let mut run = Run::new(self.write_memory(), self.write_bytes());
        while let Some(batch) = batches.try_next().await? {
            let tablets = placer.place(batch.columns())?;
            if !run.add(as_stored(&schema, batch.columns())?, &tablets)? {
                return self.write_spilling((run, batches), placer, table, files, has_turn).await;
            }
        }
        let tablets = run.finish(&placer);
        let write = move |tablet: &Tablet, rows: Picked| {
            Ok((tablet.partition.clone(), rows.write(&table, tablet, Arc::clone(&files))?.0))
        };
        self.threads().spawn_blocking(move || tablets.each(write)).await.map_err(Error::internal)?
    }

    /// The most memory that one write takes for rows.
    pub fn write_bytes(&self) -> usize {
        MAX_HELD_BYTES.min(self.memory().query_bytes() / MEMORY_SHARE)
    }

    /// Part of the budget, for rows on their way into a table.
    pub fn write_memory(&self) -> MemoryReservation {
        MemoryConsumer::new("the rows of a write").register(self.inline.task.memory_pool())
    }
}

/// The columns, with exactly the types of a table's `schema`.
pub fn as_stored(schema: &SchemaRef, columns: &[ArrayRef]) -> Result<RecordBatch> {
    let stored = |(column, field): (_, &Arc<_>)| conform(column, field, &ColumnBinding::Name);
    Ok(RecordBatch::try_new(schema.clone(), columns.iter().zip(schema.fields()).map(stored).collect::<Result<_>>()?)?)
}
