//! Our operators as bytes, so that another process can run a plan or a part of one.
//!
//! Run-time filters, colocated joins and checkpoints do not travel: the receiver adds its own.

mod expressions;
mod functions;
mod subqueries;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, exec_datafusion_err, internal_datafusion_err, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_proto_converter, physical_plan_to_bytes_with_proto_converter,
};
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalProtoConverterExtension,
};
use hydrofoil_cache::DecodedCache;
use hydrofoil_catalog::FileAccess;
use hydrofoil_conf::TableName;
use serde::{Deserialize, Serialize};

pub(crate) use self::expressions::{Receiver, Sender, SentMessage};
pub(crate) use self::functions::{is_own_aggregate, read_aggregate};
use self::subqueries::InScope;
use crate::Engine;
use crate::joins::FenceExec;
use crate::operators::{CompactExec, GroupExec, JoinExec, OrderExec, SentGroup, SentJoin, SentWindow, WindowExec};
use crate::optimize::{SharedRows, SharedScanExec, WithSharedExec};
use crate::scan::{ScanExec, SentScan};

type Node = Arc<dyn ExecutionPlan>;

#[derive(Debug)]
pub struct PlanCodec {
    /// How the receiver reaches each table's files. No credential travels.
    files: HashMap<TableName, Arc<dyn FileAccess>>,
    cache: Arc<DecodedCache>,
}

/// An operator without its inputs.
#[derive(Serialize, Deserialize)]
enum Sent {
    Scan(SentScan),
    Join(SentJoin),
    Group(SentGroup),
    Window(SentWindow),
    Order { keys: Vec<SentMessage>, fetch: Option<usize> },
    SharedScan { rows: SharedRows, partitions: usize },
    WithShared,
    Fence { forgets: bool },
    Compact,
}

impl Engine {
    /// A codec that only sends needs no `files`.
    pub fn plan_codec(&self, files: HashMap<TableName, Arc<dyn FileAccess>>) -> PlanCodec {
        PlanCodec { files, cache: Arc::clone(&self.cache) }
    }
}

impl PlanCodec {
    pub fn send(&self, plan: Node) -> Result<Bytes> {
        // `datafusion-proto` would drop their FILTER, their IGNORE NULLS and that they were reversed.
        if plan.exists(|node| Ok(node.is::<WindowAggExec>() || node.is::<BoundedWindowAggExec>()))? {
            return not_impl_err!("a window with FILTER or IGNORE NULLS runs only where it was planned");
        }
        physical_plan_to_bytes_with_proto_converter(plan, self, &InScope::default())
    }

    pub fn receive(&self, bytes: &[u8], task: &TaskContext) -> Result<Node> {
        physical_plan_from_bytes_with_proto_converter(bytes, task, self, &InScope::default())
    }
}

impl PhysicalExtensionCodec for PlanCodec {
    fn try_encode_udf(&self, function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        functions::write_scalar(function, bytes)
    }

    fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        functions::read_scalar(name, bytes)
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.extend(is_own_aggregate(function).then_some(1));
        Ok(())
    }

    fn try_decode_udaf(&self, name: &str, bytes: &[u8]) -> Result<Arc<AggregateUDF>> {
        read_aggregate(name, !bytes.is_empty())
    }

    fn try_decode_udwf(&self, name: &str, _: &[u8]) -> Result<Arc<WindowUDF>> {
        functions::read_window(name)
    }

    fn try_encode(
        &self,
        node: Node,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let sender = &Sender { codec: self, converter };
        let sent = if let Some(scan) = node.downcast_ref::<ScanExec>() {
            Sent::Scan(SentScan::of(scan, sender)?)
        } else if let Some(join) = node.downcast_ref::<JoinExec>() {
            Sent::Join(SentJoin::of(join, sender)?)
        } else if let Some(group) = node.downcast_ref::<GroupExec>() {
            Sent::Group(SentGroup::of(group, sender)?)
        } else if let Some(window) = node.downcast_ref::<WindowExec>() {
            Sent::Window(SentWindow::of(window, sender)?)
        } else if let Some(OrderExec { order, .. }) = node.downcast_ref() {
            let keys = order.iter().map(|key| sender.sort_key(key)).collect::<Result<_>>()?;
            Sent::Order { keys, fetch: node.fetch() }
        } else if let Some(SharedScanExec { rows, .. }) = node.downcast_ref() {
            Sent::SharedScan { rows: rows.clone(), partitions: node.output_partitioning().partition_count() }
        } else if let Some(fence) = node.downcast_ref::<FenceExec>() {
            Sent::Fence { forgets: fence.forgets() }
        } else if node.is::<WithSharedExec>() {
            Sent::WithShared
        } else if node.is::<CompactExec>() {
            Sent::Compact
        } else {
            return not_impl_err!("{} runs only where it was planned", node.name());
        };
        serde_json::to_writer(bytes, &sent).map_err(|cause| internal_datafusion_err!("{cause}"))
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Node],
        task: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Node> {
        let receiver = &Receiver { context: PhysicalPlanDecodeContext::new(task, self), converter };
        let input = |position: usize| inputs.get(position).cloned().ok_or_else(|| unreadable("an input is missing"));
        Ok(match serde_json::from_slice(bytes).map_err(unreadable)? {
            Sent::Scan(scan) => {
                let table = scan.table();
                let files =
                    self.files.get(table).ok_or_else(|| exec_datafusion_err!("table {table} is not open here"))?;
                Arc::new(scan.into_operator(Arc::clone(files), (&self.cache, task.memory_pool()), receiver)?)
            }
            Sent::Join(join) => Arc::new(join.into_operator([input(0)?, input(1)?], receiver)?),
            Sent::Group(group) => Arc::new(group.into_operator(input(0)?, receiver)?),
            Sent::Window(window) => Arc::new(window.into_operator(input(0)?, receiver)?),
            Sent::Order { keys, fetch } => {
                let input = input(0)?;
                let keys = keys.iter().map(|key| receiver.sort_key(key, &input.schema()));
                let order = LexOrdering::new(keys.collect::<Result<Vec<_>>>()?);
                Arc::new(OrderExec::new(order.ok_or_else(|| unreadable("a sort has no keys"))?, fetch, input))
            }
            Sent::SharedScan { rows, partitions } => Arc::new(SharedScanExec::new(rows, partitions)),
            Sent::WithShared => input(0).map(|_| WithSharedExec::over(inputs.to_vec()))?,
            Sent::Fence { forgets } => FenceExec::with(input(0)?, forgets),
            Sent::Compact => Arc::new(CompactExec(input(0)?)),
        })
    }
}

pub(crate) fn unreadable(cause: impl std::fmt::Display) -> datafusion::common::DataFusionError {
    exec_datafusion_err!("a plan that was received cannot be read: {cause}; run the same release on every node")
}
