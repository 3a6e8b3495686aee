//! The caller's deadline, and the check for a deadline or a cancellation. A plain thread has a deadline too.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::clock::{to_instant, to_nanos};
use crate::fiber::Fiber;
use crate::host::{caller_id, host};
use crate::interrupt::{Interrupt, earlier};
use crate::running::with_running;
use crate::signals::{Watch, signalled_at, with_watch};

thread_local! {
    static THREAD_DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
    static THREAD_DEADLINE_WAS_AHEAD: Cell<bool> = const { Cell::new(false) };
}

/// Fails if the caller has been cancelled, or its deadline has passed.
#[inline(always)]
pub fn interrupted() -> Result<(), Interrupt> {
    if with_running(Fiber::cannot_be_interrupted) == Some(true) { Ok(()) } else { check_interrupt() }
}

#[inline(never)]
fn check_interrupt() -> Result<(), Interrupt> {
    if with_running(|fiber| fiber.cancelled.get()).unwrap_or_else(|| host().is_some_and(|host| (host.is_cancelled)())) {
        return Err(Interrupt::Cancelled);
    }
    if deadline().is_some_and(|at| at <= Instant::now()) { Err(Interrupt::Deadline) } else { Ok(()) }
}

/// The earliest deadline around the caller.
#[inline(always)]
pub fn deadline() -> Option<Instant> {
    with_running(Fiber::deadline).unwrap_or_else(thread_deadline)
}

#[inline(never)]
fn thread_deadline() -> Option<Instant> {
    match host() {
        Some(host) => to_instant((host.deadline)()),
        None => earlier(THREAD_DEADLINE.get(), signalled_at()),
    }
}

pub(crate) fn set_deadline(at: Option<Instant>) {
    with_running(|fiber| fiber.set_deadline(at)).unwrap_or_else(|| match host() {
        Some(host) => (host.set_deadline)(to_nanos(at)),
        None => THREAD_DEADLINE.set(at),
    });
}

/// Whether the caller's deadline was still ahead when it was set.
pub(crate) fn deadline_was_ahead() -> bool {
    with_running(|fiber| fiber.deadline_was_ahead.get()).unwrap_or_else(|| THREAD_DEADLINE_WAS_AHEAD.get())
}

fn set_deadline_was_ahead(was_ahead: bool) {
    with_running(|fiber| fiber.deadline_was_ahead.set(was_ahead))
        .unwrap_or_else(|| THREAD_DEADLINE_WAS_AHEAD.set(was_ahead));
}

/// Runs `f` with a deadline. From `at` on, its calls and waits fail with [`TimedOut`](std::io::ErrorKind::TimedOut).
///
/// A result that beats the deadline is still delivered, and so is what a queue already holds under a deadline of now. A
/// loop over a backlog fails within a few items of the deadline, and leaves the rest in the queue. When deadlines nest,
/// the earliest holds. A fiber spawned inside does not inherit it.
pub fn with_deadline<T>(at: Instant, f: impl FnOnce() -> T) -> T {
    with_only_deadline(earlier(deadline(), Some(at)), f)
}

/// [`with_deadline`], at this long from now.
pub fn with_timeout<T>(time: Duration, f: impl FnOnce() -> T) -> T {
    with_only_deadline(earlier(deadline(), Instant::now().checked_add(time)), f)
}

/// Runs `f` so that on a plain thread a signal handler ends its waits, as a deadline would. Says whether one did.
#[inline]
pub fn ending_on_signal<T>(f: impl FnOnce() -> T) -> (T, bool) {
    if caller_id().is_some() {
        return (f(), false);
    }
    // A nested deadline may put the signal's time back in place of the thread's own.
    let own = THREAD_DEADLINE.get();
    let (outcome, watch) = with_watch(Watch::On, f);
    THREAD_DEADLINE.set(own);
    (outcome, watch != Watch::On)
}

/// Runs `f` with this deadline or none, in place of those around the caller.
pub(crate) fn with_only_deadline<T>(at: Option<Instant>, f: impl FnOnce() -> T) -> T {
    struct Restore(Option<Instant>, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            set_deadline(self.0);
            set_deadline_was_ahead(self.1);
        }
    }
    let outer = Restore(deadline(), deadline_was_ahead());
    if at != outer.0 {
        set_deadline(at);
        set_deadline_was_ahead(at.is_some_and(|at| Instant::now() < at));
    }
    f()
}

/// Runs `f` so that a sibling can end its waits with [`expire`](crate::expire).
#[inline]
pub fn expirable<T>(f: impl FnOnce() -> T) -> T {
    with_only_deadline(deadline(), f)
}

/// Gives the thread the running fiber's deadline, for a fiber that is about to carry on as that thread.
pub(crate) fn inherit_deadline() {
    THREAD_DEADLINE.set(deadline());
}
