//! What was decoded from files: footers, indexes and columns, within one memory capacity.

use std::any::{Any, TypeId};
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use quick_cache::sync::Cache;
use quick_cache::{DefaultHashBuilder, Lifecycle, OptionsBuilder, Weighter};
use xxhash_rust::xxh3::Xxh3Default;

use crate::CacheUsage;
use crate::pins::{Pin, Pinning, Pins};

/// The capacity changes in steps of this fraction, and is never less than one.
const STEPS: u64 = 64;

/// Eviction resists scans: a table read once does not push out the columns that every query reads.
pub struct DecodedCache {
    shared: Arc<Shared>,
    /// The kind of entry that `usage` counts.
    metered: Option<TypeId>,
    usage: CacheUsage,
    keeps_all: AtomicBool,
    pinning: Option<Pinning>,
}

struct Shared {
    entries: Cache<(TypeId, DecodedKey), Entry, ByBytes, DefaultHashBuilder, Pins>,
    pins: Pins,
    most_bytes: u64,
    /// How much of `most_bytes` it may use now.
    steps: AtomicU64,
    resizing: Mutex<()>,
    hits: AtomicU64,
    misses: AtomicU64,
}

/// A 128-bit digest of a file's identity and of the part that was decoded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct DecodedKey(u128);

#[derive(Debug, Clone, Copy)]
pub struct DecodedStatistics {
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    pub pinned_bytes: u64,
    pub hits: u64,
    pub misses: u64,
}

#[derive(Clone)]
struct Entry {
    value: Arc<dyn Any + Send + Sync>,
    bytes: u64,
    pin: Pin,
}

#[derive(Clone)]
struct ByBytes;

impl<K> Weighter<K, Entry> for ByBytes {
    fn weight(&self, _: &K, entry: &Entry) -> u64 {
        const BOOKKEEPING_BYTES: u64 = 256;
        entry.bytes + BOOKKEEPING_BYTES
    }
}

impl<K> Lifecycle<K, Entry> for Pins {
    /// Evicted entries are freed once their shard is unlocked.
    type RequestState = Vec<Arc<dyn Any + Send + Sync>>;

    fn is_pinned(&self, _: &K, entry: &Entry) -> bool {
        self.holds(&entry.pin)
    }

    fn begin_request(&self) -> Self::RequestState {
        Vec::new()
    }

    fn on_evict(&self, evicted: &mut Self::RequestState, _: K, entry: Entry) {
        evicted.push(entry.value);
    }
}

impl DecodedKey {
    /// `identity` must hold a [`FileKey`](crate::FileKey), or a key made from one.
    pub fn new(identity: impl Hash) -> Self {
        let mut hasher = Xxh3Default::new();
        identity.hash(&mut hasher);
        Self(hasher.digest128())
    }
}

impl DecodedCache {
    pub fn new(capacity_bytes: u64) -> Self {
        const TYPICAL_ENTRY_BYTES: u64 = 128 << 10;
        // An entry must fit its shard, so a small cache has only one.
        const LEAST_SHARD_BYTES: u64 = 512 << 20;
        let shards = (capacity_bytes / LEAST_SHARD_BYTES).clamp(1, 16).next_power_of_two();
        // A shard remembers half as many evicted keys, which must be a whole number at each step.
        let items = (capacity_bytes / TYPICAL_ENTRY_BYTES).max(1024).next_multiple_of(2 * STEPS * shards);
        let options = OptionsBuilder::new()
            .weight_capacity(capacity_bytes)
            .estimated_items_capacity(items as usize)
            .shards(shards as usize)
            .build()
            .expect("both capacities are set");
        let pins = Pins::default();
        let entries = Cache::with_options(options, ByBytes, DefaultHashBuilder::default(), pins.clone());
        let shared = Arc::new(Shared {
            entries,
            pins,
            most_bytes: capacity_bytes,
            steps: STEPS.into(),
            resizing: Mutex::default(),
            hits: 0.into(),
            misses: 0.into(),
        });
        Self { shared, metered: None, usage: CacheUsage::default(), keeps_all: false.into(), pinning: None }
    }

