//! The mutex and the read-write lock. A reader holds one of a semaphore's permits, and a writer holds them all.

#![allow(unsafe_code)] // Handing out references to the guarded value.

use std::cell::UnsafeCell;
use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::sync::semaphore::Semaphore;
use crate::sync::waiters::WaitKind;

const ALL: usize = usize::MAX;

/// Many readers or one writer. It may be held while waiting. A waiting writer holds back later readers.
pub struct RwLock<T: ?Sized> {
    permits: Semaphore,
    value: UnsafeCell<T>,
}

// SAFETY: readers share the value between threads, and a writer can move it to another.
unsafe impl<T: ?Sized + Send + Sync> Sync for RwLock<T> {}

/// Shared access to the value in an [`RwLock`].
#[must_use = "dropping the guard unlocks"]
pub struct RwLockReadGuard<'a, T: ?Sized>(&'a RwLock<T>);

/// Sole access to the value in an [`RwLock`].
#[must_use = "dropping the guard unlocks"]
pub struct RwLockWriteGuard<'a, T: ?Sized>(&'a RwLock<T>);

impl<T> RwLock<T> {
    /// An unlocked lock around `value`.
    pub const fn new(value: T) -> Self {
        Self { permits: Semaphore::new(ALL), value: UnsafeCell::new(value) }
    }

    /// Takes the value out.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<T: ?Sized> RwLock<T> {
    /// Waits for shared access.
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.take(1);
        RwLockReadGuard(self)
    }

    /// Waits for sole access.
    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.take(ALL);
        RwLockWriteGuard(self)
    }

    /// Shared access, if that needs no wait.
    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, T>> {
        self.permits.try_take(1).then(|| RwLockReadGuard(self))
    }

    /// Sole access, if that needs no wait.
    pub fn try_write(&self) -> Option<RwLockWriteGuard<'_, T>> {
        self.permits.try_take(ALL).then(|| RwLockWriteGuard(self))
    }

    /// The value, which nobody else can be using.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    fn take(&self, count: usize) {
        self.permits.take(count, WaitKind::Uninterruptible).expect("the wait is uninterruptible");
    }
}

impl<T: ?Sized> Deref for RwLockReadGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: while this holds a permit, there is no writer.
        unsafe { &*self.0.value.get() }
    }
}

impl<T: ?Sized> Deref for RwLockWriteGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this holds every permit.
        unsafe { &*self.0.value.get() }
    }
}

impl<T: ?Sized> DerefMut for RwLockWriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this holds every permit, and is itself borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T: ?Sized> Drop for RwLockReadGuard<'_, T> {
    fn drop(&mut self) {
        self.0.permits.give(1);
    }
}

impl<T: ?Sized> Drop for RwLockWriteGuard<'_, T> {
    fn drop(&mut self) {
        self.0.permits.give(ALL);
    }
}

/// One holder at a time. Unlike the standard library's, it may be held while waiting.
pub struct Mutex<T: ?Sized>(RwLock<T>);

// SAFETY: the inner lock is only ever taken for writing, so one thread at a time reaches the value.
unsafe impl<T: ?Sized + Send> Sync for Mutex<T> {}

/// Access to the value in a [`Mutex`].
///
/// Sharing the guard shares the value, so it is `Sync` only if the value is:
///
/// ```compile_fail,E0277
/// # use tollfree_fiber as tollfree;
/// fn shared(_: impl Sync) {}
/// shared(tollfree::sync::Mutex::new(std::cell::Cell::new(0)).lock());
/// ```
#[must_use = "dropping the guard unlocks"]
pub struct MutexGuard<'a, T: ?Sized> {
    pub(super) mutex: &'a Mutex<T>,
    held: RwLockWriteGuard<'a, T>,
}

impl<T> Mutex<T> {
    /// An unlocked mutex around `value`.
    pub const fn new(value: T) -> Self {
        Self(RwLock::new(value))
    }

    /// Takes the value out.
    pub fn into_inner(self) -> T {
        self.0.into_inner()
    }
}

impl<T: ?Sized> Mutex<T> {
    /// Waits for the lock.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { mutex: self, held: self.0.write() }
    }

    /// The lock, if that needs no wait.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_write().map(|held| MutexGuard { mutex: self, held })
    }

    /// The value, which nobody else can be using.
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

impl<T: ?Sized> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.held
    }
}

impl<T: ?Sized> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.held
    }
}

macro_rules! lock_traits {
    ($($lock:ident by $try:ident),*) => {$(
        impl<T: Default> Default for $lock<T> {
            fn default() -> Self {
                Self::new(T::default())
            }
        }

        impl<T: ?Sized + fmt::Debug> fmt::Debug for $lock<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.$try() {
                    Some(guard) => f.debug_tuple(stringify!($lock)).field(&guard).finish(),
                    None => f.write_str(concat!(stringify!($lock), "(<locked>)")),
                }
            }
        }
    )*};
}
lock_traits!(Mutex by try_lock, RwLock by try_read);

macro_rules! guard_traits {
    ($($guard:ident),*) => {$(
        impl<T: ?Sized + fmt::Debug> fmt::Debug for $guard<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                T::fmt(self, f)
            }
        }
    )*};
}
guard_traits!(MutexGuard, RwLockReadGuard, RwLockWriteGuard);
