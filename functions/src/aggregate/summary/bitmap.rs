//! The union of BITMAP values.

use roaring::RoaringTreemap;

use super::{Summarizer, Value};
use crate::sets::{read_bitmap, single_value, write_bitmap};

#[derive(Default)]
pub(super) struct Bitmap {
    values: RoaringTreemap,
    /// Its size when that was last measured, and the bytes merged since.
    measured_bytes: usize,
    merged_bytes: usize,
}

impl Summarizer for Bitmap {
    fn add(&mut self, _: Value) {
        unreachable!("a bitmap is only ever merged, and its function refuses other steps")
    }

    fn merge(&mut self, bytes: &[u8]) -> Option<()> {
        match single_value(bytes) {
            Some(value) => _ = self.values.insert(value),
            None => self.values |= read_bitmap(bytes)?,
        }
        self.merged_bytes += bytes.len();
        if self.merged_bytes > self.measured_bytes {
            (self.measured_bytes, self.merged_bytes) = (self.values.serialized_size(), 0);
        }
        Some(())
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        write_bitmap(&self.values, bytes);
    }

    fn weight(&self) -> usize {
        self.measured_bytes + self.merged_bytes
    }
}
