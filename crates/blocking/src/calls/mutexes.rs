//! pthread mutexes, which a fiber may hold while it is parked.
//!
//! The runtime's hook keeps siblings apart. A mutex that another thread holds is libc's to wait for, unless the fiber has
//! redirected locks. Then it blocks only for a `GRACE`, and parks on the mutex's futex after that.
//!
//! A fiber must never park inside an allocator, whose caches its siblings share. So those waits are left to libc: for a
//! mutex in the library that defines `malloc`, and for one on which the caller has been spinning, as jemalloc does.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};

use libc::{clockid_t, pthread_mutex_t, timespec};
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};

use super::Limit;
use super::context::{
    AT_ONCE, attached, context, counted_in, hooks_for, is_allocators, keeping_errno, ready, shielded,
};
use super::limit::wall_time_in;
use crate::abi::{Hooks, MutexStep, sets};

/// Most mutexes are held for less than this.
const GRACE: Nanos = 100 * MICRO;
/// This many failed tries in a row are a spin.
const SPIN: u8 = 2;
/// A mutex that is robust, or that has a priority protocol, is no plain futex. It is tried this often.
const POLL_INTERVAL: Nanos = MILLI;

/// The start of glibc's `pthread_mutex_t`. Relaxed: libc's own calls order what the mutex guards.
#[repr(C)]
struct Mutex {
    /// 0 if it is free, 1 if it is taken, and 2 if it may have waiters too.
    word: AtomicU32,
    _holder: [AtomicI32; 3],
    kind: AtomicI32,
}

const SPECIAL_KINDS: c_int = 16 | 32 | 64;
const SHARED: c_int = 128;

/// libc's `pthread_mutex_timedlock`.
pub type TimedLock = unsafe extern "C-unwind" fn(*mut pthread_mutex_t, *const timespec) -> c_int;

/// `pthread_mutex_trylock`.
pub unsafe fn try_lock(mutex: *mut pthread_mutex_t, libc: impl FnOnce() -> c_int) -> Option<c_int> {
    let hooks = attached()?;
    let outcome = if (hooks.mutex)(MutexStep::TryLock, mutex, 0) { take(hooks, mutex, libc) } else { libc::EBUSY };
    context().failed_tries.set(if outcome == libc::EBUSY {
        (mutex.addr(), failed_tries(mutex).saturating_add(1))
    } else {
        (0, 0)
    });
    Some(outcome)
}

fn failed_tries(mutex: *mut pthread_mutex_t) -> u8 {
    Some(context().failed_tries.take()).filter(|tries| tries.0 == mutex.addr()).map_or(0, |tries| tries.1)
}

/// `pthread_mutex_lock`.
pub unsafe fn lock(mutex: *mut pthread_mutex_t, timed: TimedLock, libc: impl FnOnce() -> c_int) -> Option<c_int> {
    Some(lock_within(attached()?, mutex, Limit::NONE, timed, libc))
}

/// `pthread_mutex_clocklock`. libc judges a time that is not valid, unless a sibling holds the mutex.
pub unsafe fn lock_until(
    mutex: *mut pthread_mutex_t,
    (clock, time): (clockid_t, *const timespec),
    timed: TimedLock,
    libc: impl FnOnce() -> c_int,
) -> Option<c_int> {
    let hooks = attached()?;
    Some(match Limit::at(clock, time) {
        Some(limit) => lock_within(hooks, mutex, limit, timed, libc),
        None if (hooks.mutex)(MutexStep::Lock, mutex, 0) => take(hooks, mutex, libc),
        None => libc::ETIMEDOUT,
    })
}

#[inline]
unsafe fn lock_within(
    hooks: &Hooks,
    mutex: *mut pthread_mutex_t,
    limit: Limit,
    timed: TimedLock,
    libc: impl FnOnce() -> c_int,
) -> c_int {
    let may_park = failed_tries(mutex) < SPIN && hooks_for(sets::LOCKS).is_some();
    if !(hooks.mutex)(MutexStep::Lock, mutex, limit.left()) {
        return libc::ETIMEDOUT;
    }
    if may_park {
        let outcome = take(hooks, mutex, || timed(mutex, &AT_ONCE));
        let parked = || keeping_errno(|| wait_for_other_thread(hooks, mutex, limit, timed));
        if let Some(outcome) = Some(outcome).filter(|&outcome| outcome != libc::ETIMEDOUT).or_else(parked) {
            return outcome;
        }
    }
    // The kernel may give a parked sibling the one wake-up, and that sibling cannot run while the thread is blocked.
    while context().on_futexes.get() > 0 && limit.left() > 0 {
        match block_for(POLL_INTERVAL.min(limit.left()), hooks, mutex, timed) {
            libc::ETIMEDOUT => {}
            outcome => return outcome,
        }
    }
    take(hooks, mutex, libc)
}

unsafe fn block_for(time: Nanos, hooks: &Hooks, mutex: *mut pthread_mutex_t, timed: TimedLock) -> c_int {
    take(hooks, mutex, || timed(mutex, &wall_time_in(time)))
}

/// `None` if the wait is libc's after all.
#[cold]
unsafe fn wait_for_other_thread(
    hooks: &Hooks,
    mutex: *mut pthread_mutex_t,
    limit: Limit,
    timed: TimedLock,
) -> Option<c_int> {
    let mut outcome = block_for(GRACE.min(limit.left()), hooks, mutex, timed);
    if outcome == libc::ETIMEDOUT && is_allocators(mutex.cast()) {
        return None;
    }
    let Mutex { word, kind, .. } = &*mutex.cast();
    let (is_plain, is_shared) = (kind.load(Relaxed) & SPECIAL_KINDS == 0, kind.load(Relaxed) & SHARED != 0);
    // A timed lock that fails has set the word to 2, so the holder's unlock wakes a waiter.
    while let Some(until) = limit.next_look().filter(|_| outcome == libc::ETIMEDOUT) {
        shielded(hooks, || match is_plain {
            true => _ = counted_in(&context().on_futexes, || (hooks.futex)(word, 2, is_shared, until)),
            false => _ = ready(hooks, &[], until.min(clock::now() + POLL_INTERVAL)),
        });
        // A sibling may have taken it meanwhile, and libc would let the caller in beside that one.
        let is_ours = (hooks.mutex)(MutexStep::Lock, mutex, limit.left());
        outcome = if is_ours { take(hooks, mutex, || timed(mutex, &AT_ONCE)) } else { libc::ETIMEDOUT };
        if is_plain {
            // This may have used the wake-up that stood for other waiters too.
            let _ = word.compare_exchange(1, 2, Relaxed, Relaxed);
        }
    }
    Some(outcome)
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
