//! Rows as bare arrays of one length, at least one.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use datafusion::arrow::compute::{concat, take};
use datafusion::common::Result;

pub(super) type Columns = Vec<ArrayRef>;

pub(super) fn sliced(columns: &[ArrayRef], start: usize, rows: usize) -> Columns {
    columns.iter().map(|column| column.slice(start, rows)).collect()
}

pub(super) fn taken(columns: &[ArrayRef], rows: &UInt32Array) -> Result<Columns> {
    columns.iter().map(|column| Ok(take(column, rows, None)?)).collect()
}

/// There is at least one part.
pub(super) fn joined(parts: &[Columns]) -> Result<Columns> {
    let column = |index: usize| concat(&parts.iter().map(|part| part[index].as_ref()).collect::<Vec<_>>());
    Ok((0..parts[0].len()).map(column).collect::<Result<_, _>>()?)
}

pub(super) fn bytes_of(columns: &[ArrayRef]) -> usize {
    columns.iter().map(|column| column.get_buffer_memory_size()).sum()
}

/// What the values take, whatever buffers they lie in.
pub(super) fn used_bytes(column: &ArrayRef) -> usize {
    let text = match (column.as_string_view_opt(), column.as_binary_view_opt()) {
        (Some(text), _) => text.total_buffer_bytes_used(),
        (_, Some(bytes)) => bytes.total_buffer_bytes_used(),
        _ => match column.data_type().primitive_width() {
            Some(width) => return width * column.len(),
            None => return column.to_data().get_slice_memory_size().unwrap_or(column.get_buffer_memory_size()),
        },
    };
    text + size_of::<u128>() * column.len()
}

/// A copy, if the column keeps far more memory than its values take. That is so of a slice, and of strings that a
/// filter or a join has picked from many.
pub(super) fn compacted(column: &ArrayRef) -> Result<ArrayRef> {
    const SLACK_BYTES: usize = 1024;
    const MOST_BUFFERS: usize = 8;
    let is_loose = column.get_buffer_memory_size() > 2 * used_bytes(column) + SLACK_BYTES;
    Ok(match with_one_buffer(column, if is_loose { 0 } else { MOST_BUFFERS + 1 }) {
        Some(copy) => copy,
        None if is_loose => take(column, &UInt32Array::from_iter_values(0..column.len() as u32), None)?,
        None => Arc::clone(column),
    })
}

/// A copy of strings that lie in at least this many buffers.
pub(super) fn with_one_buffer(column: &ArrayRef, least_buffers: usize) -> Option<ArrayRef> {
    match (column.as_string_view_opt(), column.as_binary_view_opt()) {
        (Some(text), _) if text.data_buffers().len() >= least_buffers => Some(Arc::new(text.gc())),
        (_, Some(bytes)) if bytes.data_buffers().len() >= least_buffers => Some(Arc::new(bytes.gc())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{Int64Array, StringViewArray};

    use super::*;

    #[test]
    fn a_slice_is_copied_and_a_whole_array_is_not() {
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..100_000));
        let strings: ArrayRef = Arc::new(StringViewArray::from_iter_values((0..9000).map(|row| format!("{row:030}"))));
        assert!(Arc::ptr_eq(&compacted(&numbers).unwrap(), &numbers));
        for column in [numbers, strings] {
            let copy = compacted(&column.slice(500, 10)).unwrap();
            assert_eq!(&copy, &column.slice(500, 10));
            assert!(copy.get_buffer_memory_size() < 1000);
        }
    }
}
