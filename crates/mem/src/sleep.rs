//! Sleeping without missing a wake-up, and waking without a needless system call.
//!
//! ```text
//!  sleeper:  announce(nap) on each ring -> settle() -> look again -> sleep in the kernel -> retract(nap)
//!  writer:   publish -> claim() -> ring the bell, if it returned a nap that has not been rung
//! ```
//!
//! `settle` and `claim` each hold a fence, so the sleeper sees the bytes or the writer sees the announcement. A sleeper
//! announces the same [`Nap`] on all its rings and looks at them all when it wakes, so one bell is enough for them all.

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::atomic::{AtomicU64, fence};
use crate::clock;

/// Names one sleep of one thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nap(u64);

impl Nap {
    /// Asks for this ring's own bell, whatever else was rung. It stays announced until a writer claims it.
    pub const ALWAYS: Self = Self(1);
}

/// A thread's source of naps. All zeros is a new one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Naps(u64);

impl Naps {
    /// A nap that no other thread of this process, or of its relatives, is likely ever to use.
    pub fn fresh(&mut self) -> Nap {
        if self.0 == 0 {
            let place = std::ptr::from_ref(self) as u64;
            self.0 = (clock::now() ^ place.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
        self.0 = self.0.wrapping_add(1).max(2);
        Nap(self.0)
    }
}

/// The shared word in which a ring's readers announce their sleep.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Sleeper(AtomicU64);

impl Sleeper {
    /// Asks for a bell. Call [`settle`] before looking at the ring again. Returns whether none was asked for already.
    pub fn announce(&self, nap: Nap) -> bool {
        // Relaxed, here and below: `settle` orders it.
        let first = self.0.compare_exchange(0, nap.0, Relaxed, Relaxed).is_ok();
        // Someone else is waiting too, and would not be woken by a bell on another of this nap's rings.
        first || self.0.swap(Nap::ALWAYS.0, Relaxed) == 0
    }

    /// Withdraws an announcement, unless it was claimed or joined. Returns whether it did.
    pub fn retract(&self, nap: Nap) -> bool {
        // Relaxed: at worst a writer rings for nobody.
        self.0.compare_exchange(nap.0, 0, Relaxed, Relaxed).is_ok()
    }

    /// Takes the announcement, if there is one. Call it after publishing.
    #[inline]
    pub fn claim(&self) -> Option<Nap> {
        // SeqCst: pairs with `settle`.
        fence(SeqCst);
        if !self.is_announced() {
            return None;
        }
        Some(self.0.swap(0, Relaxed)).filter(|&nap| nap != 0).map(Nap)
    }

    /// Whether a reader is asleep and has not been rung. Outside `claim`, this is only a hint.
    #[inline]
    pub fn is_announced(&self) -> bool {
        self.0.load(Relaxed) != 0
    }
}

/// Orders the announcements before the last look at the rings.
pub fn settle() {
    // SeqCst: pairs with `Sleeper::claim`.
    fence(SeqCst);
}

/// The naps that a writer rang last. All zeros is an empty memory.
///
/// A nap counts only together with the process that announced it, as the kernel names it. Otherwise one peer could
/// silence another's bell by announcing the same nap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rung([(u32, u64); 4]);

impl Rung {
    /// Whether this nap has been ended already. Process 0 is one that the kernel could not name.
    pub fn covers(&self, process: u32, nap: Nap) -> bool {
        process != 0 && nap != Nap::ALWAYS && self.0[process as usize % self.0.len()] == (process, nap.0)
    }

    /// Records a bell that was delivered.
    pub fn record(&mut self, process: u32, nap: Nap) {
        if nap != Nap::ALWAYS {
            self.0[process as usize % self.0.len()] = (process, nap.0);
        }
    }
}
