//! What a join does differently when it runs on several workers.

use std::sync::Arc;

use datafusion::common::{JoinType, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::repartition::BatchPartitioner;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_distributed::DistributedTaskContext;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Inputs, Join, JoinExec, Origin};
use crate::operators::columns::{Columns, joined};
use crate::operators::gather::evaluated;
use crate::operators::{KeyFilter, KeyFilterSlot, StartedExec, unordered};

/// Which rows the build input gives.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum BuildSide {
    /// Those that the probe rows in this process can match.
    Local,
    Whole,
    /// All, of which the join keeps those that a shuffle by these of its keys would have sent here. So only one worker
    /// answers for a build row without a match, and yet each has the filters of all rows.
    Owned {
        keys: Vec<usize>,
        partitions: usize,
    },
}

/// The keys of every row that the build input gave.
#[derive(Default)]
pub(super) struct SeenKeys(Arc<Mutex<Vec<Columns>>>);

impl JoinExec {
    /// Those of the build side, and of the probe side.
    pub fn keys(&self) -> [&[PhysicalExprRef]; 2] {
        [&self.join.build, &self.join.probe].map(|side| &side[..self.join.keys])
    }

    /// One NULL anywhere in the list of `NOT IN` decides for every row.
    pub fn needs_whole_build_side(&self) -> bool {
        self.join.is_not_in
    }

    pub fn answers_for_build_rows(&self) -> bool {
        self.join.marks_build_rows()
    }

    pub fn filters_probe_rows(&self) -> bool {
        !self.join.keeps_unmatched_probe_rows()
    }

    pub fn over(&self, inputs: Inputs, build_side: BuildSide) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self::new(Arc::new(Join { build_side, ..Join::clone(&self.join) }), inputs, Vec::new()))
    }

    /// A column of the output that equals this one of the probe input in every row.
    pub fn output_of_probe_column(&self, column: usize) -> Option<usize> {
        let join = Some(&self.join).filter(|join| !matches!(join.join_type, JoinType::Left | JoinType::Full))?;
        let is_it = |value: &PhysicalExprRef| value.downcast_ref::<Column>().is_some_and(|it| it.index() == column);
        let is_matched = matches!(join.join_type, JoinType::Inner | JoinType::LeftSemi);
        join.columns.iter().position(|origin| match *origin {
            Origin::Probe(position) => is_it(&join.probe[position]),
            Origin::Build(position) => is_matched && position < join.keys && is_it(&join.probe[position]),
            Origin::Mark => false,
        })
    }
}

impl SeenKeys {
    /// The rows of `input` that the join keeps.
    pub fn own_rows(
        &self,
        join: &Arc<Join>,
        input: Arc<dyn ExecutionPlan>,
        task: &Arc<TaskContext>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let BuildSide::Owned { keys, partitions } = &join.build_side else { return Ok(input) };
        let (DistributedTaskContext { task_index, task_count }, partitions) =
            (*DistributedTaskContext::from_ctx(task), *partitions);
        let own = |partition| {
            let hashed = keys.iter().map(|key| Arc::clone(&join.build[*key])).collect();
            let mut shuffle =
                BatchPartitioner::new_hash_partitioner(hashed, partitions * task_count, Default::default())?;
            let (join, seen) = (Arc::clone(join), Arc::clone(&self.0));
            let pieces = input.execute(partition, Arc::clone(task))?.map(move |batch| {
                let batch = batch?;
                let keys = evaluated(&join.build[..join.keys], &batch)?;
                seen.lock().push(keys);
                let pieces = shuffle.partition_iter(batch)?.collect::<Result<Vec<_>>>()?;
                let own = pieces.into_iter().filter(move |(partition, _)| partition / partitions == task_index);
                Result::<_>::Ok(stream::iter(own.map(|(_, rows)| Ok(rows))))
            });
            Ok(StartedExec::of(unordered(&input.schema(), 1), pieces.try_flatten().boxed()))
        };
        UnionExec::try_new((0..input.output_partitioning().partition_count()).map(own).collect::<Result<_>>()?)
    }

    /// Once the input has ended.
    pub fn fill(self, filters: &[Option<KeyFilterSlot>], join: &Join) -> Result<()> {
        let seen = std::mem::take(&mut *self.0.lock());
        if !seen.is_empty() && filters.iter().any(Option::is_some) {
            for (key, slot) in joined(&seen)?.iter().zip(filters).filter_map(|(key, slot)| Some((key, slot.as_ref()?)))
            {
                slot.get_or_init(|| Arc::new(KeyFilter::new(key, None, join.null_matches)));
            }
        }
        Ok(())
    }
}
