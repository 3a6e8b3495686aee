//! POSIX semaphores. A fiber counts itself among the waiters as libc would, and waits on the futex in its client's batch.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU64};

use libc::sem_t;
use tollfree_sys::Errno;
use tollfree_sys::errno::finish_int;

use super::Limit;
use super::context::{context, counted, counted_in, hooks_for_locks};

/// glibc's `sem_t` since 2.21. Processes share semaphores, so the layout cannot change.
#[repr(C)]
struct Semaphore {
    /// The value, which is also the futex, and above it the number of waiters. SeqCst: pairs with `sem_post`'s
    /// compare-and-swap, which either sees a waiter or has changed the value first.
    counts: AtomicU64,
    is_shared: AtomicI32,
}

const ONE_WAITER: u64 = 1 << 32;

/// `sem_wait` and its timed forms.
pub unsafe fn wait(semaphore: *mut sem_t, limit: Option<Limit>) -> Option<c_int> {
    let (hooks, limit) = (hooks_for_locks()?, limit?);
    let (Semaphore { counts, is_shared }, mut waited) = (&*semaphore.cast(), Ok(0));
    // Each wait is followed by a try, so a wake-up is never lost with a waiter that gives up.
    while counted(|| libc::sem_trywait(semaphore)).is_err() {
        let until = match waited.and(limit.next_look().ok_or(Errno::TIMEDOUT)) {
            Ok(until) => until,
            Err(error) => return Some(finish_int(Err(error))),
        };
        counts.fetch_add(ONE_WAITER, SeqCst);
        let wait = || (hooks.futex)(counts.as_ptr().cast(), 0, is_shared.load(Relaxed) != 0, until);
        waited = tollfree_sys::decode(counted_in(&context().on_futexes, wait));
        counts.fetch_sub(ONE_WAITER, SeqCst);
    }
    Some(0)
}
