//! What each thread keeps for itself, and the critical sections in which it may hold locks.

use core::cell::{Cell, UnsafeCell};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, compiler_fence};

use tollfree_observe::trace::ThreadRing;
use tollfree_socket::{Signals, ThreadState};
use tollfree_sys::RawFd;
use tollfree_sys::clock::Nanos;
use tollfree_sys::signals::change_mask;

use crate::held::Held;
use crate::platform;

/// A thread's block. All zeros is a new one.
///
/// The atomics are shared only with the thread's own signal handlers, so they are relaxed, and compiler fences order them.
pub struct Thread {
    critical: AtomicBool,
    /// It has written to or closed something in the kernel since a wait last asked there.
    pub(crate) poll_is_stale: AtomicBool,
    /// The signals that arrived in this critical section, and are blocked until it ends.
    pub(crate) deferred: AtomicU64,
    /// Those of them that the kernel no longer has.
    pub(crate) held: Cell<Held>,
    /// How many handlers have run, how many of those lacked `SA_RESTART`, and the signal of the last.
    pub(crate) handled: AtomicU32,
    pub(crate) interrupting: AtomicU32,
    pub(crate) last_signal: AtomicI32,
    /// It has called `vfork`, so this may be the child.
    pub(crate) vforked: Cell<bool>,
    /// This is the child, whatever its pid.
    is_surely_vforked: Cell<bool>,
    /// Its `fork` has taken the locks.
    pub(crate) forking: Cell<bool>,
    /// The highest internal descriptor that it has tried to close since it, or its last child, began.
    pub(crate) highest_refused: Cell<RawFd>,
    /// For the front end: the program has asked for asynchronous cancellation.
    pub cancels_anywhere: Cell<bool>,
    /// For the front end: one of its fibers may park in a call. This is cleared while a signal handler runs.
    pub has_fibers: Cell<bool>,
    // The rest is used only in a critical section.
    pub(crate) trace_ring: Cell<ThreadRing>,
    /// A hash of the kernel descriptors in the last `poll`, and when the kernel last found them all idle.
    pub(crate) last_poll: Cell<(u64, Nanos)>,
    state: UnsafeCell<ThreadState>,
}

// SAFETY: zeros are valid in each field. The type is not `Sync`, and its atomics are never lent to another thread.
tollfree_sys::thread_block! {
    /// The calling thread's block.
    unsafe "tollfree_thread": pub fn current() -> Thread
}

/// Runs `body` with signal handlers held back. A handler therefore never finds its own thread holding a lock.
///
/// The body must not call a cancellation point.
#[inline(always)]
pub fn critical<T>(body: impl FnOnce() -> T) -> T {
    let (thread, is_nested) = (current(), current().is_critical());
    thread.enter();
    let result = body();
    if !is_nested {
        thread.leave();
    }
    result
}

/// Like [`critical`], if this thread [may use the table](Thread::may_use_table).
#[inline(always)]
pub(crate) fn try_critical<T>(body: impl FnOnce() -> Option<T>) -> Option<T> {
    if current().may_use_table() { critical(body) } else { None }
}

impl Thread {
    #[inline(always)]
    pub(crate) fn enter(&self) {
        self.critical.store(true, Relaxed);
        // SeqCst, here and in `leave`: they keep the section's accesses between the stores, for `signals::trampoline`.
        compiler_fence(SeqCst);
    }

    /// The handlers of signals that arrived during the section run now.
    #[inline(always)]
    pub(crate) fn leave(&self) {
        compiler_fence(SeqCst);
        self.critical.store(false, Relaxed);
        compiler_fence(SeqCst);
        if self.deferred.load(Relaxed) != 0 {
            self.release_signals();
        }
    }

    #[cold]
    #[inline(never)]
    fn release_signals(&self) {
        if Held::is_empty(&self.held) {
            change_mask(libc::SIG_UNBLOCK, self.deferred.swap(0, Relaxed));
        } else {
            let mask = change_mask(libc::SIG_BLOCK, u64::MAX) & !self.deferred.swap(0, Relaxed);
            change_mask(libc::SIG_SETMASK, self.deliver_held(mask));
        }
    }

