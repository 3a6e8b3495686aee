//! The polled pool: each client has a second io_uring, and one kernel thread watches them all.

#![allow(unsafe_code)] // A result lets a fiber free what its call borrowed.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tollfree_fiber::{Scheduler, lock};

use crate::backend::Backend;
use crate::counters::ClientCounts;
use crate::error::explain;
use crate::remote_pool::RemotePool;
use crate::uring::Uring;

/// The kernel thread sleeps after this many milliseconds without work.
const IDLE_MILLIS: u32 = 10;
/// Once woken, the kernel thread seems asleep until it gets a processor. It cannot really be asleep again this soon.
const STILL_WAKING: Duration = Duration::from_millis(1);

/// What the clients share of a polled pool.
pub struct Poller {
    pub cpu: Option<usize>,
    /// The io_uring whose thread the others use.
    first: Mutex<Option<OwnedFd>>,
}

impl Poller {
    pub fn new(cpu: Option<usize>) -> Self {
        Self { cpu, first: Mutex::new(None) }
    }

    pub fn attach(&self, counts: ClientCounts) -> io::Result<Polled> {
        let mut first = lock(&self.first);
        let uring = Uring::build(counts, |uring| {
            if let Some(cpu) = self.cpu {
                uring.setup_sqpoll_cpu(cpu as u32);
            }
            if let Some(first) = &*first {
                uring.setup_attach_wq(first.as_raw_fd());
            }
            uring.setup_sqpoll(IDLE_MILLIS)
        });
        let place = self.cpu.map(|cpu| format!(" on CPU {cpu}")).unwrap_or_default();
        let uring = uring.map_err(|error| explain(format_args!("cannot start a polled pool{place}"), error))?;
        if first.is_none() {
            *first = Some(uring.fd().try_clone_to_owned()?);
        }
        Ok(Polled { uring, woke_poller_at: Cell::new(None) })
    }
}

/// One client's polled io_uring.
pub struct Polled {
    pub uring: Uring,
    /// When the client last woke the kernel thread.
    woke_poller_at: Cell<Option<Instant>>,
}

impl RemotePool for Polled {
    fn in_flight(&self) -> usize {
        self.uring.in_flight()
    }

    fn has_work(&self) -> bool {
        self.uring.has_results() || (self.uring.queued() > 0 && self.uring.poller_sleeps())
    }

    fn flush(&self) {
        self.uring.refill();
        if self.uring.queued() > 0
            && self.uring.poller_sleeps()
            && self.woke_poller_at.get().is_none_or(|at| at.elapsed() > STILL_WAKING)
        {
            self.woke_poller_at.set(Some(Instant::now()));
            self.uring.wake_poller();
        }
        if self.uring.has_withheld_results() {
            self.uring.fetch_results();
        }
    }

    unsafe fn reap(&self, scheduler: &Scheduler) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.uring.reap(scheduler, drop) }
    }

    fn prepare_to_sleep(&self, backend: &Backend, _want: usize) -> bool {
        backend.uring().expect("a polled pool cannot go on without io_uring").watch(self.uring.fd());
        // Nothing says when a full queue has room again.
        let all_queued = self.uring.refill();
        self.flush();
        all_queued
    }
}
