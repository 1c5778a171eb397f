//! How the memory budget is divided.

use std::sync::LazyLock;

use bytesize::ByteSize;

use crate::Config;

/// The default of a setting that bounds one part of the budget.
pub(crate) const UNSET: ByteSize = ByteSize(u64::MAX);

const DEFAULT_PERCENT_OF_MACHINE: u64 = 70;
const BYTE_CACHE_PERCENT: u64 = 4;
/// The rest stays with the decoded cache, so that no query pushes out every view.
const QUERY_PERCENT: u64 = 90;

static MACHINE_BYTES: LazyLock<u64> = LazyLock::new(|| {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.total_memory().min(system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory))
});

/// The most that each part may take. Queries and the decoded cache draw on the same bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryShares {
    pub limit_bytes: u64,
    pub byte_cache_bytes: u64,
    pub query_bytes: u64,
    pub decoded_bytes: u64,
}

impl Config {
    pub fn memory_shares(&self) -> MemoryShares {
        let [queries, decoded, bytes] = [self.query_memory, self.cache.decoded_capacity, self.cache.memory_capacity]
            .map(|size| (size != UNSET).then_some(size.0));
        let usual = self.memory_limit.map_or(*MACHINE_BYTES / 100 * DEFAULT_PERCENT_OF_MACHINE, |limit| limit.0);
        let bytes = bytes.unwrap_or(usual / 100 * BYTE_CACHE_PERCENT);
        let (limit_bytes, byte_cache_bytes) = match self.memory_limit {
            Some(limit) => (limit.0, bytes.min(limit.0 / 2)),
            // Parts that are set get all that they ask for.
            None => {
                let (queries, decoded) = (queries.unwrap_or(0), decoded.unwrap_or(0));
                let shared = queries.div_ceil(QUERY_PERCENT).saturating_mul(100).max(queries.saturating_add(decoded));
                (usual.max(shared.saturating_add(bytes)), bytes)
            }
        };
        let shared = limit_bytes - byte_cache_bytes;
        MemoryShares {
            limit_bytes,
            byte_cache_bytes,
            query_bytes: queries.unwrap_or(u64::MAX).min(shared / 100 * QUERY_PERCENT),
            decoded_bytes: decoded.unwrap_or(u64::MAX).min(shared),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(text: &str) -> [u64; 4] {
        let shares = toml::from_str::<Config>(text).unwrap().memory_shares();
        [shares.limit_bytes, shares.byte_cache_bytes, shares.query_bytes, shares.decoded_bytes]
            .map(|bytes| bytes / 1_000_000)
    }

    #[test]
    fn a_limit_bounds_every_part() {
        assert_eq!(shares("memory_limit = '1 GB'"), [1000, 40, 864, 960]);
        let parts = "query_memory = '5 GB'\n[cache]\ndecoded_capacity = '100 MB'\nmemory_capacity = '2 GB'";
        assert_eq!(shares(&format!("memory_limit = '1 GB'\n{parts}")), [1000, 500, 450, 100]);
    }

    #[test]
    fn without_a_limit_the_parts_keep_their_sizes() {
        let parts = "query_memory = '900 TB'\n[cache]\ndecoded_capacity = '1 GB'\nmemory_capacity = '2 GB'";
        assert_eq!(shares(parts)[1..], [2000, 900_000_000, 1000]);
    }
}
