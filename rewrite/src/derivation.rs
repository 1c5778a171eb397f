//! Computes a query's block from the stored columns of a view whose joins agree with it.
//!
//! ```sql
//! -- view:   SELECT day, shop, sum(qty) AS qty FROM sales WHERE day >= '2024-01-01' GROUP BY day, shop
//! -- query:  SELECT shop, sum(qty) FROM sales WHERE day > '2024-03-01' GROUP BY shop
//! -- answer: SELECT shop, sum(qty) FROM view  WHERE day > '2024-03-01' GROUP BY shop
//! ```
//!
//! The query's predicates must imply the view's, or else the rows that fail those come from the tables. Predicates that
//! the view lacks are applied again. A HAVING, window or LIMIT of the view has seen all of its rows, so with those the
//! query must keep whole groups, whole window partitions, or every row.

use std::collections::HashSet;

use datafusion::common::JoinType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};

use crate::Refusal;
use crate::aggregates::{Regrouping, regroup};
use crate::block::{Block, Leaf, SideJoin, Slots, Top, contains, slots_of};
use crate::matching::Goal;
use crate::stored::{Level, Pair, Stored};

/// The steps from a view's rows to a query's, in order.
#[derive(Default)]
pub(crate) struct Recipe {
    pub filters: Vec<Expr>,
    /// The view's block on the rows that it lacks, to be added to it.
    pub missing_rows: Option<Block>,
    /// The query's leaves. The view stands for those in `paired`, and the others are joined to it.
    pub leaves: Vec<Leaf>,
    pub paired: Slots,
    pub side_joins: Vec<SideJoin>,
    pub predicates: Vec<Expr>,
    pub regrouping: Option<Regrouping>,
    pub having: Vec<Expr>,
    pub top: Option<Top>,
    pub outputs: Vec<Expr>,
}

impl Recipe {
    pub fn reads_tables(&self) -> bool {
        self.missing_rows.is_some() || self.paired.len() < self.leaves.len()
    }
}

/// `filters` leave the stored rows that the view's block describes.
pub(crate) fn derive(pair: Pair, filters: Vec<Expr>, goal: Goal) -> Result<Recipe, Refusal> {
    let Pair { query, view, paired, prover, .. } = pair;
    let (wanted, stored) = (&query.select, &view.select);
    let (own, joining): (Vec<Expr>, Vec<Expr>) =
        wanted.predicates.iter().cloned().partition(|predicate| slots_of(predicate).is_subset(paired));
    let mut recipe = Recipe { filters, leaves: query.leaves.clone(), paired: paired.clone(), ..Recipe::default() };
    let is_sliced = !recipe.filters.is_empty();

    let mut unproven = prover.unproven(&wanted.predicates, &stored.predicates);
    let held: Vec<Expr> = stored.predicates.iter().filter(|predicate| !unproven.contains(predicate)).cloned().collect();
    let is_plain =
        stored.having.is_empty() && stored.qualify.is_empty() && stored.top.is_none() && stored.sets.is_none();
    let may_add_rows = goal == Goal::Union && is_plain && !wanted.has_windows;
    if let Some(first) = unproven.first() {
        // A view that shares no row with the query, or that joins its tables otherwise, would save nothing.
        let can_be_negated = |predicate: &Expr| {
            let slots = slots_of(predicate);
            // A left join that is read as an anti join no longer has the columns of its padded side.
            let hides_columns = |join: &SideJoin| join.kind != JoinType::Left && !join.slots.is_disjoint(&slots);
            slots.len() == 1
                && !view.side_joins.iter().any(hides_columns)
                && !contains(predicate, |node| matches!(node, Expr::ScalarSubquery(_)))
        };
        if !may_add_rows
            || !unproven.iter().all(can_be_negated)
            || prover.contradict(&[wanted.predicates.as_slice(), &stored.predicates].concat())
        {
            return Err(Refusal::Predicate(view.describe(first)));
        }
        prover.guard_implication(&wanted.predicates, first, false);
    }

    // Only the view's own equalities hold in its rows before the query's predicates are applied.
    let as_stored = Stored::new(pair, &stored.predicates);
    let prefers_proof = goal == Goal::Part || wanted.has_windows || stored.top.is_some();
    let compensation = compensate(&as_stored, &own, prefers_proof, may_add_rows)?;
    recipe.filters.extend(compensation.filters);
    unproven.extend(compensation.whole_periods);
    let known = [own.as_slice(), &held].concat();
    if !unproven.is_empty() {
        let mut missing = view.clone();
        missing.select.predicates = known.iter().cloned().chain([any_fails(unproven)]).collect();
        recipe.missing_rows = Some(missing);
    }

    if paired.len() < query.leaves.len() {
        let filtered = Stored::new(pair, &known);
        recipe.predicates = filtered.all(&joining, Level::Row)?;
        for join in query.side_joins.iter().filter(|join| join.slots.is_disjoint(paired)) {
            recipe.side_joins.push(SideJoin { on: filtered.all(&join.on, Level::Row)?, ..join.clone() });
        }
    }
    match (&stored.keys, &wanted.keys) {
        (Some(_), None) => return Err(Refusal::Grouping),
        // Such a view has its one row even when no base row passes.
        (Some(had), Some(keys))
            if had.is_empty()
                && !(keys.is_empty() && compensation.applied.is_empty() && paired.len() == query.leaves.len()) =>
        {
            return Err(Refusal::Grouping);
        }
        _ => {}
    }

    let finished = Stored::new(pair, &[wanted.predicates.as_slice(), &held].concat());
    if stored.sets.is_some() {
        return same_sets(&finished, recipe);
    }
    let is_row_for_row = match (&stored.keys, &wanted.keys) {
        (None, None) => true,
        // The grouping set of no keys is merged even so, which gives it a row whether or not one is stored.
        (Some(had), Some(keys)) => {
            !recipe.reads_tables()
                && wanted.sets.is_none()
                && !(had.is_empty() && is_sliced)
                && has_groups_of(&finished, had, keys)
        }
        _ => false,
    };
    let premises = [wanted.predicates.as_slice(), &wanted.having].concat();
    let is_implied =
        |premises: &[Expr], filters: &[Expr]| filters.is_empty() || is_row_for_row && prover.proves(premises, filters);
    if !is_implied(&premises, &stored.having) {
        return Err(Refusal::Having);
    }
    if !is_implied(&[premises.as_slice(), &wanted.qualify].concat(), &stored.qualify) {
        return Err(Refusal::Window);
    }

    if wanted.has_windows || stored.top.is_some() {
        let refusal = if stored.top.is_some() { Refusal::Limit } else { Refusal::Window };
        if !is_row_for_row || is_sliced || recipe.reads_tables() {
            return Err(refusal);
        }
        let having = prover.unproven(&stored.having, &wanted.having);
        check_partitions(&as_stored, &[compensation.applied, having.clone()].concat())?;
        let later = [having, prover.unproven(&stored.qualify, &wanted.qualify)].concat();
        recipe.having = as_stored.all(&later, Level::Group)?;
        recipe.outputs = as_stored.all(&wanted.outputs, Level::Group)?;
        return if stored.top.is_some() { same_top(&as_stored, recipe, goal) } else { Ok(recipe) };
    }
    if is_row_for_row {
        let having =
            if goal == Goal::Part { prover.unproven(&stored.having, &wanted.having) } else { wanted.having.clone() };
        match (finished.all(&having, Level::Group), finished.all(&wanted.outputs, Level::Group)) {
            (Ok(having), Ok(outputs)) => return Ok(Recipe { having, outputs, ..recipe }),
            (Err(refusal), _) | (_, Err(refusal)) if goal == Goal::Part || wanted.keys.is_none() => {
                return Err(refusal);
            }
            _ => {}
        }
    }
    if goal == Goal::Part {
        return Err(Refusal::Grouping);
    }
    let (regrouping, having, outputs) = regroup(&finished)?;
    Ok(Recipe { regrouping: Some(regrouping), having, outputs, ..recipe })
}