    /// Whether it holds real-time signals whose handlers have yet to run.
    #[inline]
    pub fn holds_signals(&self) -> bool {
        !Held::is_empty(&self.held)
    }

    /// Runs those handlers. Every signal must be blocked, and `mask` is the program's own. Returns it as they have left it.
    pub fn deliver_held(&self, mask: u64) -> u64 {
        self.held.take().deliver(mask, |signal, restarts, handler| {
            self.count_handler(signal, restarts);
            self.run_handler(handler);
        })
    }

    /// Counts one of the program's signal handlers, for the wait that it may have interrupted.
    pub(crate) fn count_handler(&self, signal: i32, restarts: bool) {
        self.last_signal.store(signal, Relaxed);
        self.handled.fetch_add(1, Relaxed);
        self.interrupting.fetch_add((!restarts).into(), Relaxed);
    }

    /// Whether a handler needs [`run_handler`](Self::run_handler) around it.
    pub(crate) fn has_notes(&self) -> bool {
        self.has_fibers.get() || self.vforked.get()
    }

    pub(crate) fn run_handler(&self, handler: &mut dyn FnMut()) {
        // A handler must not park, whatever the fiber that it interrupted has asked for.
        let has_fibers = self.has_fibers.take();
        // If it has come just before a `vfork`, its calls find that this is no child, and forget the note.
        let vforked = self.vforked.get();
        handler();
        self.has_fibers.set(has_fibers);
        self.vforked.set(vforked);
    }

    /// Leaves a critical section, in which no lock is held, for the length of `body`.
    #[inline(always)]
    pub(crate) fn outside<T>(&self, body: impl FnOnce() -> T) -> T {
        self.leave();
        let result = body();
        self.enter();
        result
    }

    /// Runs the handlers that a critical section with no lock is holding back. Returns whether there were any.
    #[inline(always)]
    pub(crate) fn deliver_signals(&self) -> bool {
        self.deferred.load(Relaxed) != 0 && self.outside(|| true)
    }

    /// Whether it is in a critical section, so that a wrapper has been called by this library itself.
    #[inline(always)]
    pub fn is_critical(&self) -> bool {
        self.critical.load(Relaxed)
    }

    /// Whether one of the program's signal handlers has ever started on it.
    #[inline]
    pub fn has_run_handler(&self) -> bool {
        self.last_signal.load(Relaxed) != 0
    }

    /// Whether this is a `vfork` child. It shares its parent's memory but not its descriptors, so it must leave the
    /// table alone.
    #[inline]
    pub fn is_vfork_child(&self) -> bool {
        if self.vforked.get() && !self.is_surely_vforked.get() && platform::is_own_pid() {
            self.vforked.set(false);
        }
        self.vforked.get()
    }

    /// For a front end that sees both returns of a `vfork`: runs it, so that its child is known without asking the kernel.
    pub fn around_vfork<T>(&self, vfork: impl FnOnce() -> T) -> T {
        let was_child = self.is_surely_vforked.replace(true);
        self.vforked.set(true);
        let result = vfork();
        self.is_surely_vforked.set(was_child);
        self.vforked.set(was_child);
        result
    }

    /// Whether the table describes this thread's descriptors, and the thread may lock what is in it.
    #[inline]
    pub fn may_use_table(&self) -> bool {
        !self.is_critical() && !self.is_vfork_child()
    }

    /// Makes the next wait ask the kernel, so that it sees what this thread has just done there.
    #[inline(always)]
    pub fn invalidate_poll_cache(&self) {
        self.poll_is_stale.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn signals(&self) -> Signals {
        Signals { handled: self.handled.load(Relaxed), interrupting: self.interrupting.load(Relaxed) }
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> &ThreadState {
        // SAFETY: only `after_fork` writes it as a whole.
        unsafe { &*self.state.get() }
    }

    /// # Safety
    ///
    /// This must be a child that has just been forked.
    pub(crate) unsafe fn after_fork(&self) {
        // SAFETY: the state is all cells, which may change under the references of a call that a handler interrupted.
        unsafe { self.state.get().write(ThreadState::default()) };
        self.last_poll.take();
        self.highest_refused.take();
        // A child inherits no pending signal.
        self.held.take().discard();
    }
}
