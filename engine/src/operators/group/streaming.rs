//! Groups a scan whose files are sorted or clustered by a key, and gives most groups as soon as their row group is read.
//!
//! A value that only one row group can hold is complete at its end. The few others are merged when all input is read.

use std::ops::RangeInclusive;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::metrics::Count;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::merging::{Merger, combine, conclude};
use super::table::{CACHED_GROUPS, GroupTable};
use super::{Grouping, KeyPart};
use crate::operators::{Key, rows_where};
use crate::running::pausing;
use crate::scan::{PackedRows, ScanExec};

/// That of a table that merges a bucket, which leaves only for want of memory.
const LEVEL: u32 = 1;

pub(super) struct Streaming {
    scan: Arc<dyn ExecutionPlan>,
    /// Of the scan's output.
    column: usize,
    ranges: Vec<RangeInclusive<i64>>,
    /// The partitions that have ended leave their tables of the other values here.
    left: Mutex<Vec<GroupTable>>,
    streamed: Count,
}

struct Partition {
    streaming: Arc<Streaming>,
    merger: Merger,
    batches: BoxStream<'static, Result<PackedRows>>,
    /// With the position of its range.
    current: Option<(usize, GroupTable)>,
    /// `None` once the input has ended.
    others: Option<GroupTable>,
}

impl Streaming {
    pub async fn of(grouping: &Grouping, input: &Arc<dyn ExecutionPlan>, streamed: Count) -> Result<Option<Self>> {
        let (Some(exec), [keys], true) = (input.downcast_ref::<ScanExec>(), &grouping.sets[..], grouping.may_stream)
        else {
            return Ok(None);
        };
        for (key, data_type) in keys.iter().zip(&grouping.key_types) {
            if let KeyPart::Formula(formula) = key
                && exec.scan().rows_to_read() >= CACHED_GROUPS as u64
                && matches!(data_type, DataType::Int32 | DataType::Int64 | DataType::Date32)
                && let Some(column) = grouping.formulas[*formula].expression.downcast_ref().map(Column::index)
                && let Some(ranges) = exec.scan().own_ranges(exec.scan().request.projection[column]).await?
            {
                let width: f64 = ranges.iter().map(|range| range.end().abs_diff(*range.start()) as f64 + 1.0).sum();
                if width >= CACHED_GROUPS as f64 {
                    return Ok(Some(Self {
                        scan: Arc::clone(input),
                        column,
                        ranges,
                        left: Mutex::default(),
                        streamed,
                    }));
                }
            }
        }
        Ok(None)
    }

    pub fn steps(self: Arc<Self>, partition: usize, merger: Merger) -> BoxStream<'static, Result<Option<RecordBatch>>> {
        let scan = self.scan.downcast_ref::<ScanExec>().expect("only a scan is streamed");
        let batches = pausing(scan.execute_packed(partition)).boxed();
        let others = match GroupTable::new(&merger.grouping, 0, &merger.resources) {
            Ok(table) => Some(table),
            Err(error) => return stream::iter([Err(error)]).boxed(),
        };
        let step = |mut partition: Partition| async move {
            if let Some(step) = partition.merger.step() {
                return Ok(Some((step?, partition)));
            }
            if partition.others.is_none() {
                return Ok(None);
            }
            match partition.batches.try_next().await? {
                Some(rows) => partition.add(rows)?,
                None => partition.end().await?,
            }
            Ok(Some((None, partition)))
        };
        stream::try_unfold(Partition { streaming: self, merger, batches, current: None, others }, step).boxed()
    }

    /// The first range that ends at `value` or later.
    fn range_from(&self, value: i64) -> Option<(usize, &RangeInclusive<i64>)> {
        let position = self.ranges.partition_point(|range| *range.end() < value);
        Some((position, self.ranges.get(position)?))
    }
}

impl Partition {
    /// A batch comes from one row group, so its values reach into one range at most.
    fn add(&mut self, rows: PackedRows) -> Result<()> {
        let (streaming, time) = (Arc::clone(&self.streaming), self.merger.resources.time.clone());
        let (_timer, values) = (time.timer(), &rows.columns[streaming.column]);
        if let Some(frame) = values.frame().filter(|_| values.stored.null_count() == 0)
            && let Some((position, range)) = streaming.range_from(frame.max)
            && range.contains(&frame.min)
        {
            return self.add_own(position, &rows);
        }
        let key = Key::of(&values.clone().unpack()?);
        let (words, (min, _)) = (key.words().unwrap_or_default(), key.extremes().unwrap_or_default());
        let range = streaming.range_from(min);
        let is_own = |row: usize| key.is_valid(row) && range.is_some_and(|(_, range)| range.contains(&words[row]));
        let part = |wanted: bool| -> Result<PackedRows> {
            let chosen = UInt32Array::from(rows_where(0..rows.count as u32, |row| is_own(row) == wanted));
            let columns = rows.columns.iter().map(|column| column.take(&chosen)).collect::<Result<_, _>>()?;
            Ok(PackedRows { columns, count: chosen.len() })
        };
        let (own, rest) = (part(true)?, part(false)?);
        range.filter(|_| own.count > 0).map_or(Ok(()), |(position, _)| self.add_own(position, &own))?;
        self.others.as_mut().filter(|_| rest.count > 0).map_or(Ok(()), |others| others.add_rows(&rest))
    }

    fn add_own(&mut self, range: usize, rows: &PackedRows) -> Result<()> {
        if self.current.as_ref().is_none_or(|current| current.0 != range) {
            self.give_current()?;
            self.current = Some((range, GroupTable::new(&self.merger.grouping, LEVEL, &self.merger.resources)?));
        }
        self.streaming.streamed.add(rows.count);
        self.current.iter_mut().try_for_each(|(_, table)| table.add_rows(rows))
    }

    fn give_current(&mut self) -> Result<()> {
        let Merger { grouping, phase, own, resources, .. } = &mut self.merger;
        if let Some((_, table)) = self.current.take() {
            own.extend(conclude((grouping, *phase), table, LEVEL, resources)?);
        }
        Ok(())
    }

    /// The last to end merges what all have left, so that none waits for another.
    async fn end(&mut self) -> Result<()> {
        self.give_current()?;
        let tables = {
            let mut left = self.streaming.left.lock();
            left.extend(self.others.take());
            let is_last = left.len() == self.streaming.scan.output_partitioning().partition_count();
            if is_last { std::mem::take(&mut *left) } else { return Ok(()) }
        };
        let Merger { grouping, phase, own, resources, .. } = &mut self.merger;
        own.extend(combine((grouping, *phase), tables, resources).await?);
        Ok(())
    }
}
