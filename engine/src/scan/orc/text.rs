//! Strings and binary values, as views into their stream.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, BinaryArray, BinaryViewArray, Int64Array, StringArray, StringViewArray, UInt8Array,
};
use datafusion::arrow::buffer::{Buffer, OffsetBuffer};
use datafusion::arrow::compute::take;
use hydrofoil_catalog::{OrcColumn, TextLimit, damaged_orc};
use hydrofoil_conf::Result;
use orc_rust::proto::stream::Kind as Stream;
use orc_rust::proto::r#type::Kind;

use super::runs::{Integers, Sign, cut_short};
use super::stripe::Streams;
use crate::scan::rows::limited;

pub(super) struct Strings {
    kind: Kind,
    bytes: Buffer,
    lengths: Integers,
}

pub(super) struct Dictionary {
    pub values: ArrayRef,
    positions: Integers,
}

impl Strings {
    pub fn new(column: &OrcColumn, streams: &Streams, stream: Stream) -> Result<Self> {
        let lengths = streams.integers(column, Stream::Length, Sign::Unsigned)?;
        Ok(Self { kind: column.kind, bytes: streams.bytes(column, stream)?.into(), lengths })
    }

    pub fn take(&mut self, count: usize) -> Result<ArrayRef> {
        let offsets = self.lengths.offsets(count)?;
        let length = offsets[count] as usize;
        if length > self.bytes.len() {
            return Err(cut_short());
        }
        let binary =
            BinaryArray::try_new(OffsetBuffer::new(offsets.into()), self.bytes.slice_with_length(0, length), None)?;
        self.bytes.advance(length);
        if self.kind == Kind::Binary {
            return Ok(Arc::new(BinaryViewArray::from(&binary)));
        }
        let texts: ArrayRef = Arc::new(match StringArray::try_from_binary(binary.clone()) {
            Ok(texts) => StringViewArray::from(&texts),
            // Hive stores any bytes in a string, and shows them so.
            Err(_) => StringViewArray::from_iter_values(binary.iter().flatten().map(String::from_utf8_lossy)),
        });
        if self.kind == Kind::Char { limited(&texts, &[TextLimit::Char(usize::MAX)]) } else { Ok(texts) }
    }
}

impl Dictionary {
    pub fn new(column: &OrcColumn, streams: &Streams, size: usize) -> Result<Self> {
        let values = Strings::new(column, streams, Stream::DictionaryData)?.take(size)?;
        Ok(Self { values, positions: streams.integers(column, Stream::Data, Sign::Unsigned)? })
    }

    pub fn take(&mut self, count: usize) -> Result<ArrayRef> {
        let positions = Int64Array::from(self.positions(count)?);
        Ok(take(&self.values, &positions, None)?)
    }

    /// For a dictionary of at most 256 values.
    pub fn codes(&mut self, count: usize) -> Result<ArrayRef> {
        Ok(Arc::new(UInt8Array::from(self.positions(count)?.iter().map(|code| *code as u8).collect::<Vec<_>>())))
    }

    fn positions(&mut self, count: usize) -> Result<Vec<i64>> {
        let (positions, last) = (self.positions.take(count)?, self.values.len() as i64 - 1);
        if positions.iter().fold(0, |signs, position| signs | position | last.wrapping_sub(*position)) < 0 {
            return Err(damaged_orc("a value is not in its dictionary"));
        }
        Ok(positions)
    }
}
