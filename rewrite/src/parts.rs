//! Compares leaves that are not tables by their structure: grouped subqueries, windows, top-N, unions and full joins.
//!
//! The query's part must be a filter and projection of the view's. It is then replaced by the view's, and the filter
//! moves up to the block around it. So aliases, join order and the order of columns matter at no depth.

use std::collections::HashSet;

use datafusion::common::{Column, DFSchema, JoinType, TableReference};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Union};

use crate::Refusal;
use crate::block::{
    Block, Leaf, contains, is_null_with_its_columns, numbered, numbered_fields, position_of, replace_columns,
    slot_column, slot_of,
};
use crate::facts::Facts;
use crate::flatten::{Unmatched, unmatched_node, varies};
use crate::matching::{Goal, answer};
use crate::prover::Prover;
use crate::shape::Variant;
use crate::stored::Columns;

/// The query's part, over the numbered columns of the view's.
struct Part {
    filters: Vec<Expr>,
    /// For each output, its equal forms.
    outputs: Vec<Vec<Expr>>,
}

/// Puts `stored` in the query's slot.
pub(crate) fn replace_leaf(query: &mut Block, slot: usize, stored: &Leaf, prover: &Prover) -> Result<(), Refusal> {
    let part = compare(&query.leaves[slot].0, &stored.0, prover)?;
    let in_slot =
        |expression: &Expr| replace_columns(expression, |column| Expr::Column(slot_column(slot, &column.name)));
    let outputs: Vec<Expr> = part.outputs.iter().map(|forms| in_slot(&forms[0])).collect();
    if !query.is_inner(slot) && !outputs.iter().all(is_null_with_its_columns) {
        return Err(Refusal::Structure);
    }
    query.replace_columns(|column| match position_of(column).filter(|_| slot_of(column) == slot) {
        Some(position) => outputs[position].clone(),
        None => Expr::Column(column.clone()),
    });
    query.leaves[slot] = stored.clone();
    let join = query.side_joins.iter_mut().find(|join| join.slots.contains(&slot));
    join.map_or(&mut query.select.predicates, |join| &mut join.on).extend(part.filters.iter().map(in_slot));
    Ok(())
}

/// Finds what would keep some leaf from ever matching.
pub(crate) fn check_leaves(block: &Block) -> Result<(), Unmatched> {
    for Leaf(plan) in block.leaves.iter().filter(|leaf| leaf.table().is_none()) {
        let inputs = if is_opaque(plan) { plan.inputs() } else { vec![plan.as_ref()] };
        if is_opaque(plan) && !inputs.is_empty() && !matches!(**plan, LogicalPlan::Union(_) | LogicalPlan::Join(_)) {
            return Err("a part that is not a select, join, group or union");
        }
        varies(plan).map_or(Ok(()), Err)?;
        inputs.into_iter().try_for_each(|input| check_leaves(&Block::new(input)?))?;
    }
    Ok(())
}

/// Whether its block would be just one leaf: itself.
fn is_opaque(plan: &LogicalPlan) -> bool {
    use LogicalPlan::*;
    match plan {
        Join(join) => {
            join.null_aware || matches!(join.join_type, JoinType::Full | JoinType::LeftMark | JoinType::RightMark)
        }
        TableScan(_) | SubqueryAlias(_) | Projection(_) | Filter(_) | Aggregate(_) | Window(_) | Limit(_) | Sort(_) => {
            false
        }
        _ => true,
    }
}

fn compare(query: &LogicalPlan, view: &LogicalPlan, prover: &Prover) -> Result<Part, Refusal> {
    match (query, view) {
        _ if !is_opaque(query) || !is_opaque(view) => blocks(query, view, prover),
        (LogicalPlan::Union(query), LogicalPlan::Union(view)) => unions(query, view, prover),
        (LogicalPlan::Join(query), LogicalPlan::Join(view)) => joins(query, view, false, prover).or_else(|refusal| {
            if query.join_type == JoinType::Full { joins(query, view, true, prover) } else { Err(refusal) }
        }),
        (LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_), _) if query == view => {
            let outputs = (0..view.schema().fields().len()).map(|position| vec![column(position)]).collect();
            Ok(Part { filters: Vec::new(), outputs })
        }
        _ => Err(Refusal::Structure),
    }
}

fn qualifier() -> Option<TableReference> {
    Some(TableReference::bare("part"))
}

fn column(position: usize) -> Expr {
    Expr::Column(Column::new(qualifier(), numbered(position)))
}

