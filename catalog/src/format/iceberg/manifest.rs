//! Manifests: their entries as splits and delete files, read when a statement first needs them.
//!
//! An entry stays an Avro record, at a fraction of the size, until a statement reads its partition.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::DataType;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_conf::{Error, Result};
use iceberg::spec::{self, Literal, ManifestContentType, ManifestFile, PrimitiveType, TableMetadata, Transform, Type};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::deletes::{DeleteFile, Placement};
use super::entry::{Content, Entries, Entry};
use super::partition::{self, Bucket, SpecField, datum};
use crate::avro_limits::AvroFile;
use crate::format::damaged;
use crate::format::version::parquet_split;
use crate::store::{Location, Stores};
use crate::{ColumnBinding, ColumnBounds, Datum, Split, TableInfo, WriterClock, blocking, unreadable};

/// All that decides which splits a manifest yields, apart from the manifest.
#[derive(PartialEq)]
pub struct Reading {
    pub info: Arc<TableInfo>,
    /// The columns of `info`, as Iceberg has them.
    pub columns: Vec<spec::NestedFieldRef>,
    pub specs: HashMap<i32, Vec<SpecField>>,
    pub binding: ColumnBinding,
    pub table_uuid: Arc<str>,
    /// The location that the metadata records, and the folder that the table was found in.
    pub relocation: Option<(String, Location)>,
}

pub struct Manifest {
    pub location: Location,
    pub content: ManifestContentType,
    pub file_count: Option<usize>,
    /// Without a manifest list, only the manifest's own header has it.
    spec_id: Option<i32>,
    sequence_number: i64,
    /// What the manifest list says of the partitions in it.
    bounds: HashMap<usize, ColumnBounds>,
    contents: OnceCell<Contents>,
}

struct Contents {
    entries: Entries,
    spec_id: i32,
    partitions: Vec<Partition>,
}

/// The entries of a manifest that have the same partition values.
pub struct Partition {
    label: Arc<str>,
    values: Arc<[Option<Datum>]>,
    constants: Vec<(usize, Datum)>,
    /// What transforms other than identities and buckets say of their columns.
    implied: Vec<(usize, ColumnBounds)>,
    pub buckets: Vec<Bucket>,
    /// Emptied when `files` is set.
    records: Mutex<Vec<u8>>,
    files: OnceLock<Files>,
}

/// Some of a manifest's partitions, each with its number.
pub struct Chosen<'a> {
    pub partition_count: usize,
    pub files: Vec<(usize, &'a Files)>,
}

#[derive(Default)]
pub struct Files {
    pub data: Vec<PlannedFile>,
    pub deletes: Vec<DeleteFile>,
}

pub struct PlannedFile {
    /// Without deletes, which differ between the versions that share the manifest.
    pub split: Arc<Split>,
    /// As delete files name it.
    pub recorded_path: Arc<str>,
    pub placement: Placement,
}

impl Reading {
    /// `holder` is the metadata file that `reference` is in.
    /// A table that was copied to another folder is read from the copy, not from where it was written.
    pub fn locate(&self, holder: &Location, reference: &str) -> Result<Location> {
        if let Some((recorded, folder)) = &self.relocation
            && let Some(rest) = reference.trim_start_matches("./").strip_prefix(recorded.trim_start_matches("./"))
            && let Some(relative) = rest.strip_prefix('/')
        {
            return holder.follow(&folder.join(relative).to_string());
        }
        holder.follow(reference)
    }
}

impl Manifest {
    pub fn listed(
        location: Location,
        entry: &ManifestFile,
        metadata: &TableMetadata,
        schema: &spec::Schema,
    ) -> Result<Self> {
        if entry.key_metadata.as_ref().is_some_and(|key| !key.is_empty()) {
            return Err(unreadable("encrypted Iceberg tables"));
        }
        let spec = metadata.partition_spec_by_id(entry.partition_spec_id);
        let summaries = spec.iter().flat_map(|spec| spec.fields()).zip(entry.partitions.iter().flatten());
        let counts = entry.added_files_count.zip(entry.existing_files_count);
        Ok(Self {
            content: entry.content,
            file_count: counts.map(|(added, kept)| added as usize + kept as usize),
            spec_id: Some(entry.partition_spec_id),
            sequence_number: entry.sequence_number,
            bounds: summaries
                .filter_map(|(field, summary)| partition::summary_bounds(field, summary, schema))
                .collect(),
            ..Self::unlisted(location)
        })
    }

    /// Version 1 lets a snapshot name its manifests itself.
    pub fn unlisted(location: Location) -> Self {
        Self {
            location,
            content: ManifestContentType::Data,
            file_count: None,
            spec_id: None,
            sequence_number: 0,
            bounds: HashMap::new(),
            contents: OnceCell::new(),
        }
    }

