//! Window functions without a sort of the whole input.
//!
//! Rows are divided by the hash of their partition keys, and each bucket is sorted and evaluated in the processor's
//! cache. A bucket that is too large goes through DataFusion's sort, which spills, and its window operator.

mod exec;
mod frames;
mod functions;
mod rank_limit;
mod sent;

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlan, WindowExpr};

use super::batch_of;
use super::columns::{Columns, taken};
use super::key::Key;
use super::leaders::RankLimit;
use super::order::SortCodes;
pub(crate) use exec::WindowExec;
use functions::Sorted;
pub(super) use rank_limit::with_rank_limit;
pub(crate) use sent::SentWindow;

/// What a window operator does, apart from its input.
#[derive(Debug, Clone)]
pub(super) struct Windows {
    functions: Vec<Arc<dyn WindowExpr>>,
    /// What is gathered: the partition keys, the order keys, and the input's other columns.
    expressions: Vec<PhysicalExprRef>,
    pub partition_by: Vec<PhysicalExprRef>,
    order_by: Vec<PhysicalSortExpr>,
    /// Where each column of the input is among the expressions.
    input_columns: Vec<usize>,
    input_schema: SchemaRef,
    schema: SchemaRef,
    /// Rows that rank later may be left out.
    rank_limit: Option<RankLimit>,
}

impl Windows {
    /// With its input, if `stock` is a window operator that it can stand for.
    pub fn of(stock: &Arc<dyn ExecutionPlan>) -> Result<Option<(Self, Arc<dyn ExecutionPlan>)>> {
        let (functions, input) =
            match (stock.downcast_ref::<BoundedWindowAggExec>(), stock.downcast_ref::<WindowAggExec>()) {
                (Some(bounded), _) => (bounded.window_expr(), bounded.input()),
                (_, Some(whole)) => (whole.window_expr(), whole.input()),
                _ => return Ok(None),
            };
        Ok(Self::new(functions, input.schema(), stock.schema())?.map(|windows| (windows, Arc::clone(input))))
    }

    fn new(functions: &[Arc<dyn WindowExpr>], input_schema: SchemaRef, schema: SchemaRef) -> Result<Option<Self>> {
        let (partition_by, order_by) = (functions[0].partition_by().to_vec(), functions[0].order_by().to_vec());
        let is_alike =
            |other: &Arc<dyn WindowExpr>| other.partition_by() == partition_by && other.order_by() == order_by;
        let mut expressions: Vec<_> =
            partition_by.iter().chain(order_by.iter().map(|key| &key.expr)).cloned().collect();
        let types = expressions.iter().map(|key| key.data_type(&input_schema)).collect::<Result<Vec<_>>>()?;
        // Without keys, rows are taken in the order in which they come.
        if expressions.is_empty() || !functions.iter().all(is_alike) || !types.iter().all(Key::supports) {
            return Ok(None);
        }
        let columns = input_schema.fields().iter().enumerate().map(|(index, field)| Column::new(field.name(), index));
        let input_columns = columns.map(|column| super::position_among(&mut expressions, Arc::new(column))).collect();
        let functions = functions.to_vec();
        Ok(Some(Self {
            functions,
            expressions,
            partition_by,
            order_by,
            input_columns,
            input_schema,
            schema,
            rank_limit: None,
        }))
    }

    fn input_rows(&self, gathered: &Columns) -> Columns {
        self.input_columns.iter().map(|&position| Arc::clone(&gathered[position])).collect()
    }

    /// `gathered` holds whole partitions.
    fn evaluate(&self, gathered: &Columns) -> Result<RecordBatch> {
        let (count, (partition_keys, order_keys)) = (gathered[0].len(), gathered.split_at(self.partition_by.len()));
        let by_partition = partition_keys
            .iter()
            .try_fold(SortCodes::equal(count), |codes, key| codes.then_by(key, SortOptions::default()))?;
        let mut order = order_keys.iter().zip(&self.order_by);
        let by_all = order.try_fold(by_partition.clone(), |codes, (key, sort)| codes.then_by(key, sort.options))?;
        let order = UInt32Array::from(by_all.sorted_rows());

        let mut columns = taken(&self.input_rows(gathered), &order)?;
        let sorted = Sorted {
            rows: batch_of(&self.input_schema, columns.clone(), count)?,
            partitions: runs(&by_partition, order.values()),
            peers: runs(&by_all, order.values()),
        };
        for function in &self.functions {
            columns.push(sorted.evaluate(function.as_ref())?);
        }
        batch_of(&self.schema, columns, count)
    }
}

fn runs(keys: &SortCodes, order: &[u32]) -> Vec<Range<usize>> {
    let mut end = 0;
    let runs = order.chunk_by(|&one, &next| keys.codes[one as usize] == keys.codes[next as usize]);
    runs.map(|run| {
        end += run.len();
        end - run.len()..end
    })
    .collect()
}
