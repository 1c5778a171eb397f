//! HDFS, and ViewFS over it.

mod name_service;
mod objects;
mod settings;
mod xml;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use hdfs_native::Client;
use hdfs_native::client::FileStatus;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_conf::{Error, PropertyReader, Result};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use sha1::{Digest, Sha1};

use self::name_service::{Access, NameService};
use self::objects::Objects;
use self::settings::{AUTHENTICATION, DATA_PROTECTION, KERBEROS_KEYS, Settings};
use super::survey::Tree;
use super::{ListedFile, Location};
use crate::kerberos::Identity;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const CONCURRENT_LISTINGS: usize = 16;

/// Every HDFS cluster that one catalog reads.
pub struct Hdfs {
    settings: Result<Settings>,
    access: Access,
    scope: Arc<str>,
    services: Mutex<HashMap<Arc<str>, Arc<NameService>>>,
}

#[derive(Default)]
struct Listing {
    files: Vec<ListedFile>,
    folders: Vec<String>,
}

impl Hdfs {
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Arc<Self>> {
        let settings = Settings::from_properties(properties)?;
        let setting = |key| settings.as_ref().ok().and_then(|settings| settings.get(key));
        let identity = Identity::from_properties(properties)?;
        let uses_kerberos =
            setting(AUTHENTICATION).map_or(identity.is_explicit(), |method| !method.eq_ignore_ascii_case("simple"));
        let user = std::env::var("HADOOP_USER_NAME").unwrap_or_default();
        if let Some(wanted) = properties.text("hadoop.username").filter(|wanted| *wanted != user) {
            return Err(Error::unsupported(format!(
                "\"hadoop.username\" cannot differ from the server's HADOOP_USER_NAME; remove it, or start the server \
                 with HADOOP_USER_NAME={wanted}"
            )));
        }
        let keys = KERBEROS_KEYS.into_iter().filter(|_| uses_kerberos).chain([DATA_PROTECTION]);
        let access = Access {
            kerberos: uses_kerberos.then_some(identity),
            protections: keys.filter_map(|key| Some((key, setting(key)?.to_owned()))).collect(),
            timeout: crate::read_timeout(properties, "hdfs.timeout")?.unwrap_or(DEFAULT_TIMEOUT),
        };
        // One name can stand for different clusters in different catalogs.
        let reader = access.kerberos.as_ref().map_or(user, ToString::to_string);
        let rights: Vec<&str> = settings.iter().flat_map(Settings::entries).chain([reader.as_str()]).collect();
        let scope = hex::encode(Sha1::digest(rights.join("\0"))).into();
        Ok(Arc::new(Self { settings, access, scope, services: Mutex::default() }))
    }

    pub(super) fn scope(&self) -> Arc<str> {
        self.scope.clone()
    }

    pub(super) fn client(self: &Arc<Self>, store: &Arc<str>) -> Arc<dyn ObjectStore> {
        Arc::new(Objects { hdfs: self.clone(), store: store.clone() })
    }

    /// The files directly in `folder` whose names sort after `after`.
    pub(super) async fn files(&self, folder: &Location, after: &str) -> Result<Vec<ListedFile>> {
        let files = self.list(folder).await?.unwrap_or_default().files;
        Ok(files.into_iter().filter(|file| *file.name > *after).collect())
    }

    /// `None` if there is no such folder.
    pub(super) async fn folders(&self, folder: &Location) -> Result<Option<Vec<String>>> {
        Ok(self.list(folder).await?.map(|listing| listing.folders))
    }

    /// It stays out of hidden folders, which writers often keep to themselves.
    pub(super) async fn tree(&self, root: &Location, is_hidden: fn(&str) -> bool) -> Result<Tree> {
        // Otherwise a table that the mount table misses would pass for an empty one.
        if matches!(self.settings()?.resolve(root), Ok((None, mount_points)) if mount_points.is_empty()) {
            return Err(Error::invalid(format!(
                "cannot read {root}: no mount point covers it; check the location, and the links of \
                 \"fs.viewfs.mounttable\""
            )));
        }
        let mut tree = Tree::default();
        let mut level = vec![(root.clone(), String::new())];
        while !level.is_empty() {
            let mut listings = stream::iter(std::mem::take(&mut level))
                .map(|(folder, prefix)| async move { self.list(&folder).await.map(|listing| (listing, prefix)) })
                .buffered(CONCURRENT_LISTINGS);
            while let Some((listing, prefix)) = listings.try_next().await? {
                let Some(Listing { files, folders }) = listing else { continue };
                tree.exists = true;
                for file in files {
                    let name = format!("{prefix}{}", file.name);
                    match is_hidden(&file.name) {
                        true => tree.hidden.push(name),
                        false => tree.files.push(ListedFile { name, ..file }),
                    }
                }
                for folder in folders {
                    let name = format!("{prefix}{folder}");
                    match is_hidden(&folder) {
                        true => tree.hidden.push(name),
                        false => level.push((root.join(&name), name + "/")),
                    }
                }
            }
        }
        Ok(tree)
    }