    pub fn column_bounds(&self, column: usize) -> ColumnBounds {
        self.bounds.get(&column).cloned().unwrap_or_default()
    }

    pub async fn files(
        self: &Arc<Self>,
        stores: &Arc<Stores>,
        reading: &Arc<Reading>,
        is_wanted: impl Fn(&Partition) -> bool,
    ) -> Result<Chosen<'_>> {
        let owned = || (self.clone(), stores.clone(), reading.clone());
        let load = || {
            Box::pin(async {
                let (bytes, (manifest, _, reading)) = (stores.read_whole(&self.location).await?, owned());
                blocking(move || manifest.group(&bytes, &reading)).await
            })
        };
        let partitions = &self.contents.get_or_try_init(load).await?.partitions;
        let wanted: Vec<usize> = (0..partitions.len()).filter(|at| is_wanted(&partitions[*at])).collect();
        let missing: Vec<usize> = wanted.iter().copied().filter(|at| partitions[*at].files.get().is_none()).collect();
        if !missing.is_empty() {
            let (manifest, stores, reading) = owned();
            blocking(move || missing.into_iter().try_for_each(|at| manifest.decode(at, &stores, &reading))).await?;
        }
        let files = wanted.into_iter().filter_map(|at| Some((at, partitions[at].files.get()?))).collect();
        Ok(Chosen { partition_count: partitions.len(), files })
    }

    fn group(&self, bytes: &[u8], reading: &Reading) -> Result<Contents> {
        let refuse = |cause| self.refuse(cause);
        let file = AvroFile::check_header(bytes).map_err(refuse)?;
        let spec_id = self.spec_id.or_else(|| file.header("partition-spec-id")?.parse().ok()).unwrap_or(0);
        let spec = reading.specs.get(&spec_id);
        let spec = spec.ok_or_else(|| refuse(format!("the table has no partition spec {spec_id}")))?;
        // The Avro library takes a fixed-size UUID for one that starts with its length.
        if spec.iter().any(|field| field.transform == Transform::Identity && field.value_type == PrimitiveType::Uuid) {
            return Err(unreadable("Iceberg tables partitioned by the identity of a uuid"));
        }
        let (mut groups, mut numbers) = (Vec::<Vec<u8>>::new(), HashMap::<Vec<u8>, usize>::new());
        let add = |record: &[u8], partition: &[u8]| match numbers.get(partition) {
            Some(number) => groups[*number].extend(record),
            None => {
                numbers.insert(partition.to_vec(), groups.len());
                groups.push(record.to_vec());
            }
        };
        file.for_each_record(&["data_file", "partition"], add).map_err(refuse)?;
        let (entries, mut partitions) = (Entries::new(&file, self.sequence_number).map_err(refuse)?, Vec::new());
        for mut records in groups {
            let Some(first) = entries.of(&records).next().transpose().map_err(refuse)? else { continue };
            records.shrink_to_fit();
            partitions.push(Partition::new(partition_values(&first, spec).map_err(refuse)?, spec, reading, records));
        }
        Ok(Contents { entries, spec_id, partitions })
    }

    fn decode(&self, number: usize, stores: &Stores, reading: &Reading) -> Result<()> {
        let contents = self.contents.get().ok_or_else(|| Error::internal("a manifest was not loaded"))?;
        let partition = &contents.partitions[number];
        let (mut records, mut files) = (partition.records.lock(), Files::default());
        for entry in contents.entries.of(&records) {
            let entry = entry.map_err(|cause| self.refuse(cause))?;
            require_readable(&entry)?;
            if (entry.content == Content::Data) != (self.content == ManifestContentType::Data) {
                return Err(self.refuse("it mixes data files and delete files".to_owned()));
            }
            let placement = Placement {
                sequence_number: entry.sequence_number,
                spec_id: contents.spec_id,
                partition: partition.values.clone(),
            };
            let tag = FileTag::Immutable(reading.table_uuid.clone());
            let file = stores.key(&reading.locate(&self.location, &entry.path)?, entry.size, tag);
            match entry.content {
                Content::Data => files.data.push(partition.plan(&entry, file, placement, reading)),
                _ => files.deletes.push(DeleteFile::new(entry, file, placement).map_err(|cause| self.refuse(cause))?),
            }
        }
        // If another statement has held the lock first, its files stay.
        partition.files.get_or_init(|| files);
        *records = Vec::new();
        Ok(())
    }

    fn refuse(&self, cause: String) -> Error {
        damaged(&self.location, "an Iceberg manifest", cause)
    }
}

