//! When to spin, when to yield and when to sleep.
//!
//! Spinning wins only while the peer runs on another CPU and answers soon. Yielding wins only while the peer waits for
//! this CPU and nobody else does. Both lose badly otherwise, so each has a [`Backoff`] that makes its failures rare.
//! [`Policy::plan`] and [`Policy::learn`] are pure; [`Policy::bide`] carries a plan out.

use std::hint::spin_loop;

use crate::clock::{self, MICRO, Nanos};

/// How long to spin for a peer that is running.
const SPIN: Nanos = 40 * MICRO;
/// How long to spin for a peer that was just rung. Without the allowance, two sleepers would never get back in step.
const SPIN_AFTER_RINGING: Nanos = 120 * MICRO;
/// A yield that took longer than this gave the CPU to someone else's whole time slice.
const SLOW_YIELD: Nanos = 500 * MICRO;
const GLANCES: usize = 1024;
const YIELDS: usize = 2;
const LOOKS_PER_CLOCK: usize = 16;

/// What is known of the process that a wait is for. The variants go from the least promising to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    /// It is asleep, or does not write to the ring.
    Absent,
    /// It is awake, and last ran on this CPU.
    Here,
    /// It was just rung, and last ran on another CPU.
    Waking,
    /// It is awake on another CPU.
    Running,
}

/// What to do before sleeping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    /// Nothing.
    Sleep,
    /// Offer the CPU to the peer.
    Yield,
    /// Watch the rings for this long.
    Spin(Nanos),
}

/// Skips twice as many tries after each failure. All zeros has seen no failure.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    skip: u16,
    penalty: u8,
}

impl Backoff {
    const MOST: u8 = 10;

    /// Whether to try this time.
    pub fn allows(&mut self) -> bool {
        let allowed = self.skip == 0;
        self.skip = self.skip.saturating_sub(1);
        allowed
    }

    /// Records a failure that cost `weight` doublings.
    pub fn failed(&mut self, weight: u8) {
        self.penalty = (self.penalty + weight).min(Self::MOST + 1);
        self.skip = (1 << (self.penalty - 1)) - 1;
    }

    /// Records a success.
    pub fn succeeded(&mut self) {
        self.penalty = self.penalty.saturating_sub(1);
    }
}

/// One thread's experience of waiting. All zeros is a new one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    spins: Backoff,
    yields: Backoff,
    spent: Nanos,
}

impl Policy {
    /// Chooses what to do for one wait.
    pub fn plan(&mut self, peer: Peer) -> Plan {
        match peer {
            Peer::Here if self.yields.allows() => Plan::Yield,
            Peer::Waking if self.spins.allows() => Plan::Spin(SPIN_AFTER_RINGING),
            Peer::Running if self.spins.allows() => Plan::Spin(SPIN),
            _ => Plan::Sleep,
        }
    }

    /// Records how a plan ended.
    pub fn learn(&mut self, plan: Plan, found: bool, took: Nanos) {
        self.spent = self.spent.wrapping_add(took);
        match plan {
            Plan::Sleep => {}
            Plan::Yield if took > SLOW_YIELD => self.yields.failed(8),
            Plan::Yield if found => self.yields.succeeded(),
            Plan::Yield => self.yields.failed(1),
            Plan::Spin(_) if !found => self.spins.failed(1),
            Plan::Spin(_) if took <= SPIN => self.spins.succeeded(),
            // The peer had to wake up first. That earns another try, but proves nothing.
            Plan::Spin(_) => {}
        }
    }

    /// The time that plans have taken since this was last called.
    #[inline]
    pub fn take_time_spent(&mut self) -> Nanos {
        std::mem::take(&mut self.spent)
    }

    /// Looks for about a microsecond, if spinning has been paying, without the cost of a clock. It needs no plan.
    #[inline(always)]
    pub fn glance(&self, mut look: impl FnMut() -> bool) -> bool {
        self.spins.skip == 0 && (0..GLANCES).any(|_| look())
    }

    /// Carries out a plan from `start` until `look` finds something or the `deadline` passes. Returns whether it found.
    #[inline]
    pub fn bide(&mut self, plan: Plan, start: Nanos, deadline: Nanos, look: impl FnMut() -> bool) -> bool {
        self.bide_until(plan, start, deadline, look).0
    }

    /// Like [`bide`](Self::bide), and also returns its last reading of the clock, which is a few looks old.
    #[inline]
    pub fn bide_until(
        &mut self,
        plan: Plan,
        start: Nanos,
        deadline: Nanos,
        mut look: impl FnMut() -> bool,
    ) -> (bool, Nanos) {
        let mut now = start;
        let found = match plan {
            Plan::Sleep => return (false, now),
            Plan::Yield => (0..YIELDS).any(|_| {
                now - start <= SLOW_YIELD && {
                    rustix::thread::sched_yield();
                    now = clock::now();
                    look()
                }
            }),
            Plan::Spin(limit) => loop {
                let found = (0..LOOKS_PER_CLOCK).any(|_| {
                    spin_loop();
                    look()
                });
                if found || now >= deadline.min(start + limit) {
                    break found;
                }
                now = clock::now();
            },
        };
        self.learn(plan, found, now - start);
        (found, now)
    }
}
