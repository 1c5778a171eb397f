//! One file system as an `ObjectStore`, for the byte cache, the Delta kernel and storage volumes.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use hdfs_native::client::FileStatus;
use hdfs_native::{Client, HdfsError, WriteOptions};
use hydrofoil_cache::FileTag;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::{Hdfs, etag, modified};
use crate::store::{ListedFile, Location};

const CONCURRENT_DELETES: usize = 16;

#[derive(Debug, Clone)]
pub struct Objects {
    pub hdfs: Arc<Hdfs>,
    pub store: Arc<str>,
}

/// The blocks are located first, and the file is identified second. A block never changes, so if the file is still the
/// listed one by then, these are its bytes. The other order could label a new file's bytes with the old identity.
async fn read(client: Client, path: String, name: Path, options: GetOptions) -> hdfs_native::Result<Result<GetResult>> {
    let blocks = client.read(&path).await?;
    let status = client.get_file_info(&path).await?;
    let meta = describe(name, &status);
    if let Err(error) = options.check_preconditions(&meta) {
        return Ok(Err(error));
    }
    if blocks.file_length() != status.length || has_uncounted_block(&client, &status).await? {
        return Err(HdfsError::OperationFailed(
            "the file is being written; run the statement again once its writer has closed it".to_owned(),
        ));
    }
    let range = match options.range.map_or(Ok(0..meta.size), |range| range.as_range(meta.size)) {
        Ok(range) => range,
        Err(error) => return Ok(Err(Error::Precondition { path, source: error.into() })),
    };
    let length = (range.end - range.start) as usize;
    let bytes = blocks.read_range(range.start as usize, length).await?;
    if bytes.len() != length {
        return Err(HdfsError::BlocksNotFound(path));
    }
    Ok(Ok(response(meta, range.start, bytes)))
}

/// A file's length leaves out a new block that its writer is filling, so it may end in the middle of a row. The library
/// does not tell whether a file is open, but a name node charges such a block in full to the file's space.
async fn has_uncounted_block(client: &Client, file: &FileStatus) -> hdfs_native::Result<bool> {
    let (length, block_bytes) = (file.length as u64, file.blocksize.unwrap_or_default());
    if length == 0 || !length.is_multiple_of(block_bytes) {
        return Ok(false);
    }
    let summary = client.get_content_summary(&file.path).await?;
    let space_if_open = length.saturating_add(block_bytes).saturating_mul(file.replication.unwrap_or(1).into());
    Ok(summary.length != length || summary.space_consumed == space_if_open)
}

/// It overwrites, so that a call which broke off can be repeated.
async fn write(client: Client, path: String, payload: PutPayload) -> hdfs_native::Result<()> {
    let mut file = client.create(&path, WriteOptions::default().overwrite(true)).await?;
    for bytes in payload {
        file.write_bytes(bytes).await?;
    }
    // Closing alone leaves the block in the data nodes' page caches.
    match file.hsync().await {
        Err(HdfsError::OperationFailed(cause)) if cause.contains("erasure-coded") => {}
        synced => synced?,
    }
    file.close().await
}

#[async_trait]
impl ObjectStore for Objects {
    async fn get_opts(&self, name: &Path, options: GetOptions) -> Result<GetResult> {
        let (file, own_name) = (self.location(Some(name)), name.clone());
        let found = if options.head {
            let meta = self.hdfs.status(&file).await.map_err(wrap)?.map(|status| describe(own_name, &status));
            meta.map(|meta| options.check_preconditions(&meta).map(|()| response(meta, 0, Bytes::new())))
        } else {
            self.hdfs.call(&file, move |client, path| read(client, path, own_name, options)).await.map_err(wrap)?
        };
        found.unwrap_or_else(|| Err(Error::NotFound { path: file.to_string(), source: "it does not exist".into() }))
    }

    /// Sorted, as the Delta kernel expects of any store but the local one.
    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (hdfs, folder) = (self.hdfs.clone(), self.location(prefix));
        let listing = async move {
            let mut files = hdfs.tree(&folder, |_| false).await.map_err(wrap)?.files;
            files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
            Ok(stream::iter(files).map(listed))
        };
        listing.try_flatten_stream().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let folder = self.location(prefix);
        let listing = self.hdfs.list(&folder).await.map_err(wrap)?.unwrap_or_default();
        let folders = listing.folders.iter().map(|name| Path::parse(folder.join(name).path));
        Ok(ListResult {
            common_prefixes: folders.collect::<Result<_, _>>()?,
            objects: listing.files.into_iter().map(listed).collect::<Result<_>>()?,
        })
    }

    /// Unlike an object, the file can be seen before it is whole.
    async fn put_opts(&self, name: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        if options.mode != PutMode::Overwrite {
            return Err(unsupported());
        }
        let file = self.location(Some(name));
        let written = self.hdfs.call(&file, move |client, path| write(client, path, payload)).await.map_err(wrap)?;
        let no_folder = || Error::NotFound { path: file.to_string(), source: "its folder cannot be made".into() };
        written.map(|()| PutResult { e_tag: None, version: None }).ok_or_else(no_folder)
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        Err(unsupported())
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(unsupported())
    }

    fn delete_stream(&self, names: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let objects = self.clone();
        let delete = move |name: Path| {
            let (hdfs, file) = (objects.hdfs.clone(), objects.location(Some(&name)));
            async move {
                let deleted = hdfs.call(&file, |client, path| async move { client.delete(&path, false).await });
                deleted.await.map(|_| name).map_err(wrap)
            }
        };
        names.map_ok(delete).try_buffered(CONCURRENT_DELETES).boxed()
    }
}

impl Objects {
    fn location(&self, name: Option<&Path>) -> Location {
        Location { store: self.store.clone(), path: name.map(Path::to_string).unwrap_or_default() }
    }
}

impl std::fmt::Display for Objects {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.store)
    }
}

fn describe(location: Path, file: &FileStatus) -> ObjectMeta {
    let (last_modified, size) = (modified(file).into(), file.length as u64);
    ObjectMeta { location, last_modified, size, e_tag: Some(etag(file)), version: None }
}

fn listed(ListedFile { key, modified, .. }: ListedFile) -> Result<ObjectMeta> {
    let e_tag = if let FileTag::ETag(tag) = &key.tag { Some(tag.to_string()) } else { None };
    Ok(ObjectMeta {
        location: Path::parse(&*key.path)?,
        last_modified: modified.into(),
        size: key.size,
        e_tag,
        version: None,
    })
}

fn response(meta: ObjectMeta, start: u64, bytes: Bytes) -> GetResult {
    let range = start..start + bytes.len() as u64;
    GetResult {
        payload: GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed()),
        meta,
        range,
        attributes: Default::default(),
    }
}

fn wrap(error: hydrofoil_conf::Error) -> Error {
    Error::Generic { store: "HDFS", source: error.into() }
}

fn unsupported() -> Error {
    Error::NotSupported { source: "on HDFS, a file is only written whole".into() }
}
