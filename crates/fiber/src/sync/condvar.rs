//! The condition variable.

use std::{fmt, io};

use crate::lock;
use crate::sync::locks::MutexGuard;
use crate::sync::waiters::{WaitKind, Waiters};

/// Waits for a change to what a [`Mutex`](super::Mutex) guards.
pub struct Condvar(std::sync::Mutex<Waiters>);

impl Condvar {
    /// A condition variable with no waiters.
    pub const fn new() -> Self {
        Self(std::sync::Mutex::new(Waiters::new()))
    }

    /// Unlocks, waits to be notified, and locks again. After a cancellation or a deadline the lock is held too, and
    /// no notification has been used up.
    pub fn wait<'a, T: ?Sized>(&self, guard: MutexGuard<'a, T>) -> (MutexGuard<'a, T>, io::Result<()>) {
        let mutex = guard.mutex;
        let entry = lock(&self.0).join(1);
        drop(guard);
        let outcome = entry.wait(&self.0, |waiters| waiters, WaitKind::Interruptible).1;
        (mutex.lock(), outcome.map_err(Into::into))
    }

    /// [Waits](Self::wait) for as long as `condition` holds. For a time-out, call it inside `with_deadline`.
    pub fn wait_while<'a, T: ?Sized>(
        &self,
        mut guard: MutexGuard<'a, T>,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> (MutexGuard<'a, T>, io::Result<()>) {
        let mut outcome = Ok(());
        while condition(&mut guard) {
            if outcome.is_err() {
                return (guard, outcome);
            }
            (guard, outcome) = self.wait(guard);
        }
        (guard, Ok(()))
    }

    /// Wakes the longest waiter.
    pub fn notify_one(&self) {
        lock(&self.0).wake_one();
    }

    /// Wakes every waiter.
    pub fn notify_all(&self) {
        lock(&self.0).wake_all();
    }
}

impl Default for Condvar {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Condvar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Condvar").finish_non_exhaustive()
    }
}
