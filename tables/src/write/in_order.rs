//! Reads the pieces of changes to one tablet together, in the order of their keys.
//!
//! Each batch thus has a narrow range of keys, which few segments can hold, and a fold costs what it changes.

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, make_comparator};
use datafusion::arrow::compute::{SortOptions, concat_batches};
use hydrofoil_catalog::{ColumnBounds, Datum};
use hydrofoil_conf::Result;
use hydrofoil_storage::{KeyColumns, NativeTable, Segment};

/// In a row group of changes. Each piece needs only one in the cache at a time.
pub(super) const CHANGES_GROUP_ROWS: usize = 8192;

/// `F` reads some rows of a piece.
pub(super) struct InOrder<'a, F> {
    layout: &'a NativeTable,
    /// Oldest first.
    cursors: Vec<Cursor<'a>>,
    /// How many rows of a piece are read at a time.
    step: usize,
    read: F,
}

struct Cursor<'a> {
    piece: &'a Segment,
    first_unread: u32,
    /// Read, and not handed on.
    held: RecordBatch,
}

impl<'a, F: Fn(&Segment, &[u32]) -> Result<Vec<RecordBatch>>> InOrder<'a, F> {
    /// The pieces are sorted as `layout` says. About `rows` of them are held at once.
    pub fn new(layout: &'a NativeTable, pieces: &[&'a Segment], rows: usize, read: F) -> Self {
        let cursor = |&piece| Cursor { piece, first_unread: 0, held: RecordBatch::new_empty(layout.schema()) };
        Self { layout, cursors: pieces.iter().map(cursor).collect(), step: (rows / pieces.len()).max(1), read }
    }

    /// The changes to one key keep their order, within a batch and from one to the next.
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let (schema, sort_key) = (self.layout.schema(), self.layout.positions(&self.layout.sort_key));
        let mut keys = Vec::new();
        for Cursor { piece, first_unread, held } in &mut self.cursors {
            let rows = (*first_unread..piece.rows as u32).take(self.step - held.num_rows());
            if let rows @ [.., last] = Vec::from_iter(rows).as_slice() {
                *held = concat_batches(&schema, [&*held].into_iter().chain(&(self.read)(piece, rows)?))?;
                *first_unread = last + 1;
            }
            keys.push(KeyColumns::new(sort_key.iter().map(|&column| held.column(column)))?);
        }
        // Rows are ordered by key and then by piece, and no unread row comes before `limit`.
        let place = |piece: usize, row: usize| {
            let mut key = Vec::new();
            keys[piece].key_bytes(row, &mut key);
            (key, piece)
        };
        let unfinished = self.cursors.iter().enumerate().filter(|(_, at)| u64::from(at.first_unread) < at.piece.rows);
        let limit = unfinished.map(|(piece, cursor)| place(piece, cursor.held.num_rows() - 1)).min();
        let mut parts = Vec::new();
        for (piece, Cursor { held, .. }) in self.cursors.iter_mut().enumerate() {
            let rows = Vec::from_iter(0..held.num_rows());
            let count = rows.partition_point(|&row| limit.as_ref().is_none_or(|limit| place(piece, row) <= *limit));
            parts.push(held.slice(0, count));
            *held = held.slice(count, rows.len() - count);
        }
        Ok(Some(concat_batches(&schema, &parts)?).filter(|batch| batch.num_rows() > 0))
    }
}

pub(super) fn bounds_of(values: &ArrayRef) -> Result<ColumnBounds> {
    let compare = make_comparator(values, values, SortOptions::default())?;
    let rows = || (0..values.len()).filter(|row| values.is_valid(*row));
    let value = |row: Option<usize>| Datum::from_array(values, row?);
    Ok(ColumnBounds {
        min: value(rows().min_by(|left, right| compare(*left, *right))),
        max: value(rows().max_by(|left, right| compare(*left, *right))),
        no_nulls: values.null_count() == 0,
        only_nulls: values.null_count() == values.len(),
    })
}