impl Partition {
    fn new(typed: Vec<Option<spec::Datum>>, spec: &[SpecField], reading: &Reading, records: Vec<u8>) -> Self {
        let values: Arc<[_]> = typed.iter().map(|value| datum(value.as_ref()?.literal())).collect();
        let (mut labels, mut constants, mut implied, mut buckets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for ((field, typed), value) in spec.iter().zip(typed).zip(values.iter()) {
            let value_type = Type::Primitive(field.value_type.clone());
            let label = field.transform.to_human_string(&value_type, typed.map(Literal::from).as_ref());
            labels.push(format!("{}={label}", field.name));
            let Some(column) = reading.columns.iter().position(|column| column.id == field.source_id) else { continue };
            match (field.transform, value.clone().unwrap_or(Datum::Null)) {
                (Transform::Identity, value) => constants.push((column, value)),
                (Transform::Bucket(count), Datum::Int(number)) => buckets.push(Bucket { column, count, number }),
                (transform, value) => {
                    let data_type = reading.info.schema.field(column).data_type();
                    implied.push((column, partition::source_bounds(transform, data_type, &value, &value)));
                }
            }
        }
        constants.shrink_to_fit();
        let (label, records) = (labels.join("/").into(), Mutex::new(records));
        Self { label, values, constants, implied, buckets, records, files: OnceLock::new() }
    }

    pub fn column_bounds(&self, column: usize) -> ColumnBounds {
        let implied = self.implied.iter().find(|(bounded, _)| *bounded == column);
        implied.map_or_else(|| ColumnBounds::among_constants(&self.constants, column), |(_, bounds)| bounds.clone())
    }

    fn plan(&self, entry: &Entry, file: FileKey, placement: Placement, reading: &Reading) -> PlannedFile {
        let columns = reading.columns.iter().zip(reading.info.schema.fields());
        let mut split = Split {
            format: entry.file_format(),
            partition: self.label.clone(),
            constants: self.constants.clone(),
            row_count: Some(entry.row_count),
            bounds: columns.map(|(column, field)| column_bounds(entry, column, field.data_type())).collect(),
            binding: reading.binding.clone(),
            ..parquet_split(file)
        };
        for (column, implied) in self.implied.iter().cloned() {
            let known = &mut split.bounds[column];
            known.min = known.min.take().max(implied.min);
            known.max = known.max.take().into_iter().chain(implied.max).min();
        }
        PlannedFile { split: Arc::new(split), recorded_path: entry.path.as_str().into(), placement }
    }
}

fn partition_values(entry: &Entry, spec: &[SpecField]) -> Result<Vec<Option<spec::Datum>>, String> {
    if entry.partition.len() != spec.len() {
        return Err(format!("the partition of {} does not fit its partition spec", entry.path));
    }
    let value = |(bytes, field): (&Option<Vec<u8>>, &SpecField)| {
        let value = bytes.as_ref().map(|bytes| spec::Datum::try_from_bytes(bytes, field.value_type.clone()));
        value
            .transpose()
            .map_err(|_| format!("the partition value `{}` of {} has another type", field.name, entry.path))
    };
    entry.partition.iter().zip(spec).map(value).collect()
}

fn require_readable(entry: &Entry) -> Result<()> {
    let feature = match (entry.content, entry.format.as_str()) {
        _ if entry.is_encrypted => "encrypted Iceberg tables".to_owned(),
        (_, "PARQUET" | "ORC") | (Content::PositionDeletes, "PUFFIN") => return Ok(()),
        (_, format) => format!("{format} files in Iceberg tables"),
    };
    Err(unreadable(feature).context(format_args!("found {}", entry.path)))
}

fn column_bounds(entry: &Entry, column: &spec::NestedField, data_type: &DataType) -> ColumnBounds {
    let Some(primitive) = column.field_type.as_primitive_type() else { return ColumnBounds::default() };
    // ORC's statistics have milliseconds, and before 1970 may be a second off.
    let is_coarse = entry.format == "ORC" && matches!(data_type, DataType::Timestamp(..));
    let widened = |bound: Datum, outwards: i128| match bound {
        Datum::Int(micros) if is_coarse => Datum::Int(micros + outwards * 1_001_000),
        exact => exact,
    };
    let bound = |bounds: &HashMap<i32, Vec<u8>>| {
        partition::bound(&spec::Datum::try_from_bytes(bounds.get(&column.id)?, primitive.clone()).ok()?, data_type)
            .filter(|bound| !WriterClock::may_move(bound, data_type))
    };
    let null_count = entry.null_counts.get(&column.id);
    ColumnBounds {
        min: bound(&entry.lower_bounds).map(|min| widened(min, -1)),
        max: bound(&entry.upper_bounds).map(|max| match (widened(max, 1), data_type) {
            // Metadata that is converted from a Delta log keeps Delta's maxima, which are cut to milliseconds.
            (Datum::Int(time), DataType::Timestamp(..)) if time % 1000 == 0 => Datum::Int(time + 999),
            (max, _) => max,
        }),
        no_nulls: null_count == Some(&0),
        only_nulls: null_count == Some(&entry.row_count),
    }
}
