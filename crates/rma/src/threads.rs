//! The library's own threads, and giving way to a thread's other fibers.

use std::io::Result;
use std::mem::MaybeUninit;
use std::thread::{self, JoinHandle};

use tollfree_fiber::on_fiber;
use tollfree_runtime::others_ready;

/// Starts a thread that takes none of the program's signals but those that it causes itself.
#[allow(unsafe_code)] // std cannot mask signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. The new thread inherits the mask, and this one gets its own back.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGSYS, libc::SIGTRAP] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
        let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        thread
    }
}

/// Waits for a thread that has been told to end, unless it is the caller.
pub fn join(thread: Option<JoinHandle<()>>) {
    if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id()) {
        // Panics in the program's code were caught where it was called.
        let _ = tollfree_runtime::blocking(|| thread.join());
    }
}

/// Lets the ready fibers of this thread run, for a caller that spins.
#[inline]
pub fn yield_to_fibers() {
    if on_fiber() && others_ready() {
        tollfree_fiber::yield_now();
    }
}
