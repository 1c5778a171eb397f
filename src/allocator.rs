//! The allocator, and when it gives freed memory back to the system.
//!
//! The kernel zeroes every page that it hands out, which can take half of a query's time. So freed pages are kept for
//! the next query, for as long as the process stays near its memory budget.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_long};
use std::sync::Weak;
use std::time::Duration;

use hydrofoil_session::MemoryBudget;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay`, for which the bindings have no name.
const PURGE_DELAY_OPTION: c_int = 15;
const KEEP_FREED_PAGES: Duration = Duration::from_secs(30);
/// Of the budget. A full cache alone must not set off purges.
const PURGE_ABOVE_PERCENT: u64 = 108;
/// About as fast as a process can take pages.
const GROWTH_BYTES_PER_MILLISECOND: u64 = 8 << 20;

// SAFETY: these are the declarations of mimalloc.h. They take no pointers, and any thread may call them.
unsafe extern "C" {
    safe fn mi_option_set_default(option: c_int, value: c_long);
    safe fn mi_collect(force: bool);
}

/// The allocator touches a few blocks of every size on every thread, and with huge pages the kernel would zero 2 MiB for
/// each: over 100 MiB for a small query. So huge pages are off until the process is large.
#[cfg(target_os = "linux")]
pub fn start_on_small_pages() {
    const LARGE_BYTES: u64 = 320 << 20;
    const SMALL_PAGE_BYTES_PER_MILLISECOND: u64 = 2 << 20;
    // SAFETY: these two options take only numbers.
    let control = |option, value: c_long| unsafe { libc::prctl(option, value, 0 as c_long, 0 as c_long, 0 as c_long) };
    if control(libc::PR_GET_THP_DISABLE, 0) == 0 && control(libc::PR_SET_THP_DISABLE, 1) == 0 {
        std::thread::spawn(move || {
            let mut system = System::new();
            while let room_bytes @ 1.. = LARGE_BYTES.saturating_sub(resident_bytes(&mut system)) {
                std::thread::sleep(Duration::from_millis((room_bytes / SMALL_PAGE_BYTES_PER_MILLISECOND).max(20)));
            }
            control(libc::PR_SET_THP_DISABLE, 0);
        });
    }
}

/// Watches the process until `budget` is dropped. `MIMALLOC_PURGE_DELAY` in the environment wins over our delay.
pub fn keep_within(budget: Weak<MemoryBudget>) {
    mi_option_set_default(PURGE_DELAY_OPTION, KEEP_FREED_PAGES.as_millis() as c_long);
    std::thread::spawn(move || {
        let mut system = System::new();
        while let Some(room_bytes) = budget.upgrade().map(|budget| purge(&budget, &mut system)) {
            std::thread::sleep(Duration::from_millis((room_bytes / GROWTH_BYTES_PER_MILLISECOND).clamp(10, 1000)));
        }
    });
}

/// Returns by how much the process may still grow.
fn purge(budget: &MemoryBudget, system: &mut System) -> u64 {
    let most_bytes = (budget.limit_bytes() / 100).saturating_mul(PURGE_ABOVE_PERCENT);
    let is_over = resident_bytes(system) > most_bytes;
    // Unforced, it purges what has been free for long. The allocator does that itself, but never in an idle server.
    mi_collect(is_over);
    let bytes = resident_bytes(system);
    budget.note_resident_size(bytes, is_over);
    most_bytes.saturating_sub(bytes)
}

fn resident_bytes(system: &mut System) -> u64 {
    let (own, memory) =
        (Pid::from_u32(std::process::id()), ProcessRefreshKind::nothing().without_tasks().with_memory());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    system.process(own).map_or(0, |process| process.memory())
}
