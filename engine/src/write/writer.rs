//! What a write does with its rows, in a form that can be sent to workers.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use hydrofoil_catalog::FileAccess;
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::{NativeTable, SegmentFiles};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Placement;
use crate::{BatchStream, Engine};

const VIEW: &str = "view";

/// Each crate that has writers reads its own, and passes the others down.
pub type ReadWriter = fn(&SentWriter) -> Result<Arc<dyn Writer>>;

/// It may run several times, on any part of the rows. Only the files of the last attempt are committed.
#[async_trait]
pub trait Writer: Send + Sync {
    fn sent(&self) -> Result<SentWriter>;

    /// Set if the rows of a tablet should come to one worker. `rows` are those of the plan.
    fn routing(&self, _rows: &Schema) -> Option<Routing> {
        None
    }

    /// Runs where the rows are, before they are routed.
    fn prepare(&self, batch: RecordBatch, _rows_before: usize) -> Result<RecordBatch> {
        Ok(batch)
    }

    async fn write(&self, prepared: BatchStream, site: WriteSite) -> Result<WriteReport>;
}

#[derive(Serialize, Deserialize)]
pub struct SentWriter {
    pub kind: String,
    json: String,
}

pub struct Routing {
    /// Of the prepared rows.
    pub(super) schema: SchemaRef,
    pub(super) placement: Placement,
}

pub struct WriteSite {
    pub engine: Arc<Engine>,
    pub files: Arc<dyn SegmentFiles>,
    /// For a writer that reads files by itself.
    pub source: Option<Arc<dyn FileAccess>>,
    /// From 0. The reports come back in this order.
    pub task: usize,
    pub tasks: usize,
}

pub struct WriteReport {
    pub(super) json: String,
    pub(super) rows: u64,
}

/// Sorts each tablet as a whole.
pub(super) struct ViewWriter(pub Arc<NativeTable>);

pub fn read_writer(sent: &SentWriter) -> Result<Arc<dyn Writer>> {
    match sent.kind.as_str() {
        VIEW => Ok(Arc::new(ViewWriter(sent.read()?))),
        other => Err(Error::internal(format!("there is no writer of kind {other}"))),
    }
}

impl SentWriter {
    pub fn new(kind: &str, writer: &impl Serialize) -> Result<Self> {
        Ok(Self { kind: kind.to_owned(), json: serde_json::to_string(writer).map_err(Error::internal)? })
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.json).map_err(Error::internal)
    }
}

impl Routing {
    /// The prepared rows have the columns of `layout`, and then partition values.
    pub fn new(layout: &NativeTable, partition_types: impl Iterator<Item = DataType>, placement: Placement) -> Self {
        let types = layout.columns.iter().map(|column| column.column_type.to_arrow()).chain(partition_types);
        let fields = types.enumerate().map(|(position, kind)| Field::new(position.to_string(), kind, true));
        Self { schema: Arc::new(Schema::new(Vec::from_iter(fields))), placement }
    }
}

impl WriteReport {
    pub fn new(described: &impl Serialize, rows: u64) -> Result<Self> {
        Ok(Self { json: serde_json::to_string(described).map_err(Error::internal)?, rows })
    }
}

#[async_trait]
impl Writer for ViewWriter {
    fn sent(&self) -> Result<SentWriter> {
        SentWriter::new(VIEW, &self.0)
    }

    fn routing(&self, rows: &Schema) -> Option<Routing> {
        let partition_types = rows.fields()[self.0.columns.len()..].iter().map(|field| field.data_type().clone());
        Some(Routing::new(&self.0, partition_types, Placement::of(&self.0)))
    }

    async fn write(&self, rows: BatchStream, site: WriteSite) -> Result<WriteReport> {
        let written = site.engine.write_whole(rows, Arc::clone(&self.0), site.files, true).await?;
        WriteReport::new(&written, written.iter().flat_map(|(_, segments)| segments).map(|it| it.rows).sum())
    }
}
