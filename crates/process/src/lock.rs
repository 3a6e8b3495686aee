//! A mutex that needs no libc, and that `fork` can hold from one handler to the next. Take it only in a critical section.
//!
//! In a process with one thread it is taken and released by plain stores: signals are held back while it is held.
//!
//! A `vfork` child can be killed at any instruction, in its parent's memory. So it puts a **signature** in the upper bits of the
//! word as it takes the lock, and the parent can tell whether the child still had it.

use core::hint::spin_loop;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex::{self, Flags};
use tollfree_shm::policy::{Peer, may_spin};
use tollfree_sys::{Linux, clock};

use crate::platform;

pub type Lock<T> = lock_api::Mutex<Word, T>;
pub type Guard<'a, T> = lock_api::MutexGuard<'a, Word, T>;

const FREE: u32 = 0;
const HELD: u32 = 1;
const WANTED: u32 = 2;
const SLEPT_ON: u32 = 3;

pub struct Word(AtomicU32);

// SAFETY: only the thread that moves the word from `FREE` has the lock.
unsafe impl lock_api::RawMutex for Word {
    const INIT: Self = Self(AtomicU32::new(FREE));

    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        // Relaxed: starting a thread orders this before any other thread's access.
        if platform::is_single_threaded() && self.0.load(Relaxed) == FREE {
            self.0.store(HELD, Relaxed);
        } else if !self.try_lock() {
            self.contend();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        // Acquire, here and in `contend`: pairs with `unlock`.
        self.0.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        // Release, both: pairs with `try_lock` and `contend`.
        if platform::is_single_threaded() {
            self.0.store(FREE, Release);
        } else if self.0.swap(FREE, Release) & SLEPT_ON == SLEPT_ON {
            let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
        }
    }
}

impl Word {
    #[cold]
    fn contend(&self) {
        for _ in 0..if may_spin(&Linux, Peer::Running) { 100 } else { 0 } {
            match self.0.compare_exchange(FREE, HELD, Acquire, Relaxed) {
                Ok(_) => return,
                // This tells a holder that is only spinning to let go.
                Err(HELD) => _ = self.0.compare_exchange(HELD, WANTED, Relaxed, Relaxed),
                Err(_) => spin_loop(),
            }
        }
        while let held @ 1.. = self.0.fetch_or(SLEPT_ON, Acquire) {
            let _ = futex::wait(&self.0, Flags::PRIVATE, held | SLEPT_ON, None);
        }
    }
}

/// Takes a lock in a `vfork` child. The signature must not be zero, and has 30 bits.
pub fn lock_signed<T>(lock: &Lock<T>, signature: u32) -> Guard<'_, T> {
    // SAFETY: the word is moved from `FREE` as `try_lock` would, and only then is the guard made.
    unsafe {
        // Acquire: pairs with `unlock`. A sleeper that is killed would take a wake-up with it, so this one polls.
        while lock.raw().0.compare_exchange(FREE, signature << 2 | HELD, Acquire, Relaxed).is_err() {
            let _ = rustix::thread::nanosleep(&clock::timespec(clock::MICRO));
        }
        lock.make_guard_unchecked()
    }
}

/// Takes a lock over, if a child that has gone left this signature in it.
///
/// # Safety
///
/// No living child may use the signature.
pub unsafe fn inherit<T>(lock: &Lock<T>, signature: u32) -> Option<Guard<'_, T>> {
    // SAFETY: only that child could have unlocked it.
    unsafe {
        let word = &lock.raw().0;
        // Relaxed: the kernel has ordered the child's end before this.
        if word.load(Relaxed) >> 2 == signature {
            return Some(lock.make_guard_unchecked());
        }
        // It may have been killed between unlocking and waking.
        let _ = futex::wake(word, Flags::PRIVATE, 1);
        None
    }
}

/// Whether another thread is waiting for a lock that the caller holds.
#[inline]
pub fn is_contended<T>(lock: &Lock<T>) -> bool {
    // SAFETY: the word is only read. Relaxed: it is only a hint.
    unsafe { lock.raw() }.0.load(Relaxed) != HELD
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lock_that_bears_the_signature_is_inherited() {
        let lock = Lock::new(());
        // SAFETY: each signed guard is forgotten first, as a killed child's would be.
        unsafe {
            let by_a_thread = lock.lock();
            assert!(inherit(&lock, 5).is_none());
            drop(by_a_thread);
            core::mem::forget(lock_signed(&lock, 5));
            // A thread that goes to sleep on it keeps the signature.
            lock.raw().0.fetch_or(SLEPT_ON, Relaxed);
            assert!(inherit(&lock, 7).is_none() && lock.is_locked());
            assert!(inherit(&lock, 5).is_some() && !lock.is_locked());
        }
    }
}
