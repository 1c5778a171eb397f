//! What a scan will give, judged from three of its row groups. What is learnt of each stays in the decoded cache.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array, new_empty_array,
};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{Field, FieldRef};
use futures::future::try_join_all;
use hydrofoil_cache::DecodedKey;
use hydrofoil_catalog::{Datum, Deletes, Predicate, Split};
use hydrofoil_conf::Result;

use super::description::Morsel;
use super::filter::Filter;
use super::packed::{Packed, PackedRows};
use super::reader::{Reader, RowGroupTask};
use super::sketch::{Sketch, distinct_values};
use super::{Scan, ScanDescription, ScanRequest};
use crate::Threads;

const SAMPLED_ROW_GROUPS: usize = 3;
const ROWS_PER_SAMPLE: usize = 1500;

#[derive(Debug, Clone)]
pub(crate) struct Estimate {
    /// That pass the filters, and that the table has.
    pub rows: f64,
    pub table_rows: f64,
    /// How many values the table has in some of its columns.
    pub distinct: Vec<(usize, f64)>,
    /// For those of integers or dates, how many lie between the least and the greatest that were seen.
    pub spans: Vec<(usize, f64)>,
}

/// Of one column of a row group.
struct Sample {
    /// From the same rows in every column.
    values: ArrayRef,
    sketch: Sketch,
}

/// How many of a row group's rows passed a scan's filters, of how many.
#[derive(Clone, Copy, Default)]
struct Passed(usize, usize);

impl Scan {
    /// `keys` are the table's columns whose distinct values are wanted.
    pub async fn sample(&mut self, keys: &[usize]) -> Result<()> {
        self.estimate = Some(self.estimated(keys).await.map_err(|error| self.failure(error))?);
        Ok(())
    }

    async fn estimated(&self, keys: &[usize]) -> Result<Estimate> {
        let splits = &self.description.splits;
        // Pruning is a filter too, and a table's values are those before any filter.
        let is_pruned = self.split_count.is_some_and(|all| all > splits.len());
        let scale = self.split_count.unwrap_or(splits.len()) as f64 / splits.len().max(1) as f64;
        let mut table_rows = (self.rows_to_read() as f64 * scale).max(1.0);
        if self.filters.is_empty() && keys.is_empty() {
            return Ok(Estimate { rows: table_rows, table_rows, distinct: Vec::new(), spans: Vec::new() });
        }

        let opened = try_join_all(sampled(splits).into_iter().map(|split| self.row_groups(split))).await?;
        let count = opened.len();
        let all: usize = opened.iter().map(|tasks| tasks.first().map_or(0, RowGroupTask::file_rows)).sum();
        let kept: usize = opened.iter().flatten().map(RowGroupTask::row_count).sum();
        let with_rows = opened.iter().filter(|tasks| !tasks.is_empty()).count();
        let to_read = self.rows_to_read() as f64;
        // A file may open in parts, and an index may have been counted for already.
        let unpruned = if count == splits.len() { to_read.max(all as f64) } else { to_read };
        let share = kept as f64 / all.max(1) as f64 * with_rows as f64 / count.max(1) as f64;
        let candidates = (unpruned * share).max(kept as f64).min(to_read);
        table_rows = table_rows.max(all as f64);

        let tasks: Vec<RowGroupTask> = opened.into_iter().flatten().collect();
        let spans = keys.iter().filter_map(|&key| Some((key, span(&tasks, self.description.table_schema.field(key))?)));
        let spans: Vec<(usize, f64)> = spans.collect();
        let is_whole = count == splits.len() && tasks.len() <= SAMPLED_ROW_GROUPS;
        let count = tasks.len().min(SAMPLED_ROW_GROUPS);
        let tasks: Vec<&RowGroupTask> = (0..count).map(|at| &tasks[evenly(at, count, tasks.len())]).collect();

        let analysed = self.analysis.as_ref().filter(|analysis| analysis.is_current(table_rows));
        let known = |key: &usize| analysed.as_ref()?.distinct(self.description.table_schema.field(*key).name());
        let unknown: Vec<usize> = keys.iter().copied().filter(|key| known(key).is_none()).collect();
        let (mut sketching, mut testing) = (Vec::new(), Vec::new());
        for task in tasks {
            sketching.push(self.samples(task, &unknown, true));
            testing.push(self.passed(task, is_whole));
        }
        let (samples, passed) = (try_join_all(sketching).await?, try_join_all(testing).await?);

        let (passed, tested) = passed.iter().fold((0, 0), |sum, each| (sum.0 + each.0, sum.1 + each.1));
        let mut distinct: Vec<_> = keys.iter().filter_map(|key| Some((*key, known(key)?))).collect();
        for (position, &column) in unknown.iter().enumerate() {
            let sketches: Vec<&Sketch> = samples.iter().map(|columns| &columns[position].sketch).collect();
            let span = match self.extremes(column) {
                (Some(Datum::Int(min)), Some(Datum::Int(max))) if !is_pruned => max as f64 - min as f64 + 1.0,
                _ => table_rows,
            };
            let values = distinct_values(&sketches, table_rows).min(span);
            // A count a little above the range that was seen is the sketches' error. One far above shows a wider range.
            let seen = spans.iter().find(|seen| seen.0 == column && !is_pruned && values < 1.5 * seen.1);
            distinct.push((column, seen.map_or(values, |seen| values.min(seen.1)).max(1.0)));
        }
        Ok(Estimate {
            rows: (candidates * (passed as f64 + 0.5) / (tested as f64 + 0.5)).max(1.0),
            table_rows,
            distinct,
            spans,
        })
    }

