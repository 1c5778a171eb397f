//! Staged rows: the files that one call of a write has made, and what they are to do to the table.

use std::collections::BTreeSet;
use std::sync::Arc;

use chrono::NaiveDateTime;
use datafusion::arrow::array::AsArray;
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_engine::{Picked, Tablet};
use hydrofoil_storage::{
    Column, ColumnRole, ColumnType, KeyColumns, Keys, Model, NativeTable, NewFiles, Segment, SegmentFiles,
    SegmentWriter, Tiers,
};
use serde::{Deserialize, Serialize};

use super::computed::HeldNumber;
use super::fold::condensed;
use super::in_order::CHANGES_GROUP_ROWS;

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

    pub fn check(&self, given: &[usize]) -> Result<()> {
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
    pub fn pieces_of(&self, tablet: &Tablet, rows: Picked, files: &Arc<dyn SegmentFiles>) -> Result<Vec<Piece>> {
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
                let Tiers { home, copies, .. } = self.table.tiers;
                Arc::make_mut(&mut layout).tiers = Tiers { home, copies, ..Tiers::default() };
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
