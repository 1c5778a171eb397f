//! Decodes the commonest Parquet columns straight to their packed form: numbers, and strings with a small dictionary.
//!
//! Anything else, damage included, gives `None`, and the general decoder then reads the column or says what is wrong.

use std::array::from_fn;
use std::sync::{Arc, LazyLock};

use bytes::{Buf, Bytes};
use datafusion::arrow::array::{ArrayRef, BooleanBufferBuilder, StringViewArray, UInt8Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::arrow::util::bit_chunk_iterator::UnalignedBitChunk;
use hydrofoil_catalog::WriterClock;
use hydrofoil_functions::vectorised;
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use super::packed::Packed;
use super::parquet_file::BATCH_ROWS;
use crate::loops::mapped;

/// Whether the stored numbers or bytes are those of the wanted type, with nothing to correct or to check.
pub(super) fn is_stored_as(stored: &DataType, wanted: &DataType, clock: &WriterClock) -> bool {
    use DataType::*;
    match (stored, wanted) {
        (Int32, Int32 | Int64) | (Int64, Int64) | (Utf8View, Utf8View) => true,
        (Date32, Date32) => !clock.julian_dates,
        (Decimal128(digits, scale), Decimal128(wanted_digits, wanted_scale)) => {
            digits <= wanted_digits && scale == wanted_scale
        }
        (Timestamp(TimeUnit::Microsecond, zone), Timestamp(TimeUnit::Microsecond, wanted_zone)) => {
            zone.is_some() == wanted_zone.is_some() && !clock.julian_instants
        }
        _ => false,
    }
}

/// `bytes` are the whole of `chunk`.
pub(super) fn decode_flat(
    chunk: &ColumnChunkMetaData,
    bytes: &Bytes,
    rows: usize,
    data_type: &DataType,
) -> Option<Vec<Packed>> {
    const MOST_TEXT_DICTIONARY_BYTES: i64 = 16 << 10;
    let column = chunk.column_descr();
    let is_text = *data_type == DataType::Utf8View;
    let is_readable = match column.physical_type() {
        Type::BYTE_ARRAY => {
            is_text && chunk.data_page_offset() - chunk.dictionary_page_offset()? <= MOST_TEXT_DICTIONARY_BYTES
        }
        Type::INT32 | Type::INT64 | Type::FIXED_LEN_BYTE_ARRAY => !is_text,
        _ => false,
    };
    if !is_readable || column.max_rep_level() > 0 || column.max_def_level() > 1 {
        return None;
    }
    let source = Arc::new(ChunkBytes::of(chunk, bytes));
    let mut decoder = Decoder {
        chunk,
        data_type,
        dictionary: Vec::new(),
        texts: None,
        pending: Vec::new(),
        is_valid: BooleanBufferBuilder::new(0),
        rows_left: rows,
        arrays: Vec::with_capacity(rows.div_ceil(BATCH_ROWS).min(1024)),
    };
    for page in SerializedPageReader::new(source, chunk, rows, None).ok()? {
        decoder.read(&page.ok()?)?;
    }
    (decoder.rows_left == 0).then_some(decoder.arrays)
}

struct Decoder<'a> {
    chunk: &'a ColumnChunkMetaData,
    data_type: &'a DataType,
    /// For text, each is its own position in `texts`.
    dictionary: Vec<i64>,
    texts: Option<ArrayRef>,
    /// Of the rows that do not fill an array yet. NULLs have no value.
    pending: Vec<i64>,
    is_valid: BooleanBufferBuilder,
    rows_left: usize,
    arrays: Vec<Packed>,
}

/// A stretch of Parquet's hybrid of run-length encoding and bit packing.
enum Run<'a> {
    Repeated(u32),
    /// From the run's start to the end of the page.
    Packed(&'a [u8]),
}

