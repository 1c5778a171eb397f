//! A segment's key file: the row number of each of its [`Keys`], in their order, in blocks that are read as needed.
//!
//! It is as immutable as the segment and is committed with it, so the key index needs no recovery of its own. Blocks
//! are held only by the decoded cache, which bounds the index's memory.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use bytes::{Buf, BufMut};
use hydrofoil_cache::{DecodedCache, DecodedKey};
use hydrofoil_conf::{Error, Result};

use crate::{Keys, NewFiles, Segment};

const MAGIC: &[u8] = b"HFKI";
/// The number of blocks, the directory's checksum and the magic.
const TAIL_BYTES: u64 = 12;
const PLACE_BYTES: u64 = 28;
const BLOCK_KEYS: usize = 2048;
const BLOCK_HEADER_BYTES: usize = 10;

pub(crate) struct KeyFile<'a> {
    path: String,
    size: u64,
    identity: DecodedKey,
    directory: Arc<Vec<Place>>,
    files: &'a NewFiles,
    cache: &'a DecodedCache,
}

struct Place {
    codes: RangeInclusive<u64>,
    bytes: Range<u64>,
    checksum: u32,
}

/// Searched as it is stored.
struct Block {
    /// With room after them to read any number as eight bytes.
    bytes: Vec<u8>,
    count: usize,
    codes: Numbers,
    rows: Numbers,
    /// `None` if no key has bytes.
    ends: Option<Numbers>,
}

/// Little-endian offsets from a base.
#[derive(Clone, Copy)]
struct Numbers {
    start: usize,
    width: usize,
    base: u64,
}

/// `keys` are those of a segment's rows, in order.
pub(crate) fn encode(keys: &Keys) -> Result<Vec<u8>> {
    let order = keys.order();
    if keys.groups(&order).count() < order.len() {
        return Err(Error::internal("a key reached a segment twice"));
    }
    let (mut file, mut directory, mut rest) = (Vec::new(), Vec::new(), &order[..]);
    while !rest.is_empty() {
        // A code is in one block only.
        let last_code = keys.code(rest[rest.len().min(BLOCK_KEYS) - 1]);
        let (rows, later) = rest.split_at(rest.partition_point(|&row| keys.code(row) <= last_code));
        let start = file.len();
        encode_block(keys, rows, &mut file)?;
        directory.put_u64_le(keys.code(rows[0]));
        directory.put_u64_le(last_code);
        directory.put_u64_le(file.len() as u64);
        directory.put_u32_le(crc32fast::hash(&file[start..]));
        rest = later;
    }
    file.put_slice(&directory);
    file.put_u32_le((directory.len() as u64 / PLACE_BYTES) as u32);
    file.put_u32_le(crc32fast::hash(&directory));
    file.put_slice(MAGIC);
    Ok(file)
}

fn encode_block(keys: &Keys, rows: &[u32], file: &mut Vec<u8>) -> Result<()> {
    let width = |greatest: u64| (u64::BITS - greatest.leading_zeros()).div_ceil(8).max(1) as usize;
    let (least_row, greatest_row) = rows.iter().fold((u32::MAX, 0), |(min, max), &row| (min.min(row), max.max(row)));
    let first_code = keys.code(rows[0]);
    let code_width = width(keys.code(rows[rows.len() - 1]) - first_code);
    let row_width = width((greatest_row - least_row).into());
    file.put_u32_le(rows.len() as u32);
    file.put_u32_le(least_row);
    file.extend([code_width as u8, row_width as u8]);
    let mut put = |number: u64, width: usize| {
        file.extend_from_slice(&number.to_le_bytes());
        file.truncate(file.len() - (8 - width));
    };
    rows.iter().for_each(|&row| put(keys.code(row) - first_code, code_width));
    rows.iter().for_each(|&row| put((row - least_row).into(), row_width));
    if rows.iter().any(|&row| !keys.bytes(row).is_empty()) {
        let mut end = 0;
        for &row in rows {
            end += keys.bytes(row).len();
            let too_long = |_| Error::invalid("2,048 keys take over 4 GiB together; use a shorter key");
            file.put_u32_le(end.try_into().map_err(too_long)?);
        }
        rows.iter().for_each(|&row| file.put_slice(keys.bytes(row)));
    }
    Ok(())
}

/// Its methods block on the disk.
impl<'a> KeyFile<'a> {
    /// `key` is the ids of the table's key columns.
    pub fn open(segment: &Segment, key: &[i32], files: &'a NewFiles, cache: &'a DecodedCache) -> Result<Self> {
        let path = segment.key_path();
        let Some((_, size)) = segment.key_file.as_ref().filter(|(columns, _)| columns == key) else {
            return Err(Error::internal(format!("segment {} has no index of its table's key", segment.path)));
        };
        let identity = DecodedKey::new(&path);
        let directory = match cache.get(identity) {
            Some(directory) => directory,
            None => {
                let directory = read_directory(&path, *size, files)?.ok_or_else(|| damaged(&path, files))?;
                let bytes = size_of_val(directory.as_slice());
                cache.insert(identity, directory, bytes)
            }
        };
        Ok(Self { path, size: *size, identity, directory, files, cache })
    }

    pub fn first_codes(&self) -> impl Iterator<Item = u64> {
        self.directory.iter().map(|place| *place.codes.start())
    }

