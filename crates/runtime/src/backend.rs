//! The one place where a client sleeps: its ring, or its epoll set where io_uring is refused.
//!
//! A client with a ring has an epoll set too, for the waits that must [hold no file](crate::file_refs). The ring then polls
//! that set. If a seccomp filter takes the ring away later, the set takes over all waits.

#![allow(unsafe_code)] // The bell is held by number.

use std::cell::{Cell, OnceCell};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use tollfree_fiber::{FiberId, Scheduler};

use crate::counters::ClientCounts;
use crate::epoll::Epoll;
use crate::uring::Uring;

pub struct Backend {
    uring: Option<Box<Uring>>,
    /// Beside a ring, it is made by the first wait that needs it.
    epoll: OnceCell<Epoll>,
    /// The ring has been asked to poll the set.
    is_polling: Cell<bool>,
    wake_fd: RawFd,
    counts: ClientCounts,
}

impl Backend {
    /// Its waits end when `wake_fd` is written to.
    ///
    /// # Safety
    ///
    /// `wake_fd` must stay open for as long as the result is used.
    pub unsafe fn new(wake_fd: BorrowedFd<'_>, try_uring: bool, counts: ClientCounts) -> io::Result<Self> {
        let uring = try_uring.then(|| Uring::inline(wake_fd, counts.clone()).ok()).flatten().map(Box::new);
        let backend =
            Self { uring, epoll: OnceCell::new(), is_polling: Cell::new(false), wake_fd: wake_fd.as_raw_fd(), counts };
        if backend.uring.is_none() {
            backend.epoll()?.watch_wake_fd(wake_fd)?;
        }
        Ok(backend)
    }

    #[inline(always)]
    pub fn uring(&self) -> Option<&Uring> {
        self.uring.as_deref().filter(|uring| uring.is_open())
    }

    /// Fails only beside a ring.
    pub fn epoll(&self) -> io::Result<&Epoll> {
        match self.epoll.get() {
            Some(epoll) => Ok(epoll),
            None => Epoll::new(self.counts.clone()).map(|epoll| self.epoll.get_or_init(|| epoll)),
        }
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.uring().map_or(0, Uring::in_flight) + self.epoll.get().map_or(0, Epoll::in_flight)
    }

    /// Sends what is queued, and waits for up to `want` results or for `timeout`.
    #[inline]
    pub fn submit_and_wait(&self, want: usize, timeout: Option<Duration>) {
        match (self.uring(), self.epoll.get()) {
            (Some(uring), Some(epoll)) if epoll.in_flight() > 0 => {
                if !self.is_polling.replace(true) {
                    uring.watch(epoll.as_raw_fd());
                }
                // To the ring, all of the set's events are one result.
                uring.submit_and_wait(want.min(uring.in_flight() + 1), timeout);
            }
            (Some(uring), _) => uring.submit_and_wait(want, timeout),
            (None, Some(epoll)) => epoll.submit_and_wait(want, timeout),
            (None, None) => unreachable!("a client without a ring has a set"),
        }
    }

    /// Hands each result to its fiber, and returns their number. `woke` is told of those that came through the ring.
    #[inline]
    pub fn reap(&self, scheduler: &Scheduler, woke: impl FnMut(FiberId)) -> usize {
        let Some(uring) = self.uring() else { return self.epoll.get().map_or(0, |epoll| epoll.reap(scheduler)) };
        let mut count = uring.reap(scheduler, woke);
        if self.is_polling.get()
            && let Some(epoll) = self.epoll.get().filter(|epoll| !uring.is_watching(epoll.as_raw_fd()))
        {
            self.is_polling.set(false);
            epoll.submit_and_wait(0, None);
            count += epoll.reap(scheduler);
        }
        if uring.is_refused() { count + self.move_to_epoll(uring, scheduler) } else { count }
    }

    #[cold]
    fn move_to_epoll(&self, uring: &Uring, scheduler: &Scheduler) -> usize {
        let restarted = uring.abandon(scheduler);
        // SAFETY: the promise made to `new`.
        let listening =
            self.epoll().and_then(|epoll| epoll.watch_wake_fd(unsafe { BorrowedFd::borrow_raw(self.wake_fd) }));
        listening.unwrap_or_else(|error| panic!("io_uring stopped working while in use, and so did epoll: {error}"));
        restarted
    }
}
