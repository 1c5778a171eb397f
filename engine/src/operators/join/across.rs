//! What a join does differently when it runs on several workers.

use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::common::{JoinType, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExprRef;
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
use crate::scan::Stripes;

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
    /// All, of which the join keeps those whose `key` lies in this worker's stripes, as the probe rows' does.
    Striped {
        key: usize,
        stripes: Stripes,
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

    /// What it computes of the build side's rows, and of the probe side's. The keys come first.
    pub fn sides(&self) -> [&[PhysicalExprRef]; 2] {
        [&self.join.build, &self.join.probe]
    }

    /// The columns of the output that, in every row, equal that one of [`Self::sides`] in the row that it was made of.
    pub fn outputs_of(&self, side: usize, position: usize) -> Vec<usize> {
        use JoinType::*;
        let join = &self.join;
        let origins = [Origin::Build(position), Origin::Probe(position)];
        if join.join_type == Full || join.join_type == [Right, Left][side] {
            return Vec::new();
        }
        let is_matched = matches!(join.join_type, Inner | LeftSemi | RightSemi) && position < join.keys;
        let is_equal = |origin: Origin| origin == origins[side] || is_matched && origins.contains(&origin);
        (0..join.columns.len()).filter(|at| is_equal(join.columns[*at])).collect()
    }
}

/// Gives the rows of a batch that a join keeps.
type Sieve = Box<dyn FnMut(RecordBatch) -> Result<Vec<RecordBatch>> + Send>;

impl SeenKeys {
    /// The rows of `input` that the join keeps.
    pub fn own_rows(
        &self,
        join: &Arc<Join>,
        input: Arc<dyn ExecutionPlan>,
        task: &Arc<TaskContext>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut inputs = Vec::new();
        for partition in 0..input.output_partitioning().partition_count() {
            let Some(mut sieve) = self.sieve(join, task)? else { return Ok(input) };
            let pieces = input.execute(partition, Arc::clone(task))?.map(move |batch| sieve(batch?));
            let pieces = pieces.map_ok(|pieces| stream::iter(pieces).map(Ok)).try_flatten();
            inputs.push(StartedExec::of(unordered(&input.schema(), 1), pieces.boxed()));
        }
        UnionExec::try_new(inputs)
    }

    fn sieve(&self, join: &Arc<Join>, task: &Arc<TaskContext>) -> Result<Option<Sieve>> {
        Ok(Some(match join.build_side.clone() {
            BuildSide::Local | BuildSide::Whole => return Ok(None),
            BuildSide::Striped { key, stripes } => {
                let (key, worker) = (Arc::clone(&join.build[key]), DistributedTaskContext::from_ctx(task).task_index);
                Box::new(move |batch| {
                    let own = stripes.rows_of(worker, &key.evaluate(&batch)?.into_array(batch.num_rows())?);
                    Ok(vec![filter_record_batch(&batch, &BooleanArray::from(own))?])
                })
            }
            BuildSide::Owned { keys, partitions } => {
                let DistributedTaskContext { task_index, task_count } = *DistributedTaskContext::from_ctx(task);
                let hashed = keys.iter().map(|key| Arc::clone(&join.build[*key])).collect();
                let mut shuffle =
                    BatchPartitioner::new_hash_partitioner(hashed, partitions * task_count, Default::default())?;
                let (join, seen) = (Arc::clone(join), Arc::clone(&self.0));
                Box::new(move |batch| {
                    seen.lock().push(evaluated(&join.build[..join.keys], &batch)?);
                    let pieces = shuffle.partition_iter(batch)?.collect::<Result<Vec<_>>>()?;
                    let own = pieces.into_iter().filter(|(partition, _)| partition / partitions == task_index);
                    Ok(own.map(|(_, rows)| rows).collect())
                })
            }
        }))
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
