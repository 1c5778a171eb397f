//! The records that describe a native table. A tablet is one bucket of one partition.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use arrow::util::display::array_value_to_string;
use hydrofoil_cache::FileTag;
use hydrofoil_catalog::{ColumnBinding, ColumnBounds, Datum, Deletes, InitialDefault, Split, with_field_id};
use hydrofoil_conf::{Error, Properties, Result};
use hydrofoil_functions::sets::TYPE_KEY;
use serde::{Deserialize, Serialize};

use crate::{
    Aggregation, BitmapIndex, ColumnDefault, ColumnType, DeclaredPartition, Model, Partitioning, Record, Snapshot,
    Tiers, Transaction, VolumeId,
};

/// Written at every commit of rows too, so that two writers of one table conflict.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NativeTable {
    pub id: u64,
    /// Counts commits of rows, and changes of the definition.
    pub version: u64,
    /// Where new segments go. A segment's path says where it is.
    #[serde(default, skip_serializing_if = "Tiers::is_default")]
    pub tiers: Tiers,
    /// Visible columns come first.
    pub columns: Vec<Column>,
    pub next_column_id: i32,
    /// Column ids.
    pub sort_key: Vec<i32>,
    pub distribution: Distribution,
    /// The type of each value in a partition's key.
    pub partition_types: Vec<ColumnType>,
    #[serde(default)]
    pub model: Model,
    /// Column ids. They are the first columns, in order. Unless the model is duplicate, they include every partition
    /// and bucket column, so a key has one tablet.
    #[serde(default)]
    pub key: Vec<i32>,
    #[serde(default)]
    pub partitioning: Partitioning,
    /// The temporary partitions. They hold rows as the others do, and only a statement that names them sees those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub set_aside: Vec<DeclaredPartition>,
    /// Set by [`Self::switch_partitions`]. A table's own record never has it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shows_temporary: bool,
    /// The id of the last partition that was declared.
    #[serde(default)]
    pub last_partition_id: i64,
    /// As BUCKETS gave it.
    #[serde(default)]
    pub declared_buckets: Option<u32>,
    #[serde(default)]
    pub bitmap_indexes: Vec<BitmapIndex>,
    /// Column ids.
    #[serde(default)]
    pub bloom_filter_columns: Vec<i32>,
    /// As given, but for `bloom_filter_columns`.
    #[serde(default)]
    pub properties: Properties,
    #[serde(default)]
    pub comment: Option<String>,
    /// Counts the schema changes that added, dropped, renamed or changed columns.
    #[serde(default)]
    pub schema_version: u64,
    /// In seconds since 1970.
    #[serde(default)]
    pub created: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// Never reused within a table. Segments name their columns by it.
    pub id: i32,
    pub name: String,
    #[serde(rename = "type")]
    pub column_type: ColumnType,
    pub role: ColumnRole,
    #[serde(default)]
    pub is_not_null: bool,
    #[serde(default)]
    pub default: Option<ColumnDefault>,
    /// Its value in the segments that were written before it was added, if that is not NULL.
    #[serde(default)]
    pub initial_value: Option<Datum>,
    /// Set for the columns outside an aggregate table's key.
    #[serde(default)]
    pub aggregation: Option<Aggregation>,
    #[serde(default)]
    pub comment: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnRole {
    Visible,
    /// A grouping key that the view does not select.
    GroupKey,
    /// How many base rows the group has.
    RowCount,
    /// What a top-N view is ordered by, if it does not select it.
    SortKey,
    /// An aggregate's mergeable state, in that version of its layout.
    State {
        function: String,
        version: u32,
    },
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    /// Column ids. With none, a row may be in any bucket.
    pub hash_key: Vec<i32>,
    pub buckets: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub values: Vec<Datum>,
    /// The table version that wrote it.
    pub version: u64,
    pub segments: Vec<Segment>,
}

/// A sorted Parquet file, and its sidecar at the same path with the extension `index`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub path: String,
    pub bucket: u32,
    pub rows: u64,
    pub bytes: u64,
    pub index_bytes: u64,
    /// The column ids that this file is sorted by. The table's sort key may have changed since.
    pub sort_key: Vec<i32>,
    /// By column id.
    pub bounds: Vec<(i32, ColumnBounds)>,
    /// The path and size of a Roaring bitmap of deleted row numbers.
    pub delete_vector: Option<(String, u64)>,
    /// How many rows the delete vector holds.
    #[serde(default)]
    pub deleted_rows: u64,
    /// The ids of the columns that its key file indexes, and that file's size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_file: Option<(Vec<i32>, u64)>,
    /// About what all its rows take in memory. 0 if that is not known.
    #[serde(default)]
    pub decoded_bytes: u64,
}

