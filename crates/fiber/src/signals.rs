//! Ending a plain thread's wait when a signal handler runs, as C programs expect of a call that blocks.
//!
//! Each place where a thread sleeps reports `EINTR` here. The signal then counts as a deadline that has passed, so every
//! wait ends by the path that it has for that.

#![allow(unsafe_code)] // It reads the signals' actions.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;
use std::{mem, ptr};

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Watch {
    Off,
    On,
    Signalled(Instant),
}

thread_local! {
    static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) };
    static PARKER: Arc<ThreadParker> = Arc::default();
}

/// Runs `f` in this state, and returns the state that it ended in too.
pub(crate) fn with_watch<T>(watch: Watch, f: impl FnOnce() -> T) -> (T, Watch) {
    struct Restore(Watch);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }
    let _outer = Restore(WATCH.replace(watch));
    (f(), WATCH.get())
}

/// When a signal ended this thread's wait, if one has.
#[inline]
pub fn signalled_at() -> Option<Instant> {
    if let Watch::Signalled(at) = WATCH.get() { Some(at) } else { None }
}

/// Whether a signal would end this thread's wait.
pub fn watches_signals() -> bool {
    WATCH.get() == Watch::On
}

/// Says that a sleep of this thread's has failed with `EINTR`.
#[cold]
pub fn note_signal() {
    if WATCH.get() == Watch::On && has_interrupting_handler() {
        WATCH.set(Watch::Signalled(Instant::now()));
    }
}

/// The kernel never restarts `poll` and its like, and does not say which signal came. A program whose handlers all have
/// `SA_RESTART` is not prepared for `EINTR`.
fn has_interrupting_handler() -> bool {
    let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGSYS, libc::SIGTRAP, libc::SIGABRT];
    (1..=libc::SIGRTMAX()).filter(|signal| !faults.contains(signal)).any(|signal| {
        // SAFETY: zeroes are a valid action, and the call only writes to it.
        let action = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        };
        action.sa_flags & libc::SA_RESTART == 0 && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
    })
}

/// Parks a thread that watches for signals, which `thread::park` would sleep through.
#[derive(Default)]
pub struct ThreadParker(AtomicU32);

impl ThreadParker {
    pub(crate) fn current() -> Option<Arc<Self>> {
        (WATCH.get() != Watch::Off).then(|| PARKER.try_with(Arc::clone).ok())?
    }

    pub(crate) fn park(&self, until: Option<Instant>) {
        let left = until.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        if futex::wait(&self.0, Flags::PRIVATE, 0, left.as_ref()) == Err(Errno::INTR) {
            note_signal();
        }
        // Acquire: pairs with `unpark`.
        self.0.swap(0, Acquire);
    }

    pub(crate) fn unpark(&self) {
        // Release: pairs with `park`.
        self.0.store(1, Release);
        let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
    }
}
