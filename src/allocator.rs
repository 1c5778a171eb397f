//! The allocator, and when it gives freed memory back to the system.
//!
//! The kernel zeroes every page that it hands out, which can take half of a query's time. So freed pages are kept for
//! the next query.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_long};
use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay`, for which the bindings have no name.
const PURGE_DELAY_OPTION: c_int = 15;
const KEEP_FREED_PAGES: Duration = Duration::from_secs(30);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

// SAFETY: these are the declarations of mimalloc.h. They take no pointers, and any thread may call them.
unsafe extern "C" {
    safe fn mi_option_set_default(option: c_int, value: c_long);
    safe fn mi_collect(force: bool);
}

/// `MIMALLOC_PURGE_DELAY` in the environment wins over the delay that this sets.
pub fn start() {
    mi_option_set_default(PURGE_DELAY_OPTION, KEEP_FREED_PAGES.as_millis() as c_long);
    // The allocator looks at the clock only when it is called, which an idle server never does.
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(CHECK_INTERVAL);
            mi_collect(false);
        }
    });
}
