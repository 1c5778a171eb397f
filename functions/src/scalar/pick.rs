//! A `CASE` with one condition, whose two results are computed already.

use arrow::array::{Array, ArrayRef, AsArray, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};

pub fn can_pick(data_type: &DataType) -> bool {
    matches!(data_type.primitive_width(), Some(4 | 8)) || matches!(data_type, DataType::Decimal128(..))
}

// (condition, value, other value), of one type that `can_pick`.
function!(pick, strict_in = 0, |types| types[1].clone(), |args| {
    let condition = args.column(0)?;
    let condition = condition.as_boolean();
    let holds =
        condition.nulls().map_or_else(|| condition.values().clone(), |known| known.inner() & condition.values());
    let both = [&args.arrays[1], &args.arrays[2]];
    let values = match args.result_type.primitive_width() {
        Some(4) => picked::<u32>(&holds, both),
        Some(8) => picked::<u64>(&holds, both),
        _ => picked::<i128>(&holds, both),
    };
    let nulls = both.iter().any(|values| values.null_count() > 0).then(|| {
        let [first, second] = both.map(|values| match values.nulls() {
            Some(nulls) if values.len() == args.rows => nulls.inner().clone(),
            _ if values.null_count() > 0 => BooleanBuffer::new_unset(args.rows),
            _ => BooleanBuffer::new_set(args.rows),
        });
        NullBuffer::new(&(&holds & &first) | &(&!&holds & &second))
    });
    let data = arrow::array::ArrayData::builder(args.result_type.clone()).len(args.rows).add_buffer(values);
    Ok(make_array(data.nulls(nulls).build()?))
});

fn picked<T: ArrowNativeType>(holds: &BooleanBuffer, both: [&ArrayRef; 2]) -> Buffer {
    let [first, second] = both.map(|values| {
        let data = values.to_data();
        let values = ScalarBuffer::<T>::new(data.buffers()[0].clone(), data.offset(), data.len());
        if values.len() == holds.len() { values } else { vec![values[0]; holds.len()].into() }
    });
    let (mut values, bits) = (second.to_vec(), holds.bit_chunks());
    let chunks = values.chunks_mut(64).zip(first.chunks(64)).zip(bits.iter_padded());
    vectorised!(for ((values, first), bits) in chunks {
        for (bit, (value, first)) in values.iter_mut().zip(first).enumerate() {
            *value = std::hint::select_unpredictable(bits >> bit & 1 == 1, *first, *value);
        }
    });
    Buffer::from_vec(values)
}
