//! Groups one batch without hashing, when its packed keys have few combinations.

use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::datatypes::DataType;
use hydrofoil_functions::vectorised;

use crate::operators::mapped;
use crate::scan::{Numbers, Packed, wide, with_offsets};

/// Each code has this many totals, which rows take in turn, so that an addition need not wait for the one before.
const LANES: usize = 4;
const SLOTS: usize = 4096;
pub(super) const MOST_CODES: usize = SLOTS / LANES - 1;
/// Where rows that do not count are added.
const DISCARD: u16 = (SLOTS - 1) as u16;

pub(super) struct Codes {
    /// By row: its code times `LANES`, plus its lane.
    slots: Vec<u16>,
    /// The codes that occur.
    present: Vec<u16>,
    /// For each of those, a row that has it, and how many do.
    pub examples: Vec<u32>,
    counts: Vec<i64>,
}

impl Codes {
    pub fn of(keys: &[Packed], rows: usize) -> Option<Self> {
        const LEAST_ROWS_FOR_A_CODE: usize = 4;
        // One integer is as fast without codes.
        let framed = |key: &Packed| match key.code_count() {
            None if keys.len() > 1 => {
                Some(Packed::of_numbers(key.numbers()?, DataType::Int64)).filter(|key| key.code_count().is_some())
            }
            count => count.map(|_| key.clone()),
        };
        if keys.iter().any(|key| key.stored.data_type().primitive_width().is_none()) {
            return None;
        }
        let keys = keys.iter().map(framed).collect::<Option<Vec<_>>>()?;
        let sizes = keys.iter().map(Packed::code_count).collect::<Option<Vec<_>>>()?;
        let size = sizes.iter().try_fold(1usize, |product, &size| product.checked_mul(size))?;
        if !keys.is_empty() && size > MOST_CODES.min(rows / LEAST_ROWS_FOR_A_CODE) {
            return None;
        }
        let mut slots: Vec<u16> = vec![0; rows];
        let all = slots.iter_mut();
        vectorised!(all.enumerate().for_each(|(row, slot)| *slot = (row % LANES) as u16));
        let mut stride = LANES as u16;
        for (key, size) in keys.iter().zip(sizes) {
            let codes = key.codes();
            let pairs = slots.iter_mut().zip(&codes);
            vectorised!(pairs.for_each(|(slot, code)| *slot += code * stride));
            stride *= size as u16;
        }

        let mut codes = Self { slots, present: (0..size as u16).collect(), examples: Vec::new(), counts: Vec::new() };
        let counts = if size == 1 { vec![rows as i64] } else { codes.totals(&codes.slots, std::iter::repeat(1)) };
        codes.present.retain(|&code| counts[usize::from(code)] > 0);
        codes.counts = counts.into_iter().filter(|count| *count > 0).collect();
        let (mut examples, mut missing) = (vec![u32::MAX; size], codes.present.len());
        for (row, &slot) in codes.slots.iter().enumerate() {
            if examples[usize::from(slot) / LANES] == u32::MAX {
                examples[usize::from(slot) / LANES] = row as u32;
                missing -= 1;
                if missing == 0 {
                    break;
                }
            }
        }
        codes.examples = mapped(&codes.present, |code| examples[usize::from(code)]);
        Some(codes)
    }

    /// Of rows whose groups are known, and are few.
    pub fn of_groups(groups: &[usize], count: usize) -> Option<(Self, Vec<usize>)> {
        let numbers =
            Numbers { values: mapped(groups, |group| group as i64).into(), nulls: None, min: 0, max: count as i64 - 1 };
        let codes = Self::of(&[Packed::of_numbers(numbers, DataType::Int64)], groups.len())?;
        let present = mapped(&codes.present, usize::from);
        Some((codes, present))
    }

    /// From one value for each code that occurs to one for each row.
    pub fn spread(&self, values: &[usize]) -> Vec<usize> {
        let mut by_code = [0; SLOTS / LANES];
        self.present.iter().zip(values).for_each(|(&code, &value)| by_code[usize::from(code)] = value);
        mapped(&self.slots, |slot| by_code[usize::from(slot) % SLOTS / LANES])
    }

    /// For each code that occurs, how many of its rows are among `counted`.
    pub fn counts(&self, counted: Option<&NullBuffer>) -> Vec<i64> {
        counted.map_or_else(
            || self.counts.clone(),
            |counted| self.totals(&self.only(counted.inner()), std::iter::repeat(1)),
        )
    }

    /// The same for their sum, given those `counts`. `None` if it could overflow.
    pub fn sums(&self, values: &Packed, counted: Option<&NullBuffer>, counts: &[i64]) -> Option<Vec<i64>> {
        let Some(frame) = values.frame() else {
            return self.sums(&Packed::of_numbers(values.numbers()?, DataType::Int64), counted, counts);
        };
        frame.min.checked_mul(self.slots.len() as i64).and(frame.max.checked_mul(self.slots.len() as i64))?;
        let mut sums = with_offsets!(values.stored, |all: &[T]| {
            let offsets = all.iter().map(|&offset| wide(offset));
            match counted {
                None if self.present.len() == 1 => vec![vectorised!(offsets.fold(0, i64::wrapping_add))],
                None => self.totals(&self.slots, offsets),
                Some(counted) => self.totals(&self.only(counted.inner()), offsets),
            }
        });
        sums.iter_mut().zip(counts).for_each(|(sum, &count)| *sum = sum.wrapping_add(frame.base.wrapping_mul(count)));
        Some(sums)
    }

    fn only(&self, counted: &BooleanBuffer) -> Vec<u16> {
        let mut slots = self.slots.clone();
        (!counted).set_indices().for_each(|row| slots[row] = DISCARD);
        slots
    }

    fn totals(&self, slots: &[u16], values: impl Iterator<Item = i64>) -> Vec<i64> {
        let mut totals = [0i64; SLOTS];
        for (&slot, value) in slots.iter().zip(values) {
            totals[usize::from(slot) % SLOTS] = totals[usize::from(slot) % SLOTS].wrapping_add(value);
        }
        self.present.iter().map(|&code| totals[usize::from(code) * LANES..][..LANES].iter().sum()).collect()
    }
}
