//! The threads that compute. Sockets, timers and view hits stay on the caller's runtime, which is thus never busy.
//!
//! While view hits are frequent, large work starts on threads that run only when no other thread wants a core. A thread
//! cannot get its priority back without privileges, so there are two sets of them.

use std::pin::pin;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use datafusion::common::runtime::SpawnedTask;
use hydrofoil_conf::{Config, Error, Result};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use tokio::task::JoinHandle;

/// Planning and evaluation recurse over a statement's expressions.
const STACK_BYTES: usize = 16 << 20;
/// Rarer hits need no help, as the system favours a thread that mostly sleeps.
const FREQUENT_HITS: u64 = 1000;
const FREQUENT_WITHIN: Duration = Duration::from_secs(60);

static PROMPT: LazyLock<Runtime> = LazyLock::new(|| runtime("compute", || ()));
static YIELDING: LazyLock<Runtime> = LazyLock::new(|| runtime("compute-idle", take_lowest_priority));

pub struct Threads {
    may_yield: bool,
    hits: AtomicU64,
    /// When `hits` reached its last two multiples of `FREQUENT_HITS`, the earlier first.
    marks: Mutex<[Option<Instant>; 2]>,
}

impl Threads {
    pub(super) fn new(config: &Config) -> Self {
        Self { may_yield: config.prioritize_view_hits, hits: 0.into(), marks: Mutex::default() }
    }

    pub(crate) fn prompt() -> &'static Handle {
        PROMPT.handle()
    }

    /// For a short piece of planning that can run beside others. Dropping the future stops it.
    pub(crate) async fn in_parallel<T: Send + 'static>(
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        within(Self::prompt(), || SpawnedTask::spawn(work)).join_unwind().await.map_err(Error::internal)?
    }

    pub(crate) fn note_hit(&self) {
        if self.hits.fetch_add(1, Relaxed).is_multiple_of(FREQUENT_HITS) {
            let mut marks = self.marks.lock();
            *marks = [marks[1], Some(Instant::now())];
        }
    }

    pub(super) fn for_large_work(&self) -> &'static Handle {
        if self.should_yield() { YIELDING.handle() } else { PROMPT.handle() }
    }

    /// For large work that neither waits nor can be cancelled.
    pub fn spawn_blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
        if !self.should_yield() {
            return tokio::task::spawn_blocking(work);
        }
        tokio::task::spawn_blocking(|| {
            let yielding = std::thread::spawn(|| {
                take_lowest_priority();
                work()
            });
            yielding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn should_yield(&self) -> bool {
        self.may_yield && self.marks.lock()[0].is_some_and(|mark| mark.elapsed() < FREQUENT_WITHIN)
    }
}

/// For work that borrows, and may compute for long between its waits. The runtime's other tasks move to another thread
/// meanwhile.
pub async fn aside<T>(work: impl Future<Output = T>) -> T {
    if Handle::current().runtime_flavor() != RuntimeFlavor::MultiThread {
        return work.await;
    }
    let mut work = pin!(work);
    std::future::poll_fn(|context| tokio::task::block_in_place(|| work.as_mut().poll(context))).await
}

/// The tasks that `work` starts go to `threads`.
pub(super) fn within<T>(threads: &Handle, work: impl FnOnce() -> T) -> T {
    let _entered = threads.enter();
    work()
}

fn runtime(name: &str, on_start: fn()) -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.enable_all().thread_name(name).thread_stack_size(STACK_BYTES).on_thread_start(on_start);
    builder.build().expect("the system starts a thread for each core")
}

/// Where the system refuses, the thread works as any other.
#[allow(unsafe_code)]
fn take_lowest_priority() {
    // SAFETY: the parameters are plain numbers, and outlive the call.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_IDLE, &std::mem::zeroed());
    }
}
