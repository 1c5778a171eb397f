//! The folder of a storage volume: the one kind of place in a store whose files are written, listed and deleted.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_cache::{ByteCache, CacheUsage, FileKey, FileTag};
use hydrofoil_conf::{Error, Properties, PropertyReader, Result};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use super::recipe::Ingredients;
use super::{LocalFiles, Location, StoreRecipe, Stores, local};
use crate::{Disks, FileAccess, ReplicaSettings, Replicas, blocking};

/// A larger file is sent in parts, each with a timeout and retries of its own.
const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 4;
/// Ends the scope of a file that is read past the byte cache.
const UNCACHED: &str = "/uncached";

/// It holds credentials. It is stored, so it may only gain optional fields.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VolumeAddress {
    pub location: String,
    /// A random name inside `location`, so that any number of volumes can share that.
    pub folder: String,
    pub properties: Properties,
}

/// Paths are relative to the volume's folder.
pub struct VolumeStore {
    address: VolumeAddress,
    root: Location,
    /// An error, such as a Hadoop file that is missing, fails only what uses this volume.
    stores: Result<Stores>,
    /// Set in place of `stores` for a volume on workers.
    replicas: Option<Replicas>,
}

/// Reads the files of several volumes, and local ones.
#[derive(Clone)]
pub struct VolumeFiles {
    remote: Arc<[Arc<VolumeStore>]>,
    recipe: Arc<StoreRecipe>,
}

impl VolumeAddress {
    /// Refuses a location that is not of the volume's type or is in `data_dir`, and the properties of other stores.
    pub fn check(&self, kind: &str, data_dir: &std::path::Path) -> Result<()> {
        if kind == "WORKERS" {
            return self.replica_settings().map(drop);
        }
        let location = Location::parse(&self.location)?;
        object_path(&location)?;
        let is_foreign: fn(&str) -> bool = match (kind, location.store.split(':').next()) {
            ("S3", Some("s3")) => |key| !key.starts_with("aws.s3."),
            ("S3", Some("oss")) => |key| !key.starts_with("aliyun.oss."),
            ("HDFS", Some("hdfs" | "viewfs")) => {
                |key| ["aws.", "aliyun.", "gcp.", "azure."].iter().any(|cloud| key.starts_with(cloud))
            }
            ("LOCAL", Some("file")) => |_| true,
            _ => {
                return Err(Error::invalid(format!(
                    "{location} is not of TYPE = {kind}; use s3:// or oss:// with S3, hdfs:// or viewfs:// with HDFS, \
                     and file:// with LOCAL"
                )));
            }
        };
        if let Some(key) = self.properties.keys().find(|key| is_foreign(key)) {
            return Err(Error::unsupported(format!("property \"{key}\" is not supported for {location}; remove it")));
        }
        location.require_outside(data_dir)
    }

    /// `None` unless it is on workers.
    pub fn replica_settings(&self) -> Result<Option<ReplicaSettings>> {
        (self.location == Replicas::LOCATION).then(|| ReplicaSettings::new(&self.properties)).transpose()
    }
}

impl VolumeStore {
    /// It does no I/O with the store.
    pub fn open(address: &VolumeAddress, cache: &Arc<ByteCache>, disks: &Disks) -> Result<Self> {
        if address.location == Replicas::LOCATION {
            let root = Location { store: Replicas::LOCATION.into(), path: address.folder.clone() };
            let stores = Err(Error::internal("a volume on workers was taken for an object store"));
            return Ok(Self { address: address.clone(), root, stores, replicas: Some(Replicas::new(address, disks)?) });
        }
        let mut reader = PropertyReader::new(&address.properties);
        let stores = Stores::from_properties(&mut reader, Arc::clone(cache));
        let stores = stores.and_then(|stores| reader.finish().map(|()| stores));
        let root = Location::parse(&address.location)?.join(&address.folder);
        Ok(Self { address: address.clone(), root, stores, replicas: None })
    }

    /// Its files are listed and deleted through these, worker by worker.
    pub fn replicas(&self) -> Option<&Replicas> {
        self.replicas.as_ref()
    }

    pub fn address(&self) -> &VolumeAddress {
        &self.address
    }

    /// Its scope is the volume's folder, which one set of rights reads. So new credentials keep the caches.
    pub fn key(&self, path: &str, size: u64, is_cached: bool) -> FileKey {
        let scope = match self.root.is_local() {
            true => Arc::default(),
            false => [self.address.folder.as_str(), if is_cached { "" } else { UNCACHED }].concat().into(),
        };
        let Location { store, path: full_path } = self.root.join(path);
        FileKey { scope, store, path: full_path.into(), size, tag: FileTag::Unique(path.into()) }
    }

    /// Only a local folder must be made. Writes never make it, or they would fill the mount point of a missing disk.
    pub async fn create(&self) -> Result<()> {
        if let Some(replicas) = &self.replicas {
            return replicas.require_keeper();
        }
        let root = self.stores().map(|_| self.root.clone())?;
        blocking(move || if root.is_local() { local::create_private_folder(&root.local_path()) } else { Ok(()) }).await
    }

