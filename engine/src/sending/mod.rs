//! Our operators as bytes, so that another process can run a plan or a part of one.
//!
//! Run-time filters, colocated joins and checkpoints do not travel: the receiver adds its own.

mod converter;
mod expressions;
mod functions;

use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, exec_datafusion_err, internal_datafusion_err, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion_distributed::{DistributedCodec, NetworkBoundaryExt};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_proto_converter, physical_plan_to_bytes_with_proto_converter,
};
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalProtoConverterExtension,
};
use serde::{Deserialize, Serialize};

use self::converter::Converter;
pub(crate) use self::expressions::{Receiver, Sender, SentMessage};
pub(crate) use self::functions::{is_own_aggregate, read_aggregate};
use crate::distributed::{Host, Loans};
use crate::joins::FenceExec;
use crate::operators::{CompactExec, GroupExec, JoinExec, OrderExec, SentGroup, SentJoin, SentWindow, WindowExec};
use crate::optimize::{SharedRows, SharedScanExec, WithSharedExec};
use crate::scan::{ScanExec, SentScan};
use crate::write::{RouteExec, SentWrite, SentWriter, WriteExec, unrouted};

type Node = Arc<dyn ExecutionPlan>;

pub(crate) enum PlanCodec {
    /// For the `worker`th of those that scans are divided among.
    Sending {
        worker: usize,
        loans: Arc<Loans>,
    },
    Receiving(Arc<Host>),
}

/// An operator without its inputs.
#[derive(Serialize, Deserialize)]
enum Sent {
    Scan(SentScan),
    Join(SentJoin),
    Group(SentGroup),
    Window(SentWindow),
    Order { keys: Vec<SentMessage>, fetch: Option<usize> },
    Fence { forgets: bool },
    Compact,
    WithShared,
    SharedScan { rows: SharedRows, partitions: usize },
    Exchange(Vec<u8>),
    Route(SentWriter),
    Write(SentWrite),
}

/// Whether the operator arrives whole. DataFusion's windows would lose their FILTER and their IGNORE NULLS, and its
/// limits all but 32 bits.
pub(crate) fn can_travel(node: &Node) -> bool {
    const NAMES: [&str; 26] = [
        "AggregateExec",
        "CoalescePartitionsExec",
        "CompactExec",
        "CooperativeExec",
        "CrossJoinExec",
        "DataSourceExec",
        "EmptyExec",
        "FenceExec",
        "FilterExec",
        "GlobalLimitExec",
        "GroupExec",
        "JoinExec",
        "LocalLimitExec",
        "NestedLoopJoinExec",
        "OrderExec",
        "PlaceholderRowExec",
        "ProjectionExec",
        "RepartitionExec",
        "ScanExec",
        "SortExec",
        "SortExec(TopK)",
        "SortPreservingMergeExec",
        "UnionExec",
        "UnnestExec",
        "WindowExec",
        "WriteExec",
    ];
    let mut counts = node.fetch().into_iter().chain(node.downcast_ref().map(GlobalLimitExec::skip));
    NAMES.contains(&node.name()) && counts.all(|rows| u32::try_from(rows).is_ok())
}

/// With all below it. Shared rows travel only together with all their readers.
pub(crate) fn can_travel_whole(plan: &Node) -> Result<bool> {
    let is_shared =
        |node: &Node| plan.is::<WithSharedExec>() && (node.is::<WithSharedExec>() || node.is::<SharedScanExec>());
    Ok(!plan.exists(|node| Ok(!can_travel(node) && !is_shared(node)))?)
}

impl PlanCodec {
    pub fn send(&self, plan: Node) -> Result<Bytes> {
        physical_plan_to_bytes_with_proto_converter(plan, self, &Converter::default())
    }

    pub fn receive(&self, bytes: &[u8], task: &TaskContext) -> Result<Node> {
        physical_plan_from_bytes_with_proto_converter(bytes, task, self, &Converter::default())
    }
}

