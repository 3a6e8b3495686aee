//! Waiting for readiness where io_uring is refused, or [must not hold the file](crate::file_refs).
//!
//! Each wait arms its descriptor afresh, for one event. Nothing is remembered about a descriptor that nobody waits
//! for, so closing one, on any thread, needs no notice. An event left from a number's earlier use costs one attempt.

#![allow(unsafe_code)] // Descriptors are held by number.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use tollfree_fiber::{FiberId, Scheduler};
use tollfree_sys::arch::syscall;

use crate::counters::ClientCounts;
use crate::op::note_if_signal;
use crate::pending::{PendingCall, PendingIn};
use crate::uring::MAX_BATCH;

const WAKE: u64 = u64::MAX;

/// `epoll_ctl`, unseen by the preloaded library. That would give up a connection which a redirected call only waits for.
pub fn control(set: &OwnedFd, operation: i32, fd: RawFd, data: u64, events: EventFlags) -> Result<()> {
    let event = libc::epoll_event { events: events.bits(), u64: data };
    let arguments = [set.as_raw_fd() as usize, operation as usize, fd as usize, &raw const event as usize];
    // SAFETY: the kernel reads only the event, and only watches the descriptor.
    unsafe { syscall(libc::SYS_epoll_ctl, arguments) }.map(drop)
}

struct Interest {
    fiber: FiberId,
    wants: EventFlags,
    is_exclusive: bool,
}

pub struct Epoll {
    epoll: OwnedFd,
    waiters: RefCell<HashMap<RawFd, Vec<Interest>>>,
    in_flight: Cell<usize>,
    events: RefCell<Vec<Event>>,
    counts: ClientCounts,
}

