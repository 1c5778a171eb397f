//! The entries of a manifest, read by the Avro schema that it carries.
//!
//! The `iceberg` crate's reader needs the table's schema in the manifest's header, which not every writer repeats.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use apache_avro::GenericSingleObjectReader;
use apache_avro::headers::HeaderBuilder;
use apache_avro::types::Value;
use quick_cache::sync::Cache;

use crate::FileFormat;
use crate::avro_limits::AvroFile;

const ADDED: i64 = 1;
const DELETED: i64 = 2;

/// A live file. Values are in Iceberg's binary form of a single value, and maps are by field id.
pub struct Entry {
    pub content: Content,
    pub sequence_number: i64,
    pub path: String,
    pub format: String,
    pub is_encrypted: bool,
    pub size: u64,
    pub row_count: u64,
    /// One for each field of the partition spec.
    pub partition: Vec<Option<Vec<u8>>>,
    pub null_counts: HashMap<i32, u64>,
    pub lower_bounds: HashMap<i32, Vec<u8>>,
    pub upper_bounds: HashMap<i32, Vec<u8>>,
    pub equality_ids: Vec<i32>,
    pub referenced_data_file: Option<String>,
    pub content_offset: Option<u64>,
    pub content_size: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Data,
    PositionDeletes,
    EqualityDeletes,
}

/// Reads the Avro records of one manifest.
pub struct Entries {
    reader: Arc<GenericSingleObjectReader>,
    /// The manifest's, which the entries that it adds inherit.
    sequence_number: i64,
}

struct NoHeader;

struct Record(Vec<(String, Value)>);

impl Entry {
    pub fn file_format(&self) -> FileFormat {
        if self.format == "ORC" { FileFormat::Orc(None) } else { FileFormat::Parquet }
    }
}

impl HeaderBuilder for NoHeader {
    fn build_header(&self) -> Vec<u8> {
        Vec::new()
    }
}

impl Entries {
    pub fn new(file: &AvroFile, sequence_number: i64) -> Result<Self, String> {
        // A parsed schema outweighs a small manifest, and a table's manifests have only a few.
        static READERS: LazyLock<Cache<String, Arc<GenericSingleObjectReader>>> = LazyLock::new(|| Cache::new(64));
        let new = || GenericSingleObjectReader::new_with_header_builder(file.schema.clone(), NoHeader).map(Arc::new);
        let reader = READERS.get_or_insert_with(file.header("avro.schema").unwrap_or_default(), new);
        Ok(Self { reader: reader.map_err(|error| error.to_string())?, sequence_number })
    }

    /// `records` are some that [`AvroFile::for_each_record`] has checked, one after another.
    pub fn of(&self, mut records: &[u8]) -> impl Iterator<Item = Result<Entry, String>> {
        let values = std::iter::from_fn(move || (!records.is_empty()).then(|| self.reader.read_value(&mut records)));
        values.filter_map(|value| {
            value.map_err(|error| error.to_string()).and_then(|value| self.entry(value)).transpose()
        })
    }

