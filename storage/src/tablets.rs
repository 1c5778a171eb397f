//! An open data directory.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use hydrofoil_catalog::TableVersion;
use hydrofoil_conf::{Error, Result, TableName};
use parking_lot::RwLock;

use crate::data_dir::{DataDir, sync_path};
use crate::garbage::Collector;
use crate::version::{NativeVersion, TableFiles};
use crate::{Disk, Draft, Metadata, NativeTable, NewFiles, Partition, Snapshot, Volumes};

pub struct Storage {
    directory: DataDir,
    volumes: Arc<Volumes>,
    metadata: Arc<Metadata>,
    collector: Arc<Collector>,
    /// The newest that was asked for, by table id.
    files: RwLock<HashMap<u64, Arc<TableFiles>>>,
}

impl Storage {
    pub async fn open(path: &Path) -> Result<Arc<Self>> {
        let directory = DataDir::lock(path)?;
        let volume = directory.path().join("tablets");
        let database = directory.path().join("metadata.db");
        // With an empty database, every segment would be collected as an orphan.
        if volume.exists() && !database.metadata().is_ok_and(|file| file.len() > 0) {
            return Err(Error::external(format!(
                "{} is missing or empty, though {} exists; restore it, or move that folder away to start afresh",
                database.display(),
                volume.display()
            )));
        }
        let metadata = Metadata::open(&database).await?;
        std::fs::create_dir_all(&volume)
            .and_then(|()| sync_path(directory.path()))
            .map_err(|cause| Error::external(format!("cannot create {}: {cause}", volume.display())))?;
        let unreadable = |cause| Error::external(format!("cannot read {}: {cause}", database.display()));
        let collector = Collector::new(&database.metadata().map_err(unreadable)?);
        let volumes = Volumes::new(volume, Arc::clone(&metadata), Arc::clone(&collector));
        Ok(Arc::new(Self { directory, volumes, metadata, collector, files: RwLock::default() }))
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn metadata(&self) -> &Arc<Metadata> {
        &self.metadata
    }

    pub fn volumes(&self) -> &Volumes {
        &self.volumes
    }

    /// The table as of `snapshot`, hidden columns included. Its files stay while the result is held.
    pub fn version(&self, snapshot: &Arc<Snapshot>, id: u64, name: &TableName) -> Result<Arc<dyn TableVersion>> {
        let revision = snapshot.revision_of::<NativeTable>(&id.to_string());
        let known = self.files.read().get(&id).filter(|files| files.describes(name, revision)).cloned();
        let files = match known {
            Some(files) => files,
            None => {
                let files = Arc::new(TableFiles::new(snapshot, id, name, revision, &self.volumes)?);
                self.files.write().insert(id, Arc::clone(&files));
                files
            }
        };
        Ok(Arc::new(NativeVersion::new(files, Arc::clone(snapshot))))
    }

    /// Any segments of a table, to be read as if they were all of it. The caller keeps their files.
    pub fn part(
        &self,
        table: &Arc<NativeTable>,
        name: &TableName,
        partitions: &[Partition],
    ) -> Result<Arc<dyn TableVersion>> {
        let files = TableFiles::of(Arc::clone(table), partitions.iter(), name, &self.volumes)?;
        Ok(Arc::new(NativeVersion::uncommitted(files, Vec::new())))
    }

    pub fn new_files(&self) -> Arc<NewFiles> {
        NewFiles::new(Arc::clone(&self.volumes), Arc::clone(&self.metadata.disk), self.collector.lease())
    }

    pub fn disk(&self) -> &Disk {
        &self.metadata.disk
    }

    /// The next version of `table`, which starts with the partitions that it has in `snapshot`.
    pub fn draft(&self, snapshot: &Snapshot, table: NativeTable) -> Result<Draft> {
        Draft::new(snapshot, table, Arc::clone(&self.volumes), self.new_files())
    }

    /// Deletes the data directory's files that nothing reads any more. It blocks on the disk.
    pub fn collect_garbage(&self) -> Result<()> {
        let snapshot = self.metadata.snapshot();
        self.files.write().retain(|id, _| snapshot.revision_of::<NativeTable>(&id.to_string()).is_some());
        drop(snapshot);
        self.collector.collect(self.volumes.builtin_folder(), &self.metadata)
    }
}
