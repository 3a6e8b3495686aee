//! Trying tollfree under the seccomp filters that the launcher was started with.

#![allow(unsafe_code)] // It runs code in a child that was forked without libc.

use std::panic;

use tollfree_startup::seccomp::{self, Filters};

use crate::delivery;

/// Whether the filters spare both the library and the work of finding a place for it. If they are unknown there is
/// nothing to try, and the library will stay in the kernel by itself.
///
/// # Safety
///
/// The process must have only one thread.
pub unsafe fn allows_tollfree(filters: Filters) -> bool {
    // SAFETY: the caller answers for the threads, and a panic is caught.
    let can_deliver = || unsafe { seccomp::survives(|| _ = panic::catch_unwind(delivery::library)) };
    matches!(filters, Filters::Count(0) | Filters::Unknown) || (filters.allow_library(None) && can_deliver())
}

/// Whether filters that [allow tollfree](allows_tollfree) spare a tracer too.
pub fn allows_tracer(filters: Filters) -> bool {
    filters == Filters::Count(0) || (filters != Filters::Unknown && seccomp::survives_tracing())
}
