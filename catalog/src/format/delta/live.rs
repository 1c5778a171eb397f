//! A version's live files. They stay in the kernel's compact form until a statement reads their partition.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, AsArray, Int64Array, MapArray, RecordBatch, StringArray};
use arrow::datatypes::Int64Type;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_conf::Result;
use serde::Deserialize;

use super::{failure, statistics, vector};
use crate::format::version::parquet_split;
use crate::format::{Context, damaged, types};
use crate::store::{Location, percent_decode};
use crate::{ColumnBinding, ColumnBounds, Datum, Deletes, Predicate, Split, TableInfo, blocking};

/// All that decides which split a file of the log is.
pub struct Reading {
    pub context: Context,
    pub root: Location,
    pub info: Arc<TableInfo>,
    pub physical_names: Vec<String>,
    pub binding: ColumnBinding,
    pub table_id: Arc<str>,
}

pub struct LiveFiles {
    pub reading: Arc<Reading>,
    /// A row for each file. The kernel takes them back, which spares it the older commits next time.
    pub batches: Vec<RecordBatch>,
    partitions: Vec<Partition>,
}

/// A partition's label and values.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Place {
    label: Arc<str>,
    constants: Vec<(usize, Datum)>,
}

struct Partition {
    place: Place,
    /// The batch and row of each file.
    rows: Vec<(u32, u32)>,
    /// As an earlier version built them, so that a file that stays is not read again.
    earlier: Option<Arc<[Arc<Split>]>>,
    splits: OnceLock<Arc<[Arc<Split>]>>,
}

struct Columns<'a> {
    paths: &'a StringArray,
    sizes: &'a Int64Array,
    statistics: &'a StringArray,
    partition_values: &'a MapArray,
    value_names: &'a StringArray,
    values: &'a StringArray,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Count {
    num_records: u64,
}

impl Reading {
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.info, &self.physical_names, &self.binding, &self.table_id)
            == (&other.info, &other.physical_names, &other.binding, &other.table_id)
    }

    /// `path` is a URI, and usually a relative one.
    pub fn locate(&self, path: &str) -> Result<Location> {
        let is_absolute = path.starts_with('/') || url::Url::parse(path).is_ok();
        let path = percent_decode(path)?;
        if is_absolute { self.root.follow(&path) } else { Ok(self.root.join(&path)) }
    }

    pub fn key(&self, path: &str, size: u64) -> Result<FileKey> {
        Ok(self.context.lake.stores.key(&self.locate(path)?, size, FileTag::Immutable(self.table_id.clone())))
    }

    /// `value_of` takes a column's physical name.
    pub fn place<'a>(&self, value_of: impl Fn(&str) -> Option<&'a str>) -> Result<Place> {
        let (mut labels, mut constants) = (Vec::new(), Vec::with_capacity(self.info.partitioning.len()));
        for name in &self.info.partitioning {
            let column = self.info.schema.index_of(name)?;
            // The protocol writes NULL as a missing or empty value.
            let value = value_of(&self.physical_names[column]).filter(|value| !value.is_empty());
            constants.push((column, types::partition_value(value, self.info.schema.field(column))?));
            labels.push(format!("{name}={}", value.unwrap_or("NULL")));
        }
        Ok(Place { label: labels.join("/").into(), constants })
    }

    pub fn split(&self, file: FileKey, place: Place, statistics: Option<&str>, deletes: Vec<Deletes>) -> Arc<Split> {
        let bounds = statistics.map(|json| statistics::bounds(json, &self.info.schema, &self.physical_names));
        let count = statistics.and_then(|json| serde_json::from_str::<Count>(json).ok());
        Arc::new(Split {
            partition: place.label,
            constants: place.constants,
            row_count: count.map(|count| count.num_records),
            bounds: bounds.unwrap_or_default(),
            binding: self.binding.clone(),
            deletes,
            ..parquet_split(file)
        })
    }

    fn columns<'a>(&self, batch: &'a RecordBatch) -> Result<Columns<'a>> {
        let columns = || {
            let constants = batch.column_by_name("fileConstantValues")?.as_struct_opt()?;
            let partition_values = constants.column_by_name("partitionValues")?.as_map_opt()?;
            Some(Columns {
                paths: batch.column_by_name("path").filter(|paths| paths.null_count() == 0)?.as_string_opt()?,
                sizes: batch
                    .column_by_name("size")
                    .filter(|all| all.null_count() == 0)?
                    .as_primitive_opt::<Int64Type>()?,
                statistics: batch.column_by_name("stats")?.as_string_opt()?,
                partition_values: Some(partition_values).filter(|all| all.null_count() == 0)?,
                value_names: partition_values.keys().as_string_opt()?,
                values: partition_values.values().as_string_opt()?,
            })
        };
        let cause = "a live file has no path, size or partition values";
        columns().ok_or_else(|| damaged(self.root.join("_delta_log"), "a Delta log", cause))
    }
}

