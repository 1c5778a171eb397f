//! Tells a window of ranks that the filter above it keeps only the first few.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr, split_conjunction};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{ExecutionPlan, WindowExpr};
use hydrofoil_functions::cast_target;

use super::functions::as_call;
use super::{WindowExec, Windows};
use crate::operators::leaders::{Leaders, RankLimit};

type Node = Arc<dyn ExecutionPlan>;

/// `None` unless `node` is such a filter. It still has to be applied.
pub(in crate::operators) fn with_rank_limit(node: &Node) -> Result<Option<Node>> {
    let tests = node.downcast_ref::<FilterExec>().map(|filter| split_conjunction(filter.predicate()));
    for (value, ranks) in tests.into_iter().flatten().filter_map(upper_bound) {
        if let Some(limited) = limited_below(node, value, ranks)? {
            return Ok(Some(limited));
        }
    }
    Ok(None)
}

fn upper_bound(test: &PhysicalExprRef) -> Option<(&PhysicalExprRef, usize)> {
    let test = test.downcast_ref::<BinaryExpr>()?;
    let bound = test.right().downcast_ref::<Literal>()?.value();
    let is_upper = bound.data_type().is_integer() && matches!(test.op(), Operator::Lt | Operator::LtEq | Operator::Eq);
    match bound.cast_to(&DataType::UInt32).ok().filter(|_| is_upper)? {
        ScalarValue::UInt32(Some(most)) => Some((test.left(), most as usize)),
        _ => None,
    }
}

/// `value` is computed from the input of `node`.
fn limited_below(node: &Node, value: &PhysicalExprRef, ranks: usize) -> Result<Option<Node>> {
    let cast =
        value.downcast_ref::<ScalarFunctionExpr>().filter(|call| cast_target(call.fun()) == Some(&DataType::Int64));
    let Some(column) = cast.map_or(value, |call| &call.args()[0]).downcast_ref().map(Column::index) else {
        return Ok(None);
    };
    let input = node.children()[0];
    let limited = match (input.downcast_ref::<ProjectionExec>(), input.downcast_ref::<WindowExec>()) {
        (Some(projection), _) => limited_below(input, &projection.expr()[column].expr, ranks)?,
        (_, Some(WindowExec { windows, .. })) if column >= windows.input_columns.len() => {
            let over = |windows| Arc::new(WindowExec::new(Arc::new(windows), Arc::clone(input.children()[0]))) as Node;
            windows.limited_to(ranks).map(over)
        }
        _ => None,
    };
    limited.map(|input| replace_children_if_necessary(Arc::clone(node), vec![input])).transpose()
}

impl Windows {
    fn limited_to(&self, ranks: usize) -> Option<Self> {
        let is_rank = |function: &Arc<dyn WindowExpr>| {
            as_call(function.as_ref()).is_some_and(|call| matches!(call.fun().name(), "rank" | "row_number"))
        };
        let first = self.order_by.first()?;
        let is_supported = Leaders::supports(ranks, &first.expr.data_type(&self.input_schema).ok()?);
        let rank_limit = Some(RankLimit { ranks, is_descending: first.options.descending });
        (is_supported && self.functions.iter().all(is_rank)).then(|| Self { rank_limit, ..self.clone() })
    }
}