    /// `wanted` has the code and number of distinct `keys`, in order. `found` gets a position in it, and the row.
    pub fn find(&self, keys: &Keys, wanted: &[(u64, u32)], mut found: impl FnMut(usize, u32)) -> Result<()> {
        let (mut next, mut number) = (0, 0);
        while let Some((code, _)) = wanted.get(next) {
            number = first_not(number..self.directory.len(), |place| self.directory[place].codes.end() < code);
            let Some(Place { codes, .. }) = self.directory.get(number) else { break };
            next = first_not(next..wanted.len(), |key| wanted[key].0 < *codes.start());
            let end = first_not(next..wanted.len(), |key| wanted[key].0 <= *codes.end());
            if next == end {
                continue;
            }
            let (block, mut entry) = (self.block(number)?, 0);
            // Each side skips ahead to the other, so the cost follows the shorter.
            while next < end {
                let (code, key) = wanted[next];
                entry = first_not(entry..block.count, |entry| block.code(entry) < code);
                let mut same_code = (entry..block.count).take_while(|&entry| block.code(entry) == code);
                if let Some(entry) = same_code.find(|&entry| block.key_bytes(entry) == keys.bytes(key)) {
                    found(next, block.number(block.rows, entry) as u32);
                }
                next = first_not(next + 1..end, |key| wanted[key].0 < block.code(entry));
            }
        }
        Ok(())
    }

    /// Gives the code, bytes and row of each key in the range.
    pub fn for_each(&self, codes: &RangeInclusive<u64>, mut visit: impl FnMut(u64, &[u8], u32)) -> Result<()> {
        let first = self.directory.partition_point(|place| place.codes.end() < codes.start());
        for number in first..self.directory.partition_point(|place| place.codes.start() <= codes.end()) {
            let block = self.block(number)?;
            let first = first_not(0..block.count, |entry| block.code(entry) < *codes.start());
            for entry in (first..block.count).take_while(|&entry| block.code(entry) <= *codes.end()) {
                visit(block.code(entry), block.key_bytes(entry), block.number(block.rows, entry) as u32);
            }
        }
        Ok(())
    }

    fn block(&self, number: usize) -> Result<Arc<Block>> {
        let identity = DecodedKey::new((self.identity, number));
        if let Some(block) = self.cache.get(identity) {
            return Ok(block);
        }
        let place = &self.directory[number];
        let bytes = self.files.read(&self.path, self.size, place.bytes.clone())?;
        let block = (crc32fast::hash(&bytes) == place.checksum).then(|| Block::new(bytes, *place.codes.start()));
        let block = block.flatten().ok_or_else(|| damaged(&self.path, self.files))?;
        let bytes = block.bytes.capacity();
        Ok(self.cache.insert(identity, block, bytes))
    }
}

/// `None` if it is damaged.
fn read_directory(path: &str, size: u64, files: &NewFiles) -> Result<Option<Vec<Place>>> {
    let Some(end) = size.checked_sub(TAIL_BYTES) else { return Ok(None) };
    let tail = files.read(path, size, end..size)?;
    let mut tail = tail.as_slice();
    let (count, checksum) = (tail.get_u32_le(), tail.get_u32_le());
    let Some(start) = end.checked_sub(u64::from(count) * PLACE_BYTES).filter(|_| tail == MAGIC) else {
        return Ok(None);
    };
    let (bytes, mut block_end) = (files.read(path, size, start..end)?, 0);
    let place = |mut bytes: &[u8]| {
        let (codes, end) = (bytes.get_u64_le()..=bytes.get_u64_le(), bytes.get_u64_le());
        Place { codes, bytes: std::mem::replace(&mut block_end, end)..end, checksum: bytes.get_u32_le() }
    };
    // Zeros would pass for an empty directory, which no segment has.
    let is_intact = count > 0 && crc32fast::hash(&bytes) == checksum;
    Ok(is_intact.then(|| bytes.chunks(PLACE_BYTES as usize).map(place).collect()))
}

fn damaged(path: &str, files: &NewFiles) -> Error {
    files.unreadable(path, "the key file is damaged, since its checksum differs")
}

impl Block {
    fn new(mut bytes: Vec<u8>, first_code: u64) -> Option<Self> {
        let mut header = bytes.get(..BLOCK_HEADER_BYTES)?;
        let (count, least_row) = (header.get_u32_le() as usize, header.get_u32_le());
        let codes = Numbers { start: BLOCK_HEADER_BYTES, width: header.get_u8().into(), base: first_code };
        let after = |numbers: Numbers| numbers.start + count * numbers.width;
        let rows = Numbers { start: after(codes), width: header.get_u8().into(), base: least_row.into() };
        let ends = (bytes.len() > after(rows)).then_some(Numbers { start: after(rows), width: 4, base: 0 });
        bytes.reserve_exact(8);
        bytes.extend([0; 8]);
        Some(Self { bytes, count, codes, rows, ends })
    }

    #[inline]
    fn number(&self, Numbers { start, width, base }: Numbers, entry: usize) -> u64 {
        let word = self.bytes[start + entry * width..].first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        base + (word & (u64::MAX >> (64 - 8 * width)))
    }

    #[inline]
    fn code(&self, entry: usize) -> u64 {
        self.number(self.codes, entry)
    }

    #[inline]
    fn key_bytes(&self, entry: usize) -> &[u8] {
        let Some(ends) = self.ends else { return &[] };
        let start = entry.checked_sub(1).map_or(0, |previous| self.number(ends, previous));
        &self.bytes[ends.start + self.count * ends.width..][start as usize..self.number(ends, entry) as usize]
    }
}

/// The first position that fails a test which those before it pass. The nearer it is, the sooner it is found.
#[inline]
fn first_not(positions: Range<usize>, passes: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut step) = (positions.start, 1);
    while low + step <= positions.end && passes(low + step - 1) {
        low += step;
        step *= 4;
    }
    let mut high = positions.end.min(low + step - 1);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if passes(middle) { (middle + 1, high) } else { (low, middle) };
    }
    low
}

#[cfg(test)]
mod tests;
