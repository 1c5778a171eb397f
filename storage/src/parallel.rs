//! Blocking work on several threads at once.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use parking_lot::Mutex;

/// Decoding a nested value recurses.
const STACK_BYTES: usize = 8 << 20;

/// The cores that no caller has borrowed. So work that divides itself again starts threads only once some are idle.
static SPARE_CORES: LazyLock<AtomicIsize> =
    LazyLock::new(|| (std::thread::available_parallelism().map_or(0, |cores| cores.get() as isize - 1)).into());

/// The results are in the order of the items. After a failure no further item is started.
pub fn in_parallel<T: Send, R: Send, E: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let borrowed = |spare: isize| spare.min(items.len() as isize - 1).max(0);
    let spare = SPARE_CORES.fetch_update(Relaxed, Relaxed, |spare| Some(spare - borrowed(spare)));
    let helpers = borrowed(spare.unwrap_or_default());
    // Each thread but the last to finish frees a core.
    let owed = AtomicIsize::new(helpers);
    on_threads(helpers as usize, items, work, || {
        SPARE_CORES.fetch_add((owed.fetch_sub(1, Relaxed) > 0).into(), Relaxed);
    })
}

/// The caller's thread works too. Each calls `on_idle` when it finds no item left.
pub(crate) fn on_threads<T: Send, R: Send, E: Send>(
    helpers: usize,
    items: Vec<T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
    on_idle: impl Fn() + Sync,
) -> Result<Vec<R>, E> {
    let results = Mutex::new(Vec::with_capacity(items.len()));
    let pending = Mutex::new(items.into_iter().enumerate());
    let run = || {
        for (position, item) in std::iter::from_fn(|| pending.lock().next()) {
            let result = work(item).inspect_err(|_| pending.lock().by_ref().for_each(drop));
            results.lock().push((position, result));
        }
        on_idle();
    };
    std::thread::scope(|scope| {
        for _ in 0..helpers {
            if std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run).is_err() {
                on_idle();
            }
        }
        run();
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, result)| result).collect()
}
