//! pthread mutexes, which a fiber may hold while it is parked.

use std::ffi::c_int;

use libc::pthread_mutex_t;
use tollfree_stream::host::MutexStep;

use super::attached;

/// `pthread_mutex_lock` or `pthread_mutex_trylock`, as `step` says.
pub unsafe fn lock(step: MutexStep, mutex: *mut pthread_mutex_t, libc: impl FnOnce() -> c_int) -> Option<c_int> {
    let hooks = attached()?;
    if !(hooks.mutex)(step, mutex) {
        return Some(libc::EBUSY);
    }
    let outcome = libc();
    if matches!(outcome, 0 | libc::EOWNERDEAD) {
        (hooks.mutex)(MutexStep::Locked, mutex);
    }
    Some(outcome)
}

/// Comes before `pthread_mutex_unlock`, which is always libc's to make.
pub unsafe fn before_unlock(mutex: *mut pthread_mutex_t) -> Option<c_int> {
    (attached()?.mutex)(MutexStep::Unlock, mutex);
    None
}