impl Decoder<'_> {
    fn read(&mut self, page: &Page) -> Option<()> {
        let is_optional = self.chunk.column_descr().max_def_level() == 1;
        let (levels, values) = match page {
            Page::DictionaryPage { buf, num_values, .. } => return self.read_dictionary(buf, *num_values as usize),
            Page::DataPage { buf, .. } if !is_optional => (&[][..], &buf[..]),
            Page::DataPage { buf, def_level_encoding: Encoding::RLE, .. } => {
                let (length, rest) = buf.split_first_chunk()?;
                rest.split_at_checked(u32::from_le_bytes(*length) as usize)?
            }
            Page::DataPageV2 { buf, def_levels_byte_len, rep_levels_byte_len: 0, .. } => {
                buf.split_at_checked(*def_levels_byte_len as usize)?
            }
            _ => return None,
        };
        let rows = page.num_values() as usize;
        self.rows_left = self.rows_left.checked_sub(rows)?;
        let count = if is_optional {
            let bits = read_levels(levels, rows)?;
            self.is_valid.append_packed_range(0..rows, &bits);
            UnalignedBitChunk::new(&bits, 0, rows).count_ones()
        } else {
            self.is_valid.append_n(rows, true);
            rows
        };
        match page.encoding() {
            _ if count == 0 => {}
            Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY => self.read_positions(values, count)?,
            Encoding::PLAIN => read_plain(self.chunk, values, count, &mut self.pending)?,
            _ => return None,
        }
        self.pack()
    }

    fn read_dictionary(&mut self, mut bytes: &[u8], count: usize) -> Option<()> {
        if !self.dictionary.is_empty() {
            return None;
        }
        if *self.data_type != DataType::Utf8View {
            return read_plain(self.chunk, bytes, count, &mut self.dictionary);
        }
        let text = |_| {
            let (length, rest) = bytes.split_first_chunk()?;
            let text;
            (text, bytes) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            str::from_utf8(text).ok()
        };
        let texts = (0..=u8::try_from(count.checked_sub(1)?).ok()?).map(text).collect::<Option<Vec<_>>>()?;
        self.texts = Some(Arc::new(StringViewArray::from_iter_values(texts).gc()));
        self.dictionary.extend(0..count as i64);
        Some(())
    }

    fn read_positions(&mut self, bytes: &[u8], count: usize) -> Option<()> {
        let (&width, bytes) = bytes.split_first().filter(|(width, _)| **width <= 32)?;
        let (dictionary, start) = (self.dictionary.as_slice(), self.pending.len());
        let (mut filled, mut is_sound) = (start, true);
        // A packed run is read in whole eights.
        self.pending.resize(filled + count + 8, 0);
        let values = self.pending.as_mut_slice();
        vectorised!(
            for_each_run(
                bytes,
                width.into(),
                count,
                #[inline(always)]
                |run, length| {
                    match run {
                        Run::Repeated(position) => match dictionary.get(position as usize) {
                            Some(found) => values[filled..filled + length].fill(*found),
                            None => is_sound = false,
                        },
                        Run::Packed(bits) => {
                            let eights = values[filled..].as_chunks_mut::<8>().0.iter_mut().take(length.div_ceil(8));
                            for (number, eight) in eights.enumerate() {
                                let mut positions = unpack_eight(&bits[number * usize::from(width)..], width.into());
                                if 8 * number + 8 > length {
                                    positions[length % 8..].fill(0);
                                }
                                for (value, position) in eight.iter_mut().zip(positions) {
                                    match dictionary.get(position) {
                                        Some(found) => *value = *found,
                                        None => is_sound = false,
                                    }
                                }
                            }
                        }
                    }
                    filled += length;
                }
            )
            .filter(|()| is_sound)
        )?;
        self.pending.truncate(start + count);
        Some(())
    }

    /// Makes as many arrays as the pending rows fill, and at the end one of the rest.
    fn pack(&mut self) -> Option<()> {
        let is_valid = self.is_valid.finish();
        let end = if self.rows_left == 0 { is_valid.len() } else { is_valid.len() / BATCH_ROWS * BATCH_ROWS };
        let mut used = 0;
        for start in (0..end).step_by(BATCH_ROWS) {
            let mut own = BooleanBufferBuilder::new(BATCH_ROWS);
            own.append_buffer(&is_valid.slice(start, BATCH_ROWS.min(end - start)));
            let nulls = NullBuffer::new(own.finish());
            let known = &self.pending[used..][..nulls.len() - nulls.null_count()];
            used += known.len();
            let nulls = Some(nulls).filter(|nulls| nulls.null_count() > 0);
            let spread = nulls.as_ref().map(|nulls| spread(known, nulls));
            let values = spread.as_deref().unwrap_or(known);
            self.arrays.push(match self.data_type {
                DataType::Utf8View => {
                    let codes = UInt8Array::new(mapped(values, |code| code as u8).into(), nulls);
                    Packed::coded(Arc::new(codes), self.texts.clone()?)
                }
                other => Packed::narrowed(values, nulls, other.clone()),
            });
        }
        self.pending.drain(..used);
        self.is_valid.append_buffer(&is_valid.slice(end, is_valid.len() - end));
        Some(())
    }
}

/// A bit for each row that is not NULL. Scattered NULLs make short runs, so each takes only a few instructions.
fn read_levels(levels: &[u8], rows: usize) -> Option<Vec<u8>> {
    // So many bits fit in a word wherever in a byte they start.
    const STEP: usize = 56;
    let (mut bits, mut filled) = (Vec::new(), 0);
    let (mut word, mut in_word) = (0_u64, 0);
    for_each_run(levels, 1, rows, |run, length| {
        for start in (0..length).step_by(STEP) {
            let count = STEP.min(length - start);
            let more = match run {
                Run::Repeated(level) => 0_u64.wrapping_sub((level == 1).into()),
                Run::Packed(packed) => u64::from_le_bytes(window(&packed[start / 8..])),
            };
            (word, in_word) = (word | (more & ((1 << count) - 1)) << in_word, in_word + count);
            bits.truncate(filled);
            bits.extend_from_slice(&word.to_le_bytes());
            (filled, word, in_word) = (filled + in_word / 8, word >> (in_word / 8 * 8), in_word % 8);
        }
    })?;
    Some(bits)
}

