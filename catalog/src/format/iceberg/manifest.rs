//! Manifests: their entries as splits and delete files, read when a statement first needs them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_conf::Result;
use iceberg::spec::{self, Literal, ManifestContentType, ManifestFile, PrimitiveType, TableMetadata, Transform, Type};
use tokio::sync::OnceCell;

use super::deletes::{DeleteFile, Placement};
use super::entry::{Content, Entries, Entry};
use super::partition::{self, Bucket, SpecField, datum};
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
    files: OnceCell<Files>,
}

#[derive(Default)]
pub struct Files {
    pub data: Vec<PlannedFile>,
    pub deletes: Vec<DeleteFile>,
}

pub struct PlannedFile {
    /// Without deletes, which differ between the versions that share the manifest.
    pub split: Arc<Split>,
    pub buckets: Vec<Bucket>,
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
            files: OnceCell::new(),
        }
    }

    pub fn column_bounds(&self, column: usize) -> ColumnBounds {
        self.bounds.get(&column).cloned().unwrap_or_default()
    }

    pub fn is_loaded(&self) -> bool {
        self.files.initialized()
    }

    pub async fn files(self: &Arc<Self>, stores: &Arc<Stores>, reading: &Arc<Reading>) -> Result<&Files> {
        let load = || async {
            let bytes = stores.read_whole(&self.location).await?;
            let (manifest, stores, reading) = (self.clone(), stores.clone(), reading.clone());
            blocking(move || manifest.parse(&bytes, &stores, &reading)).await
        };
        self.files.get_or_try_init(load).await
    }

    fn parse(&self, bytes: &[u8], stores: &Stores, reading: &Reading) -> Result<Files> {
        let refuse = |cause: String| damaged(&self.location, "an Iceberg manifest", cause);
        let entries = Entries::new(bytes, self.sequence_number).map_err(refuse)?;
        let spec_id = self.spec_id.or(entries.spec_id()).unwrap_or(0);
        let spec = reading.specs.get(&spec_id);
        let spec = spec.ok_or_else(|| refuse(format!("the table has no partition spec {spec_id}")))?;
        // The Avro library takes a fixed-size UUID for one that starts with its length.
        if spec.iter().any(|field| field.transform == Transform::Identity && field.value_type == PrimitiveType::Uuid) {
            return Err(unreadable("Iceberg tables partitioned by the identity of a uuid"));
        }
        let mut files = Files::default();
        for entry in entries {
            let entry = entry.map_err(refuse)?;
            require_readable(&entry)?;
            if (entry.content == Content::Data) != (self.content == ManifestContentType::Data) {
                return Err(refuse("it mixes data files and delete files".to_owned()));
            }
            let values = partition_values(&entry, spec).map_err(refuse)?;
            let placement = Placement {
                sequence_number: entry.sequence_number,
                spec_id,
                partition: values.iter().map(|value| value.as_ref().and_then(|value| datum(value.literal()))).collect(),
            };
            let tag = FileTag::Immutable(reading.table_uuid.clone());
            let file = stores.key(&reading.locate(&self.location, &entry.path)?, entry.size, tag);
            match entry.content {
                Content::Data => files.data.push(plan(&entry, file, placement, spec, values, reading)),
                _ => files.deletes.push(DeleteFile::new(entry, file, placement).map_err(refuse)?),
            }
        }
        Ok(files)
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

fn plan(
    entry: &Entry,
    file: FileKey,
    placement: Placement,
    spec: &[SpecField],
    values: Vec<Option<spec::Datum>>,
    reading: &Reading,
) -> PlannedFile {
    let fields = reading.info.schema.fields();
    let bounds =
        reading.columns.iter().zip(fields).map(|(column, field)| column_bounds(entry, column, field.data_type()));
    let mut split = Split {
        format: entry.file_format(),
        row_count: Some(entry.row_count),
        bounds: bounds.collect(),
        binding: reading.binding.clone(),
        ..parquet_split(file)
    };
    let (mut labels, mut buckets) = (Vec::new(), Vec::new());
    for ((field, typed), value) in spec.iter().zip(values).zip(placement.partition.iter()) {
        let value_type = Type::Primitive(field.value_type.clone());
        let label = field.transform.to_human_string(&value_type, typed.map(Literal::from).as_ref());
        labels.push(format!("{}={label}", field.name));
        let Some(column) = reading.columns.iter().position(|column| column.id == field.source_id) else { continue };
        match (field.transform, value.clone().unwrap_or(Datum::Null)) {
            (Transform::Identity, value) => split.constants.push((column, value)),
            (Transform::Bucket(count), Datum::Int(number)) => buckets.push(Bucket { column, count, number }),
            (transform, value) => {
                let implied = partition::source_bounds(transform, fields[column].data_type(), &value, &value);
                let known = &mut split.bounds[column];
                known.min = known.min.take().max(implied.min);
                known.max = known.max.take().into_iter().chain(implied.max).min();
            }
        }
    }
    split.partition = labels.join("/").into();
    PlannedFile { split: Arc::new(split), buckets, recorded_path: entry.path.as_str().into(), placement }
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
