//! The caches as one scan sees them, counting the bytes that they served.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use hydrofoil_cache::{CacheUsage, DecodedCache, FileKey};
use hydrofoil_catalog::FileAccess;
use hydrofoil_conf::Result;
use serde::{Deserialize, Serialize};

use super::packed::Packed;

/// Enough that a scan without a cache still reads each footer once, and not once for each morsel.
const SCRATCH_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub(super) struct MeteredFiles {
    pub files: Arc<dyn FileAccess>,
    pub usage: CacheUsage,
}

/// Bytes of decoded columns, and of the files that the rest were decoded from.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct CacheReport {
    pub decoded_hit_bytes: u64,
    pub decoded_miss_bytes: u64,
    pub cache_hit_bytes: u64,
    pub cache_miss_bytes: u64,
}

impl MeteredFiles {
    pub fn new(files: Arc<dyn FileAccess>) -> Arc<Self> {
        Arc::new(Self { files, usage: CacheUsage::default() })
    }

    /// Where `shared` is off, or may not hold these files, the scan gets one that ends with it.
    pub fn decoded_cache(&self, shared: &DecodedCache) -> Arc<DecodedCache> {
        let scratch = (!self.files.may_be_cached() || shared.is_off()).then(|| DecodedCache::new(SCRATCH_BYTES));
        Arc::new(scratch.as_ref().unwrap_or(shared).metering::<Vec<Packed>>())
    }
}

#[async_trait]
impl FileAccess for MeteredFiles {
    async fn read(&self, file: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.files.read_metered(file, ranges, &self.usage).await
    }

    async fn size(&self, file: &FileKey) -> Result<u64> {
        self.files.size(file).await
    }
}

impl CacheReport {
    pub(super) fn new(decoded: &CacheUsage, files: &CacheUsage) -> Self {
        Self {
            decoded_hit_bytes: decoded.hit_bytes(),
            decoded_miss_bytes: decoded.miss_bytes(),
            cache_hit_bytes: files.hit_bytes(),
            cache_miss_bytes: files.miss_bytes(),
        }
    }

    pub(crate) fn counters(&self) -> [(&'static str, u64); 4] {
        [
            ("decoded_hit_bytes", self.decoded_hit_bytes),
            ("decoded_miss_bytes", self.decoded_miss_bytes),
            ("cache_hit_bytes", self.cache_hit_bytes),
            ("cache_miss_bytes", self.cache_miss_bytes),
        ]
    }
}

impl std::ops::AddAssign for CacheReport {
    fn add_assign(&mut self, more: Self) {
        self.decoded_hit_bytes += more.decoded_hit_bytes;
        self.decoded_miss_bytes += more.decoded_miss_bytes;
        self.cache_hit_bytes += more.cache_hit_bytes;
        self.cache_miss_bytes += more.cache_miss_bytes;
    }
}
