//! The order in which a client's ready fibers run.
//!
//! [`Schedule`] names an order, and [`Policy`] is how one is written. Round robin needs no policy: it is the
//! scheduler's own queue. Under any other order a `driver` empties that queue between turns and asks the policy.

pub mod driver;
pub mod policy;
mod random;
mod ranked;
mod ready_list;
pub mod shares;
mod table;

use std::sync::Arc;
use std::{fmt, io};

use crate::running::current_id;
use crate::schedule::policy::{Policy, Setting};
use crate::scheduler;

impl Setting {
    /// Gives the calling fiber this setting, without ending its turn.
    ///
    /// Under round robin, and off a fiber, it does nothing.
    ///
    /// # Errors
    ///
    /// If the policy refuses it, as [`Schedule::shares`] does a set that it does not have.
    pub fn apply(self) -> io::Result<()> {
        let Some(fiber) = current_id() else { return Ok(()) };
        scheduler::with(|own| own.apply_setting(fiber, self)).unwrap_or(Ok(()))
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
