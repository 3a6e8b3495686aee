//! Priority and earliest deadline, which differ only in how a setting ranks a fiber. The least rank runs first.

use std::cmp::Reverse;
use std::io;
use std::time::Duration;

use super::queue::Queue;
use super::{Policy, Setting};

struct Ranked<K> {
    queue: Queue<K>,
    rank: fn(Setting) -> Option<K>,
    /// The rank of the fiber that ran last.
    last: K,
}

pub fn by_priority() -> impl Policy {
    let rank = |setting| if let Setting::Priority(level) = setting { Some(Reverse(level)) } else { None };
    Ranked::new(Reverse(0), rank)
}

pub fn by_deadline() -> impl Policy {
    let rank = |setting| if let Setting::Deadline(at) = setting { Some((at.is_none(), at)) } else { None };
    Ranked::new((true, None), rank)
}

impl<K: Copy + Ord> Ranked<K> {
    fn new(initial: K, rank: fn(Setting) -> Option<K>) -> Self {
        Self { queue: Queue::new(initial), rank, last: initial }
    }
}

impl<K: Copy + Ord> Policy for Ranked<K> {
    fn spawned(&mut self, fiber: usize, parent: Option<usize>) {
        self.queue.spawned(fiber, parent);
    }

    fn ready(&mut self, fiber: usize) {
        self.queue.push(fiber);
    }

    fn pick(&mut self) -> Option<usize> {
        self.queue.take(None)
    }

    fn stopped(&mut self, fiber: usize, _ran: Duration, _ended: bool) {
        self.queue.withdraw(fiber);
        self.last = self.queue.key(fiber);
    }

    fn set(&mut self, fiber: usize, setting: Setting) -> io::Result<()> {
        (self.rank)(setting).into_iter().for_each(|rank| self.queue.set_key(fiber, rank));
        Ok(())
    }

    /// A call does not wait for the company of less urgent fibers.
    fn sends_batch(&mut self, _calls: usize) -> bool {
        self.queue.least_key().is_some_and(|next| self.last < next)
    }
}
