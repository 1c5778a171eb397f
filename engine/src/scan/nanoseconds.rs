//! Finds the digits past the microsecond that decoding would cut from a time.

use std::sync::Arc;

use bytes::Bytes;
use hydrofoil_conf::Error;
use parquet::basic::{LogicalType, TimeUnit, Type};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{DataType, Int64Type, Int96Type};
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::parquet_file::BATCH_ROWS;
use super::parquet_pages::ChunkBytes;

pub(super) fn refusal() -> Error {
    Error::invalid(
        "a time has digits past the microsecond; to cut them, give FILES() \"nanoseconds\" = \"cut\", or a load \"strict_mode\" = \"false\"",
    )
}

pub(super) fn are_in_parquet(chunk: &ColumnChunkMetaData, bytes: &Bytes, rows: usize) -> Result<bool> {
    match (chunk.column_type(), chunk.column_descr().logical_type_ref()) {
        // The first two of its three words are the nanoseconds of the day.
        (Type::INT96, _) => any::<Int96Type>(chunk, bytes, rows, |time| {
            (u64::from(time.data()[1]) << 32 | u64::from(time.data()[0])) % 1000 != 0
        }),
        (Type::INT64, Some(LogicalType::Timestamp(time))) if time.unit == TimeUnit::NANOS => {
            any::<Int64Type>(chunk, bytes, rows, |time| time % 1000 != 0)
        }
        (Type::INT64, Some(LogicalType::Time(time))) if time.unit == TimeUnit::NANOS => {
            any::<Int64Type>(chunk, bytes, rows, |time| time % 1000 != 0)
        }
        _ => Ok(false),
    }
}

fn any<T: DataType>(chunk: &ColumnChunkMetaData, bytes: &Bytes, rows: usize, test: fn(&T::T) -> bool) -> Result<bool> {
    let pages = SerializedPageReader::new(Arc::new(ChunkBytes::of(chunk, bytes)), chunk, rows, None)?;
    let mut reader = ColumnReaderImpl::<T>::new(chunk.column_descr_ptr(), Box::new(pages));
    loop {
        let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
        let (.., levels) =
            reader.read_records(BATCH_ROWS, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
        if levels == 0 || values.iter().any(test) {
            return Ok(levels > 0);
        }
    }
}