impl LiveFiles {
    /// `last` must have the same reading.
    pub fn new(reading: Arc<Reading>, batches: Vec<RecordBatch>, last: Option<&Self>) -> Result<Self> {
        let built = |partition: &Partition| partition.splits.get().or(partition.earlier.as_ref()).cloned();
        let earlier = last.iter().flat_map(|last| &last.partitions);
        let earlier: HashMap<&Place, _> = earlier.filter_map(|old| Some((&old.place, built(old)?))).collect();
        let (mut partitions, mut numbers, mut values) = (Vec::new(), HashMap::new(), Vec::new());
        for (at, batch) in (0..).zip(&batches) {
            let columns = reading.columns(batch)?;
            for row in 0..batch.num_rows() {
                values.clear();
                values.extend(columns.partition_values(row));
                values.sort_unstable();
                let number = match numbers.get(&values) {
                    Some(number) => *number,
                    None => {
                        let place = reading.place(|name| values.iter().find(|(key, _)| *key == name)?.1)?;
                        let earlier = earlier.get(&place).cloned();
                        partitions.push(Partition { place, rows: Vec::new(), earlier, splits: OnceLock::new() });
                        *numbers.entry(values.clone()).or_insert(partitions.len() - 1)
                    }
                };
                partitions[number].rows.push((at, row as u32));
            }
        }
        Ok(Self { reading, batches, partitions })
    }

    pub fn count(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// In the order of their paths.
    pub async fn splits(self: &Arc<Self>, predicate: &Predicate) -> Result<Vec<Arc<Split>>> {
        let may_match = |at: &usize| {
            predicate.may_match(&|column| ColumnBounds::among_constants(&self.partitions[*at].place.constants, column))
        };
        let wanted: Vec<usize> = (0..self.partitions.len()).filter(may_match).collect();
        let missing: Vec<usize> =
            wanted.iter().copied().filter(|at| self.partitions[*at].splits.get().is_none()).collect();
        if !missing.is_empty() {
            let files = Arc::clone(self);
            blocking(move || files.build(&missing)).await.map_err(|error| self.reading.context.blame(error))?;
        }
        let built = wanted.iter().filter_map(|at| self.partitions[*at].splits.get()).flat_map(|splits| splits.iter());
        let mut splits: Vec<_> = built.filter(|split| split.may_match(predicate)).cloned().collect();
        splits.sort_by(|a, b| a.file.path.cmp(&b.file.path));
        Ok(splits)
    }

    fn build(&self, partitions: &[usize]) -> Result<()> {
        let reading = &*self.reading;
        let columns: Vec<_> = self.batches.iter().map(|batch| reading.columns(batch)).collect::<Result<_>>()?;
        for partition in partitions.iter().map(|at| &self.partitions[*at]) {
            let earlier = partition.earlier.iter().flat_map(|splits| splits.iter());
            let earlier: HashMap<&FileKey, &Arc<Split>> = earlier.map(|split| (&split.file, split)).collect();
            let mut splits = Vec::with_capacity(partition.rows.len());
            for (batch, row) in partition.rows.iter().map(|(batch, row)| (*batch as usize, *row as usize)) {
                let Columns { paths, sizes, statistics, .. } = columns[batch];
                let vector = vector::descriptor(&self.batches[batch], row);
                let vector = vector.map_err(|error| failure(&reading.context, &reading.root, error))?;
                let deletes: Vec<_> = vector.iter().map(|vector| reading.deletes(vector)).collect::<Result<_>>()?;
                let key = reading.key(paths.value(row), sizes.value(row).max(0) as u64)?;
                splits.push(match earlier.get(&key).filter(|split| split.deletes == deletes) {
                    Some(split) => Arc::clone(split),
                    None => reading.split(key, partition.place.clone(), text(statistics, row), deletes),
                });
            }
            splits.sort_by(|a, b| a.file.path.cmp(&b.file.path));
            partition.splits.get_or_init(|| splits.into());
        }
        Ok(())
    }
}

impl<'a> Columns<'a> {
    fn partition_values(&self, row: usize) -> impl Iterator<Item = (&'a str, Option<&'a str>)> {
        let offsets = self.partition_values.value_offsets();
        let entries = offsets[row] as usize..offsets[row + 1] as usize;
        entries.map(|entry| (self.value_names.value(entry), text(self.values, entry)))
    }
}

fn text(texts: &StringArray, row: usize) -> Option<&str> {
    texts.is_valid(row).then(|| texts.value(row))
}
