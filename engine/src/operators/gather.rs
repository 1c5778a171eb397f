//! Reads all of an input on all its threads: as it comes while that fits, and then into buckets.

use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::TryStreamExt;

use super::buckets::{Buckets, Piece};
use super::budget::{Budget, Resources};
use super::columns::{Columns, bytes_of, compacted};
use super::leaders::{Leaders, RankLimit};
use super::shared::in_parallel;

#[derive(Clone)]
pub(super) struct Gathering {
    /// The columns to keep. The first `keys` choose a row's bucket.
    pub expressions: Vec<PhysicalExprRef>,
    pub keys: usize,
    /// For each partition of the input.
    pub most_undivided_rows: usize,
    pub most_divided_bytes: usize,
    pub rank_limit: Option<RankLimit>,
    pub resources: Resources,
}

/// What one partition gave.
pub(super) struct Gathered {
    pub undivided: Vec<Columns>,
    pub buckets: Option<Buckets>,
    pub rows: usize,
    pub has_null_in_first_column: bool,
    budget: Budget,
}

impl Gathering {
    pub async fn read(&self, input: &Arc<dyn ExecutionPlan>) -> Result<Vec<Gathered>> {
        let job = |partition| {
            let (batches, gathering) = (input.execute(partition, Arc::clone(&self.resources.task)), self.clone());
            async move {
                let (mut batches, mut bytes, budget) = (batches?, 0, gathering.resources.budget());
                let mut part =
                    Gathered { undivided: Vec::new(), buckets: None, rows: 0, has_null_in_first_column: false, budget };
                let mut leaders = gathering.rank_limit.map(|limit| Leaders::new(limit, gathering.keys));
                while let Some(batch) = batches.try_next().await? {
                    let _timer = gathering.resources.time.timer();
                    let mut columns = evaluated(&gathering.expressions, &batch)?;
                    if let Some(leaders) = &mut leaders {
                        columns = leaders.sift(columns)?;
                    }
                    let columns = columns.iter().map(compacted).collect::<Result<Columns>>()?;
                    part.rows += columns[0].len();
                    part.has_null_in_first_column |= columns[0].null_count() > 0;
                    bytes += peak_bytes(&columns);
                    part.undivided.push(columns);
                    if part.buckets.is_some()
                        || part.rows > gathering.most_undivided_rows
                        || !part.budget.try_hold(bytes)
                    {
                        gathering.divide(&mut part)?;
                    }
                }
                Ok(part)
            }
        };
        in_parallel((0..input.output_partitioning().partition_count()).map(job).collect()).await
    }

    pub fn divide<'a>(&self, part: &'a mut Gathered) -> Result<&'a mut Buckets> {
        let buckets = part.buckets.get_or_insert_with(|| Buckets::new(0, &self.resources));
        part.budget.hold(0);
        for columns in part.undivided.drain(..) {
            buckets.add(&columns, self.keys)?;
            if buckets.held_bytes() > self.most_divided_bytes {
                buckets.spill()?;
            }
        }
        Ok(buckets)
    }
}

impl Gathered {
    /// Of the undivided rows.
    pub fn into_pieces(self) -> impl Iterator<Item = Piece> {
        let budget = Arc::new(self.budget);
        self.undivided.into_iter().map(move |columns| Piece::held(columns, &budget))
    }
}

pub(super) fn evaluated(expressions: &[PhysicalExprRef], batch: &RecordBatch) -> Result<Columns> {
    expressions.iter().map(|expression| expression.evaluate(batch)?.into_array(batch.num_rows())).collect()
}

/// What a batch will take when it and its copy among all rows both exist, with an index.
pub(super) fn peak_bytes(columns: &Columns) -> usize {
    const INDEX_BYTES_FOR_A_ROW: usize = 32;
    2 * bytes_of(columns) + INDEX_BYTES_FOR_A_ROW * columns[0].len()
}
