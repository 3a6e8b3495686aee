//! pthread read-write locks, which a fiber may hold while it is parked.
//!
//! A lock does not say who reads under it, so any holder may be a sibling, which cannot run while the client is blocked. So
//! on a client that has redirected, a fiber blocks only for a `GRACE`. After that it parks between tries. A sibling's unlock
//! wakes it, and another thread's is found by looking.

use std::cell::Cell;
use std::ffi::c_int;
use std::iter;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use libc::{EBUSY, EDEADLK, ETIMEDOUT, pthread_rwlock_t, timespec};
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};

use super::Limit;
use super::context::{attached, attached_fiber, keeping_errno};
use super::limit::wall_time_in;
use crate::abi::Hooks;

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

/// Takes a lock within a limit. libc judges a time that is not valid.
pub unsafe fn lock(lock: *mut pthread_rwlock_t, way: Way, limit: Option<Limit>) -> Option<c_int> {
    let (hooks, limit) = (attached_fiber()?, limit?);
    // A fiber that unlocks and locks again in a loop must not pass the waiters for ever.
    if wake_waiters(hooks, lock) {
        keeping_errno(|| (hooks.fibers.yield_now)());
    }
    let outcome = match (way.try_lock)(lock) {
        EBUSY => keeping_errno(|| wait(hooks, lock, way, limit)),
        outcome => outcome,
    };
    Some(if way.writes { note_writer(lock, outcome) } else { outcome })
}

#[cold]
unsafe fn wait(hooks: &Hooks, lock: *mut pthread_rwlock_t, way: Way, limit: Limit) -> c_int {
    let RwLock { writer, writing_fiber, .. } = &*lock.cast();
    match (way.timed)(lock, &wall_time_in(GRACE.min(limit.left()))) {
        // libc takes the thread for the writer.
        EDEADLK if writing_fiber.load(Relaxed) != identity(hooks, writer.load(Relaxed)) => {}
        ETIMEDOUT => {}
        outcome => return outcome,
    }
    let waiter = Waiter { lock, fiber: (hooks.fibers.current)() as u32, next: Cell::new(None) };
    links().last().inspect(|end| end.set(Some(NonNull::from(&waiter))));
    let (mut outcome, mut interval) = (EBUSY, GRACE);
    while let Some(until) = limit.next_look().filter(|_| outcome == EBUSY) {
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
    if outcome == EBUSY { ETIMEDOUT } else { outcome }
}

fn identity(hooks: &Hooks, thread: i32) -> u64 {
    (thread as u64) << 32 | u64::from((hooks.fibers.current)() as u32)
}

/// Follows libc's attempt to take a lock to write, and returns its outcome.
pub unsafe fn note_writer(lock: *mut pthread_rwlock_t, outcome: c_int) -> c_int {
    if let Some(hooks) = attached().filter(|_| outcome == 0) {
        let RwLock { writer, writing_fiber, .. } = &*lock.cast();
        writing_fiber.store(identity(hooks, writer.load(Relaxed)), Relaxed);
    }
    outcome
}

/// Comes before `pthread_rwlock_unlock`, which is always libc's to make.
pub unsafe fn before_unlock(lock: *mut pthread_rwlock_t) -> Option<c_int> {
    wake_waiters(attached_fiber()?, lock);
    None
}

/// Wakes the siblings that wait for a lock, oldest first. Returns whether there are any.
unsafe fn wake_waiters(hooks: &Hooks, lock: *mut pthread_rwlock_t) -> bool {
    waiters(lock).fold(false, |_, waiter| {
        (hooks.fibers.wake_sibling)(waiter.fiber);
        true
    })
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
