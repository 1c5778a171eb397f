//! Every split that a view's rows were computed from, kept on disk so that the next delta can read what has gone.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use hydrofoil_cache::FileKey;
use hydrofoil_catalog::{
    ColumnBinding, DeleteFiles, Deletes, FileFormat, HistoryMark, Predicate, Split, TableInfo, TableVersion, VersionId,
};
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_storage::{Metadata, NativeTable, Transaction};
use serde::{Deserialize, Serialize};

use crate::job::Job;

const DOCUMENT: &str = "basis";

#[derive(Serialize, Deserialize)]
pub(crate) struct Basis {
    /// Of the view's table. Documents are not part of a snapshot, so this may be a later one than a reader's.
    version: u64,
    meaning: u128,
    tables: Vec<TableBasis>,
}

/// What splits share in memory is stored once, or a table would take the product of its data and delete files.
#[derive(Serialize, Deserialize)]
pub(crate) struct TableBasis {
    name: TableName,
    /// A digest of its location and schema.
    shape: u128,
    pub mark: Option<HistoryMark>,
    /// The id of its version.
    #[serde(default)]
    pub version: Option<u128>,
    /// The sum of the splits' identities, which shows that they were read back as they were.
    checksum: u128,
    splits: Vec<StoredSplit>,
    formats: Vec<FileFormat>,
    bindings: Vec<ColumnBinding>,
    delete_lists: Vec<Arc<[FileKey]>>,
}

#[derive(Serialize, Deserialize)]
struct StoredSplit {
    /// Without bounds, and without what the other fields give.
    split: Split,
    format: usize,
    binding: usize,
    /// For each of its deletes that has a list of files: which list, and where in it the split's files start.
    delete_files: Vec<(usize, usize)>,
}

impl Basis {
    /// `None` if there is none for the rows and the definition that `job` starts from.
    pub async fn load(metadata: &Metadata, job: &Job<'_>) -> Option<Self> {
        // One that cannot be read, such as another release's, costs a refresh without deltas and no more.
        let basis: Self = metadata.document(job.view.id, DOCUMENT).await.ok()??;
        (basis.version == job.table.version && basis.meaning == job.definition.meaning).then_some(basis)
    }

    /// Records the versions that `job` pins, as the basis of that version of the view.
    pub async fn save(transaction: &mut Transaction, job: &Job<'_>, version: u64) -> Result<()> {
        let (mut tables, mut native) = (Vec::new(), Vec::new());
        for name in job.definition.scans.keys() {
            let pinned = job.resolved.version(name)?;
            let splits = pinned.splits(&Predicate::Always).await?;
            tables.push(TableBasis::new(name, &**pinned, pinned.id().await?, &splits)?);
            native.extend(splits.into_iter().filter(|split| split.index.is_some()));
        }
        job.table.retain_files(transaction, native.iter().map(Arc::as_ref))?;
        transaction.put_document(job.view.id, DOCUMENT, &Self { version, meaning: job.definition.meaning, tables })
    }

    pub fn forget(transaction: &mut Transaction, table: &NativeTable) -> Result<()> {
        transaction.delete_document(table.id, DOCUMENT);
        table.retain_files(transaction, std::iter::empty())
    }

    /// `None` if the table has moved or has another schema.
    pub fn table(&self, name: &TableName, now: &TableInfo) -> Option<&TableBasis> {
        self.tables.iter().find(|table| table.name == *name && shape(now).is_ok_and(|shape| shape == table.shape))
    }
}

impl TableBasis {
    fn new(name: &TableName, version: &dyn TableVersion, id: VersionId, splits: &[Arc<Split>]) -> Result<Self> {
        let (mut formats, mut bindings, mut lists) = (Shared::default(), Shared::default(), Shared::default());
        let no_files = DeleteFiles::new(Vec::new());
        let mut store = |split: &Arc<Split>| {
            let mut stored = Split { bounds: Vec::new(), ..Split::clone(split) };
            let format = match std::mem::replace(&mut stored.format, FileFormat::Parquet) {
                FileFormat::Rows(rows) => formats.place(Arc::as_ptr(&rows) as usize, FileFormat::Rows(rows)),
                FileFormat::Parquet => formats.place(0, FileFormat::Parquet),
                FileFormat::Orc(None) => formats.place(1, FileFormat::Orc(None)),
                FileFormat::Orc(Some(hive)) => formats.place(Arc::as_ptr(&hive) as usize, FileFormat::Orc(Some(hive))),
                own => formats.place(Arc::as_ptr(split) as usize, own),
            };
            let binding = std::mem::replace(&mut stored.binding, ColumnBinding::Name);
            let mut place = |files: &mut DeleteFiles| {
                let files = std::mem::replace(files, no_files.clone());
                (lists.place(files.list().as_ptr() as usize, Arc::clone(files.list())), files.first())
            };
            let delete_files = stored.deletes.iter_mut().filter_map(files_of).map(&mut place).collect();
            StoredSplit { split: stored, format, binding: bindings.place(binding.clone(), binding), delete_files }
        };
        Ok(Self {
            name: name.clone(),
            shape: shape(version.info())?,
            mark: version.history_mark(),
            version: Some(id.0),
            checksum: checksum(splits),
            splits: splits.iter().map(&mut store).collect(),
            formats: formats.values,
            bindings: bindings.values,
            delete_lists: lists.values,
        })
    }

    pub fn splits(&self) -> Option<Vec<Arc<Split>>> {
        let lists: Vec<_> = self.delete_lists.iter().map(|list| DeleteFiles::new(list.to_vec())).collect();
        let restore = |stored: &StoredSplit| {
            let (format, binding) = (self.formats.get(stored.format)?, self.bindings.get(stored.binding)?);
            let mut split = Split { format: format.clone(), binding: binding.clone(), ..stored.split.clone() };
            let mut places = stored.delete_files.iter();
            for files in split.deletes.iter_mut().filter_map(files_of) {
                let (list, first) = places.next()?;
                *files = lists.get(*list)?.starting_at(*first)?;
            }
            Some(Arc::new(split))
        };
        self.splits.iter().map(restore).collect::<Option<Vec<_>>>().filter(|splits| checksum(splits) == self.checksum)
    }
}

struct Shared<K, V> {
    places: HashMap<K, usize>,
    values: Vec<V>,
}

impl<K, V> Default for Shared<K, V> {
    fn default() -> Self {
        Self { places: HashMap::new(), values: Vec::new() }
    }
}

impl<K: Hash + Eq, V> Shared<K, V> {
    fn place(&mut self, key: K, value: V) -> usize {
        *self.places.entry(key).or_insert_with(|| {
            self.values.push(value);
            self.values.len() - 1
        })
    }
}

fn files_of(deletes: &mut Deletes) -> Option<&mut DeleteFiles> {
    match deletes {
        Deletes::Positions { files, .. } | Deletes::Equality { files, .. } => Some(files),
        _ => None,
    }
}

fn checksum(splits: &[Arc<Split>]) -> u128 {
    splits.iter().fold(0, |sum, split| sum.wrapping_add(split.identity()))
}

fn shape(info: &TableInfo) -> Result<u128> {
    // Through a JSON value, which orders the keys of a field's metadata.
    let mut value = serde_json::to_value((&info.location, &info.schema)).map_err(Error::internal)?;
    value.sort_all_objects();
    Ok(xxhash_rust::xxh3::xxh3_128(value.to_string().as_bytes()))
}