impl std::fmt::Debug for PlanCodec {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("PlanCodec")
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
        let sent = if let (Some(scan), Self::Sending { worker, loans }) = (node.downcast_ref::<ScanExec>(), self) {
            Sent::Scan(SentScan::of(scan, *worker, loans, sender)?)
        } else if let Some(join) = node.downcast_ref::<JoinExec>() {
            Sent::Join(SentJoin::of(join, sender)?)
        } else if let Some(group) = node.downcast_ref::<GroupExec>() {
            Sent::Group(SentGroup::of(group, sender)?)
        } else if let Some(window) = node.downcast_ref::<WindowExec>() {
            Sent::Window(SentWindow::of(window, sender)?)
        } else if let Some(OrderExec { order, .. }) = node.downcast_ref() {
            let keys = order.iter().map(|key| sender.sort_key(key)).collect::<Result<_>>()?;
            Sent::Order { keys, fetch: node.fetch() }
        } else if let Some(fence) = node.downcast_ref::<FenceExec>() {
            Sent::Fence { forgets: fence.forgets() }
        } else if node.is_network_boundary() {
            let mut sent = Vec::new();
            DistributedCodec.try_encode(node, &mut sent, converter).map(|()| Sent::Exchange(sent))?
        } else if let (Some(write), Self::Sending { worker, loans }) = (node.downcast_ref::<WriteExec>(), self) {
            Sent::Write(SentWrite::of(write, *worker, loans)?)
        } else if let Some(route) = node.downcast_ref::<RouteExec>() {
            Sent::Route(route.writer.sent()?)
        } else if node.is::<CompactExec>() {
            Sent::Compact
        } else if node.is::<WithSharedExec>() {
            Sent::WithShared
        } else if let Some(SharedScanExec { rows, .. }) = node.downcast_ref() {
            Sent::SharedScan { rows: rows.clone(), partitions: node.properties().partitioning.partition_count() }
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
        let host = || if let Self::Receiving(host) = self { Ok(host) } else { Err(unreadable("it is for a worker")) };
        Ok(match serde_json::from_slice(bytes).map_err(unreadable)? {
            Sent::Scan(scan) => Arc::new(scan.into_operator(host()?, task.memory_pool(), receiver)?),
            Sent::Write(write) => Arc::new(write.into_operator(input(0)?, host()?)?),
            Sent::Route(writer) => RouteExec::over(input(0)?, (host()?.read_writer)(&writer)?).ok_or_else(unrouted)?,
            Sent::Join(join) => Arc::new(join.into_operator([input(0)?, input(1)?], receiver)?),
            Sent::Group(group) => Arc::new(group.into_operator(input(0)?, receiver)?),
            Sent::Window(window) => Arc::new(window.into_operator(input(0)?, receiver)?),
            Sent::Order { keys, fetch } => {
                let input = input(0)?;
                let keys = keys.iter().map(|key| receiver.sort_key(key, &input.schema()));
                let order = LexOrdering::new(keys.collect::<Result<Vec<_>>>()?);
                Arc::new(OrderExec::new(order.ok_or_else(|| unreadable("a sort has no keys"))?, fetch, input))
            }
            Sent::Exchange(sent) => DistributedCodec.try_decode(&sent, inputs, task, converter)?,
            Sent::Fence { forgets } => FenceExec::with(input(0)?, forgets),
            Sent::Compact => Arc::new(CompactExec(input(0)?)),
            Sent::WithShared => WithSharedExec::over(input(0).map(|_| inputs.to_vec())?),
            Sent::SharedScan { rows, partitions } => Arc::new(SharedScanExec::new(rows, partitions)),
        })
    }
}

pub(crate) fn unreadable(cause: impl std::fmt::Display) -> datafusion::common::DataFusionError {
    exec_datafusion_err!("a plan that was received cannot be read: {cause}; run the same release on every node")
}

#[cfg(test)]
pub(crate) fn sent_without_files(plan: &Node) -> Node {
    let codec = PlanCodec::Sending { worker: 0, loans: Arc::default() };
    codec.receive(&codec.send(Arc::clone(plan)).unwrap(), &TaskContext::default()).unwrap()
}
