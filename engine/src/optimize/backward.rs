//! Passes filters against the flow of run-time filters: from a join's probe side to its build side.
//!
//! The probe side's keys are read ahead, by a copy of their scan and of the small joins that thin it. A semi join with
//! them goes over the build side, and its run-time filter then reaches every scan that gives the key.

use std::collections::HashMap;

use datafusion::common::Result;
use datafusion::logical_expr::{Expr, Operator};

use super::aggregates::Guide;
use super::estimate::{grouping_cost, scanning_cost};
use super::expression::{Columns, as_column, as_key, column, scalars_of, value_of};
use super::tree::{Aggregate, Id, Ids, Join, Kind, Node, Op, Query, same_keys};

/// Filters from further up may shrink the build side anyway.
const MARGIN: f64 = 1.5;

/// Rows that have every value of a key, and perhaps others.
struct Keys {
    rows: Node,
    id: Id,
}

pub fn filter_build_sides(query: &mut Query, node: Node, guide: &Guide) -> Result<Node> {
    let mut node = node.map_inputs(|input| filter_build_sides(query, input, guide))?;
    let Op::Join(Join { kind, tests, builds_right }) = &node.op else { return Ok(node) };
    let needs_only_matches = match kind {
        Kind::Inner | Kind::Semi => true,
        Kind::Left | Kind::Anti | Kind::Mark(_) => *builds_right,
        Kind::Full | Kind::NotIn => false,
    };
    let side = usize::from(*builds_right);
    let (build, probe) = (&node.inputs[side], &node.inputs[1 - side]);
    let outputs = build.outputs();
    let building = build.rows * building_cost(&outputs, &query.columns);
    if !needs_only_matches || building <= guide.least_gain {
        return Ok(node);
    }
    let offer = |(built, probed): (Id, Id)| {
        let keys = Keys::of(probe, probed).filter(|_| query.columns.is_exact(built))?;
        let domain = guide.spreads.get(&keys.id)?.domain;
        let distinct = domain * -(-keys.rows.rows / domain).exp_m1();
        let share = distinct / guide.spreads.get(&built)?.domain;
        let gain = (1.0 - share) * building - MARGIN * keys.cost(distinct, &query.columns);
        (share < 0.5 && gain > guide.least_gain).then_some((gain, built, keys, distinct, share))
    };
    let best = equal_columns(tests, &outputs).filter_map(offer).max_by(|one, other| one.0.total_cmp(&other.0));
    if let Some((_, built, Keys { mut rows, id }, distinct, share)) = best {
        let mut renamed = HashMap::new();
        query.renumber(&mut rows, &mut renamed);
        let keys = Node { rows: distinct, ..rows.grouped(same_keys([renamed[&id]]), Vec::new()) };
        node.inputs[side] = thinned(node.inputs[side].take(), built, Keys { rows: keys, id: renamed[&id] }, share);
    }
    Ok(node)
}

impl Keys {
    /// Those of the column `id` of `node`. Only a scan of pinned files gives the same rows twice.
    fn of(node: &Node, id: Id) -> Option<Self> {
        match &node.op {
            Op::Scan(table) => {
                let is_plain = table.tests.iter().all(|test| !test.is_volatile() && scalars_of(test).is_empty());
                (is_plain && table.planned.is_some() && table.outputs.contains(&id))
                    .then(|| Self { rows: node.clone(), id })
            }
            Op::Compute(values) | Op::Aggregate(Aggregate { keys: values, sets: None, .. }) => {
                Self::of(&node.inputs[0], value_of(values, id).map_or(Some(id), as_column)?)
            }
            Op::Filter(_) | Op::Sort(_) | Op::Window(_) => Self::of(&node.inputs[0], id),
            Op::Join(join) => {
                let side = usize::from(!node.inputs[0].outputs().contains(&id));
                let keys = Self::of(&node.inputs[side], id)?;
                let thins = join.kind == Kind::Inner || join.kind == Kind::Semi;
                let share = node.rows / node.inputs[side].rows;
                Some(if thins && share < 0.5 { keys.joined(&node.inputs[1 - side], join, share) } else { keys })
            }
            _ => None,
        }
    }

    /// With the join to `other`, which leaves `share` of the rows, if its keys are few.
    fn joined(self, other: &Node, join: &Join, share: f64) -> Self {
        let is_few = |keys: &Self| keys.rows.rows <= (2.0 * other.rows).min(self.rows.rows / 10.0);
        let first = equal_columns(&join.tests, &self.rows.outputs()).next();
        match first.and_then(|(own, theirs)| Some((own, Self::of(other, theirs).filter(is_few)?))) {
            Some((own, keys)) => Self { rows: thinned(self.rows, own, keys, share), id: self.id },
            None => self,
        }
    }

    /// In nanoseconds.
    fn cost(&self, distinct: f64, columns: &Columns) -> f64 {
        let own = |node: &Node| if let Op::Scan(table) = &node.op { scanning_cost(table) } else { 3.0 * node.rows };
        let grouping = self.rows.rows * grouping_cost([self.id].into_iter(), 0, distinct, columns);
        self.rows.nodes().map(own).sum::<f64>() + grouping + 10.0 * distinct
    }
}

fn thinned(node: Node, id: Id, keys: Keys, share: f64) -> Node {
    let rows = (node.rows * share).max(1.0);
    Node { rows, ..node.joined(Kind::Semi, keys.rows, vec![column(id).eq(column(keys.id))]) }
}

/// The first of each pair is among `own`.
fn equal_columns(tests: &[Expr], own: &Ids) -> impl Iterator<Item = (Id, Id)> {
    let keys = tests.iter().filter_map(|test| as_key(test, own)).filter(|key| key.1 == Operator::Eq);
    keys.filter_map(|(own, _, other)| as_column(own).zip(as_column(other)))
}

/// For each row.
fn building_cost(outputs: &Ids, columns: &Columns) -> f64 {
    14.0 + outputs.iter().map(|id| if columns.field(*id).data_type().is_primitive() { 2.0 } else { 8.0 }).sum::<f64>()
}
