//! Staying out of the way of seccomp filters, which may kill for a system call that the program itself never makes.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_observe::Reason;
use tollfree_process::{lifecycle, thread};
use tollfree_socket::settings::Settings;
use tollfree_startup::seccomp::Filters;
use tollfree_sys::Result;

use crate::traces::traces;

/// The process is under a filter that is not known to allow our calls. Relaxed: it orders nothing.
static CONFINED: AtomicBool = AtomicBool::new(false);
static AT_START: OnceLock<Filters> = OnceLock::new();

/// Whether the inherited filters let the library work. The constructor asks before it makes any call that the loader has
/// not just made.
pub fn admits_library(settings: &Settings<'_>) -> bool {
    // Another library's constructor may have installed a filter already.
    if CONFINED.load(Relaxed) {
        return false;
    }
    let filters = *AT_START.get_or_init(Filters::current);
    let is_allowed = filters.allow_library(settings.filters_at_launch);
    if !is_allowed && filters != Filters::Unknown {
        CONFINED.store(true, Relaxed);
    }
    is_allowed
}

/// Whether a new image with these settings would find that too.
pub fn would_admit_library(settings: &Settings<'_>) -> bool {
    match (Filters::current(), settings.filters_at_launch) {
        (Filters::Count(count), Some(tried)) => count <= tried,
        // It would make the same trial that this image has passed.
        (now, _) => now == Filters::Count(0) || (now != Filters::Unknown && AT_START.get() == Some(&now)),
    }
}

/// Whether no filter has come since the start by a way that the wrappers do not see. A process that has lost sight of
/// `/proc` meanwhile, as by `chroot`, goes by the wrappers alone.
pub fn is_unchanged() -> bool {
    let now = Filters::current();
    let is_unchanged = now == Filters::Unknown || AT_START.get() == Some(&now);
    CONFINED.fetch_or(!is_unchanged, Relaxed);
    is_unchanged
}

/// Whether a `prctl` with these arguments installs a filter.
pub fn is_filter(option: i32, mode: u64, filter: u64) -> bool {
    option == libc::PR_SET_SECCOMP && (filter != 0 || mode == libc::SECCOMP_MODE_STRICT.into())
}

/// Call this before the program installs a filter.
pub fn before_filter() -> Result<()> {
    let thread = thread::current();
    if thread.is_vfork_child() {
        traces().is_confined.set(true);
    } else {
        CONFINED.store(true, Relaxed);
    }
    lifecycle::stop(Reason::Sandboxed)
}

/// Whether the library must make no call of its own, here or in any later image.
pub fn is_confined() -> bool {
    let thread = thread::current();
    CONFINED.load(Relaxed) || (traces().is_confined.get() && thread.is_vfork_child())
}
