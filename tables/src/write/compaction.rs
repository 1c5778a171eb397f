//! Merges small and mostly deleted segments, beside reads and writes. Segments move to another volume by a merge too.
//!
//! A merge reads a snapshot. At its commit, the rows that have been deleted from its inputs since are deleted from its
//! outputs, so it never conflicts with a load, and takes the table's turn only for that.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use futures::future::join_all;
use hydrofoil_conf::{Error, ErrorKind, Result, TableName};
use hydrofoil_engine::{Engine, Picked, Tablet};
use hydrofoil_storage::{
    Draft, Merge, Merges, NativeTable, NewFiles, Partition, Segment, Snapshot, Transaction, VolumeId, due_for_merge,
    due_to_move,
};
use parking_lot::Mutex;
use roaring::RoaringBitmap;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::all_rows;
use super::commit::ATTEMPTS;
use crate::{Table, Tables};

/// Between rounds, so that one merge takes the segments of many small loads.
const PAUSE: Duration = Duration::from_secs(1);
/// A load into a table that has more segments than this due in one tablet first merges them itself.
const MOST_BACKLOG: usize = 48;
const MOST_MERGED_BYTES: usize = 1 << 30;
/// After so many merges in volumes have failed, a round takes their store to be down, and leaves the rest.
const MOST_VOLUME_FAILURES: usize = 3;
const MOST_WARMED_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct Compactor {
    queue: Mutex<Queue>,
    /// Once it is true, there is no pause.
    is_closing: watch::Sender<bool>,
}

#[derive(Default)]
struct Queue {
    /// By id.
    tables: BTreeMap<u64, TableName>,
    /// It ends when it finds no table.
    task: Option<JoinHandle<()>>,
}

struct Merged {
    tablet: Tablet,
    /// With the rows that were deleted when they were read.
    inputs: Vec<(Segment, RoaringBitmap)>,
    outputs: Vec<Segment>,
    /// For each row of the outputs, its number among the live rows of the inputs.
    origins: Vec<u32>,
}

impl Tables {
    /// Merges all of the table that can be merged, drops its deleted rows, and moves what is in the wrong volume.
    pub async fn compact(self: &Arc<Self>, table: &Table) -> Result<()> {
        // Only what is there now, or loads could keep it going for ever.
        let partitions = table.definition.all_partitions(&self.storage.metadata().snapshot()).map(|partitions| {
            partitions
                .iter()
                .flat_map(|(_, partition)| &partition.segments)
                .map(|segment| segment.path.clone())
                .collect()
        });
        let present: HashSet<String> = partitions?;
        while self.merge_round(table.id(), &table.name, Some(&present)).await? {}
        Ok(())
    }

    /// For a server's start: takes up the merges that its last run left.
    pub fn resume_merges(self: &Arc<Self>) -> Result<()> {
        Table::all(&self.storage.metadata().snapshot())?
            .iter()
            .for_each(|table| self.merge_soon(table.id(), &table.name));
        Ok(())
    }

    /// Ends the merges in the background, at once or when none is due.
    pub async fn close(&self, finishes_merges: bool) {
        self.writes.compactor.is_closing.send_replace(true);
        let task = self.writes.compactor.queue.lock().task.take();
        if let Some(task) = task {
            if !finishes_merges {
                task.abort();
            }
            _ = task.await;
        }
    }

    pub(super) fn merge_soon(self: &Arc<Self>, table_id: u64, name: &TableName) {
        let mut queue = self.writes.compactor.queue.lock();
        queue.tables.insert(table_id, name.clone());
        if queue.task.as_ref().is_none_or(JoinHandle::is_finished) && !*self.writes.compactor.is_closing.borrow() {
            queue.task = Some(tokio::spawn(Arc::clone(self).merge_in_background()));
        }
    }

    /// If any of its segments is in the wrong volume.
    pub(crate) fn move_soon(self: &Arc<Self>, table: &Table) {
        let snapshot = self.storage.metadata().snapshot();
        if NativeTable::get(&snapshot, table.id()).and_then(|now| now.has_rows_to_move(&snapshot)).unwrap_or(false) {
            self.merge_soon(table.id(), &table.name);
        }
    }

    /// So loads slow down to the pace of merges, and never fail for the number of segments.
    pub(super) async fn merge_backlog(self: &Arc<Self>, table: &Table) {
        let due = self.due(&self.storage.metadata().snapshot(), &table.definition, MOST_BACKLOG + 1, None);
        if due.is_ok_and(|due| due.iter().any(|(_, segments)| segments.len() > MOST_BACKLOG)) {
            self.try_merge_round(table.id(), &table.name).await;
        }
    }

