//! How much of one scan a cache served.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug, Default)]
pub struct CacheUsage {
    hit_bytes: AtomicU64,
    miss_bytes: AtomicU64,
}

impl CacheUsage {
    pub fn note_hit(&self, bytes: u64) {
        self.hit_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn note_miss(&self, bytes: u64) {
        self.miss_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn hit_bytes(&self) -> u64 {
        self.hit_bytes.load(Relaxed)
    }

    pub fn miss_bytes(&self) -> u64 {
        self.miss_bytes.load(Relaxed)
    }
}
