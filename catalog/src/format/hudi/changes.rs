//! The compactions and clusterings in the active timeline, each with the slices that it took and the files that it wrote.
//!
//! No commit is picked by its time, so one that completes out of order, or is rolled back, needs no special care.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, stream};
use hydrofoil_conf::Result;

use super::HudiVersion;
use super::file_group::{FileGroup, GroupId, file_groups, group_of};
use super::plan::{by_instant, completions_in_doubt, keep_current_logs, read_logs};
use super::schema::Columns;
use super::timeline::Commit;
use crate::changes::{Compaction, Move};
use crate::format::CONCURRENT_REQUESTS;
use crate::{FileFormat, HistoryMark, LogBlock, Split};

/// What is known of the table's past.
struct Past<'a> {
    version: &'a HudiVersion,
    groups: HashMap<GroupId<'a>, &'a FileGroup<'a>>,
    archived_completions: HashMap<String, String>,
    /// The earlier version's splits that this one lacks.
    removed: HashMap<GroupId<'a>, &'a Split>,
}

impl HudiVersion {
    pub(super) fn mark(&self) -> HistoryMark {
        let newest = self.source.timeline.completed.keys().next_back();
        HistoryMark { table: Arc::default(), commit: newest.and_then(|instant| instant.parse().ok()) }
    }

    /// Oldest first, of those that may have moved the rows of `removed`.
    pub(super) async fn compactions_since(
        &self,
        removed: &[Arc<Split>],
        mark: &HistoryMark,
    ) -> Result<Vec<Compaction>> {
        let (source, timeline) = (&self.source, &self.source.timeline);
        // A savepoint can keep the marked version's file after a write that completed late is archived and cleaned.
        let is_followed =
            !timeline.has_gaps() && mark.commit.is_some_and(|instant| timeline.is_whole_from(&instant.to_string()));
        // A compaction changes what the base files alone hold, and it fills in defaults.
        if !is_followed || source.config.is_merge_on_read != source.is_merged() || !self.columns.defaulted.is_empty() {
            return Ok(Vec::new());
        }
        let commits = by_instant(timeline, &self.commits);
        let groups: Vec<_> = file_groups(timeline, &commits, &self.listing)?.into_iter().collect();
        let mut written: HashMap<&str, Vec<GroupId>> = HashMap::new();
        for (id, group) in &groups {
            group.bases.iter().for_each(|base| written.entry(base.instant).or_default().push(*id));
        }
        let past = Past {
            version: self,
            groups: groups.iter().map(|(id, group)| (*id, group)).collect(),
            archived_completions: completions_in_doubt(&self.context, source, &groups, Some(self)).await?,
            removed: removed.iter().filter_map(|split| Some((group_of(split)?, &**split))).collect(),
        };

        let (mut followed, mut compactions) = (past.removed.keys().copied().collect::<HashSet<_>>(), Vec::new());
        for (instant, commit) in commits.iter().filter(|(_, commit)| self.keeps_rows(commit)).collect::<Vec<_>>() {
            let written = written.remove(instant).unwrap_or_default();
            let replaced: Vec<GroupId> = commit.replaced.iter().map(|(folder, id)| (&**folder, &**id)).collect();
            if replaced.is_empty() {
                let mut moves = Vec::new();
                for id in written.into_iter().filter(|id| followed.contains(id)) {
                    moves.push(past.moved(instant, vec![id], vec![id]));
                }
                let moves: Vec<_> = stream::iter(moves).buffered(CONCURRENT_REQUESTS).collect().await;
                compactions.push(moves.into_iter().flatten().collect());
            } else if replaced.iter().any(|id| followed.contains(id)) {
                followed.extend(&written);
                compactions.push(Vec::from_iter(past.moved(instant, replaced, written).await));
            }
        }
        Ok(compactions)
    }

    /// Under another schema, it may have dropped a column that this one has.
    fn keeps_rows(&self, commit: &Commit) -> bool {
        let is_current = |json: &str| {
            let columns = Columns::parse(json, self.source.config.has_meta_columns());
            columns.is_ok_and(|columns| columns.fields == self.columns.fields && columns.defaulted.is_empty())
        };
        commit.is_upkeep && commit.schema.as_deref().is_none_or(is_current)
    }
}

impl Past<'_> {
    /// `None` if the files that show what it did are gone.
    async fn moved(&self, instant: &str, taken: Vec<GroupId<'_>>, written: Vec<GroupId<'_>>) -> Option<Move> {
        let mut slices = Vec::new();
        for id in taken {
            slices.push(self.slice_taken(id, instant));
        }
        let before: Vec<_> = stream::iter(slices).buffered(CONCURRENT_REQUESTS).collect().await;
        let base = |id: &GroupId| {
            let base = self.groups.get(id)?.bases.iter().rfind(|base| base.instant == instant)?;
            let group = FileGroup { bases: vec![base.clone()], ..FileGroup::default() };
            self.version.split(id.0, &group, &HashMap::new()).ok()?
        };
        let after: Vec<_> = written.iter().map(base).collect::<Option<_>>()?;
        Some(Move::new(&before.into_iter().collect::<Option<Vec<_>>>()?, &after))
    }

    /// The group's slice as it was when `instant` was planned.
    async fn slice_taken(&self, id: GroupId<'_>, instant: &str) -> Option<Arc<Split>> {
        let (HudiVersion { source, context, logs, .. }, whole) = (self.version, *self.groups.get(&id)?);
        let is_taken = |write: &str| source.timeline.completion(write, &self.archived_completions) < instant;
        let base = whole.bases.iter().rfind(|base| base.instant < instant);
        let mut group =
            FileGroup { bases: Vec::from_iter(base.cloned()), logs: whole.logs.clone(), is_replaced: false };
        keep_current_logs(&mut group, source, &self.archived_completions);
        // The logs that came later go on top of a compaction's file. A clustering has no place for them.
        if whole.bases.iter().any(|base| base.instant == instant) {
            group.logs.retain(|log| is_taken(log.instant));
        } else if whole.base().is_some_and(|base| base.instant > instant) {
            return None;
        }
        if !group.bases.iter().chain(&group.logs).flat_map(|file| &file.writes).all(|(write, _)| is_taken(write)) {
            return None;
        }
        let logs = read_logs(context, &source.root, &[&group], Some(logs)).await.ok()?;
        let split = self.version.split(id.0, &group, &logs).ok()??;

        // Only what an active commit wrote is missed once it is cleaned. The rest, the earlier version has.
        let is_whole = self.removed.get(&id).is_none_or(|earlier| match earlier.file.path == split.file.path {
            true => starts_with(blocks(&split), blocks(earlier)),
            false => base.is_some_and(|base| !base.writes.is_empty()),
        });
        is_whole.then_some(split)
    }
}

fn blocks(split: &Split) -> &[LogBlock] {
    if let FileFormat::HudiSlice(slice) = &split.format { &slice.blocks } else { &[] }
}

fn starts_with(blocks: &[LogBlock], first: &[LogBlock]) -> bool {
    blocks.len() >= first.len()
        && blocks.iter().zip(first).all(|(a, b)| a.file.path == b.file.path && a.content == b.content)
}
