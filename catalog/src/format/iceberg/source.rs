//! Which metadata file is a table's current one.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use hydrofoil_conf::{Error, Result};
use iceberg::spec::{SnapshotReference, TableMetadata};

use crate::format::{Context, damaged};
use crate::lake_table::Lake;
use crate::metastore::ServedTable;
use crate::store::{ListedFile, Location, Stores, Survey};
use crate::{blocking, unreadable};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const LARGEST_METADATA_BYTES: u64 = 1 << 30;

#[derive(PartialEq)]
pub enum IcebergSource {
    /// The file that a metastore names.
    Registered(Location),
    /// What a REST catalog sent.
    Served(Arc<ServedTable>),
    /// The files that may be the current one, highest number first. There is usually one.
    Folder { root: Location, candidates: Vec<ListedFile> },
}

pub struct Metadata {
    pub file: Location,
    /// Where a directory catalog found the table.
    pub folder: Option<Location>,
    pub table: TableMetadata,
    /// Branches and tags, which the parser does not tell apart.
    pub references: HashMap<String, SnapshotReference>,
    /// By snapshot id, for the snapshots that have no manifest list.
    pub unlisted_manifests: HashMap<i64, Vec<String>>,
}

#[derive(serde::Deserialize)]
struct References {
    refs: Option<HashMap<String, SnapshotReference>>,
}

impl IcebergSource {
    /// `version-hint.text` is not read: writers update it after the commit, if at all.
    pub async fn find(root: &Location, survey: &mut Survey) -> Result<Option<Self>> {
        let mut candidates = survey.files(&root.join("metadata"), "", is_metadata_file).await?;
        let Some(highest) = candidates.iter().map(number).max() else { return Ok(None) };
        // A table that was dropped without its files and created again counts from zero, beside the old numbers.
        let latest = candidates.iter().map(|file| file.modified).max();
        candidates.retain(|file| number(file) == highest || Some(file.modified) == latest);
        candidates.sort_by(|a, b| (number(b), &b.name).cmp(&(number(a), &a.name)));
        candidates.iter().for_each(|file| survey.watch(file));
        Ok(Some(Self::Folder { root: root.clone(), candidates }))
    }

    /// `context`, with the credentials that the table's files are read with.
    pub fn context(&self, context: &Context) -> Context {
        let Self::Served(table) = self else { return context.clone() };
        Context { lake: Arc::new(Lake { stores: table.stores.clone(), ..(*context.lake).clone() }), ..context.clone() }
    }

    pub async fn read(&self, stores: &Stores) -> Result<Metadata> {
        let (root, candidates) = match self {
            Self::Registered(file) => return read_metadata(stores, file).await,
            Self::Served(table) => return parse_metadata(table.metadata.clone(), table.file.clone()).await,
            Self::Folder { root, candidates } => (root, candidates),
        };
        let mut current: Option<(&ListedFile, Metadata)> = None;
        let mut rival = None;
        for file in candidates {
            let metadata = read_metadata(stores, &Location::of(&file.key)).await?;
            match &current {
                Some((chosen, other)) if other.table.uuid() == metadata.table.uuid() => {
                    rival = rival.or((number(chosen) == number(file)).then_some(file));
                }
                Some((_, other)) if other.table.last_updated_ms() >= metadata.table.last_updated_ms() => {}
                _ => (current, rival) = (Some((file, metadata)), None),
            }
        }
        let (file, metadata) = current.ok_or_else(|| Error::internal("an Iceberg folder has no metadata file"))?;
        if let Some(rival) = rival {
            return Err(Error::invalid(format!(
                "either {} or {} may be its current Iceberg metadata; read it through its metastore, \
                 or remove the file that was never committed",
                file.key, rival.key
            )));
        }
        Ok(Metadata { folder: Some(root.clone()), ..metadata })
    }
}

