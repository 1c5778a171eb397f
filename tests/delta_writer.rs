//! Writes small Delta tables commit by commit, following the protocol: appends, deletion vectors and rewrites.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayRef, Date32Array, Decimal128Array, Float64Array, Int32Array, RecordBatch, StringArray};
use parquet::arrow::ArrowWriter;
use roaring::RoaringTreemap;
use serde_json::{Value, json};

use crate::harness::Harness;

/// Each value is a number, which its column's type reads in its own way. The first is the partition's.
pub type Row = Vec<Option<i32>>;
/// Names and Delta types. The table is partitioned by the first, an integer.
pub type Columns = &'static [(&'static str, &'static str)];

/// In a column of doubles, a value that absorbs all the others.
pub const HUGE: i32 = i32::MAX;

pub struct DeltaWriter {
    folder: PathBuf,
    columns: Columns,
    version: usize,
    files_written: usize,
    files: Vec<DataFile>,
}

#[derive(Clone, PartialEq)]
pub struct DataFile {
    name: String,
    rows: Arc<[Row]>,
    deleted: BTreeSet<usize>,
}

impl DeltaWriter {
    pub fn create(harness: &Harness, table: &str, columns: Columns) -> Self {
        let folder = harness.lake_path(table);
        std::fs::create_dir_all(folder.join("_delta_log")).unwrap();
        let mut writer = Self { folder, columns, version: 0, files_written: 0, files: Vec::new() };
        let field = |(name, kind): &(_, _)| json!({ "name": name, "type": kind, "nullable": true, "metadata": {} });
        let schema = json!({ "type": "struct", "fields": Vec::from_iter(columns.iter().map(field)) });
        let features = ["deletionVectors"];
        writer.log(vec![
            json!({ "protocol": {
                "minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features,
            } }),
            json!({ "metaData": {
                "id": uuid::Uuid::new_v4(),
                "format": { "provider": "parquet", "options": {} },
                "schemaString": schema.to_string(),
                "partitionColumns": [columns[0].0],
                "configuration": { "delta.enableDeletionVectors": "true" },
            } }),
        ]);
        writer
    }

    pub fn append(&mut self, rows: Vec<Row>) {
        let files = [self.files.clone(), self.write(rows)].concat();
        self.commit(files, true);
    }

    /// Deletes by vectors, and adds `inserted` in the same commit.
    pub fn merge_on_read(&mut self, mut is_deleted: impl FnMut(&Row) -> bool, inserted: Vec<Row>) {
        let mut files = self.files.clone();
        for file in &mut files {
            file.deleted.extend((0..file.rows.len()).filter(|&row| is_deleted(&file.rows[row])));
        }
        files.extend(self.write(inserted));
        self.commit(files, true);
    }

    /// Rewrites each file that has a row to delete.
    pub fn copy_on_write(&mut self, mut is_deleted: impl FnMut(&Row) -> bool) {
        let mut files = Vec::new();
        for file in self.files.clone() {
            let (gone, kept): (Vec<Row>, Vec<Row>) = file.live_rows().partition(&mut is_deleted);
            files.extend(if gone.is_empty() { vec![file] } else { self.write(kept) });
        }
        self.commit(files, true);
    }

    pub fn compact(&mut self) {
        let files = self.write(self.files.iter().flat_map(DataFile::live_rows).collect());
        self.commit(files, false);
    }

    /// What [`Self::restore`] takes to return to the present.
    pub fn mark(&self) -> Vec<DataFile> {
        self.files.clone()
    }

    pub fn restore(&mut self, files: Vec<DataFile>) {
        self.commit(files, true);
    }

    /// Deletes the data files that the current version lacks.
    pub fn vacuum(&self) {
        for name in (0..self.files_written).map(|number| format!("{number}.parquet")) {
            if self.files.iter().all(|file| file.name != name) {
                _ = std::fs::remove_file(self.folder.join(name));
            }
        }
    }

