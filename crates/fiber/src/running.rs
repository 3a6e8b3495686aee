//! The thread's pointer to its running fiber.

#![allow(unsafe_code)] // The pointer is followed.

use std::cell::Cell;
use std::mem::offset_of;
use std::ptr;

use tollfree_observe::group::Client;

use crate::fiber::Fiber;
use crate::id::FiberId;

thread_local! {
    static RUNNING: Cell<*const Fiber> = const { Cell::new(ptr::null()) };
}

/// Calls `f` with the record of the calling fiber, if the caller is a fiber.
#[inline(always)]
pub(crate) fn with_running<T>(f: impl FnOnce(&Fiber) -> T) -> Option<T> {
    // SAFETY: the pointer is set only during that fiber's turns. `f` runs on the fiber's stack, and the record outlives
    // the fiber.
    Some(f(unsafe { RUNNING.get().as_ref() }?))
}

/// Gives a fiber one turn. Returns whether it has ended.
///
/// # Safety
///
/// As for [`Fiber::resume`], and the caller must not be a fiber.
#[inline(always)]
pub(crate) unsafe fn run_turn(fiber: &Fiber) -> bool {
    RUNNING.set(fiber);
    // SAFETY: the caller's promise.
    let has_ended = unsafe { fiber.resume() };
    RUNNING.set(ptr::null());
    has_ended
}

/// Calls `f` as if the caller were the plain thread.
pub(crate) fn as_no_fiber<T>(f: impl FnOnce() -> T) -> T {
    struct Restore(*const Fiber);
    impl Drop for Restore {
        fn drop(&mut self) {
            RUNNING.set(self.0);
        }
    }
    let _restore = Restore(RUNNING.replace(ptr::null()));
    f()
}

/// Makes the running fiber a plain thread for good.
///
/// # Safety
///
/// Its siblings must never run again: it no longer waits for those that borrow from it.
pub(crate) unsafe fn forget_running() {
    RUNNING.set(ptr::null());
}

/// Tells readers of a client's row where to find the name of this thread's running fiber.
pub fn show_running(row: &Client) {
    row.label_offset.set(offset_of!(Fiber, label) as u64);
    row.running.set(RUNNING.with(|running| running.as_ptr().addr()) as u64);
}

/// Whether the caller is a fiber.
#[inline]
pub fn on_fiber() -> bool {
    !RUNNING.get().is_null()
}

/// The lowest address of the calling fiber's stack.
pub fn stack_limit() -> Option<usize> {
    Some(with_running(|fiber| fiber.identity.get())??.guard.1)
}

/// The calling fiber.
#[inline(always)]
pub fn current_id() -> Option<FiberId> {
    with_running(|fiber| fiber.id)
}

/// The value last left for the calling fiber, by [`Scheduler::deliver`](crate::Scheduler::deliver) or
/// [`set_delivered`].
///
/// It is kept with the fiber's record, so that handing out a batch of results touches none of their stacks.
#[inline(always)]
pub fn delivered() -> Option<i32> {
    with_running(Fiber::delivered)
}

/// Replaces the calling fiber's [`delivered`] value.
///
/// # Safety
///
/// A fiber that has lent memory for a call goes by this value to learn that the call is over. So the fiber must have no
/// call in flight, or that call must have finished with all that it borrows.
#[inline(always)]
pub unsafe fn set_delivered(value: i32) {
    // SAFETY: the caller's promise.
    with_running(|fiber| unsafe { fiber.set_delivered(value) });
}
