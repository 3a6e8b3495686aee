//! A mutex that needs no libc, and that `fork` can hold from one handler to the next.
//!
//! In a process with one thread it is taken and released by plain stores: signals are held back while it is held.

use core::cell::UnsafeCell;
use core::hint::spin_loop;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex::{self, Flags};
use tollfree_shm::policy::{Peer, may_spin};
use tollfree_sys::Linux;

use crate::platform;

const FREE: u32 = 0;
const HELD: u32 = 1;
const WANTED: u32 = 2;
const SLEPT_ON: u32 = 3;

#[derive(Default)]
pub struct Lock<T> {
    word: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one thread at a time the value.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { word: AtomicU32::new(FREE), value: UnsafeCell::new(value) }
    }

    /// Call this only in a critical section.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        // Relaxed: starting a thread orders this before any other thread's access.
        if platform::is_single_threaded() && self.word.load(Relaxed) == FREE {
            self.word.store(HELD, Relaxed);
        // Acquire, here and in `contend`: pairs with `Guard::drop`.
        } else if self.word.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
            self.contend();
        }
        Guard(self, PhantomData)
    }

    #[cold]
    fn contend(&self) {
        for _ in 0..if may_spin(&Linux, Peer::Running) { 100 } else { 0 } {
            match self.word.compare_exchange(FREE, HELD, Acquire, Relaxed) {
                Ok(_) => return,
                // This tells a holder that is only spinning to let go.
                Err(HELD) => _ = self.word.compare_exchange(HELD, WANTED, Relaxed, Relaxed),
                Err(_) => spin_loop(),
            }
        }
        while self.word.swap(SLEPT_ON, Acquire) != FREE {
            let _ = futex::wait(&self.word, Flags::PRIVATE, SLEPT_ON, None);
        }
    }

    /// Takes back a guard that was forgotten.
    ///
    /// # Safety
    ///
    /// No guard may be alive, and no other thread may be able to take the lock.
    pub unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self, PhantomData)
    }

    /// Whether another thread is waiting for the lock, which the caller holds.
    #[inline]
    pub fn is_contended(&self) -> bool {
        // Relaxed: only a hint.
        self.word.load(Relaxed) != HELD
    }
}

impl<'a, T> Guard<'a, T> {
    #[inline]
    pub fn source(&self) -> &'a Lock<T> {
        self.0
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // Release, both: pairs with `Lock::lock`.
        if platform::is_single_threaded() {
            self.0.word.store(FREE, Release);
        } else if self.0.word.swap(FREE, Release) == SLEPT_ON {
            let _ = futex::wake(&self.0.word, Flags::PRIVATE, 1);
        }
    }
}
