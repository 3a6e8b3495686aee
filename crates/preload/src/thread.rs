//! What each thread keeps for itself, and the sections in which it may hold locks.

use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, compiler_fence};

use tollfree_mem::clock::Nanos;
use tollfree_mem::sleep::Naps;
use tollfree_mem::wait::Policy;
use tollfree_observe::Counter;
use tollfree_observe::trace::ThreadRing as Seat;
use tollfree_socket::host::Hooks;
use tollfree_socket::{Ringer, Stream};

use crate::{arch, child, process, signals};

/// A thread's block. All zeros is a new one.
///
/// The atomics are shared only with the thread's own signal handlers, so they are relaxed, and compiler fences order
/// them.
pub struct Thread {
    inside: AtomicBool,
    /// It has written to or closed something in the kernel since a wait last asked there.
    pub disturbed: AtomicBool,
    /// It has called `vfork`, so this may be the child.
    pub vforked: Cell<bool>,
    pub child: child::Traces,
    /// Its `fork` has taken the locks.
    pub forking: Cell<bool>,
    /// It has asked for asynchronous cancellation.
    pub asynchronous: Cell<bool>,
    /// The signals that arrived in this section, and are blocked until it ends.
    pub deferred: AtomicU64,
    /// How many handlers have run, and how many of those lacked `SA_RESTART`.
    pub handlers: AtomicU32,
    pub interruptions: AtomicU32,
    /// The signal whose handler ran last.
    pub latest: AtomicI32,
    /// Its runtime's hooks, once one of its fibers has redirected a call. They are taken away while a handler runs.
    pub hooks: Cell<Option<&'static Hooks>>,
    /// The wrapper that is running was called from inside libc, so its call is not redirected.
    pub in_libc: Cell<bool>,
    /// How many reads and writes its fibers have begun since one of them last parked for a ring.
    pub streak: Cell<u8>,
    /// Its ring of events. It is used only in a section.
    pub seat: Cell<Seat>,
    local: UnsafeCell<Local>,
}

/// The part of a thread's block that is used only in a section.
#[derive(Default)]
pub struct Local {
    pub ringer: Ringer,
    pub naps: Naps,
    pub for_data: Policy,
    pub for_room: Policy,
    /// A hash of the kernel descriptors in the last `poll`, and when the kernel last found them all idle.
    pub polled: (u64, Nanos),
}

impl Local {
    /// Counts the time that this thread has spun against the connection that it goes on to use.
    #[inline(always)]
    pub fn charge(&mut self, stream: &Stream<'_>) {
        let spent = self.for_data.take_time_spent() + self.for_room.take_time_spent();
        if spent > 0 {
            stream.count(Counter::Spin, spent as usize);
        }
    }
}

#[inline(always)]
pub fn current() -> &'static Thread {
    // SAFETY: the block is zeroed or in use as a `Thread`. That is not `Sync`, so the reference stays on this thread.
    unsafe { &*arch::thread_block() }
}

/// Runs `body` with signals held back. A handler therefore never finds its own thread holding a lock.
///
/// The body must not call libc's cancellation points, or start another section.
#[inline(always)]
pub fn section<T>(body: impl FnOnce(&mut Local) -> T) -> T {
    let thread = current();
    // SAFETY: sections do not nest, since every wrapper checks `may_use_table` or `is_inside` first.
    let result = body(unsafe { thread.enter() });
    thread.leave();
    result
}

impl Thread {
    /// Starts a section, or returns to one that `fork` interrupted.
    ///
    /// # Safety
    ///
    /// The result must be the only one in use, and not be used after [`leave`](Self::leave).
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn enter(&self) -> &mut Local {
        self.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        // SAFETY: the caller answers for it.
        unsafe { &mut *self.local.get() }
    }

    /// Ends a section. The handlers of signals that arrived during it run now.
    #[inline(always)]
    pub fn leave(&self) {
        compiler_fence(SeqCst);
        self.inside.store(false, Relaxed);
        compiler_fence(SeqCst);
        if self.has_deferred() {
            signals::release(self);
        }
    }

    #[inline(always)]
    pub fn is_inside(&self) -> bool {
        self.inside.load(Relaxed)
    }

    #[inline(always)]
    pub fn has_deferred(&self) -> bool {
        self.deferred.load(Relaxed) != 0
    }

    /// Whether this is a `vfork` child. It shares its parent's memory but not its descriptors, so it must leave the
    /// table alone.
    #[inline]
    pub fn is_vfork_child(&self) -> bool {
        if self.vforked.get() && process::is_own_pid() {
            self.vforked.set(false);
        }
        self.vforked.get()
    }

    /// Whether the table describes this thread's descriptors, and the thread may lock what is in it.
    #[inline]
    pub fn may_use_table(&self) -> bool {
        !self.is_inside() && !self.is_vfork_child()
    }

    /// Runs a wrapper that libc has called.
    pub fn within_libc<T>(&self, wrapper: impl FnOnce() -> T) -> T {
        // A `vfork` child may never return to undo it, and redirects nothing anyway.
        if self.is_vfork_child() {
            return wrapper();
        }
        let before = self.in_libc.replace(true);
        let result = wrapper();
        self.in_libc.set(before);
        result
    }

    /// Makes the next wait ask the kernel, so that it sees what this thread has just done there.
    #[inline(always)]
    pub fn disturb(&self) {
        self.disturbed.store(true, Relaxed);
    }
}
