//! Turns the rows of one call into files, without looking at the stored rows. So any node can do it for a part of them.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use chrono::Utc;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::{Engine, Picked, Placement, Routing, Tablet};
use hydrofoil_storage::{Column, ColumnType, Model, NativeTable, NewFiles, SegmentFiles};
use serde::{Deserialize, Serialize};

use super::computed::Computed;
use super::staging::{Cleared, Kind, Piece, Staged};
use super::{Overwrite, WriteOptions};
use crate::dml::assign::batch_of;
use crate::{Table, Tables};

type Batches<'a> = BoxStream<'a, Result<RecordBatch>>;

pub struct Stager {
    staging: Staging,
    table: Table,
    computed: Computed,
}

/// A stager as it is sent to a worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct Staging {
    /// Without pieces.
    staged: Staged,
    /// The positions of the batches' columns, in their order.
    given: Vec<usize>,
    overwrite: Overwrite,
    /// The values of those that the rows must be in.
    partitions: Option<Vec<Vec<Datum>>>,
    most_partitions: usize,
}

/// What one node has made of its rows.
#[derive(Serialize, Deserialize)]
pub struct StagedRows {
    pieces: Vec<Piece>,
    pub rows: u64,
}

impl Table {
    /// AUTO_INCREMENT numbers come from one counter, which is the coordinator's.
    pub fn suits_workers(&self) -> bool {
        !self.columns().iter().any(Column::is_auto_increment)
    }
}

impl Tables {
    /// Also gives the number of rows.
    pub(super) async fn stage(
        &self,
        table: &Table,
        batches: Batches<'_>,
        options: &WriteOptions,
        most_partitions: usize,
    ) -> Result<(Staged, u64)> {
        let (stager, files) = self.stager(table, options, most_partitions)?;
        stager.finish(vec![stager.write(&self.engine, batches, files).await?])
    }

    pub(super) fn stager(
        &self,
        table: &Table,
        options: &WriteOptions,
        most_partitions: usize,
    ) -> Result<(Stager, Arc<NewFiles>)> {
        let (files, computed) = (self.storage.new_files(), Computed::new(self, table)?);
        let given = options.columns.clone().unwrap_or_else(|| (0..table.columns().len()).collect());
        let staged = Staged {
            name: table.name.clone(),
            table: Arc::clone(&table.definition),
            columns: BTreeSet::from_iter(given.iter().copied()).into_iter().collect(),
            merge_condition: options.merge_condition,
            now: options.now.unwrap_or_else(|| Utc::now().naive_utc()),
            cleared: Cleared::Partitions(BTreeSet::new()),
            pieces: Vec::new(),
            files: Some(Arc::clone(&files)),
            held_number: computed.held.clone(),
        };
        staged.check(&given)?;
        let (overwrite, partitions) = (options.overwrite, options.partitions.clone());
        let staging = Staging { staged, given, overwrite, partitions, most_partitions };
        Ok((Stager { staging, table: table.clone(), computed }, files))
    }
}

impl Stager {
    /// Its table [suits workers](Table::suits_workers).
    pub fn on_worker(staging: Staging) -> Result<Self> {
        let table = Table { name: staging.staged.name.clone(), definition: Arc::clone(&staging.staged.table) };
        Ok(Self { staging, computed: Computed::without_numbers(&table)?, table })
    }