pub fn is_metadata_file(name: &str) -> bool {
    !name.starts_with('.') && name.trim_end_matches(".gz").ends_with(".metadata.json") && number_in(name).is_some()
}

fn number(file: &ListedFile) -> Option<u64> {
    number_in(&file.name)
}

/// Names are `v7.metadata.json` or `00007-UUID.metadata.json`. One that is only a UUID is a commit in progress.
fn number_in(name: &str) -> Option<u64> {
    const UUID_BYTES: usize = 36;
    let stem = name.split('.').next()?;
    let digits = stem.strip_prefix('v').or_else(|| stem.split('-').next().filter(|_| stem.len() != UUID_BYTES))?;
    digits.parse().ok()
}

async fn read_metadata(stores: &Stores, file: &Location) -> Result<Metadata> {
    parse_metadata(stores.read_whole(file).await?, file.clone()).await
}

async fn parse_metadata(mut bytes: Bytes, file: Location) -> Result<Metadata> {
    blocking(move || {
        let refuse = |cause: &dyn std::fmt::Display| damaged(&file, "Iceberg metadata", cause);
        if bytes.starts_with(&GZIP_MAGIC) {
            let mut plain = Vec::new();
            let mut decoder = flate2::read::GzDecoder::new(&bytes[..]).take(LARGEST_METADATA_BYTES);
            decoder.read_to_end(&mut plain).map_err(|error| refuse(&error))?;
            bytes = plain.into();
        }
        let (table, unlisted_manifests) = match serde_json::from_slice(&bytes) {
            Ok(table) => (table, HashMap::new()),
            Err(error) => {
                parse_leniently(&bytes).ok_or_else(|| unknown_feature(&bytes).unwrap_or_else(|| refuse(&error)))?
            }
        };
        let References { refs } = serde_json::from_slice(&bytes).map_err(|error| refuse(&error))?;
        Ok(Metadata { file, folder: None, table, references: refs.unwrap_or_default(), unlisted_manifests })
    })
    .await
}

/// For two forms that the parser rejects: snapshots of version 1 that name their manifests themselves, and initial
/// defaults that a writer put in a table of version 2.
fn parse_leniently(bytes: &[u8]) -> Option<(TableMetadata, HashMap<i64, Vec<String>>)> {
    let mut json: serde_json::Value = serde_json::from_slice(bytes).ok()?;
    let mut manifests = HashMap::new();
    if json["format-version"] == 2 {
        json["format-version"] = 3.into();
        json["next-row-id"] = 0.into();
    }
    for snapshot in json.get_mut("snapshots").and_then(|list| list.as_array_mut()).into_iter().flatten() {
        let snapshot = snapshot.as_object_mut()?;
        snapshot.entry("sequence-number").or_insert(0.into());
        if let Some(paths) = snapshot.remove("manifests").filter(|_| !snapshot.contains_key("manifest-list")) {
            manifests.insert(snapshot.get("snapshot-id")?.as_i64()?, serde_json::from_value(paths).ok()?);
            snapshot.insert("manifest-list".to_owned(), "".into());
        }
    }
    Some((serde_json::from_value(json).ok()?, manifests))
}

/// The parser says only that no format version matched, so this looks for what it does not know.
fn unknown_feature(bytes: &[u8]) -> Option<Error> {
    let json: serde_json::Value = serde_json::from_slice(bytes).ok()?;
    let list = |value: &serde_json::Value| value.as_array().cloned().unwrap_or_default();
    if let Some(version @ 4..) = json["format-version"].as_u64() {
        return Some(unreadable(format_args!("Iceberg tables of format version {version}")));
    }
    let mut columns = list(&json["schemas"]).into_iter().flat_map(|schema| list(&schema["fields"]));
    let column =
        columns.find(|column| serde_json::from_value::<iceberg::spec::Type>(column["type"].clone()).is_err())?;
    Some(crate::format::types::unknown(&column["type"]).context(format_args!("column `{}`", column["name"].as_str()?)))
}