    async fn merge_in_background(self: Arc<Self>) {
        let compactor = &self.writes.compactor;
        loop {
            _ = tokio::time::timeout(PAUSE, compactor.is_closing.subscribe().wait_for(|is_closing| *is_closing)).await;
            let tables = std::mem::take(&mut compactor.queue.lock().tables);
            for (id, name) in tables {
                if self.try_merge_round(id, &name).await {
                    compactor.queue.lock().tables.entry(id).or_insert(name);
                }
            }
            let storage = Arc::clone(&self.storage);
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || storage.collect_garbage()).await {
                tracing::warn!("{error}");
            }
            let mut queue = compactor.queue.lock();
            if queue.tables.is_empty() {
                queue.task = None;
                return;
            }
        }
    }

    /// One that fails is tried again after the table's next commit.
    async fn try_merge_round(self: &Arc<Self>, table_id: u64, name: &TableName) -> bool {
        let has_merged = self.merge_round(table_id, name, None).await;
        has_merged.inspect_err(|error| tracing::warn!("cannot compact table `{name}`: {error}")).unwrap_or(false)
    }

    /// Commits the merges of as many tablets as one could take in memory. False if none was due.
    async fn merge_round(
        self: &Arc<Self>,
        table_id: u64,
        name: &TableName,
        forced: Option<&HashSet<String>>,
    ) -> Result<bool> {
        let locks = self.locks(table_id);
        let _merging = locks.merging.lock().await;
        let Ok(_no_rewrite) = locks.may_merge.try_write() else { return Ok(false) };
        let snapshot = self.storage.metadata().snapshot();
        let Some(definition) = snapshot.get::<NativeTable>(&table_id.to_string())? else { return Ok(false) };
        let (table, files) = (Table { name: name.clone(), definition }, self.storage.new_files());

        let mut due = self.due(&snapshot, &table.definition, 1, forced)?;
        due.sort_by_key(|(_, segments)| std::cmp::Reverse(segments.len()));
        // A statement waits for forced merges, so it gets all the memory that a write may take.
        let at_once = forced.map_or(1, |_| (self.engine.write_bytes() as u64 / self.merged_bytes().max(1)).max(1));
        let (mut due, mut merged, mut bytes, mut failure) = (due.into_iter().peekable(), Vec::new(), 0, None);
        let mut volume_failures = 0;
        while bytes < self.merged_bytes() && volume_failures < MOST_VOLUME_FAILURES && due.peek().is_some() {
            let merge = |(tablet, segments): (Tablet, Vec<Segment>)| {
                let mut volumes = segments.iter().map(Segment::volume).chain(table.definition.tiers.volumes());
                let uses_volume = volumes.any(|volume| volume != VolumeId::BUILTIN);
                self.merge(&table, tablet, segments, &files).map_err(move |error| (error, uses_volume))
            };
            for outcome in join_all(Vec::from_iter(due.by_ref().take(at_once as usize).map(merge))).await {
                // A damaged segment stops the merges of its own tablet only.
                match outcome {
                    Ok(done) => {
                        bytes += done.inputs.iter().map(|(input, _)| input.live_bytes()).sum::<u64>();
                        merged.push(done);
                    }
                    Err((error, uses_volume)) => {
                        volume_failures += usize::from(uses_volume);
                        failure = Some(error);
                    }
                }
            }
        }
        if merged.is_empty() {
            return failure.map_or(Ok(false), Err);
        }
        // Queries that found its inputs in the cache should not wait for the outputs.
        let outputs = merged.iter().flat_map(|merged| &merged.outputs);
        if outputs.map(|output| output.decoded_bytes).sum::<u64>() <= MOST_WARMED_BYTES {
            let part = |merged: &Merged| Partition::of(&merged.tablet.partition, merged.outputs.clone());
            _ = self.warm(&table, &Vec::from_iter(merged.iter().map(part)), true).await;
        }
        self.commit_merges(table_id, Arc::new(merged), files).await?;
        self.warm_commit(&snapshot, table_id, name).await;
        self.committed(table_id).await;
        Ok(true)
    }

    /// Partitions of fewer than `least_segments` are passed over.
    fn due(
        &self,
        snapshot: &Snapshot,
        table: &NativeTable,
        least_segments: usize,
        forced: Option<&HashSet<String>>,
    ) -> Result<Vec<(Tablet, Vec<Segment>)>> {
        let mut due = Vec::new();
        for (_, partition) in
            table.all_partitions(snapshot)?.iter().filter(|(_, partition)| partition.segments.len() >= least_segments)
        {
            let is_wanted = |segment: &&Segment| forced.is_none_or(|paths| paths.contains(&segment.path));
            let mut segments = Vec::from_iter(partition.segments.iter().filter(is_wanted));
            segments.sort_by_key(|segment| segment.bucket);
            for tablet in segments
                .chunk_by(|left, right| left.bucket == right.bucket)
                .filter(|tablet| tablet.len() >= least_segments)
            {
                let mut segments = due_for_merge(tablet, self.merged_bytes(), forced.is_some());
                if segments.is_empty() {
                    segments = due_to_move(tablet, table.tier_of(&partition.values).volume, self.merged_bytes());
                }
                let segments = Vec::from_iter(segments.into_iter().cloned());
                if !segments.is_empty() {
                    due.push((Tablet { partition: partition.values.clone(), bucket: tablet[0].bucket }, segments));
                }
            }
        }
        Ok(due)
    }

    fn merged_bytes(&self) -> u64 {
        self.engine.write_bytes().min(MOST_MERGED_BYTES) as u64
    }

    async fn merge(
        &self,
        table: &Table,
        tablet: Tablet,
        segments: Vec<Segment>,
        files: &Arc<NewFiles>,
    ) -> Result<Merged> {
        let memory = self.engine.write_memory();
        memory.try_grow(segments.iter().map(Segment::live_bytes).sum::<u64>() as usize)?;
        let mut splits = Vec::new();
        for segment in &segments {
            splits.push(self.split_of(&table.definition, &table.name, &tablet.partition, segment).await?);
        }
        let (runtime, stored) = (tokio::runtime::Handle::current(), self.storage.volumes().files());
        let (definition, files) = (Arc::clone(&table.definition), Arc::clone(files));
        let merge = move || {
            let (_memory, schema, mut inputs, mut batches) = (memory, definition.schema(), Vec::new(), Vec::new());
            for (segment, split) in segments.into_iter().zip(splits) {
                let deleted = files.deleted_rows(&segment)?;
                let live = Vec::from_iter(all_rows(&segment) - &deleted);
                batches.extend(runtime.block_on(Engine::rows_to_move(&stored, &split, &schema, &live))?);
                inputs.push((segment, deleted));
            }
            let (outputs, origins) = Picked::all(batches).write(&definition, &tablet, files)?;
            Ok(Merged { tablet, inputs, outputs, origins })
        };
        self.engine.threads().spawn_blocking(merge).await.map_err(Error::internal)?
    }

    async fn commit_merges(&self, table_id: u64, merged: Arc<Vec<Merged>>, files: Arc<NewFiles>) -> Result<()> {
        let synced = tokio::task::spawn_blocking(move || files.sync().map(|()| files));
        let files = synced.await.map_err(Error::internal)??;
        let (_turn, mut attempt) = (self.turn(table_id).await, 1);
        loop {
            let (snapshot, merged) = (self.storage.metadata().snapshot(), Arc::clone(&merged));
            let Some(table) = snapshot.get::<NativeTable>(&table_id.to_string())? else { return Ok(()) };
            let mut draft = self.storage.draft(&snapshot, Arc::unwrap_or_clone(table))?;
            let mut transaction = Transaction::new(snapshot);
            transaction.keep(Arc::clone(&files));
            let apply = move || {
                let merges = merged.iter().filter_map(|merged| merged.apply(&mut draft).transpose());
                Merges(merges.collect::<Result<_>>()?).record(&mut transaction, table_id, draft.version())?;
                draft.commit(&mut transaction).map(|()| transaction)
            };
            let transaction = tokio::task::spawn_blocking(apply).await.map_err(Error::internal)??;
            match self.storage.metadata().commit(transaction).await {
                Err(error) if error.kind == ErrorKind::Conflict && attempt < ATTEMPTS => attempt += 1,
                outcome => return outcome,
            }
        }
    }
}

