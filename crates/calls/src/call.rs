//! The way of one call, from its caller to a pool and back.
//!
//! A ring takes the call whole. Everywhere else it is attempted without waiting, and on `EAGAIN` the caller waits for
//! readiness and attempts it again. So a call that waits for a peer never occupies a worker, and can be cancelled.

#![allow(unsafe_code)] // Calls hold raw pointers.

use std::io;
use std::os::fd::RawFd;
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use tollfree_fiber as fiber;

use crate::client::{Client, Own};
use crate::op::{self, Attempt, Op};
use crate::pool::Set;
use crate::ticket::{EXPIRED, should_stop};

/// Makes a call, giving up with `EAGAIN` at `until`.
///
/// `op` is a closure so that each path builds the call for itself. A value that the slow paths shared would have to live
/// on the stack, and be copied and examined there by the fast one.
///
/// # Safety
///
/// The descriptor and the pointers in `op` must be valid until this returns.
#[inline(always)]
pub unsafe fn call(op: impl Fn() -> Op + Copy, until: Option<Instant>) -> io::Result<usize> {
    fiber::interrupted()?;
    let client = Client::current();
    if let Some(client) = client {
        client.tally.call();
        client.scheduler.tracer.call(|| op().name());
        if let Some(ring) = client.ring_for(op().set()) {
            // SAFETY: the caller's promise.
            match unsafe { ring.call(op, until) } {
                // Some kernels do not wait on a non-blocking descriptor.
                Err(Errno::AGAIN | Errno::INTR) => {}
                result => return result.map_err(to_error),
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { by_attempts(client, op(), until) }.map_err(to_error)
}

#[cold]
fn to_error(errno: Errno) -> io::Error {
    if errno == EXPIRED { Errno::AGAIN } else { errno }.into()
}

/// This and the functions below have the same contract as [`call`].
#[inline(never)]
unsafe fn by_attempts(client: Option<&Client>, op: Op, until: Option<Instant>) -> Result<usize> {
    let limit = fiber::earlier(until, fiber::deadline());
    let mut has_waited = false;
    loop {
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match client {
                Some(client) => attempt_on_fiber(client, op, until),
                None => op.attempt(if limit.is_some() { Attempt::Immediate } else { Attempt::Blocking }),
            }
        };
        match (outcome, op.readiness()) {
            (Err(Errno::INTR), _) => should_stop(until)?,
            (Err(Errno::AGAIN), Some((fd, events))) => {
                // SAFETY: the caller's promise.
                if has_waited && let Some(outcome) = unsafe { op.after_shutdown() } {
                    return outcome;
                }
                has_waited = true;
                should_stop(until)?;
                // SAFETY: the caller's promise.
                unsafe { wait_until_ready(client, fd, events, until) }?;
            }
            (outcome, _) => return outcome,
        }
    }
}

unsafe fn attempt_on_fiber(client: &Client, op: Op, until: Option<Instant>) -> Result<usize> {
    // SAFETY: the caller's promise.
    let attempt = move || unsafe { op.attempt(Attempt::Immediate) };
    client.tally.crossing();
    let outcome = match (op.set().and_then(|set| client.workers_for(set)), op.set()) {
        (Some(workers), _) => return workers.call(attempt, until),
        // SAFETY: the caller's promise.
        (None, Some(Set::File)) => match unsafe { op.read_cached() } {
            Some(count) => Ok(count),
            None => return client.blocking_workers().call(attempt, until),
        },
        (None, _) => attempt(),
    };
    if outcome != Err(Errno::AGAIN) {
        // Or a fiber whose calls never have to wait would keep the client to itself.
        fiber::yield_now();
    }
    outcome
}

/// May return early.
unsafe fn wait_until_ready(
    client: Option<&Client>,
    fd: RawFd,
    events: PollFlags,
    until: Option<Instant>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let outcome = unsafe {
        match client.map(|client| &client.own) {
            Some(Own::Ring(ring)) => ring.call(|| Op::Poll { fd, events }, until),
            Some(Own::Epoll(epoll)) => epoll.wait_until_ready(fd, events, until),
            None => {
                let limit = fiber::earlier(until, fiber::deadline());
                op::poll(fd, events, limit.map(|limit| limit.saturating_duration_since(Instant::now())))
            }
        }
    };
    match outcome {
        Ok(_) | Err(Errno::AGAIN | Errno::INTR) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Runs `f` on a worker thread, while the caller's siblings carry on. Off a fiber, it just calls `f`.
///
/// Use it for long computations and for libraries that block. It always runs `f` to its end: no cancellation or
/// deadline reaches it.
///
/// # Panics
///
/// A panic in `f` continues in the caller.
pub fn blocking<T: Send>(f: impl FnOnce() -> T + Send) -> T {
    let Some(client) = Client::current() else { return f() };
    let (mut f, mut outcome) = (Some(f), None);
    client.blocking_workers().run(&mut || outcome = f.take().map(|f| panic::catch_unwind(AssertUnwindSafe(f))));
    outcome.expect("the worker ran it").unwrap_or_else(|payload| panic::resume_unwind(payload))
}
