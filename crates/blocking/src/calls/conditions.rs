//! pthread condition variables.
//!
//! libc's algorithm changes between releases, so a fiber stays out of it. It joins a list here, and each signal and
//! broadcast, on any thread, looks at that list before it goes on to libc. A signal may so wake both a fiber and a
//! thread, which POSIX allows.
//!
//! Allocators signal too. So the lists run through the waiters' own stacks, and nothing allocates under their locks.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, MutexGuard, Once};
use std::{iter, mem, ptr};

use libc::{clockid_t, pthread_cond_t, pthread_condattr_t, pthread_mutex_t};
use tollfree_fiber::{Waker, lock};
use tollfree_sys::clock::{self, MILLI, Nanos};

use super::Limit;
use super::context::{hooks_for_locks, keeping_errno};

/// Another process's signal does not come here. So a wait on a shared variable returns this often, and its caller looks.
const SHARED_POLL_INTERVAL: Nanos = 2 * MILLI;

/// Its fields are used only under its list's lock.
struct Waiter {
    variable: *const pthread_cond_t,
    /// `None` once it has left the list.
    waker: Cell<Option<Waker>>,
    next: Cell<*const Waiter>,
}

/// The oldest waiter is first. Each is taken out before its wait returns.
struct List {
    first: Cell<*const Waiter>,
    last: Cell<*const Waiter>,
}

// SAFETY: a list's waiters are used only under its lock, and a waker is `Send`.
unsafe impl Send for List {}

static LISTS: [Mutex<List>; 61] = [const { List::empty() }; 61];
/// Relaxed: a waiter is counted before it unlocks its mutex, and a signal that must reach it follows that.
static WAITERS: AtomicUsize = AtomicUsize::new(0);

fn list_of(variable: *const pthread_cond_t) -> MutexGuard<'static, List> {
    lock(&LISTS[variable.addr() % LISTS.len()])
}

/// A forked child has none of the waiters, and may have found a list locked.
unsafe extern "C" fn forget_waiters() {
    LISTS.iter().for_each(|list| ptr::from_ref(list).cast_mut().write(List::empty()));
    WAITERS.store(0, Relaxed);
}

impl List {
    const fn empty() -> Mutex<Self> {
        Mutex::new(Self { first: Cell::new(ptr::null()), last: Cell::new(ptr::null()) })
    }

    unsafe fn push(&self, waiter: &Waiter) {
        self.last.replace(waiter).as_ref().map_or(&self.first, |last| &last.next).set(waiter);
        WAITERS.fetch_add(1, Relaxed);
    }

    unsafe fn iter(&self) -> impl Iterator<Item = &Waiter> {
        iter::successors(self.first.get().as_ref(), |waiter| waiter.next.get().as_ref())
    }

    /// Takes out the first waiter that is wanted.
    unsafe fn remove(&self, is_wanted: impl Fn(&Waiter) -> bool) -> Option<Waker> {
        let before = self.iter().take_while(|waiter| !is_wanted(waiter)).last();
        let link = before.map_or(&self.first, |before| &before.next);
        let found = link.get().as_ref()?;
        link.set(found.next.get());
        if ptr::eq(found, self.last.get()) {
            self.last.set(before.map_or(ptr::null(), ptr::from_ref));
        }
        WAITERS.fetch_sub(1, Relaxed);
        found.waker.take()
    }
}

/// Whether any fiber of the process waits on a condition variable.
#[inline(always)]
pub fn has_waiters() -> bool {
    WAITERS.load(Relaxed) != 0
}

/// Wakes one of the fibers that wait on a variable, or all of them.
#[cold]
pub unsafe fn wake_redirected(variable: *const pthread_cond_t, wakes_all: bool) {
    let is_wanted = |waiter: &Waiter| waiter.variable == variable;
    let count = if wakes_all { list_of(variable).iter().filter(|waiter| is_wanted(waiter)).count() } else { 1 };
    keeping_errno(|| (0..count).map_while(|_| list_of(variable).remove(is_wanted)).for_each(Waker::wake));
}

/// `pthread_cond_wait` and its timed forms. Like `pthread_mutex_lock`, it is deaf to cancellation.
pub unsafe fn wait(
    variable: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    limit: impl FnOnce() -> Option<Limit>,
) -> Option<c_int> {
    let (fibers, limit) = (hooks_for_locks()?.fibers, limit()?);
    static FORK_HANDLER: Once = Once::new();
    FORK_HANDLER.call_once(|| _ = libc::pthread_atfork(None, None, Some(forget_waiters)));
    let gives_up = if ATTRIBUTES.1.is_set(variable) { clock::now() + SHARED_POLL_INTERVAL } else { clock::NEVER };
    let waiter = Waiter { variable, waker: Cell::new(Some(Waker::on_fiber_of(fibers))), next: Cell::new(ptr::null()) };
    let is_listed = || {
        let (_list, waker) = (list_of(variable), waiter.waker.take());
        let is_listed = waker.is_some();
        waiter.waker.set(waker);
        is_listed
    };
    Some(keeping_errno(|| {
        list_of(variable).push(&waiter);
        let unlocked = libc::pthread_mutex_unlock(mutex);
        while let Some(until) = limit.next_look().filter(|_| unlocked == 0 && is_listed() && clock::now() < gives_up) {
            (fibers.park)(until.min(gives_up));
        }
        let unused = if is_listed() { list_of(variable).remove(|other| ptr::eq(other, &waiter)) } else { None };
        let is_late = unused.is_some() && limit.left() == 0;
        match if unlocked == 0 { libc::pthread_mutex_lock(mutex) } else { unlocked } {
            0 if is_late => libc::ETIMEDOUT,
            outcome => outcome,
        }
    }))
}

/// The clock that a variable's time limits are on.
pub unsafe fn clock_of(variable: *const pthread_cond_t) -> clockid_t {
    if ATTRIBUTES.0.is_set(variable) { libc::CLOCK_MONOTONIC } else { libc::CLOCK_REALTIME }
}

const WORDS: usize = size_of::<pthread_cond_t>() / 4;

/// The bits that an attribute sets in a variable. libc has no call that reads them, and has moved them before.
struct Attribute([u32; WORDS]);

/// The monotonic clock, and sharing between processes.
static ATTRIBUTES: LazyLock<(Attribute, Attribute)> = LazyLock::new(|| {
    // SAFETY: each call gets attributes that have been initialised.
    unsafe {
        let monotonic = Attribute::probe(|all| libc::pthread_condattr_setclock(all, libc::CLOCK_MONOTONIC));
        (monotonic, Attribute::probe(|all| libc::pthread_condattr_setpshared(all, libc::PTHREAD_PROCESS_SHARED)))
    }
});

impl Attribute {
    /// A variable without attributes is all zeroes, as its static initialiser is.
    unsafe fn probe(set: impl FnOnce(*mut pthread_condattr_t) -> c_int) -> Self {
        let (mut attributes, mut variable) = (mem::zeroed(), libc::PTHREAD_COND_INITIALIZER);
        libc::pthread_condattr_init(&mut attributes);
        set(&mut attributes);
        libc::pthread_cond_init(&mut variable, &attributes);
        Self(mem::transmute::<pthread_cond_t, [u32; WORDS]>(variable))
    }

    /// Relaxed: these bits never change.
    unsafe fn is_set(&self, variable: *const pthread_cond_t) -> bool {
        let words = &*variable.cast::<[std::sync::atomic::AtomicU32; WORDS]>();
        words.iter().zip(self.0).any(|(word, bits)| word.load(Relaxed) & bits != 0)
    }
}
