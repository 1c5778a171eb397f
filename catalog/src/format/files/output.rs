//! The new files of one `INSERT INTO FILES()`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use hydrofoil_cache::ByteCache;
use hydrofoil_conf::{Error, PropertyReader, Result};
use object_store::{ObjectStore, ObjectStoreExt, WriteMultipart};

use crate::blocking;
use crate::store::{Location, Stores};

const PARTS_IN_FLIGHT: usize = 4;

/// Their names hold a random number, so no file that is already there is replaced.
pub struct OutputFiles {
    stores: Stores,
    store: Arc<dyn ObjectStore>,
    folder: Location,
    /// How each name starts.
    stem: String,
    extension: &'static str,
    started: Vec<Location>,
    upload: Option<WriteMultipart>,
}

impl OutputFiles {
    /// Nothing is written below `private`, a local folder.
    pub async fn new(
        properties: &mut PropertyReader<'_>,
        extension: &'static str,
        cache: Arc<ByteCache>,
        private: &Path,
    ) -> Result<Self> {
        let path = properties.required("path", "s3://bucket/folder/")?;
        let (folder, prefix) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        Location::parse(path)?;
        let folder = Location::parse(folder)?;
        if folder.is_hdfs() {
            return Err(Error::unsupported("writing to HDFS is not supported; write to local disk or an object store"));
        }
        if path.contains(['*', '?']) {
            return Err(Error::invalid("\"path\" has a wildcard; end it with / or with the start of the files' names"));
        }
        let stem = format!("{prefix}{}{}", if prefix.is_empty() { "" } else { "_" }, uuid::Uuid::new_v4());
        let stores = Stores::from_properties(properties, cache)?;
        object_path(&folder.join(&stem))?;
        let (place, private) = (folder.clone(), private.to_owned());
        blocking(move || place.require_outside(&private)).await?;
        Ok(Self {
            store: stores.object_store(&folder)?,
            stores,
            folder,
            stem,
            extension,
            started: Vec::new(),
            upload: None,
        })
    }

    /// Appends to the open file, or starts the next.
    pub async fn write(&mut self, bytes: Vec<u8>) -> Result<()> {
        if self.upload.is_none() {
            let file = self.folder.join(&format!("{}_{}.{}", self.stem, self.started.len(), self.extension));
            let upload = self.store.put_multipart(&object_path(&file)?).await;
            self.upload = Some(WriteMultipart::new(upload.map_err(|error| self.failure(&error))?));
            self.started.push(file);
        }
        let upload = self.upload.as_mut().expect("a file was started above");
        upload.put(Bytes::from(bytes));
        upload.wait_for_capacity(PARTS_IN_FLIGHT).await.map_err(|error| self.failure(&error))
    }

    /// The file appears, whole and durable.
    pub async fn end_file(&mut self) -> Result<()> {
        let (Some(upload), Some(file)) = (self.upload.take(), self.started.last()) else { return Ok(()) };
        upload.finish().await.map_err(|error| self.failure(&error))?;
        if !file.is_local() {
            return Ok(());
        }
        let paths = [file.local_path(), self.folder.local_path()];
        let sync = |path: &PathBuf| {
            let failure = |error| Error::external(format!("cannot write {}: {error}; check the disk", path.display()));
            File::open(path).and_then(|file| file.sync_all()).map_err(failure)
        };
        blocking(move || paths.iter().try_for_each(sync)).await
    }

    /// Removes all that was written.
    pub async fn discard(mut self) -> Result<()> {
        let aborted = match self.upload.take() {
            Some(upload) => upload.abort().await,
            None => Ok(()),
        };
        for file in &self.started {
            match self.store.delete(&object_path(file)?).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(self.failure(&error)),
            }
        }
        aborted.map_err(|error| self.failure(&error))
    }

    fn failure(&self, error: &object_store::Error) -> Error {
        self.stores.failure_to("write to", &self.folder, error)
    }
}

fn object_path(file: &Location) -> Result<object_store::path::Path> {
    object_store::path::Path::parse(file.path())
        .map_err(|_| Error::invalid("\"path\" has an empty part, a . or .., or a control character; spell it out"))
}