    pub(super) async fn read_whole(self: &Arc<Self>, file: &Location) -> Result<Bytes> {
        let client = self.client(&file.store);
        let content = async { client.get(&Path::parse(&file.path)?).await?.bytes().await };
        content.await.map_err(|error| Self::failure(file, &error))
    }

    /// `None` if there is no such file.
    pub(super) async fn size(&self, file: &Location) -> Result<Option<u64>> {
        Ok(self.status(file).await?.map(|status| status.length as u64))
    }

    /// Describes an error of a [`client`](Self::client).
    pub(super) fn failure(location: &Location, error: &object_store::Error) -> Error {
        let described = std::error::Error::source(error).and_then(|source| source.downcast_ref::<Error>());
        described.cloned().unwrap_or_else(|| {
            Error::external(format!("cannot read {location}: {error}; check that the table's files are intact"))
        })
    }

    async fn status(&self, file: &Location) -> Result<Option<FileStatus>> {
        let status = self.call(file, |client, path| async move { client.get_file_info(&path).await }).await?;
        Ok(status.filter(|status| !status.isdir))
    }

    /// `None` if there is no such folder.
    async fn list(&self, folder: &Location) -> Result<Option<Listing>> {
        let entries = self.call(folder, |client, path| async move {
            let entries = client.list_status(&path, false).await?;
            // A file lists as itself.
            Ok(Some(entries).filter(|entries| entries.iter().all(|entry| entry.path != path)))
        });
        let entries = entries.await?.flatten();
        let (_, mount_points) = self.settings()?.resolve(folder)?;
        if entries.is_none() && mount_points.is_empty() {
            return Ok(None);
        }
        let mut listing = Listing::default();
        for entry in entries.into_iter().flatten() {
            let name = entry.path.rsplit('/').next().unwrap_or_default().to_owned();
            if entry.isdir {
                listing.folders.push(name);
            } else if !mount_points.contains(&name) {
                let (Location { store, path }, tag) = (folder.join(&name), FileTag::ETag(etag(&entry).into()));
                let key = FileKey { scope: self.scope(), store, path: path.into(), size: entry.length as u64, tag };
                listing.files.push(ListedFile { name, key, modified: modified(&entry), stamp: None });
            }
        }
        listing.folders.extend(mount_points);
        listing.folders.sort_unstable();
        listing.folders.dedup();
        Ok(Some(listing))
    }

    /// Gives `work` the active name node of `location`, and its path there. `None` if that path does not exist.
    async fn call<T, F>(
        &self,
        location: &Location,
        work: impl FnOnce(Client, String) -> F + Clone + Send + 'static,
    ) -> Result<Option<T>>
    where
        T: Send + 'static,
        F: Future<Output = hdfs_native::Result<T>> + Send,
    {
        let call = async {
            let (Some(target), _) = self.settings()?.resolve(location)? else { return Ok(None) };
            let (service, path) = (self.service(&target)?, format!("/{}", target.path));
            service.call(move |client| work(client, path)).await
        };
        call.await.map_err(|error| error.context(format_args!("cannot read {location}")))
    }

    fn service(&self, location: &Location) -> Result<Arc<NameService>> {
        let mut services = self.services.lock();
        if let Some(service) = services.get(&location.store) {
            return Ok(service.clone());
        }
        let settings = self.settings()?;
        let addresses = settings.name_nodes(location)?;
        if self.access.kerberos.is_some() {
            addresses.iter().try_for_each(|address| settings.trust(address))?;
        }
        let service = Arc::new(NameService::new(addresses, self.access.clone()));
        services.insert(location.store.clone(), service.clone());
        Ok(service)
    }

    fn settings(&self) -> Result<&Settings> {
        self.settings.as_ref().map_err(Error::clone)
    }
}

impl std::fmt::Debug for Hdfs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Hdfs").field(&self.access).finish()
    }
}

/// An empty `authority` stands for that of the default file system.
pub(super) fn store_name(scheme: &str, authority: &str) -> Result<Arc<str>> {
    if !authority.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte)) {
        return Err(Error::invalid(format!(
            "a {scheme}:// location holds a user name or a stray character; use {scheme}://host:port/path"
        )));
    }
    Ok(format!("{scheme}://{authority}").into())
}

/// HDFS has no ETags. Views store digests of these, so the recipe must not change.
fn etag(file: &FileStatus) -> String {
    format!("{:x}-{:x}", file.modification_time, file.length)
}

fn modified(file: &FileStatus) -> SystemTime {
    // Hadoop means a signed number, and a date must be able to hold it.
    UNIX_EPOCH + Duration::from_millis((file.modification_time as i64).clamp(0, 1 << 50) as u64)
}

#[cfg(test)]
mod tests;
