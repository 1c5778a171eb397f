//! Runs a loop with the widest vector instructions that the processor has, chosen at run time.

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

#[doc(hidden)]
#[multiversion::multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx512vbmi2+avx512vpopcntdq+bmi1+bmi2+lzcnt+popcnt",
    "x86_64+avx2+bmi1+bmi2+lzcnt+popcnt",
))]
pub fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    body()
}
