//! Bytes of remote files, as aligned blocks in memory and on disk.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use foyer::{
    BlockEngineConfig, DeviceBuilder, FsDeviceBuilder, HybridCache, HybridCacheBuilder, HybridCachePolicy,
    S3FifoConfig, Source,
};
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_conf::{Config, Error, Result};
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore};

use crate::{CacheUsage, FileKey, FileTag};

const KIB: u64 = 1024;
const MIB: u64 = 1024 * KIB;
const SMALLEST_DISK_BYTES: u64 = 128 * KIB;
const LARGEST_REQUEST_BYTES: u64 = 8 * MIB;
const WRITE_BUFFER_BYTES: u64 = 32 * MIB;
const CONCURRENT_READS: usize = 8;
const DISK_FOLDER_PREFIX: &str = "hydrofoil-blocks-";

#[derive(Default)]
pub struct ByteCache {
    /// `None` if it is off.
    blocks: Option<HybridCache<Vec<u8>, Bytes>>,
    block_bytes: u64,
    /// Totals of what was handed to the disk tier, and of what it is known to have written.
    queued_bytes: AtomicU64,
    flushed_bytes: AtomicU64,
    unflushed_limit_bytes: u64,
    memory_hits: AtomicU64,
    disk_hits: AtomicU64,
    misses: AtomicU64,
}

/// Hits and misses count blocks, since the cache was opened.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ByteCacheStatistics {
    pub memory_hits: u64,
    pub disk_hits: u64,
    pub misses: u64,
    pub memory_bytes: u64,
}

impl ByteCache {
    /// Recovers the blocks that an earlier process wrote to disk, skipping damaged ones.
    pub async fn open(config: &Config) -> Result<Arc<Self>> {
        let memory_bytes = config.memory_shares().byte_cache_bytes;
        let disk_bytes = config.cache.disk_capacity.as_u64();
        if (1..SMALLEST_DISK_BYTES).contains(&disk_bytes) {
            return Err(Error::invalid(format!(
                "cache.disk_capacity is {disk_bytes} bytes; use at least 128KiB, or 0 to turn the disk cache off"
            )));
        }
        let directory = config.cache_dir();
        let refuse = |cause: &dyn std::fmt::Display| {
            let directory = directory.display();
            Error::external(format!("cannot open the disk cache in {directory}: {cause}; check cache.disk_dir"))
        };
        // The disk is reclaimed a region at a time, so it needs several regions of several blocks each.
        // Each region is also an open file, which limits their number.
        let region_bytes = power_of_two_within(disk_bytes / 8, 16 * KIB, (disk_bytes / 64).max(16 * MIB));
        let block_bytes = if disk_bytes > 0 { disk_bytes } else { memory_bytes } / 32;
        let weight = |key: &Vec<u8>, block: &Bytes| key.len() + block.len();
        let mut builder = HybridCacheBuilder::new()
            // Writing on eviction would lose the hottest blocks in a crash.
            .with_policy(HybridCachePolicy::WriteOnInsertion)
            .with_flush_on_close(false)
            .memory(memory_bytes as usize)
            .with_shards((memory_bytes / (16 * MIB)).clamp(1, 8) as usize)
            .with_eviction_config(S3FifoConfig::default())
            .with_weighter(weight)
            .with_filter(move |key: &Vec<u8>, block: &Bytes| weight(key, block) as u64 <= memory_bytes)
            .storage();
        if disk_bytes > 0 {
            let folder = prepare_disk_folder(&directory, disk_bytes).map_err(|error| refuse(&error))?;
            let device = FsDeviceBuilder::new(folder).with_capacity(disk_bytes as usize).build();
            let engine = BlockEngineConfig::new(device.map_err(|error| refuse(&error))?)
                .with_block_size(region_bytes as usize)
                .with_buffer_pool_size(WRITE_BUFFER_BYTES as usize)
                .with_submit_queue_size_threshold(WRITE_BUFFER_BYTES as usize);
            builder = builder.with_engine_config(engine);
        }
        Ok(Arc::new(Self {
            blocks: Some(builder.build().await.map_err(|error| refuse(&error))?),
            block_bytes: power_of_two_within(block_bytes, 4 * KIB, 256 * KIB),
            unflushed_limit_bytes: (region_bytes / 2).min(WRITE_BUFFER_BYTES / 4),
            ..Self::default()
        }))
    }

