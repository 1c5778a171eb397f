//! A column that no file stores: each row's number within its file, as delete vectors count it.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::Int64Array;
use datafusion::arrow::datatypes::{DataType, Field};

use super::packed::Packed;
use super::parquet_file::{BATCH_ROWS, Chunk};

const MARK: &str = "hydrofoil.row_number";

/// To be put after a table's own columns.
pub fn row_number_field(name: &str) -> Field {
    Field::new(name, DataType::Int64, true).with_metadata([(MARK.to_owned(), String::new())].into())
}

pub(super) fn is_row_number(field: &Field) -> bool {
    field.metadata().contains_key(MARK)
}

pub(super) fn row_numbers(rows: &Range<usize>) -> Chunk {
    let batch = |first: usize| Int64Array::from_iter_values(first as i64..rows.end.min(first + BATCH_ROWS) as i64);
    Arc::new(rows.clone().step_by(BATCH_ROWS).map(|first| Packed::plain(Arc::new(batch(first)))).collect())
}
