//! What running code can do about itself: park, yield, sleep, and learn that it should stop. All of it also works on
//! a plain thread.

#![allow(unsafe_code)] // Stack switching, and the thread's pointer to its running fiber.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use rustix::io::Errno;
use tollfree_sys::arch::stack_pointer;

use crate::cancel::CancelScope;
use crate::fiber::{Fiber, FiberId, State};
use crate::scheduler;
use crate::unwinding::{blocks_until, is_unwinding, must_not_switch, switch_while_panicking};

thread_local! {
    static RUNNING: Cell<*const Fiber> = const { Cell::new(ptr::null()) };
    static THREAD_DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
    static THREAD_DEADLINE_WAS_AHEAD: Cell<bool> = const { Cell::new(false) };
}

/// The running fiber. The reference must not be kept beyond the calling function.
#[inline(always)]
pub(crate) fn running<'a>() -> Option<&'a Fiber> {
    // SAFETY: the pointer is set only during that fiber's turns, and its record outlives it.
    unsafe { RUNNING.get().as_ref() }
}

#[inline(always)]
pub(crate) fn run_as<T>(fiber: &Fiber, turn: impl FnOnce() -> T) -> T {
    RUNNING.set(fiber);
    let outcome = turn();
    RUNNING.set(ptr::null());
    outcome
}

/// Calls `f`, which must not unwind, as if the caller were the plain thread.
pub(crate) fn as_no_fiber<T>(f: impl FnOnce() -> T) -> T {
    let fiber = RUNNING.replace(ptr::null());
    let outcome = f();
    RUNNING.set(fiber);
    outcome
}

/// Makes the running fiber a plain thread for good.
pub(crate) fn forget() {
    THREAD_DEADLINE.set(deadline());
    RUNNING.set(ptr::null());
}

/// Whether the caller is a fiber.
#[inline]
pub fn on_fiber() -> bool {
    running().is_some()
}

/// The lowest address of the calling fiber's stack.
pub fn stack_limit() -> Option<usize> {
    Some(running()?.identity.get()?.guard.1)
}

/// The calling fiber.
#[inline(always)]
pub fn current_id() -> Option<FiberId> {
    running().map(|fiber| fiber.id)
}

/// The value last left for the calling fiber, by [`Scheduler::deliver`](crate::Scheduler::deliver) or [`set_delivered`].
///
/// It is kept with the fiber's record, so that handing out a batch of results touches none of their stacks.
#[inline(always)]
pub fn delivered() -> Option<i32> {
    running().map(|fiber| fiber.delivered.get())
}

/// Replaces the calling fiber's [`delivered`] value. As with `deliver`, only `tollfree-runtime` may.
#[inline(always)]
pub fn set_delivered(value: i32) {
    if let Some(fiber) = running() {
        fiber.delivered.set(value);
    }
}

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

/// The sets of libc's calls that are to park the caller, as bits. A panic's report is written under locks, so an
/// unwinding fiber has none.
#[inline]
pub fn redirected() -> u32 {
    running().filter(|fiber| !is_unwinding(fiber)).map_or(0, |fiber| fiber.redirected.get().into())
}

/// Sets what [`redirected`] says of the calling fiber, and returns what it was.
#[inline]
pub fn replace_redirected(sets: u32) -> u32 {
    running().map_or(0, |fiber| fiber.redirected.replace(sets as u8).into())
}

/// Why a wait was cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupt {
    /// The fiber was cancelled.
    Cancelled,
    /// The deadline passed.
    Deadline,
}

impl From<Interrupt> for Errno {
    fn from(interrupt: Interrupt) -> Self {
        match interrupt {
            // Never EINTR, which `write_all` and its like would retry.
            Interrupt::Cancelled => Errno::CANCELED,
            Interrupt::Deadline => Errno::TIMEDOUT,
        }
    }
}