    /// Reads as any other does, in merged parallel ranges, but keeps nothing.
    pub fn off() -> Arc<Self> {
        Arc::new(Self { block_bytes: 64 * KIB, ..Self::default() })
    }

    pub fn is_off(&self) -> bool {
        self.blocks.is_none()
    }

    /// Finishes the pending disk writes.
    pub async fn close(&self) {
        if let Some(blocks) = &self.blocks
            && let Err(error) = blocks.close().await
        {
            tracing::warn!(%error, "the disk cache did not close cleanly");
        }
    }

    pub fn statistics(&self) -> ByteCacheStatistics {
        ByteCacheStatistics {
            memory_hits: self.memory_hits.load(Relaxed),
            disk_hits: self.disk_hits.load(Relaxed),
            misses: self.misses.load(Relaxed),
            memory_bytes: self.blocks.as_ref().map_or(0, |blocks| blocks.memory().usage() as u64),
        }
    }

    /// One buffer for each range. Fails with `Precondition` if `store` holds other content than `file` names.
    pub async fn read(
        &self,
        store: &dyn ObjectStore,
        file: &FileKey,
        ranges: &[Range<u64>],
        usage: &CacheUsage,
    ) -> object_store::Result<Vec<Bytes>> {
        if let Some(range) = ranges.iter().find(|range| range.start > range.end || range.end > file.size) {
            let source = format!("bytes {range:?} lie outside its {} bytes", file.size).into();
            return Err(object_store::Error::Generic { store: "cache", source });
        }
        let wanted: BTreeSet<u64> = ranges.iter().flat_map(|range| self.blocks_of(range)).collect();
        let mut lookups = stream::iter(wanted)
            .map(|block| async move { (block, self.look_up(file, block).await) })
            .buffered(CONCURRENT_READS);
        let mut found = BTreeMap::new();
        let mut missing: Vec<Range<u64>> = Vec::new();
        let longest_run = LARGEST_REQUEST_BYTES / self.block_bytes;
        while let Some((block, bytes)) = lookups.next().await {
            match (bytes, missing.last_mut()) {
                (Some(bytes), _) => drop(found.insert(block, bytes)),
                (None, Some(run)) if run.end == block && run.end - run.start < longest_run => run.end += 1,
                (None, _) => missing.push(block..block + 1),
            }
        }
        usage.note_hit(found.values().map(|bytes| bytes.len() as u64).sum());
        let mut fetches =
            stream::iter(missing).map(|run| self.fetch(store, file, run)).buffer_unordered(CONCURRENT_READS);
        while let Some(blocks) = fetches.try_next().await? {
            usage.note_miss(blocks.iter().map(|(_, bytes)| bytes.len() as u64).sum());
            found.extend(blocks);
        }
        Ok(ranges.iter().map(|range| self.assemble(&found, range)).collect())
    }

    /// For a file that has just been written, so that its first reader need not fetch it.
    pub async fn keep(&self, file: &FileKey, content: &[u8]) {
        if !self.is_off() {
            for (block, chunk) in (0..).zip(content.chunks(self.block_bytes as usize)) {
                self.insert(self.key(file, block), Bytes::copy_from_slice(chunk)).await;
            }
        }
    }

    async fn look_up(&self, file: &FileKey, block: u64) -> Option<Bytes> {
        let entry = self.blocks.as_ref()?.get(&self.key(file, block)).await.unwrap_or_else(|error| {
            tracing::warn!(%file, %error, "the disk cache failed; reading from the store");
            None
        });
        let counter = match entry.as_ref().map(|entry| entry.source()) {
            Some(Source::Memory) => &self.memory_hits,
            Some(Source::Disk | Source::Outer) => &self.disk_hits,
            None => &self.misses,
        };
        counter.fetch_add(1, Relaxed);
        entry.map(|entry| entry.value().clone())
    }