    /// Those that pruning leaves.
    async fn row_groups(&self, split: &Arc<Split>) -> Result<Vec<RowGroupTask>> {
        let reader = Reader::new(self.clone(), Vec::new(), &Default::default());
        let split = match split.deletes[..] {
            // Most commits change a native segment's deletes a little, and its samples should outlast that.
            [Deletes::Bitmap(_)] => Arc::new(Split { deletes: Vec::new(), ..Split::clone(split) }),
            _ => Arc::clone(split),
        };
        Ok(reader.open(Morsel { split, bytes: 0..u64::MAX }).await?.first)
    }

    /// Where few of the sample pass and the table is small, all its rows are tested.
    async fn passed(&self, task: &RowGroupTask, is_whole: bool) -> Result<Passed> {
        const ENOUGH_TO_GO_BY: usize = 20;
        if self.filters.is_empty() {
            return Ok(Passed::default());
        }
        let filters = Vec::from_iter(self.filters.iter().map(|filter| (&filter.expression, &filter.columns)));
        let key = DecodedKey::new((task.identity(), filters));
        if let Some(passed) = self.cache.get_again::<Passed>(key) {
            return Ok(*passed);
        }
        let columns = BTreeSet::from_iter(self.filters.iter().flat_map(|filter| filter.columns.iter().copied()));
        let columns = Vec::from_iter(columns);
        let samples = self.samples(task, &columns, false).await?;
        let mut verdicts = vec![true; samples.first().map_or(1, |sample| sample.values.len())];
        for (filter, request) in self.filters.iter().zip(&self.request.filters) {
            let values = |column| Arc::clone(&samples[columns.partition_point(|known| known < column)].values);
            let options = RecordBatchOptions::new().with_row_count(Some(verdicts.len()));
            let schema = Arc::clone(request.schema.inner());
            let rows =
                RecordBatch::try_new_with_options(schema, filter.columns.iter().map(values).collect(), &options)?;
            // It may fail on rows that the scan will never give it.
            let Ok(own) = filter.expression.evaluate(&rows).and_then(|own| own.into_array(rows.num_rows())) else {
                continue;
            };
            let own = own.as_boolean_opt().into_iter().flatten();
            verdicts.iter_mut().zip(own).for_each(|(all, own)| *all &= own == Some(true));
        }
        let mut passed = Passed(verdicts.iter().filter(|verdict| **verdict).count(), verdicts.len());
        if is_whole && passed.0 < ENOUGH_TO_GO_BY && task.row_count() > ROWS_PER_SAMPLE {
            let counted = Threads::in_parallel(
                self.reading(&[], Some(&self.filters), self.description.predicate.clone())?.read_all(task.clone()),
            )
            .await;
            passed = counted.map_or(passed, |rows| Passed(rows.iter().map(|rows| rows.count).sum(), task.row_count()));
        }
        // In proportion to the row group. Where none passed, half a row is taken to have.
        let passed = Passed((2 * passed.0).max(1) * task.row_count() / (2 * passed.1).max(1), task.row_count());
        Ok(*self.cache.insert(key, passed, 0))
    }

    /// Of keys, only the sketches are made, and of other columns only the values.
    async fn samples(&self, task: &RowGroupTask, columns: &[usize], are_keys: bool) -> Result<Vec<Arc<Sample>>> {
        let identity = task.identity();
        let key = |column: usize| DecodedKey::new((identity, self.description.table_schema.field(column), are_keys));
        let mut samples: Vec<_> = columns.iter().map(|column| self.cache.get_again::<Sample>(key(*column))).collect();
        let missing: Vec<usize> = (0..columns.len()).filter(|at| samples[*at].is_none()).collect();
        if !missing.is_empty() {
            let wanted: Vec<usize> = missing.iter().map(|at| columns[*at]).collect();
            let made = Threads::in_parallel(
                self.reading(&wanted, None, self.description.predicate.clone())?.sample(task.clone(), are_keys),
            )
            .await?;
            for (at, sample) in missing.into_iter().zip(made) {
                let bytes = sample.values.get_array_memory_size() + sample.sketch.bytes();
                samples[at] = Some(self.cache.insert(key(columns[at]), sample, bytes));
            }
        }
        Ok(samples.into_iter().flatten().collect())
    }

