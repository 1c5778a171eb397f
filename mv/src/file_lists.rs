//! The lists of base files behind a view's digests. They stay on disk, one document for each unit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use hydrofoil_catalog::{Datum, FileAccess, Predicate, Split, TableInfo, TableVersion, VersionId};
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_engine::row_number_field;
use hydrofoil_storage::{Metadata, Transaction};
use serde::{Deserialize, Serialize};

use crate::sources::{Files, Sources};

/// The document of the files that all units depend on.
const COMMON: &str = "common";

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct ListedFile {
    table: TableName,
    partition: Arc<str>,
    file: String,
    /// [`Split::identity`], in hexadecimal.
    identity: String,
}

/// Rewrites the lists of `units`, and returns for each table the partitions whose files differ from the old lists.
pub(crate) async fn replace(
    metadata: &Metadata,
    transaction: &mut Transaction,
    view_id: u64,
    sources: &Sources,
    units: BTreeSet<&String>,
) -> Result<BTreeMap<String, Vec<String>>> {
    let lists = units.into_iter().map(|key| (key.as_str(), sources.units.get(key).map(|unit| &unit.files)));
    let mut changed: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (key, files) in lists.chain([(COMMON, Some(&sources.common))]).collect::<Vec<_>>() {
        let old: BTreeSet<ListedFile> = metadata.document(view_id, key).await?.unwrap_or_default();
        let new = files.map(list).unwrap_or_default();
        for ListedFile { table, partition, .. } in old.symmetric_difference(&new) {
            let partition = if partition.is_empty() { &table.table } else { partition.as_ref() };
            changed.entry(table.to_string()).or_default().insert(partition.to_owned());
        }
        if new.is_empty() {
            transaction.delete_document(view_id, key);
        } else if new != old {
            transaction.put_document(view_id, key, &new)?;
        }
    }
    Ok(changed.into_iter().map(|(table, partitions)| (table, Vec::from_iter(partitions))).collect())
}

fn list(files: &Files) -> BTreeSet<ListedFile> {
    let listed = |table: &TableName, split: &Split| ListedFile {
        table: table.clone(),
        partition: Arc::clone(&split.partition),
        file: split.file.to_string(),
        identity: format!("{:032x}", split.identity()),
    };
    files.iter().flat_map(|(table, splits)| splits.iter().map(move |split| listed(table, split))).collect()
}

/// See [`Restricted::with_addresses`].
pub async fn with_addresses(version: &Arc<dyn TableVersion>) -> Result<Arc<dyn TableVersion>> {
    Ok(Restricted::with_addresses(version).await?)
}

/// Some of a version's files, scanned as if they were the table.
#[derive(Debug)]
pub(crate) struct Restricted {
    version: Arc<dyn TableVersion>,
    info: Arc<TableInfo>,
    splits: Vec<Arc<Split>>,
}

impl Restricted {
    pub fn new(version: &Arc<dyn TableVersion>, splits: Vec<Arc<Split>>) -> Arc<Self> {
        Arc::new(Self { version: Arc::clone(version), info: Arc::clone(version.info()), splits })
    }

    /// All of a native table, with two more columns: the position of each row's split, and its number within that.
    pub async fn with_addresses(version: &Arc<dyn TableVersion>) -> Result<Arc<Self>> {
        let stored = version.info().schema.fields();
        let address = [Field::new("\u{1f}split", DataType::Int64, true), row_number_field("\u{1f}row")].map(Arc::new);
        let schema = Arc::new(Schema::new(Vec::from_iter(stored.iter().cloned().chain(address))));
        let numbered = |(split, position): (Arc<Split>, i128)| {
            Arc::new(Split { constants: vec![(stored.len(), Datum::Int(position))], ..Split::clone(&split) })
        };
        let splits = version.splits(&Predicate::Always).await?.into_iter().zip(0..).map(numbered).collect();
        let info = Arc::new(TableInfo { schema, ..TableInfo::clone(version.info()) });
        Ok(Arc::new(Self { version: Arc::clone(version), info, splits }))
    }
}

#[async_trait]
impl TableVersion for Restricted {
    fn info(&self) -> &Arc<TableInfo> {
        &self.info
    }

    async fn id(&self) -> Result<VersionId> {
        Err(Error::internal("part of a table has no version"))
    }

    async fn splits(&self, predicate: &Predicate) -> Result<Vec<Arc<Split>>> {
        Ok(self.splits.iter().filter(|split| split.may_match(predicate)).cloned().collect())
    }

    fn files(&self) -> Arc<dyn FileAccess> {
        self.version.files()
    }
}
