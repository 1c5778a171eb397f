//! Rows as bare arrays of one length, at least one.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, UInt32Array};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::DataType;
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
pub(crate) fn used_bytes(column: &ArrayRef) -> usize {
    let views = size_of::<u128>() * column.len();
    match column.data_type() {
        DataType::Utf8View => views + column.as_string_view().total_buffer_bytes_used(),
        DataType::BinaryView => views + column.as_binary_view().total_buffer_bytes_used(),
        DataType::List(_) | DataType::Map(..) | DataType::Struct(_) => {
            size_of::<i32>() * column.len() + children(column).iter().map(used_bytes).sum::<usize>()
        }
        other => match other.primitive_width() {
            Some(width) => width * column.len(),
            None => column.to_data().get_slice_memory_size().unwrap_or(column.get_buffer_memory_size()),
        },
    }
}

/// A copy, if the column keeps far more memory than its values take. That is so of a slice, and of strings that a
/// filter or a join has picked from many.
pub(crate) fn compacted(column: &ArrayRef) -> Result<ArrayRef> {
    const MOST_BUFFERS: usize = 8;
    if is_loose(column) { copied(column) } else { with_few_buffers(column, MOST_BUFFERS) }
}

/// A copy, if strings at any depth lie in more than this many buffers.
pub(super) fn with_few_buffers(column: &ArrayRef, most_buffers: usize) -> Result<ArrayRef> {
    if buffer_count(column) > most_buffers { copied(column) } else { Ok(Arc::clone(column)) }
}

fn is_loose(column: &ArrayRef) -> bool {
    const SLACK_BYTES: usize = 1024;
    column.get_buffer_memory_size() > 2 * used_bytes(column) + SLACK_BYTES
}

fn buffer_count(column: &ArrayRef) -> usize {
    match column.data_type() {
        DataType::Utf8View => column.as_string_view().data_buffers().len(),
        DataType::BinaryView => column.as_binary_view().data_buffers().len(),
        _ => children(column).iter().map(buffer_count).max().unwrap_or(0),
    }
}

/// A struct's fields, or those elements of a list or a map that its rows reach.
fn children(column: &ArrayRef) -> Columns {
    let reached = |elements: &dyn Array, offsets: &[i32]| {
        vec![elements.slice(offsets[0] as usize, (offsets[offsets.len() - 1] - offsets[0]) as usize)]
    };
    match column.data_type() {
        DataType::List(_) => reached(column.as_list::<i32>().values(), column.as_list::<i32>().offsets()),
        DataType::Map(..) => reached(column.as_map().entries(), column.as_map().offsets()),
        DataType::Struct(_) => column.as_struct().columns().to_vec(),
        _ => Vec::new(),
    }
}

fn copied(column: &ArrayRef) -> Result<ArrayRef> {
    let all_rows = |column: &ArrayRef| take(column, &UInt32Array::from_iter_values(0..column.len() as u32), None);
    // Short strings keep the views that they were sliced from.
    let tight = |text: ArrayRef| if is_loose(&text) { all_rows(&text) } else { Ok(text) };
    let from_zero = |offsets: &OffsetBuffer<i32>| OffsetBuffer::from_lengths(offsets.lengths());
    let nulls = || column.nulls().map(|nulls| nulls.iter().collect());
    let mut children = children(column).iter().map(copied).collect::<Result<Columns>>()?;
    Ok(match column.data_type() {
        DataType::Utf8View => tight(Arc::new(column.as_string_view().gc()))?,
        DataType::BinaryView => tight(Arc::new(column.as_binary_view().gc()))?,
        DataType::List(field) => {
            let offsets = from_zero(column.as_list::<i32>().offsets());
            Arc::new(ListArray::try_new(Arc::clone(field), offsets, children.swap_remove(0), nulls())?)
        }
        DataType::Map(field, is_sorted) => {
            let (offsets, entries) = (from_zero(column.as_map().offsets()), children[0].as_struct().clone());
            Arc::new(MapArray::try_new(Arc::clone(field), offsets, entries, nulls(), *is_sorted)?)
        }
        DataType::Struct(fields) => {
            Arc::new(StructArray::try_new_with_length(fields.clone(), children, nulls(), column.len())?)
        }
        _ => all_rows(column)?,
    })
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{Int64Array, StringViewArray};
    use datafusion::arrow::buffer::NullBuffer;
    use datafusion::arrow::datatypes::Field;

    use super::*;

    #[test]
    fn a_slice_is_copied_at_every_depth_and_a_whole_array_is_not() {
        const ROWS: usize = 9000;
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..ROWS as i64));
        let text = |width: usize| -> ArrayRef {
            Arc::new(StringViewArray::from_iter_values((0..ROWS).map(|row| format!("{row:0width$}"))))
        };
        let pairs = StructArray::try_from(vec![("key", text(30)), ("value", Arc::clone(&numbers))]).unwrap();
        let field = Arc::new(Field::new("entries", pairs.data_type().clone(), false));
        let offsets = OffsetBuffer::from_lengths((0..ROWS).map(|row| row % 3));
        let nulls = Some((0..ROWS).map(|row| row % 4 > 0).collect::<NullBuffer>());
        let map = MapArray::new(Arc::clone(&field), offsets.clone(), pairs.clone(), nulls.clone(), false);
        let list = ListArray::new(field, offsets, Arc::new(pairs.clone()), nulls);

        assert!(Arc::ptr_eq(&compacted(&numbers).unwrap(), &numbers));
        for column in [numbers, text(5), text(30), Arc::new(pairs), Arc::new(map), Arc::new(list)] {
            let copy = compacted(&column.slice(500, 10)).unwrap();
            assert_eq!(&copy, &column.slice(500, 10));
            assert!(copy.get_buffer_memory_size() < 1500, "{}", column.data_type());
        }
    }
}