    /// The file is whole and durable once it returns. Only workers heed `copies`.
    pub async fn write(&self, path: &str, bytes: Bytes, is_cached: bool, copies: Option<usize>) -> Result<()> {
        if let Some(replicas) = &self.replicas {
            return replicas.write(path, bytes, copies.unwrap_or(replicas.settings.copies)).await;
        }
        let (stores, file) = (self.stores()?, self.root.join(path));
        if file.is_local() {
            let root = self.root.local_path();
            return blocking(move || local::write_durably(&root, &file.local_path(), &bytes)).await;
        }
        let (store, name) = (stores.object_store(&file)?, object_path(&file)?);
        let written = match file.is_hdfs() || bytes.len() <= PART_BYTES {
            true => stores.on_io(store.put(&name, bytes.clone().into())).await.map(drop),
            false => stores.on_io(put_in_parts(&*store, &name, &bytes)).await,
        };
        written.map_err(|error| stores.failure_to("write to", &file, &error))?;
        if is_cached {
            stores.cache.keep(&self.key(path, bytes.len() as u64, true), &bytes).await;
        }
        Ok(())
    }

    pub async fn read(&self, file: &FileKey, ranges: &[Range<u64>], usage: &CacheUsage) -> Result<Vec<Bytes>> {
        if let Some(replicas) = &self.replicas {
            let buffers = replicas.read(self.path_of(file), ranges).await?;
            usage.note_miss(buffers.iter().map(|buffer| buffer.len() as u64).sum());
            return Ok(buffers);
        }
        match file.scope.ends_with(UNCACHED) {
            true => self.stores()?.read_through(&ByteCache::off(), file, ranges, usage).await,
            false => self.stores()?.read_metered(file, ranges, usage).await,
        }
    }

    pub async fn list(&self) -> Result<Vec<String>> {
        let (stores, root) = (self.stores()?, object_path(&self.root)?);
        let store = stores.object_store(&self.root)?;
        let objects: Vec<_> = (stores.on_io(async { store.list(Some(&root)).try_collect().await }).await)
            .map_err(|error| stores.failure(&self.root, &error))?;
        let relative = |path: &Path| Some(path.as_ref().strip_prefix(root.as_ref())?.strip_prefix('/')?.to_owned());
        Ok(objects.iter().filter_map(|object| relative(&object.location)).collect())
    }

    /// A file that does not exist is no error.
    pub async fn delete(&self, paths: &[String]) -> Result<()> {
        let stores = self.stores()?;
        let names = paths.iter().map(|path| object_path(&self.root.join(path))).collect::<Result<Vec<_>>>()?;
        let mut outcomes = stores.object_store(&self.root)?.delete_stream(stream::iter(names).map(Ok).boxed());
        while let Some(outcome) = stores.on_io(outcomes.next()).await {
            match outcome {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(stores.failure_to("delete from", &self.root, &error)),
            }
        }
        Ok(())
    }

    fn path_of<'a>(&self, file: &'a FileKey) -> &'a str {
        file.path.get(self.root.path.len() + 1..).unwrap_or_default()
    }

    fn stores(&self) -> Result<&Stores> {
        self.stores.as_ref().map_err(Error::clone)
    }
}

impl VolumeFiles {
    pub fn new(volumes: impl Iterator<Item = Arc<VolumeStore>>) -> Self {
        let remote: Arc<[_]> = volumes.filter(|volume| !volume.root.is_local()).collect();
        let addresses = remote.iter().map(|volume| volume.address.clone()).collect();
        Self { remote, recipe: Arc::new(StoreRecipe(Ingredients::Volumes(addresses))) }
    }

    fn volume_of(&self, file: &FileKey) -> Option<&Arc<VolumeStore>> {
        self.remote.iter().find(|volume| volume.address.folder == file.scope.trim_end_matches(UNCACHED))
    }
}

#[async_trait]
impl FileAccess for VolumeFiles {
    async fn read(&self, file: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.read_metered(file, ranges, &CacheUsage::default()).await
    }

    async fn read_metered(&self, file: &FileKey, ranges: &[Range<u64>], usage: &CacheUsage) -> Result<Vec<Bytes>> {
        if file.scope.is_empty() {
            return LocalFiles.read_metered(file, ranges, usage).await;
        }
        let dropped = || Error::external(format!("the storage volume of {file} was dropped; run the statement again"));
        self.volume_of(file).ok_or_else(dropped)?.read(file, ranges, usage).await
    }

    fn holders(&self, file: &FileKey, copies: usize) -> Vec<u64> {
        let holders = |volume: &Arc<VolumeStore>| Some(volume.replicas()?.holders(volume.path_of(file), copies));
        self.volume_of(file).and_then(holders).unwrap_or_default()
    }

    fn recipe(&self) -> Option<&StoreRecipe> {
        (!self.remote.is_empty()).then_some(&self.recipe)
    }
}

impl std::fmt::Debug for VolumeFiles {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("VolumeFiles")
    }
}

async fn put_in_parts(store: &dyn ObjectStore, name: &Path, bytes: &Bytes) -> object_store::Result<()> {
    let mut upload = store.put_multipart(name).await?;
    let parts = Vec::from_iter(bytes.chunks(PART_BYTES).map(|part| upload.put_part(bytes.slice_ref(part).into())));
    let mut outcome =
        stream::iter(parts).map(Ok).try_for_each_concurrent(PARTS_IN_FLIGHT, std::convert::identity).await;
    if outcome.is_ok() {
        outcome = upload.complete().await.map(drop);
    }
    if outcome.is_err() {
        // No listing shows the parts, and the store charges for them.
        _ = upload.abort().await;
    }
    outcome
}

fn object_path(location: &Location) -> Result<Path> {
    Path::parse(&location.path).map_err(|_| {
        Error::invalid(format!("{location} has an empty part, a . or .., or a control character; spell it out"))
    })
}