impl Merged {
    /// `None` if all of its inputs have gone.
    fn apply(&self, draft: &mut Draft) -> Result<Option<Merge>> {
        let (files, partition) = (Arc::clone(draft.files()), &self.tablet.partition);
        let (mut before, mut is_gone, mut first) = (Vec::new(), vec![false; self.origins.len()], 0);
        for (input, deleted) in &self.inputs {
            let rows = &mut is_gone[first..][..input.live_rows() as usize];
            first += rows.len();
            let Some(now) = draft.segments(partition).iter().find(|segment| segment.path == input.path) else {
                rows.fill(true);
                continue;
            };
            if now.deleted_rows != input.deleted_rows {
                for row in files.deleted_rows(now)? - deleted {
                    rows[row as usize - deleted.rank(row) as usize] = true;
                }
            }
            before.push(now.clone());
        }
        if before.is_empty() {
            return Ok(None);
        }
        let (mut after, mut origins) = (self.outputs.clone(), self.origins.iter());
        for output in &mut after {
            let rows = (0..output.rows as u32).zip(origins.by_ref());
            let gone = rows.filter(|(_, origin)| is_gone[**origin as usize]).map(|(row, _)| row).collect();
            files.set_deleted_rows(output, &gone)?;
        }
        after.retain(|output| output.live_rows() > 0);
        let segments = draft.segments_mut(partition);
        segments.retain(|segment| before.iter().all(|input| input.path != segment.path));
        segments.extend(after.iter().cloned());
        Ok(Some(Merge { partition: partition.clone(), before, after }))
    }
}
