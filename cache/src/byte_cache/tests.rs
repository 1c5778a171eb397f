use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};

use super::*;

async fn open(folder: &tempfile::TempDir, memory_bytes: u64, disk_bytes: u64) -> Arc<ByteCache> {
    let mut config = Config { data_dir: folder.path().into(), ..Config::default() };
    (config.cache.memory_capacity.0, config.cache.disk_capacity.0) = (memory_bytes, disk_bytes);
    ByteCache::open(&config).await.unwrap()
}

/// No two blocks of the content are equal.
async fn put(store: &dyn ObjectStore, size: u64, seed: u64) -> (FileKey, Bytes) {
    let content: Bytes = (0..size).map(|offset| (offset % 251 + seed) as u8).collect();
    let etag = store.put(&Path::from("t/a"), content.clone().into()).await.unwrap().e_tag.unwrap();
    let tag = FileTag::ETag(etag.into());
    (FileKey { scope: "keys".into(), store: "s3://lake".into(), path: "t/a".into(), size, tag }, content)
}

async fn read_all(cache: &ByteCache, store: &dyn ObjectStore, file: &FileKey) -> object_store::Result<Bytes> {
    Ok(cache.read(store, file, std::slice::from_ref(&(0..file.size)), &CacheUsage::default()).await?.remove(0))
}

#[tokio::test]
async fn ranges_are_exact_and_capacities_kept_however_small() {
    let store = InMemory::new();
    let (file, content) = put(&store, 3 * MIB + 5, 0).await;
    let ranges = [5..5, 0..1, 4095..4097, MIB - 1..2 * MIB + 1, file.size - 8..file.size, 0..file.size];
    for (memory_bytes, disk_bytes) in [(0, 0), (100, 0), (64 * KIB, 0), (0, 128 * KIB), (MIB, MIB), (MIB, 64 * MIB)] {
        let folder = tempfile::tempdir().unwrap();
        let cache = open(&folder, memory_bytes, disk_bytes).await;
        for _ in 0..2 {
            for (range, bytes) in
                ranges.iter().zip(cache.read(&store, &file, &ranges, &CacheUsage::default()).await.unwrap())
            {
                assert!(bytes == content[range.start as usize..range.end as usize], "{range:?}");
            }
        }
        assert!(cache.read(&store, &file, &[0..1, 0..file.size + 1], &CacheUsage::default()).await.is_err());
        assert!(cache.statistics().memory_bytes <= memory_bytes, "{cache:?} within {memory_bytes}");
        cache.close().await;
        let regions = std::fs::read_dir(folder.path().join(format!("cache/{DISK_FOLDER_PREFIX}{disk_bytes}")));
        let sizes = regions.into_iter().flatten().map(|region| region.unwrap().metadata().unwrap().len());
        assert!(sizes.sum::<u64>() <= disk_bytes);
    }
}

#[tokio::test]
async fn a_download_larger_than_the_write_buffer_survives_a_restart() {
    let (folder, store) = (tempfile::tempdir().unwrap(), InMemory::new());
    let (file, content) = put(&store, WRITE_BUFFER_BYTES + 8 * MIB, 0).await;
    let cache = open(&folder, MIB, 128 * MIB).await;
    read_all(&cache, &store, &file).await.unwrap();
    cache.close().await;

    let cache = open(&folder, 128 * MIB, 128 * MIB).await;
    for _ in 0..2 {
        assert!(read_all(&cache, &InMemory::new(), &file).await.unwrap() == content);
    }
    let ByteCacheStatistics { memory_hits, disk_hits, misses, .. } = cache.statistics();
    assert_eq!((memory_hits, disk_hits, misses), (160, 160, 0));
    cache.close().await;
}

#[tokio::test]
async fn many_downloads_at_once_survive_a_restart() {
    let (folder, store) = (tempfile::tempdir().unwrap(), InMemory::new());
    let (file, _) = put(&store, 256 * KIB, 0).await;
    let files: Vec<_> = (0..400).map(|copy| FileKey { scope: copy.to_string().into(), ..file.clone() }).collect();
    let cache = open(&folder, MIB, 512 * MIB).await;
    futures::future::try_join_all(files.iter().map(|file| read_all(&cache, &store, file))).await.unwrap();
    cache.close().await;

    let cache = open(&folder, MIB, 512 * MIB).await;
    for file in &files {
        read_all(&cache, &store, file).await.unwrap();
    }
    assert_eq!(cache.statistics().misses, 0);
    cache.close().await;
}

#[tokio::test]
async fn flushed_blocks_survive_a_crash() {
    let (folder, store) = (tempfile::tempdir().unwrap(), InMemory::new());
    let (file, content) = put(&store, MIB, 0).await;
    let never_closed = open(&folder, 8 * MIB, 64 * MIB).await;
    read_all(&never_closed, &store, &file).await.unwrap();
    never_closed.blocks.as_ref().unwrap().storage().wait().await;
    let recovered = open(&folder, 8 * MIB, 64 * MIB).await;
    assert!(read_all(&recovered, &InMemory::new(), &file).await.unwrap() == content);
}

#[tokio::test]
async fn other_content_and_other_readers_never_share_blocks() {
    let (folder, store) = (tempfile::tempdir().unwrap(), InMemory::new());
    let cache = open(&folder, 64 * MIB, 0).await;
    let (old, _) = put(&store, MIB, 0).await;
    cache.read(&store, &old, &[0..1, 2..3], &CacheUsage::default()).await.unwrap();
    let (new, content) = put(&store, MIB, 1).await;
    assert!(matches!(read_all(&cache, &store, &old).await, Err(object_store::Error::Precondition { .. })));
    assert!(read_all(&cache, &store, &new).await.unwrap() == content);

    let stranger = FileKey { scope: "other keys".into(), ..new.clone() };
    assert!(read_all(&cache, &InMemory::new(), &stranger).await.is_err());
    let wrong_size = FileKey { size: 9, tag: FileTag::Immutable("table".into()), ..new };
    assert!(matches!(read_all(&cache, &store, &wrong_size).await, Err(object_store::Error::Precondition { .. })));
}

#[tokio::test]
async fn adjacent_misses_take_one_request() {
    // The store serves one request at a time and pauses on each, so 32 requests would take over 30 seconds.
    let pause = std::time::Duration::from_secs(1);
    let slow =
        ThrottledStore::new(InMemory::new(), ThrottleConfig { wait_get_per_call: pause, ..ThrottleConfig::default() });
    let store = object_store::limit::LimitStore::new(slow, 1);
    let folder = tempfile::tempdir().unwrap();
    let (file, _) = put(&store, 128 * KIB, 0).await;
    let cache = open(&folder, 128 * KIB, 0).await;
    tokio::time::timeout(pause * 15, read_all(&cache, &store, &file)).await.unwrap().unwrap();
    assert_eq!(cache.statistics().misses, 32);
}
