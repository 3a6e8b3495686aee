//! Parking, yielding, sleeping and waking. All of it also works on a plain thread.

#![allow(unsafe_code)] // Stack switching.

use std::time::{Duration, Instant};
use std::{io, thread};

use crate::clock::to_nanos;
use crate::deadline::{deadline, interrupted};
use crate::host::host;
use crate::id::FiberId;
use crate::interrupt::earlier;
use crate::running::{on_fiber, with_running};
use crate::scheduler;
use crate::signals::ThreadParker;
use crate::unwinding::{blocks_until, must_not_switch, switch_while_panicking};

/// Whether the caller is a fiber that should let its siblings run while it waits.
///
/// One that is unwinding should not, [at first](crate::blocks_until).
#[inline(always)]
pub fn may_switch() -> bool {
    on_fiber() && !(thread::panicking() && must_not_switch())
}

/// Stops until woken, until `until`, or for no reason.
///
/// A fiber switches even if it is unwinding, because only a sibling may be able to end the wait.
#[inline(always)]
pub fn park(until: Option<Instant>) {
    let switched = with_running(
        #[inline(always)]
        |fiber| {
            fiber.set_wake_at(until);
            if let Some(at) = until {
                scheduler::with(|own| own.timers.borrow_mut().arm(fiber, at));
            }
            // SAFETY: `fiber` is the caller.
            unsafe { if thread::panicking() { switch_while_panicking(fiber, || fiber.park()) } else { fiber.park() } }
        },
    );
    if switched.is_none() {
        park_thread(until);
    }
}

#[cold]
fn park_thread(until: Option<Instant>) {
    if let Some(host) = host() {
        return (host.park)(to_nanos(until));
    }
    if let Some(parker) = ThreadParker::current() {
        return parker.park(until);
    }
    match until {
        Some(at) => thread::park_timeout(at.saturating_duration_since(Instant::now())),
        None => thread::park(),
    }
}

/// Lets the other ready fibers run first. On a thread, yields the processor.
#[inline(always)]
pub fn yield_now() {
    let switched = with_running(
        #[inline(always)]
        |fiber| {
            if thread::panicking() {
                return yield_while_panicking();
            }
            // SAFETY: `fiber` is the caller.
            unsafe { fiber.suspend() }
        },
    );
    if switched.is_none() {
        yield_thread();
    }
}

#[cold]
fn yield_thread() {
    host().map_or_else(thread::yield_now, |host| (host.yield_now)());
}

#[cold]
fn yield_while_panicking() {
    if must_not_switch() {
        return thread::yield_now();
    }
    // SAFETY: `fiber` is the caller.
    with_running(|fiber| switch_while_panicking(fiber, || unsafe { fiber.suspend() }));
}

/// Makes one of this thread's fibers ready, if it is parked.
#[inline]
pub fn wake(id: FiberId) {
    if scheduler::with(|own| own.wake(id)).is_none()
        && let Some(host) = host()
    {
        (host.wake_sibling)(id.0);
    }
}

/// Gives a sibling that is inside [`expirable`](crate::expirable) a deadline of now, which lasts until it leaves that.
pub fn expire(id: FiberId) {
    scheduler::with(|own| {
        let fiber = own.fiber(id);
        fiber.set_deadline(Some(Instant::now()));
        fiber.deadline_was_ahead.set(false);
        own.wake(id);
    });
}

/// Waits for at least `time`.
///
/// # Errors
///
/// `ECANCELED` if the fiber is cancelled, and `TimedOut` if a deadline comes first.
pub fn sleep(time: Duration) -> io::Result<()> {
    let end = Instant::now().checked_add(time);
    interrupted()?;
    loop {
        let until = earlier(end, deadline());
        if may_switch() {
            park(until)
        } else {
            park_thread(earlier(until, blocks_until()))
        }
        if until == end && end.is_some_and(|end| end <= Instant::now()) {
            return Ok(());
        }
        interrupted()?;
    }
}
