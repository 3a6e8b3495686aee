//! pthread read-write locks, which a fiber may hold while it is parked.
//!
//! A lock does not say who reads under it. So while this thread holds any, the holder may be a sibling, which cannot run while
//! the client is blocked. Then, or if it has redirected locks, a fiber blocks only for a `GRACE`. After that it parks between
//! tries. A sibling's unlock wakes it, and another thread's is found by looking.

use std::cell::Cell;
use std::ffi::c_int;
use std::iter;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use libc::{EBUSY, EDEADLK, ETIMEDOUT, pthread_rwlock_t, timespec};
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};

use super::Limit;
use super::context::{attached, attached_fiber, context, hooks_for, keeping_errno, parks_for};
use super::limit::wall_time_in;
use crate::abi::{Hooks, sets};

/// Most locks are held for less than this.
const GRACE: Nanos = 100 * MICRO;
const LONGEST_INTERVAL: Nanos = 2 * MILLI;

/// glibc's `pthread_rwlock_t` since 2.25. Relaxed: only values that this thread has stored are acted on.
#[repr(C)]
struct RwLock {
    _words: [AtomicI32; 6],
    writer: AtomicI32,
    _flags: [AtomicI32; 3],
    /// Padding, to libc. The last fiber that took it to write leaves its thread and its own number here.
    writing_fiber: AtomicU64,
}

/// A fiber that is waiting for a lock. It lies on that fiber's stack, in its thread's list.
struct Waiter {
    lock: *mut pthread_rwlock_t,
    fiber: u32,
    /// Whether a sibling may have held the lock when it last parked.
    is_behind_sibling: Cell<bool>,
    next: Cell<Option<NonNull<Waiter>>>,
}

// SAFETY: `None` is all zeros where it takes a pointer's place, and a cell cannot be lent to another thread.
tollfree_sys::thread_block! {
    unsafe "tollfree_rwlock_waiters": fn first_waiter() -> Cell<Option<NonNull<Waiter>>>
}

/// libc's functions for one way to take a lock.
#[derive(Clone, Copy)]
pub struct Way {
    /// Whether it is to write.
    pub writes: bool,
    /// The form that does not wait.
    pub try_lock: unsafe fn(*mut pthread_rwlock_t) -> c_int,
    /// The form with a time limit.
    pub timed: unsafe fn(*mut pthread_rwlock_t, *const timespec) -> c_int,
}

/// Takes a lock within a limit. `libc` is the program's own call, which also judges a time that is not valid.
pub unsafe fn lock(
    lock: *mut pthread_rwlock_t,
    way: Way,
    limit: Option<Limit>,
    libc: impl FnOnce() -> c_int,
) -> Option<c_int> {
    note_attempt(lock, way, lock_on_fiber(lock, way, limit).unwrap_or_else(libc))
}

unsafe fn lock_on_fiber(lock: *mut pthread_rwlock_t, way: Way, limit: Option<Limit>) -> Option<c_int> {
    let (hooks, limit) = (attached_fiber()?, limit?);
    // A fiber that unlocks and locks again in a loop must not pass the waiters for ever.
    if waiters(lock).any(|waiter| waiter.is_behind_sibling.get() || hooks_for(sets::LOCKS).is_some()) {
        wake_waiters(hooks, lock);
        keeping_errno(|| (hooks.fibers.yield_now)());
    }
    match (way.try_lock)(lock) {
        EBUSY => keeping_errno(|| wait(hooks, lock, way, limit)),
        outcome => Some(outcome),
    }
}

/// `None` if the wait is libc's after all.
#[cold]
unsafe fn wait(hooks: &Hooks, lock: *mut pthread_rwlock_t, way: Way, limit: Limit) -> Option<c_int> {
    let RwLock { writer, writing_fiber, .. } = &*lock.cast();
    match (way.timed)(lock, &wall_time_in(GRACE.min(limit.left()))) {
        // libc takes the thread for the writer.
        EDEADLK if writing_fiber.load(Relaxed) != identity(hooks, writer.load(Relaxed)) => {}
        ETIMEDOUT if parks_for(lock.cast(), &context().rwlocks) => {}
        ETIMEDOUT => return None,
        outcome => return Some(outcome),
    }
    let fiber = (hooks.fibers.current)() as u32;
    let waiter = Waiter { lock, fiber, is_behind_sibling: Cell::new(false), next: Cell::new(None) };
    links().last().inspect(|end| end.set(Some(NonNull::from(&waiter))));
    let (mut outcome, mut interval) = (EBUSY, GRACE);
    while let Some(until) = limit.next_look().filter(|_| outcome == EBUSY) {
        waiter.is_behind_sibling.set(context().rwlocks.get() > 0);
        (hooks.fibers.park)(until.min(clock::now() + interval));
        interval = (2 * interval).min(LONGEST_INTERVAL);
        outcome = (way.try_lock)(lock);
        // Other threads could keep it taken at each try, and hand it over only to one that waits in libc.
        if outcome == EBUSY && interval == LONGEST_INTERVAL && is_first(&waiter) {
            let waited = (way.timed)(lock, &wall_time_in(GRACE));
            outcome = if matches!(waited, ETIMEDOUT | EDEADLK) { EBUSY } else { waited };
        }
    }
    links().find(|link| link.get() == Some(NonNull::from(&waiter))).inspect(|link| link.set(waiter.next.get()));
    Some(if outcome == EBUSY { ETIMEDOUT } else { outcome })
}

fn identity(hooks: &Hooks, thread: i32) -> u64 {
    (thread as u64) << 32 | u64::from((hooks.fibers.current)() as u32)
}

/// Follows an attempt to take a lock, and returns its outcome.
pub unsafe fn note_attempt(lock: *mut pthread_rwlock_t, way: Way, outcome: c_int) -> Option<c_int> {
    context().rwlocks.set(context().rwlocks.get().saturating_add((outcome == 0).into()));
    if let Some(hooks) = attached().filter(|_| way.writes && outcome == 0) {
        let RwLock { writer, writing_fiber, .. } = &*lock.cast();
        writing_fiber.store(identity(hooks, writer.load(Relaxed)), Relaxed);
    }
    Some(outcome)
}

/// Comes before `pthread_rwlock_unlock`, which is always libc's to make.
pub unsafe fn before_unlock(lock: *mut pthread_rwlock_t) -> Option<c_int> {
    context().rwlocks.set(context().rwlocks.get().saturating_sub(1));
    wake_waiters(attached_fiber()?, lock);
    None
}

/// Wakes the siblings that wait for a lock, oldest first.
unsafe fn wake_waiters(hooks: &Hooks, lock: *mut pthread_rwlock_t) {
    waiters(lock).for_each(|waiter| (hooks.fibers.wake_sibling)(waiter.fiber));
}

unsafe fn is_first(waiter: &Waiter) -> bool {
    waiters(waiter.lock).next().is_some_and(|first| ptr::eq(first, waiter))
}

/// Neither this nor [`links`] may be kept across a park.
unsafe fn waiters<'a>(lock: *mut pthread_rwlock_t) -> impl Iterator<Item = &'a Waiter> {
    links().filter_map(|link| Some(link.get()?.as_ref())).filter(move |waiter| waiter.lock == lock)
}

unsafe fn links<'a>() -> impl Iterator<Item = &'a Cell<Option<NonNull<Waiter>>>> {
    iter::successors(Some(first_waiter()), |link| Some(&link.get()?.as_ref().next))
}

const _: () = assert!(std::mem::offset_of!(RwLock, writing_fiber) == 40);
