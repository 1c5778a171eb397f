//! Prepares rows for a write, and adds a column by which those of one tablet are shuffled to one worker.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use futures::StreamExt;
use hydrofoil_catalog::Datum;
use hydrofoil_conf::Error;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::write_exec::prepared;
use super::{Placer, Routing, Tablet, Writer, as_stored};
use crate::operators::unordered;

type Node = Arc<dyn ExecutionPlan>;

pub(crate) struct RouteExec {
    pub writer: Arc<dyn Writer>,
    input: Node,
    properties: Arc<PlanProperties>,
}

impl RouteExec {
    /// `None` if the writer takes rows where they are.
    pub fn over(input: Node, writer: Arc<dyn Writer>) -> Option<Node> {
        let mut fields = writer.routing(&input.schema())?.schema.fields().to_vec();
        fields.push(Arc::new(Field::new("tablet", DataType::UInt64, false)));
        let properties = unordered(&Arc::new(Schema::new(fields)), input.output_partitioning().partition_count());
        Some(Arc::new(Self { writer, input, properties }))
    }
}

impl ExecutionPlan for RouteExec {
    fn name(&self) -> &str {
        "RouteExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Node> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Node>) -> Result<Node> {
        Ok(Self::over(children.swap_remove(0), Arc::clone(&self.writer)).ok_or_else(unrouted)?)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let Routing { schema, placement } = self.writer.routing(&self.input.schema()).ok_or_else(unrouted)?;
        let (mut placer, mut hashes, routed) = (Placer::new(placement), Vec::new(), self.schema());
        let route = move |batch: hydrofoil_conf::Result<RecordBatch>| {
            let mut columns = as_stored(&schema, batch?.columns())?.columns().to_vec();
            let tablets = placer.place(&columns)?;
            let hash = |tablet: &Tablet| xxh3_64_with_seed(&Datum::key(&tablet.partition), tablet.bucket.into());
            hashes.extend(placer.tablets[hashes.len()..].iter().map(hash));
            columns.push(Arc::new(UInt64Array::from_iter_values(tablets.iter().map(|at| hashes[*at as usize]))));
            Ok(RecordBatch::try_new(Arc::clone(&routed), columns)?)
        };
        let batches = prepared(self.input.execute(partition, context)?, Arc::clone(&self.writer));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.map(route))))
    }
}

pub(crate) fn unrouted() -> Error {
    Error::internal("a write lost its routing")
}

impl DisplayAs for RouteExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for RouteExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
