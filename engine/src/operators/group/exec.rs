//! Grouping as a DataFusion operator.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::evicted::Evicted;
use super::table::GroupTable;
use super::{Grouping, KeyPart, Phase};
use crate::operators::buckets::Piece;
use crate::operators::budget::{Budget, Resources};
use crate::operators::columns::{Columns, bytes_of, sliced};
use crate::operators::shared::{Once, in_parallel};
use crate::operators::{BATCH_ROWS, batch_of, unordered};
use crate::running::pausing;
use crate::scan::{Packed, PackedRows, ScanExec};

#[derive(Debug)]
pub(crate) struct GroupExec {
    pub(in crate::operators) grouping: Arc<Grouping>,
    pub(in crate::operators) phase: Phase,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    /// What no partition has taken yet.
    work: Once<Mutex<VecDeque<Work>>>,
    metrics: ExecutionPlanMetricsSet,
}

enum Work {
    Give { batch: RecordBatch, _budget: Arc<Budget> },
    Merge { level: u32, pieces: Vec<Piece> },
}

/// One partition of the output.
struct Merger {
    grouping: Arc<Grouping>,
    phase: Phase,
    shared: Arc<Mutex<VecDeque<Work>>>,
    own: VecDeque<Work>,
    merging: Option<(GroupTable, u32, Vec<Piece>)>,
    resources: Resources,
}

impl GroupExec {
    pub(in crate::operators) fn new(grouping: Arc<Grouping>, phase: Phase, input: Arc<dyn ExecutionPlan>) -> Self {
        let partitions = if grouping.key_types.is_empty() { 1 } else { input.output_partitioning().partition_count() };
        let properties = unordered(&grouping.schema_of(phase), partitions);
        Self { grouping, phase, input, properties, work: Once::new(), metrics: Default::default() }
    }

    /// The keys are the first columns of the output, in either half.
    pub fn key_count(&self) -> usize {
        self.grouping.key_types.len()
    }

    pub fn first_half(&self, rows: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self::new(Arc::clone(&self.grouping), Phase::Partial, rows))
    }

    pub fn second_half(&self, states: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self::new(Arc::clone(&self.grouping), Phase::Final, states))
    }
}

impl ExecutionPlan for GroupExec {
    fn name(&self) -> &str {
        "GroupExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![!self.input.is::<ScanExec>()]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(Arc::clone(&self.grouping), self.phase, children.swap_remove(0))))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(self.grouping.formulas.iter().map(|formula| &formula.expression), f)
    }

