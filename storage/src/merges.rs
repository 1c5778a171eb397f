//! Which segments to merge, and the record by which a view sees that a merge changed no row.

use std::collections::HashSet;
use std::sync::Arc;

use hydrofoil_catalog::Datum;
use hydrofoil_conf::Result;
use serde::{Deserialize, Serialize};

use crate::segment_writer::SEGMENT_BYTES;
use crate::table::RetainedFiles;
use crate::volumes::Folder;
use crate::{Record, Segment, Snapshot, Transaction, VolumeId};

/// Fewer small segments than this are never merged.
const SEGMENTS_PER_MERGE: usize = 4;
/// Of each table. A view that is further behind reads the merged segments instead.
const MOST_RECORDS: usize = 32;

/// What one commit merged: lists of segments that hold the same rows. Keyed by the table's id and version.
#[derive(Serialize, Deserialize)]
pub struct Merges(pub Vec<Merge>);

#[derive(Serialize, Deserialize)]
pub struct Merge {
    pub partition: Vec<Datum>,
    pub before: Vec<Segment>,
    pub after: Vec<Segment>,
}

impl Record for Merges {
    const KIND: &'static str = "merges";
    const OUTDATES_PLANS: bool = false;
}

/// Of one tablet's segments, the small ones from the largest that the smaller outweigh, and those that are mostly
/// deleted. So a tablet has a logarithmic number of small segments, and a row is rewritten as rarely.
///
/// With `is_forced`, all small ones, and all with a deleted row. Decoded, they take at most `most_bytes`, or are one.
pub fn due_for_merge<'a>(tablet: &[&'a Segment], most_bytes: u64, is_forced: bool) -> Vec<&'a Segment> {
    let is_small = |segment: &&Segment| {
        segment.bytes < SEGMENT_BYTES as u64 / 2 && segment.live_bytes() <= most_bytes / SEGMENTS_PER_MERGE as u64
    };
    let mut small: Vec<&Segment> = tablet.iter().copied().filter(is_small).collect();
    small.sort_by_key(|segment| segment.live_rows());
    let (mut smaller_rows, mut bytes, mut merged) = (0, 0, 0);
    for (count, segment) in (1..).zip(&small) {
        bytes += segment.live_bytes();
        let is_due =
            if is_forced { count > 1 } else { count >= SEGMENTS_PER_MERGE && segment.live_rows() <= smaller_rows };
        if is_due && bytes <= most_bytes {
            merged = count;
        }
        smaller_rows += segment.live_rows();
    }
    small.truncate(merged);

    let mut bytes: u64 = small.iter().map(|segment| segment.live_bytes()).sum();
    let taken: HashSet<&str> = small.iter().map(|segment| segment.path.as_str()).collect();
    let mut due = small;
    for &segment in tablet.iter().filter(|segment| !taken.contains(segment.path.as_str())) {
        let is_wasteful = segment.deleted_rows > if is_forced { 0 } else { segment.live_rows() };
        if is_wasteful && (due.is_empty() || bytes + segment.live_bytes() <= most_bytes) {
            bytes += segment.live_bytes();
            due.push(segment);
        }
    }
    due
}

/// Of one tablet's segments, those outside `volume`. Decoded, they take at most `most_bytes`, or are one.
pub fn due_to_move<'a>(tablet: &[&'a Segment], volume: VolumeId, most_bytes: u64) -> Vec<&'a Segment> {
    let (mut due, mut bytes) = (Vec::new(), 0);
    for &segment in tablet.iter().filter(|segment| segment.volume() != volume) {
        if due.is_empty() || bytes + segment.live_bytes() <= most_bytes {
            bytes += segment.live_bytes();
            due.push(segment);
        }
    }
    due
}

impl Merges {
    /// Stores those that a view may need to explain the change from the segments that it was computed from.
    pub fn record(mut self, transaction: &mut Transaction, table_id: u64, version: u64) -> Result<()> {
        let needed = Self::forget_unneeded(transaction, table_id)?;
        self.0.retain(|merge| merge.before.iter().any(|segment| needed.contains(&segment.path)));
        if self.0.is_empty() {
            return Ok(());
        }
        let segments = self.0.iter_mut().flat_map(|merge| merge.before.iter_mut().chain(&mut merge.after));
        segments.for_each(|segment| segment.bounds.clear());
        transaction.put(&format!("{table_id}/{version:020}"), &self)
    }

    /// Deletes the records of all tables that no view needs any more, which lets their files go.
    pub fn forget_all_unneeded(transaction: &mut Transaction) -> Result<()> {
        let snapshot = transaction.snapshot();
        let records = snapshot.list::<Self>("")?;
        let ids: HashSet<u64> = records.iter().filter_map(|(key, _)| key.split_once('/')?.0.parse().ok()).collect();
        ids.into_iter().try_for_each(|id| Self::forget_unneeded(transaction, id).map(drop))
    }

    /// Oldest first.
    pub(crate) fn of_table(snapshot: &Snapshot, table_id: u64) -> Result<Vec<(&str, Arc<Self>)>> {
        snapshot.list::<Self>(&format!("{table_id}/"))
    }

    pub(crate) fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.0.iter().flat_map(|merge| merge.before.iter().chain(&merge.after))
    }

    /// Returns the paths of the segments that views were computed from, and of those that they were merged into.
    fn forget_unneeded(transaction: &mut Transaction, table_id: u64) -> Result<HashSet<String>> {
        let snapshot = transaction.snapshot();
        let is_own = |path: &&String| Folder::of(path).is_some_and(|folder| folder.table == table_id);
        let mut needed = HashSet::new();
        for (_, retained) in snapshot.list::<RetainedFiles>("")? {
            needed.extend(retained.paths.iter().filter(is_own).cloned());
        }
        let records = Self::of_table(&snapshot, table_id)?;
        if records.len() > MOST_RECORDS {
            needed.clear();
        }
        for (key, merges) in records {
            let mut is_needed = false;
            for merge in &merges.0 {
                if merge.before.iter().any(|segment| needed.contains(&segment.path)) {
                    needed.extend(merge.after.iter().map(|segment| segment.path.clone()));
                    is_needed = true;
                }
            }
            if !is_needed {
                transaction.delete::<Self>(key);
            }
        }
        Ok(needed)
    }
}
