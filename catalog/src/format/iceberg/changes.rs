//! The `replace` snapshots since an earlier one: they rewrite data files or delete files, and change no row.

use std::collections::HashSet;
use std::sync::Arc;

use hydrofoil_conf::Result;
use iceberg::spec::Operation;

use super::IcebergVersion;
use super::deletes::DeleteIndex;
use super::manifest::Manifest;
use crate::changes::{Compaction, Move};
use crate::store::Location;
use crate::{HistoryMark, Split};

/// Each costs two manifest lists, and a pass over the table's files if it rewrote deletes.
const MOST_COMPACTIONS: usize = 256;

impl IcebergVersion {
    pub(super) fn mark(&self) -> HistoryMark {
        HistoryMark { table: self.reading.table_uuid.clone(), commit: self.snapshot_id }
    }

    /// Oldest first. There are none unless the metadata still leads from this snapshot back to the marked one.
    pub(super) async fn compactions_since(&self, mark: &HistoryMark) -> Result<Vec<Compaction>> {
        let table = &self.metadata.table;
        let newest = self.snapshot_id.and_then(|id| table.snapshot_by_id(id));
        let ancestors = std::iter::successors(newest, |child| table.snapshot_by_id(child.parent_snapshot_id()?));
        let ancestors: Vec<_> = ancestors.take(table.snapshots().len()).collect();
        let marked = ancestors.iter().position(|snapshot| Some(snapshot.snapshot_id()) == mark.commit);
        let marked = marked.filter(|_| mark.table == self.reading.table_uuid);
        let (Some(marked), Some(schema)) = (marked, table.schema_by_id(self.schema_id)) else { return Ok(Vec::new()) };
        let mut replaces: Vec<_> = ancestors[..=marked].windows(2).map(|pair| (pair[0], pair[1])).collect();
        // Under another schema, it may have dropped a column that this one has.
        replaces.retain(|(snapshot, _)| {
            snapshot.summary().operation == Operation::Replace
                && snapshot.schema_id().is_none_or(|id| id == self.schema_id)
        });
        if replaces.len() > MOST_COMPACTIONS {
            return Ok(Vec::new());
        }

        // Each version takes over the manifests of the one after it, so none is read twice.
        let (mut compactions, mut later) = (Vec::new(), None);
        for (snapshot, parent) in replaces {
            let known = later.as_ref().unwrap_or(self);
            let after = Self::at(&self.context, &self.metadata, Some(snapshot), schema, Some(known)).await?;
            let before = Self::at(&self.context, &self.metadata, Some(parent), schema, Some(&after)).await?;
            compactions.push(vec![before.move_to(&after).await?]);
            later = Some(before);
        }
        compactions.reverse();
        Ok(compactions)
    }

    async fn move_to(&self, after: &Self) -> Result<Move> {
        let mut manifests = unshared(&self.delete_manifests, &after.delete_manifests);
        manifests.extend(unshared(&after.delete_manifests, &self.delete_manifests));
        let rewritten = self.read_deletes(&manifests).await?;
        Ok(Move::new(&self.splits_unlike(after, &rewritten).await?, &after.splits_unlike(self, &rewritten).await?))
    }

    /// Those that may differ from `other`'s: they are in a manifest that it lacks, or in reach of `rewritten`.
    async fn splits_unlike(&self, other: &Self, rewritten: &DeleteIndex) -> Result<Vec<Arc<Split>>> {
        let shared = locations(&other.data_manifests);
        let is_needed = |manifest: &&Arc<Manifest>| !rewritten.is_empty() || !shared.contains(&manifest.location);
        let manifests: Vec<_> = self.data_manifests.iter().filter(is_needed).collect();
        let (deletes, mut splits) = (self.deletes().await?, Vec::new());
        for (chosen, manifest) in self.files_in(manifests.clone(), &|_| true).await?.into_iter().zip(manifests) {
            let is_shared = shared.contains(&manifest.location);
            for file in chosen.files.iter().flat_map(|(_, files)| &files.data) {
                if !is_shared || rewritten.may_apply_to(file) {
                    splits.push(deletes.split(file, &self.reading)?);
                }
            }
        }
        Ok(splits)
    }
}

fn locations(manifests: &[Arc<Manifest>]) -> HashSet<&Location> {
    manifests.iter().map(|manifest| &manifest.location).collect()
}

fn unshared(own: &[Arc<Manifest>], others: &[Arc<Manifest>]) -> Vec<Arc<Manifest>> {
    let shared = locations(others);
    own.iter().filter(|manifest| !shared.contains(&manifest.location)).cloned().collect()
}
