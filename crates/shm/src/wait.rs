//! The wait loop. Reads, writes, `poll`, epoll, fibers and mapped memory all wait here.
//!
//! ```text
//!   poll --nothing--> spin or yield, once, as the policy says --> poll
//!   poll --nothing--> announce, fence, look again, sleep, retract --> poll
//! ```
//!
//! A [`Wait`] supplies the steps, and [`Waiter::wait`] their order.

use core::cell::Cell;
use core::hint::spin_loop;

use tollfree_sys::Kernel;
use tollfree_sys::clock::Nanos;

use crate::policy::{Peer, Plan, Policy, SLOW_YIELD, may_spin};
use crate::sleep::{self, SleepToken, Tokens};

/// About a microsecond's worth.
const BRIEF_LOOKS: usize = 1024;
const LOOKS_PER_CLOCK: usize = 16;
const YIELDS: usize = 2;

/// What one [`Wait::poll`] found.
#[derive(Debug)]
pub enum Step<T> {
    /// The wait is over.
    Done(T),
    /// Something has changed, so poll again at once.
    Again,
    /// The peer has done part of what is awaited, which earns another spin.
    Progress,
    /// There is nothing yet.
    Idle {
        /// The time.
        now: Nanos,
        /// When a spin must end at the latest.
        deadline: Nanos,
    },
}

/// The steps of one wait.
pub trait Wait {
    /// What it ends with.
    type Output;

    /// Does all that can be done without waiting. `now` is given if the loop has just read the clock.
    fn poll(&mut self, now: Option<Nanos>) -> Step<Self::Output>;

    /// The best that can be hoped of the peers, given whether this thread has just woken one.
    fn peer(&mut self, woke_peer: bool) -> Peer;

    /// A sleep hears from the kernel, and a spin does not. So this may ask it first, and return false to poll again.
    #[inline]
    fn before_spin(&mut self, _now: Nanos) -> bool {
        true
    }

    /// Whether another poll could find something. A spin calls this over and over.
    fn has_changed(&mut self) -> bool;

    /// Asks the peers for a wake-up.
    fn announce(&mut self, token: SleepToken);

    /// Sleeps until that wake-up, or anything else that should end the wait. It may return for no reason.
    fn sleep(&mut self);

    /// Undoes `announce`, whether or not there was a sleep.
    fn retract(&mut self, token: SleepToken);
}

/// What a thread remembers from one wait to the next. All zeros is a new one.
#[derive(Debug, Default)]
pub struct Waiter {
    policy: Cell<Policy>,
    tokens: Tokens,
    time_spun: Cell<Nanos>,
    /// The thread has woken a peer since it last made a plan, so the answer will take longer.
    pub woke_peer: Cell<bool>,
}

impl Waiter {
    /// Runs a wait to its end.
    #[inline(always)]
    pub fn wait<W: Wait>(&self, kernel: &impl Kernel, wait: &mut W) -> W::Output {
        let (mut plan, mut clock) = (None, None);
        loop {
            let (now, deadline) = match wait.poll(clock.take()) {
                Step::Done(output) => return output,
                Step::Again => continue,
                Step::Progress => {
                    plan = None;
                    continue;
                }
                Step::Idle { now, deadline } => (now, deadline),
            };
            let chosen = *plan.get_or_insert_with(|| self.plan(kernel, wait.peer(self.woke_peer.take())));
            if chosen == Plan::Sleep {
                let token = self.tokens.fresh();
                wait.announce(token);
                sleep::fence();
                if !wait.has_changed() {
                    wait.sleep();
                }
                wait.retract(token);
                let (mut policy, end) = (self.policy.get(), kernel.now());
                policy.slept(end.saturating_sub(now), end);
                self.policy.set(policy);
            } else if wait.before_spin(now) {
                clock = Some(self.spin(kernel, chosen, now, deadline, || wait.has_changed()).1);
                plan = Some(Plan::Sleep);
            }
        }
    }

    /// Chooses what to do before sleeping.
    #[inline]
    pub fn plan(&self, kernel: &impl Kernel, peer: Peer) -> Plan {
        let mut policy = self.policy.get();
        let plan = if may_spin(kernel, peer) { policy.plan(peer) } else { Plan::Sleep };
        self.policy.set(policy);
        plan
    }

    /// Carries a plan out from `start`, until `look` finds something or the deadline passes. Returns whether it found,
    /// and its last reading of the clock, which is a few looks old.
    #[inline]
    pub fn spin(
        &self,
        kernel: &impl Kernel,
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
                    kernel.sched_yield();
                    now = kernel.now();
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
                now = kernel.now();
            },
        };
        let mut policy = self.policy.get();
        policy.learn(plan, found, now - start);
        self.policy.set(policy);
        self.time_spun.set(self.time_spun.get().wrapping_add(now - start));
        (found, now)
    }

    /// Looks for about a microsecond, if the peer is running and spinning has been paying. It reads no clock.
    #[inline(always)]
    pub fn spin_briefly(&self, kernel: &impl Kernel, peer: Peer, mut look: impl FnMut() -> bool) -> bool {
        let is_worthwhile = peer == Peer::Running && may_spin(kernel, peer) && self.policy.get().spinning_pays();
        is_worthwhile && (0..BRIEF_LOOKS).any(|_| look())
    }

    /// The time that spins and yields have taken since this was last called.
    #[inline]
    pub fn take_time_spun(&self) -> Nanos {
        self.time_spun.take()
    }
}
