//! DataFusion's simplifier, made right for IN lists and CASE.
//!
//! It turns `x IN (a, b) AND x NOT IN (c)` into `x IN (a, b)`, comparing the items as written. That is wrong for
//! columns, placeholders and NULLs. So where two lists could meet, one is hidden behind an alias while it runs.
//! A list also compares floats by their bits, unlike `=`, so it is given both zeros or turned into equalities.
//! And a boolean CASE would become AND and OR, which run a branch that can fail on the rows that it excludes.

use std::sync::{Arc, LazyLock};

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DFSchemaRef, Result, ScalarValue};
use datafusion::logical_expr::expr::{Case, InList};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, lit};
use datafusion::optimizer::simplify_expressions::{ExprSimplifier, SimplifyContext, SimplifyExpressions};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::any_of;

const SHIELD: &str = "__unmerged";

#[derive(Debug)]
pub(super) struct Simplify;

impl OptimizerRule for Simplify {
    fn name(&self) -> &str {
        "simplify_expressions"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        SimplifyExpressions::new().apply_order()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let shielded = map_keeping_names(plan, &|expression| Ok(shield(expression)?.0))?;
        let simplified = SimplifyExpressions::new().rewrite(shielded.data, config)?;
        if !shielded.transformed && !has_in_list(&simplified.data)? {
            return Ok(simplified);
        }
        let schema = match &simplified.data {
            LogicalPlan::TableScan(scan) => {
                DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())?
            }
            other => merge_schema(&other.inputs()),
        };
        let was_simplified = simplified.transformed;
        let finished = map_keeping_names(simplified.data, &|expression| finish(expression, &schema))?;
        Ok(Transformed::new_transformed(finished.data, was_simplified || finished.transformed))
    }
}

/// One expression over these columns.
pub fn simplified(expression: Expr, schema: DFSchemaRef) -> Result<Expr> {
    static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(Arc::default);
    let context = SimplifyContext::builder().with_schema(Arc::clone(&schema)).with_config_options(Arc::clone(&OPTIONS));
    let simplified = ExprSimplifier::new(context.build()).simplify(shield(expression)?.0.data)?;
    Ok(finish(simplified, &schema)?.data)
}

/// Takes the shields off, and mends lists of floats.
fn finish(expression: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    expression.transform_up(|node| match node {
        Expr::Alias(alias) if alias.name == SHIELD => Ok(Transformed::yes(*alias.expr)),
        Expr::Case(case) if case.expr.as_deref() == Some(&lit(true)) => {
            Ok(Transformed::yes(Expr::Case(Case { expr: None, ..case })))
        }
        Expr::InList(list) if list.expr.get_type(schema).is_ok_and(|tested| tested.is_floating()) => {
            Ok(Transformed::yes(float_list(list)))
        }
        other => Ok(Transformed::no(other)),
    })
}

/// Grouping sets have a column for each member, and an alias around them would hide those.
fn map_keeping_names(
    plan: LogicalPlan,
    change: &dyn Fn(Expr) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    let names = NamePreserver::new(&plan);
    let named = |expression: Expr| {
        let name = names.save(&expression);
        Ok(change(expression)?.update_data(|changed| name.restore(changed)))
    };
    plan.map_expressions(|expression| match expression {
        Expr::GroupingSet(_) => expression.map_children(named),
        _ => named(expression),
    })
}

fn has_in_list(plan: &LogicalPlan) -> Result<bool> {
    let stop_at_list = |node: &Expr| {
        Ok(if matches!(node, Expr::InList(_)) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    Ok(plan.apply_expressions(|expression| expression.apply(stop_at_list))? == TreeNodeRecursion::Stop)
}

/// Only the first condition is run on every row.
fn has_call_in_branch(case: &Case) -> Result<bool> {
    let parts = case.when_then_expr.iter().flat_map(|(when, then)| [when, then]).skip(1).chain(&case.else_expr);
    let calls = parts.map(|part| part.exists(|node| Ok(matches!(node, Expr::ScalarFunction(_)))));
    Ok(calls.collect::<Result<Vec<_>>>()?.contains(&true))
}

fn float_list(mut test: InList) -> Expr {
    if test.list.iter().all(|item| item.as_literal().is_some()) {
        let other_zero = |item: &Expr| match item.as_literal()? {
            ScalarValue::Float32(Some(zero)) if *zero == 0.0 => Some(lit(-zero)),
            ScalarValue::Float64(Some(zero)) if *zero == 0.0 => Some(lit(-zero)),
            _ => None,
        };
        let missing = test.list.iter().find_map(other_zero).filter(|zero| !test.list.contains(zero));
        test.list.extend(missing);
        return Expr::InList(test);
    }
    let any = any_of(test.list.into_iter().map(|item| Expr::clone(&test.expr).eq(item)).collect());
    if test.negated { !any } else { any }
}

/// What an expression might simplify to.
#[derive(Clone, Copy, Default)]
struct Lists {
    /// An IN list, which an OR of equalities also becomes.
    any: bool,
    negated: bool,
}

fn shield(expression: Expr) -> Result<(Transformed<Expr>, Lists)> {
    let mut operands = Vec::new();
    let mut shielded = expression.map_children(|child| {
        let (child, lists) = shield(child)?;
        operands.push(lists);
        Ok(child)
    })?;
    let mut lists =
        Lists { any: operands.iter().any(|lists| lists.any), negated: operands.iter().any(|lists| lists.negated) };
    match (&mut shielded.data, operands.as_slice()) {
        (Expr::InList(list), _) => lists = Lists { any: true, negated: list.negated },
        (Expr::Case(case), _) if case.expr.is_none() && has_call_in_branch(case)? => {
            case.expr = Some(Box::new(lit(true).alias(SHIELD)));
            shielded.transformed = true;
        }
        // A NOT is pushed inwards, and can make a list of anything that it reaches.
        (Expr::Not(_), _) => lists.negated = lists.any,
        (Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }), [first, second]) => {
            let may_merge =
                if *op == Operator::And { first.any && second.any } else { first.negated && second.negated };
            if may_merge && !right.column_refs().is_disjoint(&left.column_refs()) {
                **right = std::mem::take(right.as_mut()).alias(SHIELD);
                shielded.transformed = true;
            }
            lists.any |= *op == Operator::Or;
        }
        _ => {}
    }
    Ok((shielded, lists))
}
