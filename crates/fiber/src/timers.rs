//! Timers, kept in user space: at most one entry for each fiber.
//!
//! Most time limits are never reached, and the next one is later. So an entry stays when its wait ends, and a later
//! limit does not move it. Only when it falls due is it moved to what the fiber wants by then.

use std::collections::BTreeSet;
use std::time::Instant;

use crate::fiber::Fiber;
use crate::id::FiberId;
use crate::interrupt::earlier;

#[derive(Default)]
pub struct Timers {
    entries: BTreeSet<(Instant, FiberId)>,
    /// When the scheduling policy is to be woken.
    alarm: Option<Instant>,
    /// The earliest of the entries and the alarm.
    first: Option<Instant>,
}

impl Timers {
    /// Makes sure that `fiber` is looked at no later than `at`.
    pub fn arm(&mut self, fiber: &Fiber, at: Instant) {
        match fiber.timer.get() {
            Some(armed) if armed <= at => return,
            Some(armed) => _ = self.entries.remove(&(armed, fiber.id)),
            None => {}
        }
        fiber.timer.set(Some(at));
        self.entries.insert((at, fiber.id));
        self.first = Some(self.first.map_or(at, |first| first.min(at)));
    }

    #[inline]
    pub fn first(&self) -> Option<Instant> {
        self.first
    }

    /// Removes an entry that is due. The caller clears that fiber's `timer`.
    pub fn pop_due(&mut self, now: Instant) -> Option<FiberId> {
        let &(at, fiber) = self.entries.first()?;
        if at > now {
            return None;
        }
        self.entries.pop_first();
        self.find_first();
        Some(fiber)
    }

    #[inline]
    pub fn set_alarm(&mut self, at: Option<Instant>) {
        if std::mem::replace(&mut self.alarm, at) != at {
            self.find_first();
        }
    }

    pub fn alarm_is_due(&self, now: Instant) -> bool {
        self.alarm.is_some_and(|at| at <= now)
    }

    fn find_first(&mut self) {
        self.first = earlier(self.entries.first().map(|&(at, _)| at), self.alarm);
    }
}
