//! Computes a view's next version. A delta becomes new segments, and delete vectors for the rows that it replaces.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::TryStreamExt;
use futures::future::OptionFuture;
use hydrofoil_catalog::TableVersion;
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::{Held, Pins, ScanSource, Settings};
use hydrofoil_rewrite::delta::{Delta, GroupDelta, Known, Obstacle, candidates};
use hydrofoil_storage::{Draft, Written};
use roaring::RoaringBitmap;

use crate::choice::{Choice, Method, stale_files};
use crate::file_lists::Restricted;
use crate::job::Job;
use crate::partitions::in_partitions;
use crate::{RefreshMode, Views};

#[derive(Default)]
struct Patch {
    /// Row numbers, by the position of their split.
    deleted: BTreeMap<usize, Vec<u32>>,
    added: Option<LogicalPlan>,
}

impl Views {
    /// Takes each method in turn until one succeeds. A delta fails if the files that it reads are gone, if it does not
    /// fit in memory, or if a value overflows on the way.
    pub(crate) async fn compute(&self, job: &Job<'_>, choice: &mut Choice) -> Result<(RefreshMode, Draft)> {
        let mut failure = Error::internal("no way to refresh");
        for (method, _) in std::mem::take(&mut choice.methods) {
            match self.compute_by(job, &method).await {
                Ok(draft) => return Ok((method.mode(), draft)),
                Err(error) => failure = error,
            }
            choice.passed_over.insert(0, (method.mode(), format!("the delta failed: {failure}")));
        }
        Err(failure)
    }

    /// Merges the segments that deltas have left small or mostly deleted.
    pub(crate) async fn compact(&self, job: &Job<'_>, draft: &mut Draft) -> Result<()> {
        if let Some(crowded) = draft.take_crowded(&job.view.name)? {
            let (rows, pins) = reader(job, crowded)?;
            draft.add(self.write(job, rows, &pins).await?);
        }
        Ok(())
    }

    async fn compute_by(&self, job: &Job<'_>, method: &Method) -> Result<Draft> {
        let mut draft = self.storage.draft(&job.resolved.snapshot, job.table.clone())?;
        match method {
            Method::Full => {
                draft.replace(|_| true, self.write(job, job.definition.plan.clone(), &job.resolved.pins).await?)?
            }
            Method::Partitions => draft.replace(|key| job.stale.contains(key), self.stale_partitions(job).await?)?,
            Method::Deltas { delta: None, .. } => {}
            Method::Deltas { delta: Some(Delta::Additions(rows)), pins } => {
                draft.add(self.write(job, LogicalPlan::clone(rows), pins).await?)
            }
            Method::Deltas { delta: Some(Delta::Signed(rows)), pins } => {
                return self.patch(job, draft, self.changed_bag(job, rows, pins).await?, pins).await;
            }
            Method::Deltas { delta: Some(Delta::Groups(groups)), pins } => {
                return self.patch(job, draft, self.changed_groups(job, groups, pins).await?, pins).await;
            }
        }
        Ok(draft)
    }

    async fn stale_partitions(&self, job: &Job<'_>) -> Result<Written> {
        let mut pins = job.resolved.pins.clone();
        for table in job.definition.scans.keys() {
            if let Some(files) = stale_files(job, table) {
                pins.insert(table.clone(), Restricted::new(job.resolved.version(table)?, files.cloned().collect()));
            }
        }
        // Those files may also hold rows of partitions that are kept.
        let values = job.stale.iter().filter_map(|key| job.sources.units.get(key)).map(|unit| &unit.values);
        let wanted = in_partitions(&job.definition.partition_by, &job.table, values)?;
        self.write(job, LogicalPlanBuilder::from(job.definition.plan.clone()).filter(wanted)?.build()?, &pins).await
    }

    async fn changed_groups(&self, job: &Job<'_>, groups: &GroupDelta, pins: &Pins) -> Result<Patch> {
        let mut patch = Patch::default();
        let changes = self.engine.hold(&groups.changes, pins).await?;
        if changes.batches().is_empty() {
            return Ok(patch);
        }
        let (stored, own_pins) = self.addressed_rows(job).await?;
        let merging = groups.merged(known(&changes)?, stored).map_err(unplannable)?;
        let merged = self.engine.hold(&merging, &own_pins).await?;
        drop((merging, changes));
        for batch in merged.batches() {
            patch.delete(&batch.columns()[..2], std::iter::repeat(true));
        }
        patch.added = groups.rows(known(&merged)?).map_err(unplannable)?;
        Ok(patch)
    }

