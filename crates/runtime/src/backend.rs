//! A client's back end, where it sleeps: its io_uring, or its epoll set where io_uring is refused.
//!
//! A client with an io_uring has an epoll set too, for the waits that must [hold no file](crate::file_refs). The
//! io_uring then polls that set. If a seccomp filter takes the io_uring away later, the set takes over all waits.

#![allow(unsafe_code)] // A result lets a fiber free what its call borrowed.

use std::cell::{Cell, OnceCell};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use tollfree_fiber::{FiberId, Scheduler};

use crate::counters::ClientCounts;
use crate::epoll::Epoll;
use crate::uring::Uring;

pub struct Backend {
    uring: Option<Box<Uring>>,
    /// Beside an io_uring, the set is made by the first wait that needs it.
    epoll: OnceCell<Epoll>,
    /// The io_uring has been asked to poll the set.
    is_polling: Cell<bool>,
    wake_fd: Arc<OwnedFd>,
    counts: ClientCounts,
}

impl Backend {
    /// A write to `wake_fd` ends the back end's waits.
    pub fn new(wake_fd: Arc<OwnedFd>, try_uring: bool, counts: ClientCounts) -> io::Result<Self> {
        let uring = if try_uring { Uring::inline(wake_fd.clone(), counts.clone()).ok().map(Box::new) } else { None };
        let backend = Self { uring, epoll: OnceCell::new(), is_polling: Cell::new(false), wake_fd, counts };
        if backend.uring.is_none() {
            backend.epoll()?.watch_wake_fd(backend.wake_fd.as_fd())?;
        }
        Ok(backend)
    }

    #[inline(always)]
    pub fn uring(&self) -> Option<&Uring> {
        self.uring.as_deref().filter(|uring| uring.is_open())
    }

    /// The epoll set, which is made now if need be. That can fail only beside an io_uring.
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
                    uring.watch(epoll.fd());
                }
                // To the io_uring, all of the set's events are one result.
                uring.submit_and_wait(want.min(uring.in_flight() + 1), timeout);
            }
            (Some(uring), _) => uring.submit_and_wait(want, timeout),
            (None, Some(epoll)) => epoll.submit_and_wait(want, timeout),
            (None, None) => unreachable!("a client without an io_uring has an epoll set"),
        }
    }

    /// Hands each result to its fiber, and returns their number. `woke` is told of those from the io_uring.
    ///
    /// # Safety
    ///
    /// Every call in flight here must be that of one of `scheduler`'s fibers, and none of those may be running.
    /// `woke` must not use the back end.
    #[inline]
    pub unsafe fn reap(&self, scheduler: &Scheduler, woke: impl FnMut(FiberId)) -> usize {
        let Some(uring) = self.uring() else {
            // SAFETY: the caller's promise.
            return self.epoll.get().map_or(0, |epoll| unsafe { epoll.reap(scheduler) });
        };
        // SAFETY: the caller's promise.
        let mut count = unsafe { uring.reap(scheduler, woke) };
        if self.is_polling.get()
            && let Some(epoll) = self.epoll.get().filter(|epoll| !uring.is_watching(epoll.fd()))
        {
            self.is_polling.set(false);
            epoll.submit_and_wait(0, None);
            // SAFETY: the caller's promise.
            count += unsafe { epoll.reap(scheduler) };
        }
        if uring.is_refused() {
            // SAFETY: the caller's promise, and the results have just been reaped.
            count += unsafe { uring.abandon(scheduler) };
            self.move_to_epoll();
        }
        count
    }

    #[cold]
    fn move_to_epoll(&self) {
        let watching = self.epoll().and_then(|epoll| epoll.watch_wake_fd(self.wake_fd.as_fd()));
        watching.unwrap_or_else(|error| panic!("io_uring stopped working while in use, and so did epoll: {error}"));
    }
}
