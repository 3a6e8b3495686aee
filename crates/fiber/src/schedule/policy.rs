//! The interface between a client and a scheduling policy.

use std::io;
use std::time::{Duration, Instant};

/// Chooses which of one client's ready fibers runs next. Every method is optional.
///
/// Fibers are known by small numbers, which are used again after they end. The methods run on the client's thread, one
/// at a time and as no fiber: they cannot spawn, and if they wait, the whole client waits.
///
/// A policy cannot lose a fiber, because the client keeps its own list of the ready ones. It runs the one that has
/// waited longest whenever the policy picks none, or one that is not ready, and also once that fiber has been passed
/// over 1,024 times. A policy that panics is not asked again, and its panic continues from `Group::run` at the end.
#[expect(unused_variables, reason = "the names are documentation")]
pub trait Policy {
    /// There is a new fiber. It has no parent if it is a client's first, or came from another client's parallel loop.
    fn spawned(&mut self, fiber: usize, parent: Option<usize>) {}

    /// A fiber is new, has been woken or has yielded. This is said once before each of its turns.
    fn ready(&mut self, fiber: usize) {}

    /// Names the ready fiber to run next, or leaves the choice to the client.
    fn pick(&mut self) -> Option<usize> {
        None
    }

    /// A fiber's turn is over, and took this long. It need not be one that the policy picked.
    fn stopped(&mut self, fiber: usize, ran: Duration, ended: bool) {}

    /// The running fiber [applies](Setting::apply) a setting, and gets this result.
    fn set(&mut self, fiber: usize, setting: Setting) -> io::Result<()> {
        Ok(())
    }

    /// When to call [`woken`](Self::woken), even if the client is idle. It is asked after each turn and each wake.
    fn wake_at(&mut self) -> Option<Instant> {
        None
    }

    /// The time from [`wake_at`](Self::wake_at) has come.
    fn woken(&mut self, now: Instant) {}

    /// Whether the batch, which has this many calls, should go before the next turn. It is asked after each turn while
    /// there are calls and ready fibers. If it never agrees, the batch goes when it would have under round robin.
    fn sends_batch(&mut self, calls: usize) -> bool {
        false
    }
}

/// What a fiber tells its client's policy about itself.
///
/// Each built-in [`Schedule`](crate::Schedule) ignores the kinds that it has no use for, and starts a fiber with its
/// parent's setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// For [`Schedule::priority`](crate::Schedule::priority). It is 0 at first.
    Priority(i32),
    /// For [`Schedule::earliest_deadline`](crate::Schedule::earliest_deadline). There is none at first. Unlike
    /// `with_deadline`, it makes nothing fail.
    Deadline(Option<Instant>),
    /// For [`Schedule::shares`](crate::Schedule::shares): the place of the fiber's set among the weights. It is 0 at
    /// first.
    Share(usize),
    /// For a [`Policy`] of the program's own.
    Custom(i64),
}