impl From<Interrupt> for io::Error {
    fn from(interrupt: Interrupt) -> Self {
        Errno::from(interrupt).into()
    }
}

/// Fails if the caller has been cancelled, or its deadline has passed.
#[inline(always)]
pub fn interrupted() -> Result<(), Interrupt> {
    if running().is_some_and(Fiber::cannot_be_interrupted) { Ok(()) } else { check_interrupt() }
}

#[inline(never)]
fn check_interrupt() -> Result<(), Interrupt> {
    if running().is_some_and(|fiber| fiber.cancelled.get()) {
        return Err(Interrupt::Cancelled);
    }
    if deadline().is_some_and(|at| at <= Instant::now()) { Err(Interrupt::Deadline) } else { Ok(()) }
}

/// The earliest deadline around the caller.
#[inline(always)]
pub fn deadline() -> Option<Instant> {
    running().map_or_else(|| THREAD_DEADLINE.get(), |fiber| fiber.deadline())
}

fn set_deadline(at: Option<Instant>) {
    running().map_or_else(|| THREAD_DEADLINE.set(at), |fiber| fiber.set_deadline(at));
}

/// Whether the caller's deadline was still ahead when it was set.
pub(crate) fn deadline_was_ahead() -> bool {
    running().map_or_else(|| THREAD_DEADLINE_WAS_AHEAD.get(), |fiber| fiber.deadline_was_ahead.get())
}

fn set_deadline_was_ahead(deadline_was_ahead: bool) {
    running().map_or_else(
        || THREAD_DEADLINE_WAS_AHEAD.set(deadline_was_ahead),
        |fiber| fiber.deadline_was_ahead.set(deadline_was_ahead),
    );
}

/// The earlier of two limits, where `None` is no limit.
#[inline(always)]
pub fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}

/// Runs `f` with a deadline. From `at` on, its calls and waits fail with [`io::ErrorKind::TimedOut`].
///
/// A result that beats the deadline is still delivered, and so is what a queue already holds under a deadline of now. A
/// loop over a backlog fails within a few items of the deadline, and leaves the rest in the queue. When deadlines nest, the earliest holds. A fiber spawned
/// inside does not inherit it.
pub fn with_deadline<T>(at: Instant, f: impl FnOnce() -> T) -> T {
    with_only_deadline(earlier(deadline(), Some(at)), f)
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

/// Runs `f` so that a sibling can end its waits with [`expire`].
#[inline]
pub fn expirable<T>(f: impl FnOnce() -> T) -> T {
    with_only_deadline(deadline(), f)
}

/// Gives a sibling that is inside [`expirable`] a deadline of now, which lasts until it leaves that.
pub fn expire(id: FiberId) {
    scheduler::with(|own| {
        let fiber = own.fiber(id);
        fiber.set_deadline(Some(Instant::now()));
        fiber.deadline_was_ahead.set(false);
        own.wake(id);
    });
}

/// Runs `f` out of reach of the caller's cancellation and deadline, to clean up. Both hold again afterwards.
///
/// A cancellation that comes meanwhile waits too, and does not reach the scopes that `f` opens. Nothing outside can end
/// a wait inside, so give `f` a [deadline](with_deadline) of its own if it waits for a peer.
///
/// ```
/// # use tollfree_fiber as tollfree;
/// use std::time::{Duration, Instant};
///
/// tollfree::with_deadline(Instant::now(), || {
///     assert!(tollfree::shielded(|| tollfree::sleep(Duration::from_millis(1))).is_ok());
///     assert!(tollfree::sleep(Duration::from_millis(1)).is_err());
/// });
/// ```
pub fn shielded<T>(f: impl FnOnce() -> T) -> T {
    struct Close(Option<std::rc::Rc<CancelScope>>);
    impl Drop for Close {
        fn drop(&mut self) {
            self.0.as_deref().map(CancelScope::close);
        }
    }
    let _shield = Close(CancelScope::open_shield());
    with_only_deadline(None, f)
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
