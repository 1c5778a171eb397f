//! Cuts a result into batches that are small when written out. Rows can share one long string, so the memory that a
//! batch holds says nothing of that.

use datafusion::arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};

use crate::BatchStream;
use crate::operators::used_bytes;

const PIECE_BYTES: usize = 4 << 20;

pub fn in_pieces(batches: BatchStream) -> BatchStream {
    batches.map_ok(|batch| stream::iter(pieces(batch).map(Ok))).try_flatten().boxed()
}

fn pieces(batch: RecordBatch) -> impl Iterator<Item = RecordBatch> {
    let mut pending = vec![batch];
    std::iter::from_fn(move || {
        let mut piece = pending.pop()?;
        while piece.num_rows() > 1 && piece.columns().iter().map(used_bytes).sum::<usize>() > PIECE_BYTES {
            let half = piece.num_rows() / 2;
            pending.push(piece.slice(half, piece.num_rows() - half));
            piece = piece.slice(0, half);
        }
        Some(piece)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, AsArray, StringViewArray, UInt32Array};
    use datafusion::arrow::compute::take;
    use datafusion::arrow::datatypes::UInt32Type;

    use super::*;

    #[test]
    fn rows_that_share_a_long_string_come_a_few_at_a_time_and_in_order() {
        let long = StringViewArray::from_iter_values(["x".repeat(1 << 20)]);
        let (texts, ids) =
            (take(&long, &UInt32Array::from(vec![0; 100]), None).unwrap(), UInt32Array::from_iter(0..100));
        let batch = RecordBatch::try_from_iter([("id", Arc::new(ids) as ArrayRef), ("text", texts)]).unwrap();
        let pieces: Vec<_> = pieces(batch).collect();
        assert!(pieces.iter().all(|piece| piece.num_rows() < 4));
        assert!(
            pieces.iter().flat_map(|piece| piece.column(0).as_primitive::<UInt32Type>().values()).copied().eq(0..100)
        );
    }
}
