//! One client's handle on a pool of worker threads: jobs go out in batches, and come back one by one.

#![allow(unsafe_code)] // A job borrows from the stack of a parked fiber.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

use rustix::io::{Errno, Result};
use tollfree_fiber::{FiberId, Inbox, Scheduler};
use tollfree_sys::fd::Owned;

use crate::backend::Backend;
use crate::job::{FinishedJobs, Job, Work};
use crate::pending::{PendingCall, PendingIn};
use crate::remote_pool::RemotePool;
use crate::threads::Threads;

pub struct Workers {
    threads: Arc<Threads>,
    batch: RefCell<Vec<Job>>,
    in_flight: Cell<usize>,
    finished: Arc<FinishedJobs>,
    /// Swapped with the list of finished fibers, so that neither is allocated again.
    spare: RefCell<Vec<FiberId>>,
}

impl Workers {
    pub fn new(threads: Arc<Threads>, inbox: Arc<Inbox>) -> Self {
        let finished = Arc::new(FinishedJobs::new(inbox));
        Self { threads, batch: RefCell::default(), in_flight: Cell::new(0), finished, spare: RefCell::default() }
    }

    /// Runs `work` on a worker, and parks until it has ended.
    pub fn run(&self, work: &mut Work<'_>) {
        // SAFETY: the wait ends only when the job has come back.
        unsafe { self.queue(work) }.wait_uninterruptibly();
    }

    /// Makes a system call on a worker. The call can be cancelled until a worker has taken it.
    pub fn call(&self, call: impl Fn() -> Result<usize> + Send, until: Option<Instant>) -> Result<usize> {
        let mut outcome = Err(Errno::CANCELED);
        let place = &mut outcome;
        let mut work = move || *place = call();
        // SAFETY: the wait ends only when this job has come back or has been withdrawn.
        let pending = unsafe { self.queue(&mut work) };
        pending.wait(until, || {
            self.flush();
            if self.threads.withdraw(|job| job.is_for(pending.fiber, &self.finished)) {
                self.in_flight.set(self.in_flight.get() - 1);
                // SAFETY: the job has left the queue, and no worker has it.
                unsafe { pending.withdrawn() };
            }
        })?;
        outcome
    }

    /// Has a worker close these.
    pub fn close(&self, fds: Vec<Owned>) {
        self.batch.borrow_mut().push(Job::Close(fds));
        self.flush();
    }

    /// # Safety
    ///
    /// The caller must wait for the result next, and `work` must stay in place and unused until that is in.
    unsafe fn queue(&self, work: &mut Work<'_>) -> PendingCall {
        // SAFETY: the caller's promise.
        let pending = unsafe { PendingCall::new(PendingIn::Other) };
        // SAFETY: the caller's promise. The result comes only once the job is listed as finished, or has been dropped.
        let job = unsafe { Job::new(work, pending.fiber, self.finished.clone()) };
        self.batch.borrow_mut().push(job);
        self.in_flight.set(self.in_flight.get() + 1);
        pending
    }
}

impl RemotePool for Workers {
    fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    fn has_work(&self) -> bool {
        !self.batch.borrow().is_empty() || self.finished.has_any()
    }

    fn flush(&self) {
        let mut batch = self.batch.borrow_mut();
        if !batch.is_empty() {
            self.threads.submit(batch.drain(..));
        }
    }

    unsafe fn reap(&self, scheduler: &Scheduler) -> usize {
        if !self.finished.has_any() {
            return 0;
        }
        let mut fibers = self.spare.borrow_mut();
        self.finished.take(&mut fibers);
        let count = fibers.len();
        for &fiber in fibers.iter() {
            // SAFETY: the fiber's job has run, and the caller answers for the scheduler.
            unsafe { scheduler.deliver(fiber, 0) };
        }
        self.in_flight.set(self.in_flight.get() - count);
        count
    }

    fn prepare_to_sleep(&self, _backend: &Backend, want: usize) -> bool {
        self.finished.request_wakeup(want)
    }
}
