//! Brings the rows that a join pairs to the same worker.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::joins::{CrossJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;
use hydrofoil_conf::Optimization;

use super::Node;
use super::exchange::in_one_partition;
use super::layout::{Layout, Rule};
use super::placing::{Place, Placed, Placer, as_column, over, reads_much};
use crate::operators::{BuildSide, JoinExec, is_colocated};
use crate::scan::ScanExec;

/// Sending this many to every worker costs less than the stage that a shuffle adds.
const FEW_ROWS: f64 = 100_000.0;
/// Of a worker's memory for queries.
const BROADCAST_SHARE: f64 = 1.0 / 8.0;

impl Placer<'_> {
    /// Each worker joins its own buckets, and no row moves.
    pub fn colocated_join(&self, node: &Node) -> Result<Option<Placed>> {
        let may_be = node.is::<JoinExec>() && self.job.enabled.has(Optimization::ColocatedJoins);
        Ok(match may_be && reads_much(node)? && is_colocated(node)? {
            true => Some(Placed { node: self.divided(node)?, place: Place::Spread(Vec::new()) }),
            false => None,
        })
    }

    /// One of `inputs` is spread, and none is bound to the coordinator.
    pub fn join(&self, node: &Node, inputs: Vec<Placed>) -> Result<Placed> {
        let [build, probe] = match <[Placed; 2]>::try_from(inputs) {
            Ok(inputs) if inputs[1].is_spread() => inputs,
            Ok(inputs) => return self.on_one_node(node, inputs.into()),
            Err(inputs) => return self.on_one_node(node, inputs),
        };
        if let Some(join) = node.downcast_ref::<JoinExec>() {
            return self.hash_join(node, join, [build, probe]);
        }
        use JoinType::{Inner, Right, RightAnti, RightMark, RightSemi};
        let join_type = node.downcast_ref::<NestedLoopJoinExec>().map(NestedLoopJoinExec::join_type);
        if !node.is::<CrossJoinExec>() && !matches!(join_type, Some(Inner | Right | RightSemi | RightAnti | RightMark))
        {
            return self.on_one_node(node, vec![build, probe]);
        }
        let node = over(node, vec![in_one_partition(self.broadcast(build)?), probe.node])?;
        Ok(Placed { node, place: Place::Spread(Vec::new()) })
    }

    fn hash_join(&self, node: &Node, join: &JoinExec, [build, probe]: [Placed; 2]) -> Result<Placed> {
        let [build_keys, probe_keys] = join.keys();
        let by_keys = [(&build, build_keys), (&probe, probe_keys)].map(|(rows, keys)| layouts_among(rows, keys));
        let striped = by_keys[1].iter().filter(|_| !join.needs_whole_build_side());
        let striped = Vec::from_iter(striped.filter(|layout| matches!(layout.rule, Rule::Stripes(_))));
        if striped.iter().any(|layout| by_keys[0].contains(layout)) {
            return Ok(joined(join, [build, probe], BuildSide::Local));
        }
        let shuffle = |layouts: &Vec<Layout>| Some(layouts.iter().find(|it| it.rule == Rule::Shuffle)?.columns.clone());
        let hashed = by_keys.each_ref().map(shuffle);
        let is_aligned = hashed[0].is_some() && hashed[0] == hashed[1];
        let can_be_hashed = |key: &usize| {
            let is_exact = probe_keys[*key].data_type(&probe.node.schema()).is_ok_and(|it| !it.is_floating());
            is_exact && !is_volatile(&build_keys[*key]) && !is_volatile(&probe_keys[*key])
        };
        let [of_build, of_probe] = hashed;
        let usable = |keys: &Vec<usize>| keys.iter().all(can_be_hashed);
        let keys = of_probe.filter(usable).or(of_build.filter(usable));
        let keys = keys.unwrap_or_else(|| (0..probe_keys.len()).filter(can_be_hashed).collect());

        let must_broadcast = join.needs_whole_build_side() || keys.is_empty();
        let may_broadcast = self.may_broadcast(node, &build);
        let pays = may_broadcast && self.broadcast_pays(node, &build, is_aligned);
        let copied = |build| self.broadcast(build).map(|node| Placed { node, place: Place::Anywhere });
        let is_worth_dividing = join.answers_for_build_rows() || self.rows(node.children()[0]) > FEW_ROWS / 10.0;
        if let Some(Layout { columns, rule: Rule::Stripes(stripes) }) = striped.first()
            && pays
            && is_worth_dividing
        {
            let build_side = BuildSide::Striped { key: columns[0], stripes: stripes.clone() };
            return Ok(joined(join, [copied(build)?, probe], build_side));
        }
        let (build, build_side, probe) = match join.answers_for_build_rows() {
            false if pays || must_broadcast && may_broadcast => (copied(build)?, BuildSide::Whole, probe),
            _ if must_broadcast => return self.on_one_node(node, vec![build, probe]),
            true if pays && join.filters_probe_rows() => {
                let probe = self.shuffled_by(probe, probe_keys, &keys)?;
                (copied(build)?, BuildSide::Owned { keys, partitions: self.partitions }, probe)
            }
            _ => {
                let build = self.shuffled_by(build, build_keys, &keys)?;
                (build, BuildSide::Local, self.shuffled_by(probe, probe_keys, &keys)?)
            }
        };
        Ok(joined(join, [build, probe], build_side))
    }

    /// Rows that are broadcast cannot spill.
    fn may_broadcast(&self, join: &Node, build: &Placed) -> bool {
        const VARIABLE_WIDTH_BYTES: usize = 40;
        let schema = build.node.schema();
        let widths = schema.fields().iter().map(|it| it.data_type().primitive_width().unwrap_or(VARIABLE_WIDTH_BYTES));
        let bytes = self.rows(join.children()[0]) * widths.sum::<usize>() as f64;
        let memory = self.job.workers.iter().map(|worker| worker.query_bytes).min().unwrap_or(0);
        self.job.enabled.has(Optimization::BroadcastJoins) && bytes <= memory as f64 * BROADCAST_SHARE
    }

    /// Beside moving fewer rows, it lets the join's filters reach the scans of other stages.
    fn broadcast_pays(&self, join: &Node, build: &Placed, is_aligned: bool) -> bool {
        let [build_rows, probe_rows] = [0, 1].map(|side| self.rows(join.children()[side]));
        // Without a shuffle to spare, only the filters can repay it.
        let copies = (self.workers() * if is_aligned { 8 } else { 1 }) as f64;
        build.place == Place::Anywhere || build_rows <= FEW_ROWS || build_rows * copies <= probe_rows
    }

    /// An estimate, for an operator of the plan as it was before any exchange.
    fn rows(&self, node: &Node) -> f64 {
        let scanned = || node.downcast_ref::<ScanExec>().map(|scan| scan.scan().rows_to_read() as f64);
        let of_inputs = || node.children().into_iter().map(|input| self.rows(input)).fold(1.0, f64::max);
        self.expected.of(node).or_else(scanned).unwrap_or_else(of_inputs)
    }

    /// By the `chosen` ones of `keys`. Those that are not columns become further ones.
    fn shuffled_by(&self, rows: Placed, keys: &[PhysicalExprRef], chosen: &[usize]) -> Result<Placed> {
        let schema = rows.node.schema();
        let column = |at: usize| Arc::new(Column::new(schema.field(at).name(), at)) as PhysicalExprRef;
        let mut values: Vec<_> =
            (0..schema.fields().len()).map(|at| (column(at), schema.field(at).name().clone())).collect();
        let position = |key: &usize| {
            as_column(&keys[*key]).unwrap_or_else(|| {
                values.push((Arc::clone(&keys[*key]), format!("key {key}")));
                values.len() - 1
            })
        };
        let columns = chosen.iter().map(position).collect();
        let is_wider = values.len() > schema.fields().len();
        let node = if is_wider { Arc::new(ProjectionExec::try_new(values, rows.node)?) } else { rows.node };
        self.shuffled(Placed { node, place: rows.place }, columns)
    }
}

fn joined(join: &JoinExec, [build, probe]: [Placed; 2], build_side: BuildSide) -> Placed {
    let of_build = match build_side.clone() {
        BuildSide::Local => layouts_among(&build, join.sides()[0]),
        BuildSide::Whole => Vec::new(),
        BuildSide::Owned { keys, .. } => vec![Layout { columns: keys, rule: Rule::Shuffle }],
        BuildSide::Striped { key, stripes } => vec![Layout { columns: vec![key], rule: Rule::Stripes(stripes) }],
    };
    let sides = [of_build, layouts_among(&probe, join.sides()[1])];
    let layouts = [0, 1].into_iter().flat_map(|side| sides[side].iter().flat_map(move |it| it.after(join, side)));
    let place = Place::Spread(BTreeSet::from_iter(layouts).into_iter().collect());
    Placed { node: join.over([build.node, probe.node], build_side), place }
}

fn layouts_among(rows: &Placed, values: &[PhysicalExprRef]) -> Vec<Layout> {
    rows.layouts().iter().filter_map(|layout| layout.among(values)).collect()
}
