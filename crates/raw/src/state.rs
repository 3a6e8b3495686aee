//! What each thread keeps for this front end.

use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

/// All zeros is a new one. The atomics are shared only with the thread's own signal handlers, so they are relaxed.
#[repr(C)]
pub struct State {
    /// The thread is between the entry and the way out.
    pub is_inside: AtomicBool,
    /// A signal has been put off since the call began.
    pub is_interrupted: AtomicBool,
    /// One of those is a real-time signal that the thread holds.
    pub is_holding: AtomicBool,
    /// One of those was not to restart calls.
    pub ends_call: AtomicBool,
    /// Its stack will be unmapped when it has ended.
    pub is_listed: Cell<bool>,
    /// The call has been asleep.
    pub has_slept: Cell<bool>,
    /// The call came from Go.
    pub is_go: AtomicBool,
    /// The signals to unblock on the way out.
    pub blocked: AtomicU64,
    /// The mask under which to deliver those that only a wait's own mask has let in, or zero.
    pub wait_mask: AtomicU64,
    /// The top of its stack, or zero before its first call.
    pub stack: Cell<usize>,
    /// Its alternate signal stack, as of its last signal.
    pub alternate_start: Cell<usize>,
    pub alternate_size: Cell<usize>,
    /// The frame of its call.
    pub frame: Cell<usize>,
    /// Where the entry keeps two registers until there is a frame.
    pub number: Cell<usize>,
    pub flags: Cell<u32>,
    /// How many writes it has made since it last had to wait.
    pub writes: Cell<u8>,
}

// SAFETY: zeros are valid in each field. The type is not `Sync`, and its atomics are never lent to another thread.
tollfree_sys::thread_block! {
    unsafe "tollfree_raw": pub fn state() -> State
}

impl State {
    /// Forgets the signals that were put off, and returns those that are still blocked.
    pub fn forget_signals(&self) -> u64 {
        self.is_interrupted.store(false, Relaxed);
        self.is_holding.store(false, Relaxed);
        self.wait_mask.store(0, Relaxed);
        self.blocked.swap(0, Relaxed)
    }

    /// Has the way out unblock these signals.
    pub fn unblock_later(&self, signals: u64) {
        if signals != 0 {
            self.blocked.fetch_or(signals, Relaxed);
            self.is_interrupted.store(true, Relaxed);
        }
    }
}
