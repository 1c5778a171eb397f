//! Runs a loop with the widest vector instructions that the processor has, chosen at run time.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Compiles its body once for each instruction set. Only what is inlined into the body gains.
///
/// The body takes what it uses by value, so that its loop can keep that in registers.
#[macro_export]
macro_rules! vectorised {
    ($body:expr) => {
        $crate::simd::dispatch(
            #[inline(always)]
            move || $body,
        )
    };
}

static IS_ON: AtomicBool = AtomicBool::new(true);

/// For the whole process.
pub fn switch(is_on: bool) {
    IS_ON.store(is_on, Relaxed);
}

#[doc(hidden)]
#[inline(always)]
pub fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    if IS_ON.load(Relaxed) { widest(body) } else { baseline(body) }
}

#[multiversion::multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx512vbmi2+avx512vpopcntdq+bmi1+bmi2+lzcnt+popcnt",
    "x86_64+avx2+bmi1+bmi2+lzcnt+popcnt",
))]
fn widest<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[cold]
#[inline(never)]
fn baseline<R>(body: impl FnOnce() -> R) -> R {
    body()
}