    /// The same cache, with a [`usage`](Self::usage) of its own that counts the entries of type `T`.
    pub fn metering<T: Any>(&self) -> Self {
        Self {
            shared: Arc::clone(&self.shared),
            metered: Some(TypeId::of::<T>()),
            usage: CacheUsage::default(),
            keeps_all: false.into(),
            pinning: None,
        }
    }

    /// The same cache, in which all that is found or put through the result is pinned.
    pub fn pinning(&self) -> Self {
        Self { pinning: Some(self.shared.pins.begin()), ..self.metering::<Pin>() }
    }

    /// Pins may take half of what the cache may use now.
    pub fn may_pin_more(&self) -> bool {
        self.pinning.as_ref().is_some_and(|pinning| pinning.bytes() < self.shared.entries.capacity() / 2)
    }

    /// Leaves pinned only what went through this one.
    pub fn release_earlier_pins(&self) {
        self.pinning.iter().for_each(|pinning| self.shared.pins.finish(pinning));
    }

    pub fn usage(&self) -> &CacheUsage {
        &self.usage
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.shared.most_bytes
    }

    pub fn is_off(&self) -> bool {
        self.shared.most_bytes == 0
    }

    /// Evicts down to about what `room_bytes` says, or allows the cache to grow back to that.
    pub fn keep_within(&self, room_bytes: impl Fn() -> u64) {
        let Shared { entries, pins, most_bytes, steps, resizing, .. } = &*self.shared;
        let wanted = || room_bytes().div_ceil(most_bytes.div_ceil(STEPS)).clamp(1, STEPS);
        if self.is_off() || wanted() == steps.load(Ordering::Relaxed) {
            return;
        }
        let (_turn, wanted) = (resizing.lock(), wanted());
        // The library scales its count of evicted keys by the same ratio, and rounds down. Were the ratio ever a little
        // short, the count would dwindle, and new columns could no longer displace old ones.
        let shard_bytes = entries.shard_capacity() * wanted / steps.swap(wanted, Ordering::Relaxed) + 1;
        pins.yield_to(shard_bytes * entries.num_shards() as u64);
        entries.set_capacity(shard_bytes * entries.num_shards() as u64);
    }

    pub fn get<T: Any + Send + Sync>(&self, key: DecodedKey) -> Option<Arc<T>> {
        let found = self.shared.entries.get(&(TypeId::of::<T>(), key));
        match (&self.pinning, &found) {
            (Some(pinning), found) => found.iter().for_each(|entry| pinning.take(&entry.pin, entry.bytes)),
            (None, Some(_)) => _ = self.shared.hits.fetch_add(1, Ordering::Relaxed),
            (None, None) => _ = self.shared.misses.fetch_add(1, Ordering::Relaxed),
        }
        let entry = found?;
        if self.metered == Some(TypeId::of::<T>()) {
            self.usage.note_hit(entry.bytes);
        }
        entry.value.downcast().ok()
    }

    /// After a miss, which is not counted twice.
    pub fn get_again<T: Any + Send + Sync>(&self, key: DecodedKey) -> Option<Arc<T>> {
        self.shared.entries.get(&(TypeId::of::<T>(), key))?.value.downcast().ok()
    }

    pub fn insert<T: Any + Send + Sync>(&self, key: DecodedKey, value: T, bytes: usize) -> Arc<T> {
        let (value, bytes) = (Arc::new(value), bytes as u64);
        if self.metered == Some(TypeId::of::<T>()) {
            self.usage.note_miss(bytes);
        }
        let pin = Pin::default();
        self.pinning.iter().for_each(|pinning| pinning.take(&pin, bytes));
        self.shared.entries.insert((TypeId::of::<T>(), key), Entry { value: Arc::clone(&value) as _, bytes, pin });
        value
    }