/// Under a NULL it puts a neighbour's value, which widens no bounds.
fn spread(known: &[i64], nulls: &NullBuffer) -> Vec<i64> {
    /// For each byte, how many bits are set below each bit, and in all.
    static BELOW: LazyLock<[[u8; 9]; 256]> =
        LazyLock::new(|| from_fn(|byte| from_fn(|bit| (byte & ((1 << bit) - 1)).count_ones() as u8)));
    let (mut values, mut next, below) = (vec![0; nulls.len().next_multiple_of(8)], 0, &*BELOW);
    let bytes = nulls.inner().sliced();
    for (eight, byte) in values.as_chunks_mut::<8>().0.iter_mut().zip(bytes.iter()).take_while(|_| !known.is_empty()) {
        let (rest, below) = (known.get(next..).unwrap_or_default(), &below[usize::from(*byte)]);
        match rest.first_chunk::<8>() {
            Some(ahead) => *eight = from_fn(|bit| ahead[usize::from(below[bit]) % 8]),
            None => *eight = from_fn(|bit| known[(known.len() - 1).min(next + usize::from(below[bit]))]),
        }
        next += usize::from(below[8]);
    }
    values.truncate(nulls.len());
    values
}

fn read_plain(chunk: &ColumnChunkMetaData, bytes: &[u8], count: usize, values: &mut Vec<i64>) -> Option<()> {
    match chunk.column_type() {
        Type::INT32 => {
            values.extend(bytes.as_chunks().0.get(..count)?.iter().map(|&word| i64::from(i32::from_le_bytes(word))))
        }
        Type::INT64 => values.extend(bytes.as_chunks().0.get(..count)?.iter().map(|&word| i64::from_le_bytes(word))),
        Type::FIXED_LEN_BYTE_ARRAY => {
            let width =
                usize::try_from(chunk.column_descr().type_length()).ok().filter(|width| (1..=16).contains(width))?;
            let bytes = bytes.get(..count * width)?;
            values.reserve(count);
            for start in (0..bytes.len()).step_by(width) {
                let word = i128::from_be_bytes(window(&bytes[start..]));
                values.push(i64::try_from(word >> (128 - 8 * width)).ok()?);
            }
        }
        _ => return None,
    }
    Some(())
}

/// Calls `visit` with each run and its length, for `count` values of `width` bits.
#[inline(always)]
fn for_each_run(mut bytes: &[u8], width: usize, mut count: usize, mut visit: impl FnMut(Run, usize)) -> Option<()> {
    while count > 0 {
        let (mut header, mut shift) = (0usize, 0);
        loop {
            let byte = *bytes.split_off_first().filter(|_| shift <= 28)?;
            (header, shift) = (header | usize::from(byte & 0x7F) << shift, shift + 7);
            if byte < 0x80 {
                break;
            }
        }
        let (run, length, size) = if header % 2 == 0 {
            let value =
                bytes.get(..width.div_ceil(8))?.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte));
            (Run::Repeated(value), count.min(header / 2), width.div_ceil(8))
        } else {
            let length = count.min(header / 2 * 8);
            (Run::Packed(bytes), length, (length * width).div_ceil(8))
        };
        bytes = bytes.get(size..)?;
        visit(run, length);
        count -= length;
    }
    Some(())
}

#[inline(always)]
fn unpack_eight(bytes: &[u8], width: usize) -> [usize; 8] {
    let (bytes, mask) = (window::<40>(bytes), (1u64 << width) - 1);
    let mut positions = [0; 8];
    for (index, position) in positions.iter_mut().enumerate() {
        let bit = index * width;
        *position = (u64::from_le_bytes(window(&bytes[bit / 8 % 32..])) >> (bit % 8) & mask) as usize;
    }
    positions
}

/// Filled up with zeros.
#[inline(always)]
fn window<const N: usize>(bytes: &[u8]) -> [u8; N] {
    if let Some(whole) = bytes.first_chunk() {
        return *whole;
    }
    let mut padded = [0; N];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}

/// A column chunk at its place in the file.
pub(super) struct ChunkBytes {
    start: u64,
    bytes: Bytes,
}

impl ChunkBytes {
    pub fn of(chunk: &ColumnChunkMetaData, bytes: &Bytes) -> Self {
        Self { start: chunk.byte_range().0, bytes: bytes.clone() }
    }
}

impl Length for ChunkBytes {
    fn len(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl ChunkReader for ChunkBytes {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(self.get_bytes(start, self.len().saturating_sub(start) as usize)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.bytes.get_bytes(start.checked_sub(self.start).unwrap_or(u64::MAX / 2), length)
    }
}

#[cfg(test)]
mod tests;
