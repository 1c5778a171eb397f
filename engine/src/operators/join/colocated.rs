//! Joins the tables of a colocation group bucket by bucket. Each thread takes the next bucket, and runs a copy of the
//! join on that alone, so no row changes threads and a hash table holds one bucket.
//!
//! Rows with equal bucket keys are in buckets of the same number. So if the join equates those keys, no pair is missed,
//! and a row without a partner in its bucket has none at all.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::execution_plan::{ChildrenPropertiesMode, ReplaceChildrenOptions};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{TryStreamExt, stream};
use hydrofoil_catalog::Colocation;

use super::{JoinExec, Origin};
use crate::operators::key_filter::KeyFilterSlot;
use crate::operators::pushdown::{column_below, plain_column};
use crate::scan::ScanExec;

type Node = Arc<dyn ExecutionPlan>;

#[derive(Debug)]
struct ColocatedJoinExec {
    /// Only copies of it run. They share its metrics.
    whole: Arc<JoinExec>,
    buckets: u32,
    next_bucket: Arc<AtomicU32>,
    /// Those of the join that it replaced.
    properties: Arc<PlanProperties>,
}

/// A column that is the `part`th of its rows' bucket key.
struct KeyPart<'a> {
    colocation: &'a Colocation,
    part: usize,
}

pub(crate) fn with_colocated_joins(plan: Node) -> Result<Node> {
    let replace = |node: Node| {
        let Some(join) = node.downcast_ref::<JoinExec>() else { return Ok(Transformed::no(node)) };
        let properties = Arc::clone(join.properties());
        // With fewer buckets, most threads would be idle.
        let has_enough = |group: &&Colocation| 2 * group.buckets as usize >= properties.partitioning.partition_count();
        let Some(buckets) = group_of(join).filter(has_enough).map(|group| group.buckets) else {
            return Ok(Transformed::no(node));
        };
        let [build, probe] = join.inputs.clone().map(without_repartitions);
        let whole = Arc::new(JoinExec::new(Arc::clone(&join.join), [build?, probe?], join.filters.clone()));
        Ok(Transformed::yes(Arc::new(ColocatedJoinExec { whole, buckets, next_bucket: Arc::default(), properties })))
    };
    Ok(plan.transform_up(replace)?.data)
}

pub(crate) fn is_colocated(join: &Node) -> Result<bool> {
    Ok(with_colocated_joins(Arc::clone(join))?.is::<ColocatedJoinExec>())
}

fn without_repartitions(input: Node) -> Result<Node> {
    let bypass = |node: Node| match node.downcast_ref::<RepartitionExec>() {
        Some(repartition) => Ok(Transformed::yes(Arc::clone(repartition.input()))),
        None => Ok(Transformed::no(node)),
    };
    Ok(input.transform_up(bypass)?.data)
}

/// The group whose whole bucket key the join equates, part by part.
fn group_of(exec: &JoinExec) -> Option<&Colocation> {
    let join = Some(&exec.join).filter(|join| !join.is_not_in)?;
    let equated = |(build, probe): (&PhysicalExprRef, &PhysicalExprRef)| {
        let (own, other) = (key_part_of(build, &exec.inputs[0])?, key_part_of(probe, &exec.inputs[1])?);
        let facts = [&own, &other]
            .map(|KeyPart { colocation, part }| (&colocation.group, colocation.buckets, colocation.key.len(), part));
        (facts[0] == facts[1]).then_some((own.colocation, own.part))
    };
    let parts: Vec<_> = join.build.iter().zip(&join.probe).take(join.keys).filter_map(equated).collect();
    let (group, _) = parts.first()?;
    (0..group.key.len()).all(|wanted| parts.iter().any(|(_, part)| *part == wanted)).then_some(group)
}

fn key_part_of<'a>(value: &PhysicalExprRef, input: &'a Node) -> Option<KeyPart<'a>> {
    key_part(input, plain_column(value, input)?)
}

