//! Apache Iceberg. The `iceberg` crate parses metadata files and manifest lists; the rest is done here.

mod changes;
mod deletes;
mod entry;
mod manifest;
mod partition;
mod past;
pub mod schema;
mod source;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_conf::{AsOf, Result};
use iceberg::spec::{ManifestContentType, ManifestFile, ManifestList, Schema, Snapshot};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use xxhash_rust::xxh3::xxh3_128;

pub use source::{IcebergSource, is_metadata_file};

use self::deletes::DeleteIndex;
use self::manifest::{Chosen, Manifest, Partition, PlannedFile, Reading};
use self::partition::BucketFilter;
use self::source::Metadata;
use super::version::{PastVersions, version_id};
use super::{CONCURRENT_REQUESTS, Context, damaged};
use crate::avro_limits::AvroFile;
use crate::store::Location;
use crate::{
    Changes, ColumnBinding, FileAccess, HistoryMark, Predicate, Split, TableFormat, TableInfo, TableVersion, VersionId,
    blocking, unreadable,
};

pub struct IcebergVersion {
    context: Context,
    id: VersionId,
    snapshot_id: Option<i64>,
    schema_id: i32,
    metadata: Arc<Metadata>,
    reading: Arc<Reading>,
    data_manifests: Vec<Arc<Manifest>>,
    delete_manifests: Vec<Arc<Manifest>>,
    /// Read at the first scan, since describing the table does not need it.
    deletes: OnceCell<DeleteIndex>,
    /// For each partition of each data manifest.
    splits: Vec<OnceLock<Vec<WithDeletes>>>,
    past: PastVersions,
}

/// A partition's files with one version's deletes.
type WithDeletes = OnceLock<Result<Vec<Arc<Split>>>>;

impl IcebergVersion {
    pub async fn load(context: &Context, source: &IcebergSource, last: Option<&Self>) -> Result<Self> {
        let context = &source.context(context);
        let metadata = Arc::new(source.read(&context.lake.stores).await?);
        let snapshot = metadata.table.current_snapshot().map(|snapshot| &**snapshot);
        Self::at(context, &metadata, snapshot, metadata.table.current_schema(), last).await
    }

    /// Manifests never change, so those of `other` are kept with the files already read from them.
    async fn at(
        context: &Context,
        metadata: &Arc<Metadata>,
        snapshot: Option<&Snapshot>,
        schema: &Schema,
        other: Option<&Self>,
    ) -> Result<Self> {
        let Metadata { table, folder, .. } = &**metadata;
        let location = folder.as_ref().map_or_else(|| table.location().to_owned(), ToString::to_string);
        let partitioning = partition::describe(table.default_partition_spec(), schema);
        let reading = Arc::new(Reading {
            info: context.info(TableFormat::Iceberg, schema::fields(schema)?, partitioning, &location)?,
            columns: schema.as_struct().fields().to_vec(),
            specs: partition::specs(table, schema),
            binding: schema::binding(table, schema)?,
            table_uuid: table.uuid().to_string().into(),
            relocation: folder.clone().map(|folder| (table.location().trim_end_matches('/').to_owned(), folder)),
        });
        let other = other.filter(|other| other.reading == reading);
        let reading = other.map_or(reading, |other| other.reading.clone());
        let manifests = match snapshot {
            Some(snapshot) => read_manifests(context, metadata, snapshot, schema, &reading, other).await?,
            None => Vec::new(),
        };
        let (data_manifests, delete_manifests): (Vec<_>, _) =
            manifests.into_iter().partition(|manifest| manifest.content == ManifestContentType::Data);

        let snapshot = snapshot.map(|snapshot| (snapshot.snapshot_id(), snapshot.manifest_list()));
        let is_mapped = matches!(reading.binding, ColumnBinding::Mapped(_));
        let rows = serde_json::json!([reading.table_uuid, snapshot, (!is_mapped).then_some(&reading.binding)]);
        let contents = [xxh3_128(rows.to_string().as_bytes())].into_iter().chain(reading.binding.digest());
        Ok(Self {
            context: context.clone(),
            id: version_id(&reading.info, contents)?,
            snapshot_id: snapshot.map(|(id, _)| id),
            schema_id: schema.schema_id(),
            metadata: metadata.clone(),
            reading,
            splits: data_manifests.iter().map(|_| OnceLock::new()).collect(),
            data_manifests,
            delete_manifests,
            deletes: OnceCell::new(),
            past: PastVersions::default(),
        })
    }

    async fn plan(&self, predicate: &Predicate) -> Result<Vec<Arc<Split>>> {
        let is_needed = |(manifest, _): &(&Arc<Manifest>, _)| predicate.may_match(&|at| manifest.column_bounds(at));
        let (manifests, kept): (Vec<_>, Vec<_>) =
            self.data_manifests.iter().zip(&self.splits).filter(is_needed).unzip();
        let (deletes, mut splits) = (self.deletes().await?, Vec::new());
        let buckets = Mutex::new(BucketFilter::new(predicate, &self.reading.info.schema));
        let is_wanted = |partition: &Partition| {
            predicate.may_match(&|at| partition.column_bounds(at)) && buckets.lock().may_match(&partition.buckets)
        };
        let is_match = |file: &PlannedFile| file.split.may_match(predicate);
        for (chosen, kept) in self.files_in(manifests, &is_wanted).await?.into_iter().zip(kept) {
            for (number, files) in chosen.files {
                if deletes.is_empty() {
                    splits.extend(files.data.iter().filter(|file| is_match(file)).map(|file| file.split.clone()));
                    continue;
                }
                let kept = &kept.get_or_init(|| vec![OnceLock::new(); chosen.partition_count])[number];
                let attach = || files.data.iter().map(|file| deletes.split(file, &self.reading)).collect();
                let with_deletes = files.data.iter().zip(kept.get_or_init(attach).as_ref().map_err(Clone::clone)?);
                splits.extend(with_deletes.filter(|(file, _)| is_match(file)).map(|(_, split)| split.clone()));
            }
        }
        Ok(splits)
    }

