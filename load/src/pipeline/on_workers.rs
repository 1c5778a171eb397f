//! A part of a Broker Load, as workers convert and stage it.
//!
//! Each takes a stretch of the text files, and the stretches are committed in their order. So the last row for a key wins.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use datafusion::arrow::datatypes::SchemaRef;
use futures::{StreamExt, TryStreamExt};
use hydrofoil_catalog::{Datum, FileAccess};
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::{BatchStream, Delegation, Plan, SentWriter, WriteReport, WriteSite, Writer};
use hydrofoil_tables::{StagedRows, Stager, Staging, Tables, Write};
use serde::{Deserialize, Serialize};

use super::tally::Rejection;
use super::{Content, Counts, Fields, Mapping, Origin, Piece, Tally, TextFile, converted, cut_files};
use crate::options::GivenOptions;

const KIND: &str = "load";

#[derive(Serialize, Deserialize)]
pub enum Input {
    /// The rows of a plan, and the schema and location of its files.
    Typed(SchemaRef, String),
    Text(Vec<TextFile>),
}

#[derive(Serialize, Deserialize)]
struct LoadWriter {
    staging: Staging,
    options: GivenOptions,
    partitions: Option<Vec<Vec<Datum>>>,
    began: DateTime<Utc>,
    max_filter_ratio: f64,
    input: Input,
}

pub fn read_writer(sent: &SentWriter) -> Result<Arc<dyn Writer>> {
    match sent.kind.as_str() {
        KIND => Ok(Arc::new(sent.read::<LoadWriter>()?)),
        _ => hydrofoil_tables::read_writer(sent),
    }
}

/// `options` are those of `mapping`, and `files` reads text.
pub async fn add_on_workers(
    tables: &Tables,
    write: &mut Write,
    (mapping, options): (Mapping, GivenOptions),
    (plan, input, files): (Plan, Input, Arc<dyn FileAccess>),
    tally: &Tally,
) -> Result<()> {
    let source = match &input {
        Input::Typed(..) => None,
        Input::Text(listed) => Some((files, listed.iter().all(|(file, _)| !file.scope.is_empty()))),
    };
    let (stager, files) = write.stager(&mapping.table, &mapping.write).await?;
    let writer = Arc::new(LoadWriter {
        staging: stager.staging().clone(),
        options,
        partitions: mapping.partitions.clone().map(Vec::from_iter),
        began: mapping.began,
        max_filter_ratio: tally.max_filter_ratio,
        input,
    });
    let delegation = Delegation { writer, table: &mapping.table.definition, files, source };
    let reports: Vec<(StagedRows, Counts, Vec<Rejection>)> = tables.engine.delegate(plan, delegation).await?;
    let mut parts = Vec::new();
    for (staged, counts, rejections) in reports {
        tally.add(counts, rejections);
        parts.push(staged);
    }
    write.add_staged(&stager, parts).map(drop)
}

#[async_trait]
impl Writer for LoadWriter {
    fn sent(&self) -> Result<SentWriter> {
        SentWriter::new(KIND, self)
    }

    async fn write(&self, rows: BatchStream, site: WriteSite) -> Result<WriteReport> {
        let (stager, tally) = (Stager::on_worker(self.staging.clone())?, Arc::new(Tally::new(self.max_filter_ratio)));
        let (table, options) = (stager.table().clone(), self.options.read()?);
        let (fields, pieces) = match &self.input {
            Input::Typed(schema, location) => {
                let origin = Arc::new(Origin { name: Some(location.clone()), path_values: Vec::new() });
                let piece = move |batch| Piece { origin: Arc::clone(&origin), content: Content::Typed(batch) };
                (Fields::Typed(Arc::clone(schema)), rows.map_ok(piece).boxed())
            }
            Input::Text(files) => {
                let source = site.source.ok_or_else(|| Error::internal("a load of text has no files"))?;
                let own = stretch(files, site.task, site.tasks);
                (Fields::Listed, cut_files(source, own, (table.clone(), options.clone()), &tally))
            }
        };
        let mapping = Mapping::at(table, options, fields, self.partitions.clone(), self.began)?;
        let batches = converted(&site.engine, Arc::new(mapping), pieces, &tally);
        let staged = stager.write(&site.engine, batches, site.files).await?;
        WriteReport::new(&(&staged, tally.counts(), tally.rejections()), staged.rows)
    }
}

/// The files whose middles lie in the task's share of all their bytes.
fn stretch(files: &[TextFile], task: usize, tasks: usize) -> Vec<TextFile> {
    let (all, mut start) = (files.iter().map(|(file, _)| u128::from(file.size)).sum::<u128>() + 1, 0);
    let is_own = |(file, _): &&TextFile| {
        let middle = start + u128::from(file.size / 2);
        start += u128::from(file.size);
        middle * tasks as u128 / all == task as u128
    };
    files.iter().filter(is_own).cloned().collect()
}
