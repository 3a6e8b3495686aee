//! Accepting a connection on a fiber. A fiber that has to wait joins its listener's [queue](crate::accept_queue).

#![allow(unsafe_code)] // Calls hold raw pointers.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use tollfree_fiber as fiber;

use crate::accept_queue::AcceptEntry;
use crate::call::{Waiting, attempt_on_fiber, blocking, wait_until_ready};
use crate::client::Client;
use crate::op::{self, Attempt, Op};
use crate::pending::should_stop;
use crate::pool::CallSet;

/// Accepts on a fiber. `waiting` is [`Waiting::Redirected`] for a listener that blocks.
///
/// # Safety
///
/// `op` must accept from `listener`, and its pointers must be valid until this returns.
pub unsafe fn accept(
    client: &Client,
    listener: BorrowedFd<'_>,
    op: Op,
    waiting: Waiting,
    until: Option<Instant>,
) -> Result<usize> {
    fiber::interrupted()?;
    client.count_call(|| op.name());
    let mut entry = None;
    let mut has_waited = false;
    loop {
        // SAFETY: the caller's promise, here and below.
        let outcome = unsafe {
            if waiting == Waiting::Redirected && client.uring_for(Some(CallSet::Accept)).is_none() {
                attempt_on_worker(client, listener.as_raw_fd(), op)
            } else {
                attempt_on_fiber(client, op, waiting, until)
            }
        };
        if !matches!(outcome, Err(Errno::AGAIN | Errno::INTR)) {
            return outcome;
        }
        fiber::interrupted()?;
        // SAFETY: as above. A listener that has been shut down does not block.
        if has_waited && let Some(outcome) = unsafe { op.after_shutdown() } {
            return outcome;
        }
        should_stop(until)?;
        if !has_waited && let Some(queues) = &client.accept_queues {
            entry = AcceptEntry::join(queues, client.scheduler.inbox(), listener);
        }
        has_waited = true;
        // SAFETY: as above.
        unsafe { wait_until_ready(Some(client), op, waiting, until) }?;
        should_stop(until)?;
        if let Some(entry) = &entry {
            entry.defer();
        }
        should_stop(until)?;
    }
}

/// Without an io_uring, `accept` cannot be told not to wait. So a worker takes the risk of losing the race for a
/// connection. It has the contract of [`accept`].
unsafe fn attempt_on_worker(client: &Client, listener: RawFd, op: Op) -> Result<usize> {
    // Siblings go to a worker one at a time, or all but one would block there, out of a cancellation's reach.
    if client.accepting.borrow().contains(&listener) {
        return Err(Errno::AGAIN);
    }
    // SAFETY: the caller's promise.
    unsafe { op::poll(listener, PollFlags::IN, Some(Duration::ZERO)) }?;
    client.accepting.borrow_mut().push(listener);
    // SAFETY: the caller's promise.
    let accepted = blocking(move || unsafe { op.attempt(Attempt::Blocking) });
    client.accepting.borrow_mut().retain(|&fd| fd != listener);
    accepted
}
