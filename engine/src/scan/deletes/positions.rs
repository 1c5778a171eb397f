//! Iceberg's position delete files.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Field, Int64Type};
use futures::TryStreamExt;
use hydrofoil_catalog::{ColumnBinding, DeleteFiles, RecordedPath};
use hydrofoil_conf::Result;
use roaring::RoaringBitmap;

use super::{Source, damaged};

/// All that a list of files deletes, by the data file's path without its store.
#[derive(Default)]
pub struct DeletedPositions {
    runs: HashMap<String, Vec<Run>>,
    bytes: usize,
}

/// Neighbouring entries of one delete file that name one data file.
struct Run {
    delete_file: usize,
    store: String,
    rows: RoaringBitmap,
}

impl DeletedPositions {
    pub async fn read(source: Source, files: DeleteFiles) -> Result<(Self, usize)> {
        let fields = [("file_path", DataType::Utf8View), ("pos", DataType::Int64)];
        let fields = fields.map(|(name, data_type)| Arc::new(Field::new(name, data_type, true)));
        let mut deleted = Self::default();
        let mut row_groups = pin!(source.row_groups(&files, &fields, &ColumnBinding::Name));
        while let Some((number, batches)) = row_groups.try_next().await? {
            for batch in batches {
                deleted
                    .add(number, &batch)
                    .ok_or_else(|| damaged(&files.list()[number], "a path or position is NULL"))?;
                source.require_room_for(deleted.bytes)?;
            }
        }
        let bytes = deleted.bytes;
        Ok((deleted, bytes))
    }

    /// What the files from number `first` on delete from `data_file`.
    pub fn of(&self, data_file: &str, first: usize) -> RoaringBitmap {
        let data_file = RecordedPath::new(data_file);
        let runs = self.runs.get(data_file.path).into_iter().flatten();
        let runs = runs.filter(|run| run.delete_file >= first && data_file.may_be_in(&run.store));
        roaring::MultiOps::union(runs.map(|run| &run.rows))
    }

    fn add(&mut self, delete_file: usize, batch: &[ArrayRef]) -> Option<()> {
        let (paths, positions) = (batch[0].as_string_view(), batch[1].as_primitive::<Int64Type>());
        if paths.null_count() + positions.null_count() > 0 {
            return None;
        }
        let mut start = 0;
        while start < paths.len() {
            let path = paths.value(start);
            let end = (start + 1..paths.len()).find(|row| paths.value(*row) != path).unwrap_or(paths.len());
            // No file that is read has rows outside this range.
            let rows = positions.values()[start..end].iter().filter_map(|row| u32::try_from(*row).ok());
            let rows: RoaringBitmap = rows.collect();
            self.bytes += size_of::<Run>() + path.len() + rows.serialized_size();
            let RecordedPath { store, path } = RecordedPath::new(path);
            self.runs.entry(path.to_owned()).or_default().push(Run { delete_file, store: store.to_owned(), rows });
            start = end;
        }
        Some(())
    }
}