    pub fn staging(&self) -> &Staging {
        &self.staging
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// The batches are as [`Write::add`](super::Write::add) takes them.
    pub async fn write(
        &self,
        engine: &Engine,
        batches: Batches<'_>,
        files: Arc<dyn SegmentFiles>,
    ) -> Result<StagedRows> {
        let filled = batches.try_filter(|batch| future::ready(batch.num_rows() > 0));
        self.write_placed(engine, filled.map(|batch| self.place(&batch?)).boxed(), files).await
    }

    pub(crate) fn place(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        batch_of(placed(&self.table, &self.computed, &self.staging.given, &self.staging.staged.columns, batch)?)
    }

    /// Without buckets to divide them, the rows of a load into one partition would all come to one worker.
    pub(crate) fn routing(&self) -> Option<Routing> {
        let (layout, placement) = self.placement();
        let partition_types = layout.partition_types.iter().map(ColumnType::to_arrow);
        (!placement.hash_key.is_empty() && placement.buckets > 1)
            .then(|| Routing::new(&layout, partition_types, placement))
    }

    pub(crate) async fn write_placed(
        &self,
        engine: &Engine,
        batches: Batches<'_>,
        files: Arc<dyn SegmentFiles>,
    ) -> Result<StagedRows> {
        let ((layout, placement), mut rows) = (self.placement(), 0);
        let batches = batches.map_ok(|batch| {
            rows += batch.num_rows() as u64;
            batch.columns().to_vec()
        });
        let (staged, allowed) =
            (self.staging.staged.clone(), self.staging.partitions.clone().map(HashSet::<_>::from_iter));
        let work = move |tablet: &Tablet, rows: Picked| {
            if allowed.as_ref().is_some_and(|allowed| !allowed.contains(&tablet.partition)) {
                let partition = staged.table.partition_name(&tablet.partition);
                return Err(Error::invalid(format!(
                    "a row is of partition `{partition}`, which is not named; name it too"
                )));
            }
            staged.pieces_of(tablet, rows, &files)
        };
        let pieces = engine.in_runs(batches.boxed(), &layout.schema(), placement, work).await?;
        Ok(StagedRows { pieces: pieces.into_iter().flatten().collect(), rows })
    }

    /// Also gives the number of rows.
    pub(super) fn finish(&self, parts: Vec<StagedRows>) -> Result<(Staged, u64)> {
        let rows = parts.iter().map(|part| part.rows).sum();
        let pieces = Vec::from_iter(parts.into_iter().flat_map(|part| part.pieces));
        let written = BTreeSet::from_iter(pieces.iter().map(|piece| piece.partition.clone()));
        self.placement().1.require_room(written.len())?;
        let cleared = match (self.staging.overwrite, &self.staging.partitions) {
            (Overwrite::No, _) => Cleared::Partitions(BTreeSet::new()),
            (Overwrite::All, None) => Cleared::Table,
            (Overwrite::All, Some(named)) => Cleared::Partitions(named.iter().cloned().collect()),
            (Overwrite::Written, _) => Cleared::Partitions(written),
        };
        Ok((Staged { pieces, cleared, ..self.staging.staged.clone() }, rows))
    }

    /// With the layout of placed rows.
    fn placement(&self) -> (Arc<NativeTable>, Placement) {
        let (layout, table) = (self.staging.staged.layout(Kind::Changes), &self.table.definition);
        let placement = Placement {
            columns: layout.columns.len(),
            hash_key: layout.positions(&table.distribution.hash_key),
            first_bucket: (Utc::now().timestamp_micros() % i64::from(u16::MAX)) as u32,
            most_partitions: self.staging.most_partitions,
            ..Placement::of(table)
        };
        (layout, placement)
    }
}

/// The batch's columns, which are the `given` ones, in the order of `wanted`; then deletes; then partition values.
fn placed(
    table: &Table,
    computed: &Computed,
    given: &[usize],
    wanted: &[usize],
    batch: &RecordBatch,
) -> Result<Vec<ArrayRef>> {
    let deletes = match batch.columns().get(given.len()..) {
        Some([]) => BooleanBuffer::new_unset(batch.num_rows()),
        Some([marks]) if marks.as_boolean_opt().is_some() => {
            let marks = marks.as_boolean();
            marks.nulls().map_or_else(|| marks.values().clone(), |nulls| nulls.inner() & marks.values())
        }
        _ => return Err(Error::internal(format!("rows for `{}` do not have its columns", table.name))),
    };
    if table.definition.model == Model::Duplicate && deletes.count_set_bits() > 0 {
        return Err(Error::invalid(format!(
            "`{}` has a DUPLICATE KEY, so a load cannot delete from it; use DELETE",
            table.name
        )));
    }
    let column = |position: &usize| given.iter().position(|own| own == position).map(|at| Arc::clone(batch.column(at)));
    let mut columns = Vec::from_iter(wanted.iter().filter_map(column));
    // A partial update learns only at its commit which rows are new, and so need a number.
    let numbers_later = wanted.len() < table.columns().len()
        && table.columns()[table.definition.key.len()..].iter().any(|column| column.is_auto_increment());
    match numbers_later {
        true => computed.hold(wanted, &columns, |row| deletes.value(row)),
        false => computed.fill(wanted, &mut columns, |row| deletes.value(row))?,
    }
    let column = |position: &usize| wanted.binary_search(position).ok().map(|at| Arc::clone(&columns[at]));
    let placed = table.place_by(&Vec::from_iter(table.partition_columns().iter().filter_map(column)))?;
    if let Some(misfit) = placed.misfits.into_iter().next() {
        return Err(Error::invalid(misfit.reason));
    }
    let deletes: ArrayRef = Arc::new(BooleanArray::new(deletes, None));
    Ok(columns.into_iter().chain([deletes]).chain(placed.values).collect())
}
