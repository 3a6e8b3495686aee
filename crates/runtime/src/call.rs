//! The path of one call, from its caller to a pool and back.
//!
//! An io_uring takes the call whole. Elsewhere it is attempted without waiting, and on `EAGAIN` the caller waits for
//! readiness and attempts it again. So a call that waits for a peer never occupies a worker, and can be cancelled.

#![allow(unsafe_code)] // Calls hold raw pointers.

use std::io;
use std::os::fd::BorrowedFd;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use tollfree_fiber as fiber;
use tollfree_fiber::clock::to_nanos;
use tollfree_fiber::host::{as_job, host};

use crate::client::Client;
use crate::file_refs;
use crate::op::{self, Attempt, Op};
use crate::pending::{EXPIRED, should_stop};
use crate::pool::CallSet;

/// How often a redirected wait in an epoll set checks that no other thread has closed its descriptor. The set would not
/// say.
const CHECK_FOR_CLOSE: Duration = Duration::from_millis(500);

/// Where a call may wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    Anywhere,
    /// Not in an io_uring, which would [hold the file](crate::file_refs).
    InEpoll,
    /// The same, for a descriptor that the program may close meanwhile.
    Redirected,
}

/// Makes a call, giving up with `EAGAIN` at `until`.
///
/// `op` is a closure so that each path builds the call for itself. A value that the slow paths shared would have to
/// live on the stack, and be copied and examined there by the fast one.
///
/// # Safety
///
/// The descriptor and the pointers in `op` must be valid until this returns. `op` must only build the call.
#[inline(always)]
pub unsafe fn call(op: impl Fn() -> Op + Copy, until: Option<Instant>) -> io::Result<usize> {
    fiber::interrupted()?;
    let outcome = Client::with_current(
        #[inline(always)]
        |client| {
            let client = client?;
            client.count_call(|| op().name());
            // SAFETY: the caller's promise.
            Some(unsafe { client.uring_for(op().set())?.call(op, until) })
        },
    );
    match outcome {
        // Some kernels do not wait on a non-blocking descriptor.
        None | Some(Err(Errno::AGAIN | Errno::INTR)) => {}
        Some(result) => return result.map_err(to_error),
    }
    // SAFETY: the caller's promise.
    unsafe { by_attempts(op(), Waiting::Anywhere, until) }.map_err(to_error)
}

/// Like [`call`], with the same contract, for a call that must not wait in an io_uring.
pub unsafe fn call_waiting_in_epoll(op: Op, waiting: Waiting, until: Option<Instant>) -> io::Result<usize> {
    fiber::interrupted()?;
    Client::with_current(|client| {
        if let Some(client) = client {
            client.count_call(|| op.name());
        }
    });
    // SAFETY: the caller's promise.
    unsafe { by_attempts(op, waiting, until) }.map_err(to_error)
}

/// Like [`call`], with the same contract, for a call on `file`, which may have a lock.
pub unsafe fn call_lockable(op: Op, file: BorrowedFd<'_>) -> io::Result<usize> {
    fiber::interrupted()?;
    // A worker's call on a stream waits for readiness in the client's io_uring.
    let set = if op.readiness().is_some() { None } else { op.set() };
    // SAFETY: the caller's promise.
    Client::with_current(|client| unsafe {
        let Some(client) = client.filter(|client| client.uring_for(set).is_some()) else {
            return call(|| op, None);
        };
        // A cached read costs less than asking about the lock.
        if client.keeps(CallSet::Read)
            && let Some(count) = op.read_cached()
        {
            client.count_call(|| op.name());
            client.counts.count_syscall();
            fiber::yield_now();
            return Ok(count);
        }
        if file_refs::is_locked(file) { call_waiting_in_epoll(op, Waiting::InEpoll, None) } else { call(|| op, None) }
    })
}

#[cold]
pub fn to_error(errno: Errno) -> io::Error {
    if errno == EXPIRED { Errno::AGAIN } else { errno }.into()
}

