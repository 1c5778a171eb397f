//! A version whose splits are all known.

use std::fmt;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use hydrofoil_cache::FileKey;
use hydrofoil_conf::{AsOf, Error, Result};
use xxhash_rust::xxh3::Xxh3;

use super::Context;
use crate::{ColumnBinding, FileAccess, FileFormat, Predicate, Split, TableInfo, TableVersion, VersionId};

pub struct ListedVersion {
    pub info: Arc<TableInfo>,
    pub splits: Vec<Arc<Split>>,
    id: VersionId,
    files: Arc<dyn FileAccess>,
}

/// The past versions last asked of one version. A commit may move a branch or expire a snapshot, so the next
/// version starts without any.
#[derive(Default)]
pub struct PastVersions(OnceLock<quick_cache::sync::Cache<AsOf, Arc<dyn TableVersion>>>);

impl PastVersions {
    pub async fn get(
        &self,
        as_of: &AsOf,
        load: impl Future<Output = Result<Arc<dyn TableVersion>>>,
    ) -> Result<Arc<dyn TableVersion>> {
        const MOST_KEPT: usize = 8;
        self.0.get_or_init(|| quick_cache::sync::Cache::new(MOST_KEPT)).get_or_insert_async(as_of, load).await
    }
}

impl ListedVersion {
    pub fn new(context: &Context, info: Arc<TableInfo>, splits: Vec<Arc<Split>>) -> Result<Arc<Self>> {
        Self::read_through(context.lake.stores.clone(), info, splits)
    }

    pub fn read_through(
        files: Arc<dyn FileAccess>,
        info: Arc<TableInfo>,
        mut splits: Vec<Arc<Split>>,
    ) -> Result<Arc<Self>> {
        splits.sort_by(|a, b| a.file.path.cmp(&b.file.path));
        let id = version_id(&info, splits.iter().map(|split| split.identity()))?;
        Ok(Arc::new(Self { info, splits, id, files }))
    }
}

#[async_trait]
impl TableVersion for ListedVersion {
    fn info(&self) -> &Arc<TableInfo> {
        &self.info
    }

    async fn id(&self) -> Result<VersionId> {
        Ok(self.id)
    }

    async fn splits(&self, predicate: &Predicate) -> Result<Vec<Arc<Split>>> {
        Ok(self.splits.iter().filter(|split| split.may_match(predicate)).cloned().collect())
    }

    fn split_count(&self) -> Option<usize> {
        Some(self.splits.len())
    }

    fn files(&self) -> Arc<dyn FileAccess> {
        self.files.clone()
    }
}

impl fmt::Debug for ListedVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:x}", self.info.name, self.id.0)
    }
}

/// `contents` are digests that together identify the rows.
pub fn version_id(info: &TableInfo, contents: impl IntoIterator<Item = u128>) -> Result<VersionId> {
    let mut hasher = Xxh3::new();
    hasher.update(&serde_json::to_vec(&(&info.location, &info.schema)).map_err(Error::internal)?);
    contents.into_iter().for_each(|digest| hasher.update(&digest.to_be_bytes()));
    Ok(VersionId(hasher.digest128()))
}

/// A file of which nothing else is known.
pub fn parquet_split(file: FileKey) -> Split {
    Split {
        file,
        format: FileFormat::Parquet,
        partition: Arc::default(),
        constants: Vec::new(),
        row_count: None,
        bounds: Vec::new(),
        binding: ColumnBinding::Name,
        deletes: Vec::new(),
        index: None,
    }
}
