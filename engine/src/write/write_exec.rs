//! A write as the top operator of a plan. Each task gives one row, which describes the files that it wrote.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::array::{AsArray, LargeStringArray, RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, UInt64Type};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, execute_stream};
use futures::{StreamExt, TryStreamExt, future, stream};
use hydrofoil_catalog::FileAccess;
use hydrofoil_conf::Error;
use hydrofoil_storage::{DelegatedFiles, NewFiles, Permit, SegmentFiles};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{SentWriter, WriteSite, Writer};
use crate::distributed::{FileSource, Host, Loans};
use crate::operators::unordered;
use crate::{BatchStream, Engine};

type Node = Arc<dyn ExecutionPlan>;

#[derive(Clone)]
pub(crate) struct WriteExec {
    pub writing: Arc<Writing>,
    pub input: Node,
    /// Whether its rows have been prepared, and have their tablet as a last column.
    pub is_routed: bool,
    pub tasks: usize,
    properties: Arc<PlanProperties>,
}

pub(crate) struct Writing {
    pub writer: Arc<dyn Writer>,
    pub engine: Arc<Engine>,
    pub source: Option<Arc<dyn FileAccess>>,
    pub node: WritingNode,
}

pub(crate) enum WritingNode {
    Coordinator { files: Arc<NewFiles>, permit: Permit, is_source_remote: bool },
    Worker { files: Arc<DelegatedFiles>, task: usize, rows: AtomicU64 },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SentWrite {
    writer: SentWriter,
    permit: Permit,
    source: Option<FileSource>,
    is_routed: bool,
    task: usize,
    tasks: usize,
}

impl WriteExec {
    pub fn new(input: Node, writing: Arc<Writing>) -> Self {
        let fields = [("task", DataType::UInt64), ("tasks", DataType::UInt64), ("report", DataType::LargeUtf8)];
        let schema = Schema::new(fields.map(|(name, kind)| Field::new(name, kind, false)).to_vec());
        Self { writing, input, is_routed: false, tasks: 1, properties: unordered(&Arc::new(schema), 1) }
    }

    /// Whether its writer reads files by itself, so that every worker has a part in it.
    pub fn reads_files(&self) -> bool {
        self.writing.source.is_some()
    }

    /// The rows and bytes that it has written on this worker.
    pub fn written(&self) -> (u64, u64) {
        match &self.writing.node {
            WritingNode::Worker { files, rows, .. } => (rows.load(Relaxed), files.bytes_written()),
            WritingNode::Coordinator { .. } => (0, 0),
        }
    }

    /// `batches` are the rows of all tasks.
    pub fn reports<T: DeserializeOwned>(batches: &[RecordBatch]) -> hydrofoil_conf::Result<Vec<T>> {
        let mut rows = Vec::new();
        for batch in batches {
            let [task, tasks] = [0, 1].map(|column| batch.column(column).as_primitive::<UInt64Type>());
            let reports = batch.column(2).as_string::<i64>();
            rows.extend((0..batch.num_rows()).map(|row| (task.value(row), tasks.value(row), reports.value(row))));
        }
        rows.sort_unstable();
        let count = rows.len() as u64;
        if count == 0 || rows.iter().zip(0..).any(|((task, tasks, _), at)| (*task, *tasks) != (at, count)) {
            return Err(Error::internal("a write lacks the report of a task"));
        }
        rows.iter().map(|(.., report)| serde_json::from_str(report).map_err(Error::internal)).collect()
    }
}

impl SentWrite {
    pub fn of(exec: &WriteExec, task: usize, loans: &Loans) -> Result<Self> {
        let WriteExec { writing, is_routed, tasks, .. } = exec;
        let WritingNode::Coordinator { files, permit, is_source_remote } = &writing.node else {
            return internal_err!("a worker passes on no write");
        };
        loans.lend_writer(files);
        let source = writing.source.as_ref().map(|source| loans.source(source, *is_source_remote));
        Ok(Self {
            writer: writing.writer.sent()?,
            permit: permit.clone(),
            source,
            is_routed: *is_routed,
            task,
            tasks: *tasks,
        })
    }

    pub fn into_operator(self, input: Node, host: &Host) -> Result<WriteExec> {
        let Self { writer, permit, source, is_routed, task, tasks } = self;
        let principal = host.peers.principal(&permit.writer);
        let files = Arc::new(DelegatedFiles::new(permit, principal, host.io.clone()));
        let writing = Writing {
            writer: (host.read_writer)(&writer)?,
            engine: Arc::clone(&host.engine),
            source: source.map(|source| host.peers.open(&source)).transpose()?,
            node: WritingNode::Worker { files, task, rows: 0.into() },
        };
        Ok(WriteExec { is_routed, tasks, ..WriteExec::new(input, Arc::new(writing)) })
    }
}

pub(super) fn prepared(batches: SendableRecordBatchStream, writer: Arc<dyn Writer>) -> BatchStream {
    let mut rows = 0;
    let prepare = move |batch: Result<RecordBatch>| {
        let (batch, rows_before) = (batch?, rows);
        rows += batch.num_rows();
        writer.prepare(batch, rows_before)
    };
    batches.try_filter(|batch| future::ready(batch.num_rows() > 0)).map(prepare).boxed()
}

impl ExecutionPlan for WriteExec {
    fn name(&self) -> &str {
        "WriteExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Node> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Node>) -> Result<Node> {
        Ok(Arc::new(Self { input: children.swap_remove(0), ..Self::clone(&self) }))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (writing, tasks, schema) = (Arc::clone(&self.writing), self.tasks, self.schema());
        let batches = execute_stream(Arc::clone(&self.input), context)?;
        let batches = match self.is_routed {
            false => prepared(batches, Arc::clone(&writing.writer)),
            true => {
                let columns = Vec::from_iter(0..batches.schema().fields().len() - 1);
                let filled = batches.try_filter(|batch| future::ready(batch.num_rows() > 0));
                filled.map(move |batch| Ok(batch?.project(&columns)?)).boxed()
            }
        };
        let report = async move {
            let (files, task): (Arc<dyn SegmentFiles>, _) = match &writing.node {
                WritingNode::Coordinator { files, .. } => (files.clone(), 0),
                WritingNode::Worker { files, task, .. } => (files.clone(), *task),
            };
            let site =
                WriteSite { engine: Arc::clone(&writing.engine), files, source: writing.source.clone(), task, tasks };
            let report = writing.writer.write(batches, site).await?;
            if let WritingNode::Worker { rows, .. } = &writing.node {
                rows.store(report.rows, Relaxed);
            }
            let [task, tasks] = [task, tasks].map(|number| Arc::new(UInt64Array::from(vec![number as u64])));
            Ok(RecordBatch::try_new(schema, vec![task, tasks, Arc::new(LargeStringArray::from(vec![report.json]))])?)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::once(report))))
    }
}

impl DisplayAs for WriteExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for WriteExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