    /// A reader of other columns of the same files.
    pub(super) fn reading(
        &self,
        columns: &[usize],
        filters: Option<&Arc<[Filter]>>,
        predicate: Predicate,
    ) -> Result<Reader> {
        let ScanRequest { table, table_schema, .. } = self.request.as_ref();
        let mut scan = self.clone();
        scan.request = Arc::new(ScanRequest {
            projection: columns.to_vec(),
            output_schema: Arc::new(table_schema.project(columns)?),
            filters: Vec::new(),
            ..ScanRequest::clone(&self.request)
        });
        scan.description = Arc::new(ScanDescription {
            table: table.clone(),
            table_schema: Arc::clone(table_schema),
            projection: columns.to_vec(),
            predicate,
            share: None,
            splits: Vec::new(),
        });
        scan.filters = filters.cloned().unwrap_or_default();
        Ok(Reader::new(scan, Vec::new(), &Default::default()))
    }
}

impl Reader {
    async fn sample(self, task: RowGroupTask, are_keys: bool) -> Result<Vec<Sample>> {
        let schema = Arc::clone(&self.scan().request.output_schema);
        // Rows stay packed, since a row group may have millions.
        let batches = self.read_all(task).await?;
        let column = |(position, field): (usize, &FieldRef)| {
            let arrays: Vec<&Packed> = batches.iter().map(|batch| &batch.columns[position]).collect();
            let mut sample = Sample { values: new_empty_array(field.data_type()), sketch: Sketch::default() };
            if are_keys {
                sample.sketch.add(arrays)?;
            } else if !arrays.is_empty() {
                sample.values = scattered(&arrays)?;
            }
            Ok(sample)
        };
        schema.fields().iter().enumerate().map(column).collect()
    }

    async fn read_all(self, task: RowGroupTask) -> Result<Vec<PackedRows>> {
        self.read(task).await?.collect()
    }
}

/// Native segments are drawn by their rows, since loads leave many small ones, which come and go.
fn sampled(splits: &[Arc<Split>]) -> Vec<&Arc<Split>> {
    if splits.len() <= SAMPLED_ROW_GROUPS {
        return splits.iter().collect();
    }
    let weight = |split: &Arc<Split>| split.row_count.filter(|_| split.index.is_some()).unwrap_or(1) as usize;
    let mut total = 0;
    let ends = Vec::from_iter(splits.iter().map(|split| {
        total += weight(split);
        total
    }));
    let place = |at| ends.partition_point(|end| *end <= evenly(at, SAMPLED_ROW_GROUPS, total));
    BTreeSet::from_iter((0..SAMPLED_ROW_GROUPS).map(place)).into_iter().filter_map(|place| splits.get(place)).collect()
}

/// By the first row group and the last, which between them cover both ordered and scattered values.
fn span(tasks: &[RowGroupTask], field: &Field) -> Option<f64> {
    let number = |bound| if let Some(Datum::Int(number)) = bound { Some(number as f64) } else { None };
    let (first, last) = (tasks.first()?.bounds(field), tasks.last()?.bounds(field));
    Some(number(first.max)?.max(number(last.max)?) - number(first.min)?.min(number(last.min)?) + 1.0)
}

/// The `at`th of `count` positions, spread over `length`.
fn evenly(at: usize, count: usize, length: usize) -> usize {
    (2 * at + 1) * length / (2 * count)
}

/// One row of each stretch, at a place in it that varies, so that no pattern in the rows is met in step.
fn scattered(arrays: &[&Packed]) -> Result<ArrayRef> {
    let rows: usize = arrays.iter().map(|array| array.stored.len()).sum();
    let stretch = rows.div_ceil(ROWS_PER_SAMPLE).max(1);
    let place = |at: usize| at * stretch + ((at as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as usize % stretch;
    let (mut places, mut start, mut parts) = ((0..).map(place).peekable(), 0, Vec::new());
    for array in arrays {
        let own = std::iter::from_fn(|| places.next_if(|place| *place < start + array.stored.len()));
        parts.push(array.take(&UInt32Array::from_iter_values(own.map(|place| (place - start) as u32)))?.unpack()?);
        start += array.stored.len();
    }
    let values = concat(&Vec::from_iter(parts.iter().map(AsRef::as_ref)))?;
    // Views would keep every buffer of the row group.
    Ok(values.as_string_view_opt().map(|views| Arc::new(views.gc()) as ArrayRef).unwrap_or(values))
}
