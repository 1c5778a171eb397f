//! `SHOW CHANGES`: the files that a table has gained and lost since a past version, compactions aside.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use hydrofoil_catalog::{Deletes, FileFormat, Predicate, Split};
use hydrofoil_conf::{AsOf, DEFAULT_CATALOG, Error, Result, TableName};

use crate::Session;
use crate::connections::Running;
use crate::listing::{NUMBER, Row, TEXT, row, schema, table};

impl Session {
    pub(crate) async fn show_changes(&self, name: &TableName, since: &AsOf, running: &Running) -> Result<RecordBatch> {
        if name.catalog == DEFAULT_CATALOG {
            return Err(Error::unsupported(format!(
                "`{name}` has no past versions; use SHOW CHANGES on an Iceberg, Delta or Hudi table"
            )));
        }
        let snapshot = self.instance.storage.metadata().snapshot();
        let resolved = self.instance.views.resolve(snapshot, vec![name.clone()], running.arrival, None).await?;
        let current = resolved.version(name)?;
        let past = current.past(since).await;
        let past = past.map_err(|error| error.context(format_args!("cannot read table `{}`", name.as_of(since))))?;
        let mark = past.history_mark().filter(|_| past.info().schema == current.info().schema);
        let changes = current.changes_since(&past.splits(&Predicate::Always).await?, mark.as_ref()).await?;
        let sides = [("added", changes.added), ("removed", changes.removed)];
        let rows = sides.iter().flat_map(|(change, splits)| splits.iter().map(|split| describe(change, split)));
        let columns = [
            ("File", TEXT),
            ("Change", TEXT),
            ("PartitionName", TEXT),
            ("RowCount", NUMBER),
            ("DeleteFiles", NUMBER),
            ("LogBlocks", NUMBER),
        ];
        table(schema(&columns), &rows.collect::<Vec<_>>())
    }
}

fn describe(change: &str, split: &Arc<Split>) -> Row {
    let files = |deletes: &Deletes| match deletes {
        Deletes::Positions { files, .. } | Deletes::Equality { files, .. } => files.list().len() - files.first(),
        _ => 1,
    };
    let delete_files: usize = split.deletes.iter().map(files).sum();
    let blocks = if let FileFormat::HudiSlice(slice) = &split.format { slice.blocks.len() } else { 0 };
    row![split.file.to_string(), change, &*split.partition, split.row_count, delete_files as u64, blocks as u64]
}
