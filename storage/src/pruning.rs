//! Rules out a version's segments: by partition, then by bucket, then by their own bounds.

use std::ops::Range;
use std::sync::Arc;

use hydrofoil_catalog::{Colocation, ColumnBounds, Datum, Predicate, Pruned, Split};
use hydrofoil_conf::{Optimization, Optimizations};

use crate::segment_writer::union;
use crate::{Holds, NativeTable, Partition, bucket_of};

/// More combinations of listed key values than this are taken to reach every bucket.
const MAX_HASHED_KEYS: usize = 1024;

#[derive(Debug)]
pub(crate) struct Tablets {
    table: Arc<NativeTable>,
    partition_columns: Vec<usize>,
    hash_key: Vec<usize>,
    bucket_count: u32,
    partitions: Vec<Stretch>,
    /// With each one's bucket and live rows.
    segments: Vec<(Arc<Split>, u32, u64)>,
}

/// The segments of one partition.
#[derive(Debug)]
struct Stretch {
    values: Vec<Datum>,
    segments: Range<usize>,
    rows: u64,
    /// Of each partition column, so they serve ranges, lists and expressions alike.
    bounds: Vec<ColumnBounds>,
}

impl NativeTable {
    pub fn colocation(&self) -> Option<Colocation> {
        let group = self.properties.get("colocate_with").filter(|group| !group.is_empty())?.clone();
        let key = Some(self.positions(&self.distribution.hash_key)).filter(|key| !key.is_empty())?;
        Some(Colocation { group, key, buckets: self.distribution.buckets })
    }
}

impl Tablets {
    pub fn new(table: &Arc<NativeTable>) -> Self {
        Self {
            table: Arc::clone(table),
            partition_columns: table.positions(&table.partitioning.columns()),
            hash_key: table.positions(&table.distribution.hash_key),
            bucket_count: table.distribution.buckets,
            partitions: Vec::new(),
            segments: Vec::new(),
        }
    }

    /// `splits` are its segments.
    pub fn add(&mut self, partition: &Partition, splits: impl Iterator<Item = Arc<Split>>) {
        let first = self.segments.len();
        let segments = splits.zip(&partition.segments);
        self.segments.extend(segments.map(|(split, segment)| (split, segment.bucket, segment.live_rows())));
        let bounds = |&column: &usize| {
            let each = self.segments[first..].iter().map(|(split, ..)| split.column_bounds(column));
            each.reduce(union).unwrap_or_default()
        };
        let bounds = self.partition_columns.iter().map(bounds).collect();
        self.partitions.push(Stretch {
            values: partition.values.clone(),
            segments: first..self.segments.len(),
            rows: partition.rows(),
            bounds,
        });
    }

    pub fn prune(&self, predicate: &Predicate, enabled: Optimizations) -> Pruned {
        let buckets = self.matching_buckets(predicate).filter(|_| enabled.has(Optimization::BucketPruning));
        let mut pruned = Pruned { copies: self.table.tiers.copies, ..Pruned::default() };
        for partition in &self.partitions {
            let bounds = |column| match self.partition_columns.iter().position(|own| *own == column) {
                Some(position) => partition.bounds[position].clone(),
                None => ColumnBounds::default(),
            };
            if enabled.has(Optimization::PartitionPruning)
                && !(predicate.may_match(&bounds) && self.may_list(partition, predicate))
            {
                pruned.rows_in_other_partitions += partition.rows;
                continue;
            }
            for (split, bucket, rows) in &self.segments[partition.segments.clone()] {
                if buckets.as_ref().is_some_and(|buckets| buckets.binary_search(bucket).is_err()) {
                    pruned.rows_in_other_buckets += rows;
                } else if enabled.has(Optimization::ZoneMaps) && !split.may_match(predicate) {
                    pruned.rows_out_of_bounds += rows;
                } else {
                    pruned.splits.push(Arc::clone(split));
                    pruned.buckets.push(*bucket);
                }
            }
        }
        pruned
    }

    /// False if it has a list of values, of which none can match. Its bounds also take in those between them.
    fn may_list(&self, partition: &Stretch, predicate: &Predicate) -> bool {
        let declared = self.table.partitioning.declared_with(&partition.values);
        let Some(Holds::List(tuples)) = declared.map(|declared| &declared.holds) else { return true };
        tuples.iter().any(|tuple| {
            let position = |column| self.partition_columns.iter().position(|own| *own == column);
            predicate
                .may_match(&|column| position(column).map(|at| ColumnBounds::constant(&tuple[at])).unwrap_or_default())
        })
    }

    /// In order. `None` if any bucket may match.
    fn matching_buckets(&self, predicate: &Predicate) -> Option<Vec<u32>> {
        self.hash_key.first()?;
        let mut keys = vec![Vec::new()];
        for &column in &self.hash_key {
            let values = predicate.values_of(column).filter(|values| values.len() * keys.len() <= MAX_HASHED_KEYS)?;
            let suffixes: Vec<_> = values.iter().map(|value| Datum::key([value])).collect();
            keys =
                keys.iter().flat_map(|key| suffixes.iter().map(|suffix| [key.as_slice(), suffix].concat())).collect();
        }
        let mut buckets: Vec<u32> = keys.iter().map(|key| bucket_of(key, self.bucket_count)).collect();
        buckets.sort_unstable();
        Some(buckets)
    }
}
