//! The interface of a pool that makes its calls on other threads.

#![allow(unsafe_code)] // A result lets a fiber free what its call borrowed.

use tollfree_fiber::Scheduler;

use crate::backend::Backend;

/// One client's handle on a polled pool or a pool of workers.
pub trait RemotePool {
    fn in_flight(&self) -> usize;

    /// Whether `flush` or `reap` has anything to do. It must not enter the kernel.
    fn has_work(&self) -> bool;

    /// Hands the queued calls to the pool.
    fn flush(&self);

    /// Wakes the fibers whose calls have ended, and returns their number.
    ///
    /// # Safety
    ///
    /// Every call in flight here must be that of one of `scheduler`'s fibers.
    unsafe fn reap(&self, scheduler: &Scheduler) -> usize;

    /// Arranges for a sleep in `backend` to end by the time that `want` more results are in. Returns `false` if the
    /// client must not sleep.
    fn prepare_to_sleep(&self, backend: &Backend, want: usize) -> bool;
}
