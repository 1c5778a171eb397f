//! `IS_NULLABLE = 'yes'` holds in MySQL, whose column ignores letter case, and MariaDB's JDBC driver relies on that.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, lit};
use hydrofoil_conf::Result;

use crate::namespace::INFORMATION_SCHEMA;

pub(crate) fn ignore_case_of_nullability(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up(|node| match node {
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) => node.map_expressions(|whole| {
            whole.transform_up(|part| Ok(capitalized(&part).map_or(Transformed::no(part), Transformed::yes)))
        }),
        other => Ok(Transformed::no(other)),
    });
    Ok(rewritten?.data)
}

fn capitalized(test: &Expr) -> Option<Expr> {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = test else { return None };
    let column = left.try_as_col().filter(|column| column.name == "IS_NULLABLE")?;
    column.relation.as_ref()?.schema().filter(|database| database.eq_ignore_ascii_case(INFORMATION_SCHEMA))?;
    let text = right.as_literal()?.try_as_str()??;
    Some(Expr::clone(left).eq(lit(ScalarValue::Utf8View(Some(text.to_uppercase())))))
}
