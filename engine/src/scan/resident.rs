//! Puts native tables in the decoded cache ahead of queries: those that have `"in_memory" = "true"`, and new segments.

use std::sync::Arc;

use hydrofoil_catalog::{Predicate, TableVersion};
use hydrofoil_conf::Result;

use super::deletes::DeleteReader;
use super::open_file::OpenFile;
use super::parquet_file::ParquetFile;
use crate::Engine;

impl Engine {
    /// Decodes the delete vectors of these segments, and with `has_rows` their columns.
    pub async fn warm(&self, segments: &dyn TableVersion, has_rows: bool) -> Result<()> {
        let (files, fields) = (segments.files(), segments.info().schema.fields());
        if self.cache.is_off() {
            return Ok(());
        }
        for split in segments.splits(&Predicate::Always).await? {
            let file = OpenFile::Parquet(ParquetFile::open(&split, &files, &self.cache).await?);
            file.deleted_rows(0, &DeleteReader::new(&files, &self.cache)).await?;
            let stored = fields.iter().filter_map(|field| Some((file.position_of_field(field).ok()??, field)));
            let stored = Vec::from_iter(stored.filter(|_| has_rows));
            for group in 0..file.row_groups().len() {
                file.columns(group, &stored).await?;
            }
        }
        Ok(())
    }

    /// Pins these native tables, in order and as far as the cache has room, in place of those of the last call.
    /// It decodes only what is not cached. One that cannot be read does not hold up the others.
    pub async fn keep_in_memory(&self, tables: &[Arc<dyn TableVersion>]) -> Result<()> {
        let cache = Arc::new(self.cache.pinning());
        let mut outcome = Ok(());
        for table in tables {
            let pinned = async {
                let (files, fields) = (table.files(), table.info().schema.fields());
                for split in table.splits(&Predicate::Always).await? {
                    if !cache.may_pin_more() {
                        break;
                    }
                    let file = ParquetFile::open(&split, &files, &cache).await?;
                    for (group, field) in (0..file.row_groups().len()).flat_map(|at| std::iter::repeat(at).zip(fields))
                    {
                        if let Some(position) = file.position_of(field)?.filter(|_| cache.may_pin_more()) {
                            file.columns(group, &[(position, field)]).await?;
                        }
                    }
                    tokio::task::yield_now().await;
                }
                Ok(())
            };
            outcome = outcome.and(pinned.await);
        }
        cache.release_earlier_pins();
        outcome
    }
}