    async fn fetch(
        &self,
        store: &dyn ObjectStore,
        file: &FileKey,
        run: Range<u64>,
    ) -> object_store::Result<Vec<(u64, Bytes)>> {
        let range = run.start * self.block_bytes..file.size.min(run.end.saturating_mul(self.block_bytes));
        let if_match = match &file.tag {
            FileTag::ETag(tag) => Some(tag.to_string()),
            FileTag::Immutable(_) | FileTag::Unique(_) | FileTag::Prefix(_) => None,
        };
        let options = GetOptions { if_match, range: Some(range.clone().into()), ..GetOptions::default() };
        let response = store.get_opts(&Path::parse(&*file.path)?, options).await?;
        let size = response.meta.size;
        let bytes = response.bytes().await?;
        if size != file.size || bytes.len() as u64 != range.end - range.start {
            let source = format!("it has {size} bytes, not {}", file.size).into();
            return Err(object_store::Error::Precondition { path: file.path.to_string(), source });
        }
        let mut blocks = Vec::new();
        for (block, chunk) in run.zip(bytes.chunks(self.block_bytes as usize)) {
            // A slice would keep the whole response alive, beyond what the cache is charged for.
            let bytes = Bytes::copy_from_slice(chunk);
            self.insert(self.key(file, block), bytes.clone()).await;
            blocks.push((block, bytes));
        }
        Ok(blocks)
    }

    /// The disk tier drops writes that overflow its buffer, so a fast download waits for it now and then.
    async fn insert(&self, key: Vec<u8>, block: Bytes) {
        let Some(blocks) = &self.blocks else { return };
        loop {
            let queued = self.queued_bytes.load(Relaxed);
            if queued < self.flushed_bytes.load(Relaxed) + self.unflushed_limit_bytes {
                break;
            }
            blocks.storage().wait().await;
            self.flushed_bytes.fetch_max(queued, Relaxed);
        }
        let length = block.len() as u64;
        blocks.insert(key, block);
        self.queued_bytes.fetch_add(length, Relaxed);
    }

    fn assemble(&self, blocks: &BTreeMap<u64, Bytes>, range: &Range<u64>) -> Bytes {
        let slice = |(block, bytes): (&u64, &Bytes)| {
            let offset = block * self.block_bytes;
            bytes.slice(range.start.saturating_sub(offset) as usize..bytes.len().min((range.end - offset) as usize))
        };
        match blocks.range(self.blocks_of(range)).map(slice).collect::<Vec<_>>().as_slice() {
            [only] => only.clone(),
            parts => parts.concat().into(),
        }
    }

    fn blocks_of(&self, range: &Range<u64>) -> Range<u64> {
        if range.is_empty() { 0..0 } else { range.start / self.block_bytes..range.end.div_ceil(self.block_bytes) }
    }

    fn key(&self, file: &FileKey, block: u64) -> Vec<u8> {
        let FileKey {
            scope,
            store,
            path,
            size,
            tag: FileTag::ETag(tag) | FileTag::Immutable(tag) | FileTag::Unique(tag) | FileTag::Prefix(tag),
        } = file;
        format!("{scope}\0{store}\0{path}\0{size}\0{tag}\0{}\0{block}", self.block_bytes).into_bytes()
    }
}

impl std::fmt::Debug for ByteCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ByteCache").field(&self.statistics()).finish()
    }
}

fn power_of_two_within(value: u64, low: u64, high: u64) -> u64 {
    1 << value.clamp(low, high).ilog2()
}

/// The layout follows from the capacity, so the blocks left by another capacity are removed.
fn prepare_disk_folder(directory: &std::path::Path, capacity_bytes: u64) -> std::io::Result<std::path::PathBuf> {
    let folder = directory.join(format!("{DISK_FOLDER_PREFIX}{capacity_bytes}"));
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    for entry in std::fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(DISK_FOLDER_PREFIX) && entry.path() != folder {
            std::fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(folder)
}

#[cfg(test)]
mod tests;
