//! Local disk, HDFS and object stores, behind the few operations that planning and scanning need.

mod azure;
mod gcs;
mod hdfs;
mod local;
mod location;
mod recipe;
mod remote;
pub mod replicas;
mod s3;
mod survey;
mod transport;
mod vended;
mod volume;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use hydrofoil_cache::{ByteCache, CacheUsage, FileKey, FileTag};
use hydrofoil_conf::{Error, PropertyReader, Result};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use tokio::runtime::Handle;

pub use local::LocalFiles;
pub use location::{Location, in_private_folder, percent_decode};
pub use recipe::StoreRecipe;
pub use survey::{ListedFile, Stamps, Survey};
pub use vended::{Grant, Vending, Vendor};
pub use volume::{VolumeAddress, VolumeFiles, VolumeStore};

use self::azure::{ADLS_KEYS, Azure, BLOB_KEYS};
use self::gcs::Gcs;
use self::hdfs::Hdfs;
use self::recipe::Ingredients;
use self::remote::{Remote, Service, is_replaced};
use self::s3::S3;
use crate::{FileAccess, REPAIR_SEGMENT, blocking};

/// The stores of one catalog, with its credentials.
#[derive(Debug, Clone)]
pub struct Stores {
    clouds: [Arc<Remote>; 5],
    hdfs: Arc<Hdfs>,
    cache: Arc<ByteCache>,
    /// `None` if the credentials come from elsewhere than the properties.
    recipe: Option<Arc<StoreRecipe>>,
    /// The runtime that made the catalog. It serves the pooled connections, which a scan's busy threads would hold up.
    io: Option<Handle>,
}

impl Stores {
    pub fn from_properties(properties: &mut PropertyReader, cache: Arc<ByteCache>) -> Result<Self> {
        let services: [Arc<dyn Service>; _] = [
            Arc::new(S3::from_properties(properties)?),
            Arc::new(S3::oss_from_properties(properties)?),
            Arc::new(Gcs::from_properties(properties)?),
            Arc::new(Azure::from_properties(properties, &BLOB_KEYS)?),
            Arc::new(Azure::from_properties(properties, &ADLS_KEYS)?),
        ];
        let hdfs = Hdfs::from_properties(properties)?;
        let ingredients = Ingredients::Catalog { properties: properties.read_so_far(), is_cached: !cache.is_off() };
        Ok(Self {
            clouds: services.map(|service| Arc::new(Remote::new(service))),
            hdfs,
            recipe: Some(Arc::new(StoreRecipe(ingredients))),
            cache,
            io: Handle::try_current().ok(),
        })
    }

    /// Whichever thread polls `request`, the sockets, timers and tasks that it starts belong to `io`.
    async fn on_io<T>(&self, request: impl Future<Output = T>) -> T {
        let mut request = std::pin::pin!(request);
        let poll = |context: &mut std::task::Context| {
            let _entered = self.io.as_ref().map(Handle::enter);
            request.as_mut().poll(context)
        };
        std::future::poll_fn(poll).await
    }

    fn remote(&self, store: &str) -> &Remote {
        let [s3, oss, gcs, blob, adls] = &self.clouds;
        match store.split(':').next() {
            Some("oss") => oss,
            Some("gs") => gcs,
            Some("wasbs") => blob,
            Some("abfss") => adls,
            _ => s3,
        }
    }

    pub fn key(&self, location: &Location, size: u64, tag: FileTag) -> FileKey {
        let scope = match location.is_local() {
            true => Arc::default(),
            false if location.is_hdfs() => self.hdfs.scope(),
            false => self.remote(&location.store).scope(),
        };
        FileKey { scope, store: location.store.clone(), path: location.path.as_str().into(), size, tag }
    }

    /// The names of the folders directly inside `folder`, or `None` if `folder` is local or on HDFS and does not exist.
    pub async fn folders(&self, folder: &Location) -> Result<Option<Vec<String>>> {
        if folder.is_hdfs() {
            return self.hdfs.folders(folder).await;
        }
        if !folder.is_local() {
            return self.remote(&folder.store).folders(folder).await.map(Some);
        }
        let path = folder.local_path();
        blocking(move || local::folders(&path)).await
    }

