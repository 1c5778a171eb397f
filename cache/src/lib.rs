//! Caches of file bytes (memory and disk) and of what was decoded from them (memory).
//!
//! Every key holds a file's identity, so no entry goes stale and nothing is ever invalidated.
//! It knows nothing of tables or plans.

mod byte_cache;
mod decoded;
mod file_key;
mod pins;
mod usage;

pub use byte_cache::{ByteCache, ByteCacheStatistics};
pub use decoded::{DecodedCache, DecodedKey, DecodedStatistics};
pub use file_key::{FileKey, FileTag};
pub use usage::CacheUsage;
