//! A mutex that needs no libc, and that `fork` can hold from one handler to the next. Take it only in a critical section.
//!
//! In a process with one thread it is taken and released by plain stores: signals are held back while it is held.

use core::hint::spin_loop;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex::{self, Flags};
use tollfree_shm::policy::{Peer, may_spin};
use tollfree_sys::Linux;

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
        } else if self.0.swap(FREE, Release) == SLEPT_ON {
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
        while self.0.swap(SLEPT_ON, Acquire) != FREE {
            let _ = futex::wait(&self.0, Flags::PRIVATE, SLEPT_ON, None);
        }
    }
}

/// Whether another thread is waiting for a lock that the caller holds.
#[inline]
pub fn is_contended<T>(lock: &Lock<T>) -> bool {
    // SAFETY: the word is only read. Relaxed: it is only a hint.
    unsafe { lock.raw() }.0.load(Relaxed) != HELD
}
