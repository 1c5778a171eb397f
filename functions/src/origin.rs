//! Follows a column of a bound plan back to where its values are read or made.

use arrow::datatypes::Field;
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::aggregate::{Step, Summary};
use crate::sets::TYPE_KEY;

pub enum Origin<'a> {
    /// A column of a table or of VALUES.
    Stored(&'a Field),
    /// An expression other than a column.
    Made(&'a Expr),
    /// Such as a window function's result.
    Other,
}

/// One for each branch of any unions.
pub fn origins(plan: &LogicalPlan, column: usize) -> Vec<Origin<'_>> {
    let made_by = match plan {
        LogicalPlan::SubqueryAlias(alias) => return origins(&alias.input, column),
        LogicalPlan::Union(union) => return union.inputs.iter().flat_map(|input| origins(input, column)).collect(),
        LogicalPlan::Projection(projection) => projection.expr.get(column),
        LogicalPlan::Aggregate(grouped) => (column + grouped.aggr_expr.len())
            .checked_sub(plan.schema().fields().len())
            .and_then(|position| grouped.aggr_expr.get(position)),
        _ if plan.inputs().is_empty() => return vec![Origin::Stored(plan.schema().field(column))],
        _ => None,
    };
    let name = match made_by.map(without_aliases) {
        Some(Expr::Column(name)) => name.clone(),
        Some(other) => return vec![Origin::Made(other)],
        None => plan.schema().qualified_field(column).into(),
    };
    let passed_on =
        plan.inputs().into_iter().find_map(|input| Some(origins(input, input.schema().maybe_index_of_column(&name)?)));
    passed_on.unwrap_or_else(|| vec![Origin::Other])
}

/// `bitmap`, `hll` or `json`, which Arrow's types do not tell from bytes and text. Constants go with any.
pub fn special_type(plan: &LogicalPlan, column: usize) -> Option<&str> {
    let mut types = origins(plan, column).into_iter().filter_map(|origin| match origin {
        Origin::Made(Expr::Literal(value, _)) if value.try_as_str().flatten().is_none() => None,
        Origin::Made(expr) => Some(special_result(expr)),
        Origin::Stored(field) => Some(field.metadata().get(TYPE_KEY).map(String::as_str)),
        Origin::Other => Some(None),
    });
    types.next()?.filter(|first| types.all(|other| other == Some(first)))
}

/// As [`special_type`], of a function's result.
pub fn special_result(expr: &Expr) -> Option<&'static str> {
    match expr {
        Expr::Case(case) => special_result(case.else_expr.as_ref()?).filter(|name| *name != "json"),
        Expr::AggregateFunction(call) => match Summary::of(&call.func)? {
            (Summary::Bitmap, _) => Some("bitmap"),
            (Summary::Hashes, Step::Merge) => Some("hll"),
            _ => None,
        },
        Expr::ScalarFunction(call) => match call.name() {
            "to_bitmap" | "bitmap_hash" | "bitmap_from_string" => Some("bitmap"),
            "bitmap_and" | "bitmap_or" | "bitmap_xor" | "bitmap_andnot" => Some("bitmap"),
            "hll_hash" => Some("hll"),
            "parse_json" | "json_at" => Some("json"),
            _ => None,
        },
        _ => None,
    }
}

fn without_aliases(mut expr: &Expr) -> &Expr {
    while let Expr::Alias(alias) = expr {
        expr = &alias.expr;
    }
    expr
}
