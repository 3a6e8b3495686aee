//! The one place where a client sleeps: its ring, or its epoll set where io_uring is refused.
//!
//! A client with a ring has an epoll set too, for the waits that must [hold no file](crate::pinning). The ring then polls
//! that set. If a seccomp filter takes the ring away later, the set takes over all waits.

#![allow(unsafe_code)] // The bell is held by number.

use std::cell::{Cell, OnceCell};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use tollfree_fiber::{FiberId, Scheduler};

use crate::counters::Tally;
use crate::epoll::Epoll;
use crate::ring::Ring;

pub struct Own {
    ring: Option<Box<Ring>>,
    /// Beside a ring, it is made by the first wait that needs it.
    epoll: OnceCell<Epoll>,
    /// The ring has been asked to poll the set.
    is_polling: Cell<bool>,
    bell: RawFd,
    tally: Tally,
}

impl Own {
    /// Its waits end when `bell` is written to.
    ///
    /// # Safety
    ///
    /// `bell` must stay open for as long as the result is used.
    pub unsafe fn new(bell: BorrowedFd<'_>, try_ring: bool, tally: Tally) -> io::Result<Self> {
        let ring = try_ring.then(|| Ring::inline(bell, tally.clone()).ok()).flatten().map(Box::new);
        let own = Self { ring, epoll: OnceCell::new(), is_polling: Cell::new(false), bell: bell.as_raw_fd(), tally };
        if own.ring.is_none() {
            own.epoll()?.listen_for_bell(bell)?;
        }
        Ok(own)
    }

    #[inline(always)]
    pub fn ring(&self) -> Option<&Ring> {
        self.ring.as_deref().filter(|ring| ring.is_open())
    }

    /// Fails only beside a ring.
    pub fn epoll(&self) -> io::Result<&Epoll> {
        match self.epoll.get() {
            Some(epoll) => Ok(epoll),
            None => Epoll::new(self.tally.clone()).map(|epoll| self.epoll.get_or_init(|| epoll)),
        }
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.ring().map_or(0, Ring::in_flight) + self.epoll.get().map_or(0, Epoll::in_flight)
    }

    /// Sends what is queued, and waits for up to `want` results or for `timeout`.
    #[inline]
    pub fn cross(&self, want: usize, timeout: Option<Duration>) {
        match (self.ring(), self.epoll.get()) {
            (Some(ring), Some(epoll)) if epoll.in_flight() > 0 => {
                if !self.is_polling.replace(true) {
                    ring.watch(epoll.as_raw_fd());
                }
                // To the ring, all of the set's events are one result.
                ring.cross(want.min(ring.in_flight() + 1), timeout);
            }
            (Some(ring), _) => ring.cross(want, timeout),
            (None, Some(epoll)) => epoll.cross(want, timeout),
            (None, None) => unreachable!("a client without a ring has a set"),
        }
    }

    /// Hands each result to its fiber, and returns their number. `woke` is told of those that came through the ring.
    #[inline]
    pub fn reap(&self, scheduler: &Scheduler, woke: impl FnMut(FiberId)) -> usize {
        let Some(ring) = self.ring() else { return self.epoll.get().map_or(0, |epoll| epoll.reap(scheduler)) };
        let mut count = ring.reap(scheduler, woke);
        if self.is_polling.get()
            && let Some(epoll) = self.epoll.get().filter(|epoll| !ring.is_watching(epoll.as_raw_fd()))
        {
            self.is_polling.set(false);
            epoll.cross(0, None);
            count += epoll.reap(scheduler);
        }
        if ring.is_refused() { count + self.move_to_epoll(ring, scheduler) } else { count }
    }

    #[cold]
    fn move_to_epoll(&self, ring: &Ring, scheduler: &Scheduler) -> usize {
        let restarted = ring.abandon(scheduler);
        // SAFETY: the promise made to `new`.
        let listening =
            self.epoll().and_then(|epoll| epoll.listen_for_bell(unsafe { BorrowedFd::borrow_raw(self.bell) }));
        listening.unwrap_or_else(|error| panic!("io_uring stopped working while in use, and so did epoll: {error}"));
        restarted
    }
}
