//! Sleeping without missing a wake-up, and waking without a needless system call.
//!
//! ```text
//!  sleeper:  announce(token) on each ring -> fence() -> look again -> sleep in the kernel -> retract(token)
//!  writer:   publish -> claim() -> write to the doorbell, if that gave a token which has had no wake-up yet
//! ```
//!
//! `fence` and `claim` order the two, so the sleeper sees the bytes or the writer sees the announcement. A sleeper
//! announces the same [`SleepToken`] on all its rings and looks at them all when it wakes, so one wake-up serves them all.

use core::cell::Cell;

use tollfree_sys::clock;

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::atomic::{self, AtomicU64};

/// Names one sleep of one thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SleepToken(u64);

impl SleepToken {
    /// Asks for a wake-up for this ring, whatever others were sent.
    pub const ALWAYS: Self = Self(1);
    /// Tokens from this one up name sleeps.
    const FIRST_SLEEP: u64 = 1 << 33;

    /// Like [`ALWAYS`](Self::ALWAYS), and the wake-up is to bring this key.
    pub fn with_key(key: u32) -> Self {
        Self(1 << 32 | u64::from(key))
    }

    /// The key that it asks for.
    pub fn key(self) -> Option<u32> {
        (self.0 >> 32 == 1).then_some(self.0 as u32)
    }

    fn names_sleep(self) -> bool {
        self.0 >= Self::FIRST_SLEEP
    }
}

/// A thread's source of tokens. All zeros is a new one.
#[derive(Debug, Default)]
pub struct Tokens(Cell<u64>);

impl Tokens {
    /// A token that no other thread of this process, or of its relatives, is likely ever to use.
    pub fn fresh(&self) -> SleepToken {
        let seed =
            || (clock::now() ^ (core::ptr::from_ref(self) as u64).rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let last = if self.0.get() == 0 { seed() } else { self.0.get() };
        self.0.set(last.wrapping_add(1).max(SleepToken::FIRST_SLEEP));
        SleepToken(self.0.get())
    }
}

/// The shared word in which threads announce that they sleep until a ring changes.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Sleeper(AtomicU64);

impl Sleeper {
    /// Asks for a wake-up. Call [`fence`] before looking at the ring again.
    pub fn announce(&self, token: SleepToken) {
        // Relaxed, both: `fence` orders them.
        if self.0.compare_exchange(0, token.0, Relaxed, Relaxed).is_err() {
            // Another thread is waiting too, and a wake-up through another of this token's rings would not reach it.
            self.0.store(if token.names_sleep() { SleepToken::ALWAYS.0 } else { token.0 }, Relaxed);
        }
    }

    /// Withdraws an announcement, unless a writer has claimed it or another sleeper has joined it. Returns whether it did.
    pub fn retract(&self, token: SleepToken) -> bool {
        // Relaxed: at worst a writer sends a wake-up for nobody.
        self.0.compare_exchange(token.0, 0, Relaxed, Relaxed).is_ok()
    }

    /// Takes the announcement, if there is one. Call it after publishing.
    #[inline]
    pub fn claim(&self) -> Option<SleepToken> {
        // SeqCst: pairs with `fence`.
        atomic::fence(SeqCst);
        if !self.is_announced() {
            return None;
        }
        // Relaxed: the fence orders it.
        Some(self.0.swap(0, Relaxed)).filter(|&token| token != 0).map(SleepToken)
    }

    /// Whether a thread is asleep and has had no wake-up. Outside `claim` this is only a hint, unless it follows a SeqCst write.
    #[inline]
    pub fn is_announced(&self) -> bool {
        // SeqCst: pairs with `fence`.
        self.0.load(SeqCst) != 0
    }
}

/// Orders the announcements before the last look at the rings.
pub fn fence() {
    // SeqCst: pairs with `Sleeper::claim`.
    atomic::fence(SeqCst);
}

/// The sleeps that a writer has ended most recently. All zeros is none.
///
/// A token counts only together with the process that announced it, as the kernel names it. Otherwise one peer could
/// suppress another's wake-up by announcing the same token.
#[derive(Debug, Default)]
pub struct Notified([Cell<(u32, u64)>; 4]);

impl Notified {
    /// Whether this sleep has had its wake-up. Process 0 is one that the kernel could not name.
    pub fn contains(&self, process: u32, token: SleepToken) -> bool {
        process != 0 && token.names_sleep() && self.0[process as usize % 4].get() == (process, token.0)
    }

    /// Records a wake-up that was delivered.
    pub fn insert(&self, process: u32, token: SleepToken) {
        if token.names_sleep() {
            self.0[process as usize % 4].set((process, token.0));
        }
    }
}