/// The version of other tables that a table was computed from, so that their later changes can be read. Keyed by its id.
#[derive(Serialize, Deserialize)]
pub(crate) struct RetainedFiles {
    pub paths: Vec<String>,
}

impl Record for RetainedFiles {
    const KIND: &'static str = "retained_files";
}

impl Record for NativeTable {
    const KIND: &'static str = "table";
    const OUTDATES_PLANS: bool = false;
}

impl Record for Partition {
    const KIND: &'static str = "partition";
    const OUTDATES_PLANS: bool = false;
}

/// Orders partitions as their values. Empty for an unpartitioned table.
pub fn partition_key(values: &[Datum]) -> String {
    hex::encode(Datum::key(values))
}

/// XXH3 (64 bits, seed 0) of the key's bytes, modulo the count. Rows are placed by it, so it must not change.
pub fn bucket_of(key: &[u8], buckets: u32) -> u32 {
    (xxhash_rust::xxh3::xxh3_64(key) % u64::from(buckets)) as u32
}

impl Column {
    pub fn new(id: i32, name: String, column_type: ColumnType, role: ColumnRole) -> Self {
        let (default, initial_value, aggregation, comment) = Default::default();
        Self { id, name, column_type, role, is_not_null: false, default, initial_value, aggregation, comment }
    }

    pub fn is_auto_increment(&self) -> bool {
        self.default == Some(ColumnDefault::AutoIncrement)
    }

    pub fn is_generated(&self) -> bool {
        matches!(self.default, Some(ColumnDefault::Generated { .. }))
    }

    /// Whether the write that stores a row supplies it, in place of NULL.
    pub fn is_computed(&self) -> bool {
        self.is_auto_increment() || self.is_generated()
    }

    /// For listings, which have a computed column's clause among its extras.
    pub fn shown_default(&self) -> Option<String> {
        self.default.as_ref().filter(|_| !self.is_computed()).map(ToString::to_string)
    }
}

impl NativeTable {
    pub fn get(snapshot: &Snapshot, id: u64) -> Result<Arc<Self>> {
        snapshot.get(&id.to_string())?.ok_or_else(|| Error::internal(format!("table {id} has no record")))
    }

    pub fn schema(&self) -> SchemaRef {
        let field = |column: &Column| {
            let is_marked = matches!(column.column_type, ColumnType::Json | ColumnType::Bitmap | ColumnType::Hll);
            let mark = is_marked.then(|| (TYPE_KEY.to_owned(), column.column_type.to_string()));
            let field = Field::new(&column.name, column.column_type.to_arrow(), true);
            with_field_id(field.with_metadata(mark.into_iter().collect()), column.id)
        };
        Arc::new(Schema::new(self.columns.iter().map(field).collect::<Vec<_>>()))
    }

    /// How its columns are found in a segment. After a schema change the same files read differently, so the binding
    /// then also holds the names, which gives each split a new identity.
    pub fn binding(&self) -> ColumnBinding {
        if self.schema_version == 0 {
            return ColumnBinding::FieldId;
        }
        let names = self.columns.iter().map(|column| (column.id, vec![column.name.clone()]));
        let initial = |column: &Column| Some((column.id, InitialDefault::Value(column.initial_value.clone()?)));
        ColumnBinding::by_id(names.collect(), self.columns.iter().filter_map(initial).collect())
    }

    pub fn visible_count(&self) -> usize {
        self.columns.iter().take_while(|column| column.role == ColumnRole::Visible).count()
    }

    /// The positions of the leading `ids` that the table still has.
    pub fn positions(&self, ids: &[i32]) -> Vec<usize> {
        ids.iter().map_while(|id| self.columns.iter().position(|column| column.id == *id)).collect()
    }

    /// Makes the temporary partitions its own and sets the others aside, or the reverse.
    pub fn switch_partitions(&mut self) {
        if let Partitioning::Range { partitions, .. } | Partitioning::List { partitions, .. } = &mut self.partitioning {
            std::mem::swap(partitions, &mut self.set_aside);
            self.shows_temporary ^= true;
        }
    }

    pub fn is_set_aside(&self, partition: &[Datum]) -> bool {
        self.set_aside.iter().any(|aside| *partition == [Datum::Int(aside.id.into())])
    }

