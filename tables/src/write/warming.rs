//! Does for a small change what the next query would have to: lists the segments, and decodes the new ones.

use std::collections::HashMap;

use hydrofoil_conf::{Result, TableName};
use hydrofoil_storage::{NativeTable, Partition, Snapshot};

use crate::{Table, Tables};

/// A writer waits for it, so more than this is left to the queries that want it.
const MOST_COMMITTED_BYTES: u64 = 256 << 10;

impl Tables {
    /// `before` is what the commit started from. A failure is left for a query to meet and report.
    pub(super) async fn warm_commit(&self, before: &Snapshot, table_id: u64, name: &TableName) {
        let warm = async {
            let snapshot = self.storage.metadata().snapshot();
            let table = Table { name: name.clone(), definition: NativeTable::get(&snapshot, table_id)? };
            let earlier: HashMap<_, _> = table.definition.partitions(before)?.into_iter().collect();
            let (mut added, mut shrunk, mut bytes) = (Vec::new(), Vec::new(), 0);
            for (key, partition) in table.definition.partitions(&snapshot)? {
                let known = earlier.get(key);
                if known.is_some_and(|known| known.version == partition.version) {
                    continue;
                }
                let known = known.iter().flat_map(|known| &known.segments);
                let known: HashMap<_, _> = known.map(|segment| (&segment.path, segment.deleted_rows)).collect();
                let (mut new, mut changed) = (Vec::new(), Vec::new());
                for segment in &partition.segments {
                    match known.get(&segment.path) {
                        None => new.push(segment.clone()),
                        Some(deleted_rows) if *deleted_rows != segment.deleted_rows => changed.push(segment.clone()),
                        Some(_) => {}
                    }
                }
                let vectors = changed.iter().filter_map(|segment| Some(segment.delete_vector.as_ref()?.1));
                bytes += new.iter().map(|segment| segment.decoded_bytes).chain(vectors).sum::<u64>();
                added.push(Partition::of(&partition.values, new));
                shrunk.push(Partition::of(&partition.values, changed));
            }
            if bytes <= MOST_COMMITTED_BYTES {
                self.storage.version(&snapshot, table_id, name)?;
                self.warm(&table, &added, true).await?;
                self.warm(&table, &shrunk, false).await?;
            }
            Result::<()>::Ok(())
        };
        _ = warm.await;
    }

    /// Their delete vectors, and with `has_rows` their columns.
    pub(super) async fn warm(&self, table: &Table, parts: &[Partition], has_rows: bool) -> Result<()> {
        self.engine.warm(&*self.storage.part(&table.definition, &table.name, parts)?, has_rows).await
    }
}
