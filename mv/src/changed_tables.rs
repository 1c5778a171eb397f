//! The rows that a view's tables gained and lost since its basis, pinned as tables of their own.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::TableReference;
use hydrofoil_cache::FileTag;
use hydrofoil_catalog::{Changes, Deletes, FileFormat, Predicate, Split, TableVersion};
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_engine::Pins;
use hydrofoil_rewrite::Constraint;
use hydrofoil_rewrite::delta::{TableChange, TableChanges, TableSize};

use crate::Views;
use crate::basis::Basis;
use crate::file_lists::Restricted;
use crate::job::{Job, estimated_rows};

#[derive(Default)]
pub(crate) struct ChangedTables {
    pub changes: TableChanges,
    /// The statement's pins, and those that `changes` names.
    pub pins: Pins,
    pub sizes: HashMap<TableReference, TableSize>,
    /// The id of the version that each table's changes start from, if that was recorded.
    pub earlier_versions: HashMap<TableReference, u128>,
    /// For people, one for each table whose files differ.
    pub summaries: Vec<String>,
}

/// Splits, and about how many rows they give.
#[derive(Default)]
struct Rows {
    splits: Vec<Arc<Split>>,
    count: f64,
}

impl Views {
    /// An error says why the changes cannot be known.
    pub(crate) async fn changed_tables(&self, job: &Job<'_>) -> Result<ChangedTables> {
        let unknown = || Error::invalid("the view has no record of one whole version of its tables");
        let basis = Basis::load(self.storage.metadata(), job).await.ok_or_else(unknown)?;
        let mut changed = ChangedTables { pins: job.resolved.pins.clone(), ..ChangedTables::default() };
        for name in job.definition.scans.keys() {
            let version = job.resolved.version(name)?;
            let recorded = basis.table(name, version.info());
            let recorded = recorded.ok_or_else(|| Error::invalid(format!("{name} has another schema or location")))?;
            let (earlier, now) = (recorded.splits().ok_or_else(unknown)?, version.splits(&Predicate::Always).await?);
            changed.earlier_versions.extend(recorded.version.map(|id| (name.to_reference(), id)));
            let read = job.definition.columns_read.iter().filter(|(table, _)| table == name).map(|(_, column)| column);
            let keys = job.definition.constraints.iter().flat_map(Constraint::keys);
            let checked = keys.filter(|key| key.table == name.to_reference()).flat_map(|key| &key.columns);
            let sees_compactions = read.chain(checked).any(|column| version.info().is_changed_by_compaction(column));
            let files = version.changes_since(&earlier, recorded.mark.as_ref().filter(|_| !sees_compactions)).await?;
            if is_any_overwritten(&files.removed, &now) {
                return Err(Error::invalid(format!("files of {name} were overwritten, so their old rows are gone")));
            }
            let (added, removed) = self.changed_rows(&**version, &files).await?;
            let size = TableSize { rows: estimated_rows(&now), changed_rows: added.count + removed.count };
            changed.sizes.insert(name.to_reference(), size);
            if !files.added.is_empty() || !files.removed.is_empty() || files.skipped_compactions > 0 {
                changed.summaries.push(format!(
                    "{name}: about {} rows added and {} removed; {} compactions skipped",
                    added.count, removed.count, files.skipped_compactions
                ));
            }
            if added.splits.is_empty() && removed.splits.is_empty() {
                continue;
            }

            // Files that a compaction has replaced may be gone, so the current ones stand in for them where they can.
            let rest = Changes::between(&files.added, &now);
            let earlier = if rest.removed.is_empty() { [rest.added, files.removed].concat() } else { earlier };
            let mut pin = |part: &str, splits: Vec<Arc<Split>>| {
                // No catalog has an empty name.
                let name = TableName::new("", part, name.to_string());
                changed.pins.insert(name.clone(), Restricted::new(version, splits));
                name.to_reference()
            };
            let change = TableChange {
                earlier: pin("earlier", earlier),
                added: (!added.splits.is_empty()).then(|| pin("added", added.splits)),
                removed: (!removed.splits.is_empty()).then(|| pin("removed", removed.splits)),
            };
            changed.changes.insert(name.to_reference(), change);
        }
        Ok(changed)
    }

    /// Those added and those removed. A file that only has other deletes gives just the rows in which they differ.
    async fn changed_rows(&self, version: &dyn TableVersion, files: &Changes) -> Result<(Rows, Rows)> {
        let bare = |split: &Split| Split { deletes: Vec::new(), bounds: Vec::new(), ..split.clone() }.identity();
        let mut unpaired: HashMap<u128, Vec<&Arc<Split>>> = HashMap::new();
        for split in &files.removed {
            unpaired.entry(bare(split)).or_default().push(split);
        }
        let (mut added, mut restored, mut deleted) = (Vec::new(), Vec::new(), Vec::new());
        for new in &files.added {
            let same_file =
                unpaired.get_mut(&bare(new)).filter(|_| matches!(new.format, FileFormat::Parquet | FileFormat::Orc(_)));
            let Some(old) = same_file.and_then(Vec::pop) else {
                added.push(Arc::clone(new));
                continue;
            };
            let only_in = |has: &Split, lacks: &Split| {
                let deletes = has.deletes.iter().cloned().chain([Deletes::AllBut(lacks.deletes.clone())]).collect();
                (!lacks.deletes.is_empty()).then(|| Arc::new(Split { deletes, ..Split::clone(new) }))
            };
            restored.extend(only_in(new, old));
            deleted.extend(only_in(old, new));
        }
        let mut removed: Vec<_> = unpaired.into_values().flatten().cloned().collect();
        removed.sort_by(|left, right| left.file.path.cmp(&right.file.path));
        Ok((self.counted(version, added, restored).await?, self.counted(version, removed, deleted).await?))
    }

    async fn counted(
        &self,
        version: &dyn TableVersion,
        whole: Vec<Arc<Split>>,
        parts: Vec<Arc<Split>>,
    ) -> Result<Rows> {
        let counts = self.engine.live_rows(&version.files(), &parts).await?;
        let mut rows = Rows { count: estimated_rows(&whole) + counts.iter().sum::<u64>() as f64, splits: whole };
        rows.splits.extend(parts.into_iter().zip(counts).filter(|(_, count)| *count > 0).map(|(split, _)| split));
        Ok(rows)
    }
}

/// A log that has grown still has its old bytes.
fn is_any_overwritten(removed: &[Arc<Split>], now: &[Arc<Split>]) -> bool {
    let paths: HashSet<_> = now.iter().map(|split| (&split.file.store, &split.file.path)).collect();
    let contents: HashSet<_> = now.iter().map(|split| split.file.content_digest()).collect();
    removed.iter().map(|split| &split.file).any(|file| {
        !matches!(file.tag, FileTag::Prefix(_))
            && paths.contains(&(&file.store, &file.path))
            && !contents.contains(&file.content_digest())
    })
}
