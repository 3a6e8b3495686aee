//! One client's side of a pool of worker threads: jobs go out in batches, and come back one by one.

#![allow(unsafe_code)] // A job borrows from the stack of a parked fiber.

use std::cell::{Cell, RefCell};
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustix::io::{Errno, Result};
use tollfree_fiber::{FiberId, Inbox, Scheduler, lock};

use crate::backend::Backend;
use crate::job::{Job, Returns, Work};
use crate::pending::{PendingCall, PendingIn};
use crate::remote_pool::RemotePool;
use crate::threads::Threads;

pub struct Workers {
    threads: Arc<Threads>,
    batch: RefCell<Vec<Job>>,
    in_flight: Cell<usize>,
    returns: Arc<Returns>,
    /// Swapped with the list of finished fibers, so that neither is allocated again.
    spare: RefCell<Vec<FiberId>>,
}

impl Workers {
    pub fn new(threads: Arc<Threads>, inbox: Arc<Inbox>) -> Self {
        let returns = Arc::new(Returns { done: Mutex::default(), any: AtomicBool::new(false), inbox });
        Self { threads, batch: RefCell::default(), in_flight: Cell::new(0), returns, spare: RefCell::default() }
    }

    /// Runs `work` on a worker, and parks until it has ended.
    pub fn run(&self, work: &mut Work<'_>) {
        let pending = PendingCall::new(PendingIn::Other);
        // SAFETY: the wait ends only when the job has come back.
        unsafe { self.queue(work, pending) };
        pending.wait_uninterruptibly();
    }

    /// Makes a system call on a worker. It can be recalled until a worker has taken it.
    pub fn call(&self, call: impl Fn() -> Result<usize> + Send, until: Option<Instant>) -> Result<usize> {
        let (pending, mut outcome) = (PendingCall::new(PendingIn::Other), Err(Errno::CANCELED));
        let place = &mut outcome;
        let mut work = move || *place = call();
        // SAFETY: the wait ends only when this job has come back or has been withdrawn. Clients share the queue and each
        // numbers its own fibers, so a job is known by both.
        unsafe { self.queue(&mut work, pending) };
        pending.wait(until, || {
            self.flush();
            if self.threads.withdraw(|job| job.fiber == pending.fiber && Arc::ptr_eq(&job.returns, &self.returns)) {
                self.in_flight.set(self.in_flight.get() - 1);
                // SAFETY: the job has left the queue, and no worker has it.
                unsafe { pending.withdrawn() };
            }
        })?;
        outcome
    }

    /// # Safety
    ///
    /// `work` must stay in place and unused until the ticket has its result.
    unsafe fn queue(&self, work: &mut Work<'_>, pending: PendingCall) {
        // SAFETY: only the lifetime changes, and the caller answers for it.
        let work = unsafe { mem::transmute::<*mut Work<'_>, *mut Work<'static>>(work) };
        self.batch.borrow_mut().push(Job { work, fiber: pending.fiber, returns: self.returns.clone() });
        self.in_flight.set(self.in_flight.get() + 1);
    }
}

impl RemotePool for Workers {
    fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    fn has_work(&self) -> bool {
        // Relaxed: see `Job::run`.
        !self.batch.borrow().is_empty() || self.returns.any.load(Ordering::Relaxed)
    }

    fn flush(&self) {
        let mut batch = self.batch.borrow_mut();
        if !batch.is_empty() {
            self.threads.submit(batch.drain(..));
        }
    }

    fn reap(&self, scheduler: &Scheduler) -> usize {
        // Relaxed, here and below: see `Job::run`. `prepare_to_sleep` takes the lock, so it misses nothing.
        if !self.returns.any.load(Ordering::Relaxed) {
            return 0;
        }
        let mut fibers = self.spare.borrow_mut();
        let mut done = lock(&self.returns.done);
        mem::swap(&mut done.fibers, &mut fibers);
        done.wanted = None;
        self.returns.any.store(false, Ordering::Relaxed);
        drop(done);
        let count = fibers.len();
        fibers.drain(..).for_each(|fiber| scheduler.deliver(fiber, 0));
        self.in_flight.set(self.in_flight.get() - count);
        count
    }

    fn prepare_to_sleep(&self, _backend: &Backend, want: usize) -> bool {
        let mut done = lock(&self.returns.done);
        done.wanted = (done.fibers.len() < want).then_some(want);
        done.wanted.is_some()
    }
}
