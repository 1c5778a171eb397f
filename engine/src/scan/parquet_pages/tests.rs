use datafusion::arrow::array::{Array, Decimal128Array, Int64Array, RecordBatch};
use datafusion::arrow::compute::{cast, concat};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::{WriterProperties, WriterVersion};
use rand::prelude::*;

use super::*;

/// A column of random values, and its chunk in a file with random settings.
fn written(random: &mut StdRng) -> (ArrayRef, ColumnChunkMetaData, Bytes) {
    let types = [DataType::Int32, DataType::Int64, DataType::Date32, DataType::Decimal128(30, 2), DataType::Utf8View];
    let data_type = types.choose(random).unwrap();
    let is_text = *data_type == DataType::Utf8View;
    let distinct = if is_text { random.random_range(1..=256) } else { 1i64 << random.random_range(0..31) };
    let (rows, run) = (*[1, 100, 8192, 20_001].choose(random).unwrap(), *[1, 1, 30].choose(random).unwrap());
    let null_share = *[0.0, 0.0, 0.05, 0.9].choose(random).unwrap();
    let draws =
        std::iter::repeat_with(|| (!random.random_bool(null_share)).then(|| random.random_range(0..distinct) - 7));
    let numbers = std::iter::once(Some(0)).chain(draws.flat_map(|draw| std::iter::repeat_n(draw, run))).take(rows);
    let values: ArrayRef = match data_type {
        DataType::Decimal128(..) => Arc::new(
            numbers
                .map(|number| Some(i128::from(number?) << 20))
                .collect::<Decimal128Array>()
                .with_data_type(data_type.clone()),
        ),
        DataType::Utf8View => {
            Arc::new(numbers.map(|number| Some(format!("{:015}", number?.abs()))).collect::<StringViewArray>())
        }
        other => cast(&numbers.collect::<Int64Array>(), other).unwrap(),
    };
    // Version 2 falls back to encodings that the general decoder reads.
    let is_second = random.random() && !matches!(data_type, DataType::Utf8View);
    let properties = WriterProperties::builder()
        .set_writer_version(if is_second { WriterVersion::PARQUET_2_0 } else { WriterVersion::PARQUET_1_0 })
        .set_encoding(Encoding::PLAIN)
        .set_compression(if random.random() { Compression::SNAPPY } else { Compression::UNCOMPRESSED })
        .set_dictionary_enabled(is_text || random.random_bool(0.8))
        .set_dictionary_page_size_limit(if is_text || random.random() { 1 << 20 } else { 1000 })
        .set_write_batch_size(100)
        .set_data_page_row_count_limit(*[300, 5000, 100_000].choose(random).unwrap());
    let batch = RecordBatch::try_from_iter([("c", Arc::clone(&values))]).unwrap();
    let mut file = Vec::new();
    let mut writer = ArrowWriter::try_new(&mut file, batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    let chunk = writer.close().unwrap().row_group(0).column(0).clone();
    let (start, length) = chunk.byte_range();
    (values, chunk, Bytes::from(file).slice(start as usize..(start + length) as usize))
}

#[test]
fn what_was_written_is_read() {
    for seed in 0..200 {
        let (values, chunk, bytes) = written(&mut StdRng::seed_from_u64(seed));
        let arrays =
            decode_flat(&chunk, &bytes, values.len(), values.data_type()).unwrap_or_else(|| panic!("seed {seed}"));
        assert!(arrays[..arrays.len() - 1].iter().all(|array| array.stored.len() == BATCH_ROWS));
        let arrays: Vec<_> = arrays.into_iter().map(|array| array.unpack().unwrap()).collect();
        assert_eq!(&concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>()).unwrap(), &values, "seed {seed}");
    }
}

#[test]
fn damage_gives_the_stated_rows_or_none() {
    for seed in 0..300 {
        let random = &mut StdRng::seed_from_u64(seed);
        let (values, chunk, bytes) = written(random);
        let mut bytes = bytes.to_vec();
        for _ in 0..3 {
            *bytes.choose_mut(random).unwrap() = random.random();
        }
        if let Some(arrays) = decode_flat(&chunk, &bytes.into(), values.len(), values.data_type()) {
            assert_eq!(arrays.into_iter().map(|array| array.unpack().unwrap().len()).sum::<usize>(), values.len());
        }
    }
}
