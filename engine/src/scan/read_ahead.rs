//! Turns morsels into batches. For an object store it keeps reads in flight, so that its latency costs no time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;

use datafusion::common::runtime::SpawnedTask;
use futures::stream::{BoxStream, FuturesOrdered};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use hydrofoil_conf::{Error, Result};
use tokio::sync::Semaphore;
use tokio::task::coop;

use super::description::Morsel;
use super::packed::PackedRows;
use super::reader::{Reader, RowGroupTask, Tasks};

/// For each partition of a scan.
const MOST_BYTES_AHEAD: usize = 128 << 20;
const MOST_READS_AHEAD: usize = 16;
const BYTES_OPENED_AHEAD: u64 = 48 << 20;

pub(super) fn read_locally(
    reader: Arc<Reader>,
    morsels: impl Iterator<Item = Morsel> + Send + 'static,
) -> BoxStream<'static, Result<PackedRows>> {
    let opener = Arc::clone(&reader);
    let tasks = row_groups(yielding(morsels).then(move |morsel| open(Arc::clone(&opener), morsel)));
    let read = move |task| {
        let reader = Arc::clone(&reader);
        async move { reader.read(task).await }
    };
    tasks.and_then(read).map_ok(stream::iter).try_flatten().boxed()
}

/// Reads are tasks of their own, so they go on while the operators above work on earlier batches.
pub(super) fn read_ahead(
    reader: Arc<Reader>,
    morsels: impl Iterator<Item = Morsel> + Send + 'static,
    opened_ahead: usize,
) -> BoxStream<'static, Result<PackedRows>> {
    let opener = Arc::clone(&reader);
    let (opened, has_waited) = (yielding(morsels).map(move |morsel| open(Arc::clone(&opener), morsel)), Arc::default());
    let (room, columns) = (Arc::new(Semaphore::new(MOST_BYTES_AHEAD)), reader.scan().columns_read());
    let admit = move |task: RowGroupTask| {
        // However large the row groups, one is fetched while another is used.
        let bytes = task.decoded_bytes(&columns).min(MOST_BYTES_AHEAD / 2);
        let permit = Arc::clone(&room).acquire_many_owned(bytes as u32);
        async move { Ok((task, permit.await.map_err(Error::internal)?)) }
    };
    let read = move |admitted: Result<_>| {
        let reader = Arc::clone(&reader);
        async move {
            let (task, permit) = admitted?;
            Ok(reader.read(task).await?.inspect(move |_| _ = &permit))
        }
    };
    let admitted = row_groups(ahead(opened.boxed(), opened_ahead, Arc::clone(&has_waited))).and_then(admit);
    ahead(admitted.map(read).boxed(), MOST_READS_AHEAD, has_waited).map_ok(stream::iter).try_flatten().boxed()
}

/// The outcomes in order, with up to `most` on their way. While the caches have all that is asked for, the work is done
/// in place, where its rows are then used.
fn ahead<T: Send + 'static>(
    work: BoxStream<'static, impl Future<Output = Result<T>> + Send + 'static>,
    most: usize,
    has_waited: Arc<AtomicBool>,
) -> impl Stream<Item = Result<T>> {
    let (mut work, mut started) = (work.fuse(), FuturesOrdered::new());
    stream::poll_fn(move |context| {
        while started.len() < most
            && let Poll::Ready(Some(next)) = work.poll_next_unpin(context)
        {
            let mut next = Box::pin(next);
            if !has_waited.load(Relaxed)
                && let Poll::Ready(outcome) = coop::unconstrained(&mut next).poll_unpin(context)
            {
                return Poll::Ready(Some(outcome));
            }
            has_waited.store(true, Relaxed);
            started.push_back(in_background(next));
        }
        if started.is_empty() && !work.is_done() { Poll::Pending } else { started.poll_next_unpin(context) }
    })
}

/// An opened morsel belongs to its partition, so none may open more than its share.
pub(super) fn morsels_to_open_ahead(morsels: &[Morsel], partitions: usize) -> usize {
    let length = |morsel: &Morsel| morsel.bytes.end.min(morsel.split.file.size) - morsel.bytes.start;
    let mean_bytes = morsels.iter().map(length).sum::<u64>() / morsels.len().max(1) as u64;
    let by_size = (BYTES_OPENED_AHEAD / mean_bytes.max(1)).clamp(2, MOST_READS_AHEAD as u64) as usize;
    by_size.min(morsels.len().div_ceil(partitions)).max(1)
}

/// A scan whose filters reject everything would otherwise never yield to a cancellation.
fn yielding(morsels: impl Iterator<Item = Morsel>) -> impl Stream<Item = Morsel> {
    stream::iter(morsels).then(|morsel| coop::consume_budget().map(|()| morsel))
}

async fn open(reader: Arc<Reader>, morsel: Morsel) -> Result<Tasks> {
    reader.open(morsel).await
}

fn row_groups(opened: impl Stream<Item = Result<Tasks>>) -> impl Stream<Item = Result<RowGroupTask>> {
    opened.map_ok(Tasks::into_stream).try_flatten()
}

/// Dropping the future stops the task.
fn in_background<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = SpawnedTask::spawn(work);
    async move { task.join_unwind().await.map_err(Error::internal)? }
}
