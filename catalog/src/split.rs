//! The unit of scanning: one file and all that is needed to read it. It can be sent to a worker.

use std::sync::Arc;

use hydrofoil_cache::FileKey;
use serde::{Deserialize, Serialize};

use crate::{ColumnBinding, ColumnBounds, Datum, Deletes, FileSlice, HiveOrc, Predicate, RowFormat};

/// The next step in a message about a damaged file of a native table or a view.
pub const REPAIR_SEGMENT: &str = "restore it from a backup, or for a view run REFRESH MATERIALIZED VIEW ... FORCE";

/// Columns are numbered by their position in the table's schema.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Split {
    pub file: FileKey,
    pub format: FileFormat,
    /// For people, such as `dt=2024-01-02`. Empty in an unpartitioned table.
    pub partition: Arc<str>,
    /// Partition values. They override columns of the same name in the file.
    pub constants: Vec<(usize, Datum)>,
    /// Rows in the file, before deletes.
    pub row_count: Option<u64>,
    /// By column; may be shorter than the schema.
    pub bounds: Vec<ColumnBounds>,
    pub binding: ColumnBinding,
    pub deletes: Vec<Deletes>,
    pub index: Option<SegmentIndexFile>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileFormat {
    Parquet,
    Orc(Option<Arc<HiveOrc>>),
    Rows(Arc<RowFormat>),
    /// Hudi logs, and the Parquet file that they are merged with.
    HudiSlice(Arc<FileSlice>),
}

/// A native segment's sidecar, with its checksums and sparse sort-key index.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SegmentIndexFile {
    pub file: FileKey,
    pub sort_key: Arc<[usize]>,
}

impl Split {
    /// Equal identities mean equal rows. Views store these, so the recipe must not change.
    pub fn identity(&self) -> u128 {
        let mut bytes = self.file.content_digest().to_be_bytes().to_vec();
        for (_, value) in &self.constants {
            value.write_key(&mut bytes);
        }
        for digest in self.deletes.iter().map(Deletes::digest).chain(self.binding.digest()) {
            bytes.extend(digest.to_be_bytes());
        }
        if let FileFormat::Rows(format) = &self.format {
            bytes.extend(format.digest().to_be_bytes());
        }
        if let FileFormat::Orc(Some(hive)) = &self.format {
            bytes.extend(hive.digest().to_be_bytes());
        }
        if let FileFormat::HudiSlice(slice) = &self.format {
            slice.write_identity(&mut bytes);
        }
        xxhash_rust::xxh3::xxh3_128(&bytes)
    }

    pub fn constant(&self, column: usize) -> Option<&Datum> {
        self.constants.iter().find(|(index, _)| *index == column).map(|(_, value)| value)
    }

    pub fn column_bounds(&self, column: usize) -> ColumnBounds {
        match self.constant(column) {
            Some(value) => ColumnBounds::constant(value),
            None => self.bounds.get(column).cloned().unwrap_or_default(),
        }
    }

    pub fn may_match(&self, predicate: &Predicate) -> bool {
        predicate.may_match(&|column| self.column_bounds(column))
    }
}

#[cfg(test)]
mod tests {
    use hydrofoil_cache::FileTag;

    use super::*;

    fn file(path: &str) -> FileKey {
        FileKey {
            scope: "a".into(),
            store: "s3://lake".into(),
            path: path.into(),
            size: 9,
            tag: FileTag::ETag("1".into()),
        }
    }

    fn split() -> Split {
        Split {
            file: file("t/data"),
            format: FileFormat::Parquet,
            partition: "day=1".into(),
            constants: vec![(1, Datum::Int(i128::MIN)), (2, Datum::float(f64::NAN)), (3, Datum::Null)],
            row_count: Some(3),
            bounds: vec![ColumnBounds::constant(&Datum::Bytes([0, 255].into()))],
            binding: ColumnBinding::FieldId,
            deletes: vec![Deletes::Bitmap(file("t/deletes"))],
            index: Some(SegmentIndexFile { file: file("t/index"), sort_key: [1, 0].into() }),
        }
    }

    #[test]
    fn a_split_survives_being_sent() {
        assert_eq!(serde_json::from_str::<Split>(&serde_json::to_string(&split()).unwrap()).unwrap(), split());
    }

    #[test]
    fn identity_follows_the_rows_and_not_the_reader() {
        let is_same = |other: Split| other.identity() == split().identity();
        assert!(is_same(Split {
            file: FileKey { scope: "b".into(), ..file("t/data") },
            bounds: Vec::new(),
            ..split()
        }));
        assert!(!is_same(Split { file: FileKey { tag: FileTag::ETag("2".into()), ..file("t/data") }, ..split() }));
        assert!(!is_same(Split { deletes: Vec::new(), ..split() }));
        assert!(!is_same(Split { constants: Vec::new(), ..split() }));
    }
}
