//! The rows of a file that a version no longer has. Only the scan reads the files named here.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use hydrofoil_cache::FileKey;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::{Datum, FileFormat, Split, parquet_split};

/// Rows are numbered from the start of the data file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Deletes {
    /// Row numbers, as a whole file in Roaring's portable 32-bit form.
    Bitmap(FileKey),
    /// A deletion vector of Iceberg or Delta. `bytes` hold its length, its magic number, a 64-bit Roaring bitmap and
    /// a checksum. The file's size is 0 if the table does not record it.
    Vector { file: FileKey, bytes: Range<u64>, cardinality: u64 },
    /// The magic number and bitmap alone.
    InlineVector { bytes: Arc<[u8]>, cardinality: u64 },
    /// Files of `file_path` and `pos`. Their rows that name `data_file` apply.
    Positions { files: DeleteFiles, data_file: Arc<str> },
    /// Files of keys. A row is deleted if its key is in one, and NULL equals NULL.
    Equality {
        files: DeleteFiles,
        /// They need not be in the table any more. A struct has one member, on the way to a nested key.
        keys: Arc<[FieldRef]>,
        /// The data file's partition values, by position in `keys`.
        constants: Vec<(usize, Datum)>,
    },
    /// Every row that none of these deletes. No table has it: it reads just the rows that a commit deleted.
    AllBut(Vec<Deletes>),
}

/// The files of a list from some file on. Splits share the list, so that a table with many data files and many
/// delete files costs their sum and not their product, to plan and to read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DeleteFiles {
    list: Arc<[FileKey]>,
    /// For each file. Those that it does not reach are Parquet.
    #[serde(default)]
    formats: Arc<[FileFormat]>,
    /// For each file, of the list from there on.
    digests: Arc<[u128]>,
    /// Of the whole list, in its order.
    list_digest: u128,
    first: usize,
}

/// A data file's path as Iceberg metadata spells it. Some writers leave out the store in one place and not another.
#[derive(Debug, Clone, Copy)]
pub struct RecordedPath<'a> {
    /// Such as `s3://bucket`, or empty.
    pub store: &'a str,
    pub path: &'a str,
}

impl Deletes {
    /// Equal digests mean the same rows of one data file. Views store them, so the recipe must not change.
    pub fn digest(&self) -> u128 {
        let (kind, source, detail) = match self {
            Self::Bitmap(file) => return file.content_digest(),
            Self::Vector { file, bytes, .. } => (b'v', file.content_digest(), bytes.start.to_be_bytes().to_vec()),
            Self::InlineVector { bytes, .. } => (b'i', 0, bytes.to_vec()),
            Self::Positions { files, data_file } => (b'p', files.digests[files.first], data_file.as_bytes().to_vec()),
            // A file's keys never change.
            Self::Equality { files, .. } => (b'e', files.digests[files.first], Vec::new()),
            Self::AllBut(spared) => (b'a', 0, spared.iter().flat_map(|other| other.digest().to_be_bytes()).collect()),
        };
        xxh3_128(&[&[kind][..], &source.to_be_bytes(), &detail].concat())
    }
}

impl DeleteFiles {
    pub fn new(list: Vec<FileKey>) -> Self {
        // A sum, because the order of files that all apply does not matter.
        let add = |sum: &mut u128, file: &FileKey| {
            *sum = sum.wrapping_add(file.content_digest());
            Some(*sum)
        };
        let mut digests: Vec<u128> = list.iter().rev().scan(0, add).collect();
        digests.reverse();
        let list_digest = xxh3_128(&digests.iter().flat_map(|digest| digest.to_be_bytes()).collect::<Vec<_>>());
        Self { list: list.into(), formats: Arc::default(), digests: digests.into(), list_digest, first: 0 }
    }

    pub(crate) fn with_formats(self, formats: Arc<[FileFormat]>) -> Self {
        Self { formats, ..self }
    }

    /// For reading the file that has this number in [`Self::list`].
    pub fn split(&self, number: usize) -> Split {
        let format = self.formats.get(number).cloned().unwrap_or(FileFormat::Parquet);
        Split { format, ..parquet_split(self.list[number].clone()) }
    }

    /// `None` if the list ends before that.
    pub fn starting_at(&self, first: usize) -> Option<Self> {
        (first < self.list.len()).then(|| Self { first, ..self.clone() })
    }

    /// With the files before [`Self::first`], which apply to other splits only.
    pub fn list(&self) -> &Arc<[FileKey]> {
        &self.list
    }

    pub fn first(&self) -> usize {
        self.first
    }

    /// Identifies the whole list, in its order, and the rights that it is read with.
    pub fn list_identity(&self) -> impl std::hash::Hash + '_ {
        (self.list_digest, self.list.first())
    }
}

impl<'a> RecordedPath<'a> {
    pub fn new(text: &'a str) -> Self {
        let after_scheme = text.find([':', '/']).filter(|end| text[*end..].starts_with(":/")).map_or(0, |end| end + 1);
        let start = match text[after_scheme..].strip_prefix("//") {
            Some(rest) if after_scheme > 0 => after_scheme + 2 + rest.find('/').unwrap_or(rest.len()),
            _ => after_scheme,
        };
        Self { store: &text[..start], path: &text[start..] }
    }

    /// Whether the same path in `store` is this file.
    pub fn may_be_in(&self, store: &str) -> bool {
        fn host(store: &str) -> &str {
            store.split_once("//").map_or("", |(_, host)| host)
        }
        self.store.is_empty() || store.is_empty() || host(self.store) == host(store)
    }
}

#[cfg(test)]
mod tests {
    use hydrofoil_cache::FileTag;

    use super::*;

    #[test]
    fn spellings_of_a_path_agree_unless_they_name_other_stores() {
        let is_same = |a, b| {
            let (a, b) = (RecordedPath::new(a), RecordedPath::new(b));
            a.path == b.path && a.may_be_in(b.store)
        };
        assert!(is_same("hdfs://namenode:8020/t/a:/b", "/t/a:/b"));
        assert!(is_same("file:/t/a", "file:///t/a"));
        assert!(is_same("s3a://lake/t/a", "s3://lake/t/a"));
        assert!(!is_same("s3://lake/t/a", "s3://other/t/a"));
        assert!(!is_same("t/a", "/t/a"));
    }

    #[test]
    fn a_digest_covers_just_the_files_that_apply() {
        let files = |names: &[&str]| {
            let tag = FileTag::Immutable("t".into());
            let file = FileKey { scope: "".into(), store: "file://".into(), path: "".into(), size: 1, tag };
            DeleteFiles::new(names.iter().map(|name| FileKey { path: (*name).into(), ..file.clone() }).collect())
        };
        let digest = |names, first| {
            Deletes::Positions { files: files(names).starting_at(first).unwrap(), data_file: "d".into() }.digest()
        };
        assert_eq!(digest(&["a", "b", "c"], 1), digest(&["c", "b"], 0));
        assert_ne!(digest(&["a", "b", "c"], 0), digest(&["b", "c"], 0));
        assert_ne!(digest(&["a", "b"], 0), digest(&["a", "b", "c"], 0));
        assert_eq!(files(&["a"]).starting_at(1), None);
    }
}
