//! Cuts any number of rows into runs that fit in memory, and works on the tablets of a run in parallel.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use datafusion::arrow::datatypes::{SchemaRef, UInt32Type};
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use futures::future::OptionFuture;
use futures::stream::BoxStream;
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::in_parallel;
use tokio::task::JoinHandle;

use super::{Picked, Placement, Placer, Tablet, as_stored};
use crate::operators::{Clusters, compacted};
use crate::{Engine, aside};

const MAX_RUN_BYTES: usize = 128 << 20;
/// Its tablet, its place among the picked rows and in their order, and the code of its key.
const BYTES_PER_ROW: usize = 64;
/// A full run of more tablets would make small segments, so the rows are first brought together on disk.
const MOST_TABLETS: usize = 32;
/// This fraction of a run is taken even when the budget is spent, since smaller segments would only make more work.
const LEAST_SHARE: usize = 16;

pub(super) struct Run {
    /// With the number of each row's tablet.
    batches: Vec<(RecordBatch, Vec<u32>)>,
    counter: RecordBatchMemoryCounter,
    memory: MemoryReservation,
    most_bytes: usize,
}

pub(super) struct FinishedRun {
    run: Run,
    tablets: Vec<Tablet>,
}

/// One run is filled while the one before it is worked on.
struct Pipeline<'a, T, F> {
    engine: &'a Engine,
    work: Arc<F>,
    run: Run,
    working: Option<JoinHandle<Result<Vec<T>>>>,
    results: Vec<T>,
}

impl Engine {
    /// Each of `batches` is columns of `schema`, and then partition values. `work` blocks, and gets the rows of one
    /// tablet in their order, a run at a time. The results of a tablet are in that order too.
    pub async fn in_runs<T: Send + 'static>(
        &self,
        mut batches: BoxStream<'_, Result<Vec<ArrayRef>>>,
        schema: &SchemaRef,
        placement: Placement,
        work: impl Fn(&Tablet, Picked) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let (work, run) = (Arc::new(work), self.empty_run());
        let mut pipeline = Pipeline { engine: self, work, run, working: None, results: Vec::new() };
        let (mut placer, mut clusters) = (Placer::new(placement), None::<Clusters>);
        while let Some(columns) = batches.try_next().await? {
            let (tablets, batch) = (placer.place(&columns)?, as_stored(schema, &columns)?);
            if let Some(clusters) = &mut clusters {
                aside(async { clusters.add(&numbered(&batch, tablets)) }).await?;
                continue;
            }
            if pipeline.run.add(batch, &tablets)? {
                continue;
            }
            if pipeline.run.tablet_count(&placer) <= MOST_TABLETS {
                pipeline.flush(&placer).await?;
                placer.placement.first_bucket += 1;
            } else {
                let clusters = clusters.insert(Clusters::new(&self.inline.task, self.run_bytes()));
                let mut held = std::mem::replace(&mut pipeline.run, self.empty_run()).into_numbered();
                aside(async { held.try_for_each(|columns| clusters.add(&columns)) }).await?;
            }
        }
        let mut clustered = clusters.map(Clusters::finish).transpose()?.into_iter().flatten();
        while let Some(columns) = aside(async { clustered.next() }).await.transpose()? {
            let tablets = columns[0].as_primitive::<UInt32Type>().values();
            if !pipeline.run.add(as_stored(schema, &columns[1..])?, tablets)? {
                pipeline.flush(&placer).await?;
            }
        }
        pipeline.flush(&placer).await?;
        pipeline.wait().await?;
        Ok(pipeline.results)
    }

    /// Two are held at once.
    pub fn run_bytes(&self) -> usize {
        MAX_RUN_BYTES.min(self.write_bytes() / 2)
    }

    fn empty_run(&self) -> Run {
        Run::new(self.write_memory(), self.run_bytes())
    }
}

impl<T: Send + 'static, F: Fn(&Tablet, Picked) -> Result<T> + Send + Sync + 'static> Pipeline<'_, T, F> {
    async fn flush(&mut self, placer: &Placer) -> Result<()> {
        self.wait().await?;
        let (run, work) = (std::mem::replace(&mut self.run, self.engine.empty_run()).finish(placer), self.work.clone());
        self.working = Some(self.engine.threads().spawn_blocking(move || run.each(&*work)));
        Ok(())
    }

    async fn wait(&mut self) -> Result<()> {
        if let Some(results) = OptionFuture::from(self.working.take()).await {
            self.results.extend(results.map_err(Error::internal)??);
        }
        Ok(())
    }
}

impl Run {
    pub fn new(memory: MemoryReservation, most_bytes: usize) -> Self {
        Self { batches: Vec::new(), counter: RecordBatchMemoryCounter::new(), memory, most_bytes }
    }

    /// It takes the rows in any case, and says whether there is room for more.
    pub fn add(&mut self, mut batch: RecordBatch, tablets: &[u32]) -> Result<bool> {
        // Or each slice of a large result would fill a run.
        if batch.get_array_memory_size() > self.most_bytes / 4 {
            let columns = batch.columns().iter().map(compacted).collect::<Result<_, _>>()?;
            batch = RecordBatch::try_new(batch.schema(), columns)?;
        }
        let bytes = self.counter.count_batch(&batch) + BYTES_PER_ROW * batch.num_rows();
        self.batches.push((batch, tablets.to_vec()));
        let is_granted = self.memory.try_grow(bytes).is_ok();
        if !is_granted {
            self.memory.grow(bytes);
        }
        Ok(self.memory.size() < if is_granted { self.most_bytes } else { self.most_bytes / LEAST_SHARE })
    }

    pub fn finish(self, placer: &Placer) -> FinishedRun {
        FinishedRun { run: self, tablets: placer.tablets.clone() }
    }

    /// The columns of each batch, after the number of each row's tablet.
    pub fn into_numbered(self) -> impl Iterator<Item = Vec<ArrayRef>> + Send + use<> {
        self.batches.into_iter().map(|(batch, tablets)| numbered(&batch, tablets))
    }

    fn tablet_count(&self, placer: &Placer) -> usize {
        let mut is_seen = vec![false; placer.tablets.len()];
        self.batches.iter().flat_map(|(_, tablets)| tablets).for_each(|&tablet| is_seen[tablet as usize] = true);
        is_seen.into_iter().filter(|is_seen| *is_seen).count()
    }
}

impl FinishedRun {
    /// It blocks. The results are in the order of the tablets.
    pub fn each<T: Send>(self, work: impl Fn(&Tablet, Picked) -> Result<T> + Sync) -> Result<Vec<T>> {
        let Run { batches, memory: _held_until_the_end, .. } = self.run;
        let mut rows = vec![Vec::new(); self.tablets.len()];
        for (batch, (_, tablets)) in batches.iter().enumerate() {
            tablets.iter().enumerate().for_each(|(row, &tablet)| rows[tablet as usize].push((batch, row)));
        }
        let batches = Arc::new(Vec::from_iter(batches.into_iter().map(|(batch, _)| batch)));
        let mut tablets: Vec<_> = self.tablets.iter().zip(rows).filter(|(_, rows)| !rows.is_empty()).collect();
        tablets.sort_by_key(|(tablet, _)| *tablet);
        in_parallel(tablets, |(tablet, rows)| work(tablet, Picked { batches: Arc::clone(&batches), rows }))
    }
}

pub(super) fn numbered(batch: &RecordBatch, tablets: Vec<u32>) -> Vec<ArrayRef> {
    [Arc::new(UInt32Array::from(tablets)) as ArrayRef].into_iter().chain(batch.columns().iter().cloned()).collect()
}
