//! Divides a scan among workers by rendezvous hashing: a piece goes to the worker that scores highest with it.
//!
//! So a piece returns to the worker that has it cached, and a worker that comes or goes moves only its own pieces.

use std::sync::Arc;

use hydrofoil_catalog::Spot;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::description::Share;
use super::stripes::{OwnStripes, Stripes};
use super::{Scan, ScanDescription};

impl Scan {
    /// `workers` are their lasting ids. Equal buckets of a colocation group go to the same one.
    pub fn divided_among(&self, workers: &[u64]) -> Self {
        let splits = &self.description.splits;
        let mut shares = vec![Share { files_of_all_shares: splits.len(), ..Share::default() }; workers.len()];
        let mut holders = (usize::MAX, Vec::new());
        for (split, bytes) in self.description.cuts() {
            let worker = match (&self.request.colocation, &self.tablets) {
                (Some(colocation), Some(tablets)) => owner(Spot::of_group(colocation, tablets.buckets[split]), workers),
                _ => {
                    if holders.0 != split {
                        holders = (split, self.holders(split, workers));
                    }
                    let file = splits[split].file.content_digest().to_le_bytes();
                    owner(Spot(xxh3_64_with_seed(&file, bytes.start)), &holders.1)
                }
            };
            shares[workers.iter().position(|id| *id == worker).unwrap_or(0)].morsels.push((split, bytes));
        }
        Self { shares: Some(shares.into()), ..self.clone() }
    }

    /// Those of `workers` that have the split on their disks, or else all.
    fn holders(&self, split: usize, workers: &[u64]) -> Vec<u64> {
        let (file, copies) = (&self.description.splits[split].file, self.tablets.as_ref().and_then(|it| it.copies));
        let mut holders = copies.map(|copies| self.meter.files.holders(file, copies)).unwrap_or_default();
        holders.retain(|id| workers.contains(id));
        if holders.is_empty() { workers.to_vec() } else { holders }
    }

    /// By the values of the column that it is clustered by. If it gives that column, each row goes to its value's worker.
    pub fn striped_among(&self, workers: usize, stripes: &Stripes) -> Option<Self> {
        let (clustering, is_by_row) = (self.clustering.as_ref()?, self.clustered_output().is_some());
        let share = |worker: usize| Share {
            morsels: self
                .description
                .cuts()
                .filter(|(at, _)| stripes.may_reach(worker, &clustering.bounds[*at]))
                .collect(),
            files_of_all_shares: self.description.splits.len(),
            stripes: Some(OwnStripes { stripes: stripes.clone(), worker, column: clustering.column, is_by_row }),
        };
        Some(Self { shares: Some((0..workers).map(share).collect()), ..self.clone() })
    }

    /// With only the splits that this worker has a part in.
    pub(super) fn share_of(&self, worker: usize) -> Self {
        let Some(mut share) = self.shares.as_ref().map(|shares| shares[worker].clone()) else { return self.clone() };
        let mut kept = Vec::new();
        for (split, _) in &mut share.morsels {
            if kept.last() != Some(split) {
                kept.push(*split);
            }
            *split = kept.len() - 1;
        }
        let ScanDescription { table, table_schema, projection, predicate, splits, .. } = &*self.description;
        let description = ScanDescription {
            table: table.clone(),
            table_schema: Arc::clone(table_schema),
            projection: projection.clone(),
            predicate: predicate.clone(),
            splits: kept.iter().map(|split| Arc::clone(&splits[*split])).collect(),
            share: Some(share),
        };
        let tablets = self.tablets.as_ref().map(|tablets| Arc::new(tablets.of_splits(&kept, worker == 0)));
        Self { description: Arc::new(description), tablets, shares: None, ..self.clone() }
    }
}

fn owner(piece: Spot, workers: &[u64]) -> u64 {
    workers.iter().copied().min_by_key(|worker| piece.rank(*worker)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::{Spot, owner};

    #[test]
    fn a_new_worker_takes_its_share_and_nothing_else_moves() {
        let moved = (0..40_000).map(Spot).filter(|piece| owner(*piece, &[1, 2, 3]) != owner(*piece, &[1, 2, 3, 4]));
        let new_owners: Vec<_> = moved.map(|piece| owner(piece, &[1, 2, 3, 4])).collect();
        assert!(new_owners.iter().all(|owner| *owner == 4));
        assert!((9_500..10_500).contains(&new_owners.len()), "{}", new_owners.len());
    }
}
