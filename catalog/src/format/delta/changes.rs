//! The commits since an earlier version whose actions all have `dataChange` false.
//!
//! A `remove` need not say what the file held, so the commits are replayed over the earlier version's splits.

use std::collections::HashMap;
use std::sync::Arc;

use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_conf::Result;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::live::Reading;
use super::{DeltaVersion, VERSION_DIGITS, failure};
use crate::changes::{Compaction, Move};
use crate::format::{CONCURRENT_REQUESTS, damaged};
use crate::store::Location;
use crate::{Changes, HistoryMark, Predicate, Split, blocking};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Action {
    add: Option<Add>,
    remove: Option<Remove>,
    meta_data: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Add {
    path: String,
    size: u64,
    data_change: bool,
    partition_values: HashMap<String, Option<String>>,
    stats: Option<String>,
    deletion_vector: Option<Vector>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Remove {
    path: String,
    data_change: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Vector {
    storage_type: String,
    path_or_inline_dv: String,
    offset: Option<i32>,
    size_in_bytes: i32,
    cardinality: i64,
}

impl DeltaVersion {
    pub(super) fn mark(&self) -> HistoryMark {
        let table = self.files.reading.table_id.clone();
        HistoryMark { table, commit: self.snapshot.version().try_into().ok() }
    }

    /// Oldest first. It fails if a commit has been cleaned from the log.
    pub(super) async fn compactions_since(
        &self,
        earlier: &[Arc<Split>],
        mark: &HistoryMark,
    ) -> Result<Vec<Compaction>> {
        let marked = mark.commit.filter(|_| mark.table == self.mark().table).and_then(|at| u64::try_from(at).ok());
        let Some(marked) = marked else { return Ok(Vec::new()) };
        let commits = stream::iter(marked + 1..=self.snapshot.version()).map(|version| self.read_commit(version));
        let commits: Vec<Vec<Action>> = commits.buffered(CONCURRENT_REQUESTS).try_collect().await?;
        // A compaction may have run under other columns, physical names or partitioning, which no later commit records.
        let has_new_metadata = commits.iter().flatten().any(|action| action.meta_data.is_some());
        if has_new_metadata || !commits.iter().any(|actions| only_moves_rows(actions)) {
            return Ok(Vec::new());
        }
        let (reading, earlier) = (self.files.reading.clone(), earlier.to_vec());
        let live = self.files.splits(&Predicate::Always).await?;
        blocking(move || reading.compactions(earlier, commits, &live)).await
    }

    async fn read_commit(&self, version: u64) -> Result<Vec<Action>> {
        let file = self.log.root.join(&format!("_delta_log/{version:0VERSION_DIGITS$}.json"));
        let bytes = self.context.lake.stores.read_whole(&file).await?;
        blocking(move || {
            let actions = serde_json::Deserializer::from_slice(&bytes).into_iter();
            actions.collect::<Result<_, _>>().map_err(|cause| damaged(file, "a Delta commit", cause))
        })
        .await
    }
}

/// That of the version that the commits lead to. Every file between is bound as its files are.
impl Reading {
    fn compactions(
        &self,
        earlier: Vec<Arc<Split>>,
        commits: Vec<Vec<Action>>,
        later: &[Arc<Split>],
    ) -> Result<Vec<Compaction>> {
        let mut live: HashMap<_, _> = earlier.into_iter().map(|split| (Location::of(&split.file), split)).collect();
        let mut compactions = Vec::new();
        for actions in commits {
            let is_compaction = only_moves_rows(&actions);
            let (mut before, mut after) = (Vec::new(), Vec::new());
            for remove in actions.iter().filter_map(|action| action.remove.as_ref()) {
                before.extend(live.remove(&self.locate(&remove.path)?));
            }
            for add in actions.into_iter().filter_map(|action| action.add) {
                let split = self.added_split(add)?;
                // A file that is added again, as when its statistics are recomputed, replaces itself.
                before.extend(live.insert(Location::of(&split.file), split.clone()));
                after.push(split);
            }
            if is_compaction {
                compactions.push(vec![Move::new(&before, &after)]);
            }
        }
        // If the replay ends elsewhere, it did not start from the marked version.
        let astray = Changes::between(&live.into_values().collect::<Vec<_>>(), later);
        Ok(if astray.added.is_empty() && astray.removed.is_empty() { compactions } else { Vec::new() })
    }

    fn added_split(&self, add: Add) -> Result<Arc<Split>> {
        let mut deletes = Vec::new();
        if let Some(Vector { storage_type, path_or_inline_dv, offset, size_in_bytes, cardinality }) =
            add.deletion_vector
        {
            let vector = storage_type.parse().and_then(|storage| {
                DeletionVectorDescriptor::try_new(storage, path_or_inline_dv, offset, size_in_bytes, cardinality)
            });
            deletes.push(self.deletes(&vector.map_err(|error| failure(&self.context, &self.root, error))?)?);
        }
        let place = self.place(|name| add.partition_values.get(name)?.as_deref())?;
        Ok(self.split(self.key(&add.path, add.size)?, place, add.stats.as_deref(), deletes))
    }
}

fn only_moves_rows(actions: &[Action]) -> bool {
    let adds = actions.iter().filter_map(|action| Some(action.add.as_ref()?.data_change));
    let removes = actions.iter().filter_map(|action| Some(action.remove.as_ref()?.data_change));
    adds.chain(removes).max() == Some(false)
}
