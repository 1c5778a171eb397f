//! An open data directory.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use hydrofoil_catalog::TableVersion;
use hydrofoil_conf::{Error, Result, TableName};
use parking_lot::RwLock;

use crate::data_dir::{DataDir, sync_path};
use crate::garbage::{Collector, new_owner, owner_of};
use crate::metadata::is_moved;
use crate::new_files::Readers;
use crate::version::{NativeVersion, TableFiles};
use crate::{Disk, Draft, Metadata, NativeTable, NewFiles, Partition, PostgresUrl, Role, Snapshot, Volumes};

pub(crate) const METADATA_FILE: &str = "metadata.db";
/// Holds the id under which the last process joined the other coordinators.
const COORDINATOR_FILE: &str = "coordinator-id";
const BUILTIN_FOLDER: &str = "tablets";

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
        let volume = directory.path().join(BUILTIN_FOLDER);
        let database = directory.path().join(METADATA_FILE);
        if !database.exists() && directory.path().join(COORDINATOR_FILE).exists() {
            return Err(Error::invalid(format!(
                "{} is a coordinator's data directory, whose metadata is in PostgreSQL; pass its --metadata-url",
                directory.path().display()
            )));
        }
        // With an empty database, every segment would be collected as an orphan.
        if volume.exists() && !database.metadata().is_ok_and(|file| file.len() > 0) {
            return Err(Error::external(format!(
                "{} is missing or empty, though {} exists; restore it, or move that folder away to start afresh",
                database.display(),
                volume.display()
            )));
        }
        let metadata = Metadata::open(&database).await?;
        let unreadable = |cause| Error::external(format!("cannot read {}: {cause}", database.display()));
        Self::new(directory, metadata, owner_of(&database.metadata().map_err(unreadable)?))
    }

    /// As one of the coordinators of the metadata in that database. It starts as a follower.
    pub async fn join(path: &Path, url: &PostgresUrl) -> Result<Arc<Self>> {
        let directory = DataDir::lock(path)?;
        let (database, id_file) = (directory.path().join(METADATA_FILE), directory.path().join(COORDINATOR_FILE));
        // Its tables' segments would be collected as orphans.
        let has_own_tables = match database.exists() {
            true => !is_moved(&database).await?,
            false => directory.path().join(BUILTIN_FOLDER).exists() && !id_file.exists(),
        };
        if has_own_tables {
            return Err(Error::invalid(format!(
                "data directory {} has metadata of its own; move that with `hydrofoil migrate-metadata`, or pass \
                 another --data-dir",
                directory.path().display()
            )));
        }
        let (id, earlier) = (uuid::Uuid::new_v4().to_string(), std::fs::read_to_string(&id_file).unwrap_or_default());
        let (metadata, owner) = Metadata::join(url, &id, &earlier, &new_owner()).await?;
        let unwritten = |cause| Error::external(format!("cannot write {}: {cause}", id_file.display()));
        std::fs::write(&id_file, id).map_err(unwritten)?;
        Self::new(directory, metadata, owner)
    }

    fn new(directory: DataDir, metadata: Arc<Metadata>, owner: String) -> Result<Arc<Self>> {
        let (volume, collector) = (directory.path().join(BUILTIN_FOLDER), Collector::new(owner));
        std::fs::create_dir_all(&volume)
            .and_then(|()| sync_path(directory.path()))
            .map_err(|cause| Error::external(format!("cannot create {}: {cause}", volume.display())))?;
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
        let readers = match self.metadata.role() {
            Role::Leader if self.metadata.is_shared() => Readers::AllCoordinators,
            Role::Leader => Readers::OneServer,
            Role::Follower | Role::Retired => Readers::ThisProcess,
        };
        NewFiles::new(Arc::clone(&self.volumes), Arc::clone(&self.metadata.disk), self.collector.lease(), readers)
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
