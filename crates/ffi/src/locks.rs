//! Mutexes and condition variables. C has no guards, so a mutex keeps its holder's.

use std::ffi::c_int;

use libc::{EBUSY, EDEADLK, EPERM};
use tollfree::sync::{self, Condvar, MutexGuard};

use crate::arguments::{free_shared, given, shared};
use crate::failure::{Result, refuse};
use crate::fiber::Caller;
use crate::outcome::{handle, shared_handle, status};
use crate::waits::within_timeout;

export!(tollfree_mutex_new, tollfree_mutex_free, tollfree_mutex_lock, tollfree_mutex_trylock, tollfree_mutex_unlock);
export!(tollfree_cond_new, tollfree_cond_free, tollfree_cond_wait, tollfree_cond_signal, tollfree_cond_broadcast);

/// A lock of this crate's own, which is never held across a switch.
#[derive(Default)]
pub struct ShortLock<T>(std::sync::Mutex<T>);

impl<T> ShortLock<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn lock(&self) -> std::sync::MutexGuard<'_, T> {
        tollfree_fiber::lock(&self.0)
    }
}

/// A locked mutex cannot be freed, so its guard may borrow it for `'static`.
#[derive(Default)]
struct Mutex {
    holder: ShortLock<Option<(Caller, Guard)>>,
    lock: sync::Mutex<()>,
}

type Guard = MutexGuard<'static, ()>;

impl Mutex {
    fn store_guard(&self, guard: Guard) {
        *self.holder.lock() = Some((Caller::current(), guard));
    }

    fn take_guard(&self) -> Result<Guard> {
        let held = self.holder.lock().take_if(|(holder, _)| *holder == Caller::current());
        held.map_or_else(|| refuse(EPERM, "the caller does not hold the mutex"), |(_, guard)| Ok(guard))
    }

    fn try_lock(&'static self) -> Result<Guard> {
        self.lock.try_lock().map_or_else(|| refuse(EBUSY, "the mutex is locked"), Ok)
    }
}

extern "C" fn tollfree_mutex_new() -> *mut Mutex {
    handle(|| Ok(Mutex::default()))
}

unsafe extern "C" fn tollfree_mutex_free(mutex: *mut Mutex) -> c_int {
    status(|| {
        drop(given(mutex.as_ref(), "mutex")?.try_lock()?);
        drop(Box::from_raw(mutex));
        Ok(())
    })
}

extern "C" fn tollfree_mutex_lock(mutex: Option<&'static Mutex>) -> c_int {
    status(|| {
        let mutex = given(mutex, "mutex")?;
        let guard = match mutex.lock.try_lock() {
            Some(guard) => guard,
            None if mutex.holder.lock().as_ref().is_some_and(|(holder, _)| *holder == Caller::current()) => {
                return refuse(EDEADLK, "the caller holds the mutex already");
            }
            None => mutex.lock.lock(),
        };
        mutex.store_guard(guard);
        Ok(())
    })
}

extern "C" fn tollfree_mutex_trylock(mutex: Option<&'static Mutex>) -> c_int {
    status(|| given(mutex, "mutex").and_then(|mutex| mutex.try_lock().map(|guard| mutex.store_guard(guard))))
}

/// The pointer is raw because the next holder may free the mutex before this has returned.
unsafe extern "C" fn tollfree_mutex_unlock(mutex: *const Mutex) -> c_int {
    status(|| given(mutex.as_ref(), "mutex")?.take_guard().map(drop))
}

extern "C" fn tollfree_cond_new() -> *mut Condvar {
    shared_handle(|| Ok(Condvar::new()))
}

unsafe extern "C" fn tollfree_cond_free(cond: *const Condvar) -> c_int {
    free_shared(cond, "cond")
}

unsafe extern "C" fn tollfree_cond_wait(cond: *const Condvar, mutex: Option<&Mutex>) -> c_int {
    status(|| {
        let (cond, mutex) = (shared(cond, "cond")?, given(mutex, "mutex")?);
        let held = mutex.take_guard()?;
        let (guard, outcome) = within_timeout(|| cond.wait(held));
        mutex.store_guard(guard);
        Ok(outcome?)
    })
}

extern "C" fn tollfree_cond_signal(cond: Option<&Condvar>) -> c_int {
    status(|| given(cond, "cond").map(Condvar::notify_one))
}

extern "C" fn tollfree_cond_broadcast(cond: Option<&Condvar>) -> c_int {
    status(|| given(cond, "cond").map(Condvar::notify_all))
}
