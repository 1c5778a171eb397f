//! The rows of a batch that are still wanted.

use std::cell::OnceCell;

use datafusion::arrow::array::UInt32Array;
use datafusion::arrow::buffer::BooleanBuffer;
use hydrofoil_conf::Result;

use super::packed::Packed;
use super::runs::Runs;
use crate::loops::{rows_where, set_rows};

pub(super) enum Selection {
    All(usize),
    Mask(BooleanBuffer),
    Rows(UInt32Array),
}

impl Selection {
    pub fn of(mask: BooleanBuffer) -> Self {
        if mask.has_false() { Self::Mask(mask) } else { Self::All(mask.len()) }
    }

    pub fn listing(mask: &BooleanBuffer) -> Self {
        Self::Rows(set_rows(mask).into())
    }

    /// For a test that costs enough to be spared the other rows.
    pub fn listed_if_sparse(self) -> Self {
        const SPARSE_BELOW_ONE_IN: usize = 4;
        match &self {
            Self::Mask(mask) if self.count() * SPARSE_BELOW_ONE_IN < mask.len() => Self::listing(mask),
            _ => self,
        }
    }

    pub fn count(&self) -> usize {
        match self {
            Self::All(rows) => *rows,
            Self::Mask(mask) => mask.count_set_bits(),
            Self::Rows(rows) => rows.len(),
        }
    }

    /// `passed` is for the whole batch.
    pub fn and(self, passed: &BooleanBuffer) -> Self {
        match self {
            Self::All(_) => Self::of(passed.clone()),
            Self::Mask(mask) => Self::Mask(&mask & passed),
            Self::Rows(_) => self.retain(|row| passed.value(row)),
        }
    }

    #[inline(always)]
    pub fn retain(self, passes: impl Fn(usize) -> bool) -> Self {
        let rows = match self {
            Self::All(count) => match rows_where(0..count as u32, passes) {
                rows if rows.len() == count => return self,
                rows => return Self::Rows(rows.into()),
            },
            Self::Mask(mask) => set_rows(&mask).into(),
            Self::Rows(rows) => rows.into_parts().1,
        };
        Self::Rows(rows_where(rows.iter().copied(), passes).into())
    }

    pub fn apply(&self, columns: Vec<Packed>) -> Result<Vec<Packed>> {
        // Below this, taking rows by position beats copying runs of them.
        const LEAST_MEAN_RUN_ROWS: usize = 8;
        match self {
            _ if columns.is_empty() => Ok(columns),
            Self::All(_) => Ok(columns),
            Self::Rows(rows) => columns.iter().map(|column| column.take(rows)).collect(),
            Self::Mask(mask) if (mask.len() - self.count()) * LEAST_MEAN_RUN_ROWS <= mask.len() => {
                let (runs, listed) = (Runs::of(mask), OnceCell::new());
                let keep = |column: &Packed| match runs.copy(&column.stored) {
                    Some(stored) => Ok(column.with_stored(stored)),
                    None => column.take(listed.get_or_init(|| set_rows(mask).into())),
                };
                columns.iter().map(keep).collect()
            }
            Self::Mask(mask) => Self::listing(mask).apply(columns),
        }
    }
}
