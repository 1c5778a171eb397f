//! The count, mean and squared deviations, merged by Chan's formula, which does not cancel as a sum of squares would.

use super::{Summarizer, Value, read_float, read_number, write_number};

#[derive(Default)]
pub(crate) struct Moments {
    count: u64,
    mean: f64,
    squared_deviations: f64,
}

impl Moments {
    /// Of the whole population, or estimated from a sample. `None` if there are too few values.
    pub fn variance(bytes: &[u8], is_sample: bool) -> Option<f64> {
        let moments = Self::read(bytes)?;
        let divisor = moments.count.checked_sub(is_sample.into()).filter(|divisor| *divisor > 0)?;
        Some(moments.squared_deviations / divisor as f64)
    }

    fn read(mut bytes: &[u8]) -> Option<Self> {
        let count = read_number(&mut bytes)?.try_into().ok()?;
        Some(Self { count, mean: read_float(&mut bytes)?, squared_deviations: read_float(&mut bytes)? })
    }

    fn absorb(&mut self, other: Self) {
        if self.count == 0 {
            *self = other;
        } else if other.count > 0 {
            let (gap, share) = (other.mean - self.mean, other.count as f64 / (self.count + other.count) as f64);
            self.squared_deviations += other.squared_deviations + gap * gap * self.count as f64 * share;
            self.mean += gap * share;
            self.count += other.count;
        }
    }
}

impl Summarizer for Moments {
    fn add(&mut self, value: Value) {
        if let Value::Float(mean) = value {
            self.absorb(Self { count: 1, mean, squared_deviations: if mean.is_finite() { 0.0 } else { f64::NAN } });
        }
    }

    fn merge(&mut self, bytes: &[u8]) -> Option<()> {
        Self::read(bytes).map(|other| self.absorb(other))
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        write_number(self.count.into(), bytes);
        bytes.extend([self.mean, self.squared_deviations].into_iter().flat_map(f64::to_le_bytes));
    }

    fn weight(&self) -> usize {
        0
    }
}
