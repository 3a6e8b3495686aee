//! The thread's pointer to its running fiber.

#![allow(unsafe_code)] // The pointer is followed.

use std::cell::Cell;
use std::ptr;

use crate::fiber::Fiber;
use crate::id::FiberId;

thread_local! {
    static RUNNING: Cell<*const Fiber> = const { Cell::new(ptr::null()) };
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
pub(crate) fn forget_running() {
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
