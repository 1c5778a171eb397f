//! Which entries of the decoded cache may not be evicted.
//!
//! Pins are taken in rounds. The end of one releases all that it did not take again, so nothing is unpinned by name.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Default)]
pub(crate) struct Pins(Arc<Rounds>);

#[derive(Default)]
struct Rounds {
    latest: AtomicU64,
    /// The pins of this round and of earlier ones no longer hold.
    released: AtomicU64,
    /// Of the last round that finished.
    bytes: AtomicU64,
}

/// The last round that took an entry, or 0.
#[derive(Clone, Default)]
pub(crate) struct Pin(Arc<AtomicU64>);

/// A round under way.
pub(crate) struct Pinning {
    round: u64,
    bytes: AtomicU64,
}

impl Pins {
    pub fn holds(&self, pin: &Pin) -> bool {
        pin.0.load(Relaxed) > self.0.released.load(Relaxed)
    }

    pub fn begin(&self) -> Pinning {
        Pinning { round: self.0.latest.fetch_add(1, Relaxed) + 1, bytes: 0.into() }
    }

    pub fn finish(&self, pinning: &Pinning) {
        let still_holds = self.0.released.fetch_max(pinning.round - 1, Relaxed) < pinning.round;
        self.0.bytes.store(if still_holds { pinning.bytes() } else { 0 }, Relaxed);
    }

    /// Releases all, until the next round, if they would take over three quarters of that capacity.
    pub fn yield_to(&self, capacity_bytes: u64) {
        if self.bytes() > capacity_bytes / 4 * 3 {
            self.0.released.fetch_max(self.0.latest.load(Relaxed), Relaxed);
            self.0.bytes.store(0, Relaxed);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.0.bytes.load(Relaxed)
    }
}

impl Pinning {
    pub fn take(&self, pin: &Pin, bytes: u64) {
        pin.0.store(self.round, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}
