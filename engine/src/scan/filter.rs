//! Filters on decoded columns. Once few rows are left, later filters see only those.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef, UInt8Type};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, LikeExpr, Literal};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use hydrofoil_catalog::{Datum, Predicate, Split};
use hydrofoil_conf::{Error, Result};

use super::like::Like;
use super::packed::{Frame, Packed, with_offsets};
use super::pruning::Weakening;
use super::selection::Selection;
use crate::loops::mask_where;
use crate::operators::batch_of;

/// One conjunct, over just the table columns that it reads.
#[derive(Debug, Clone)]
pub(super) struct Filter {
    pub expression: Arc<dyn PhysicalExpr>,
    pub columns: Arc<[usize]>,
    pub schema: SchemaRef,
    /// The least and the greatest number that pass, if it only compares a column with a constant.
    range: Option<(i128, i128)>,
    like: Option<Arc<Like>>,
    /// It calls functions or chooses among columns, so the filters of joins go before it.
    pub is_dear: bool,
}

impl Filter {
    pub fn new(expression: Arc<dyn PhysicalExpr>, columns: Arc<[usize]>, schema: SchemaRef) -> Self {
        let is_choice = |node: &BinaryExpr| *node.op() == Operator::Or && columns.len() > 1;
        let is_dear = expression.exists(|node| {
            Ok(node.is::<ScalarFunctionExpr>() || node.is::<LikeExpr>() || node.downcast_ref().is_some_and(is_choice))
        });
        let (range, like) = (range_of(&expression, &schema), Like::of(&expression).map(Arc::new));
        Self { range, like, is_dear: is_dear.unwrap_or(true), expression, columns, schema }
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

    /// A run-time filter tells 0 from -0, which the sort that made it does not.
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
        match self.test_packed(&columns) {
            Some(passed) => Ok(selection.and(&passed)),
            None => self.refine_unpacked(selection, columns),
        }
    }

    pub fn refine_unpacked(&self, selection: Selection, columns: Vec<Packed>) -> Result<Selection> {
        Ok(match selection.listed_if_sparse() {
            Selection::All(rows) => Selection::of(self.test(columns, rows)?),
            Selection::Mask(mask) => match self.test(columns.clone(), mask.len()) {
                Ok(passed) => Selection::of(&mask & &passed),
                // It may have failed on a row that is deleted, or that an earlier filter rejects.
                Err(_) => self.refine_unpacked(Selection::listing(&mask), columns)?,
            },
            ref selection @ Selection::Rows(ref rows) => {
                let passed = self.test(selection.apply(columns)?, rows.len())?;
                Selection::Rows(passed.set_indices().map(|index| rows.value(index)).collect::<Vec<_>>().into())
            }
        })
    }

    fn test(&self, columns: Vec<Packed>, rows: usize) -> Result<BooleanBuffer> {
        self.evaluate(columns.into_iter().map(Packed::unpack).collect::<Result<_>>()?, rows)
    }

    /// A range is tested on offsets, and any filter on one column of codes runs once for each distinct value.
    fn test_packed(&self, columns: &[Packed]) -> Option<BooleanBuffer> {
        let [column] = columns else { return None };
        let nulls = column.stored.nulls().filter(|nulls| nulls.null_count() > 0);
        let (passed, passes_null) = match (self.range.zip(column.frame()), column.dictionary()) {
            (Some((range, frame)), _) => (offsets_between(column, frame, range), false),
            (_, Some(values)) => {
                // It may fail on a value that none of these rows has.
                let verdicts = self.evaluate(vec![Arc::clone(values)], values.len()).ok()?;
                let null = nulls.map(|_| self.evaluate(vec![new_null_array(values.data_type(), 1)], 1));
                (codes_among(column, &verdicts), null.transpose().ok()?.is_some_and(|verdict| verdict.value(0)))
            }
            _ => return None,
        };
        Some(match nulls {
            None => passed,
            Some(nulls) if passes_null => &passed | &!nulls.inner(),
            Some(nulls) => &passed & nulls.inner(),
        })
    }

    fn evaluate(&self, columns: Vec<ArrayRef>, rows: usize) -> Result<BooleanBuffer> {
        if let Some((like, texts)) = self.like.as_ref().and_then(|like| Some((like, columns[0].as_string_view_opt()?)))
        {
            return Ok(like.test(texts));
        }
        let verdicts = self.expression.evaluate(&batch_of(&self.schema, columns, rows)?)?.into_array(rows)?;
        let Some(verdicts) = verdicts.as_boolean_opt() else { return Ok(BooleanBuffer::new_unset(rows)) };
        Ok(verdicts.nulls().map_or_else(|| verdicts.values().clone(), |known| verdicts.values() & known.inner()))
    }
}

/// For each row, whether its number lies in a range, ends included.
pub(super) fn offsets_between(column: &Packed, frame: &Frame, (low, high): (i128, i128)) -> BooleanBuffer {
    let (low, high) = (low.max(frame.min.into()), high.min(frame.max.into()));
    if low > high {
        return BooleanBuffer::new_unset(column.stored.len());
    }
    if (low, high) == (frame.min.into(), frame.max.into()) {
        return BooleanBuffer::new_set(column.stored.len());
    }
    with_offsets!(column.stored, |offsets: &[T]| {
        let (first, width) = ((low - i128::from(frame.base)) as T, (high - low) as T);
        mask_where(offsets, move |offset| offset.wrapping_sub(first) <= width)
    })
}

/// For each row of a coded column, the verdict on its code.
pub(super) fn codes_among(column: &Packed, verdicts: &BooleanBuffer) -> BooleanBuffer {
    let mut bits = [0u32; 8];
    verdicts.set_indices().for_each(|code| bits[code / 32] |= 1 << (code % 32));
    let codes = column.stored.as_primitive::<UInt8Type>().values();
    match verdicts.len() {
        ..=32 => mask_where(codes, move |code| bits[0] >> (code % 32) & 1 == 1),
        _ => mask_where(codes, move |code| bits[usize::from(code / 32)] >> (code % 32) & 1 == 1),
    }
}

fn range_of(expression: &Arc<dyn PhysicalExpr>, schema: &Schema) -> Option<(i128, i128)> {
    let comparison = expression.downcast_ref::<BinaryExpr>()?;
    let (column, constant) =
        (comparison.left().downcast_ref::<Column>()?, comparison.right().downcast_ref::<Literal>()?);
    let is_alike = *schema.field(column.index()).data_type() == constant.value().data_type();
    let Datum::Int(value) = Datum::from_scalar(constant.value()).filter(|_| is_alike)? else { return None };
    match comparison.op() {
        Operator::Eq => Some((value, value)),
        Operator::Lt => Some((i128::MIN, value.checked_sub(1)?)),
        Operator::LtEq => Some((i128::MIN, value)),
        Operator::Gt => Some((value.checked_add(1)?, i128::MAX)),
        Operator::GtEq => Some((value, i128::MAX)),
        _ => None,
    }
}

pub(super) fn repeated(value: &Datum, field: &Field, rows: usize) -> Result<ArrayRef> {
    let misfit = || Error::external(format!("a partition value of `{}` does not fit the column's type", field.name()));
    Ok(value.to_scalar(field.data_type()).ok_or_else(misfit)?.to_array_of_size(rows)?)
}
