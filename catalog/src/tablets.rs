//! What a native table can tell a scan beyond its splits.

use std::sync::Arc;

use crate::Split;

/// The splits that may match a predicate, and the rows of the others by what ruled them out.
#[derive(Debug, Default)]
pub struct Pruned {
    pub splits: Vec<Arc<Split>>,
    /// Of each split.
    pub buckets: Vec<u32>,
    /// Of each file, if the table is on workers' disks.
    pub copies: Option<usize>,
    pub rows_in_other_partitions: u64,
    pub rows_in_other_buckets: u64,
    pub rows_out_of_bounds: u64,
}

/// In the tables of a group, rows with equal keys are in buckets of the same number.
#[derive(Debug, Clone, PartialEq)]
pub struct Colocation {
    pub group: String,
    /// Positions in the table's schema.
    pub key: Vec<usize>,
    pub buckets: u32,
}
