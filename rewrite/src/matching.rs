//! Pairs a view's leaves with a query's in each possible way, until one gives a recipe for the query.

use crate::block::{Block, Slots};
use crate::derivation::{Recipe, derive};
use crate::joins::Joins;
use crate::prover::Prover;
use crate::shape::Variant;
use crate::stored::{Columns, Pair};
use crate::{Refusal, padded, parts};

const MAX_PAIRINGS_PER_BLOCK: usize = 720;

/// How much may be done on top of the view's rows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal {
    /// Only filters and a projection.
    Part,
    /// Also joins, grouping and a LIMIT.
    Block,
    /// Also a union with the rows that the view lacks.
    Union,
}

pub(crate) fn answer(
    query: &Block,
    view: &Variant,
    columns: &Columns,
    goal: Goal,
    prover: &Prover,
) -> Result<Recipe, Refusal> {
    let (wanted, stored) = (&query.select, &view.block.select);
    // The block below these clauses gets its own turn.
    if wanted.has_windows && !stored.has_windows || wanted.top.is_some() && stored.top.is_none() {
        return Err(Refusal::Tables);
    }
    let mut refusal = Refusal::Tables;
    let mut with_union = None;
    for pairing in pairings(query, &view.block, prover) {
        let Some(branch) = prover.branch() else { break };
        match attempt(query, view, &pairing, columns, goal, &branch) {
            Ok(recipe) if recipe.missing_rows.is_none() => {
                prover.adopt(branch);
                return Ok(recipe);
            }
            Ok(recipe) => with_union = with_union.or(Some((recipe, branch))),
            Err(reason) => refusal = refusal.or_more_telling(reason),
        }
    }
    let (recipe, branch) = with_union.ok_or(refusal)?;
    prover.adopt(branch);
    Ok(recipe)
}

fn attempt(
    query: &Block,
    variant: &Variant,
    pairing: &[Option<usize>],
    columns: &Columns,
    goal: Goal,
    prover: &Prover,
) -> Result<Recipe, Refusal> {
    let paired: Slots = pairing.iter().flatten().copied().collect();
    if goal == Goal::Part && paired.len() < query.leaves.len() {
        return Err(Refusal::Tables);
    }
    let mut query = query.clone();
    let (mut slots, mut extra) = (Vec::new(), Vec::new());
    for (leaf, slot) in variant.block.leaves.iter().zip(pairing) {
        slots.push(slot.unwrap_or(query.leaves.len() + extra.len()));
        match slot {
            Some(slot) if leaf.table().is_none() => parts::replace_leaf(&mut query, *slot, leaf, prover)?,
            Some(_) => {}
            None => extra.push(leaf.clone()),
        }
    }
    let mut view = variant.block.renumbered(&slots, [query.leaves.clone(), extra].concat());

    let mut side = padded::side_of(&query, &view, &paired);
    let mut joins =
        Joins { query: side.as_mut().unwrap_or(&mut query), view: &mut view, paired: &paired, columns, prover };
    let mut filters = variant.level_filters(columns)?;
    for (kept, premises) in variant.renumbered_kept_sides(&slots) {
        filters.push(joins.presence(&kept, &premises)?);
    }
    filters.extend(joins.align()?);
    let pair = Pair { query: side.as_ref().unwrap_or(&query), view: &view, paired: &paired, columns, prover };
    if side.is_some() { padded::derive_padded(&query, pair, filters) } else { derive(pair, filters, goal) }
}

/// Each way to give leaves of `view` slots of `query` that read the same tables. Those that pair more come first.
fn pairings(query: &Block, view: &Block, prover: &Prover) -> Vec<Vec<Option<usize>>> {
    let mut pairings = vec![Vec::new()];
    for leaf in &view.leaves {
        let is_alike = |slot: &usize| {
            let other = &query.leaves[*slot];
            other.table() == leaf.table() && (leaf.table().is_some() || other.tables() == leaf.tables())
        };
        let may_be_extra =
            leaf.table().is_some_and(|table| prover.constraints.iter().any(|known| known.is_unique_in(table)));
        let choices: Vec<_> =
            (0..query.leaves.len()).filter(is_alike).map(Some).chain(may_be_extra.then_some(None)).collect();
        let extend = |taken: &Vec<Option<usize>>| {
            let free = choices.iter().filter(|slot| slot.is_none() || !taken.contains(slot));
            free.map(|slot| [taken.as_slice(), &[*slot]].concat()).collect::<Vec<_>>()
        };
        pairings = pairings.iter().flat_map(extend).take(MAX_PAIRINGS_PER_BLOCK).collect();
    }
    pairings.retain(|pairing| pairing.iter().any(Option::is_some));
    pairings.sort_by_key(|pairing| pairing.iter().filter(|slot| slot.is_none()).count());
    pairings
}
