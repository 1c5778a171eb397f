//! ORC's encodings of integers, bytes and bits.
//!
//! Memory follows what a stream holds, never the count that is asked of it, which may come from a damaged length.

use bytes::{Buf, Bytes};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer};
use hydrofoil_catalog::damaged_orc;
use hydrofoil_conf::{Error, Result};

use crate::scan::parquet_file::BATCH_ROWS;

const LONGEST_RUN: usize = 512;
/// What the five bits of a width stand for.
const WIDTHS: [usize; 32] = [
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 26, 28, 30, 32, 40, 48, 56,
    64,
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sign {
    Unsigned,
    Zigzag,
}

/// A stream, and what its last run held beyond the values that were asked for.
struct Runs<T> {
    input: Bytes,
    left_over: Vec<T>,
}

pub(super) struct Integers {
    runs: Runs<i64>,
    is_v2: bool,
    sign: Sign,
}

pub(super) struct ByteRuns(Runs<u8>);

pub(super) struct Bits {
    bytes: ByteRuns,
    /// How many bits of the next byte are used already.
    offset: usize,
}

impl<T> Runs<T> {
    fn new(input: Bytes) -> Self {
        Self { input, left_over: Vec::new() }
    }

    fn take(&mut self, count: usize, run: impl Fn(&mut &[u8], &mut Vec<T>) -> Option<()>) -> Result<Vec<T>> {
        let mut values = Vec::with_capacity(count.min(BATCH_ROWS) + LONGEST_RUN);
        values.append(&mut self.left_over);
        let mut input = &self.input[..];
        while values.len() < count {
            run(&mut input, &mut values).ok_or_else(cut_short)?;
        }
        self.input.advance(self.input.len() - input.len());
        self.left_over.extend(values.drain(count..));
        Ok(values)
    }
}

impl Integers {
    pub fn new(input: Bytes, is_v2: bool, sign: Sign) -> Self {
        Self { runs: Runs::new(input), is_v2, sign }
    }

    pub fn take(&mut self, count: usize) -> Result<Vec<i64>> {
        let (run, sign) = (if self.is_v2 { run_v2 } else { run_v1 }, self.sign);
        self.runs.take(count, |input, values| run(input, sign, values))
    }

    /// `count` lengths as offsets, which are one more.
    pub fn offsets(&mut self, count: usize) -> Result<Vec<i32>> {
        let lengths = self.take(count)?;
        let (mut offsets, mut end, mut bits) = (Vec::with_capacity(count + 1), 0i64, 0);
        offsets.push(0);
        offsets.extend(lengths.into_iter().map(|length| {
            end = end.wrapping_add(length);
            bits |= length | end;
            end as i32
        }));
        if bits >> 31 == 0 { Ok(offsets) } else { Err(damaged_orc("a length is out of range")) }
    }
}

impl ByteRuns {
    pub fn new(input: Bytes) -> Self {
        Self(Runs::new(input))
    }

    pub fn take(&mut self, count: usize) -> Result<Vec<u8>> {
        self.0.take(count, |input, values| {
            match byte(input)? {
                repeats @ ..128 => values.extend(std::iter::repeat_n(byte(input)? as u8, repeats + 3)),
                literals => values.extend_from_slice(input.split_off(..256 - literals)?),
            }
            Some(())
        })
    }
}

impl Bits {
    pub fn new(input: Bytes) -> Self {
        Self { bytes: ByteRuns::new(input), offset: 0 }
    }

    pub fn take(&mut self, count: usize) -> Result<BooleanBuffer> {
        let (start, end) = (self.offset, self.offset + count);
        let mut bytes = self.bytes.take(end.div_ceil(8))?;
        self.offset = end % 8;
        if self.offset > 0 {
            self.bytes.0.left_over.insert(0, bytes[end / 8]);
        }
        bytes.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        Ok(BooleanBuffer::new(Buffer::from_vec(bytes), start, count))
    }
}

impl Sign {
    fn apply(self, stored: i64) -> i64 {
        if self == Self::Zigzag { (stored as u64 >> 1) as i64 ^ -(stored & 1) } else { stored }
    }
}

/// The zigzag varints of any length that decimals are stored as.
pub(super) fn wide_integers(stream: &mut Bytes, count: usize) -> Result<Vec<i128>> {
    const HIGH_BITS: u64 = 0x8080_8080_8080_8080;
    if count > stream.len() {
        return Err(cut_short());
    }
    let (mut values, mut input) = (vec![0; count], &stream[..]);
    for value in &mut values {
        let word = input.first_chunk().map_or(HIGH_BITS, |bytes| u64::from_le_bytes(*bytes));
        let ends = !word & HIGH_BITS;
        *value = if ends == 0 {
            let stored = varint(&mut input).ok_or_else(cut_short)?;
            (stored >> 1) as i128 ^ -(stored as i128 & 1)
        } else {
            // Up to eight bytes are joined without a branch on their number, which is rarely predictable.
            input = &input[ends.trailing_zeros() as usize / 8 + 1..];
            let word = word & (ends ^ (ends - 1)) & !HIGH_BITS;
            let word = (word & 0x007F_007F_007F_007F) | (word & 0x7F00_7F00_7F00_7F00) >> 1;
            let word = (word & 0x0000_3FFF_0000_3FFF) | (word & 0x3FFF_0000_3FFF_0000) >> 2;
            Sign::Zigzag.apply(((word & 0x0FFF_FFFF) | (word >> 32) << 28) as i64).into()
        };
    }
    stream.advance(stream.len() - input.len());
    Ok(values)
}

pub(super) fn cut_short() -> Error {
    damaged_orc("a stream does not hold the values that its stripe counts")
}

fn run_v1(input: &mut &[u8], sign: Sign, values: &mut Vec<i64>) -> Option<()> {
    match byte(input)? {
        repeats @ ..128 => {
            let step = byte(input)? as i8;
            steps(sign.apply(varint(input)? as i64), step.into(), repeats + 3, values);
        }
        literals => {
            for _ in literals..256 {
                values.push(sign.apply(varint(input)? as i64));
            }
        }
    }
    Some(())
}

fn run_v2(input: &mut &[u8], sign: Sign, values: &mut Vec<i64>) -> Option<()> {
    let (header, start) = (byte(input)?, values.len());
    if header >> 6 == 0 {
        let value = sign.apply(big_endian(input, (header >> 3) + 1)?);
        values.extend(std::iter::repeat_n(value, (header & 7) + 3));
        return Some(());
    }
    let (width, count) = (WIDTHS[header >> 1 & 31], ((header & 1) << 8 | byte(input)?) + 1);
    match header >> 6 {
        1 => {
            unpack(input, width, count, values)?;
            if sign == Sign::Zigzag {
                values[start..].iter_mut().for_each(|value| *value = Sign::Zigzag.apply(*value));
            }
        }
        2 => patched(input, width, count, values)?,
        _ => {
            let (first, step) = (sign.apply(varint(input)? as i64), Sign::Zigzag.apply(varint(input)? as i64));
            // Here the first width stands for no bits.
            if width == 1 {
                steps(first, step, count, values);
                return Some(());
            }
            steps(first, step, 2, values);
            unpack(input, width, count.checked_sub(2)?, values)?;
            let (mut last, direction) = (values[start + 1], if step < 0 { -1 } else { 1 });
            for value in &mut values[start + 2..] {
                last = last.wrapping_add(value.wrapping_mul(direction));
                *value = last;
            }
        }
    }
    Some(())
}

/// Narrow offsets from a base, and then the high bits of the few that need more.
fn patched(input: &mut &[u8], width: usize, count: usize, values: &mut Vec<i64>) -> Option<()> {
    let (third, fourth, start) = (byte(input)?, byte(input)?, values.len());
    let (base_bytes, patch_width, gap_width) = ((third >> 5) + 1, WIDTHS[third & 31], (fourth >> 5) + 1);
    let (base, sign_bit) = (big_endian(input, base_bytes)?, 1i64 << (8 * base_bytes - 1));
    let base = if base & sign_bit == 0 { base } else { -(base & !sign_bit) };
    unpack(input, width, count, values)?;

    let entry_width = WIDTHS.into_iter().find(|width| *width >= patch_width + gap_width)?;
    let (mut entries, mut position) = (Vec::new(), start);
    unpack(input, entry_width, fourth & 31, &mut entries)?;
    for entry in entries {
        position += (entry as u64 >> patch_width) as usize;
        *values.get_mut(position)? |= (entry & ((1 << patch_width) - 1)).checked_shl(width as u32)?;
    }
    values[start..].iter_mut().for_each(|value| *value = value.wrapping_add(base));
    Some(())
}

fn steps(first: i64, step: i64, count: usize, values: &mut Vec<i64>) {
    values.extend((0..count as i64).map(|index| first.wrapping_add(index.wrapping_mul(step))));
}

/// At each of the `WIDTHS`, a value lies within the eight bytes from its first.
fn unpack(input: &mut &[u8], width: usize, count: usize, values: &mut Vec<i64>) -> Option<()> {
    let (whole, length) = (*input, (width * count).div_ceil(8));
    let packed = input.split_off(..length)?;
    let padded;
    let bytes = if input.len() >= 8 {
        whole
    } else {
        padded = [packed, &[0; 8]].concat();
        &padded
    };
    values.extend((0..count).map(|index| {
        let bit = index * width;
        let word = bytes[bit / 8..].first_chunk().map_or(0, |word| u64::from_be_bytes(*word));
        ((word << (bit % 8)) >> (64 - width)) as i64
    }));
    Some(())
}

fn byte(input: &mut &[u8]) -> Option<usize> {
    input.split_off_first().map(|byte| usize::from(*byte))
}

fn big_endian(input: &mut &[u8], length: usize) -> Option<i64> {
    Some(input.split_off(..length)?.iter().fold(0, |value, byte| value << 8 | i64::from(*byte)))
}

fn varint(input: &mut &[u8]) -> Option<u128> {
    let mut value = 0;
    for shift in (0..u128::BITS).step_by(7) {
        let byte = byte(input)? as u128;
        value |= (byte & 0x7F) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
