//! A `CASE` that chooses between columns and constants needs no rows set aside for each branch.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Case, Expr, lit};
use hydrofoil_functions::scalar::{can_pick, pick};

use super::expression::Columns;
use super::facts::may_fail;
use super::tree::{Node, Op};

/// Those under aggregates stay, as they may be computed on packed columns.
pub fn with_picks(node: Node, columns: &Columns) -> Result<Node> {
    let mut node = node.map_inputs(|input| with_picks(input, columns))?;
    if let Op::Compute(values) = &mut node.op {
        for (_, value) in values {
            let replace = |part: Expr| Ok(as_pick(&part, columns).map_or(Transformed::no(part), Transformed::yes));
            *value = std::mem::take(value).transform_up(replace)?.data;
        }
    }
    Ok(node)
}

fn as_pick(value: &Expr, columns: &Columns) -> Option<Expr> {
    let Expr::Case(Case { expr: None, when_then_expr, else_expr }) = value else { return None };
    let [(condition, first)] = &when_then_expr[..] else { return None };
    let data_type = columns.type_of(first).ok().filter(can_pick)?;
    let second = else_expr.as_deref().cloned().or_else(|| ScalarValue::try_new_null(&data_type).ok().map(lit))?;
    let is_ready = |result: &Expr| {
        matches!(if let Expr::Cast(cast) = result { &cast.expr } else { result }, Expr::Column(_) | Expr::Literal(..))
            && !may_fail(result, columns)
            && columns.type_of(result).is_ok_and(|own| own == data_type)
    };
    let is_test = columns.type_of(condition).is_ok_and(|own| own == DataType::Boolean);
    (is_test && is_ready(first) && is_ready(&second))
        .then(|| pick().call(vec![*condition.clone(), *first.clone(), second]))
}