    /// Of equal rows, it does not matter which are deleted.
    async fn changed_bag(&self, job: &Job<'_>, signed: &LogicalPlan, pins: &Pins) -> Result<Patch> {
        let mut patch = Patch::default();
        let signed = self.engine.hold(signed, pins).await?;
        let (added, removed, mut removals) = self.engine.net(&signed, &job.table.schema()).await?;
        drop(signed);
        if !removals.is_empty() {
            let columns = &job.table.columns;
            let keys = Vec::from_iter((0..columns.len()).filter(|&column| columns[column].column_type.can_be_key()));
            let (stored, own_pins) = self.addressed_rows(job).await?;
            let candidates = candidates(stored, known(&removed)?, &keys).map_err(unplannable)?;
            let mut batches = self.engine.plan(&candidates, &own_pins, &[]).await?.execute()?;
            while !removals.is_empty() {
                let missing = || Error::internal("the view lacks a row that its tables have lost");
                let batch = batches.try_next().await?.ok_or_else(missing)?;
                let (values, address) = batch.columns().split_at(columns.len());
                patch.delete(address, removals.take(values)?.into_iter());
            }
        }
        if !added.batches().is_empty() {
            patch.added = Some(added.reader()?);
        }
        Ok(patch)
    }

    /// Writes the delete vectors and the new segments at the same time.
    async fn patch(&self, job: &Job<'_>, mut draft: Draft, patch: Patch, pins: &Pins) -> Result<Draft> {
        let deleting = tokio::task::spawn_blocking(move || {
            let bitmap = |(split, rows): (usize, Vec<u32>)| (split, RoaringBitmap::from_iter(rows));
            draft.delete_rows(patch.deleted.into_iter().map(bitmap).collect()).map(|()| draft)
        });
        let added = OptionFuture::from(patch.added.map(|rows| self.write(job, rows, pins))).await.transpose()?;
        let mut draft = deleting.await.map_err(Error::internal)??;
        added.into_iter().for_each(|added| draft.add(added));
        Ok(draft)
    }

    async fn addressed_rows(&self, job: &Job<'_>) -> Result<(LogicalPlan, Pins)> {
        let stored = self.storage.version(&job.resolved.snapshot, job.view.id, &job.view.name)?;
        reader(job, Restricted::with_addresses(&stored).await?)
    }

    async fn write(&self, job: &Job<'_>, rows: LogicalPlan, pins: &Pins) -> Result<Written> {
        let (rows, settings) = ((rows, job.definition.partition_by.clone()), Settings::in_warehouse(&job.warehouse));
        self.engine.write(rows, pins, settings, &self.storage, &job.table).await
    }
}

impl Patch {
    /// `address` is the two columns of [`Restricted::with_addresses`].
    fn delete(&mut self, address: &[ArrayRef], is_wanted: impl Iterator<Item = bool>) {
        let (splits, rows) = (address[0].as_primitive::<Int64Type>(), address[1].as_primitive::<Int64Type>());
        for ((split, row), is_wanted) in splits.iter().zip(rows).zip(is_wanted) {
            if let (Some(split), Some(row), true) = (split, row, is_wanted) {
                self.deleted.entry(split as usize).or_default().push(row as u32);
            }
        }
    }
}

/// A plan that reads some version of the view, and its pin.
fn reader(job: &Job, version: Arc<dyn TableVersion>) -> Result<(LogicalPlan, Pins)> {
    let source = ScanSource::table(Arc::clone(&version.info().schema));
    let plan = LogicalPlanBuilder::scan(job.view.name.to_reference(), source, None)?.build()?;
    Ok((plan, [(job.view.name.clone(), version)].into()))
}

fn known(rows: &Arc<Held>) -> Result<Known<'_>> {
    Ok(Known { scan: rows.reader()?, batches: rows.batches() })
}

fn unplannable(obstacle: Obstacle) -> Error {
    Error::internal(obstacle)
}