#[derive(Default)]
struct Compensation {
    /// The query's predicates that the view has not applied, and their forms on it.
    applied: Vec<Expr>,
    filters: Vec<Expr>,
    /// Bounds moved inwards to the edge of a period. The view gives only the rows within these.
    whole_periods: Vec<Expr>,
}

/// A proof spares the filter, but ties a cached plan to arguments for which it holds.
fn compensate(
    stored: &Stored,
    predicates: &[Expr],
    prefers_proof: bool,
    may_add_rows: bool,
) -> Result<Compensation, Refusal> {
    let Pair { view, prover, .. } = stored.pair;
    let mut compensation = Compensation::default();
    let mut seen = HashSet::new();
    let mut first_missing = None;
    for predicate in predicates {
        let follows_from = |premises: &[Expr]| prover.proves(premises, std::slice::from_ref(predicate));
        let canonical = stored.facts.canonical(predicate);
        if stored.facts.imply(predicate)
            || !seen.insert(canonical.clone())
            || prefers_proof && follows_from(&view.select.predicates)
        {
            continue;
        }
        let filter = match stored.express(predicate, Level::Row) {
            Ok(filter) => filter,
            Err(_) if follows_from(&view.select.predicates) => continue,
            Err(missing) => {
                let whole = stored.periods.iter().find_map(|periods| periods.whole(&canonical, prover.arguments()));
                let whole = whole.filter(|whole| {
                    may_add_rows && follows_from(&[&view.select.predicates, std::slice::from_ref(whole)].concat())
                });
                let whole = whole.ok_or_else(|| missing.clone())?;
                first_missing.get_or_insert(missing);
                compensation.whole_periods.push(whole.clone());
                stored.express(&whole, Level::Row)?
            }
        };
        compensation.applied.push(predicate.clone());
        compensation.filters.push(filter);
    }
    match first_missing {
        Some(missing)
            if prover.contradict(&[&view.select.predicates, predicates, &compensation.whole_periods].concat()) =>
        {
            Err(missing)
        }
        _ => Ok(compensation),
    }
}

