//! Parking between the tries of a call that must seem to block.

use libc::pollfd;
use rustix::io::{Errno, Result};
use tollfree_mem::clock::{self, MILLI, NEVER, Nanos};
use tollfree_socket::host::Hooks;

use super::ready;

/// How often a call is tried whose end may show no event.
const LOOK_AGAIN: Nanos = 100 * MILLI;

/// The waits of one call on one descriptor.
pub struct Patience {
    hooks: &'static Hooks,
    wanted: pollfd,
    deadline: Nanos,
    /// The descriptor's count of closes when the call began.
    closes: u32,
    /// Whether to try now and then without an event.
    pub looks_again: bool,
    /// What the call had done at its last wait, and how often it has waited since it did more.
    done: usize,
    in_vain: u32,
}

impl Patience {
    #[inline]
    pub fn new(hooks: &'static Hooks, wanted: pollfd, deadline: Nanos) -> Self {
        Self { hooks, wanted, deadline, closes: (hooks.closes)(wanted.fd), looks_again: false, done: 0, in_vain: 0 }
    }

    /// When a wait that starts now ends at the latest.
    #[inline]
    pub fn next_look(&self) -> Nanos {
        if self.looks_again { self.deadline.min(clock::now() + LOOK_AGAIN) } else { self.deadline }
    }

    /// Parks until the call is worth another try. The deadline gives `AGAIN`.
    pub fn wait(&mut self) -> Result<()> {
        self.check_open()?;
        if self.deadline != NEVER && clock::now() >= self.deadline {
            return Err(Errno::AGAIN);
        }
        self.in_vain = self.in_vain.wrapping_add(1);
        // Readiness can be false for good: a Unix datagram socket is writable however full the addressee is.
        let waited = match self.in_vain % 4 {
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
            self.in_vain = 0;
        }
        self.wait()
    }
}
