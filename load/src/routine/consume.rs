//! Runs Routine Loads: reads a batch, and commits its rows with its offsets. A batch that fails moves no offset.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_storage::Transaction;
use hydrofoil_tables::Table;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use super::spec::{Limits, Spec};
use super::{DROPPED, RoutineLoad, RoutineState};
use crate::kafka::{BEGINNING, Consumer, Fetched, Offsets};
use crate::options::Options;
use crate::pipeline::{self, Content, Fields, Mapping, Origin, PIECE_BYTES, Piece, Tally, most_piece_rows};
use crate::{Counts, Loads};

/// A job that keeps up asks for records, and so commits, this often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(5);
const BATCH_BYTES: u64 = 32 << 20;

struct Run<'a> {
    loads: &'a Loads,
    job: &'a RoutineLoad,
    retry_pause: Duration,
    rejected: Option<Uuid>,
}

#[derive(Default)]
struct Batch {
    pieces: Vec<Piece>,
    messages: u64,
    bytes: u64,
    /// Those that follow it.
    offsets: Offsets,
}

impl Loads {
    /// Until [`Loads::stop`].
    pub async fn follow_routines(self: Arc<Self>) {
        let mut started = HashSet::new();
        while !self.stopping.is_cancelled() {
            let stored = self
                .tables
                .storage
                .metadata()
                .snapshot()
                .list::<RoutineLoad>("")
                .map(|jobs| jobs.into_iter().map(|(_, job)| job).collect());
            let jobs: Vec<_> =
                stored.inspect_err(|error| tracing::error!("cannot run Routine Loads: {error}")).unwrap_or_default();
            for job in
                jobs.into_iter().filter(|job| job.state == RoutineState::Running && started.insert((job.id, job.epoch)))
            {
                let loads = Arc::clone(&self);
                self.background.spawn(async move {
                    let run = Run { loads: &loads, job: &job, retry_pause: FIRST_RETRY_PAUSE, rejected: None };
                    loads.stopping.run_until_cancelled(run.until_halted()).await;
                });
            }
            self.stopping.run_until_cancelled(self.routines_changed.notified()).await;
        }
    }
}

