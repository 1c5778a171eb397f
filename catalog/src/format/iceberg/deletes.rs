//! Which delete files apply to which data file, by the specification's rules on partitions and sequence numbers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use hydrofoil_cache::FileKey;
use hydrofoil_conf::{Error, Result};
use iceberg::spec::Transform;

use super::entry::{Content, Entry};
use super::manifest::{PlannedFile, Reading};
use super::partition::SpecField;
use crate::{Datum, DeleteFiles, Deletes, FileFormat, RecordedPath, Split, field_id};

/// Of the column `file_path` in a position delete file.
const PATH_FIELD_ID: i32 = 2147483546;

pub struct Placement {
    pub sequence_number: i64,
    pub spec_id: i32,
    pub partition: Arc<[Option<Datum>]>,
}

pub struct DeleteFile {
    file: FileKey,
    format: FileFormat,
    placement: Placement,
    kind: Kind,
}

enum Kind {
    Vector {
        data_file: String,
        deletes: Deletes,
    },
    /// With the data file, if all its rows name one.
    Positions(Option<String>),
    /// The keys' field ids, sorted.
    Equality(Vec<i32>),
}

/// The data files that a delete file may apply to.
#[derive(PartialEq, Eq, Hash)]
enum Scope {
    Table,
    Partition(i32, Arc<[Option<Datum>]>),
    /// A path without its store.
    File(String),
}

/// A snapshot's delete files. Finding a data file's takes a few look-ups, however many there are.
#[derive(Default)]
pub struct DeleteIndex(HashMap<Scope, Scoped>);

#[derive(Default)]
struct Scoped {
    /// Each with its data file's store and its sequence number.
    vectors: Vec<(String, i64, Deletes)>,
    positions: Option<History>,
    /// Keys that cannot be resolved fail only the data files that they apply to.
    equalities: Vec<(Result<Arc<[FieldRef]>>, History)>,
}

/// Files in the order of their sequence numbers.
struct History {
    sequence_numbers: Vec<i64>,
    files: DeleteFiles,
}

impl DeleteFile {
    pub fn new(mut entry: Entry, file: FileKey, placement: Placement) -> Result<Self, String> {
        let format = entry.file_format();
        let lacks = |what: &str| format!("the entry of {} has no {what}", entry.path);
        let kind = if entry.content == Content::EqualityDeletes {
            entry.equality_ids.first().ok_or_else(|| lacks("equality ids"))?;
            entry.equality_ids.sort_unstable();
            Kind::Equality(entry.equality_ids)
        } else if entry.format == "PUFFIN" {
            let (start, size) = entry.content_offset.zip(entry.content_size).ok_or_else(|| lacks("offset or size"))?;
            Kind::Vector {
                data_file: entry.referenced_data_file.ok_or_else(|| lacks("referenced data file"))?,
                deletes: Deletes::Vector {
                    file: file.clone(),
                    bytes: start..start + size,
                    cardinality: entry.row_count,
                },
            }
        } else {
            let lowest = entry.lower_bounds.remove(&PATH_FIELD_ID);
            let only = lowest.filter(|lowest| Some(lowest) == entry.upper_bounds.get(&PATH_FIELD_ID));
            Kind::Positions(entry.referenced_data_file.or_else(|| String::from_utf8(only?).ok()))
        };
        Ok(Self { file, format, placement, kind })
    }

    fn scope(&self, reading: &Reading) -> Scope {
        let Placement { spec_id, partition, .. } = &self.placement;
        let is_void = |field: &SpecField| field.transform == Transform::Void;
        match &self.kind {
            Kind::Vector { data_file, .. } | Kind::Positions(Some(data_file)) => {
                Scope::File(RecordedPath::new(data_file).path.to_owned())
            }
            Kind::Equality(_) if reading.specs[spec_id].iter().all(is_void) => Scope::Table,
            Kind::Equality(_) | Kind::Positions(None) => Scope::Partition(*spec_id, partition.clone()),
        }
    }
}

