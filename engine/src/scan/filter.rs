//! Filters on decoded columns. Once few rows are left, later filters see only those.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{FilterBuilder, take};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef, UInt8Type};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use hydrofoil_catalog::{Datum, Predicate, Split};
use hydrofoil_conf::{Error, Result};

use super::packed::Packed;
use super::pruning::Weakening;

/// One conjunct, over just the table columns that it reads.
#[derive(Debug, Clone)]
pub(super) struct Filter {
    pub expression: Arc<dyn PhysicalExpr>,
    pub columns: Arc<[usize]>,
    schema: SchemaRef,
}

/// The rows of a batch that are still wanted.
pub(super) enum Selection {
    All(usize),
    Mask(BooleanBuffer),
    Rows(UInt32Array),
}

impl Filter {
    pub fn new(expression: Arc<dyn PhysicalExpr>, columns: Arc<[usize]>, schema: SchemaRef) -> Self {
        Self { expression, columns, schema }
    }

    /// From an expression over a scan's output, whose fields are the table's columns `projection`.
    pub fn over_output(expression: Arc<dyn PhysicalExpr>, output: &Schema, projection: &[usize]) -> Result<Self> {
        let mut used: Vec<usize> = collect_columns(&expression).iter().map(Column::index).collect();
        used.sort_unstable();
        used.dedup();
        let renumbered = expression.transform_up(|node| {
            let Some(column) = node.downcast_ref::<Column>() else { return Ok(Transformed::no(node)) };
            let position = used.partition_point(|&index| index < column.index());
            Ok(Transformed::yes(Arc::new(Column::new(column.name(), position)) as _))
        })?;
        let columns = used.iter().map(|&index| projection[index]).collect();
        Ok(Self::new(renumbered.data, columns, Arc::new(output.project(&used)?)))
    }

    pub fn predicate(&self) -> Predicate {
        Weakening { schema: &self.schema, columns: &self.columns }.predicate(&self.expression)
    }

    /// A run-time filter tells 0 from -0, which the join that made it does not.
    pub fn reads_floats(&self) -> bool {
        self.schema.fields().iter().any(|field| field.data_type().is_floating() || field.data_type().is_nested())
    }

    /// Whether partition values alone decide it, for every row of the split.
    pub fn is_decided_by(&self, split: &Split) -> bool {
        self.columns.iter().all(|&column| split.constant(column).is_some())
    }

    /// False if a filter that the split's partition values decide rejects it.
    pub fn admit_partition(filters: &[Self], split: &Split) -> Result<bool> {
        for filter in filters.iter().filter(|filter| filter.is_decided_by(split)) {
            let values = filter.columns.iter().filter_map(|&column| split.constant(column));
            let columns = values.zip(filter.schema.fields()).map(|(value, field)| repeated(value, field, 1));
            if !filter.evaluate(columns.collect::<Result<_>>()?, 1)?.value(0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `columns` are this filter's, for the whole batch.
    pub fn refine(&self, selection: Selection, columns: Vec<Packed>) -> Result<Selection> {
        Ok(match selection {
            Selection::All(rows) => Selection::of(self.test(columns, rows)?),
            Selection::Mask(mask) => match self.test(columns.clone(), mask.len()) {
                Ok(passed) => Selection::of(&mask & &passed),
                // It may have failed on a row that is deleted, or that an earlier filter rejects.
                Err(_) => self.refine(Selection::listing(&mask), columns)?,
            },
            Selection::Rows(ref rows) => {
                let passed = self.test(selection.apply(columns)?, rows.len())?;
                Selection::Rows(passed.set_indices().map(|index| rows.value(index)).collect::<Vec<_>>().into())
            }
        })
    }

    /// A filter on one column of codes runs once for each distinct value.
    fn test(&self, columns: Vec<Packed>, rows: usize) -> Result<BooleanBuffer> {
        if let [column] = columns.as_slice()
            && let Some(values) = column.dictionary().filter(|_| column.stored.null_count() == 0)
            // It may fail on a value that none of these rows has.
            && let Ok(passed) = self.evaluate(vec![Arc::clone(values)], values.len())
        {
            let mut verdicts = [false; 256];
            passed.set_indices().for_each(|code| verdicts[code] = true);
            let codes = column.stored.as_primitive::<UInt8Type>().values();
            return Ok(BooleanBuffer::collect_bool(rows, |row| verdicts[usize::from(codes[row])]));
        }
        self.evaluate(columns.into_iter().map(Packed::unpack).collect::<Result<_>>()?, rows)
    }

    fn evaluate(&self, columns: Vec<ArrayRef>, rows: usize) -> Result<BooleanBuffer> {
        let verdicts = self.expression.evaluate(&batch(&self.schema, columns, rows)?)?.into_array(rows)?;
        let Some(verdicts) = verdicts.as_boolean_opt() else { return Ok(BooleanBuffer::new_unset(rows)) };
        Ok(verdicts.nulls().map_or_else(|| verdicts.values().clone(), |known| verdicts.values() & known.inner()))
    }
}

impl Selection {
    pub fn of(mask: BooleanBuffer) -> Self {
        const SPARSE_BELOW_ONE_IN: usize = 5;
        match mask.count_set_bits() {
            count if count == mask.len() => Self::All(count),
            count if count * SPARSE_BELOW_ONE_IN < mask.len() => Self::listing(&mask),
            _ => Self::Mask(mask),
        }
    }

    fn listing(mask: &BooleanBuffer) -> Self {
        Self::Rows(mask.set_indices_u32().collect::<Vec<_>>().into())
    }

    pub fn count(&self) -> usize {
        match self {
            Self::All(rows) => *rows,
            Self::Mask(mask) => mask.count_set_bits(),
            Self::Rows(rows) => rows.len(),
        }
    }

    pub fn apply(&self, columns: Vec<Packed>) -> Result<Vec<Packed>> {
        // Below this, taking rows by position beats copying runs of them.
        const LEAST_MEAN_RUN_ROWS: usize = 32;
        match self {
            Self::All(_) => Ok(columns),
            Self::Rows(rows) => {
                columns.iter().map(|column| Ok(column.with_stored(take(&column.stored, rows, None)?))).collect()
            }
            Self::Mask(mask) if (mask.len() - self.count()) * LEAST_MEAN_RUN_ROWS <= mask.len() => {
                let runs = FilterBuilder::new(&BooleanArray::from(mask.clone())).optimize().build();
                columns.iter().map(|column| Ok(column.with_stored(runs.filter(&column.stored)?))).collect()
            }
            Self::Mask(mask) => Self::listing(mask).apply(columns),
        }
    }
}

pub(super) fn batch(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}

pub(super) fn repeated(value: &Datum, field: &Field, rows: usize) -> Result<ArrayRef> {
    let misfit = || Error::external(format!("a partition value of `{}` does not fit the column's type", field.name()));
    Ok(value.to_scalar(field.data_type()).ok_or_else(misfit)?.to_array_of_size(rows)?)
}
