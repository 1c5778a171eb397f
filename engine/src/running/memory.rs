//! The one memory budget. Queries reserve from it, and the decoded cache has whatever they leave.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use bytesize::ByteSize;
use datafusion::common::{Result, resources_datafusion_err};
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use hydrofoil_cache::DecodedCache;
use hydrofoil_conf::{Config, MemoryShares};

#[derive(Debug)]
pub struct MemoryBudget {
    shares: MemoryShares,
    pub(crate) cache: Arc<DecodedCache>,
    reserved_bytes: AtomicUsize,
    /// Held by the process, but by no cache or reservation: table metadata, batches in flight, the allocator's gaps.
    untracked_bytes: AtomicU64,
}

impl MemoryBudget {
    pub(crate) fn new(config: &Config) -> Arc<Self> {
        let shares = config.memory_shares();
        let cache = Arc::new(DecodedCache::new(shares.decoded_bytes));
        Arc::new(Self { shares, cache, reserved_bytes: 0.into(), untracked_bytes: 0.into() })
    }

    pub fn limit_bytes(&self) -> u64 {
        self.shares.limit_bytes
    }

    /// Unless `is_exact`, the size may include freed pages that the allocator keeps.
    pub fn note_resident_size(&self, bytes: u64, is_exact: bool) {
        let tracked = self.reserved() as u64 + self.cache.statistics().used_bytes + self.shares.byte_cache_bytes;
        match bytes.saturating_sub(tracked) {
            untracked if is_exact => self.untracked_bytes.store(untracked, Relaxed),
            at_most => _ = self.untracked_bytes.fetch_min(at_most, Relaxed),
        }
        self.fit_cache();
    }

    pub(super) fn is_scarce(&self) -> bool {
        self.reserved() > self.query_bytes() / 2
    }

    pub(crate) fn query_bytes(&self) -> usize {
        self.shares.query_bytes as usize
    }

    fn fit_cache(&self) {
        self.cache.keep_within(|| {
            let taken = self.shares.byte_cache_bytes + self.reserved() as u64 + self.untracked_bytes.load(Relaxed);
            self.shares.limit_bytes.saturating_sub(taken)
        });
    }
}

impl MemoryPool for MemoryBudget {
    fn name(&self) -> &str {
        "memory budget"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.reserved_bytes.fetch_add(bytes, Relaxed);
        self.fit_cache();
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.reserved_bytes.fetch_sub(bytes, Relaxed);
        self.fit_cache();
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let (consumer, all) = (reservation.consumer(), self.query_bytes());
        // What can spill leaves room for what cannot, and for those that are only starting. A sort takes up to half as
        // much again while it spills.
        let is_greedy = consumer.can_spill() && reservation.size() > all / 16;
        let limit = if is_greedy { all / 8 * 5 } else { all };
        let grown = |reserved: usize| reserved.checked_add(bytes).filter(|total| *total <= limit);
        self.reserved_bytes.fetch_update(Relaxed, Relaxed, grown).map_err(|reserved| {
            let [bytes, reserved, all] = [bytes, reserved, all].map(|bytes| ByteSize(bytes as u64));
            resources_datafusion_err!("{} needs {bytes} more, and queries hold {reserved} of {all}", consumer.name())
        })?;
        self.fit_cache();
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.reserved_bytes.load(Relaxed)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.query_bytes())
    }
}

impl fmt::Display for MemoryBudget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::memory_pool::MemoryConsumer;
    use hydrofoil_cache::DecodedKey;

    use super::*;

    const MIB: usize = 1 << 20;

    fn budget() -> (Arc<MemoryBudget>, Arc<dyn MemoryPool>) {
        let memory = MemoryBudget::new(&Config { memory_limit: Some(ByteSize::mib(100)), ..Config::default() });
        (Arc::clone(&memory), memory)
    }

    #[test]
    fn the_cache_gives_way_and_grows_back() {
        let (memory, pool) = budget();
        let cached_mib = || memory.cache.statistics().used_bytes as usize / MIB;
        let fill = || (0..200).for_each(|key| _ = memory.cache.insert(DecodedKey::new(key), (), MIB));
        fill();
        assert!((90..=100).contains(&cached_mib()));
        let query = MemoryConsumer::new("test").register(&pool);
        query.try_grow(70 * MIB).unwrap();
        assert!((20..=30).contains(&cached_mib()));
        drop(query);
        fill();
        assert!((90..=100).contains(&cached_mib()));
        memory.note_resident_size(150 << 20, false);
        assert!((90..=100).contains(&cached_mib()));
        memory.note_resident_size(150 << 20, true);
        assert!((35..=50).contains(&cached_mib()));
    }

    #[test]
    fn what_can_spill_leaves_room_for_what_cannot() {
        let (_, pool) = budget();
        let consumer = |can_spill| MemoryConsumer::new("test").with_can_spill(can_spill).register(&pool);
        let (first_sort, second_sort, window) = (consumer(true), consumer(true), consumer(false));
        while first_sort.try_grow(MIB).is_ok() {}
        assert!(second_sort.try_grow(MIB).is_ok() && window.try_grow(25 * MIB).is_ok());
        assert!(window.try_grow(25 * MIB).is_err());
    }
}
