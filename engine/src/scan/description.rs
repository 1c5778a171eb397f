//! What a scan reads, as plain data that can be sent to a worker.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use hydrofoil_catalog::{FileFormat, Predicate, Split};
use hydrofoil_conf::TableName;
use serde::{Deserialize, Serialize};

use super::stripes::OwnStripes;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScanDescription {
    pub table: TableName,
    pub table_schema: SchemaRef,
    pub projection: Vec<usize>,
    /// For pruning only. The filters that decide on rows are physical expressions, and travel with the plan.
    pub predicate: Predicate,
    pub splits: Vec<Arc<Split>>,
    /// Set on a worker that reads only a part.
    pub share: Option<Share>,
}

/// One worker's part of a scan.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Share {
    /// Each is the position of a split, in rising order, and some of its bytes.
    pub morsels: Vec<(usize, Range<u64>)>,
    pub files_of_all_shares: usize,
    /// If set, other workers have the same morsels, and these tell its rows from theirs.
    pub stripes: Option<OwnStripes>,
}

/// The row groups of a split that start within `bytes`.
#[derive(Debug, Clone)]
pub(super) struct Morsel {
    pub split: Arc<Split>,
    pub bytes: Range<u64>,
}

impl ScanDescription {
    pub(super) fn morsels(&self) -> Vec<Morsel> {
        let morsel = |(split, bytes): (usize, _)| Morsel { split: Arc::clone(&self.splits[split]), bytes };
        match &self.share {
            Some(share) => share.morsels.iter().cloned().map(morsel).collect(),
            None => self.cuts().map(morsel).collect(),
        }
    }

    /// By size alone, so that no footer is read before a thread wants the file.
    pub(super) fn cuts(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        const LOCAL_BYTES: u64 = 2 << 20;
        // Larger, since each morsel of a cold remote file may fetch the footer.
        const REMOTE_BYTES: u64 = 16 << 20;
        // A segment in a volume is written through the cache, so it is seldom cold.
        const SEGMENT_BYTES: u64 = 4 << 20;
        self.splits.iter().enumerate().flat_map(|(position, split)| {
            let size = match &split.format {
                FileFormat::Rows(format) => super::rows::morsel_bytes(format, &split.file),
                _ if split.file.scope.is_empty() => LOCAL_BYTES,
                _ if split.index.is_some() => SEGMENT_BYTES,
                _ => REMOTE_BYTES,
            };
            let count = split.file.size.div_ceil(size).max(1);
            let end = move |part| if part + 1 == count { u64::MAX } else { (part + 1) * size };
            (0..count).map(move |part| (position, part * size..end(part)))
        })
    }
}
