//! Distinct values: all of them, or a sketch of their hashes.

use datafusion::common::HashSet;
use xxhash_rust::xxh3::xxh3_64;

use super::{Summarizer, Value, read_number, write_number};

/// Written as the two counts, the gaps between the sorted numbers, and each sorted string after its length.
#[derive(Default)]
pub(crate) struct ValueSet {
    numbers: HashSet<i128>,
    strings: HashSet<Box<[u8]>>,
    string_bytes: usize,
}

impl ValueSet {
    pub fn count(mut bytes: &[u8]) -> Option<i64> {
        read_number(&mut bytes)?.checked_add(read_number(&mut bytes)?)?.try_into().ok()
    }
}

impl Summarizer for ValueSet {
    fn add(&mut self, value: Value) {
        match value {
            Value::Whole(number) => _ = self.numbers.insert(number),
            Value::Bytes(string) if !self.strings.contains(string) => {
                self.string_bytes += string.len();
                self.strings.insert(string.into());
            }
            _ => {}
        }
    }

    fn merge(&mut self, mut bytes: &[u8]) -> Option<()> {
        let (numbers, strings, mut number) = (read_number(&mut bytes)?, read_number(&mut bytes)?, 0i128);
        for _ in 0..numbers {
            number = number.wrapping_add(read_number(&mut bytes)? as i128);
            self.add(Value::Whole(number));
        }
        for _ in 0..strings {
            let length: usize = read_number(&mut bytes)?.try_into().ok()?;
            self.add(Value::Bytes(bytes.split_off(..length)?));
        }
        Some(())
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        let (mut numbers, mut strings) = (Vec::from_iter(self.numbers.iter().copied()), Vec::from_iter(&self.strings));
        numbers.sort_unstable();
        strings.sort_unstable();
        write_number(numbers.len() as u128, bytes);
        write_number(strings.len() as u128, bytes);
        let mut previous = 0i128;
        for number in numbers {
            write_number(number.wrapping_sub(std::mem::replace(&mut previous, number)) as u128, bytes);
        }
        for string in strings {
            write_number(string.len() as u128, bytes);
            bytes.extend_from_slice(string);
        }
    }

    fn weight(&self) -> usize {
        8 * (self.numbers.len() + self.strings.len()) + self.string_bytes
    }
}

const INDEX_BITS: u32 = 14;
const REGISTERS: usize = 1 << INDEX_BITS;
const MAX_LISTED: usize = 512;

/// The sorted hashes while they are few, and then HyperLogLog's registers. The length tells which was written.
///
/// HLL columns hold these bytes, so unlike the other summaries' they must never change.
pub(crate) enum Hashes {
    Listed(Vec<u64>),
    Registers(Box<[u8]>),
}

impl Default for Hashes {
    fn default() -> Self {
        Self::Listed(Vec::new())
    }
}

impl Hashes {
    pub fn has_valid_length(bytes: &[u8]) -> bool {
        bytes.len() == REGISTERS || bytes.len().is_multiple_of(8) && bytes.len() <= 8 * MAX_LISTED
    }

    /// By Ertl's improved estimator, which needs no table of corrections. Its standard error is 0.8%.
    pub fn estimate(bytes: &[u8]) -> i64 {
        if bytes.len() != REGISTERS {
            return bytes.len() as i64 / 8;
        }
        let size = REGISTERS as f64;
        let filled: f64 = bytes.iter().filter(|rank| **rank > 0).map(|rank| 0.5f64.powi((*rank).into())).sum();
        let mut power = bytes.iter().filter(|rank| **rank == 0).count() as f64 / size;
        let mut empty = power;
        for step in 0..32 {
            power *= power;
            empty += power * 2f64.powi(step);
        }
        (size * size / (2.0 * std::f64::consts::LN_2) / (filled + size * empty)).round() as i64
    }

    fn add_hash(&mut self, hash: u64) {
        match self {
            Self::Registers(registers) => {
                let register = &mut registers[hash as usize % REGISTERS];
                *register = (*register).max((hash | (REGISTERS as u64 - 1)).leading_zeros() as u8 + 1);
            }
            Self::Listed(hashes) => {
                if let Err(position) = hashes.binary_search(&hash) {
                    hashes.insert(position, hash);
                }
                if hashes.len() > MAX_LISTED {
                    self.switch_to(&[0; REGISTERS]);
                }
            }
        }
    }

    fn switch_to(&mut self, registers: &[u8]) {
        if let Self::Listed(hashes) = std::mem::replace(self, Self::Registers(registers.into())) {
            hashes.into_iter().for_each(|hash| self.add_hash(hash));
        }
    }
}

impl Summarizer for Hashes {
    fn add(&mut self, value: Value) {
        match value {
            Value::Whole(number) => self.add_hash(xxh3_64(&number.to_le_bytes())),
            Value::Bytes(string) => self.add_hash(xxh3_64(string)),
            Value::Float(_) => {}
        }
    }

    fn merge(&mut self, bytes: &[u8]) -> Option<()> {
        match (bytes.len() == REGISTERS, &mut *self) {
            (true, Self::Registers(own)) => {
                own.iter_mut().zip(bytes).for_each(|(own, other)| *own = (*own).max(*other))
            }
            (true, Self::Listed(_)) => self.switch_to(bytes),
            (false, _) => {
                let (hashes, []) = bytes.as_chunks() else { return None };
                hashes.iter().for_each(|hash| self.add_hash(u64::from_le_bytes(*hash)));
            }
        }
        Some(())
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Listed(hashes) => bytes.extend(hashes.iter().flat_map(|hash| hash.to_le_bytes())),
            Self::Registers(registers) => bytes.extend_from_slice(registers),
        }
    }

    fn weight(&self) -> usize {
        match self {
            Self::Listed(hashes) => 8 * hashes.len(),
            Self::Registers(_) => REGISTERS,
        }
    }
}
