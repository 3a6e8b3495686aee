//! pthread mutexes, which a fiber may hold while it is parked.

use std::ffi::c_int;

use crate::abi::{Hooks, MutexStep};
use libc::{clockid_t, pthread_mutex_t, timespec};

use super::context::{AT_ONCE, attached};
use tollfree_sys::clock::from_timespec;

/// `pthread_mutex_lock` or `pthread_mutex_trylock`, as `step` says.
pub unsafe fn lock(step: MutexStep, mutex: *mut pthread_mutex_t, libc: impl FnOnce() -> c_int) -> Option<c_int> {
    let hooks = attached()?;
    Some(if (hooks.mutex)(step, mutex, u64::MAX) { take(hooks, mutex, libc) } else { libc::EBUSY })
}

/// `pthread_mutex_clocklock`. libc judges a time that is not valid, unless a sibling holds the mutex.
pub unsafe fn lock_until(
    mutex: *mut pthread_mutex_t,
    clock: clockid_t,
    time: *const timespec,
    libc: impl FnOnce() -> c_int,
) -> Option<c_int> {
    let hooks = attached()?;
    let mut now = AT_ONCE;
    libc::clock_gettime(clock, &mut now);
    let timeout =
        time.as_ref().and_then(|time| Some(from_timespec(Some(time))?.saturating_sub(from_timespec(Some(&now))?)));
    let may_ask = (hooks.mutex)(MutexStep::Lock, mutex, timeout.unwrap_or(0));
    Some(if may_ask { take(hooks, mutex, libc) } else { libc::ETIMEDOUT })
}

unsafe fn take(hooks: &Hooks, mutex: *mut pthread_mutex_t, libc: impl FnOnce() -> c_int) -> c_int {
    let outcome = libc();
    if matches!(outcome, 0 | libc::EOWNERDEAD) {
        (hooks.mutex)(MutexStep::Locked, mutex, 0);
    }
    outcome
}

/// Comes before `pthread_mutex_unlock`, which is always libc's to make.
pub unsafe fn before_unlock(mutex: *mut pthread_mutex_t) -> Option<c_int> {
    (attached()?.mutex)(MutexStep::Unlock, mutex, 0);
    None
}
