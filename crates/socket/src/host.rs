//! What passes between the preloaded library and a program's runtime of fibers, which may have been built apart.
//!
//! The library exports one function, [`SYMBOL`], that returns its [`Services`]. The runtime answers with its [`Hooks`].
//! These types, and the shared memory behind a [`Watch`], are that symbol's version: changing any needs a new name.
//!
//! A result here is a count, or an error number negated. A deadline is on the monotonic clock.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::os::fd::RawFd;

use libc::{iovec, pollfd, pthread_mutex_t, sockaddr, socklen_t};
use rustix::io::{Errno, Result};
use tollfree_mem::clock::{self, MICRO, Nanos};

use crate::{Stream, Wake, Watch};

/// The name of an `extern "C" fn() -> &'static Services`.
pub const SYMBOL: &CStr = c"tollfree_host_v2";

/// How long a waiter sleeps when it cannot use the bell.
pub const DOZE: Nanos = 200 * MICRO;

/// The sets of calls that can be redirected, as bits.
pub mod sets {
    /// Calls on sockets.
    pub const SOCKETS: u32 = 1;
    /// `poll`, `select` and epoll.
    pub const WAITS: u32 = 2;
    /// Sleeps.
    pub const SLEEPS: u32 = 4;
    /// Calls on everything else that has a descriptor.
    pub const FILES: u32 = 8;
    /// Name look-ups.
    pub const NAMES: u32 = 16;
}

/// A function to be called once, with the pointer that comes with it.
pub type Job = unsafe extern "C" fn(*mut c_void);

/// Gives a closure the form of a job, for as long as `carry` runs.
#[allow(unsafe_code)] // A closure goes through a plain pointer.
pub fn as_job(mut closure: &mut dyn FnMut(), carry: impl FnOnce(Job, *mut c_void)) {
    unsafe extern "C" fn run(argument: *mut c_void) {
        // SAFETY: this is `closure` below, whose owner is waiting.
        unsafe { (*argument.cast::<&mut dyn FnMut()>())() }
    }
    carry(run, (&raw mut closure).cast());
}

/// What the library does for a runtime.
#[repr(C)]
pub struct Services {
    /// Gives it this thread's hooks. Returns false if libc's names do not lead to the library.
    pub attach: extern "C" fn(&'static Hooks) -> bool,
    /// Has it hand a descriptor back to the kernel and forget it, because the runtime is taking it over.
    pub release: extern "C" fn(RawFd),
    /// Runs a function whose calls all go straight to libc, as must those of a relay that it forks.
    pub unwrapped: unsafe extern "C" fn(Job, *mut c_void),
}

/// Which way a [transfer](Hooks::transfer) goes, and on what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Transfer {
    /// From a stream socket.
    Receive,
    /// To a stream socket, raising no signal. It may take only a part.
    Send,
    /// From any other socket.
    ReceiveDatagram,
    /// To any other socket.
    SendDatagram,
    /// From a regular file.
    Read,
    /// To a regular file.
    Write,
}

/// What is happening to a pthread mutex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum MutexStep {
    /// The caller is about to lock it, and first waits for any sibling that holds it.
    Lock,
    /// The caller is about to try.
    TryLock,
    /// The caller has locked it.
    Locked,
    /// The caller is about to unlock it.
    Unlock,
}

/// What a runtime does for the library. All but the first three may park the calling fiber, and leave `errno` as it was.
///
/// Reaching the deadline gives `EAGAIN`. A fiber that is cancelled, or past a deadline of its own, gets that error.
#[repr(C)]
pub struct Hooks {
    /// The sets that the caller has redirected. It is zero if the caller must not park.
    pub sets: extern "C" fn() -> u32,
    /// Comes before closing the descriptors from the first to the last. It sends the calls that are queued, takes in the
    /// bells that have rung, and makes the calls that are parked on those descriptors fail with `EBADF`.
    pub before_close: extern "C" fn(c_uint, c_uint),
    /// A count that changes when this thread closes the descriptor.
    pub closes: extern "C" fn(RawFd) -> u32,
    /// Keeps siblings apart at a pthread mutex. Returns false if a sibling holds it, and libc must not be asked. The
    /// last argument is how many nanoseconds to wait for that sibling, or `u64::MAX`.
    pub mutex: unsafe extern "C" fn(MutexStep, *mut pthread_mutex_t, u64) -> bool,
    /// Makes one call in the batch. A socket has a deadline, and a file an offset, which is `u64::MAX` for its own.
    /// The descriptor is not -1, and the list is one that `Vectors::new` accepts and that has some bytes.
    pub transfer: unsafe extern "C" fn(Transfer, RawFd, *const iovec, usize, u64) -> isize,
    /// Accepts from a blocking listener. The new descriptor is close-on-exec.
    pub accept: unsafe extern "C" fn(RawFd, *mut sockaddr, *mut socklen_t, Nanos) -> isize,
    /// Waits until one of the entries may be ready.
    pub ready: unsafe extern "C" fn(*const pollfd, usize, Nanos) -> isize,
    /// Waits for a linked connection.
    pub keep: unsafe extern "C" fn(&mut Vigil) -> isize,
    /// Runs a function on a worker thread, to its end.
    pub work: unsafe extern "C" fn(Job, *mut c_void),
}

/// A result, as a hook returns it.
pub fn encode(result: Result<usize>) -> isize {
    result.map_or_else(|error| -(error.raw_os_error() as isize), |count| count as isize)
}

/// A result that a hook has returned.
pub fn decode(word: isize) -> Result<usize> {
    usize::try_from(word).map_err(|_| Errno::from_raw_os_error((-word).min(4095) as c_int))
}

/// One wait for a linked connection to have something new to read. It may end for no reason.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Vigil {
    /// The ring as it was before the read that found nothing.
    pub watch: Watch,
    /// The real socket.
    pub socket: RawFd,
    /// The bell.
    pub bell: RawFd,
    /// Tells this connection from an earlier one whose bell had the same number.
    pub key: u64,
    /// Whether this waiter is one of the bell's sleepers.
    pub hears: bool,
    /// Whether the bell's hanging up would be news.
    pub live: bool,
    /// When to give up.
    pub deadline: Nanos,
    /// Whether the thread has just rung a bell.
    pub rung: bool,
    /// The answer: what the kernel has reported of the socket and of the bell since the last wait.
    pub events: [u32; 2],
    /// The answer: when the wait ended.
    pub ended: Nanos,
    /// The answer: about how many waits ended with it.
    pub company: usize,
}

impl Stream<'_> {
    /// Describes a wait by one who has [joined the sleepers](Self::begin_sleep), unless there is no bell to wait for.
    #[inline]
    pub fn vigil(&self, watch: Watch, wake: Wake, mut deadline: Nanos, rung: bool) -> Option<Vigil> {
        if wake == Wake::Doze {
            deadline = deadline.min(clock::now() + DOZE);
        }
        let (socket, bell, key) = (self.holder.socket, self.holder.bell()?, self.end.bell_inode);
        let (hears, live) = (matches!(wake, Wake::Bell(_)), self.live_bell().is_some());
        Some(Vigil { watch, socket, bell, key, hears, live, deadline, rung, events: [0; 2], ended: 0, company: 0 })
    }

    /// Takes in how a wait ended.
    #[inline]
    pub fn end_vigil(&mut self, vigil: &Vigil) {
        self.observe(vigil.events[0], vigil.events[1], vigil.ended);
        self.vouch(vigil.ended, vigil.company.max(1));
    }
}
