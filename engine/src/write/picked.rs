//! Some rows of some batches. They are copied only as they are encoded.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::{SortOptions, concat, interleave};
use hydrofoil_conf::Result;
use hydrofoil_storage::{NativeTable, Segment, SegmentFiles, SegmentWriter};

use super::Tablet;
use crate::operators::SortCodes;

const ENCODED_BATCH_ROWS: usize = 32 << 10;

pub struct Picked {
    /// There is at least one.
    pub(super) batches: Arc<Vec<RecordBatch>>,
    /// A batch, and a row of it.
    pub(super) rows: Vec<(usize, usize)>,
}

impl Picked {
    pub fn all(batches: Vec<RecordBatch>) -> Self {
        let rows = batches.iter().enumerate().flat_map(|(at, batch)| (0..batch.num_rows()).map(move |row| (at, row)));
        Self { rows: rows.collect(), batches: Arc::new(batches) }
    }

    pub fn count(&self) -> usize {
        self.rows.len()
    }

    /// Those of its rows, in that order.
    pub fn only(&self, rows: impl IntoIterator<Item = u32>) -> Self {
        Self { batches: Arc::clone(&self.batches), rows: rows.into_iter().map(|row| self.rows[row as usize]).collect() }
    }

    pub fn column(&self, column: usize) -> Result<ArrayRef> {
        self.gather(column, &self.rows)
    }

    /// Sorts and encodes its first columns, which are the table's. Also gives its rows in the order written.
    pub fn write(
        &self,
        table: &Arc<NativeTable>,
        tablet: &Tablet,
        files: Arc<dyn SegmentFiles>,
    ) -> Result<(Vec<Segment>, Vec<u32>)> {
        self.write_with(SegmentWriter::new(Arc::clone(table), files), tablet)
    }

    /// Rows with equal sort keys keep their order.
    pub fn write_with(&self, mut writer: SegmentWriter, tablet: &Tablet) -> Result<(Vec<Segment>, Vec<u32>)> {
        let table = Arc::clone(writer.table());
        if self.rows.is_empty() {
            return Ok(Default::default());
        }
        let mut codes = SortCodes::equal(self.count());
        for key in table.positions(&table.sort_key) {
            codes = codes.then_by(&self.column(key)?, SortOptions::default())?;
        }
        let (order, schema) = (codes.merged_rows(), table.schema());
        drop(codes);
        for part in order.chunks(ENCODED_BATCH_ROWS) {
            let rows: Vec<_> = part.iter().map(|&row| self.rows[row as usize]).collect();
            let stretches = long_stretches(&rows);
            let column = |column| match &stretches {
                Some(stretches) => self.join(column, stretches),
                None => self.gather(column, &rows),
            };
            let columns = (0..schema.fields().len()).map(column).collect::<Result<_>>()?;
            writer.write(&tablet.partition, tablet.bucket, &RecordBatch::try_new(Arc::clone(&schema), columns)?)?;
        }
        Ok((writer.finish()?.into_iter().flat_map(|(_, segments)| segments).collect(), order))
    }

    fn gather(&self, column: usize, rows: &[(usize, usize)]) -> Result<ArrayRef> {
        let arrays: Vec<&dyn Array> = self.batches.iter().map(|batch| batch.column(column).as_ref()).collect();
        Ok(interleave(&arrays, rows)?)
    }

    fn join(&self, column: usize, stretches: &[&[(usize, usize)]]) -> Result<ArrayRef> {
        let slice = |rows: &&[(usize, usize)]| self.batches[rows[0].0].column(column).slice(rows[0].1, rows.len());
        let slices = Vec::from_iter(stretches.iter().map(slice));
        Ok(concat(&Vec::from_iter(slices.iter().map(ArrayRef::as_ref)))?)
    }
}

/// The rows, cut wherever they stop being neighbours. `None` if that is too often to copy them by the stretch.
fn long_stretches(rows: &[(usize, usize)]) -> Option<Vec<&[(usize, usize)]>> {
    const LEAST_MEAN_ROWS: usize = 256;
    let most = rows.len().div_ceil(LEAST_MEAN_ROWS);
    let stretches = rows.chunk_by(|&(batch, row), &next| next == (batch, row + 1));
    Some(Vec::from_iter(stretches.take(most + 1))).filter(|stretches| stretches.len() <= most)
}
