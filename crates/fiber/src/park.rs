//! Parking, yielding, sleeping and waking. All of it also works on a plain thread.

#![allow(unsafe_code)] // Stack switching.

use std::time::{Duration, Instant};
use std::{io, thread};

use tollfree_sys::arch::stack_pointer;

use crate::deadline::{deadline, interrupted};
use crate::fiber::{Fiber, State};
use crate::id::FiberId;
use crate::interrupt::earlier;
use crate::running::running;
use crate::scheduler;
use crate::unwinding::{blocks_until, must_not_switch, switch_while_panicking};

/// Whether the caller is a fiber that should let its siblings run while it waits.
///
/// One that is unwinding should not, [at first](crate::blocks_until).
#[inline(always)]
pub fn may_switch() -> bool {
    running().is_some() && !(thread::panicking() && must_not_switch())
}

/// Stops until woken, until `until`, or for no reason.
///
/// A fiber switches even if it is unwinding, because only a sibling may be able to end the wait.
#[inline(always)]
pub fn park(until: Option<Instant>) {
    let Some(fiber) = running() else { return park_thread(until) };
    fiber.set_wake_at(until);
    if let Some(at) = until {
        scheduler::with(|own| own.timers.borrow_mut().arm(fiber, at));
    }
    fiber.state.set(State::Parked);
    if thread::panicking() { switch_while_panicking(fiber, switch) } else { switch(fiber) }
}

#[cold]
fn park_thread(until: Option<Instant>) {
    match until {
        Some(at) => thread::park_timeout(at.saturating_duration_since(Instant::now())),
        None => thread::park(),
    }
}

#[inline(always)]
fn switch(fiber: &Fiber) {
    fiber.depth.set((fiber.yielder.get() as usize).wrapping_sub(stack_pointer()) as u16);
    // SAFETY: `fiber` is the one running, so its yielder is set and is on the present stack.
    unsafe { &*fiber.yielder.get() }.suspend(());
}

/// Lets the other ready fibers run first. On a thread, yields the processor.
#[inline(always)]
pub fn yield_now() {
    match running() {
        Some(fiber) if !thread::panicking() => switch(fiber),
        Some(fiber) if !must_not_switch() => switch_while_panicking(fiber, switch),
        _ => thread::yield_now(),
    }
}

/// Makes one of this thread's fibers ready, if it is parked.
#[inline]
pub fn wake(id: FiberId) {
    scheduler::with(|own| own.wake(id));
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
