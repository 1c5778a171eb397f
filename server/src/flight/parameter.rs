//! The parameters of a prepared statement, from Arrow batches to literals.

use std::panic::AssertUnwindSafe;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Date32Type, Float64Type, TimeUnit, TimestampMicrosecondType};
use arrow::ipc::root_as_message;
use arrow::util::display::array_value_to_string;
use arrow_flight::FlightData;
use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::sql::server::PeekableFlightDataStream;
use futures::{FutureExt, TryStreamExt, stream};
use hydrofoil_conf::{Error, Result, TimeZone};
use hydrofoil_session::Literal;
use tonic::Status;

use super::MAX_REQUEST_BYTES;

const MAX_VALUES: usize = 1 << 20;

pub(super) async fn receive(mut incoming: PeekableFlightDataStream) -> Result<Vec<RecordBatch>, Status> {
    let (mut messages, mut received_bytes) = (Vec::new(), 0);
    while let Some(message) = incoming.try_next().await? {
        received_bytes += message.data_header.len() + message.data_body.len();
        if received_bytes > MAX_REQUEST_BYTES {
            return Err(Status::resource_exhausted("the parameters are over 64 MiB; send fewer at a time"));
        }
        if is_compressed(&message) {
            return Err(Status::unimplemented("compressed parameters are not supported; turn compression off"));
        }
        if !message.data_header.is_empty() {
            messages.push(Ok(message));
        }
    }
    let decoding = FlightRecordBatchStream::new_from_flight_data(stream::iter(messages)).try_collect::<Vec<_>>();
    // Arrow panics on a buffer that lies outside its message.
    let Ok(Ok(batches)) = AssertUnwindSafe(decoding).catch_unwind().await else {
        return Err(Status::invalid_argument("the parameters are not a valid Arrow stream"));
    };
    let values = batches.iter().map(|batch| batch.num_rows().saturating_mul(batch.num_columns().max(1)));
    if values.fold(0, usize::saturating_add) > MAX_VALUES {
        return Err(Status::resource_exhausted(format!(
            "there are over {MAX_VALUES} parameters; send fewer at a time"
        )));
    }
    Ok(batches)
}

/// Such a message states a size of its own choosing, which the decoder would allocate.
fn is_compressed(message: &FlightData) -> bool {
    let Ok(header) = root_as_message(&message.data_header) else { return false };
    let batch = header.header_as_record_batch().or_else(|| header.header_as_dictionary_batch()?.data());
    batch.is_some_and(|batch| batch.compression().is_some())
}

/// The arguments of each execution. An instant becomes the time on the clocks of `zone`.
pub(super) fn rows(batches: &[RecordBatch], zone: &TimeZone) -> Result<Vec<Vec<Literal>>> {
    let mut rows = Vec::new();
    for batch in batches {
        let first = rows.len();
        rows.resize(first + batch.num_rows(), Vec::new());
        for (position, column) in (1..).zip(batch.columns()) {
            let values = literals(column, zone).map_err(|error| error.context(format_args!("parameter {position}")))?;
            rows[first..].iter_mut().zip(values).for_each(|(row, value)| row.push(value));
        }
    }
    Ok(rows)
}

fn literals(column: &ArrayRef, zone: &TimeZone) -> Result<Vec<Literal>> {
    use DataType::*;
    let convert = |to: &DataType| cast_with_options(column, to, &CastOptions { safe: false, ..Default::default() });
    let column = convert(&match column.data_type() {
        Dictionary(_, values) => return literals(&convert(values)?, zone),
        Float16 | Float32 => Float64,
        Utf8 | LargeUtf8 | Time32(_) | Time64(_) => Utf8View,
        Binary | LargeBinary | FixedSizeBinary(_) => BinaryView,
        Date64 => Date32,
        Timestamp(_, zone) => Timestamp(TimeUnit::Microsecond, zone.clone()),
        other => other.clone(),
    })?;
    let (nulls, out_of_range) = (column.logical_nulls(), || Error::invalid("the date is out of range"));
    let literal = |row| {
        Ok(match column.data_type() {
            _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => Literal::Null,
            Boolean => Literal::Bool(column.as_boolean().value(row)),
            Float64 => Literal::Float(column.as_primitive::<Float64Type>().value(row)),
            Utf8View => Literal::Text(column.as_string_view().value(row).to_owned()),
            BinaryView => Literal::Bytes(column.as_binary_view().value(row).to_vec()),
            Date32 => Literal::Date(column.as_primitive::<Date32Type>().value_as_date(row).ok_or_else(out_of_range)?),
            Timestamp(_, own_zone) => {
                let time = column.as_primitive::<TimestampMicrosecondType>().value_as_datetime(row);
                let time = time.ok_or_else(out_of_range)?;
                Literal::DateTime(if own_zone.is_some() { zone.wall_clock(time.and_utc()) } else { time })
            }
            exact if exact.is_numeric() => Literal::Number(array_value_to_string(&column, row)?),
            other => return Err(Error::unsupported(format!("type {other} is not supported; bind it as a string"))),
        })
    };
    (0..column.len()).map(literal).collect()
}