/// An operator that lets every part of the key through can run on each bucket alone.
fn key_part(node: &Node, column: usize) -> Option<KeyPart<'_>> {
    if let Some(scan) = node.downcast_ref::<ScanExec>() {
        let request = &scan.scan().request;
        let colocation = request.colocation.as_ref()?;
        let part = colocation.key.iter().position(|key| *key == request.projection[column])?;
        return Some(KeyPart { colocation, part });
    }
    if let Some(ColocatedJoinExec { whole, .. }) = node.downcast_ref() {
        // The NULLs that pad a row are in any bucket.
        return match (whole.join.columns[column], whole.join.join_type) {
            (Origin::Mark, _) | (_, JoinType::Full) => None,
            (Origin::Build(_), JoinType::Right) | (Origin::Probe(_), JoinType::Left) => None,
            (Origin::Build(position), _) => key_part_of(&whole.join.build[position], &whole.inputs[0]),
            (Origin::Probe(position), _) => key_part_of(&whole.join.probe[position], &whole.inputs[1]),
        };
    }
    let [input] = node.children()[..] else { return None };
    key_part(input, column_below(node, input, column)?)
}

/// It has one partition. `slots` pairs the filters of the joins above it with those of their copies.
fn copy_for(bucket: u32, node: &Node, slots: &[(KeyFilterSlot, KeyFilterSlot)]) -> Result<Node> {
    if let Some(scan) = node.downcast_ref::<ScanExec>() {
        let own = |slot: &KeyFilterSlot| {
            Arc::clone(slots.iter().find(|(whole, _)| Arc::ptr_eq(whole, slot)).map_or(slot, |(_, own)| own))
        };
        return Ok(Arc::new(scan.of_bucket(bucket, own)));
    }
    if let Some(ColocatedJoinExec { whole, .. }) = node.downcast_ref() {
        return Ok(Arc::new(join_for(bucket, whole, slots)?));
    }
    let children = node.children().into_iter().map(|child| copy_for(bucket, child, slots)).collect::<Result<_>>()?;
    Arc::clone(node).replace_children(children, ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute))
}

fn join_for(bucket: u32, whole: &JoinExec, slots: &[(KeyFilterSlot, KeyFilterSlot)]) -> Result<JoinExec> {
    let filters: Vec<Option<KeyFilterSlot>> =
        whole.filters.iter().map(|slot| slot.as_ref().map(|_| Arc::default())).collect();
    let own = whole.filters.iter().flatten().cloned().zip(filters.iter().flatten().cloned());
    let slots: Vec<_> = slots.iter().cloned().chain(own).collect();
    let [build, probe] = whole.inputs.each_ref().map(|input| copy_for(bucket, input, &slots));
    let mut copy = JoinExec::new(Arc::clone(&whole.join), [build?, probe?], filters);
    copy.metrics = whole.metrics.clone();
    Ok(copy)
}

impl ExecutionPlan for ColocatedJoinExec {
    fn name(&self) -> &str {
        "ColocatedJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Node> {
        self.whole.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        let inputs = [Arc::clone(&children[0]), Arc::clone(&children[1])];
        let whole = Arc::new(JoinExec::new(Arc::clone(&self.whole.join), inputs, self.whole.filters.clone()));
        let properties = Arc::clone(&self.properties);
        Ok(Arc::new(Self { whole, buckets: self.buckets, next_bucket: Arc::default(), properties }))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.whole.apply_expressions(f)
    }

    fn execute(&self, _: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (whole, next, count) = (Arc::clone(&self.whole), Arc::clone(&self.next_bucket), self.buckets);
        let buckets = std::iter::from_fn(move || Some(next.fetch_add(1, Relaxed)).filter(|bucket| *bucket < count));
        let joined = buckets.map(move |bucket| join_for(bucket, &whole, &[])?.execute(0, Arc::clone(&task)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::iter(joined).try_flatten())))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.whole.metrics()
    }
}

impl DisplayAs for ColocatedJoinExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.whole.fmt_as(format, f)?;
        write!(f, ", colocate: true, buckets={}", self.buckets)
    }
}