impl DeleteIndex {
    /// `key` gives the field that holds the key with some id.
    pub fn new(files: Vec<&DeleteFile>, reading: &Reading, key: impl Fn(i32) -> Result<FieldRef>) -> Self {
        let mut scopes: HashMap<Scope, Vec<&DeleteFile>> = HashMap::new();
        files.into_iter().for_each(|file| scopes.entry(file.scope(reading)).or_default().push(file));
        let mut keys: HashMap<&[i32], Result<Arc<[FieldRef]>>> = HashMap::new();
        let mut index = HashMap::with_capacity(scopes.len());
        for (scope, files) in scopes {
            let (mut scoped, mut positions) = (Scoped::default(), Vec::new());
            let mut equalities: BTreeMap<&[i32], Vec<&DeleteFile>> = BTreeMap::new();
            for file in files {
                match &file.kind {
                    Kind::Vector { data_file, deletes } => {
                        let store = RecordedPath::new(data_file).store.to_owned();
                        scoped.vectors.push((store, file.placement.sequence_number, deletes.clone()));
                    }
                    Kind::Positions(_) => positions.push(file),
                    Kind::Equality(ids) => equalities.entry(ids).or_default().push(file),
                }
            }
            scoped.positions = (!positions.is_empty()).then(|| History::new(positions));
            for (ids, files) in equalities {
                let keys = keys.entry(ids).or_insert_with(|| ids.iter().map(|id| key(*id)).collect());
                scoped.equalities.push((keys.clone(), History::new(files)));
            }
            index.insert(scope, scoped);
        }
        Self(index)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// By their scope alone, whatever their sequence numbers.
    pub fn may_apply_to(&self, file: &PlannedFile) -> bool {
        self.scopes(file).iter().any(Option::is_some)
    }

    fn scopes(&self, file: &PlannedFile) -> [Option<&Scoped>; 3] {
        let Placement { spec_id, partition, .. } = &file.placement;
        let path = RecordedPath::new(&file.recorded_path).path.to_owned();
        [Scope::File(path), Scope::Partition(*spec_id, partition.clone()), Scope::Table].map(|scope| self.0.get(&scope))
    }

    /// The file's split, with the deletes that apply to it.
    pub fn split(&self, file: &PlannedFile, reading: &Reading) -> Result<Arc<Split>> {
        let Placement { sequence_number, spec_id, partition } = &file.placement;
        let path = RecordedPath::new(&file.recorded_path);
        let scopes = self.scopes(file);
        let scopes = || scopes.iter().flatten();

        let vectors = scopes().flat_map(|scoped| &scoped.vectors);
        let vectors = vectors.filter(|(store, written, _)| written >= sequence_number && path.may_be_in(store));
        let mut deletes: Vec<Deletes> = vectors.map(|(.., vector)| vector.clone()).collect();
        if deletes.len() > 1 {
            return Err(Error::external(format!(
                "{} has {} deletion vectors, and Iceberg allows one; roll the table back, or rewrite it",
                file.split.file,
                deletes.len()
            )));
        }
        // A vector holds all that position files delete.
        if deletes.is_empty() {
            let lists = scopes().filter_map(|scoped| scoped.positions.as_ref()?.since(*sequence_number));
            deletes.extend(lists.map(|files| Deletes::Positions { files, data_file: file.recorded_path.clone() }));
        }
        for (keys, history) in scopes().flat_map(|scoped| &scoped.equalities) {
            // An upsert deletes a key and adds its new row in one commit.
            let Some(files) = history.since(sequence_number.saturating_add(1)) else { continue };
            let keys = keys.clone()?;
            let identities = reading.specs[spec_id].iter().zip(partition.iter());
            let identities = identities.filter(|(field, _)| field.transform == Transform::Identity);
            let constants = identities.filter_map(|(field, value)| {
                let key = keys.iter().position(|key| field_id(key) == Some(field.source_id))?;
                Some((key, value.clone().unwrap_or(Datum::Null)))
            });
            deletes.push(Deletes::Equality { files, constants: constants.collect(), keys });
        }
        Ok(if deletes.is_empty() {
            file.split.clone()
        } else {
            Arc::new(Split { deletes, ..Split::clone(&file.split) })
        })
    }
}

impl History {
    fn new(mut files: Vec<&DeleteFile>) -> Self {
        files.sort_by_key(|file| (file.placement.sequence_number, &file.file.path));
        Self {
            sequence_numbers: files.iter().map(|file| file.placement.sequence_number).collect(),
            files: DeleteFiles::new(files.iter().map(|file| file.file.clone()).collect())
                .with_formats(files.iter().map(|file| file.format.clone()).collect()),
        }
    }

    /// Those with that sequence number or a higher one.
    fn since(&self, lowest: i64) -> Option<DeleteFiles> {
        self.files.starting_at(self.sequence_numbers.partition_point(|number| *number < lowest))
    }
}

#[cfg(test)]
mod tests;
