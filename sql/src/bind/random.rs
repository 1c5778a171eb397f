//! Forms such as BETWEEN and `coalesce` copy an operand, and the copies of a random value must agree.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, ExprSchemable, ScalarUDF, Volatility};
use hydrofoil_conf::Result;

use crate::nested::with_value;
use crate::typed::Typed;

/// Each call that was written has a function of its own, by which its copies are known.
pub(super) fn drawn_once(value: Typed) -> Result<Typed> {
    let (mut seen, mut copied) = (Vec::<&Arc<ScalarUDF>>::new(), None);
    value.expr.apply(|part| {
        if let Some(function) = random_function(part) {
            if seen.iter().any(|known| Arc::ptr_eq(known, function))
                && let Ok(data_type) = part.get_type(&DFSchema::empty())
            {
                copied = Some((Arc::clone(function), Typed::new(part.clone(), data_type)));
                return Ok(TreeNodeRecursion::Stop);
            }
            seen.push(function);
        }
        Ok(within_row(part))
    })?;
    let Some((function, drawn)) = copied else { return Ok(value) };
    with_value(drawn, |drawn| {
        let replaced = value.expr.transform_down(|part| {
            let (is_copy, next) =
                (random_function(&part).is_some_and(|own| Arc::ptr_eq(own, &function)), within_row(&part));
            Ok(Transformed::new(if is_copy { drawn.expr.clone() } else { part }, is_copy, next))
        })?;
        drawn_once(Typed { expr: replaced.data, ..value })
    })
}

fn random_function(part: &Expr) -> Option<&Arc<ScalarUDF>> {
    let Expr::ScalarFunction(call) = part else { return None };
    (call.func.signature().volatility == Volatility::Volatile).then_some(&call.func)
}

fn within_row(part: &Expr) -> TreeNodeRecursion {
    match part {
        Expr::AggregateFunction(_) | Expr::WindowFunction(_) => TreeNodeRecursion::Jump,
        _ => TreeNodeRecursion::Continue,
    }
}