impl Epoll {
    pub fn new(counts: ClientCounts) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let events = RefCell::new(Vec::with_capacity(MAX_BATCH));
        Ok(Self { epoll, waiters: RefCell::default(), in_flight: Cell::new(0), events, counts })
    }

    /// Makes the set's waits end when `wake_fd` is written to.
    pub fn watch_wake_fd(&self, wake_fd: BorrowedFd<'_>) -> io::Result<()> {
        // Each write is an edge, so the eventfd never has to be read.
        Ok(epoll::add(&self.epoll, wake_fd, EventData::new_u64(WAKE), EventFlags::IN | EventFlags::ET)?)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Whether `fd` still is the file that was last waited for under that number. Closing a file takes it out of the
    /// set.
    ///
    /// # Safety
    ///
    /// As for [`Self::update`].
    pub unsafe fn contains(&self, fd: RawFd) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.update(fd, libc::EPOLL_CTL_MOD) }.is_ok()
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    /// Parks until `fd` may be ready.
    ///
    /// An event wakes only the first exclusive waiter. The next is woken if the descriptor is still ready in the next
    /// round, so no event is lost with a waiter that fails or gives up.
    ///
    /// # Safety
    ///
    /// `fd` must stay open until this returns.
    pub unsafe fn wait_until_ready(
        &self,
        fd: RawFd,
        events: PollFlags,
        is_exclusive: bool,
        until: Option<Instant>,
    ) -> Result<usize> {
        // SAFETY: every path below waits for the result, or withdraws the call.
        let pending = unsafe { PendingCall::new(PendingIn::Other) };
        // The two kinds of flag have the same values.
        let wants = EventFlags::from_bits_retain(events.bits().into());
        self.waiters.borrow_mut().entry(fd).or_default().push(Interest { fiber: pending.fiber, wants, is_exclusive });
        self.in_flight.set(self.in_flight.get() + 1);
        let withdraw = || self.remove(fd, |waiter| waiter.fiber == pending.fiber);
        if let Err(error) = self.arm(fd) {
            withdraw();
            return Err(error);
        }
        pending.wait(until, || {
            withdraw();
            // SAFETY: the set no longer lists this fiber, and never had more than its number.
            unsafe { pending.withdrawn() };
        })
    }

    /// Asks for one event of any kind that a waiter on `fd` wants.
    fn arm(&self, fd: RawFd) -> Result<()> {
        if !self.waiters.borrow().contains_key(&fd) {
            return Ok(());
        }
        // SAFETY: `fd` has a waiter, which made that promise to `wait_until_ready`.
        unsafe {
            match self.update(fd, libc::EPOLL_CTL_MOD) {
                Err(Errno::NOENT) => self.update(fd, libc::EPOLL_CTL_ADD),
                outcome => outcome,
            }
        }
    }

    /// # Safety
    ///
    /// `fd` must have been lent for a call that has yet to return.
    unsafe fn update(&self, fd: RawFd, operation: i32) -> Result<()> {
        let waiters = self.waiters.borrow();
        let wanted = waiters.get(&fd).into_iter().flatten().fold(EventFlags::ONESHOT, |all, waiter| all | waiter.wants);
        self.counts.count_syscall();
        // If a redirected program has closed the descriptor, the kernel refuses the number or reports an event for nothing.
        control(&self.epoll, operation, fd, fd as u64, wanted)
    }

    /// Removes the waiters on `fd` that `leaves` picks, and returns their number.
    fn remove(&self, fd: RawFd, mut leaves: impl FnMut(&Interest) -> bool) -> usize {
        let mut all = self.waiters.borrow_mut();
        let Some(waiters) = all.get_mut(&fd) else { return 0 };
        let before = waiters.len();
        waiters.retain(|waiter| !leaves(waiter));
        let count = before - waiters.len();
        if waiters.is_empty() {
            all.remove(&fd);
        }
        self.in_flight.set(self.in_flight.get() - count);
        count
    }

    /// Collects events. If `want` is not zero, waits for one or for `timeout`.
    pub fn submit_and_wait(&self, want: usize, timeout: Option<Duration>) {
        if want == 0 && self.in_flight() == 0 {
            return;
        }
        let mut timeout = if want == 0 { Some(Duration::ZERO) } else { timeout };
        // `epoll_wait` counts in milliseconds, and filters that refuse io_uring often refuse `epoll_pwait2` too.
        match timeout {
            Some(long) if long >= Duration::from_millis(1) => {
                timeout = Some(Duration::from_millis(long.as_millis().min(i32::MAX as u128) as u64));
            }
            Some(short) if !short.is_zero() => {
                self.counts.count_syscall();
                let mut own = [PollFd::new(&self.epoll, PollFlags::IN)];
                let short = Timespec::try_from(short).ok();
                if rustix::event::poll(&mut own, short.as_ref()).inspect_err(|&error| note_if_signal(error)) != Ok(1) {
                    return;
                }
                timeout = Some(Duration::ZERO);
            }
            _ => {}
        }
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        self.counts.count_syscall();
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events.borrow_mut()), timeout.as_ref()) {
            Ok(_) => {}
            Err(Errno::INTR) => tollfree_fiber::note_signal(),
            Err(error) => panic!("epoll stopped working while in use: {error}"),
        }
    }

    /// Wakes the waiters that the collected events are for, and returns their number.
    ///
    /// # Safety
    ///
    /// Every call in flight here must be that of one of `scheduler`'s fibers.
    pub unsafe fn reap(&self, scheduler: &Scheduler) -> usize {
        // SAFETY: each waiter is removed as it is woken, and a wait for readiness borrows no memory.
        let wake = |waiter: &Interest| unsafe { scheduler.deliver(waiter.fiber, 0) };
        let mut count = 0;
        for Event { flags, data, .. } in self.events.borrow_mut().drain(..).filter(|event| { event.data }.u64() != WAKE)
        {
            let fd = data.u64() as RawFd;
            let mut woke_exclusive = false;
            count += self.remove(fd, |waiter| {
                let is_ready = flags.intersects(waiter.wants | EventFlags::ERR | EventFlags::HUP);
                if !is_ready || (waiter.is_exclusive && woke_exclusive) {
                    return false;
                }
                woke_exclusive |= waiter.is_exclusive;
                wake(waiter);
                true
            });
            if self.arm(fd).is_err() {
                // Each waiter will meet the error when it arms for itself.
                count += self.remove(fd, |waiter| {
                    wake(waiter);
                    true
                });
            }
        }
        count
    }
}
