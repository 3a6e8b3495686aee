//! A mutex that needs no libc, and that `fork` can hold from one handler to the next. Take it only in a critical section.
//!
//! In a process with one thread it is taken and released by plain stores: signals are held back while it is held.
//!
//! A `vfork` child can be killed at any instruction, in its parent's memory. So it lists each lock in its thread's block before it
//! takes it, and puts a **signature** in the upper bits of the word. The parent then unlocks those that are still signed. For
//! that, no lock is ever freed.

use core::cell::Cell;
use core::hint::spin_loop;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, compiler_fence};

use rustix::thread::futex::{self, Flags};
use tollfree_shm::policy::{Peer, may_spin};
use tollfree_sys::{Linux, clock};

use crate::{platform, thread};

pub type Lock<T> = lock_api::Mutex<Word, T>;
pub type Guard<'a, T> = lock_api::MutexGuard<'a, Word, T>;

const FREE: u32 = 0;
const HELD: u32 = 1;
const WANTED: u32 = 2;
const SLEPT_ON: u32 = 3;

pub struct Word(AtomicU32);

// The locks that this thread's `vfork` child may hold. The most that it holds at once are a set's, a socket's and the cursor's.
// SAFETY: `None` is all zeros where it takes a reference's place, and cells cannot be lent to another thread.
tollfree_sys::thread_block! {
    unsafe "tollfree_signed": fn listed() -> [Cell<Option<&'static Word>>; 4]
}

// SAFETY: only the thread that moves the word from `FREE` has the lock.
unsafe impl lock_api::RawMutex for Word {
    const INIT: Self = Self(AtomicU32::new(FREE));

    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        // Relaxed: starting a thread orders this before any other thread's access.
        if thread::current().vforked.get() {
            self.lock_after_vfork();
        } else if platform::is_single_threaded() && self.0.load(Relaxed) == FREE {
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

    #[inline(always)]
    unsafe fn unlock(&self) {
        // Release, both: pairs with `try_lock` and `contend`.
        if platform::is_single_threaded() {
            self.0.store(FREE, Release);
        } else if self.0.swap(FREE, Release) & SLEPT_ON == SLEPT_ON {
            self.wake();
        }
    }
}

impl Word {
    #[cold]
    fn wake(&self) {
        let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
    }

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

    #[cold]
    #[inline(never)]
    fn lock_after_vfork(&self) {
        if thread::current().is_vfork_child() { self.lock_signed() } else { self.contend() }
    }

    fn lock_signed(&self) {
        let place = listed().iter().find(|place| !place.get().is_some_and(Self::is_signed));
        // SAFETY: no lock is ever freed.
        place.inspect(|place| place.set(Some(unsafe { &*core::ptr::from_ref(self) })));
        // SeqCst: a kill is like a signal, and `release_signed` like its handler.
        compiler_fence(SeqCst);
        // Acquire: pairs with `unlock`. A sleeper that is killed would take a wake-up with it, so this one polls.
        while self.0.compare_exchange(FREE, signature() << 2 | HELD, Acquire, Relaxed).is_err() {
            let _ = rustix::thread::nanosleep(&clock::timespec(clock::MICRO));
        }
    }

    fn is_signed(&self) -> bool {
        // Relaxed: only this thread's children store that value, and the kernel orders their ends before its return.
        self.0.load(Relaxed) >> 2 == signature()
    }
}

/// Tells this thread's `vfork` child from those of the others, in 30 bits that are not all zero.
fn signature() -> u32 {
    ((core::ptr::from_ref(listed()).addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 34) as u32 | 1
}

/// Unlocks whatever this thread's `vfork` child has left locked.
///
/// # Safety
///
/// That child must be gone, or have its new image.
pub unsafe fn release_signed() {
    for word in listed().iter().filter_map(Cell::take) {
        if word.is_signed() {
            // SAFETY: only that child could have unlocked it.
            unsafe { lock_api::RawMutex::unlock(word) };
        } else if !platform::is_single_threaded() {
            // It may have been killed between unlocking and waking.
            word.wake();
        }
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
    fn only_the_locks_that_a_child_still_holds_are_released() {
        static LOCKS: [Lock<()>; 8] = [const { Lock::new(()) }; 8];
        let [first, passed_on, done @ .., last] = &LOCKS;
        // SAFETY: no guard is made for a signed lock, and this thread stands in for the child.
        unsafe {
            first.raw().lock_signed();
            // A thread that goes to sleep on it keeps the signature.
            first.raw().0.fetch_or(SLEPT_ON, Relaxed);
            for lock in done {
                lock.raw().lock_signed();
                lock.force_unlock();
            }
            [last, passed_on].iter().for_each(|lock| lock.raw().lock_signed());
            passed_on.force_unlock();
            let _by_a_thread = passed_on.lock();
            release_signed();
            assert_eq!([first, last, passed_on].map(|lock| lock.is_locked()), [false, false, true]);
        }
    }
}
