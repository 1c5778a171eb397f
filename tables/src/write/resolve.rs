//! Applies staged pieces to the draft of a table's next version, its tablets in parallel.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::SchemaRef;
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::{Picked, Tablet};
use hydrofoil_storage::{
    Address, Draft, KeyColumns, Keys, Model, NativeTable, NewFiles, Segment, TabletDraft, in_parallel, partition_key,
};
use tokio::runtime::Handle;

use super::computed::Computed;
use super::fold::{Stored, fold, stored_columns};
use super::in_order::{InOrder, bounds_of};
use super::staging::{Cleared, Kind, Piece, Staged};
use crate::{Table, Tables};

/// The changes, the stored rows, a copy of both, and the result.
const COPIES_WHILE_FOLDING: usize = 4;
/// Of a run, for each tablet that is folded at one time.
const FOLDED_SHARE: usize = 8;

/// It blocks.
pub(super) struct Resolver {
    tables: Arc<Tables>,
    table: Table,
    pub computed: Computed,
    files: Arc<NewFiles>,
    runtime: Handle,
}

type Step<'a> = (&'a Staged, &'a Piece);

impl Resolver {
    pub fn new(tables: Arc<Tables>, table: Table, draft: &Draft) -> Result<Self> {
        let computed = Computed::new(&tables, &table)?;
        Ok(Self { tables, table, computed, files: Arc::clone(draft.files()), runtime: Handle::current() })
    }

    pub fn apply(&self, staged: &[Arc<Staged>], draft: &mut Draft) -> Result<()> {
        let mut tablets: BTreeMap<Tablet, Vec<Step>> = BTreeMap::new();
        for staged in staged {
            match &staged.cleared {
                Cleared::Table => draft.clear(),
                Cleared::Partitions(partitions) => {
                    let keys: HashSet<String> = partitions.iter().map(|values| partition_key(values)).collect();
                    draft.remove(|key| keys.contains(key));
                }
            }
            tablets.retain(|tablet, _| !staged.cleared.holds(&tablet.partition));
            for piece in &staged.pieces {
                let tablet = Tablet { partition: piece.partition.clone(), bucket: piece.segment.bucket };
                tablets.entry(tablet).or_default().push((staged, piece));
            }
        }
        let table = &self.table.definition;
        let exists = |partition: &[Datum]| table.partitioning.admits(partition) || table.is_set_aside(partition);
        if let Some((tablet, steps)) = tablets.iter().find(|(tablet, _)| !exists(&tablet.partition)) {
            let name = steps[0].0.table.partition_name(&tablet.partition);
            return Err(Error::invalid(format!("partition `{name}` was dropped meanwhile; write the rows again")));
        }

        if self.table.definition.model == Model::Duplicate {
            for (tablet, steps) in tablets {
                draft.segments_mut(&tablet.partition).extend(steps.iter().map(|(_, piece)| piece.segment.clone()));
            }
            return Ok(());
        }
        let resolved = in_parallel(Vec::from_iter(tablets), |(tablet, steps)| {
            let stored = draft.segments(&tablet.partition).iter().filter(|segment| segment.bucket == tablet.bucket);
            self.tablet(&tablet, stored.cloned().collect(), &steps).map(|segments| (tablet, segments))
        })?;
        for (tablet, resolved) in resolved {
            let segments = draft.segments_mut(&tablet.partition);
            segments.retain(|segment| segment.bucket != tablet.bucket);
            segments.extend(resolved);
        }
        Ok(())
    }

    fn tablet(&self, tablet: &Tablet, stored: Vec<Segment>, steps: &[Step]) -> Result<Vec<Segment>> {
        let mut draft = TabletDraft::new(&self.table.definition.key, stored, &self.files, self.tables.engine.cache());
        let go_together = |(earlier, left): &Step, (later, right): &Step| match (left.kind, right.kind) {
            (Kind::Changes, _) | (_, Kind::Changes) => std::ptr::eq(*earlier, *later),
            _ => true,
        };
        for steps in steps.chunk_by(go_together) {
            let pieces = steps.iter().map(|(_, piece)| piece);
            match steps[0] {
                (staged, first) if first.kind == Kind::Changes => {
                    self.change(&mut draft, tablet, staged, &Vec::from_iter(pieces.map(|piece| &piece.segment)))?
                }
                _ => {
                    draft.upsert(&Vec::from_iter(pieces.map(|piece| (&piece.segment, piece.kind == Kind::Deletes))))?
                }
            }
        }
        draft.finish()
    }

