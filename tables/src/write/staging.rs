//! Turns the rows of one call into files, without looking at the stored rows.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use chrono::{NaiveDateTime, Utc};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_engine::{Picked, Placement, Tablet};
use hydrofoil_storage::{
    Column, ColumnRole, ColumnType, KeyColumns, Keys, Model, NativeTable, NewFiles, Segment, SegmentWriter,
};
use serde::{Deserialize, Serialize};

use super::computed::{Computed, HeldNumber};
use super::fold::condensed;
use super::in_order::CHANGES_GROUP_ROWS;
use super::{Overwrite, WriteOptions};
use crate::{Table, Tables};

/// Of the column that says whether a change is a delete.
const DELETE_COLUMN_ID: i32 = i32::MAX;

/// A prepared write stores it, so it may only gain optional fields.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Staged {
    /// Both as they were when the rows were staged.
    pub name: TableName,
    pub table: Arc<NativeTable>,
    /// The positions of the columns that the rows have, ascending. So the key comes first.
    pub columns: Vec<usize>,
    pub merge_condition: Option<usize>,
    /// For defaults.
    pub now: NaiveDateTime,
    /// What goes before the pieces are applied.
    pub cleared: Cleared,
    /// Those of one tablet are in order.
    pub pieces: Vec<Piece>,
    /// `None` once a record holds them.
    #[serde(skip)]
    pub files: Option<Arc<NewFiles>>,
    #[serde(skip)]
    pub held_number: HeldNumber,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cleared {
    Table,
    Partitions(BTreeSet<Vec<Datum>>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Piece {
    pub partition: Vec<Datum>,
    pub kind: Kind,
    pub segment: Segment,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    /// A segment as the table will have it.
    Rows,
    /// Keys to delete.
    Deletes,
    /// Rows that cannot be applied without the stored ones, by key and then in their order, with a last column that
    /// marks deletes.
    Changes,
}

impl Tables {
    /// Also gives the number of rows.
    pub(super) async fn stage(
        &self,
        table: &Table,
        batches: BoxStream<'_, Result<RecordBatch>>,
        options: &WriteOptions,
        most_partitions: usize,
    ) -> Result<(Staged, u64)> {
        let (files, computed) = (self.storage.new_files(), Computed::new(self, table)?);
        let given = options.columns.clone().unwrap_or_else(|| (0..table.columns().len()).collect());
        let mut staged = Staged {
            name: table.name.clone(),
            table: Arc::clone(&table.definition),
            columns: BTreeSet::from_iter(given.iter().copied()).into_iter().collect(),
            merge_condition: options.merge_condition,
            now: options.now.unwrap_or_else(|| Utc::now().naive_utc()),
            cleared: Cleared::Partitions(options.partitions.iter().flatten().cloned().collect()),
            pieces: Vec::new(),
            files: Some(Arc::clone(&files)),
            held_number: computed.held.clone(),
        };
        staged.check(&given)?;

        let (layout, mut count) = (staged.layout(Kind::Changes), 0);
        let batches = batches.try_filter(|batch| future::ready(batch.num_rows() > 0)).map(|batch| {
            let batch = batch?;
            count += batch.num_rows() as u64;
            placed(table, &computed, &given, &staged.columns, &batch)
        });
        let first_bucket = (Utc::now().timestamp_micros() % i64::from(u16::MAX)) as u32;
        let hash_key = layout.positions(&table.definition.distribution.hash_key);
        let columns = layout.columns.len();
        let placement =
            Placement { columns, hash_key, first_bucket, most_partitions, ..Placement::of(&table.definition) };
        let (stager, allowed) = (staged.clone(), options.partitions.clone().map(HashSet::<_>::from_iter));
        let work = move |tablet: &Tablet, rows: Picked| {
            if allowed.as_ref().is_some_and(|allowed| !allowed.contains(&tablet.partition)) {
                let partition = stager.table.partition_name(&tablet.partition);
                return Err(Error::invalid(format!(
                    "a row is of partition `{partition}`, which is not named; name it too"
                )));
            }
            stager.pieces_of(tablet, rows, &files)
        };
        let pieces = self.engine.in_runs(batches.boxed(), &layout.schema(), placement, work).await?;

        staged.pieces = pieces.into_iter().flatten().collect();
        match options.overwrite {
            Overwrite::No => staged.cleared = Cleared::Partitions(BTreeSet::new()),
            Overwrite::All if options.partitions.is_none() => staged.cleared = Cleared::Table,
            Overwrite::All => {}
            Overwrite::Written => {
                staged.cleared =
                    Cleared::Partitions(staged.pieces.iter().map(|piece| piece.partition.clone()).collect());
            }
        }
        Ok((staged, count))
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

impl Staged {
    /// Whether its pieces can be applied to the table as it is now.
    pub fn suits(&self, table: &NativeTable) -> bool {
        let own = &self.table;
        let is_unsorted = |piece: &Piece| piece.kind == Kind::Changes && piece.segment.sort_key.is_empty();
        !self.pieces.iter().any(is_unsorted)
            && (&own.columns, &own.key, &own.sort_key, &own.distribution)
                == (&table.columns, &table.key, &table.sort_key, &table.distribution)
    }

    /// `None` if the table will have none of them.
    pub fn files_to_commit(&self) -> Option<Arc<NewFiles>> {
        self.files.clone().filter(|_| self.pieces.iter().any(|piece| piece.kind == Kind::Rows))
    }

    pub fn is_partial(&self) -> bool {
        self.columns.len() < self.table.columns.len()
    }

    /// What pieces of that kind are written and read as.
    pub fn layout(&self, kind: Kind) -> Arc<NativeTable> {
        let table = &self.table;
        let (partition_types, id) = (table.partition_types.clone(), table.id);
        let mut layout = NativeTable { id, partition_types, ..NativeTable::default() };
        match kind {
            Kind::Rows => return Arc::clone(table),
            Kind::Deletes => {
                (layout.model, layout.key) = (table.model, table.key.clone());
                layout.columns = table.columns[..table.key.len()].to_vec();
            }
            Kind::Changes => {
                let marks =
                    Column::new(DELETE_COLUMN_ID, "\u{1f}delete".into(), ColumnType::Boolean, ColumnRole::Visible);
                layout.columns =
                    self.columns.iter().map(|&column| table.columns[column].clone()).chain([marks]).collect();
                // The stored rows' order if it is one of keys, so that neighbours are read together.
                layout.sort_key.clone_from(if table.model == Model::Primary { &table.key } else { &table.sort_key });
            }
        }
        Arc::new(layout)
    }

    fn check(&self, given: &[usize]) -> Result<()> {
        let (table, name) = (&self.table, &self.name);
        let refused = |reason: String| Err(Error::invalid(format!("cannot write to table `{name}`: {reason}")));
        let column_name = |column: usize| &table.columns[column].name;
        if given.len() > self.columns.len() {
            return refused("a column is given twice; name each once".into());
        }
        if self.is_partial() && table.model == Model::Duplicate {
            return refused("it has a DUPLICATE KEY, so a partial update has no row to find; give every column".into());
        }
        if let Some(missing) = (0..table.key.len()).find(|column| !given.contains(column)) {
            return refused(format!("a partial update needs the key column `{}`; add it", column_name(missing)));
        }
        let Some(condition) = self.merge_condition else { return Ok(()) };
        let (condition_name, condition_type) = (column_name(condition), &table.columns[condition].column_type);
        if !matches!(table.model, Model::Primary | Model::Unique) {
            return refused("merge_condition needs a PRIMARY KEY or a UNIQUE KEY; leave it out".into());
        }
        if condition < table.key.len() || !given.contains(&condition) {
            return refused(format!(
                "merge_condition `{condition_name}` must be a loaded column outside the key; name another"
            ));
        }
        if !(condition_type.can_be_key() || condition_type.to_arrow().is_floating()) {
            return refused(format!(
                "merge_condition `{condition_name}` is {condition_type}, which has no order; name another"
            ));
        }
        Ok(())
    }

    /// `rows` have the columns of [`Kind::Changes`].
    fn pieces_of(&self, tablet: &Tablet, rows: Picked, files: &Arc<NewFiles>) -> Result<Vec<Piece>> {
        let parts = match self.table.model {
            Model::Duplicate => vec![(Kind::Rows, rows)],
            Model::Aggregate => vec![(Kind::Changes, condensed(self, rows)?)],
            _ if self.is_partial() || self.merge_condition.is_some() => vec![(Kind::Changes, rows)],
            _ => {
                let key = (0..self.table.key.len()).map(|column| rows.column(column)).collect::<Result<Vec<_>>>()?;
                let (keys, deletes) =
                    (Keys::of(&KeyColumns::new(&key)?, rows.count()), rows.column(self.columns.len())?);
                let (order, deletes) = (keys.order(), deletes.as_boolean());
                let mut lasts = Vec::from_iter(keys.groups(&order).map(|group| group[group.len() - 1]));
                // The segment's sort is quickest on rows that are in its order, or in that of their source.
                if !(keys.are_integers() && self.table.sort_key == self.table.key) {
                    let mut is_last = vec![false; rows.count()];
                    lasts.drain(..).for_each(|row| is_last[row as usize] = true);
                    lasts.extend((0..rows.count() as u32).filter(|&row| is_last[row as usize]));
                }
                let last = |is_delete| {
                    rows.only(lasts.iter().copied().filter(|&row| deletes.value(row as usize) == is_delete))
                };
                vec![(Kind::Rows, last(false)), (Kind::Deletes, last(true))]
            }
        };
        let mut pieces = Vec::new();
        for (kind, rows) in parts {
            let mut layout = self.layout(kind);
            if kind != Kind::Rows && files.is_shared() {
                Arc::make_mut(&mut layout).tiers.home = self.table.tiers.home;
            }
            let writer = SegmentWriter::new(layout, Arc::clone(files));
            let writer = if kind == Kind::Changes { writer.with_group_rows(CHANGES_GROUP_ROWS) } else { writer };
            let (segments, _) = rows.write_with(writer, tablet)?;
            pieces.extend(segments.into_iter().map(|segment| Piece {
                partition: tablet.partition.clone(),
                kind,
                segment,
            }));
        }
        Ok(pieces)
    }
}

impl Cleared {
    pub fn holds(&self, partition: &[Datum]) -> bool {
        match self {
            Self::Table => true,
            Self::Partitions(partitions) => partitions.contains(partition),
        }
    }
}
