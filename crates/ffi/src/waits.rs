//! What ends a C caller's wait, besides its cancellation and its deadline: its own time limit, and a signal.

use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{ECANCELED, EINTR, ETIMEDOUT};
use tollfree_fiber::{ending_on_signal, existing_local};

use crate::arguments::time_or_none;
use crate::failure::{Result, refuse};
use crate::outcome::status;

export!(tollfree_set_timeout);

tollfree::fiber_local!(static TIMEOUT: Cell<Option<Duration>> = Cell::new(None));
/// Whether anybody has set a time limit. Relaxed: a caller needs to see only its own store.
static HAS_TIMEOUTS: AtomicBool = AtomicBool::new(false);

extern "C" fn tollfree_set_timeout(nanoseconds: i64) -> c_int {
    status(|| {
        let limit = time_or_none(nanoseconds)?;
        HAS_TIMEOUTS.store(true, Relaxed);
        TIMEOUT.with(|timeout| timeout.set(limit));
        Ok(())
    })
}

/// Calls `task` without the caller's time limit, which holds again afterwards.
pub fn without_timeout<T>(task: impl FnOnce() -> T) -> T {
    let outer = existing_local(&TIMEOUT).and_then(|timeout| timeout.take());
    let outcome = task();
    existing_local(&TIMEOUT).inspect(|timeout| timeout.set(outer));
    outcome
}

/// The caller's time limit.
#[inline]
pub fn timeout() -> Option<Duration> {
    HAS_TIMEOUTS.load(Relaxed).then(|| existing_local(&TIMEOUT)?.get())?
}

/// Makes a call that may wait, which both of those end.
#[inline]
pub fn waiting<T>(call: impl FnOnce() -> io::Result<T>) -> Result<T> {
    until_signal(|| within_timeout(call))
}

#[inline]
pub fn within_timeout<T>(call: impl FnOnce() -> T) -> T {
    let call = || out_of_line(call);
    match timeout() {
        Some(limit) => tollfree::with_timeout(limit, call),
        None => call(),
    }
}

/// Keeps a call that can be reached in several ways from being compiled for each.
#[inline(never)]
fn out_of_line<T>(call: impl FnOnce() -> T) -> T {
    call()
}

#[inline]
pub fn until_signal<T>(call: impl FnOnce() -> io::Result<T>) -> Result<T> {
    let (outcome, was_signalled) = ending_on_signal(|| out_of_line(call));
    match outcome.map_err(crate::failure::Failure::from) {
        Err(failure) if was_signalled && matches!(failure.errno, ETIMEDOUT | ECANCELED) => {
            refuse(EINTR, "a signal has ended the wait")
        }
        outcome => outcome,
    }
}
