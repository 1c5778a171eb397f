//! Copies the rows of a batch that has lost only a few, as to deletes, in runs.
//!
//! Each copy has the same length, which takes a few vector moves and no branch. The next overwrites what was too much.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, PrimitiveArray};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{DataType, Float64Type, UInt8Type, UInt16Type, UInt32Type, UInt64Type};
use hydrofoil_functions::vectorised;

use crate::loops::set_rows;

const COPIED_ROWS: usize = 32;

pub(super) struct Runs {
    /// Where each copy starts, in the batch and in the result.
    copies: Vec<(u32, u32)>,
    kept_rows: usize,
}

impl Runs {
    pub fn of(kept: &BooleanBuffer) -> Self {
        let holes = set_rows(&!kept);
        let mut copies = Vec::with_capacity(holes.len() + kept.len() / COPIED_ROWS + 1);
        let mut start = 0;
        for (&end, holes_before) in holes.iter().chain(&[kept.len() as u32]).zip(0..) {
            copies.extend((start..end).step_by(COPIED_ROWS).map(|row| (row, row - holes_before)));
            start = end + 1;
        }
        Self { copies, kept_rows: kept.len() - holes.len() }
    }

    /// `None` for a column with NULLs, or of another type than those of packed numbers.
    pub fn copy(&self, column: &ArrayRef) -> Option<ArrayRef> {
        match column.data_type() {
            _ if column.null_count() > 0 => None,
            DataType::UInt8 => Some(self.copied::<UInt8Type>(column)),
            DataType::UInt16 => Some(self.copied::<UInt16Type>(column)),
            DataType::UInt32 => Some(self.copied::<UInt32Type>(column)),
            DataType::UInt64 => Some(self.copied::<UInt64Type>(column)),
            DataType::Float64 => Some(self.copied::<Float64Type>(column)),
            _ => None,
        }
    }

    fn copied<T: ArrowPrimitiveType>(&self, column: &ArrayRef) -> ArrayRef {
        let values: &[T::Native] = column.as_primitive::<T>().values();
        let mut kept = vec![T::Native::default(); self.kept_rows + COPIED_ROWS];
        // In two loops, or the compiler makes one call with a variable length of both.
        let inside = self.copies.partition_point(|(from, _)| *from as usize + COPIED_ROWS <= values.len());
        let (room, (whole, last)) = (kept.as_mut_slice(), self.copies.split_at(inside));
        vectorised!(for &(from, to) in whole {
            room[to as usize..][..COPIED_ROWS].copy_from_slice(&values[from as usize..][..COPIED_ROWS]);
        });
        for (rest, to) in last.iter().map(|&(from, to)| (&values[from as usize..], to as usize)) {
            kept[to..][..rest.len()].copy_from_slice(rest);
        }
        kept.truncate(self.kept_rows);
        Arc::new(PrimitiveArray::<T>::new(kept.into(), None))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::UInt16Array;

    use super::*;

    #[test]
    fn exactly_the_kept_rows_are_copied() {
        for (rows, step) in (0..200).flat_map(|rows| [1, 2, 7, 32, 33, 90].map(|step| (rows, step))) {
            let is_kept = |row: &u16| !(row + rows).is_multiple_of(step);
            let runs = Runs::of(&(0..rows).map(|row| is_kept(&row)).collect());
            let copied = runs.copy(&(Arc::new(UInt16Array::from_iter_values(0..rows)) as ArrayRef)).unwrap();
            assert_eq!(copied.as_primitive::<UInt16Type>(), &UInt16Array::from_iter_values((0..rows).filter(is_kept)));
        }
    }
}