fn blocks(query: &LogicalPlan, view: &LogicalPlan, prover: &Prover) -> Result<Part, Refusal> {
    let fields = numbered_fields(view).into_iter().map(|field| (qualifier(), field));
    let schema = DFSchema::new_with_metadata(fields.collect(), Default::default())?;
    let columns =
        Columns { stored: (0..schema.fields().len()).map(|position| Some(column(position))).collect(), schema };
    let block = |plan| Block::new(plan).map_err(|_| Refusal::Structure);
    let (query, view) = (block(query)?, Variant { block: block(view)?, kept_sides: Vec::new(), level: None });
    let recipe = answer(&query, &view, &columns, Goal::Part, prover).map_err(|refusal| match refusal {
        Refusal::Tables | Refusal::Grouping => Refusal::Structure,
        telling => telling,
    })?;

    let stored = &view.block.select.outputs;
    let forms = |output: Expr| {
        let value = replace_columns(&output, |column| stored[position_of(column).unwrap_or_default()].clone());
        // Two keys of grouping sets may be alike and still be NULL in different rows.
        let equal = (0..stored.len()).filter(|&position| stored[position] == value && view.block.select.sets.is_none());
        equal.map(column).chain([output]).collect()
    };
    Ok(Part {
        filters: [recipe.filters, recipe.having].concat(),
        outputs: recipe.outputs.into_iter().map(forms).collect(),
    })
}

/// Each branch must be the same filter and projection of a branch of its own.
fn unions(query: &Union, view: &Union, prover: &Prover) -> Result<Part, Refusal> {
    if query.inputs.len() != view.inputs.len() {
        return Err(Refusal::Structure);
    }
    let (mut unused, mut agreed) = (Vec::from_iter(&view.inputs), None::<Part>);
    for branch in &query.inputs {
        let agrees = |(position, stored): (usize, &LogicalPlan)| {
            let mut part = compare(branch, stored, prover).ok()?;
            let Some(agreed) = &agreed else { return Some((position, part)) };
            for (forms, common) in part.outputs.iter_mut().zip(&agreed.outputs) {
                forms.retain(|form| common.contains(form));
            }
            let is_alike =
                spelled(&part.filters) == spelled(&agreed.filters) && !part.outputs.iter().any(Vec::is_empty);
            is_alike.then_some((position, part))
        };
        let found = unused.iter().map(|stored| stored.as_ref()).enumerate().find_map(agrees);
        let (position, part) = found.ok_or(Refusal::Structure)?;
        unused.remove(position);
        agreed = Some(part);
    }
    agreed.ok_or(Refusal::Structure)
}

/// A full join, NOT IN, or a subquery under OR, which marks the rows that have a partner.
fn joins(query: &Join, view: &Join, is_swapped: bool, prover: &Prover) -> Result<Part, Refusal> {
    let kind = query.join_type;
    if (kind, query.null_aware, query.null_equality) != (view.join_type, view.null_aware, view.null_equality)
        || !matches!(kind, JoinType::Full | JoinType::LeftAnti | JoinType::LeftMark)
    {
        return Err(Refusal::Structure);
    }
    let width = view.left.schema().fields().len();
    let side = |own: &LogicalPlan, is_right: bool| {
        let (stored, first) = if is_right { (&view.right, width) } else { (&view.left, 0) };
        let part = compare(own, stored, prover)?;
        let moved =
            |form: &Expr| replace_columns(form, |stored| column(first + position_of(stored).unwrap_or_default()));
        let outputs: Vec<Expr> = part.outputs.iter().map(|forms| moved(&forms[0])).collect();
        let commutes = match kind {
            JoinType::Full => part.filters.is_empty() && outputs.iter().all(is_null_with_its_columns),
            _ => part.filters.is_empty() || !is_right,
        };
        if commutes { Ok((part.filters, outputs)) } else { Err(Refusal::Structure) }
    };
    let ((filters, left), (_, right)) = (side(&query.left, is_swapped)?, side(&query.right, !is_swapped)?);
    let both = [left.as_slice(), &right].concat();
    let stored: Vec<Expr> = (0..width + view.right.schema().fields().len()).map(column).collect();
    if conditions(query, &both)? != conditions(view, &stored)? {
        return Err(Refusal::Joins);
    }
    let outputs = match kind {
        JoinType::Full => both,
        JoinType::LeftMark => [left, vec![column(width)]].concat(),
        _ => left,
    };
    Ok(Part { filters, outputs: outputs.into_iter().map(|output| vec![output]).collect() })
}

/// The keys and the other conditions, which treat NULL differently. `inputs` stand for the columns of both sides.
fn conditions(join: &Join, inputs: &[Expr]) -> Result<[HashSet<Expr>; 2], Refusal> {
    let schema = join.left.schema().join(join.right.schema())?;
    let inlined = |condition: Expr| {
        let is_known = |column: &Column| schema.maybe_index_of_column(column).is_some();
        if contains(&condition, |node| unmatched_node(node).is_some())
            || !condition.column_refs().into_iter().all(is_known)
        {
            return Err(Refusal::Structure);
        }
        Ok(replace_columns(&condition, |column| {
            inputs[schema.maybe_index_of_column(column).unwrap_or_default()].clone()
        }))
    };
    let keys = join.on.iter().map(|(left, right)| inlined(left.clone().eq(right.clone())));
    let others = join.filter.iter().flat_map(split_conjunction).cloned().map(inlined);
    Ok([spelled(&keys.collect::<Result<Vec<_>, _>>()?), spelled(&others.collect::<Result<Vec<_>, _>>()?)])
}

fn spelled(conditions: &[Expr]) -> HashSet<Expr> {
    conditions.iter().map(|condition| Facts::default().canonical(condition)).collect()
}
