//! Parking between the tries of a call that must seem to block.

use crate::abi::Hooks;
use libc::pollfd;
use rustix::io::{Errno, Result};
use tollfree_sys::clock::{self, MILLI, NEVER, Nanos};

use super::context::ready;

/// How often a call is tried whose end may show no event.
const POLL_INTERVAL: Nanos = 100 * MILLI;

/// The waits of one call on one descriptor.
pub struct Retry {
    hooks: &'static Hooks,
    wanted: pollfd,
    deadline: Nanos,
    /// The descriptor's count of closes when the call began.
    closes: u32,
    /// Whether to try now and then without an event.
    pub polls: bool,
    /// What the call had done at its last wait, and how often it has waited since it did more.
    done: usize,
    fruitless: u32,
}

impl Retry {
    #[inline]
    pub fn new(hooks: &'static Hooks, wanted: pollfd, deadline: Nanos) -> Self {
        Self { hooks, wanted, deadline, closes: (hooks.closes)(wanted.fd), polls: false, done: 0, fruitless: 0 }
    }

    /// When a wait that starts now ends at the latest.
    #[inline]
    pub fn next_look(&self) -> Nanos {
        if self.polls { self.deadline.min(clock::now() + POLL_INTERVAL) } else { self.deadline }
    }

    /// Parks until the call is worth another try. The deadline gives `AGAIN`.
    pub fn wait(&mut self) -> Result<()> {
        self.check_open()?;
        if self.deadline != NEVER && clock::now() >= self.deadline {
            return Err(Errno::AGAIN);
        }
        self.fruitless = self.fruitless.wrapping_add(1);
        // Readiness can be false for good: a Unix datagram socket is writable however full the addressee is.
        let waited = match self.fruitless % 4 {
            0 => ready(self.hooks, &[], self.deadline.min(clock::now() + MILLI)),
            _ => ready(self.hooks, &[self.wanted], self.next_look()),
        };
        self.check_open()?;
        match waited {
            Ok(_) => Ok(()),
            Err(Errno::AGAIN) if clock::now() < self.deadline => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Fails if a sibling has closed the descriptor, whose number may mean another file by now.
    fn check_open(&self) -> Result<()> {
        if (self.hooks.closes)(self.wanted.fd) == self.closes { Ok(()) } else { Err(Errno::BADF) }
    }

    /// Like [`Self::wait`], for a call that has moved `done` bytes so far.
    pub fn wait_for_more(&mut self, done: usize) -> Result<()> {
        if std::mem::replace(&mut self.done, done) != done {
            self.fruitless = 0;
        }
        self.wait()
    }
}