    /// One file for each partition.
    fn write(&mut self, mut rows: Vec<Row>) -> Vec<DataFile> {
        rows.sort_by_key(|row| row[0]);
        let mut files = Vec::new();
        for rows in rows.chunk_by(|left, right| left[0] == right[0]) {
            let column = |(position, (name, kind)): (usize, &(&'static str, &str))| {
                (*name, array(kind, rows.iter().map(|row| row[position])), true)
            };
            let batch = RecordBatch::try_from_iter_with_nullable(self.columns.iter().enumerate().skip(1).map(column));
            let (batch, name) = (batch.unwrap(), format!("{}.parquet", self.files_written));
            self.files_written += 1;
            let file = File::create(self.folder.join(&name)).unwrap();
            let mut writer = ArrowWriter::try_new(file, batch.schema(), None).unwrap();
            writer.write(&batch).unwrap();
            writer.close().unwrap();
            files.push(DataFile { name, rows: rows.into(), deleted: BTreeSet::new() });
        }
        files
    }

    fn commit(&mut self, files: Vec<DataFile>, changes_data: bool) {
        let action = |kind: &str, file: &DataFile| {
            let mut action = json!({
                "path": file.name,
                "partitionValues": { self.columns[0].0: file.rows[0][0].map(|value| value.to_string()) },
                "size": self.folder.join(&file.name).metadata().unwrap().len(),
                "modificationTime": 0,
                "dataChange": changes_data,
                "stats": json!({ "numRecords": file.rows.len() }).to_string(),
            });
            if !file.deleted.is_empty() {
                action["deletionVector"] = inline_vector(&file.deleted);
            }
            json!({ kind: action })
        };
        let has = |files: &[DataFile], file: &DataFile| {
            files.iter().any(|other| (&other.name, &other.deleted) == (&file.name, &file.deleted))
        };
        let operation = json!({ "commitInfo": { "operation": if changes_data { "WRITE" } else { "OPTIMIZE" } } });
        let removed = self.files.iter().filter(|file| !has(&files, file)).map(|file| action("remove", file));
        let added = files.iter().filter(|file| !has(&self.files, file)).map(|file| action("add", file));
        let actions = [operation].into_iter().chain(removed).chain(added).collect();
        self.log(actions);
        self.files = files;
    }

    fn log(&mut self, actions: Vec<Value>) {
        let (unfinished, log) = (self.folder.join(".commit"), self.folder.join("_delta_log"));
        std::fs::write(&unfinished, actions.iter().map(|action| format!("{action}\n")).collect::<String>()).unwrap();
        std::fs::rename(unfinished, log.join(format!("{:020}.json", self.version))).unwrap();
        self.version += 1;
    }
}

impl DataFile {
    fn live_rows(&self) -> impl Iterator<Item = Row> {
        (0..self.rows.len()).filter(|row| !self.deleted.contains(row)).map(|row| self.rows[row].clone())
    }
}

fn array(kind: &str, values: impl Iterator<Item = Option<i32>>) -> ArrayRef {
    /// 2024-01-01.
    const FIRST_DAY: i32 = 19_723;
    let double = |value| if value == HUGE { 1e30 } else { f64::from(value) / 4.0 };
    match kind {
        "integer" => Arc::new(Int32Array::from_iter(values)),
        "date" => Arc::new(Date32Array::from_iter(values.map(|value| Some(FIRST_DAY + value?)))),
        "string" => Arc::new(StringArray::from_iter(values.map(|value| Some(format!("s{}", value?))))),
        "double" => Arc::new(Float64Array::from_iter(values.map(|value| value.map(double)))),
        _ => {
            let cents = Decimal128Array::from_iter(values.map(|value| value.map(i128::from)));
            Arc::new(cents.with_precision_and_scale(9, 2).unwrap())
        }
    }
}

fn inline_vector(deleted: &BTreeSet<usize>) -> Value {
    const MAGIC: u32 = 1_681_511_377;
    let mut bytes = MAGIC.to_le_bytes().to_vec();
    RoaringTreemap::from_iter(deleted.iter().map(|&row| row as u64)).serialize_into(&mut bytes).unwrap();
    let size = bytes.len();
    bytes.resize(size.next_multiple_of(4), 0);
    json!({ "storageType": "i", "pathOrInlineDv": z85::encode(bytes), "sizeInBytes": size, "cardinality": deleted.len() })
}
