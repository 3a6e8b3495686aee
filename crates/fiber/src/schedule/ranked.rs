//! Priority and earliest deadline, which differ only in how a setting ranks a fiber. The least rank runs first.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use crate::schedule::policy::{Policy, Setting};
use crate::schedule::table::entry;

struct Ranked<R> {
    rank_for: fn(Setting) -> Option<R>,
    /// The rank of a fiber with no parent.
    initial: R,
    /// By fiber: its rank, and the number of its latest arrival.
    places: Vec<Option<(R, u64)>>,
    ready: BTreeMap<(R, u64), usize>,
    arrivals: u64,
    /// The running fiber has been taken out of `ready`. It has not if the client chose it without asking.
    taken: bool,
    /// The rank of the fiber that ran last.
    last: R,
}

pub fn by_priority() -> impl Policy {
    let rank_for = |setting| if let Setting::Priority(level) = setting { Some(Reverse(level)) } else { None };
    Ranked::new(Reverse(0), rank_for)
}

pub fn by_deadline() -> impl Policy {
    let rank_for = |setting| if let Setting::Deadline(at) = setting { Some((at.is_none(), at)) } else { None };
    Ranked::new((true, None), rank_for)
}

impl<R: Copy + Ord> Ranked<R> {
    fn new(initial: R, rank_for: fn(Setting) -> Option<R>) -> Self {
        Self { rank_for, initial, places: Vec::new(), ready: BTreeMap::new(), arrivals: 0, taken: false, last: initial }
    }

    fn rank(&self, fiber: usize) -> R {
        self.places[fiber].map_or(self.initial, |(rank, _)| rank)
    }

    fn take(&mut self, running: usize) {
        if !self.taken
            && let Some(place) = self.places[running]
        {
            self.ready.remove(&place);
        }
    }
}

impl<R: Copy + Ord> Policy for Ranked<R> {
    fn spawned(&mut self, fiber: usize, parent: Option<usize>) {
        *entry(&mut self.places, fiber) = parent.map(|parent| (self.rank(parent), 0));
    }

    fn ready(&mut self, fiber: usize) {
        self.arrivals += 1;
        let place = (self.rank(fiber), self.arrivals);
        self.places[fiber] = Some(place);
        self.ready.insert(place, fiber);
    }

    fn pick(&mut self) -> Option<usize> {
        let (_, fiber) = self.ready.pop_first()?;
        self.taken = true;
        Some(fiber)
    }

    fn stopped(&mut self, fiber: usize, _ran: Duration, _ended: bool) {
        self.take(fiber);
        self.taken = false;
        self.last = self.rank(fiber);
    }

    fn set(&mut self, fiber: usize, setting: Setting) -> io::Result<()> {
        if let Some(rank) = (self.rank_for)(setting) {
            self.take(fiber);
            self.places[fiber] = Some((rank, 0));
        }
        Ok(())
    }

    /// A call does not wait for less urgent fibers to add theirs to the batch.
    fn sends_batch(&mut self, _calls: usize) -> bool {
        self.ready.first_key_value().is_some_and(|(&(next, _), _)| self.last < next)
    }
}

#[test]
fn a_fiber_that_the_client_ran_unasked_is_not_picked_for_that_turn() {
    let mut policy = by_priority();
    for fiber in 0..3 {
        policy.spawned(fiber, None);
        policy.ready(fiber);
    }
    policy.stopped(0, Duration::ZERO, true);
    policy.set(1, Setting::Priority(-1)).unwrap();
    policy.stopped(1, Duration::ZERO, false);
    policy.ready(1);
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| policy.pick())), [2, 1]);
}
