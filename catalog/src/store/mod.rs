//! Local disk and S3, behind the few operations that planning and scanning need.

mod local;
mod location;
mod s3;
mod survey;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use hydrofoil_cache::{ByteCache, CacheUsage, FileKey, FileTag};
use hydrofoil_conf::{Error, Result};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;

pub use local::LocalFiles;
pub use location::{Location, percent_decode};
pub use s3::{S3, SECRET_PROPERTIES};
pub use survey::{ListedFile, Stamps, Survey};

use crate::{FileAccess, blocking};

/// The stores of one catalog, with its credentials.
#[derive(Debug)]
pub struct Stores {
    s3: S3,
    cache: Arc<ByteCache>,
}

impl Stores {
    pub fn new(s3: S3, cache: Arc<ByteCache>) -> Self {
        Self { s3, cache }
    }

    pub fn key(&self, location: &Location, size: u64, tag: FileTag) -> FileKey {
        let scope = if location.is_local() { Arc::default() } else { self.s3.scope() };
        FileKey { scope, store: location.store.clone(), path: location.path.as_str().into(), size, tag }
    }

    /// The names of the folders directly inside `folder`, or `None` if a local `folder` does not exist.
    pub async fn folders(&self, folder: &Location) -> Result<Option<Vec<String>>> {
        if !folder.is_local() {
            return self.s3.folders(folder).await.map(Some);
        }
        let path = folder.local_path();
        blocking(move || local::folders(&path)).await
    }

    /// For metadata, which its reader keeps parsed. It bypasses the byte cache.
    pub async fn read_whole(&self, file: &Location) -> Result<Bytes> {
        if !file.is_local() {
            return self.s3.read_whole(file).await;
        }
        let path = file.local_path();
        blocking(move || std::fs::read(&path).map(Bytes::from).map_err(|error| local::failure(&path, &error))).await
    }

    /// For a library that reads metadata itself.
    pub fn object_store(&self, location: &Location) -> Result<Arc<dyn ObjectStore>> {
        if location.is_local() { Ok(Arc::new(LocalFileSystem::new())) } else { self.s3.client(&location.store) }
    }

    /// Describes such a library's failure to read `location`, without the secrets that a server may have echoed.
    pub fn failure(&self, location: &Location, error: &object_store::Error) -> Error {
        if location.is_local() {
            local::failure(&location.local_path(), error)
        } else {
            self.s3.failure(location, error)
        }
    }
}

#[async_trait]
impl FileAccess for Stores {
    async fn read(&self, file: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.read_metered(file, ranges, &CacheUsage::default()).await
    }

    fn may_be_cached(&self) -> bool {
        !self.cache.is_off()
    }

    async fn read_metered(&self, file: &FileKey, ranges: &[Range<u64>], usage: &CacheUsage) -> Result<Vec<Bytes>> {
        if location::is_local(&file.store) {
            return LocalFiles.read_metered(file, ranges, usage).await;
        }
        let client = self.s3.client(&file.store)?;
        self.cache.read(&*client, file, ranges, usage).await.map_err(|error| match error {
            object_store::Error::Precondition { .. } => changed(file),
            object_store::Error::NotFound { .. } => vanished(file),
            error => self.s3.failure(&Location::of(file), &error),
        })
    }

    async fn size(&self, file: &FileKey) -> Result<u64> {
        let location = Location::of(file);
        let size = match location.is_local() {
            true => blocking(move || Ok(local::Stamp::read(&location.local_path())?.map(|stamp| stamp.size))).await?,
            false => self.s3.size(&location).await?,
        };
        size.ok_or_else(|| vanished(file))
    }
}

fn changed(file: &FileKey) -> Error {
    Error::external(match file.tag {
        FileTag::ETag(_) | FileTag::Prefix(_) => format!("{file} changed after it was listed; run the statement again"),
        FileTag::Unique(_) => {
            format!("segment {file} is damaged: its size differs; run REFRESH MATERIALIZED VIEW ... FORCE")
        }
        FileTag::Immutable(_) => format!(
            "{file} does not have the {} bytes that its table's metadata records; restore or rewrite the file",
            file.size
        ),
    })
}

fn vanished(file: &FileKey) -> Error {
    Error::external(format!(
        "{file} does not exist; run the statement again, and restore the file if it is still missing"
    ))
}

/// Writers keep their bookkeeping and unfinished work under such names. `_day=1` is a partition all the same.
fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || (name.starts_with('_') && !name.contains('=')) || name.ends_with("_$folder$")
}
