//! The order in which a client's ready fibers run.
//!
//! [`Schedule`] names an order, and [`Policy`] is how one is written. Round robin needs no policy: it is the
//! scheduler's own queue. Under any other order a `driver` empties that queue between turns and asks the policy.

mod driver;
mod random;
mod ranked;
mod ready_list;
mod shares;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

pub(crate) use driver::PolicyDriver;
pub use shares::MOST_SHARES;

use crate::{current_id, scheduler};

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
/// Each built-in [`Schedule`] ignores the kinds that it has no use for, and starts a fiber with its parent's setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// For [`Schedule::priority`]. It is 0 at first.
    Priority(i32),
    /// For [`Schedule::earliest_deadline`]. There is none at first. Unlike `with_deadline`, it makes nothing fail.
    Deadline(Option<Instant>),
    /// For [`Schedule::shares`]: the place of the fiber's set among the weights. It is 0 at first.
    Share(usize),
    /// For a [`Policy`] of the program's own.
    Custom(i64),
}

impl Setting {
    /// Gives the calling fiber this setting, without ending its turn.
    ///
    /// Under round robin, and off a fiber, it does nothing.
    ///
    /// # Errors
    ///
    /// If the policy refuses it, as [`Schedule::shares`] does a set that it does not have.
    pub fn apply(self) -> io::Result<()> {
        let apply = |fiber| scheduler::with(|own| Some(own.driver()?.set(own, fiber, self))).flatten();
        current_id().and_then(apply).unwrap_or(Ok(()))
    }
}

/// The order in which each client of a group runs its ready fibers. Nothing pre-empts a fiber under any of them.
#[derive(Clone, Debug, Default)]
pub struct Schedule(Kind);

#[derive(Clone, Debug, Default)]
enum Kind {
    #[default]
    RoundRobin,
    Priority,
    EarliestDeadline,
    Shares(Vec<u32>),
    Random(u64),
    Custom(Maker),
}

#[derive(Clone)]
struct Maker(Arc<dyn Fn(usize) -> Box<dyn Policy> + Send + Sync>);

impl fmt::Debug for Maker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Schedule {
    /// In the order in which they became ready. This is the default, and the fastest.
    pub fn round_robin() -> Self {
        Self(Kind::RoundRobin)
    }

    /// The highest [`Setting::Priority`] first, and equals in turn.
    pub fn priority() -> Self {
        Self(Kind::Priority)
    }

    /// The earliest [`Setting::Deadline`] first, then those with none, and equals in turn.
    pub fn earliest_deadline() -> Self {
        Self(Kind::EarliestDeadline)
    }

    /// Divides the client's time among the sets that have ready fibers, in proportion to these weights. A fiber joins
    /// a set by [`Setting::Share`]. There can be 1 to 256 sets, and no weight may be zero.
    pub fn shares(weights: impl IntoIterator<Item = u32>) -> Self {
        Self(Kind::Shares(weights.into_iter().collect()))
    }

    /// Any ready fiber, with equal chances. A seed gives the same order each time, as long as fibers become ready in
    /// the same order, which calls, timers and other threads can change.
    pub fn random(seed: u64) -> Self {
        Self(Kind::Random(seed))
    }

    /// As a policy of the program's own says. Each client calls `make` with its index, on its own thread.
    pub fn custom<P: Policy + 'static>(make: impl Fn(usize) -> P + Send + Sync + 'static) -> Self {
        Self(Kind::Custom(Maker(Arc::new(move |client| Box::new(make(client))))))
    }
}

/// The policy for the client with this index, unless it needs none.
pub fn policy_for(schedule: &Schedule, client: usize) -> io::Result<Option<Box<dyn Policy>>> {
    Ok(Some(match &schedule.0 {
        Kind::RoundRobin => return Ok(None),
        Kind::Priority => Box::new(ranked::by_priority()),
        Kind::EarliestDeadline => Box::new(ranked::by_deadline()),
        Kind::Shares(weights) => Box::new(shares::Shares::new(weights)?),
        Kind::Random(seed) => Box::new(random::Random::new(*seed, client)),
        Kind::Custom(Maker(make)) => make(client),
    }))
}

/// A fiber's entry in a table that grows as it must.
fn entry<T: Default>(table: &mut Vec<T>, fiber: usize) -> &mut T {
    if fiber >= table.len() {
        table.resize_with(fiber + 1, T::default);
    }
    &mut table[fiber]
}