    /// For metadata, which its reader keeps parsed. It bypasses the byte cache.
    pub async fn read_whole(&self, file: &Location) -> Result<Bytes> {
        if file.is_hdfs() {
            return self.hdfs.read_whole(file).await;
        }
        if !file.is_local() {
            return self.remote(&file.store).read_whole(file).await;
        }
        let path = file.local_path();
        blocking(move || std::fs::read(&path).map(Bytes::from).map_err(|error| local::failure(&path, &error))).await
    }

    /// For a library that reads metadata itself.
    pub fn object_store(&self, location: &Location) -> Result<Arc<dyn ObjectStore>> {
        if location.is_local() {
            Ok(Arc::new(LocalFileSystem::new()))
        } else if location.is_hdfs() {
            Ok(self.hdfs.client(&location.store))
        } else {
            self.remote(&location.store).client(&location.store)
        }
    }

    /// Describes such a library's failure to read `location`, without the secrets that a server may have echoed.
    pub fn failure(&self, location: &Location, error: &object_store::Error) -> Error {
        if location.is_local() {
            local::failure(&location.local_path(), error)
        } else if location.is_hdfs() {
            Hdfs::failure(location, error)
        } else {
            self.remote(&location.store).failure(location, error)
        }
    }

    /// The same for another `action`, such as "write to".
    pub fn failure_to(&self, action: &str, location: &Location, error: &object_store::Error) -> Error {
        let Error { kind, message } = self.failure(location, error);
        let message = message.replacen("cannot read", &format!("cannot {action}"), 1);
        Error::new(kind, message.replacen("they may read", &format!("they may {action}"), 1))
    }

    async fn read_through(
        &self,
        cache: &ByteCache,
        file: &FileKey,
        ranges: &[Range<u64>],
        usage: &CacheUsage,
    ) -> Result<Vec<Bytes>> {
        if location::is_local(&file.store) {
            return LocalFiles.read_metered(file, ranges, usage).await;
        }
        let client = self.object_store(&Location::of(file))?;
        self.on_io(cache.read(&*client, file, ranges, usage)).await.map_err(|error| match error {
            error if is_replaced(&error) => changed(file),
            object_store::Error::NotFound { .. } => vanished(file),
            error => self.failure(&Location::of(file), &error),
        })
    }
}

#[async_trait]
impl FileAccess for Stores {
    async fn read(&self, file: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.read_metered(file, ranges, &CacheUsage::default()).await
    }

    fn recipe(&self) -> Option<&StoreRecipe> {
        self.recipe.as_deref()
    }

    fn may_be_cached(&self) -> bool {
        !self.cache.is_off()
    }

    async fn read_metered(&self, file: &FileKey, ranges: &[Range<u64>], usage: &CacheUsage) -> Result<Vec<Bytes>> {
        self.read_through(&self.cache, file, ranges, usage).await
    }

    async fn size(&self, file: &FileKey) -> Result<u64> {
        let location = Location::of(file);
        let size = match location.is_local() {
            true => blocking(move || Ok(local::Stamp::read(&location.local_path())?.map(|stamp| stamp.size))).await?,
            false if location.is_hdfs() => self.on_io(self.hdfs.size(&location)).await?,
            false => self.on_io(self.remote(&file.store).size(&location)).await?,
        };
        size.ok_or_else(|| vanished(file))
    }
}

fn changed(file: &FileKey) -> Error {
    Error::external(match file.tag {
        FileTag::ETag(_) | FileTag::Prefix(_) => format!("{file} changed after it was listed; run the statement again"),
        FileTag::Unique(_) => format!("segment {file} is damaged: its size differs; {REPAIR_SEGMENT}"),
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
pub fn is_hidden(name: &str) -> bool {
    // The last two are what an export to local disk calls a file until it is whole.
    const ENDINGS: [&str; 3] = ["_$folder$", ".csv#1", ".parquet#1"];
    name.starts_with('.')
        || (name.starts_with('_') && !name.contains('='))
        || ENDINGS.iter().any(|ending| name.ends_with(ending))
}
