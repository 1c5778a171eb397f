//! Stages rows again for a table that has been altered since, so that an open or prepared write still commits.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::Column;

use super::staging::{Cleared, Kind, Piece, Staged};
use super::{WriteOptions, altered_meanwhile};
use crate::ddl::keeps_keys_apart;
use crate::{Fitting, Loss, Table, Tables};

impl Tables {
    pub(super) async fn restage(&self, staged: &Staged, table: &Table) -> Result<Staged> {
        // A column that was dropped and added again has a new id.
        let is_gone = |old: &Column| table.columns().iter().all(|column| column.id != old.id);
        let former = |column: &Column| {
            let old = &staged.table.columns;
            let same_name = || old.iter().position(|old| old.name == column.name && is_gone(old));
            old.iter().position(|old| old.id == column.id).or_else(same_name)
        };
        // For each column that the rows will have: its position now, and its place among those staged.
        let mut columns = Vec::new();
        for (position, column) in table.columns().iter().enumerate() {
            let source = former(column).and_then(|old| staged.columns.binary_search(&old).ok());
            let source = source.filter(|_| !column.is_generated());
            if source.is_some() || !staged.is_partial() || position < table.definition.key.len() {
                columns.push((position, source));
            }
        }
        let condition = |old| table.columns().iter().position(|column| former(column) == Some(old));
        let merge_condition =
            staged.merge_condition.map(|old| condition(old).ok_or_else(|| altered_meanwhile(&table.name)));
        let names_partitions = matches!(&staged.cleared, Cleared::Partitions(partitions) if !partitions.is_empty());
        if names_partitions && staged.table.partition_types != table.definition.partition_types {
            return Err(altered_meanwhile(&table.name));
        }

        let options = WriteOptions {
            columns: Some(columns.iter().map(|(position, _)| *position).collect()),
            merge_condition: merge_condition.transpose()?,
            now: Some(staged.now),
            ..WriteOptions::default()
        };
        let columns = &columns;
        let batches = stream::iter(0..staged.pieces.len()).then(|piece| async move {
            let piece = &staged.pieces[piece];
            let batches = self.rows_of(staged, piece).await?.into_iter();
            Ok::<_, Error>(stream::iter(
                batches.map(move |batch| converted(staged, piece.kind, &batch, table, columns)),
            ))
        });
        let restaged = self.stage(table, batches.try_flatten().boxed(), &options, usize::MAX).await;
        let altered =
            |error: Error| error.context(format_args!("table `{}` was altered while it was written to", table.name));
        Ok(Staged { cleared: staged.cleared.clone(), ..restaged.map_err(altered)?.0 })
    }

    async fn rows_of(&self, staged: &Staged, piece: &Piece) -> Result<Vec<RecordBatch>> {
        let layout = staged.layout(piece.kind);
        let split = self.split_of(&layout, &staged.name, &piece.partition, &piece.segment).await?;
        let (files, rows) = (self.storage.volumes().files(), Vec::from_iter(0..piece.segment.rows as u32));
        self.engine.stored_rows(&files, &split, &layout.schema(), &rows).await
    }
}

fn converted(
    staged: &Staged,
    kind: Kind,
    batch: &RecordBatch,
    table: &Table,
    columns: &[(usize, Option<usize>)],
) -> Result<RecordBatch> {
    let rows = batch.num_rows();
    let deletes: ArrayRef = match kind {
        Kind::Changes => Arc::clone(batch.column(staged.columns.len())),
        _ => Arc::new(BooleanArray::from(vec![kind == Kind::Deletes; rows])),
    };
    if deletes.as_boolean().true_count() > 0 && !keeps_keys_apart(&staged.table, &table.definition) {
        return Err(Error::invalid("a deleted key's row may have merged with others; write the rows again"));
    }
    let is_delete = |row| deletes.as_boolean().value(row);
    let mut converted = Vec::new();
    for &(position, source) in columns {
        let is_key = position < table.definition.key.len();
        converted.push(match source.map(|source| batch.columns().get(source)) {
            None => table.omitted(position, rows, staged.now)?,
            Some(None) => new_null_array(&table.columns()[position].column_type.to_arrow(), rows),
            Some(Some(values)) => {
                let mut fitted = table.fit(position, values, Fitting { zone: None, loss: Loss::None })?;
                fitted.misfits.retain(|misfit| is_key || !is_delete(misfit.row));
                fitted.all()?
            }
        });
    }
    Ok(RecordBatch::try_from_iter_with_nullable(
        converted.into_iter().chain([Arc::clone(&deletes)]).map(|column| ("", column, true)),
    )?)
}
