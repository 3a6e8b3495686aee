//! When to spin, when to yield and when to sleep.
//!
//! Spinning wins only while the peer runs on another CPU and answers soon. Yielding wins only while the peer waits for
//! this CPU and nobody else does. Both lose badly otherwise, so each has a [`Backoff`] that makes its failures rare.
//!
//! Both are also unfair where threads queue for the CPU: a pair that spins keeps two CPUs for a whole time slice, and a
//! thread that yields goes behind a slice of every other's. A queue makes sleeps long. So a thread spins only after a few
//! short sleeps in a row, and after a slow yield it yields again only once no sleep has been slow for some time slices.
//!
//! [`Policy`] is a pure function of what was observed, and [`may_spin`] is the one place that reads the setting.

use tollfree_sys::Kernel;
use tollfree_sys::clock::{MICRO, MILLI, Nanos};

/// How long to spin for a peer that is running.
const SPIN: Nanos = 40 * MICRO;
/// How long to spin for a peer that was just woken. Without the extra time, two sleepers would never get back in step.
const SPIN_AFTER_WAKING: Nanos = 120 * MICRO;
/// A yield that took longer than this gave the CPU to someone else's whole time slice.
pub(crate) const SLOW_YIELD: Nanos = 500 * MICRO;

/// A sleep that was longer than this may have been spent in a queue for the CPU.
const LONG_SLEEP: Nanos = 150 * MICRO;
/// This many short sleeps follow it before the next spin.
const SHORT_SLEEPS: u8 = 2;
/// No pair has a crowded CPU to itself for this long.
const CALM: Nanos = 8 * MILLI;

/// What is known of the process that a wait is for. The variants go from the least promising to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    /// It is asleep, or does not write to the ring.
    Absent,
    /// It is awake, and last ran on this CPU.
    Here,
    /// It was just woken, and last ran on another CPU.
    Waking,
    /// It is awake on another CPU.
    Running,
}

impl Peer {
    /// What a wait for several goes by, from the first few that are awake. A spin would keep one on this CPU from running.
    pub fn among(peers: impl Iterator<Item = Self>) -> Self {
        let awake = peers.filter(|&peer| peer != Self::Absent).take(8);
        awake.max_by_key(|&peer| (peer == Self::Here, peer)).unwrap_or(Self::Absent)
    }
}

/// Whether the operator's switch and the CPU quota let a thread spin or yield for this peer. Every spin asks here.
///
/// Yielding to a peer on this CPU costs no quota.
#[inline]
pub fn may_spin(kernel: &impl Kernel, peer: Peer) -> bool {
    peer != Peer::Absent
        && tollfree_observe::own::switches().may_spin()
        && (peer == Peer::Here || !kernel.has_small_quota())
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
    const MOST_DOUBLINGS: u8 = 10;

    /// Whether to try this time. A refusal counts as one skipped try.
    pub fn allows(&mut self) -> bool {
        let allowed = self.skip == 0;
        self.skip = self.skip.saturating_sub(1);
        allowed
    }

    /// Records a failure that costs `weight` doublings, and at least one.
    pub fn failed(&mut self, weight: u8) {
        self.penalty = self.penalty.saturating_add(weight).clamp(1, Self::MOST_DOUBLINGS + 1);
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
    /// How many short sleeps are still to come before a spin.
    sleeps_owed: u8,
    cpu: Cpu,
}

/// Whether others queue for the thread's CPU.
#[derive(Clone, Copy, Debug, Default)]
#[repr(u8)]
enum Cpu {
    #[default]
    Free,
    /// A yield has been slow, and the thread has not slept since.
    Crowded,
    /// No sleep has been slow since this time.
    CalmSince(Nanos),
}

impl Policy {
    /// Chooses what to do for one wait.
    pub fn plan(&mut self, peer: Peer) -> Plan {
        match peer {
            Peer::Here if matches!(self.cpu, Cpu::Free) && self.yields.allows() => Plan::Yield,
            _ if self.sleeps_owed > 0 => Plan::Sleep,
            Peer::Waking if self.spins.allows() => Plan::Spin(SPIN_AFTER_WAKING),
            Peer::Running if self.spins.allows() => Plan::Spin(SPIN),
            _ => Plan::Sleep,
        }
    }

    /// Records how a plan ended.
    pub fn learn(&mut self, plan: Plan, found: bool, took: Nanos) {
        match plan {
            Plan::Sleep => {}
            Plan::Yield if took > SLOW_YIELD => {
                self.yields.failed(8);
                self.cpu = Cpu::Crowded;
            }
            Plan::Yield if found => self.yields.succeeded(),
            Plan::Yield => self.yields.failed(1),
            Plan::Spin(_) if !found => self.spins.failed(1),
            Plan::Spin(_) if took <= SPIN => self.spins.succeeded(),
            // The peer had to wake up first. That earns another try, but proves nothing.
            Plan::Spin(_) => {}
        }
    }

    /// Records a sleep that has just ended.
    pub fn slept(&mut self, took: Nanos, now: Nanos) {
        self.sleeps_owed = if took > LONG_SLEEP { SHORT_SLEEPS } else { self.sleeps_owed.saturating_sub(1) };
        self.cpu = match self.cpu {
            Cpu::CalmSince(start) if took <= SLOW_YIELD && now - start < CALM => self.cpu,
            Cpu::CalmSince(_) if took <= SLOW_YIELD => Cpu::Free,
            Cpu::Free => Cpu::Free,
            _ => Cpu::CalmSince(now),
        };
    }

    pub(crate) fn spinning_pays(&self) -> bool {
        self.spins.skip == 0 && self.sleeps_owed == 0
    }
}
