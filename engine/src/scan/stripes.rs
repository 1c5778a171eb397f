//! Divides the values of an integer key among workers, in stripes of equal width.
//!
//! Scans that are divided by the same stripes can be joined and grouped on that key where they are read. A row's own
//! value decides its worker, so bounds only spare work.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanBufferBuilder};
use datafusion::arrow::buffer::BooleanBuffer;
use hydrofoil_catalog::{ColumnBounds, Datum, Spot};
use hydrofoil_conf::Result;
use serde::{Deserialize, Serialize};

use super::packed::Packed;
use crate::loops::mask_where;
use crate::operators::Key;

const OWNER_OF_NULL: usize = 0;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Stripes {
    /// The bits of a value that lie within its stripe.
    shift: u32,
    /// Positions among the workers. The list repeats, and its length is a power of two.
    owners: Arc<[u32]>,
}

/// One worker's stripes of one of a table's columns.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct OwnStripes {
    pub stripes: Stripes,
    pub worker: usize,
    pub column: usize,
    /// Otherwise a row group goes whole to the worker of its least value, so that only one has to decode it.
    pub is_by_row: bool,
}

impl Stripes {
    /// By rendezvous hashing, but no worker gets more than its share of a block of neighbouring stripes.
    pub(super) fn new(shift: u32, workers: &[u64]) -> Self {
        let block = (4 * workers.len()).next_power_of_two().max(64);
        let mut owners = vec![u32::MAX; block.max(256)];
        for (number, owners) in owners.chunks_mut(block).enumerate() {
            let mut bids = Vec::from_iter((0..block).flat_map(|at| (0..workers.len()).map(move |worker| (at, worker))));
            bids.sort_by_cached_key(|(at, worker)| Spot((number * block + at) as u64).rank(workers[*worker]));
            let mut room = vec![block.div_ceil(workers.len()); workers.len()];
            for (at, worker) in bids {
                if owners[at] == u32::MAX && room[worker] > 0 {
                    (owners[at], room[worker]) = (worker as u32, room[worker] - 1);
                }
            }
        }
        Self { shift, owners: owners.into() }
    }

    pub(super) fn shift(&self) -> u32 {
        self.shift
    }

    #[inline(always)]
    fn owner(&self, value: i64) -> usize {
        self.owners[(value >> self.shift) as usize & (self.owners.len() - 1)] as usize
    }

    /// One for each stripe that has values from `min` to `max`, but for repeats of the whole list.
    pub(super) fn owners_between(&self, (min, max): (i64, i64)) -> impl Iterator<Item = usize> {
        (min >> self.shift..=max >> self.shift).take(self.owners.len()).map(|stripe| self.owner(stripe << self.shift))
    }

    /// Whether `worker` may have any of some rows.
    pub(super) fn may_reach(&self, worker: usize, bounds: &ColumnBounds) -> bool {
        let has_values = range_of(bounds).is_none_or(|range| self.owners_between(range).any(|owner| owner == worker));
        has_values && !bounds.only_nulls || !bounds.no_nulls && worker == OWNER_OF_NULL
    }

    /// A bit for each of `values`, which are integers or dates.
    pub fn rows_of(&self, worker: usize, values: &ArrayRef) -> BooleanBuffer {
        let key = Key::of(values);
        let own = mask_where(key.words().unwrap_or_default(), |value| self.owner(value) == worker);
        match &key.nulls {
            None => own,
            Some(nulls) if worker == OWNER_OF_NULL => &own | &!nulls.inner(),
            Some(nulls) => &own & nulls.inner(),
        }
    }
}

impl OwnStripes {
    /// Whether to read a row group of a split.
    pub(super) fn takes(&self, group: &ColumnBounds, split: &ColumnBounds) -> bool {
        if self.is_by_row { self.stripes.may_reach(self.worker, group) } else { self.has_least(group, split) }
    }

    /// True on just one of the workers that have the split.
    pub(super) fn has_least(&self, group: &ColumnBounds, split: &ColumnBounds) -> bool {
        // The split was sent only to the workers that its own bounds reach.
        let least = match (range_of(group), range_of(split)) {
            (Some((least, _)), Some((min, max))) => Some(least.clamp(min, max)),
            (group, split) => group.or(split).map(|range| range.0),
        };
        least.map_or(OWNER_OF_NULL, |least| self.stripes.owner(least)) == self.worker
    }

    /// Of a row group that it takes.
    pub(super) fn takes_all(&self, group: &ColumnBounds) -> bool {
        !self.is_by_row
            || (group.no_nulls || self.worker == OWNER_OF_NULL) && range_of(group).is_some_and(|it| self.owns(it))
    }

    fn owns(&self, range: (i64, i64)) -> bool {
        self.stripes.owners_between(range).all(|owner| owner == self.worker)
    }

    /// A bit for each row of a column.
    pub(super) fn rows(&self, arrays: impl IntoIterator<Item = Packed>) -> Result<BooleanBuffer> {
        let mut own = BooleanBufferBuilder::new(0);
        for array in arrays {
            match array.frame().filter(|_| array.stored.nulls().is_none()).map(|frame| (frame.min, frame.max)) {
                Some((min, max)) if min >> self.stripes.shift == max >> self.stripes.shift => {
                    own.append_n(array.stored.len(), self.owns((min, max)));
                }
                _ => own.append_buffer(&self.stripes.rows_of(self.worker, &array.unpack()?)),
            }
        }
        Ok(own.finish())
    }
}

pub(super) fn range_of(bounds: &ColumnBounds) -> Option<(i64, i64)> {
    let (Some(Datum::Int(min)), Some(Datum::Int(max))) = (&bounds.min, &bounds.max) else { return None };
    Some(((*min).try_into().ok()?, (*max).try_into().ok()?)).filter(|(min, max)| min <= max && !bounds.only_nulls)
}

#[cfg(test)]
mod tests {
    use super::Stripes;

    #[test]
    fn shares_are_even_and_a_new_worker_moves_little_more_than_its_own() {
        let (mut moved, rounds) = (0, 50);
        for first in (0..rounds).map(|round| 10 * round) {
            let workers = [first, first + 1, first + 2, first + 3];
            let (three, four) = (Stripes::new(4, &workers[..3]), Stripes::new(4, &workers));
            for worker in 0..4 {
                assert_eq!(four.owners_between((-1024, -1)).filter(|owner| *owner == worker).count(), 16);
            }
            moved += three.owners.iter().zip(&*four.owners).filter(|(before, after)| before != after).count() as u64;
        }
        assert!((25..30).contains(&(100 * moved / (256 * rounds))), "{moved}");
    }
}
