//! Writes rows that do not fit in memory in whole order, by DataFusion's sort, which spills.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::compute::{SortOptions, partition};
use datafusion::arrow::datatypes::{DataType, Field, Schema, UInt32Type};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::{NativeTable, SegmentFiles, SegmentWriter, Segments};
use parking_lot::Mutex;

use super::runs::{Run, numbered};
use super::{Placer, as_stored};
use crate::operators::{CompactExec, StartedExec, unordered};
use crate::running::with_checkpoints;
use crate::{BatchStream, Engine};

impl Engine {
    /// `rest` follows the rows of `run`, and has partition values after the table's columns.
    pub(super) async fn write_spilling(
        &self,
        (run, rest): (Run, BatchStream),
        placer: Placer,
        table: Arc<NativeTable>,
        files: Arc<dyn SegmentFiles>,
        has_turn: bool,
    ) -> Result<Segments> {
        let (stored, placer) = (table.schema(), Arc::new(Mutex::new(placer)));
        let tablet = Arc::new(Field::new("\u{1f}tablet", DataType::UInt32, false));
        let schema = Arc::new(Schema::new(Vec::from_iter([tablet].into_iter().chain(stored.fields().iter().cloned()))));
        let rest = rest.map({
            let (stored, placer) = (Arc::clone(&stored), Arc::clone(&placer));
            move |batch| {
                let batch = batch?;
                Ok(numbered(&as_stored(&stored, batch.columns())?, placer.lock().place(batch.columns())?))
            }
        });
        let batches = stream::iter(run.into_numbered()).map(Ok).chain(rest).map({
            let schema = Arc::clone(&schema);
            move |columns: Result<_>| Ok(RecordBatch::try_new(Arc::clone(&schema), columns?)?)
        });

        let keys = [0].into_iter().chain(table.positions(&table.sort_key).into_iter().map(|key| key + 1));
        let key =
            |key| PhysicalSortExpr::new(Arc::new(Column::new(schema.field(key).name(), key)), SortOptions::default());
        let order = LexOrdering::new(keys.map(key)).ok_or_else(|| Error::internal("rows have no sort key"))?;
        let input = CompactExec(StartedExec::of(unordered(&schema, 1), batches.boxed()));
        let sort = with_checkpoints(Arc::new(SortExec::new(order, Arc::new(input))))?;
        // Only a small plan does not queue.
        let mut sorted = self.runner.plan(sort, &self.inline.task, has_turn)?.execute()?;

        let mut writer = SegmentWriter::new(table, files);
        while let Some(batch) = sorted.try_next().await? {
            let (stored, placer) = (Arc::clone(&stored), Arc::clone(&placer));
            let write = move || {
                let (numbers, columns) = batch.columns().split_at(1);
                let rows = as_stored(&stored, columns)?;
                for range in partition(numbers)?.ranges() {
                    let number = numbers[0].as_primitive::<UInt32Type>().value(range.start);
                    let tablet = placer.lock().tablets[number as usize].clone();
                    writer.write(&tablet.partition, tablet.bucket, &rows.slice(range.start, range.len()))?;
                }
                Ok::<_, Error>(writer)
            };
            writer = self.threads().spawn_blocking(write).await.map_err(Error::internal)??;
        }
        self.threads().spawn_blocking(move || writer.finish()).await.map_err(Error::internal)?
    }
}