    async fn deletes(&self) -> Result<&DeleteIndex> {
        self.deletes.get_or_try_init(|| Box::pin(self.read_deletes(&self.delete_manifests))).await
    }

    async fn read_deletes(&self, manifests: &[Arc<Manifest>]) -> Result<DeleteIndex> {
        let chosen = self.files_in(manifests.iter().collect(), &|_| true).await?;
        let files = chosen.iter().flat_map(|chosen| &chosen.files).flat_map(|(_, files)| &files.deletes).collect();
        Ok(DeleteIndex::new(files, &self.reading, |id| schema::key(&self.metadata.table, id)))
    }

    async fn files_in<'a>(
        &self,
        manifests: Vec<&'a Arc<Manifest>>,
        is_wanted: &(dyn Fn(&Partition) -> bool + Sync),
    ) -> Result<Vec<Chosen<'a>>> {
        let mut loads = Vec::new();
        for manifest in manifests {
            loads.push(manifest.files(&self.context.lake.stores, &self.reading, is_wanted));
        }
        stream::iter(loads).buffered(CONCURRENT_REQUESTS).try_collect().await
    }
}

async fn read_manifests(
    context: &Context,
    metadata: &Metadata,
    snapshot: &Snapshot,
    schema: &Schema,
    reading: &Reading,
    other: Option<&IcebergVersion>,
) -> Result<Vec<Arc<Manifest>>> {
    if snapshot.encryption_key_id().is_some() {
        return Err(unreadable("encrypted Iceberg tables"));
    }
    let known = other.iter().flat_map(|other| other.data_manifests.iter().chain(&other.delete_manifests));
    let known: HashMap<&Location, &Arc<Manifest>> = known.map(|manifest| (&manifest.location, manifest)).collect();
    let manifest = |holder: &Location, path: &str, entry: Option<&ManifestFile>| {
        let location = reading.locate(holder, path)?;
        match (known.get(&location), entry) {
            (Some(manifest), _) => Ok(Arc::clone(manifest)),
            (None, Some(entry)) => Manifest::listed(location, entry, &metadata.table, schema).map(Arc::new),
            (None, None) => Ok(Arc::new(Manifest::unlisted(location))),
        }
    };
    if let Some(paths) = metadata.unlisted_manifests.get(&snapshot.snapshot_id()) {
        return paths.iter().map(|path| manifest(&metadata.file, path, None)).collect();
    }
    let list_file = reading.locate(&metadata.file, snapshot.manifest_list())?;
    let (bytes, version) = (context.lake.stores.read_whole(&list_file).await?, metadata.table.format_version());
    let parse = move || {
        AvroFile::check(&bytes)?;
        ManifestList::parse_with_version(&bytes, version).map_err(|error| error.to_string())
    };
    let list = blocking(move || Ok(parse())).await?;
    let list = list.map_err(|error| damaged(&list_file, "an Iceberg manifest list", error))?;
    let live = list.entries().iter().filter(|entry| entry.has_added_files() || entry.has_existing_files());
    live.map(|entry| manifest(&list_file, &entry.manifest_path, Some(entry))).collect()
}

#[async_trait]
impl TableVersion for IcebergVersion {
    fn info(&self) -> &Arc<TableInfo> {
        &self.reading.info
    }

    async fn id(&self) -> Result<VersionId> {
        Ok(self.id)
    }

    async fn splits(&self, predicate: &Predicate) -> Result<Vec<Arc<Split>>> {
        self.plan(predicate).await.map_err(|error| self.context.blame(error))
    }

    fn split_count(&self) -> Option<usize> {
        self.data_manifests.iter().map(|manifest| manifest.file_count).sum()
    }

    async fn past(&self, as_of: &AsOf) -> Result<Arc<dyn TableVersion>> {
        self.past.get(as_of, self.load_past(as_of)).await
    }

    fn history_mark(&self) -> Option<HistoryMark> {
        Some(self.mark())
    }

    async fn changes_since(&self, earlier: &[Arc<Split>], mark: Option<&HistoryMark>) -> Result<Changes> {
        let plain = Changes::between(earlier, &self.splits(&Predicate::Always).await?);
        let Some(mark) = plain.worth_explaining(mark) else { return Ok(plain) };
        Ok(plain.without(self.compactions_since(mark).await))
    }

    fn files(&self) -> Arc<dyn FileAccess> {
        self.context.lake.stores.clone()
    }
}

impl fmt::Debug for IcebergVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:x}", self.context.name, self.id.0)
    }
}