    /// `None` for a file that the manifest's snapshot removed.
    fn entry(&self, value: Value) -> Result<Option<Entry>, String> {
        let mut entry = record(value).ok_or("an entry is not a record")?;
        let status = entry.required("status", integer)?;
        if status == DELETED {
            return Ok(None);
        }
        let inherited = (status == ADDED || self.sequence_number == 0).then_some(self.sequence_number);
        let sequence_number = entry.optional("sequence_number", integer)?.or(inherited);
        let mut file = entry.required("data_file", record)?;
        let partition = file.required("partition", record)?.0.into_iter().map(|(_, value)| match plain(value) {
            Value::Null => Ok(None),
            value => bytes(value).map(Some).ok_or("a partition value is not a single value"),
        });
        Ok(Some(Entry {
            content: match file.optional("content", integer)? {
                None | Some(0) => Content::Data,
                Some(1) => Content::PositionDeletes,
                Some(2) => Content::EqualityDeletes,
                Some(other) => return Err(format!("an entry has the unknown content {other}")),
            },
            sequence_number: sequence_number.ok_or("an entry has no sequence number")?,
            path: file.required("file_path", text)?,
            format: file.required("file_format", text)?.to_uppercase(),
            is_encrypted: file.optional("key_metadata", bytes)?.is_some_and(|key| !key.is_empty()),
            size: file.required("file_size_in_bytes", number)?,
            row_count: file.required("record_count", number)?,
            partition: partition.collect::<Result<_, _>>()?,
            null_counts: file.statistics("null_value_counts", number),
            lower_bounds: file.statistics("lower_bounds", bytes),
            upper_bounds: file.statistics("upper_bounds", bytes),
            equality_ids: file
                .optional("equality_ids", |ids| list(ids)?.into_iter().map(number).collect())?
                .unwrap_or_default(),
            referenced_data_file: file.optional("referenced_data_file", text)?,
            content_offset: file.optional("content_offset", number)?,
            content_size: file.optional("content_size_in_bytes", number)?,
        }))
    }
}

impl Record {
    fn take(&mut self, name: &str) -> Value {
        let field = self.0.iter_mut().find(|(field, _)| field == name);
        field.map_or(Value::Null, |(_, value)| plain(std::mem::replace(value, Value::Null)))
    }

    fn optional<T>(&mut self, name: &str, read: impl Fn(Value) -> Option<T>) -> Result<Option<T>, String> {
        match self.take(name) {
            Value::Null => Ok(None),
            value => read(value).map(Some).ok_or_else(|| format!("an entry's `{name}` is not valid")),
        }
    }

    fn required<T>(&mut self, name: &str, read: impl Fn(Value) -> Option<T>) -> Result<T, String> {
        self.optional(name, read)?.ok_or_else(|| format!("an entry has no `{name}`"))
    }

    /// Those that cannot be read prune nothing.
    fn statistics<T>(&mut self, name: &str, read: fn(Value) -> Option<T>) -> HashMap<i32, T> {
        let pair = |mut pair: Record| Some((number(pair.take("key"))?, read(pair.take("value"))?));
        list(self.take(name)).into_iter().flatten().filter_map(record).filter_map(pair).collect()
    }
}

fn plain(value: Value) -> Value {
    if let Value::Union(_, value) = value { *value } else { value }
}

fn record(value: Value) -> Option<Record> {
    if let Value::Record(fields) = value { Some(Record(fields)) } else { None }
}

fn list(value: Value) -> Option<Vec<Value>> {
    if let Value::Array(items) = value { Some(items) } else { None }
}

fn text(value: Value) -> Option<String> {
    if let Value::String(text) = value { Some(text) } else { None }
}

fn integer(value: Value) -> Option<i64> {
    match value {
        Value::Int(number) => Some(number.into()),
        Value::Long(number) => Some(number),
        _ => None,
    }
}

fn number<T: TryFrom<i64>>(value: Value) -> Option<T> {
    integer(value)?.try_into().ok()
}

fn bytes(value: Value) -> Option<Vec<u8>> {
    Some(match value {
        Value::Boolean(value) => vec![value.into()],
        Value::Int(value) | Value::Date(value) => value.to_le_bytes().into(),
        Value::Long(value)
        | Value::TimeMicros(value)
        | Value::TimestampMicros(value)
        | Value::LocalTimestampMicros(value)
        | Value::TimestampNanos(value)
        | Value::LocalTimestampNanos(value) => value.to_le_bytes().into(),
        Value::Float(value) => value.to_le_bytes().into(),
        Value::Double(value) => value.to_le_bytes().into(),
        Value::String(text) => text.into_bytes(),
        Value::Bytes(bytes) | Value::Fixed(_, bytes) => bytes,
        Value::Decimal(decimal) => decimal.try_into().ok()?,
        Value::Uuid(uuid) => uuid.into_bytes().into(),
        _ => return None,
    })
}
