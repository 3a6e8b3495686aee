//! Locking that ignores poison.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No code that can panic runs half-way through a change.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