    /// Like [`insert`](Self::insert), but once a large scan has had its allowance, only for what was offered before.
    /// So a scan that runs once is spared the cost of new memory, and pushes nothing out.
    pub fn offer<T: Any + Send + Sync>(&self, key: DecodedKey, value: T, bytes: usize) -> Arc<T> {
        const ALLOWANCE_BYTES: u64 = 32 << 20;
        struct Offered;
        if self.usage.miss_bytes() < ALLOWANCE_BYTES
            || self.keeps_all.load(Ordering::Relaxed)
            || self.shared.entries.remove(&(TypeId::of::<Offered>(), key)).is_some()
        {
            return self.insert(key, value, bytes);
        }
        self.usage.note_miss(bytes as u64);
        self.insert(key, Offered, 0);
        Arc::new(value)
    }

    /// From now on it takes all that is offered.
    pub fn keep_all(&self) {
        self.keeps_all.store(true, Ordering::Relaxed);
    }

    /// `load` gives the value and its bytes. Callers that want one key wait for one load, so it must be driven on.
    pub async fn get_or_load<T: Any + Send + Sync, E>(
        &self,
        key: DecodedKey,
        load: impl Future<Output = Result<(T, usize), E>>,
    ) -> Result<Arc<T>, E> {
        let entry = |(value, bytes)| Entry { value: Arc::new(value), bytes: bytes as u64, pin: Pin::default() };
        let entry = async { load.await.map(entry) };
        let entry = self.shared.entries.get_or_insert_async(&(TypeId::of::<T>(), key), entry).await?;
        Ok(entry.value.downcast().expect("the type is part of the key"))
    }

    pub fn statistics(&self) -> DecodedStatistics {
        DecodedStatistics {
            capacity_bytes: self.shared.most_bytes,
            used_bytes: self.shared.entries.weight(),
            pinned_bytes: self.shared.pins.bytes(),
            hits: self.shared.hits.load(Ordering::Relaxed),
            misses: self.shared.misses.load(Ordering::Relaxed),
        }
    }
}

impl std::fmt::Debug for DecodedCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.statistics().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pins_outlast_other_entries_but_not_the_budget() {
        let cache = DecodedCache::new(64 << 20);
        let pin = |keys: std::ops::Range<u32>| {
            let pinning = cache.pinning();
            for key in keys.map(DecodedKey::new).take_while(|_| pinning.may_pin_more()) {
                pinning.get::<()>(key).unwrap_or_else(|| pinning.insert(key, (), 1 << 20));
            }
            pinning.release_earlier_pins();
        };
        let kept_after_a_flood = || {
            for key in (0..3000).map(|turn| DecodedKey::new(1000 + turn / 600 * 60 + turn % 60)) {
                cache.get::<()>(key).unwrap_or_else(|| cache.insert(key, (), 1 << 20));
            }
            (0..100u32).filter(|key| cache.get::<()>(DecodedKey::new(key)).is_some()).count()
        };
        pin(0..100);
        assert_eq!((kept_after_a_flood(), cache.statistics().pinned_bytes), (32, 32 << 20));
        pin(0..10);
        assert_eq!(kept_after_a_flood(), 10);
        cache.keep_within(|| 4 << 20);
        assert!(cache.statistics().used_bytes <= 5 << 20);
    }

    #[test]
    fn past_its_allowance_a_scan_leaves_only_what_was_read_before() {
        let cache = DecodedCache::new(1 << 40);
        let scan = |keeps_all: bool, keys: [u8; 2]| {
            let scan = cache.metering::<u8>();
            if keeps_all {
                scan.keep_all();
            }
            keys.map(|key| {
                scan.offer(DecodedKey::new(key), key, 200 << 20);
                cache.get::<u8>(DecodedKey::new(key)).is_some()
            })
        };
        assert_eq!(scan(false, [1, 2]), [true, false]);
        assert_eq!(scan(false, [3, 2]), [true, true]);
        assert_eq!(scan(true, [4, 5]), [true, true]);
    }
}
