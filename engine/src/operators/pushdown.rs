//! Connects each join to the scans below its probe side that give its keys.
//!
//! A filter only drops rows that the join would drop, so a scan may apply it or not.

use std::sync::Arc;

use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::group::{GroupExec, KeyPart, Phase};
use super::join::{BuildSide, JoinExec, Origin};
use super::key_filter::KeyFilterSlot;
use super::window::WindowExec;
use crate::scan::ScanExec;

/// A filter on its way down, and the column of the current operator's output that it tests.
#[derive(Clone)]
pub(crate) struct Offer {
    slot: KeyFilterSlot,
    column: usize,
    may_pass_null: bool,
    /// Its join has every worker's build rows, so it also holds for rows that go to another worker.
    is_whole: bool,
}

/// Takes an operator without inputs, and the whole filters that reach it.
pub(crate) type AtLeaf<'a> = &'a dyn Fn(&Arc<dyn ExecutionPlan>, Vec<Offer>);

impl Offer {
    pub fn is_ready(&self) -> bool {
        self.slot.get().is_some()
    }
}

/// `offers` come from above `node`.
pub(crate) fn with_key_filters(
    node: Arc<dyn ExecutionPlan>,
    offers: Vec<Offer>,
    at_leaf: AtLeaf,
) -> Result<Arc<dyn ExecutionPlan>> {
    if let Some(scan) = node.downcast_ref::<ScanExec>() {
        let filters = offers.into_iter().map(|offer| (offer.column, offer.slot)).collect();
        return Ok(Arc::new(scan.with_key_filters(filters)));
    }
    if let Some(join) = node.downcast_ref::<JoinExec>() {
        return push_through_join(join, &offers, at_leaf);
    }
    // Its joins run again and again, and a filter is set only once.
    if node.name() == "RecursiveQueryExec" {
        return Ok(node);
    }
    if node.children().is_empty() {
        at_leaf(&node, offers.into_iter().filter(|offer| offer.is_whole).collect());
        return Ok(node);
    }
    let child = |input: &Arc<dyn ExecutionPlan>| {
        let moved = |offer: &Offer| Some(Offer { column: column_below(&node, input, offer.column)?, ..offer.clone() });
        with_key_filters(Arc::clone(input), offers.iter().filter_map(moved).collect(), at_leaf)
    };
    let children = node.children().into_iter().map(child).collect::<Result<_>>()?;
    replace_children_if_necessary(node, children)
}

/// The column of `input` that gives `column`, if dropping its rows there drops only rows with those values.
pub(crate) fn column_below(
    node: &Arc<dyn ExecutionPlan>,
    input: &Arc<dyn ExecutionPlan>,
    column: usize,
) -> Option<usize> {
    const TRANSPARENT: [&str; 8] = [
        "CoalescePartitionsExec",
        "CompactExec",
        "CooperativeExec",
        "FenceExec",
        "OrderExec",
        "RepartitionExec",
        "SortExec",
        "UnionExec",
    ];
    if node.fetch().is_some() {
        None
    } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        plain_column(&projection.expr()[column].expr, input)
    } else if let Some(filter) = node.downcast_ref::<FilterExec>() {
        Some(filter.projection().as_ref().map_or(column, |projection| projection[column]))
    } else if let Some(GroupExec { grouping, phase: Phase::Final, .. }) = node.downcast_ref::<GroupExec>() {
        (column < grouping.sets[0].len()).then_some(column)
    } else if let Some(GroupExec { grouping, .. }) = node.downcast_ref::<GroupExec>() {
        let first @ KeyPart::Formula(formula) = grouping.sets[0].get(column)? else { return None };
        let is_in_all = grouping.sets.iter().all(|set| set[column] == *first);
        plain_column(&grouping.formulas[*formula].expression, input).filter(|_| is_in_all)
    } else if let Some(WindowExec { windows, .. }) = node.downcast_ref::<WindowExec>() {
        windows.partition_by.iter().any(|key| plain_column(key, input) == Some(column)).then_some(column)
    } else {
        TRANSPARENT.contains(&node.name()).then_some(column)
    }
}

fn push_through_join(exec: &JoinExec, offers: &[Offer], at_leaf: AtLeaf) -> Result<Arc<dyn ExecutionPlan>> {
    let join = &exec.join;
    let (sides, mut below) = ([&join.build, &join.probe], [Vec::new(), Vec::new()]);
    let is_whole = matches!(join.build_side, BuildSide::Whole | BuildSide::Owned { .. });
    let mut offer_to = |side: usize, position: usize, offer: &Offer| {
        let keeps_it_whole = offer.is_whole || side == 1 || !is_whole;
        let column = plain_column(&sides[side][position], &exec.inputs[side]).filter(|_| keeps_it_whole);
        below[side].extend(column.map(|column| Offer { column, ..offer.clone() }));
    };
    // Dropping a row below an outer join can make a row with NULLs, which the filter's own join must then drop.
    for offer in offers.iter().filter(|offer| !offer.may_pass_null || !join.join_type.is_outer()) {
        let (side, position) = match join.columns[offer.column] {
            Origin::Build(position) => (0, position),
            Origin::Probe(position) => (1, position),
            Origin::Mark => continue,
        };
        offer_to(side, position, offer);
        let is_semi = matches!(join.join_type, JoinType::LeftSemi | JoinType::RightSemi);
        let keeps_equal = join.join_type == JoinType::Inner || is_semi || join.gives_pairs() && !join.null_matches;
        if position < join.keys && keeps_equal {
            offer_to(1 - side, position, offer);
        }
    }

    let slots: Vec<KeyFilterSlot> = (0..join.keys).map(|_| Arc::default()).collect();
    for (position, slot) in slots.iter().enumerate().filter(|_| !join.keeps_unmatched_probe_rows()) {
        offer_to(1, position, &Offer { slot: Arc::clone(slot), column: 0, may_pass_null: join.null_matches, is_whole });
    }
    let [build, probe] = below;
    let push = |side: usize, offers| with_key_filters(Arc::clone(&exec.inputs[side]), offers, at_leaf);
    let inputs = [push(0, build)?, push(1, probe)?];
    let awaited = slots.into_iter().map(|slot| Some(slot).filter(|slot| Arc::strong_count(slot) > 1)).collect();
    Ok(Arc::new(JoinExec::new(Arc::clone(join), inputs, awaited)))
}

/// Filters hold all integers alike, so they see through a cast to a wider one.
pub(crate) fn plain_column(expression: &PhysicalExprRef, input: &Arc<dyn ExecutionPlan>) -> Option<usize> {
    let Some(cast) = expression.downcast_ref::<CastExpr>() else {
        return expression.downcast_ref::<Column>().map(Column::index);
    };
    let from = cast.expr().data_type(&input.schema()).ok()?;
    (from.is_signed_integer() && cast.cast_type().is_signed_integer()).then(|| plain_column(cast.expr(), input))?
}