    /// With each one's [`partition_key`], in order.
    pub fn partitions<'a>(&self, snapshot: &'a Snapshot) -> Result<Vec<(&'a str, Arc<Partition>)>> {
        let mut partitions = self.all_partitions(snapshot)?;
        partitions.retain(|(_, partition)| !self.is_set_aside(&partition.values));
        Ok(partitions)
    }

    /// Also those that are set aside.
    pub fn all_partitions<'a>(&self, snapshot: &'a Snapshot) -> Result<Vec<(&'a str, Arc<Partition>)>> {
        let prefix = self.record_key("");
        let partitions = snapshot.list::<Partition>(&prefix)?;
        Ok(partitions.into_iter().map(|(key, partition)| (&key[prefix.len()..], partition)).collect())
    }

    /// For people, such as `p20240102` or `p20240102_paris`. Only the values identify a partition.
    pub fn partition_name(&self, values: &[Datum]) -> String {
        if let Some(declared) = self.partitioning.declared_with(values) {
            return declared.name.clone();
        }
        let digits = |position: usize| match &self.partitioning {
            Partitioning::Expressions(expressions) => Some(expressions.get(position)?.period.as_ref()?.name_digits()),
            _ => None,
        };
        let text = |(position, (value, column_type)): (usize, (&Datum, &ColumnType))| {
            let array = value.to_scalar(&column_type.to_arrow()).and_then(|scalar| scalar.to_array().ok());
            let text = array.and_then(|array| array_value_to_string(&array, 0).ok()).unwrap_or_default();
            match column_type {
                _ if *value == Datum::Null => "NULL".to_owned(),
                ColumnType::Date | ColumnType::Datetime => {
                    text.replace(['-', 'T', ':'], "").chars().take(digits(position).unwrap_or(usize::MAX)).collect()
                }
                _ => text,
            }
        };
        format!("p{}", values.iter().zip(&self.partition_types).enumerate().map(text).collect::<Vec<_>>().join("_"))
    }

    pub fn save(&self, transaction: &mut Transaction) -> Result<()> {
        self.tiers.volumes().for_each(|volume| volume.require(transaction));
        transaction.put(&self.id.to_string(), self)
    }

    /// Keeps the files of `splits`, which are other native tables', until it is next called or this table is dropped.
    pub fn retain_files<'a>(
        &self,
        transaction: &mut Transaction,
        splits: impl Iterator<Item = &'a Split>,
    ) -> Result<()> {
        let files = splits.flat_map(|split| {
            let vectors = split.deletes.iter().filter_map(|deletes| match deletes {
                Deletes::Bitmap(file) => Some(file),
                _ => None,
            });
            vectors.chain([&split.file]).chain(split.index.as_ref().map(|index| &index.file))
        });
        let paths = files.filter_map(|file| match &file.tag {
            FileTag::Unique(path) => Some(path.to_string()),
            _ => None,
        });
        let retained = RetainedFiles { paths: paths.collect() };
        if retained.paths.is_empty() {
            transaction.delete::<RetainedFiles>(&self.id.to_string());
            return Ok(());
        }
        transaction.put(&self.id.to_string(), &retained)
    }

    pub fn delete(&self, transaction: &mut Transaction) -> Result<()> {
        for (key, _) in self.all_partitions(&transaction.snapshot())? {
            transaction.delete::<Partition>(&self.record_key(key));
        }
        for (key, _) in crate::Merges::of_table(&transaction.snapshot(), self.id)? {
            transaction.delete::<crate::Merges>(key);
        }
        transaction.delete_documents(self.id);
        transaction.delete::<RetainedFiles>(&self.id.to_string());
        transaction.delete::<Self>(&self.id.to_string());
        Ok(())
    }

    pub(crate) fn record_key(&self, partition_key: &str) -> String {
        format!("{}/{partition_key}", self.id)
    }
}

impl Partition {
    /// Some of a partition's segments, to be read by themselves.
    pub fn of(values: &[Datum], segments: Vec<Segment>) -> Self {
        Self { values: values.to_vec(), version: 0, segments }
    }

    pub fn rows(&self) -> u64 {
        self.segments.iter().map(Segment::live_rows).sum()
    }
}

impl Segment {
    pub fn live_rows(&self) -> u64 {
        self.rows - self.deleted_rows
    }

    pub fn live_bytes(&self) -> u64 {
        self.decoded_bytes.div_ceil(self.rows.max(1)) * self.live_rows()
    }

    /// That of all its files.
    pub fn volume(&self) -> VolumeId {
        VolumeId::of(&self.path)
    }

    pub(crate) fn key_path(&self) -> String {
        format!("{}.keys", self.path.trim_end_matches(".parquet"))
    }

    pub(crate) fn index_path(&self) -> String {
        format!("{}.index", self.path.trim_end_matches(".parquet"))
    }

    pub fn paths(&self) -> impl Iterator<Item = String> {
        let vector = self.delete_vector.clone().map(|(path, _)| path);
        [self.path.clone(), self.index_path()]
            .into_iter()
            .chain(vector)
            .chain(self.key_file.as_ref().map(|_| self.key_path()))
    }
}