/// True where some predicate is false or NULL. A comparison is negated in a form that prunes files.
fn any_fails(predicates: Vec<Expr>) -> Expr {
    let fails = |predicate: Expr| match &predicate {
        Expr::BinaryExpr(BinaryExpr { left, op, right })
            if let Some(negated) = op.negate()
                && matches!(
                    op,
                    Operator::Eq | Operator::NotEq | Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq
                )
                && right.as_literal().is_some_and(|value| !value.is_null()) =>
        {
            Expr::BinaryExpr(BinaryExpr::new(left.clone(), negated, right.clone())).or(Expr::IsNull(left.clone()))
        }
        _ => predicate.is_not_true(),
    };
    hydrofoil_functions::rules::any_of(predicates.into_iter().map(fails).collect())
}

/// Whether each group of the query is one stored row: the query groups by, or fixes, every key of the view.
fn has_groups_of(stored: &Stored, view_keys: &[Expr], keys: &[Expr]) -> bool {
    let predicates = &stored.pair.query.select.predicates;
    let fixed = predicates.iter().filter_map(|predicate| match stored.facts.canonical(predicate) {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) if right.column_refs().is_empty() => Some(*left),
        _ => None,
    });
    let covered: HashSet<Expr> = keys.iter().map(|key| stored.facts.canonical(key)).chain(fixed).collect();
    view_keys.is_empty() == keys.is_empty()
        && view_keys.iter().all(|key| covered.contains(&stored.facts.canonical(key)))
        && keys.iter().all(|key| {
            view_keys.iter().any(|had| stored.facts.canonical(had) == stored.facts.canonical(key))
                || stored.express(key, Level::Row).is_ok()
        })
}

/// Checks that `filters` keep or drop whole partitions of each of the query's windows.
fn check_partitions(stored: &Stored, filters: &[Expr]) -> Result<(), Refusal> {
    let query = stored.pair.query;
    let schema = query.schema()?;
    let order = query.select.top.iter().flat_map(|top| &top.order).map(|key| &key.expr);
    let mut splits_a_partition = false;
    for result in query.select.outputs.iter().chain(&query.select.qualify).chain(order) {
        result.apply(|node| {
            if let Expr::WindowFunction(window) = node {
                // Equal floats can differ, as 0 and -0 do.
                let is_exact =
                    |key: &&Expr| key.get_type(&schema).is_ok_and(|key| !key.is_floating() && !key.is_nested());
                let keys: Vec<Expr> =
                    window.params.partition_by.iter().filter(is_exact).map(|key| stored.facts.canonical(key)).collect();
                let on_keys = |filter: &Expr| {
                    let rest = stored.substitute(filter, |_, canonical| keys.contains(canonical).then(Expr::default));
                    rest.is_ok_and(|rest| Level::of(&rest) == Level::Row)
                };
                splits_a_partition |= !filters.iter().all(on_keys);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    if splits_a_partition { Err(Refusal::Window) } else { Ok(()) }
}

/// The query's rows must be among the view's, in the same order and with no further filter.
fn same_top(stored: &Stored, mut recipe: Recipe, goal: Goal) -> Result<Recipe, Refusal> {
    let (Some(wanted), Some(had)) = (&stored.pair.query.select.top, &stored.pair.view.select.top) else {
        return Err(Refusal::Limit);
    };
    let order =
        |top: &Top| top.order.iter().map(|key| key.with_expr(stored.facts.canonical(&key.expr))).collect::<Vec<_>>();
    let is_within =
        wanted.skip >= had.skip && wanted.skip.saturating_add(wanted.fetch) <= had.skip.saturating_add(had.fetch);
    if !is_within || order(wanted) != order(had) || !recipe.filters.is_empty() || !recipe.having.is_empty() {
        return Err(Refusal::Limit);
    }
    if goal == Goal::Part {
        return if wanted.fetch == had.fetch { Ok(recipe) } else { Err(Refusal::Limit) };
    }
    let order = wanted.order.iter().map(|key| Ok(key.with_expr(stored.express(&key.expr, Level::Group)?)));
    recipe.top =
        Some(Top { order: order.collect::<Result<_, Refusal>>()?, skip: wanted.skip - had.skip, fetch: wanted.fetch });
    Ok(recipe)
}

/// Subtotals have merged the rows that a filter would tell apart, so there may be none.
fn same_sets(stored: &Stored, mut recipe: Recipe) -> Result<Recipe, Refusal> {
    let (wanted, had) = (&stored.pair.query.select, &stored.pair.view.select);
    let keys =
        |keys: &Option<Vec<Expr>>| keys.iter().flatten().map(|key| stored.facts.canonical(key)).collect::<Vec<_>>();
    if wanted.sets != had.sets
        || keys(&wanted.keys) != keys(&had.keys)
        || !recipe.filters.is_empty()
        || recipe.reads_tables()
    {
        return Err(Refusal::Levels);
    }
    let key_count = keys(&had.keys).len();
    for (position, output) in wanted.outputs.iter().enumerate() {
        let column =
            if position <= key_count { stored.pair.columns.stored[position].clone() } else { stored.column(output) };
        recipe.outputs.push(column.ok_or_else(|| Refusal::Aggregate(stored.pair.query.describe(output)))?);
    }
    Ok(recipe)
}
