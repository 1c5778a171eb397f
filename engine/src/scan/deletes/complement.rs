//! Reads the rows that one set of deletes has and another lacks.

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_catalog::{Deletes, FileAccess, Split};
use hydrofoil_conf::Result;
use roaring::RoaringBitmap;

use super::{CONCURRENT_FILES, DeleteReader};
use crate::Engine;
use crate::scan::open_file::OpenFile;

impl Engine {
    /// How many rows each Parquet or ORC split has after its deletes. It reads no data, but for the keys of equality deletes.
    pub async fn live_rows(&self, files: &Arc<dyn FileAccess>, splits: &[Arc<Split>]) -> Result<Vec<u64>> {
        let reader = &DeleteReader::new(files, &self.cache);
        let count = |position: usize| async move {
            let file = OpenFile::columnar(&splits[position], files, &self.cache).await?;
            let mut rows = 0;
            for group in 0..file.row_groups().len() {
                rows += reader.alive(&file.split().deletes, &file, group).await?.len();
            }
            Ok(rows)
        };
        stream::iter(0..splits.len()).map(count).buffered(CONCURRENT_FILES).try_collect().await
    }
}

impl DeleteReader {
    /// The rows of that row group that `deletes` leave.
    pub(super) fn alive<'a>(
        &'a self,
        deletes: &'a [Deletes],
        file: &'a OpenFile,
        group: usize,
    ) -> BoxFuture<'a, Result<RoaringBitmap>> {
        Box::pin(async move {
            let (rows, mut alive) = (&file.row_groups()[group].rows, RoaringBitmap::new());
            alive.insert_range(rows.start as u32..rows.end as u32);
            for deleted in self.rows_by(deletes, file, group).await? {
                alive -= &*deleted;
            }
            Ok(alive)
        })
    }
}