    fn change(&self, draft: &mut TabletDraft, tablet: &Tablet, staged: &Staged, pieces: &[&Segment]) -> Result<()> {
        // A narrow change to a wide row takes the memory of the wide one.
        let widths = draft.segments().chain(pieces.iter().copied());
        let widths = widths.map(|segment| (segment.decoded_bytes / segment.rows) as usize);
        let row_bytes = COPIES_WHILE_FOLDING * widths.fold(size_of::<i128>() * self.table.columns().len(), usize::max);
        let at_once = (self.tables.engine.write_bytes() / FOLDED_SHARE / row_bytes).max(1);
        let memory = self.tables.engine.write_memory();
        memory.grow(at_once.min(pieces.iter().map(|piece| piece.rows as usize).sum()) * row_bytes);

        let layout = staged.layout(Kind::Changes);
        let schema = layout.schema();
        let mut changes =
            InOrder::new(&layout, pieces, at_once, |piece, rows| self.read(&layout, &schema, tablet, piece, rows));
        while let Some(batch) = changes.next_batch()? {
            let key = &batch.columns()[..staged.table.key.len()];
            let bounds = staged.table.key.iter().zip(key).map(|(id, values)| Ok((*id, bounds_of(values)?)));
            let (keys, bounds) =
                (Keys::of(&KeyColumns::new(key)?, batch.num_rows()), bounds.collect::<Result<Vec<_>>>()?);
            let order = keys.order();
            let groups = Vec::from_iter(keys.groups(&order));
            let found = draft.find(&keys, &Vec::from_iter(groups.iter().map(|group| group[0])), &bounds)?;
            let stored = self.fetch(draft, tablet, &found, stored_columns(staged))?;
            let (rows, replaced) = fold((&self.table, &self.computed), staged, &batch, &groups, &stored)?;
            draft.delete(replaced.into_iter().filter_map(|group| found[group]).collect())?;
            draft.add(Picked::all(vec![rows]).write(&self.table.definition, tablet, self.files.clone())?.0);
        }
        Ok(())
    }

    fn fetch(
        &self,
        draft: &TabletDraft,
        tablet: &Tablet,
        found: &[Option<Address>],
        columns: Vec<usize>,
    ) -> Result<Stored> {
        let mut addresses =
            Vec::from_iter(found.iter().zip(0usize..).filter_map(|(address, group)| Some(((*address)?, group))));
        addresses.sort_unstable();
        let mut stored = Stored { rows: vec![None; found.len()], columns: vec![None; self.table.columns().len()] };
        addresses.iter().zip(0..).for_each(|((_, group), row)| stored.rows[*group] = Some(row));
        if columns.is_empty() {
            return Ok(stored);
        }
        let (table, segments) = (&self.table.definition, Vec::from_iter(draft.segments()));
        let (schema, mut batches) = (Arc::new(table.schema().project(&columns)?), Vec::new());
        for addresses in addresses.chunk_by(|(left, _), (right, _)| left.segment == right.segment) {
            let rows = Vec::from_iter(addresses.iter().map(|(address, _)| address.row));
            batches.extend(self.read(table, &schema, tablet, segments[addresses[0].0.segment as usize], &rows)?);
        }
        for (position, values) in columns.into_iter().zip(concat_batches(&schema, &batches)?.columns()) {
            stored.columns[position] = Some(Arc::clone(values));
        }
        Ok(stored)
    }

    fn read(
        &self,
        layout: &Arc<NativeTable>,
        schema: &SchemaRef,
        tablet: &Tablet,
        segment: &Segment,
        rows: &[u32],
    ) -> Result<Vec<RecordBatch>> {
        self.runtime.block_on(async {
            let split = self.tables.split_of(layout, &self.table.name, &tablet.partition, segment).await?;
            self.tables.engine.stored_rows(&self.tables.storage.volumes().files(), &split, schema, rows).await
        })
    }
}