impl Run<'_> {
    async fn until_halted(mut self) {
        loop {
            let Err(mut error) = self.consume().await;
            if !matches!(
                error.kind,
                ErrorKind::External | ErrorKind::Conflict | ErrorKind::ResourceLimit | ErrorKind::Cancelled
            ) {
                let pause = |stored: &mut RoutineLoad| {
                    let is_dropped = error.kind == ErrorKind::UnknownTable;
                    stored.enter(
                        if is_dropped { RoutineState::Cancelled } else { RoutineState::Paused },
                        Some(error.message.clone()),
                    );
                    stored.rejected = self.rejected.or(stored.rejected);
                };
                let paused = self.loads.update_routines(|transaction| self.job.change(transaction, pause)).await;
                let Err(unsaved) = paused else { return self.note_trouble(None) };
                error = unsaved;
            }
            if error.kind == ErrorKind::Cancelled {
                return self.note_trouble(None);
            }
            self.note_trouble(Some(error.message));
            sleep(self.retry_pause).await;
            self.retry_pause = LONGEST_RETRY_PAUSE.min(2 * self.retry_pause);
        }
    }

    /// Starts from the stored offsets, so a commit whose outcome was unknown is neither lost nor repeated.
    async fn consume(&mut self) -> Result<std::convert::Infallible> {
        let mut offsets = self.current()?.0.offsets.clone();
        let Spec { options, limits, kafka, start } = Spec::read(self.job, &self.loads.time_zone)?;
        let (mut consumer, mut discovered) = (Consumer::connect(kafka).await?, Instant::now());
        loop {
            if discovered.elapsed() > DISCOVERY_INTERVAL {
                consumer.find_leaders().await?;
                discovered = Instant::now();
            }
            let mut batch = Batch { offsets: offsets.clone(), ..Batch::default() };
            let added =
                consumer.partitions().filter(|partition| start.chosen.is_none() && !offsets.contains_key(partition));
            let added: Offsets = added.map(|partition| (partition, BEGINNING)).collect();
            batch.offsets.extend(consumer.offsets(&added).await?);

            let began = Instant::now();
            self.fill(&mut batch, &mut consumer, limits).await?;
            let (is_full, next) = (batch.is_full(limits), batch.offsets.clone());
            if next != offsets {
                self.commit(batch, &offsets, &options, limits).await?;
            }
            (offsets, self.retry_pause) = (next, FIRST_RETRY_PAUSE);
            self.note_trouble(None);
            if !is_full {
                sleep_until(began + SHORTEST_INTERVAL).await;
            }
        }
    }

    /// Reads until the batch is full or due, or the topic has no more.
    async fn fill(&self, batch: &mut Batch, consumer: &mut Consumer, limits: Limits) -> Result<()> {
        let due = Instant::now() + limits.batch_interval;
        loop {
            let most_rows = most_piece_rows(&self.current()?.1);
            let fetched = consumer.fetch(&batch.offsets).await?;
            let ends = fetched.iter().map(|part| (part.partition, part.end));
            self.loads.routine_statuses.lock().entry(self.job.id).or_default().ends.extend(ends);
            let has_caught_up =
                fetched.iter().all(|part| part.next >= part.end || part.next == batch.offsets[&part.partition]);
            fetched.into_iter().for_each(|part| batch.add(part, most_rows));
            if has_caught_up || batch.is_full(limits) || Instant::now() >= due {
                return Ok(());
            }
        }
    }

    async fn commit(&mut self, batch: Batch, from: &Offsets, options: &Options, limits: Limits) -> Result<()> {
        let (tables, (stored, table)) = (&self.loads.tables, self.current()?);
        let mapping = Mapping::new(tables, table, options.clone(), Fields::Listed)?;
        let tally = Arc::new(Tally::new(options.max_filter_ratio.unwrap_or(1.0)));
        let mut write = tables.begin(&self.job.database, None).await?;
        pipeline::add(tables, &mut write, mapping, stream::iter(batch.pieces).map(Ok).boxed(), &tally).await?;

        let counts = Counts { bytes: batch.bytes, ..tally.counts() };
        let is_window_over = stored.window.total() >= limits.batch_rows.saturating_mul(10);
        let mut window = if is_window_over { Counts::default() } else { stored.window };
        window += counts;
        self.rejected = self.loads.save_rejected(&tally).await;
        tally.check()?;
        if counts.rejected > 0 && window.rejected > limits.errors {
            return Err(tally.too_many("max_error_number"));
        }
        let advance = |transaction: &mut Transaction| {
            if self.job.stored(&transaction.snapshot())?.offsets != *from {
                return Err(Error::new(ErrorKind::Conflict, "an earlier batch has committed meanwhile"));
            }
            self.job.change(transaction, |stored| {
                (stored.offsets, stored.window) = (batch.offsets.clone(), window);
                stored.counts += counts;
                stored.batches += 1;
                stored.rejected = self.rejected.or(stored.rejected);
            })
        };
        write.commit(advance).await
    }

    /// Fails if this run is to end.
    fn current(&self) -> Result<(Arc<RoutineLoad>, Table)> {
        let snapshot = self.loads.tables.storage.metadata().snapshot();
        let table = self.job.table(&snapshot)?.ok_or_else(|| Error::new(ErrorKind::UnknownTable, DROPPED))?;
        Ok((self.job.stored(&snapshot)?, table))
    }

    fn note_trouble(&self, trouble: Option<String>) {
        self.loads.routine_statuses.lock().entry(self.job.id).or_default().trouble = trouble;
    }
}

impl Batch {
    fn add(&mut self, fetched: Fetched, most_rows: usize) {
        self.offsets.insert(fetched.partition, fetched.next);
        let origin =
            Arc::new(Origin { name: Some(format!("partition {}", fetched.partition)), path_values: Vec::new() });
        let mut messages = fetched.messages.into_iter().peekable();
        while messages.peek().is_some() {
            let (mut piece, mut bytes) = (Vec::new(), 0);
            while let Some(message) = messages.next_if(|_| bytes < PIECE_BYTES && piece.len() < most_rows) {
                bytes += message.1.len();
                piece.push(message);
            }
            (self.messages, self.bytes) = (self.messages + piece.len() as u64, self.bytes + bytes as u64);
            self.pieces.push(Piece { origin: Arc::clone(&origin), content: Content::Messages(piece) });
        }
    }

    fn is_full(&self, limits: Limits) -> bool {
        self.messages >= limits.batch_rows || self.bytes >= BATCH_BYTES
    }
}