/// This and the functions below have the same contract as [`call`].
#[inline(never)]
unsafe fn by_attempts(op: Op, waiting: Waiting, until: Option<Instant>) -> Result<usize> {
    let mut has_waited = false;
    loop {
        // Whenever this fiber has parked, a sibling may have closed the descriptor. Its number may be another file's
        // now.
        fiber::interrupted()?;
        // SAFETY: the caller's promise.
        let outcome = Client::with_current(|client| unsafe {
            match client {
                Some(client) => attempt_on_fiber(client, op, waiting, until),
                None => op.attempt(if host().is_some() || thread_limit(until).is_some() {
                    Attempt::Immediate
                } else {
                    Attempt::Blocking
                }),
            }
        });
        match (outcome, op.readiness()) {
            (Err(Errno::INTR), _) => should_stop(until)?,
            (Err(Errno::AGAIN), Some(_)) => {
                fiber::interrupted()?;
                // SAFETY: the caller's promise.
                if has_waited && let Some(outcome) = unsafe { op.after_shutdown() } {
                    return outcome;
                }
                has_waited = true;
                should_stop(until)?;
                // SAFETY: the caller's promise.
                Client::with_current(|client| unsafe { wait_until_ready(client, op, waiting, until) })?;
            }
            (outcome, _) => return outcome,
        }
    }
}

/// When a wait that blocks the thread must end.
fn thread_limit(until: Option<Instant>) -> Option<Instant> {
    fiber::earlier(fiber::earlier(until, fiber::deadline()), fiber::blocks_until())
}

pub unsafe fn attempt_on_fiber(client: &Client, op: Op, waiting: Waiting, until: Option<Instant>) -> Result<usize> {
    if waiting != Waiting::Anywhere
        && op.set().is_some_and(CallSet::is_net)
        && let Some(uring) = client.uring_for(op.set())
    {
        // SAFETY: the caller's promise.
        return unsafe { uring.try_once(op) };
    }
    // SAFETY: the caller's promise.
    let attempt = move || unsafe { op.attempt(Attempt::Immediate) };
    client.counts.count_syscall();
    let outcome = match (op.set().and_then(|set| client.workers_for(set)), op.set()) {
        (Some(workers), _) => return workers.call(attempt, until),
        // SAFETY: the caller's promise.
        (None, Some(set)) if set.is_file() => match unsafe { op.read_cached() } {
            Some(count) => Ok(count),
            None => return client.nearest_workers(set).call(attempt, until),
        },
        (None, _) => attempt(),
    };
    if outcome != Err(Errno::AGAIN) {
        // Otherwise a fiber whose calls never have to wait would keep the client to itself.
        fiber::yield_now();
    }
    outcome
}

/// Waits until `op` is worth another attempt. May return early.
pub unsafe fn wait_until_ready(
    client: Option<&Client>,
    op: Op,
    waiting: Waiting,
    until: Option<Instant>,
) -> Result<()> {
    let Some((fd, events)) = op.readiness() else { return Ok(()) };
    let uring = client.and_then(|client| client.backend.uring());
    // With no descriptor left for an epoll set, the io_uring has to do.
    let needs_epoll = uring.is_none() || waiting != Waiting::Anywhere;
    let epoll = if needs_epoll { client.and_then(|client| client.backend.epoll().ok()) } else { None };
    // SAFETY: the caller's promise.
    let outcome = unsafe {
        match (epoll, uring) {
            (Some(epoll), _) => loop {
                let check = (waiting == Waiting::Redirected).then(|| Instant::now() + CHECK_FOR_CLOSE);
                match epoll.wait_until_ready(fd, events, matches!(op, Op::Accept { .. }), fiber::earlier(until, check))
                {
                    Err(EXPIRED) if should_stop(until).is_ok() && epoll.contains(fd) => {}
                    Err(EXPIRED) => break should_stop(until).and(Err(Errno::BADF)),
                    outcome => break outcome,
                }
            },
            (None, Some(uring)) => uring.call(|| Op::Poll { fd, events }, until),
            (None, None) => match (host(), thread_limit(until)) {
                (Some(host), limit) => tollfree_sys::decode((host.ready)(fd, events.bits(), to_nanos(limit))),
                (None, limit) => op::poll(fd, events, limit.map(|at| at.saturating_duration_since(Instant::now()))),
            },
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
    on_worker(CallSet::Blocking, f)
}

/// [`blocking`], on the workers that take this set, if it has any.
pub(crate) fn on_worker<T: Send>(set: CallSet, f: impl FnOnce() -> T + Send) -> T {
    Client::with_current(|client| {
        let host = host();
        if client.is_none() && host.is_none() {
            return f();
        }
        let (mut f, mut outcome) = (Some(f), None);
        let mut work = || outcome = f.take().map(|f| panic::catch_unwind(AssertUnwindSafe(f)));
        if let Some(client) = client {
            client.nearest_workers(set).run(&mut work);
        } else if let Some(host) = host {
            // SAFETY: the closure is `Send`, and the host returns once it has ended.
            as_job(&mut work, |job, argument| unsafe { (host.work)(job, argument) });
        }
        outcome.expect("the worker ran it").unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}
