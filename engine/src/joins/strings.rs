//! Keeps the buffers behind string columns from multiplying in a chain of joins.
//!
//! Each batch that a hash join gives refers to every buffer of its build side, and a build side refers to those of each
//! of its batches. So a join built on another's output would hold the product of the two.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::StreamExt;

const MOST_SHARED_BUFFERS: usize = 2;

#[derive(Debug)]
struct CompactStringsExec(Arc<dyn ExecutionPlan>);

pub(super) fn with_compact_strings(build_side: &Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let is_view = |data_type: &DataType| matches!(data_type, DataType::Utf8View | DataType::BinaryView);
    let has_views = build_side.schema().fields().iter().any(|field| is_view(field.data_type()));
    let is_needed = has_views && build_side.exists(|node| Ok(node.is::<HashJoinExec>()))?;
    Ok(if is_needed { Arc::new(CompactStringsExec(Arc::clone(build_side))) } else { Arc::clone(build_side) })
}

fn compacted(column: &ArrayRef) -> ArrayRef {
    match (column.as_string_view_opt(), column.as_binary_view_opt()) {
        (Some(text), _) if text.data_buffers().len() > MOST_SHARED_BUFFERS => Arc::new(text.gc()),
        (_, Some(bytes)) if bytes.data_buffers().len() > MOST_SHARED_BUFFERS => Arc::new(bytes.gc()),
        _ => Arc::clone(column),
    }
}

impl ExecutionPlan for CompactStringsExec {
    fn name(&self) -> &str {
        "CompactStringsExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.0]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self(children.swap_remove(0))))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.0.execute(partition, context)?.map(|batch| {
            let batch = batch?;
            Ok(RecordBatch::try_new(batch.schema(), batch.columns().iter().map(compacted).collect())?)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

impl DisplayAs for CompactStringsExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::StringViewBuilder;

    use super::*;

    #[test]
    fn many_buffers_become_one_with_the_same_values() {
        let mut builder = StringViewBuilder::new().with_fixed_block_size(32);
        builder.extend((0..9).map(|row| (row != 4).then(|| format!("{row:030}"))));
        let scattered: ArrayRef = Arc::new(builder.finish());
        let compact = compacted(&scattered);
        assert_eq!([&scattered, &compact].map(|column| column.as_string_view().data_buffers().len()), [8, 1]);
        assert_eq!(&compact, &scattered);
    }
}