    fn execute(&self, _: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (grouping, phase, input) = (Arc::clone(&self.grouping), self.phase, Arc::clone(&self.input));
        let (resources, work) = self.work.get(
            self.properties.partitioning.partition_count(),
            Resources::new("aggregation", task, &self.metrics),
            move |resources| group(grouping, phase, input, resources).map_ok(Mutex::new),
        );
        let (grouping, own) = (Arc::clone(&self.grouping), resources.clone());
        let steps = work.map_ok(move |shared| {
            let mut merger = Merger { grouping, phase, shared, own: VecDeque::new(), merging: None, resources: own };
            stream::iter(std::iter::from_fn(move || merger.step()))
        });
        Ok(resources.output(self.schema(), steps.try_flatten_stream()))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

async fn group(
    grouping: Arc<Grouping>,
    phase: Phase,
    input: Arc<dyn ExecutionPlan>,
    resources: Resources,
) -> Result<VecDeque<Work>> {
    // Up to these, one thread merges the tables faster than all can divide them.
    const FEW_GROUPS: usize = 1 << 15;
    const FEW_DIRECT_GROUPS: usize = 1 << 21;
    let job = |partition| {
        let batches = match input.downcast_ref::<ScanExec>() {
            Some(scan) => Ok(pausing(scan.execute_packed(partition)).boxed()),
            None => {
                input.execute(partition, Arc::clone(&resources.task)).map(|all| all.map_ok(PackedRows::from).boxed())
            }
        };
        let (table, time) = (GroupTable::new(&grouping, 0, &resources), resources.time.clone());
        async move {
            let (mut batches, mut table) = (batches?, table?);
            while let Some(rows) = batches.try_next().await? {
                let _timer = time.timer();
                match phase {
                    _ if rows.count == 0 => {}
                    Phase::Final => {
                        table.merge(&rows.columns.into_iter().map(Packed::unpack).collect::<Result<_, _>>()?)?
                    }
                    _ => table.add_rows(&rows)?,
                }
            }
            Ok(table)
        }
    };
    let mut tables = in_parallel((0..input.output_partitioning().partition_count()).map(job).collect()).await?;

    tables.sort_by_key(GroupTable::len);
    let few = if tables.iter().all(GroupTable::is_direct) { FEW_DIRECT_GROUPS } else { FEW_GROUPS };
    let is_whole = tables.iter().all(|table| table.evicted.is_none());
    if is_whole
        && tables.iter().rev().skip(1).map(GroupTable::len).sum::<usize>() <= few
        && let Some(mut largest) = tables.pop()
    {
        let _timer = resources.time.timer();
        for mut table in tables.into_iter().filter(|table| table.len() > 0) {
            batches(&table.take_states()?).try_for_each(|states| largest.merge(&states))?;
        }
        if largest.len() == 0 && largest.evicted.is_none() && phase != Phase::Final {
            add_grand_totals(&grouping, &mut largest)?;
        }
        return conclude((&grouping, phase), largest, 0, &resources);
    }
    let evict = |mut table: GroupTable| {
        let time = resources.time.clone();
        async move {
            let _timer = time.timer();
            table.evict().map(|()| table.evicted.take())
        }
    };
    merges(in_parallel(tables.into_iter().map(evict).collect()).await?.into_iter().flatten(), 0)
}

/// A grouping set without keys has its row even if there is no input.
fn add_grand_totals(grouping: &Grouping, table: &mut GroupTable) -> Result<()> {
    let constant = |part: &KeyPart| if let KeyPart::Constant(value) = part { Some(value.to_array()) } else { None };
    let mut keyless =
        grouping.sets.iter().filter_map(|set| set.iter().map(constant).collect::<Option<Result<Columns>>>());
    keyless.try_for_each(|keys| table.add_empty(&keys?))
}

fn conclude(
    (grouping, phase): (&Grouping, Phase),
    mut table: GroupTable,
    level: u32,
    resources: &Resources,
) -> Result<VecDeque<Work>> {
    if table.evicted.is_some() {
        table.evict()?;
        return merges(table.evicted.take(), level);
    }
    if table.len() == 0 {
        return Ok(VecDeque::new());
    }
    let results = if phase == Phase::Partial { table.take_states() } else { table.take_results() }?;
    drop(table);
    gifts(&results, &grouping.schema_of(phase), resources)
}

fn gifts(results: &Columns, schema: &SchemaRef, resources: &Resources) -> Result<VecDeque<Work>> {
    let budget = Arc::new(resources.budget());
    budget.hold(bytes_of(results));
    let give = |columns: Columns| {
        let rows = columns[0].len();
        Ok(Work::Give { batch: batch_of(schema, columns, rows)?, _budget: Arc::clone(&budget) })
    };
    batches(results).map(give).collect()
}

fn merges(evicted: impl IntoIterator<Item = Evicted>, level: u32) -> Result<VecDeque<Work>> {
    let filled = Evicted::merge(evicted.into_iter().collect())?.into_iter().filter(|pieces| !pieces.is_empty());
    Ok(filled.map(|pieces| Work::Merge { level: level + 1, pieces }).collect())
}

fn batches(columns: &Columns) -> impl Iterator<Item = Columns> {
    let rows = columns[0].len();
    (0..rows).step_by(BATCH_ROWS).map(move |start| sliced(columns, start, BATCH_ROWS.min(rows - start)))
}

impl Merger {
    fn step(&mut self) -> Option<Result<Option<RecordBatch>>> {
        let time = self.resources.time.clone();
        let _timer = time.timer();
        if let Some((table, level, pieces)) = self.merging.take() {
            return Some(self.merge_one(table, level, pieces).map(|()| None));
        }
        Some(match self.own.pop_front().or_else(|| self.shared.lock().pop_front())? {
            Work::Give { batch, .. } => Ok(Some(batch)),
            Work::Merge { level, pieces } if self.phase == Phase::Partial => self.pass_on(level, pieces).map(|()| None),
            Work::Merge { level, pieces } => GroupTable::new(&self.grouping, level, &self.resources)
                .and_then(|table| self.merge_one(table, level, pieces))
                .map(|()| None),
        })
    }

    /// The second half merges them in any case.
    fn pass_on(&mut self, level: u32, mut pieces: Vec<Piece>) -> Result<()> {
        if let Some(piece) = pieces.pop() {
            self.own.extend(gifts(&piece.read()?, &self.grouping.schema_of(self.phase), &self.resources)?);
            self.own.push_back(Work::Merge { level, pieces });
        }
        Ok(())
    }

    fn merge_one(&mut self, mut table: GroupTable, level: u32, mut pieces: Vec<Piece>) -> Result<()> {
        if let Some(piece) = pieces.pop() {
            batches(&piece.read()?).try_for_each(|states| table.merge(&states))?;
            self.merging = Some((table, level, pieces));
        } else {
            conclude((&self.grouping, self.phase), table, level, &self.resources)?
                .into_iter()
                .rev()
                .for_each(|work| self.own.push_front(work));
        }
        Ok(())
    }
}

impl DisplayAs for GroupExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let Grouping { sets, key_types, aggregates, schema, .. } = &*self.grouping;
        let keys: Vec<_> = schema.fields()[..key_types.len()].iter().map(|key| key.name().as_str()).collect();
        let aggregates: Vec<_> = aggregates.iter().map(|aggregate| aggregate.function.name()).collect();
        write!(f, "Group: keys=[{}], aggregates=[{}]", keys.join(", "), aggregates.join(", "))?;
        if sets.len() > 1 {
            write!(f, ", sets={}", sets.len())?;
        }
        if self.phase != Phase::Whole {
            write!(f, ", phase={:?}", self.phase)?;
        }
        Ok(())
    }
}
