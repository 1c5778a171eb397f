//! An object store of any vendor: its clients, listings and errors.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_conf::{Error, Properties, Result};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use url::Url;

use super::{ListedFile, Location};
use crate::cloud::http::{causes, root_cause};
use crate::cloud::{digest, quoted, xml_text};

/// What differs between vendors.
pub trait Service: Send + Sync {
    /// A client of `store`, such as `s3://bucket`. It does no I/O.
    fn connect(&self, store: &Arc<str>) -> object_store::Result<Arc<dyn ObjectStore>>;

    /// All that decides which bytes it may read. Cache keys hold a digest of it.
    fn rights(&self) -> Vec<&str>;

    fn secrets(&self) -> Vec<&str>;

    fn endpoint(&self) -> Option<&Url>;

    /// The next step after a failure. `is_denied` says that the server turned down the credentials.
    fn advice(&self, code: Option<&str>, is_denied: bool) -> String;

    /// This service with the credentials for `store` among Iceberg's storage properties, if they hold any.
    fn with_vended(&self, store: &str, config: &Properties) -> Result<Option<Arc<dyn Service>>>;
}

pub struct Remote {
    pub(super) service: Arc<dyn Service>,
    scope: Arc<str>,
    clients: Mutex<HashMap<Arc<str>, Arc<dyn ObjectStore>>>,
}

impl Remote {
    pub fn new(service: Arc<dyn Service>) -> Self {
        Self { scope: digest(&service.rights()).into(), service, clients: Mutex::default() }
    }

    pub(super) fn scope(&self) -> Arc<str> {
        self.scope.clone()
    }

    pub(super) fn client(&self, store: &Arc<str>) -> Result<Arc<dyn ObjectStore>> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(store) {
            return Ok(client.clone());
        }
        let root = Location { store: store.clone(), path: String::new() };
        let client = self.service.connect(store).map_err(|error| self.failure(&root, &error))?;
        clients.insert(store.clone(), client.clone());
        Ok(client)
    }

    /// Every object below `folder` whose path there sorts after `after`.
    pub(super) async fn list(&self, folder: &Location, after: &str) -> Result<Vec<ListedFile>> {
        let (client, prefix) = (self.client(&folder.store)?, object_path(folder)?);
        let listing = match after {
            "" => client.list(Some(&prefix)),
            _ => client.list_with_offset(Some(&prefix), &object_path(&folder.join(after))?),
        };
        let objects: Vec<ObjectMeta> = listing.try_collect().await.map_err(|error| self.failure(folder, &error))?;
        // Not every server honours the offset.
        Ok(self.listed(folder, objects)?.into_iter().filter(|file| *file.name > *after).collect())
    }

    /// The files directly in `folder`.
    pub(super) async fn list_shallow(&self, folder: &Location) -> Result<Vec<ListedFile>> {
        let listing = self.client(&folder.store)?.list_with_delimiter(Some(&object_path(folder)?)).await;
        self.listed(folder, listing.map_err(|error| self.failure(folder, &error))?.objects)
    }

    fn listed(&self, folder: &Location, objects: Vec<ObjectMeta>) -> Result<Vec<ListedFile>> {
        let listed = |object: ObjectMeta| {
            let path: &str = object.location.as_ref();
            let name = path.strip_prefix(&folder.path).unwrap_or(path).trim_start_matches('/').to_owned();
            let etag = object.e_tag.ok_or_else(|| {
                Error::unsupported(format!("the listing of {folder} has no ETags; use a store that reports them"))
            })?;
            let (scope, store, tag) = (self.scope(), folder.store.clone(), FileTag::ETag(etag.into()));
            let key = FileKey { scope, store, path: path.into(), size: object.size, tag };
            Ok(ListedFile { name, key, modified: object.last_modified.into(), stamp: None })
        };
        objects.into_iter().map(listed).collect()
    }

    pub(super) async fn folders(&self, folder: &Location) -> Result<Vec<String>> {
        let listing = self.client(&folder.store)?.list_with_delimiter(Some(&object_path(folder)?)).await;
        let prefixes = listing.map_err(|error| self.failure(folder, &error))?.common_prefixes;
        Ok(prefixes.iter().filter_map(Path::filename).map(str::to_owned).collect())
    }

    pub(super) async fn read_whole(&self, file: &Location) -> Result<Bytes> {
        let (client, path) = (self.client(&file.store)?, object_path(file)?);
        async { client.get(&path).await?.bytes().await }.await.map_err(|error| self.failure(file, &error))
    }

    /// `None` if there is no such file.
    pub(super) async fn size(&self, file: &Location) -> Result<Option<u64>> {
        match self.client(&file.store)?.head(&object_path(file)?).await {
            Ok(object) => Ok(Some(object.size)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failure(file, &error)),
        }
    }

    pub(super) fn failure(&self, location: &Location, error: &object_store::Error) -> Error {
        let endpoint = self.service.endpoint().map(|url| format!(" at {}", url.authority())).unwrap_or_default();
        explain(&*self.service, error, None).context(format_args!("cannot read {location}{endpoint}"))
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("endpoint", &self.service.endpoint().map(Url::as_str)).finish()
    }
}

/// The cause and the next step. An error response can quote the request, keys included, so only its code is kept.
pub fn explain(service: &dyn Service, error: &object_store::Error, advice: Option<&str>) -> Error {
    if let Some(ours) = causes(error).find_map(|cause| cause.downcast_ref::<Error>()) {
        return ours.clone();
    }
    let root = root_cause(error);
    let code = xml_text(&root, "Code");
    let advice = match code {
        _ if let Some(advice) = advice => advice.to_owned(),
        Some("NoSuchKey" | "BlobNotFound") => "check that the table's files are intact".to_owned(),
        _ if matches!(code, Some("SlowDown" | "ServerBusy")) || has_status(error, 429) => {
            "the store is throttling requests, so run the statement again later".to_owned()
        }
        _ => service.advice(code, is_denied(error)),
    };
    Error::external(format!("{}; {advice}", quoted(code.unwrap_or(&root), &service.secrets())))
}

/// Whether the file is another than the one asked for, perhaps found out when a download was resumed.
pub fn is_replaced(error: &object_store::Error) -> bool {
    const RANGE_PAST_THE_END: u16 = 416;
    matches!(error, object_store::Error::Precondition { .. })
        || has_status(error, 412)
        || has_status(error, RANGE_PAST_THE_END)
}

pub fn is_denied(error: &object_store::Error) -> bool {
    has_status(error, 401) || has_status(error, 403)
}

/// The library gives the status of a listing, and most others, only as text.
pub fn has_status(error: &object_store::Error, status: u16) -> bool {
    root_cause(error).starts_with(&format!("Server returned non-2xx status code: {status}"))
}

fn object_path(location: &Location) -> Result<Path> {
    Path::parse(&location.path)
        .map_err(|error| Error::unsupported(format!("cannot address {location}: {error}; rename it")))
}
